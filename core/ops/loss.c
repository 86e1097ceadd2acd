// Losses that compare element by element.
#include "core/ops/loss.h"

// One formula for each reduction.
#define TEXTS(start, value)                                                                                            \
    { start "mean(" value ")", start "sum(" value ")", start value }

static Tensor *reduce_loss(Scope *scope, Reduction reduction, const char *const *texts, Tensors inputs) {
    if (reduction == REDUCTION_NONE)
        return formula(scope, texts[reduction], inputs);
    const uint32_t axes = all_axes(MAX(inputs.items[0]->rank, inputs.items[1]->rank));
    return drop_axes(scope, formula_with(scope, texts[reduction], inputs, OPTIONS(.axes = axes)), axes);
}

static const char *const mse_texts[] = TEXTS("x, target, limit: gap = x - target; ", "gap * gap");
static const char *const l1_texts[] = TEXTS("x, target, limit: ", "abs(x - target)");
// The square must not see a far gap: for an infinite one its gradient would be 0 * inf, even if that is masked out.
#define NEAR_OR_FAR "x, target, limit: gap = x - target; far = abs(gap) >= limit; near = far ? 0 : gap; "
static const char *const smooth_l1_texts[] =
    TEXTS(NEAR_OR_FAR, "far ? abs(gap) - 0.5 * limit : near * near * (0.5 / limit)");
static const char *const huber_texts[] =
    TEXTS(NEAR_OR_FAR, "far ? limit * (abs(gap) - 0.5 * limit) : 0.5 * near * near");

// A second attribute, if the op has one, is the formula's third input.
static void run_distance(Scope *scope, Call *call) {
    const char *limit = call->op->attrs[1].name;
    const bool has_no_square = limit && attr_float(call->attrs, limit) == 0;
    call->out[0] = reduce_loss(scope, reduction_of(call), has_no_square ? l1_texts : call->op->data,
                               TENSORS(call->in[0], call->in[1], limit ? float_input(scope, call, limit) : NULL));
}

static bool check_binary(Scope *scope, const Call *call) {
    const Spec x = spec_of(call->in[0]);
    return REQUIRE(scope, has_shape(call->in[1], x.rank, x.shape), BK_ERROR_SHAPE,
                   "target %s must have the shape of input %s.", SHAPE_TEXT(call->in[1]), SHAPE_TEXT(&x)) &&
           require_broadcasts_to(scope, call->in[2], "weight", &x);
}

#define CLAMPED_LOGS "yes = maximum(log(x), -100); no = maximum(log1p(-x), -100); "

static void run_bce(Scope *scope, Call *call) {
    static const char *const texts[] =
        TEXTS("x, target, weight: " CLAMPED_LOGS, "weight * ((target - 1) * no - target * yes)");
    if (!check_binary(scope, call) ||
        !require_values(
            scope, call->in[0], FAULT_IF("x < 0 || x > 1"),
            "the input must hold probabilities, between 0 and 1. For logits, use binary_cross_entropy_with_logits."))
        return;
    call->out[0] = reduce_loss(scope, reduction_of(call), texts,
                               TENSORS(call->in[0], call->in[1], or_number(scope, call->in[2], 1)));
    memcpy((void *)call->saved, (const void *)call->in, 3 * sizeof(Tensor *));
}

// Not the derivative of the clamped logarithms, which would be zero just where the prediction is most wrong.
static void grad_bce(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
#define TERMS "dy, share, x, target, weight: " CLAMPED_LOGS "dy * share * "
    static const char *const texts[] = {TERMS "weight * (x - target) / maximum(x * (1 - x), 1e-12)",
                                        TERMS "weight * (no - yes)", TERMS "((target - 1) * no - target * yes)"};
    Tensor *const *saved = call->saved;
    Tensor *share = number(scope, reduction_of(call) == REDUCTION_MEAN ? 1 / (double)element_count(saved[0]) : 1);
    for (int input = 0; input < 3; input++)
        if (call->wants_grad[input])
            grads[input] =
                FORMULA(scope, texts[input], dy[0], share, saved[0], saved[1], or_number(scope, saved[2], 1));
}

static void run_bce_with_logits(Scope *scope, Call *call) {
    static const char *const texts[] =
        TEXTS("x, target, weight, boost: tail = log1p(exp(x < 0 ? x : -x)); ",
              "weight * ((1 - target) * (tail + (x < 0 ? 0 : x)) + boost * target * (tail - (x < 0 ? x : 0)))");
    const Spec x = spec_of(call->in[0]);
    if (check_binary(scope, call) && require_broadcasts_to(scope, call->in[3], "pos_weight", &x))
        call->out[0] = reduce_loss(
            scope, reduction_of(call), texts,
            TENSORS(call->in[0], call->in[1], or_number(scope, call->in[2], 1), or_number(scope, call->in[3], 1)));
}

static void run_kl_div(Scope *scope, Call *call) {
    static const char *const texts[][3] = {
        TEXTS("x, target, share: ", "share * target * (log(target == 0 ? 1 : target) - x)"),
        TEXTS("x, target, share: ", "share * exp(target) * (target - x)")};
    Tensor *x = call->in[0];
    const bool by_batch = reduction_of(call) == REDUCTION_BATCH_MEAN;
    Tensor *share = number(scope, by_batch && x->rank > 0 ? 1 / (double)x->shape[0] : 1);
    call->out[0] = reduce_loss(scope, by_batch ? REDUCTION_SUM : reduction_of(call),
                               texts[attr_int(call->attrs, "log_target")], TENSORS(x, call->in[1], share));
}

#define LOSS(op, text, names, schema, ...)                                                                             \
    {                                                                                                                  \
        .name = op, .summary = text, .inputs = names, .attrs = schema, .types = FLOAT_TYPES, .autocast = AUTOCAST_F32, \
        __VA_ARGS__                                                                                                    \
    }

static const AttrSchema plain_schema[] = {REDUCTION_ATTR, {0}};

static const Op loss_ops[] = {
    LOSS("mse_loss", "The squared error.", "x, target", plain_schema, .run = run_distance, .data = mse_texts),
    LOSS("l1_loss", "The absolute error.", "x, target", plain_schema, .run = run_distance, .data = l1_texts),
    LOSS("smooth_l1_loss", "The absolute error, rounded off within beta of zero.", "x, target",
         SCHEMA(REDUCTION_ATTR, {"beta", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 1}), .run = run_distance,
         .data = smooth_l1_texts),
    LOSS("huber_loss", "Half the squared error, continued as a line beyond delta.", "x, target",
         SCHEMA(REDUCTION_ATTR, {"delta", ATTR_FLOAT, ATTR_POSITIVE, 1}), .run = run_distance, .data = huber_texts),
    LOSS("binary_cross_entropy", "Cross-entropy of probabilities.", "x, target, weight?", plain_schema, .run = run_bce,
         .grad = grad_bce),
    LOSS("binary_cross_entropy_with_logits", "Binary cross-entropy of sigmoid(x), without overflow.",
         "x, target, weight?, pos_weight?", plain_schema, .run = run_bce_with_logits),
    LOSS("kl_div", "The Kullback-Leibler divergence of the log-probabilities x from the target.", "x, target",
         SCHEMA({"reduction", ATTR_CHOICE, .choices = "mean|sum|none|batchmean"}, {"log_target", ATTR_FLAG}),
         .run = run_kl_div),
};
REGISTER_OP_TABLE(loss_ops)
