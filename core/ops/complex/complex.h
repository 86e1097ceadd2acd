// Ops on complex tensors, which core/tensor/complex.h describes.
#pragma once

#include "core/ops/op.h"
#include "core/tensor/complex.h"

// Whether the call has a complex input or asks for a complex result, and the op does not see to that itself. Inside an
// op or a gradient rule every tensor counts as real.
bool is_complex_call(const Scope *scope, const Op *op, Tensors inputs, Attrs attrs);

// These do such a call by calls on real tensors, or refuse it.
void lower_complex_call(Scope *scope, const Op *op, Tensors inputs, Attrs attrs, Tensor **outputs, int output_count);
void lower_complex_call_in_place(Scope *scope, const Op *op, Tensors inputs, Attrs attrs);

// A differentiable view of pairs that is complex, or real. It copies pairs whose strides do not suit. Null stays null.
Tensor *show_as(Scope *scope, Tensor *pairs, bool is_complex);
