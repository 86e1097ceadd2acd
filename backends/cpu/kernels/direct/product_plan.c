// Picks the blocks, panels, tasks and packing of a product by their estimated cycles.
#include "backends/cpu/extensions.h"
#include "backends/cpu/kernels/direct/clipping.h"
#include "backends/cpu/kernels/direct/costs.h"
#include "backends/cpu/kernels/direct/product.h"
#include "backends/cpu/kernels/winograd.h"

static double packing_cycles(const ProductPlan *plan, int64_t count) {
    enum { PICKED_ELEMENT_CYCLES = 3 };
    if (plan->gather.problem.bundled)
        return PICKED_ELEMENT_CYCLES * (double)count;
    const bool transposes =
        !is_lanewise(&plan->gather.options) && plan->gather.problem.weight_strides.target_channel != 1;
    return in_vectors((double)count) * (transposes ? TRANSPOSE_CYCLES : COPY_CYCLES);
}

// One block against the average panel.
static double panel_cycles(const ProductPlan *plan) {
    const Gather *gather = &plan->gather;
    const int64_t columns = gather->problem.target_channels, rest = columns % plan->width;
    const int64_t depth = divide_up(packed_depth(plan), gather->busy_phases);
    if (gather->problem.bundled)
        return bundle_cycles(&gather->problem, gather->block_rows, depth) * (double)gather->phase_count;
    double (*const cycles)(int64_t, int64_t, int64_t) = pairs_steps(plan) ? paired_cycles
                                                        : is_lanewise(&plan->gather.options)
                                                            ? dots_cycles
                                                            : microkernel_of(plan)->cycles;
    const int64_t whole = columns / plan->width;
    const double all = (double)whole * cycles(gather->phase_rows, plan->width, depth) +
                       (rest ? cycles(gather->phase_rows, rest, depth) : 0);
    // Each phase of a clipped gather loads and stores the target again.
    const int64_t revisited =
        gather->options.clipped ? gather->busy_phases * gather->phase_rows + 2 * gather->block_rows : 0;
    return (all * microkernel_of(plan)->cost * (double)gather->busy_phases +
            REVISIT_CYCLES * in_vectors((double)(revisited * columns))) /
           (double)plan->group_panels;
}

static double word_share(const Job *job, int view) { return (double)dtype_size(job->views[view].dtype) / sizeof(real); }

// Of one block and panel whose sums lie in scratch memory, where an epilogue takes them.
static double finishing_cycles(const ProductPlan *plan) {
    enum { CALL = 120, SPILLED_VECTOR = 2, NEAR_SUMS_BYTES = NEAR_CACHE_BYTES / 2 };
    const double rows = (double)plan->gather.block_positions, bytes = rows * (double)plan->sums_pitch * sizeof(real);
    if (!plan->sums_pitch)
        return 0;
    const double spilled = MIN(1, MAX(0, bytes / NEAR_SUMS_BYTES - 1));
    return CALL * (double)plan->width / (double)plan->sums_pitch +
           SPILLED_VECTOR * spilled * in_vectors(rows * (double)plan->width);
}

static void consider(ProductPlan *best, ProductPlan *plan, Packing packing, double cycles) {
    if (best->cycles && best->cycles <= cycles)
        return;
    plan->packing = packing;
    plan->cycles = cycles;
    *best = *plan;
}

static void try_spans(const Job *job, ProductPlan *plan, double multiplying, ProductPlan *best) {
    const Gather *gather = &plan->gather;
    const Problem *problem = &gather->problem;
    const int64_t panels = problem->groups * plan->group_panels, span = divide_up(panels, plan->spans);
    const int64_t turns = divide_up(gather->blocks * plan->spans, plan->threads); // of a block and a span, each
    const int64_t groups = divide_up(span, plan->group_panels), weights = packed_count(plan) / panels * span;
    // Both in words.
    const int64_t repeats = problem->folded.size ? divide_up(problem->folded.size, problem->folded.stride) : 1;
    const int64_t source =
        (int64_t)((double)(gather->box_positions * problem->source_channels) * word_share(job, 0)) / repeats;
    const int64_t target = (int64_t)((double)(gather->block_positions * plan->width) * word_share(job, 2));
    const int64_t fetches = fits_cache(weights) ? divide_up(plan->spans, plan->threads) : turns;

    // Only whole rows are fetched ahead.
    const double waiting = plan->spans == 1 ? PREFETCHED_WAIT : UNFORESEEN_WAIT;
    const double staging = gather_cycles(gather) +
                           (pairs_steps(plan) ? scaling_cycles(gather->block_rows, packed_depth(plan)) : 0) +
                           far_cycles(source) * (problem->groups > 1 ? waiting : PREFETCHED_WAIT);
    const double buffered_stores = 0.5; // a store waits less than a load
    const double storing = far_cycles(target) * waiting * buffered_stores;
    const int64_t working_set = source * groups * plan->source_memory.count +
                                target * span * plan->target_memory.count +
                                (plan->paired ? gather->block_rows * packed_depth(plan) : 0);
    const double each = multiplying * crowding(working_set) + storing + finishing_cycles(plan) +
                        VISIT_CYCLES * (double)gather->busy_phases;
    const double turn = each * (double)span + staging * (double)groups + VISIT_CYCLES;
    const double start = plan->threads > 1 ? PARALLEL_CYCLES : 0;
    const double first_block = far_cycles(source + target * span) * PREFETCHED_WAIT;
    const double work = start + turn * (double)turns + first_block;
    // Weights are fetched during the products, but only in a part of their time, and never all of them.
    const double fetching = far_cycles(weights) * (double)fetches, fetching_share = 0.5, never_hidden = 1.0 / 3;
    const double hidden = turn * (double)fetches * fetching_share;
    const double prefetched = work + MAX(fetching * never_hidden, fetching - hidden);
    if (job->constant_weights) {
        consider(best, plan, PACK_ONCE, prefetched);
        return;
    }
    const double read_and_written = 2 * far_cycles(packed_count(plan));
    const double packing = packing_cycles(plan, packed_count(plan)) + read_and_written;
    consider(best, plan, PACK_FIRST, prefetched + start + packing / plan->threads);
    if (!gather->options.zero_point) // whose corrections need whole panels
        consider(best, plan, PACK_LATE, work + fetching + packing_cycles(plan, weights) * (double)turns);
}

static void try_width(const Job *job, ProductPlan *plan, int64_t width, ProductPlan *best) {
    enum { FINISHED_TOGETHER = 64 }; // columns, since an epilogue is slow on narrow strips
    const Problem *problem = &plan->gather.problem;
    const int64_t columns = MIN(width, problem->target_channels);
    const int64_t together = MIN(MAX(FINISHED_TOGETHER / columns, 1) * columns, problem->target_stride);
    plan->sums_pitch = job->views[2].dtype != microkernel_of(plan)->sums ? together : 0;
    plan->width = width;
    plan->group_panels = divide_up(plan->gather.problem.target_channels, width);
    const int64_t panels = plan->gather.problem.groups * plan->group_panels;
    // Narrow panels and short blocks load more for each multiplication.
    const double broadcasts = 0.05 / in_vectors((double)packed_row(plan, width));
    const double weight_loads = 1 / (double)plan->gather.phase_rows;
    const double multiplying = panel_cycles(plan) * (1 + broadcasts + weight_loads);
    const int threads = MAX(1, job->modes.threads);
    for (int64_t spans = 1;; spans = next_split(spans)) {
        plan->spans = MIN(spans, panels);
        plan->threads = threads;
        try_spans(job, plan, multiplying, best);
        if (threads > 1 && spans == 1) {
            plan->threads = 1;
            try_spans(job, plan, multiplying, best);
        }
        if (spans >= MIN(panels, (int64_t)threads * TASKS_PER_THREAD))
            break;
    }
}

static ProductPlan start_plan(const Job *job, const Problem *problem, GatherOptions options) {
    return (ProductPlan){{*problem, .options = options},
                         memory_behind(job, 0),
                         memory_behind(job, EPILOGUE),
                         .weight_type = job->views[1].dtype};
}

static void try_cuts(const Job *job, const Problem *problem, GatherOptions options, bool clipped, ProductPlan *best) {
    ProductPlan plan = start_plan(job, problem, options);
    const bool lanewise = is_lanewise(&options);
    if (clipped && !clipping_start(&plan.gather))
        return;
    const int64_t columns = problem->target_channels;
    const int64_t width =
        lanewise && !problem->bundled ? gemm_panel_width(columns * LANES) / LANES : gemm_panel_width(columns);
    for (Cut cut = {0}; gather_next_cut(&plan.gather, MAX(1, job->modes.threads), &cut);) {
        gather_shape(&plan.gather, cut);
        try_width(job, &plan, width, best);
        if (!lanewise && width > 2 * (int64_t)LANES && job->constant_weights != CONSTANT_FOR_ANY_SIZE)
            try_width(job, &plan, 2 * (int64_t)LANES, best);
    }
}

// Rows are scaled a vector at a time, and all by the same factors. Balancing the weights pays only if they last, and
// weights that serve any size must suit a single row too.
static bool can_pair(const Job *job, const Problem *problem) {
    return CAN_PAIR && job->constant_weights == true && !problem->transposed && problem->groups == 1 &&
           !problem->bundled && problem->source_channel_stride == 1 && problem->source_channels >= PAIRED_TURN &&
           (problem->taps == 1 || problem->source_channels % PAIRED_TURN == 0);
}

static void try_pairs(const Job *job, const Problem *problem, GatherOptions options, ProductPlan *best) {
    enum { MOST_SCALED_BYTES = 640 << 10 };
    if (job->modes.winograd == WHEREVER_POSSIBLE)
        best->cycles = 0;
    else if (!job->modes.winograd || !(cpu_extensions() & EXTENSION_SPARE_ADDERS))
        return;
    ProductPlan plan = start_plan(job, problem, options);
    plan.paired = true;
    for (Cut cut = {0}; gather_next_cut(&plan.gather, MAX(1, job->modes.threads), &cut);) {
        gather_shape(&plan.gather, cut);
        // Every panel reads the scaled rows again.
        if (plan.gather.block_rows * packed_depth(&plan) * (int64_t)sizeof(real) <= MOST_SCALED_BYTES || !best->cycles)
            try_width(job, &plan, PAIRED_WIDTH, best);
    }
}

ProductPlan plan_product(const Job *job, const Problem *problem, const Microkernel *microkernel) {
    const bool narrow = is_narrow(microkernel);
    const GatherOptions plain = {.channels = problem->source_channels,
                                 .lanes = microkernel->group,
                                 .microkernel = microkernel,
                                 .zero_point = narrow ? (uint8_t)job->zero_point : 0,
                                 .computed = narrow ? job->prologues[0] != NULL : is_computed(job, 0),
                                 .joins_groups = true};
    GatherOptions lanewise = plain;
    lanewise.lanes = LANES;
    ProductPlan best = {0};
    try_cuts(job, problem, problem->bundled ? lanewise : plain, false, &best);
    if (!problem->bundled && !problem->folded.size && job->constant_weights != CONSTANT_FOR_ANY_SIZE)
        try_cuts(job, problem, plain, true, &best);
    if (!narrow && job->views[1].dtype == REAL_DTYPE && problem->target_channels % LANES &&
        problem->target_channels < 2 * (int64_t)LANES)
        try_cuts(job, problem, lanewise, false, &best);
    if (!narrow && can_pair(job, problem))
        try_pairs(job, problem, plain, &best);
    // Inference writes the same memory again and again, while training keeps what it writes.
    best.target_is_far = !job->constant_weights ||
                         problem->positions * problem->target_stride * dtype_size(job->views[2].dtype) > SHARED_BUDGET;
    const int64_t tasks = best.threads > 1 ? (int64_t)best.threads * TASKS_PER_THREAD : 1;
    // Runs of unequal length would upset the balance between threads, unless they are long.
    best.runs = best.gather.blocks * best.spans <= 4 * tasks ? best.gather.blocks : divide_up(tasks, best.spans);
    best.runs = MIN(best.runs, best.gather.blocks);
    return best;
}
