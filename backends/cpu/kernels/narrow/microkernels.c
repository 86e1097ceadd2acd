// The microkernels for narrow types, and the instructions that each needs.
#include "backends/cpu/extensions.h"
#include "backends/cpu/kernels/narrow/amx.h"
#include "backends/cpu/kernels/narrow/dots.h"
#include "backends/cpu/kernels/narrow/narrow.h"

typedef struct {
    unsigned needs;
    Microkernel microkernel;
} Row;

#define BF16 BK_BF16, BK_F32, .group = 2
#define BYTES BK_U8, BK_I32, .group = 4

// The best first.
static const Row on_vectors[] = {
    {EXTENSION_TWINS, {"bf16 twin", BF16, .cost = 1, bf16_twin, gemm_cycles}},
    {EXTENSION_TWINS, {"vnni twin", BYTES, .cost = 1, bytes_twin, gemm_cycles}},
#if defined(__AVX512F__)
    {EXTENSION_BF16_PRODUCTS, {"avx512-bf16", BF16, .cost = 1, bf16_panel, gemm_cycles}},
    {EXTENSION_AVX512_VNNI, {"avx512-vnni", BYTES, .cost = 1, bytes_panel, gemm_cycles}},
#elif defined(__AVX2__)
    {EXTENSION_AVX_VNNI, {"avx-vnni", BYTES, .cost = 1, bytes_panel, gemm_cycles}},
#endif
    {0, {"int16", BK_U8, BK_I32, .group = 2, .cost = 1.3, shorts_panel, gemm_cycles}},
};

// The twins claim to be cheap, so that the tests' small jobs choose them.
static const Row on_tiles[] = {
    {EXTENSION_AMX_TWINS, {"amx-bf16 twin", BF16, .cost = 0.1, amx_bf16_twin, gemm_cycles}},
    {EXTENSION_AMX_TWINS, {"amx-int8 twin", BYTES, .cost = 0.1, amx_bytes_twin, gemm_cycles}},
#ifdef __AVX512F__
    {EXTENSION_AMX_BF16 | EXTENSION_AVX512_BF16, {"amx-bf16", BF16, .cost = 1, amx_bf16_panel, amx_bf16_cycles}},
    {EXTENSION_AMX_INT8 | EXTENSION_AVX512_VNNI, {"amx-int8", BYTES, .cost = 1, amx_bytes_panel, amx_bytes_cycles}},
#endif
};

static const Microkernel *first_available(const Row *rows, int count, DType stored) {
    for (int i = 0; i < count; i++)
        if (rows[i].microkernel.stored == stored && (rows[i].needs & ~cpu_extensions()) == 0)
            return &rows[i].microkernel;
    return NULL;
}

const Microkernel *vector_microkernel_for(DType stored) {
    return first_available(on_vectors, COUNT_OF(on_vectors), stored);
}

const Microkernel *microkernel_for(DType stored) {
    const Microkernel *tiles = first_available(on_tiles, COUNT_OF(on_tiles), stored);
    return tiles && (cpu_extensions() & EXTENSION_AMX_TWINS || may_use_amx()) ? tiles : vector_microkernel_for(stored);
}

static double cycles_of(const Microkernel *microkernel, int64_t rows, int64_t columns, int64_t depth) {
    return microkernel->cost * microkernel->cycles(rows, columns, divide_up(depth, microkernel->group));
}

const Microkernel *cheapest_microkernel(DType stored, int64_t rows, int64_t columns, int64_t depth) {
    const Microkernel *best = microkernel_for(stored), *rival = vector_microkernel_for(stored);
    rival = rival ? rival : &real_microkernel;
    return best && cycles_of(best, rows, columns, depth) < cycles_of(rival, rows, columns, depth) ? best : rival;
}

const char *name_dot_product(DType stored) { return microkernel_for(stored) ? microkernel_for(stored)->name : NULL; }

double spin_microkernel(DType stored, int64_t rounds) {
    enum { ROWS = 96, DEPTH = 1024 };
    static const int64_t origins[ROWS];
    const Microkernel *microkernel = microkernel_for(stored);
    const real zeros[DEPTH] = {0};
    int64_t steps[DEPTH];
    for (int64_t k = 0; k < DEPTH; k++)
        steps[k] = k * microkernel->group;
    real sums[GEMM_MAX_WIDTH];
    const Gemm gemm = {ROWS, GEMM_MAX_WIDTH, DEPTH, zeros, origins, steps, .b = zeros, .c = sums, .c_rows = origins};
    const int64_t calls = divide_up(rounds, (int64_t)DEPTH * ROWS / gemm_height(GEMM_MAX_VECTORS));
    for (int64_t call = 0; call < calls; call++)
        microkernel->run(&gemm);
    return 2 * (double)calls * ROWS * GEMM_MAX_WIDTH * DEPTH * microkernel->group;
}
