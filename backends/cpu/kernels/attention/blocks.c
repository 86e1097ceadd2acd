#include "backends/cpu/kernels/attention/blocks.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/common/attention.h"
#include "backends/cpu/kernels/narrow/narrow.h"

static const Microkernel *choose_microkernel(DType dtype) {
#if REAL_BITS == 32
    if (dtype == BK_BF16 && microkernel_for(dtype))
        return microkernel_for(dtype);
#endif
    (void)dtype;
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
    kernel->microkernel = choose_microkernel(views[ATTENTION_Q].dtype);
    plan_blocks(kernel);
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

Matrix head_matrix(const AttentionKernel *kernel, const Arg *args, int view, const Head *head) {
    const View *own = &kernel->views[view];
    const bool has_keys = view == ATTENTION_K || view == ATTENTION_V || view == ATTENTION_DK || view == ATTENTION_DV;
    int64_t offset = 0;
    for (int axis = 0; axis < 3; axis++)
        if (own->shape[axis] > 1)
            offset += (axis == 2 && has_keys ? head->key_head : head->index[axis]) * own->strides[axis];
    return (Matrix){(char *)args[view].pointer + offset * dtype_size(own->dtype), own->dtype, own->shape[3],
                    own->shape[4], own->strides[3]};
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

// A row of the block's bias as reals, in its own memory or in `spare`.
static const real *bias_row(const Block *block, Matrix bias, int64_t row, real *spare) {
    const int64_t step = block->kernel->views[ATTENTION_BIAS].strides[4];
    char *start = (char *)bias.data + (row * bias.stride + block->first_key * step) * dtype_size(bias.dtype);
    if (step == 1 && bias.dtype == REAL_DTYPE)
        return (const real *)start;
    if (step == 1)
        convert_matrix((Matrix){spare, REAL_DTYPE}, (Matrix){start, bias.dtype, 1, block->keys}, true);
    else
        for (int64_t key = 0; key < block->keys; key++)
            spare[key] = bias.dtype == REAL_DTYPE ? ((const real *)start)[key * step]
                                                  : (real)load_float(start, bias.dtype, key * step);
    return spare;
}

ALWAYS_INLINE real finish_row(real *scores, int64_t seen, int64_t keys, real scale, const real *bias) {
    const vec hidden = vec_splat(-INFINITY);
    vec top = hidden;
    int64_t key = 0;
    for (; key + LANES <= seen; key += LANES) {
        const vec score = vec_load(scores + key) * scale + (bias ? vec_load(bias + key) : (vec){0});
        vec_store(scores + key, score);
        top = vec_at_least(top, score);
    }
    if (key < seen) {
        const int rest = (int)(seen - key);
        vec score = vec_load_first(scores + key, rest) * scale + (bias ? vec_load_first(bias + key, rest) : (vec){0});
        score = vec_select(lane_numbers() < rest, score, hidden);
        vec_store(scores + key, score);
        top = vec_at_least(top, score);
        key += LANES;
    }
    for (; key < keys; key += LANES)
        vec_store(scores + key, hidden);
    UNROLLED for (int bits = LANES / 2; bits; bits /= 2) top = vec_at_least(top, swap_lanes(top, bits));
    return top[0];
}

void finish_scores(const Block *block, real *scores, real *tops) {
    const AttentionKernel *kernel = block->kernel;
    const Matrix bias = kernel->views[ATTENTION_BIAS].dtype ? block_queries(block, ATTENTION_BIAS) : (Matrix){0};
    const real scale = (real)kernel->settings.scale;
    const int64_t keys = block->keys,
                  seen_by_first = kernel->settings.causal ? block->first_query + 1 - block->first_key : keys;
    real spare[MAX_BLOCK_KEYS];
    for (int64_t row = 0; row < block->queries; row++, scores += kernel->strides[BY_KEYS]) {
        const int64_t seen = MIN(seen_by_first + row, keys);
        if (bias.data)
            tops[row] = finish_row(scores, seen, keys, scale, bias_row(block, bias, row, spare));
        else
            tops[row] = finish_row(scores, seen, keys, scale, NULL);
    }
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
