// Convolutions in all three directions, and matrix products. Both take every job that has no offer.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define prepare_conv VARIANT(prepare_conv)
#define prepare_direct_conv VARIANT(prepare_direct_conv)
#define prepare_matmul VARIANT(prepare_matmul)
#define prepare_product VARIANT(prepare_product)
#define narrow_cycles VARIANT(narrow_cycles)
#define widened_cycles VARIANT(widened_cycles)

bk_error *prepare_conv(const Job *job, Kernel **kernel);
bk_error *prepare_matmul(const Job *job, Kernel **kernel);

// Never by Winograd, and with the offers whether or not they pay: what Winograd redoes a job with.
bk_error *prepare_direct_conv(const Job *job, Kernel **kernel);

// For jobs of a narrow type whose weights are given: with its microkernel, and what that or the way through f32 costs.
bk_error *prepare_product(const Job *job, const Microkernel *microkernel, Kernel **kernel);
double narrow_cycles(const Job *job, const Microkernel *microkernel);
double widened_cycles(const Job *job);
