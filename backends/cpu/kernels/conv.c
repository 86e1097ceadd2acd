// Chooses among the algorithms for convolutions and matrix products, and decides which offers pay.
#include "backends/cpu/kernels/conv.h"

#include <math.h>

#include "backends/cpu/kernels/direct/product.h"
#include "backends/cpu/kernels/direct/weight_grad.h"
#include "backends/cpu/kernels/winograd.h"

// A prologue is computed again for each box that holds an element, so it pays only where boxes hardly overlap.
static bool takes_prologue(const Job *job, int input, const Problem *problem) {
    return !job->prologues[input] ||
           (is_channels_last(&job->views[input]) && (problem->taps == 1 || !has_unit_strides(job)));
}

static Problem describe_for(const Job *job, bool transposed, const Microkernel *microkernel) {
    if (job->kind == JOB_MATMUL)
        return describe_matmul(job);
    if (!is_narrow(microkernel))
        return describe_conv(job, transposed);
    Problem problem = describe_unbundled_conv(job, transposed);
    if (job->kind == JOB_CONV && !job_has_prologue(job))
        fold_last_axis(&problem, microkernel->group);
    return problem;
}

// Its cycles are 0 if the microkernel cannot take the job.
static WeightGradPlan best_weight_grad(const Job *job, const Microkernel *microkernel) {
    const Problem from_x = describe_for(job, false, microkernel);
    WeightGradPlan plan = {0}, rival = {0};
    plan_weight_grad(job, &from_x, 1, microkernel, &plan);
    if (!has_unit_strides(job) || !is_channels_last(&job->views[1]))
        return plan;
    // With several taps, this form has to check its result for NaN and keep the other ready. So it must gain much,
    // as it does where dy has too few channels to fill a vector.
    const Problem from_dy = describe_for(job, true, microkernel);
    plan_weight_grad(job, &from_dy, 0, microkernel, &rival);
    const double least_gain = from_dy.taps > 1 ? 1.5 : 1;
    return rival.cycles && rival.cycles * least_gain < plan.cycles ? rival : plan;
}

static bk_error *prepare_weight_grad(const Job *job, Kernel **kernel) {
    const Problem from_x = describe_conv(job, false);
    const WeightGradPlan plan = best_weight_grad(job, &real_microkernel);
    if (job->epilogue)
        return NULL;
    TRY(prepare_winograd(job, plan.cycles, kernel));
    if (*kernel || !takes_prologue(job, 0, &from_x) || !takes_prologue(job, 1, &from_x))
        return NULL;
    return weight_grad_new(job, &plan, kernel);
}

bk_error *prepare_conv(const Job *job, Kernel **kernel) {
    if (job->kind == JOB_CONV_WEIGHT_GRAD)
        return prepare_weight_grad(job, kernel);
    const Problem problem = describe_conv(job, job->kind == JOB_CONV_DATA_GRAD);
    const ProductPlan plan = plan_product(job, &problem, &real_microkernel);
    if (job->prologues[1])
        return NULL;
    TRY(prepare_winograd(job, plan.cycles, kernel));
    if (*kernel || !takes_prologue(job, 0, &problem))
        return NULL;
    return product_new(job, &plan, kernel);
}

bk_error *prepare_direct_conv(const Job *job, Kernel **kernel) {
    const Problem problem = describe_conv(job, job->kind == JOB_CONV_DATA_GRAD);
    if (job->kind == JOB_CONV_WEIGHT_GRAD) {
        WeightGradPlan plan = {0};
        plan_weight_grad(job, &problem, 1, &real_microkernel,
                         &plan); // from x, because padding dy would spread a NaN in x
        return weight_grad_new(job, &plan, kernel);
    }
    const ProductPlan plan = plan_product(job, &problem, &real_microkernel);
    return product_new(job, &plan, kernel);
}

bk_error *prepare_matmul(const Job *job, Kernel **kernel) {
    if (job_has_prologue(job))
        return NULL;
    const Problem problem = describe_matmul(job);
    const ProductPlan plan = plan_product(job, &problem, &real_microkernel);
    const View *a = &job->views[0], *b = &job->views[1];
    if (!job->epilogue && !is_converted(job, EPILOGUE) && b->dtype == REAL_DTYPE && a->shape[0] == 1 &&
        a->strides[1] == 1 && b->strides[2] == 1 && b->strides[1] >= b->shape[2]) {
        // Only this form can share a long depth among threads.
        const Problem as_weights = describe_matmul_as_weights(job);
        WeightGradPlan rival = {0};
        plan_weight_grad(job, &as_weights, 0, &real_microkernel, &rival);
        if (rival.cycles < plan.cycles)
            return weight_grad_new(job, &rival, kernel);
    }
    return product_new(job, &plan, kernel);
}

double direct_cycles(const Job *job, const Microkernel *microkernel) {
    if (job->kind == JOB_CONV_WEIGHT_GRAD) {
        const double cycles = best_weight_grad(job, microkernel).cycles;
        return cycles ? cycles : INFINITY;
    }
    const Problem problem = describe_for(job, job->kind == JOB_CONV_DATA_GRAD, microkernel);
    return plan_product(job, &problem, microkernel).cycles;
}

bk_error *prepare_with_words(const Job *job, const Microkernel *microkernel, Kernel **kernel) {
    const Problem problem = describe_for(job, job->kind == JOB_CONV_DATA_GRAD, microkernel);
    const bool widens = packed_size(microkernel) != dtype_size(microkernel->stored);
    if (job_has_prologue(job) &&
        (widens || job->kind == JOB_MATMUL || !takes_prologue(job, 0, &problem) || !takes_prologue(job, 1, &problem)))
        return NULL;
    if (job->kind == JOB_CONV_WEIGHT_GRAD) {
        const WeightGradPlan plan = best_weight_grad(job, microkernel);
        return weight_grad_new(job, &plan, kernel);
    }
    const ProductPlan plan = plan_product(job, &problem, microkernel);
    return product_new(job, &plan, kernel);
}
