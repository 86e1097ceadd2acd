// Running sums and products, in time and memory that are linear in the input.
#include "core/ops/reduce.h"

// The result has the type of `even`.
static void run_interleave(Scope *scope, Call *call) {
    const int axis = (int)attr_int(call->attrs, "axis");
    Spec result = spec_of(call->in[0]);
    result.shape[axis] += call->in[1]->shape[axis];
    Tensor *y = call->out[0] = tensor_new(scope, &result, order_of(call->in[0]));
    for (int i = 0; i < 2; i++)
        store_into(scope, slice(scope, y, axis, i, result.shape[axis], 2), call->in[i]);
}

static void grad_interleave(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const int axis = (int)attr_int(call->attrs, "axis");
    for (int i = 0; i < 2; i++)
        grads[i] = slice(scope, dy[0], axis, i, dy[0]->shape[axis], 2);
}

static const Op op_interleave = {.name = "interleave",
                                 .inputs = "even, odd",
                                 .attrs = SCHEMA({"axis", ATTR_INT}),
                                 .internal = true,
                                 .run = run_interleave,
                                 .grad = grad_interleave};

typedef enum { SUM, PRODUCT, SATURATING_PRODUCT } Scan;

// A part of a running product can overflow although the whole does not, as after a zero. The last formula stops just
// short of infinity, which a zero still cancels, and which becomes infinite in any result narrower than f64.
static const char *const steps[] = {
    [SUM] = "a, b: a + b",
    [PRODUCT] = "a, b: a * b",
    [SATURATING_PRODUCT] =
        "a, b: p = a * b; abs(p) == inf && abs(a) < inf && abs(b) < inf ? (p > 0 ? 1e308 : -1e308) : p"};

static void run_inner_scan(Scope *scope, Call *call);

// An op, so that each level frees its temporaries.
static const Op op_inner_scan = {.name = "scan",
                                 .inputs = "x",
                                 .attrs = SCHEMA({"axis", ATTR_INT}, {"scan", ATTR_INT}),
                                 .internal = true,
                                 .run = run_inner_scan};

// Scanning the pairs gives the results at the odd places, and each even one is a step on from those. Partial results
// are f64 or i64, so that they neither overflow nor cancel where a result would not.
static Tensor *scan_by_pairs(Scope *scope, Scan scan, Tensor *x, int axis) {
    const int64_t length = x->shape[axis], pairs = length / 2;
    const DType wide = dtype_is_float(x->dtype) ? BK_F64 : BK_I64;
    Tensor *even = slice(scope, x, axis, 0, length, 2);
    Tensor *odd = formula_with(scope, steps[scan],
                               TENSORS(slice(scope, even, axis, 0, pairs, 1), slice(scope, x, axis, 1, length, 2)),
                               OPTIONS(.compute = wide));
    if (pairs > 1)
        odd = call_op(scope, &op_inner_scan, TENSORS(odd), ATTRS(int_attr("axis", axis), int_attr("scan", scan)));
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    before[axis] = 1;
    after[axis] = length % 2 - 1;
    Tensor *earlier = pad_axes(scope, odd, before, after, PAD_CONSTANT, scan == SUM ? 0 : 1);
    even = formula_with(scope, steps[scan], TENSORS(earlier, even), OPTIONS(.compute = wide, .dtypes = {x->dtype}));
    return call_op(scope, &op_interleave, TENSORS(even, odd), ATTRS(int_attr("axis", axis)));
}

static void run_inner_scan(Scope *scope, Call *call) {
    call->out[0] =
        scan_by_pairs(scope, (Scan)attr_int(call->attrs, "scan"), call->in[0], (int)attr_int(call->attrs, "axis"));
}

static void run_scan(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const DType dtype = accumulator_type(call);
    const int axis = axis_attr(scope, call, x->rank);
    const Scan scan = *(const Scan *)call->op->data;
    Tensor *y = cast(scope, x, dtype_lane(dtype));
    if (!scope->error && x->rank > 0 && x->shape[axis] > 1)
        y = scan_by_pairs(scope, scan == PRODUCT && y->dtype == BK_F32 ? SATURATING_PRODUCT : scan, y, axis);
    call->out[0] = cast(scope, y == x ? clone_tensor(scope, x) : y, dtype);
}

static const AttrSchema scan_schema[] = {{"dim", ATTR_INT, ATTR_REQUIRED}, {"dtype", ATTR_DTYPE}, {0}};

static const Op scan_ops[] = {
    {.name = "cumsum",
     .summary = "Running sums along an axis.",
     .inputs = "x",
     .attrs = scan_schema,
     .autocast = AUTOCAST_F32,
     .run = run_scan,
     .data = &(const Scan){SUM}},
    {.name = "cumprod",
     .summary = "Running products along an axis.",
     .inputs = "x",
     .attrs = scan_schema,
     .autocast = AUTOCAST_F32,
     .run = run_scan,
     .data = &(const Scan){PRODUCT}},
};
REGISTER_OP_TABLE(scan_ops)
