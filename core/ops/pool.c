// Pooling and unpooling.
#include "core/ops/window.h"

static const Op op_max_forward, op_max_grad;

// Where each maximum is in its channel, counted row-major over the spatial axes of `x_shape`.
static Tensor *tap_indices(Scope *scope, Tensor *taps, const Window *window, const int64_t *x_shape) {
    static const char text[] = "index, taps, position, inner, size, stride, dilation, pad, extent: "
                               "index * extent + position * stride - pad + fmod(taps / inner, size) * dilation";
    Tensor *index = integer(scope, 0);
    const int dims = taps->rank - 2;
    for (int axis = 0; axis < dims; axis++) {
        Tensor *position = positions_along(scope, taps->device, taps->rank, axis + 2, taps->shape[axis + 2]);
        Tensor *inner = integer(scope, shape_product(window->size + axis + 1, dims - axis - 1));
        index = formula_with(scope, text,
                             TENSORS(index, taps, position, inner, integer(scope, window->size[axis]),
                                     integer(scope, window->stride[axis]), integer(scope, window->dilation[axis]),
                                     integer(scope, window->pad_before[axis]), integer(scope, x_shape[axis + 2])),
                             OPTIONS(.compute = BK_I64));
    }
    return index;
}

static Tensor *gather_pixels(Scope *scope, Tensor *x, Tensor *indices) {
    Tensor *values = gather_along(scope, merge_from(scope, x, 2), 2, merge_from(scope, indices, 2));
    return reshape(scope, values, indices->rank, indices->shape);
}

static void run_max_forward(Scope *scope, Call *call) {
    const Window window = window_of(call);
    const bool with_taps = call->wants_grad[0] || call->output_count > 1;
    Tensor *taps = NULL;
    call->out[0] = launch_max_pool(scope, call->in[0], &window, result_shape_of(call), with_taps ? &taps : NULL);
    if (call->wants_grad[0])
        call->saved[0] = taps;
    if (call->output_count > 1 && !scope->error)
        call->out[1] = tap_indices(scope, taps, &window, call->in[0]->shape);
}

static void grad_max_forward(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Window window = window_of(call);
    call_windowed(scope, &op_max_grad, TENSORS(dy[0], call->saved[0]), &window, call->specs[0].shape, grads, 1);
}

static void run_max_grad(Scope *scope, Call *call) {
    const Window window = window_of(call);
    call->out[0] = launch_max_pool_grad(scope, call->in[0], call->in[1], &window, result_shape_of(call));
    if (call->wants_grad[0])
        call->saved[0] = call->in[1];
}

static void grad_max_grad(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Window window = window_of(call);
    grads[0] = gather_pixels(scope, dy[0], tap_indices(scope, call->saved[0], &window, dy[0]->shape));
}

static const Op op_max_forward = {.name = "max_pool_forward",
                                  .inputs = "x",
                                  .outputs = "y, indices?",
                                  .attrs = window_schema,
                                  .internal = true,
                                  .run = run_max_forward,
                                  .grad = grad_max_forward};
static const Op op_max_grad = {.name = "max_pool_grad",
                               .inputs = "dy, taps",
                               .attrs = window_schema,
                               .internal = true,
                               .run = run_max_grad,
                               .grad = grad_max_grad};

// Gives the input with a batch axis.
static Tensor *read_pool(Scope *scope, const Call *call, bool dilated, Geometry *geometry) {
    const int dims = spatial_dims(scope, call->attrs, "kernel_size", call->in[0]);
    *geometry = (Geometry){.dims = dims, .window.groups = 1};
    Window *window = &geometry->window;
    attr_ints(scope, call->attrs, "kernel_size", dims, window->size);
    attr_ints(scope, call->attrs, attr_given(call->attrs, "stride") ? "stride" : "kernel_size", dims, window->stride);
    for (int axis = 0; axis < dims; axis++)
        window->dilation[axis] = 1;
    if (dilated)
        attr_ints(scope, call->attrs, "dilation", dims, window->dilation);
    const bool pairs = read_padding(scope, call->attrs, geometry);
    check_geometry(scope, geometry);
    for (int axis = 0; axis < dims && !scope->error; axis++) {
        const int64_t padding = MAX(window->pad_before[axis], geometry->pad_after[axis]);
        const int64_t most = pairs ? window_span(window, axis) - 1 : window->size[axis] / 2;
        REQUIRE(scope, padding <= most, BK_ERROR_ARGUMENT,
                "padding %" PRId64 " is too large for kernel_size %" PRId64 ", which allows at most %" PRId64 ".",
                padding, window->size[axis], most);
    }
    return with_batch(scope, call->in[0], dims);
}

static void give_batched_like_input(Scope *scope, Call *call) {
    for (int output = 0; output < call->output_count; output++)
        call->out[output] = batched_like(scope, call->out[output], call->in[0]);
}

static void run_max_pool(Scope *scope, Call *call) {
    Geometry geometry;
    Tensor *x = read_pool(scope, call, true, &geometry);
    Spec result = spec_of(x);
    if (!count_windows(scope, x, &geometry, attr_int(call->attrs, "ceil_mode"), result.shape))
        return;
    call_windowed(scope, &op_max_forward, TENSORS(x), &geometry.window, result.shape, call->out, call->output_count);
    give_batched_like_input(scope, call);
}

static Tensor *spatial_mean(Scope *scope, Tensor *x) {
    return formula_with(scope, "x: mean(x)", TENSORS(x), OPTIONS(.axes = all_axes(x->rank) & ~all_axes(2)));
}

static void run_avg_pool(Scope *scope, Call *call) {
    Geometry geometry;
    Tensor *x = read_pool(scope, call, false, &geometry), *y = x;
    const Window *window = &geometry.window;
    Spec result = spec_of(x);
    const bool overridden = attr_given(call->attrs, "divisor_override");
    const int64_t divisor = attr_int(call->attrs, "divisor_override");
    if (!REQUIRE(scope, !overridden || divisor != 0, BK_ERROR_ARGUMENT, "divisor_override is 0.") ||
        !count_windows(scope, x, &geometry, attr_int(call->attrs, "ceil_mode"), result.shape))
        return;
    const ResampleMode mode = overridden                                   ? RESAMPLE_SUM
                              : attr_int(call->attrs, "count_include_pad") ? RESAMPLE_AVERAGE_PADDED
                                                                           : RESAMPLE_AVERAGE;
    if (overridden) // a sum may be too large for a half type
        y = cast(scope, x, dtype_lane(x->dtype));
    for (int axis = 0; axis < geometry.dims; axis++)
        y = resample_axis(scope, y, axis + 2, result.shape[axis + 2],
                          (Resample){.mode = mode,
                                     .size = window->size[axis],
                                     .stride = window->stride[axis],
                                     .dilation = 1,
                                     .pad_before = window->pad_before[axis],
                                     .pad_after = geometry.pad_after[axis]});
    if (overridden)
        y = formula_with(scope, "x, divisor: x / divisor", TENSORS(y, integer(scope, divisor)),
                         OPTIONS(.dtypes = {x->dtype}));
    call->out[0] = batched_like(scope, y, call->in[0]);
}

// Gives the input with a batch axis.
static Tensor *read_adaptive(Scope *scope, const Call *call, Spec *result) {
    const int dims = spatial_dims(scope, call->attrs, "output_size", call->in[0]);
    Tensor *x = with_batch(scope, call->in[0], dims);
    *result = spec_of(x);
    attr_ints(scope, call->attrs, "output_size", dims, result->shape + 2);
    for (int axis = 2; axis < x->rank; axis++) {
        if (result->shape[axis] == -1)
            result->shape[axis] = x->shape[axis];
        REQUIRE(scope, result->shape[axis] > 0 && x->shape[axis] > 0, BK_ERROR_SHAPE,
                "cannot pool axis %d of input %s to %" PRId64 " elements.", axis, SHAPE_TEXT(x), result->shape[axis]);
    }
    check_shape(scope, result->dtype, result->rank, result->shape);
    return x;
}

static void run_adaptive_avg_pool(Scope *scope, Call *call) {
    Spec result;
    Tensor *x = read_adaptive(scope, call, &result), *y = x;
    if (scope->error)
        return;
    if (shape_product(result.shape + 2, x->rank - 2) == 1)
        y = spatial_mean(scope, x);
    else
        for (int axis = 2; axis < x->rank; axis++)
            if (result.shape[axis] != x->shape[axis])
                y = resample_axis(scope, y, axis, result.shape[axis], (Resample){.mode = RESAMPLE_ADAPTIVE});
    call->out[0] = batched_like(scope, y == x ? clone_tensor(scope, x) : y, call->in[0]);
}

// The elements of `count` adaptive windows, one window after the other, each filled to `size` with its last.
static Tensor *window_elements(Scope *scope, Device *device, int64_t extent, int64_t count, int64_t size) {
    return FORMULA(scope,
                   "i, extent, count, size: window = i / size; "
                   "minimum(window * extent / count + fmod(i, size), ((window + 1) * extent - 1) / count)",
                   positions_along(scope, device, 1, 0, count * size), integer(scope, extent), integer(scope, count),
                   integer(scope, size));
}

// Uneven windows are first copied out at one size, which makes this a plain max pool.
static void run_adaptive_max_pool(Scope *scope, Call *call) {
    Spec result;
    Tensor *x = read_adaptive(scope, call, &result), *even = x, *sources = NULL;
    if (scope->error)
        return;
    Window window = {.groups = 1};
    for (int axis = 2; axis < x->rank; axis++) {
        const int64_t extent = x->shape[axis], count = result.shape[axis];
        const int64_t size = extent / count + (extent % count ? 2 : 0);
        window.size[axis - 2] = window.stride[axis - 2] = size;
        window.dilation[axis - 2] = 1;
        if (extent % count == 0)
            continue;
        Tensor *elements = window_elements(scope, x->device, extent, count, size);
        even = select_along(scope, even, axis, elements);
        if (call->output_count > 1) {
            if (!sources)
                sources = FORMULA(scope, "i: i", positions(scope, x->device, x->rank - 2, x->shape + 2));
            sources = select_along(scope, sources, axis - 2, elements);
        }
    }
    call_windowed(scope, &op_max_forward, TENSORS(even), &window, result.shape, call->out, call->output_count);
    if (sources)
        call->out[1] = gather_pixels(scope, expand(scope, sources, even->rank, even->shape), call->out[1]);
    give_batched_like_input(scope, call);
}

static void run_max_unpool(Scope *scope, Call *call) {
    Geometry geometry;
    Tensor *x = read_pool(scope, call, false, &geometry), *indices = call->in[1];
    const Window *window = &geometry.window;
    const Attr *wanted = attr_given(call->attrs, "output_size") ? attr_find(call->attrs, "output_size") : NULL;
    if (!REQUIRE(scope, has_shape(indices, call->in[0]->rank, call->in[0]->shape), BK_ERROR_SHAPE,
                 "indices %s must have the shape of input %s.", SHAPE_TEXT(indices), SHAPE_TEXT(call->in[0])) ||
        !require_indices(scope, indices, "indices") ||
        !REQUIRE(scope, !wanted || (wanted->count >= geometry.dims && wanted->count <= x->rank), BK_ERROR_ARGUMENT,
                 "output_size has %d values, but needs %d or %d.", wanted->count, geometry.dims, x->rank))
        return;
    Spec result = spec_of(x);
    for (int axis = 0; axis < geometry.dims; axis++) {
        const int64_t stride = window->stride[axis];
        const int64_t usual = (x->shape[axis + 2] - 1) * stride + window->size[axis] - window->pad_before[axis] -
                              geometry.pad_after[axis];
        const int64_t extent = wanted ? wanted->ints[wanted->count - geometry.dims + axis] : usual;
        REQUIRE(scope, extent > usual - stride && extent < usual + stride, BK_ERROR_SHAPE,
                "output_size %" PRId64 " is a stride or more from the %" PRId64 " that axis %d of input %s gives.",
                extent, usual, axis + 2, SHAPE_TEXT(x));
        result.shape[axis + 2] = extent;
    }
    Tensor *zeros = merge_from(scope, broadcast_zeros(scope, &result), 2);
    indices = merge_from(scope, with_batch(scope, indices, geometry.dims), 2);
    Tensor *y = scatter_along(scope, zeros, 2, indices, merge_from(scope, x, 2), SCATTER_REPLACE);
    call->out[0] = batched_like(scope, reshape(scope, y, result.rank, result.shape), call->in[0]);
}

#define POOL_ATTRS                                                                                                     \
    {"kernel_size", ATTR_INTS, ATTR_REQUIRED | ATTR_POSITIVE}, {"stride", ATTR_INTS, ATTR_OPTIONAL | ATTR_POSITIVE},   \
        {"padding", ATTR_INTS, ATTR_NOT_NEGATIVE}, DIMS_ATTR

static const AttrSchema adaptive_schema[] = {{"output_size", ATTR_INTS, ATTR_REQUIRED}, DIMS_ATTR, {0}};

static const Op pool_ops[] = {
    {.name = "max_pool",
     .summary = "The largest element of each window, and its position in its channel.",
     .inputs = "x",
     .outputs = "y, indices?",
     .attrs = SCHEMA(POOL_ATTRS, {"dilation", ATTR_INTS, ATTR_POSITIVE, 1}, {"ceil_mode", ATTR_FLAG}),
     .types = FLOAT_TYPES,
     .run = run_max_pool},
    {.name = "max_pool_bytes",
     .inputs = "x",
     .outputs = "y, indices?",
     .attrs = SCHEMA(POOL_ATTRS, {"dilation", ATTR_INTS, ATTR_POSITIVE, 1}, {"ceil_mode", ATTR_FLAG}),
     .internal = true,
     .run = run_max_pool},
    {.name = "avg_pool",
     .summary = "The mean of each window.",
     .inputs = "x",
     .attrs = SCHEMA(POOL_ATTRS, {"ceil_mode", ATTR_FLAG}, {"count_include_pad", ATTR_FLAG, .fallback = 1},
                     {"divisor_override", ATTR_INT, ATTR_OPTIONAL}),
     .types = FLOAT_TYPES,
     .run = run_avg_pool},
    {.name = "adaptive_avg_pool",
     .summary = "Average pooling to a given size, in which -1 keeps an axis as it is.",
     .inputs = "x",
     .attrs = adaptive_schema,
     .types = FLOAT_TYPES,
     .run = run_adaptive_avg_pool},
    {.name = "adaptive_max_pool",
     .summary = "Max pooling to a given size, in which -1 keeps an axis as it is.",
     .inputs = "x",
     .outputs = "y, indices?",
     .attrs = adaptive_schema,
     .types = FLOAT_TYPES,
     .run = run_adaptive_max_pool},
    {.name = "max_unpool",
     .summary = "Puts each element back where max_pool found it, among zeros.",
     .inputs = "x, indices",
     .attrs = SCHEMA(POOL_ATTRS, {"output_size", ATTR_INTS, ATTR_OPTIONAL | ATTR_NOT_NEGATIVE}),
     .types = FLOAT_TYPES,
     .run = run_max_unpool},
};
REGISTER_OP_TABLE(pool_ops)
