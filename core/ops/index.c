// Indexing with integer tensors, by NumPy's rules. The indexed axes become one, which is gathered or scattered along.
#include "core/ops/common.h"

typedef struct {
    int64_t axes[MAX_RANK]; // the order that brings the indexed axes together
    int axis;               // where they then start
    Spec grouped;           // the input in that order
    Tensor *source;         // the input with them as one
    Spec picked;            // the shape of x[indices]
} Indexing;

// Broadcasts the indices into `places`.
static bool check_indices(Scope *scope, const Tensor *x, Tensors indices, Spec *places) {
    for (int axis = 0; axis < indices.count; axis++) {
        const Tensor *index = indices.items[axis];
        if (!index)
            continue;
        if (!REQUIRE(scope, index->dtype != BK_BOOL, BK_ERROR_UNSUPPORTED,
                     "the shape that a mask picks depends on its values. Use nonzero, where or masked_fill.") ||
            !require_indices(scope, index, "index") || !broadcast_into(scope, places, index) ||
            !require_indexable(scope, x, axis, shape_product(places->shape, places->rank)))
            return false;
    }
    return true;
}

// Runs no kernel on the indices: after a call that fails here, a GPU must have no fault left to report.
static bool plan_indexing(Scope *scope, Tensor *x, Tensors indices, Indexing *plan) {
    int first = -1, last = -1, count = 0;
    for (int axis = 0; axis < indices.count; axis++)
        if (indices.items[axis]) {
            first = count++ ? first : axis;
            last = axis;
        }
    if (!REQUIRE(scope, count > 0 && indices.count <= x->rank, BK_ERROR_INDEX,
                 "input %s takes from 1 to %d indices, but got %d.", SHAPE_TEXT(x), x->rank, count ? indices.count : 0))
        return false;
    Spec places = {0};
    if (!check_indices(scope, x, indices, &places) ||
        !REQUIRE(scope, x->rank - count + places.rank <= MAX_RANK, BK_ERROR_SHAPE,
                 "indices %s give input %s more than %d axes.", SHAPE_TEXT(&places), SHAPE_TEXT(x), MAX_RANK))
        return false;

    // Indexed axes that are not neighbours go to the front.
    plan->axis = last - first + 1 == count ? first : 0;
    for (int axis = 0, indexed = 0, whole = 0; axis < x->rank; axis++) {
        if (axis < indices.count && indices.items[axis]) {
            plan->axes[plan->axis + indexed++] = axis;
        } else {
            plan->axes[whole < plan->axis ? whole : whole + count] = axis;
            whole++;
        }
    }
    Tensor *grouped = permute(scope, x, plan->axes);
    Spec merged = plan->picked = plan->grouped = spec_of(grouped);
    merged.shape[plan->axis] = shape_product(grouped->shape + plan->axis, count);
    merged.rank = plan->axis + 1;
    plan->picked.rank = plan->axis;
    for (int axis = 0; axis < places.rank; axis++)
        plan->picked.shape[plan->picked.rank++] = places.shape[axis];
    for (int axis = plan->axis + count; axis < grouped->rank; axis++)
        merged.shape[merged.rank++] = plan->picked.shape[plan->picked.rank++] = grouped->shape[axis];
    plan->source = reshape(scope, grouped, merged.rank, merged.shape);
    return !scope->error;
}

// A vector of positions along the indexed axes taken as one.
static Tensor *flat_positions(Scope *scope, const Tensor *x, Tensors indices) {
    Tensor *flat = integer(scope, 0);
    for (int axis = 0; axis < indices.count; axis++)
        if (indices.items[axis])
            flat = formula_with(
                scope, "flat, i, extent: flat * extent + checked(i < 0 && i >= -extent ? i + extent : i, extent)",
                TENSORS(flat, indices.items[axis], integer(scope, x->shape[axis])), OPTIONS(.compute = BK_I64));
    return to_device(scope, merge_from(scope, flat, 0), x->device);
}

static void run_index(Scope *scope, Call *call) {
    const Tensors indices = {call->in + 1, call->input_count - 1};
    Indexing plan;
    if (!plan_indexing(scope, call->in[0], indices, &plan))
        return;
    Tensor *rows = select_along(scope, plan.source, plan.axis, flat_positions(scope, call->in[0], indices));
    call->out[0] = reshape(scope, rows, plan.picked.rank, plan.picked.shape);
}

// One value needs no list of the places that a mask picks.
static Tensor *put_by_mask(Scope *scope, Tensor *x, Tensor *mask, int axis, Tensor *value, bool accumulate) {
    if (!REQUIRE(
            scope, axis + mask->rank <= x->rank && !memcmp(x->shape + axis, mask->shape, mask->rank * sizeof(int64_t)),
            BK_ERROR_SHAPE, "mask %s does not match input %s from axis %d on.", SHAPE_TEXT(mask), SHAPE_TEXT(x), axis))
        return failed_tensor();
    for (int rank = axis + mask->rank; rank < x->rank; rank++)
        mask = unsqueeze(scope, mask, mask->rank);
    return formula_with(scope, accumulate ? "x, mask, value: mask ? x + value : x" : "x, mask, value: mask ? value : x",
                        TENSORS(x, mask, value), OPTIONS(.compute = x->dtype));
}

Tensor *put_at_indices(Scope *scope, Tensor *x, Tensor *values, Tensors indices, ScatterMode mode) {
    Indexing plan;
    if (!plan_indexing(scope, x, indices, &plan))
        return failed_tensor();
    while (values->rank > plan.picked.rank && values->shape[0] == 1)
        values = drop_axes(scope, values, AXIS(0));
    if (!require_broadcasts_to(scope, values, "values", &plan.picked))
        return failed_tensor();
    Tensor *positions = flat_positions(scope, x, indices);
    Spec rows = spec_of(plan.source);
    rows.shape[plan.axis] = positions->shape[0];
    if (values->rank > 0)
        values = reshape(scope, expand(scope, cast(scope, values, x->dtype), plan.picked.rank, plan.picked.shape),
                         rows.rank, rows.shape);
    Tensor *index = expand(scope, along_axis(scope, positions, plan.axis, rows.rank), rows.rank, rows.shape);
    Tensor *y = scatter_along(scope, plan.source, plan.axis, index, values, mode);
    int64_t back[MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        back[plan.axes[axis]] = axis;
    return contiguous(scope, permute(scope, reshape(scope, y, x->rank, plan.grouped.shape), back));
}

static void run_index_put(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *values = call->in[1];
    const Tensors indices = {call->in + 2, call->input_count - 2};
    const bool accumulate = attr_int(call->attrs, "accumulate");
    int count = 0, last = 0;
    for (int axis = 0; axis < indices.count; axis++)
        if (indices.items[axis]) {
            count++;
            last = axis;
        }
    if (count == 1 && indices.items[last]->dtype == BK_BOOL && values->rank == 0) {
        call->out[0] = put_by_mask(scope, x, indices.items[last], last, values, accumulate);
        return;
    }
    call->out[0] = put_at_indices(scope, x, values, indices, accumulate ? SCATTER_ADD : SCATTER_REPLACE);
}

static const Op op_index = {.name = "index",
                            .summary = "x[indices], with an integer tensor for each axis, or null to keep it whole.",
                            .inputs = "x, indices?...",
                            .run = run_index};
static const Op op_index_put = {.name = "index_put",
                                .summary = "x, with values written or added at x[indices]. One value may go by a mask.",
                                .inputs = "x, values~, indices?...",
                                .attrs = SCHEMA({"accumulate", ATTR_FLAG}),
                                .run = run_index_put};

REGISTER_OPS(&op_index, &op_index_put)
