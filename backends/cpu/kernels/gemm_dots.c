// The microkernels that multiply lane by lane, for very few columns and for narrow groups.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/gemm_prefetch.h"
#include "backends/cpu/kernels/shuffles.h"

enum { MAX_SUMS = VEC_REGISTERS };

// Starts at vector `first` of `b`. Rows past the last repeat it, and must not be stored.
ALWAYS_INLINE void multiply_lanes(const Gemm *gemm, int64_t row, int64_t first, int height, int columns, vec *sums,
                                  Prefetch *prefetch) {
    const real *a[GEMM_MAX_HEIGHT], *b = gemm->b + first * LANES;
    UNROLLED for (int i = 0; i < MAX_SUMS; i++) sums[i] = (vec){0};
    UNROLLED for (int i = 0; i < height; i++) a[i] = (const real *)gemm->a + gemm->a_rows[MIN(row + i, gemm->rows - 1)];
    const int64_t *depths = gemm->a_depth;
    prefetch_burst(prefetch);
    Trickle trickle = prefetch->trickle;
    for (int64_t k = 0, depth = gemm->depth, b_stride = gemm->b_stride; k < depth; k++, b += b_stride) {
        if (k % GEMM_UNROLL == 0)
            prefetch_trickle(&trickle);
        const int64_t offset = depths[k];
        vec weights[GEMM_MAX_VECTORS];
        UNROLLED for (int64_t j = 0; j < columns; j++) weights[j] = vec_load(b + j * LANES);
        UNROLLED for (int i = 0; i < height; i++) {
            const vec values = in_register(vec_load(a[i] + offset));
            UNROLLED for (int j = 0; j < columns; j++) sums[i * columns + j] += values * weights[j];
        }
    }
    prefetch->trickle = trickle;
}

ALWAYS_INLINE void dot_tile(const Gemm *gemm, int64_t row, int height, int columns, Prefetch *prefetch) {
    vec sums[MAX_SUMS];
    multiply_lanes(gemm, row, 0, height, columns, sums, prefetch);
    real totals[MAX_SUMS + LANES];
    UNROLLED for (int i = 0; i < height * columns; i += LANES) vec_store(totals + i, reduce_lanes(sums + i, false));
    for (int i = 0; i < MIN(height, gemm->rows - row); i++) {
        real *c = gemm->c + gemm->c_rows[row + i];
        UNROLLED for (int j = 0; j < columns; j++) c[j] = totals[i * columns + j] + (gemm->accumulate ? c[j] : 0);
    }
}

ALWAYS_INLINE void dot_tiles(const Gemm *gemm, int columns) {
    Prefetch prefetch;
    plan_prefetch(gemm, divide_up(gemm->rows, gemm_height(columns)), 1, &prefetch);
    for (int64_t row = 0; row < gemm->rows; row += gemm_height(columns))
        dot_tile(gemm, row, gemm_height(columns), columns, &prefetch);
}

void dots_panel(const Gemm *gemm) {
    if (gemm->columns == 1)
        dot_tiles(gemm, 1);
    else if (gemm->columns == 2)
        dot_tiles(gemm, 2);
    else if (gemm->columns < GEMM_MAX_VECTORS)
        dot_tiles(gemm, GEMM_MAX_VECTORS - 1);
    else
        dot_tiles(gemm, GEMM_MAX_VECTORS);
}

double dots_cycles(int64_t rows, int64_t columns, int64_t depth) {
    const int64_t whole_rows = round_up(rows, gemm_height((int)columns));
    const double whole_loads = 1.1, lane_sum_cycles = 3; // the first is a factor: `a` comes in vectors
    return whole_loads * gemm_cycles(whole_rows, columns * LANES, depth) +
           lane_sum_cycles * (double)(whole_rows * columns);
}

// Of `b`, at a time, where it has enough.
#define EVEN_VECTORS (VEC_REGISTERS == 32 ? 4 : 2)

ALWAYS_INLINE void bundle_tiles(const Gemm *gemm, int vectors) {
    const int height = gemm_height(vectors);
    Prefetch prefetch;
    plan_prefetch(gemm, divide_up(gemm->rows, height) * (gemm->b_stride / LANES / vectors), 1, &prefetch);
    for (int64_t row = 0; row < gemm->rows; row += height)
        for (int first = 0; first < gemm->b_stride / LANES; first += vectors) {
            vec sums[MAX_SUMS];
            multiply_lanes(gemm, row, first, height, vectors, sums, &prefetch);
            UNROLLED for (int i = 0; i < height; i++) {
                if (row + i >= gemm->rows)
                    break;
                vec total = sums[(int64_t)i * vectors];
                UNROLLED for (int j = 1; j < vectors; j++) total += swap_lanes(sums[i * vectors + j], j);
                real *c = gemm->c + gemm->c_rows[row + i];
                vec_store(c, first || gemm->accumulate ? vec_load(c) + swap_lanes(total, first) : total);
            }
        }
}

void bundle_panel(const Gemm *gemm) {
    if (gemm->b_stride % ((int64_t)EVEN_VECTORS * LANES))
        bundle_tiles(gemm, 2);
    else
        bundle_tiles(gemm, EVEN_VECTORS);
}

ALWAYS_INLINE void lanewise_tiles(const Gemm *gemm, int vectors) {
    enum { HEIGHT = 5 }; // the rows are taps, so often 9 or 25
    Prefetch prefetch;
    plan_prefetch(gemm, divide_up(gemm->rows, HEIGHT) * (gemm->columns / LANES / vectors), 1, &prefetch);
    for (int64_t row = 0; row < gemm->rows; row += HEIGHT)
        for (int64_t first = 0; first < gemm->columns / LANES; first += vectors) {
            vec sums[MAX_SUMS];
            multiply_lanes(gemm, row, first, HEIGHT, vectors, sums, &prefetch);
            UNROLLED for (int i = 0; i < HEIGHT; i++) {
                if (row + i >= gemm->rows)
                    break;
                real *c = gemm->c + gemm->c_rows[row + i] + first * LANES;
                UNROLLED for (int j = 0; j < vectors; j++, c += LANES) {
                    vec_store(c, gemm->accumulate ? vec_load(c) + sums[i * vectors + j] : sums[i * vectors + j]);
                }
            }
        }
}

void lanewise_panel(const Gemm *gemm) {
    if (gemm->columns % ((int64_t)EVEN_VECTORS * LANES))
        lanewise_tiles(gemm, 2);
    else
        lanewise_tiles(gemm, EVEN_VECTORS);
}
