// Runs a weight gradient.
#include "backends/cpu/kernels/direct/weight_grad.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/direct/clipping.h"
#include "backends/cpu/kernels/shuffles.h"

typedef struct {
    Kernel kernel;
    WeightGradPlan plan;
    Kernel *from_x; // where this one pads dy, which carries a NaN at the border of x to taps that never meet it
    Fusion *prologues[2];
    int64_t *sum_rows;                             // where each row of a panel of sums starts
    size_t prologues_at[2], slices_at, workers_at; // in the workspace
    // Each worker's box, a panel, the rows of it that one tap meets, and a tile if sums_in_scratch().
    size_t worker_bytes, panel_at, picked_at, sums_at;
} WeightGrad;

typedef struct {
    const WeightGrad *grad;
    const Arg *args;
    Source source, target;
    real *weights, *slices;
    Scratch scratch;
} Run;

// Its sums lie panel after panel, each (tile_rows, width).
typedef struct {
    int64_t index, group, channel, first_panel, end_panel;
} WeightTile;

enum { STORED_ROWS = 64 }; // by one task of the pass that adds the slices

// Sums that one block finishes go straight to the weights, if their rows run the same way.
static bool sums_in_place(const WeightGradPlan *plan) {
    const Problem *problem = &plan->gather.problem;
    return plan->gather.blocks == 1 && problem->taps == 1 && !problem->bundled && !plan->gather.options.clipped &&
           problem->weight_strides.target_channel == 1;
}

static bool sums_in_scratch(const WeightGradPlan *plan) { return plan->slices == 1 && !sums_in_place(plan); }

static WeightTile tile_at(const WeightGradPlan *plan, int64_t index) {
    const int64_t span = index % plan->spans, chunk = index / plan->spans % plan->chunks;
    return (WeightTile){index, index / plan->spans / plan->chunks, chunk * plan->gather.options.channels,
                        part_start(plan->panels, plan->spans, span), part_start(plan->panels, plan->spans, span + 1)};
}

static void store_bundle(const Run *run, const WeightTile *tile, const real *sums, int64_t begin, int64_t end) {
    const Problem *problem = &run->grad->plan.gather.problem;
    sums += begin * run->grad->plan.width;
    for (int64_t tap = begin; tap < end; tap++)
        for (int swap = 0; swap < problem->bundled; swap++)
            for (int lane = 0; lane < LANES; lane++)
                run->weights[bundled_weight_offset(problem, tile->group, tap, lane, swap)] = *sums++;
}

// Row by row through all panels: pieces that lie a row apart are several times slower to write than one run.
static void copy_panels(const Run *run, const WeightTile *tile, const real *sums, int64_t begin, int64_t end) {
    const WeightGradPlan *plan = &run->grad->plan;
    const Problem *problem = &plan->gather.problem;
    const int64_t channels = plan->gather.options.channels, width = plan->width, panel_size = tile_rows(plan) * width;
    const int64_t first = tile->first_panel * width;
    const int64_t columns = MIN(tile->end_panel * width, problem->target_channels) - first;
    for (int64_t row = begin; row < end; row++) {
        real *to =
            run->weights + weight_offset(problem, tile->group, row / channels, tile->channel + row % channels, first);
        const real *from = sums + row * width;
        for (int64_t column = 0; column < columns; column += width, from += panel_size)
            copy_values(to + column, from, MIN(width, columns - column));
    }
}

static void transpose_panels(const Run *run, const WeightTile *tile, const real *sums, int64_t begin, int64_t end) {
    const WeightGradPlan *plan = &run->grad->plan;
    const Problem *problem = &plan->gather.problem;
    for (int64_t panel = tile->first_panel; panel < tile->end_panel; panel++, sums += tile_rows(plan) * plan->width) {
        const int64_t column = panel * plan->width, columns = MIN(plan->width, problem->target_channels - column);
        for (int64_t row = begin; row < end;) {
            const WeightRun piece = weight_run(problem, plan->gather.options.channels, row, end);
            real *to =
                run->weights + weight_offset(problem, tile->group, piece.tap, tile->channel + piece.channel, column);
            transpose_block(to, problem->weight_strides.target_channel, sums + row * plan->width, plan->width,
                            piece.length, columns);
            row += piece.length;
        }
    }
}

static void store_rows(const Run *run, const WeightTile *tile, const real *sums, int64_t begin, int64_t end) {
    const Problem *problem = &run->grad->plan.gather.problem;
    if (problem->bundled)
        store_bundle(run, tile, sums, begin, end);
    else if (problem->weight_strides.target_channel == 1)
        copy_panels(run, tile, sums, begin, end);
    else
        transpose_panels(run, tile, sums, begin, end);
}

// Gives each row of the target's vector in every order of lanes that a bundle needs.
static void swap_target(const Run *run, int64_t row, int64_t channel, real *panel, Gemm *gemm) {
    const Problem *problem = &run->grad->plan.gather.problem;
    gemm->b = panel;
    gemm->columns = gemm->b_stride = run->grad->plan.width;
    fusion_tile(run->target.prologue, &(Tile){panel, gemm->b_stride, row, gemm->depth, 1, channel, LANES});
    for (int64_t k = 0; k < gemm->depth; k++) {
        const vec values = vec_load(run->target.prologue ? panel
                                                         : (const real *)run->target.data +
                                                               (row + k) * problem->target_stride + channel);
        for (int swap = 0; swap < problem->bundled; swap++, panel += LANES)
            vec_store(panel, swap_lanes(values, swap));
    }
}

// Points the product at the target's rows from `row` on, in the channels from `channel` on.
static void find_target(const Run *run, int64_t row, int64_t channel, real *panel, Gemm *gemm) {
    const Problem *problem = &run->grad->plan.gather.problem;
    const int64_t width = round_up(gemm->columns, LANES), offset = row * problem->target_stride + channel;
    const int64_t read_end = offset + (gemm->depth - 1) * problem->target_stride + width;
    const int64_t target_end =
        (problem->positions - 1) * problem->target_stride + problem->groups * problem->target_channels;
    gemm->b = panel;
    gemm->b_stride = width;
    if (run->target.prologue || is_paired(&run->target)) {
        for (int64_t k = 0; k < gemm->depth && width > gemm->columns; k++)
            vec_store(panel + (k + 1) * width - LANES, (vec){0});
        fill_tile(&run->target, problem->target_stride,
                  &(Tile){panel, width, row, gemm->depth, 1, channel, gemm->columns});
    } else if (packs_target(problem) || read_end > target_end) {
        gemm_pack_panel(panel, (const real *)run->target.data + offset, gemm->depth, gemm->columns,
                        problem->target_stride, 1);
    } else {
        gemm->b = (const real *)run->target.data + offset;
        gemm->b_stride = problem->target_stride;
    }
}

// Multiplies tap by tap what `whole` describes for all taps, each by just the rows of the panel that it meets.
static void add_clipped(const Run *run, const Block *block, const Gemm *whole, real *picked) {
    const Gather *gather = &run->grad->plan.gather;
    const int64_t width = round_up(whole->columns, LANES);
    Gemm gemm = *whole;
    gemm.rows = gather->options.channels;
    gemm.share /= (double)gather->problem.taps;
    for (int64_t tap = 0; tap < gather->problem.taps; tap++, gemm.c += gemm.rows * run->grad->plan.width) {
        const Phase *phase = phase_of_tap(gather, tap);
        gemm.depth = gather_phase_rows(gather, block, phase);
        gemm.a_depth = phase->source_rows;
        gemm.b = gemm.depth == whole->depth ? whole->b : picked;
        gemm.b_stride = gemm.depth == whole->depth ? whole->b_stride : width;
        for (int64_t k = 0; gemm.b == picked && k < gemm.depth; k++)
            for (int64_t j = 0; j < width; j += LANES)
                vec_store(picked + k * width + j, vec_load(whole->b + phase->target_rows[k] * whole->b_stride + j));
        if (gemm.depth || !gemm.accumulate)
            run->grad->plan.microkernel->run(&gemm);
    }
}

static void add_block(const Run *run, const WeightTile *tile, int64_t index, bool accumulate, char *scratch,
                      real *sums) {
    const WeightGradPlan *plan = &run->grad->plan;
    const Gather *gather = &plan->gather;
    const Block block = gather_block(gather, index);
    Streams streams = {0};
    const bool shares = plan->slices_stay;
    if (shares || (plan->chunks == 1 && gather->problem.groups == 1))
        look_at_source(gather, index + 1, &plan->source_memory, run->args, &streams);
    if (shares || (plan->spans == 1 && gather->problem.groups == 1))
        look_at_target(gather, index + 1, &plan->target_memory, run->args, &streams);
    for (int i = 0; shares && i < streams.count; i++) { // the tiles take turns
        streams.ranges[i].bytes /= tile_count(plan);
        streams.ranges[i].at += streams.ranges[i].bytes * tile->index;
    }
    Gemm gemm = {.rows = tile_rows(plan),
                 .depth = gather_phase_rows(gather, &block, gather->phases),
                 .a = gather_source(gather, &block, run->source, tile->group, tile->channel, (real *)scratch),
                 .a_rows = gather->phases->source_depth,
                 .a_depth = gather->phases->source_rows,
                 .c = sums,
                 .c_rows = run->grad->sum_rows,
                 .accumulate = accumulate,
                 .streams = &streams,
                 .share = 1 / (double)(tile->end_panel - tile->first_panel)};
    for (int64_t panel = tile->first_panel; panel < tile->end_panel; panel++, gemm.c += gemm.rows * plan->width) {
        const int64_t column = panel * plan->width;
        if (sums_in_place(plan))
            gemm.c = run->weights + weight_offset(&gather->problem, tile->group, 0, tile->channel, column);
        gemm.columns = MIN(plan->width, gather->problem.target_channels - column);
        (gather->problem.bundled ? swap_target : find_target)(
            run, block.target_row, tile->group * gather->problem.target_group_stride + column,
            (real *)(scratch + run->grad->panel_at), &gemm);
        if (gather->options.clipped)
            add_clipped(run, &block, &gemm, (real *)(scratch + run->grad->picked_at));
        else
            (gather->problem.bundled ? lanewise_panel : plan->microkernel->run)(&gemm);
    }
}

static void sum_slice(void *context, int64_t index, int worker) {
    const Run *run = context;
    const WeightGradPlan *plan = &run->grad->plan;
    const WeightTile tile = tile_at(plan, index % tile_count(plan));
    const int64_t slice = index / tile_count(plan), first = part_start(plan->gather.blocks, plan->slices, slice);
    char *scratch = scratch_of_worker(run->scratch, worker);
    real *sums = plan->slices > 1 ? run->slices + index * tile_size(plan) : (real *)(scratch + run->grad->sums_at);
    for (int64_t block = first; block < part_start(plan->gather.blocks, plan->slices, slice + 1); block++)
        add_block(run, &tile, block, block > first, scratch, sums);
    if (sums_in_scratch(plan))
        store_rows(run, &tile, sums, 0, tile_rows(plan));
}

static void add_slices(void *context, int64_t index, int worker) {
    (void)worker;
    const Run *run = context;
    const WeightGradPlan *plan = &run->grad->plan;
    const int64_t rows = tile_rows(plan), pieces = divide_up(rows, STORED_ROWS), width = plan->width;
    const int64_t begin = index % pieces * STORED_ROWS, end = MIN(rows, begin + STORED_ROWS);
    const int64_t slice_size = tile_count(plan) * tile_size(plan);
    const WeightTile tile = tile_at(plan, index / pieces);
    real *sums = run->slices + index / pieces * tile_size(plan);
    for (int64_t panel = tile.first_panel; panel < tile.end_panel; panel++) {
        real *first = sums + (panel - tile.first_panel) * rows * width;
        const Problem *problem = &plan->gather.problem;
        const int64_t columns = problem->bundled ? width : MIN(width, problem->target_channels - panel * width);
        for (int64_t slice = 1; slice < plan->slices; slice++)
            for (real *row = first + begin * width; row < first + end * width; row += width)
                for (int64_t j = 0; j < columns; j += LANES) {
                    const int count = (int)MIN(LANES, columns - j);
                    vec_store(row + j,
                              vec_load_first(row + j, count) + vec_load_first(row + slice * slice_size + j, count));
                }
    }
    store_rows(run, &tile, sums, begin, end);
}

static bool has_nan(const Problem *problem, const real *weights) {
    const int64_t groups = problem->bundled ? problem->groups * LANES / problem->bundled : problem->groups;
    bool found = false;
    for (int64_t i = 0; i < groups * problem->weight_strides.group; i++)
        found |= isnan(weights[i]);
    return found;
}

static bk_error *run_weight_grad(const Kernel *kernel, const Launch *launch) {
    const WeightGrad *grad = (const WeightGrad *)kernel;
    const WeightGradPlan *plan = &grad->plan;
    char *workspace = launch->workspace;
    Source inputs[2];
    for (int i = 0; i < 2; i++)
        inputs[i] = (Source){launch->args[i].pointer,
                             fusion_begin(grad->prologues[i], launch->args, workspace + grad->prologues_at[i]),
                             i == plan->source_input ? plan->source_partner : plan->target_partner};
    Run run = {.grad = grad,
               .args = launch->args,
               .source = inputs[plan->source_input],
               .target = inputs[!plan->source_input],
               .weights = launch->args[2].pointer,
               .slices = (real *)(workspace + grad->slices_at),
               .scratch = scratch_borrow(plan->threads, grad->worker_bytes, workspace + grad->workers_at)};
    parallel_for(plan->threads, tile_count(plan) * plan->slices, sum_slice, &run);
    scratch_return(run.scratch);
    if (plan->slices > 1)
        parallel_for(plan->threads, tile_count(plan) * divide_up(tile_rows(plan), STORED_ROWS), add_slices, &run);
    return grad->from_x && has_nan(&plan->gather.problem, run.weights) ? grad->from_x->run(grad->from_x, launch) : NULL;
}

static void destroy_weight_grad(void *object) {
    WeightGrad *grad = object;
    gather_free(&grad->plan.gather);
    fusion_free(grad->prologues[0]);
    fusion_free(grad->prologues[1]);
    release(grad->from_x);
    free(grad->sum_rows);
    free(grad);
}

// The tables count words, and a microkernel elements.
static void count_in_elements(const Gather *gather, int group) {
    const bool clipped = gather->options.clipped;
    for (int64_t k = 0; k < (clipped ? gather->options.channels : gather->phases->depth); k++)
        gather->phases->source_depth[k] *= group;
    for (const Phase *phase = gather->phases; phase < gather->phases + gather->phase_count; phase++)
        for (int64_t i = 0; i < (clipped ? phase->rows_per_step * gather->cut.count : gather->block_rows); i++)
            phase->source_rows[i] *= group;
}

static bk_error *build_weight_grad(const Job *job, WeightGrad *grad) {
    WeightGradPlan *plan = &grad->plan;
    size_t *total = &grad->kernel.workspace_bytes;
    TRY(gather_build(&plan->gather, 1));
    count_in_elements(&plan->gather, plan->microkernel->group);
    grad->sum_rows = malloc((size_t)tile_rows(plan) * sizeof *grad->sum_rows);
    if (!grad->sum_rows)
        return out_of_memory();
    const int64_t pitch = sums_in_place(plan) ? plan->gather.problem.weight_strides.source_channel : plan->width;
    for (int64_t row = 0; row < tile_rows(plan); row++)
        grad->sum_rows[row] = row * pitch;
    for (int i = 0; i < 2; i++) {
        TRY(fusion_new_typed(job, i, 1, plan->microkernel->stored, false, &grad->prologues[i]));
        grad->prologues_at[i] = reserve_bytes(total, fusion_workspace_bytes(grad->prologues[i]));
    }
    const size_t tile_bytes = (size_t)tile_size(plan) * sizeof(real);
    reserve_bytes(&grad->worker_bytes, (size_t)plan->gather.box_count * sizeof(real));
    const size_t panel_bytes = (size_t)(plan->gather.block_rows * plan->width) * sizeof(real);
    grad->panel_at = reserve_bytes(&grad->worker_bytes, panel_bytes);
    grad->picked_at = reserve_bytes(&grad->worker_bytes, plan->gather.options.clipped ? panel_bytes : 0);
    grad->sums_at = reserve_bytes(&grad->worker_bytes, sums_in_scratch(plan) ? tile_bytes : 0);
    grad->slices_at =
        reserve_bytes(total, plan->slices > 1 ? (size_t)(plan->slices * tile_count(plan)) * tile_bytes : 0);
    grad->workers_at = reserve_bytes(total, (size_t)plan->threads * grad->worker_bytes);
    if (plan->gather.problem.transposed && plan->gather.problem.taps > 1) {
        TRY(prepare_direct_conv(job, &grad->from_x));
        *total = MAX(*total, grad->from_x->workspace_bytes);
    }
    grad->kernel.run = run_weight_grad;
    (void)snprintf(grad->kernel.algorithm, sizeof grad->kernel.algorithm, "%s%s%s %dx%d by %d, %dx%d tasks",
                   is_narrow(plan->microkernel) ? plan->microkernel->name : "", is_narrow(plan->microkernel) ? " " : "",
                   plan->gather.options.clipped ? "clipped" : "direct", (int)tile_rows(plan),
                   (int)(tile_size(plan) / tile_rows(plan)), (int)plan->gather.block_rows, (int)plan->slices,
                   (int)tile_count(plan));
    return NULL;
}

bk_error *weight_grad_new(const Job *job, const WeightGradPlan *plan, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy_weight_grad};
    WeightGrad *grad = object_new(&kind, sizeof *grad);
    if (!grad)
        return out_of_memory();
    grad->plan = *plan;
    return deliver(&grad->kernel, build_weight_grad(job, grad), kernel);
}
