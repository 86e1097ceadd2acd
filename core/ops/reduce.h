// What the reductions share.
#pragma once

#include "core/ops/common.h"

#define REDUCE_ATTRS                                                                                                   \
    {"dim", ATTR_INTS, ATTR_OPTIONAL}, { "keepdim", ATTR_FLAG }

uint32_t reduced_axes(Scope *scope, const Call *call, int rank);
// The "dtype" that was given, or else the input's, with i64 for integers.
DType accumulator_type(const Call *call);
// Drops the reduced axes, unless "keepdim" is set.
Tensor *finish_reduction(Scope *scope, const Call *call, Tensor *y, uint32_t axes);

// The maximum or the minimum, with the axes kept. Equals share the gradient.
Tensor *extreme_over(Scope *scope, Tensor *x, uint32_t axes, bool largest);
