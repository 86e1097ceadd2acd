// Normalisation.
#include "core/onnx/operators/operator.h"

static Attr epsilon_of(const Task *task) { return float_attr("eps", float_option(task, "epsilon")); }

// The means and the biased variances, in the type that `x` computes in.
static void find_moments(Task *task, Tensor *x, uint32_t axes, Tensor *moments[2]) {
    formula_outputs(task->scope, "x: mean(x); variance(x)", TENSORS(x),
                    OPTIONS(.compute = dtype_lane(x->dtype), .axes = axes), moments);
}

// With training_mode, the updated statistics are outputs.
static void give_statistics(Task *task, Tensor *x) {
    Scope *scope = task->scope;
    Tensor *moments[2];
    find_moments(task, x, all_axes(x->rank) & ~AXIS(1), moments);
    for (int i = 0; i < 2; i++) {
        Tensor *old = task_input(task, 3 + i);
        task->out[1 + i] =
            formula_with(scope, "old, new, momentum: old * momentum + new * (1 - momentum)",
                         TENSORS(old, RESHAPE(scope, moments[i], -1), number(scope, float_option(task, "momentum"))),
                         OPTIONS(.dtypes = {slot_dtype(input_slot(task, 3 + i))}));
    }
}

// Without `spatial`, each element of a sample has statistics of its own, as the columns of a matrix have. Some writers
// say so, but still give one value for each channel.
static bool has_own_statistics(const Task *task, const Tensor *x) {
    return !int_option(task, "spatial") && x->rank > 1 && element_count(input_slot(task, 1).tensor) != x->shape[1];
}

static void run_batch_norm(Task *task) {
    Tensor *x = task_input(task, 0), *y = x, *vectors[4];
    for (int i = 0; i < COUNT_OF(vectors); i++) {
        vectors[i] = task_input(task, 1 + i);
        vectors[i] = vectors[i]->rank == 1 || int_option(task, "spatial") ? vectors[i] : RESHAPED(task, vectors[i], -1);
    }
    if (has_own_statistics(task, x))
        y = merge_from(task->scope, x, 1);
    Tensor **statistics = vectors + 2;
    const bool always_trains = int_option(task, "training_mode");
    const bool updates = task->training && input_slot(task, 3).is_state && input_slot(task, 4).is_state;
    if (always_trains && task->node->output_count > 1 && require_rank(task, x, 2, MAX_RANK))
        give_statistics(task, x);
    if (always_trains && !updates)
        statistics[0] = statistics[1] = NULL;
    y = CALL(task, "batch_norm",
             ATTRS(int_attr("training", always_trains || updates), epsilon_of(task),
                   float_attr("momentum", 1 - float_option(task, "momentum"))),
             y, statistics[0], statistics[1], vectors[0], vectors[1]);
    task->out[0] = y->rank == x->rank ? y : task_reshape(task, y, x->rank, x->shape);
    for (int i = 0; updates && i < 2; i++) {
        Tensor *stored = input_slot(task, 3 + i).tensor;
        if (statistics[i]->storage != stored->storage) // a float32 copy
            assign(task->scope, stored, task_reshape(task, statistics[i], stored->rank, stored->shape));
    }
}

static const char *batch_norm_lacks(const OnnxNode *node, int opset) {
    return opset < 14 && node->output_count > 1 ? "with statistics as outputs before opset 14" : NULL;
}

static void run_instance_norm(Task *task) {
    Tensor *x = task_input(task, 0);
    if (require_rank(task, x, 3, MAX_RANK))
        task->out[0] = CALL(task, "group_norm", ATTRS(int_attr("num_groups", x->shape[1]), epsilon_of(task)), x,
                            task_input(task, 1), task_input(task, 2));
}

static void run_group_norm(Task *task) {
    Tensor *x = task_input(task, 0), *affine[] = {task_input(task, 1), task_input(task, 2)};
    const int64_t groups = int_option(task, "num_groups");
    for (int i = 0; i < 2 && require_rank(task, x, 2, MAX_RANK); i++)
        if (groups > 0 && groups != x->shape[1] &&
            element_count(affine[i]) == groups) // one for each group, until opset 21
            affine[i] = CALL(task, "repeat_interleave", ATTRS(int_attr("repeats", x->shape[1] / groups)), affine[i]);
    task->out[0] =
        CALL(task, "group_norm", ATTRS(int_attr("num_groups", groups), epsilon_of(task)), x, affine[0], affine[1]);
}

static void run_layer_norm(Task *task) {
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0), *scale = task_input(task, 1), *bias = task_input(task, 2);
    const int axis = axis_option(task, "axis", x->rank), count = x->rank - axis;
    const bool plain = has_shape(scale, count, x->shape + axis) && (!bias || has_shape(bias, count, x->shape + axis));
    Tensor *y = CALL(task, "layer_norm", ATTRS(ints_attr("normalized_shape", x->shape + axis, count), epsilon_of(task)),
                     x, plain ? scale : NULL, plain ? bias : NULL);
    task->out[0] = plain ? y : FORMULA(scope, "y, scale, bias: y * scale + bias", y, scale, or_number(scope, bias, 0));
    if (task->node->output_count == 1)
        return;
    Tensor *moments[2];
    find_moments(task, x, all_axes(x->rank) & ~all_axes(axis), moments);
    task->out[1] = cast(scope, moments[0], BK_F32);
    task->out[2] =
        formula_with(scope, "variance, eps: rsqrt(variance + eps)",
                     TENSORS(moments[1], number(scope, float_option(task, "epsilon"))), OPTIONS(.dtypes = {BK_F32}));
}

static void run_rms_norm(Task *task) {
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0), *scale = task_input(task, 1);
    const uint32_t axes = all_axes(x->rank) & ~all_axes(axis_option(task, "axis", x->rank));
    Tensor *energy = formula_with(scope, "x: mean(x * x)", TENSORS(x),
                                  OPTIONS(.compute = dtype_lane(x->dtype), .floating = true, .axes = axes));
    task->out[0] = formula_with(scope, "x, energy, eps, scale: x * rsqrt(energy + eps) * scale",
                                TENSORS(x, energy, number(scope, float_option(task, "epsilon")), scale),
                                OPTIONS(.dtypes = {scale->dtype}));
}

static void run_mean_variance_norm(Task *task) {
    static const int64_t usual[] = {0, 2, 3};
    Tensor *x = task_input(task, 0), *moments[2];
    Ints axes = has_option(task, "axes") ? ints_option(task, "axes") : (Ints){usual, COUNT_OF(usual)};
    axes.given = axes.count > 0;
    REQUIRE(task->scope, dtype_is_float(x->dtype), BK_ERROR_TYPE, "it needs a floating type");
    find_moments(task, x, axes_mask(task, axes, x->rank), moments);
    task->out[0] = formula_with(task->scope, "x, centre, spread, eps: (x - centre) / (sqrt(spread) + eps)",
                                TENSORS(x, moments[0], moments[1], number(task->scope, float_option(task, "epsilon"))),
                                OPTIONS(.dtypes = {x->dtype}));
}

static void run_lp_norm(Task *task) {
    task->out[0] = CALL(task, "normalize",
                        ATTRS(float_attr("p", (double)int_option(task, "p")), int_attr("dim", int_option(task, "axis")),
                              float_attr("eps", 0x1p-126)),
                        task_input(task, 0));
}

// A window of even size reaches further forwards here, and further back in PyTorch.
static void run_lrn(Task *task) {
    Tensor *x = task_input(task, 0);
    const int64_t size = int_option(task, "size");
    const Attrs channels = ATTRS(int_attr("dims", 1));
    if (!require_modest(task, (Ints){&size, 1}, "size", 1))
        return;
    x = CALL(task, "local_response_norm",
             ATTRS(int_attr("size", size), float_attr("alpha", float_option(task, "alpha")),
                   float_attr("beta", float_option(task, "beta")), float_attr("k", float_option(task, "bias"))),
             size % 2 ? x : CALL(task, "flip", channels, x));
    task->out[0] = size % 2 ? x : CALL(task, "flip", channels, x);
}

#define EPSILON "epsilon:float=1e-5 "

const Operator norm_operators[] = {
    {"BatchNormalization", run_batch_norm, "x=, scale, bias, mean%, variance%",
     EPSILON "momentum:float=0.9 training_mode:flag spatial:flag=1 is_test:flag", .outputs = 3,
     .lacks = batch_norm_lacks, .half_rule = HALF_GIVES_STATISTICS},
    {"GroupNormalization", run_group_norm, "x, scale, bias", EPSILON "num_groups:int stash_type:int"},
    {"InstanceNormalization", run_instance_norm, "x, scale, bias", EPSILON},
    {"LayerNormalization", run_layer_norm, "x, scale, bias?", EPSILON "axis:int=-1 stash_type:1", .outputs = 3,
     .half_rule = HALF_GIVES_STATISTICS},
    {"LpNormalization", run_lp_norm, "x", "axis:int=-1 p:int=2"},
    {"LRN", run_lrn, "x", "size:int alpha:float=0.0001 beta:float=0.75 bias:float=1"},
    {"MeanVarianceNormalization", run_mean_variance_norm, "x", "axes:ints epsilon:float=1e-9"},
    {"RMSNormalization", run_rms_norm, "x, scale=", EPSILON "axis:int=-1 stash_type:int"},
    {0},
};
