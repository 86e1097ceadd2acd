// Balances the rows of a paired product, and sums their extra terms.
#include "backends/cpu/kernels/paired/scales.h"

#if CAN_PAIR
_Static_assert(PAIRED_TURN == LANES && 2 * PAIRED_HEIGHT == LANES, "a turn is a vector, and so are a tile's factors");

#define EACH_ROW(i) UNROLLED for (int64_t i = 0; (i) < PAIRED_HEIGHT; (i)++)

// With the weights' factors, these keep all that is scaled back far from overflow and underflow.
#define LEAST_SQUARES 0x1p-80F
#define MOST_SQUARES 0x1p80F

// A short tile repeats its last row.
typedef struct {
    const real *rows[PAIRED_HEIGHT];
    const int64_t *steps;
    const real *step_scales;
    int64_t depth;
} Rows;

// The vector from step `k` on, times the weights' factors for those steps.
ALWAYS_INLINE vec weighed(const Rows *tile, int64_t i, int64_t k, bool is_whole) {
    const real *from = tile->rows[i] + tile->steps[k];
    return (is_whole ? vec_load(from) : vec_load_first(from, (int)MIN(LANES, tile->depth - k))) *
           vec_load(tile->step_scales + k);
}

// Lane i has the sum of row i, and so has the lane PAIRED_HEIGHT further on.
ALWAYS_INLINE vec sum_rows(vec *sums) {
    UNROLLED for (int half = PAIRED_HEIGHT / 2; half; half /= 2) UNROLLED for (int i = 0; i < half; i++) sums[i] =
        INTERLEAVE(sums[i], sums[i + half], 0) + INTERLEAVE(sums[i], sums[i + half], LANES / 2);
    return sums[0] + swap_lanes(sums[0], PAIRED_HEIGHT);
}

ALWAYS_INLINE vec sum_squares(const Rows *tile) {
    vec sums[PAIRED_HEIGHT] = {0};
    int64_t k = 0;
    for (; k + LANES <= tile->depth; k += LANES)
        EACH_ROW(i) sums[i] += weighed(tile, i, k, true) * weighed(tile, i, k, true);
    if (k < tile->depth)
        EACH_ROW(i) sums[i] += weighed(tile, i, k, false) * weighed(tile, i, k, false);
    return sum_rows(sums);
}

static bool is_zero(Rows tile, int64_t i) {
    vec_mask found = {0};
    for (int64_t k = 0; k < tile.depth; k += LANES)
        found |= vec_load_first(tile.rows[i] + tile.steps[k], (int)MIN(LANES, tile.depth - k)) != 0;
    return !any_lane(found);
}

// Gives the rows' extra terms. Those of one lane share a sign, so they are taken out before they grow and round much.
ALWAYS_INLINE vec store_scaled(const Rows *tile, vec inverses, real *to) {
    enum { STRETCH = 16 * PAIRED_TURN };
    const int64_t whole = tile->depth & -PAIRED_TURN;
    vec factors[PAIRED_HEIGHT], signs, terms = {0};
    EACH_ROW(i) factors[i] = vec_permute(inverses, (vec_mask){0} + (int)i);
    UNROLLED for (int step = 0; step < PAIRED_TURN; step++) signs[step] = (real)pair_sign(step);
    for (int64_t k = 0; k < whole;) {
        vec sums[PAIRED_HEIGHT] = {0};
        for (const int64_t end = MIN(whole, k + STRETCH); k < end; k += PAIRED_TURN, to += TURN_OF_TILE)
            EACH_ROW(i) {
                const vec value = weighed(tile, i, k, true) * factors[i];
                sums[i] += value * vec_permute(value, lane_numbers() + 1);
                vec_store(to + i * PAIRED_TURN, value);
            }
        EACH_ROW(i) sums[i] *= signs;
        terms += sum_rows(sums);
    }
    if (whole < tile->depth)
        EACH_ROW(i) vec_store(to + i * PAIRED_TURN, weighed(tile, i, whole, false) * factors[i]);
    return terms;
}

ALWAYS_INLINE bool scale_tile(const Rows *tile, real *to) {
    const vec squares = sum_squares(tile);
    const vec_mask is_ordinary = (squares >= LEAST_SQUARES) & (squares <= MOST_SQUARES);
    if (any_lane(~is_ordinary))
        for (int i = 0; i < PAIRED_HEIGHT; i++)
            if (!is_ordinary[i] && !is_zero(*tile, i))
                return false;
    const vec scales = (vec)((vec_mask)nearest_root(squares * (1 / (real)tile->depth)) & is_ordinary);
    const vec terms = store_scaled(tile, invert_power(scales), to);
    vec_store(to + tile_factors_at(tile->depth), vec_select(lane_numbers() < PAIRED_HEIGHT, scales, -terms * scales));
    return true;
}

bool scale_rows(const Gemm *source, Balanced weights, real *to) {
    Rows tile = {.steps = source->a_depth, .step_scales = step_scales(weights), .depth = weights.depth};
    const int64_t tiles = paired_tiles(source->rows), height = source->rows / tiles, tall = source->rows % tiles;
    for (int64_t index = 0, row = 0; index < tiles; index++, to += scaled_tile_count(weights.depth)) {
        const int64_t count = height + (index < tall);
        EACH_ROW(i) tile.rows[i] = (const real *)source->a + source->a_rows[row + MIN(i, count - 1)];
        if (!scale_tile(&tile, to))
            return false;
        row += count;
    }
    return true;
}

double scaling_cycles(int64_t rows, int64_t depth) {
    enum { ROW_CYCLES = 10, VECTOR_CYCLES = 7 };
    return (double)(rows * (ROW_CYCLES + VECTOR_CYCLES * divide_up(depth, LANES)));
}
#endif
