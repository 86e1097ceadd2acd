// Tensors as the operands of a map, and the few maps that are needed below formulas. No gradients are tracked.
#pragma once

#include "core/launch/submit.h"

// Lines the strides of a tensor's placement up with the last of `rank` axes, along the rest of which it is broadcast.
Placement broadcast_placement(int rank, const Tensor *tensor, Placement place);

// Both need the map's shape. The first takes any kind of tensor, and the second stores instruction `value`.
void map_call_read(Scope *scope, MapCall *call, int position, Tensor *tensor);
void map_call_write(Scope *scope, MapCall *call, int position, Tensor *tensor, int value);

// A contiguous copy. That of a plain number is on the CPU.
Tensor *launch_copy(Scope *scope, Tensor *tensor, Layout layout);
void launch_fill(Scope *scope, Tensor *tensor, double value);
// In place. `addend` is broadcast.
void launch_add(Scope *scope, Tensor *tensor, Tensor *addend);

Tensor *tensor_full(Scope *scope, const Spec *spec, Order order, double value);
// Unlike a value that it is filled with, these zeros are part of the map's code, so a plan can count on them.
Tensor *tensor_zeros(Scope *scope, const Spec *spec, Order order);
Tensor *tensor_full_like(Scope *scope, const Tensor *model, double value);
