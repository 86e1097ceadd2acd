// Copies that reverse, rotate, repeat or mask.
#include "core/ops/common.h"

static void run_flip(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const uint32_t axes = attr_find(call->attrs, "dims")->count ? attr_axes(scope, call->attrs, "dims", x->rank) : 0;
    int64_t strides[MAX_RANK], offset = x->offset;
    for (int axis = 0; axis < x->rank; axis++) {
        const bool flipped = axes & AXIS(axis) && element_count(x) > 0;
        strides[axis] = flipped ? -x->strides[axis] : x->strides[axis];
        offset += flipped ? (x->shape[axis] - 1) * x->strides[axis] : 0;
    }
    call->out[0] = tensor_new_like(scope, x, x->dtype);
    store_into(scope, call->out[0], tensor_alias(scope, x, x->rank, x->shape, strides, offset));
}

static void grad_flip(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    grads[0] = call_op(scope, call->op, TENSORS(dy[0]), call->attrs);
}

static Tensor *roll_axis(Scope *scope, Tensor *x, int axis, int64_t shift, bool back) {
    if (x->rank == 0 || element_count(x) == 0)
        return clone_tensor(scope, x);
    const int64_t extent = x->shape[axis], start = (back ? extent + shift % extent : extent - shift % extent) % extent;
    return concatenate(scope, TENSORS(slice(scope, x, axis, start, extent, 1), slice(scope, x, axis, 0, start, 1)),
                       axis);
}

static Tensor *roll(Scope *scope, const Call *call, Tensor *x, bool back) {
    Tensor *y = x;
    const Attr *shifts = attr_find(call->attrs, "shifts");
    const int count = attr_given(call->attrs, "dims") ? attr_find(call->attrs, "dims")->count : 0;
    if (!REQUIRE(scope, shifts->count == MAX(count, 1), BK_ERROR_ARGUMENT, "shifts has %d values, but needs %d.",
                 shifts->count, MAX(count, 1)))
        return failed_tensor();
    for (int i = 0; i < count; i++)
        y = roll_axis(scope, y, normal_axis(scope, attr_find(call->attrs, "dims")->ints[i], x->rank), shifts->ints[i],
                      back);
    return count
               ? y
               : reshape(scope, roll_axis(scope, merge_from(scope, x, 0), 0, shifts->ints[0], back), x->rank, x->shape);
}

static void run_roll(Scope *scope, Call *call) { call->out[0] = roll(scope, call, call->in[0], false); }

static void grad_roll(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    grads[0] = roll(scope, call, dy[0], true);
}

static bool grow_axis(Scope *scope, const Tensor *x, int axis, int64_t times, Spec *result) {
    return REQUIRE(scope, !__builtin_mul_overflow(x->shape[axis], times, &result->shape[axis]), BK_ERROR_SHAPE,
                   "%" PRId64 " repeats of input %s are too many.", times, SHAPE_TEXT(x));
}

Tensor *repeat_axis(Scope *scope, Tensor *x, int axis, int64_t times, bool each) {
    Spec result = spec_of(x);
    const int64_t extent = x->shape[axis];
    if (!grow_axis(scope, x, axis, times, &result))
        return failed_tensor();
    if (times == 1 || extent == 1)
        return expand(scope, x, result.rank, result.shape);
    const int64_t outer = shape_product(x->shape, axis), inner = shape_product(x->shape + axis + 1, x->rank - axis - 1);
    const int64_t shape[] = {outer * (each ? extent : 1), times, inner * (each ? 1 : extent)};
    return reshape(scope, expand(scope, RESHAPE(scope, x, shape[0], 1, shape[2]), 3, shape), result.rank, result.shape);
}

static Tensor *apart_from(Scope *scope, Tensor *y, const Tensor *x) {
    return y->storage == x->storage ? clone_tensor(scope, y) : contiguous(scope, y);
}

// `data` is set where the list may be shorter than the rank.
static void run_repeat(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *y = x;
    const Attr *repeats = attr_find(call->attrs, call->op->attrs[0].name);
    if (!REQUIRE(scope, (call->op->data || repeats->count >= x->rank) && repeats->count <= MAX_RANK, BK_ERROR_SHAPE,
                 "repeats %s needs a count for each axis of input %s, and at most %d.",
                 LIST_TEXT(repeats->ints, repeats->count), SHAPE_TEXT(x), MAX_RANK))
        return;
    for (int rank = x->rank; rank < repeats->count; rank++)
        y = unsqueeze(scope, y, 0);
    Spec result = spec_of(y);
    for (int back = 1; back <= repeats->count && !scope->error; back++)
        grow_axis(scope, y, y->rank - back, repeats->ints[repeats->count - back], &result);
    check_shape(scope, result.dtype, result.rank, result.shape); // before one axis takes all memory
    for (int back = 1; back <= repeats->count && !scope->error; back++)
        y = repeat_axis(scope, y, y->rank - back, repeats->ints[repeats->count - back], false);
    call->out[0] = apart_from(scope, y, x);
}

static void run_repeat_interleave(Scope *scope, Call *call) {
    Tensor *x = attr_given(call->attrs, "dim") && call->in[0]->rank ? call->in[0] : merge_from(scope, call->in[0], 0);
    Tensor *y = repeat_axis(scope, x, axis_attr(scope, call, x->rank), attr_int(call->attrs, "repeats"), true);
    call->out[0] = apart_from(scope, y, call->in[0]);
}

static void run_triangle(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    if (REQUIRE(scope, x->rank >= 2, BK_ERROR_SHAPE, "input %s needs at least two axes.", SHAPE_TEXT(x)))
        call->out[0] = formula_with(scope, call->op->data,
                                    TENSORS(x, positions_along(scope, x->device, 2, 0, x->shape[x->rank - 2]),
                                            positions_along(scope, x->device, 2, 1, x->shape[x->rank - 1]),
                                            integer(scope, attr_int(call->attrs, "diagonal"))),
                                    OPTIONS(.compute = x->dtype));
}

static const AttrSchema triangle_schema[] = {{"diagonal", ATTR_INT}, {0}};

static const Op rearrange_ops[] = {
    {.name = "flip",
     .summary = "Reverses axes.",
     .inputs = "x",
     .attrs = SCHEMA({"dims", ATTR_INTS, ATTR_REQUIRED}),
     .run = run_flip,
     .grad = grad_flip},
    {.name = "roll",
     .summary = "Rotates along axes, or as one vector.",
     .inputs = "x",
     .attrs = SCHEMA({"shifts", ATTR_INTS, ATTR_REQUIRED}, {"dims", ATTR_INTS, ATTR_OPTIONAL}),
     .run = run_roll,
     .grad = grad_roll},
    {.name = "repeat",
     .summary = "Repeats the whole tensor along each axis.",
     .inputs = "x",
     .attrs = SCHEMA({"repeats", ATTR_INTS, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}),
     .run = run_repeat},
    {.name = "tile",
     .summary = "Repeats the whole tensor along its last axes.",
     .inputs = "x",
     .attrs = SCHEMA({"dims", ATTR_INTS, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}),
     .run = run_repeat,
     .data = "short"},
    {.name = "repeat_interleave",
     .summary = "Repeats each element along an axis, or as one vector.",
     .inputs = "x",
     .attrs = SCHEMA({"repeats", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, {"dim", ATTR_INT, ATTR_OPTIONAL}),
     .run = run_repeat_interleave},
    {.name = "tril",
     .summary = "Zeros what lies above a diagonal.",
     .inputs = "x",
     .attrs = triangle_schema,
     .run = run_triangle,
     .data = "x, row, column, diagonal: i64(column - row <= diagonal) ? x : 0"},
    {.name = "triu",
     .summary = "Zeros what lies below a diagonal.",
     .inputs = "x",
     .attrs = triangle_schema,
     .run = run_triangle,
     .data = "x, row, column, diagonal: i64(column - row >= diagonal) ? x : 0"},
};
REGISTER_OP_TABLE(rearrange_ops)
