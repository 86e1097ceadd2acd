// Getting a tensor's elements to where a kernel needs them.
#pragma once

#include "core/tensor/layout.h"

Placement place_for_reading(Scope *scope, Tensor *tensor);
// Counts the write. With `replaces`, no element's old value matters.
Placement place_for_writing(Scope *scope, Tensor *tensor, bool replaces);
Placement place_row_major_for_writing(Scope *scope, Tensor *tensor);
// For reading: the tensor itself if it lies densely in that order, else a copy.
Placement place_dense(Scope *scope, Tensor *tensor, Order order);
// A dense copy in `layout`.
Placement place_copy(Scope *scope, Tensor *tensor, Layout layout);

// The address of the first element, for use outside a kernel. Null if there is none, or if the scope fails.
char *placed_address(Scope *scope, const Placement *place, DType dtype);

// Gives the storage a buffer with another layout, and the same values.
void storage_lay_out(Scope *scope, Storage *storage, DType dtype, Layout layout);
void submit_copy(Scope *scope, DType dtype, int rank, const int64_t *shape, const Placement *to, const Placement *from);
void copy_buffer(Scope *scope, Buffer *to, Buffer *from, DType dtype);
// Writes the values of a tensor that is not empty to `data`, in row-major order.
void copy_to_host(Scope *scope, Tensor *tensor, void *data);

// Lays convolution filters out channels-last for good, if nothing speaks against it.
void prefer_channels_last(Scope *scope, Tensor *filters);
