#include "core/ops/window.h"

int spatial_dims(Scope *scope, Attrs attrs, const char *list, const Tensor *x) {
    int64_t dims = x->rank - 2;
    if (attr_given(attrs, "dims"))
        dims = attr_int(attrs, "dims");
    else if (list && attr_given(attrs, list) && attr_find(attrs, list)->count > 1)
        dims = attr_find(attrs, list)->count;
    const bool valid =
        REQUIRE(scope, dims >= 1 && dims <= MAX_SPATIAL, BK_ERROR_SHAPE,
                "input %s must be (N, C, spatial...), with 1 to %d spatial axes.", SHAPE_TEXT(x), MAX_SPATIAL);
    return valid ? (int)dims : 1;
}

Tensor *with_batch(Scope *scope, Tensor *x, int dims) {
    if (!REQUIRE(scope, x->rank == dims + 2 || x->rank == dims + 1, BK_ERROR_SHAPE,
                 "input %s has %d axes, but in %d-D it needs %d (N, C, spatial...), or %d without a batch.",
                 SHAPE_TEXT(x), x->rank, dims, dims + 2, dims + 1))
        return failed_tensor();
    return x->rank == dims + 2 ? x : unsqueeze(scope, x, 0);
}

Tensor *batched_like(Scope *scope, Tensor *y, const Tensor *x) {
    return scope->error || y->rank == x->rank ? y : drop_axes(scope, y, AXIS(0));
}

bool read_padding(Scope *scope, Attrs attrs, Geometry *geometry) {
    const Attr *padding = attr_find(attrs, "padding");
    const bool pairs = padding->count == 2 * geometry->dims;
    if (pairs) {
        for (ptrdiff_t axis = 0; axis < geometry->dims; axis++) {
            geometry->window.pad_before[axis] = padding->ints[2 * axis];
            geometry->pad_after[axis] = padding->ints[2 * axis + 1];
        }
    } else {
        attr_ints(scope, attrs, "padding", geometry->dims, geometry->window.pad_before);
        memcpy(geometry->pad_after, geometry->window.pad_before, sizeof geometry->pad_after);
    }
    return pairs;
}

bool check_geometry(Scope *scope, const Geometry *geometry) {
    const Window *window = &geometry->window;
    for (int axis = 0; axis < geometry->dims; axis++) {
        const int64_t bits = window->size[axis] | window->stride[axis] | window->dilation[axis] |
                             window->pad_before[axis] | geometry->pad_after[axis];
        if (!REQUIRE(scope, bits <= INT32_MAX, BK_ERROR_ARGUMENT,
                     "the size, stride, dilation and padding of spatial axis %d must be below 2^31.", axis))
            return false;
    }
    return !scope->error;
}

bool count_windows(Scope *scope, const Tensor *x, const Geometry *geometry, bool ceil_mode, int64_t *shape) {
    const Window *window = &geometry->window;
    if (!check_geometry(scope, geometry))
        return false;
    for (int axis = 0; axis < geometry->dims; axis++) {
        const int64_t extent = x->shape[axis + 2], stride = window->stride[axis], span = window_span(window, axis);
        const int64_t padded = extent + window->pad_before[axis] + geometry->pad_after[axis];
        const int64_t room = padded - span + (ceil_mode ? stride - 1 : 0);
        if (!REQUIRE(scope, room >= 0 && extent > 0, BK_ERROR_SHAPE,
                     "axis %d of input %s has %" PRId64 " elements with its padding, but the kernel spans %" PRId64
                     ". Use a larger input, more padding or a smaller kernel.",
                     axis + 2, SHAPE_TEXT(x), padded, span))
            return false;
        const int64_t count = room / stride + 1;
        const bool starts_in_padding = (count - 1) * stride >= extent + window->pad_before[axis];
        shape[axis + 2] = count - (ceil_mode && starts_in_padding);
    }
    return true;
}

const AttrSchema window_schema[] = {{"size", ATTR_INTS},
                                    {"stride", ATTR_INTS},
                                    {"dilation", ATTR_INTS},
                                    {"pad_before", ATTR_INTS},
                                    {"groups", ATTR_INT},
                                    {"shape", ATTR_INTS},
                                    {0}};

void call_windowed(Scope *scope, const Op *op, Tensors inputs, const Window *window, const int64_t *shape,
                   Tensor **outputs, int output_count) {
    const Attrs attrs = ATTRS(
        ints_attr("size", window->size, MAX_SPATIAL), ints_attr("stride", window->stride, MAX_SPATIAL),
        ints_attr("dilation", window->dilation, MAX_SPATIAL), ints_attr("pad_before", window->pad_before, MAX_SPATIAL),
        int_attr("groups", window->groups), ints_attr("shape", shape, inputs.items[0]->rank));
    call_op_outputs(scope, op, inputs, attrs, outputs, output_count);
}

Window window_of(const Call *call) {
    Window window = {.groups = attr_int(call->attrs, "groups")};
    memcpy(window.size, attr_find(call->attrs, "size")->ints, sizeof window.size);
    memcpy(window.stride, attr_find(call->attrs, "stride")->ints, sizeof window.stride);
    memcpy(window.dilation, attr_find(call->attrs, "dilation")->ints, sizeof window.dilation);
    memcpy(window.pad_before, attr_find(call->attrs, "pad_before")->ints, sizeof window.pad_before);
    return window;
}
