// A sparse matrix along the middle axis. The table holds the starts, sources and weights of backends/common/taps.h.
//
// Given: T, LANES.
enum { COUNT, VECTORS, X_LENGTH, Y_LENGTH, TAP_COUNT };
typedef typename Either<is_float<T>, Lane<T>, f64>::Type Real;

KERNEL(1) {
    const i64 *sizes = words.at + SIZES;
    const offset vectors = sizes[VECTORS], y_length = sizes[Y_LENGTH], item = offset(blockIdx.x) * THREADS + threadIdx.x;
    const i64 *starts = address<i64>(words.at[TABLE]), *sources = starts + y_length + 1;
    const f64 *weights = (const f64 *)(sources + sizes[TAP_COUNT]);
    await_turn();
    if (item >= sizes[COUNT])
        return;
    offset outer = item;
    const offset vector = peel(outer, vectors), position = peel(outer, y_length);
    const auto *line = address<Vec<T, LANES>>(words.at[0]) + outer * offset(sizes[X_LENGTH]) * vectors + vector;
    const i64 begin = starts[position], end = starts[position + 1];
    Vec<T, LANES> y;
    if (end == begin + 1 && weights[begin] == 1) { // exact for every type
        y = line[offset(sources[begin]) * vectors];
    } else {
        Real sums[LANES] = {};
        for (i64 first = begin; first < end; first += 64) { // in parts, so that a long window's sum does not drift
            Real part[LANES] = {};
#pragma unroll 4
            for (i64 t = first; t < min(end, first + 64); t++) {
                const Vec<T, LANES> x = line[offset(sources[t]) * vectors];
                EACH(i, LANES) part[i] += Real(weights[t]) * x.template get<Real>(i);
            }
            EACH(i, LANES) sums[i] += part[i];
        }
        y.set(sums);
    }
    address<Vec<T, LANES>>(words.at[1])[item] = y;
}
