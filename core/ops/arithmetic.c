// Functions of several elements, with broadcasting and type promotion.
#include "core/ops/common.h"

static double number_value(const Tensor *number) {
    return dtype_is_float(number->dtype) ? number->value.real : (double)number->value.integer;
}

// Narrow integers compute in i64, where -1 would not equal the 255 that it becomes in a u8.
static Tensor *wrapped_to(Scope *scope, Tensor *x, DType dtype) {
    if (!dtype_is_integer(dtype) || dtype_holds(dtype, x->dtype))
        return x;
    if (x->kind != TENSOR_NUMBER)
        return cast(scope, x, dtype);
    Arg stored;
    store_int(&stored, dtype, 0, x->value.integer);
    return integer(scope, load_int(&stored, dtype, 0));
}

// Half types compute in f32, where a tensor made from 0.1 would not equal 0.1.
static Tensor *rounded_to(Scope *scope, Tensor *x, DType dtype) {
    if (dtype != BK_BF16 && dtype != BK_F16)
        return wrapped_to(scope, x, dtype);
    if (x->kind != TENSOR_NUMBER)
        return cast(scope, x, dtype);
    uint16_t bits;
    store_float(&bits, dtype, 0, number_value(x));
    return number(scope, load_float(&bits, dtype, 0));
}

// A formula of two inputs, which first take the values that they have in their common type.
static void give_converted(Scope *scope, Call *call, const char *text, DType result) {
    const DType dtype = promoted_type(inputs_of(call));
    give_formula(scope, call, text,
                 TENSORS(rounded_to(scope, call->in[0], dtype), rounded_to(scope, call->in[1], dtype)),
                 (FormulaOptions){.compute = dtype, .dtypes = {result}});
}

// `data` holds the formula without a factor and the one with.
static void run_scaled(Scope *scope, Call *call) {
    const char *const *texts = call->op->data;
    const double alpha = attr_float(call->attrs, "alpha");
    if (alpha == 1) {
        give_formula(scope, call, texts[0], inputs_of(call), (FormulaOptions){0});
        return;
    }
    const DType dtype = promoted_type(inputs_of(call));
    if (REQUIRE(scope, dtype_is_float(dtype) || alpha == trunc(alpha), BK_ERROR_TYPE,
                "alpha is %g, but must be whole for %s inputs.", alpha, dtype_name(dtype)))
        give_formula(scope, call, texts[1], TENSORS(call->in[0], call->in[1], narrowest_number(scope, alpha)),
                     (FormulaOptions){.compute = dtype});
}

static void run_sub(Scope *scope, Call *call) {
    if (REQUIRE(scope, promoted_type(inputs_of(call)) != BK_BOOL, BK_ERROR_TYPE,
                "both inputs are bool. Use logical_xor, or convert one of them."))
        run_scaled(scope, call);
}

// Whether the remainder that fmod leaves has the wrong sign for a division that rounds down.
#define REMAINDER "x, other: rest = fmod(x, other); wraps = rest != 0 && (rest < 0) != (other < 0); "
#define FLOOR_DIVIDE REMAINDER "floor(other == 0 ? x / other : round((x - rest) / other) - wraps)"

static void divide_whole(Scope *scope, Call *call, const char *text) {
    const DType dtype = promoted_type(inputs_of(call));
    Tensor *x = wrapped_to(scope, call->in[0], dtype), *other = wrapped_to(scope, call->in[1], dtype);
    if (dtype_is_float(dtype) || require_values(scope, other, FAULT_IF("x == 0"), "integer division by zero."))
        give_formula(scope, call, text, TENSORS(x, other), (FormulaOptions){.compute = dtype});
}

static void run_divide_whole(Scope *scope, Call *call) { divide_whole(scope, call, call->op->data); }

static void run_div(Scope *scope, Call *call) {
    static const char *const texts[] = {"x, other: x / other", "x, other: trunc(x / other)", FLOOR_DIVIDE};
    const int64_t rounding = attr_int(call->attrs, "rounding_mode");
    if (rounding)
        divide_whole(scope, call, texts[rounding]);
    else
        give_formula(scope, call, texts[0], inputs_of(call), (FormulaOptions){.floating = true});
}

static void run_pow(Scope *scope, Call *call) {
    static const struct {
        double exponent;
        const char *text;
    } cheap[] = {{1, "x: x"},         {2, "x: x * x"},       {3, "x: x * x * x"}, {4, "x: s = x * x; s * s"},
                 {0.5, "x: sqrt(x)"}, {-0.5, "x: rsqrt(x)"}, {-1, "x: 1 / x"},    {-2, "x: r = 1 / x; r * r"}};
    const Tensor *exponent = call->in[1];
    const DType dtype = promoted_type(inputs_of(call));
    if (exponent->kind == TENSOR_NUMBER && call->in[0]->kind != TENSOR_NUMBER) {
        const double value = number_value(exponent);
        if (!REQUIRE(scope, dtype_is_float(dtype) || value >= 0, BK_ERROR_TYPE,
                     "an %s tensor has no negative powers. Convert it to a floating type.", dtype_name(dtype)))
            return;
        for (int row = 0; row < COUNT_OF(cheap); row++)
            if (cheap[row].exponent == value) {
                give_formula(scope, call, cheap[row].text, TENSORS(call->in[0]), (FormulaOptions){.compute = dtype});
                return;
            }
    }
    give_formula(scope, call, "x, exponent: pow(x, exponent)", inputs_of(call), (FormulaOptions){0});
}

static void run_bitwise(Scope *scope, Call *call) {
    const DType dtype = promoted_type(inputs_of(call));
    if (REQUIRE(scope, !dtype_is_float(dtype), BK_ERROR_TYPE, "takes integers and bools, but got %s.",
                dtype_name(dtype)))
        give_formula(scope, call, call->op->data, inputs_of(call), (FormulaOptions){0});
}

static void run_comparison(Scope *scope, Call *call) { give_converted(scope, call, call->op->data, BK_BOOL); }
static void run_converted(Scope *scope, Call *call) { give_converted(scope, call, call->op->data, 0); }

static void run_isclose(Scope *scope, Call *call) {
#define GAP "x, other, rtol, atol: gap = abs(x - other); "
    const DType dtype = promoted_type(inputs_of(call));
    const char *text = dtype_is_float(dtype) ? GAP "x == other || gap < inf && gap <= atol + rtol * abs(other)"
                                             : GAP "f64(i64(gap) <= atol + rtol * abs(other))";
    give_formula(scope, call, text,
                 TENSORS(call->in[0], call->in[1], float_input(scope, call, "rtol"), float_input(scope, call, "atol")),
                 (FormulaOptions){.compute = dtype, .dtypes = {BK_BOOL}});
}

// Whether `value` can be stored in an integer type. As in PyTorch, an unsigned one also takes negative numbers, which
// wrap.
static bool require_in_range(Scope *scope, const Tensor *value, DType dtype) {
    if (!value || value->kind != TENSOR_NUMBER || !dtype_is_integer(dtype))
        return !scope->error;
    const double given = number_value(value), most = (double)dtype_highest(dtype);
    const double least = dtype_kind(dtype) == BK_KIND_UNSIGNED ? -most : (double)dtype_lowest(dtype);
    return REQUIRE(scope, given <= most && given >= least, BK_ERROR_ARGUMENT, "%g is outside the range of %s.", given,
                   dtype_name(dtype));
}

// Unlike hardtanh, it passes the gradient of an element that is exactly on a bound. A NaN passes none.
static void run_clamp(Scope *scope, Call *call) {
#define RAISED(x) x " >= low ? " x " : " x " < low ? low : detach(" x " + low)"
#define LOWERED(x) x " <= high ? " x " : " x " > high ? high : detach(" x " + high)"
    Tensor *low = call->in[1], *high = call->in[2];
    const DType dtype = promoted_type(inputs_of(call));
    if (!REQUIRE(scope, low || high, BK_ERROR_ARGUMENT, "needs min or max.") || !require_in_range(scope, low, dtype) ||
        !require_in_range(scope, high, dtype))
        return;
    const char *text = !high  ? "x, low, high: " RAISED("x")
                       : !low ? "x, low, high: " LOWERED("x")
                              : "x, low, high: raised = " RAISED("x") "; " LOWERED("raised");
    give_formula(
        scope, call, text,
        TENSORS(call->in[0], low ? wrapped_to(scope, low, dtype) : NULL, high ? wrapped_to(scope, high, dtype) : NULL),
        (FormulaOptions){.compute = dtype});
}

static bool require_mask(Scope *scope, const Tensor *mask, const char *name) {
    return REQUIRE(scope, mask->dtype == BK_BOOL, BK_ERROR_TYPE, "%s %s is %s, but must be bool.", name,
                   SHAPE_TEXT(mask), dtype_name(mask->dtype));
}

static void run_where(Scope *scope, Call *call) {
    if (require_mask(scope, call->in[0], "condition"))
        call->out[0] = formula_with(scope, "condition, x, other: condition ? x : other", inputs_of(call),
                                    OPTIONS(.compute = promoted_type(TENSORS(call->in[1], call->in[2]))));
}

static bool require_one_value(Scope *scope, const Tensor *value, DType dtype) {
    return REQUIRE(scope, value->rank == 0, BK_ERROR_SHAPE, "value has shape %s, but must be a number or 0-d.",
                   SHAPE_TEXT(value)) &&
           require_in_range(scope, value, dtype);
}

// A number is not cut to an integer before it becomes a bool.
static FormulaOptions filling(const Tensor *x) {
    return (FormulaOptions){.compute = x->dtype == BK_BOOL ? BK_F32 : x->dtype, .dtypes = {x->dtype}};
}

static void run_masked_fill(Scope *scope, Call *call) {
    if (require_mask(scope, call->in[1], "mask") && require_one_value(scope, call->in[2], call->in[0]->dtype))
        give_formula(scope, call, "x, mask, value: mask ? value : x", inputs_of(call), filling(call->in[0]));
}

static void run_fill(Scope *scope, Call *call) {
    const Spec space = spec_of(call->in[0]);
    FormulaOptions options = filling(call->in[0]);
    options.space = &space;
    if (require_one_value(scope, call->in[1], space.dtype))
        give_formula(scope, call, "value: value", TENSORS(call->in[1]), options);
}

static void run_addcmul(Scope *scope, Call *call) {
    Tensor *value = narrowest_number(scope, attr_float(call->attrs, "value"));
    give_formula(scope, call, "x, a, b, value: x + value * a * b",
                 TENSORS(call->in[0], call->in[1], call->in[2], value), (FormulaOptions){0});
}

#define PAIR(op, text, ...)                                                                                            \
    { .name = op, .summary = text, .inputs = "x~, other~", __VA_ARGS__ }
// The bindings have functions of their own for a PAIR, and make them from the record of an ELEMENTWISE one.
#define ELEMENTWISE(op, text, ...) PAIR(op, text, .elementwise = true, __VA_ARGS__)
#define BINARY(op, text, ...) ELEMENTWISE(op, text, .formula = "x, other: " __VA_ARGS__)
#define TEST(op, text, value) ELEMENTWISE(op, text, .formula = "x, other: " value, .result = BK_BOOL)
#define COMPARISON(op, value) ELEMENTWISE(op, value ".", .run = run_comparison, .data = "x, other: " value)
#define BITWISE(op, text, value) ELEMENTWISE(op, text, .run = run_bitwise, .data = "x, other: " value)
#define SCALED(sign) ((const char *const[]){"x, other: x " sign " other", "x, other, alpha: x " sign " alpha * other"})

// An element that is masked out gives x no gradient, whatever its logarithm.
static const char *const xlogy_gradients[] = {
    "dy, x, other: dy * log(dy == 0 && (other <= 0 || other == inf) || x == 0 && other <= 0 ? 1 : other)",
    "dy, x, other: dy * x / (x == 0 && other == 0 ? 1 : other)"};

static const AttrSchema alpha_schema[] = {{"alpha", ATTR_FLOAT, .fallback = 1}, {0}};
static const AttrSchema value_schema[] = {{"value", ATTR_FLOAT, .fallback = 1}, {0}};

static const Op arithmetic_ops[] = {
    PAIR("add", "x + alpha * other.", .attrs = alpha_schema, .run = run_scaled, .data = SCALED("+")),
    PAIR("sub", "x - alpha * other.", .attrs = alpha_schema, .run = run_sub, .data = SCALED("-")),
    BINARY("mul", "x * other.", "x * other"),
    PAIR("div", "x / other, perhaps rounded.", .run = run_div,
         .attrs = SCHEMA({"rounding_mode", ATTR_CHOICE, .choices = "none|trunc|floor"})),
    ELEMENTWISE("floor_divide", "x / other, rounded down.", .run = run_divide_whole, .data = FLOOR_DIVIDE),
    ELEMENTWISE("remainder", "The remainder with the sign of other.", .run = run_divide_whole,
                .data = REMAINDER "wraps ? rest + other : rest"),
    ELEMENTWISE("fmod", "The remainder with the sign of x.", .run = run_divide_whole,
                .data = "x, other: fmod(x, other)"),
    {.name = "pow",
     .summary = "x to a power.",
     .inputs = "x~, exponent~",
     .autocast = AUTOCAST_GPU_F32,
     .copy_on_write = true,
     .run = run_pow},
    // At the origin the gradient is 0, not 0 / 0.
    ELEMENTWISE("atan2", "The angle of the point (other, x).", .floating = true,
                .formula = "x, other: origin = x == 0 && other == 0; "
                           "atan2(origin ? detach(x) : x, origin ? detach(other) : other)"),
    ELEMENTWISE("xlogy", "x * log(other), and 0 where x is 0.", .floating = true,
                .formula = "x, other: x * log(x == 0 && (other <= 0 || other == inf) ? 1 : other)",
                .grad = grad_by_formulas, .data = xlogy_gradients),
    ELEMENTWISE("maximum", "The larger of two, or NaN.", .run = run_converted, .data = "x, other: maximum(x, other)"),
    ELEMENTWISE("minimum", "The smaller of two, or NaN.", .run = run_converted, .data = "x, other: minimum(x, other)"),
    COMPARISON("eq", "x == other"),
    COMPARISON("ne", "x != other"),
    COMPARISON("lt", "x < other"),
    COMPARISON("le", "x <= other"),
    COMPARISON("gt", "x > other"),
    COMPARISON("ge", "x >= other"),
    TEST("logical_and", "Whether both are non-zero.", "x && other"),
    TEST("logical_or", "Whether either is non-zero.", "x || other"),
    TEST("logical_xor", "Whether just one is non-zero.", "(x != 0) != (other != 0)"),
    PAIR("isclose", "Whether x is within atol + rtol * abs(other) of other.", .run = run_isclose,
         .attrs = SCHEMA({"rtol", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 1e-5}, {"atol", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 1e-8})),
    BITWISE("bitwise_and", "The bits that both have.", "bit_and(x, other)"),
    BITWISE("bitwise_or", "The bits that either has.", "bit_or(x, other)"),
    BITWISE("bitwise_xor", "The bits that just one has.", "bit_xor(x, other)"),
    {.name = "clamp", .summary = "Limits x to a range.", .inputs = "x, min~?, max~?", .run = run_clamp},
    {.name = "where",
     .summary = "x where the condition holds, and other elsewhere.",
     .inputs = "condition, x~, other~",
     .run = run_where},
    {.name = "masked_fill",
     .summary = "x, with one value wherever the mask is true.",
     .inputs = "x, mask, value~",
     .run = run_masked_fill},
    {.name = "fill", .summary = "One value in the shape and type of x.", .inputs = "x, value~", .run = run_fill},
    {.name = "lerp",
     .summary = "x + weight * (end - x), exact at both ends.",
     .inputs = "x, end, weight~",
     .types = FLOAT_TYPES,
     .formula = "x, end, weight: gap = end - x; abs(weight) < 0.5 ? x + weight * gap : end - gap * (1 - weight)"},
    {.name = "addcmul",
     .summary = "x + value * tensor1 * tensor2.",
     .inputs = "x, tensor1, tensor2",
     .attrs = value_schema,
     .run = run_addcmul},
    {.name = "addcdiv",
     .summary = "x + value * tensor1 / tensor2.",
     .inputs = "x, tensor1, tensor2",
     .attrs = value_schema,
     .types = FLOAT_TYPES,
     .formula = "x, a, b, value: x + value * a / b"},
};
REGISTER_OP_TABLE(arithmetic_ops)
