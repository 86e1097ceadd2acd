// Own convolutions and matrix products on tensor cores, for those that are bound by memory or by launches, or whose
// channels suit the libraries badly. They take any epilogue. See kernels/gemm.cuh.
#include <math.h>
#include <stdio.h>

#include "backends/cuda/compose/stages.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

typedef enum { FORWARD, DATA_GRAD, WEIGHT_GRAD } Direction;
enum {
    MASK_BITS = 30, // for the taps that may lie in the padding
    RANKED_TILINGS = 6,
    WIDEST_SURPLUS = 256,         // by how many a weight gradient's block may have more columns than threads
    KEPT_WEIGHT_BYTES = 48 << 10, // the most that stay in shared memory
    MOST_RESIDENT = 4,            // blocks on one processor
};

// A thread's registers beside its sums.
enum { BASE_REGISTERS = 64, GATHERING_REGISTERS = 96, SPLIT_F32_REGISTERS = 48 };

// The cost model, in cycles of one processor. It only has to rank the tilings of one job.
#define UNROLLED_GATHER_CYCLES 0.06 // for each element gathered singly, from columns that are known at compile time
#define GATHER_CYCLES 0.2           // the same from other columns
#define FETCH_CYCLES_PER_BYTE 0.015 // of a vector copy to shared memory
#define FETCH_CYCLES_PER_VECTOR 0.1 // to find its address
#define STORE_CYCLES_PER_BYTE 0.05  // of the result
#define PARTIAL_SUM_CYCLES 0.3      // for each element of a weight gradient's part, stored and later added
#define FIRST_FETCH_CYCLES 0.1      // for each weight of a block's first step, which nothing overlaps
enum {
    PRODUCT_RATE = 3000,          // multiply-adds times the bytes of an element, in each cycle
    SPLIT_F32_PRODUCT_RATE = 900, // the same when each takes three products
    PIPELINED_WAIT_CYCLES = 200,  // in each step, with more than two stages
    WAIT_CYCLES = 600,            // with fewer
    WARPS_THAT_HIDE_STALLS = 6,
};

typedef struct {
    Direction direction;
    bool swapped;  // a weight gradient that takes patches of dy, and so comes out as (inputs, taps, outputs)
    bool in_parts; // full f32: each factor is split in two, for three products
    int element_bytes;
    View image, grid; // what the patches are cut from, and the pixels that have one
    Window window;
    int patch_arg, patch_lanes, dense_lanes;
    int64_t dense_width, dense_step;
    int64_t pixels, patch_width, outputs;
    int64_t read_channels; // the image may have fewer than the weights, and the rest count as zeros
} Problem;

typedef struct {
    int m, n, k, warps_m, warps_n, warps_k, stages, resident;
    bool keeps_b; // all of the block's weights stay in shared memory
    int a_pitch, b_pitch, result_pitch, shared_bytes;
    int64_t splits, groups_m, groups_n;
    double cycles;
} Tiling;

bool uses_tensor_cores(const Gpu *gpu, const Job *job) {
    return has_tensor_cores(gpu, job->views[0].dtype) && (!is_full_f32(job) || job->modes.tune);
}

// ---- The job as a product ----

// Patches of the output's gradient are those of a convolution that runs backwards.
static bool reverse_window(Window *window, int spatial) {
    for (int axis = 0; axis < spatial; axis++) {
        if (window->stride[axis] != 1)
            return false;
        window->dilation[axis] *= -1;
        window->pad_before[axis] *= -1;
    }
    return true;
}

static bool describe_convolution(const Job *job, Problem *p) {
    const ConvViews views = conv_views(job);
    const int64_t outputs = views.w->shape[0], inputs = views.w->shape[1];
    const int64_t filter = shape_product(views.w->shape, views.w->rank) / outputs;
    p->direction = job->kind - JOB_CONV;
    p->window = job->window;
    p->swapped = p->direction == WEIGHT_GRAD && outputs <= FEW_CHANNELS && inputs > FEW_CHANNELS;
    const bool reversed = p->direction == DATA_GRAD || p->swapped;
    p->image = reversed ? as_channels_last(*views.y) : *views.x;
    p->read_channels = p->image.shape[1];
    if (!reversed)
        p->image.shape[1] = inputs;
    p->grid = reversed ? *views.x : *views.y;
    p->patch_arg = reversed ? views.y_arg : views.x_arg;
    p->outputs = reversed ? inputs : outputs;
    p->dense_width = p->direction == FORWARD ? filter : p->outputs;
    p->dense_step = p->direction == WEIGHT_GRAD ? p->outputs : filter;
    return job->window.groups == 1 && (!reversed || reverse_window(&p->window, views.x->rank - 2));
}

// A matrix product is a convolution without spatial axes, whose direction follows from how its operands lie.
static bool describe_matmul(const Job *job, Problem *p) {
    const View *a = &job->views[0], *b = &job->views[1];
    p->direction = a->strides[2] != 1 ? WEIGHT_GRAD : b->strides[2] == 1 ? DATA_GRAD : FORWARD;
    p->patch_arg = p->direction == WEIGHT_GRAD;
    const View *image = &job->views[p->patch_arg], *dense = &job->views[!p->patch_arg];
    p->grid = p->image = (View){
        image->dtype, image->alignment, 2, {image->shape[1], image->shape[2]}, {image->strides[1], image->strides[2]}};
    p->read_channels = p->image.shape[1];
    const int fast = p->direction == DATA_GRAD ? 2 : 1;
    p->outputs = p->direction == WEIGHT_GRAD ? a->shape[1] : b->shape[2];
    p->dense_width = dense->shape[fast];
    p->dense_step = dense->strides[3 - fast];
    return a->shape[0] == 1 && dense->strides[fast] == 1 && image->strides[2] == 1;
}

static int whole_lanes(int64_t counts, const View *view) {
    const int64_t bits = counts | view->alignment / dtype_size(view->dtype);
    return (int)(bits & -bits);
}

static bool is_padded(const Problem *p, int axis) {
    const Window *window = &p->window;
    const int64_t reach = (window->size[axis] - 1) * window->dilation[axis], start = -window->pad_before[axis];
    const int64_t end = start + (p->grid.shape[axis + 2] - 1) * window->stride[axis];
    return start + MIN(reach, 0) < 0 || end + MAX(reach, 0) >= p->image.shape[axis + 2];
}

static bool describe_problem(const Job *job, Problem *p) {
    if (!(job->kind == JOB_MATMUL ? describe_matmul(job, p) : describe_convolution(job, p)))
        return false;
    const View *image = &p->image;
    int64_t counts = image->shape[1] | (image->strides[1] != 1), bits = 0;
    for (int axis = 0; axis < image->rank; axis++)
        counts |= axis != 1 && image->shape[axis] > 1 ? image->strides[axis] : 0;
    for (int axis = 0; axis < image->rank - 2; axis++)
        bits += is_padded(p, axis) ? p->window.size[axis] : 0;
    p->in_parts = is_full_f32(job);
    p->element_bytes = dtype_size(image->dtype);
    p->patch_lanes = whole_lanes(counts, image);
    p->dense_lanes = whole_lanes(p->dense_width | p->dense_step, &job->views[!p->patch_arg]);
    p->pixels = shape_product(p->grid.shape, p->grid.rank) / p->grid.shape[1];
    p->patch_width = shape_product(p->window.size, image->rank - 2) * image->shape[1];
    return bits <= MASK_BITS && p->outputs < 1 << 16 && p->patch_width < 1 << 16;
}

// ---- Tiling ----

// A row's length in shared memory, so that what is read at once lies in different banks.
static int pitch(const Problem *p, int columns, bool read_by_words) {
    const int unit = (read_by_words && p->element_bytes == 4 ? 32 : 16) / p->element_bytes;
    return (columns / unit | 1) * unit;
}

static int shared_bytes(const Problem *p, Tiling *t) {
    const bool deep_a = p->direction == WEIGHT_GRAD, deep_b = p->direction != FORWARD;
    t->a_pitch = pitch(p, deep_a ? t->m : t->k, deep_a);
    t->b_pitch = pitch(p, deep_b ? t->n : t->k, deep_b);
    t->result_pitch = deep_a ? 0 : pitch(p, t->n, true);
    const int b_stages = t->keeps_b ? (int)divide_up(p->patch_width, t->k) : t->stages;
    return p->element_bytes * (t->stages * (deep_a ? t->k : t->m) * t->a_pitch +
                               b_stages * (deep_b ? t->k : t->n) * t->b_pitch + t->m * t->result_pitch);
}

static int choose_depth(const Problem *p, const Tiling *t, int threads) {
    const int unit = 32 / p->element_bytes * t->warps_k, line = 128 / p->element_bytes;
    const int usual = MAX(unit, t->m + t->n <= 96 ? 2 * line : line);
    if (p->direction == WEIGHT_GRAD)
        return p->patch_lanes == 1 && p->patch_width <= MIN(t->n, WIDEST_GATHER) ? threads : usual;
    const bool fits = p->patch_width <= (p->patch_lanes == 1 ? WIDEST_GATHER : 3 * line);
    return (int)round_up(fits ? p->patch_width : divide_up(p->patch_width, divide_up(p->patch_width, usual)),
                         fits ? unit : 2 * unit);
}

// Completes a tiling whose block and warps are set, and estimates its time. False if it does not fit.
static bool complete(const Gpu *gpu, const Problem *p, Tiling *t) {
    const bool sums_pixels = p->direction == WEIGHT_GRAD, gathers = p->patch_lanes == 1;
    const int threads = WARP_THREADS * t->warps_m * t->warps_n * t->warps_k, size = p->element_bytes;
    t->k = choose_depth(p, t, threads);
    t->groups_m = sums_pixels ? divide_up(p->outputs, t->m) : 1;
    t->groups_n = divide_up(sums_pixels ? p->patch_width : p->outputs, t->n);
    const int64_t groups = t->groups_m * t->groups_n, runs = divide_up(p->pixels, sums_pixels ? t->k : t->m);
    const int64_t steps = sums_pixels ? 1 : divide_up(p->patch_width, t->k);
    const bool is_crowded = groups * runs > gpu->processors;
    t->keeps_b =
        !sums_pixels &&
        (steps == 1 || (groups * runs > 4LL * gpu->processors && steps * t->k * t->n * size <= KEPT_WEIGHT_BYTES));
    t->stages = gathers ? 1 : (int)MIN(steps == 1 ? 3 : 4, 1 + (is_crowded || sums_pixels ? 3 : steps - 1));
    while (t->stages > 2 && shared_bytes(p, t) > gpu->shared_bytes / (is_crowded ? 2 : 1) - RESERVED_SHARED_BYTES)
        t->stages--;
    t->shared_bytes = shared_bytes(p, t);
    const int registers = t->m * t->n * t->warps_k / threads + (gathers ? GATHERING_REGISTERS : BASE_REGISTERS) +
                          SPLIT_F32_REGISTERS * p->in_parts;
    t->resident = MIN(resident_blocks(gpu, t->shared_bytes, threads * registers), MOST_RESIDENT);
    if (!t->resident || t->n > threads + (sums_pixels && !gathers ? WIDEST_SURPLUS : 0))
        return false;
    t->splits = MAX(1, MIN(sums_pixels ? runs / 4 : runs, (int64_t)t->resident * gpu->processors / groups));
    t->splits = divide_up(runs, divide_up(runs, t->splits));

    // Fetching, reading shared memory and multiplying overlap so little that their times are added.
    const bool is_unrolled = sums_pixels ? p->patch_width <= t->n : steps == 1 && t->m >= threads;
    const int patch_rows = gathers && t->m > threads ? (int)round_up(t->m, threads) : t->m;
    const double patch = (sums_pixels ? t->n : patch_rows) * t->k, dense = (sums_pixels ? t->m : t->n) * t->k;
    const double gathering = is_unrolled ? UNROLLED_GATHER_CYCLES : GATHER_CYCLES;
    const double fetching =
        patch * (gathers ? gathering : FETCH_CYCLES_PER_BYTE * size + FETCH_CYCLES_PER_VECTOR / p->patch_lanes) +
        (t->keeps_b ? 0 : dense * (FETCH_CYCLES_PER_BYTE * size + FETCH_CYCLES_PER_VECTOR / p->dense_lanes));
    const double reading = (double)(t->m * t->warps_n + t->n * t->warps_m) * t->k * size / SHARED_BYTES_PER_CYCLE;
    const double step =
        fetching + reading + (double)t->m * t->n * t->k * size / (p->in_parts ? SPLIT_F32_PRODUCT_RATE : PRODUCT_RATE);
    const double run = (double)steps * step + (sums_pixels ? 0 : STORE_CYCLES_PER_BYTE * t->m * t->n * size);
    const double blocks = (double)divide_up(t->splits * groups, gpu->processors),
                 each = (double)divide_up(runs, t->splits);
    const double waiting =
        (double)steps * (t->stages > 2 ? PIPELINED_WAIT_CYCLES : WAIT_CYCLES) / fmin(blocks, t->resident);
    const double warps = fmin(blocks, t->resident) * threads / WARP_THREADS,
                 stalling = fmax(1, WARPS_THAT_HIDE_STALLS / warps);
    const double parts = sums_pixels ? PARTIAL_SUM_CYCLES * t->m * t->n * t->warps_k : FIRST_FETCH_CYCLES * dense;
    t->cycles = blocks * (each * (run * stalling + waiting) + parts);
    return true;
}

// Keeps the best few tilings in order, each with a block of its own shape.
static void rank_tiling(Tiling *best, int *count, const Tiling *tiling) {
    int at = 0;
    while (at < *count && (best[at].m != tiling->m || best[at].n != tiling->n))
        at++;
    if (at == *count && *count < RANKED_TILINGS)
        ++*count;
    else if (best[at = MIN(at, *count - 1)].cycles <= tiling->cycles)
        return;
    for (; at > 0 && best[at - 1].cycles > tiling->cycles; at--)
        best[at] = best[at - 1];
    best[at] = *tiling;
}

static int find_tilings(const Gpu *gpu, const Problem *p, Tiling *best) {
    static const int warps[][3] = {{4, 1, 1}, {2, 2, 1}, {4, 2, 1}, {2, 4, 1},
                                   {1, 4, 1}, {1, 2, 2}, {2, 1, 2}, {1, 1, 4}};
    const bool sums_pixels = p->direction == WEIGHT_GRAD;
    const int64_t m = sums_pixels ? p->outputs : p->pixels, n = sums_pixels ? p->patch_width : p->outputs;
    int count = 0;
    for (int w = 0; w < COUNT_OF(warps) && (sums_pixels || warps[w][2] == 1); w++)
        for (int down = 1; down <= 4; down++)
            for (int across = 1; across <= 12 && down * across <= (p->in_parts   ? 16
                                                                   : sums_pixels ? 32
                                                                                 : 20);
                 across++) {
                const int unit_m = 16 * warps[w][0], unit_n = 8 * warps[w][1];
                Tiling t = {unit_m * down, unit_n * across, 0, warps[w][0], warps[w][1], warps[w][2]};
                // Skip a block if a smaller one covers the matrix in as few blocks.
                const bool is_tight = round_up(divide_up(n, divide_up(n, t.n)), unit_n) == t.n &&
                                      (down == 1 || divide_up(m, t.m - unit_m) > divide_up(m, t.m));
                if (is_tight && (t.n >= n || t.n % 16 == 0) && complete(gpu, p, &t))
                    rank_tiling(best, &count, &t);
            }
    return count;
}

// ---- Kernels ----

static Recipe write_recipe(const Job *job, const Problem *p, const Tiling *t) {
    Recipe recipe = job_recipe(job, "gemm", source_gemm, 32U * (unsigned)(t->warps_m * t->warps_n * t->warps_k));
    Text *text = &recipe.definitions;
    const int spatial = p->image.rank - 2;
    int64_t padded[MAX_SPATIAL];
    for (int axis = 0; axis < spatial; axis++)
        padded[axis] = is_padded(p, axis);
    emit_window(text, &p->window, &p->image, &p->grid);
    emit_axes(text, "step", p->image.strides + 2, spatial);
    emit_axes(text, "is_padded", padded, spatial);
    text_add(text, "%senum { FORWARD, DATA_GRAD, WEIGHT_GRAD, DIRECTION = %d };\n#define SPLITS_SUM %d\n",
             source_tensor_core, p->direction, p->direction == WEIGHT_GRAD);
    text_add(text, "constexpr offset CHANNELS = %" PRId64 ", CHANNEL_STEP = %" PRId64 ", BATCH_STEP = %" PRId64 ";\n",
             p->image.shape[1], p->image.strides[1], p->image.shape[0] > 1 ? p->image.strides[0] : 0);
    text_add(text, "constexpr offset DENSE_WIDTH = %" PRId64 ", DENSE_STEP = %" PRId64 ", OUTPUTS = %" PRId64 ";\n",
             p->dense_width, p->dense_step, p->outputs);
    text_add(text, "enum { PATCH_ARG = %d, PATCH_LANES = %d, DENSE_ARG = %d, DENSE_LANES = %d };\n", p->patch_arg,
             p->patch_lanes, !p->patch_arg, p->dense_lanes);
    text_add(text, "enum { BLOCK_M = %d, BLOCK_N = %d, BLOCK_K = %d, WARPS_M = %d, WARPS_N = %d, WARPS_K = %d };\n",
             t->m, t->n, t->k, t->warps_m, t->warps_n, t->warps_k);
    text_add(text,
             "enum { STAGES = %d, RESIDENT = %d, A_PITCH = %d, B_PITCH = %d, RESULT_PITCH = %d, KEEPS_B = %d };\n",
             t->stages, t->resident, t->a_pitch, t->b_pitch, t->result_pitch, t->keeps_b);
    text_add(text, "enum { IN_PARTS = %d, READ_CHANNELS = %" PRId64 " };\n", p->in_parts, p->read_channels);
    add_size(&recipe.sizes, p->pixels);
    recipe.grid[0] = (unsigned)t->splits;
    recipe.grid[1] = (unsigned)t->groups_n;
    recipe.grid[2] = (unsigned)t->groups_m;
    recipe.shared_bytes = (unsigned)t->shared_bytes;
    return recipe;
}

static bk_error *new_tiled(Gpu *gpu, Recipe *recipe, const Tiling *t, Kernel **kernel) {
    TRY(generated_new(gpu, recipe, kernel));
    snprintf((*kernel)->algorithm, sizeof(*kernel)->algorithm, "gemm %dx%dx%d", t->m, t->n, t->k);
    return NULL;
}

static bk_error *prepare_weight_grad(Gpu *gpu, const Job *job, const Problem *p, const Tiling *t, Kernel **kernel) {
    const View *dw = &job->views[2];
    const int64_t parts = t->splits * t->warps_k, count = p->outputs * p->patch_width, channels = p->image.shape[1];
    const bool is_whole = parts == 1 && !p->swapped && dw->alignment >= 2 * p->element_bytes;
    Recipe recipe = write_recipe(job, p, t);
    text_add(&recipe.definitions, "typedef %s Part;\n", is_whole ? "T" : "f32");
    Kernel *partial;
    TRY(new_tiled(gpu, &recipe, t, is_whole ? kernel : &partial));
    if (is_whole)
        return NULL;
    const int64_t taps = p->patch_width / channels;
    const Map swap = copy_map(4, (int64_t[]){parts, p->outputs, taps, channels}, BK_F32,
                              (int64_t[]){count, p->patch_width, channels, 1}, dw->dtype,
                              (int64_t[]){0, 1, p->outputs, taps * p->outputs}, REDUCE_SUM);
    return append_sum(gpu, job, partial, parts, p->swapped ? &swap : NULL, kernel);
}

bk_error *gpu_prepare_gemm(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    Problem problem = {0};
    Tiling tilings[RANKED_TILINGS];
    if (!uses_tensor_cores(gpu, job) || job_has_prologue(job) || !describe_problem(job, &problem) ||
        config >= find_tilings(gpu, &problem, tilings))
        return NULL;
    const Tiling *tiling = &tilings[config];
    if (problem.direction == WEIGHT_GRAD)
        return job->epilogue ? NULL : prepare_weight_grad(gpu, job, &problem, tiling, kernel);
    Recipe recipe = write_recipe(job, &problem, tiling);
    const int lanes = channel_lanes(problem.outputs, job->views[2].dtype);
    emit_epilogue(&recipe, job, lanes, tiling->n / lanes, tiling->groups_n, tiling->splits);
    return new_tiled(gpu, &recipe, tiling, kernel);
}
