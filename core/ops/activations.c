// Activations. A branch that is not taken gets a harmless argument, or its gradient would be 0 * inf.
#include <math.h>

#include "core/ops/common.h"

static void run_gelu(Scope *scope, Call *call) {
    static const char *const texts[] = {"x: 0.5 * x * (1 + erf(x * 0.7071067811865476))",
                                        "x: x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))"};
    call->out[0] = FORMULA(scope, texts[attr_int(call->attrs, "approximate")], call->in[0]);
}

static void run_hardtanh(Scope *scope, Call *call) {
    const double low = attr_float(call->attrs, "min_val"), high = attr_float(call->attrs, "max_val");
    if (low == 0 && !signbit(low) && high == 6) // ReLU6, whose kernels are shorter for knowing the bounds
        give_formula(scope, call, "x: clip(x, 0, 6)", TENSORS(call->in[0]), (FormulaOptions){0});
    else if (REQUIRE(scope, low <= high, BK_ERROR_ARGUMENT, "min_val %g is above max_val %g.", low, high))
        give_formula(scope, call, "x, low, high: clip(x, low, high)",
                     TENSORS(call->in[0], narrowest_number(scope, low), narrowest_number(scope, high)),
                     (FormulaOptions){0});
}

static void run_prelu(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *weight = call->in[1];
    const int64_t channels = x->rank > 1 ? x->shape[1] : 1, slopes = element_count(weight);
    if (!REQUIRE(scope, weight->rank <= 1 && (slopes == 1 || slopes == channels), BK_ERROR_SHAPE,
                 "input %s has %" PRId64 " channels, but weight has shape %s. Give one slope, or one for each channel.",
                 SHAPE_TEXT(x), channels, SHAPE_TEXT(weight)))
        return;
    if (weight->dtype != dtype_lane(x->dtype) && !require_same_type(scope, x, weight, "weight"))
        return;
    // A single slope's gradient is then summed for each channel first, in one pass with a batch norm's sums.
    if (slopes < channels)
        weight = expand(scope, weight, 1, &channels);
    Tensor *slope = x->rank == 1 ? weight : along_axis(scope, weight, 1, x->rank);
    call->out[0] =
        formula_with(scope, "x, slope: x * (x > 0 ? 1 : slope)", TENSORS(x, slope), OPTIONS(.dtypes = {x->dtype}));
}

static void run_glu(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int axis = axis_attr(scope, call, x->rank);
    if (!REQUIRE(scope, x->rank > 0 && x->shape[axis] % 2 == 0, BK_ERROR_SHAPE, "axis %d of input %s cannot be halved.",
                 axis, SHAPE_TEXT(x)))
        return;
    const int64_t half = x->shape[axis] / 2;
    call->out[0] = FORMULA(scope, "x, gate: x * sigmoid(gate)", slice(scope, x, axis, 0, half, 1),
                           slice(scope, x, axis, half, 2 * half, 1));
}

#define ACTIVATION(op, text, ...)                                                                                      \
    { .name = op, .summary = text, .inputs = "x", .types = FLOAT_TYPES, __VA_ARGS__ }

static const Op activation_ops[] = {
    {.name = "relu", .summary = "max(x, 0).", .inputs = "x", .formula = "x: relu(x)", .elementwise = true},
    {.name = "relu6",
     .summary = "x, limited to between 0 and 6.",
     .inputs = "x",
     .copy_on_write = true,
     .formula = "x: clip(x, 0, 6)"},
    {.name = "hardtanh",
     .summary = "x, limited to a range.",
     .inputs = "x",
     .attrs = SCHEMA({"min_val", ATTR_FLOAT, .fallback = -1}, {"max_val", ATTR_FLOAT, .fallback = 1}),
     .copy_on_write = true,
     .run = run_hardtanh},
    ACTIVATION("leaky_relu", "x where it is positive, and negative_slope * x elsewhere.",
               .attrs = SCHEMA({"negative_slope", ATTR_FLOAT, .fallback = 0.01}),
               .formula = "x, slope: x > 0 ? x : x * slope"),
    {.name = "prelu",
     .summary = "A leaky ReLU with one learned slope, or one for each channel.",
     .inputs = "x, weight",
     .types = FLOAT_TYPES,
     .run = run_prelu},
    ACTIVATION("elu", "x where it is positive, and alpha * (exp(x) - 1) elsewhere.",
               .attrs = SCHEMA({"alpha", ATTR_FLOAT, .fallback = 1}),
               .formula = "x, alpha: x > 0 ? x : alpha * expm1(x > 0 ? 0 : x)"),
    ACTIVATION("celu", "An ELU whose slope is continuous for any alpha.",
               .attrs = SCHEMA({"alpha", ATTR_FLOAT, .fallback = 1}),
               .formula = "x, alpha: x > 0 ? x : alpha * expm1(x > 0 ? 0 : x / alpha)"),
    ACTIVATION("selu", "The self-normalising ELU.",
               .formula = "x: 1.0507009873554805 * (x > 0 ? x : 1.6732632423543772 * expm1(x > 0 ? 0 : x))"),
    ACTIVATION("gelu", "x times the normal distribution function of x.",
               .attrs = SCHEMA({"approximate", ATTR_CHOICE, .choices = "none|tanh"}), .run = run_gelu),
    ACTIVATION("silu", "x * sigmoid(x).", .formula = "x: x * sigmoid(x)"),
    ACTIVATION("mish", "x * tanh(softplus(x)).", .formula = "x: x * tanh(log1p(exp(x > 30 ? 30 : x)))"),
    ACTIVATION("hardsigmoid", "relu6(x + 3) / 6.", .formula = "x: clip(x + 3, 0, 6) / 6"),
    ACTIVATION("hardswish", "x * relu6(x + 3) / 6.", .formula = "x: x * clip(x + 3, 0, 6) / 6"),
    ACTIVATION("softplus", "log(1 + exp(beta * x)) / beta, and x once beta * x is past the threshold.",
               .attrs = SCHEMA({"beta", ATTR_FLOAT, .fallback = 1}, {"threshold", ATTR_FLOAT, .fallback = 20}),
               .autocast = AUTOCAST_GPU_F32,
               .formula = "x, beta, limit: z = x * beta; z > limit ? x : log1p(exp(z > limit ? 0 : z)) / beta"),
    ACTIVATION("softsign", "x / (1 + abs(x)).", .formula = "x: x / (1 + abs(x))"),
    ACTIVATION("logsigmoid", "log(sigmoid(x)), without overflow.",
               .formula = "x: (x < 0 ? x : 0) - log1p(exp(x < 0 ? x : -x))"),
    ACTIVATION("tanhshrink", "x - tanh(x).", .formula = "x: x - tanh(x)"),
    ACTIVATION("hardshrink", "x, and 0 within lambd of zero.", .attrs = SCHEMA({"lambd", ATTR_FLOAT, .fallback = 0.5}),
               .formula = "x, lambd: abs(x) <= lambd ? 0 : x"),
    ACTIVATION("softshrink", "x, moved towards zero by lambd.",
               .attrs = SCHEMA({"lambd", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 0.5}),
               .formula = "x, lambd: abs(x) <= lambd ? 0 : x - sign(x) * lambd"),
    ACTIVATION("threshold", "x where it is above the threshold, and value elsewhere.",
               .attrs = SCHEMA({"threshold", ATTR_FLOAT, ATTR_REQUIRED}, {"value", ATTR_FLOAT, ATTR_REQUIRED}),
               .formula = "x, limit, value: x <= limit ? value : x"),
    ACTIVATION("glu", "The first half along an axis, times the sigmoid of the second.",
               .attrs = SCHEMA({"dim", ATTR_INT, .fallback = -1}), .run = run_glu),
};
REGISTER_OP_TABLE(activation_ops)
