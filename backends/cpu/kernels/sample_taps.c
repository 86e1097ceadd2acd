#include "backends/cpu/kernels/sample_taps.h"

#include <tgmath.h>

#define EACH_POINT(i, count) SIMD for (int i = 0; i < (count); i++)

static int coordinate_for(const Sampler *sampler, int axis) {
    return sampler->sampling.units == UNITS_PIXELS ? axis : sampler->axes - 1 - axis;
}

// Applies border or reflection padding, and multiplies the slopes by its derivative. NaN goes to the first pixel.
static void move_inside(const Sampling *sampling, int32_t extent, int count, real *positions, real *slopes) {
    const real last = (real)(extent - 1), low = sampling->units == UNITS_EDGES ? (real)-0.5 : 0, span = last - 2 * low;
    if (sampling->padding == OUTSIDE_REFLECTION && span > 0)
        EACH_POINT(i, count) {
            const real distance = fabs(positions[i] - low), phase = distance - trunc(distance / (2 * span)) * 2 * span;
            const real slope = positions[i] < low ? -slopes[i] : slopes[i];
            slopes[i] = phase > span ? -slope : slope;
            positions[i] = low + (phase > span ? 2 * span - phase : phase);
        }
    EACH_POINT(i, count) {
        const real position = positions[i] > 0 ? positions[i] : 0, slope = positions[i] > 0 ? slopes[i] : 0;
        slopes[i] = position < last ? slope : 0;
        positions[i] = position < last ? position : last;
    }
}

// Gives the cell that each point lies in along one axis.
static void find_cells(const Sampler *sampler, const real *points, int axis, Block *block, real *cells) {
    const Sampling *sampling = &sampler->sampling;
    const int count = block->count, number = coordinate_for(sampler, axis);
    const int32_t extent = sampler->extents[axis];
    const bool in_pixels = sampling->units == UNITS_PIXELS;
    const real origin = in_pixels ? 0 : 1, shift = sampling->units == UNITS_EDGES ? (real)-0.5 : 0;
    const real scale = in_pixels ? 1 : (real)(extent - (sampling->units == UNITS_CENTRES)) / 2;
    real *positions = block->fractions[number], *slopes = block->slopes[number];
    if (sampler->axes == 2 && number == 0) // with known offsets, the loads become shuffles
        EACH_POINT(i, count) positions[i] = points[(ptrdiff_t)2 * i];
    else if (sampler->axes == 2)
        EACH_POINT(i, count) positions[i] = points[(ptrdiff_t)2 * i + 1];
    else
        for (int i = 0; i < count; i++)
            positions[i] = points[i * sampler->axes + number];
    EACH_POINT(i, count) {
        positions[i] = (positions[i] + origin) * scale + shift;
        slopes[i] = scale;
    }
    if (sampling->padding != OUTSIDE_ZEROS && sampling->filter != SAMPLE_CUBIC)
        move_inside(sampling, extent, count, positions, slopes);
    if (sampling->filter == SAMPLE_NEAREST) {
        EACH_POINT(i, count) cells[i] = rint(positions[i]);
        return;
    }
    EACH_POINT(i, count) {
        cells[i] = floor(positions[i]);
        positions[i] = fabs(positions[i]) == (real)INFINITY ? 0 : positions[i] - cells[i];
    }
}

// The taps over all axes are an outer product. It grows by an axis at a time, and in place, so tap 0 comes last.
void locate_points(const Sampler *sampler, const real *points, Block *block) {
    const Sampling *sampling = &sampler->sampling;
    const bool cubic = sampling->filter == SAMPLE_CUBIC;
    const int count = block->count;
    EACH_POINT(i, count) block->pixels[0][i] = 0;
    for (int axis = 0, known = 1; axis < sampler->axes; axis++, known *= sampler->axis_taps) {
        const int32_t extent = sampler->extents[axis];
        _Alignas(CACHE_LINE) BlockValues cells, at;
        _Alignas(CACHE_LINE) int32_t along[BLOCK_POINTS];
        find_cells(sampler, points, axis, block, cells);
        for (int tap = sampler->axis_taps - 1; tap >= 0; tap--) {
            EACH_POINT(i, count) at[i] = cells[i] + (real)(tap - cubic);
            if (cubic && sampling->padding != OUTSIDE_ZEROS)
                move_inside(sampling, extent, count, at, (BlockValues){0});
            EACH_POINT(i, count) along[i] = (int32_t)(((at[i] >= 0) & (at[i] < (real)extent)) ? at[i] : OUTSIDE);
            for (int earlier = 0; earlier < known; earlier++) {
                const int32_t *from = block->pixels[earlier];
                int32_t *to = block->pixels[tap * known + earlier];
                EACH_POINT(i, count) to[i] = (from[i] | along[i]) < 0 ? OUTSIDE : from[i] * extent + along[i];
            }
        }
    }
}

// One tap's weight along one coordinate, differentiated `order` times.
static void weigh_along(SampleFilter filter, int tap, int order, const Block *block, int number, real *weights) {
    // In the fraction, from the constant term up.
    static const real polynomials[][MOST_AXIS_TAPS][4] = {
        [SAMPLE_NEAREST] = {{1}},
        [SAMPLE_LINEAR] = {{1, -1}, {0, 1}},
        [SAMPLE_CUBIC] = {{0, -0.75F, 1.5F, -0.75F},
                          {1, 0, -2.25F, 1.25F},
                          {0, 0.75F, 1.5F, -1.25F},
                          {0, 0, -0.75F, 0.75F}},
    };
    const real *given = polynomials[filter][tap], *t = block->fractions[number], *slopes = block->slopes[number];
    real a = given[0], b = given[1], c = given[2], d = given[3];
    for (int i = 0; i < order; i++)
        a = b, b = 2 * c, c = 3 * d, d = 0;
    const int count = block->count;
    if (b == 0 && c == 0 && d == 0)
        EACH_POINT(i, count) weights[i] = a;
    else
        EACH_POINT(i, count) weights[i] = a + t[i] * (b + t[i] * (c + t[i] * d));
    for (int step = 0; step < order; step++)
        EACH_POINT(i, count) weights[i] *= slopes[i];
}

void weigh_taps(const Sampler *sampler, const Block *block, const real *scales, int derived, BlockValues *weights) {
    const int count = block->count;
    if (scales)
        EACH_POINT(i, count) weights[0][i] = scales[i];
    else
        EACH_POINT(i, count) weights[0][i] = 1;
    for (int axis = 0, known = 1; axis < sampler->axes; axis++, known *= sampler->axis_taps) {
        const int number = coordinate_for(sampler, axis),
                  order = sampler->sampling.orders[number] + (number == derived);
        for (int tap = sampler->axis_taps - 1; tap >= 0; tap--) {
            _Alignas(CACHE_LINE) BlockValues along;
            weigh_along(sampler->sampling.filter, tap, order, block, number, along);
            for (int earlier = 0; earlier < known; earlier++) {
                const real *from = weights[earlier];
                real *to = weights[tap * known + earlier];
                EACH_POINT(i, count) to[i] = from[i] * along[i];
            }
        }
    }
}
