// Ops over all of a model's parameters or gradients at once.
#include "core/ops/common.h"

static Tensor **tensor_list(Scope *scope, size_t count) {
    return (Tensor **)scope_allocate(scope, count, sizeof(Tensor *));
}

static bool require_all_floating(Scope *scope, Tensors tensors) {
    for (int i = 0; i < tensors.count; i++)
        REQUIRE(scope, dtype_is_float(tensors.items[i]->dtype), BK_ERROR_TYPE, "tensor %d is %s, not a floating type.",
                i, dtype_name(tensors.items[i]->dtype));
    return !scope->error;
}

// Changes each tensor in place by a formula of it and `operand`.
static void update_each(Scope *scope, const char *text, Tensors tensors, Tensor *operand) {
    Tensor **inputs = tensor_list(scope, 2 * (size_t)tensors.count);
    if (!inputs)
        return;
    for (ptrdiff_t i = 0; i < tensors.count; i++) {
        inputs[2 * i] = tensors.items[i];
        inputs[2 * i + 1] = operand;
    }
    formula_each(scope, text, tensors.count, inputs, tensors.items);
}

// One launch for each tensor, into one vector of partial results.
static Tensor *total_norm(Scope *scope, const Call *call) {
    const double p = attr_float(call->attrs, "norm_type");
    const Tensors tensors = inputs_of(call);
    if (!require_all_floating(scope, tensors) ||
        !REQUIRE(scope, p > 0, BK_ERROR_ARGUMENT, "norm_type is %g, but must be positive.", p))
        return failed_tensor();
    const DType dtype = promoted_type(tensors), lane = dtype_lane(dtype);
    const char *part = p == 2 ? "x, p: sum(x * x)" : isinf(p) ? "x, p: max(abs(x))" : "x, p: sum(pow(abs(x), p))";
    Tensor *power = number(scope, p);
    Tensor *parts = tensor_full(scope, &(Spec){lane, 1, {tensors.count}, tensors.items[0]->device}, ROW_MAJOR, 0);
    for (int i = 0; i < tensors.count; i++) {
        Tensor *x = tensors.items[i], *slot = drop_axes(scope, slice(scope, parts, 0, i, i + 1, 1), AXIS(0));
        if (element_count(x) > 0)
            formula_with(scope, part, TENSORS(x, power),
                         OPTIONS(.compute = lane, .axes = all_axes(x->rank), .into = {slot}));
    }
    Tensor *total = formula_with(scope, isinf(p) ? "x: max(x)" : "x: sum(x)", TENSORS(parts), OPTIONS(.axes = AXIS(0)));
    const char *root = p == 2 ? "x, p: sqrt(x)" : isinf(p) ? "x, p: x" : "x, p: pow(x, 1 / p)";
    return formula_with(scope, root, TENSORS(drop_axes(scope, total, AXIS(0)), power), OPTIONS(.dtypes = {dtype}));
}

static void run_total_norm(Scope *scope, Call *call) { call->out[0] = total_norm(scope, call); }

static void run_clip_grad_norm(Scope *scope, Call *call) {
    call->out[0] = total_norm(scope, call);
    Tensor *scale = FORMULA(scope, "norm, most: minimum(most / (norm + 1e-6), 1)", call->out[0],
                            float_input(scope, call, "max_norm"));
    update_each(scope, "x, scale: x * scale", inputs_of(call), scale);
}

static void run_clip_grad_value(Scope *scope, Call *call) {
    if (require_all_floating(scope, inputs_of(call)))
        update_each(scope, "x, most: clip(x, -most, most)", inputs_of(call), float_input(scope, call, "clip_value"));
}

static void run_to_vector(Scope *scope, Call *call) {
    Tensor **parts = tensor_list(scope, call->input_count);
    if (!parts)
        return;
    for (int i = 0; i < call->input_count; i++)
        parts[i] = merge_from(scope, call->in[i], 0);
    call->out[0] = concatenate(scope, (Tensors){parts, call->input_count}, 0);
}

static void run_from_vector(Scope *scope, Call *call) {
    Tensor *vector = detach(scope, call->in[0]);
    const Tensors targets = {call->in + 1, call->input_count - 1};
    Tensor **parts = tensor_list(scope, targets.count);
    int64_t length = 0;
    for (int i = 0; i < targets.count; i++)
        length += element_count(targets.items[i]);
    if (!REQUIRE(scope, has_shape(vector, 1, &length), BK_ERROR_SHAPE,
                 "the vector has shape %s, but the tensors hold %" PRId64 " elements.", SHAPE_TEXT(vector), length))
        return;
    int64_t start = 0;
    for (int i = 0; i < targets.count; i++) {
        const Tensor *target = targets.items[i];
        Tensor *part = slice(scope, vector, 0, start, start + element_count(target), 1);
        parts[i] = reshape(scope, part, target->rank, target->shape);
        start += element_count(target);
    }
    formula_each(scope, "x: x", targets.count, parts, targets.items);
}

#define NORM_TYPE_ATTR                                                                                                 \
    { "norm_type", ATTR_FLOAT, .fallback = 2 }

static const Op many_ops[] = {
    {.name = "total_norm",
     .summary = "The norm of many tensors as one vector, with no gradient.",
     .inputs = "tensors...",
     .attrs = SCHEMA(NORM_TYPE_ATTR),
     .types = FLOAT_TYPES,
     .run = run_total_norm},
    {.name = "clip_grad_norm",
     .summary = "Scales gradients in place to a total norm of at most max_norm, and gives the norm that they had.",
     .inputs = "grads...",
     .attrs = SCHEMA({"max_norm", ATTR_FLOAT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, NORM_TYPE_ATTR),
     .types = FLOAT_TYPES,
     .run = run_clip_grad_norm},
    {.name = "clip_grad_value",
     .summary = "Limits gradients in place to within clip_value of zero.",
     .inputs = "grads...",
     .outputs = "",
     .attrs = SCHEMA({"clip_value", ATTR_FLOAT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}),
     .types = FLOAT_TYPES,
     .run = run_clip_grad_value},
    {.name = "parameters_to_vector",
     .summary = "The elements of many tensors as one vector.",
     .inputs = "tensors...",
     .run = run_to_vector},
    {.name = "vector_to_parameters",
     .summary = "Copies a vector back into many tensors.",
     .inputs = "vector, tensors...",
     .outputs = "",
     .run = run_from_vector},
};
REGISTER_OP_TABLE(many_ops)
