// What the microkernels with integer sums define alike for gemm_tiles.h.
#pragma once

#include "backends/cpu/kernels/narrow/dots.h"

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

typedef vec Factor;
typedef uint8_t Stored;
enum { SUMS_ARE_INTEGERS = true };
#define factor_at splat_word
#define store_stored store_bytes
#define load_stored(from, count) ((void)(from), (vec){0}) // they take no addend

ALWAYS_INLINE vec add_sums(vec a, vec b) { return (vec)((Words)a + (Words)b); }
