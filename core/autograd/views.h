// Views and copies for ops to build on. All of them are differentiable, and take axes counted from 0.
#pragma once

#include "core/launch/elementwise.h"
#include "core/launch/host.h"

// A view where the strides allow one, else a copy. One extent may be -1.
Tensor *reshape(Scope *scope, Tensor *x, int rank, const int64_t *shape);
#define RESHAPE(scope, x, ...)                                                                                         \
    reshape(scope, x, COUNT_OF(((const int64_t[]){__VA_ARGS__})), (const int64_t[]){__VA_ARGS__})

// Always a view: an error where the strides allow none.
Tensor *view_as_shape(Scope *scope, Tensor *x, int rank, const int64_t *shape);
Tensor *permute(Scope *scope, Tensor *x, const int64_t *axes);
Tensor *transpose(Scope *scope, Tensor *x, int axis, int other);
Tensor *expand(Scope *scope, Tensor *x, int rank, const int64_t *shape);
// `start` and `stop` work as in Python; `step` is positive.
Tensor *slice(Scope *scope, Tensor *x, int axis, int64_t start, int64_t stop, int64_t step);
Tensor *unsqueeze(Scope *scope, Tensor *x, int axis);
// Drops the axes in the bit mask, which have extent 1.
Tensor *drop_axes(Scope *scope, Tensor *x, uint32_t axes);

Tensor *clone_tensor(Scope *scope, Tensor *x);
// The same view of a copy of all of x's storage, without history. `earlier` is null, or has such a copy already.
Tensor *deep_copy(Scope *scope, Tensor *x, Tensor *earlier);
// These give `x` itself when there is nothing to do.
Tensor *contiguous(Scope *scope, Tensor *x);
Tensor *cast(Scope *scope, Tensor *x, DType dtype);
Tensor *to_device(Scope *scope, Tensor *x, Device *device);
// Undoes broadcasting.
Tensor *sum_to(Scope *scope, Tensor *x, int rank, const int64_t *shape);

// In place: `value` is broadcast, converted and moved to fit `target`, which may be a view.
void assign(Scope *scope, Tensor *target, Tensor *value);
