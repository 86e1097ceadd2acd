// The gradients of slices of one tensor. Each alone would be zeros as large as that tensor with one part written, and
// they would all be added up. Together, they are written into one tensor, and need no zeros if they cover it.
#pragma once

#include "core/autograd/node.h"

typedef struct {
    int64_t axis, start, stop, step;
    uint8_t order[MAX_RANK]; // the tensor's axes as they lie in memory, from the outermost
} Slice;

typedef struct {
    Slice slice;
    Tensor *grad; // a reference of its own
} SliceGradient;

// Of slices along one axis that do not overlap.
typedef struct {
    ARRAY(SliceGradient) parts;
    Spec whole;
    int64_t low, high; // all lie between these positions
} SliceGradients;

// Makes `view`, which is that slice of `x`, lead to it. The order is filled in here.
void track_slice(Scope *scope, Tensor *view, Tensor *x, Slice slice);
const Slice *slice_of_node(const Node *node); // null for any other node

bool slices_can_take(const SliceGradients *slices, const Slice *slice);
void slices_add(Scope *scope, SliceGradients *slices, const Node *node, Tensor *grad);
// The gradient of the whole tensor, or null if there are no parts. Leaves none.
Tensor *slices_join(Scope *scope, SliceGradients *slices);
void slices_free(SliceGradients *slices);
