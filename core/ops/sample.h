// Interpolating images at points, for the ops that warp them. All of it is differentiable, to any order.
#pragma once

#include "core/ops/common.h"

// The inputs of a JOB_SAMPLE. x is (N, G * C, spatial...), `points` (N, P, G, K, coordinates) and `scales`, which may
// be null, (N, P, G, K). The last two have the type that x computes in.
typedef struct {
    Tensor *x, *points, *scales;
} SampleInputs;

// Gives (N, G * K * C, P).
Tensor *sample(Scope *scope, SampleInputs inputs, Sampling sampling);
// The gradients of those three whose `wants` are set. For that of x alone, x may be null.
void sample_gradients(Scope *scope, SampleInputs inputs, const Spec *x, Sampling sampling, Tensor *dy,
                      const bool wants[3], Tensor *grads[3]);
