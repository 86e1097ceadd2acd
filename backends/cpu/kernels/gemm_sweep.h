// A sweep takes register tiles down one panel. This is what it does around the arithmetic, for any microkernel.
// A file defines add_sums before it includes this.
#pragma once

#include <math.h>

#include "backends/cpu/kernels/gemm_prefetch.h"

typedef vec Sums[GEMM_MAX_HEIGHT][GEMM_MAX_VECTORS];

// Constant once inlined, but for `tail`: the lanes in use in the last vector.
typedef struct {
    int height, vectors, tail;
} TileShape;

typedef enum { NO_TURNS, ANY_TURNS, DENSE_B, DENSE_A_AND_B } Turns;

// What every tile of a call needs, worked out once. A core that runs two threads gives each so few instructions that
// their number decides the speed, so a tile only tests what it finds here.
typedef struct {
    Gemm gemm;
    const real *bias;
    int64_t end_row;
    const int64_t *turns_end, *depth_end; // in a_depth
    Turns turns;
    enum { BARE, AT_LEAST, BETWEEN, LEAKY } activation;
    bool adds;
    int tail;
    Prefetch prefetch;
} Sweep;

// Hides what a variable holds. The compiler would work out, ahead of time, more values than it has registers for.
#define HIDE(variable) __asm__ volatile("" : "+r"(variable))

#define EACH_ROW(i) UNROLLED for (int i = 0; (i) < shape.height; (i)++)
#define EACH_VECTOR(j) UNROLLED for (int64_t j = 0; (j) < shape.vectors; (j)++)
#define EACH_STEP(k) UNROLLED for (int64_t k = 0; (k) < GEMM_UNROLL; (k)++)
#define SET_SUM(i, j, value) (sums[i][j] = pinned(value, (int64_t)(i)*shape.vectors + (j)))
#define RARELY(condition) __builtin_expect(!!(condition), 0)

static inline void plan_sweep(const Gemm *gemm, int vectors, Sweep *sweep) {
    static const real zeros[GEMM_MAX_WIDTH];
    const GemmFinish *finish = &gemm->finish;
    sweep->gemm = *gemm;
    sweep->bias = finish->bias ? finish->bias : zeros;
    sweep->turns_end = gemm->a_depth + (gemm->depth & -GEMM_UNROLL);
    sweep->depth_end = gemm->a_depth + gemm->depth;
    sweep->turns = gemm->depth < GEMM_UNROLL                    ? NO_TURNS
                   : gemm->b_stride != (int64_t)vectors * LANES ? ANY_TURNS
                   : gemm->dense_turns                          ? DENSE_A_AND_B
                                                                : DENSE_B;
    sweep->activation = !finish->clamp ? (finish->slope ? LEAKY : BARE) : finish->high == INFINITY ? AT_LEAST : BETWEEN;
    sweep->adds = gemm->accumulate || finish->addend || gemm->partial_sums;
    sweep->tail = (int)gemm->columns - (vectors - 1) * LANES;
}

ALWAYS_INLINE void add_rows(TileShape shape, Sums sums, const real *matrix, const int64_t *rows) {
    HIDE(rows);
    EACH_ROW(i) EACH_VECTOR(j) {
        const real *from = matrix + rows[i] + j * LANES;
        SET_SUM(i, j, add_sums(sums[i][j], j < shape.vectors - 1 ? vec_load(from) : vec_load_first(from, shape.tail)));
    }
}

ALWAYS_INLINE void store_rows(TileShape shape, int tail, Sums sums, real *matrix, const int64_t *rows) {
    HIDE(rows);
    EACH_ROW(i) {
        real *to = matrix + rows[i];
        EACH_VECTOR(j) vec_store_first(to + j * LANES, sums[i][j], j < shape.vectors - 1 ? LANES : tail);
    }
}

ALWAYS_INLINE void store_tile(TileShape shape, Sums sums, real *matrix, const int64_t *rows) {
    if (!RARELY(shape.tail != LANES))
        store_rows(shape, LANES, sums, matrix, rows);
    else if (VEC_BYTES == 32 && shape.tail == LANES / 2)
        store_rows(shape, LANES / 2, sums, matrix, rows);
    else
        store_rows(shape, shape.tail, sums, matrix, rows);
}

ALWAYS_INLINE void activate(TileShape shape, Sums sums, const Sweep *sweep, bool may_leak) {
    const GemmFinish *finish = &sweep->gemm.finish;
    if (may_leak && RARELY(sweep->activation == LEAKY)) {
        EACH_VECTOR(j) {
            const vec slope = vec_load(finish->slope + j * LANES);
            EACH_ROW(i) SET_SUM(i, j, vec_select(sums[i][j] < 0, sums[i][j] * slope, sums[i][j]));
        }
    } else if (sweep->activation != BARE) {
        const vec low = vec_splat(finish->low), high = vec_splat(finish->high);
        EACH_ROW(i) EACH_VECTOR(j) SET_SUM(i, j, vec_at_least(sums[i][j], low));
        if (sweep->activation == BETWEEN)
            EACH_ROW(i) EACH_VECTOR(j) SET_SUM(i, j, vec_at_most(sums[i][j], high));
    }
}
