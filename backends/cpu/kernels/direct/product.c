// Runs a product: each task stages a block, multiplies it by a span of panels, and finishes the results in cache.
#include "backends/cpu/kernels/direct/costs.h"
#include "backends/cpu/kernels/direct/product_kernel.h"

enum { FINISHED_COLUMNS = 256 }; // that an epilogue gets at once: it is slow on narrow strips

typedef struct {
    const Product *product;
    const Arg *args;
    Source source;
    const void *weights;
    const real *packed;
    char *target;
    const FusionRun *epilogue;
    Scratch scratch;
} Run;

// One block and one panel.
typedef struct {
    Block block;
    int64_t rows; // of the first phase
    Panel panel;
    const void *source;
    real *sums; // of the block's first row and the panel's first column
    real *late_panel;
    const real *scaled; // the block's rows for a paired product, if they are fit for one
    int64_t slot;
    const Panel *next_panel; // if its weights are worth fetching ahead
    Streams *streams;        // for the next block
    double share;            // of them, for each step of the depth
} Visit;

// For the epilogue. Otherwise scratch memory holds at most the partial sums of one panel.
static bool sums_wait_in_scratch(const Product *product) {
    return product->plan.sums_pitch && !product->finishes_in_registers;
}

static GemmFinish finish_of(const Run *run, const Visit *visit, int64_t target_offset) {
    const ProductPlan *plan = &run->product->plan;
    const Problem *problem = &plan->gather.problem;
    const Simple *simple = &run->epilogue->simple;
    const int64_t channel =
        visit->panel.column + (problem->stacked_groups ? 0 : visit->panel.group * problem->target_channels);
    const real *bias = simple->bias ? simple->bias + channel : NULL;
    const bool scales = microkernel_of(plan)->sums == BK_I32;
    const int64_t offset = target_offset * run->product->target_size;
    return (GemmFinish){.bias = scales ? NULL : bias,
                        .addend = simple->residual ? (const char *)simple->residual + offset : NULL,
                        .slope = simple->slope ? simple->slope + channel : NULL,
                        .clamp = simple->clips,
                        .low = simple->low,
                        .high = simple->high,
                        .narrow = plan->sums_pitch ? run->target + offset : NULL,
                        .narrow_stride = run->product->target_stride,
                        .scale = scales ? simple->scale + channel : NULL,
                        .offset = bias};
}

static int64_t piece_depth(const ProductPlan *plan, const Phase *phase) {
    const int64_t pieces = divide_up(phase->depth, MAX_DEPTH);
    const int64_t unit = MAX(LANES, plan->paired ? PAIRED_TURN : GEMM_UNROLL);
    return pieces > 1 ? round_up(divide_up(phase->depth, pieces), unit) : phase->depth;
}

// The piece that follows the steps before `begin`: in this phase, the next, or the next panel.
static Runs next_to_pack(const Run *run, const Visit *visit, const Phase *phase, int64_t begin) {
    const ProductPlan *plan = &run->product->plan;
    const Panel *panel = &visit->panel;
    if (!visit->next_panel)
        return (Runs){0};
    if (begin == phase->depth) {
        begin = 0;
        if (++phase == plan->gather.phases + plan->gather.phase_count) {
            phase = plan->gather.phases;
            panel = visit->next_panel;
        }
    }
    return weights_to_pack(plan, panel, phase, begin, MIN(phase->depth, begin + piece_depth(plan, phase)),
                           run->weights);
}

// Points the product at the weights for the steps from `begin` on of a phase's depth.
static void find_weights(const Run *run, const Visit *visit, const Phase *phase, int64_t begin, Gemm *gemm) {
    const ProductPlan *plan = &run->product->plan;
    const Problem *problem = &plan->gather.problem;
    const Panel *panel = &visit->panel;
    gemm->b_stride = panel->row;
    if (run->packed) {
        const int64_t step = phase->depth_before + begin, left = packed_depth(plan) - step - gemm->depth;
        gemm->b = run->packed + panel->offset + step * panel->row;
        gemm->upcoming = left ? gemm->b + gemm->depth * panel->row
                              : run->packed + (visit->next_panel ? visit->next_panel->offset : 0);
        const int64_t next_depth = plan->gather.options.clipped ? gemm->depth : left ? left : packed_depth(plan);
        const int64_t steps = MIN(MAX_DEPTH, next_depth);
        gemm->upcoming_bytes = visit->next_panel ? steps * panel->row * (int64_t)sizeof(real) : 0;
    } else if (plan->weight_type == REAL_DTYPE && problem->taps == 1 && problem->weight_strides.target_channel == 1 &&
               !is_lanewise(&plan->gather.options) && panel->columns == panel->row &&
               gemm->rows <= 2 * (int64_t)GEMM_MAX_HEIGHT) {
        gemm->b = (const real *)run->weights + weight_offset(problem, panel->group, 0, begin, panel->column);
        gemm->b_stride = problem->weight_strides.source_channel;
    } else {
        pack_weights(plan, panel, phase, begin, begin + gemm->depth, run->weights, visit->late_panel);
        gemm->b = visit->late_panel;
        gemm->unpacked = next_to_pack(run, visit, phase, begin + gemm->depth);
    }
}

// Pairs the steps if both the panel and the block's rows are fit for it.
static void multiply_balanced(const Run *run, const Visit *visit, Gemm *gemm, int64_t begin) {
    const Balanced weights = balanced_weights(&run->product->plan, run->packed);
    const int64_t column = visit->panel.column;
    if (is_balanced(weights, column) && visit->scaled) {
        paired_panel(gemm, visit->scaled, weights, begin, column);
        return;
    }
    if (is_balanced(weights, column)) {
        restore_weights(weights, column, begin, gemm->depth, visit->late_panel);
        gemm->b = visit->late_panel;
    }
    gemm_panel(gemm);
}

static void multiply_phase(const Run *run, const Visit *visit, const Phase *phase, int64_t target_offset) {
    const ProductPlan *plan = &run->product->plan;
    Gemm gemm = {.rows = phase == plan->gather.phases ? visit->rows
                                                      : gather_phase_rows(&plan->gather, &visit->block, phase),
                 .columns = visit->panel.columns,
                 .a = visit->source,
                 .a_rows = phase->source_rows,
                 .dense_turns = phase->dense_turns,
                 .c = visit->sums,
                 .c_rows = phase->target_rows,
                 .accumulate = plan->gather.options.clipped && phase != plan->gather.phases,
                 .streams = visit->streams};
    const bool finishes = !plan->gather.options.clipped || phase + 1 == plan->gather.phases + plan->gather.phase_count;
    if (gemm.rows <= 0)
        return;
    const int64_t depth = piece_depth(plan, phase);
    int64_t begin = 0;
    do {
        gemm.depth = MIN(depth, phase->depth - begin);
        gemm.a_depth = phase->source_depth + begin;
        gemm.share = visit->share * (double)gemm.depth;
        find_weights(run, visit, phase, begin, &gemm);
        begin += gemm.depth;
        if (begin == phase->depth && finishes && run->product->finishes_in_registers)
            gemm.finish = finish_of(run, visit, target_offset);
        if (begin == phase->depth && plan->gather.options.zero_point)
            gemm.finish.bias = run->packed + correction_offset(plan, &visit->panel);
        if (pairs_steps(plan))
            multiply_balanced(run, visit, &gemm, begin - gemm.depth);
        else
            run->product->microkernel(&gemm);
        gemm.accumulate = true;
    } while (begin < phase->depth);
}

// Runs the epilogue on the `columns` that end with the panel's.
// A block's rows are consecutive from its cut on. Before the cut, each phase has rows of its own.
// NOLINTNEXTLINE(misc-no-recursion): once for each axis
static void finish_rows(const Run *run, const Visit *visit, int64_t columns, int i, int64_t row) {
    const Gather *gather = &run->product->plan.gather;
    const Problem *problem = &gather->problem;
    const GatherAxis *own = &gather->axes[i];
    const int64_t extent =
        MIN(own->block * own->period, problem->axes[i].target - visit->block.origin[i] * own->period);
    if (i < gather->cut.axis) {
        for (int64_t at = 0; at < extent; at++)
            finish_rows(run, visit, columns, i + 1, row + at * own->target_rows);
        return;
    }
    const Panel *panel = &visit->panel;
    const int64_t offset = row * problem->target_stride + panel->group * problem->target_group_stride + panel->column +
                           panel->columns - columns;
    const bool in_scratch = sums_wait_in_scratch(run->product);
    const int64_t pitch = in_scratch ? gather->target_pitch : run->product->target_stride;
    const int64_t spread_offset = offset + row * (run->product->target_stride - problem->target_stride);
    const Tile tile = {.data = in_scratch
                                   ? visit->sums + (row - visit->block.target_row) * pitch + panel->columns - columns
                                   : (real *)(run->target + spread_offset * run->product->target_size),
                       .stride = pitch,
                       .row = offset / problem->target_stride,
                       .rows = extent * own->target_rows,
                       .channel = offset % problem->target_stride,
                       .channels = columns,
                       .slot = visit->slot};
    (run->product->finishes_in_registers ? fusion_rest : fusion_tile)(run->epilogue, &tile);
}

// `sums` is scratch memory for the panel, or null.
static void visit_panel(const Run *run, Visit *visit, real *sums) {
    const Gather *gather = &run->product->plan.gather;
    const Problem *problem = &gather->problem;
    const int64_t target_offset = visit->block.target_row * run->product->target_stride +
                                  visit->panel.group * problem->target_group_stride + visit->panel.column;
    visit->sums = sums ? sums : (real *)run->target + target_offset;
    for (int64_t phase = 0; phase < gather->phase_count; phase++)
        multiply_phase(run, visit, &gather->phases[phase], target_offset);
}

// True if the next task is another thread's, as long as none falls behind. Fetching for it would take its lines away.
static bool ends_share(const ProductPlan *plan, int64_t index) {
    const int64_t tasks = plan->runs * plan->spans, team = MIN(plan->threads, tasks);
    return index + 1 == part_start(tasks, team, divide_up((index + 1) * team, tasks));
}

static void look_ahead(const Run *run, int64_t block, Streams *streams) {
    const ProductPlan *plan = &run->product->plan;
    if (plan->spans == 1 || plan->gather.problem.groups == 1)
        look_at_source(&plan->gather, block, &plan->source_memory, run->args, streams);
    if (plan->spans == 1 && plan->target_is_far)
        look_at_target(&plan->gather, block, &plan->target_memory, run->args, streams);
}

static void find_source(const Run *run, Visit *visit, bool is_new_block, real *box) {
    const Gather *gather = &run->product->plan.gather;
    const int64_t group = visit->panel.group, place = gather->staged_groups > 1 ? group % gather->staged_groups : 0;
    if (is_new_block || !place)
        visit->source = gather_source(gather, &visit->block, run->source, group - place, 0, box);
    if (place)
        visit->source = box + place * gather->options.channels / gather->options.microkernel->group;
}

static void scale_source(const Run *run, Visit *visit, real *to) {
    const Phase *phase = run->product->plan.gather.phases;
    const Gemm source = {
        .rows = visit->rows, .a = visit->source, .a_rows = phase->source_rows, .a_depth = phase->source_depth};
    visit->scaled = scale_rows(&source, balanced_weights(&run->product->plan, run->packed), to) ? to : NULL;
}

// Whether the epilogue takes the `columns` that have gathered before the panel `next` is multiplied.
static bool finishes_before(const Product *product, const Panel *next, int64_t columns) {
    if (product->plan.gather.problem.stacked_groups && !next->column)
        return true;
    return sums_wait_in_scratch(product) ? columns + next->columns > product->plan.sums_pitch
                                         : columns >= FINISHED_COLUMNS;
}

static void run_task(void *context, int64_t index, int worker) {
    const Run *run = context;
    const Product *product = run->product;
    const ProductPlan *plan = &product->plan;
    const Gather *gather = &plan->gather;
    const int64_t span = index / plan->runs, part = index % plan->runs;
    const int64_t panels = gather->problem.groups * plan->group_panels;
    const int64_t first = part_start(panels, plan->spans, span), end = part_start(panels, plan->spans, span + 1);
    const int64_t first_block = part_start(gather->blocks, plan->runs, part);
    const int64_t end_block = part_start(gather->blocks, plan->runs, part + 1);
    const bool weights_stay = fits_cache(packed_count(plan) / plan->spans);
    const bool next_span_follows = part + 1 == plan->runs && !ends_share(plan, index);
    const bool finishes_later = run->epilogue && (!run->product->finishes_in_registers || run->epilogue->has_rest);
    char *scratch = scratch_of_worker(run->scratch, worker);
    real *sums = plan->sums_pitch ? (real *)(scratch + product->sums_at) : NULL;
    Streams streams;
    Visit visit = {.streams = &streams,
                   .share = 1 / (double)((end - first) * packed_depth(plan)),
                   .late_panel = (real *)(scratch + product->late_panel_at),
                   .slot = gather->problem.stacked_groups ? index : part};
    for (int64_t block = first_block; block < end_block; block++) {
        visit.block = gather_block(gather, block);
        visit.rows = gather_phase_rows(gather, &visit.block, gather->phases);
        streams.count = 0;
        if (block + 1 < end_block || (part + 1 < plan->runs && !ends_share(plan, index)))
            look_ahead(run, block + 1, &streams);
        for (int64_t panel = first, unfinished = 0; panel < end; panel++) {
            visit.panel = product->panels[panel];
            if (panel == first || visit.panel.column == 0)
                find_source(run, &visit, panel == first, (real *)scratch);
            if (pairs_steps(plan) && panel == first)
                scale_source(run, &visit, (real *)(scratch + product->scaled_at));
            const bool leaves_span = next_span_follows && block + 1 == end_block && panel + 1 == end;
            const bool fetch_ahead = block == first_block || !weights_stay || leaves_span;
            const int64_t next = panel + 1 < end || leaves_span ? panel + 1 : first;
            visit.next_panel = fetch_ahead ? &product->panels[next] : NULL;
            visit_panel(run, &visit, sums_wait_in_scratch(product) ? sums + unfinished : sums);
            unfinished += visit.panel.columns;
            if (finishes_later &&
                (panel + 1 == end || finishes_before(product, &product->panels[panel + 1], unfinished))) {
                finish_rows(run, &visit, unfinished, 0, visit.block.target_row);
                unfinished = 0;
            }
        }
    }
}

bk_error *run_product(const Kernel *kernel, const Launch *launch) {
    const Product *product = (const Product *)kernel;
    const ProductPlan *plan = &product->plan;
    char *workspace = launch->workspace;
    const Arg *args = launch->args;
    Run run = {.product = product,
               .args = args,
               .source = {args[0].pointer, fusion_begin(product->prologue, args, workspace + product->prologue_at)},
               .weights = args[1].pointer,
               .packed = plan->packing == PACK_ONCE ? launch->packed : NULL,
               .target = args[2].pointer,
               .epilogue = fusion_begin(product->epilogue, args, workspace + product->epilogue_at),
               .scratch = scratch_borrow(plan->threads, product->worker_bytes, workspace + product->workers_at)};
    if (plan->packing == PACK_FIRST) {
        pack_all_weights(plan, run.weights, (real *)(workspace + product->packed_at));
        run.packed = (real *)(workspace + product->packed_at);
    }
    parallel_for(plan->threads, plan->runs * plan->spans, run_task, &run);
    scratch_return(run.scratch);
    fusion_end(run.epilogue);
    return NULL;
}
