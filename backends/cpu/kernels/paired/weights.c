// Balances the packed weights of a paired product, and finds the panels that are unfit for one.
//
// A paired sum errs as if each weight were off by a rounding error of the typical weight in its row and column. That is
// harmless among dense weights. Among sparse or structured ones it would let an input reach an output that it has no
// part in, so those are multiplied plainly.
#include <math.h>

#include "backends/cpu/kernels/paired/scales.h"

#if CAN_PAIR
// A step that would need a smaller factor has only subnormal weights, as weight decay leaves in a dead channel.
#define LEAST_SCALE 0x1p-120F
#define MOST_SCALE 0x1p40F

// A fit column has no more than this share of weights that are this far below its typical one, and no zero.
#define MOST_SMALL_SHARE 0.25F
#define SMALL_WEIGHT 0x1p-6F

// One vector of columns.
typedef struct {
    real *values;
    int64_t stride;
} Strip;

static Strip strip_at(Balanced weights, int64_t column) {
    const int64_t first = column / PAIRED_WIDTH * PAIRED_WIDTH;
    return (Strip){weights.panels + first * weights.depth + column - first,
                   MIN(PAIRED_WIDTH, padded_columns(weights) - first)};
}

// Zero stays zero, and marks a row or column that has only zeros.
static vec usable_scale(vec size) {
    return (vec)((vec_mask)power_below(vec_at_least(size, vec_splat(LEAST_SCALE))) & (size != 0));
}

static vec mean_size(Strip strip, int64_t depth) {
    vec sum = {0};
    for (int64_t k = 0; k < depth; k++)
        sum += vec_abs(vec_load(strip.values + k * strip.stride));
    return sum / (real)depth;
}

// Each step's weights are measured against their own columns, so that no large column decides alone.
static void find_step_scales(Balanced weights) {
    real *scales = step_scales(weights);
    memset(scales, 0, (size_t)factor_count(weights) * sizeof *scales);
    for (int64_t column = 0; column < weights.columns; column += LANES) {
        const Strip strip = strip_at(weights, column);
        const vec inverse = 1 / vec_at_least(mean_size(strip, weights.depth), vec_splat(LEAST_SCALE));
        for (int64_t first = 0; first < weights.depth; first += LANES) {
            vec sizes[LANES];
            UNROLLED for (int64_t k = first; k < first + LANES; k++) sizes[k - first] =
                k < weights.depth ? vec_abs(vec_load(strip.values + k * strip.stride)) * inverse : (vec){0};
            vec_store(scales + first, vec_load(scales + first) + reduce_lanes(sizes, false));
        }
    }
    for (int64_t k = 0; k < weights.depth; k += LANES)
        vec_store(scales + k, usable_scale(vec_load(scales + k) * (sqrtf(2) / (real)weights.columns)));
}

ALWAYS_INLINE vec balanced_step(Strip strip, int64_t k, const real *scales, vec inverse) {
    return vec_load(strip.values + k * strip.stride) * invert_power(vec_splat(scales[k])) * inverse;
}

static vec find_column_scales(Strip strip, Balanced weights) {
    // A rough factor first keeps the squares in range.
    const vec rough = usable_scale(mean_size(strip, weights.depth));
    vec squares = {0};
    for (int64_t k = 0; k < weights.depth; k++) {
        const vec value = balanced_step(strip, k, step_scales(weights), invert_power(rough));
        squares += value * value;
    }
    return usable_scale(rough * nearest_root(squares / (real)weights.depth));
}

static bool is_fit(Strip strip, Balanced weights, vec scale) {
    const real *scales = step_scales(weights);
    const vec_mask is_live = scale != 0;
    vec_mask unfit = ~(scale <= MOST_SCALE), small = {0};
    int live_steps = 0;
    for (int64_t k = 0; k < weights.depth; k++) {
        const vec weight = vec_load(strip.values + k * strip.stride);
        const vec value = balanced_step(strip, k, scales, invert_power(scale));
        const vec restored = value * scale * scales[k];
        // As bits too, since a host may have subnormal numbers count as zero.
        unfit |= (restored != weight) | ((vec_mask)restored != (vec_mask)weight);
        if (scales[k] > LEAST_SCALE) {
            unfit |= is_live & (weight == 0);
            small -= vec_abs(value) < SMALL_WEIGHT;
            live_steps++;
        }
    }
    return !any_lane(unfit | (is_live & (small > (int)(MOST_SMALL_SHARE * (real)live_steps))));
}

// Gives the columns' extra terms.
static vec scale_strip(Strip strip, Balanced weights, vec scale) {
    for (int64_t k = 0; k < weights.depth; k++)
        vec_store(strip.values + k * strip.stride, balanced_step(strip, k, step_scales(weights), invert_power(scale)));
    vec terms[TURN_PAIRS] = {0}, sum = {0};
    for (int64_t turn = 0; turn + PAIRED_TURN <= weights.depth; turn += PAIRED_TURN)
        UNROLLED for (int pair = 0; pair < TURN_PAIRS; pair++) {
            const real *first = strip.values + (turn + (int64_t)pair * PAIR_PERIOD) * strip.stride;
            terms[pair] += vec_load(first) * vec_load(first + strip.stride);
        }
    UNROLLED for (int pair = 0; pair < TURN_PAIRS; pair++) sum += (real)pair_sign(pair * PAIR_PERIOD) * terms[pair];
    return sum;
}

static void balance_panel(void *context, int64_t index, int worker) {
    (void)worker;
    const Balanced weights = *(const Balanced *)context;
    const int64_t first = index * PAIRED_WIDTH, end = MIN(first + PAIRED_WIDTH, weights.columns);
    for (int64_t column = first; column < end; column += LANES) {
        const vec scale = find_column_scales(strip_at(weights, column), weights);
        if (!is_fit(strip_at(weights, column), weights, scale))
            return;
        vec_store(column_scales(weights) + column, scale);
    }
    for (int64_t column = first; column < end; column += LANES)
        vec_store(column_terms(weights) + column,
                  -scale_strip(strip_at(weights, column), weights, vec_load(column_scales(weights) + column)));
    panel_flags(weights)[first] = 1;
}

void balance_weights(Balanced weights, int threads) {
    find_step_scales(weights);
    parallel_for(threads, divide_up(weights.columns, PAIRED_WIDTH), balance_panel, &weights);
}

void restore_weights(Balanced weights, int64_t column, int64_t begin, int64_t steps, real *to) {
    const Strip panel = strip_at(weights, column);
    for (int64_t k = begin; k < begin + steps; k++)
        for (int64_t j = 0; j < panel.stride; j += LANES, to += LANES)
            vec_store(to, vec_load(panel.values + k * panel.stride + j) *
                              vec_load(column_scales(weights) + column + j) * step_scales(weights)[k]);
}
#endif
