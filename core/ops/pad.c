// Padding.
#include "core/ops/common.h"

static Tensor *crop(Scope *scope, Tensor *x, int axis, int64_t before, int64_t after) {
    if (before <= 0 && after <= 0)
        return x;
    return slice(scope, x, axis, MAX(before, 0), MAX(x->shape[axis] - MAX(after, 0), 0), 1);
}

static void run_border(Scope *scope, Call *call) {
    const int64_t *before = attr_find(call->attrs, "before")->ints, *after = attr_find(call->attrs, "after")->ints;
    Tensor *x = call->in[0];
    Spec result = spec_of(x);
    for (int axis = 0; axis < x->rank; axis++)
        result.shape[axis] += before[axis] + after[axis];
    Tensor *y = tensor_full(scope, &result, order_of(x), attr_float(call->attrs, "value")), *inner = y;
    for (int axis = 0; axis < result.rank; axis++)
        inner = crop(scope, inner, axis, before[axis], after[axis]);
    store_into(scope, inner, x);
    call->out[0] = y;
}

static void grad_border(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const int64_t *before = attr_find(call->attrs, "before")->ints, *after = attr_find(call->attrs, "after")->ints;
    grads[0] = dy[0];
    for (int axis = 0; axis < call->specs[0].rank; axis++)
        grads[0] = crop(scope, grads[0], axis, before[axis], after[axis]);
}

static const Op op_border = {.name = "border",
                             .inputs = "x",
                             .attrs = SCHEMA({"before", ATTR_INTS}, {"after", ATTR_INTS}, {"value", ATTR_FLOAT}),
                             .internal = true,
                             .run = run_border,
                             .grad = grad_border};

static Tensor *pad_constant(Scope *scope, Tensor *x, const int64_t *before, const int64_t *after, double value) {
    int64_t added_before[MAX_RANK] = {0}, added_after[MAX_RANK] = {0};
    const Spec given = spec_of(x);
    for (int axis = 0; axis < given.rank; axis++) {
        REQUIRE(scope, given.shape[axis] + MIN(before[axis], 0) + MIN(after[axis], 0) >= 0, BK_ERROR_SHAPE,
                "padding (%" PRId64 ", %" PRId64 ") crops more than axis %d of input %s holds.", before[axis],
                after[axis], axis, SHAPE_TEXT(&given));
        x = crop(scope, x, axis, -before[axis], -after[axis]);
        added_before[axis] = MAX(before[axis], 0);
        added_after[axis] = MAX(after[axis], 0);
    }
    return call_op(scope, &op_border, TENSORS(x),
                   ATTRS(ints_attr("before", added_before, MAX_RANK), ints_attr("after", added_after, MAX_RANK),
                         float_attr("value", value)));
}

static Tensor *pad_from_inside(Scope *scope, Tensor *x, int axis, int64_t before, int64_t after, PadMode mode) {
    static const ResampleMode modes[] = {
        [PAD_REFLECT] = RESAMPLE_REFLECT, [PAD_REPLICATE] = RESAMPLE_REPLICATE, [PAD_CIRCULAR] = RESAMPLE_CIRCULAR};
    if (mode == PAD_CIRCULAR) {
        x = crop(scope, x, axis, -before, -after);
        before = MAX(before, 0);
        after = MAX(after, 0);
    }
    const int64_t extent = x->shape[axis], length = extent + before + after;
    const int64_t most = mode == PAD_REFLECT ? extent - 1 : mode == PAD_CIRCULAR ? extent : INT64_MAX;
    REQUIRE(scope, extent > 0 && length > 0, BK_ERROR_SHAPE,
            "padding (%" PRId64 ", %" PRId64 ") leaves nothing of axis %d of input %s.", before, after, axis,
            SHAPE_TEXT(x));
    REQUIRE(scope, MAX(before, after) <= most, BK_ERROR_SHAPE,
            "padding (%" PRId64 ", %" PRId64 ") is too large: in this mode axis %d of input %s allows %" PRId64 ".",
            before, after, axis, SHAPE_TEXT(x), most);
    return resample_axis(scope, x, axis, length, (Resample){.mode = modes[mode], .pad_before = before});
}

Tensor *pad_axes(Scope *scope, Tensor *x, const int64_t *before, const int64_t *after, PadMode mode, double value) {
    if (scope->error) // x may then have more axes than the paddings
        return failed_tensor();
    if (mode == PAD_CONSTANT)
        return pad_constant(scope, x, before, after, value);
    Spec result = spec_of(x);
    for (int axis = 0; axis < result.rank; axis++)
        result.shape[axis] = MAX(result.shape[axis] + before[axis] + after[axis], 0);
    if (!check_shape(scope, result.dtype, result.rank, result.shape)) // before one axis takes all memory
        return failed_tensor();
    for (int axis = x->rank - 1; axis >= 0; axis--)
        if (before[axis] || after[axis])
            x = pad_from_inside(scope, x, axis, before[axis], after[axis], mode);
    return x;
}

static void run_pad(Scope *scope, Call *call) {
    const int64_t limit = INT64_MAX / 8;
    Tensor *x = call->in[0];
    const Attr *pad = attr_find(call->attrs, "pad");
    const PadMode mode = (PadMode)attr_int(call->attrs, "mode");
    const double value = attr_float(call->attrs, "value");
    if (!REQUIRE(scope, pad->count % 2 == 0 && pad->count <= 2 * x->rank, BK_ERROR_ARGUMENT,
                 "pad %s must hold a pair for each of the last axes of input %s.", LIST_TEXT(pad->ints, pad->count),
                 SHAPE_TEXT(x)) ||
        !REQUIRE(scope, mode == PAD_CONSTANT || value == 0, BK_ERROR_ARGUMENT, "only the constant mode takes a value."))
        return;
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < pad->count; i++) {
        if (!REQUIRE(scope, pad->ints[i] > -limit && pad->ints[i] < limit, BK_ERROR_SHAPE,
                     "padding %" PRId64 " is too large.", pad->ints[i]))
            return;
        (i % 2 ? after : before)[x->rank - 1 - i / 2] = pad->ints[i];
    }
    Tensor *y = pad_axes(scope, x, before, after, mode, value);
    call->out[0] = y == x ? clone_tensor(scope, x) : y;
}

static const Op op_pad = {
    .name = "pad",
    .summary = "Pads by (before, after) pairs, the last axis first. Negative amounts crop.",
    .inputs = "x",
    .attrs = SCHEMA({"pad", ATTR_INTS, ATTR_REQUIRED},
                    {"mode", ATTR_CHOICE, .choices = "constant|reflect|replicate|circular"}, {"value", ATTR_FLOAT}),
    .run = run_pad,
};

REGISTER_OPS(&op_pad)
