// Reductions, scans, softmax and losses.
#include "core/onnx/operators/operator.h"

// With no axes, only what comes before and after the reduction itself is done.
static uint32_t reduced_axes_of(Task *task, const Tensor *x) {
    Ints list = ints_input(task, 1, "axes");
    list.given = list.count > 0 || int_option(task, "noop_with_empty_axes");
    return axes_mask(task, list, x->rank);
}

static Tensor *reduced(Task *task, const char *op, Tensor *x, uint32_t axes) {
    const Attrs attrs = ATTRS(axes_attr("dim", axes), int_attr("keepdim", int_option(task, "keepdims")));
    return axes ? CALL(task, op, attrs, x) : x;
}

static Tensor *as_real(Task *task, Tensor *x) { return dtype_is_float(x->dtype) ? x : task_cast(task, x, BK_F64); }

// Autocast may have widened a floating result, on purpose.
static Tensor *typed_like(Task *task, Tensor *y, const Tensor *x) {
    return dtype_is_float(x->dtype) ? y : task_cast(task, y, x->dtype);
}

static void run_reduce(Task *task) {
    Tensor *x = task_input(task, 0);
    task->out[0] = typed_like(task, reduced(task, task->node->kind->text, x, reduced_axes_of(task, x)), x);
}

static void run_real_reduce(Task *task) {
    Tensor *x = task_input(task, 0);
    task->out[0] =
        typed_like(task, reduced(task, task->node->kind->text, as_real(task, x), reduced_axes_of(task, x)), x);
}

static void run_sum_of(Task *task) {
    Tensor *x = task_input(task, 0), *terms = CALL(task, task->node->kind->text, NO_ATTRS, x);
    task->out[0] = typed_like(task, reduced(task, "sum", terms, reduced_axes_of(task, x)), x);
}

static void run_l2(Task *task) {
    Tensor *x = task_input(task, 0);
    const uint32_t axes = reduced_axes_of(task, x);
    task->out[0] =
        typed_like(task, axes ? reduced(task, "norm", as_real(task, x), axes) : CALL(task, "abs", NO_ATTRS, x), x);
}

static void run_log_sum(Task *task) {
    Tensor *x = task_input(task, 0);
    task->out[0] = typed_like(
        task, CALL(task, "log", NO_ATTRS, reduced(task, "sum", as_real(task, x), reduced_axes_of(task, x))), x);
}

// The extreme of nothing is the other end of the type's range.
static Tensor *furthest(Task *task, DType dtype, bool lowest) {
    if (dtype_is_float(dtype))
        return number(task->scope, lowest ? -INFINITY : INFINITY);
    return integer(task->scope, lowest ? dtype_lowest(dtype) : dtype_highest(dtype));
}

static void run_extreme(Task *task) {
    Tensor *x = task_input(task, 0);
    const uint32_t axes = reduced_axes_of(task, x);
    const char *op = task->node->kind->text;
    if (count_over(x->shape, x->rank, axes))
        task->out[0] = reduced(task, op, x, axes);
    else
        task->out[0] = CALL(task, "fill", NO_ATTRS, task_cast(task, reduced(task, "sum", x, axes), x->dtype),
                            furthest(task, x->dtype, strcmp(op, "amax") == 0));
}

static void run_arg_extreme(Task *task) {
    Tensor *x = task_input(task, 0);
    const int axis = axis_option(task, "axis", x->rank);
    const bool last = int_option(task, "select_last_index");
    Tensor *index = reduced(task, task->node->kind->text,
                            last ? CALL(task, "flip", ATTRS(int_attr("dims", axis)), x) : x, AXIS(axis));
    task->out[0] = last ? CALL(task, "sub", NO_ATTRS, integer(task->scope, x->shape[axis] - 1), index) : index;
}

static void run_scan(Task *task) {
    Tensor *x = task_input(task, 0), *y = x;
    const char *op = task->node->kind->text;
    const int axis = normal_axis(task->scope, int_input(task, 1, 0), x->rank);
    const Attrs along = ATTRS(int_attr("dims", axis));
    if (!require_rank(task, x, 1, MAX_RANK))
        return;
    if (int_option(task, "reverse"))
        y = CALL(task, "flip", along, y);
    if (int_option(task, "exclusive") && x->shape[axis]) {
        int64_t before[MAX_RANK] = {0}, after[MAX_RANK] = {0};
        before[axis] = 1;
        after[axis] = -1;
        y = pad_axes(task->scope, y, before, after, PAD_CONSTANT, strcmp(op, "cumprod") == 0);
    }
    y = typed_like(task, CALL(task, op, ATTRS(int_attr("dim", axis)), y), x);
    task->out[0] = int_option(task, "reverse") ? CALL(task, "flip", along, y) : y;
}

static Tensor *hardmax(Task *task, Tensor *x, int axis) {
    Tensor *top = CALL(task, "argmax", ATTRS(int_attr("dim", axis), int_attr("keepdim", 1)), x);
    return formula_with(task->scope, "top, i: top == i",
                        TENSORS(top, positions_along(task->scope, task->device, x->rank, axis, x->shape[axis])),
                        OPTIONS(.compute = BK_I64, .dtypes = {x->dtype}));
}

// Before opset 13 these run over the axis and all that follow it.
static void run_softmax(Task *task) {
    Tensor *x = task_input(task, 0), *y = x;
    const char *op = task->node->kind->text;
    const bool old = task->opset < 13;
    const int axis = has_option(task, "axis") ? axis_option(task, "axis", x->rank)
                     : old                    ? MIN(1, x->rank - 1)
                                              : x->rank - 1;
    if (!require_rank(task, x, 1, MAX_RANK))
        return;
    if (old)
        y = CALL(task, "flatten", ATTRS(int_attr("start_dim", axis)), x);
    y = op ? CALL(task, op, ATTRS(int_attr("dim", axis)), y) : hardmax(task, y, axis);
    task->out[0] = y->rank == x->rank ? y : task_reshape(task, y, x->rank, x->shape);
}

static void run_loss(Task *task) {
    Tensor *x = task_input(task, 0);
    if (task->node->kind->outputs > 1)
        x = task->out[1] = CALL(task, "log_softmax", ATTRS(int_attr("dim", 1)), x);
    const int64_t ignored = has_option(task, "ignore_index") ? int_option(task, "ignore_index") : INT32_MIN;
    task->out[0] = CALL(task, "nll_loss",
                        ATTRS(int_attr("ignore_index", ignored), int_attr("reduction", int_option(task, "reduction"))),
                        x, task_cast(task, task_input(task, 1), BK_I64), task_input(task, 2));
}

#define REDUCTION(name, run, op)                                                                                       \
    { name, run, "x, axes!?", "axes:ints keepdims:flag=1 noop_with_empty_axes:flag", op }
#define SEARCH_OPTIONS "axis:int keepdims:flag=1 select_last_index:flag"
#define LOSS_OPTIONS "ignore_index:int reduction:mean|sum|none"

const Operator reducing_operators[] = {
    {"ArgMax", run_arg_extreme, "x", SEARCH_OPTIONS, "argmax"},
    {"ArgMin", run_arg_extreme, "x", SEARCH_OPTIONS, "argmin"},
    {"CumProd", run_scan, "x, axis!", "exclusive:flag reverse:flag", "cumprod"},
    {"CumSum", run_scan, "x, axis!", "exclusive:flag reverse:flag", "cumsum"},
    {"Hardmax", run_softmax, "x", "axis:int"},
    {"LogSoftmax", run_softmax, "x", "axis:int", "log_softmax"},
    {"Softmax", run_softmax, "x", "axis:int", "softmax"},
    {"NegativeLogLikelihoodLoss", run_loss, "x, target, weight?", LOSS_OPTIONS},
    {"SoftmaxCrossEntropyLoss", run_loss, "x, target, weight?", LOSS_OPTIONS, .outputs = 2},
    REDUCTION("ReduceL1", run_sum_of, "abs"),
    REDUCTION("ReduceL2", run_l2, NULL),
    REDUCTION("ReduceLogSum", run_log_sum, NULL),
    REDUCTION("ReduceLogSumExp", run_real_reduce, "logsumexp"),
    REDUCTION("ReduceMax", run_extreme, "amax"),
    REDUCTION("ReduceMean", run_real_reduce, "mean"),
    REDUCTION("ReduceMin", run_extreme, "amin"),
    REDUCTION("ReduceProd", run_reduce, "prod"),
    REDUCTION("ReduceSum", run_reduce, "sum"),
    REDUCTION("ReduceSumSquare", run_sum_of, "square"),
    {0},
};
