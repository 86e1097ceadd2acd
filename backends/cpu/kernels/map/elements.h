// Elements of `size` bytes in vectors, as bits. None is wider than a lane.
#pragma once

#include "backends/cpu/kernels/vec.h"

typedef __attribute__((vector_size(VEC_BYTES))) __typeof__(_Generic((real)0, float : 0U, double : 0ULL)) vec_bits;

// These two leave the elements packed. `count` is at most what fits in a vector.
ALWAYS_INLINE vec load_packed(const char *from, int count, int size) {
    vec value = {0};
    if (size == sizeof(real))
        return __builtin_constant_p(count) && count == LANES ? vec_load((const real *)from)
                                                             : vec_load_first((const real *)from, count);
#ifdef __AVX512F__
    if (!__builtin_constant_p(count))
        return (vec)_mm512_maskz_loadu_epi8(count ? UINT64_MAX >> (VEC_BYTES - count * size) : 0, from);
#endif
    memcpy(&value, from, (size_t)count * (size_t)size);
    return value;
}

ALWAYS_INLINE void store_packed(char *to, vec value, int count, int size) {
    const bool is_known = __builtin_constant_p(count);
    if (size == sizeof(real) && !(is_known && count == LANES))
        vec_store_first((real *)to, value, count);
#ifdef __AVX512F__
    else if (!is_known)
        _mm512_mask_storeu_epi8(to, count ? UINT64_MAX >> (VEC_BYTES - count * size) : 0, (__m512i)value);
#endif
    else
        memcpy(to, &value, (size_t)count * (size_t)size);
}

// A vector's worth, one in each lane.
ALWAYS_INLINE vec load_elements(const char *from, int size) {
    if (size == sizeof(real))
        return vec_load((const real *)from);
#if defined(__AVX512F__)
    return (vec)(size == 1 ? _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)from))
                           : _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)));
#elif defined(__AVX2__)
    return (vec)(size == 1 ? _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from))
                           : _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from)));
#else
    vec_bits lanes = {0};
    UNROLLED for (int i = 0; i < LANES; i++, from += size) {
        uint16_t pair = 0;
        if (size == 2)
            memcpy(&pair, from, sizeof pair);
        lanes[i] = size == 1 ? (uint8_t)*from : pair;
    }
    return (vec)lanes;
#endif
}

// The other lanes are 0.
ALWAYS_INLINE vec load_first_elements(const char *from, int count, int size) {
    const vec packed = load_packed(from, count, size);
    return load_elements((const char *)&packed, size);
}

// Keeps the low bytes of each lane.
ALWAYS_INLINE vec pack_elements(vec lanes, int size) {
    if (size == sizeof(real))
        return lanes;
#if defined(__AVX512F__)
    return (vec)(size == 1 ? _mm512_castsi128_si512(_mm512_cvtepi32_epi8((__m512i)lanes))
                           : _mm512_castsi256_si512(_mm512_cvtepi32_epi16((__m512i)lanes)));
#elif defined(__AVX2__)
    const __m256i low_bytes = size == 1 ? _mm256_set1_epi32(0x0c080400) : _mm256_set1_epi64x(0x0d0c090805040100);
    const __m256i halves = size == 1 ? _mm256_set1_epi64x(4LL << 32) : _mm256_setr_epi32(0, 1, 4, 5, 0, 0, 0, 0);
    return (vec)_mm256_permutevar8x32_epi32(_mm256_shuffle_epi8((__m256i)lanes, low_bytes), halves);
#else
    union {
        vec all;
        uint8_t bytes[LANES];
        uint16_t pairs[LANES];
    } elements = {lanes};
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (size == 1)
            elements.bytes[i] = (uint8_t)((vec_bits)lanes)[i];
        else
            elements.pairs[i] = (uint16_t)((vec_bits)lanes)[i];
    }
    return elements.all;
#endif
}

ALWAYS_INLINE void store_elements(char *to, vec lanes, int size) {
    store_packed(to, pack_elements(lanes, size), LANES, size);
}

#ifdef __AVX512F__
// Only the lanes whose bits are set in `chosen`.
ALWAYS_INLINE void store_some_elements(char *to, vec lanes, unsigned chosen, int size) {
    if (size == sizeof(real))
        INTRINSIC(_mm512_mask_storeu)(to, chosen, lanes);
    else if (size == 2)
        _mm256_mask_storeu_epi16(to, chosen, _mm512_cvtepi32_epi16((__m512i)lanes));
    else
        _mm_mask_storeu_epi8(to, chosen, _mm512_cvtepi32_epi8((__m512i)lanes));
}
#endif
