// Functions of one element.
#include "core/ops/common.h"

#define UNARY(op, text, value, ...)                                                                                    \
    { .name = op, .summary = text, .inputs = "x", .formula = "x: " value, __VA_ARGS__ }
#define REAL(op, text, value) UNARY(op, text, value, .floating = true)
#define EXACT(op, text, value) UNARY(op, text, value, .floating = false)
#define TEST(op, text, value) UNARY(op, text, value, .result = BK_BOOL)

static void run_neg(Scope *scope, Call *call) {
    if (REQUIRE(scope, call->in[0]->dtype != BK_BOOL, BK_ERROR_TYPE,
                "the input is bool. Use logical_not, or convert it."))
        give_formula(scope, call, "x: -x", inputs_of(call), (FormulaOptions){0});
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
    {.name = "neg", .summary = "-x.", .inputs = "x", .run = run_neg},
    EXACT("abs", "The absolute value.", "abs(x)"),
    EXACT("sign", "-1, 0 or 1.", "sign(x)"),
    EXACT("floor", "Rounds down.", "floor(x)"),
    EXACT("ceil", "Rounds up.", "ceil(x)"),
    EXACT("round", "Rounds to the nearest integer, halves to even.", "round(x)"),
    EXACT("trunc", "Rounds towards zero.", "trunc(x)"),
    EXACT("frac", "The part after the point.", "x - trunc(x)"),
    EXACT("square", "x * x.", "x * x"),
    REAL("reciprocal", "1 / x.", "1 / x"),
    REAL("sqrt", "The square root.", "sqrt(x)"),
    REAL("rsqrt", "1 / sqrt(x).", "rsqrt(x)"),
    REAL("exp", "e to the power x.", "exp(x)"),
    REAL("exp2", "2 to the power x.", "pow(2, x)"),
    REAL("expm1", "exp(x) - 1, accurate near zero.", "expm1(x)"),
    REAL("log", "The natural logarithm.", "log(x)"),
    {"log2", "The logarithm to base 2.", "x", .run = run_logarithm, .data = &(const double){2}},
    {"log10", "The logarithm to base 10.", "x", .run = run_logarithm, .data = &(const double){10}},
    REAL("log1p", "log(1 + x), accurate near zero.", "log1p(x)"),
    REAL("logit", "The inverse of the sigmoid.", "log(x / (1 - x))"),
    REAL("sin", "The sine.", "sin(x)"),
    REAL("cos", "The cosine.", "cos(x)"),
    REAL("tan", "The tangent.", "tan(x)"),
    REAL("asin", "The inverse sine.", "atan2(x, sqrt((1 - x) * (1 + x)))"),
    REAL("acos", "The inverse cosine.", "atan2(sqrt((1 - x) * (1 + x)), x)"),
    REAL("atan", "The inverse tangent.", "atan2(x, 1)"),
    REAL("sinh", "The hyperbolic sine.", "0.5 * (expm1(x) - expm1(-x))"),
    REAL("cosh", "The hyperbolic cosine.", "0.5 * (exp(x) + exp(-x))"),
    REAL("tanh", "The hyperbolic tangent.", "tanh(x)"),
    REAL("atanh", "The inverse hyperbolic tangent.", "0.5 * (log1p(x) - log1p(-x))"),
    REAL("erf", "The error function.", "erf(x)"),
    REAL("sigmoid", "1 / (1 + exp(-x)).", "sigmoid(x)"),
    TEST("isnan", "Whether x is NaN.", "x != x"),
    TEST("isinf", "Whether x is infinite.", "x == x && x - x != 0"),
    TEST("isfinite", "Whether x is neither infinite nor NaN.", "x - x == 0"),
    TEST("logical_not", "Whether x is zero.", "!x"),
    {.name = "bitwise_not",
     .summary = "Flips every bit.",
     .inputs = "x",
     .types = INTEGER_TYPES,
     .run = run_bitwise_not},
    {.name = "nan_to_num",
     .summary = "Replaces NaN and infinities by finite values.",
     .inputs = "x",
     .attrs = SCHEMA({"nan", ATTR_FLOAT}, {"posinf", ATTR_FLOAT, ATTR_OPTIONAL}, {"neginf", ATTR_FLOAT, ATTR_OPTIONAL}),
     .run = run_nan_to_num},
};
REGISTER_OP_TABLE(unary_ops)
