// Loads and stores the channels of a pixel, which are reals or bf16.
#pragma once

#include "backends/cpu/extensions.h"
#include "backends/cpu/kernels/conversions.h"
#if defined(__AVX512F__) && REAL_BITS == 32
#include "backends/cpu/kernels/narrow/elements.h"
#endif

// Whether the transforms convert bf16 in their registers. Otherwise a fusion does it, through scratch memory.
static inline bool converts_in_registers(int64_t channels) {
    return REAL_BITS == 32 && (VEC_BYTES == 64 ? cpu_extensions() & EXTENSION_AVX512_BF16 : channels % LANES == 0);
}

ALWAYS_INLINE int64_t value_size(bool is_bf16) { return REAL_BITS == 32 && is_bf16 ? 2 : (int64_t)sizeof(real); }

// vec_load_first and vec_store_first, for counts that are mostly LANES.
ALWAYS_INLINE vec vec_load_some(const real *from, int count) {
    const bool whole = (VEC_BYTES < 64 || __builtin_constant_p(count)) && count == LANES;
    return whole ? vec_load(from) : vec_load_first(from, count);
}

ALWAYS_INLINE void vec_store_some(real *to, vec value, int count) {
    if ((VEC_BYTES < 64 || __builtin_constant_p(count)) && count == LANES)
        vec_store(to, value);
    else
        vec_store_first(to, value, count);
}

ALWAYS_INLINE vec load_channels(const char *from, int count, bool is_bf16) {
    if (REAL_BITS == 64 || !is_bf16)
        return vec_load_some((const real *)from, count);
#if defined(__AVX512F__) && REAL_BITS == 32
    if (!__builtin_constant_p(count))
        return load_bf16((const uint16_t *)from, count);
#endif
    return load_as(REAL_DTYPE, from, LANES, BK_BF16);
}

ALWAYS_INLINE void store_channels(char *to, vec value, int count, bool is_bf16) {
    if (REAL_BITS == 64 || !is_bf16) {
        vec_store_some((real *)to, value, count);
        return;
    }
#if defined(__AVX512F__) && REAL_BITS == 32
    store_bf16((uint16_t *)to, value, count);
#else
    store_as(BK_BF16, to, value, LANES);
#endif
}
