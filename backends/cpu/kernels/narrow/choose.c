// Chooses between a microkernel for the narrow type, and the f32 kernels with conversions around them.
#include <math.h>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/boxed.h"
#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/narrow/narrow.h"
#include "backends/cpu/kernels/resample.h"
#include "backends/cpu/kernels/sliding.h"
#include "backends/cpu/kernels/winograd.h"
#include "backends/cpu/offers.h"
#include "backends/cpu/widened.h"

// f32 holds whole numbers up to 2^24. The zero point is taken off tile by tile, which needs channels last.
static bool is_exact_in_f32(const Job *job) {
    const View *weights = &job->views[1];
    return is_channels_last(&job->views[0]) &&
           shape_product(weights->shape + 1, weights->rank - 1) * UINT8_MAX * -INT8_MIN <= 1 << 24;
}

static bool has_dense_products(const Job *job) {
    if (!job_record(job)->is_convolution)
        return job->kind == JOB_MATMUL;
    if (job->views[0].dtype == BK_U8)
        return !is_depthwise(job) || !is_exact_in_f32(job);
    return !is_depthwise(job) && !is_filter(job);
}

// What a job takes in f32, with its conversions.
typedef struct {
    double cycles;
    bool by_winograd;
} WideEstimate;

static WideEstimate estimate_in_f32(const Job *job) {
    const Job wide = widened_job(job);
    double cycles = direct_cycles(&wide, &real_microkernel);
    for (int view = 0; view < job->view_count; view++)
        cycles += copying_cycles(job, view);
    if (job->kind == JOB_MATMUL)
        return (WideEstimate){cycles};
    const Job rival = job_with_wide_images(job);
    const double images = copying_cycles(job, conv_views(job).w_arg == 1 ? 2 : 1) + copying_cycles(job, 0);
    const double by_winograd = winograd_cycles(&rival, cycles - images);
    return (WideEstimate){by_winograd + images, by_winograd < cycles - images};
}

static bk_error *prepare_best_winograd(const Job *job, Kernel **kernel) {
    return prepare_winograd(job, INFINITY, kernel);
}

// A weight gradient's sums are converted afterwards, as they are in f32.
static double cycles_in_words(const Job *job, const Microkernel *microkernel) {
    return direct_cycles(job, microkernel) + (job->kind == JOB_CONV_WEIGHT_GRAD ? copying_cycles(job, 2) : 0);
}

// AMX only where it is expected to beat the vector microkernel.
static const Microkernel *choose_microkernel(const Job *job) {
    const Microkernel *best = microkernel_for(job->views[0].dtype),
                      *plain = vector_microkernel_for(job->views[0].dtype);
    return plain && plain != best && direct_cycles(job, plain) <= direct_cycles(job, best) ? plain : best;
}

static bk_error *prepare_dot_products(const Job *job, Kernel **kernel) {
    return prepare_with_words(job, choose_microkernel(job), kernel);
}

bk_error *prepare_narrow(const Job *job, Kernel **kernel) {
    if (job->kind == JOB_ATTENTION || job->kind == JOB_ATTENTION_GRAD)
        return (job->kind == JOB_ATTENTION ? prepare_attention : prepare_attention_grad)(job, kernel);
    const Microkernel *narrow = has_dense_products(job) ? choose_microkernel(job) : NULL;
    const bool has_halves = has_dense_products(job) && dtype_is_float(job->views[0].dtype);
    const bool has_choice = narrow || job->kind != JOB_MATMUL; // only convolutions have Winograd to choose too
    const WideEstimate wide = has_halves && has_choice ? estimate_in_f32(job) : (WideEstimate){INFINITY};
    const bool takes_words = narrow && (!has_halves || cycles_in_words(job, narrow) <= wide.cycles);
    if (spread_stride(job) && (!takes_words || job->kind != JOB_CONV || job->views[2].dtype == narrow->sums))
        return NULL; // only these products keep their sums apart from the view
    if (takes_words)
        return job->kind == JOB_CONV_WEIGHT_GRAD ? prepare_with_wide_result(job, prepare_dot_products, kernel)
                                                 : prepare_dot_products(job, kernel);
    if (wide.by_winograd)
        return prepare_with_wide_images(job, prepare_best_winograd, kernel);
    if (job_record(job)->is_convolution && is_depthwise(job))
        TRY(prepare_boxed(job, kernel));
    if (job->kind == JOB_RESAMPLE && dtype_is_float(job->views[0].dtype))
        TRY(prepare_resample(job, kernel));
    if (job->kind == JOB_MAX_POOL)
        TRY(prepare_narrow_pool(job, kernel));
    if (job->kind == JOB_MAX_POOL_GRAD)
        TRY(prepare_narrow_pool_grad(job, kernel));
    return *kernel ? NULL : prepare_widened(job, kernel);
}
