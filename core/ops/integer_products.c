// Convolutions and matrix products of 8-bit integers: sums of (x - x_zero) * (weight - weight_zero).
//
// Backends have one form: unsigned x with a zero point that the host knows, by signed weights without one. Every other
// form is that product, less terms that need only the sums of one factor.
#include "core/ops/window.h"

enum { SIGN_SHIFT = 128 }; // between int8 and uint8

typedef struct {
    Tensor *values;
    int host_zero; // the zero point that the kernel takes off
    Tensor *zero;  // one that it does not, or null
} Factor;

// A transposed matrix, such as the keys of attention, stays one.
static Tensor *shifted(Scope *scope, Tensor *x, DType dtype) {
    const int last = x->rank - 1;
    const bool transposed = x->strides[last - 1] == 1 && x->strides[last] > 1;
    Tensor *y = formula_with(scope, dtype == BK_U8 ? "x: x + 128" : "x: x - 128",
                             TENSORS(transposed ? transpose(scope, x, last - 1, last) : x),
                             OPTIONS(.compute = BK_F32, .dtypes = {dtype}));
    return transposed ? transpose(scope, y, last - 1, last) : y;
}

static Factor read_factor(Scope *scope, Tensor *values, Tensor *zero, DType wanted) {
    if (!REQUIRE(scope, values->dtype == BK_U8 || values->dtype == BK_I8, BK_ERROR_TYPE,
                 "a factor has type %s, but must have u8 or i8.", dtype_name(values->dtype)))
        return (Factor){failed_tensor()};
    const int shift = values->dtype == wanted ? 0 : wanted == BK_U8 ? SIGN_SHIFT : -SIGN_SHIFT;
    Factor factor = {shift ? shifted(scope, values, wanted) : values};
    if (zero && zero->kind != TENSOR_NUMBER) {
        factor.zero = shift ? formula_with(scope, "zero, shift: zero + shift", TENSORS(zero, number(scope, shift)),
                                           OPTIONS(.compute = BK_F32))
                            : zero;
        return factor;
    }
    const double known = (!zero                         ? 0
                          : dtype_is_float(zero->dtype) ? zero->value.real
                                                        : (double)zero->value.integer) +
                         shift;
    if (wanted == BK_U8 && known >= 0 && known <= UINT8_MAX)
        factor.host_zero = (int)known;
    else if (known != 0)
        factor.zero = number(scope, known);
    return factor;
}

// ---- The backends' form ----

// Doubles hold every sum exactly. The rounding is for algorithms that transform their inputs.
static Tensor *as_doubles(Scope *scope, Tensor *x, int zero) {
    return formula_with(scope, "x, zero: x - zero", TENSORS(x, number(scope, zero)), OPTIONS(.compute = BK_F64));
}

static Tensor *from_doubles(Scope *scope, Tensor *sums) {
    return formula_with(scope, "x: round(x)", TENSORS(sums), OPTIONS(.dtypes = {BK_I32}));
}

static Tensor *convolve(Scope *scope, const Factor *x, Tensor *weight, const Window *window, const int64_t *shape) {
    if (scope->error || weight->device->backend->integer_kernels)
        return launch_integer_conv(scope, x->values, x->host_zero, weight, window, shape);
    return from_doubles(scope, launch_conv(scope, JOB_CONV, as_doubles(scope, x->values, x->host_zero),
                                           as_doubles(scope, weight, 0), NULL, window, shape));
}

static Tensor *multiply(Scope *scope, Tensor *a, Tensor *b, const void *data) {
    const int zero = *(const int *)data;
    if (scope->error || b->device->backend->integer_kernels)
        return launch_integer_matmul(scope, a, zero, b);
    return from_doubles(scope, launch_matmul(scope, as_doubles(scope, a, zero), as_doubles(scope, b, 0), NULL));
}

// ---- The other zero points ----

typedef struct {
    bool exact;
    int64_t depth;                // the number of terms in each sum
    Tensor *x_sums, *weight_sums; // of the factors as the kernel sees them; each is needed if the other has a `zero`
} Correction;

static DType lane_of(const Correction *correction) { return correction->exact ? BK_I64 : BK_F32; }

static Tensor *sum_factor(Scope *scope, const Correction *correction, const Factor *factor, uint32_t axes) {
    return formula_with(scope, factor->host_zero ? "x, zero: sum(x - zero)" : "x, zero: sum(x)",
                        TENSORS(factor->values, number(scope, factor->host_zero)),
                        OPTIONS(.compute = lane_of(correction), .axes = axes));
}

static Tensor *correct(Scope *scope, Tensor *product, const Factor *x, const Factor *weight,
                       const Correction *correction) {
#define NAMES "product, x_zero, x_sums, weight_zero, weight_sums, depth: "
    const char *text = !weight->zero ? NAMES "product - x_zero * weight_sums"
                       : !x->zero    ? NAMES "product - weight_zero * x_sums"
                                     : NAMES "product - x_zero * weight_sums - weight_zero * (x_sums - x_zero * depth)";
#undef NAMES
    if (!x->zero && !weight->zero)
        return product;
    const Spec result = spec_of(product);
    require_broadcasts_to(scope, x->zero, "the first zero point", &result);
    require_broadcasts_to(scope, weight->zero, "the second zero point", &result);
    return formula_with(scope, text,
                        TENSORS(product, x->zero, correction->x_sums, weight->zero, correction->weight_sums,
                                number(scope, (double)correction->depth)),
                        OPTIONS(.compute = lane_of(correction), .dtypes = {correction->exact ? BK_I32 : BK_F32}));
}

// The kernel pads with the zero point that it knows, so any other is written around the input.
static Tensor *pad_with_zero(Scope *scope, const Factor *x, Geometry *geometry) {
    Spec spec = spec_of(x->values);
    for (int axis = 0; axis < geometry->dims; axis++)
        spec.shape[axis + 2] += geometry->window.pad_before[axis] + geometry->pad_after[axis];
    if (has_shape(x->values, spec.rank, spec.shape))
        return x->values;
    Tensor *padded = tensor_new(scope, &spec, CHANNELS_LAST), *middle = padded;
    store_into(scope, padded, x->zero);
    for (int axis = 0; axis < geometry->dims && !scope->error; axis++) {
        const int64_t start = geometry->window.pad_before[axis];
        middle = slice(scope, middle, axis + 2, start, start + x->values->shape[axis + 2], 1);
        geometry->window.pad_before[axis] = geometry->pad_after[axis] = 0;
    }
    store_into(scope, middle, x->values);
    return padded;
}

// The sum of what each output's window covers, as a convolution with ones that has one output for each group.
static Tensor *sum_windows(Scope *scope, const Factor *x, const Tensor *weight, const Window *window,
                           const int64_t *shape) {
    Spec ones = spec_of(weight), sums = {.rank = weight->rank};
    memcpy(sums.shape, shape, (size_t)sums.rank * sizeof *shape);
    ones.shape[0] = sums.shape[1] = window->groups;
    Tensor *each = convolve(scope, x, tensor_full(scope, &ones, CHANNELS_LAST, 1), window, sums.shape);
    if (window->groups == 1 || window->groups == shape[1])
        return each;
    return call_named(scope, "repeat_interleave", TENSORS(each),
                      ATTRS(int_attr("repeats", shape[1] / window->groups), int_attr("dim", 1)));
}

static void run_conv_integer(Scope *scope, Call *call) {
    Geometry geometry = {0};
    int64_t shape[MAX_RANK];
    Tensor *batch = read_conv_shapes(scope, call, false, &geometry, shape);
    Factor x = read_factor(scope, batch, call->in[2], BK_U8),
           weight = read_factor(scope, call->in[1], call->in[3], BK_I8);
    if (!count_windows(scope, batch, &geometry, false, shape) ||
        !REQUIRE(scope, !x.zero || element_count(x.zero) == 1, BK_ERROR_SHAPE,
                 "the input's zero point has shape %s, but must be one number.", SHAPE_TEXT(x.zero)) ||
        !REQUIRE(scope, !weight.zero || element_count(weight.zero) == 1 || element_count(weight.zero) == shape[1],
                 BK_ERROR_SHAPE, "the weight's zero point has shape %s, but needs 1 or %" PRId64 " values.",
                 SHAPE_TEXT(weight.zero), shape[1]))
        return;
    const int rank = batch->rank;
    Correction correction = {attr_int(call->attrs, "exact"), element_count(weight.values) / shape[1]};
    if (x.zero) {
        x.zero = x.zero->rank ? reshape(scope, x.zero, 0, shape) : x.zero;
        x.values = pad_with_zero(scope, &x, &geometry);
        correction.weight_sums =
            along_axis(scope, sum_factor(scope, &correction, &weight, all_axes(rank) & ~AXIS(0)), 1, rank);
    }
    if (weight.zero) {
        weight.zero = weight.zero->rank ? along_axis(scope, weight.zero, 1, rank) : weight.zero;
        correction.x_sums = sum_windows(scope, &x, call->in[1], &geometry.window, shape);
    }
    Tensor *product = convolve(scope, &x, weight.values, &geometry.window, shape);
    call->out[0] = batched_like(scope, correct(scope, product, &x, &weight, &correction), call->in[0]);
}

static bool is_constant_along(const Tensor *zero, int from_end) {
    return !zero || zero->rank < from_end || zero->shape[zero->rank - from_end] == 1;
}

// Zero points broadcast against their factors, and may vary with the rows of `a` and the columns of `b`.
static void run_matmul_integer(Scope *scope, Call *call) {
    Tensor *left = call->in[0], *right = call->in[1];
    if (!REQUIRE(scope, left->rank && right->rank, BK_ERROR_SHAPE, "cannot multiply %s by %s: both need an axis.",
                 SHAPE_TEXT(left), SHAPE_TEXT(right)))
        return;
    const Factor a = read_factor(scope, left->rank == 1 ? unsqueeze(scope, left, 0) : left, call->in[2], BK_U8);
    const Factor b = read_factor(scope, right->rank == 1 ? unsqueeze(scope, right, 1) : right, call->in[3], BK_I8);
    if (!REQUIRE(scope, is_constant_along(a.zero, 1) && is_constant_along(b.zero, 2), BK_ERROR_SHAPE,
                 "a zero point may not vary along the axis that the product sums over."))
        return;
    Correction correction = {attr_int(call->attrs, "exact"), left->shape[left->rank - 1]};
    if (b.zero)
        correction.x_sums = sum_factor(scope, &correction, &a, AXIS(a.values->rank - 1));
    if (a.zero)
        correction.weight_sums = sum_factor(scope, &correction, &b, AXIS(b.values->rank - 2));
    Tensor *y =
        correct(scope, broadcast_product(scope, a.values, b.values, multiply, &a.host_zero), &a, &b, &correction);
    if (scope->error)
        return;
    const uint32_t added = (left->rank == 1 ? AXIS(y->rank - 2) : 0) | (right->rank == 1 ? AXIS(y->rank - 1) : 0);
    call->out[0] = added ? drop_axes(scope, y, added) : y;
}

// The result is int32. Without `exact`, it is float32 where zero points are taken off after the kernel.
#define EXACT_ATTR                                                                                                     \
    { "exact", ATTR_FLAG, .fallback = 1 }

static const Op integer_product_ops[] = {
    {.name = "conv_integer",
     .inputs = "x, weight, x_zero~?, weight_zero~?",
     .attrs = SCHEMA(CONV_ATTRS, EXACT_ATTR),
     .internal = true,
     .run = run_conv_integer},
    {.name = "matmul_integer",
     .inputs = "a, b, a_zero~?, b_zero~?",
     .attrs = SCHEMA(EXACT_ATTR),
     .internal = true,
     .run = run_matmul_integer},
};
REGISTER_OP_TABLE(integer_product_ops)
