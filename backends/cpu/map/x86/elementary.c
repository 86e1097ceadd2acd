#include "backends/cpu/map/x86/elementary.h"

#include <math.h>

#include "backends/cpu/map/fits.h"

enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127 };

// Adding this rounds a small number to a whole one, which the sum's low bits then hold.
#define ROUNDER 0x1.8p23

static Ref with_number(Micros *micros, MicroCode code, Ref x, double number) {
    return two(micros, code, x, real_constant(micros, number));
}

static Ref times_plus(Micros *micros, Ref x, double factor, Ref term) {
    return three(micros, MICRO_MUL_ADD, x, real_constant(micros, factor), term);
}

// These three keep a NaN.
static Ref at_most(Micros *micros, Ref x, double high) {
    return two(micros, MICRO_MIN, real_constant(micros, high), x);
}

static Ref clipped(Micros *micros, Ref x, double low, double high) {
    const Ref capped = at_most(micros, x, high);
    return two(micros, MICRO_MAX, real_constant(micros, low), capped);
}

static Ref magnitude(Micros *micros, Ref x) { return two(micros, MICRO_AND, x, bits_constant(micros, INT32_MAX)); }

static Ref flipped_if_negative(Micros *micros, Ref value, Ref x) {
    return two(micros, MICRO_XOR, value, with_number(micros, MICRO_AND, x, -0.0));
}

static Ref polynomial(Micros *micros, Ref x, const float *terms, int count) {
    Ref sum = real_constant(micros, terms[0]);
    for (int i = 1; i < count; i++)
        sum = three(micros, MICRO_MUL_ADD, sum, x, real_constant(micros, terms[i]));
    return sum;
}

// ---- Exponentials ----

// exp(sign * x) is 2^whole * exp(sign * remainder).
typedef struct {
    Ref biased; // holds the exponent field of 2^whole in its low bits
    Ref whole, remainder;
} Reduction;

static Reduction reduce(Micros *micros, Ref x, double sign) {
    const Ref bias = real_constant(micros, ROUNDER + EXPONENT_BIAS);
    const Ref biased = times_plus(micros, x, sign * M_LOG2E, bias), whole = two(micros, MICRO_SUB, biased, bias);
    const Ref rough = times_plus(micros, whole, -sign * LN2_HIGH_F32, x);
    return (Reduction){biased, whole, times_plus(micros, whole, -sign * LN2_LOW_F32, rough)};
}

static Ref power_of_two(Micros *micros, Ref biased) {
    return with_immediate(micros, MICRO_SHIFT_LEFT, biased, FRACTION_BITS);
}

static Ref exp_of_remainder(Micros *micros, Ref remainder, double sign) {
    float terms[] = {EXP_TERMS, 1, 1};
    for (int odd = COUNT_OF(terms) - 2; odd >= 0; odd -= 2)
        terms[odd] *= (float)sign;
    return polynomial(micros, remainder, terms, COUNT_OF(terms));
}

// Infinities need no care: their fraction is 0.
static Ref coarse_exp(Micros *micros, Ref x, double sign) {
    static const float terms[] = {0.01342693F, 0.05224207F, 0.24128039F, 0.69304482F, 1}; // 2^x on [0, 1], to 3e-6
    const Ref exponent = with_number(micros, MICRO_MUL, x, sign * M_LOG2E);
    const Ref fraction = with_immediate(micros, MICRO_FRACTION, exponent, DOWNWARD);
    return two(micros, MICRO_SCALE, polynomial(micros, fraction, terms, COUNT_OF(terms)), exponent);
}

static Ref lower_exp(Micros *micros, Ref x) {
    const Reduction parts = reduce(micros, clipped(micros, x, -EXP_LIMIT_F32, EXP_LIMIT_F32), 1);
    const Ref fraction = exp_of_remainder(micros, parts.remainder, 1);
    if (micros->wide)
        return two(micros, MICRO_SCALE, fraction, parts.whole);
    // In two factors, since the power may lie outside the range of normal numbers.
    const Ref bias = real_constant(micros, ROUNDER + EXPONENT_BIAS), half = times_plus(micros, parts.whole, 0.5, bias);
    const Ref rest = two(micros, MICRO_SUB, parts.biased, two(micros, MICRO_SUB, half, bias));
    const Ref partly = two(micros, MICRO_MUL, fraction, power_of_two(micros, half));
    return two(micros, MICRO_MUL, partly, power_of_two(micros, rest));
}

static Ref lower_sigmoid(Micros *micros, Ref x) {
    const Reduction parts = reduce(micros, clipped(micros, x, -MODEST_HIGH_F32, -MODEST_LOW_F32), -1);
    const Ref unit = real_constant(micros, 1), fraction = exp_of_remainder(micros, parts.remainder, -1);
    return two(micros, MICRO_DIV, unit,
               three(micros, MICRO_MUL_ADD, power_of_two(micros, parts.biased), fraction, unit));
}

static Ref coarse_sigmoid(Micros *micros, Ref x) {
    return one(micros, MICRO_RECIPROCAL, with_number(micros, MICRO_ADD, coarse_exp(micros, x, -1), 1));
}

// For x from MODEST_LOW_F32 to MODEST_HIGH_F32.
static Ref expm1_of_modest(Micros *micros, Ref x) {
    static const float terms[] = {EXP_TERMS};
    const Reduction parts = reduce(micros, x, 1);
    const Ref rest = parts.remainder, sum = polynomial(micros, rest, terms, COUNT_OF(terms));
    const Ref fraction = three(micros, MICRO_MUL_ADD, sum, two(micros, MICRO_MUL, rest, rest), rest);
    const Ref power = power_of_two(micros, parts.biased);
    return three(micros, MICRO_MUL_ADD, power, fraction, with_number(micros, MICRO_SUB, power, 1));
}

static Ref lower_tanh(Micros *micros, Ref x) {
    const Ref size = at_most(micros, magnitude(micros, x), 25);
    const Ref grown = expm1_of_modest(micros, two(micros, MICRO_ADD, size, size));
    return flipped_if_negative(micros, two(micros, MICRO_DIV, grown, with_number(micros, MICRO_ADD, grown, 2)), x);
}

// ---- The error function ----

static Ref erf_by_exponential(Micros *micros, Ref x) {
    float terms[] = {ERF_TERMS};
    for (int i = 0; i < COUNT_OF(terms); i++)
        terms[i] = -terms[i];
    const Ref size = at_most(micros, magnitude(micros, x), 4);
    const Ref exponent = two(micros, MICRO_MUL, size, polynomial(micros, size, terms, COUNT_OF(terms)));
    return flipped_if_negative(micros, magnitude(micros, expm1_of_modest(micros, exponent)), x);
}

// One polynomial around each multiple of a step, so that a vector holds all the terms of one power. They are minimax
// fits, for a relative error of 5e-8.
static Ref erf_by_pieces(Micros *micros, Ref x) {
    static const double step = 17.0 / 64;
    static const float terms[][WIDEST_VECTOR] = {
        {0.11086094F, 0.0774755F, -0.0009403071F, -0.059102103F, -0.065885425F, -0.036960497F, -0.005156889F,
         0.01093875F, 0.012449683F, 0.008073321F, 0.0038281658F, 0.0014286526F, 0.00043340915F, 0.00010880774F,
         2.2854181e-05F, 0},
        {0.00030964467F, 0.13226177F, 0.18231036F, 0.13715844F, 0.04842423F, -0.022398409F, -0.048926603F, -0.04246821F,
         -0.026068494F, -0.012028747F, -0.005200833F, -0.0016397485F, -0.000573019F, 0.0006506396F, 0.00063371036F, 0},
        {-0.37614316F, -0.30107167F, -0.123555586F, 0.053811617F, 0.15299007F, 0.16293979F, 0.12102718F, 0.07011041F,
         0.03303763F, 0.012929807F, 0.0042533837F, 0.0011850192F, 0.0002810586F, 5.6955854e-05F, 9.888442e-06F, 0},
        {3.03403e-07F, -0.27930546F, -0.4520416F, -0.4765036F, -0.38771424F, -0.25682014F, -0.14182353F, -0.066132486F,
         -0.026229978F, -0.008899844F, -0.0025785062F, -0.00064435136F, -0.00013620192F, -3.8958737e-05F,
         -1.5658987e-05F, 0},
        {1.1283792F, 1.0515084F, 0.850914F, 0.5979623F, 0.36490288F, 0.1933731F, 0.08898772F, 0.03556145F, 0.01234082F,
         0.0037189808F, 0.0009732381F, 0.0002211717F, 4.3647087e-05F, 7.4799086e-06F, 1.1131472e-06F, 0},
        {0, 0.29282326F, 0.54752845F, 0.740237F, 0.8670583F, 0.93965334F, 0.9757977F, 0.9914503F, 0.997346F, 0.9992774F,
         0.9998277F, 0.99996406F, 0.99999344F, 0.999999F, 0.9999999F, 1}};
    const Ref size = at_most(micros, magnitude(micros, x), 4), rounder = real_constant(micros, ROUNDER);
    const Ref piece = times_plus(micros, size, 1 / step, rounder);
    const Ref offset = times_plus(micros, two(micros, MICRO_SUB, piece, rounder), -step, size);
    Ref sum = NO_MICRO;
    for (int i = 0; i < COUNT_OF(terms); i++) {
        Constant table;
        memcpy(&table, terms[i], sizeof table);
        const Ref term = two(micros, MICRO_PERMUTE, piece, vector_constant(micros, &table));
        sum = i ? three(micros, MICRO_MUL_ADD, sum, offset, term) : term;
    }
    return flipped_if_negative(micros, sum, x);
}

Ref lower_elementary(Micros *micros, int code, Ref x, bool is_coarse) {
    is_coarse &= micros->wide;
    switch (code) {
    case CODE_EXP:
        return is_coarse ? coarse_exp(micros, x, 1) : lower_exp(micros, x);
    case CODE_SIGMOID:
        return is_coarse ? coarse_sigmoid(micros, x) : lower_sigmoid(micros, x);
    case CODE_TANH:
        return lower_tanh(micros, x);
    default:
        return micros->wide ? erf_by_pieces(micros, x) : erf_by_exponential(micros, x);
    }
}
