// Powers of two, by which values are scaled without rounding.
#pragma once

#include "backends/cpu/kernels/paired.h"
#include "backends/cpu/kernels/shuffles.h"

enum { EXPONENT_BITS = 0x7f800000, BITS_OF_ONE = 0x3f800000 };

ALWAYS_INLINE vec power_below(vec value) { return (vec)((vec_mask)value & EXPONENT_BITS); }

// The power of two nearest to the square root. Halving the bits halves the exponent.
ALWAYS_INLINE vec nearest_root(vec value) { return power_below((vec)(((vec_mask)(2 * value) >> 1) + BITS_OF_ONE / 2)); }

ALWAYS_INLINE vec invert_power(vec power) { return (vec)(2 * BITS_OF_ONE - (vec_mask)power); }
