// Max pooling. A thread keeps one vector of channels, and visits every ROWS-th output pixel of its block's share.
//
// Given: the window, T, Tap, KEEPS_TAPS, Prologue, Epilogue, LANES, VECTORS (in a pixel), COLUMNS, PIXELS.
enum { ROWS = THREADS / COLUMNS, CHUNK = TAPS <= 9 ? TAPS : size(SPATIAL - 1) <= 8 ? size(SPATIAL - 1) : 1 };

// The input pixel under one tap of the window at `pixel`, or -1 in the padding.
INLINE offset source_of(offset pixel, int tap) {
    offset source = 0, step = 1;
    bool inside = true;
    EACH(i, SPATIAL) {
        const int axis = SPATIAL - 1 - i;
        const offset at = peel(pixel, narrow_extent(axis)) * stride(axis) + peel(tap, size(axis)) * dilation(axis) -
                          padding(axis);
        const offset end = (narrow_extent(axis) - 1) * stride(axis) + (size(axis) - 1) * dilation(axis) - padding(axis);
        inside &= (padding(axis) <= 0 || at >= 0) && (end < wide_extent(axis) || at < wide_extent(axis));
        source += at * step;
        step *= wide_extent(axis);
    }
    return inside ? source + pixel * step : -1;
}

KERNEL(1) {
    const int column = threadIdx.x % COLUMNS, row = threadIdx.x / COLUMNS;
    const offset vector = blockIdx.y * COLUMNS + column;
    Prologue prologue{words.at, nullptr, words.at};
    Epilogue epilogue{words.at, nullptr, words.at};
    prologue.locate(vector);
    epilogue.locate(vector);
    await_turn();
    if (row < ROWS && vector < VECTORS) {
        prologue.start();
        epilogue.start();
        for (offset pixel = offset(blockIdx.x) * ROWS + row; pixel < PIXELS; pixel += gridDim.x * ROWS) {
            epilogue.centre();
            Epilogue::Loaded out;
            epilogue.load(out, pixel);
            Maxima<T, LANES> maxima;
#pragma unroll 1
            for (int first = 0; first < TAPS; first += CHUNK) {
                Prologue::Loaded in[CHUNK];
                EACH(t, CHUNK) if (const offset source = source_of(pixel, first + t); source >= 0)
                    prologue.load(in[t], source);
                EACH(t, CHUNK) if (source_of(pixel, first + t) >= 0) maxima.add(prologue.apply(in[t]), first + t);
            }
            out.x0.set(maxima.values);
            epilogue.apply(out);
            if (KEEPS_TAPS)
                maxima.store_taps(address<Tap>(words.at[2]) + (pixel * VECTORS + vector) * LANES);
        }
    }
    epilogue.finish(Fold{ROWS, COLUMNS, row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at}, VECTORS, PIXELS);
}
