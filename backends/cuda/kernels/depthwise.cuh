// Depthwise convolution along two axes. A thread keeps one vector of channels, with their weights in registers, and
// takes a tile of pixels at a time, so that what it loads serves several taps. With STAGED, a block first puts what a
// patch of tiles reads in shared memory, so that a prologue runs about once for each pixel.
//
// Given: the window, tile(axis), T, DIRECTION, Image (the prologue of x, or of dy for the data gradient), and either
// Epilogue or Gradient (the prologue of dy); LANES, COLUMNS, VECTORS, RESIDENT, AHEAD, PIXELS and BATCH; and for staging,
// patch(axis) in tiles, PATCH_IMAGES, and the STREAMS that Image loads.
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

constexpr INLINE int last_source(int h) {
    int last = 0;
    for (int tap = 0; tap < size(0); tap++)
        last = source(0, h, tap) > last ? source(0, h, tap) : last;
    return last;
}

constexpr INLINE offset tiles(int axis) { return (tiled_extent(axis) + tile(axis) - 1) / tile(axis); }
constexpr INLINE offset patches(int axis) { return (tiles(axis) + patch(axis) - 1) / patch(axis); }
constexpr INLINE int staged(int axis) { return (patch(axis) - 1) * advance(axis) + span(axis); }

struct Place {
    offset tile_h, tile_w, batch;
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

// What one tile reads. at() is zero in the padding.
#if STAGED
struct Source {
    const Vec<T, LANES> *corner;
    INLINE void load_row(int) {}
    INLINE Vec<T, LANES> at(int h, int w) { return corner[(h * staged(1) + w) * COLUMNS]; }
};

// Calls visit(place, source) for each of this thread's tiles. The whole block calls this.
template <class Visit> INLINE void each_tile(Image &image, offset batch, bool active, Visit visit) {
    enum { STAGE = PATCH_IMAGES * staged(0) * staged(1), PASSES = (STAGE + ROWS - 1) / ROWS, MOST = 12 / STREAMS };
    enum { TRIPS = (PASSES + MOST - 1) / MOST, TOGETHER = (PASSES + TRIPS - 1) / TRIPS };
    const int row = threadIdx.x / COLUMNS;
    auto *stage = (Vec<T, LANES> *)shared_memory + threadIdx.x % COLUMNS;
#pragma unroll 1
    for (offset number = blockIdx.x;; number += gridDim.x) {
        offset rest = number;
        const offset left = peel(rest, patches(1)) * patch(1), top = peel(rest, patches(0)) * patch(0);
        const offset first_image = rest * PATCH_IMAGES;
        if (first_image >= batch)
            return;
#pragma unroll 1
        for (int first = row; first < STAGE && active; first += TOGETHER * ROWS) {
            Image::Loaded in[TOGETHER];
            bool inside[TOGETHER];
            EACH(i, TOGETHER) {
                int n = first + i * ROWS;
                const offset w = left * advance(1) + lead(1) + peel(n, staged(1));
                const offset h = top * advance(0) + lead(0) + peel(n, staged(0));
                inside[i] = wide(w) < wide(image_extent(1)) && wide(h) < wide(image_extent(0)) && n < PATCH_IMAGES &&
                            first_image + n < batch;
                if (inside[i])
                    image.load(in[i], ((first_image + n) * image_extent(0) + h) * image_extent(1) + w);
            }
            EACH(i, TOGETHER) if (first + i * ROWS < STAGE) {
                Vec<T, LANES> x = {};
                if (inside[i])
                    x = image.apply(in[i]);
                stage[(first + i * ROWS) * COLUMNS] = x;
            }
        }
        __syncthreads();
#pragma unroll 1
        for (int t = row; t < PATCH_IMAGES * patch(0) * patch(1) && active; t += ROWS) {
            int n = t;
            const int w = peel(n, patch(1)), h = peel(n, patch(0));
            const Place place = {top + h, left + w, first_image + n};
            Source source = {stage + ((n * staged(0) + h * advance(0)) * staged(1) + w * advance(1)) * COLUMNS};
            if (place.tile_h < tiles(0) && place.tile_w < tiles(1) && place.batch < batch)
                visit(place, source);
        }
        __syncthreads();
    }
}
#else
struct Source {
    Image &image;
    const Place &place;
    Image::Loaded in[span(0)][span(1)];
    INLINE void load_row(int h) {
        EACH(w, span(1)) if (place.has_source(h, w)) image.load(in[h][w], place.source_pixel(h, w));
    }
    INLINE Vec<T, LANES> at(int h, int w) {
        Vec<T, LANES> x = {};
        if (place.has_source(h, w))
            x = image.apply(in[h][w]);
        return x;
    }
};

template <class Visit> INLINE void each_tile(Image &image, offset batch, bool active, Visit visit) {
    const offset count = active ? batch * tiles(0) * tiles(1) : 0;
#pragma unroll 1
    for (offset number = offset(blockIdx.x) * ROWS + threadIdx.x / COLUMNS; number < count; number += gridDim.x * ROWS) {
        offset rest = number;
        const offset w = peel(rest, tiles(1)), h = peel(rest, tiles(0));
        const Place place = {h, w, rest};
        Source source = {image, place};
        visit(place, source);
    }
}
#endif

// Calls visit(h, w, tap, values) for each tap of each place in the tile, a row of the image at a time, and finish(h) as
// soon as a row of the tile has had all. Loads run AHEAD rows before their use, so a tall tile needs few registers.
template <class Visit, class Finish> INLINE void convolve(Source &image, Visit visit, Finish finish) {
    EACH(row, span(0)) if (row < AHEAD) image.load_row(row);
    EACH(row, span(0)) {
        Real values[span(1)][LANES];
        EACH(w, span(1)) {
            const Vec<T, LANES> x = image.at(row, w);
            EACH(i, LANES) values[w][i] = x.get(i);
        }
        if (row + AHEAD < span(0))
            image.load_row(row + AHEAD);
        EACH(h, tile(0)) EACH(tap_h, size(0)) if (source(0, h, tap_h) == row) {
            EACH(w, tile(1)) EACH(tap_w, size(1)) if (source(1, w, tap_w) >= 0)
                visit(h, w, tap_h * size(1) + tap_w, values[source(1, w, tap_w)]);
        }
        EACH(h, tile(0)) if (last_source(h) == row) finish(h);
    }
}

KERNEL(RESIDENT) {
    const int column = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS;
    const offset vector = blockIdx.y * COLUMNS + column;
    const Fold fold = {ROWS, COLUMNS, row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at};
    const bool active = row < ROWS && vector < VECTORS;
    Image image{words.at, nullptr, words.at};
    image.locate(vector);
#if !SPLITS_SUM
    Epilogue epilogue{words.at, nullptr, words.at};
    epilogue.locate(vector);
    await_turn();
    Real weights[TAPS][LANES];
    if (active) {
        Vec<T, LANES> stored[TAPS];
        EACH(t, TAPS) stored[t].load(address<T>(words.at[1]) + (vector * TAPS + t) * LANES);
        image.start();
        epilogue.start();
        EACH(t, TAPS) EACH(i, LANES) weights[t][i] = stored[(i * TAPS + t) / LANES].get((i * TAPS + t) % LANES);
    }
    each_tile(image, BATCH, active, [&](const Place &place, Source &source) {
        epilogue.centre();
        Epilogue::Loaded out[tile(0)][tile(1)];
        EACH(h, tile(0)) EACH(w, tile(1)) if (place.has_pixel(h, w)) epilogue.load(out[h][w], place.pixel(h, w));
        Real sums[tile(0)][tile(1)][LANES] = {};
        const auto add = [&](int h, int w, int tap, const Real(&x)[LANES]) {
            EACH(i, LANES) sums[h][w][i] += x[i] * weights[tap][i];
        };
        convolve(source, add, [&](int h) {
            EACH(w, tile(1)) if (place.has_pixel(h, w)) {
                out[h][w].x0.set(sums[h][w]);
                epilogue.apply(out[h][w]);
            }
        });
    });
    epilogue.finish(fold, VECTORS, PIXELS);
#else
    Gradient gradient{words.at, nullptr, words.at};
    gradient.locate(vector);
    Real sums[TAPS][LANES] = {};
    await_turn();
    if (active) {
        image.start();
        gradient.start();
    }
    each_tile(image, BATCH, active, [&](const Place &place, Source &source) {
        Gradient::Loaded in[tile(0)][tile(1)];
        EACH(h, tile(0)) EACH(w, tile(1)) if (place.has_pixel(h, w)) gradient.load(in[h][w], place.pixel(h, w));
        Vec<T, LANES> dy[tile(0)][tile(1)];
        convolve(source, [&](int h, int w, int tap, const Real(&x)[LANES]) {
            if (tap == 0) {
                dy[h][w] = {};
                if (place.has_pixel(h, w))
                    dy[h][w] = gradient.apply(in[h][w]);
            }
            EACH(i, LANES) if (place.has_pixel(h, w)) sums[tap][i] += x[i] * dy[h][w].get(i);
        }, [](int) {});
    });
    // Each block's sums go to a part of their own, which a map adds up.
    const offset channel = blockIdx.y * COLUMNS * LANES + threadIdx.x;
    EACH(t, TAPS) {
        const Real total = fold.across_block<Sum<Real>>(sums[t]);
        if (threadIdx.x < COLUMNS * LANES && channel < VECTORS * LANES)
            address<Real>(words.at[2])[(wide(blockIdx.x) * VECTORS * LANES + channel) * TAPS + t] = total;
    }
#endif
}
