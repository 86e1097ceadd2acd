// Between real numbers and the integers that stand for them: x = (q - zero) * scale.
#include "core/ops/quantize.h"

static bool has_block_shape(const Tensor *parameter, const Tensor *x, int axis, int64_t block_size) {
    Spec blocks = spec_of(x);
    blocks.shape[axis] = x->shape[axis] / block_size + (x->shape[axis] % block_size != 0);
    return has_shape(parameter, blocks.rank, blocks.shape);
}

Tensor *spread_parameter(Scope *scope, Tensor *parameter, const char *name, const Tensor *x, int64_t axis,
                         int64_t block_size) {
    if (!parameter || scope->error || !parameter->rank)
        return parameter;
    if (parameter->rank == 1 && parameter->shape[0] == 1)
        return reshape(scope, parameter, 0, parameter->shape);
    const int along = normal_axis(scope, axis, x->rank);
    const bool fits = x->rank && (block_size ? has_block_shape(parameter, x, along, block_size)
                                             : has_shape(parameter, 1, &x->shape[along]));
    if (!REQUIRE(scope, fits, BK_ERROR_SHAPE,
                 "the %s has shape %s, but needs one value, or one for each %s along axis %d of input %s.", name,
                 SHAPE_TEXT(parameter), block_size ? "block" : "position", along, SHAPE_TEXT(x)))
        return failed_tensor();
    if (!block_size)
        return along_axis(scope, parameter, along, x->rank);
    Tensor *blocks = FORMULA(scope, "i, size: i / size", positions(scope, x->device, 1, &x->shape[along]),
                             integer(scope, block_size));
    return select_along(scope, parameter, along, blocks);
}

bool check_quantized_type(Scope *scope, DType dtype, const Tensor *zero) {
    return REQUIRE(scope, dtype_is_integer(dtype) && dtype_size(dtype) <= 4, BK_ERROR_TYPE,
                   "quantised values must be integers of up to 32 bits, not %s.", dtype_name(dtype)) &&
           REQUIRE(scope, !zero || zero->dtype == dtype, BK_ERROR_TYPE,
                   "the zero point has type %s, but the quantised values have %s.", dtype_name(zero->dtype),
                   dtype_name(dtype));
}

bool check_scale_type(Scope *scope, DType dtype) {
    return REQUIRE(scope, dtype_is_float(dtype), BK_ERROR_TYPE, "a scale must have a floating type, not %s.",
                   dtype_name(dtype));
}

// x, the scale and the zero point, in shapes that broadcast.
static void line_up(Scope *scope, const Call *call, Tensor *operands[3]) {
    static const char *const names[] = {NULL, "scale", "zero point"};
    Tensor *x = call->in[0];
    const int64_t size = attr_int(call->attrs, "block_size"), axis = attr_int(call->attrs, "axis");
    const int along = size && x->rank ? normal_axis(scope, axis, x->rank) : 0;
    // Whole blocks get an axis of their own. The scales then need no copy, and a plan dequantises weights only once.
    bool splits = size && x->rank && x->rank < MAX_RANK && x->shape[along] % size == 0;
    for (int i = 1; i < 3; i++)
        splits = splits && (!call->in[i] || has_block_shape(call->in[i], x, along, size));
    operands[0] = x;
    if (splits) {
        Spec split = spec_of(unsqueeze(scope, x, along + 1));
        split.shape[along] /= size;
        split.shape[along + 1] = size;
        operands[0] = reshape(scope, x, split.rank, split.shape);
    }
    for (int i = 1; i < 3; i++)
        operands[i] = splits && call->in[i] ? unsqueeze(scope, call->in[i], along + 1)
                                            : spread_parameter(scope, call->in[i], names[i], x, axis, size);
}

static void run_quantize(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *zero = call->in[2], *in[3];
    const DType dtype = dtype_or(call, zero ? zero->dtype : BK_U8);
    if (!check_quantized_type(scope, dtype, zero) || !check_scale_type(scope, call->in[1]->dtype))
        return;
    line_up(scope, call, in);
    // As constants, the bounds tell a backend that the result fits its type.
#define QUANTIZE(bounds) "x, scale, zero, low, high: clip(round(x / scale) + zero, " bounds ")"
    const char *text = dtype == BK_U8   ? QUANTIZE("0, 255")
                       : dtype == BK_I8 ? QUANTIZE("-128, 127")
                                        : QUANTIZE("low, high");
#undef QUANTIZE
    const bool is_wide = x->dtype == BK_F64 || dtype_size(dtype) == 4;
    Tensor *y =
        formula_with(scope, text,
                     TENSORS(in[0], in[1], or_number(scope, in[2], 0), number(scope, (double)dtype_lowest(dtype)),
                             number(scope, (double)dtype_highest(dtype))),
                     OPTIONS(.compute = is_wide ? BK_F64 : BK_F32, .dtypes = {dtype}));
    call->out[0] = reshape(scope, y, x->rank, x->shape);
}

static void run_dequantize(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *in[3];
    const DType dtype = dtype_or(call, call->in[1]->dtype);
    if (!check_quantized_type(scope, x->dtype, call->in[2]) || !check_scale_type(scope, call->in[1]->dtype) ||
        !check_scale_type(scope, dtype))
        return;
    line_up(scope, call, in);
    Tensor *y = formula_with(scope, in[2] ? "x, scale, zero: (x - zero) * scale" : "x, scale, zero: x * scale",
                             (Tensors){in, 3}, OPTIONS(.compute = dtype_lane(dtype), .dtypes = {dtype}));
    call->out[0] = reshape(scope, y, x->rank, x->shape);
}

// To uint8, over the smallest range that holds zero and all of x.
static void run_quantize_dynamic(Scope *scope, Call *call) {
    static const char text[] = "least, most: low = minimum(least, 0); high = maximum(most, 0); "
                               "scale = high == low ? 1 : (high - low) / 255; scale; round(clip(-low / scale, 0, 255))";
    Tensor *x = call->in[0], *range[2], *parameters[2];
    if (element_count(x))
        formula_outputs(scope, "x: min(x); max(x)", TENSORS(x), OPTIONS(.compute = BK_F32, .axes = all_axes(x->rank)),
                        range);
    else
        range[0] = range[1] = tensor_full(scope, &(Spec){BK_F32, .device = x->device}, ROW_MAJOR, 0);
    formula_outputs(scope, text, (Tensors){range, 2}, OPTIONS(.dtypes = {BK_F32, BK_U8}), parameters);
    for (int i = 0; i < 2; i++)
        call->out[1 + i] = reshape(scope, parameters[i], 0, x->shape);
    call->out[0] = formula_with(scope, "x, scale, zero: clip(round(x / scale) + zero, 0, 255)",
                                TENSORS(x, call->out[1], call->out[2]), OPTIONS(.compute = BK_F32, .dtypes = {BK_U8}));
}

static const AttrSchema linear_schema[] = {
    {"axis", ATTR_INT, .fallback = 1}, {"block_size", ATTR_INT, ATTR_NOT_NEGATIVE}, {"dtype", ATTR_DTYPE}, {0}};

static const Op quantize_ops[] = {
    {.name = "quantize_linear",
     .inputs = "x, scale, zero?",
     .attrs = linear_schema,
     .internal = true,
     .run = run_quantize},
    {.name = "dequantize_linear",
     .inputs = "x, scale, zero?",
     .attrs = linear_schema,
     .internal = true,
     .run = run_dequantize},
    {.name = "quantize_dynamic",
     .inputs = "x",
     .outputs = "y, scale, zero",
     .types = FLOAT_TYPES,
     .internal = true,
     .run = run_quantize_dynamic},
};
REGISTER_OP_TABLE(quantize_ops)
