// The microkernels for narrow types, and the instructions that each needs.
#include "backends/cpu/extensions.h"
#include "backends/cpu/kernels/narrow/dots.h"
#include "backends/cpu/kernels/narrow/narrow.h"

// The best first.
static const struct {
    unsigned needs;
    Microkernel microkernel;
} table[] = {
    {EXTENSION_TWINS, {"bf16 twin", BK_BF16, BK_F32, .group = 2, .cost = 1, bf16_twin}},
    {EXTENSION_TWINS, {"vnni twin", BK_U8, BK_I32, .group = 4, .cost = 1, bytes_twin}},
#if defined(__AVX512F__)
    {EXTENSION_BF16_PRODUCTS, {"avx512-bf16", BK_BF16, BK_F32, .group = 2, .cost = 1, bf16_panel}},
    {EXTENSION_AVX512_VNNI, {"avx512-vnni", BK_U8, BK_I32, .group = 4, .cost = 1, bytes_panel}},
#elif defined(__AVX2__)
    {EXTENSION_AVX_VNNI, {"avx-vnni", BK_U8, BK_I32, .group = 4, .cost = 1, bytes_panel}},
#endif
    {0, {"int16", BK_U8, BK_I32, .group = 2, .cost = 1.3, shorts_panel}},
};

const Microkernel *microkernel_for(DType stored) {
    for (int i = 0; i < COUNT_OF(table); i++)
        if (table[i].microkernel.stored == stored && (table[i].needs & ~cpu_extensions()) == 0)
            return &table[i].microkernel;
    return NULL;
}

const char *name_dot_product(DType stored) { return microkernel_for(stored) ? microkernel_for(stored)->name : NULL; }

double spin_microkernel(DType stored, int64_t rounds) {
    enum { ROWS = 24, DEPTH = 256 };
    static const int64_t origins[DEPTH];
    const Microkernel *microkernel = microkernel_for(stored);
    const real zeros[GEMM_MAX_WIDTH] = {0};
    real sums[GEMM_MAX_WIDTH];
    const Gemm gemm = {ROWS, GEMM_MAX_WIDTH, DEPTH, zeros, origins, origins, .b = zeros, .c = sums, .c_rows = origins};
    const int64_t calls = divide_up(rounds, (int64_t)DEPTH * ROWS / gemm_height(GEMM_MAX_VECTORS));
    for (int64_t call = 0; call < calls; call++)
        microkernel->run(&gemm);
    return 2 * (double)calls * ROWS * GEMM_MAX_WIDTH * DEPTH * microkernel->group;
}
