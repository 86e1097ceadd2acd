// Functions of one element.
#include "core/ops/common.h"

#define UNARY(op, text, value, ...)                                                                                    \
    { .name = op, .summary = text, .inputs = "x", .formula = "x: " value, .elementwise = true, __VA_ARGS__ }
// After the formula may come more of the record.
#define REAL(op, text, ...) UNARY(op, text, __VA_ARGS__, .floating = true)
#define EXACT(op, text, ...) UNARY(op, text, __VA_ARGS__, .floating = false)
// For values that leave the range of f16 easily, or lose their digits in it.
#define WIDE(op, text, ...) UNARY(op, text, __VA_ARGS__, .floating = true, .autocast = AUTOCAST_GPU_F32)
// With a slope of its own, where the derivative of the value's formula would meet 0 * inf or overflow.
#define SLOPED(op, text, value, slope, ...)                                                                            \
    UNARY(op, text, value, .floating = true, __VA_ARGS__, .grad = grad_by_formulas,                                    \
          .data = (const char *const[]){"dy, x: dy * (" slope ")"})
#define TEST(op, text, value) UNARY(op, text, value, .result = BK_BOOL)

// From half the argument, since exp(x) overflows before these do.
#define SINH "0.5 * (expm1(0.5 * x) - expm1(-0.5 * x)) * (expm1(0.5 * x) + expm1(-0.5 * x) + 2)"
#define COSH "1 + 0.5 * (expm1(0.5 * x) - expm1(-0.5 * x)) * (expm1(0.5 * x) - expm1(-0.5 * x))"

// Winitzki's approximation, and then two of Halley's steps. All in f64, since erf is nearly flat towards 1.
#define HALLEY(from, to)                                                                                               \
    "d" from " = (erf(" from ") - x) * 0.886226925452758 * exp(" from " * " from "); " to " = " from " - d" from       \
    " / (1 + " from " * d" from "); "
#define ERFINV                                                                                                         \
    "l = log1p(-x) + log1p(x); t = 4.330746750799873 + 0.5 * l; "                                                      \
    "a = sign(x) * sqrt(abs(sqrt(t * t - l / 0.147) - t)); " HALLEY("a", "b")                                          \
        HALLEY("b", "c") "f64(abs(x) == 1 ? x * inf : c)"

static void grad_erfinv(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    Tensor *y = call_op(scope, call->op, TENSORS(call->saved[0]), NO_ATTRS);
    grads[0] = FORMULA(scope, "dy, y: dy * 0.886226925452758 * exp(y * y)", dy[0], y);
}

static void run_neg(Scope *scope, Call *call) {
    if (REQUIRE(scope, call->in[0]->dtype != BK_BOOL, BK_ERROR_TYPE,
                "the input is bool. Use logical_not, or convert it."))
        give_formula(scope, call, "x: -x", inputs_of(call), (FormulaOptions){0});
}

static void run_square(Scope *scope, Call *call) {
    const DType dtype = call->in[0]->dtype;
    give_formula(scope, call, "x: x * x", inputs_of(call),
                 (FormulaOptions){.compute = dtype == BK_BOOL ? BK_I64 : dtype});
}

static void run_bitwise_not(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    call->out[0] = FORMULA(scope, x->dtype == BK_BOOL ? "x: !x" : "x: -1 - x", x);
}

// A power of the base in `data` must give a whole number, or floor() would be off by one. For f32 and the half types,
// dividing in f64 sees to that.
static void run_logarithm(Scope *scope, Call *call) {
    const char *text = call->in[0]->dtype == BK_F64 ? "x, base: y = log(x) / log(base); n = round(y); "
                                                      "y + detach(abs(n) < inf && pow(base, n) == x ? n - y : 0)"
                                                    : "x, base: f64(log(x) / log(base))";
    give_formula(scope, call, text, TENSORS(call->in[0], number(scope, *(const double *)call->op->data)),
                 (FormulaOptions){0});
}

static void run_nan_to_num(Scope *scope, Call *call) {
    static const double largest[] = {
        [BK_F32] = 0x1.fffffep127, [BK_F64] = 0x1.fffffffffffffp1023, [BK_BF16] = 0x1.fep127, [BK_F16] = 65504};
    Tensor *x = call->in[0];
    if (!dtype_is_float(x->dtype)) {
        call->out[0] = clone_tensor(scope, x);
        return;
    }
    const double high = attr_given(call->attrs, "posinf") ? attr_float(call->attrs, "posinf") : largest[x->dtype];
    const double low = attr_given(call->attrs, "neginf") ? attr_float(call->attrs, "neginf") : -largest[x->dtype];
    call->out[0] = FORMULA(scope, "x, other, high, low: x != x ? other : x == inf ? high : x == -inf ? low : x", x,
                           float_input(scope, call, "nan"), number(scope, high), number(scope, low));
}

static const Op unary_ops[] = {
    {.name = "neg", .summary = "-x.", .inputs = "x", .elementwise = true, .onnx = "Neg", .run = run_neg},
    EXACT("abs", "The absolute value.", "abs(x)", .onnx = "Abs"),
    EXACT("sign", "-1, 0 or 1.", "sign(x)", .onnx = "Sign"),
    EXACT("floor", "Rounds down.", "floor(x)", .onnx = "Floor"),
    EXACT("ceil", "Rounds up.", "ceil(x)", .onnx = "Ceil"),
    EXACT("round", "Rounds to the nearest integer, halves to even.", "round(x)", .onnx = "Round"),
    EXACT("trunc", "Rounds towards zero.", "trunc(x)"),
    EXACT("frac", "The part after the point.", "x - trunc(x)"),
    {.name = "square",
     .summary = "x * x.",
     .inputs = "x",
     .autocast = AUTOCAST_GPU_F32,
     .elementwise = true,
     .run = run_square},
    WIDE("reciprocal", "1 / x.", "1 / x", .onnx = "Reciprocal"),
    REAL("sqrt", "The square root.", "sqrt(x)", .onnx = "Sqrt"),
    WIDE("rsqrt", "1 / sqrt(x).", "rsqrt(x)"),
    WIDE("exp", "e to the power x.", "exp(x)", .onnx = "Exp"),
    REAL("exp2", "2 to the power x.", "pow(2, x)"),
    WIDE("expm1", "exp(x) - 1, accurate near zero.", "expm1(x)"),
    WIDE("log", "The natural logarithm.", "log(x)", .onnx = "Log"),
    {"log2", "The logarithm to base 2.", "x", .autocast = AUTOCAST_GPU_F32, .elementwise = true, .run = run_logarithm,
     .data = &(const double){2}},
    {"log10", "The logarithm to base 10.", "x", .autocast = AUTOCAST_GPU_F32, .elementwise = true, .run = run_logarithm,
     .data = &(const double){10}},
    WIDE("log1p", "log(1 + x), accurate near zero.", "log1p(x)"),
    SLOPED("logit", "The inverse of the sigmoid.", "log(x / (1 - x))", "x < 0 || x > 1 ? nan : 1 / (x * (1 - x))",
           .autocast = AUTOCAST_NONE),
    REAL("sin", "The sine.", "sin(x)", .onnx = "Sin"),
    REAL("cos", "The cosine.", "cos(x)", .onnx = "Cos"),
    WIDE("tan", "The tangent.", "tan(x)", .onnx = "Tan"),
    SLOPED("asin", "The inverse sine.", "atan2(x, sqrt((1 - x) * (1 + x)))", "rsqrt((1 - x) * (1 + x))",
           .autocast = AUTOCAST_GPU_F32, .onnx = "Asin"),
    SLOPED("acos", "The inverse cosine.", "atan2(sqrt((1 - x) * (1 + x)), x)", "-rsqrt((1 - x) * (1 + x))",
           .autocast = AUTOCAST_GPU_F32, .onnx = "Acos"),
    REAL("atan", "The inverse tangent.", "atan2(x, 1)", .onnx = "Atan"),
    SLOPED("sinh", "The hyperbolic sine.", SINH, COSH, .autocast = AUTOCAST_GPU_F32, .onnx = "Sinh"),
    SLOPED("cosh", "The hyperbolic cosine.", COSH, SINH, .autocast = AUTOCAST_GPU_F32, .onnx = "Cosh"),
    REAL("tanh", "The hyperbolic tangent.", "tanh(x)", .onnx = "Tanh"),
    REAL("atanh", "The inverse hyperbolic tangent.", "0.5 * (log1p(x) - log1p(-x))", .onnx = "Atanh"),
    REAL("erf", "The error function.", "erf(x)", .onnx = "Erf"),
    WIDE("erfinv", "The inverse of the error function.", ERFINV, .grad = grad_erfinv),
    REAL("sigmoid", "1 / (1 + exp(-x)).", "sigmoid(x)", .onnx = "Sigmoid"),
    TEST("isnan", "Whether x is NaN.", "x != x"),
    TEST("isinf", "Whether x is infinite.", "x == x && x - x != 0"),
    TEST("isfinite", "Whether x is neither infinite nor NaN.", "x - x == 0"),
    TEST("logical_not", "Whether x is zero.", "!x"),
    {.name = "bitwise_not",
     .summary = "Flips every bit.",
     .inputs = "x",
     .types = INTEGER_TYPES,
     .elementwise = true,
     .run = run_bitwise_not},
    {.name = "nan_to_num",
     .summary = "Replaces NaN and infinities by finite values.",
     .inputs = "x",
     .attrs = SCHEMA({"nan", ATTR_FLOAT}, {"posinf", ATTR_FLOAT, ATTR_OPTIONAL}, {"neginf", ATTR_FLOAT, ATTR_OPTIONAL}),
     .run = run_nan_to_num},
};
REGISTER_OP_TABLE(unary_ops)
