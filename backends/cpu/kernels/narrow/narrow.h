// Jobs on bf16, f16 and bytes. This folder is compiled for f32 alone, which is what their sums are as wide as.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define prepare_narrow VARIANT(prepare_narrow)
#define prepare_narrow_pool VARIANT(prepare_narrow_pool)
#define prepare_narrow_pool_grad VARIANT(prepare_narrow_pool_grad)
#define microkernel_for VARIANT(microkernel_for)
#define vector_microkernel_for VARIANT(vector_microkernel_for)
#define cheapest_microkernel VARIANT(cheapest_microkernel)
#define name_dot_product VARIANT(name_dot_product)
#define spin_microkernel VARIANT(spin_microkernel)

bk_error *prepare_narrow(const Job *job, Kernel **kernel);

// Null if this processor has nothing better for the type than f32.
const Microkernel *microkernel_for(DType stored);
const Microkernel *vector_microkernel_for(DType stored); // likewise without AMX
const char *name_dot_product(DType stored);

// For many products of about this shape, whose depth counts elements. It may be that of f32.
const Microkernel *cheapest_microkernel(DType stored, int64_t rows, int64_t columns, int64_t depth);

// Multiplies panels that stay in the first cache, for about that many steps. Gives how many flops that was.
double spin_microkernel(DType stored, int64_t rounds);

// Both decline prologues and very short pixels. The first declines epilogues too, and the second windows that overlap.
bk_error *prepare_narrow_pool(const Job *job, Kernel **kernel);
bk_error *prepare_narrow_pool_grad(const Job *job, Kernel **kernel);
