// Convolutions with so few channels at one end that tensor cores would idle, rewritten as ones with more.
#include "backends/cuda/compose/stages.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum { LEAST_COLUMNS = 3 }; // of a window that is worth splitting into columns

// ---- Few outputs ----

// Each column of the window becomes outputs of its own, in a convolution with a window one wide. A map then shifts the
// columns and sums them.
static bk_error *add_column_stages(Gpu *gpu, const Job *job, Kernel *sequence) {
    const View *w = &job->views[1], *y = &job->views[2];
    const int last = y->rank - 1;
    const int64_t outputs = y->shape[1], columns = w->shape[last], channels = w->shape[1], width = y->shape[last];
    const int64_t dilation = job->window.dilation[last - 2], wide = round_up(columns * outputs, 8);
    Job inner;
    memcpy(&inner, job, sizeof inner);
    inner.epilogue = NULL;
    View *split_w = &inner.views[1], *parts = &inner.views[2];
    inner.window.size[last - 2] = inner.window.dilation[last - 2] = split_w->shape[last] = 1;
    split_w->shape[0] = parts->shape[1] = wide; // the surplus outputs are never read
    parts->shape[last] += (columns - 1) * dilation;
    Route routes[] = {{0}, {0}, {0}};
    for (int i = 1; i < 3; i++) {
        inner.views[i] = as_channels_last(inner.views[i]);
        inner.views[i].alignment = 16;
        routes[i] = sequence_reserve(sequence, (size_t)(inner.views[i].shape[0] * inner.views[i].strides[0]) *
                                                   (size_t)dtype_size(y->dtype));
    }

    const int64_t row = split_w->strides[0];
    Map split = copy_map(4, (int64_t[]){columns, outputs, row / channels, channels}, w->dtype,
                         (int64_t[]){channels, row * columns, columns * channels, 1}, w->dtype,
                         (int64_t[]){outputs * row, row, channels, 1}, REDUCE_NONE);
    split.operands[0].alignment = (uint8_t)w->alignment;
    TRY(sequence_add_map(gpu, job, sequence, &split, (Route[]){{1}, routes[1]}));
    Kernel *kernel = NULL;
    TRY(gpu_prepare_product(gpu, &inner, &kernel));
    TRY(sequence_add(sequence, kernel, routes, 3));
    Map sum = copy_map(4, (int64_t[]){shape_product(y->shape, y->rank) / width / outputs, width, columns, outputs},
                       y->dtype, (int64_t[]){parts->shape[last] * wide, wide, dilation * wide + outputs, 1}, y->dtype,
                       (int64_t[]){width * outputs, outputs, 0, 1}, REDUCE_SUM);
    sum.operands[1].alignment = (uint8_t)y->alignment;
    return sequence_add_map(gpu, job, sequence, &sum, (Route[]){routes[2], {2}});
}

bk_error *gpu_prepare_by_columns(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    const View *w = &job->views[1];
    if (config || job->kind != JOB_CONV || w->shape[0] > FEW_CHANNELS || w->shape[1] < 16 || job->window.groups > 1 ||
        w->shape[w->rank - 1] < LEAST_COLUMNS || job->window.stride[w->rank - 3] > 1 || job_has_prologue(job) ||
        !uses_tensor_cores(gpu, job))
        return NULL;
    Kernel *sequence;
    TRY(sequence_new(false, &sequence));
    TRY(keep_unless(add_column_stages(gpu, job, sequence), &sequence));
    return append_epilogue(gpu, job, sequence, kernel);
}

// ---- Few channels in the image ----

// The image is copied with four channels and its padding. A row of the window is then one run of memory, and counts as
// the channels of a window one wide, whose pixels overlap. Where dy has the few channels, it is the image, and the
// weights are read transposed and flipped.
typedef struct {
    View image, grid, filter; // `grid` has a pixel for each window
    int image_arg, grid_arg;
    Route filter_route;
    Window window;
} Rows;

static bool describe_rows(const Job *job, Rows *rows) {
    const ConvViews views = conv_views(job);
    const View w = as_channels_last(*views.w);
    *rows = (Rows){*views.x, *views.y, w, views.x_arg, views.y_arg, {views.w_arg}, job->window};
    if (job->kind == JOB_CONV_DATA_GRAD || (job->kind == JOB_CONV_WEIGHT_GRAD && w.shape[1] > FEW_CHANNELS)) {
        *rows = (Rows){as_channels_last(*views.y), *views.x, w, views.y_arg, views.x_arg, {views.w_arg}, job->window};
        for (int axis = 0; axis < 2; axis++) {
            rows->filter.shape[axis] = w.shape[!axis];
            rows->filter.strides[axis] = w.strides[!axis];
        }
        for (int axis = 0; axis < w.rank - 2; axis++) {
            const int64_t last_tap = job->window.size[axis] - 1;
            rows->filter_route.offset += last_tap * w.strides[axis + 2] * dtype_size(w.dtype);
            rows->filter.strides[axis + 2] *= -1;
            rows->window.pad_before[axis] = last_tap * job->window.dilation[axis] - job->window.pad_before[axis];
            if (job->window.stride[axis] != 1)
                return false;
        }
    }
    const int64_t patch = shape_product(w.shape, w.rank) / rows->filter.shape[0];
    return rows->image.shape[1] <= FEW_CHANNELS && rows->grid.shape[1] > FEW_CHANNELS && patch > WIDEST_GATHER &&
           job->window.dilation[w.rank - 3] == 1;
}

static bk_error *add_repack(Gpu *gpu, const Job *job, const View *from, const View *to, const Window *window,
                            const Route *routes, Kernel *sequence) {
    enum { THREADS = 256, EACH_TAKES = 4 };
    Recipe recipe =
        job_recipe(&(Job){.kind = JOB_RESAMPLE, .view_count = 2, .modes = job->modes, .views = {*from, *to}}, "repack",
                   source_repack, THREADS);
    emit_window(&recipe.definitions, window, from, to);
    emit_axes(&recipe.definitions, "step", from->strides + 2, from->rank - 2);
    text_add(&recipe.definitions,
             "constexpr offset CHANNELS = %" PRId64 ", CHANNEL_STEP = %" PRId64 ", BATCH_STEP = %" PRId64
             ", EACH_TAKES = %d;\n",
             from->shape[1], from->strides[1], from->shape[0] > 1 ? from->strides[0] : 0, EACH_TAKES);
    const int64_t pixels = shape_product(to->shape, to->rank) / FEW_CHANNELS;
    add_size(&recipe.sizes, pixels);
    recipe.grid[0] = (unsigned)divide_up(pixels, (int64_t)THREADS * EACH_TAKES);
    Kernel *kernel;
    TRY(generated_new(gpu, &recipe, &kernel));
    return sequence_add(sequence, kernel, routes, 2);
}

static View dense_in_workspace(View view, Kernel *sequence, Route *route) {
    view.shape[1] = FEW_CHANNELS;
    view.alignment = 16;
    *route = sequence_reserve(sequence, (size_t)view_bytes(&view));
    return as_channels_last(view);
}

// Leaves `*taken` false if the inner product has no such config.
static bk_error *add_row_stages(Gpu *gpu, const Job *job, const Rows *rows, int config, Kernel *sequence, bool *taken) {
    const int last = rows->image.rank - 1;
    const int64_t stride = rows->window.stride[last - 2];
    const int64_t unit = dtype_size(rows->image.dtype) == 2 && stride % 2 == 0 ? 2 : 1; // pixels in one access
    View image = rows->image, filter = rows->filter;
    filter.shape[last] = round_up(filter.shape[last], unit);
    for (int axis = 2; axis <= last; axis++)
        image.shape[axis] = (rows->grid.shape[axis] - 1) * rows->window.stride[axis - 2] +
                            (filter.shape[axis] - 1) * rows->window.dilation[axis - 2] + 1;
    Route image_route, filter_route, routes[MAX_JOB_ARGS];
    image = dense_in_workspace(image, sequence, &image_route);
    filter = dense_in_workspace(filter, sequence, &filter_route);

    const bool sums_pixels = job->kind == JOB_CONV_WEIGHT_GRAD;
    Job inner;
    memcpy(&inner, job, sizeof inner);
    inner.kind = sums_pixels ? JOB_CONV_WEIGHT_GRAD : JOB_CONV;
    const ConvViews views = conv_views(&inner);
    View *x = &inner.views[views.x_arg], *w = &inner.views[views.w_arg];
    *x = image, *w = filter, inner.views[views.y_arg] = rows->grid;
    x->shape[1] = w->shape[1] = FEW_CHANNELS * filter.shape[last];
    if (!sums_pixels) // a pixel beyond the window must not be read, because a NaN there survives a weight of 0
        x->shape[1] = FEW_CHANNELS * rows->filter.shape[last];
    x->shape[last] = rows->grid.shape[last];
    x->strides[last] *= stride;
    w->shape[last] = inner.window.size[last - 2] = inner.window.stride[last - 2] = 1;
    memset(inner.window.pad_before, 0, sizeof inner.window.pad_before);
    for (int i = 0; i < job_arg_count(job); i++)
        routes[i] = (Route){i};
    routes[views.x_arg] = image_route, routes[views.w_arg] = filter_route, routes[views.y_arg].from = rows->grid_arg;

    if (!sums_pixels)
        TRY(add_repack(gpu, job, &rows->filter, &filter, &(Window){0}, (Route[]){rows->filter_route, filter_route},
                       sequence));
    TRY(add_repack(gpu, job, &rows->image, &image, &rows->window, (Route[]){{rows->image_arg}, image_route}, sequence));
    Kernel *kernel = NULL;
    TRY(gpu_prepare_gemm(gpu, &inner, config, &kernel));
    if (!(*taken = kernel))
        return NULL;
    TRY(sequence_add(sequence, kernel, routes, job_arg_count(job)));
    return sums_pixels ? sequence_add_copy(gpu, job, sequence, rows->filter.shape, &filter, &rows->filter, true,
                                           (Route[]){filter_route, rows->filter_route})
                       : NULL;
}

bk_error *gpu_prepare_by_rows(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    Rows rows;
    if (job->kind == JOB_MATMUL || job->window.groups > 1 || job_has_prologue(job) || !uses_tensor_cores(gpu, job) ||
        !describe_rows(job, &rows))
        return NULL;
    Kernel *sequence;
    bool taken = false;
    TRY(sequence_new(false, &sequence));
    TRY(keep_unless(add_row_stages(gpu, job, &rows, config, sequence, &taken), &sequence));
    if (taken)
        *kernel = sequence;
    else
        release(sequence);
    return NULL;
}
