// The gradient of max pooling. A thread keeps one vector of channels and takes a cell of input pixels at a time: one
// stride's worth, whose few windows it loads once.
//
// Given: the window, T, Tap, Prologue, Epilogue, LANES, VECTORS (in a pixel), COLUMNS, PIXELS, CELLS, and
// cell_size(axis), which is the stride or 1.
enum { ROWS = THREADS / COLUMNS };

// Cell c starts at c * cell_size - padding. The windows that touch it are among these many, the last of which is
// the last to start in or before it.
constexpr INLINE int reach(int axis) { return (size(axis) - 1) * dilation(axis) / stride(axis) + 1; }
constexpr INLINE offset cells(int axis) { return (wide_extent(axis) + padding(axis) - 1) / cell_size(axis) + 1; }
template <class F> constexpr INLINE int product(F factor) {
    int result = 1;
    for (int axis = 0; axis < SPATIAL; axis++)
        result *= factor(axis);
    return result;
}
enum { WINDOWS = product(reach), CELL = product(cell_size), UNROLLED = WINDOWS <= 9 ? WINDOWS : 1 };

// Pixel `member` of a cell, or -1 if it is padding.
INLINE offset pixel_of(offset cell, int member) {
    offset pixel = 0, step = 1;
    bool inside = true;
    EACH(i, SPATIAL) {
        const int axis = SPATIAL - 1 - i;
        const offset at = peel(cell, cells(axis)) * cell_size(axis) + peel(member, cell_size(axis)) - padding(axis);
        inside &= at >= 0 && at < wide_extent(axis);
        pixel += at * step;
        step *= wide_extent(axis);
    }
    return inside ? pixel + cell * step : -1;
}

// The output pixel of one of a cell's windows, or -1 if there is none.
INLINE offset window_of(offset cell, int window) {
    offset pixel = 0, step = 1;
    bool inside = true;
    EACH(i, SPATIAL) {
        const int axis = SPATIAL - 1 - i;
        const offset at = peel(cell, cells(axis)) / (stride(axis) / cell_size(axis)) - peel(window, reach(axis));
        inside &= at >= 0 && at < narrow_extent(axis);
        pixel += at * step;
        step *= narrow_extent(axis);
    }
    return inside ? pixel + cell * step : -1;
}

// The tap of that window which lies on that member, or -1.
INLINE int tap_of(offset cell, int window, int member) {
    int tap = 0, step = 1;
    bool touches = true;
    EACH(i, SPATIAL) {
        const int axis = SPATIAL - 1 - i;
        const int distance = peel(cell, cells(axis)) % (stride(axis) / cell_size(axis)) +
                             peel(member, cell_size(axis)) + peel(window, reach(axis)) * stride(axis);
        touches &= distance % dilation(axis) == 0 && distance / dilation(axis) < size(axis);
        tap += distance / dilation(axis) * step;
        step *= size(axis);
    }
    return touches ? tap : -1;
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
        for (offset cell = offset(blockIdx.x) * ROWS + row; cell < CELLS; cell += gridDim.x * ROWS) {
            epilogue.centre();
            Epilogue::Loaded out[CELL];
            EACH(m, CELL) if (const offset pixel = pixel_of(cell, m); pixel >= 0) epilogue.load(out[m], pixel);
            Lane<T> sums[CELL][LANES] = {};
#pragma unroll 1
            for (int first = 0; first < WINDOWS; first += UNROLLED) {
                Prologue::Loaded in[UNROLLED];
                Vec<Tap, LANES> taps[UNROLLED];
                EACH(w, UNROLLED) if (const offset pixel = window_of(cell, first + w); pixel >= 0) {
                    prologue.load(in[w], pixel);
                    taps[w].load(address<Tap>(words.at[1]) + (pixel * VECTORS + vector) * LANES);
                }
                EACH(w, UNROLLED) if (window_of(cell, first + w) >= 0) {
                    const auto dy = prologue.apply(in[w]);
                    EACH(m, CELL) if (const int tap = tap_of(cell, first + w, m); tap >= 0)
                        EACH(i, LANES) if (taps[w].at(i) == tap) sums[m][i] += dy.get(i);
                }
            }
            EACH(m, CELL) if (pixel_of(cell, m) >= 0) {
                out[m].x0.set(sums[m]);
                epilogue.apply(out[m]);
            }
        }
    }
    epilogue.finish(Fold{ROWS, COLUMNS, row, column, blockIdx.y, blockIdx.x, gridDim.x, words.at}, VECTORS, PIXELS);
}
