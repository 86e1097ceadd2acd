// The microkernels for products with very few columns.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/shuffles.h"

enum { MAX_SUMS = VEC_REGISTERS };

// Lane i of the result is the sum of the lanes of vectors[i].
ALWAYS_INLINE vec sum_lanes(vec *vectors) {
    UNROLLED for (int round = 1; round <= __builtin_ctz(LANES); round++) {
        const int half = LANES >> round;
        UNROLLED for (int i = 0; i < half; i++) {
            vectors[i] =
                INTERLEAVE(vectors[i], vectors[i + half], 0) + INTERLEAVE(vectors[i], vectors[i + half], LANES / 2);
        }
    }
    return vectors[0];
}

// Rows past the last repeat it, and are not stored.
ALWAYS_INLINE void dot_tile(const Gemm *gemm, int64_t row, int height, int columns) {
    const real *a[GEMM_MAX_HEIGHT], *b = gemm->b;
    vec sums[MAX_SUMS];
    UNROLLED for (int i = 0; i < MAX_SUMS; i++) sums[i] = (vec){0};
    UNROLLED for (int i = 0; i < height; i++) a[i] = gemm->a + offset_at(gemm->a_rows, MIN(row + i, gemm->rows - 1));
    const Offsets depths = gemm->a_depth;
    for (int64_t k = 0, depth = gemm->depth; k < depth; k++, b += (int64_t)columns * LANES) {
        const int64_t offset = offset_at(depths, k);
        vec weights[GEMM_MAX_VECTORS];
        UNROLLED for (int64_t j = 0; j < columns; j++) weights[j] = vec_load(b + j * LANES);
        UNROLLED for (int i = 0; i < height; i++) {
            const vec values = in_register(vec_load(a[i] + offset));
            UNROLLED for (int j = 0; j < columns; j++) sums[i * columns + j] += values * weights[j];
        }
    }
    real totals[MAX_SUMS + LANES];
    UNROLLED for (int i = 0; i < height * columns; i += LANES) vec_store(totals + i, sum_lanes(sums + i));
    for (int i = 0; i < MIN(height, gemm->rows - row); i++) {
        real *c = gemm->c + offset_at(gemm->c_rows, row + i);
        UNROLLED for (int j = 0; j < columns; j++) c[j] = totals[i * columns + j] + (gemm->accumulate ? c[j] : 0);
    }
}

ALWAYS_INLINE void dot_tiles(const Gemm *gemm, int columns) {
    for (int64_t row = 0; row < gemm->rows; row += gemm_height(columns))
        dot_tile(gemm, row, gemm_height(columns), columns);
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
    return 1.1 * gemm_cycles(whole_rows, columns * LANES, depth) + 3 * (double)(whole_rows * columns);
}
