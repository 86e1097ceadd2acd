// One function for each transform and size, all from one body. Every coefficient folds to a constant.
#include "backends/cpu/kernels/winograd/lines.h"

typedef enum { WINDOW, EVALUATION, COMBINATION } Matrix;

#define EACH(i, count) UNROLLED for (int i = 0; (i) < (count); (i)++)

// Keeps one moving pointer. Otherwise the compiler gives each value a pointer of its own, and spills them.
#define ADVANCE(pointer, step)                                                                                         \
    do {                                                                                                               \
        (pointer) += (step);                                                                                           \
        __asm__("" : "+r"(pointer));                                                                                   \
    } while (0)

// Of the points that are short binary fractions, these amplify rounding errors least.
ALWAYS_INLINE double positive_point(int pairs, int pair) {
    if (pairs == 2)
        return pair == 0 ? 0.625 : 1.5;
    return pair == 0 ? 1 : pair == 1 ? 0.5 : 2;
}

ALWAYS_INLINE double point_power(int pairs, int pair, int exponent) {
    double power = 1;
    EACH(i, MAX_POINTS) power *= i < exponent ? positive_point(pairs, pair) : 1;
    return power;
}

// The coefficient of z^degree in the product of z - a^2 over all pairs but `skipped`.
ALWAYS_INLINE double coefficient(int pairs, int skipped, int degree) {
    double c0 = 1, c1 = 0, c2 = 0, c3 = 0;
    EACH(pair, pairs) {
        const double root = point_power(pairs, pair, 2);
        if (pair != skipped)
            c3 = c2 - root * c3, c2 = c1 - root * c2, c1 = c0 - root * c1, c0 = -root * c0;
    }
    return degree == 0 ? c0 : degree == 1 ? c1 : degree == 2 ? c2 : c3;
}

ALWAYS_INLINE void window(int pairs, const vec *in, vec *out) {
    const int last = 2 * pairs + 1;
    out[0] = in[0];
    out[last] = in[last];
    EACH(i, pairs) {
        out[0] += (real)(coefficient(pairs, -1, i + 1) / coefficient(pairs, -1, 0)) * in[2 * i + 2];
        out[last] += (real)coefficient(pairs, -1, i) * in[2 * i + 1];
    }
    EACH(pair, pairs) {
        vec even = in[last - 1], odd = in[last - 2];
        EACH(i, pairs - 1) {
            even += (real)coefficient(pairs, pair, i) * in[2 * i + 2];
            odd += (real)coefficient(pairs, pair, i) * in[2 * i + 1];
        }
        double divisor = 0;
        EACH(i, pairs) divisor += 2 * coefficient(pairs, pair, i) * point_power(pairs, pair, 2 * i + 2);
        const real factor = (real)(positive_point(pairs, pair) / divisor);
        even *= (real)(1 / divisor);
        out[2 * pair + 1] = factor * odd + even;
        out[2 * pair + 2] = -factor * odd + even;
    }
}

ALWAYS_INLINE void evaluate(int pairs, int terms, const vec *in, vec *out) {
    out[0] = in[0];
    out[2 * pairs + 1] = in[terms - 1];
    EACH(pair, pairs) {
        vec even = in[0], odd = in[1];
        EACH(i, (terms - 1) / 2) even += (real)point_power(pairs, pair, 2 * i + 2) * in[2 * i + 2];
        EACH(i, (terms - 2) / 2) odd += (real)point_power(pairs, pair, 2 * i + 2) * in[2 * i + 3];
        out[2 * pair + 1] = even + (real)positive_point(pairs, pair) * odd;
        out[2 * pair + 2] = even - (real)positive_point(pairs, pair) * odd;
    }
}

ALWAYS_INLINE void combine(int pairs, int terms, const vec *in, vec *out) {
    EACH(i, terms) out[i] = i == 0 ? in[0] : i == terms - 1 ? in[2 * pairs + 1] : -(vec){0};
    EACH(pair, pairs) {
        const vec sum = in[2 * pair + 1] + in[2 * pair + 2], difference = in[2 * pair + 1] - in[2 * pair + 2];
        EACH(i, terms) out[i] += (real)point_power(pairs, pair, i) * (i % 2 ? difference : sum);
    }
}

ALWAYS_INLINE void load_line(int count, vec *values, const real *from, int64_t step, unsigned read, int lanes) {
    if (__builtin_expect(read == bit_range(0, count) && lanes == LANES, true)) {
        EACH(i, count) {
            values[i] = vec_load(from);
            ADVANCE(from, step);
        }
        return;
    }
    EACH(i, count) {
        values[i] = read >> i & 1 ? vec_load_some(from, lanes) : (vec){0};
        ADVANCE(from, step);
    }
}

ALWAYS_INLINE void store_line(int count, const vec *values, real *to, int64_t step, unsigned written, int lanes) {
    if (__builtin_expect(written == bit_range(0, count) && lanes == LANES, true)) {
        EACH(i, count) {
            vec_store(to, values[i]);
            ADVANCE(to, step);
        }
        return;
    }
    EACH(i, count) {
        if (written >> i & 1)
            vec_store_some(to, values[i], lanes);
        ADVANCE(to, step);
    }
}

// simple_apply on a whole line, which tests each term once. `residual` is the line's own.
ALWAYS_INLINE void finish_line(int count, vec *values, const Simple *simple, int64_t channel, const vec *residual) {
    if (simple->shift)
        EACH(i, count) values[i] -= vec_load(simple->shift + channel);
    if (simple->scale)
        EACH(i, count) values[i] *= vec_load(simple->scale + channel);
    if (simple->bias)
        EACH(i, count) values[i] += vec_load(simple->bias + channel);
    if (simple->residual)
        EACH(i, count) values[i] += residual[i];
    if (simple->clips) {
        const vec low = vec_splat(simple->low), high = vec_splat(simple->high);
        EACH(i, count) values[i] = vec_at_most(vec_at_least(values[i], low), high);
    } else if (simple->slope) {
        const vec slope = vec_load(simple->slope + channel);
        EACH(i, count) values[i] = vec_select(values[i] < 0, values[i] * slope, values[i]);
    }
}

ALWAYS_INLINE void transform(Matrix matrix, int pairs, int terms, bool finished, const Lines *lines) {
    const int points = 2 * pairs + 2;
    const int in_count = matrix == EVALUATION ? terms : points, out_count = matrix == COMBINATION ? terms : points;
    const int64_t from_step = lines->from_step, to_step = lines->to_step, channels = lines->channels;
    const unsigned read = lines->read, written = lines->written;
    vec poison = {0};
    for (int64_t outer = 0; outer < lines->outer.count; outer++) {
        const real *from = lines->from + outer * lines->outer.from;
        real *to = lines->to + outer * lines->outer.to;
        for (int64_t left = lines->inner.count; left > 0; left--, from += lines->inner.from, to += lines->inner.to) {
            for (int64_t channel = 0; channel < channels; channel += LANES) {
                const int lanes = (int)MIN(LANES, channels - channel);
                vec in[MAX_POINTS], out[MAX_POINTS];
                load_line(in_count, in, from + channel, from_step, read, matrix == COMBINATION ? LANES : lanes);
                if (matrix == WINDOW)
                    window(pairs, in, out);
                else if (matrix == EVALUATION)
                    evaluate(pairs, terms, in, out);
                else
                    combine(pairs, terms, in, out);
                if (finished) {
                    const Finish *finish = lines->finish;
                    vec sum = out[0];
                    EACH(i, terms - 2) sum += out[i + 1];
                    if (written >> (terms - 1)) // only the last result depends on infinity, which may be unset
                        sum += out[terms - 1];
                    poison += sum * 0;
                    if (finish->simple.residual)
                        load_line(terms, in, finish->simple.residual + (to + channel - finish->view), to_step, written,
                                  lanes);
                    finish_line(terms, out, &finish->simple, finish->channel + channel, in);
                }
                store_line(out_count, out, to + channel, to_step, written, finished ? lanes : LANES);
            }
        }
    }
    if (finished)
        lines->finish->poison += poison;
}

// clang-format off
#define PAIRS(SIZE) SIZE(0) SIZE(1) SIZE(2) SIZE(3)
#define PAIRS_AND_TERMS(SIZE) \
    SIZE(0, 1) \
    SIZE(1, 2) SIZE(1, 3) \
    SIZE(2, 2) SIZE(2, 3) SIZE(2, 4) SIZE(2, 5) \
    SIZE(3, 2) SIZE(3, 3) SIZE(3, 4) SIZE(3, 5) SIZE(3, 6) SIZE(3, 7)

#define DEFINE_WINDOW(pairs) \
    static void window_##pairs(const Lines *lines) { transform(WINDOW, pairs, 0, false, lines); }
#define DEFINE_POLYNOMIALS(pairs, terms) \
    static void evaluation_##pairs##_##terms(const Lines *lines) { transform(EVALUATION, pairs, terms, false, lines); } \
    static void combination_##pairs##_##terms(const Lines *lines) { \
        if (lines->finish) \
            transform(COMBINATION, pairs, terms, true, lines); \
        else \
            transform(COMBINATION, pairs, terms, false, lines); \
    }
PAIRS(DEFINE_WINDOW)
PAIRS_AND_TERMS(DEFINE_POLYNOMIALS)

#define WINDOW_ENTRY(pairs) window_##pairs,
#define EVALUATION_ENTRY(pairs, terms) [pairs][terms] = evaluation_##pairs##_##terms,
#define COMBINATION_ENTRY(pairs, terms) [pairs][terms] = combination_##pairs##_##terms,
static const LineTransform windows[] = {PAIRS(WINDOW_ENTRY)};
static const LineTransform evaluations[MAX_POINTS / 2][MAX_POINTS] = {PAIRS_AND_TERMS(EVALUATION_ENTRY)};
static const LineTransform combinations[MAX_POINTS / 2][MAX_POINTS] = {PAIRS_AND_TERMS(COMBINATION_ENTRY)};
// clang-format on

LineTransform window_transform(int points) { return windows[(points - 1) / 2]; }
LineTransform evaluation_transform(int points, int terms) { return evaluations[(points - 1) / 2][terms]; }
LineTransform combination_transform(int points, int terms) { return combinations[(points - 1) / 2][terms]; }
