// Transforms along one axis, of every size.
#include "backends/cpu/kernels/winograd/line.h"

enum { PEAKS = VEC_REGISTERS == 32 ? 4 : 2 }; // kept apart, so that none waits for the one before

static const vec zeros[PIECE_VECTORS];

// An odd count of points is served by the next even one, with infinity neither read nor written.
ALWAYS_INLINE void enter_line(Matrix matrix, int points, int terms, const Factors *factors, const real *const *from,
                              int64_t channel, int lanes, real *to, int64_t step, bool has_infinity, vec *peaks) {
    vec in[MAX_POINTS], out[MAX_POINTS];
    EACH(i, values_in(matrix, points, terms)) in[i] = vec_load_some(from[i] + channel, lanes);
    if (peaks)
        EACH(i, values_in(matrix, points, terms)) peaks[i % PEAKS] = raise_peak(peaks[i % PEAKS], in[i]);
    transform_line(matrix, points, terms, factors, in, out);
    EACH(i, points - 1) {
        vec_store(to, out[i]);
        ADVANCE(to, step);
    }
    if (has_infinity)
        vec_store(to, out[points - 1]);
}

// Values outside the image are read from `zeros`, which leaves no test in the innermost loop.
ALWAYS_INLINE void enter(Matrix matrix, int points, int terms, const Lines *lines, const real *from, real *to,
                         int64_t channels, bool finds_peak) {
    const int ins = values_in(matrix, points, terms);
    const int64_t step = lines->to_step, whole = channels / LANES * LANES;
    const Factors factors = factors_of(points);
    const bool has_infinity = lines->has_infinity;
    vec kept[PEAKS] = {0}, *peaks = finds_peak ? kept : NULL;
    int64_t moves[MAX_POINTS];
    EACH(i, ins) moves[i] = lines->inside >> i & 1 ? lines->inner.from : 0;
    for (int64_t outer = lines->outer.count; outer > 0; outer--, from += lines->outer.from, to += lines->outer.to) {
        const real *values[MAX_POINTS];
        EACH(i, ins) values[i] = lines->inside >> i & 1 ? from + i * lines->from_step : (const real *)zeros;
        real *line = to;
        for (int64_t inner = lines->inner.count; inner > 0; inner--, line += lines->inner.to) {
            for (int64_t channel = 0; channel < whole; channel += LANES) {
                OPAQUE(channel);
                enter_line(matrix, points, terms, &factors, values, channel, LANES, line + channel, step, has_infinity,
                           peaks);
            }
            if (__builtin_expect(whole < channels, false))
                enter_line(matrix, points, terms, &factors, values, whole, (int)(channels % LANES), line + whole, step,
                           has_infinity, peaks);
            EACH(i, ins) values[i] += moves[i];
        }
    }
    if (finds_peak)
        EACH(i, PEAKS) *lines->peak = raise_peak(*lines->peak, kept[i]);
}

ALWAYS_INLINE void leave_line(Matrix matrix, int points, int terms, const Factors *factors, const real *from,
                              int64_t step, bool has_infinity, vec *out) {
    vec in[MAX_POINTS];
    EACH(i, points - 1) {
        in[i] = vec_load(from);
        ADVANCE(from, step);
    }
    in[points - 1] = vec_load(has_infinity ? from : (const real *)zeros);
    transform_line(matrix, points, terms, factors, in, out);
}

// The terms of simple_apply before and after the residual, each tested once for a line.
ALWAYS_INLINE void scale_values(int count, vec *values, const Simple *simple, int64_t channel) {
    if (simple->shift)
        EACH(i, count) values[i] -= vec_load(simple->shift + channel);
    if (simple->scale)
        EACH(i, count) values[i] *= vec_load(simple->scale + channel);
    if (simple->bias)
        EACH(i, count) values[i] += vec_load(simple->bias + channel);
}

ALWAYS_INLINE void activate_values(int count, vec *values, const Simple *simple, int64_t channel) {
    if (simple->clips) {
        const vec low = vec_splat(simple->low), high = vec_splat(simple->high);
        EACH(i, count) values[i] = vec_at_most(vec_at_least(values[i], low), high);
    } else if (simple->slope) {
        const vec slope = vec_load(simple->slope + channel);
        EACH(i, count) values[i] = vec_select(values[i] < 0, values[i] * slope, values[i]);
    }
}

// Results outside the image, which are the last, are stored in the place of the first and before it.
ALWAYS_INLINE vec finish_values(int count, vec *values, real *to, const int64_t *offsets, int lanes, vec_mask has_last,
                                const Finish *finish, int64_t channel) {
    // Only the last result depends on infinity, which is skipped where it can be.
    vec sum = (vec)((vec_mask)values[count - 1] & has_last);
    EACH(i, count - 1) sum += values[i];
    const Simple *simple = finish->simple;
    if (simple) {
        scale_values(count, values, simple, finish->channel + channel);
        if (simple->residual) {
            const real *residual = simple->residual + (to - finish->view);
            EACH(i, count) values[i] += vec_load_some(residual + offsets[i], lanes);
        }
        activate_values(count, values, simple, finish->channel + channel);
    }
    EACH(i, count) vec_store_some(to + offsets[count - 1 - i], values[count - 1 - i], lanes);
    return sum * 0;
}

ALWAYS_INLINE void leave(Matrix matrix, int points, int terms, const Lines *lines, const real *from, real *to,
                         int64_t channels, Finish *finish) {
    const int outs = values_out(matrix, points, terms);
    const int64_t step = lines->from_step, whole = finish ? channels / LANES * LANES : channels;
    const Factors factors = factors_of(points);
    const bool has_infinity = lines->has_infinity;
    const vec_mask has_last = (vec_mask){0} - (real_bits)(lines->inside >> (outs - 1) & 1);
    int64_t offsets[MAX_POINTS];
    EACH(i, outs) offsets[i] = i && lines->inside >> i & 1 ? i * lines->to_step : 0;
    vec poison = {0}, out[MAX_POINTS];
    for (int64_t outer = lines->outer.count; outer > 0; outer--, from += lines->outer.from, to += lines->outer.to) {
        const real *source = from;
        real *line = to;
        for (int64_t inner = lines->inner.count; inner > 0;
             inner--, source += lines->inner.from, line += lines->inner.to) {
            for (int64_t channel = 0; channel < whole; channel += LANES) {
                real *place = line + channel;
                OPAQUE(place);
                leave_line(matrix, points, terms, &factors, source + channel, step, has_infinity, out);
                if (finish)
                    poison += finish_values(outs, out, place, offsets, LANES, has_last, finish, channel);
                else
                    EACH(i, outs) vec_store(place + offsets[outs - 1 - i], out[outs - 1 - i]);
            }
            if (finish && __builtin_expect(whole < channels, false)) {
                leave_line(matrix, points, terms, &factors, source + whole, step, has_infinity, out);
                poison +=
                    finish_values(outs, out, line + whole, offsets, (int)(channels % LANES), has_last, finish, whole);
            }
        }
    }
    if (finish)
        finish->poison += poison;
}

ALWAYS_INLINE void transform(Matrix matrix, int points, int terms, const Lines *lines, const real *from, real *to,
                             int64_t channels) {
    if (!leaves_points(matrix) && lines->peak)
        enter(matrix, points, terms, lines, from, to, channels, true);
    else if (!leaves_points(matrix))
        enter(matrix, points, terms, lines, from, to, channels, false);
    else if (lines->finish)
        leave(matrix, points, terms, lines, from, to, channels, lines->finish);
    else
        leave(matrix, points, terms, lines, from, to, channels, NULL);
}

// clang-format off
#define POLYNOMIALS(SIZE, matrix) \
    SIZE(matrix, 4, 2) SIZE(matrix, 4, 3) \
    SIZE(matrix, 6, 2) SIZE(matrix, 6, 3) SIZE(matrix, 6, 4) SIZE(matrix, 6, 5) \
    SIZE(matrix, 8, 2) SIZE(matrix, 8, 3) SIZE(matrix, 8, 4) SIZE(matrix, 8, 5) SIZE(matrix, 8, 6) SIZE(matrix, 8, 7)
#define WINDOWS(SIZE, matrix) SIZE(matrix, 4, 0) SIZE(matrix, 6, 0) SIZE(matrix, 8, 0)
#define SIZES(SIZE) WINDOWS(SIZE, WINDOW) WINDOWS(SIZE, SPREAD) POLYNOMIALS(SIZE, EVALUATION) POLYNOMIALS(SIZE, COMBINATION)

#define DEFINE(matrix, points, terms) \
    static void lines_##matrix##_##points##_##terms( \
        const Lines *lines, const real *from, real *to, int64_t channels) { \
        transform(matrix, points, terms, lines, from, to, channels); \
    }
SIZES(DEFINE)

#define ENTRY(matrix, points, terms) [matrix][(points) / 2 - 1][terms] = lines_##matrix##_##points##_##terms,
static const LineTransform transforms[SPREAD + 1][MAX_POINTS / 2][MAX_POINTS] = {SIZES(ENTRY)};
// clang-format on

LineTransform line_transform(Matrix matrix, int points, int terms) {
    return transforms[matrix][(points - 1) / 2][has_terms(matrix) ? terms : 0];
}
