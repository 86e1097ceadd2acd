// Picks the blocks, tiles and slices of a weight gradient by their estimated cycles.
#include "backends/cpu/kernels/direct/clipping.h"
#include "backends/cpu/kernels/direct/costs.h"
#include "backends/cpu/kernels/direct/weight_grad.h"

enum { DEEPEST_BLOCK = 512, SHALLOWEST_BLOCK = 48 };
enum { STRIDED_WAIT = 2, WRITTEN_AND_READ = 2 }; // factors on the time for far memory
enum { LEAST_BLOCK_TO_SUMS = 8 };                // how much larger than its sums a block must be to get its own

// The values of the source and the target in one block, in all channels.
static int64_t block_size(const WeightGradPlan *plan) {
    const Problem *problem = &plan->gather.problem;
    return plan->gather.box_positions * problem->source_channels * problem->groups +
           plan->gather.block_rows * problem->target_stride;
}

static void try_slices(WeightGradPlan *plan, double block_cycles, WeightGradPlan *best) {
    const Problem *problem = &plan->gather.problem;
    const int64_t tiles = tile_count(plan), size = tile_size(plan);
    const int64_t turns = divide_up(tiles * plan->slices, plan->threads);
    const double start = plan->threads > 1 ? PARALLEL_CYCLES : 0;
    const double storing =
        in_vectors((double)size) * (problem->weight_strides.target_channel == 1 ? COPY_CYCLES : SCATTER_CYCLES);
    plan->slices_stay =
        plan->slices == plan->gather.blocks && plan->slices >= plan->threads && fits_cache(block_size(plan));
    if (tiles > 1 && !plan->slices_stay) // each tile waits for its own part of every row
        block_cycles += STRIDED_WAIT * far_cycles(block_size(plan) / tiles);
    double cycles = start + (double)(turns * divide_up(plan->gather.blocks, plan->slices)) * block_cycles;
    if (plan->slices == 1)
        cycles += (double)turns * storing;
    else
        cycles +=
            start + (double)tiles * (storing + WRITTEN_AND_READ * far_cycles(size * plan->slices)) / plan->threads;
    if (best->cycles && best->cycles <= cycles)
        return;
    plan->cycles = cycles;
    *best = *plan;
}

// One block against the average panel.
static double panel_cycles(const WeightGradPlan *plan) {
    const Gather *gather = &plan->gather;
    const Problem *problem = &gather->problem;
    const int64_t depth = gather->phase_rows, taps = gather->busy_phases;
    if (problem->bundled)
        return bundle_cycles(problem, tile_rows(plan), depth);
    const int64_t rows = gather->options.clipped ? gather->options.channels : tile_rows(plan);
    const double picking =
        gather->options.clipped ? COPY_CYCLES * in_vectors((double)(depth * plan->width)) + VISIT_CYCLES : 0;
    // Neighbouring tiles read the same line of the source at each step, if it is still in the first-level cache.
    const int64_t reused_bytes = depth * (CACHE_LINE + plan->width * (int64_t)sizeof(real));
    const double most_spilling = 0.1, spilling = 1 + most_spilling * MIN(1, (double)reused_bytes / NEAR_CACHE_BYTES);
    const double all = plan->microkernel->cycles(rows, problem->target_channels, depth);
    return (double)taps * (spilling * plan->microkernel->cost * all / (double)plan->panels + picking);
}

static void try_spans(const Job *job, WeightGradPlan *plan, WeightGradPlan *best) {
    const Gather *gather = &plan->gather;
    const Problem *problem = &gather->problem;
    const int64_t source = gather->box_positions * gather->options.channels, depth = gather->block_rows;
    const int64_t panel = depth * plan->width;
    const double multiplying = panel_cycles(plan);
    const double staging = gather_cycles(gather) + far_cycles(source) * PREFETCHED_WAIT;
    const int copying = is_computed(job, !plan->source_input) ? PROLOGUE_CYCLES
                        : packs_target(problem)               ? COPY_CYCLES
                                                              : 0;
    const double fetching = in_vectors((double)panel) * copying + far_cycles(panel) * PREFETCHED_WAIT;
    const int threads = MAX(1, job->modes.threads);
    for (int64_t spans = 1; spans < 2 * plan->panels; spans = next_split(spans)) {
        plan->spans = MIN(spans, plan->panels);
        const int64_t target = panel * divide_up(plan->panels, plan->spans);
        const double each = multiplying * crowding(source * plan->source_memory.count +
                                                   target * plan->target_memory.count + tile_size(plan)) +
                            fetching;
        const double block_cycles = staging + each * (double)divide_up(plan->panels, plan->spans) + VISIT_CYCLES;
        plan->threads = 1;
        plan->slices = 1;
        try_slices(plan, block_cycles, best);
        plan->threads = threads;
        for (int64_t turns = 1; threads > 1 && turns <= 2; turns++) {
            plan->slices = MIN(gather->blocks, MAX(1, turns * threads / tile_count(plan)));
            try_slices(plan, block_cycles, best);
        }
        plan->slices = gather->blocks;
        if (problem->groups > 1 && LEAST_BLOCK_TO_SUMS * tile_count(plan) * tile_size(plan) < block_size(plan))
            try_slices(plan, block_cycles, best);
    }
}

static void try_chunk(const Job *job, WeightGradPlan *plan, int64_t chunk, WeightGradPlan *best) {
    const Problem *problem = &plan->gather.problem;
    const Axis *last = &problem->axes[problem->rank - 1];
    // Rows of the source that lie far apart would each cost a miss in the caches and the TLB.
    const bool scattered = last->source_stride * last->stride * (int64_t)sizeof(real) >= 1024;
    plan->chunks = problem->source_channels / chunk;
    plan->gather.options.channels = chunk;
    plan->gather.options.staged = scattered;
    for (Cut cut = {0}; gather_next_cut(&plan->gather, MAX(1, job->modes.threads), &cut);) {
        gather_shape(&plan->gather, cut);
        if (plan->gather.block_rows > DEEPEST_BLOCK)
            continue;
        try_spans(job, plan, best);
        if (plan->gather.block_rows < SHALLOWEST_BLOCK)
            break;
    }
}

static void try_chunks(const Job *job, WeightGradPlan *plan, WeightGradPlan *best) {
    const int64_t channels = plan->gather.problem.source_channels;
    for (int64_t chunk = channels, tried = 2 * channels; chunk >= MIN(channels, LANES); chunk--)
        if (channels % chunk == 0 && 3 * chunk <= 2 * tried) {
            try_chunk(job, plan, chunk, best);
            tried = chunk;
        }
}

static bool halve_batch(WeightGradPlan *plan) {
    Problem *problem = &plan->gather.problem;
    Axis *batch = problem->axes;
    if (!is_pointwise(batch) || batch->source % 2 || !batch->source_stride)
        return false;
    batch->source = batch->target = batch->source / 2;
    problem->positions /= 2;
    plan->source_partner = plan->source_memory.partner = batch->source * batch->source_stride;
    plan->target_partner = plan->target_memory.partner = problem->positions * problem->target_stride;
    return true;
}

void plan_weight_grad(const Job *job, const Problem *problem, int source_input, const Microkernel *microkernel,
                      WeightGradPlan *best) {
    const GatherOptions options = {.channels = problem->source_channels,
                                   .lanes = problem->bundled ? LANES : 1,
                                   .microkernel = &real_microkernel,
                                   .computed = is_computed(job, source_input)};
    WeightGradPlan plan = {.gather = {*problem, .options = options},
                           .source_memory = memory_behind(job, source_input),
                           .target_memory = memory_behind(job, !source_input),
                           .microkernel = microkernel,
                           .source_input = source_input};
    if (is_narrow(microkernel) && !halve_batch(&plan))
        return;
    plan.width = problem->bundled ? problem->bundled * LANES : gemm_panel_width(problem->target_channels);
    plan.panels = divide_up(problem->target_channels, plan.width);
    try_chunks(job, &plan, best);
    if (clipping_start(&plan.gather))
        try_chunks(job, &plan, best);
}
