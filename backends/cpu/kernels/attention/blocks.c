#include "backends/cpu/kernels/attention/blocks.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/common/attention.h"
#include "backends/cpu/kernels/narrow/narrow.h"

static const Microkernel *choose_microkernel(const AttentionKernel *kernel) {
#if REAL_BITS == 32
    if (kernel->views[ATTENTION_Q].dtype == BK_BF16)
        return cheapest_microkernel(BK_BF16, MIN(kernel->queries, MAX_BLOCK_QUERIES), kernel->block_keys,
                                    kernel->features);
#endif
    (void)kernel;
    return &real_microkernel;
}

static void plan_blocks(AttentionKernel *kernel) {
    const View *q = &kernel->views[ATTENTION_Q], *v = &kernel->views[ATTENTION_V];
    kernel->queries = q->shape[3];
    kernel->keys = v->shape[3];
    kernel->features = q->shape[4];
    kernel->value_features = v->shape[4];
    kernel->heads = shape_product(q->shape, 3);
    kernel->group = q->shape[2] / v->shape[2];
    kernel->query_blocks = divide_up(kernel->queries, MAX_BLOCK_QUERIES);
    kernel->block_keys = round_up(divide_up(kernel->keys, divide_up(kernel->keys, MAX_BLOCK_KEYS)), LANES);
    kernel->key_blocks = divide_up(kernel->keys, kernel->block_keys);
    kernel->strides[BY_ONE] = 1;
    kernel->strides[BY_KEYS] = (kernel->block_keys / LANES | 1) * LANES; // so that columns spread over the cache
    kernel->strides[BY_FEATURES] = round_up(MAX(kernel->features, kernel->value_features), LANES);
}

void *attention_kernel_new(const Job *job, size_t size) {
    static const ObjectKind kind = {"kernel", free};
    const View *views = job->views;
    const int64_t multiples = MAX(MAX(views[ATTENTION_Q].shape[4], views[ATTENTION_V].shape[4]), MAX_BLOCK_KEYS);
    AttentionKernel *kernel = object_new(&kind, size + (size_t)multiples * 2 * SPACING_COUNT * sizeof(int64_t));
    if (!kernel)
        return NULL;
    memcpy(kernel->views, views, (size_t)job->view_count * sizeof *views);
    kernel->view_count = job->view_count;
    kernel->settings = job->attention;
    plan_blocks(kernel);
    kernel->microkernel = choose_microkernel(kernel);
    int64_t *table = (int64_t *)((char *)kernel + size);
    for (int spacing = 0; spacing < SPACING_COUNT; spacing++, table += 2 * multiples) {
        kernel->in_words[spacing] = table;
        kernel->in_elements[spacing] = table + multiples;
        for (int64_t i = 0; i < multiples; i++) {
            table[i] = i * kernel->strides[spacing];
            table[multiples + i] = table[i] * kernel->microkernel->group;
        }
    }
    snprintf(kernel->base.algorithm, sizeof kernel->base.algorithm, "blockwise%s%s",
             is_narrow(kernel->microkernel) ? " " : "",
             is_narrow(kernel->microkernel) ? kernel->microkernel->name : "");
    return kernel;
}

void expect_head(const AttentionKernel *kernel, const Arg *args, int64_t number, Lookahead *lookahead) {
    lookahead->count = 0;
    if (number >= kernel->heads)
        return;
    const Head head = head_numbered(kernel, number);
    for (int view = 0; view < kernel->view_count; view++) {
        const View *own = &kernel->views[view];
        const bool has_gaps = own->strides[3] > own->shape[4], has_rows = own->strides[3] && own->strides[4] == 1;
        if (own->dtype && own->shape[3] >= kernel->queries && (view == ATTENTION_BIAS ? has_rows : has_gaps))
            expect_matrix(lookahead, head_matrix(kernel, args, view, &head));
    }
}

LeftFactor as_left_factor(const AttentionKernel *kernel, Matrix matrix, Spacing spacing, real *spare) {
    const Microkernel *microkernel = kernel->microkernel;
    const int64_t stride = kernel->strides[spacing] * microkernel->group;
    const bool fits = !is_narrow(microkernel) && matrix.dtype == REAL_DTYPE && matrix.stride == stride;
    if (!fits)
        convert_matrix((Matrix){spare, microkernel->stored, .stride = stride}, matrix, true);
    return (LeftFactor){fits ? matrix.data : spare, matrix.rows, matrix.columns, spacing, BY_ONE};
}

void multiply_block(const AttentionKernel *kernel, LeftFactor a, Panels b, int64_t columns, real *c, Spacing spacing,
                    bool accumulate) {
    const Gemm product = {a.rows,
                          columns,
                          divide_up(a.depth, kernel->microkernel->group),
                          a.data,
                          kernel->in_elements[a.by_row],
                          kernel->in_elements[a.by_step],
                          .dense_turns = a.by_step == BY_ONE,
                          .c = c,
                          .c_rows = kernel->in_words[spacing],
                          .accumulate = accumulate};
    multiply_panels(kernel->microkernel, product, b);
}

// Some rows of the block's bias as reals, in their own memory or in `spare`.
ALWAYS_INLINE Matrix bias_rows(const Block *block, Matrix bias, int64_t first, int rows, real *spare) {
    const int64_t step = block->kernel->views[ATTENTION_BIAS].strides[4];
    const Matrix copy = {spare, REAL_DTYPE, rows, block->keys, MAX_BLOCK_KEYS};
    bias = rows_of(bias, first, rows);
    bias.data = (char *)bias.data + block->first_key * step * dtype_size(bias.dtype);
    bias.columns = block->keys;
    if (step == 1 && bias.dtype == REAL_DTYPE)
        return bias;
    if (step == 1)
        convert_matrix(copy, bias, true);
    else
        gather_matrix(copy, bias, step);
    return copy;
}

// `bias` may be null. Only the first `count` lanes are seen.
ALWAYS_INLINE vec finish_vector(real *scores, real scale, const real *bias, int count) {
    const bool is_whole = __builtin_constant_p(count) && count == LANES;
    vec score = (is_whole ? vec_load(scores) : vec_load_first(scores, count)) * scale;
    if (bias)
        score += is_whole ? vec_load(bias) : vec_load_first(bias, count);
    score = is_whole ? score : vec_select(lane_numbers() < count, score, vec_splat(-INFINITY));
    vec_store(scores, score);
    return score;
}

// Each of the rows sees its first `seen` keys.
ALWAYS_INLINE void finish_rows(const Block *block, real *scores, vec *tops, const Matrix *bias, int64_t first, int rows,
                               int64_t seen) {
    const int64_t stride = block->kernel->strides[BY_KEYS], keys = block->keys;
    const real scale = (real)block->kernel->settings.scale;
    real spare[BAND * MAX_BLOCK_KEYS];
    const Matrix own_bias = bias ? bias_rows(block, *bias, first, rows, spare) : (Matrix){0};
    const real *added[BAND];
    vec top[BAND];
    look_ahead(block->lookahead, block->first_query + first, rows, 0);
    scores += first * stride;
    EACH_ROW(i) {
        top[i] = vec_splat(-INFINITY);
        added[i] = bias ? (const real *)own_bias.data + i * own_bias.stride : NULL;
    }
    int64_t key = 0;
    for (; key + LANES <= seen; key += LANES)
        EACH_ROW(i)
    top[i] = vec_at_least(top[i], finish_vector(scores + i * stride + key, scale, bias ? added[i] + key : NULL, LANES));
    for (; key < keys; key += LANES) {
        const int count = (int)MAX(seen - key, 0);
        EACH_ROW(i)
        top[i] =
            vec_at_least(top[i], finish_vector(scores + i * stride + key, scale, bias ? added[i] + key : NULL, count));
    }
    EACH_ROW(i) tops[first + i] = top[i];
}

ALWAYS_INLINE void finish_block(const Block *block, real *scores, vec *tops, const Matrix *bias) {
    const int64_t keys = block->keys;
    const int64_t seen_by_first = block->kernel->settings.causal ? block->first_query + 1 - block->first_key : keys;
    int64_t row = 0;
    for (; seen_by_first >= keys && row + BAND <= block->queries; row += BAND)
        finish_rows(block, scores, tops, bias, row, BAND, keys);
    for (; row < block->queries; row++)
        finish_rows(block, scores, tops, bias, row, 1, MIN(seen_by_first + row, keys));
}

void finish_scores(const Block *block, real *scores, vec *tops) {
    if (!block->kernel->views[ATTENTION_BIAS].dtype) {
        finish_block(block, scores, tops, NULL);
        return;
    }
    const Matrix bias = block_queries(block, ATTENTION_BIAS);
    finish_block(block, scores, tops, &bias);
}

void find_dropout_factors(const Block *block, int64_t row, real *factors) {
    const AttentionKernel *kernel = block->kernel;
    const double dropout = kernel->settings.dropout;
    const real gain = (real)dropout_gain(dropout);
    const int64_t key = block->args[ATTENTION_KEY].integer, count = round_up(block->keys, LANES);
    const int64_t first =
        (block->head.number * kernel->queries + block->first_query + row) * kernel->keys + block->first_key;
    SIMD for (int64_t i = 0; i < count; i++) factors[i] = dropout_keeps(dropout, key, first + i) ? gain : 0;
}
