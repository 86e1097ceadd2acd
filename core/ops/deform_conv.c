// Deformable convolution: each tap is sampled where its offset says, and a pointwise convolution sums the samples.
// They take many times the input's memory, so the gradient samples again instead of keeping them.
#include "core/ops/sample.h"
#include "core/ops/window.h"

enum { X, POINTS, SCALES, WEIGHT, BIAS };

static const Sampling bilinear = {SAMPLE_LINEAR};

static Window pointwise_window(const Call *call) {
    return (Window){.size = {1}, .stride = {1}, .dilation = {1}, .groups = attr_int(call->attrs, "groups")};
}

static void run_sampled_conv(Scope *scope, Call *call) {
    Tensor *const *in = call->in;
    const Window window = pointwise_window(call);
    Tensor *samples = sample(scope, (SampleInputs){in[X], in[POINTS], in[SCALES]}, bilinear);
    call->out[0] = conv_direction(scope, JOB_CONV, TENSORS(samples, in[WEIGHT], in[BIAS]), &window,
                                  (int64_t[]){samples->shape[0], in[WEIGHT]->shape[0], samples->shape[2]});
    for (int i = X; i <= WEIGHT; i++)
        call->saved[i] = in[i];
}

static Tensor *weight_gradient(Scope *outer, const Call *call, SampleInputs inputs, Tensor *dy) {
    Scope scope; // frees the samples before their gradient is made
    scope_nest(&scope, outer);
    const Window window = pointwise_window(call);
    Tensor *gradient = conv_direction(&scope, JOB_CONV_WEIGHT_GRAD, TENSORS(dy, sample(&scope, inputs, bilinear)),
                                      &window, call->specs[WEIGHT].shape);
    gradient = scope.error ? NULL : scope_own(outer, retain(gradient));
    return scope_check(outer, scope_close(&scope)) ? gradient : failed_tensor();
}

static void grad_sampled_conv(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const SampleInputs inputs = {call->saved[X], call->saved[POINTS], call->saved[SCALES]};
    const Window window = pointwise_window(call);
    const bool *wants = call->wants_grad;
    if (wants[BIAS])
        grads[BIAS] = RESHAPE(scope, sum_over(scope, dy[0], AXIS(0) | AXIS(2)), dy[0]->shape[1]);
    if (wants[WEIGHT])
        grads[WEIGHT] = weight_gradient(scope, call, inputs, dy[0]);
    if (!wants[X] && !wants[POINTS] && !wants[SCALES])
        return;
    const int64_t shape[] = {dy[0]->shape[0], call->specs[WEIGHT].shape[1] * window.groups, dy[0]->shape[2]};
    Tensor *dsamples = conv_direction(scope, JOB_CONV_DATA_GRAD, TENSORS(dy[0], call->saved[WEIGHT]), &window, shape);
    sample_gradients(scope, inputs, &call->specs[X], bilinear, dsamples, wants, grads);
}

static const Op op_sampled_conv = {.name = "sampled_conv",
                                   .inputs = "x, points, scales?, weight, bias?",
                                   .attrs = SCHEMA({"groups", ATTR_INT}),
                                   .internal = true,
                                   .run = run_sampled_conv,
                                   .grad = grad_sampled_conv};

// Where the taps of a plain convolution lie, as (positions, 1, 1, taps * 2).
static Tensor *tap_positions(Scope *scope, const Window *window, const int64_t *counts, const Tensor *x) {
    const Spec spec = {dtype_lane(x->dtype), 5, {counts[0], counts[1], window->size[0], window->size[1], 2}, x->device};
    Tensor *all = tensor_new(scope, &spec, ROW_MAJOR);
    for (int axis = 0; axis < 2; axis++)
        store_into(scope, slice(scope, all, 4, axis, axis + 1, 1),
                   formula_with(scope, "i, tap, stride, dilation, padding: i * stride + tap * dilation - padding",
                                TENSORS(positions_along(scope, x->device, 5, axis, counts[axis]),
                                        positions_along(scope, x->device, 5, 2 + axis, window->size[axis]),
                                        integer(scope, window->stride[axis]), integer(scope, window->dilation[axis]),
                                        integer(scope, window->pad_before[axis])),
                                OPTIONS(.compute = spec.dtype)));
    return RESHAPE(scope, all, counts[0] * counts[1], 1, 1, window->size[0] * window->size[1] * 2);
}

// From (N, groups * rest, H, W) to (N, H * W, groups, repeats, rest).
static Tensor *by_position(Scope *scope, Tensor *x, int64_t groups, int64_t repeats) {
    const int64_t count = x->shape[2] * x->shape[3], rest = x->shape[1] / groups;
    x = permute(scope, RESHAPE(scope, x, x->shape[0], groups, 1, rest, count), (int64_t[]){0, 4, 1, 2, 3});
    return expand(scope, x, 5, (int64_t[]){-1, -1, -1, repeats, -1});
}

// Gives the number of offset groups.
static int64_t check_offsets(Scope *scope, const Call *call, const int64_t *shape, int64_t taps) {
    const Tensor *x = call->in[0], *offset = call->in[1], *mask = call->in[4];
    const int64_t groups = offset->rank == 4 ? MAX(offset->shape[1] / (2 * taps), 1) : 1;
    REQUIRE(scope,
            has_shape(offset, 4, (int64_t[]){shape[0], groups * 2 * taps, shape[2], shape[3]}) &&
                x->shape[1] % groups == 0,
            BK_ERROR_SHAPE,
            "offset has shape %s, but must be [%" PRId64 ", %" PRId64 " * groups, %" PRId64 ", %" PRId64
            "], where the groups divide the channels of input %s.",
            SHAPE_TEXT(offset), shape[0], 2 * taps, shape[2], shape[3], SHAPE_TEXT(x));
    REQUIRE(scope, !mask || has_shape(mask, 4, (int64_t[]){shape[0], groups * taps, shape[2], shape[3]}),
            BK_ERROR_SHAPE, "mask %s must have the shape of offset %s, with half its channels.", SHAPE_TEXT(mask),
            SHAPE_TEXT(offset));
    return groups;
}

static bool is_under_autocast(const Scope *scope, const Tensor *x) {
    return scope->context->modes[x->device->backend->is_gpu ? BK_MODE_AUTOCAST_CUDA : BK_MODE_AUTOCAST_CPU];
}

static void run_deform_conv(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *offset = call->in[1], *weight = call->in[2], *bias = call->in[3], *mask = call->in[4];
    if (!REQUIRE(scope, x->rank == 4 && weight->rank == 4 && element_count(weight) > 0, BK_ERROR_SHAPE,
                 "input %s must be (N, C, H, W), and weight %s (out, C / groups, height, width).", SHAPE_TEXT(x),
                 SHAPE_TEXT(weight)))
        return;
    const int64_t channels = x->shape[1], groups = channels / weight->shape[1], outputs = weight->shape[0];
    Geometry geometry = {2, {.size = {weight->shape[2], weight->shape[3]}}};
    int64_t shape[] = {x->shape[0], outputs, 1, 1};
    attr_ints(scope, call->attrs, "stride", 2, geometry.window.stride);
    attr_ints(scope, call->attrs, "dilation", 2, geometry.window.dilation);
    read_padding(scope, call->attrs, &geometry);
    if (!REQUIRE(scope, groups > 0 && groups * weight->shape[1] == channels && outputs % groups == 0, BK_ERROR_SHAPE,
                 "no number of groups fits weight %s to the channels of input %s.", SHAPE_TEXT(weight),
                 SHAPE_TEXT(x)) ||
        !count_windows(scope, x, &geometry, false, shape))
        return;
    const int64_t taps = weight->shape[2] * weight->shape[3], offset_groups = check_offsets(scope, call, shape, taps);
    if (is_under_autocast(scope, x)) { // as in torchvision, the result keeps the input's type
        weight = cast(scope, weight, x->dtype);
        bias = bias ? cast(scope, bias, x->dtype) : NULL;
    }
    if (!require_vector(scope, x, bias, "bias", outputs) || !require_same_type(scope, x, weight, "weight") ||
        !require_same_type(scope, x, bias, "bias"))
        return;

    // The channels are cut into parts, each of which lies within one group of either kind.
    int64_t parts = offset_groups;
    while (parts % groups)
        parts += offset_groups;
    const int64_t count = shape[2] * shape[3], repeats = parts / offset_groups;
    const DType lane = dtype_lane(x->dtype);
    Tensor *points = formula_with(scope, "offset, start: start + offset",
                                  TENSORS(by_position(scope, offset, offset_groups, repeats),
                                          tap_positions(scope, &geometry.window, shape + 2, x)),
                                  OPTIONS(.compute = lane));
    points = RESHAPE(scope, points, shape[0], count, parts, taps, 2);
    if (mask)
        mask = RESHAPE(scope, contiguous(scope, by_position(scope, cast(scope, mask, lane), offset_groups, repeats)),
                       shape[0], count, parts, taps);
    weight = transpose(scope, RESHAPE(scope, weight, outputs, parts / groups, channels / parts, taps), 2, 3);
    weight = RESHAPE(scope, weight, outputs, channels / groups * taps, 1);
    Tensor *y =
        call_op(scope, &op_sampled_conv, TENSORS(x, points, mask, weight, bias), ATTRS(int_attr("groups", groups)));
    call->out[0] = reshape(scope, y, 4, shape);
}

static const Op op_deform_conv = {
    .name = "deform_conv",
    .summary = "A 2-D convolution whose taps are moved by offsets (down, across) and scaled by a mask.",
    .inputs = "x, offset, weight, bias?, mask?",
    .attrs = SCHEMA({"stride", ATTR_INTS, ATTR_POSITIVE, 1}, {"padding", ATTR_INTS, ATTR_NOT_NEGATIVE},
                    {"dilation", ATTR_INTS, ATTR_POSITIVE, 1}),
    .types = FLOAT_TYPES,
    .run = run_deform_conv,
};

REGISTER_OPS(&op_deform_conv)
