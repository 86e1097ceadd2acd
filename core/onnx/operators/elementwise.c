// Operators that work element by element.
#include "core/onnx/operators/operator.h"

static void run_unary(Task *task) { task->out[0] = CALL(task, task->node->kind->text, NO_ATTRS, task_input(task, 0)); }

// The formula takes the input, then the attributes in their listed order.
static void run_formula(Task *task) {
    Tensor *inputs[FORMULA_MAX_INPUTS] = {task_input(task, 0)};
    for (int i = 0; i < task->node->option_count; i++)
        inputs[1 + i] = number(task->scope, task->node->options[i].real);
    const DType dtype = inputs[0]->dtype;
    task->out[0] = formula_with(task->scope, task->node->kind->text, (Tensors){inputs, 1 + task->node->option_count},
                                OPTIONS(.compute = dtype_is_float(dtype) ? dtype : BK_F64, .dtypes = {dtype}));
}

// The op's one attribute is the node's alpha.
static void run_with_alpha(Task *task) {
    const char *op = task->node->kind->text;
    task->out[0] =
        CALL(task, op, ATTRS(float_attr(op_find(op)->attrs[0].name, float_option(task, "alpha"))), task_input(task, 0));
}

static void run_hard_sigmoid(Task *task) {
    if (float_option(task, "alpha") == (float)(1.0 / 6) && float_option(task, "beta") == 0.5)
        task->out[0] = CALL(task, "hardsigmoid", NO_ATTRS, task_input(task, 0));
    else
        run_formula(task);
}

static void run_gelu(Task *task) {
    task->out[0] =
        CALL(task, "gelu", ATTRS(int_attr("approximate", int_option(task, "approximate"))), task_input(task, 0));
}

static void run_is_inf(Task *task) {
    Scope *scope = task->scope;
    task->out[0] = formula_with(scope, "x, low, high: x == inf && high || x == -inf && low",
                                TENSORS(task_input(task, 0), integer(scope, int_option(task, "detect_negative")),
                                        integer(scope, int_option(task, "detect_positive"))),
                                OPTIONS(.floating = true, .dtypes = {BK_BOOL}));
}

// Lines the axes of `b` up with those of `a` from `axis` on, as opset 6 does.
static Tensor *aligned(Task *task, const Tensor *a, Tensor *b, int axis) {
    for (int rank = axis + b->rank; b->rank && rank < a->rank; rank++)
        b = unsqueeze(task->scope, b, b->rank);
    return b;
}

static void read_pair(Task *task, Tensor **a, Tensor **b) {
    const Slot first = input_slot(task, 0), second = input_slot(task, 1);
    if (first.on_host && !second.on_host) {
        *b = task_input(task, 1);
        *a = task_operand(task, 0, *b);
    } else {
        *a = task_input(task, 0);
        *b = task_operand(task, 1, *a);
    }
    if (int_option(task, "broadcast") && has_option(task, "axis"))
        *b = aligned(task, *a, *b, axis_option(task, "axis", (*a)->rank));
}

static void run_binary(Task *task) {
    Tensor *a, *b;
    read_pair(task, &a, &b);
    task->out[0] = CALL(task, task->node->kind->text, NO_ATTRS, a, b);
}

static void run_div(Task *task) {
    Tensor *a, *b;
    read_pair(task, &a, &b);
    task->out[0] =
        CALL(task, "div", ATTRS(string_attr("rounding_mode", dtype_is_float(a->dtype) ? "none" : "trunc")), a, b);
}

static void run_mod(Task *task) {
    Tensor *a, *b;
    read_pair(task, &a, &b);
    task->out[0] = CALL(task, int_option(task, "fmod") ? "fmod" : "remainder", NO_ATTRS, a, b);
    if (task->opset >= 28 && !int_option(task, "fmod") && dtype_is_float(task->out[0]->dtype))
        task->out[0] = FORMULA(task->scope, "rest, b: b < 0 ? -abs(rest) : abs(rest)", task->out[0], b); // signs a zero
}

// The result has the base's type, whatever the exponent's.
static void run_pow(Task *task) {
    Tensor *base = task_input(task, 0), *exponent = task_operand(task, 1, base);
    if (int_option(task, "broadcast") && has_option(task, "axis"))
        exponent = aligned(task, base, exponent, axis_option(task, "axis", base->rank));
    if (!dtype_is_float(base->dtype) && dtype_is_float(exponent->dtype))
        exponent = task_cast(task, exponent, BK_F64);
    task->out[0] = task_cast(task, CALL(task, "pow", NO_ATTRS, base, exponent), base->dtype);
}

// A negative count, or one past the type's width, leaves only copies of the sign bit or zeros.
static void run_bit_shift(Task *task) {
    static const char left[] = "x, n: n < 0 || n > 63 ? 0 : x * pow(2, n < 0 || n > 63 ? 0 : n)";
    static const char right[] = "x, n: kept = x < 0 ? -1 - x : x; all = n < 0 || n > 62; "
                                "shifted = all ? 0 : kept / pow(2, all ? 0 : n); x < 0 ? -1 - shifted : shifted";
    task->out[0] =
        FORMULA(task->scope, int_option(task, "direction") ? right : left, task_input(task, 0), task_input(task, 1));
}

static void run_variadic(Task *task) {
    Tensor *y = task_input(task, 0);
    for (int i = 1; i < task->node->input_count; i++)
        y = CALL(task, task->node->kind->text, NO_ATTRS, y, task_operand(task, i, y));
    task->out[0] = y;
}

static void run_mean(Task *task) {
    run_variadic(task);
    task->out[0] = CALL(task, "div", NO_ATTRS, task->out[0], integer(task->scope, task->node->input_count));
}

static void run_prelu(Task *task) {
    Tensor *x = task_input(task, 0), *slope = task_input(task, 1);
    if (task->opset < 7 && slope->rank == 1)
        slope = aligned(task, x, slope, 1);
    const int channel = slope->rank - x->rank + 1;
    const int64_t count = element_count(slope);
    const bool per_channel = x->rank > 1 && channel >= 0 && slope->shape[channel] == count && x->shape[1] == count;
    if (dtype_is_float(x->dtype) && slope->rank <= x->rank && (count == 1 || per_channel))
        task->out[0] = CALL(task, "prelu", NO_ATTRS, x, RESHAPED(task, slope, count));
    else
        task->out[0] = FORMULA(task->scope, "x, slope: x > 0 ? x : x * slope", x, slope);
}

static Tensor *clip_bound(Task *task, int position, const char *name, const Tensor *x) {
    return has_option(task, name) ? number(task->scope, float_option(task, name)) : task_operand(task, position, x);
}

static bool is_real_number(const Tensor *x) { return x && x->kind == TENSOR_NUMBER && dtype_is_float(x->dtype); }

static void run_clip(Task *task) {
    Tensor *x = task_input(task, 0), *low = clip_bound(task, 1, "min", x), *high = clip_bound(task, 2, "max", x);
    if (is_real_number(low) && is_real_number(high) && low->value.real <= high->value.real)
        task->out[0] = CALL(task, "hardtanh",
                            ATTRS(float_attr("min_val", low->value.real), float_attr("max_val", high->value.real)), x);
    else
        task->out[0] = low || high ? CALL(task, "clamp", NO_ATTRS, x, low, high) : x;
}

static void run_where(Task *task) {
    const int first = input_slot(task, 1).on_host ? 2 : 1;
    Tensor *choices[3] = {task_input(task, 0)};
    choices[first] = task_input(task, first);
    choices[3 - first] = task_operand(task, 3 - first, choices[first]);
    task->out[0] = call_named(task->scope, "where", (Tensors){choices, 3}, NO_ATTRS);
}

static void run_cast(Task *task) {
    const Slot like = input_slot(task, 1);
    if (!REQUIRE(task->scope, like.tensor || has_option(task, "to"), BK_ERROR_FORMAT, "it lacks the attribute to"))
        return;
    const DType dtype = like.tensor ? slot_dtype(like) : (DType)int_option(task, "to");
    if (dtype != BK_F16)
        task->half_type = 0; // a float32 result is just that. Otherwise a widened value has nothing to convert
    task->out[0] = task_cast(task, task_input(task, 0), task->half_type ? task->half_type : dtype);
}

Operator operator_for_op(const Op *op) {
    const bool takes_two = strchr(op->inputs, ',');
    return (Operator){op->onnx, takes_two ? run_binary : run_unary, takes_two ? "a, b" : "x", NULL, op->name};
}

#define UNARY(name, op)                                                                                                \
    { name, run_unary, "x", NULL, op }
#define BINARY(name, op)                                                                                               \
    { name, run_binary, "a, b", OLD_BROADCAST, op }
#define OLD_BROADCAST "broadcast:flag axis:int"
// These matter only to the 8-bit floating types.
#define CAST_OPTIONS "saturate:flag round_mode:string"

const Operator elementwise_operators[] = {
    UNARY("BitwiseNot", "bitwise_not"),
    UNARY("Expm1", "expm1"),
    UNARY("HardSwish", "hardswish"),
    UNARY("IsNaN", "isnan"),
    UNARY("Log1p", "log1p"),
    UNARY("Mish", "mish"),
    UNARY("Not", "logical_not"),
    UNARY("Softplus", "softplus"),
    UNARY("Softsign", "softsign"),
    {"Acosh", run_formula, "x", NULL, "x: log(x + sqrt(x - 1) * sqrt(x + 1))"},
    {"Asinh", run_formula, "x", NULL,
     "x: a = x < 0 ? -x : x; m = a > 1e9 ? log(a) + 0.6931471805599453 : log1p(a + a * a / (1 + sqrt(1 + a * a))); x < "
     "0 ? -m : m"},
    {"Celu", run_with_alpha, "x", "alpha:float=1", "celu"},
    {"Elu", run_with_alpha, "x", "alpha:float=1", "elu"},
    {"Gelu", run_gelu, "x", "approximate:none|tanh"},
    {"HardSigmoid", run_hard_sigmoid, "x", "alpha:float=0.2 beta:float=0.5",
     "x, alpha, beta: clip(alpha * x + beta, 0, 1)"},
    {"IsInf", run_is_inf, "x", "detect_negative:flag=1 detect_positive:flag=1"},
    {"LeakyRelu", run_with_alpha, "x", "alpha:float=0.01", "leaky_relu"},
    {"Relu", run_unary, "x", NULL, "relu", .half_rule = HALF_SELECTS},
    {"Selu", run_formula, "x", "alpha:float=1.67326324 gamma:float=1.05070099",
     "x, alpha, gamma: gamma * (x > 0 ? x : alpha * expm1(x > 0 ? 0 : x))"},
    {"Shrink", run_formula, "x", "bias:float=0 lambd:float=0.5",
     "x, bias, lambd: x < -lambd ? x + bias : x > lambd ? x - bias : 0"},
    {"Swish", run_formula, "x", "alpha:float=1", "x, alpha: x * sigmoid(alpha * x)"},
    {"ThresholdedRelu", run_formula, "x", "alpha:float=1", "x, alpha: x > alpha ? x : 0"},
    BINARY("Add", "add"),
    BINARY("And", "logical_and"),
    BINARY("BitwiseAnd", "bitwise_and"),
    BINARY("BitwiseOr", "bitwise_or"),
    BINARY("BitwiseXor", "bitwise_xor"),
    BINARY("Equal", "eq"),
    BINARY("Greater", "gt"),
    BINARY("GreaterOrEqual", "ge"),
    BINARY("Less", "lt"),
    BINARY("LessOrEqual", "le"),
    BINARY("Mul", "mul"),
    BINARY("Or", "logical_or"),
    BINARY("Sub", "sub"),
    BINARY("Xor", "logical_xor"),
    {"BitShift", run_bit_shift, "x, count", "direction:LEFT|RIGHT"},
    {"Div", run_div, "a, b", OLD_BROADCAST},
    {"Mod", run_mod, "a, b", "fmod:flag"},
    {"Pow", run_pow, "base=, exponent", OLD_BROADCAST},
    {"PRelu", run_prelu, "x, slope"},
    {"Max", run_variadic, "x...", NULL, "maximum"},
    {"Mean", run_mean, "x...", NULL, "add"},
    {"Min", run_variadic, "x...", NULL, "minimum"},
    {"Sum", run_variadic, "x...", NULL, "add"},
    {"Clip", run_clip, "x, min?, max?", "min:float max:float", .half_rule = HALF_SELECTS},
    {"Where", run_where, "condition, a, b", .half_rule = HALF_SELECTS},
    {"Cast", run_cast, "x", "to:type " CAST_OPTIONS, .half_rule = HALF_SELECTS},
    {"CastLike", run_cast, "x, like#", CAST_OPTIONS, .half_rule = HALF_SELECTS},
    {0},
};
