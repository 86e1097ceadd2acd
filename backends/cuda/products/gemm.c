// Own convolutions and matrix products on tensor cores, for those that are bound by memory or by launches, or whose
// channels suit the libraries badly. They take any epilogue. See kernels/gemm.cuh.
#include "backends/cuda/products/gemm.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/compose/stages.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/sources.h"

enum {
    MASK_BITS = 30,      // for the taps that may lie in the padding
    LONGEST_STRIP = 128, // a thread holds one for each phase in registers
};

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
    p->columns = p->patch_width = shape_product(p->window.size, image->rank - 2) * image->shape[1];
    return bits <= MASK_BITS && p->outputs < 1 << 16 && p->patch_width < 1 << 16;
}

// False unless the patches are better gathered as strips. See kernels/gemm_tiles.cuh.
static bool describe_strips(Problem *p) {
    const int last = p->image.rank - 3;
    const int64_t taps = p->window.size[last], elements = p->patch_width / taps, stride = p->window.stride[last];
    p->strip = (int)round_up(elements, 16 / p->element_bytes);
    p->columns = taps * p->strip;
    const bool is_gathered = p->image.shape[1] <= FEW_CHANNELS || (p->patch_lanes == 1 && p->image.shape[1] % 2);
    p->patch_lanes = 1;
    return is_gathered && p->outputs > FEW_CHANNELS && taps > 2 * stride && elements * stride <= LONGEST_STRIP &&
           (taps - 1) * llabs(p->window.dilation[last]) <= p->grid.shape[last + 2];
}

// A first layer has no data gradient, so only its weight gradient reads dy. That takes vectors of channels.
static bool describe_prologue(const Job *job, Problem *p) {
    p->prologue = job->prologues[0];
    return !job_has_prologue(job) ||
           (job->kind == JOB_CONV_WEIGHT_GRAD && !job->prologues[1] && p->image.shape[1] <= FEW_CHANNELS &&
            !p->swapped && p->outputs % 4 == 0 && (p->strip || p->patch_width <= WIDEST_GATHER));
}

static int64_t pool_taps(const Job *pool) { return shape_product(pool->window.size, pool->views[0].rank - 2); }

// The pooling windows must lie side by side inside the result, and a whole number of them must fill any tile.
static bool describe_pool(const Job *job, const Job *pool, Problem *p) {
    const View *pooled = job_output(pool);
    const Map *link = job->epilogue;
    bool fits = !job_has_prologue(pool) && epilogue_is_usable(pool) && pool_taps(pool) > 1 &&
                16 % pool_taps(pool) == 0 && (!link || link->output_count == 1);
    for (int i = 1; link && i < link->input_count; i++)
        fits &= link->operands[i].kind == OPERAND_SCALAR || !link->operands[i].strides[0];
    for (int axis = 0; axis < pooled->rank - 2; axis++) {
        const int64_t size = pool->window.size[axis];
        fits &= size == pool->window.stride[axis] && pool->window.dilation[axis] == 1 &&
                !pool->window.pad_before[axis] && size * pooled->shape[axis + 2] <= p->grid.shape[axis + 2];
    }
    p->pool = pool;
    p->pixels = view_elements(pooled) / p->outputs * pool_taps(pool);
    return fits;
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
    text_add(text, "enum { IN_PARTS = %d, READ_CHANNELS = %" PRId64 ", STRIP = %d };\n", p->in_parts, p->read_channels,
             p->strip);
    text_add(text, "#define HAS_PROLOGUE %d\n#define POOL %" PRId64 "\n", p->prologue != NULL,
             p->pool ? pool_taps(p->pool) : 1);
    emit_axes(text, "pool_size", p->pool ? p->pool->window.size : NULL, p->pool ? spatial : 0);
    emit_axes(text, "pooled_extent", (p->pool ? job_output(p->pool) : &p->grid)->shape + 2, spatial);
    text_add(text, "%s", source_gemm_tiles);
    add_size(&recipe.sizes, p->pixels);
    recipe.grid[0] = (unsigned)t->splits;
    recipe.grid[1] = (unsigned)t->groups_n;
    recipe.grid[2] = (unsigned)t->groups_m;
    recipe.shared_bytes = (unsigned)t->shared_bytes;
    return recipe;
}

static bk_error *new_tiled(Gpu *gpu, Recipe *recipe, const Problem *p, const Tiling *t, Kernel **kernel) {
    TRY(generated_new(gpu, recipe, kernel));
    snprintf((*kernel)->algorithm, sizeof(*kernel)->algorithm, "gemm %dx%dx%d%s", t->m, t->n, t->k,
             p->strip  ? ", strips"
             : p->pool ? ", pooled"
                       : "");
    return NULL;
}

static bk_error *prepare_weight_grad(Gpu *gpu, const Job *job, const Problem *p, const Tiling *t, Kernel **kernel) {
    const View *dw = &job->views[2];
    const int64_t parts = t->splits * t->warps_k, count = p->outputs * p->patch_width, channels = p->image.shape[1];
    const bool is_whole = parts == 1 && !p->swapped && dw->alignment >= 2 * p->element_bytes;
    Recipe recipe = write_recipe(job, p, t);
    text_add(&recipe.definitions, "typedef %s Part;\n", is_whole ? "T" : "f32");
    if (p->prologue)
        emit_prologue(&recipe, job, 0, "Prologue", channel_lanes(p->outputs, dw->dtype));
    Kernel *partial;
    TRY(new_tiled(gpu, &recipe, p, t, is_whole ? kernel : &partial));
    if (is_whole)
        return NULL;
    const int64_t taps = p->patch_width / channels;
    const Map swap = copy_map(4, (int64_t[]){parts, p->outputs, taps, channels}, BK_F32,
                              (int64_t[]){count, p->patch_width, channels, 1}, dw->dtype,
                              (int64_t[]){0, 1, p->outputs, taps * p->outputs}, REDUCE_SUM);
    return append_sum(gpu, job, partial, parts, p->swapped ? &swap : NULL, kernel);
}

static bk_error *prepare_problem(Gpu *gpu, const Job *job, const Problem *p, int config, Kernel **kernel) {
    Tiling tilings[RANKED_TILINGS];
    if (!uses_tensor_cores(gpu, job) || config >= find_gemm_tilings(gpu, p, tilings))
        return NULL;
    const Tiling *t = &tilings[config];
    if (p->direction == WEIGHT_GRAD)
        return job->epilogue ? NULL : prepare_weight_grad(gpu, job, p, t, kernel);
    Recipe recipe = write_recipe(job, p, t);
    int lanes = channel_lanes(p->outputs, job->views[2].dtype);
    if (p->pool) {
        lanes = job_lanes(p->pool);
        emit_link(&recipe, job, lanes);
        text_add(&recipe.definitions, "enum { TAPS_ARG = %d };\n", p->pool->view_count > 2 ? recipe.arg_count + 2 : 0);
        recipe.arg_count += job_arg_count(p->pool);
    }
    emit_epilogue(&recipe, p->pool ? p->pool : job, lanes, t->n / lanes, t->groups_n, t->splits);
    return new_tiled(gpu, &recipe, p, t, kernel);
}

bk_error *gpu_prepare_gemm(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    Problem p = {0};
    return describe_problem(job, &p) && describe_prologue(job, &p) ? prepare_problem(gpu, job, &p, config, kernel)
                                                                   : NULL;
}

bk_error *gpu_prepare_by_strips(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    Problem p = {0};
    const bool fits =
        job->kind != JOB_MATMUL && describe_problem(job, &p) && describe_strips(&p) && describe_prologue(job, &p);
    return fits ? prepare_problem(gpu, job, &p, config, kernel) : NULL;
}

bk_error *gpu_prepare_pooled_gemm(Gpu *gpu, const Job *job, const Job *pool, Kernel **kernel) {
    Problem p = {0};
    const bool fits = !job_has_prologue(job) && describe_problem(job, &p) && describe_pool(job, pool, &p);
    return fits ? prepare_problem(gpu, job, &p, 0, kernel) : NULL;
}
