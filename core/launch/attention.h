// The two attention jobs over tensors, in the manner of core/launch/jobs.h.
#pragma once

#include "core/tensor/tensor.h"

// `tensors` are numbered as the job's views, with null for those left out, and have rank 5. Inputs may have any
// strides, and the bias may be broadcast. The caller makes the outputs.
void launch_attention(Scope *scope, JobKind kind, const Attention *settings, Tensor *const *tensors);
