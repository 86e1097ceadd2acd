// Packs the weights of a product into panels.
#include "backends/cpu/kernels/direct/product.h"
#include "backends/cpu/kernels/words.h"

static void pack_for_dots(const Problem *problem, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                          const real *weights, real *to) {
    const int64_t units = divide_up(problem->source_channels, LANES), stride = problem->weight_strides.source_channel;
    for (int64_t k = begin; k < end; k++) {
        const int64_t channel = k % units * LANES, tap = phase->taps[k / units];
        const int count = (int)MIN(LANES, problem->source_channels - channel);
        for (int64_t j = 0; j < panel->columns; j++, to += LANES) {
            const real *from = weights + weight_offset(problem, panel->group, tap, channel, panel->column + j);
            vec_store(to, stride == 1 ? vec_load_first(from, count) : (vec){0});
            for (int lane = 0; stride != 1 && lane < count; lane++)
                to[lane] = from[lane * stride];
        }
    }
}

static void pack_bundle(const Problem *problem, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                        const real *weights, real *to) {
    for (int64_t k = begin; k < end; k++)
        for (int swap = 0; swap < problem->bundled; swap++)
            for (int lane = 0; lane < LANES; lane++)
                *to++ = weights[bundled_weight_offset(problem, panel->group, phase->taps[k], lane, swap)];
}

static void pack_rows(const ProductPlan *plan, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                      const void *weights, real *to) {
    const Problem *problem = &plan->gather.problem;
    const int64_t along = problem->weight_strides.source_channel, across = problem->weight_strides.target_channel;
    const int64_t channels = problem->source_channels;
    for (int64_t k = begin; k < end;) {
        const int64_t limit = phase->tap_count == problem->taps ? end : MIN(end, round_up(k + 1, channels));
        const WeightRun run = weight_run(problem, channels, k, limit);
        const int64_t offset = weight_offset(problem, panel->group, phase->taps[run.tap], run.channel, panel->column);
        real *rows = to + (k - begin) * panel->row;
        if (widens_weights(plan))
            gemm_pack_halves(rows, (const uint16_t *)weights + offset, plan->weight_type, run.length, panel->columns,
                             along, across);
        else
            gemm_pack_panel(rows, (const real *)weights + offset, run.length, panel->columns, along, across);
        k += run.length;
    }
}

// `count` steps of one tap, which has `channels` source channels left.
static void interleave_steps(const ProductPlan *plan, const Panel *panel, Elements from, int64_t count,
                             int64_t channels, real *to) {
    const int group = microkernel_of(plan)->group;
    const int64_t along = plan->gather.problem.weight_strides.source_channel,
                  across = plan->gather.problem.weight_strides.target_channel;
    const int64_t in_real = (int64_t)sizeof(real) / from.size;
    for (; count > 0; count--, channels -= group, to += panel->row, from = elements_from(from, group * along)) {
        for (int part = 0; across == 1 && part < group; part++)
            fetch_later_run(elements_from(from, part * along).at, divide_up(panel->columns, in_real), along / in_real);
        vec_store(to + panel->row - LANES, (vec){0});
        interleave_words(to, panel->columns, group, from, across, along, (int)MIN(group, channels));
    }
}

static void pack_words(const ProductPlan *plan, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                       const void *weights, real *to) {
    const Problem *problem = &plan->gather.problem;
    const int group = microkernel_of(plan)->group, size = dtype_size(microkernel_of(plan)->stored);
    const int64_t channels = problem->source_channels, steps = divide_up(channels, group);
    const int64_t along = problem->weight_strides.source_channel, across = problem->weight_strides.target_channel;
    for (int64_t k = begin, count; k < end; k += count, to += count * panel->row) {
        const int64_t channel = k % steps * group;
        const int64_t offset = weight_offset(problem, panel->group, phase->taps[k / steps], channel, panel->column);
        const Elements from = elements_from((Elements){weights, size, true}, offset);
        const bool lies_in_words =
            along == 1 && size * group == sizeof(real) && across % group == 0 && (uintptr_t)from.at % sizeof(real) == 0;
        count = lies_in_words ? MIN(end - k, (channels - channel) / group) : 0;
        if (count) {
            gemm_pack_panel(to, from.at, count, panel->columns, 1, across / group);
            continue;
        }
        count = lies_in_words ? 1 : MIN(end - k, steps - k % steps);
        interleave_steps(plan, panel, from, count, channels - channel, to);
    }
}

void pack_weights(const ProductPlan *plan, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                  const void *weights, real *to) {
    const Problem *problem = &plan->gather.problem;
    if (is_narrow(microkernel_of(plan)))
        pack_words(plan, panel, phase, begin, end, weights, to);
    else if (problem->bundled)
        pack_bundle(problem, panel, phase, begin, end, weights, to);
    else if (is_lanewise(&plan->gather.options))
        pack_for_dots(problem, panel, phase, begin, end, weights, to);
    else
        pack_rows(plan, panel, phase, begin, end, weights, to);
}

Runs weights_to_pack(const ProductPlan *plan, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                     const void *weights) {
    const Problem *problem = &plan->gather.problem;
    const int64_t lanes = plan->gather.options.lanes, steps = divide_up(problem->source_channels, lanes);
    const int64_t along = problem->weight_strides.source_channel, across = problem->weight_strides.target_channel;
    if (begin >= end || is_lanewise(&plan->gather.options) || (along != 1 && across != 1))
        return (Runs){0};
    const int64_t size = dtype_size(plan->weight_type), channel = begin % steps * lanes;
    const bool is_unbroken =
        phase->tap_count == problem->taps && problem->weight_strides.tap == problem->source_channels * along;
    const int64_t channels = MIN((end - begin) * lanes, is_unbroken ? INT64_MAX : problem->source_channels - channel);
    const char *first = (const char *)weights +
                        weight_offset(problem, panel->group, phase->taps[begin / steps], channel, panel->column) * size;
    return along == 1 ? (Runs){first, panel->columns, channels * size, across * size}
                      : (Runs){first, channels, panel->columns * size, along * size};
}

typedef struct {
    const ProductPlan *plan;
    const void *weights;
    real *packed;
    int64_t pieces; // of each panel
} Packer;

enum { PIECE_DEPTH = 256, SERIAL_VECTORS = 2048 };

static void pack_piece(void *context, int64_t index, int worker) {
    (void)worker;
    const Packer *packer = context;
    const Gather *gather = &packer->plan->gather;
    const Panel panel = panel_at(packer->plan, index / packer->pieces);
    const int64_t first = index % packer->pieces * PIECE_DEPTH;
    for (const Phase *phase = gather->phases; phase < gather->phases + gather->phase_count; phase++) {
        const int64_t begin = MAX(0, first - phase->depth_before);
        const int64_t end = MIN(phase->depth, first + PIECE_DEPTH - phase->depth_before);
        if (begin < end)
            pack_weights(packer->plan, &panel, phase, begin, end, packer->weights,
                         packer->packed + panel.offset + (phase->depth_before + begin) * panel.row);
    }
}

// Multiplies a row of zero points by the panel.
static void find_corrections(void *context, int64_t index, int worker) {
    (void)worker;
    static const int64_t origins[PIECE_DEPTH];
    const Packer *packer = context;
    const ProductPlan *plan = packer->plan;
    const Panel panel = panel_at(plan, index);
    const vec zero_points = padding_of(&plan->gather.options);
    Gemm gemm = {.rows = 1,
                 .columns = panel.row,
                 .a = &zero_points,
                 .a_rows = origins,
                 .a_depth = origins,
                 .b_stride = panel.row,
                 .c = packer->packed + correction_offset(plan, &panel),
                 .c_rows = origins};
    for (int64_t k = 0; k < packed_depth(plan); k += PIECE_DEPTH, gemm.accumulate = true) {
        gemm.depth = MIN(PIECE_DEPTH, packed_depth(plan) - k);
        gemm.b = packer->packed + panel.offset + k * panel.row;
        microkernel_of(plan)->run(&gemm);
    }
    for (real *sums = gemm.c; sums < gemm.c + panel.row; sums += LANES)
        vec_store(sums, (vec)(-(vec_mask)vec_load(sums)));
}

void pack_all_weights(const ProductPlan *plan, const void *weights, real *packed) {
    Packer packer = {plan, weights, packed, divide_up(packed_depth(plan), PIECE_DEPTH)};
    const int threads = packed_count(plan) / LANES > SERIAL_VECTORS ? plan->threads : 1;
    parallel_for(threads, plan->gather.problem.groups * plan->group_panels * packer.pieces, pack_piece, &packer);
    if (plan->gather.options.zero_point)
        parallel_for(threads, plan->gather.problem.groups * plan->group_panels, find_corrections, &packer);
    if (pairs_steps(plan))
        balance_weights(balanced_weights(plan, packed), threads);
}

// ---- Unpacking ----

bool packs_every_weight(const ProductPlan *plan) {
    const Gather *gather = &plan->gather;
    int64_t taps = 0;
    for (const Phase *phase = gather->phases; phase < gather->phases + gather->phase_count; phase++)
        taps += phase->tap_count;
    return taps == gather->problem.taps && !gather->problem.bundled;
}

ALWAYS_INLINE void copy_elements(int size, char *to, int64_t to_step, const char *from, int64_t from_step,
                                 int64_t count) {
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, (size_t)size);
}

// A step of the depth holds `lanes` source channels for each column in turn. A byte that was widened comes first.
static void unpack_tap(const ProductPlan *plan, const Panel *panel, int64_t tap, const real *from, char *weights) {
    enum { STEPS_IN_CACHE = 64 };
    const Problem *problem = &plan->gather.problem;
    const int size = dtype_size(microkernel_of(plan)->stored);
    const int64_t lanes = plan->gather.options.lanes, slot = packed_size(microkernel_of(plan));
    const int64_t row_bytes = panel->row * (int64_t)sizeof(real);
    const int64_t step = lanes * problem->weight_strides.source_channel * size;
    for (int64_t first = 0; first < problem->source_channels; first += STEPS_IN_CACHE * lanes) {
        const int64_t channels = MIN(STEPS_IN_CACHE * lanes, problem->source_channels - first);
        for (int64_t j = 0; j < panel->columns; j++)
            for (int64_t lane = 0; lane < MIN(lanes, channels); lane++) {
                char *to = weights + weight_offset(problem, panel->group, tap, first + lane, panel->column + j) * size;
                const char *start = (const char *)from + first / lanes * row_bytes + (j * lanes + lane) * slot;
                const int64_t count = divide_up(channels - lane, lanes);
                if (size == 1)
                    copy_elements(1, to, step, start, row_bytes, count);
                else if (size == 2)
                    copy_elements(2, to, step, start, row_bytes, count);
                else
                    copy_elements(sizeof(real), to, step, start, row_bytes, count);
            }
    }
}

static void scale_back(const ProductPlan *plan, const Panel *panel, Balanced balanced, real *weights) {
    const Problem *problem = &plan->gather.problem;
    const int64_t channels = problem->source_channels;
    for (int64_t j = panel->column; j < panel->column + panel->columns; j++)
        for (int64_t i = 0; i < problem->taps; i++)
            for (int64_t channel = 0; channel < channels; channel++) {
                real *weight = weights + weight_offset(problem, 0, plan->gather.phases->taps[i], channel, j);
                *weight = *weight * column_scales(balanced)[j] * step_scales(balanced)[i * channels + channel];
            }
}

void unpack_all_weights(const ProductPlan *plan, const real *packed, void *weights) {
    const Gather *gather = &plan->gather;
    const int64_t tap_depth = divide_up(gather->problem.source_channels, gather->options.lanes);
    for (int64_t index = 0; index < gather->problem.groups * plan->group_panels; index++) {
        const Panel panel = panel_at(plan, index);
        for (const Phase *phase = gather->phases; phase < gather->phases + gather->phase_count; phase++)
            for (int64_t i = 0; i < phase->tap_count; i++)
                unpack_tap(plan, &panel, phase->taps[i],
                           packed + panel.offset + (phase->depth_before + i * tap_depth) * panel.row, weights);
        if (pairs_steps(plan) && is_balanced(balanced_weights(plan, packed), panel.column))
            scale_back(plan, &panel, balanced_weights(plan, packed), weights);
    }
}
