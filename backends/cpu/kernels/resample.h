#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define prepare_resample VARIANT(prepare_resample)

bk_error *prepare_resample(const Job *job, Kernel **kernel);
