#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define prepare_sampling VARIANT(prepare_sampling)
#define prepare_suppression VARIANT(prepare_suppression)

bk_error *prepare_sampling(const Job *job, Kernel **kernel); // and its two gradients
bk_error *prepare_suppression(const Job *job, Kernel **kernel);
