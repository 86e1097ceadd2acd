// The vector layer. Each file in this folder is compiled once for each instruction set and each of f32 and f64.
// Arithmetic uses the compiler's vector operators, and a * b + c contracts to one FMA.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "capi/briki.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define VEC_BYTES 64
#define VEC_REGISTERS 32
#elif defined(__AVX2__)
#include <immintrin.h>
#define VEC_BYTES 32
#define VEC_REGISTERS 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define VEC_BYTES 16
#define VEC_REGISTERS 32
#else
#define VEC_BYTES 16
#define VEC_REGISTERS 16
#endif

// The build defines REAL_BITS, and VARIANT_SUFFIX such as avx2_f32. A header gives each shared function its
// variant's name with `#define gemm VARIANT(gemm)`.
#define JOIN_EXPANDED(a, b) a##b
#define JOIN(a, b) JOIN_EXPANDED(a, b)
#define VARIANT(name) JOIN(name##_, VARIANT_SUFFIX)

#if REAL_BITS == 64
typedef double real;
typedef int64_t real_bits;
#define REAL_DTYPE BK_F64
#else
typedef float real;
typedef int32_t real_bits;
#define REAL_DTYPE BK_F32
#endif

#define LANES (VEC_BYTES * 8 / REAL_BITS)
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 64")
#define EACH(i, count) UNROLLED for (int i = 0; (i) < (count); (i)++)
#define SIMD _Pragma("omp simd") // for a scalar loop whose iterations are independent

typedef real vec __attribute__((vector_size(VEC_BYTES)));
typedef real_bits vec_mask __attribute__((vector_size(VEC_BYTES))); // what comparing two vecs gives
typedef real unaligned_vec __attribute__((vector_size(VEC_BYTES), aligned(sizeof(real))));

ALWAYS_INLINE vec vec_load(const real *from) { return *(const unaligned_vec *)from; }
ALWAYS_INLINE void vec_store(real *to, vec value) { *(unaligned_vec *)to = value; }
ALWAYS_INLINE vec vec_splat(real value) { return value - (vec){0}; }
ALWAYS_INLINE vec vec_abs(vec x) { return (vec)((vec_mask)x & ~(vec_mask)vec_splat((real)-0.0)); }

ALWAYS_INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
    return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

#if REAL_BITS == 64
#define INTRINSIC(name) name##_pd
#else
#define INTRINSIC(name) name##_ps
#endif

// vec_load_first and vec_store_first touch only the first `count` lanes, from 0 to LANES; the rest load as 0.
// vec_at_least and vec_at_most keep a NaN in `value`.
#if defined(__AVX512F__)
ALWAYS_INLINE vec vec_load_first(const real *from, int count) {
    return INTRINSIC(_mm512_maskz_loadu)((1U << count) - 1, from);
}
ALWAYS_INLINE void vec_store_first(real *to, vec value, int count) {
    INTRINSIC(_mm512_mask_storeu)(to, (1U << count) - 1, value);
}
ALWAYS_INLINE vec vec_at_least(vec value, vec low) { return INTRINSIC(_mm512_max)(low, value); }
ALWAYS_INLINE vec vec_at_most(vec value, vec high) { return INTRINSIC(_mm512_min)(high, value); }
#elif defined(__AVX2__)
ALWAYS_INLINE __m256i first_lanes(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count * (REAL_BITS / 32)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
ALWAYS_INLINE vec vec_load_first(const real *from, int count) {
    return INTRINSIC(_mm256_maskload)(from, first_lanes(count));
}
// In pieces of 16, 8 and 4 bytes, because a masked store takes a dozen cycles or more on AMD's cores.
ALWAYS_INLINE void vec_store_first(real *to, vec value, int count) {
    const int bytes = count * (int)sizeof(real);
    if (bytes == VEC_BYTES) {
        vec_store(to, value);
        return;
    }
    __m128 rest = _mm256_castps256_ps128((__m256)value);
    if (bytes & 16) {
        _mm_storeu_ps((float *)to, rest);
        rest = _mm256_extractf128_ps((__m256)value, 1);
        to += 16 / sizeof(real);
    }
    if (bytes & 8) {
        _mm_storel_epi64((__m128i *)to, (__m128i)rest);
        rest = _mm_movehl_ps(rest, rest);
        to += 8 / sizeof(real);
    }
    if (bytes & 4)
        _mm_store_ss((float *)to, rest);
}
ALWAYS_INLINE vec vec_at_least(vec value, vec low) { return INTRINSIC(_mm256_max)(low, value); }
ALWAYS_INLINE vec vec_at_most(vec value, vec high) { return INTRINSIC(_mm256_min)(high, value); }
#else
ALWAYS_INLINE vec vec_load_first(const real *from, int count) {
    vec value = {0};
    for (int lane = 0; lane < count; lane++)
        value[lane] = from[lane];
    return value;
}
ALWAYS_INLINE void vec_store_first(real *to, vec value, int count) {
    for (int lane = 0; lane < count; lane++)
        to[lane] = value[lane];
}
ALWAYS_INLINE vec vec_at_least(vec value, vec low) { return vec_select(value < low, low, value); }
ALWAYS_INLINE vec vec_at_most(vec value, vec high) { return vec_select(value > high, high, value); }
#endif

ALWAYS_INLINE bool any_lane(vec_mask mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
    return _mm256_movemask_ps((__m256)mask);
#else
    real_bits any = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) any |= mask[lane];
    return any;
#endif
}

ALWAYS_INLINE vec_mask lane_numbers(void) {
    vec_mask numbers = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

// Lane i of the result is lane lanes[i] % LANES of `value`.
ALWAYS_INLINE vec vec_permute(vec value, vec_mask lanes) {
#ifdef __clang__
    vec permuted = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) permuted[lane] = value[lanes[lane] & (LANES - 1)];
    return permuted;
#else
    return __builtin_shuffle(value, lanes);
#endif
}

// For runs so short that a call to memcpy would cost more than the work.
ALWAYS_INLINE void copy_values(real *to, const real *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        vec_store(to + i, vec_load(from + i));
    if (i < count && i)
        vec_store(to + count - LANES, vec_load(from + count - LANES));
    else if (i < count)
        vec_store_first(to, vec_load_first(from, (int)count), (int)count);
}
