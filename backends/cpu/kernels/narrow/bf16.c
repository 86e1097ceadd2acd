// Pairs of bf16, summed in f32.
#include "backends/cpu/kernels/narrow/dots.h"

#ifdef __AVX512F__
typedef uint16_t Element;
typedef vec Factor;
enum { GROUP = 2, SUMS_ARE_INTEGERS = false };
#define factor_at splat_word

ALWAYS_INLINE vec multiply_add(vec sum, vec a, vec b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

ALWAYS_INLINE vec add_sums(vec a, vec b) { return a + b; }

#include "backends/cpu/kernels/gemm_tiles.h"

void bf16_panel(const Gemm *gemm) { multiply_panel(gemm); }
#endif
