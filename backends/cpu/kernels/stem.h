// A first layer together with its pooling. Vectors run along the pooled pixels, so no lane is idle whatever the
// channels, and the sums of a window meet in registers.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define prepare_stem VARIANT(prepare_stem)

// For a chain of a convolution and a max pooling, in the f32 variant. Leaves `*kernel` null if they do not suit.
bk_error *prepare_stem(const Job *jobs, Kernel **kernel);
