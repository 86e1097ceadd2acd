// Jobs on bf16, f16 and bytes. This folder is compiled for f32 alone, which is what their sums are as wide as.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define prepare_narrow VARIANT(prepare_narrow)
#define microkernel_for VARIANT(microkernel_for)

bk_error *prepare_narrow(const Job *job, Kernel **kernel);

// Null if this processor has nothing better for the type than f32.
const Microkernel *microkernel_for(DType stored);
