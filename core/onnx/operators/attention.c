// Attention and rotary embeddings. They follow the definitions as ONNX has corrected them without a new opset: the soft
// cap comes before the mask, a query that sees no key gives zeros, and causal queries are the last of their cache.
#include "core/onnx/operators/operator.h"

enum { HEADS = 1, TOKENS = 2, FEATURES = 3 };

// (batch, heads, tokens, features). The heads of a 3-D input lie side by side, and the attribute `name` counts them.
static Tensor *as_heads(Task *task, Tensor *x, const char *name) {
    const int64_t heads = int_option(task, name);
    if (!require_rank(task, x, 3, 4) || x->rank == 4)
        return x;
    if (!REQUIRE(task->scope, heads > 0 && x->shape[2] % heads == 0, BK_ERROR_SHAPE,
                 "an input of shape %s cannot be split into %s=%" PRId64 " heads", SHAPE_TEXT(x), name, heads))
        return failed_tensor();
    return PERMUTED(task, RESHAPED(task, x, x->shape[0], x->shape[1], heads, x->shape[2] / heads), 0, 2, 1, 3);
}

static Tensor *side_by_side(Task *task, Tensor *heads) {
    return CALL(task, "flatten", ATTRS(int_attr("start_dim", 2)), PERMUTED(task, heads, 0, 2, 1, 3));
}

// ---- Attention ----

enum { QUERY, KEY, VALUE, MASK, PAST_KEY, PAST_VALUE, KEY_COUNTS };
enum { SCORES_OUTPUT = 3 };
enum { RAW_SCORES = 0, PROBABILITIES = 3 }; // of qk_matmul_output_mode. Those between are after the mask

static Tensor *after_past(Task *task, int input) {
    Tensor *x = as_heads(task, task_input(task, input), "kv_num_heads"),
           *past = task_input(task, input + PAST_KEY - KEY);
    return past ? CALL(task, "cat", ATTRS(int_attr("dim", TOKENS)), past, x) : x;
}

// Keys beyond the mask's last are hidden.
static Tensor *given_bias(Task *task, DType dtype, int64_t keys) {
    Tensor *mask = task_input(task, MASK);
    if (!mask || !require_rank(task, mask, 1, 4))
        return NULL;
    mask = mask->dtype == BK_BOOL
               ? formula_with(task->scope, "seen: seen ? 0 : -inf", TENSORS(mask), OPTIONS(.compute = dtype))
               : task_cast(task, mask, dtype);
    const int64_t amounts[] = {0, keys - mask->shape[mask->rank - 1]};
    return amounts[1] > 0 ? CALL(task, "pad", ATTRS(ints_attr("pad", amounts, 2), float_attr("value", -INFINITY)), mask)
                          : mask;
}

// Hides the keys beyond each batch's count, and with `is_causal` those after each query. Null if nothing is added.
static Tensor *whole_bias(Task *task, const Tensor *q, int64_t keys, bool is_causal) {
    Scope *scope = task->scope;
    Tensor *bias = given_bias(task, q->dtype, keys), *counts = task_input(task, KEY_COUNTS);
    const Tensor *past = input_slot(task, PAST_KEY).tensor;
    if (!counts && !is_causal)
        return bias;
    Tensor *count = counts ? RESHAPED(task, counts, q->shape[0], 1, 1, 1) : integer(scope, keys);
    Tensor *earlier = past || !counts
                          ? integer(scope, past ? past->shape[TOKENS] : 0)
                          : FORMULA(scope, "count, queries: count - queries", count, integer(scope, q->shape[TOKENS]));
    Tensor *query = is_causal ? positions_along(scope, q->device, 4, TOKENS, q->shape[TOKENS]) : NULL;
    return formula_with(
        scope,
        is_causal ? "bias, key, count, query, earlier: i64(key >= count || key > query + earlier) ? -inf : bias"
                  : "bias, key, count, query, earlier: i64(key >= count) ? -inf : bias",
        TENSORS(or_number(scope, bias, 0), positions_along(scope, q->device, 4, FEATURES, keys), count, query,
                is_causal ? earlier : NULL),
        OPTIONS(.compute = q->dtype));
}

static Tensor *for_each_head(Task *task, Tensor *x, int64_t heads) {
    if (!REQUIRE(task->scope, x->shape[HEADS] && heads % x->shape[HEADS] == 0, BK_ERROR_SHAPE,
                 "the heads of %s must divide the query's %" PRId64, SHAPE_TEXT(x), heads))
        return failed_tensor();
    return CALL(task, "repeat_interleave", ATTRS(int_attr("repeats", heads / x->shape[HEADS]), int_attr("dim", HEADS)),
                x);
}

// For a node that caps the scores or gives them out, which the fused op cannot do.
static Tensor *attend_with_scores(Task *task, Tensor *const *heads, double scale) {
    Scope *scope = task->scope;
    Tensor *q = heads[QUERY], *k = for_each_head(task, heads[KEY], q->shape[HEADS]);
    Tensor *bias = whole_bias(task, q, k->shape[TOKENS], int_option(task, "is_causal"));
    Tensor *raw = CALL(task, "matmul", NO_ATTRS, CALL(task, "mul", NO_ATTRS, q, number(scope, scale)),
                       PERMUTED(task, k, 0, 1, 3, 2));
    const double cap = float_option(task, "softcap");
    Tensor *scores = cap > 0 ? FORMULA(scope, "s, cap: cap * tanh(s / cap)", raw, number(scope, cap)) : raw;
    const Spec spec = spec_of(raw);
    if (bias && require_broadcasts_to(scope, bias, "attn_mask", &spec))
        scores = CALL(task, "add", NO_ATTRS, scores, bias);
    Tensor *probabilities = CALL(task, "softmax", NO_ATTRS, scores);
    const int64_t mode = int_option(task, "qk_matmul_output_mode");
    task->out[SCORES_OUTPUT] = mode == RAW_SCORES ? raw : mode == PROBABILITIES ? probabilities : scores;
    if (bias) {
        Tensor *top = formula_with(scope, "s: max(s)", TENSORS(scores), OPTIONS(.axes = AXIS(FEATURES)));
        probabilities = FORMULA(scope, "p, top: top == -inf ? 0 : p", probabilities, top);
    }
    Tensor *v = for_each_head(task, heads[VALUE], q->shape[HEADS]);
    return CALL(task, "matmul", NO_ATTRS, task_cast(task, probabilities, v->dtype), v);
}

static bool gives_scores(const OnnxNode *node) { return node->output_count > SCORES_OUTPUT; }

static void run_attention(Task *task) {
    Tensor *query = task_input(task, QUERY), *y;
    Tensor *heads[] = {as_heads(task, query, "q_num_heads"), after_past(task, KEY), after_past(task, VALUE)};
    const int64_t mode = int_option(task, "qk_matmul_output_mode");
    if (!REQUIRE(task->scope, mode >= RAW_SCORES && mode <= PROBABILITIES, BK_ERROR_FORMAT,
                 "qk_matmul_output_mode is %" PRId64 ", but must be from 0 to 3", mode))
        return;
    task->out[KEY] = heads[KEY];
    task->out[VALUE] = heads[VALUE];
    const double scale = has_option(task, "scale") ? float_option(task, "scale")
                                                   : 1 / sqrt((double)MAX(heads[QUERY]->shape[FEATURES], 1));
    if (gives_scores(task->node) || float_option(task, "softcap") > 0) {
        y = attend_with_scores(task, heads, scale);
    } else {
        const bool is_causal = int_option(task, "is_causal");
        const bool has_cache = input_slot(task, PAST_KEY).tensor || input_slot(task, KEY_COUNTS).tensor;
        y = CALL(task, "attention",
                 ATTRS(float_attr("scale", scale), int_attr("is_causal", is_causal && !has_cache),
                       int_attr("enable_gqa", 1)),
                 heads[QUERY], heads[KEY], task_cast(task, heads[VALUE], query->dtype),
                 whole_bias(task, heads[QUERY], heads[KEY]->shape[TOKENS], is_causal && has_cache));
    }
    task->out[0] = query->rank == 3 ? side_by_side(task, y) : y;
}

// The correction gave these two modes each other's meaning, and nothing in a file tells which it follows.
static const char *lacks_of_attention(const OnnxNode *node, int opset) {
    const Option *cap = node_option(node, "softcap"), *mode = node_option(node, "qk_matmul_output_mode");
    (void)opset;
    return gives_scores(node) && cap && cap->real > 0 && mode && mode->integer > RAW_SCORES &&
                   mode->integer < PROBABILITIES
               ? "softcap and qk_matmul_output_mode 1 or 2, on which releases of ONNX disagree"
               : NULL;
}

// ---- RotaryEmbedding ----

// (batch, 1, tokens, pairs)
static Tensor *angles_of(Task *task, int input, int64_t pairs) {
    Tensor *cache = task_input(task, input), *ids = task_input(task, 3);
    if (!require_rank(task, cache, ids ? 2 : 3, ids ? 2 : 3) || (ids && !require_rank(task, ids, 2, 2)) ||
        !REQUIRE(task->scope, cache->shape[cache->rank - 1] == pairs, BK_ERROR_SHAPE,
                 "a cache of shape %s must have %" PRId64 " angles, one for each pair of features", SHAPE_TEXT(cache),
                 pairs))
        return failed_tensor();
    return unsqueeze(task->scope, ids ? CALL(task, "index", NO_ATTRS, cache, ids) : cache, HEADS);
}

static void run_rotary_embedding(Task *task) {
    Scope *scope = task->scope;
    Tensor *input = task_input(task, 0), *x = as_heads(task, input, "num_heads");
    const int64_t features = x->shape[FEATURES], given = int_option(task, "rotary_embedding_dim");
    const int64_t width = given ? given : features, pairs = width / 2;
    if (!REQUIRE(scope, width >= 0 && width <= features && width % 2 == 0, BK_ERROR_SHAPE,
                 "cannot rotate %" PRId64 " of a head's %" PRId64 " features in pairs", width, features))
        return;
    const bool interleaved = int_option(task, "interleaved");
    Tensor *turned[2];
    formula_outputs(scope, "a, b, c, s: c * a - s * b; s * a + c * b",
                    TENSORS(task_slice(task, x, FEATURES, 0, interleaved ? width : pairs, 1 + interleaved),
                            task_slice(task, x, FEATURES, interleaved ? 1 : pairs, width, 1 + interleaved),
                            angles_of(task, 1, pairs), angles_of(task, 2, pairs)),
                    OPTIONS(.compute = x->dtype), turned);
    Tensor *y = CALL(task, "flatten", ATTRS(int_attr("start_dim", FEATURES)),
                     CALL(task, "stack", ATTRS(int_attr("dim", FEATURES + interleaved)), turned[0], turned[1]));
    REQUIRE(scope, memcmp(y->shape, x->shape, FEATURES * sizeof(int64_t)) == 0, BK_ERROR_SHAPE,
            "the angles are for more positions than the input of shape %s has", SHAPE_TEXT(input));
    if (width < features)
        y = CALL(task, "cat", ATTRS(int_attr("dim", FEATURES)), y, task_slice(task, x, FEATURES, width, features, 1));
    task->out[0] = input->rank == 3 ? side_by_side(task, y) : y;
}

const Operator attention_operators[] = {
    // Softmax always computes in float32 or wider, whatever precision is asked for.
    {"Attention", run_attention, "q, k, v, attn_mask?, past_key?, past_value?, nonpad_kv_seqlen?",
     "is_causal:flag kv_num_heads:int q_num_heads:int qk_matmul_output_mode:int scale:float softcap:float "
     "softmax_precision:int",
     .outputs = 4, .lacks = lacks_of_attention},
    {"RotaryEmbedding", run_rotary_embedding, "x, cos_cache, sin_cache, position_ids?",
     "interleaved:flag num_heads:int rotary_embedding_dim:int"},
    {0},
};
