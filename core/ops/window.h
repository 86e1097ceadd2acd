// The geometry that convolution and pooling share.
#pragma once

#include "core/ops/common.h"

typedef struct {
    int dims; // spatial axes
    Window window;
    int64_t pad_after[MAX_SPATIAL];
} Geometry;

// Lets a public op take an input without a batch axis.
#define DIMS_ATTR                                                                                                      \
    { "dims", ATTR_INT, ATTR_OPTIONAL | ATTR_POSITIVE }

// The attribute "dims", else the length of the list `list` if that has several values, else what `x` has as a batch.
int spatial_dims(Scope *scope, Attrs attrs, const char *list, const Tensor *x);

// `x` as (N, C, spatial...). Fails the scope unless it has that rank or lacks only N.
Tensor *with_batch(Scope *scope, Tensor *x, int dims);
// Drops the batch axis of `y` if `x` had none.
Tensor *batched_like(Scope *scope, Tensor *y, const Tensor *x);

// The attribute "padding": one value, one for each axis, or a pair for each axis. True for pairs.
bool read_padding(Scope *scope, Attrs attrs, Geometry *geometry);

// From the first tap to the last, counting both.
static inline int64_t window_span(const Window *window, int axis) {
    return (window->size[axis] - 1) * window->dilation[axis] + 1;
}

// Fails the scope on sizes so large that the arithmetic on them could overflow.
bool check_geometry(Scope *scope, const Geometry *geometry);
// Writes the spatial extents of the result to `shape`. Fails the scope if no window fits.
bool count_windows(Scope *scope, const Tensor *x, const Geometry *geometry, bool ceil_mode, int64_t *shape);

#define CONV_ATTRS                                                                                                     \
    {"stride", ATTR_INTS, ATTR_POSITIVE, 1}, {"padding", ATTR_INTS, ATTR_NOT_NEGATIVE},                                \
        {"dilation", ATTR_INTS, ATTR_POSITIVE, 1}, {"groups", ATTR_INT, ATTR_POSITIVE, 1}, DIMS_ATTR

// For an op with those attributes, whose first inputs are x and the weight. Writes the first two extents of the result
// to `shape`, and gives x with a batch axis.
Tensor *read_conv_shapes(Scope *scope, const Call *call, bool transposed, Geometry *geometry, int64_t *shape);

// One of the three convolution jobs, with its gradients. A third input is a bias, and `shape` is that of the result.
Tensor *conv_direction(Scope *scope, JobKind kind, Tensors inputs, const Window *window, const int64_t *shape);

// The attributes of internal ops that run one windowed kernel: the window, and the shape of the result.
extern const AttrSchema window_schema[];
void call_windowed(Scope *scope, const Op *op, Tensors inputs, const Window *window, const int64_t *shape,
                   Tensor **outputs, int output_count);
Window window_of(const Call *call);
static inline const int64_t *result_shape_of(const Call *call) { return attr_find(call->attrs, "shape")->ints; }
