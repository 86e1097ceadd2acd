// What both directions of attention share: the blocks that a head is cut into, and the work on one block of scores.
// Scores are row-major, with vectors along the keys.
#pragma once

#include "backends/cpu/kernels/attention/lookahead.h"
#include "backends/cpu/kernels/map/elementary.h"
#include "backends/cpu/kernels/shuffles.h"

#define attention_kernel_new VARIANT(attention_kernel_new)
#define expect_head VARIANT(expect_head)
#define as_left_factor VARIANT(as_left_factor)
#define multiply_block VARIANT(multiply_block)
#define finish_scores VARIANT(finish_scores)
#define find_dropout_factors VARIANT(find_dropout_factors)

enum { MAX_BLOCK_QUERIES = 64, MAX_BLOCK_KEYS = 256 };

// How far apart the rows of a matrix in scratch memory lie. A row has a value for each key of a block, or each feature.
typedef enum { BY_ONE, BY_KEYS, BY_FEATURES, SPACING_COUNT } Spacing;

// Starts the kernel of either direction.
typedef struct {
    Kernel base;
    View views[JOB_MAX_VIEWS];
    int view_count;
    Attention settings;
    const Microkernel *microkernel;
    int64_t queries, keys, features, value_features;
    int64_t heads, group; // all query heads, and how many share a head of keys
    int64_t query_blocks, key_blocks, block_keys;
    int64_t strides[SPACING_COUNT]; // in words
    // The multiples of each stride, as a microkernel wants them for its result and its left factor.
    const int64_t *in_words[SPACING_COUNT], *in_elements[SPACING_COUNT];
    int threads;
    size_t worker_bytes;
} AttentionKernel;

// Makes a kernel of `size` bytes, which the caller goes on to fill. Null if memory has run out.
void *attention_kernel_new(const Job *job, size_t size);

// The multiply-adds of vectors in one pass over all scores, and the least that repay a task.
static inline int64_t attention_work(const AttentionKernel *kernel) {
    const double work = (double)kernel->heads * (double)kernel->queries * (double)divide_up(kernel->keys, LANES) *
                        (double)(kernel->features + kernel->value_features);
    return (int64_t)MIN(work, 0x1p60);
}
enum { LEAST_TASK_WORK = 20000 };

// Room for a matrix of reals in each worker's scratch memory. Gives its offset.
static inline size_t reserve_rows(AttentionKernel *kernel, int64_t rows, Spacing spacing) {
    return reserve_bytes(&kernel->worker_bytes, (size_t)(rows * kernel->strides[spacing]) * sizeof(real));
}

static inline Matrix scratch_matrix(const AttentionKernel *kernel, real *data, int64_t rows, int64_t columns,
                                    Spacing spacing) {
    return (Matrix){data, REAL_DTYPE, rows, columns, kernel->strides[spacing]};
}

// A query head.
typedef struct {
    int64_t number;   // in row-major order
    int64_t index[3]; // along the leading axes
    int64_t key_head;
} Head;

static inline Head head_numbered(const AttentionKernel *kernel, int64_t number) {
    const int64_t *shape = kernel->views[ATTENTION_Q].shape, batch = number / shape[2], head = number % shape[2];
    return (Head){number, {batch / shape[1], batch % shape[1], head}, head / kernel->group};
}

// The matrix that a head reads or writes in a view.
static inline Matrix head_matrix(const AttentionKernel *kernel, const Arg *args, int view, const Head *head) {
    const View *own = &kernel->views[view];
    const bool has_keys = view == ATTENTION_K || view == ATTENTION_V || view == ATTENTION_DK || view == ATTENTION_DV;
    int64_t offset = 0;
    for (int axis = 0; axis < 3; axis++)
        if (own->shape[axis] > 1)
            offset += (axis == 2 && has_keys ? head->key_head : head->index[axis]) * own->strides[axis];
    return (Matrix){(char *)args[view].pointer + offset * dtype_size(own->dtype), own->dtype, own->shape[3],
                    own->shape[4], own->strides[3]};
}

// Makes `lookahead` fetch the matrices of the head with that number, if there is one.
void expect_head(const AttentionKernel *kernel, const Arg *args, int64_t number, Lookahead *lookahead);

// Some queries of a head, and the keys that they see among one block's.
typedef struct {
    const AttentionKernel *kernel;
    const Arg *args;
    Head head;
    const Lookahead *lookahead;
    int64_t first_query, queries, first_key, keys;
} Block;

static inline Block block_of_queries(const AttentionKernel *kernel, const Arg *args, Head head,
                                     const Lookahead *lookahead, int64_t number) {
    const int64_t first = part_start(kernel->queries, kernel->query_blocks, number);
    return (Block){kernel,    args,  head,
                   lookahead, first, part_start(kernel->queries, kernel->query_blocks, number + 1) - first};
}

// Moves on to the first or next block of keys. False if the queries see no more.
static inline bool next_keys(Block *block) {
    const AttentionKernel *kernel = block->kernel;
    const int64_t end = kernel->settings.causal ? MIN(kernel->keys, block->first_query + block->queries) : kernel->keys;
    block->first_key += block->keys;
    block->keys = MIN(kernel->block_keys, end - block->first_key);
    return block->keys > 0;
}

static inline Matrix block_queries(const Block *block, int view) {
    return rows_of(head_matrix(block->kernel, block->args, view, &block->head), block->first_query, block->queries);
}

static inline int64_t keys_in_block(const AttentionKernel *kernel, int64_t first_key) {
    return MIN(kernel->block_keys, kernel->keys - first_key);
}

// A left factor in scratch memory, in the microkernel's type. The spacings are those of its rows and of its steps.
typedef struct {
    const void *data;
    int64_t rows, depth;
    Spacing by_row, by_step;
} LeftFactor;

// `matrix` itself if it is in scratch memory already and of the right type, and else a copy in `spare`.
LeftFactor as_left_factor(const AttentionKernel *kernel, Matrix matrix, Spacing spacing, real *spare);

// c = a b or c += a b, for the first `columns` of b.
void multiply_block(const AttentionKernel *kernel, LeftFactor a, Panels b, int64_t columns, real *c, Spacing spacing,
                    bool accumulate);

// Scales the block's products and adds the bias. Hidden keys, and the rest of each row's last vector, become -inf.
// `tops` gets the largest in each lane of each row, passing over NaN.
void finish_scores(const Block *block, real *scores, vec *tops);

// What dropout multiplies a row of the block by, in whole vectors.
void find_dropout_factors(const Block *block, int64_t row, real *factors);

// Rows are short, and an exponential is a long chain of steps. So loops take a band of rows side by side, and the last
// few rows one by one. Their parameter `rows` is a constant.
enum { BAND = 4 };
#define EACH_ROW(i) UNROLLED for (int i = 0; (i) < rows; (i)++)

// Keeps the compiler from sorting interleaved steps back into one chain after another.
ALWAYS_INLINE vec in_order(vec value) {
#ifdef __x86_64__
    __asm__ volatile("" : "+v"(value));
#endif
    return value;
}

// In place, for x up to about 0. Results that would be subnormal are 0, since many processors multiply those slowly.
ALWAYS_INLINE void exp_or_zero(vec *x, int rows) {
    vec powers[BAND], sums[BAND];
#if REAL_BITS == 32
    static const float terms[] = {EXP_TERMS, 1, 1};
    vec biased[BAND], rests[BAND];
    EACH_ROW(i) biased[i] = x[i] * (real)M_LOG2E + (ROUNDER + EXPONENT_BIAS);
    EACH_ROW(i) rests[i] = x[i] - (biased[i] - (ROUNDER + EXPONENT_BIAS)) * (real)M_LN2;
    EACH_ROW(i) powers[i] = (vec)((vec_bits)biased[i] << FRACTION_BITS);
    EACH_ROW(i) sums[i] = vec_splat(terms[0]);
    UNROLLED for (int term = 1; term < COUNT_OF(terms); term++) {
        EACH_ROW(i) sums[i] = in_order(sums[i] * rests[i] + terms[term]);
    }
#else
    EACH_ROW(i) sums[i] = split_modest(x[i], &powers[i]) + 1;
#endif
    EACH_ROW(i) x[i] = vec_select(x[i] < MODEST_LOW, (vec){0}, sums[i] * powers[i]);
}

// reduce_lanes where there may be only `count` rows.
ALWAYS_INLINE vec reduce_rows(const vec *rows, int64_t count, bool takes_largest) {
    vec copies[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) copies[i] = rows[MIN(i, count - 1)];
    return reduce_lanes(copies, takes_largest);
}
