// The shapes of blocks, and their tables of offsets.
#include "backends/cpu/kernels/direct/gather.h"

#include <stdlib.h>

#include "backends/cpu/kernels/direct/clipping.h"
#include "backends/cpu/kernels/direct/costs.h"

enum { MIN_BLOCK_ROWS = 6, MAX_BLOCK_ROWS = 1024 };
enum { MAX_CLIPPED_ROWS = 8192 }; // of one image, which cannot be cut

static int64_t grid_extent(const Problem *problem, int axis) {
    const Axis *along = &problem->axes[axis];
    return problem->transposed ? divide_up(along->target, along->stride) : along->target;
}

// Rows a large power of two apart would crowd into a few sets of the cache.
static int64_t spread_pitch(const Gather *gather, int64_t count) {
    const int size = packed_size(gather->options.microkernel);
    return count * size % 512 ? count : count + VEC_BYTES / size;
}

static int64_t count_staged_groups(const Gather *gather) {
    enum { MOST_BYTES = 256 };
    const Problem *problem = &gather->problem;
    const GatherOptions *options = &gather->options;
    if (!options->joins_groups || !options->staged || gather->planar || problem->stacked_groups ||
        options->channels % options->lanes)
        return 1;
    int64_t groups = MIN(MAX(MOST_BYTES / (options->channels * packed_size(options->microkernel)), 1), problem->groups);
    while (problem->groups % groups)
        groups--;
    return groups;
}

// True if the axis reaches into padding.
static bool shape_axis(Gather *gather, int i) {
    const Problem *problem = &gather->problem;
    const Axis *axis = &problem->axes[i];
    GatherAxis *own = &gather->axes[i];
    own->grid = grid_extent(problem, i);
    own->block = i < gather->cut.axis ? 1 : i == gather->cut.axis ? gather->cut.count : own->grid;
    own->period = problem->transposed ? axis->stride : 1;
    own->step = problem->transposed ? 1 : axis->stride;
    const int64_t one_end = tap_shift(problem, axis, 0), other_end = tap_shift(problem, axis, axis->size - 1);
    const int64_t last = own->last = MAX(one_end, other_end);
    own->first = MIN(one_end, other_end);
    const int64_t spanned = (own->block - 1) * own->step + last - own->first + 1;
    const bool sparse = own->block * axis->size < spanned;
    own->pieces = sparse ? axis->size : 1;
    own->length = sparse ? own->block : spanned;
    return own->first < 0 || (own->grid - 1) * own->step + last >= axis->source;
}

static void shape_box(Gather *gather) {
    const Problem *problem = &gather->problem;
    const GatherOptions *options = &gather->options;
    const int group = options->microkernel->group;
    const bool lacks_word = options->channels < group && !options->computed;
    gather->planar =
        (problem->source_channel_stride != 1 || lacks_word || problem->folded.size) && !is_lanewise(options);
    gather->staged_groups = count_staged_groups(gather);
    int64_t pitch = gather->planar
                        ? group
                        : spread_pitch(gather, round_up(options->channels, options->lanes) * gather->staged_groups);
    gather->box_positions = 1;
    for (int i = problem->rank - 1; i >= 0; i--) {
        GatherAxis *own = &gather->axes[i];
        own->pitch = options->staged ? pitch : problem->axes[i].source_stride;
        pitch *= own->pieces * own->length;
        gather->box_positions *= own->pieces * own->length;
    }
    gather->channel_pitch = !options->staged ? problem->source_channel_stride
                            : gather->planar ? spread_pitch(gather, pitch) / group
                                             : 1;
    gather->box_count = !options->staged ? 0
                        : gather->planar ? gather->channel_pitch * divide_up(options->channels, group)
                                         : pitch / group;
}

static void shape_padded(Gather *gather) {
    const Problem *problem = &gather->problem;
    GatherOptions *options = &gather->options;
    gather->blocks = gather->block_rows = gather->phase_count = 1;
    int64_t target_rows = 1;
    for (int i = problem->rank - 1; i >= 0; i--) {
        GatherAxis *own = &gather->axes[i];
        options->staged |= shape_axis(gather, i);
        own->target_rows = target_rows;
        target_rows *= problem->axes[i].target;
        gather->blocks *= divide_up(own->grid, own->block);
        gather->block_rows *= own->block;
        gather->phase_count *= MIN(own->period, problem->axes[i].target);
    }
    if (problem->source_channel_stride != 1)
        options->staged |= options->lanes > 1 || options->channels > FEW_CHANNELS;
    options->staged |= options->channels % options->lanes != 0 || problem->folded.size;
    gather->block_positions = gather->block_rows * gather->phase_count;
    gather->busy_phases = gather->phase_count;
    gather->phase_rows = gather->block_rows;
}

void gather_shape(Gather *gather, Cut cut) {
    const Microkernel *microkernel = gather->options.microkernel;
    gather->cut = cut;
    gather->options.staged |= gather->options.computed || packed_size(microkernel) != dtype_size(microkernel->stored);
    (gather->options.clipped ? clipping_shape : shape_padded)(gather);
    shape_box(gather);
}

bool gather_next_cut(const Gather *gather, int threads, Cut *cut) {
    const Problem *problem = &gather->problem;
    for (; cut->axis < (gather->options.clipped ? 1 : problem->rank); cut->axis++, cut->count = 0) {
        const int64_t grid = grid_extent(problem, cut->axis);
        int64_t inner = 1, outer = 1;
        for (int i = 0; i < problem->rank; i++)
            *(i < cut->axis ? &outer : &inner) *= i == cut->axis ? 1 : grid_extent(problem, i);
        if (inner > (gather->options.clipped ? MAX_CLIPPED_ROWS : MAX_BLOCK_ROWS) || cut->count == 1)
            continue;
        if (cut->count && cut->count * inner <= MIN_BLOCK_ROWS)
            return false;
        const int64_t most =
            cut->count ? cut->count - MAX(1, cut->count / 4) : MIN(grid, MAX(1, MAX_BLOCK_ROWS / inner));
        int64_t parts = divide_up(grid, most);
        // Take a few more parts where that gives every thread the same number of blocks.
        for (int64_t more = parts; more <= MIN(parts + parts / 3, parts + threads); more++)
            if (more * outer % threads == 0) {
                parts = more;
                break;
            }
        cut->count = divide_up(grid, parts);
        return true;
    }
    return false;
}

double gather_cycles(const Gather *gather) {
    enum { COPIED_LINE = 25, COMPUTED_LINE = 100, COPIED_VECTOR = 2, COMPUTED_VECTOR = 4 }; // in cycles
    const GatherOptions *options = &gather->options;
    if (!options->staged)
        return 0;
    const GatherAxis *last = &gather->axes[gather->problem.rank - 1];
    const double channels = (double)options->channels, positions = (double)gather->box_positions;
    const double lines = positions / (double)last->length, groups = (double)gather->staged_groups;
    if (gather->planar)
        return channels / (gather->problem.folded.size ? options->microkernel->group : 1) *
               (COPIED_LINE * lines + COPIED_VECTOR * in_vectors(positions));
    const double position = options->computed ? COMPUTED_VECTOR * in_vectors(channels)
                                              : COPIED_VECTOR * in_vectors(channels / options->microkernel->group);
    return (lines * (options->computed ? COMPUTED_LINE : COPIED_LINE) + positions) / groups + positions * position;
}

// The phase that a tap belongs to, or -1 if the target is too small to have it. Adds its place in the box to `offset`.
static int64_t locate_tap(const Gather *gather, int64_t tap, int64_t *offset) {
    const Problem *problem = &gather->problem;
    int64_t phase = 0, phases_after = 1;
    for (int i = problem->rank - 1; i >= 0; i--) {
        const Axis *axis = &problem->axes[i];
        const GatherAxis *own = &gather->axes[i];
        const int64_t along = tap % axis->size, remainder = tap_remainder(problem, axis, along);
        if (remainder >= axis->target)
            return -1;
        phase += remainder * phases_after;
        phases_after *= MIN(own->period, axis->target);
        const int64_t shift = tap_shift(problem, axis, along);
        if (!gather->options.staged)
            *offset += shift * own->pitch;
        else
            *offset += (own->pieces > 1 ? along * own->length : shift - own->first) * own->pitch;
        tap /= axis->size;
    }
    return phase;
}

// Both tables of rows, from `*table` on.
static void build_rows(const Gather *gather, Phase *phase, int64_t index, int64_t **table) {
    const Problem *problem = &gather->problem;
    int64_t *source = *table, *target = source + gather->block_rows, rows = 1;
    *table += 2 * gather->block_rows;
    source[0] = target[0] = 0;
    for (int i = problem->rank - 1; i >= 0; i--) {
        const Axis *axis = &problem->axes[i];
        const GatherAxis *own = &gather->axes[i];
        const int64_t remainder = phase->remainders[i] = index % MIN(own->period, axis->target);
        index /= MIN(own->period, axis->target);
        const int64_t extent = MIN(own->block, divide_up(axis->target - remainder, own->period));
        const bool compact = gather->options.staged && own->length == own->block;
        const int64_t source_step = own->pitch * (compact ? 1 : own->step);
        const int64_t target_step = own->target_rows * gather->target_pitch;
        if (i == gather->cut.axis)
            phase->rows_per_step = rows;
        for (int64_t step = extent - 1; step >= 0; step--)
            for (int64_t row = 0; row < rows; row++) {
                source[step * rows + row] = source[row] + step * source_step;
                target[step * rows + row] = target[row] + (step * own->period + remainder) * target_step;
            }
        rows *= extent;
    }
    phase->source_rows = source;
    phase->target_rows = target;
}

static bool has_dense_turns(const int64_t *offsets, int64_t depth, int group) {
    for (int64_t k = 0; k < depth - depth % GEMM_UNROLL; k++)
        if (k % GEMM_UNROLL && offsets[k] != offsets[k - 1] + group)
            return false;
    return true;
}

static void build_depths(const Gather *gather, int64_t *taps, int64_t *depths) {
    const int64_t units = divide_up(gather->options.channels, gather->options.lanes);
    const int64_t unit_pitch = gather->options.lanes * gather->channel_pitch;
    for (int64_t tap = 0, unused = 0; tap < gather->problem.taps; tap++) {
        const int64_t index = locate_tap(gather, tap, &unused);
        if (index >= 0)
            gather->phases[index].depth += units;
    }
    for (int64_t index = 0, before = 0; index < gather->phase_count; before += gather->phases[index++].depth) {
        Phase *phase = &gather->phases[index];
        phase->depth_before = before;
        phase->taps = taps + before / units;
        phase->source_depth = depths + before;
    }
    for (int64_t tap = 0; tap < gather->problem.taps; tap++) {
        int64_t offset = 0;
        const int64_t index = locate_tap(gather, tap, &offset);
        if (index < 0)
            continue;
        Phase *phase = &gather->phases[index];
        for (int64_t unit = 0; unit < units; unit++)
            depths[phase->depth_before + phase->tap_count * units + unit] = offset + unit * unit_pitch;
        phase->taps[phase->tap_count++] = tap;
    }
    for (Phase *phase = gather->phases; phase < gather->phases + gather->phase_count; phase++)
        phase->dense_turns = has_dense_turns(phase->source_depth, phase->depth, gather->options.microkernel->group);
}

bk_error *gather_build(Gather *gather, int64_t target_pitch) {
    gather->target_pitch = target_pitch;
    if (gather->options.clipped)
        return clipping_build(gather);
    const int64_t taps = gather->problem.taps;
    const int64_t depths = taps * divide_up(gather->options.channels, gather->options.lanes);
    gather->phases = calloc((size_t)gather->phase_count, sizeof(Phase));
    gather->tables = malloc((size_t)(taps + depths + 2 * gather->phase_count * gather->block_rows) * sizeof(int64_t));
    if (!gather->phases || !gather->tables)
        return out_of_memory();
    build_depths(gather, gather->tables, gather->tables + taps);
    int64_t *table = gather->tables + taps + depths;
    for (int64_t index = 0; index < gather->phase_count; index++)
        build_rows(gather, &gather->phases[index], index, &table);
    return NULL;
}

void gather_free(Gather *gather) {
    free(gather->phases);
    free(gather->tables);
}

Block gather_block(const Gather *gather, int64_t index) {
    Block block = {0};
    for (int i = gather->cut.axis; i >= 0; i--) {
        const GatherAxis *own = &gather->axes[i];
        const int64_t parts = divide_up(own->grid, own->block);
        block.origin[i] = index % parts * own->block;
        block.target_row += block.origin[i] * own->period * own->target_rows;
        index /= parts;
    }
    return block;
}

int64_t gather_phase_rows(const Gather *gather, const Block *block, const Phase *phase) {
    int64_t rows = phase->rows_per_step;
    for (int i = 0; i <= gather->cut.axis; i++) {
        const GatherAxis *own = &gather->axes[i];
        const int64_t extent = divide_up(gather->problem.axes[i].target - phase->remainders[i], own->period);
        rows *= MIN(own->block, extent - block->origin[i]);
    }
    return rows;
}
