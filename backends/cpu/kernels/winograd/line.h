// Winograd's transforms of one line of vectors, in registers. Once inlined, every coefficient folds to a constant.
//
// The points are 0, then pairs +a and -a, then infinity, which an odd count of points leaves out.
#pragma once

#include "backends/cpu/kernels/winograd/transforms.h"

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

// What the interpolation divides the products at a pair of points by.
ALWAYS_INLINE double divisor(int pairs, int pair) {
    double sum = 0;
    EACH(i, pairs) sum += 2 * coefficient(pairs, pair, i) * point_power(pairs, pair, 2 * i + 2);
    return sum;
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
        const real factor = (real)(positive_point(pairs, pair) / divisor(pairs, pair));
        even *= (real)(1 / divisor(pairs, pair));
        out[2 * pair + 1] = factor * odd + even;
        out[2 * pair + 2] = -factor * odd + even;
    }
}

ALWAYS_INLINE void spread(int pairs, const vec *in, vec *out) {
    const int last = 2 * pairs + 1;
    out[0] = in[0];
    out[last] = in[last];
    EACH(i, pairs) {
        out[2 * i + 2] = (real)(coefficient(pairs, -1, i + 1) / coefficient(pairs, -1, 0)) * in[0];
        out[2 * i + 1] = (real)coefficient(pairs, -1, i) * in[last];
    }
    EACH(pair, pairs) {
        const vec sum = in[2 * pair + 1] + in[2 * pair + 2], difference = in[2 * pair + 1] - in[2 * pair + 2];
        EACH(i, pairs) {
            const double factor = coefficient(pairs, pair, i) / divisor(pairs, pair);
            out[2 * i + 2] += (real)factor * sum;
            out[2 * i + 1] += (real)(factor * positive_point(pairs, pair)) * difference;
        }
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

ALWAYS_INLINE int values_in(Matrix matrix, int points, int terms) { return matrix == EVALUATION ? terms : points; }
ALWAYS_INLINE int values_out(Matrix matrix, int points, int terms) { return matrix == COMBINATION ? terms : points; }

// Both arrays hold MAX_POINTS.
ALWAYS_INLINE void transform_line(Matrix matrix, int points, int terms, vec *in, vec *out) {
    const int pairs = (points - 1) / 2;
    if (points % 2)
        in[points] = -(vec){0};
    if (matrix == WINDOW)
        window(pairs, in, out);
    else if (matrix == EVALUATION)
        evaluate(pairs, terms, in, out);
    else if (matrix == COMBINATION)
        combine(pairs, terms, in, out);
    else
        spread(pairs, in, out);
}

// Masked moves are free only with AVX-512.
ALWAYS_INLINE bool is_quick(int count, unsigned mask, int lanes) {
    return __builtin_expect(mask == bit_range(0, count) && (VEC_BYTES == 64 || lanes == LANES), true);
}

ALWAYS_INLINE void load_line(int count, vec *values, const real *from, int64_t step, unsigned read, int lanes) {
    if (is_quick(count, read, lanes)) {
        EACH(i, count) {
            values[i] = vec_load_some(from, VEC_BYTES == 64 ? lanes : LANES);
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
    if (is_quick(count, written, lanes)) {
        EACH(i, count) {
            vec_store_some(to, values[i], VEC_BYTES == 64 ? lanes : LANES);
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

// Stores results as simple_apply would leave them, testing each of its terms once for the line.
// Gives zeros if the results were finite.
ALWAYS_INLINE vec finish_line(int count, vec *values, real *to, int64_t step, unsigned written, int lanes,
                              const Finish *finish, int64_t channel) {
    vec sum = values[0];
    EACH(i, count - 2) sum += values[i + 1];
    if (written >> (count - 1)) // only the last result depends on infinity, which is skipped where it can be
        sum += values[count - 1];
    const Simple *simple = finish->simple;
    if (simple) {
        channel += finish->channel;
        if (simple->shift)
            EACH(i, count) values[i] -= vec_load(simple->shift + channel);
        if (simple->scale)
            EACH(i, count) values[i] *= vec_load(simple->scale + channel);
        if (simple->bias)
            EACH(i, count) values[i] += vec_load(simple->bias + channel);
        if (simple->residual) {
            vec residual[MAX_POINTS];
            load_line(count, residual, simple->residual + (to - finish->view), step, written, lanes);
            EACH(i, count) values[i] += residual[i];
        }
        if (simple->clips) {
            const vec low = vec_splat(simple->low), high = vec_splat(simple->high);
            EACH(i, count) values[i] = vec_at_most(vec_at_least(values[i], low), high);
        } else if (simple->slope) {
            const vec slope = vec_load(simple->slope + channel);
            EACH(i, count) values[i] = vec_select(values[i] < 0, values[i] * slope, values[i]);
        }
    }
    store_line(count, values, to, step, written, lanes);
    return sum * 0;
}
