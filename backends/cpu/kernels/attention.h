// Attention in blocks of queries and keys, whose scores never leave the cache. Both take any floating type that
// computes in `real`.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define prepare_attention VARIANT(prepare_attention)
#define prepare_attention_grad VARIANT(prepare_attention_grad)

bk_error *prepare_attention(const Job *job, Kernel **result);
bk_error *prepare_attention_grad(const Job *job, Kernel **result);
