// Winograd's transforms of one line of vectors, in registers. Once inlined, every coefficient folds to a constant.
//
// The points are 0, then pairs +a and -a, then infinity, which an odd count of points leaves out.
#pragma once

#include "backends/cpu/kernels/winograd/transforms.h"

enum { MAX_PAIRS = MAX_POINTS / 2 - 1, SHORT_PAIRS = SHORT_LINE / 2 - 1 };

// Of the points that are short binary fractions, these amplify rounding errors least. Long lines take two of them and
// their reciprocals, which round hardly more and let the pairs share sums.
ALWAYS_INLINE double positive_point(int pairs, int pair) {
    if (pairs > SHORT_PAIRS) {
        const double point = pair == 4 ? 1 : pair < 2 ? (pairs == 4 ? 1.25 : 1.4375) : pairs == 4 ? 2.375 : 2.75;
        return pair % 2 ? 1 / point : point;
    }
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
    double c0 = 1, c1 = 0, c2 = 0, c3 = 0, c4 = 0, c5 = 0;
    EACH(pair, pairs) {
        const double root = point_power(pairs, pair, 2);
        if (pair != skipped) {
            c5 = c4 - root * c5, c4 = c3 - root * c4, c3 = c2 - root * c3;
            c2 = c1 - root * c2, c1 = c0 - root * c1, c0 = -root * c0;
        }
    }
    return degree == 0 ? c0 : degree == 1 ? c1 : degree == 2 ? c2 : degree == 3 ? c3 : degree == 4 ? c4 : c5;
}

// What the interpolation divides the products at a pair of points by.
ALWAYS_INLINE double divisor(int pairs, int pair) {
    double sum = 0;
    EACH(i, pairs) sum += 2 * coefficient(pairs, pair, i) * point_power(pairs, pair, 2 * i + 2);
    return sum;
}

// With few registers, the compiler would load a constant anew for each use, and the loads would set the pace.
ALWAYS_INLINE vec held(double constant) {
    vec value = vec_splat((real)constant);
#if defined(__AVX2__) && VEC_REGISTERS == 16
    if (constant != 1)
        __asm__("" : "+x"(value));
#endif
    return value;
}

// The constants of the commonest transforms. Make them before the loops, and those that are not used vanish.
typedef struct {
    vec powers[MAX_PAIRS][MAX_POINTS - 1];
    vec even[MAX_PAIRS], odd[MAX_PAIRS];
    vec outermost, middle, root_sums[2];
} Factors;

ALWAYS_INLINE Factors factors_of(int points) {
    const int pairs = (points - 1) / 2;
    Factors factors;
    factors.outermost = held(5.25);
    factors.middle = held(2.25);
    EACH(k, 2) factors.root_sums[k] = held(point_power(pairs, 2 * k, 2) + point_power(pairs, 2 * k + 1, 2));
    EACH(pair, MAX(pairs, SHORT_PAIRS)) {
        EACH(i, MAX_POINTS - 1) factors.powers[pair][i] = held(point_power(pairs, pair, i));
        const double scale = (pairs == SHORT_PAIRS && pair == 2 ? 0.25 : 1) / divisor(pairs, pair);
        factors.even[pair] = held(scale);
        factors.odd[pair] =
            positive_point(pairs, pair) == 1 ? factors.even[pair] : held(scale * positive_point(pairs, pair));
    }
    return factors;
}

ALWAYS_INLINE void split_pair(const Factors *factors, int pair, vec even, vec odd, vec *out) {
    even *= factors->even[pair];
    out[2 * pair + 1] = even + factors->odd[pair] * odd;
    out[2 * pair + 2] = even - factors->odd[pair] * odd;
}

// The points 1, 1/2 and 2 let the pairs share four differences.
ALWAYS_INLINE void window_of_8(const Factors *factors, const vec *in, vec *out) {
    const vec four = factors->powers[2][2];
    const vec low_even = in[2] - in[4], high_even = in[6] - in[4], low_odd = in[1] - in[3], high_odd = in[5] - in[3];
    out[0] = in[0] - in[6] - factors->outermost * low_even;
    out[7] = in[7] - in[1] - factors->outermost * high_odd;
    split_pair(factors, 0, low_even + high_even - factors->middle * in[4], low_odd + high_odd - factors->middle * in[3],
               out);
    split_pair(factors, 1, high_even + four * low_even, high_odd + four * low_odd, out);
    split_pair(factors, 2, low_even + four * high_even, low_odd + four * high_odd, out);
}

// Applies to `in`, every other value of a window, the product of z - a^2 over all pairs but one, from `in[first]` on,
// for each pair. Gives the product over all pairs. A point and its reciprocal make the factor z^2 - s z + 1.
ALWAYS_INLINE vec half_window(int pairs, const Factors *factors, const vec *in, int first, vec *out) {
    vec values[5], quadratics[2][3];
    EACH(i, 5) values[i] = pairs == 5 ? in[2 * i + 2] - in[2 * i] : in[2 * i];
    EACH(k, 2) EACH(i, 3) quadratics[k][i] = values[i] + values[i + 2] - factors->root_sums[k] * values[i + 1];
    EACH(pair, 4) {
        const vec *others = quadratics[pair < 2] + first;
        out[pair] = others[1] - factors->powers[pair ^ 1][2] * others[0];
    }
    if (pairs == 5) {
        const vec *some = in + 2 * first;
        out[4] = some[0] + some[8] + (real)coefficient(pairs, 4, 1) * (some[2] + some[6]) +
                 (real)coefficient(pairs, 4, 2) * some[4];
    }
    return quadratics[0][0] + quadratics[0][2] - factors->root_sums[1] * quadratics[0][1];
}

ALWAYS_INLINE void long_window(int pairs, const Factors *factors, const vec *in, vec *out) {
    vec even[5], odd[5];
    const vec whole = half_window(pairs, factors, in, 1, even);
    out[0] = pairs % 2 ? -whole : whole;
    out[2 * pairs + 1] = half_window(pairs, factors, in + 1, 0, odd);
    EACH(pair, pairs) split_pair(factors, pair, even[pair], odd[pair], out);
}

ALWAYS_INLINE void window(int pairs, const Factors *factors, const vec *in, vec *out) {
    const int last = 2 * pairs + 1;
    out[0] = in[0];
    out[last] = in[last];
    EACH(i, pairs) {
        out[0] += (real)(coefficient(pairs, -1, i + 1) / coefficient(pairs, -1, 0)) * in[2 * i + 2];
        out[last] += (real)coefficient(pairs, -1, i) * in[2 * i + 1];
    }
    EACH(pair, pairs) {
        vec even = in[last - 1], odd = in[last - 2];
        if (pairs == 2) {
            even -= factors->powers[1 - pair][2] * in[2];
            odd -= factors->powers[1 - pair][2] * in[1];
        }
        split_pair(factors, pair, even, odd, out);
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

ALWAYS_INLINE void evaluate(int pairs, int terms, const Factors *factors, const vec *in, vec *out) {
    out[0] = in[0];
    out[2 * pairs + 1] = in[terms - 1];
    EACH(pair, pairs) {
        vec even = in[0], odd = in[1];
        EACH(i, (terms - 1) / 2) even += factors->powers[pair][2 * i + 2] * in[2 * i + 2];
        EACH(i, (terms - 2) / 2) odd += factors->powers[pair][2 * i + 2] * in[2 * i + 3];
        out[2 * pair + 1] = even + factors->powers[pair][1] * odd;
        out[2 * pair + 2] = even - factors->powers[pair][1] * odd;
    }
}

ALWAYS_INLINE void combine(int pairs, int terms, const Factors *factors, const vec *in, vec *out) {
    EACH(i, terms) out[i] = i == 0 ? in[0] : i == terms - 1 ? in[2 * pairs + 1] : -(vec){0};
    EACH(pair, pairs) {
        const vec sum = in[2 * pair + 1] + in[2 * pair + 2], difference = in[2 * pair + 1] - in[2 * pair + 2];
        EACH(i, terms) out[i] += factors->powers[pair][i] * (i % 2 ? difference : sum);
    }
}

ALWAYS_INLINE int values_in(Matrix matrix, int points, int terms) { return matrix == EVALUATION ? terms : points; }
ALWAYS_INLINE int values_out(Matrix matrix, int points, int terms) { return matrix == COMBINATION ? terms : points; }

// Both arrays hold MAX_POINTS.
ALWAYS_INLINE void transform_line(Matrix matrix, int points, int terms, const Factors *factors, vec *in, vec *out) {
    const int pairs = (points - 1) / 2;
    if (points % 2)
        in[points] = -(vec){0};
    if (matrix == WINDOW && pairs > SHORT_PAIRS)
        long_window(pairs, factors, in, out);
    else if (matrix == WINDOW && pairs == SHORT_PAIRS)
        window_of_8(factors, in, out);
    else if (matrix == WINDOW)
        window(pairs, factors, in, out);
    else if (matrix == EVALUATION)
        evaluate(pairs, terms, factors, in, out);
    else if (matrix == COMBINATION)
        combine(pairs, terms, factors, in, out);
    else
        spread(pairs, in, out);
}
