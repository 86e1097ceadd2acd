// Reductions over any set of axes. No "dim" means all of them.
#include "core/ops/reduce.h"

uint32_t reduced_axes(Scope *scope, const Call *call, int rank) { return attr_axes(scope, call->attrs, "dim", rank); }

Tensor *finish_reduction(Scope *scope, const Call *call, Tensor *y, uint32_t axes) {
    return attr_int(call->attrs, "keepdim") ? y : drop_axes(scope, y, axes);
}

Tensor *sum_over(Scope *scope, Tensor *x, uint32_t axes) {
    return formula_with(scope, "x: sum(x)", TENSORS(x), OPTIONS(.axes = axes));
}

static Tensor *reduce(Scope *scope, const Call *call, const char *text, Tensor *x, DType compute, DType result) {
    const uint32_t axes = reduced_axes(scope, call, x->rank);
    Tensor *y = formula_with(scope, text, TENSORS(x), OPTIONS(.compute = compute, .dtypes = {result}, .axes = axes));
    return finish_reduction(scope, call, y, axes);
}

DType accumulator_type(const Call *call) {
    return dtype_or(call, dtype_is_float(call->in[0]->dtype) ? call->in[0]->dtype : BK_I64);
}

static void run_sum(Scope *scope, Call *call) {
    const DType dtype = accumulator_type(call);
    call->out[0] = reduce(scope, call, "x: sum(x)", call->in[0], dtype, dtype);
}

static void run_mean(Scope *scope, Call *call) {
    const DType dtype = dtype_or(call, call->in[0]->dtype);
    if (REQUIRE(scope, dtype_is_float(dtype), BK_ERROR_TYPE,
                "input %s is %s, but a mean needs a floating type. Convert it, or give dtype.", SHAPE_TEXT(call->in[0]),
                dtype_name(dtype)))
        call->out[0] = reduce(scope, call, "x: mean(x)", call->in[0], dtype, dtype);
}

static void run_count_nonzero(Scope *scope, Call *call) {
    call->out[0] = reduce(scope, call, "x: sum(x)", cast(scope, call->in[0], BK_BOOL), BK_I64, BK_I64);
}

static void run_any(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const DType result = x->dtype == BK_U8 ? BK_U8 : BK_BOOL;
    const bool all = call->op->data;
    Tensor *count = reduce(scope, call, all ? "x: sum(x == 0)" : "x: sum(x != 0)", x, dtype_lane(x->dtype), 0);
    call->out[0] = formula_with(scope, all ? "n: n == 0" : "n: n != 0", TENSORS(count), OPTIONS(.dtypes = {result}));
}

// The square root, with a gradient of zero at zero.
#define ROOT(value) value " == 0 ? 0 : sqrt(" value " == 0 ? 1 : " value ")"

static void run_spread(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *moments[2];
    const uint32_t axes = reduced_axes(scope, call, x->rank);
    const double count = (double)count_over(x->shape, x->rank, axes);
    Tensor *unbias = number(scope, count / fmax(count - attr_float(call->attrs, "correction"), 0));
    // Squares leave f32's range long before a deviation does. As in PyTorch, only a GPU keeps them in f32.
    const DType compute = x->device && x->device->backend->host_memory ? BK_F64 : dtype_lane(x->dtype);
    formula_outputs(scope, "x: mean(x); variance(x)", TENSORS(x), OPTIONS(.compute = compute, .axes = axes), moments);
    Tensor *spread = formula_with(scope, call->op->data, TENSORS(moments[1], unbias), OPTIONS(.dtypes = {x->dtype}));
    call->out[0] = finish_reduction(scope, call, spread, axes);
    if (call->output_count > 1)
        call->out[1] = finish_reduction(scope, call, cast(scope, moments[0], x->dtype), axes);
}

Tensor *norm_over(Scope *scope, Tensor *x, uint32_t axes, double p) {
    axes &= all_axes(x->rank);
    const FormulaOptions options = {.compute = dtype_lane(x->dtype), .axes = axes};
    if (p == 2)
        return FORMULA(scope, "s: " ROOT("s"), formula_with(scope, "x: sum(x * x)", TENSORS(x), &options));
    if (p == 1 || p == 0)
        return formula_with(scope, p == 1 ? "x: sum(abs(x))" : "x: sum(x != 0)", TENSORS(x), &options);
    if (isinf(p)) {
        Tensor *sizes = formula_with(scope, "x: abs(x)", TENSORS(x), OPTIONS(.compute = options.compute));
        return extreme_over(scope, sizes, axes, p > 0);
    }
    Tensor *power = number(scope, p);
    Tensor *total =
        formula_with(scope, "x, p: sum(x == 0 ? pow(0, p) : pow(x == 0 ? 1 : abs(x), p))", TENSORS(x, power), &options);
    return FORMULA(scope, "s, p: s == 0 ? 0 : pow(s == 0 ? 1 : s, 1 / p)", total, power);
}

static void run_norm(Scope *scope, Call *call) {
    const DType dtype = dtype_or(call, call->in[0]->dtype);
    if (!REQUIRE(scope, dtype_is_float(dtype), BK_ERROR_TYPE, "needs a floating type, but got %s.", dtype_name(dtype)))
        return;
    Tensor *x = cast(scope, call->in[0], dtype);
    const uint32_t axes = reduced_axes(scope, call, x->rank);
    Tensor *norm = norm_over(scope, x, axes, attr_float(call->attrs, "p"));
    call->out[0] = finish_reduction(scope, call, cast(scope, norm, dtype), axes);
}

static void run_logsumexp(Scope *scope, Call *call) {
#define SHIFT "shift = abs(top) < inf ? top : 0; "
    Tensor *x = call->in[0];
    const DType dtype = dtype_is_float(x->dtype) ? x->dtype : BK_F32;
    const FormulaOptions options = {.compute = dtype_lane(dtype), .axes = reduced_axes(scope, call, x->rank)};
    Tensor *top = element_count(x) ? formula_with(scope, "x: max(x)", TENSORS(x), &options) : number(scope, 0);
    Tensor *total = formula_with(scope, "x, top: " SHIFT "sum(exp(x - shift))", TENSORS(x, top), &options);
    Tensor *y =
        formula_with(scope, "total, top: " SHIFT "log(total) + shift", TENSORS(total, top), OPTIONS(.dtypes = {dtype}));
    call->out[0] = finish_reduction(scope, call, y, options.axes);
}

// Multiplies halves together, since maps do not reduce by products. That also keeps the gradient exact at zeros.
static Tensor *product_along(Scope *scope, Tensor *x, int axis) {
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    while (!scope->error && x->shape[axis] != 1) {
        const int64_t half = MAX(divide_up(x->shape[axis], 2), 1);
        after[axis] = 2 * half - x->shape[axis];
        if (after[axis])
            x = pad_axes(scope, x, before, after, PAD_CONSTANT, 1);
        x = FORMULA(scope, "a, b: a * b", slice(scope, x, axis, 0, half, 1), slice(scope, x, axis, half, 2 * half, 1));
    }
    return x;
}

static void run_prod(Scope *scope, Call *call) {
    const DType dtype = accumulator_type(call);
    const uint32_t axes = reduced_axes(scope, call, call->in[0]->rank);
    Tensor *y = cast(scope, call->in[0], dtype_lane(dtype));
    for (int axis = 0; axis < call->in[0]->rank; axis++)
        if (axes & AXIS(axis))
            y = product_along(scope, y, axis);
    y = y == call->in[0] ? clone_tensor(scope, y) : y;
    call->out[0] = finish_reduction(scope, call, cast(scope, y, dtype), axes);
}

static const AttrSchema plain_schema[] = {REDUCE_ATTRS, {0}};
static const AttrSchema typed_schema[] = {REDUCE_ATTRS, {"dtype", ATTR_DTYPE}, {0}};
static const AttrSchema spread_schema[] = {REDUCE_ATTRS, {"correction", ATTR_FLOAT, .fallback = 1}, {0}};

#define REDUCTION(op, text, schema, function, ...)                                                                     \
    { .name = op, .summary = text, .inputs = "x", .attrs = schema, .run = function, __VA_ARGS__ }
#define WIDE .autocast = AUTOCAST_F32
#define VAR .types = FLOAT_TYPES, .data = "biased, unbias: biased * unbias"
#define STD .types = FLOAT_TYPES, .data = "biased, unbias: v = biased * unbias; " ROOT("v")

static const Op reduce_ops[] = {
    REDUCTION("sum", "The sum. Integers sum in i64.", typed_schema, run_sum, WIDE),
    REDUCTION("mean", "The mean.", typed_schema, run_mean, .autocast = AUTOCAST_NONE),
    REDUCTION("prod", "The product.", typed_schema, run_prod, WIDE),
    REDUCTION("var", "The variance.", spread_schema, run_spread, VAR),
    REDUCTION("std", "The standard deviation.", spread_schema, run_spread, STD),
    REDUCTION("var_mean", "The variance and the mean.", spread_schema, run_spread, VAR, .outputs = "var, mean"),
    REDUCTION("std_mean", "The standard deviation and the mean.", spread_schema, run_spread, STD,
              .outputs = "std, mean"),
    REDUCTION("norm", "The vector p-norm.",
              SCHEMA({"p", ATTR_FLOAT, .fallback = 2}, REDUCE_ATTRS, {"dtype", ATTR_DTYPE}), run_norm, WIDE),
    REDUCTION("logsumexp", "log(sum(exp(x))), without overflow.", plain_schema, run_logsumexp, WIDE),
    REDUCTION("any", "Whether any element is non-zero.", plain_schema, run_any, .data = NULL),
    REDUCTION("all", "Whether every element is non-zero.", plain_schema, run_any, .data = "all"),
    REDUCTION("count_nonzero", "The number of non-zero elements.", plain_schema, run_count_nonzero, .types = ANY_TYPE),
};
REGISTER_OP_TABLE(reduce_ops)
