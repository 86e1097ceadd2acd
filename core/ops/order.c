// Maxima, minima and sorting. NaN wins every search for an extreme, and sorts as the largest.
#include "core/ops/reduce.h"

#define IS_TOP "x == top || x != x"

static void run_extreme(Scope *scope, Call *call) {
    const char *text = attr_int(call->attrs, "largest") ? "x: max(x)" : "x: min(x)";
    call->out[0] = formula_with(scope, text, inputs_of(call), OPTIONS(.axes = (uint32_t)attr_int(call->attrs, "axes")));
    if (call->wants_grad[0]) {
        call->saved[0] = call->in[0];
        call->saved[1] = call->out[0];
    }
}

static void grad_extreme(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    Tensor *x = detach(scope, call->saved[0]), *top = detach(scope, call->saved[1]);
    Tensor *ties =
        formula_with(scope, "x, top: sum(" IS_TOP ")", TENSORS(x, top),
                     OPTIONS(.compute = dtype_lane(x->dtype), .axes = (uint32_t)attr_int(call->attrs, "axes")));
    grads[0] = FORMULA(scope, "dy, x, top, ties: " IS_TOP " ? dy / ties : 0", dy[0], x, top, ties);
}

static const Op op_extreme = {.name = "extreme",
                              .inputs = "x",
                              .attrs = SCHEMA({"axes", ATTR_INT}, {"largest", ATTR_FLAG}),
                              .internal = true,
                              .run = run_extreme,
                              .grad = grad_extreme};

Tensor *extreme_over(Scope *scope, Tensor *x, uint32_t axes, bool largest) {
    REQUIRE(scope, count_over(x->shape, x->rank, axes) > 0, BK_ERROR_SHAPE,
            "input %s has no elements along the axes that are searched.", SHAPE_TEXT(x));
    return call_op(scope, &op_extreme, TENSORS(x), ATTRS(int_attr("axes", axes), int_attr("largest", largest)));
}

// The first place of `top`, counted row-major over the axes.
static Tensor *position_of(Scope *scope, Tensor *x, Tensor *top, uint32_t axes) {
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        shape[axis] = axes & AXIS(axis) ? x->shape[axis] : 1;
    const int64_t count = shape_product(shape, x->rank);
    const DType lane = dtype_is_float(x->dtype) ? counting_lane(x->dtype, count) : BK_I64;
    return formula_with(
        scope, "x, top, position, count: min(" IS_TOP " ? position : count)",
        TENSORS(detach(scope, x), top, positions(scope, x->device, x->rank, shape), integer(scope, count)),
        OPTIONS(.compute = lane, .dtypes = {BK_I64}, .axes = axes));
}

static bool wants_largest(const Call *call) { return *(const bool *)call->op->data; }

static void run_amax(Scope *scope, Call *call) {
    const uint32_t axes = reduced_axes(scope, call, call->in[0]->rank);
    call->out[0] = finish_reduction(scope, call, extreme_over(scope, call->in[0], axes, wants_largest(call)), axes);
}

static void run_argmax(Scope *scope, Call *call) {
    Tensor *x = detach(scope, call->in[0]);
    const uint32_t axes = reduced_axes(scope, call, x->rank);
    Tensor *top = extreme_over(scope, x, axes, wants_largest(call));
    call->out[0] = finish_reduction(scope, call, position_of(scope, x, top, axes), axes);
}

// Along an axis, the whole gradient goes to the element whose index is given.
static void run_max(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const uint32_t axes = reduced_axes(scope, call, x->rank);
    const bool picks = attr_given(call->attrs, "dim") && x->rank > 0 && tracks_gradients(scope, TENSORS(x));
    Tensor *top = extreme_over(scope, picks ? detach(scope, x) : x, axes, wants_largest(call));
    if (picks || call->output_count > 1) {
        Tensor *index = position_of(scope, x, detach(scope, top), axes);
        if (picks)
            top = gather_along(scope, x, axis_attr(scope, call, x->rank), index);
        call->out[1] = finish_reduction(scope, call, index, axes);
    }
    call->out[0] = finish_reduction(scope, call, top, axes);
}

// A negative `k` is all of them.
static void top_k(Scope *scope, const Call *call, int64_t k, bool largest, Tensor *results[2]) {
    Tensor *given = call->in[0], *x = given->rank ? given : unsqueeze(scope, given, 0);
    const int axis = axis_attr(scope, call, given->rank), last = x->rank - 1;
    if (!REQUIRE(scope, k <= x->shape[axis], BK_ERROR_INDEX,
                 "k is %" PRId64 ", but axis %d of input %s has only %" PRId64 " elements.", k, axis, SHAPE_TEXT(given),
                 x->shape[axis]))
        return;
    launch_top_k(scope, move_axis(scope, detach(scope, x), axis, last), k < 0 ? x->shape[axis] : k, largest, results);
    for (int i = 0; i < 2; i++)
        results[i] = contiguous(scope, move_axis(scope, results[i], last, axis));
    if (tracks_gradients(scope, TENSORS(x)))
        results[0] = gather_along(scope, x, axis, results[1]);
    for (int i = 0; i < 2 && given->rank == 0; i++)
        results[i] = reshape(scope, results[i], 0, given->shape);
}

static void run_topk(Scope *scope, Call *call) {
    top_k(scope, call, attr_int(call->attrs, "k"), attr_int(call->attrs, "largest"), call->out);
}

static void run_sort(Scope *scope, Call *call) {
    top_k(scope, call, -1, attr_int(call->attrs, "descending"), call->out);
}

static void run_argsort(Scope *scope, Call *call) {
    Tensor *results[2] = {NULL, NULL};
    top_k(scope, call, -1, attr_int(call->attrs, "descending"), results);
    call->out[0] = results[1];
}

static const AttrSchema axes_schema[] = {REDUCE_ATTRS, {0}};
static const AttrSchema axis_schema[] = {{"dim", ATTR_INT, ATTR_OPTIONAL}, {"keepdim", ATTR_FLAG}, {0}};
static const AttrSchema sort_schema[] = {{"dim", ATTR_INT, .fallback = -1}, {"descending", ATTR_FLAG}, {0}};

#define SEARCH(op, text, schema, function, largest, results)                                                           \
    {                                                                                                                  \
        .name = op, .summary = text, .inputs = "x", .outputs = results, .attrs = schema, .run = function,              \
        .data = &(const bool) {                                                                                        \
            largest                                                                                                    \
        }                                                                                                              \
    }

static const Op order_ops[] = {
    SEARCH("amax", "The maximum over any axes.", axes_schema, run_amax, true, NULL),
    SEARCH("amin", "The minimum over any axes.", axes_schema, run_amax, false, NULL),
    SEARCH("argmax", "The first position of the maximum, row-major over any axes.", axes_schema, run_argmax, true,
           NULL),
    SEARCH("argmin", "The first position of the minimum, row-major over any axes.", axes_schema, run_argmax, false,
           NULL),
    SEARCH("max", "The maximum along one axis or all, and its first position.", axis_schema, run_max, true,
           "values, indices?"),
    SEARCH("min", "The minimum along one axis or all, and its first position.", axis_schema, run_max, false,
           "values, indices?"),
    {.name = "topk",
     .summary = "The k largest or smallest elements along an axis, in order.",
     .inputs = "x",
     .outputs = "values, indices",
     .attrs = SCHEMA({"k", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, {"dim", ATTR_INT, .fallback = -1},
                     {"largest", ATTR_FLAG, .fallback = 1}),
     .run = run_topk},
    {.name = "sort",
     .summary = "A stable sort along an axis.",
     .inputs = "x",
     .outputs = "values, indices",
     .attrs = sort_schema,
     .run = run_sort},
    {.name = "argsort",
     .summary = "The indices of a stable sort.",
     .inputs = "x",
     .attrs = sort_schema,
     .run = run_argsort},
};
REGISTER_OP_TABLE(order_ops)
