// Where a tensor's elements really lie.
#pragma once

#include "core/tensor/tensor.h"

// In elements of the buffer, to which the scope holds a reference. The buffer is null if the scope has failed.
typedef struct {
    Buffer *buffer;
    int64_t offset, strides[MAX_RANK];
} Placement;

Layout order_layout(Order order, int rank, const int64_t *shape);
// The layout in which a contiguous tensor of the same shape would be walked in the same order as this one.
Layout layout_of(const Tensor *tensor);
// Sets the tensor's offset and strides in a buffer with this layout. False if no strides describe it there.
bool place_in_layout(const Tensor *tensor, Layout layout, Placement *place);

// The lowest and the highest offset that `strides` reach over `shape`, which is not empty.
void stride_reach(int rank, const int64_t *shape, const int64_t *strides, int64_t *low, int64_t *high);
