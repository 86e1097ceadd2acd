// Pairs of bf16, summed in f32.
#include "backends/cpu/kernels/narrow/dots.h"

#ifdef __AVX512F__
typedef uint16_t Element, Stored;
typedef vec Factor;
enum { GROUP = 2, SUMS_ARE_INTEGERS = false };
#define factor_at splat_word

ALWAYS_INLINE vec multiply_add(vec sum, vec a, vec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

ALWAYS_INLINE vec add_sums(vec a, vec b) { return a + b; }

ALWAYS_INLINE vec load_stored(const Stored *from, int count) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1U << count) - 1, from)), 16);
}

ALWAYS_INLINE void store_stored(Stored *to, vec value, int count) {
    __m256i halves;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(value));
    _mm256_mask_storeu_epi16(to, (1U << count) - 1, halves);
}

#include "backends/cpu/kernels/gemm_tiles.h"

void bf16_panel(const Gemm *gemm) { multiply_panel(gemm); }
#endif
