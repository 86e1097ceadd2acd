// Quantisation, and the operators that take integers with their scales. Each of those is a plain operator between
// dequantisations and a quantisation, which core/onnx/quantized then runs on the integers.
#include "core/onnx/quantized/deferred.h"
#include "core/ops/quantize.h"

enum { SIGN_SHIFT = 128 }; // between int8 and uint8

// ---- Scales and zero points ----

// 0 if the input is absent.
static DType input_type(const Task *task, int position) {
    const Slot slot = input_slot(task, position);
    return slot.deferred ? slot.deferred->dtype : slot.tensor ? slot_dtype(slot) : 0;
}

// The input as a plain number, if the host has it and all of its values are equal. An absent one is 0. Else null.
static Tensor *host_number(const Task *task, int position) {
    const Slot slot = input_slot(task, position);
    if (!slot_is_given(slot))
        return number(task->scope, 0);
    if (!task->deferred || !slot.on_host || slot.tensor->rank > 1 ||
        element_count(slot.tensor) > LONGEST_HOST_PARAMETER)
        return NULL;
    const Floats list = floats_input(task, position, NULL);
    bool uniform = list.count > 0;
    for (int i = 1; i < list.count; i++)
        uniform &= list.items[i] == list.items[0];
    return uniform ? number(task->scope, list.items[0]) : NULL;
}

// Whether the input is absent, or has one value or one for each position along `axis`.
static bool fits_axis(const Task *task, int position, const Tensor *x, int64_t axis) {
    const Tensor *parameter = input_slot(task, position).tensor;
    if (!parameter || element_count(parameter) == 1)
        return true;
    return axis >= -x->rank && axis < x->rank && has_shape(parameter, 1, &x->shape[axis < 0 ? axis + x->rank : axis]);
}

// How an operator's scales lie along its integers.
typedef struct {
    int64_t axis;   // of a vector
    bool broadcast; // one with more axes broadcasts against the integers, as in matrix products
} Spread;

#define WHOLE ((Spread){1})
#define ALONG(axis) ((Spread){axis})
#define ROWS ((Spread){-2, true})
#define COLUMNS ((Spread){-1, true})

// A plain number, or a tensor that has rank 0 or the rank of `x`.
static Tensor *read_parameter(const Task *task, int position, const char *name, const Tensor *x, Spread spread) {
    Tensor *known = fits_axis(task, position, x, spread.axis) ? host_number(task, position) : NULL;
    if (known)
        return known;
    Tensor *parameter = task_input(task, position);
    if (!spread.broadcast || parameter->rank < 2)
        return spread_parameter(task->scope, parameter, name, x, spread.axis, 0);
    const Spec space = spec_of(x);
    while (require_broadcasts_to(task->scope, parameter, name, &space) && parameter->rank < x->rank)
        parameter = unsqueeze(task->scope, parameter, 0);
    return parameter;
}

static bool check_zero_type(const Task *task, DType dtype, int zero_position) {
    const DType own = input_type(task, zero_position);
    return check_quantized_type(task->scope, dtype, own ? &(Tensor){.dtype = own} : NULL);
}

// ---- To floats and back ----

// The positions of three inputs.
typedef struct {
    int values, scale, zero;
} Triple;

static Triple triple_at(int first) { return (Triple){first, first + 1, first + 2}; }

// The integers as they are stored, and their zero point in the same terms.
static Term read_integers(const Task *task, Triple at, Spread spread) {
    Scope *scope = task->scope;
    const Deferred *form = input_slot(task, at.values).deferred;
    if (!check_zero_type(task, input_type(task, at.values), at.zero))
        return (Term){failed_tensor(), failed_tensor()};
    Tensor *values = form ? form->terms[0].values : task_input(task, at.values);
    Tensor *zero = read_parameter(task, at.zero, "zero point", values, spread);
    return (Term){values, form ? affine(scope, zero, number(scope, 1), form->terms[0].zero) : zero};
}

static Slot call_linear(const Task *task, const char *op, Tensor *x, Triple at, int64_t axis, DType dtype) {
    const Attr attrs[] = {int_attr("axis", axis), int_attr("block_size", int_option(task, "block_size")),
                          int_attr("dtype", dtype)};
    return (Slot){
        CALL(task, op, ((Attrs){attrs, dtype ? 3 : 2}), x, task_input(task, at.scale), task_input(task, at.zero))};
}

// A `dtype` of 0 is that of the scale.
static Slot dequantize_as(const Task *task, Triple at, Spread spread, DType dtype) {
    Scope *scope = task->scope;
    const DType result = dtype ? dtype : input_type(task, at.scale);
    if (!task->deferred || int_option(task, "block_size") || result == BK_F64)
        return call_linear(task, "dequantize_linear", task_input(task, at.values), at, spread.axis, dtype);
    Term term = read_integers(task, at, spread);
    if (!check_scale_type(scope, input_type(task, at.scale)) || !check_scale_type(scope, result))
        return (Slot){failed_tensor()};
    term.scale = read_parameter(task, at.scale, "scale", term.values, spread);
    const Deferred form = scaled_form(scope, result, term);
    return scope->error ? (Slot){failed_tensor()} : deferred_slot(keep_deferred(scope, &form));
}

static Slot dequantize(const Task *task, Triple at, Spread spread) { return dequantize_as(task, at, spread, 0); }

static bool is_one_value(const Task *task, int position) {
    const Slot slot = input_slot(task, position);
    return !slot_is_given(slot) || (slot.tensor && element_count(slot.tensor) == 1);
}

// A value that was quantised before has lost far more than a division's last bit, so it is multiplied instead.
static void give_quantized(Task *task, Slot x, Triple at, DType dtype) {
    Scope *scope = task->scope;
    const bool simple = x.was_quantized && !x.on_host && dtype_size(dtype) <= 2 && is_one_value(task, at.scale) &&
                        is_one_value(task, at.zero) && dtype_is_float(x.deferred ? x.deferred->dtype : x.tensor->dtype);
    const Tensor *scale = simple ? host_number(task, at.scale) : NULL,
                 *zero = simple ? host_number(task, at.zero) : NULL;
    if (!scale || !zero || !isnormal((float)scale->value.real) || scale->value.real < 0) {
        const int64_t axis = has_option(task, "block_size") ? int_option(task, "axis") : 1;
        give_slot(task, call_linear(task, "quantize_linear", slot_on_device(scope, x, task->device), at, axis, dtype));
        return;
    }
    if (!check_zero_type(task, dtype, at.zero) || !check_scale_type(scope, input_type(task, at.scale)))
        return;
    const int shift = dtype == BK_I8 ? SIGN_SHIFT : 0; // products take unsigned activations
    Tensor *values = quantize_slot(scope, x, shift ? BK_U8 : dtype, scale->value.real, zero->value.real + shift);
    const Deferred form = scaled_form(scope, BK_I8, (Term){values, number(scope, shift), number(scope, 1)});
    give_slot(task, shift ? deferred_slot(keep_deferred(scope, &form)) : (Slot){values});
}

// With the scale at `position` and then the zero point, without which the type is that of the input `like`.
static void give_result(Task *task, Slot y, int position, int like) {
    const DType given = input_type(task, position + 1);
    if (!task->scope->error)
        give_quantized(task, y, triple_at(position - 1), given ? given : input_type(task, like));
}

static void run_quantize(Task *task) {
    const DType given = input_type(task, 2), asked = (DType)int_option(task, "output_dtype");
    give_quantized(task, input_slot(task, 0), triple_at(0), asked ? asked : given ? given : BK_U8);
}

static void run_dequantize(Task *task) {
    give_slot(task, dequantize_as(task, triple_at(0), ALONG(int_option(task, "axis")),
                                  (DType)int_option(task, "output_dtype")));
}

static void run_quantize_dynamic(Task *task) {
    call_op_outputs(task->scope, op_find("quantize_dynamic"), TENSORS(task_input(task, 0)), NO_ATTRS, task->out, 3);
}

// ---- Products ----

static void run_conv_integer(Task *task) {
    const Term x = read_integers(task, (Triple){0, .zero = 2}, WHOLE),
               weight = read_integers(task, (Triple){1, .zero = 3}, ALONG(0));
    task->out[0] = task_conv_integer(task, TENSORS(x.values, weight.values, x.zero, weight.zero), true);
}

static void run_matmul_integer(Task *task) {
    const Term a = read_integers(task, (Triple){0, .zero = 2}, ROWS),
               b = read_integers(task, (Triple){1, .zero = 3}, COLUMNS);
    task->out[0] = CALL(task, "matmul_integer", NO_ATTRS, a.values, b.values, a.zero, b.zero);
}

// An int32 bias is in the units of the sums: the factors' scales, and Gemm's alpha.
static Slot read_bias(const Task *task, int position, int a_scale, int b_scale) {
    Scope *scope = task->scope;
    Tensor *bias = task_input(task, position);
    if (!bias || !REQUIRE(scope, bias->dtype == BK_I32, BK_ERROR_TYPE, "the bias has type %s, but must have i32",
                          dtype_name(bias->dtype)))
        return (Slot){0};
    Tensor *unit = number(scope, has_option(task, "alpha") ? float_option(task, "alpha") : 1);
    const int positions[] = {a_scale, b_scale};
    for (int i = 0; i < COUNT_OF(positions); i++) {
        Tensor *known = host_number(task, positions[i]);
        unit = times(scope, unit, known ? known : task_input(task, positions[i]));
    }
    return (Slot){task_cast(task, times(scope, bias, unit), BK_F32)};
}

#define RUN_AS(task, name, ...) run_as(task, name, (Slot[]){__VA_ARGS__}, COUNT_OF(((Slot[]){__VA_ARGS__})))

static void run_linear_conv(Task *task) {
    const Slot x = dequantize(task, triple_at(0), WHOLE), weight = dequantize(task, triple_at(3), ALONG(0));
    give_result(task, RUN_AS(task, "Conv", x, weight, read_bias(task, 8, 1, 4)), 6, 0);
}

static void run_linear_matmul(Task *task) {
    const Slot a = dequantize_as(task, triple_at(0), ROWS, BK_F32),
               b = dequantize_as(task, triple_at(3), COLUMNS, BK_F32);
    give_result(task, RUN_AS(task, "MatMul", a, b), 6, 0);
}

static void run_gemm(Task *task) {
    const Slot a = dequantize(task, triple_at(0), WHOLE),
               b = dequantize(task, triple_at(3), ALONG(!int_option(task, "transB")));
    const Slot y = RUN_AS(task, "Gemm", a, b, read_bias(task, 6, 1, 4));
    if (slot_is_given(input_slot(task, 7)))
        give_result(task, y, 7, 0);
    else
        give_slot(task, y);
}

static void give_float_product(Task *task, Slot a, Slot b, int bias) {
    const Slot y = RUN_AS(task, "MatMul", a, b);
    give_slot(task, slot_is_given(input_slot(task, bias)) ? RUN_AS(task, "Add", y, input_slot(task, bias)) : y);
}

static void run_matmul_to_float(Task *task) {
    give_float_product(task, dequantize(task, (Triple){0, 2, 4}, ROWS), dequantize(task, (Triple){1, 3, 5}, COLUMNS),
                       6);
}

static void run_dynamic_matmul(Task *task) {
    Tensor *made[3];
    call_op_outputs(task->scope, op_find("quantize_dynamic"), TENSORS(task_input(task, 0)), NO_ATTRS, made, 3);
    Slot a = RUN_AS(task, "DequantizeLinear", {made[0]}, {made[1]}, {made[2]});
    give_float_product(task, a, dequantize(task, triple_at(1), COLUMNS), 4);
}

// ---- Other operators between a dequantisation and a quantisation. `text` names each ----

static void run_unary(Task *task) {
    Task inner = *task;
    inner.opset = has_option(task, "opset") ? (int)MIN(MAX(int_option(task, "opset"), 0), INT16_MAX) : task->opset;
    give_result(task, RUN_AS(&inner, task->node->kind->text, dequantize(task, triple_at(0), WHOLE)), 3, 0);
}

static void run_binary(Task *task) {
    const Slot a = dequantize(task, triple_at(0), WHOLE), b = dequantize(task, triple_at(3), WHOLE);
    give_result(task, RUN_AS(task, task->node->kind->text, a, b), 6, 0);
}

static void run_where(Task *task) {
    const Slot a = dequantize(task, triple_at(1), WHOLE), b = dequantize(task, triple_at(4), WHOLE);
    give_result(task, RUN_AS(task, "Where", input_slot(task, 0), a, b), 7, 1);
}

static void run_concat(Task *task) {
    const int count = (task->node->input_count - 2) / 3;
    if (!REQUIRE(task->scope, task->node->input_count == 2 + 3 * count, BK_ERROR_FORMAT,
                 "each part needs a scale and a zero point"))
        return;
    Slot *parts = scope_allocate(task->scope, (size_t)count, sizeof *parts);
    for (int i = 0; parts && i < count; i++)
        parts[i] = dequantize(task, triple_at(2 + 3 * i), WHOLE);
    if (parts)
        give_result(task, run_as(task, "Concat", parts, count), 0, 2);
}

#define MICROSOFT "com.microsoft."
#define LINEAR_OPTIONS "axis:int=1 block_size:int=0 output_dtype:type "
#define QUANTIZE(name)                                                                                                 \
    { name, run_quantize, "x, scale$, zero$?", LINEAR_OPTIONS "saturate:flag precision:0|1", .quantizes = true }
#define DEQUANTIZE(name)                                                                                               \
    { name, run_dequantize, "x, scale$, zero$?", LINEAR_OPTIONS, .quantizes = true }
#define PAIR "a, a_scale$, a_zero$?, b, b_scale$, b_zero$?, "
#define UNARY(name, options)                                                                                           \
    {                                                                                                                  \
        MICROSOFT "QLinear" name, run_unary, "x, x_scale$, x_zero$?, y_scale$, y_zero$?", options, name,               \
            .quantizes = true                                                                                          \
    }
#define BINARY(name)                                                                                                   \
    { MICROSOFT "QLinear" name, run_binary, PAIR "y_scale$, y_zero$?", NULL, name, .quantizes = true }

const Operator quantized_operators[] = {
    QUANTIZE("QuantizeLinear"),
    DEQUANTIZE("DequantizeLinear"),
    {"DynamicQuantizeLinear", run_quantize_dynamic, "x", .outputs = 3, .quantizes = true},
    {"ConvInteger", run_conv_integer, "x, weight, x_zero$?, weight_zero$?", WINDOW_OPTIONS "group:int=1",
     .quantizes = true},
    {"MatMulInteger", run_matmul_integer, "a, b, a_zero$?, b_zero$?", .quantizes = true},
    {"QLinearConv", run_linear_conv, PAIR "y_scale$, y_zero$, bias?", WINDOW_OPTIONS "group:int=1", .quantizes = true},
    {"QLinearMatMul", run_linear_matmul, PAIR "y_scale$, y_zero$", .quantizes = true},
    QUANTIZE(MICROSOFT "QuantizeLinear"),
    DEQUANTIZE(MICROSOFT "DequantizeLinear"),
    {MICROSOFT "DynamicQuantizeMatMul", run_dynamic_matmul, "a, b, b_scale$, b_zero$?, bias?", .quantizes = true},
    {MICROSOFT "MatMulIntegerToFloat", run_matmul_to_float, "a, b, a_scale$, b_scale$, a_zero$?, b_zero$?, bias?",
     .quantizes = true},
    {MICROSOFT "QGemm", run_gemm, PAIR "c?, y_scale$?, y_zero$?", "alpha:float=1 beta:float=1 transA:flag transB:flag",
     .quantizes = true},
    {MICROSOFT "QLinearConcat", run_concat, "y_scale$, y_zero$, parts...", "axis:int", .quantizes = true},
    {MICROSOFT "QLinearWhere", run_where, "condition, " PAIR "y_scale$, y_zero$", .quantizes = true},
    BINARY("Add"),
    BINARY("Mul"),
    UNARY("AveragePool", WINDOW_OPTIONS "ceil_mode:flag count_include_pad:flag channels_last:0"),
    UNARY("GlobalAveragePool", "channels_last:0"),
    UNARY("LeakyRelu", "alpha:float=0.01"),
    UNARY("Sigmoid", NULL),
    UNARY("Softmax", "axis:int=-1 opset:int"),
    {0},
};
