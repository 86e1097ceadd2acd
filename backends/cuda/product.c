// Convolutions and matrix products: which kernels to consider for each. A job that will run often has them timed.
#include <stdlib.h>

#include "backends/cuda/jobs.h"
#include "backends/cuda/offers.h"

enum {
    TIMED_VARIANTS = 2,
    LEAST_COLUMNS = 3,       // of a window that is worth splitting into columns
    DEEPEST_CONTESTED = 1200, // beyond this many terms in a sum, the libraries' kernels are out of reach
};

typedef struct {
    Kernel *kernels[MAX_CANDIDATES];
    int count;
} Candidates;

// ---- Few outputs ----

// Tensor cores would idle on so few outputs. Instead each column of the window becomes outputs of its own, in a
// convolution with a window one wide, and a map then shifts the columns and sums them.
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

static bk_error *prepare_by_columns(Gpu *gpu, const Job *job, Kernel **kernel) {
    const View *w = &job->views[1];
    if (job->kind != JOB_CONV || w->shape[0] > FEW_CHANNELS || w->shape[1] < 16 || job->window.groups > 1 ||
        w->shape[w->rank - 1] < LEAST_COLUMNS || job->window.stride[w->rank - 3] > 1 || job->prologues[0] ||
        job->prologues[1] || !uses_tensor_cores(gpu, job))
        return NULL;
    Kernel *sequence;
    TRY(sequence_new(false, &sequence));
    TRY(keep_unless(add_column_stages(gpu, job, sequence), &sequence));
    return append_epilogue(gpu, job, sequence, kernel);
}

// ---- Choosing ----

// The libraries pad channels that do not fill 16 bytes, with extra passes over memory.
static bool is_awkward(const Job *job) {
    const View *w = conv_views(job).w;
    const int lanes = 16 / dtype_size(w->dtype);
    return job->kind != JOB_MATMUL && (w->shape[0] % lanes || w->shape[1] % lanes);
}

static bool is_contested(const Job *job) {
    if (job->kind == JOB_MATMUL)
        return shape_product(job->views[0].shape, 3) * job->views[1].shape[2] < 1LL << 30;
    const View *w = conv_views(job).w;
    const int64_t depth = shape_product(w->shape, w->rank) / w->shape[job->kind == JOB_CONV_DATA_GRAD];
    return depth <= DEEPEST_CONTESTED;
}

static void keep(Candidates *candidates, const Job *job, Kernel **kernel) {
    if (*kernel && (int64_t)(*kernel)->workspace_bytes <= job->modes.workspace_limit)
        candidates->kernels[candidates->count++] = *kernel;
    else
        release(*kernel);
    *kernel = NULL;
}

static bk_error *find_candidates(Gpu *gpu, const Job *job, Candidates *candidates) {
    const bool tune = job->modes.tune && !job->modes.deterministic;
    Kernel *kernel = NULL;
    TRY(prepare_by_columns(gpu, job, &kernel));
    keep(candidates, job, &kernel);
    for (int variant = 0; variant < (tune ? TIMED_VARIANTS : 1); variant++) {
        TRY(gpu_prepare_depthwise(gpu, job, variant, &kernel));
        keep(candidates, job, &kernel);
    }
    if (candidates->count && !getenv("TMP_ALL"))
        return NULL;
    for (int variant = 0; variant < (getenv("TMP_ALL") ? 4 : tune ? TIMED_VARIANTS : 0) && !getenv("TMP_NO_HALO"); variant++) {
        TRY(gpu_prepare_halo(gpu, job, variant, &kernel));
        keep(candidates, job, &kernel);
        if (variant == 0 && getenv("TMP_ALL") && job->views[1].shape[2] > 1) for (int i = 0; i < 2; i++) {
            setenv(i ? "TMP_PLAIN" : "TMP_NO_FENCE", "1", 1);
            TRY(gpu_prepare_halo(gpu, job, variant, &kernel));
            if (kernel) strcat(kernel->algorithm, "!");
            keep(candidates, job, &kernel);
            unsetenv(i ? "TMP_PLAIN" : "TMP_NO_FENCE");
        }
    }
    if (getenv("TMP_HALO")) {
        TRY(gpu_prepare_halo(gpu, job, atoi(getenv("TMP_HALO")), &kernel));
        keep(candidates, job, &kernel);
        if (candidates->count) { while (candidates->count > 1) { release(candidates->kernels[0]); candidates->kernels[0] = candidates->kernels[--candidates->count]; } return NULL; }
    }
    for (int variant = 0; variant < (getenv("TMP_ALL") ? 3 : tune ? TIMED_VARIANTS : 1); variant++) {
        if (is_awkward(job) || (tune && is_contested(job)) || getenv("TMP_OWN"))
            TRY(gpu_prepare_gemm(gpu, job, variant, &kernel));
        keep(candidates, job, &kernel);
    }
    if ((candidates->count && (!tune || getenv("TMP_OWN"))) || job->prologues[0] || job->prologues[1])
        return NULL;
    bk_error *error = gpu_prepare_library(gpu, job, &kernel);
    if (error && candidates->count)
        release(error);
    else if (error)
        return error;
    else
        candidates->kernels[candidates->count++] = kernel;
    return NULL;
}

bk_error *gpu_prepare_product(Gpu *gpu, const Job *job, Kernel **kernel) {
    const View *views = job->views;
    if (job->kind != JOB_MATMUL && views[0].rank > 5)
        return fail(BK_ERROR_UNSUPPORTED, "a GPU convolves along 1 to 3 axes, not %d. Use the CPU", views[0].rank - 2);
    if (!epilogue_is_usable(job) || (job->kind == JOB_CONV_WEIGHT_GRAD && job->epilogue))
        return NULL;
    Candidates candidates = {0};
    bk_error *error = find_candidates(gpu, job, &candidates);
    if (!error)
        return candidates.count ? choice_new(gpu, job, candidates.kernels, candidates.count, kernel) : NULL;
    while (candidates.count)
        release(candidates.kernels[--candidates.count]);
    if (job->kind == JOB_MATMUL)
        return error;
    const ConvViews conv = conv_views(job);
    const int spatial = conv.x->rank - 2;
    return error_prefix(error, "%s input %s, weight %s, stride %s, padding %s, dilation %s, groups %" PRId64,
                        dtype_name(conv.x->dtype), SHAPE_TEXT(conv.x), SHAPE_TEXT(conv.w),
                        LIST_TEXT(job->window.stride, spatial), LIST_TEXT(job->window.pad_before, spatial),
                        LIST_TEXT(job->window.dilation, spatial), job->window.groups);
}
