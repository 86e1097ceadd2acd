// Normalisation layers.
#include "core/ops/standardize.h"
#include "core/ops/window.h"

enum { X, RUNNING_MEAN, RUNNING_VAR, WEIGHT, BIAS, BATCHES };

// A half input may come with f32 parameters and statistics, as it does under autocast.
static bool require_parameter_type(Scope *scope, const Tensor *x, const Tensor *parameter, const char *name) {
    if (parameter && parameter->dtype == dtype_lane(x->dtype))
        return !scope->error;
    return require_same_type(scope, x, parameter, name);
}

static bool require_per_channel(Scope *scope, const Tensor *x, const Tensor *parameter, const char *name) {
    return REQUIRE(scope, x->rank >= 2, BK_ERROR_SHAPE, "input %s must be (N, C, ...).", SHAPE_TEXT(x)) &&
           REQUIRE(scope, !parameter || has_shape(parameter, 1, &x->shape[1]), BK_ERROR_SHAPE,
                   "input %s has %" PRId64 " channels, but %s has shape %s. Make the layer's size match the input.",
                   SHAPE_TEXT(x), x->shape[1], name, SHAPE_TEXT(parameter)) &&
           require_parameter_type(scope, x, parameter, name);
}

// `count` values went into each variance. Null `batches` means the momentum, and otherwise the mean of all batches.
static void update_running(Scope *scope, const Call *call, Tensor *statistics[2], int64_t count, Tensor *batches) {
#define RUNNING(factor)                                                                                                \
    "running_mean, running_var, mean, variance, rate, unbias: factor = " factor "; "                                   \
    "running_mean * (1 - factor) + mean * factor; running_var * (1 - factor) + variance * unbias * factor"
    Tensor *means = call->in[RUNNING_MEAN], *variances = call->in[RUNNING_VAR];
    const int64_t recording = mode_swap(scope, BK_MODE_GRAD, 0);
    if (statistics[0]->shape[0] > 1)
        formula_outputs(scope, "a, b: mean(a); mean(b)", (Tensors){statistics, 2}, OPTIONS(.axes = AXIS(0)),
                        statistics);
    formula_with(scope, batches ? RUNNING("1 / (rate + 1)") : RUNNING("rate"),
                 TENSORS(means, variances, reshape(scope, statistics[0], 1, means->shape),
                         reshape(scope, statistics[1], 1, means->shape),
                         batches ? batches : float_input(scope, call, "momentum"),
                         number(scope, (double)count / (double)(count - 1))),
                 OPTIONS(.into = {means, variances}));
    mode_swap(scope, BK_MODE_GRAD, recording);
}

// Batch and instance norm.
static Tensor *normalize_channels(Scope *scope, const Call *call, Tensor *x, NormKind kind, bool from_input,
                                  Tensor *batches) {
    static const char *const names[] = {"", "running_mean", "running_var", "weight", "bias"};
    Tensor *const *in = call->in;
    for (int input = RUNNING_MEAN; input <= BIAS; input++)
        require_per_channel(scope, x, in[input], names[input]);
    if (!REQUIRE(scope, !in[RUNNING_MEAN] == !in[RUNNING_VAR], BK_ERROR_ARGUMENT,
                 "give both running_mean and running_var, or neither.") ||
        !REQUIRE(scope, from_input || in[RUNNING_MEAN], BK_ERROR_ARGUMENT,
                 "needs running_mean and running_var when it is not training."))
        return failed_tensor();
    const double eps = attr_float(call->attrs, "eps");
    if (!from_input)
        return standardize_with(scope, x, in[RUNNING_MEAN], in[RUNNING_VAR], in[WEIGHT], in[BIAS], eps);

    const int64_t count = shape_product(x->shape + 2, x->rank - 2) * (kind == NORM_BATCH ? x->shape[0] : 1);
    if (!REQUIRE(scope, count != 1, BK_ERROR_SHAPE,
                 "input %s has one value per channel, but training needs more than one to find a variance. "
                 "Use a larger %s, or eval mode.",
                 SHAPE_TEXT(x), kind == NORM_BATCH ? "batch" : "image"))
        return failed_tensor();
    Tensor *outputs[3];
    standardize(scope, x, in[WEIGHT], in[BIAS], (Norm){kind, .eps = eps}, outputs);
    if (in[RUNNING_MEAN] && element_count(x) > 0 && !scope->error)
        update_running(scope, call, outputs + 1, count, batches);
    return outputs[0];
}

static void run_batch_norm(Scope *scope, Call *call) {
    Tensor *batches = call->in[BATCHES];
    const bool training = attr_int(call->attrs, "training"), cumulative = attr_int(call->attrs, "cumulative");
    REQUIRE(scope, !batches || (batches->rank == 0 && batches->dtype == BK_I64), BK_ERROR_TYPE,
            "num_batches_tracked is %s %s, but must be a 0-d i64.", dtype_name(batches->dtype), SHAPE_TEXT(batches));
    REQUIRE(scope, !training || !cumulative || batches || !call->in[RUNNING_MEAN], BK_ERROR_ARGUMENT,
            "a cumulative average needs num_batches_tracked.");
    call->out[0] = normalize_channels(scope, call, call->in[X], NORM_BATCH, training, cumulative ? batches : NULL);
    if (training && batches)
        formula_with(scope, "count: count + 1", TENSORS(batches), OPTIONS(.into = {batches}));
}

static void run_instance_norm(Scope *scope, Call *call) {
    Tensor *x = with_batch(scope, call->in[X], spatial_dims(scope, call->attrs, NULL, call->in[X]));
    Tensor *y = normalize_channels(scope, call, x, NORM_INSTANCE, attr_int(call->attrs, "use_input_stats"), NULL);
    call->out[0] = batched_like(scope, y, call->in[X]);
}

static void standardize_inputs(Scope *scope, Call *call, NormKind kind, int64_t count) {
    Tensor *outputs[3];
    standardize(scope, call->in[0], call->in[1], call->in[2], (Norm){kind, count, attr_float(call->attrs, "eps")},
                outputs);
    call->out[0] = outputs[0];
}

static void run_group_norm(Scope *scope, Call *call) {
    const Tensor *x = call->in[0];
    const int64_t groups = attr_int(call->attrs, "num_groups");
    if (require_per_channel(scope, x, call->in[1], "weight") && require_per_channel(scope, x, call->in[2], "bias") &&
        REQUIRE(scope, x->shape[1] % groups == 0, BK_ERROR_SHAPE,
                "input %s has %" PRId64 " channels, which is not a multiple of num_groups=%" PRId64 ".", SHAPE_TEXT(x),
                x->shape[1], groups))
        standardize_inputs(scope, call, NORM_GROUP, groups);
}

static void run_layer_norm(Scope *scope, Call *call) {
    const Tensor *x = call->in[0];
    const Attr *shape = attr_find(call->attrs, "normalized_shape");
    const int count = shape->count;
    REQUIRE(scope,
            count >= 1 && count <= x->rank && !memcmp(x->shape + x->rank - count, shape->ints, count * sizeof(int64_t)),
            BK_ERROR_SHAPE, "input %s does not end in normalized_shape %s.", SHAPE_TEXT(x),
            LIST_TEXT(shape->ints, count));
    for (int input = 1; input <= 2; input++) {
        const Tensor *parameter = call->in[input];
        const char *name = input == 1 ? "weight" : "bias";
        REQUIRE(scope, !parameter || has_shape(parameter, count, shape->ints), BK_ERROR_SHAPE,
                "%s has shape %s, but normalized_shape is %s.", name, SHAPE_TEXT(parameter),
                LIST_TEXT(shape->ints, count));
        require_parameter_type(scope, x, parameter, name);
    }
    if (!scope->error)
        standardize_inputs(scope, call, NORM_LAYER, count);
}

static void run_local_response_norm(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int64_t size = attr_int(call->attrs, "size");
    if (!REQUIRE(scope, x->rank >= 3, BK_ERROR_SHAPE, "input %s must be (N, C, spatial...).", SHAPE_TEXT(x)))
        return;
    const int64_t span = size / 2 > x->shape[1] ? 2 * x->shape[1] + 1 : size; // a wider one adds only padding
    const Resample neighbours = {.mode = RESAMPLE_AVERAGE_PADDED,
                                 .size = span,
                                 .stride = 1,
                                 .dilation = 1,
                                 .pad_before = span / 2,
                                 .pad_after = (span - 1) / 2};
    Tensor *alpha = number(scope, attr_float(call->attrs, "alpha") * ((double)span / (double)size));
    Tensor *energy = resample_axis(scope, FORMULA(scope, "x: x * x", x), 1, x->shape[1], neighbours);
    call->out[0] = FORMULA(scope, "x, energy, alpha, beta, k: x / pow(k + alpha * energy, beta)", x, energy, alpha,
                           float_input(scope, call, "beta"), float_input(scope, call, "k"));
}

static void run_normalize(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    Tensor *norm = norm_over(scope, x, attr_axes(scope, call->attrs, "dim", x->rank), attr_float(call->attrs, "p"));
    call->out[0] = formula_with(scope, "x, norm, eps: x / (norm < eps ? eps : norm)",
                                TENSORS(x, norm, float_input(scope, call, "eps")), OPTIONS(.dtypes = {x->dtype}));
}

static void run_cosine_similarity(Scope *scope, Call *call) {
    Spec space = spec_of(call->in[0]);
    if (!broadcast_into(scope, &space, call->in[1]))
        return;
    Tensor *a = expand(scope, call->in[0], space.rank, space.shape);
    Tensor *b = expand(scope, call->in[1], space.rank, space.shape);
    const uint32_t axes = AXIS(axis_attr(scope, call, space.rank)) & all_axes(space.rank);
    Tensor *y = formula_with(
        scope,
        "a, b, a_norm, b_norm, eps: sum(a / (a_norm < eps ? eps : a_norm) * (b / (b_norm < eps ? eps : b_norm)))",
        TENSORS(a, b, norm_over(scope, a, axes, 2), norm_over(scope, b, axes, 2), float_input(scope, call, "eps")),
        OPTIONS(.compute = promoted_type(inputs_of(call)), .axes = axes));
    call->out[0] = drop_axes(scope, y, axes);
}

#define EPS_ATTR(value)                                                                                                \
    { "eps", ATTR_FLOAT, ATTR_NOT_NEGATIVE, value }
#define RUNNING_ATTRS {"momentum", ATTR_FLOAT, .fallback = 0.1}, EPS_ATTR(1e-5)

static const Op norm_ops[] = {
    {.name = "batch_norm",
     .summary = "Normalises each channel over the batch. Training updates the running statistics and the count.",
     .inputs = "x, running_mean?, running_var?, weight?, bias?, num_batches_tracked?",
     .attrs = SCHEMA({"training", ATTR_FLAG}, RUNNING_ATTRS, {"cumulative", ATTR_FLAG}),
     .types = FLOAT_TYPES,
     .run = run_batch_norm},
    {.name = "instance_norm",
     .summary = "Normalises each channel of each sample.",
     .inputs = "x, running_mean?, running_var?, weight?, bias?",
     .attrs = SCHEMA({"use_input_stats", ATTR_FLAG, .fallback = 1}, RUNNING_ATTRS, DIMS_ATTR),
     .types = FLOAT_TYPES,
     .run = run_instance_norm},
    {.name = "group_norm",
     .summary = "Normalises each group of channels of each sample.",
     .inputs = "x, weight?, bias?",
     .attrs = SCHEMA({"num_groups", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}, EPS_ATTR(1e-5)),
     .types = FLOAT_TYPES,
     .run = run_group_norm},
    {.name = "layer_norm",
     .summary = "Normalises over the last axes.",
     .inputs = "x, weight?, bias?",
     .attrs = SCHEMA({"normalized_shape", ATTR_INTS, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, EPS_ATTR(1e-5)),
     .types = FLOAT_TYPES,
     .run = run_layer_norm},
    {.name = "local_response_norm",
     .summary = "Divides each element by a power of the energy in its neighbouring channels.",
     .inputs = "x",
     .attrs = SCHEMA({"size", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}, {"alpha", ATTR_FLOAT, .fallback = 1e-4},
                     {"beta", ATTR_FLOAT, .fallback = 0.75}, {"k", ATTR_FLOAT, .fallback = 1}),
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_F32,
     .run = run_local_response_norm},
    {.name = "normalize",
     .summary = "Scales vectors to a p-norm of 1.",
     .inputs = "x",
     .attrs = SCHEMA({"p", ATTR_FLOAT, .fallback = 2}, {"dim", ATTR_INTS, .fallback = 1}, EPS_ATTR(1e-12)),
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_F32,
     .run = run_normalize},
    {.name = "cosine_similarity",
     .summary = "The cosine of the angle between vectors.",
     .inputs = "x, other",
     .attrs = SCHEMA({"dim", ATTR_INT, .fallback = 1}, EPS_ATTR(1e-8)),
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_F32,
     .run = run_cosine_similarity},
};
REGISTER_OP_TABLE(norm_ops)
