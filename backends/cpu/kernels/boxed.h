// Depthwise convolution of bf16 or bytes by 5x5 and 7x7 windows, with dot products, one box in the first cache at a
// time.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define prepare_boxed VARIANT(prepare_boxed)

// Given a depthwise job. Makes no kernel for those that the walk in sliding/ suits better.
bk_error *prepare_boxed(const Job *job, Kernel **kernel);
