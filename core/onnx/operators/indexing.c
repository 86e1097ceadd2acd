// Operators that read or write by indices.
#include "core/onnx/operators/operator.h"

static Tensor *from_the_end(Task *task, Tensor *index, int64_t extent) {
    require_indices(task->scope, index, "indices");
    return formula_with(task->scope, "i, extent: i < 0 ? i + extent : i", TENSORS(index, integer(task->scope, extent)),
                        OPTIONS(.compute = BK_I64));
}

static void run_gather(Task *task) {
    Tensor *x = task_input(task, 0), *inputs[1 + MAX_RANK] = {x};
    const int axis = axis_option(task, "axis", x->rank);
    const Slot index = input_slot(task, 1);
    if (index.on_host && index.tensor->rank == 0) {
        task->out[0] = CALL(task, "select", ATTRS(int_attr("dim", axis), int_attr("index", int_input(task, 1, 0))), x);
        return;
    }
    inputs[1 + axis] = task_input(task, 1);
    task->out[0] = call_named(task->scope, "index", (Tensors){inputs, 2 + axis}, NO_ATTRS);
}

static void run_gather_elements(Task *task) {
    Tensor *x = task_input(task, 0);
    const int axis = axis_option(task, "axis", x->rank);
    task->out[0] = gather_along(task->scope, x, axis, from_the_end(task, task_input(task, 1), x->shape[axis]));
}

static void run_scatter_elements(Task *task) {
    Tensor *x = task_input(task, 0);
    const int axis = axis_option(task, "axis", x->rank);
    task->out[0] = scatter_along(task->scope, x, axis, from_the_end(task, task_input(task, 1), x->shape[axis]),
                                 task_input(task, 2), int_option(task, "reduction"));
}

// One index for each leading axis of `x`: positions for the batch axes, then the columns of input 1. Gives their
// number.
static int split_coordinates(Task *task, const Tensor *x, int64_t batch_axes, Tensor **indices) {
    Scope *scope = task->scope;
    Tensor *coordinates = task_input(task, 1);
    const int last = coordinates->rank - 1;
    if (!REQUIRE(scope, batch_axes >= 0 && batch_axes <= last && coordinates->shape[last] <= x->rank - batch_axes,
                 BK_ERROR_SHAPE, "indices %s do not fit input %s", SHAPE_TEXT(coordinates), SHAPE_TEXT(x)))
        return 0;
    int count = 0;
    for (; count < batch_axes; count++)
        indices[count] = FORMULA(scope, "i: i", positions_along(scope, task->device, last, count, x->shape[count]));
    for (int column = 0; column < coordinates->shape[last]; column++)
        indices[count++] = CALL(task, "select", ATTRS(int_attr("dim", last), int_attr("index", column)), coordinates);
    return count;
}

static void run_gather_nd(Task *task) {
    Tensor *inputs[1 + MAX_RANK] = {task_input(task, 0)};
    const int count = split_coordinates(task, inputs[0], int_option(task, "batch_dims"), inputs + 1);
    task->out[0] = call_named(task->scope, "index", (Tensors){inputs, 1 + count}, NO_ATTRS);
}

static void run_scatter_nd(Task *task) {
    Tensor *x = task_input(task, 0), *indices[MAX_RANK];
    const int count = split_coordinates(task, x, 0, indices);
    task->out[0] =
        put_at_indices(task->scope, x, task_input(task, 2), (Tensors){indices, count}, int_option(task, "reduction"));
}

// A vector with one value for each position on `axis` of `x`, shaped to lie along that axis.
static Tensor *one_for_each(Task *task, int input, const char *name, const Tensor *x, int axis) {
    Tensor *vector = task_input(task, input);
    require_indices(task->scope, vector, name);
    require_vector(task->scope, x, vector, name, x->shape[axis]);
    return along_axis(task->scope, vector, axis, x->rank);
}

static void run_reverse_sequence(Task *task) {
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0);
    const int time = (int)int_option(task, "time_axis"), batch = (int)int_option(task, "batch_axis");
    if (!require_rank(task, x, 2, MAX_RANK) ||
        !REQUIRE(scope, time != batch, BK_ERROR_ARGUMENT, "its time_axis and batch_axis are both %d", time))
        return;
    Tensor *index =
        formula_with(scope, "t, length, limit: n = checked(length, limit); t < n ? n - 1 - t : t",
                     TENSORS(positions_along(scope, task->device, x->rank, time, x->shape[time]),
                             one_for_each(task, 1, "lengths", x, batch), integer(scope, x->shape[time] + 1)),
                     OPTIONS(.compute = BK_I64));
    task->out[0] = gather_along(scope, x, time, expand(scope, index, x->rank, x->shape));
}

// Writes each sample's new keys or values into its cache, from a position of its own.
static void run_tensor_scatter(Task *task) {
    Scope *scope = task->scope;
    Tensor *cache = task_input(task, 0), *update = task_input(task, 1);
    const int axis = axis_option(task, "axis", cache->rank);
    Spec fitting = spec_of(cache);
    fitting.shape[axis] = MIN(update->shape[axis], cache->shape[axis]);
    if (!REQUIRE(scope, axis > 0 && has_shape(update, fitting.rank, fitting.shape), BK_ERROR_SHAPE,
                 "update %s does not fit axis %d of cache %s, which must come after the batch", SHAPE_TEXT(update),
                 axis, SHAPE_TEXT(cache)))
        return;
    Tensor *start = input_slot(task, 2).tensor ? one_for_each(task, 2, "starts", cache, 0) : integer(scope, 0);
    Tensor *index = formula_with(
        scope, int_option(task, "mode") ? "t, start, size: fmod(start + t, size)" : "t, start, size: start + t",
        TENSORS(positions_along(scope, task->device, cache->rank, axis, update->shape[axis]), start,
                integer(scope, cache->shape[axis])),
        OPTIONS(.compute = BK_I64));
    task->out[0] =
        scatter_along(scope, cache, axis, expand(scope, index, update->rank, update->shape), update, SCATTER_REPLACE);
}

static void run_one_hot(Task *task) {
    Scope *scope = task->scope;
    Tensor *index = task_cast(task, task_input(task, 0), BK_I64), *values = RESHAPED(task, task_input(task, 2), 2);
    const int64_t depth = int_input(task, 1, 0);
    if (!require_rank(task, index, 0, MAX_RANK - 1))
        return;
    const int axis = axis_option(task, "axis", index->rank + 1);
    Tensor *label = unsqueeze(scope, task->opset < 11 ? index : from_the_end(task, index, depth), axis);
    task->out[0] = formula_with(scope, "label, class, off, on: i64(label == class) ? on : off",
                                TENSORS(label, positions_along(scope, task->device, index->rank + 1, axis, depth),
                                        slice(scope, values, 0, 0, 1, 1), slice(scope, values, 0, 1, 2, 1)),
                                OPTIONS(.compute = values->dtype));
}

static void run_top_k(Task *task) {
    call_op_outputs(task->scope, op_find("topk"), TENSORS(task_input(task, 0)),
                    ATTRS(int_attr("k", int_input(task, 1, int_option(task, "k"))),
                          int_attr("dim", int_option(task, "axis")), int_attr("largest", int_option(task, "largest"))),
                    task->out, 2);
}

#define REDUCTION_OPTION "reduction:none|add|mul|max|min" // in the order of ScatterMode
#define SCATTER_OPTIONS "axis:int " REDUCTION_OPTION

const Operator indexing_operators[] = {
    {"Gather", run_gather, "x, indices", "axis:int", .half_rule = HALF_SELECTS},
    {"GatherElements", run_gather_elements, "x, indices", "axis:int", .half_rule = HALF_SELECTS},
    {"GatherND", run_gather_nd, "x, indices", "batch_dims:int", .half_rule = HALF_SELECTS},
    {"OneHot", run_one_hot, "indices, depth!, values=", "axis:int=-1"},
    {"ReverseSequence", run_reverse_sequence, "x, lengths", "batch_axis:flag=1 time_axis:flag",
     .half_rule = HALF_SELECTS},
    {"Scatter", run_scatter_elements, "x, indices, updates", SCATTER_OPTIONS, .half_rule = HALF_SELECTS},
    {"ScatterElements", run_scatter_elements, "x, indices, updates", SCATTER_OPTIONS, .half_rule = HALF_SELECTS},
    {"ScatterND", run_scatter_nd, "x, indices, updates", REDUCTION_OPTION, .half_rule = HALF_SELECTS},
    {"TensorScatter", run_tensor_scatter, "cache, update, starts?", "axis:int=-2 mode:linear|circular",
     .half_rule = HALF_SELECTS},
    {"TopK", run_top_k, "x, k!?", "axis:int=-1 k:int largest:flag=1 sorted:flag", .outputs = 2,
     .half_rule = HALF_SELECTS},
    {0},
};
