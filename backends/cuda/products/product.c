// Convolutions and matrix products: which kernels to consider for each. A job that will run often has them timed.
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"

// Each candidate costs half a second of compiling, so only those with a chance are made. These bounds on the number of
// terms in a sum were found by timing all of them on the layers of common networks.
enum {
    THIN = 32,           // up to here the product is all epilogue, which the gemm kernel overlaps best
    SHALLOW = 600,       // up to here an own kernel with its epilogue beats the libraries' two passes
    DEEPEST_GEMM = 1300, // beyond these, the libraries are always faster than that kernel
    DEEPEST_HALO = 2400,
};
// Numbers of multiplications. An eager job with fewer than the first is never tuned.
enum { WORTH_WARMING = 1 << 24, SMALL_PRODUCT = 1 << 26, WORTH_PADDING = 1 << 28, LARGE_PRODUCT = 1 << 30 };
// Numbers of elements, and of output times input channels.
enum { LARGE_OUTPUT = 1 << 22, SMALL_FILTER = 64 * 64 };

typedef struct {
    Kernel *kernels[MAX_CANDIDATES];
    int count;
} Candidates;

// The libraries are slow on channels that do not fill 16 bytes.
static bool has_unaligned_channels(const Job *job) {
    const View *w = conv_views(job).w;
    const int lanes = 16 / dtype_size(w->dtype);
    return job->kind != JOB_MATMUL && (w->shape[0] / job->window.groups % lanes || w->shape[1] % lanes);
}

static int64_t depth_of(const Job *job) {
    if (job->kind == JOB_MATMUL)
        return job->views[0].shape[2];
    const View *w = conv_views(job).w;
    return shape_product(w->shape, w->rank) / w->shape[job->kind == JOB_CONV_DATA_GRAD];
}

static int64_t multiplications(const Job *job) {
    const View *output = job->kind == JOB_CONV_WEIGHT_GRAD ? conv_views(job).y : job_output(job);
    return shape_product(output->shape, output->rank) * depth_of(job);
}

static bool gemm_has_a_chance(const Job *job) {
    const View *w = conv_views(job).w;
    if (is_full_f32(job) && job->kind != JOB_MATMUL) // cuDNN does these without tensor cores
        return true;
    if (job->kind == JOB_CONV_WEIGHT_GRAD)
        return w->shape[0] * w->shape[1] < SMALL_FILTER && depth_of(job) > w->shape[1];
    return depth_of(job) <= DEEPEST_GEMM && (job->kind != JOB_MATMUL || multiplications(job) < LARGE_PRODUCT);
}

// Whether padding the channels may cost less than gathering them.
static bool is_worth_padding(const Job *job) {
    const View *w = conv_views(job).w;
    return job->modes.tune && has_unaligned_channels(job) && !job_has_prologue(job) && w->dtype != BK_F64 &&
           !is_full_f32(job) && MIN(w->shape[0] / job->window.groups, w->shape[1]) > FEW_CHANNELS &&
           depth_of(job) > WIDEST_GATHER && multiplications(job) >= WORTH_PADDING;
}

// Whether the own kernels that were found need no timing against the libraries.
static bool own_kernel_wins(const Job *job) {
    const int64_t depth = depth_of(job);
    if (is_worth_padding(job) || (job->modes.tune && has_unaligned_channels(job) && depth > WIDEST_GATHER &&
                                  multiplications(job) >= LARGE_PRODUCT))
        return false;
    if (has_unaligned_channels(job) || (job->kind == JOB_MATMUL && multiplications(job) <= SMALL_PRODUCT))
        return !job->modes.tune || depth <= DEEPEST_GEMM;
    return dtype_size(job->views[0].dtype) == 2 && depth <= SHALLOW && !library_knows_epilogue(job);
}

typedef bk_error *(*Maker)(Gpu *gpu, const Job *job, int config, Kernel **kernel);

// Only a large job has its second config tried.
static bk_error *consider(Gpu *gpu, const Job *job, Maker make, Candidates *candidates) {
    const View *first = &job->views[0], *output = job_output(job);
    const int64_t size = MAX(shape_product(first->shape, first->rank), shape_product(output->shape, output->rank));
    const int configs = job->modes.tune && !job->modes.deterministic && size >= LARGE_OUTPUT ? 2 : 1;
    for (int config = 0; config < configs; config++) {
        Kernel *kernel = NULL;
        TRY(make(gpu, job, config, &kernel));
        if (kernel && (int64_t)kernel->workspace_bytes <= job->modes.workspace_limit)
            candidates->kernels[candidates->count++] = kernel;
        else
            release(kernel);
    }
    return NULL;
}

static void drop_candidates(Candidates *candidates) {
    while (candidates->count)
        release(candidates->kernels[--candidates->count]);
}

// Sets `*is_settled` if the libraries need not be asked.
static bk_error *find_own(Gpu *gpu, const Job *job, Candidates *candidates, bool *is_settled) {
    static const Maker specialists[] = {gpu_prepare_depthwise, gpu_prepare_by_columns, gpu_prepare_by_strips,
                                        gpu_prepare_by_rows};
    for (int i = 0; i < COUNT_OF(specialists); i++) {
        TRY(consider(gpu, job, specialists[i], candidates));
        *is_settled = job->modes.deterministic || !is_worth_padding(job);
        if (candidates->count)
            return NULL;
    }
    if ((*is_settled = job_has_prologue(job)))
        return consider(gpu, job, gpu_prepare_gemm, candidates);
    // Timings differ from run to run, so a deterministic job never chooses by timing.
    if (job->modes.deterministic && !own_kernel_wins(job))
        return NULL;
    const bool tune = job->modes.tune;
    if (tune && multiplications(job) > SMALL_PRODUCT)
        TRY(consider(gpu, job, gpu_prepare_linear, candidates));
    const int linear = candidates->count;
    if (tune && depth_of(job) > THIN && depth_of(job) <= DEEPEST_HALO)
        TRY(consider(gpu, job, gpu_prepare_halo, candidates));
    if (candidates->count == linear && (has_unaligned_channels(job) || (tune && gemm_has_a_chance(job))))
        TRY(consider(gpu, job, gpu_prepare_gemm, candidates));
    *is_settled = candidates->count && own_kernel_wins(job);
    return NULL;
}

static bk_error *find_candidates(Gpu *gpu, const Job *job, Candidates *candidates) {
    bool is_settled;
    TRY(find_own(gpu, job, candidates, &is_settled));
    if (is_settled)
        return NULL;
    Kernel *kernel = NULL;
    bk_error *error = is_worth_padding(job) ? gpu_prepare_padded(gpu, job, &kernel) : NULL;
    if (!error && kernel && (int64_t)kernel->workspace_bytes > job->modes.workspace_limit) {
        release(kernel);
        kernel = NULL;
    }
    if (!error && !kernel)
        error = gpu_prepare_library(gpu, job, &kernel);
    if (!error && !job->modes.tune && !job->modes.deterministic && job->kind != JOB_MATMUL &&
        multiplications(job) >= WORTH_WARMING)
        error = warming_new(gpu, job, kernel, &kernel);
    if (error && candidates->count)
        release(error);
    else if (error)
        return error;
    else
        candidates->kernels[candidates->count++] = kernel;
    return NULL;
}

static bk_error *check_product(const Job *job) {
    if (!dtype_is_float(job->views[0].dtype))
        return fail(BK_ERROR_UNSUPPORTED, "a GPU has no products of %s", dtype_name(job->views[0].dtype));
    const int spatial = job->views[0].rank - 2;
    if (job->kind != JOB_MATMUL && spatial > 3)
        return fail(BK_ERROR_UNSUPPORTED, "a GPU convolves along 1 to 3 axes, not %d. Use the CPU", spatial);
    return NULL;
}

static bool takes_epilogue(const Job *job) {
    return epilogue_is_usable(job) && (job->kind != JOB_CONV_WEIGHT_GRAD || !job->epilogue);
}

bk_error *gpu_accepts_product(Gpu *gpu, const Job *job, bool *accepted) {
    TRY(check_product(job));
    if (!takes_epilogue(job))
        return NULL;
    Candidates candidates = {0};
    bool is_settled = false;
    bk_error *error = find_own(gpu, job, &candidates, &is_settled);
    *accepted = candidates.count || !is_settled; // any epilogue can follow a library's kernel
    drop_candidates(&candidates);
    return error;
}

bk_error *gpu_prepare_product(Gpu *gpu, const Job *job, Kernel **kernel) {
    TRY(check_product(job));
    if (!takes_epilogue(job))
        return NULL;
    Candidates candidates = {0};
    bk_error *error = find_candidates(gpu, job, &candidates);
    if (!error)
        return candidates.count ? choice_new(gpu, job, candidates.kernels, candidates.count, kernel) : NULL;
    drop_candidates(&candidates);
    if (job->kind == JOB_MATMUL)
        return error;
    const ConvViews conv = conv_views(job);
    const int spatial = conv.x->rank - 2;
    return error_prefix(error, "%s input %s, weight %s, stride %s, padding %s, dilation %s, groups %" PRId64,
                        dtype_name(conv.x->dtype), SHAPE_TEXT(conv.x), SHAPE_TEXT(conv.w),
                        LIST_TEXT(job->window.stride, spatial), LIST_TEXT(job->window.pad_before, spatial),
                        LIST_TEXT(job->window.dilation, spatial), job->window.groups);
}

bk_error *gpu_prepare_pair(Gpu *gpu, const Job *job, const Job *next, Kernel **kernel) {
    if (job->kind != JOB_CONV || next->kind != JOB_MAX_POOL)
        return NULL;
    // Only where the gemm kernel would take the convolution alone too, without a timing.
    const View *w = &job->views[1];
    const bool suits_gemm = has_unaligned_channels(job) && own_kernel_wins(job) && w->shape[0] > FEW_CHANNELS &&
                            (w->shape[1] > FEW_CHANNELS || depth_of(job) <= WIDEST_GATHER);
    return suits_gemm && w->rank <= 5 ? gpu_prepare_pooled_gemm(gpu, job, next, kernel) : NULL;
}
