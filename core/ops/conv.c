// Convolution and its transpose, over three internal ops whose gradients are each other.
#include "core/ops/window.h"

static const Op op_forward, op_data_grad, op_weight_grad;

static Tensor *direction(Scope *scope, const Op *op, Tensors inputs, const Window *window, const int64_t *shape) {
    Tensor *result = NULL;
    call_windowed(scope, op, inputs, window, shape, &result, 1);
    return result;
}

Tensor *conv_direction(Scope *scope, JobKind kind, Tensors inputs, const Window *window, const int64_t *shape) {
    const Op *op = kind == JOB_CONV ? &op_forward : kind == JOB_CONV_DATA_GRAD ? &op_data_grad : &op_weight_grad;
    return direction(scope, op, inputs, window, shape);
}

static void run_direction(Scope *scope, Call *call) {
    const JobKind *kind = call->op->data;
    const Window window = window_of(call);
    call->out[0] = launch_conv(scope, *kind, call->in[0], call->in[1], call->in[2], &window, result_shape_of(call));
    for (int input = 0; input < 2; input++)
        if (call->wants_grad[1 - input])
            call->saved[input] = call->in[input];
}

static void grad_direction(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Window window = window_of(call);
    Tensor *a = call->saved[0], *b = call->saved[1], *g = dy[0];
    const int64_t *a_shape = call->specs[0].shape, *b_shape = call->specs[1].shape;
    if (call->wants_grad[2])
        grads[2] = RESHAPE(scope, sum_over(scope, g, all_axes(g->rank) & ~AXIS(1)), g->shape[1]);
    if (call->wants_grad[1])
        grads[1] = call->op == &op_forward     ? direction(scope, &op_weight_grad, TENSORS(g, a), &window, b_shape)
                   : call->op == &op_data_grad ? direction(scope, &op_weight_grad, TENSORS(a, g), &window, b_shape)
                                               : direction(scope, &op_data_grad, TENSORS(a, g), &window, b_shape);
    if (call->wants_grad[0])
        grads[0] = call->op == &op_forward     ? direction(scope, &op_data_grad, TENSORS(g, b), &window, a_shape)
                   : call->op == &op_data_grad ? direction(scope, &op_forward, TENSORS(g, b), &window, a_shape)
                                               : direction(scope, &op_forward, TENSORS(b, g), &window, a_shape);
}

#define DIRECTION(op, kind)                                                                                            \
    {                                                                                                                  \
        .name = op, .inputs = "a, b, bias?", .attrs = window_schema, .internal = true, .run = run_direction,           \
        .grad = grad_direction, .data = &(const JobKind) {                                                             \
            kind                                                                                                       \
        }                                                                                                              \
    }

static const Op op_forward = DIRECTION("conv_forward", JOB_CONV);
static const Op op_data_grad = DIRECTION("conv_data_grad", JOB_CONV_DATA_GRAD);
static const Op op_weight_grad = DIRECTION("conv_weight_grad", JOB_CONV_WEIGHT_GRAD);

Tensor *read_conv_shapes(Scope *scope, const Call *call, bool transposed, Geometry *geometry, int64_t *shape) {
    Tensor *x = call->in[0], *weight = call->in[1];
    const int dims = weight->rank - 2;
    const int64_t groups = attr_int(call->attrs, "groups");
    if (!REQUIRE(scope, dims >= 1 && (!attr_given(call->attrs, "dims") || attr_int(call->attrs, "dims") == dims),
                 BK_ERROR_SHAPE, "weight %s must have two axes of channels, and one for each spatial axis of input %s.",
                 SHAPE_TEXT(weight), SHAPE_TEXT(x)) ||
        !REQUIRE(scope, element_count(weight) > 0, BK_ERROR_SHAPE, "weight %s is empty.", SHAPE_TEXT(weight)) ||
        !REQUIRE(scope, weight->shape[0] % groups == 0, BK_ERROR_SHAPE,
                 "the first axis of weight %s is not a multiple of groups=%" PRId64 ".", SHAPE_TEXT(weight), groups))
        return failed_tensor();

    Tensor *batch = with_batch(scope, x, dims);
    const int64_t taken = transposed ? weight->shape[0] : weight->shape[1] * groups;
    REQUIRE(scope, batch->shape[1] == taken, BK_ERROR_SHAPE,
            "input %s has %" PRId64 " channels, but weight %s with groups=%" PRId64 " takes %" PRId64 ". %s.",
            SHAPE_TEXT(x), batch->shape[1], SHAPE_TEXT(weight), groups, taken,
            x->shape[x->rank - 1] == taken ? "Move the input's last axis in front of its spatial axes"
                                           : "Make in_channels match the input");
    shape[0] = batch->shape[0];
    shape[1] = transposed ? weight->shape[1] * groups : weight->shape[0];

    *geometry = (Geometry){.dims = dims, .window.groups = groups};
    memcpy(geometry->window.size, weight->shape + 2, dims * sizeof(int64_t));
    attr_ints(scope, call->attrs, "stride", dims, geometry->window.stride);
    attr_ints(scope, call->attrs, "dilation", dims, geometry->window.dilation);
    read_padding(scope, call->attrs, geometry);
    check_geometry(scope, geometry);
    return batch;
}

// Checks what both public ops share, and gives the input with a batch axis.
static Tensor *read_conv(Scope *scope, const Call *call, bool transposed, Geometry *geometry, int64_t *shape) {
    Tensor *x = call->in[0], *bias = call->in[2], *batch = read_conv_shapes(scope, call, transposed, geometry, shape);
    if (scope->error)
        return failed_tensor();
    require_vector(scope, x, bias, "bias", shape[1]);
    require_same_type(scope, x, call->in[1], "weight");
    require_same_type(scope, x, bias, "bias");
    return batch;
}

static void pad_to_same(Scope *scope, Geometry *geometry) {
    Window *window = &geometry->window;
    for (int axis = 0; axis < geometry->dims; axis++) {
        REQUIRE(scope, window->stride[axis] == 1, BK_ERROR_ARGUMENT, "'same' padding needs stride 1, but it is %s.",
                LIST_TEXT(window->stride, geometry->dims));
        REQUIRE(scope, !window->pad_before[axis] && !geometry->pad_after[axis], BK_ERROR_ARGUMENT,
                "give either same or padding, not both.");
        const int64_t total = window_span(window, axis) - 1;
        window->pad_before[axis] = total / 2;
        geometry->pad_after[axis] = total - total / 2;
    }
}

// The kernels pad only with zeros.
static Tensor *pad_first(Scope *scope, Tensor *x, PadMode mode, Geometry *geometry) {
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int axis = 0; axis < geometry->dims; axis++) {
        before[axis + 2] = geometry->window.pad_before[axis];
        after[axis + 2] = geometry->pad_after[axis];
        geometry->window.pad_before[axis] = geometry->pad_after[axis] = 0;
    }
    return pad_axes(scope, x, before, after, mode, 0);
}

// Gives each output channel a copy of its input channel, so that a depthwise kernel can take the layer.
static Tensor *repeat_channels(Scope *scope, Tensor *x, const Tensor *weight, Window *window) {
    const int64_t repeats = weight->shape[0] / window->groups;
    const int last = x->rank - 1;
    if (scope->error || weight->shape[1] > 1 || window->groups == 1 || repeats == 1 ||
        repeats > x->device->backend->most_repeats)
        return x;
    window->groups = weight->shape[0];
    return move_axis(scope, repeat_axis(scope, move_axis(scope, x, 1, last), last, repeats, true), last, 1);
}

static void run_conv(Scope *scope, Call *call) {
    Geometry geometry = {0};
    int64_t shape[MAX_RANK];
    Tensor *x = read_conv(scope, call, false, &geometry, shape);
    if (!scope->error && attr_int(call->attrs, "same"))
        pad_to_same(scope, &geometry);
    if (!count_windows(scope, x, &geometry, false, shape))
        return;
    const PadMode mode = (PadMode)attr_int(call->attrs, "padding_mode");
    if (mode != PAD_CONSTANT)
        x = pad_first(scope, x, mode, &geometry);
    x = repeat_channels(scope, x, call->in[1], &geometry.window);
    Tensor *y = direction(scope, &op_forward, TENSORS(x, call->in[1], call->in[2]), &geometry.window, shape);
    call->out[0] = batched_like(scope, y, call->in[0]);
}

static void run_conv_transpose(Scope *scope, Call *call) {
    Geometry geometry = {0};
    int64_t shape[MAX_RANK], extra[MAX_SPATIAL];
    Tensor *x = read_conv(scope, call, true, &geometry, shape);
    const Window *window = &geometry.window;
    const int dims = geometry.dims;
    const Attr *wanted = attr_given(call->attrs, "output_size") ? attr_find(call->attrs, "output_size") : NULL;
    if (!REQUIRE(scope, !wanted || wanted->count == dims || wanted->count == call->in[0]->rank, BK_ERROR_ARGUMENT,
                 "output_size has %d values, but needs %d or %d.", wanted->count, dims, call->in[0]->rank))
        return;
    attr_ints(scope, call->attrs, "output_padding", dims, extra);

    for (int axis = 0; axis < dims && !scope->error; axis++) {
        const int64_t extent = x->shape[axis + 2], choices = MAX(window->stride[axis], window->dilation[axis]);
        const int64_t least = (extent - 1) * window->stride[axis] + window_span(window, axis) -
                              window->pad_before[axis] - geometry.pad_after[axis];
        if (wanted)
            extra[axis] = wanted->ints[wanted->count - dims + axis] - least;
        REQUIRE(scope, !wanted || (extra[axis] >= 0 && extra[axis] < choices), BK_ERROR_SHAPE,
                "output_size %s is out of reach: axis %d of input %s gives from %" PRId64 " to %" PRId64 ".",
                LIST_TEXT(wanted->ints, wanted->count), axis + 2, SHAPE_TEXT(x), least, least + choices - 1);
        if (REQUIRE(scope, extra[axis] < choices, BK_ERROR_ARGUMENT,
                    "output_padding %" PRId64 " must be smaller than the stride or the dilation.", extra[axis]))
            shape[axis + 2] = least + extra[axis];
        REQUIRE(scope, extent > 0 && shape[axis + 2] > 0, BK_ERROR_SHAPE,
                "axis %d of input %s leaves no output. Use a larger input or less padding.", axis + 2, SHAPE_TEXT(x));
    }
    if (scope->error)
        return;
    Tensor *y = direction(scope, &op_data_grad, TENSORS(x, call->in[1], call->in[2]), window, shape);
    call->out[0] = batched_like(scope, y, call->in[0]);
}

static const Op op_conv = {
    .name = "conv",
    .summary = "Convolution in 1 to 6 dimensions, with a weight of shape (out, in / groups, taps...).",
    .inputs = "x, weight, bias?",
    .attrs = SCHEMA(CONV_ATTRS, {"same", ATTR_FLAG},
                    {"padding_mode", ATTR_CHOICE, .choices = "zeros|reflect|replicate|circular"}),
    .types = FLOAT_TYPES,
    .autocast = AUTOCAST_LOWER,
    .filters = 1,
    .run = run_conv,
};

static const Op op_conv_transpose = {
    .name = "conv_transpose",
    .summary = "Transposed convolution, with a weight of shape (in, out / groups, taps...).",
    .inputs = "x, weight, bias?",
    .attrs = SCHEMA(CONV_ATTRS, {"output_padding", ATTR_INTS, ATTR_NOT_NEGATIVE},
                    {"output_size", ATTR_INTS, ATTR_OPTIONAL | ATTR_NOT_NEGATIVE}),
    .types = FLOAT_TYPES,
    .autocast = AUTOCAST_LOWER,
    .filters = 1,
    .run = run_conv_transpose,
};

REGISTER_OPS(&op_conv, &op_conv_transpose)
