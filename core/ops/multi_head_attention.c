// Attention between projections of its inputs, in several heads. It is a composition, and names no extent but those of
// the weights, so that an export holds for any batch and any number of tokens.
#include "core/ops/common.h"

enum {
    QUERY,
    KEY,
    VALUE,
    PADDING_MASK,
    MASK,
    PACKED_WEIGHT,
    PACKED_BIAS,
    OUT_WEIGHT,
    OUT_BIAS,
    QUERY_WEIGHT, // and those of the key and the value
    BIAS_K = QUERY_WEIGHT + 3,
    BIAS_V,
    STATIC_K,
    STATIC_V,
};

#define CALL(op, attrs, ...) call_named(scope, op, TENSORS(__VA_ARGS__), attrs)
#define DIM(axis) ATTRS(int_attr("dim", axis))

static Tensor *part(Scope *scope, Tensor *x, int axis, int64_t start, int64_t length) {
    const Attrs range = ATTRS(int_attr("dim", axis), int_attr("start", start), int_attr("stop", start + length));
    return x ? CALL("slice", range, x) : NULL;
}

static Tensor *split_axis(Scope *scope, Tensor *x, int axis, int64_t outer, int64_t inner) {
    return CALL("unflatten", ATTRS(int_attr("dim", axis), ints_attr("sizes", (int64_t[]){outer, inner}, 2)), x);
}

// ---- Checks ----

static bool check_inputs(Scope *scope, Tensor *const *in, int batch_axis) {
    const Tensor *q = in[QUERY], *k = in[KEY], *v = in[VALUE];
    const bool fit = (q->rank == 2 || q->rank == 3) && k->rank == q->rank && v->rank == q->rank &&
                     memcmp(k->shape, v->shape, (size_t)(k->rank - 1) * sizeof(int64_t)) == 0 &&
                     (q->rank == 2 || q->shape[batch_axis] == k->shape[batch_axis]);
    return REQUIRE(scope, fit, BK_ERROR_SHAPE, "query %s, key %s and value %s must be %s, or all lack the axis N.",
                   SHAPE_TEXT(q), SHAPE_TEXT(k), SHAPE_TEXT(v),
                   batch_axis ? "(L, N, E), (S, N, Ek) and (S, N, Ev)" : "(N, L, E), (N, S, Ek) and (N, S, Ev)") &&
           REQUIRE(scope, !in[BIAS_K] == !in[BIAS_V] && !(in[BIAS_K] && (in[STATIC_K] || in[STATIC_V])),
                   BK_ERROR_ARGUMENT, "bias_k and bias_v must be given together, and without static_k or static_v.");
}

// Gives the features of the projected query, key and value.
static bool check_weights(Scope *scope, Tensor *const *in, int64_t heads, int64_t widths[3]) {
    static const char *const names[] = {"query", "key", "value"};
    for (int i = QUERY; i <= VALUE; i++) {
        const Tensor *weight = in[PACKED_WEIGHT] ? in[PACKED_WEIGHT] : in[QUERY_WEIGHT + i], *x = in[i];
        if (!REQUIRE(scope, !in[PACKED_WEIGHT] != !in[QUERY_WEIGHT + i], BK_ERROR_ARGUMENT,
                     "it takes either in_proj_weight, or a weight for each of query, key and value.") ||
            !REQUIRE(scope, weight->rank == 2 && weight->shape[1] == x->shape[x->rank - 1], BK_ERROR_SHAPE,
                     "%s %s has %" PRId64 " features, which its weight %s does not take.", names[i], SHAPE_TEXT(x),
                     x->shape[x->rank - 1], SHAPE_TEXT(weight)))
            return false;
        const int64_t parts = in[PACKED_WEIGHT] ? 3 : 1;
        widths[i] = weight->shape[0] / parts;
        REQUIRE(scope, widths[i] && weight->shape[0] % parts == 0 && widths[i] % heads == 0, BK_ERROR_SHAPE,
                "the rows of the weight %s cannot be shared among %" PRId64 " heads%s.", SHAPE_TEXT(weight), heads,
                parts > 1 ? " for each of query, key and value" : "");
    }
    return require_vector(scope, in[QUERY], in[PACKED_BIAS], "in_proj_bias", widths[0] + widths[1] + widths[2]);
}

// ---- Heads ----

// Inputs that are the same tensor share one product.
static void project(Scope *scope, Tensor *const *in, const int64_t *widths, Tensor **projected) {
    int64_t start = 0;
    for (int first = QUERY, end; first <= VALUE; first = end) {
        int64_t width = widths[first];
        for (end = first + 1; in[PACKED_WEIGHT] && end <= VALUE && in[end] == in[first]; end++)
            width += widths[end];
        const bool is_whole = end - first == 3;
        Tensor *weight = is_whole ? in[PACKED_WEIGHT] : part(scope, in[PACKED_WEIGHT], 0, start, width);
        Tensor *y = CALL("linear", NO_ATTRS, in[first], weight ? weight : in[QUERY_WEIGHT + first],
                         is_whole ? in[PACKED_BIAS] : part(scope, in[PACKED_BIAS], 0, start, width));
        for (int i = first; i < end; i++)
            projected[i] = end - first > 1 ? part(scope, y, -1, (i - first) * widths[i], widths[i]) : y;
        start += width;
    }
}

// The orders of axes between the inputs, with their features split, and (N, heads, tokens, features).
typedef struct {
    int rank, token_axis;
    int64_t to_heads[4], from_heads[4];
} Axes;

static const Axes unbatched = {3, 0, {1, 0, 2}, {1, 0, 2}}, batch_first = {4, 1, {0, 2, 1, 3}, {0, 2, 1, 3}},
                  tokens_first = {4, 0, {1, 2, 0, 3}, {2, 0, 1, 3}};

// Appends a token, whose features are `features` or else zeros.
static Tensor *with_token(Scope *scope, Tensor *x, int axis, Tensor *features) {
    Tensor *token = CALL("zeros_like", NO_ATTRS, part(scope, x, axis, 0, 1));
    if (features)
        token = CALL("to", ATTRS(int_attr("dtype", x->dtype)),
                     CALL("add", NO_ATTRS, token, CALL("flatten", NO_ATTRS, features)));
    return CALL("cat", DIM(axis), x, token);
}

// ---- Masks ----

// What is added to the scores. True hides a key.
static Tensor *as_bias(Scope *scope, Tensor *mask, const char *name, DType dtype) {
    REQUIRE(scope, mask->dtype == BK_BOOL || dtype_is_float(mask->dtype), BK_ERROR_TYPE,
            "%s has type %s, but must be bool or floating.", name, dtype_name(mask->dtype));
    const Attrs type = ATTRS(int_attr("dtype", dtype));
    if (mask->dtype != BK_BOOL)
        return CALL("to", type, mask);
    return CALL("masked_fill", NO_ATTRS, CALL("zeros_like", type, mask), mask, number(scope, -INFINITY));
}

// Null if there is neither. `scores` is ([N,] heads, L, S). A mask of four axes broadcasts to them.
static Tensor *joined_masks(Scope *scope, Tensor *mask, Tensor *padding, const Spec *scores) {
    const int64_t *matrix = scores->shape + scores->rank - 2, heads = matrix[-1];
    if (mask) {
        const int64_t stacked[] = {shape_product(scores->shape, scores->rank - 2), matrix[0], matrix[1]};
        if (mask->rank == 4)
            require_broadcasts_to(scope, mask, "attn_mask", scores);
        else
            REQUIRE(scope, has_shape(mask, 2, matrix) || has_shape(mask, 3, stacked), BK_ERROR_SHAPE,
                    "attn_mask has shape %s, but must be %s or %s.", SHAPE_TEXT(mask), LIST_TEXT(matrix, 2),
                    LIST_TEXT(stacked, 3));
        mask = as_bias(scope, mask, "attn_mask", scores->dtype);
        mask = mask->rank == 3 && scores->rank == 4 ? split_axis(scope, mask, 0, -1, heads) : mask;
    }
    if (!padding)
        return mask;
    const int64_t keys[] = {scores->shape[0], matrix[1]}, *expected = keys + 4 - scores->rank;
    REQUIRE(scope, has_shape(padding, scores->rank - 2, expected), BK_ERROR_SHAPE,
            "key_padding_mask has shape %s, but must be %s.", SHAPE_TEXT(padding),
            LIST_TEXT(expected, scores->rank - 2));
    padding = as_bias(scope, padding, "key_padding_mask", scores->dtype);
    padding = CALL("unsqueeze", DIM(-2), CALL("unsqueeze", DIM(-2), padding));
    return mask ? CALL("add", NO_ATTRS, mask, padding) : padding;
}

// ---- The op ----

static Tensor *probabilities(Scope *scope, Tensor *const *heads, Tensor *bias, bool is_causal, double dropout) {
    const double features = (double)heads[QUERY]->shape[heads[QUERY]->rank - 1];
    Tensor *scores = CALL("matmul", NO_ATTRS, CALL("mul", NO_ATTRS, heads[QUERY], number(scope, 1 / sqrt(features))),
                          CALL("transpose", ATTRS(int_attr("dim0", -2), int_attr("dim1", -1)), heads[KEY]));
    if (bias)
        scores = CALL("add", NO_ATTRS, scores, bias);
    if (is_causal) {
        Tensor *all = CALL("ones_like", ATTRS(int_attr("dtype", BK_BOOL)), scores);
        scores = CALL("masked_fill", NO_ATTRS, scores, CALL("triu", ATTRS(int_attr("diagonal", 1)), all),
                      number(scope, -INFINITY));
    }
    scores = CALL("softmax", NO_ATTRS, scores);
    return dropout == 0 ? scores : CALL("dropout", ATTRS(float_attr("p", dropout)), scores);
}

// Sets the query, key and value as heads, and gives the number of keys that were appended.
static int make_heads(Scope *scope, const Call *call, Tensor *const *in, const Axes *axes, Tensor **heads) {
    const int64_t count = attr_int(call->attrs, "num_heads");
    const bool adds_zeros = attr_int(call->attrs, "add_zero_attn");
    int64_t widths[3];
    if (!check_weights(scope, in, count, widths))
        return 0;
    project(scope, in, widths, heads);
    for (int i = QUERY; i <= VALUE; i++) {
        Tensor *x = heads[i], *given = i == QUERY ? NULL : in[STATIC_K + i - KEY];
        if (i != QUERY && in[BIAS_K])
            x = with_token(scope, x, axes->token_axis, in[BIAS_K + i - KEY]);
        x = CALL("permute", ATTRS(ints_attr("dims", axes->to_heads, axes->rank)),
                 split_axis(scope, x, -1, count, widths[i] / count));
        if (given &&
            REQUIRE(scope, given->rank == 3 && given->shape[0] == shape_product(x->shape, x->rank - 2), BK_ERROR_SHAPE,
                    "static_%c %s must be (N * heads, S, features).", " kv"[i], SHAPE_TEXT(given)))
            x = axes->rank == 4 ? split_axis(scope, given, 0, -1, count) : given;
        heads[i] = i != QUERY && adds_zeros ? with_token(scope, x, -2, NULL) : x;
    }
    return (in[BIAS_K] != NULL) + adds_zeros;
}

static void run_multi_head_attention(Scope *scope, Call *call) {
    Tensor *in[STATIC_V + 1], *heads[3];
    memcpy((void *)in, (const void *)call->in, sizeof in);
    in[KEY] = in[KEY] ? in[KEY] : in[QUERY];
    in[VALUE] = in[VALUE] ? in[VALUE] : in[KEY];
    const bool is_batch_first = attr_int(call->attrs, "batch_first"), wants_weights = call->output_count > 1;
    const Axes *axes = in[QUERY]->rank == 2 ? &unbatched : is_batch_first ? &batch_first : &tokens_first;
    const int appended = check_inputs(scope, in, !is_batch_first) ? make_heads(scope, call, in, axes, heads) : 0;
    if (scope->error)
        return;

    // Beside a mask, is_causal only says what the mask is. The mask is left out where that saves work.
    const bool is_causal = attr_int(call->attrs, "is_causal") && (!in[MASK] || (!in[PADDING_MASK] && !wants_weights));
    Spec scores = spec_of(heads[QUERY]);
    scores.shape[scores.rank - 1] = heads[KEY]->shape[scores.rank - 2] - appended;
    Tensor *bias = joined_masks(scope, is_causal ? NULL : in[MASK], in[PADDING_MASK], &scores), *y;
    if (bias && appended)
        bias = CALL("pad", ATTRS(ints_attr("pad", (int64_t[]){0, appended}, 2)), bias);
    const double dropout = attr_int(call->attrs, "training") ? attr_float(call->attrs, "dropout") : 0;
    if (wants_weights) {
        Tensor *weights = probabilities(scope, heads, bias, is_causal, dropout);
        y = CALL("matmul", NO_ATTRS, weights, heads[VALUE]);
        call->out[1] = attr_int(call->attrs, "average_attn_weights") ? CALL("mean", DIM(-3), weights) : weights;
    } else {
        y = CALL("attention", ATTRS(float_attr("dropout_p", dropout), int_attr("is_causal", is_causal)), heads[QUERY],
                 heads[KEY], heads[VALUE], bias);
    }
    y = CALL("permute", ATTRS(ints_attr("dims", axes->from_heads, axes->rank)), y);
    call->out[0] =
        CALL("linear", NO_ATTRS, CALL("flatten", ATTRS(int_attr("start_dim", -2)), y), in[OUT_WEIGHT], in[OUT_BIAS]);
}

static const Op op_multi_head_attention = {
    .name = "multi_head_attention",
    .summary = "Attention between projections, in heads. The key defaults to the query, and the value to the key.",
    .inputs = "query, key?, value?, key_padding_mask?, attn_mask?, in_proj_weight?, in_proj_bias?, out_proj_weight, "
              "out_proj_bias?, q_proj_weight?, k_proj_weight?, v_proj_weight?, bias_k?, bias_v?, static_k?, static_v?",
    .outputs = "y, weights?",
    .attrs = SCHEMA({"num_heads", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}, {"dropout", ATTR_FLOAT},
                    {"training", ATTR_FLAG, .fallback = 1}, {"batch_first", ATTR_FLAG}, {"add_zero_attn", ATTR_FLAG},
                    {"is_causal", ATTR_FLAG}, {"average_attn_weights", ATTR_FLAG, .fallback = 1}),
    .types = FLOAT_TYPES,
    .is_composition = true,
    .run = run_multi_head_attention,
};
REGISTER_OPS(&op_multi_head_attention)
