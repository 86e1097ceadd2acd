// Depthwise convolution along two axes. A thread keeps one vector of channels, with their weights in registers, and
// takes a tile of pixels at a time, so that what it loads serves several taps.
//
// Given: the window, tile(axis), T, DIRECTION, Image (the prologue of x, or of dy for the data gradient), and either
// Epilogue or Gradient (the prologue of dy); LANES, COLUMNS, VECTORS, RESIDENT, PIXELS and TILES.
enum { ROWS = THREADS / COLUMNS };
constexpr bool BACKWARDS = DIRECTION == DATA_GRAD; // then a tile is a whole number of strides
typedef Lane<T> Real;

constexpr INLINE offset tiled_extent(int axis) { return BACKWARDS ? wide_extent(axis) : narrow_extent(axis); }
constexpr INLINE offset image_extent(int axis) { return BACKWARDS ? narrow_extent(axis) : wide_extent(axis); }
constexpr INLINE int floor_divide(int a, int b) { return a / b - (a % b < 0); }

// The image's pixels that a tile reads start at tile number * advance + lead, and there are `span` of them.
constexpr INLINE int advance(int axis) { return BACKWARDS ? tile(axis) / stride(axis) : tile(axis) * stride(axis); }
constexpr INLINE int lead(int axis) {
    return BACKWARDS ? floor_divide(padding(axis) - (size(axis) - 1) * dilation(axis), stride(axis)) : -padding(axis);
}
// Which of them a tap reads for one place in the tile, or -1.
constexpr INLINE int source(int axis, int place, int tap) {
    if (!BACKWARDS)
        return place * stride(axis) + tap * dilation(axis);
    const int at = place + padding(axis) - tap * dilation(axis);
    return at % stride(axis) ? -1 : at / stride(axis) - lead(axis);
}
constexpr INLINE int span(int axis) {
    return BACKWARDS ? floor_divide(tile(axis) - 1 + padding(axis), stride(axis)) - lead(axis) + 1
                     : source(axis, tile(axis) - 1, size(axis) - 1) + 1;
}

struct Place {
    offset tile_h, tile_w, batch;
    INLINE Place(offset number) : batch(number) {
        tile_w = peel(batch, (tiled_extent(1) + tile(1) - 1) / tile(1));
        tile_h = peel(batch, (tiled_extent(0) + tile(0) - 1) / tile(0));
    }
    INLINE bool has_pixel(int h, int w) const {
        return (tiled_extent(0) % tile(0) == 0 || tile_h * tile(0) + h < tiled_extent(0)) &&
               (tiled_extent(1) % tile(1) == 0 || tile_w * tile(1) + w < tiled_extent(1));
    }
    INLINE offset pixel(int h, int w) const {
        return (batch * tiled_extent(0) + tile_h * tile(0)) * tiled_extent(1) + tile_w * tile(1) +
               (h * tiled_extent(1) + w);
    }
    INLINE bool has_source(int h, int w) const {
        return has_source_on(0, tile_h, h) && has_source_on(1, tile_w, w);
    }
    static INLINE bool has_source_on(int axis, offset number, int i) {
        const offset at = number * advance(axis) + lead(axis) + i, last = (tiled_extent(axis) - 1) / tile(axis);
        return (lead(axis) + i >= 0 || at >= 0) &&
               (last * advance(axis) + lead(axis) + i < image_extent(axis) || at < image_extent(axis));
    }
    INLINE offset source_pixel(int h, int w) const {
        return (batch * image_extent(0) + tile_h * advance(0)) * image_extent(1) + tile_w * advance(1) +
               ((lead(0) + h) * image_extent(1) + lead(1) + w);
    }
};

// Calls visit(h, w, tap, values) for each tap of each place in the tile, a row of the image at a time.
template <class Visit> INLINE void convolve(Image &image, const Place &place, Visit visit) {
    Image::Loaded in[span(0)][span(1)];
    EACH(h, span(0)) EACH(w, span(1)) if (place.has_source(h, w)) image.load(in[h][w], place.source_pixel(h, w));
    EACH(row, span(0)) {
        Real values[span(1)][LANES];
        EACH(w, span(1)) {
            Vec<T, LANES> x = {};
            if (place.has_source(row, w))
                x = image.apply(in[row][w]);
            EACH(i, LANES) values[w][i] = x.get(i);
        }
        EACH(h, tile(0)) EACH(tap_h, size(0)) if (source(0, h, tap_h) == row) {
            EACH(w, tile(1)) EACH(tap_w, size(1)) if (source(1, w, tap_w) >= 0)
                visit(h, w, tap_h * size(1) + tap_w, values[source(1, w, tap_w)]);
        }
    }
}

KERNEL(RESIDENT) {
    const int column = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS;
    const offset vector = blockIdx.y * COLUMNS + column, first = offset(blockIdx.x) * ROWS + row;
    const Fold fold = {ROWS, COLUMNS, row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at};
    const bool active = row < ROWS && vector < VECTORS;
    Image image{words.at, nullptr, words.at};
    image.locate(vector);
#if !SPLITS_SUM
    Epilogue epilogue{words.at, nullptr, words.at};
    epilogue.locate(vector);
    await_turn();
    if (active) {
        Vec<T, LANES> stored[TAPS];
        Real weights[TAPS][LANES];
        EACH(t, TAPS) stored[t].load(address<T>(words.at[1]) + (vector * TAPS + t) * LANES);
        image.start();
        epilogue.start();
        EACH(t, TAPS) EACH(i, LANES) weights[t][i] = stored[(i * TAPS + t) / LANES].get((i * TAPS + t) % LANES);
#pragma unroll 1
        for (offset number = first; number < TILES; number += gridDim.x * ROWS) {
            const Place place(number);
            Epilogue::Loaded out[tile(0)][tile(1)];
            EACH(h, tile(0)) EACH(w, tile(1)) if (place.has_pixel(h, w)) epilogue.load(out[h][w], place.pixel(h, w));
            Real sums[tile(0)][tile(1)][LANES] = {};
            convolve(image, place, [&](int h, int w, int tap, const Real(&x)[LANES]) {
                EACH(i, LANES) sums[h][w][i] += x[i] * weights[tap][i];
            });
            EACH(h, tile(0)) EACH(w, tile(1)) if (place.has_pixel(h, w)) {
                out[h][w].x0.set(sums[h][w]);
                epilogue.apply(out[h][w]);
            }
        }
    }
    epilogue.finish(fold, VECTORS, PIXELS);
#else
    Gradient gradient{words.at, nullptr, words.at};
    gradient.locate(vector);
    Real sums[TAPS][LANES] = {};
    await_turn();
    if (active) {
        image.start();
        gradient.start();
#pragma unroll 1
        for (offset number = first; number < TILES; number += gridDim.x * ROWS) {
            const Place place(number);
            Gradient::Loaded in[tile(0)][tile(1)];
            EACH(h, tile(0)) EACH(w, tile(1)) if (place.has_pixel(h, w)) gradient.load(in[h][w], place.pixel(h, w));
            convolve(image, place, [&](int h, int w, int tap, const Real(&x)[LANES]) {
                if (place.has_pixel(h, w)) {
                    const auto dy = gradient.apply(in[h][w]);
                    EACH(i, LANES) sums[tap][i] += x[i] * dy.get(i);
                }
            });
        }
    }
    // Each block's sums go to a part of their own, which a map adds up.
    const offset channel = blockIdx.y * COLUMNS * LANES + threadIdx.x;
    EACH(t, TAPS) {
        const Real total = fold.across_block<Sum<Real>>(sums[t]);
        if (threadIdx.x < COLUMNS * LANES && channel < VECTORS * LANES)
            address<Real>(words.at[2])[(wide(blockIdx.x) * VECTORS * LANES + channel) * TAPS + t] = total;
    }
#endif
}
