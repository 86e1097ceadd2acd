// Joining tensors, and cutting them into views.
#include "core/autograd/node.h"
#include "core/ops/common.h"

// As in PyTorch, an empty vector joins tensors of any shape.
static bool is_placeholder(int rank, const int64_t *shape) { return rank == 1 && shape[0] == 0; }

static bool joined_spec(Scope *scope, const Call *call, Spec *result, Order *order, int *axis) {
    const Tensor *model = call->in[0];
    for (int i = 1; i < call->input_count && is_placeholder(model->rank, model->shape); i++)
        model = call->in[i];
    if (!REQUIRE(scope, model->rank > 0, BK_ERROR_SHAPE, "cannot join 0-d tensors. Use stack."))
        return false;
    *axis = is_placeholder(model->rank, model->shape) ? 0 : axis_attr(scope, call, model->rank);
    *result = spec_of(model);
    result->dtype = promoted_type(inputs_of(call));
    int64_t length = 0;
    for (int i = 0; i < call->input_count; i++) {
        const Tensor *part = call->in[i];
        if (is_placeholder(part->rank, part->shape))
            continue;
        result->shape[*axis] = part->shape[*axis];
        if (!REQUIRE(scope, has_shape(part, result->rank, result->shape), BK_ERROR_SHAPE,
                     "tensor %d has shape %s, but must match %s on every axis but %d.", i, SHAPE_TEXT(part),
                     SHAPE_TEXT(model), *axis) ||
            !REQUIRE(scope, !__builtin_add_overflow(length, part->shape[*axis], &length), BK_ERROR_SHAPE,
                     "the result is too large."))
            return false;
        if (order_of(part) == CHANNELS_LAST)
            *order = CHANNELS_LAST;
    }
    result->shape[*axis] = length;
    return !scope->error;
}

static void run_cat(Scope *scope, Call *call) {
    Spec result;
    Order order = ROW_MAJOR;
    int axis = 0, count = 0;
    Tensor **sources = (Tensor **)scope_allocate(scope, 2 * (size_t)call->input_count, sizeof(Tensor *));
    if (!sources || !joined_spec(scope, call, &result, &order, &axis))
        return;
    Tensor **targets = sources + call->input_count, *y = tensor_new(scope, &result, order);
    int64_t start = 0;
    for (int i = 0; i < call->input_count; i++) {
        if (element_count(call->in[i]) == 0)
            continue;
        sources[count] = call->in[i];
        targets[count++] = slice(scope, y, axis, start, start + call->in[i]->shape[axis], 1);
        start += call->in[i]->shape[axis];
    }
    formula_each(scope, "x: x", count, sources, targets);
    call->out[0] = y;
}

static void grad_cat(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    int64_t start = 0;
    for (int i = 0; i < call->input_count; i++) {
        const Spec *part = &call->specs[i];
        if (is_placeholder(part->rank, part->shape)) {
            grads[i] = call->wants_grad[i] ? broadcast_zeros(scope, part) : NULL;
            continue;
        }
        const int axis = axis_attr(scope, call, part->rank);
        if (call->wants_grad[i])
            grads[i] = slice(scope, dy[0], axis, start, start + part->shape[axis], 1);
        start += part->shape[axis];
    }
}

static const AttrSchema axis_schema[] = {{"dim", ATTR_INT}, {0}};

static const Op op_cat = {.name = "cat",
                          .summary = "Joins tensors along an axis.",
                          .inputs = "tensors...",
                          .attrs = axis_schema,
                          .run = run_cat,
                          .grad = grad_cat};

Tensor *concatenate(Scope *scope, Tensors parts, int axis) {
    return call_op(scope, &op_cat, parts, ATTRS(int_attr("dim", axis)));
}

static void run_stack(Scope *scope, Call *call) {
    const Tensor *first = call->in[0];
    const int axis = axis_attr(scope, call, first->rank + 1);
    Tensor **parts = (Tensor **)scope_allocate(scope, call->input_count, sizeof(Tensor *));
    for (int i = 0; i < call->input_count; i++) {
        if (!REQUIRE(scope, has_shape(call->in[i], first->rank, first->shape), BK_ERROR_SHAPE,
                     "tensor %d has shape %s, but the first has %s.", i, SHAPE_TEXT(call->in[i]), SHAPE_TEXT(first)))
            return;
        parts[i] = unsqueeze(scope, call->in[i], axis);
    }
    call->out[0] = concatenate(scope, (Tensors){parts, call->input_count}, axis);
}

static int axis_to_cut(Scope *scope, const Call *call) {
    REQUIRE(scope, call->in[0]->rank > 0, BK_ERROR_SHAPE, "cannot cut a 0-d tensor.");
    return axis_attr(scope, call, call->in[0]->rank);
}

static bool has_parts(Scope *scope, const Call *call, int64_t count) {
    return REQUIRE(scope, call->output_count <= count, BK_ERROR_ARGUMENT,
                   "input %s gives %" PRId64 " parts, but %d were asked for.", SHAPE_TEXT(call->in[0]), count,
                   call->output_count);
}

// Into `count` parts: of `sizes`, or if that is null of `size` with a shorter last.
static void cut(Scope *scope, Call *call, int axis, int64_t count, const int64_t *sizes, int64_t size) {
    Tensor *x = call->in[0];
    if (!has_parts(scope, call, count))
        return;
    int64_t start = 0;
    for (int i = 0; i < call->output_count; i++) {
        const int64_t stop = start + MIN(sizes ? sizes[i] : size, x->shape[axis] - start);
        call->out[i] = slice(scope, x, axis, start, stop, 1);
        start = stop;
    }
}

static int64_t parts_of(int64_t extent, int64_t size) { return extent ? (extent - 1) / size + 1 : 1; }

static void run_split(Scope *scope, Call *call) {
    const int axis = axis_to_cut(scope, call);
    if (!REQUIRE(scope, attr_given(call->attrs, "split_size") != attr_given(call->attrs, "sections"), BK_ERROR_ARGUMENT,
                 "give either split_size or sections."))
        return;
    const int64_t extent = call->in[0]->shape[axis], size = attr_int(call->attrs, "split_size");
    if (size) {
        cut(scope, call, axis, parts_of(extent, size), NULL, size);
        return;
    }
    const Attr *sections = attr_find(call->attrs, "sections");
    int64_t rest = extent;
    for (int i = 0; i < sections->count && rest >= 0; i++)
        rest -= sections->ints[i];
    if (REQUIRE(scope, rest == 0, BK_ERROR_SHAPE, "sections %s do not add up to axis %d of input %s.",
                LIST_TEXT(sections->ints, sections->count), axis, SHAPE_TEXT(call->in[0])))
        cut(scope, call, axis, sections->count, sections->ints, 0);
}

static void run_chunk(Scope *scope, Call *call) {
    const int axis = axis_to_cut(scope, call);
    const int64_t extent = call->in[0]->shape[axis], chunks = attr_int(call->attrs, "chunks");
    const int64_t size = parts_of(extent, chunks);
    cut(scope, call, axis, extent ? parts_of(extent, size) : chunks, NULL, size);
}

static void unbind_rule(Scope *scope, const Backward *step) {
    const int axis = *(const int *)step->payload, count = step->node->output_count;
    Tensor **parts = (Tensor **)scope_allocate(scope, (size_t)count, sizeof(Tensor *));
    Spec part = step->specs[0];
    part.shape[axis] = 1;
    for (int i = 0; parts && i < count; i++)
        parts[i] = step->dy[i] ? unsqueeze(scope, step->dy[i], axis) : broadcast_zeros(scope, &part);
    step->grads[0] = parts ? concatenate(scope, (Tensors){parts, count}, axis) : NULL;
}

// The parts share one node. With a slice's node for each, every gradient would be as large as all of x.
static void run_unbind(Scope *scope, Call *call) {
    const int axis = axis_to_cut(scope, call), count = call->output_count;
    Tensor *x = call->in[0];
    if (!has_parts(scope, call, x->shape[axis]) || !count)
        return;
    x = count < x->shape[axis] ? slice(scope, x, axis, 0, count, 1) : x;
    int64_t shape[MAX_RANK], strides[MAX_RANK];
    for (int kept = 0; kept < x->rank - 1; kept++) {
        shape[kept] = x->shape[kept + (kept >= axis)];
        strides[kept] = x->strides[kept + (kept >= axis)];
    }
    for (int i = 0; i < count; i++) {
        call->out[i] = tensor_alias(scope, x, x->rank - 1, shape, strides, x->offset + i * x->strides[axis]);
        track_view(scope, call->out[i], x);
    }
    Node *node = tracks_gradients(scope, TENSORS(x))
                     ? node_new(scope, "unbind", unbind_rule, TENSORS(x), count, 0, sizeof axis)
                     : NULL;
    if (node) {
        *(int *)node->payload = axis;
        node_attach(node, call->out);
    }
}

static void run_narrow(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int axis = axis_to_cut(scope, call);
    const int64_t given = attr_int(call->attrs, "start"), length = attr_int(call->attrs, "length");
    const int64_t start = given < 0 ? given + x->shape[axis] : given;
    if (REQUIRE(scope, start >= 0 && length <= x->shape[axis] - start, BK_ERROR_INDEX,
                "%" PRId64 " elements from %" PRId64 " on do not fit axis %d of input %s.", length, given, axis,
                SHAPE_TEXT(x)))
        call->out[0] = slice(scope, x, axis, start, start + length, 1);
}

static const Op op_stack = {.name = "stack",
                            .summary = "Joins tensors along a new axis.",
                            .inputs = "tensors...",
                            .attrs = axis_schema,
                            .run = run_stack};
static const Op op_split = {.name = "split",
                            .summary = "Views of parts along an axis, of one size or of listed sizes.",
                            .inputs = "x",
                            .outputs = "parts...",
                            .attrs =
                                SCHEMA({"split_size", ATTR_INT, ATTR_OPTIONAL | ATTR_POSITIVE},
                                       {"sections", ATTR_INTS, ATTR_OPTIONAL | ATTR_NOT_NEGATIVE}, {"dim", ATTR_INT}),
                            .run = run_split};
static const Op op_chunk = {.name = "chunk",
                            .summary = "Views of at most so many parts along an axis.",
                            .inputs = "x",
                            .outputs = "parts...",
                            .attrs = SCHEMA({"chunks", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}, {"dim", ATTR_INT}),
                            .run = run_chunk};
static const Op op_unbind = {.name = "unbind",
                             .summary = "A view of each position along an axis, without that axis.",
                             .inputs = "x",
                             .outputs = "parts...",
                             .attrs = axis_schema,
                             .run = run_unbind};
static const Op op_narrow = {.name = "narrow",
                             .summary = "A view of a run of elements along an axis.",
                             .inputs = "x",
                             .attrs = SCHEMA({"dim", ATTR_INT, ATTR_REQUIRED}, {"start", ATTR_INT, ATTR_REQUIRED},
                                             {"length", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}),
                             .run = run_narrow};

REGISTER_OPS(&op_cat, &op_stack, &op_split, &op_chunk, &op_unbind, &op_narrow)
