// Pairs of bf16, summed in f32.
#include "backends/cpu/kernels/narrow/dots.h"

#ifdef __AVX512F__
typedef uint16_t Element, Stored;
typedef vec Factor;
enum { GROUP = 2, SUMS_ARE_INTEGERS = false };
#define factor_at splat_word
#define multiply_add dot_bf16
#define load_stored load_bf16
#define store_stored store_bf16

ALWAYS_INLINE vec add_sums(vec a, vec b) { return a + b; }

#include "backends/cpu/kernels/gemm_tiles.h"

void bf16_panel(const Gemm *gemm) { multiply_panel(gemm); }
#endif
