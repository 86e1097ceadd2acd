// Listing the elements that are not zero, and those that are distinct.
#include "core/ops/selection.h"

#include "core/launch/job_call.h"
#include "core/tensor/observer.h"

static int64_t count_true(Scope *scope, Tensor *mask) {
    int64_t count = 0;
    if (element_count(mask) == 0 ||
        !REQUIRE(scope, mask->device != &meta_device, BK_ERROR_DEVICE,
                 "the result's size depends on values, which a tensor on 'meta' does not have."))
        return 0;
    Tensor *total = call_named(scope, "count_nonzero", TENSORS(mask), NO_ATTRS);
    if (capture_split(scope, "makes a tensor whose size depends on a tensor's values"))
        tensor_read(scope, total, &count);
    return count;
}

Tensor *nonzero_coordinates(Scope *scope, Tensor *x) {
    Tensor *mask = detach(scope, x);
    if (x->dtype != BK_BOOL)
        mask = formula_with(scope, "x: x != 0", TENSORS(mask), OPTIONS(.dtypes = {BK_BOOL}));
    const Spec spec = {BK_I64, 2, {count_true(scope, mask), x->rank}, x->device};
    Tensor *coordinates = tensor_new(scope, &spec, ROW_MAJOR);
    if (scope->error || !element_count(coordinates))
        return coordinates;
    JobCall call = {{JOB_NONZERO}};
    job_add_row_major(&call, BK_BOOL, mask->rank, mask->shape, place_dense(scope, mask, ROW_MAJOR));
    job_add_row_major(&call, BK_I64, 2, spec.shape, place_for_writing(scope, coordinates, false));
    job_submit(scope, x->device, &call);
    return coordinates;
}

Tensor *nonzero_positions(Scope *scope, Tensor *vector) {
    return merge_from(scope, nonzero_coordinates(scope, vector), 0);
}

static void run_nonzero(Scope *scope, Call *call) { call->out[0] = nonzero_coordinates(scope, call->in[0]); }

// ---- Unique ----

// Keys along their last axis, with equal ones next to each other.
typedef struct {
    Tensor *order;  // the position of each in the input. Null if they were not sorted
    Tensor *starts; // whether each differs from the one before
} Runs;

static Runs find_runs(Scope *scope, Tensor *keys, bool sorts) {
    Tensor *sorted[2] = {keys, NULL};
    if (sorts)
        call_op_outputs(scope, op_find("sort"), TENSORS(keys), NO_ATTRS, sorted, 2);
    Spec spec = spec_of(keys);
    spec.dtype = BK_BOOL;
    const int last = keys->rank - 1;
    Tensor *starts = tensor_full(scope, &spec, ROW_MAJOR, 1);
    formula_with(scope, "a, b: a != b",
                 TENSORS(slice(scope, sorted[0], last, 1, INT64_MAX, 1), slice(scope, sorted[0], last, 0, -1, 1)),
                 OPTIONS(.dtypes = {BK_BOOL}, .into = {slice(scope, starts, last, 1, INT64_MAX, 1)}));
    return (Runs){sorted[1], starts};
}

// The number of each key's run, in the order of the input.
static Tensor *run_numbers(Scope *scope, Runs runs) {
    const int last = runs.starts->rank - 1;
    Tensor *numbers =
        FORMULA(scope, "n: n - 1", call_named(scope, "cumsum", TENSORS(runs.starts), ATTRS(int_attr("dim", last))));
    return runs.order ? scatter_along(scope, numbers, last, runs.order, numbers, false) : numbers;
}

// One key for each slice along the axis, which sorts as the slice does, element by element. Each round halves the
// slices' length, by making one number of the ranks of two neighbours.
static Tensor *slice_keys(Scope *scope, Tensor *x, int axis) {
    const int64_t count = x->shape[axis];
    if (element_count(x) == 0)
        return tensor_full(scope, &(Spec){BK_I64, 1, {count}, x->device}, ROW_MAJOR, 0);
    Tensor *keys = RESHAPE(scope, move_axis(scope, x, axis, x->rank - 1), -1, count);
    REQUIRE(scope, count <= INT32_MAX, BK_ERROR_UNSUPPORTED, "it compares under 2^31 slices.");
    while (!scope->error && keys->shape[0] > 1) {
        Tensor *ranks = pad_axes(scope, run_numbers(scope, find_runs(scope, keys, true)), (int64_t[]){0, 0},
                                 (int64_t[]){keys->shape[0] % 2, 0}, PAD_CONSTANT, 0);
        keys = FORMULA(scope, "a, b, count: a * count + b", slice(scope, ranks, 0, 0, INT64_MAX, 2),
                       slice(scope, ranks, 0, 1, INT64_MAX, 2), integer(scope, count));
    }
    return RESHAPE(scope, keys, count);
}

static Tensor *run_lengths(Scope *scope, Tensor *starts, int64_t total) {
    Tensor *bounds = pad_axes(scope, starts, (int64_t[]){0}, (int64_t[]){1}, PAD_CONSTANT, (double)total);
    return FORMULA(scope, "start, end: end - start", starts, slice(scope, bounds, 0, 1, INT64_MAX, 1));
}

static Tensor *argsort(Scope *scope, Tensor *x) { return call_named(scope, "argsort", TENSORS(x), NO_ATTRS); }

static void run_unique(Scope *scope, Call *call) {
    enum { VALUES, INVERSE, COUNTS, FIRST };
    Tensor *given = call->in[0], **out = call->out;
    const bool has_axis = attr_given(call->attrs, "dim"), sorts = !attr_int(call->attrs, "consecutive");
    const int axis = has_axis ? axis_attr(scope, call, given->rank) : 0;
    if (!REQUIRE(scope, !has_axis || given->rank, BK_ERROR_INDEX, "a 0-d tensor has no axis to compare along."))
        return;
    Tensor *x = has_axis ? given : merge_from(scope, given, 0);
    const Runs runs = find_runs(scope, slice_keys(scope, detach(scope, x), axis), sorts);
    Tensor *starts = nonzero_positions(scope, runs.starts);
    if (scope->error)
        return;
    out[FIRST] = sorts ? select_along(scope, runs.order, 0, starts) : starts;
    out[COUNTS] = run_lengths(scope, starts, x->shape[axis]);
    out[INVERSE] = call->output_count > INVERSE ? run_numbers(scope, runs) : NULL;
    if (sorts && !attr_int(call->attrs, "sorted")) {
        Tensor *order = argsort(scope, out[FIRST]);
        out[FIRST] = select_along(scope, out[FIRST], 0, order);
        out[COUNTS] = select_along(scope, out[COUNTS], 0, order);
        out[INVERSE] = out[INVERSE] ? select_along(scope, argsort(scope, order), 0, out[INVERSE]) : NULL;
    }
    out[VALUES] = select_along(scope, x, axis, out[FIRST]);
    if (out[INVERSE] && !has_axis)
        out[INVERSE] = reshape(scope, out[INVERSE], given->rank, given->shape);
}

static const Op selection_ops[] = {
    {.name = "nonzero",
     .summary = "A row of coordinates for each element that is not zero. It waits for their count.",
     .inputs = "x",
     .sized_by_values = true,
     .run = run_nonzero},
    {.name = "unique",
     .summary =
         "The distinct elements, or slices along an axis, sorted or as they first appear. It waits for their count.",
     .inputs = "x",
     .outputs = "values, inverse?, counts?, first?",
     .attrs =
         SCHEMA({"dim", ATTR_INT, ATTR_OPTIONAL}, {"sorted", ATTR_FLAG, .fallback = 1}, {"consecutive", ATTR_FLAG}),
     .sized_by_values = true,
     .run = run_unique},
};
REGISTER_OP_TABLE(selection_ops)
