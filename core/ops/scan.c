// Running sums and products, in time and memory that are linear in the input.
#include "core/ops/reduce.h"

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

typedef struct {
    const char *text;
    double identity;
} Scan;

// Scanning the pairs gives the results at the odd places, and each even one is a step on from those.
static Tensor *scan_by_pairs(Scope *scope, const Op *op, Tensor *x, int axis) {
    const Scan *scan = op->data;
    const int64_t length = x->shape[axis], pairs = length / 2;
    Tensor *even = slice(scope, x, axis, 0, length, 2);
    Tensor *odd =
        FORMULA(scope, scan->text, slice(scope, even, axis, 0, pairs, 1), slice(scope, x, axis, 1, length, 2));
    if (pairs > 1)
        odd = call_op(scope, op, TENSORS(odd), ATTRS(int_attr("dim", axis)));
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    before[axis] = 1;
    after[axis] = length % 2 - 1;
    even = FORMULA(scope, scan->text, pad_axes(scope, odd, before, after, PAD_CONSTANT, scan->identity), even);
    return call_op(scope, &op_interleave, TENSORS(even, odd), ATTRS(int_attr("axis", axis)));
}

static void run_scan(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const DType dtype = accumulator_type(call);
    const int axis = axis_attr(scope, call, x->rank);
    Tensor *y = cast(scope, x, dtype_lane(dtype));
    if (!scope->error && x->rank > 0 && x->shape[axis] > 1)
        y = scan_by_pairs(scope, call->op, y, axis);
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
     .data = &(const Scan){"a, b: a + b", 0}},
    {.name = "cumprod",
     .summary = "Running products along an axis.",
     .inputs = "x",
     .attrs = scan_schema,
     .autocast = AUTOCAST_F32,
     .run = run_scan,
     .data = &(const Scan){"a, b: a * b", 1}},
};
REGISTER_OP_TABLE(scan_ops)
