// The microkernels: one function for each shape of register tile, all from one body.
//
// A file includes this for each kind of arithmetic, and defines first:
//     Element, GROUP          the type of `a`, and how many of them one step of the depth takes
//     Factor, factor_at       one step of a row of `a`, as multiply_add wants it
//     multiply_add, add_sums  the arithmetic
//     SUMS_ARE_INTEGERS
//     Stored, load_stored, store_stored  the type of GemmFinish.narrow, and its first lanes to and from floats
#pragma once

#include "backends/cpu/kernels/gemm_sweep.h"

// NEON's addresses have no room for both an index and a constant.
enum { CAN_SHIFT_ADDRESSES = VEC_BYTES > 16 };

// A single vector has too few sums to hide the latency of its arithmetic, so odd steps go to a second set.
ALWAYS_INLINE bool has_two_sets(TileShape shape) { return VEC_REGISTERS == 32 && shape.vectors == 1; }

ALWAYS_INLINE void add_outer_product(TileShape shape, Sums sums, const Element *const *a, int64_t *offset,
                                     int64_t shift, const real *b, bool is_odd) {
    vec row[GEMM_MAX_VECTORS];
    EACH_VECTOR(j) row[j] = pinned(vec_load(b + j * LANES), VEC_REGISTERS - 2 - j);
    EACH_ROW(i) {
        HIDE(*offset); // so that the shift goes into the address
        const Factor factor = factor_at(a[i] + *offset + shift * GROUP);
        if (is_odd && has_two_sets(shape))
            sums[i][1] = pinned(multiply_add(sums[i][1], factor, row[0]), GEMM_MAX_HEIGHT + i);
        else
            EACH_VECTOR(j) SET_SUM(i, j, multiply_add(sums[i][j], factor, row[j]));
    }
}

// Where a tile has got to.
typedef struct {
    Sweep *sweep;
    const Element *a[GEMM_MAX_HEIGHT];
    const real *b;
    const int64_t *k;
    const char *ahead;
} Cursor;

ALWAYS_INLINE void take_turns(TileShape shape, Sums sums, Cursor *at, Turns turns) {
    const int64_t width = (int64_t)shape.vectors * LANES;
    if (has_two_sets(shape))
        EACH_ROW(i) sums[i][1] = (vec){0};
    do {
        HIDE(at->sweep);
        int64_t offset = *at->k;
        EACH_STEP(step) {
            if (step < shape.vectors) {
                __builtin_prefetch(at->ahead, 0, 2);
                at->ahead += at->sweep->prefetch.trickle.step;
            }
            if (step && turns != DENSE_A_AND_B)
                offset = at->k[step];
            add_outer_product(shape, sums, at->a, &offset, turns == DENSE_A_AND_B ? step : 0,
                              at->b + (turns == ANY_TURNS ? 0 : step * width), step % 2);
            if (turns == ANY_TURNS) {
                at->b += at->sweep->gemm.b_stride;
                HIDE(at->b);
            }
        }
        at->b += turns == ANY_TURNS ? 0 : GEMM_UNROLL * width;
        at->k += GEMM_UNROLL;
    } while (__builtin_expect(at->k != at->sweep->turns_end, true));
    if (has_two_sets(shape))
        EACH_ROW(i) SET_SUM(i, 0, add_sums(sums[i][0], sums[i][1]));
}

#if defined(__AVX512F__) && REAL_BITS == 32
// A single vector would need a broadcast for each multiply-add, and more loads than a core can make. So one broadcast
// takes two steps of `a`, and meets two steps of `b` that are interleaved over a pair of vectors.
ALWAYS_INLINE void take_double_steps(TileShape shape, Sums sums, Cursor *at) {
    enum { LOW = GEMM_MAX_HEIGHT, HIGH = 2 * GEMM_MAX_HEIGHT }; // the first registers of the two sets of sums
    EACH_ROW(i) sums[i][1] = sums[i][2] = (vec){0};
    do {
        HIDE(at->sweep);
        __builtin_prefetch(at->ahead, 0, 2);
        at->ahead += at->sweep->prefetch.trickle.step;
        int64_t offset = *at->k;
        UNROLLED for (int64_t step = 0; step < GEMM_UNROLL; step += 2) {
            const vec even = vec_load(at->b + step * LANES), odd = vec_load(at->b + (step + 1) * LANES);
            const vec low = pinned(_mm512_unpacklo_ps(even, odd), VEC_REGISTERS - 2);
            const vec high = pinned(_mm512_unpackhi_ps(even, odd), VEC_REGISTERS - 3);
            EACH_ROW(i) {
                HIDE(offset);
                double words;
                memcpy(&words, at->a[i] + offset + step * GROUP, sizeof words);
                const vec factor = pinned((vec)_mm512_set1_pd(words), VEC_REGISTERS - 1);
                sums[i][1] = pinned(multiply_add(sums[i][1], factor, low), LOW + i);
                sums[i][2] = pinned(multiply_add(sums[i][2], factor, high), HIGH + i);
            }
        }
        at->b += (int64_t)GEMM_UNROLL * LANES;
        at->k += GEMM_UNROLL;
    } while (__builtin_expect(at->k != at->sweep->turns_end, true));
    EACH_ROW(i) {
        const vec even = _mm512_shuffle_ps(sums[i][1], sums[i][2], _MM_SHUFFLE(2, 0, 2, 0));
        const vec odd = _mm512_shuffle_ps(sums[i][1], sums[i][2], _MM_SHUFFLE(3, 1, 3, 1));
        SET_SUM(i, 0, add_sums(sums[i][0], add_sums(even, odd)));
    }
}
#define HAS_DOUBLE_STEPS
#endif

// A lone row waits for `b`, which memory delivers faster from several places at once: so the depth goes in quarters.
ALWAYS_INLINE void take_quarters(TileShape shape, Sums sums, Cursor *at) {
    const int64_t quarter = at->sweep->gemm.depth / GEMM_UNROLL, b_stride = at->sweep->gemm.b_stride;
    vec parts[GEMM_UNROLL][GEMM_MAX_VECTORS];
    EACH_STEP(part) EACH_VECTOR(j) parts[part][j] = (vec){0};
    for (int64_t k = 0; k < quarter; k++)
        EACH_STEP(part) {
            const int64_t step = part * quarter + k;
            const Factor factor = factor_at(at->a[0] + at->k[step]);
            EACH_VECTOR(j)
            parts[part][j] = multiply_add(parts[part][j], factor, vec_load(at->b + step * b_stride + j * LANES));
        }
    EACH_STEP(part) EACH_VECTOR(j) sums[0][j] = add_sums(sums[0][j], parts[part][j]);
    at->k += GEMM_UNROLL * quarter;
    at->b += GEMM_UNROLL * quarter * b_stride;
}

ALWAYS_INLINE void multiply_tile(TileShape shape, Sums sums, Cursor *at, int64_t row) {
    const Gemm *gemm = &at->sweep->gemm;
    at->b = gemm->b;
    at->k = gemm->a_depth;
    EACH_ROW(i) {
        at->a[i] = (const Element *)gemm->a + gemm->a_rows[row + i];
        HIDE(at->a[i]);
    }
    const bool is_tall = shape.height + 1 >= gemm_height(shape.vectors); // the others are too rare to repay more code
    if (shape.height == 1)
        take_quarters(shape, sums, at);
#ifdef HAS_DOUBLE_STEPS
    else if (is_tall && shape.vectors == 1 && at->sweep->turns == DENSE_A_AND_B)
        take_double_steps(shape, sums, at);
#endif
    else if (is_tall && CAN_SHIFT_ADDRESSES && at->sweep->turns == DENSE_A_AND_B)
        take_turns(shape, sums, at, DENSE_A_AND_B);
    else if (is_tall && at->sweep->turns >= DENSE_B)
        take_turns(shape, sums, at, DENSE_B);
    else if (at->sweep->turns != NO_TURNS)
        take_turns(shape, sums, at, ANY_TURNS);
    for (; at->k != at->sweep->depth_end; at->k++, at->b += at->sweep->gemm.b_stride) {
        HIDE(at->sweep);
        add_outer_product(shape, sums, at->a, &(int64_t){*at->k}, 0, at->b, false);
    }
}

ALWAYS_INLINE void add_partial_sums(TileShape shape, Sums sums, const real *from) {
    EACH_ROW(i) EACH_VECTOR(j) SET_SUM(i, j, add_sums(sums[i][j], vec_load(from + (i * GEMM_MAX_VECTORS + j) * LANES)));
}

ALWAYS_INLINE int64_t narrow_offset(const GemmFinish *finish, int64_t row_of_c) {
    return (int64_t)((uint64_t)row_of_c / GEMM_MAX_WIDTH) * finish->narrow_stride;
}

ALWAYS_INLINE void add_narrow_rows(TileShape shape, Sums sums, const GemmFinish *finish, const int64_t *rows) {
    HIDE(rows);
    EACH_ROW(i) {
        const Stored *from = (const Stored *)finish->addend + narrow_offset(finish, rows[i]);
        EACH_VECTOR(j)
        SET_SUM(i, j, sums[i][j] + load_stored(from + j * LANES, j < shape.vectors - 1 ? LANES : shape.tail));
    }
}

ALWAYS_INLINE void store_narrow_rows(TileShape shape, int tail, Sums sums, const GemmFinish *shared,
                                     const int64_t *rows) {
    const GemmFinish finish = *shared; // a copy, which no store can change
    HIDE(rows);
    EACH_ROW(i) {
        Stored *to = (Stored *)finish.narrow + narrow_offset(&finish, rows[i]);
        EACH_VECTOR(j) store_stored(to + j * LANES, sums[i][j], j < shape.vectors - 1 ? LANES : tail);
    }
}

ALWAYS_INLINE void scale_integers(TileShape shape, Sums sums, const GemmFinish *finish) {
    EACH_VECTOR(j) {
        const vec scale = vec_load(finish->scale + j * LANES), offset = vec_load(finish->offset + j * LANES);
        EACH_ROW(i) SET_SUM(i, j, __builtin_convertvector((vec_mask)sums[i][j], vec) * scale + offset);
    }
}

ALWAYS_INLINE void finish_tile(TileShape shape, Sums sums, const Sweep *sweep, int64_t row) {
    const Gemm *gemm = &sweep->gemm;
    const GemmFinish *finish = &gemm->finish;
    const int64_t *rows = gemm->c_rows + row;
    const bool stores_narrow = GROUP > 1 && finish->narrow;
    if (RARELY(sweep->adds)) {
        if (GROUP > 1 && gemm->partial_sums)
            add_partial_sums(shape, sums, gemm->partial_sums + row * GEMM_MAX_WIDTH);
        if (gemm->accumulate)
            add_rows(shape, sums, gemm->c, rows);
        if (!SUMS_ARE_INTEGERS && finish->addend && stores_narrow)
            add_narrow_rows(shape, sums, finish, rows);
        else if (!SUMS_ARE_INTEGERS && finish->addend)
            add_rows(shape, sums, finish->addend, rows);
    }
    if (SUMS_ARE_INTEGERS && stores_narrow)
        scale_integers(shape, sums, finish);
    activate(shape, sums, sweep, !SUMS_ARE_INTEGERS);
    if (stores_narrow && RARELY(shape.tail != LANES))
        store_narrow_rows(shape, shape.tail, sums, finish, rows);
    else if (stores_narrow)
        store_narrow_rows(shape, LANES, sums, finish, rows);
    else
        store_tile(shape, sums, gemm->c, rows);
}

ALWAYS_INLINE void run_tiles(int height, int vectors, Sweep *sweep, int64_t row, int64_t end) {
    Cursor at = {sweep, .ahead = sweep->prefetch.trickle.at};
    for (sweep->end_row = end; row < at.sweep->end_row; row += height) {
        HIDE(row);
        if (RARELY(at.sweep->prefetch.has_bursts))
            prefetch_burst(&at.sweep->prefetch);
        TileShape shape = {height, vectors, 0};
        Sums sums;
        EACH_ROW(i) EACH_VECTOR(j) SET_SUM(i, j, vec_load(at.sweep->bias + j * LANES));
        multiply_tile(shape, sums, &at, row);
        shape.tail = at.sweep->tail;
        finish_tile(shape, sums, at.sweep, row);
    }
    at.sweep->prefetch.trickle.at = at.ahead;
}

// clang-format off
#define DEFINE(height, vectors) \
    static void tiles_##height##x##vectors(Sweep *sweep, int64_t row, int64_t end) { \
        run_tiles(height, vectors, sweep, row, end); \
    }
GEMM_TILES(DEFINE)

#define ENTRY(height, vectors) [vectors][height] = tiles_##height##x##vectors,
static void (*const microkernels[GEMM_MAX_VECTORS + 1][GEMM_MAX_HEIGHT + 1])(Sweep *, int64_t, int64_t) = {
    GEMM_TILES(ENTRY)
};
// clang-format on

static void multiply_panel(const Gemm *gemm) {
    if (gemm->rows <= 0)
        return;
    const int vectors = (int)divide_up(gemm->columns, LANES);
    int64_t tiles = 0;
    UNROLLED for (int known = 1; known <= GEMM_MAX_VECTORS; known++) { // so as to divide by constants
        if (known == vectors)
            tiles = divide_up(gemm->rows, gemm_height(known));
    }
    Sweep sweep;
    plan_sweep(gemm, vectors, &sweep);
    plan_prefetch(gemm, tiles, vectors, &sweep.prefetch);
    // Tiles of nearly equal height, because a short one cannot hide the latency of its sums.
    const int64_t height = gemm->rows / tiles, tall_rows = gemm->rows % tiles * (height + 1);
    if (tall_rows)
        microkernels[vectors][height + 1](&sweep, 0, tall_rows);
    microkernels[vectors][height](&sweep, tall_rows, gemm->rows);
}
