// Elementary functions on vectors, each within a few units in the last place. They keep NaN, infinities and
// subnormal numbers as the C library does.
#pragma once

#include <float.h>
#include <math.h>

#include "backends/cpu/kernels/map/elements.h"
#include "backends/cpu/map/fits.h"

#if REAL_BITS == 64
enum { FRACTION_BITS = 52, EXPONENT_BIAS = 1023, LOG_TERMS = 11 };
#define SMALLEST_NORMAL DBL_MIN
#define EXP_LIMIT 760.0     // past it, exp is 0 or infinite
#define MODEST_LOW (-708.0) // down to it, exp is a normal number
#define MODEST_HIGH 710.0   // by which its power of two is infinite
#define LN2_HIGH 0x1.62e42feep-1
#define LN2_LOW 0x1.a39ef35793c76p-33
#else
enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127, LOG_TERMS = 5 };
#define SMALLEST_NORMAL FLT_MIN
#define EXP_LIMIT EXP_LIMIT_F32
#define MODEST_LOW MODEST_LOW_F32
#define MODEST_HIGH MODEST_HIGH_F32
#define LN2_HIGH LN2_HIGH_F32
#define LN2_LOW LN2_LOW_F32
#endif

// Adding this rounds a small number to a whole one, which the sum's low bits then hold.
#define ROUNDER ((real)((real_bits)3 << (FRACTION_BITS - 1)))

ALWAYS_INLINE vec vec_with_sign_of(vec magnitude, vec x) {
    return (vec)((vec_mask)vec_abs(magnitude) | ((vec_mask)x & (vec_mask)vec_splat((real)-0.0)));
}

// x * 2^n for a whole n, which may lie outside the range of normal numbers.
ALWAYS_INLINE vec vec_scale(vec x, vec n) {
#ifdef __AVX512F__
    return INTRINSIC(_mm512_scalef)(x, n);
#else
    const vec half = n * (real)0.5 + ROUNDER, rest = n - (half - ROUNDER) + ROUNDER;
    return x * (vec)(((vec_bits)half + EXPONENT_BIAS) << FRACTION_BITS) *
           (vec)(((vec_bits)rest + EXPONENT_BIAS) << FRACTION_BITS);
#endif
}

// exp(x) / 2^n - 1, for the whole n that is nearest to x / log(2).
ALWAYS_INLINE vec exp_fraction(vec x, vec n) {
    const vec remainder = x - n * LN2_HIGH - n * LN2_LOW;
#if REAL_BITS == 64
    enum { TERMS = 13 }; // of Taylor's series
    double factorial = 1;
    UNROLLED for (int term = 2; term <= TERMS; term++) factorial *= term;
    vec sum = vec_splat(1 / factorial);
    UNROLLED for (int term = TERMS; term > 2; term--) sum = sum * remainder + 1 / (factorial /= term);
#else
    static const float terms[] = {EXP_TERMS};
    vec sum = vec_splat(terms[0]);
    UNROLLED for (int i = 1; i < 5; i++) sum = sum * remainder + terms[i];
#endif
    return sum * (remainder * remainder) + remainder;
}

ALWAYS_INLINE vec vec_clip(vec x, real low, real high) {
    return vec_at_most(vec_at_least(x, vec_splat(low)), vec_splat(high));
}

ALWAYS_INLINE vec vec_exp(vec x) {
    x = vec_clip(x, -EXP_LIMIT, EXP_LIMIT);
    const vec n = (x * (real)M_LOG2E + ROUNDER) - ROUNDER;
    return vec_scale(exp_fraction(x, n) + 1, n);
}

// Splits exp(x) into power * (1 + result), for x from MODEST_LOW to MODEST_HIGH.
ALWAYS_INLINE vec split_modest(vec x, vec *power) {
    const vec biased = x * (real)M_LOG2E + (ROUNDER + EXPONENT_BIAS);
    *power = (vec)((vec_bits)biased << FRACTION_BITS);
    return exp_fraction(x, biased - (ROUNDER + EXPONENT_BIAS));
}

ALWAYS_INLINE vec expm1_of_modest(vec x) {
    vec power;
    const vec fraction = split_modest(x, &power);
    return power * fraction + (power - 1);
}

ALWAYS_INLINE vec vec_expm1(vec x) {
    return vec_select(x > 50, vec_exp(x), expm1_of_modest(vec_clip(x, MODEST_LOW, 50)));
}

ALWAYS_INLINE vec vec_sigmoid(vec x) {
    vec power;
    const vec fraction = split_modest(vec_clip(-x, MODEST_LOW, MODEST_HIGH), &power);
    return 1 / (power * (fraction + 1) + 1);
}

ALWAYS_INLINE vec vec_tanh(vec x) {
    const vec grown = expm1_of_modest(2 * vec_at_most(vec_abs(x), vec_splat(25)));
    return vec_with_sign_of(grown / (grown + 2), x);
}

// With x = 2^n * m and s = (m - 1) / (m + 1), log(m) is 2 * (s + s^3 / 3 + s^5 / 5 + ...).
ALWAYS_INLINE vec vec_log(vec x) {
    const vec_mask subnormal = x < SMALLEST_NORMAL;
    const vec normal = vec_abs(vec_select(subnormal, x * (real)0x1p60, x));
    const vec_mask exponent = ((vec_mask)normal - (vec_mask)vec_splat((real)M_SQRT1_2)) >> FRACTION_BITS;
    const vec excess = (vec)((vec_mask)normal - exponent * ((real_bits)1 << FRACTION_BITS)) - 1;
    const vec n = (vec)(exponent + (subnormal & -60) + (vec_mask)vec_splat(ROUNDER)) - ROUNDER;
    const vec s = excess / (excess + 2), square = s * s;
    vec sum = vec_splat((real)2 / (2 * LOG_TERMS - 1));
    UNROLLED for (int term = LOG_TERMS - 1; term > 1; term--) sum = sum * square + (real)2 / (real)(2 * term - 1);
    const vec result = n * LN2_HIGH + (excess - s * (excess - sum * square) + n * LN2_LOW);
    const vec special = vec_select(x == 0, vec_splat(-INFINITY), vec_select(x < 0, vec_splat(NAN), x));
    return vec_select((x > 0) & (x < INFINITY), result, special);
}

ALWAYS_INLINE vec vec_log1p(vec x) {
    const vec sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return vec_log(sum) + vec_select((sum > 0) & (sum < INFINITY), lost, (vec){0});
}

#if REAL_BITS == 32
ALWAYS_INLINE vec vec_erf(vec x) {
    static const float terms[] = {ERF_TERMS};
    const vec size = vec_at_most(vec_abs(x), vec_splat(4));
    vec q = vec_splat(terms[0]);
    UNROLLED for (int i = 1; i < 8; i++) q = q * size + terms[i];
    return vec_with_sign_of(expm1_of_modest(-size * q), x);
}
#endif
