// Transforms of 3x3 filters in one pass, with the values between the two axes in registers as far as they fit.
#include "backends/cpu/kernels/winograd/line.h"

ALWAYS_INLINE vec transform_filter(Matrix matrix, int points, const Factors *factors, const Tiles *tiles,
                                   const real *from, real *to) {
    const int ins = values_in(matrix, points, PLANE_TAPS), outs = values_out(matrix, points, PLANE_TAPS);
    const int64_t from_step = tiles->from.strides[WIDTH], to_step = tiles->to.strides[WIDTH];
    vec plane[MAX_POINTS][MAX_POINTS], in[MAX_POINTS], out[MAX_POINTS], sum = {0};
    EACH(row, ins) EACH(column, ins) {
        plane[column][row] = in[column] = vec_load(from);
        ADVANCE(from, from_step);
        if (matrix == COMBINATION && column == ins - 1) {
            transform_line(matrix, points, PLANE_TAPS, factors, in, out);
            EACH(i, PLANE_TAPS) plane[i][row] = out[i];
        }
    }
    EACH(column, PLANE_TAPS) {
        transform_line(matrix, points, PLANE_TAPS, factors, plane[column], out);
        EACH(row, outs) plane[column][row] = out[row];
    }
    EACH(row, outs) {
        EACH(column, PLANE_TAPS) out[column] = in[column] = plane[column][row];
        if (matrix == EVALUATION)
            transform_line(matrix, points, PLANE_TAPS, factors, in, out);
        EACH(column, outs) {
            sum += out[column];
            vec_store(to, out[column]);
            ADVANCE(to, to_step);
        }
    }
    return sum * 0;
}

ALWAYS_INLINE void transform(Matrix matrix, int points, const Tiles *given) {
    const Tiles tiles = *given;
    const Factors factors = factors_of(points);
    const real *from = tiles.from.data, *ahead = tiles.ahead ? tiles.ahead : from;
    real *to = tiles.to.data;
    const int64_t ahead_step = tiles.ahead ? AHEAD_VECTORS * LANES : 0;
    vec poison = {0};
    for (int64_t tile = 0; tile < tiles.count; tile++)
        for (int64_t channel = 0; channel < tiles.channels; channel += LANES, ahead += ahead_step) {
            if (matrix == EVALUATION)
                EACH(i, AHEAD_VECTORS * VEC_BYTES / CACHE_LINE)
            __builtin_prefetch((const char *)ahead + i * CACHE_LINE, 0, 2);
            poison += transform_filter(matrix, points, &factors, &tiles, from + tile * tiles.from.next + channel,
                                       to + tile * tiles.to.next + channel);
        }
    if (matrix == COMBINATION)
        tiles.finish->poison += poison;
}

// clang-format off
#if REAL_BITS == 32
#define LONG_POINTS(SIZE, matrix) SIZE(matrix, 9) SIZE(matrix, 10)
#else
#define LONG_POINTS(SIZE, matrix)
#endif
#define POINTS(SIZE, matrix) SIZE(matrix, 4) SIZE(matrix, 6) SIZE(matrix, 7) SIZE(matrix, 8) LONG_POINTS(SIZE, matrix)
#define SIZES(SIZE) POINTS(SIZE, EVALUATION) POINTS(SIZE, COMBINATION)

#define DEFINE(matrix, points) \
    static void planes_##matrix##_##points(const Tiles *tiles) { transform(matrix, points, tiles); }
SIZES(DEFINE)

#define ENTRY(matrix, points) [matrix][points] = planes_##matrix##_##points,
static const PlaneTransform transforms[SPREAD + 1][MAX_POINTS + 1] = {SIZES(ENTRY)};
// clang-format on

PlaneTransform plane_transform(Matrix matrix, int points) { return transforms[matrix][points]; }
