// What this variant gives the rest of the backend.
#include "backends/cpu/variant.h"
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/detection.h"
#include "backends/cpu/kernels/map/map.h"
#include "backends/cpu/kernels/narrow/narrow.h"
#include "backends/cpu/kernels/resample.h"
#include "backends/cpu/kernels/sliding.h"
#include "backends/cpu/kernels/stem.h"
#include "backends/cpu/kernels/winograd.h"

static bk_error *prepare_any_conv(const Job *job, Kernel **kernel) {
    if (is_filter(job) && job->modes.winograd != WHEREVER_POSSIBLE)
        TRY(prepare_filter(job, kernel));
    if (*kernel)
        return NULL;
    if (!is_depthwise(job))
        return prepare_conv(job, kernel);
    TRY(prepare_depthwise(job, kernel));
    // Declining an offer costs less than running a depthwise job as many small dense ones.
    return *kernel || job_has_offer(job) ? NULL : prepare_conv(job, kernel);
}

static bk_error *prepare(const Job *job, Kernel **kernel) {
    static const Prepare by_kind[JOB_KIND_COUNT] = {
        [JOB_CONV] = prepare_any_conv,
        [JOB_CONV_DATA_GRAD] = prepare_any_conv,
        [JOB_CONV_WEIGHT_GRAD] = prepare_any_conv,
        [JOB_MATMUL] = prepare_matmul,
        [JOB_ATTENTION] = prepare_attention,
        [JOB_ATTENTION_GRAD] = prepare_attention_grad,
        [JOB_SAMPLE] = prepare_sampling,
        [JOB_SAMPLE_DATA_GRAD] = prepare_sampling,
        [JOB_SAMPLE_POINT_GRAD] = prepare_sampling,
        [JOB_SUPPRESS] = prepare_suppression,
        [JOB_MAX_POOL] = prepare_max_pool,
        [JOB_MAX_POOL_GRAD] = prepare_max_pool,
        [JOB_RESAMPLE] = prepare_resample,
    };
    return by_kind[job->kind] ? by_kind[job->kind](job, kernel) : NULL;
}

// Independent chains of multiply-adds, enough to fill every unit. Gives how many flops that was.
static double spin_arithmetic(int64_t rounds) {
    enum { CHAINS = VEC_REGISTERS * 3 / 4 };
    volatile real seed = (real)0.5;
    const vec factor = vec_splat(seed);
    vec chains[CHAINS];
    UNROLLED for (int i = 0; i < CHAINS; i++) chains[i] = factor * (real)i;
    for (int64_t round = 0; round < rounds; round++) {
        UNROLLED for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
    }
    UNROLLED for (int i = 0; i < CHAINS; i++) seed = chains[i][0] + chains[i][LANES - 1];
    const int64_t flops = rounds * 2 * CHAINS * LANES;
    return (double)flops;
}

const Variant VARIANT(variant) = {
    .prepare = prepare,
    .spin_arithmetic = spin_arithmetic,
    .reals = {&real_arithmetic, &real_reductions, move_reals},
#if REAL_BITS == 64
    .integers = {&integer_arithmetic, &integer_reductions, move_reals},
    .positions = write_positions,
#else
    .move_bytes = move_1_byte,
    .move_pairs = move_2_bytes,
    .prepare_for_narrow = prepare_narrow,
    .prepare_pooled = prepare_stem,
    .dot_product = name_dot_product,
    .spin_narrow = spin_microkernel,
#endif
};
