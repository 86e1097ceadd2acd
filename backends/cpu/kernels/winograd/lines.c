// Transforms along one axis, of every size.
#include "backends/cpu/kernels/winograd/finish.h"
#include "backends/cpu/kernels/winograd/line.h"

enum { PEAKS = VEC_REGISTERS == 32 ? 4 : 2 }; // kept apart, so that none waits for the one before

static const vec zeros[PIECE_VECTORS];

// Constant once inlined.
typedef struct {
    Matrix matrix;
    int points, terms;
    bool is_bf16; // the side away from the points
} Form;

ALWAYS_INLINE bool has_tail(int64_t whole, int64_t channels, bool is_bf16) {
    return (VEC_BYTES == 64 || !is_bf16) && __builtin_expect(whole < channels, false); // see converts_in_registers
}

// An odd count of points is served by the next even one, with infinity neither read nor written.
ALWAYS_INLINE void enter_line(Form form, const Factors *factors, const char *const *from, int64_t channel, int lanes,
                              real *to, int64_t step, bool has_infinity, vec *peaks) {
    const int ins = values_in(form.matrix, form.points, form.terms);
    vec in[MAX_POINTS], out[MAX_POINTS];
    EACH(i, ins) in[i] = load_channels(from[i] + channel * value_size(form.is_bf16), lanes, form.is_bf16);
    if (peaks)
        EACH(i, ins) peaks[i % PEAKS] = raise_peak(peaks[i % PEAKS], in[i]);
    transform_line(form.matrix, form.points, form.terms, factors, in, out);
    EACH(i, form.points - 1) {
        vec_store(to, out[i]);
        ADVANCE(to, step);
    }
    if (has_infinity)
        vec_store(to, out[form.points - 1]);
}

// Values outside the image are read from `zeros`, which leaves no test in the innermost loop.
ALWAYS_INLINE void enter(Form form, const Lines *lines, const char *from, real *to, int64_t channels, bool finds_peak) {
    const int ins = values_in(form.matrix, form.points, form.terms);
    const int64_t step = lines->to_step, whole = channels / LANES * LANES, size = value_size(form.is_bf16);
    const Factors factors = factors_of(form.points);
    const bool has_infinity = lines->has_infinity;
    vec kept[PEAKS] = {0}, *peaks = finds_peak ? kept : NULL;
    int64_t moves[MAX_POINTS];
    EACH(i, ins) moves[i] = lines->inside >> i & 1 ? lines->inner.from * size : 0;
    for (int64_t outer = lines->outer.count; outer > 0;
         outer--, from += lines->outer.from * size, to += lines->outer.to) {
        const char *values[MAX_POINTS];
        EACH(i, ins) values[i] = lines->inside >> i & 1 ? from + i * lines->from_step * size : (const char *)zeros;
        real *line = to;
        for (int64_t inner = lines->inner.count; inner > 0; inner--, line += lines->inner.to) {
            for (int64_t channel = 0; channel < whole; channel += LANES) {
                OPAQUE(channel);
                enter_line(form, &factors, values, channel, LANES, line + channel, step, has_infinity, peaks);
            }
            if (has_tail(whole, channels, form.is_bf16))
                enter_line(form, &factors, values, whole, (int)(channels % LANES), line + whole, step, has_infinity,
                           peaks);
            EACH(i, ins) values[i] += moves[i];
        }
    }
    if (finds_peak)
        EACH(i, PEAKS) *lines->peak = raise_peak(*lines->peak, kept[i]);
}

ALWAYS_INLINE void leave_line(Form form, const Factors *factors, const real *from, int64_t step, bool has_infinity,
                              vec *out) {
    vec in[MAX_POINTS];
    EACH(i, form.points - 1) {
        in[i] = vec_load(from);
        ADVANCE(from, step);
    }
    in[form.points - 1] = vec_load(has_infinity ? from : (const real *)zeros);
    transform_line(form.matrix, form.points, form.terms, factors, in, out);
}

// Results outside the image, which are the last, are stored in the place of the first and before it.
ALWAYS_INLINE void leave(Form form, const Lines *lines, const real *from, char *to, int64_t channels, Finish *finish) {
    const int outs = values_out(form.matrix, form.points, form.terms);
    const int64_t step = lines->from_step, whole = finish ? channels / LANES * LANES : channels;
    const int64_t size = value_size(form.is_bf16);
    const Factors factors = factors_of(form.points);
    const bool has_infinity = lines->has_infinity;
    const vec_mask has_last = (vec_mask){0} - (real_bits)(lines->inside >> (outs - 1) & 1);
    int64_t offsets[MAX_POINTS];
    EACH(i, outs) offsets[i] = i && lines->inside >> i & 1 ? i * lines->to_step * size : 0;
    vec poison = {0}, out[MAX_POINTS];
    for (int64_t outer = lines->outer.count; outer > 0;
         outer--, from += lines->outer.from, to += lines->outer.to * size) {
        const real *source = from;
        char *line = to;
        for (int64_t inner = lines->inner.count; inner > 0;
             inner--, source += lines->inner.from, line += lines->inner.to * size) {
            for (int64_t channel = 0; channel < whole; channel += LANES) {
                char *place = line + channel * size;
                OPAQUE(place);
                leave_line(form, &factors, source + channel, step, has_infinity, out);
                if (finish)
                    poison += finish_values(finish, outs, out, has_last,
                                            (Targets){place, offsets, channel, LANES, form.is_bf16});
                else
                    EACH(i, outs) vec_store((real *)(place + offsets[outs - 1 - i]), out[outs - 1 - i]);
            }
            if (finish && has_tail(whole, channels, form.is_bf16)) {
                leave_line(form, &factors, source + whole, step, has_infinity, out);
                poison += finish_values(
                    finish, outs, out, has_last,
                    (Targets){line + whole * size, offsets, whole, (int)(channels % LANES), form.is_bf16});
            }
        }
    }
    if (finish)
        finish->poison += poison;
}

ALWAYS_INLINE void transform(Matrix matrix, int points, int terms, const Lines *lines, const void *from, void *to,
                             int64_t channels) {
    const Form reals = {matrix, points, terms}, halves = {matrix, points, terms, true};
    const bool is_bf16 = REAL_BITS == 32 && matrix != SPREAD && lines->is_bf16;
    if (!leaves_points(matrix) && is_bf16)
        enter(halves, lines, from, to, channels, true);
    else if (!leaves_points(matrix) && lines->peak)
        enter(reals, lines, from, to, channels, true);
    else if (!leaves_points(matrix))
        enter(reals, lines, from, to, channels, false);
    else if (is_bf16 && lines->finish)
        leave(halves, lines, from, to, channels, lines->finish);
    else if (lines->finish)
        leave(reals, lines, from, to, channels, lines->finish);
    else
        leave(reals, lines, from, to, channels, NULL);
}

// clang-format off
#if REAL_BITS == 32
#define LONG_POLYNOMIALS(SIZE, matrix) \
    SIZE(matrix, 10, 3) SIZE(matrix, 10, 4) SIZE(matrix, 10, 5) SIZE(matrix, 10, 6) SIZE(matrix, 10, 7) SIZE(matrix, 10, 8) \
    SIZE(matrix, 12, 5) SIZE(matrix, 12, 6) SIZE(matrix, 12, 7) SIZE(matrix, 12, 8)
#define LONG_WINDOWS(SIZE, matrix) SIZE(matrix, 10, 0) SIZE(matrix, 12, 0)
#else
#define LONG_POLYNOMIALS(SIZE, matrix)
#define LONG_WINDOWS(SIZE, matrix)
#endif
#define POLYNOMIALS(SIZE, matrix) LONG_POLYNOMIALS(SIZE, matrix) \
    SIZE(matrix, 4, 2) SIZE(matrix, 4, 3) \
    SIZE(matrix, 6, 2) SIZE(matrix, 6, 3) SIZE(matrix, 6, 4) SIZE(matrix, 6, 5) \
    SIZE(matrix, 8, 2) SIZE(matrix, 8, 3) SIZE(matrix, 8, 4) SIZE(matrix, 8, 5) SIZE(matrix, 8, 6) SIZE(matrix, 8, 7)
#define WINDOWS(SIZE, matrix) SIZE(matrix, 4, 0) SIZE(matrix, 6, 0) SIZE(matrix, 8, 0) LONG_WINDOWS(SIZE, matrix)
#define SIZES(SIZE) WINDOWS(SIZE, WINDOW) WINDOWS(SIZE, SPREAD) POLYNOMIALS(SIZE, EVALUATION) POLYNOMIALS(SIZE, COMBINATION)

#define DEFINE(matrix, points, terms) \
    static void lines_##matrix##_##points##_##terms( \
        const Lines *lines, const void *from, void *to, int64_t channels) { \
        transform(matrix, points, terms, lines, from, to, channels); \
    }
SIZES(DEFINE)

#define ENTRY(matrix, points, terms) [matrix][(points) / 2 - 1][terms] = lines_##matrix##_##points##_##terms,
static const LineTransform transforms[SPREAD + 1][MAX_POINTS / 2][MAX_POINTS] = {SIZES(ENTRY)};
// clang-format on

LineTransform line_transform(Matrix matrix, int points, int terms) {
    return transforms[matrix][(points - 1) / 2][has_terms(matrix) ? terms : 0];
}
