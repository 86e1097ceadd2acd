// Where a tensor's elements really lie, and moving them when a kernel needs them otherwise.
#pragma once

#include "core/tensor/tensor.h"

// In elements of the buffer, to which the scope holds a reference. The buffer is null if the scope has failed.
typedef struct {
    Buffer *buffer;
    int64_t offset, strides[MAX_RANK];
} Placement;

// Pending during a capture. Null if the scope fails.
Buffer *buffer_in_scope(Scope *scope, Device *device, size_t bytes, Layout layout);

Layout order_layout(Order order, int rank, const int64_t *shape);
// The layout in which a contiguous tensor of the same shape would be walked in the same order as this one.
Layout layout_of(const Tensor *tensor);

Placement place_for_reading(Scope *scope, Tensor *tensor);
// Counts the write. With `replaces`, no element's old value matters.
Placement place_for_writing(Scope *scope, Tensor *tensor, bool replaces);
Placement place_row_major_for_writing(Scope *scope, Tensor *tensor);
// For reading: the tensor itself if it lies densely in that order, else a copy.
Placement place_dense(Scope *scope, Tensor *tensor, Order order);
// A dense copy in `layout`.
Placement place_copy(Scope *scope, Tensor *tensor, Layout layout);

// The lowest and the highest offset that `strides` reach over `shape`, which is not empty.
void stride_reach(int rank, const int64_t *shape, const int64_t *strides, int64_t *low, int64_t *high);

// Gives the storage a buffer with another layout, and the same values.
void storage_lay_out(Scope *scope, Storage *storage, DType dtype, Layout layout);
void submit_copy(Scope *scope, DType dtype, int rank, const int64_t *shape, const Placement *to, const Placement *from);
void copy_buffer(Scope *scope, Buffer *to, Buffer *from, DType dtype);
// Writes the values of a tensor that is not empty to `data`, in row-major order.
void copy_to_host(Scope *scope, Tensor *tensor, void *data);

// Lays convolution filters out channels-last for good, if nothing speaks against it.
void prefer_channels_last(Scope *scope, Tensor *filters);
