// The microkernels of paired products.
#include "backends/cpu/kernels/paired.h"

#if CAN_PAIR
ALWAYS_INLINE vec add_sums(vec a, vec b) { return a + b; }

#include "backends/cpu/kernels/gemm_sweep.h"

// Beside the sums, a pair needs two steps of `b`, two of `a`, and its two factors.
enum { FACTOR = VEC_REGISTERS - 1, PARTIAL = FACTOR - 2, WEIGHT = PARTIAL - 2 }; // the highest register of each

typedef struct {
    Sweep sweep;
    const real *a; // the next tile's first step
    int64_t tile_count;
    const real *starts;        // of the sums, by column
    const real *column_scales; // null until the depth's last piece
    int64_t row_factors;       // from the first step
} Pairing;

// Where a tile has got to.
typedef struct {
    const real *a, *b;
} Cursor;

// In assembly, so that GCC keeps the order and spills nothing.
ALWAYS_INLINE vec add_pair(vec sum, int sign, vec a0, vec a1, vec b0, vec b1) {
    vec left, right;
    if (sign > 0)
        __asm__ volatile("vaddps %6, %3, %1\n\tvaddps %4, %5, %2\n\tvfmadd231ps %1, %2, %0"
                         : "+v"(sum), "=&v"(left), "=&v"(right)
                         : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    else
        __asm__ volatile("vsubps %6, %3, %1\n\tvsubps %4, %5, %2\n\tvfmadd231ps %1, %2, %0"
                         : "+v"(sum), "=&v"(left), "=&v"(right)
                         : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sum;
}

ALWAYS_INLINE void take_pair(TileShape shape, Sums sums, Cursor *at, int64_t step) {
    vec b[2][GEMM_MAX_VECTORS];
    EACH_VECTOR(j) {
        b[0][j] = pinned(vec_load(at->b + (step * shape.vectors + j) * LANES), WEIGHT - j);
        b[1][j] = pinned(vec_load(at->b + ((step + 1) * shape.vectors + j) * LANES), WEIGHT - shape.vectors - j);
    }
    EACH_ROW(i) {
        const vec a0 = pinned(vec_splat(at->a[(int64_t)i * PAIRED_TURN + step]), FACTOR);
        const vec a1 = pinned(vec_splat(at->a[(int64_t)i * PAIRED_TURN + step + 1]), FACTOR - 1);
        EACH_VECTOR(j) SET_SUM(i, j, add_pair(sums[i][j], pair_sign((int)step), a0, a1, b[0][j], b[1][j]));
    }
}

ALWAYS_INLINE void take_step(TileShape shape, Sums sums, Cursor *at, int64_t step) {
    vec b[GEMM_MAX_VECTORS];
    EACH_VECTOR(j) b[j] = pinned(vec_load(at->b + (step * shape.vectors + j) * LANES), WEIGHT - j);
    EACH_ROW(i) {
        const vec a = pinned(vec_splat(at->a[(int64_t)i * PAIRED_TURN + step]), FACTOR);
        EACH_VECTOR(j) {
            __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sums[i][j]) : "v"(a), "v"(b[j]));
            SET_SUM(i, j, sums[i][j]);
        }
    }
}

ALWAYS_INLINE void multiply_tile(TileShape shape, Sums sums, Cursor *at, int64_t depth, Trickle *trickle) {
    const int64_t width = (int64_t)shape.vectors * LANES;
    for (; depth >= PAIRED_TURN; depth -= PAIRED_TURN, at->a += TURN_OF_TILE, at->b += PAIRED_TURN * width) {
        UNROLLED for (int64_t pair = 0; pair < TURN_PAIRS; pair++) {
            if (pair < PAIRED_TURN / GEMM_UNROLL)
                EACH_VECTOR(j) prefetch_trickle(trickle);
            take_pair(shape, sums, at, pair * PAIR_PERIOD);
            take_step(shape, sums, at, pair * PAIR_PERIOD + 2);
        }
        take_step(shape, sums, at, PAIRED_TURN - 1);
    }
    for (; depth; depth--, at->a++, at->b += width)
        take_step(shape, sums, at, 0);
}

ALWAYS_INLINE void scale_back(TileShape shape, Sums sums, const Pairing *pairing) {
    const real *factors = pairing->a + pairing->row_factors;
    EACH_ROW(i) EACH_VECTOR(j) SET_SUM(i, j, sums[i][j] * factors[i] + factors[PAIRED_HEIGHT + i]);
    EACH_VECTOR(j) {
        const vec scale = vec_load(pairing->column_scales + j * LANES),
                  bias = vec_load(pairing->sweep.bias + j * LANES);
        EACH_ROW(i) SET_SUM(i, j, sums[i][j] * scale + bias);
    }
}

ALWAYS_INLINE void run_tiles(int height, int vectors, Pairing *pairing, int64_t row, int64_t end) {
    Trickle trickle = pairing->sweep.prefetch.trickle;
    for (pairing->sweep.end_row = end; row < pairing->sweep.end_row; row += height, pairing->a += pairing->tile_count) {
        HIDE(row);
        HIDE(pairing);
        if (RARELY(pairing->sweep.prefetch.has_bursts))
            prefetch_burst(&pairing->sweep.prefetch);
        TileShape shape = {height, vectors, 0};
        Sums sums;
        Cursor at = {pairing->a, pairing->sweep.gemm.b};
        EACH_ROW(i) EACH_VECTOR(j) SET_SUM(i, j, vec_load(pairing->starts + j * LANES));
        multiply_tile(shape, sums, &at, pairing->sweep.gemm.depth, &trickle);
        HIDE(pairing);
        const Gemm *gemm = &pairing->sweep.gemm;
        const int64_t *rows = gemm->c_rows + row;
        shape.tail = pairing->sweep.tail;
        if (RARELY(gemm->accumulate))
            add_rows(shape, sums, gemm->c, rows);
        if (pairing->column_scales)
            scale_back(shape, sums, pairing);
        if (RARELY(gemm->finish.addend))
            add_rows(shape, sums, gemm->finish.addend, rows);
        activate(shape, sums, &pairing->sweep, true);
        store_tile(shape, sums, gemm->c, rows);
    }
    pairing->sweep.prefetch.trickle = trickle;
}

// clang-format off
#define PAIRED_TILES(TILE) UP_TO_8(TILE, 1) UP_TO_8(TILE, 2)

#define DEFINE(height, vectors) \
    static void paired_##height##x##vectors(Pairing *pairing, int64_t row, int64_t end) { \
        run_tiles(height, vectors, pairing, row, end); \
    }
PAIRED_TILES(DEFINE)

#define ENTRY(height, vectors) [vectors][height] = paired_##height##x##vectors,
static void (*const microkernels[PAIRED_VECTORS + 1][PAIRED_HEIGHT + 1])(Pairing *, int64_t, int64_t) = {
    PAIRED_TILES(ENTRY)
};
// clang-format on

void paired_panel(const Gemm *gemm, const real *scaled, Balanced weights, int64_t begin, int64_t column) {
    static const real zeros[GEMM_MAX_WIDTH];
    const int vectors = (int)divide_up(gemm->columns, LANES);
    const int64_t tiles = paired_tiles(gemm->rows);
    Pairing pairing;
    pairing.a = scaled + begin * PAIRED_HEIGHT;
    pairing.tile_count = scaled_tile_count(weights.depth);
    pairing.starts = begin ? zeros : column_terms(weights) + column;
    pairing.column_scales = begin + gemm->depth == weights.depth ? column_scales(weights) + column : NULL;
    pairing.row_factors = tile_factors_at(weights.depth) - begin * PAIRED_HEIGHT;
    plan_sweep(gemm, vectors, &pairing.sweep);
    plan_prefetch(gemm, tiles, vectors, &pairing.sweep.prefetch);
    const int64_t height = gemm->rows / tiles, tall_rows = gemm->rows % tiles * (height + 1);
    if (tall_rows)
        microkernels[vectors][height + 1](&pairing, 0, tall_rows);
    microkernels[vectors][height](&pairing, tall_rows, gemm->rows);
}

double paired_cycles(int64_t rows, int64_t columns, int64_t depth) {
    const double paired_share = 0.78; // of the time that plain steps take, as measured on Zen 5
    const double vectors = (double)divide_up(columns, LANES), turns = (double)(depth & -PAIRED_TURN);
    const bool is_full = vectors == PAIRED_VECTORS && rows >= 4 * (int64_t)PAIRED_HEIGHT; // less waits for its weights
    const double saved = is_full ? (1 - paired_share) * turns / (double)depth : 0;
    return gemm_cycles(rows, columns, depth) * (1 - saved) + (double)rows * vectors;
}
#endif
