#include "backends/cpu/kernels/direct/clipping.h"

#include <stdlib.h>

enum { MOST_TAPS = 1024, MOST_PAIRS = 1 << 17 }; // which bound the tables

// Along one axis, the pairs that a tap joins.
typedef struct {
    int64_t count, source, source_step, target, target_step;
} Pairs;

static Pairs pairs_of(const Problem *problem, const Axis *axis, int64_t tap) {
    const int64_t windows = problem->transposed ? axis->source : axis->target;
    const int64_t extent = problem->transposed ? axis->target : axis->source, reach = tap * axis->dilation - axis->pad;
    const int64_t first = divide_up(MAX(0, -reach), axis->stride), inside = first * axis->stride + reach;
    const int64_t count = MAX(0, MIN(windows, divide_up(MAX(0, extent - reach), axis->stride)) - first);
    return problem->transposed ? (Pairs){count, first, 1, inside, axis->stride}
                               : (Pairs){count, inside, axis->stride, first, 1};
}

bool clipping_start(Gather *gather) {
    Problem problem = gather->problem;
    if (problem.taps == 1 || problem.taps > MOST_TAPS || problem.source_channel_stride != 1 ||
        is_lanewise(&gather->options) || gather->options.channels % gather->options.lanes || gather->options.zero_point)
        return false;
    if (!is_pointwise(&problem.axes[0])) { // so the batch, being 1, was dropped
        memmove(problem.axes + 1, problem.axes, (size_t)problem.rank++ * sizeof(Axis));
        problem.axes[0] = plain_axis(1, 0);
    }
    int64_t live_taps = 1;
    double pairs = 1, padded = 1;
    for (const Axis *axis = problem.axes + 1; axis < problem.axes + problem.rank; axis++) {
        int64_t live = 0, sum = 0;
        for (int64_t tap = 0; tap < axis->size; tap++) {
            const int64_t count = pairs_of(&problem, axis, tap).count;
            live += count > 0;
            sum += count;
        }
        live_taps *= live;
        pairs *= (double)sum;
        padded *= (double)axis->size * (double)axis->target / (double)(problem.transposed ? axis->stride : 1);
    }
    if (!live_taps || pairs > MOST_PAIRS || pairs > 0.97 * padded)
        return false;
    gather->problem = problem;
    gather->options.clipped = true;
    gather->live_taps = live_taps;
    gather->image_pairs = (int64_t)pairs;
    return true;
}

void clipping_shape(Gather *gather) {
    const Problem *problem = &gather->problem;
    const int64_t images = gather->cut.count;
    int64_t rows = 1;
    for (int i = problem->rank - 1; i >= 0; i--) {
        const int64_t target = problem->axes[i].target, length = i ? problem->axes[i].source : images;
        gather->axes[i] = (GatherAxis){.grid = target,
                                       .block = i ? target : images,
                                       .period = 1,
                                       .step = 1,
                                       .last = i ? length - 1 : 0,
                                       .pieces = 1,
                                       .length = length,
                                       .target_rows = rows};
        rows *= gather->axes[i].block;
    }
    gather->blocks = divide_up(problem->axes[0].target, images);
    gather->block_rows = gather->block_positions = rows;
    gather->phase_count = problem->taps + 2;
    gather->busy_phases = gather->live_taps;
    gather->phase_rows = divide_up(gather->image_pairs * images, gather->live_taps);
}

// Both tables of rows, from `*table` on. Tap -1 joins every target position to the start of the source.
static void build_rows(const Gather *gather, Phase *phase, int64_t tap, int64_t **table) {
    const Problem *problem = &gather->problem;
    Pairs pairs[MAX_AXES] = {{gather->cut.count, 0, 1, 0, 1}};
    phase->rows_per_step = 1;
    for (int64_t i = problem->rank - 1, rest = tap; i > 0; rest /= problem->axes[i--].size) {
        const Axis *axis = &problem->axes[i];
        pairs[i] = tap < 0 ? (Pairs){axis->target, .target_step = 1} : pairs_of(problem, axis, rest % axis->size);
        phase->rows_per_step *= pairs[i].count;
    }
    const int64_t rows = phase->rows_per_step * gather->cut.count;
    phase->source_rows = *table;
    phase->target_rows = *table + rows;
    *table += 2 * rows;
    for (int64_t row = 0; row < rows; row++) {
        int64_t source = 0, target = 0;
        for (int64_t i = problem->rank - 1, rest = row; i >= 0; rest /= pairs[i--].count) {
            const int64_t along = rest % pairs[i].count;
            source += (pairs[i].source + along * pairs[i].source_step) * gather->axes[i].pitch;
            target += (pairs[i].target + along * pairs[i].target_step) * gather->axes[i].target_rows;
        }
        phase->source_rows[row] = source;
        phase->target_rows[row] = target * gather->target_pitch;
    }
}

bk_error *clipping_build(Gather *gather) {
    const int64_t taps = gather->problem.taps, group = gather->options.lanes;
    const int64_t steps = gather->options.channels / group;
    const int64_t rows = gather->image_pairs * gather->cut.count + 2 * gather->block_rows;
    gather->phases = calloc((size_t)gather->phase_count, sizeof(Phase));
    gather->tables = malloc((size_t)(taps + steps + 2 * rows) * sizeof(int64_t));
    if (!gather->phases || !gather->tables)
        return out_of_memory();
    int64_t *numbers = gather->tables, *offsets = numbers + taps, *table = offsets + steps;
    for (int64_t tap = 0; tap < taps; tap++)
        numbers[tap] = tap;
    for (int64_t step = 0; step < steps; step++)
        offsets[step] = step * group;
    for (int64_t index = 0, before = 0; index < gather->phase_count; before += gather->phases[index++].depth) {
        Phase *phase = &gather->phases[index];
        const int64_t tap = index > taps ? -1 : index - 1;
        build_rows(gather, phase, tap, &table);
        phase->tap_count = tap >= 0 && phase->rows_per_step > 0;
        phase->taps = numbers + MAX(tap, 0);
        phase->depth = phase->tap_count * steps;
        phase->depth_before = before;
        phase->source_depth = offsets;
        phase->dense_turns = true;
    }
    return NULL;
}
