// Functions of f32 that need more bits along the way, and so compute in f64. They have no branches, so that loops over
// them vectorise. Each serves the usual arguments, and leaves the rest to the C library.
#pragma once

#include <math.h>

#include "backends/cpu/kernels/vec.h"

// Adding this rounds a small number to a whole one, which the sum's low bits then hold.
#define F64_ROUNDER 0x1.8p52
enum { F64_FRACTION_BITS = 52, F64_BIAS = 1023 };

typedef union {
    double value;
    uint64_t bits;
} F64;

ALWAYS_INLINE uint64_t f64_bits(double value) { return (F64){value}.bits; }
ALWAYS_INLINE double f64_from_bits(uint64_t bits) { return (F64){.bits = bits}.value; }

// 1 / first! + x / (first + step)! + x^2 / (first + 2 * step)! + ..., up to `last`.
ALWAYS_INLINE double factorial_series(double x, int first, int step, int last) {
    double factorial = 1, sum = 0;
    UNROLLED for (int n = 2; n <= last; n++) factorial *= n;
    UNROLLED for (int n = last; n >= first; n--) {
        if ((n - first) % step == 0)
            sum = n == last ? 1 / factorial : sum * x + 1 / factorial;
        factorial /= MAX(n, 1);
    }
    return sum;
}

// 1 + x / 3 + x^2 / 5 + ..., up to `last`.
ALWAYS_INLINE double odd_series(double x, int last) {
    double sum = 1.0 / last;
    UNROLLED for (int n = last - 2; n > 0; n -= 2) sum = sum * x + 1.0 / n;
    return sum;
}

ALWAYS_INLINE bool are_finite(float a, float b) { return (fabsf(a) < INFINITY) & (fabsf(b) < INFINITY); }

ALWAYS_INLINE bool is_usual_angle(float x) { return fabsf(x) < 0x1p20F; }

// sin(x + shift * pi), by Taylor's series around the nearest multiple of pi.
ALWAYS_INLINE double shifted_sine(double x, double shift) {
    const double pi_high = 0x1.921fb544p1, pi_low = 0x1.0b4611a626331p-33; // the first has room for an exact product
    const double rounded = (x * M_1_PI + shift) + F64_ROUNDER, turns = (rounded - F64_ROUNDER) - shift;
    const double rest = x - turns * pi_high - turns * pi_low;
    return f64_from_bits(f64_bits(rest * factorial_series(-rest * rest, 1, 2, 13)) ^ f64_bits(rounded) << 63);
}

ALWAYS_INLINE bool is_usual_direction(float y, float x) { return are_finite(y, x) & ((y != 0) | (x != 0)); }

// By symmetry, the series needs only angles within pi / 8 of 0.
ALWAYS_INLINE double direction(double y, double x) {
    const double low = fabs(y) < fabs(x) ? fabs(y) : fabs(x), high = fabs(y) < fabs(x) ? fabs(x) : fabs(y);
    const bool turns = low > (M_SQRT2 - 1) * high;
    const double tangent = (turns ? low - high : low) / (turns ? low + high : high);
    const double in_octant = tangent * odd_series(-tangent * tangent, 19) + (turns ? M_PI_4 : 0);
    const double in_quadrant = fabs(y) < fabs(x) ? in_octant : M_PI_2 - in_octant;
    return copysign(x < 0 ? M_PI - in_quadrant : in_quadrant, y);
}

// With so few bits in the quotient, f64 makes no rounding error that matters.
ALWAYS_INLINE bool is_usual_division(float a, float b) { return are_finite(a, b) & (fabsf(a) < 0x1p28F * fabsf(b)); }
ALWAYS_INLINE double left_over(double a, double b) { return copysign(a - trunc(a / b) * b, a); }

ALWAYS_INLINE bool is_usual_power(float base, float exponent) {
    return are_finite(base, exponent) & ((base >= 0) | (exponent == truncf(exponent)));
}

// As vec_log does it. 0 gives a finite number, but one that any exponent takes out of range.
ALWAYS_INLINE double wide_log(double x) {
    const uint64_t biased = (f64_bits(x) + (f64_bits(1) - f64_bits(M_SQRT1_2))) >> F64_FRACTION_BITS;
    const double fraction = f64_from_bits(f64_bits(x) - ((biased - F64_BIAS) << F64_FRACTION_BITS));
    const double exponent = f64_from_bits(f64_bits(F64_ROUNDER) + biased) - (F64_ROUNDER + F64_BIAS);
    const double s = (fraction - 1) / (fraction + 1);
    return x == 0 ? -0x1p200 : exponent * M_LN2 + 2 * s * odd_series(s * s, 13);
}

// Beyond the range of f32, it only stays beyond.
ALWAYS_INLINE double wide_exp(double x) {
    enum { LIMIT = 200 };
    x = x < -LIMIT ? -LIMIT : x > LIMIT ? LIMIT : x;
    const double biased = x * M_LOG2E + (F64_ROUNDER + F64_BIAS);
    const double rest = x - (biased - (F64_ROUNDER + F64_BIAS)) * M_LN2;
    return factorial_series(rest, 0, 1, 8) * f64_from_bits(f64_bits(biased) << F64_FRACTION_BITS);
}

ALWAYS_INLINE float usual_power(float base, float exponent) {
    const float size = (float)wide_exp(exponent * wide_log(fabs((double)base)));
    return fabsf(exponent - 2 * truncf(exponent / 2)) == 1 ? copysignf(size, base) : size;
}
