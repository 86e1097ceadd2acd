// The microkernels: one function for each shape of register tile, all from one body.
#include "backends/cpu/kernels/gemm.h"

#include <math.h>

#include "backends/cpu/kernels/gemm_prefetch.h"

typedef vec Sums[GEMM_MAX_HEIGHT][GEMM_MAX_VECTORS];

// Constant once inlined, but for `tail`: the lanes in use in the last vector.
typedef struct {
    int height, vectors, tail;
} TileShape;

// Keeps the compiler from spreading a sum over every row, for which it has too few registers.
ALWAYS_INLINE void *opaque(const void *address) {
    void *same;
    __asm__("" : "=r"(same) : "0"(address));
    return same;
}

#define EACH_ROW(i) UNROLLED for (int i = 0; (i) < shape.height; (i)++)
#define EACH_VECTOR(j) UNROLLED for (int64_t j = 0; (j) < shape.vectors; (j)++)
#define EACH_STEP(k) UNROLLED for (int64_t k = 0; (k) < GEMM_UNROLL; (k)++)

ALWAYS_INLINE void add_outer_product(TileShape shape, Sums sums, const real *const *a, int64_t offset, const real *b) {
    vec row[GEMM_MAX_VECTORS];
    EACH_VECTOR(j) row[j] = pinned(vec_load(b + j * LANES), VEC_REGISTERS - 2 - j);
    EACH_ROW(i) {
        const vec factor = pinned(vec_splat(a[i][offset]), VEC_REGISTERS - 1);
        EACH_VECTOR(j) sums[i][j] = pinned(sums[i][j] + factor * row[j], i * shape.vectors + j);
    }
}

// The loops are unrolled because a core that runs two threads gives each too few instructions to fill its multipliers.
ALWAYS_INLINE void multiply_tile(TileShape shape, Sums sums, const Gemm *gemm, int64_t row, Prefetch *prefetch) {
    const real *a[GEMM_MAX_HEIGHT], *b = gemm->b;
    EACH_ROW(i) a[i] = opaque(gemm->a + gemm->a_rows[row + i]);
    const int64_t *k = gemm->a_depth, *turns_end = k + (gemm->depth & -GEMM_UNROLL);
    const int64_t b_stride = gemm->b_stride, width = (int64_t)shape.vectors * LANES;
    Trickle trickle = prefetch->trickle;
    if (b_stride == width) {
        for (; k != turns_end; k += GEMM_UNROLL, b += GEMM_UNROLL * width) {
            prefetch_trickle(&trickle);
            EACH_STEP(step) add_outer_product(shape, sums, a, k[step], b + step * width);
        }
    } else {
        for (; k != turns_end; k += GEMM_UNROLL) {
            prefetch_trickle(&trickle);
            EACH_STEP(step) {
                add_outer_product(shape, sums, a, k[step], b);
                b = opaque(b + b_stride);
            }
        }
    }
    prefetch->trickle.at = trickle.at;
    for (; k != gemm->a_depth + gemm->depth; k++, b += b_stride)
        add_outer_product(shape, sums, a, *k, b);
}

ALWAYS_INLINE void add_rows(TileShape shape, Sums sums, const real *matrix, const int64_t *rows) {
    rows = opaque(rows);
    EACH_ROW(i) EACH_VECTOR(j) {
        const real *from = matrix + rows[i] + j * LANES;
        sums[i][j] += j < shape.vectors - 1 ? vec_load(from) : vec_load_first(from, shape.tail);
    }
}

ALWAYS_INLINE void store_rows(TileShape shape, Sums sums, real *matrix, const int64_t *rows) {
    rows = opaque(rows);
    EACH_ROW(i) {
        real *to = matrix + rows[i];
        EACH_VECTOR(j) vec_store_first(to + j * LANES, sums[i][j], j < shape.vectors - 1 ? LANES : shape.tail);
    }
}

ALWAYS_INLINE void finish_tile(TileShape shape, Sums sums, const Gemm *gemm, const int64_t *rows) {
    const GemmFinish *finish = &gemm->finish;
    if (gemm->accumulate)
        add_rows(shape, sums, gemm->c, rows);
    if (finish->addend)
        add_rows(shape, sums, finish->addend, rows);
    if (finish->clamp) {
        const vec low = vec_splat(finish->low), high = vec_splat(finish->high);
        EACH_ROW(i) EACH_VECTOR(j) sums[i][j] = vec_at_least(sums[i][j], low);
        if (finish->high != INFINITY)
            EACH_ROW(i) EACH_VECTOR(j) sums[i][j] = vec_at_most(sums[i][j], high);
    } else if (finish->slope) {
        EACH_VECTOR(j) {
            const vec slope = vec_load(finish->slope + j * LANES);
            EACH_ROW(i) sums[i][j] = vec_select(sums[i][j] < 0, sums[i][j] * slope, sums[i][j]);
        }
    }
    if (shape.tail == LANES)
        store_rows((TileShape){shape.height, shape.vectors, LANES}, sums, gemm->c, rows);
    else
        store_rows(shape, sums, gemm->c, rows);
}

ALWAYS_INLINE void run_tiles(int height, int vectors, const Gemm *gemm, int64_t row, int64_t end, Prefetch *prefetch) {
    static const real zeros[GEMM_MAX_WIDTH];
    const TileShape shape = {height, vectors, (int)gemm->columns - (vectors - 1) * LANES};
    const real *bias = gemm->finish.bias ? gemm->finish.bias : zeros;
    for (; row < end; row += height) {
        prefetch_burst(prefetch);
        Sums sums;
        EACH_ROW(i) EACH_VECTOR(j) sums[i][j] = vec_load(bias + j * LANES);
        multiply_tile(shape, sums, gemm, row, prefetch);
        finish_tile(shape, sums, gemm, gemm->c_rows + row);
    }
}

// clang-format off
#define UP_TO_4(TILE, vectors) TILE(1, vectors) TILE(2, vectors) TILE(3, vectors) TILE(4, vectors)
#define UP_TO_6(TILE, vectors) UP_TO_4(TILE, vectors) TILE(5, vectors) TILE(6, vectors)
#define UP_TO_8(TILE, vectors) UP_TO_6(TILE, vectors) TILE(7, vectors) TILE(8, vectors)
#if VEC_REGISTERS == 32
#define TILES(TILE) UP_TO_8(TILE, 1) UP_TO_8(TILE, 2) UP_TO_8(TILE, 3) UP_TO_6(TILE, 4)
#else
#define TILES(TILE) UP_TO_8(TILE, 1) UP_TO_6(TILE, 2) UP_TO_4(TILE, 3)
#endif

#define DEFINE(height, vectors) \
    static void tiles_##height##x##vectors(const Gemm *gemm, int64_t row, int64_t end, Prefetch *prefetch) { \
        run_tiles(height, vectors, gemm, row, end, prefetch); \
    }
TILES(DEFINE)

#define ENTRY(height, vectors) [vectors][height] = tiles_##height##x##vectors,
static void (*const microkernels[GEMM_MAX_VECTORS + 1][GEMM_MAX_HEIGHT + 1])(const Gemm *, int64_t, int64_t, Prefetch *) = {
    TILES(ENTRY)
};
// clang-format on

void gemm_panel(const Gemm *gemm) {
    if (gemm->rows <= 0)
        return;
    const int vectors = (int)divide_up(gemm->columns, LANES);
    const int64_t tiles = divide_up(gemm->rows, gemm_height(vectors));
    Prefetch prefetch;
    plan_prefetch(gemm, tiles, &prefetch);
    // Tiles of nearly equal height, because a short one cannot hide the latency of its sums.
    const int64_t height = gemm->rows / tiles, tall_rows = gemm->rows % tiles * (height + 1);
    if (tall_rows)
        microkernels[vectors][height + 1](gemm, 0, tall_rows, &prefetch);
    microkernels[vectors][height](gemm, tall_rows, gemm->rows, &prefetch);
}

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
