// Scaled dot-product attention. The public op brings its inputs to the job's five axes, (outer, batch, heads, tokens,
// features), and an internal op runs the job on them.
#include "core/launch/attention.h"
#include "core/ops/common.h"

enum { HEADS = 2, TOKENS = 3, FEATURES = 4, RANK = 5 };

// ---- The composed form, which stores the scores. It serves empty inputs and second derivatives ----

// (outer, batch, key heads, query heads of each, rows, columns), so that products broadcast over a group of heads.
static Tensor *in_groups(Scope *scope, Tensor *x, int64_t groups) {
    const int64_t *shape = x->shape;
    groups = shape[HEADS] == 1 ? 1 : groups;
    return RESHAPE(scope, cast(scope, x, dtype_lane(x->dtype)), shape[0], shape[1], groups,
                   groups ? shape[HEADS] / groups : 1, shape[TOKENS], shape[FEATURES]);
}

static Tensor *out_of_groups(Scope *scope, Tensor *x) {
    const int64_t *shape = x->shape;
    return RESHAPE(scope, x, shape[0], shape[1], shape[2] * shape[3], shape[4], shape[5]);
}

static Tensor *swap_last(Scope *scope, Tensor *x) { return scope->error ? x : transpose(scope, x, RANK - 1, RANK); }

typedef struct {
    const Attention *settings;
    Tensor *q, *k, *v, *key, *probabilities;
} Composed;

static Composed compose(Scope *scope, const Attention *settings, Tensor *const *inputs) {
    const int64_t groups = inputs[ATTENTION_K]->shape[HEADS];
    Tensor *q = in_groups(scope, inputs[ATTENTION_Q], groups), *k = in_groups(scope, inputs[ATTENTION_K], groups);
    Tensor *bias = inputs[ATTENTION_BIAS] ? in_groups(scope, inputs[ATTENTION_BIAS], groups) : number(scope, 0);
    Tensor *scores = FORMULA(scope, "s, scale, bias: s * scale + bias", matrix_product(scope, q, swap_last(scope, k)),
                             number(scope, settings->scale), bias);
    if (settings->causal)
        scores = formula_with(scope, "s, query, key: i64(key > query) ? -inf : s",
                              TENSORS(scores, positions_along(scope, q->device, RANK + 1, RANK - 1, q->shape[RANK - 1]),
                                      positions_along(scope, q->device, RANK + 1, RANK, k->shape[RANK - 1])),
                              OPTIONS(.compute = scores->dtype));
    if (element_count(scores)) {
        const FormulaOptions rows = {.axes = AXIS(RANK)};
        Tensor *top = formula_with(scope, "s: max(s)", TENSORS(scores), &rows);
        Tensor *powers = FORMULA(scope, "s, top: exp(s - (top == -inf ? 0 : top))", scores, top);
        scores = FORMULA(scope, "e, total, strict: e / (total == 0 && !strict ? 1 : total)", powers,
                         sum_over(scope, powers, rows.axes), number(scope, settings->strict_rows));
    }
    return (Composed){settings, q, k, in_groups(scope, inputs[ATTENTION_V], groups), inputs[ATTENTION_KEY], scores};
}

static Tensor *dropped(Scope *scope, const Composed *composed, Tensor *x) {
    return composed->key ? drop_with_key(scope, x, composed->key, composed->settings->dropout, MAX_RANK) : x;
}

static Tensor *composed_attention(Scope *scope, const Attention *settings, Tensor *const *inputs) {
    const Composed parts = compose(scope, settings, inputs);
    Tensor *out = matrix_product(scope, dropped(scope, &parts, parts.probabilities), parts.v);
    return cast(scope, out_of_groups(scope, out), inputs[ATTENTION_Q]->dtype);
}

// a' b, summed over each group of heads.
static Tensor *group_product(Scope *scope, Tensor *a, Tensor *b) {
    return out_of_groups(scope, sum_over(scope, matrix_product(scope, swap_last(scope, a), b), AXIS(HEADS + 1)));
}

static void composed_gradients(Scope *scope, const Attention *settings, Tensor *const *tensors, Tensor **grads) {
    const Composed parts = compose(scope, settings, tensors);
    Tensor *p = parts.probabilities, *dout = in_groups(scope, tensors[ATTENTION_DOUT], parts.k->shape[HEADS]);
    Tensor *dp = dropped(scope, &parts, matrix_product(scope, dout, swap_last(scope, parts.v)));
    Tensor *mean = formula_with(scope, "p, dp: sum(p * dp)", TENSORS(p, dp), OPTIONS(.axes = AXIS(RANK)));
    Tensor *dscores = FORMULA(scope, "p, dp, mean: p * (dp - mean)", p, dp, mean);
    Tensor *scaled = FORMULA(scope, "x, scale: x * scale", dscores, number(scope, settings->scale));
    grads[ATTENTION_Q] = out_of_groups(scope, matrix_product(scope, scaled, parts.k));
    grads[ATTENTION_K] = group_product(scope, scaled, parts.q);
    grads[ATTENTION_V] = group_product(scope, dropped(scope, &parts, p), dout);
    grads[ATTENTION_BIAS] = tensors[ATTENTION_BIAS] ? out_of_groups(scope, dscores) : NULL;
}

// ---- The job ----

// An order of the axes in memory, from the outermost. Features come last.
typedef struct {
    int64_t axes[RANK];
} AxisOrder;

static AxisOrder order_in_memory(const Tensor *x) {
    AxisOrder order = {{0, 1, HEADS, TOKENS, FEATURES}};
    for (int i = 0; i < FEATURES; i++)
        for (int j = i + 1; j < FEATURES; j++) {
            const int64_t a = order.axes[i], b = order.axes[j];
            if (x->shape[a] > 1 && x->shape[b] > 1 && x->strides[a] && x->strides[a] < x->strides[b])
                order.axes[i] = b, order.axes[j] = a;
        }
    return order;
}

// A tensor whose axes are in `order`, as one with the job's axes.
static Tensor *with_job_axes(Scope *scope, Tensor *x, AxisOrder order) {
    int64_t axes[RANK];
    for (int i = 0; i < RANK; i++)
        axes[order.axes[i]] = i;
    return scope->error ? failed_tensor() : permute(scope, x, axes);
}

static Tensor *new_in_order(Scope *scope, Spec spec, AxisOrder order) {
    Spec permuted = spec;
    for (int i = 0; i < RANK; i++)
        permuted.shape[i] = spec.shape[order.axes[i]];
    return tensor_new(scope, &permuted, ROW_MAJOR);
}

static AxisOrder order_attr(Scope *scope, const Call *call) {
    AxisOrder order;
    attr_ints(scope, call->attrs, "order", RANK, order.axes);
    return order;
}

static Attention settings_of(const Call *call, double scale) {
    return (Attention){scale, attr_float(call->attrs, "dropout_p"), (int32_t)attr_int(call->attrs, "is_causal"),
                       (int32_t)attr_int(call->attrs, "strict_rows")};
}

static void run_fused(Scope *scope, Call *call) {
    Tensor *tensors[JOB_MAX_VIEWS] = {0};
    bool is_tracked = false;
    for (int i = 0; i < call->input_count; i++) {
        tensors[i] = call->in[i];
        is_tracked |= call->wants_grad[i];
    }
    const AxisOrder order = order_attr(scope, call);
    Spec spec = spec_of(tensors[ATTENTION_Q]);
    spec.shape[FEATURES] = tensors[ATTENTION_V]->shape[FEATURES];
    call->out[0] = new_in_order(scope, spec, order);
    tensors[ATTENTION_OUT] = with_job_axes(scope, call->out[0], order);
    spec.shape[FEATURES] = 2;
    spec.dtype = dtype_lane(spec.dtype);
    tensors[ATTENTION_STATISTICS] = is_tracked ? tensor_new(scope, &spec, ROW_MAJOR) : NULL;
    const Attention settings = settings_of(call, attr_float(call->attrs, "scale"));
    launch_attention(scope, JOB_ATTENTION, &settings, tensors);
    tensors[ATTENTION_OUT] = call->out[0];
    for (int i = 0; i <= ATTENTION_STATISTICS && is_tracked; i++)
        call->saved[i] = tensors[i];
}

static void grad_fused(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Attention settings = settings_of(call, attr_float(call->attrs, "scale"));
    const AxisOrder order = order_attr(scope, call);
    Tensor *tensors[JOB_MAX_VIEWS] = {0};
    for (int i = 0; i <= ATTENTION_STATISTICS; i++)
        tensors[i] = call->saved[i];
    tensors[ATTENTION_OUT] = with_job_axes(scope, tensors[ATTENTION_OUT], order);
    tensors[ATTENTION_DOUT] = with_job_axes(scope, dy[0], order);
    if (scope->error)
        return;
    if (tracks_gradients(scope, (Tensors){tensors, ATTENTION_DOUT + 1})) {
        composed_gradients(scope, &settings, tensors, grads);
        return;
    }
    // Each gradient lies as its input does, so that the views that split the heads are undone without copies.
    for (int i = ATTENTION_Q; i <= ATTENTION_V; i++) {
        const AxisOrder own = order_in_memory(tensors[i]);
        grads[i] = tensors[ATTENTION_DQ + i] = with_job_axes(scope, new_in_order(scope, call->specs[i], own), own);
    }
    if (call->wants_grad[ATTENTION_BIAS]) {
        Spec spec = call->specs[ATTENTION_BIAS];
        spec.dtype = dtype_lane(spec.dtype);
        spec.shape[TOKENS] = call->specs[ATTENTION_Q].shape[TOKENS];
        spec.shape[FEATURES] = call->specs[ATTENTION_K].shape[TOKENS];
        grads[ATTENTION_BIAS] = tensors[ATTENTION_DBIAS] = tensor_new(scope, &spec, ROW_MAJOR);
    }
    launch_attention(scope, JOB_ATTENTION_GRAD, &settings, tensors);
}

#define SETTINGS                                                                                                       \
    {"dropout_p", ATTR_FLOAT}, {"is_causal", ATTR_FLAG}, {"scale", ATTR_FLOAT, ATTR_OPTIONAL}, {                       \
        "strict_rows", ATTR_FLAG                                                                                       \
    }

// The axes of its result are in `order`.
static const Op op_fused = {.name = "fused_attention",
                            .inputs = "q, k, v, bias?, key?~",
                            .attrs = SCHEMA(SETTINGS, {"order", ATTR_INTS, ATTR_REQUIRED}),
                            .internal = true,
                            .run = run_fused,
                            .grad = grad_fused};

// The result lies as the first input does whose heads were split off its features, so that merging them is a view.
static Tensor *fused_attention(Scope *scope, const Attention *settings, Tensor *const *inputs) {
    AxisOrder order = order_in_memory(inputs[ATTENTION_Q]);
    for (int i = ATTENTION_K; i <= ATTENTION_V && order.axes[TOKENS] == TOKENS; i++)
        order = order_in_memory(inputs[i]);
    Tensor *out = call_op(scope, &op_fused, (Tensors){inputs, ATTENTION_KEY + 1},
                          ATTRS(float_attr("dropout_p", settings->dropout), int_attr("is_causal", settings->causal),
                                float_attr("scale", settings->scale), int_attr("strict_rows", settings->strict_rows),
                                ints_attr("order", order.axes, RANK)));
    return with_job_axes(scope, out, order);
}

// ---- The public op ----

static int64_t from_end(const Tensor *x, int back) { return back <= x->rank ? x->shape[x->rank - back] : 1; }

// (..., heads, L, S). The batch axes of the three inputs broadcast.
static Spec scores_spec(Scope *scope, Tensor *const *in, bool grouped) {
    const Tensor *q = in[ATTENTION_Q], *k = in[ATTENTION_K], *v = in[ATTENTION_V];
#define THE_INPUTS "query %s, key %s and value %s"
#define THEIR_SHAPES SHAPE_TEXT(q), SHAPE_TEXT(k), SHAPE_TEXT(v)
    Spec spec = {q->dtype, MAX(MAX(q->rank, k->rank), v->rank), .device = q->device};
    if (!REQUIRE(scope,
                 MIN(MIN(q->rank, k->rank), v->rank) >= 2 && from_end(q, 1) == from_end(k, 1) &&
                     from_end(k, 2) == from_end(v, 2),
                 BK_ERROR_SHAPE, THE_INPUTS " must be (..., L, E), (..., S, E) and (..., S, Ev).", THEIR_SHAPES))
        return spec;
    spec.shape[spec.rank - 2] = from_end(q, 2);
    spec.shape[spec.rank - 1] = from_end(k, 2);
    for (int back = 3; back <= spec.rank; back++) {
        int64_t extent = from_end(q, back);
        for (int i = ATTENTION_K; i <= ATTENTION_V; i++) {
            const int64_t own = from_end(in[i], back);
            const bool divides = back == 3 && own && extent % own == 0;
            if (grouped && back == 3)
                REQUIRE(scope, divides || own == extent, BK_ERROR_SHAPE,
                        "in " THE_INPUTS ", the heads of the last two must divide those of the query.", THEIR_SHAPES);
            else if (REQUIRE(scope, own == extent || own == 1 || extent == 1, BK_ERROR_SHAPE,
                             "the batch axes of " THE_INPUTS " do not broadcast.%s", THEIR_SHAPES,
                             divides ? " Set enable_gqa for grouped heads." : ""))
                extent = extent == 1 ? own : extent;
        }
        spec.shape[spec.rank - back] = extent;
    }
    return spec;
}

// Gives `x` the job's five axes, of which the first stands for any further ones. Its batch axes are broadcast to those
// of the scores, but a bias keeps those of extent 1 where it can.
static Tensor *with_five_axes(Scope *scope, Tensor *x, const Spec *scores, int64_t heads, bool is_bias) {
    const int rank = MAX(scores->rank, RANK), merged = rank - RANK + 1;
    bool is_shared = is_bias;
    for (int back = RANK; back <= rank; back++)
        is_shared &= from_end(x, back) == 1;
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        const int back = rank - axis;
        const bool stays = back <= 2 || back > scores->rank || (is_bias && (is_shared || axis >= merged));
        shape[axis] = stays ? from_end(x, back) : back == 3 ? heads : scores->shape[scores->rank - back];
    }
    x = expand(scope, x, rank, shape);
    shape[merged - 1] = shape_product(shape, merged);
    return reshape(scope, x, RANK, shape + merged - 1);
}

// Repeats each head of `x` until there are `heads`.
static Tensor *with_heads(Scope *scope, Tensor *x, int64_t heads) {
    const int64_t *own = x->shape;
    if (scope->error || own[HEADS] == heads)
        return x;
    const int64_t shape[] = {own[0], own[1], own[HEADS], heads / own[HEADS], own[TOKENS], own[FEATURES]};
    return out_of_groups(scope, expand(scope, unsqueeze(scope, x, HEADS + 1), RANK + 1, shape));
}

static Tensor *bias_from_mask(Scope *scope, Tensor *mask, const Spec *scores) {
    const DType dtype = scores->dtype;
    if (!require_broadcasts_to(scope, mask, "attn_mask", scores) ||
        !REQUIRE(scope, mask->dtype == BK_BOOL || mask->dtype == dtype || mask->dtype == BK_F32, BK_ERROR_TYPE,
                 "attn_mask has type %s, but must be bool, f32 or of the query's type, %s.", dtype_name(mask->dtype),
                 dtype_name(dtype)))
        return failed_tensor();
    if (mask->dtype == BK_BOOL)
        mask = formula_with(scope, "seen: seen ? 0 : -inf", TENSORS(mask), OPTIONS(.compute = dtype));
    return with_five_axes(scope, dtype == BK_F64 ? cast(scope, mask, dtype) : mask, scores, 0, true);
}

static void run_attention(Scope *scope, Call *call) {
    Tensor *q = call->in[ATTENTION_Q], *k = call->in[ATTENTION_K], *v = call->in[ATTENTION_V];
    Spec spec = scores_spec(scope, call->in, attr_int(call->attrs, "enable_gqa"));
    const Attention settings =
        settings_of(call, attr_given(call->attrs, "scale") ? attr_float(call->attrs, "scale")
                                                           : 1 / sqrt((double)MAX(from_end(q, 1), 1)));
    if (!require_same_type(scope, q, k, "key") || !require_same_type(scope, q, v, "value") ||
        !REQUIRE(scope, settings.dropout >= 0 && settings.dropout <= 1, BK_ERROR_ARGUMENT,
                 "dropout_p is %g, but must be between 0 and 1.", settings.dropout))
        return;
    const int64_t heads = spec.rank > 2 ? spec.shape[spec.rank - 3] : 1;
    const int64_t key_heads = from_end(k, 3) == from_end(v, 3) && heads ? from_end(k, 3) : heads;
    Tensor *inputs[] = {
        with_five_axes(scope, q, &spec, heads, false),
        with_heads(scope, with_five_axes(scope, k, &spec, from_end(k, 3), false), key_heads),
        with_heads(scope, with_five_axes(scope, v, &spec, from_end(v, 3), false), key_heads),
        call->in[ATTENTION_BIAS] ? bias_from_mask(scope, call->in[ATTENTION_BIAS], &spec) : NULL,
        settings.dropout > 0 ? random_key(scope) : NULL,
    };
    if (scope->error)
        return;
    const bool is_empty = !element_count(q) || !element_count(k) || !element_count(v);
    Tensor *out = (is_empty ? composed_attention : fused_attention)(scope, &settings, inputs);
    spec.shape[spec.rank - 1] = from_end(v, 1);
    call->out[0] = reshape(scope, out, spec.rank, spec.shape);
}

static const Op op_attention = {
    .name = "attention",
    .summary = "softmax(scale * query key' + attn_mask) value over the last two axes, without storing the scores.",
    .inputs = "query, key, value, attn_mask?",
    .attrs = SCHEMA(SETTINGS, {"enable_gqa", ATTR_FLAG}),
    .types = FLOAT_TYPES,
    .autocast = AUTOCAST_LOWER,
    .run = run_attention,
};
REGISTER_OPS(&op_attention)
