// Views, copies and conversions.
#include "core/ops/op.h"

static int dim(Scope *scope, const Call *call, const char *name) {
    return normal_axis(scope, attr_int(call->attrs, name), call->in[0]->rank);
}

static void run_reshaping(Scope *scope, Call *call) {
    Tensor *(*const *function)(Scope *, Tensor *, int, const int64_t *) = call->op->data;
    const Attr *shape = attr_find(call->attrs, "shape");
    call->out[0] = (*function)(scope, call->in[0], shape->count, shape->ints);
}

static void run_permute(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const Attr *dims = attr_find(call->attrs, "dims");
    int64_t axes[MAX_RANK] = {0};
    if (!REQUIRE(scope, dims->count == x->rank, BK_ERROR_SHAPE, "dims %s must name each axis of the shape %s",
                 LIST_TEXT(dims->ints, dims->count), SHAPE_TEXT(x)))
        return;
    attr_axes(scope, call->attrs, "dims", x->rank);
    for (int axis = 0; axis < x->rank; axis++)
        axes[axis] = normal_axis(scope, dims->ints[axis], x->rank);
    call->out[0] = permute(scope, x, axes);
}

static void run_transpose(Scope *scope, Call *call) {
    const int first = dim(scope, call, "dim0");
    call->out[0] = transpose(scope, call->in[0], first, dim(scope, call, "dim1"));
}

static bool has_axes(Scope *scope, const Tensor *x) {
    return REQUIRE(scope, x->rank, BK_ERROR_INDEX, "a 0-d tensor cannot be indexed");
}

static void run_slice(Scope *scope, Call *call) {
    const int64_t stop = attr_given(call->attrs, "stop") ? attr_int(call->attrs, "stop") : INT64_MAX;
    if (has_axes(scope, call->in[0]))
        call->out[0] = slice(scope, call->in[0], dim(scope, call, "dim"), attr_int(call->attrs, "start"), stop,
                             attr_int(call->attrs, "step"));
}

static void run_select(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int axis = dim(scope, call, "dim");
    const int64_t index = attr_int(call->attrs, "index"), extent = x->shape[axis];
    if (!has_axes(scope, x) ||
        !REQUIRE(scope, index >= -extent && index < extent, BK_ERROR_INDEX,
                 "index %" PRId64 " is out of range for axis %d of the shape %s", index, axis, SHAPE_TEXT(x)))
        return;
    const int64_t start = index < 0 ? index + extent : index;
    call->out[0] = drop_axes(scope, slice(scope, x, axis, start, start + 1, 1), 1U << axis);
}

static void run_squeeze(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    uint32_t axes = attr_axes(scope, call->attrs, "dim", x->rank);
    for (int axis = 0; axis < x->rank; axis++)
        axes &= ~((uint32_t)(x->shape[axis] != 1) << axis);
    call->out[0] = drop_axes(scope, x, axes);
}

static void run_unsqueeze(Scope *scope, Call *call) {
    call->out[0] =
        unsqueeze(scope, call->in[0], normal_axis(scope, attr_int(call->attrs, "dim"), call->in[0]->rank + 1));
}

static void run_flatten(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int first = dim(scope, call, "start_dim"), last = dim(scope, call, "end_dim");
    if (!REQUIRE(scope, first <= last, BK_ERROR_ARGUMENT, "start_dim %d comes after end_dim %d", first, last))
        return;
    int64_t shape[MAX_RANK] = {1, 1, 1, 1, 1, 1, 1, 1};
    for (int axis = 0; axis < x->rank; axis++)
        shape[axis <= last ? MIN(axis, first) : axis - last + first] *= x->shape[axis];
    call->out[0] = reshape(scope, x, MAX(x->rank, 1) - last + first, shape);
}

static void run_unflatten(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const Attr *sizes = attr_find(call->attrs, "sizes");
    const int axis = dim(scope, call, "dim"), rank = x->rank - 1 + sizes->count;
    if (!has_axes(scope, x) ||
        !REQUIRE(scope, sizes->count && rank <= MAX_RANK, BK_ERROR_SHAPE, "the shape %s cannot take the sizes %s",
                 SHAPE_TEXT(x), LIST_TEXT(sizes->ints, sizes->count)))
        return;
    // The axis is reshaped alone first, which resolves a size of -1 even if the tensor is empty.
    const Tensor *parts =
        view_as_shape(scope, positions(scope, x->device, 1, &x->shape[axis]), sizes->count, sizes->ints);
    int64_t shape[MAX_RANK];
    for (int i = 0; i < rank; i++)
        shape[i] = i < axis                  ? x->shape[i]
                   : i < axis + sizes->count ? parts->shape[i - axis]
                                             : x->shape[i + 1 - sizes->count];
    call->out[0] = view_as_shape(scope, x, rank, shape);
}

static void run_detach(Scope *scope, Call *call) { call->out[0] = detach(scope, call->in[0]); }
static void run_clone(Scope *scope, Call *call) { call->out[0] = clone_tensor(scope, call->in[0]); }
static void run_contiguous(Scope *scope, Call *call) { call->out[0] = contiguous(scope, call->in[0]); }

static void run_to(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    Device *device = attr_given(call->attrs, "device") ? attr_device(call->attrs, "device") : x->device;
    const DType dtype = attr_given(call->attrs, "dtype") ? (DType)attr_int(call->attrs, "dtype") : x->dtype;
    // The narrower form is the one that travels.
    if (dtype_size(dtype) < dtype_size(x->dtype))
        x = cast(scope, x, dtype);
    call->out[0] = cast(scope, to_device(scope, x, device), dtype);
}

static void run_copy(Scope *scope, Call *call) {
    call->out[0] = tensor_new_like(scope, call->in[0], call->in[0]->dtype);
    assign(scope, call->out[0], call->in[1]);
}

static void copy_in_place(Scope *scope, Call *call) { assign(scope, call->in[0], call->in[1]); }

static Tensor *(*const reshapings[])(Scope *, Tensor *, int, const int64_t *) = {view_as_shape, reshape, expand};
static const AttrSchema shape_schema[] = {{"shape", ATTR_INTS, ATTR_REQUIRED}, {0}};

static const Op view_ops[] = {
    {"view", "The same memory in another shape, of which one size may be -1.", "x", .attrs = shape_schema,
     .run = run_reshaping, .data = &reshapings[0]},
    {"reshape", "A view in another shape where the strides allow one, and a copy where not.", "x",
     .attrs = shape_schema, .run = run_reshaping, .data = &reshapings[1]},
    {"expand", "A view that repeats axes of size 1; a size of -1 stays as it is.", "x", .attrs = shape_schema,
     .run = run_reshaping, .data = &reshapings[2]},
    {"permute", "A view with the axes in another order.", "x", .attrs = SCHEMA({"dims", ATTR_INTS, ATTR_REQUIRED}),
     .run = run_permute},
    {"transpose", "A view with two axes swapped.", "x",
     .attrs = SCHEMA({"dim0", ATTR_INT, ATTR_REQUIRED}, {"dim1", ATTR_INT, ATTR_REQUIRED}), .run = run_transpose},
    {"slice", "A view of a range along one axis, with bounds as in Python.", "x",
     .attrs = SCHEMA({"dim", ATTR_INT}, {"start", ATTR_INT}, {"stop", ATTR_INT, ATTR_OPTIONAL},
                     {"step", ATTR_INT, ATTR_POSITIVE, 1}),
     .run = run_slice},
    {"select", "A view of one position along an axis, without that axis.", "x",
     .attrs = SCHEMA({"dim", ATTR_INT}, {"index", ATTR_INT, ATTR_REQUIRED}), .run = run_select},
    {"squeeze", "A view without the given axes of size 1, or without all of them.", "x",
     .attrs = SCHEMA({"dim", ATTR_INTS, ATTR_OPTIONAL}), .run = run_squeeze},
    {"unsqueeze", "A view with a new axis of size 1.", "x", .attrs = SCHEMA({"dim", ATTR_INT, ATTR_REQUIRED}),
     .run = run_unsqueeze},
    {"flatten", "Joins a range of axes into one.", "x",
     .attrs = SCHEMA({"start_dim", ATTR_INT}, {"end_dim", ATTR_INT, .fallback = -1}), .run = run_flatten},
    {"unflatten", "A view with one axis split into several, of which one size may be -1.", "x",
     .attrs = SCHEMA({"dim", ATTR_INT, ATTR_REQUIRED}, {"sizes", ATTR_INTS, ATTR_REQUIRED}), .run = run_unflatten},
    {"detach", "The same memory without history.", "x", .run = run_detach},
    {"clone", "A contiguous copy.", "x", .run = run_clone},
    {"contiguous", "The tensor itself if it is contiguous, and a copy if not.", "x", .run = run_contiguous},
    {"to", "The tensor on another device or in another type, or itself if neither differs.", "x",
     .attrs = SCHEMA({"device", ATTR_DEVICE}, {"dtype", ATTR_DTYPE}), .run = run_to},
    {"copy", "The value in the target's shape, type and device; in place, it overwrites the target.", "target, value~",
     .any_device = true, .run = run_copy, .in_place = copy_in_place},
};

REGISTER_OP_TABLE(view_ops)
