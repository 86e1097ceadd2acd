// Convolutions in all three directions, and matrix products. Both take every job that has no offer.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define prepare_conv VARIANT(prepare_conv)
#define prepare_direct_conv VARIANT(prepare_direct_conv)
#define prepare_matmul VARIANT(prepare_matmul)

bk_error *prepare_conv(const Job *job, Kernel **kernel);
bk_error *prepare_matmul(const Job *job, Kernel **kernel);

// Never by Winograd, and with the offers whether or not they pay: what Winograd redoes a job with.
bk_error *prepare_direct_conv(const Job *job, Kernel **kernel);
