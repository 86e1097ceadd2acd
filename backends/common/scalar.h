// The scalar meaning of the instructions that need more than an expression.
#pragma once

#include "base/error.h"
#include "base/hash.h"

static inline int64_t int_power(int64_t base, int64_t exponent) {
    if (exponent < 0)
        return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    uint64_t result = 1;
    for (uint64_t factor = (uint64_t)base; exponent; exponent >>= 1, factor *= factor)
        result *= exponent & 1 ? factor : 1;
    return (int64_t)result;
}

// SplitMix64 read at any position, so that every backend and every split of the work draws the same numbers.
static inline uint64_t random_bits(int64_t key, int64_t counter) {
    return mix_bits((uint64_t)key + (uint64_t)counter * GOLDEN_GAMMA);
}

// In [0, 1).
static inline float random_uniform_f32(int64_t key, int64_t counter) {
    return (float)(int32_t)(random_bits(key, counter) >> 40) * 0x1p-24F;
}
static inline double random_uniform_f64(int64_t key, int64_t counter) {
    return (double)(int64_t)(random_bits(key, counter) >> 11) * 0x1p-53;
}

static inline bk_error *index_fault(int64_t index, int64_t limit) {
    return fail(BK_ERROR_INDEX, "index %" PRId64 " is out of range for an axis of size %" PRId64, index, limit);
}
