// Products of the lane's own type, and what products cost.
#include "backends/cpu/kernels/gemm.h"

typedef real Element, Stored;
#define load_stored vec_load_first
#define store_stored vec_store_first
enum { GROUP = 1, SUMS_ARE_INTEGERS = false };

// In assembly, because GCC would sometimes overwrite a factor instead of the sum, or broadcast one for NEON.
#if defined(__aarch64__)
typedef real Factor;
ALWAYS_INLINE Factor factor_at(const real *at) { return *at; }
#if REAL_BITS == 32
#define MULTIPLY_ADD(sum, a, b) __asm__("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a), "w"(b))
#else
#define MULTIPLY_ADD(sum, a, b) __asm__("fmla %0.2d, %2.2d, %1.d[0]" : "+w"(sum) : "w"(a), "w"(b))
#endif
#else
typedef vec Factor;
ALWAYS_INLINE Factor factor_at(const real *at) { return pinned(vec_splat(*at), VEC_REGISTERS - 1); }
#if !defined(__AVX2__)
#define MULTIPLY_ADD(sum, a, b) ((sum) += (a) * (b))
#elif REAL_BITS == 32
#define MULTIPLY_ADD(sum, a, b) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define MULTIPLY_ADD(sum, a, b) __asm__("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif
#endif

ALWAYS_INLINE vec multiply_add(vec sum, Factor a, vec b) {
    MULTIPLY_ADD(sum, a, b);
    return sum;
}

ALWAYS_INLINE vec add_sums(vec a, vec b) { return a + b; }

#include "backends/cpu/kernels/gemm_tiles.h"

void gemm_panel(const Gemm *gemm) { multiply_panel(gemm); }

static double panel_cycles(int64_t rows, int64_t columns, int64_t depth) {
    enum { FMA_LATENCY = 4, TILE_OVERHEAD = 16, CALL_OVERHEAD = 40 };
    const double vectors = (double)divide_up(columns, LANES);
    const double tiles = (double)divide_up(rows, gemm_height((int)vectors)), height = (double)rows / tiles;
    const double step = MAX(FMA_LATENCY, MAX(height * vectors, height + vectors + 1) / 2);
    return CALL_OVERHEAD + tiles * (step * (double)depth + height * vectors + TILE_OVERHEAD);
}

double gemm_cycles(int64_t rows, int64_t columns, int64_t depth) {
    if (rows <= 0 || columns <= 0)
        return 0;
    const int64_t width = gemm_panel_width(columns), whole = columns / width, rest = columns % width;
    return (double)whole * panel_cycles(rows, width, depth) + (rest ? panel_cycles(rows, rest, depth) : 0);
}
