// Convolutions in all three directions, and matrix products. Both take every job that has no offer.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define prepare_conv VARIANT(prepare_conv)
#define prepare_direct_conv VARIANT(prepare_direct_conv)
#define prepare_matmul VARIANT(prepare_matmul)
#define prepare_with_words VARIANT(prepare_with_words)
#define direct_cycles VARIANT(direct_cycles)

bk_error *prepare_conv(const Job *job, Kernel **kernel);
bk_error *prepare_matmul(const Job *job, Kernel **kernel);

// Never by Winograd, and with the offers whether or not they pay: what Winograd redoes a job with.
bk_error *prepare_direct_conv(const Job *job, Kernel **kernel);

// With a narrow microkernel. A weight gradient's result must be f32.
bk_error *prepare_with_words(const Job *job, const Microkernel *microkernel, Kernel **kernel);

// Without Winograd. Infinite if the microkernel cannot take the job.
double direct_cycles(const Job *job, const Microkernel *microkernel);

static inline bool has_unit_strides(const Job *job) {
    for (int i = 0; i < job->views[0].rank - 2; i++)
        if (job->window.stride[i] != 1)
            return false;
    return true;
}
