// Losses over classes. Labels are compared with positions, so nothing is gathered or scattered.
#include "core/ops/loss.h"

#define LABELLED                                                                                                       \
    "x, label, weight, class, classes, ignored, smoothing, top, total, mass, dy, divisor: "                            \
    "counts = i64(label != ignored); hit = class == (counts ? checked(counts ? label : 0, classes) : -1); "

// `wanted` is the weighted distribution that a label stands for.
#define SHARP LABELLED "wanted = hit ? weight : 0; "
#define SMOOTH                                                                                                         \
    LABELLED "spread = counts ? smoothing / classes : 0; wanted = weight * (hit ? 1 - smoothing + spread : spread); "

enum { X, LABEL, WEIGHT, CLASS, CLASSES, IGNORED, SMOOTHING, TOP, TOTAL, MASS, DY, DIVISOR, TERM_COUNT };

typedef struct {
    Tensor *terms[TERM_COUNT];
    int axis;
    DType lane;
} Labelled;

static int class_axis(const Tensor *x) { return x->rank > 1; }

static Labelled labelled(Scope *scope, const Call *call, Tensor *const *inputs, double smoothing) {
    Tensor *x = inputs[0];
    const int axis = class_axis(x);
    return (Labelled){{x, unsqueeze(scope, inputs[1], axis),
                       or_number(scope, along_axis(scope, inputs[2], axis, x->rank), 1),
                       positions_along(scope, x->device, x->rank, axis, x->shape[axis]), integer(scope, x->shape[axis]),
                       integer(scope, attr_int(call->attrs, "ignore_index")), number(scope, smoothing)},
                      axis,
                      counting_lane(x->dtype, x->shape[axis])};
}

static void sum_classes(Scope *scope, const Labelled *loss, const char *text, Tensor **sums) {
    const bool sound = !scope->error;
    formula_outputs(scope, text, (Tensors){loss->terms, TERM_COUNT},
                    OPTIONS(.compute = loss->lane, .axes = AXIS(loss->axis)), sums);
    if (sound && scope->error && scope->error->code == BK_ERROR_INDEX)
        scope->error =
            error_prefix(scope->error, "the target holds a class that input %s lacks", SHAPE_TEXT(loss->terms[X]));
}

// The texts take one value for each sample, the last being its weight. `divisor` gets the weights' sum for a mean.
typedef struct {
    const char *each, *sum, *sum_and_divisor;
} SampleTexts;

#define SAMPLE_TEXTS(start, value)                                                                                     \
    { start value, start "sum(" value ")", start "sum(" value "); sum(weight)" }

static Tensor *reduce_samples(Scope *scope, const Call *call, const SampleTexts *texts, Tensors samples,
                              Tensor **divisor) {
    const Tensor *x = call->in[0];
    FormulaOptions options = {.dtypes = {x->dtype}};
    if (reduction_of(call) == REDUCTION_NONE)
        return drop_axes(scope, formula_with(scope, texts->each, samples, &options), AXIS(class_axis(x)));
    options.axes = all_axes(x->rank);
    if (reduction_of(call) == REDUCTION_SUM)
        return drop_axes(scope, formula_with(scope, texts->sum, samples, &options), options.axes);
    Tensor *sums[2];
    formula_outputs(scope, texts->sum_and_divisor, samples, OPTIONS(.axes = options.axes), sums);
    *divisor = sums[1];
    Tensor *mean = formula_with(scope, "a, b: a / b", (Tensors){sums, 2}, OPTIONS(.dtypes = {x->dtype}));
    return drop_axes(scope, mean, options.axes);
}

static void run_labelled(Scope *scope, Call *call) {
#define SUMS "sum(exp(x - top)); sum(wanted); sum(wanted == 0 ? 0 : wanted * (top - x))"
    static const SampleTexts texts =
        SAMPLE_TEXTS("total, mass, gap, weight: ", "mass == 0 ? 0 : mass * log(total) + gap");
    const double smoothing = attr_float(call->attrs, "label_smoothing");
    Labelled loss = labelled(scope, call, call->in, smoothing);
    Tensor *sums[4] = {NULL}, *divisor = NULL;
    sum_classes(scope, &loss, LABELLED "max(x)", &loss.terms[TOP]);
    sum_classes(scope, &loss, smoothing > 0 ? SMOOTH SUMS "; sum(hit ? weight : 0)" : SHARP SUMS, sums);
    if (smoothing == 0)
        sums[3] = sums[1];
    call->out[0] = reduce_samples(scope, call, &texts, (Tensors){sums, 4}, &divisor);
    Tensor *const kept[] = {call->in[0], call->in[1], call->in[2], loss.terms[TOP], sums[0], sums[1], divisor};
    if (call->wants_grad[0])
        memcpy((void *)call->saved, (const void *)kept, sizeof kept);
}

static void grad_labelled(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
#define SLOPE "(exp(x - top) * (mass / total) - wanted) * (mass == 0 ? 0 : dy / divisor)"
    const double smoothing = attr_float(call->attrs, "label_smoothing");
    Labelled loss = labelled(scope, call, call->saved, smoothing);
    Tensor **terms = loss.terms;
    terms[TOP] = call->saved[3];
    terms[TOTAL] = call->saved[4];
    terms[MASS] = call->saved[5];
    terms[DIVISOR] = or_number(scope, call->saved[6], 1);
    terms[DY] = reduction_of(call) == REDUCTION_NONE ? unsqueeze(scope, dy[0], loss.axis) : dy[0];
    if (tracks_gradients(scope, TENSORS(terms[X])))
        terms[TOTAL] = formula_with(scope, "x, top: sum(exp(x - top))", TENSORS(terms[X], terms[TOP]),
                                    OPTIONS(.axes = AXIS(loss.axis)));
    grads[0] = formula_with(scope, smoothing > 0 ? SMOOTH SLOPE : SHARP SLOPE, (Tensors){terms, TERM_COUNT},
                            OPTIONS(.compute = loss.lane, .dtypes = {terms[X]->dtype}));
}

#define LABEL_ATTRS {"ignore_index", ATTR_INT, .fallback = -100}, REDUCTION_ATTR

static const AttrSchema cross_entropy_schema[] = {LABEL_ATTRS, {"label_smoothing", ATTR_FLOAT, ATTR_NOT_NEGATIVE}, {0}};

static const Op op_labelled = {.name = "labelled_cross_entropy",
                               .inputs = "x, target, weight?",
                               .attrs = cross_entropy_schema,
                               .internal = true,
                               .run = run_labelled,
                               .grad = grad_labelled};

static bool check_classes(Scope *scope, const Call *call) {
    const Tensor *x = call->in[0], *weight = call->in[2];
    return REQUIRE(scope, x->rank > 0 && x->shape[class_axis(x)] > 0, BK_ERROR_SHAPE,
                   "input %s must be (C) or (N, C, ...), with at least one class.", SHAPE_TEXT(x)) &&
           require_vector(scope, x, weight, "weight", x->shape[class_axis(x)]) &&
           require_same_type(scope, x, weight, "weight");
}

static bool check_labels(Scope *scope, const Call *call) {
    const Tensor *x = call->in[0], *target = call->in[1];
    Spec labels = {0};
    for (int axis = 0; axis < x->rank; axis++)
        if (axis != class_axis(x))
            labels.shape[labels.rank++] = x->shape[axis];
    return check_classes(scope, call) &&
           REQUIRE(scope, !dtype_is_float(target->dtype) && target->dtype != BK_BOOL, BK_ERROR_TYPE,
                   "target %s is %s, but class indices must be integers. Convert it to i64.", SHAPE_TEXT(target),
                   dtype_name(target->dtype)) &&
           REQUIRE(scope, has_shape(target, labels.rank, labels.shape), BK_ERROR_SHAPE,
                   "target has shape %s, but input %s needs class indices of shape %s.", SHAPE_TEXT(target),
                   SHAPE_TEXT(x), SHAPE_TEXT(&labels)) &&
           REQUIRE(scope, !tracks_gradients(scope, TENSORS(call->in[2])), BK_ERROR_AUTOGRAD,
                   "class weights get no gradient with class indices. Detach them.");
}

static Tensor *soft_cross_entropy(Scope *scope, const Call *call) {
    Tensor *x = call->in[0];
    const int axis = class_axis(x);
    const double classes = (double)x->shape[axis], smoothing = attr_float(call->attrs, "label_smoothing");
    const Reduction reduction = reduction_of(call);
    const uint32_t axes = reduction == REDUCTION_NONE ? AXIS(axis) : all_axes(x->rank);
    Tensor *logs = call_named(scope, "log_softmax", TENSORS(x), ATTRS(int_attr("dim", axis)));
    const Tensors terms = TENSORS(logs, call->in[1], or_number(scope, along_axis(scope, call->in[2], axis, x->rank), 1),
                                  number(scope, 1 - smoothing), number(scope, smoothing / classes),
                                  number(scope, reduction == REDUCTION_MEAN ? classes : 1));
#define SOFT(reduce)                                                                                                   \
    "logs, target, weight, kept, spread, scale: " reduce "(-scale * weight * (target * kept + spread) * logs)"
    const char *text = reduction == REDUCTION_MEAN ? SOFT("mean") : SOFT("sum");
    return drop_axes(scope, formula_with(scope, text, terms, OPTIONS(.axes = axes)), axes);
}

static void run_cross_entropy(Scope *scope, Call *call) {
    const Tensor *x = call->in[0], *target = call->in[1];
    const double smoothing = attr_float(call->attrs, "label_smoothing");
    REQUIRE(scope, smoothing <= 1, BK_ERROR_ARGUMENT, "label_smoothing is %g, but must be between 0 and 1.", smoothing);
    if (dtype_is_float(target->dtype) && has_shape(target, x->rank, x->shape)) {
        if (check_classes(scope, call) &&
            REQUIRE(scope, attr_int(call->attrs, "ignore_index") < 0, BK_ERROR_ARGUMENT,
                    "ignore_index needs class indices, but the target holds probabilities."))
            call->out[0] = soft_cross_entropy(scope, call);
    } else if (check_labels(scope, call)) {
        call->out[0] = call_op(scope, &op_labelled, inputs_of(call), call->attrs);
    }
}

static void run_nll_loss(Scope *scope, Call *call) {
    static const SampleTexts texts = SAMPLE_TEXTS("loss, weight: ", "loss");
    if (!check_labels(scope, call))
        return;
    const Labelled loss = labelled(scope, call, call->in, 0);
    Tensor *sums[2], *divisor = NULL;
    sum_classes(scope, &loss, LABELLED "sum(hit ? -x * weight : 0); sum(hit ? weight : 0)", sums);
    sums[1] = detach(scope, sums[1]);
    call->out[0] = reduce_samples(scope, call, &texts, (Tensors){sums, 2}, &divisor);
}

static const Op class_loss_ops[] = {
    {.name = "cross_entropy",
     .summary = "The cross-entropy of logits (N, C, ...) with class indices or probabilities.",
     .inputs = "x, target, weight?",
     .attrs = cross_entropy_schema,
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_F32,
     .run = run_cross_entropy},
    {.name = "nll_loss",
     .summary = "Minus the log-probability (N, C, ...) of each sample's class.",
     .inputs = "x, target, weight?",
     .attrs = SCHEMA(LABEL_ATTRS),
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_F32,
     .run = run_nll_loss},
};
REGISTER_OP_TABLE(class_loss_ops)
