// Pairs of int16, summed in i32. Without VNNI bytes are widened to these, since x86's product of bytes saturates.
#include "backends/cpu/kernels/narrow/integers.h"

typedef int16_t Element;
enum { GROUP = 2 };

ALWAYS_INLINE vec multiply_add(vec sum, vec a, vec b) {
#if defined(__AVX512F__)
    return add_sums(sum, (vec)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
    return add_sums(sum, (vec)_mm256_madd_epi16((__m256i)a, (__m256i)b));
#elif defined(__aarch64__)
    // Both were bytes, so their product fits in 16 bits.
    return (vec)vpadalq_s16((int32x4_t)sum, vmulq_s16((int16x8_t)a, (int16x8_t)b));
#else
    typedef int16_t Shorts __attribute__((vector_size(VEC_BYTES)));
    const Words products = (Words)((Shorts)a * (Shorts)b); // likewise
    return add_sums(sum, (vec)(((vec_mask)(products << 16) >> 16) + ((vec_mask)products >> 16)));
#endif
}

#include "backends/cpu/kernels/gemm_tiles.h"

void shorts_panel(const Gemm *gemm) { multiply_panel(gemm); }
