// Reading and writing by indices along one axis.
#include "core/ops/common.h"

// The corner of `x` that `index` covers, on every axis but `whole`.
static Tensor *covered(Scope *scope, Tensor *x, const Tensor *index, int whole) {
    for (int axis = 0; axis < index->rank; axis++)
        if (axis != whole && x->shape[axis] != index->shape[axis])
            x = slice(scope, x, axis, 0, index->shape[axis], 1);
    return x;
}

static bool require_covers(Scope *scope, const Tensor *x, const char *name, const Tensor *index, int whole) {
    bool fits = x->rank == index->rank && x->rank > 0;
    for (int axis = 0; fits && axis < x->rank; axis++)
        fits = axis == whole || index->shape[axis] <= x->shape[axis];
    return REQUIRE(scope, fits, BK_ERROR_SHAPE,
                   "index %s must have the rank of %s %s, which may not be 0, and must fit inside it.",
                   SHAPE_TEXT(index), name, SHAPE_TEXT(x));
}

static bool check_index(Scope *scope, const Tensor *x, const Tensor *index, int axis) {
    return require_indices(scope, index, "index") && require_covers(scope, x, "input", index, axis) &&
           require_indexable(scope, x, axis, element_count(index));
}

static void run_gather(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *index = call->in[1];
    const int axis = axis_attr(scope, call, x->rank);
    if (!check_index(scope, x, index, axis))
        return;
    call->out[0] = launch_gather(scope, covered(scope, x, index, axis), axis, cast(scope, index, BK_I64));
    if (call->wants_grad[0])
        call->saved[0] = index;
}

static void grad_gather(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    grads[0] = scatter_along(scope, broadcast_zeros(scope, &call->specs[0]), axis_attr(scope, call, dy[0]->rank),
                             call->saved[0], dy[0], SCATTER_ADD);
}

#define SCATTERS_BY(mode) (&(const ScatterMode){mode})
static ScatterMode mode_of(const Call *call) { return *(const ScatterMode *)call->op->data; }

static void run_scatter(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *index = call->in[1], *source = call->in[2];
    const int axis = axis_attr(scope, call, x->rank);
    if (!check_index(scope, x, index, axis))
        return;
    if (source->rank == 0) {
        Tensor *value = tensor_new(scope, &(Spec){.dtype = x->dtype, .device = x->device}, ROW_MAJOR);
        store_into(scope, value, source);
        source = expand(scope, value, index->rank, index->shape);
    }
    if (!require_covers(scope, source, "src", index, -1) || !require_same_type(scope, x, source, "src"))
        return;
    const Spec result = spec_of(x);
    Tensor *y = tensor_new(scope, &result, ROW_MAJOR);
    store_into(scope, y, x);
    launch_scatter(scope, covered(scope, y, index, axis), axis, cast(scope, index, BK_I64),
                   covered(scope, source, index, -1), mode_of(call));
    call->out[0] = y;
    call->saved[0] = index;
    if (mode_of(call) == SCATTER_REPLACE || mode_of(call) == SCATTER_ADD)
        return;
    call->saved[1] = x;
    call->saved[2] = source;
    call->saved[3] = mode_of(call) == SCATTER_MUL ? NULL : y;
}

// These two take a source of the index's shape.
static void grad_scatter_mul(Scope *scope, const Call *call, int axis, Tensor *source, Tensor *dy, Tensor **grads) {
    Tensor *index = call->saved[0], *x = call->saved[1], *zeros = broadcast_zeros(scope, &call->specs[0]);
    if (call->wants_grad[0])
        grads[0] = scatter_along(scope, dy, axis, index, source, SCATTER_MUL);
    if (!call->wants_grad[2])
        return;
    // The product of the other factors. Zeros cannot be divided out, so they are counted. They are summed too, which
    // gives second derivatives a path to a lone zero.
    Tensor *factor = FORMULA(scope, "s: s == 0 ? 1 : s", source), *zero = FORMULA(scope, "s: s == 0 ? s : 0", source);
    Tensor *is_zero = FORMULA(scope, "s: s == 0", detach(scope, source));
    Tensor *product = scatter_along(scope, x, axis, index, factor, SCATTER_MUL);
    Tensor *count = scatter_along(scope, zeros, axis, index, is_zero, SCATTER_ADD);
    Tensor *sum = scatter_along(scope, zeros, axis, index, zero, SCATTER_ADD);
    grads[2] =
        FORMULA(scope,
                "dy, product, count, sum, factor, is_zero, zero: others = count - is_zero; "
                "others > 1 ? 0 : dy * (product / factor) * (others == 1 ? sum - zero : 1)",
                gather_along(scope, dy, axis, index), gather_along(scope, product, axis, index),
                gather_along(scope, count, axis, index), gather_along(scope, sum, axis, index), factor, is_zero, zero);
}

// Ties share the gradient evenly.
static void grad_scatter_extreme(Scope *scope, const Call *call, int axis, Tensor *source, Tensor *dy, Tensor **grads) {
    Tensor *index = call->saved[0], *y = detach(scope, call->saved[3]);
    const FormulaOptions counting = {.compute = dtype_lane(y->dtype)};
    Tensor *kept = formula_with(scope, "x, y: x == y", TENSORS(detach(scope, call->saved[1]), y), &counting);
    Tensor *won = formula_with(scope, "x, y: x == y",
                               TENSORS(detach(scope, source), gather_along(scope, y, axis, index)), &counting);
    Tensor *share =
        FORMULA(scope, "dy, ties: dy / ties", dy, scatter_along(scope, kept, axis, index, won, SCATTER_ADD));
    if (call->wants_grad[0])
        grads[0] = FORMULA(scope, "share, won: share * won", share, kept);
    if (call->wants_grad[2])
        grads[2] = FORMULA(scope, "share, won: share * won", gather_along(scope, share, axis, index), won);
}

static void grad_scatter(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    Tensor *index = call->saved[0];
    const Spec *source = &call->specs[2];
    const int axis = axis_attr(scope, call, index->rank);
    const ScatterMode mode = mode_of(call);
    if (mode == SCATTER_REPLACE || mode == SCATTER_ADD) {
        if (call->wants_grad[0])
            grads[0] = mode ? dy[0] : scatter_along(scope, dy[0], axis, index, number(scope, 0), SCATTER_REPLACE);
        if (call->wants_grad[2])
            grads[2] = gather_along(scope, dy[0], axis, index);
    } else {
        (mode == SCATTER_MUL ? grad_scatter_mul : grad_scatter_extreme)(
            scope, call, axis, covered(scope, call->saved[2], index, -1), dy[0], grads);
    }
    if (!call->wants_grad[2] || source->rank == 0 || has_shape(index, source->rank, source->shape))
        return;
    int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
    for (int i = 0; i < source->rank; i++)
        after[i] = source->shape[i] - index->shape[i];
    grads[2] = pad_axes(scope, grads[2], before, after, PAD_CONSTANT, 0);
}

static const AttrSchema axis_schema[] = {{"dim", ATTR_INT, ATTR_REQUIRED}, {0}};

static const Op op_gather = {.name = "gather",
                             .summary = "For each index, the element at that place along an axis.",
                             .inputs = "x, index",
                             .attrs = axis_schema,
                             .run = run_gather,
                             .grad = grad_gather};
static const Op op_scatter = {.name = "scatter",
                              .summary = "x, with src written where the indices say. The last of equal indices wins.",
                              .inputs = "x, index, src~",
                              .attrs = axis_schema,
                              .run = run_scatter,
                              .grad = grad_scatter,
                              .data = SCATTERS_BY(SCATTER_REPLACE)};
static const Op op_scatter_add = {.name = "scatter_add",
                                  .summary = "x, with src added where the indices say.",
                                  .inputs = "x, index, src~",
                                  .attrs = axis_schema,
                                  .run = run_scatter,
                                  .grad = grad_scatter,
                                  .data = SCATTERS_BY(SCATTER_ADD)};

#define INNER_SCATTER(op_name, mode)                                                                                   \
    {                                                                                                                  \
        .name = (op_name), .inputs = "x, index, src~", .attrs = axis_schema, .internal = true, .run = run_scatter,     \
        .grad = grad_scatter, .data = SCATTERS_BY(mode)                                                                \
    }
static const Op *const scatter_ops[] = {
    [SCATTER_REPLACE] = &op_scatter,
    [SCATTER_ADD] = &op_scatter_add,
    [SCATTER_MUL] = &(const Op)INNER_SCATTER("scatter_mul", SCATTER_MUL),
    [SCATTER_MAX] = &(const Op)INNER_SCATTER("scatter_max", SCATTER_MAX),
    [SCATTER_MIN] = &(const Op)INNER_SCATTER("scatter_min", SCATTER_MIN),
};

Tensor *gather_along(Scope *scope, Tensor *x, int axis, Tensor *index) {
    return call_op(scope, &op_gather, TENSORS(x, index), ATTRS(int_attr("dim", axis)));
}

Tensor *scatter_along(Scope *scope, Tensor *x, int axis, Tensor *index, Tensor *source, ScatterMode mode) {
    return call_op(scope, scatter_ops[mode], TENSORS(x, index, source), ATTRS(int_attr("dim", axis)));
}

// The value that leaves any other as it is.
static Tensor *neutral_value(Scope *scope, ScatterMode mode, DType dtype) {
    if (mode == SCATTER_ADD || mode == SCATTER_MUL)
        return integer(scope, mode == SCATTER_MUL);
    if (dtype_is_float(dtype))
        return number(scope, mode == SCATTER_MAX ? -INFINITY : INFINITY);
    return integer(scope, mode == SCATTER_MAX ? dtype_lowest(dtype) : dtype_highest(dtype));
}

static void run_scatter_reduce(Scope *scope, Call *call) {
    enum { MEAN = 2 };
    static const ScatterMode modes[] = {SCATTER_ADD, SCATTER_MUL, [MEAN] = SCATTER_ADD, SCATTER_MAX, SCATTER_MIN};
    Tensor *x = call->in[0], *index = call->in[1];
    const int axis = axis_attr(scope, call, x->rank);
    const int64_t reduce = attr_int(call->attrs, "reduce"), own = attr_int(call->attrs, "include_self");
    if (!own)
        x = scatter_along(scope, x, axis, index, neutral_value(scope, modes[reduce], x->dtype), SCATTER_REPLACE);
    call->out[0] = scatter_along(scope, x, axis, index, call->in[2], modes[reduce]);
    if (reduce != MEAN)
        return;
    Spec counts = spec_of(x);
    counts.dtype = BK_I64;
    Tensor *count = scatter_along(scope, broadcast_zeros(scope, &counts), axis, index, integer(scope, 1), SCATTER_ADD);
    call->out[0] = formula_with(scope,
                                dtype_is_float(x->dtype)
                                    ? "sum, count, own: sum / maximum(count + own, 1)"
                                    : "sum, count, own: n = maximum(count + own, 1); sum / n - (fmod(sum, n) < 0)",
                                TENSORS(call->out[0], count, integer(scope, own)), OPTIONS(.compute = x->dtype));
}

static const Op op_scatter_reduce = {
    .name = "scatter_reduce",
    .summary = "x, with src reduced into it where the indices say. The mean of integers is rounded down.",
    .inputs = "x, index, src",
    .attrs = SCHEMA({"dim", ATTR_INT, ATTR_REQUIRED},
                    {"reduce", ATTR_CHOICE, ATTR_REQUIRED, .choices = "sum|prod|mean|amax|amin"},
                    {"include_self", ATTR_FLAG, .fallback = 1}),
    .run = run_scatter_reduce};

// The same indices for every position on the other axes of `x`.
static Tensor *spread_index(Scope *scope, const Tensor *x, int axis, Tensor *index) {
    if (!require_indices(scope, index, "index") ||
        !REQUIRE(scope, index->rank <= 1 && x->rank > 0, BK_ERROR_SHAPE,
                 "index %s must be a vector, and input %s must have an axis.", SHAPE_TEXT(index), SHAPE_TEXT(x)))
        return failed_tensor();
    Spec spread = spec_of(x);
    spread.shape[axis] = element_count(index);
    index = to_device(scope, cast(scope, index, BK_I64), x->device);
    return expand(scope, along_axis(scope, index, axis, x->rank), x->rank, spread.shape);
}

Tensor *select_along(Scope *scope, Tensor *x, int axis, Tensor *index) {
    return gather_along(scope, x, axis, spread_index(scope, x, axis, index));
}

static void run_index_select(Scope *scope, Call *call) {
    call->out[0] = select_along(scope, call->in[0], axis_attr(scope, call, call->in[0]->rank), call->in[1]);
}

static void run_index_write(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *source = call->in[2];
    const int axis = axis_attr(scope, call, x->rank);
    Tensor *index = spread_index(scope, x, axis, call->in[1]);
    if (!REQUIRE(scope, source->rank == 0 || has_shape(source, index->rank, index->shape), BK_ERROR_SHAPE,
                 "source has shape %s, but must be %s.", SHAPE_TEXT(source), SHAPE_TEXT(index)))
        return;
    if (mode_of(call) == SCATTER_ADD && attr_float(call->attrs, "alpha") != 1)
        source =
            FORMULA(scope, "x, alpha: x * alpha", source, narrowest_number(scope, attr_float(call->attrs, "alpha")));
    call->out[0] = scatter_along(scope, x, axis, index, source, mode_of(call));
}

static void run_embedding(Scope *scope, Call *call) {
    Tensor *index = call->in[0], *weight = call->in[1];
    const int64_t padding = attr_int(call->attrs, "padding_idx"), rows = weight->shape[0];
    const bool padded = attr_given(call->attrs, "padding_idx");
    if (!REQUIRE(scope, weight->rank == 2 && index->rank < MAX_RANK, BK_ERROR_SHAPE,
                 "takes indices of at most %d axes and a matrix, but got %s and %s.", MAX_RANK - 1, SHAPE_TEXT(index),
                 SHAPE_TEXT(weight)) ||
        !REQUIRE(scope, !padded || (padding >= -rows && padding < rows), BK_ERROR_INDEX,
                 "padding_idx %" PRId64 " is not a row of weight %s.", padding, SHAPE_TEXT(weight)))
        return;
    Tensor *flat = merge_from(scope, index, 0), *y = select_along(scope, weight, 0, flat);
    if (padded && tracks_gradients(scope, TENSORS(weight)))
        y = FORMULA(scope, "y, index, padding: i64(index == padding) ? detach(y) : y", y, unsqueeze(scope, flat, 1),
                    integer(scope, padding < 0 ? padding + rows : padding));
    Spec result = spec_of(index);
    result.shape[result.rank++] = weight->shape[1];
    call->out[0] = reshape(scope, y, result.rank, result.shape);
}

static void run_one_hot(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int64_t classes = attr_int(call->attrs, "num_classes");
    call->out[0] = formula_with(scope, "label, class, classes: class == checked(label, classes)",
                                TENSORS(unsqueeze(scope, x, x->rank), positions_along(scope, x->device, 1, 0, classes),
                                        integer(scope, classes)),
                                OPTIONS(.compute = BK_I64));
}

static const Op op_index_select = {.name = "index_select",
                                   .summary = "The listed positions along an axis.",
                                   .inputs = "x, index",
                                   .attrs = axis_schema,
                                   .run = run_index_select};
static const Op op_index_add = {.name = "index_add",
                                .summary = "x, with alpha * source added at the listed positions along an axis.",
                                .inputs = "x, index, source",
                                .attrs = SCHEMA({"dim", ATTR_INT, ATTR_REQUIRED}, {"alpha", ATTR_FLOAT, .fallback = 1}),
                                .run = run_index_write,
                                .data = SCATTERS_BY(SCATTER_ADD)};
static const Op op_index_copy = {.name = "index_copy",
                                 .summary = "x, with source written at the listed positions along an axis.",
                                 .inputs = "x, index, source~",
                                 .attrs = axis_schema,
                                 .run = run_index_write,
                                 .data = SCATTERS_BY(SCATTER_REPLACE)};
static const Op op_embedding = {.name = "embedding",
                                .summary = "Rows of a table. The row padding_idx gets no gradient.",
                                .inputs = "x, weight",
                                .attrs = SCHEMA({"padding_idx", ATTR_INT, ATTR_OPTIONAL}),
                                .types = INTEGER_TYPES,
                                .run = run_embedding};
static const Op op_one_hot = {.name = "one_hot",
                              .summary = "A new last axis, with a 1 at each element's class.",
                              .inputs = "x",
                              .attrs = SCHEMA({"num_classes", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}),
                              .types = INTEGER_TYPES,
                              .run = run_one_hot};

REGISTER_OPS(&op_gather, &op_scatter, &op_scatter_add, &op_scatter_reduce, &op_index_select, &op_index_add,
             &op_index_copy, &op_embedding, &op_one_hot)
