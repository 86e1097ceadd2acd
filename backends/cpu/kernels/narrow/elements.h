// Vectors of bf16 and of bytes: loading, storing, and the dot products of their words.
#pragma once

#include "backends/cpu/kernels/gemm.h"

typedef uint32_t Words __attribute__((vector_size(VEC_BYTES)));

// Both extend each element's bits with zeros.
#if defined(__AVX512F__)
ALWAYS_INLINE Words load_halves(const void *from) { return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
ALWAYS_INLINE Words load_bytes(const void *from) { return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
#elif defined(__AVX2__)
ALWAYS_INLINE Words load_halves(const void *from) { return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
ALWAYS_INLINE Words load_bytes(const void *from) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
#else
ALWAYS_INLINE Words load_halves(const void *at) {
    const uint16_t *from = at;
    return (Words){from[0], from[1], from[2], from[3]};
}
ALWAYS_INLINE Words load_bytes(const void *at) {
    const uint8_t *from = at;
    return (Words){from[0], from[1], from[2], from[3]};
}
#endif

// The first `count` values, which lie from 0 to 255. Adding 2^23 rounds each, and leaves it in the lowest byte.
ALWAYS_INLINE void store_bytes(uint8_t *to, vec value, int count) {
    const Words words = (Words)(value + 0x1p23F);
#if defined(__AVX512F__)
    _mm_mask_storeu_epi8(to, (1U << count) - 1, _mm512_cvtepi32_epi8((__m512i)words));
#elif defined(__AVX2__)
    const __m256i fours = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0c080400));
    uint64_t bytes = (uint64_t)_mm_cvtsi128_si64(
        _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
    if (count == LANES)
        memcpy(to, &bytes, sizeof bytes);
    for (int lane = 0; count < LANES && lane < count; lane++, bytes >>= 8)
        to[lane] = (uint8_t)bytes;
#else
    for (int lane = 0; lane < count; lane++)
        to[lane] = (uint8_t)words[lane];
#endif
}

// Plain twins of the three instructions below, for any processor.
static inline void store_bf16_twin(uint16_t *to, vec value, int count) {
    for (int lane = 0; lane < count; lane++)
        to[lane] = float_to_bf16(value[lane]);
}

static inline vec dot_bf16_twin(vec sum, vec a, vec b) {
    const uint32_t high = 0xffff0000;
    return sum + (vec)((Words)a << 16) * (vec)((Words)b << 16) + (vec)((Words)a & high) * (vec)((Words)b & high);
}

static inline vec dot_bytes_twin(vec sum, vec unsigned_bytes, vec signed_bytes) {
    Words total = (Words)sum;
    for (int shift = 0; shift < 32; shift += 8)
        total += ((Words)unsigned_bytes << shift >> 24) * (Words)((vec_mask)((Words)signed_bytes << shift) >> 24);
    return (vec)total;
}

#ifdef __AVX512F__
// The first `count` values. The other lanes are 0.
ALWAYS_INLINE vec load_bf16(const uint16_t *from, int count) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1U << count) - 1, from)), 16);
}
#endif

// Like the dot product, the conversion flushes subnormals.
ALWAYS_INLINE void store_bf16(uint16_t *to, vec value, int count) {
#ifdef __AVX512F__
    __m256i halves;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value));
    _mm256_mask_storeu_epi16(to, (1U << count) - 1, halves);
#else
    store_bf16_twin(to, value, count);
#endif
}

ALWAYS_INLINE vec dot_bf16(vec sum, vec a, vec b) {
#ifdef __AVX512F__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return dot_bf16_twin(sum, a, b);
#endif
}

ALWAYS_INLINE vec dot_bytes(vec sum, vec unsigned_bytes, vec signed_bytes) {
#if defined(__AVX512F__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
#elif defined(__AVX2__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
#else
    return dot_bytes_twin(sum, unsigned_bytes, signed_bytes);
#endif
}
