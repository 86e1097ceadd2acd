// A block of queries meets the keys block by block, and keeps the largest score and the sum of exponentials so far.
// When the largest grows, what has been summed is scaled down to match.
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention/blocks.h"

typedef struct {
    AttentionKernel shared;
    int64_t tasks;
    size_t keys_bytes, block_bytes; // of a block of packed keys, and of that with its values
    size_t worker_at, packed_at, queries_at, scores_at, narrow_at, sums_at; // in a worker's scratch memory
} Forward;

typedef struct {
    const Forward *kernel;
    const Arg *args;
    Scratch scratch;
} Call;

// What a worker keeps in its scratch memory from one task to the next.
typedef struct {
    int64_t packed_head; // of keys, or -1
    Lookahead lookahead;
} Worker;

static Worker *worker_of(const Call *call, int thread) {
    return (Worker *)(scratch_of_worker(call->scratch, thread) + call->kernel->worker_at);
}

// For each query of a block. The top is -inf until a key is seen, and the shift is then 0 rather than the top.
typedef struct {
    real tops[MAX_BLOCK_QUERIES], shifts[MAX_BLOCK_QUERIES], totals[MAX_BLOCK_QUERIES];
} Running;

static void pack_head(const Call *call, const Head *head, char *scratch) {
    const Forward *self = call->kernel;
    const AttentionKernel *kernel = &self->shared;
    const Matrix k = head_matrix(kernel, call->args, ATTENTION_K, head);
    const Matrix v = head_matrix(kernel, call->args, ATTENTION_V, head);
    char *to = scratch + self->packed_at;
    for (int64_t key = 0; key < kernel->keys; key += kernel->block_keys, to += self->block_bytes) {
        const int64_t count = keys_in_block(kernel, key);
        pack_transposed(kernel->microkernel, to, rows_of(k, key, count), (real *)(scratch + self->sums_at));
        pack_panels(kernel->microkernel, to + self->keys_bytes, rows_of(v, key, count));
    }
}

static void scale_rows(Matrix sums, const real *factors) {
    for (int64_t row = 0; row < sums.rows; row++) {
        real *values = (real *)sums.data + row * sums.stride;
        const real factor = factors[row];
        int64_t j = 0;
        for (; j + LANES <= sums.columns; j += LANES)
            vec_store(values + j, vec_load(values + j) * factor);
        if (j < sums.columns)
            vec_store(values + j, vec_load_first(values + j, (int)(sums.columns - j)) * factor);
    }
}

static void raise_tops(const Block *block, Running *running, const vec *tops, Matrix sums) {
    real factors[MAX_BLOCK_QUERIES];
    for (int64_t row = 0; row < block->queries; row += LANES) {
        const vec old = block->first_key ? vec_load(running->tops + row) : vec_splat(-INFINITY);
        const vec top = vec_at_least(old, reduce_rows(tops + row, block->queries - row, true));
        const vec shift = vec_select(top == -INFINITY, (vec){0}, top);
        vec factor = old - shift;
        exp_or_zero(&factor, 1);
        vec_store(running->tops + row, top);
        vec_store(running->shifts + row, shift);
        vec_store(running->totals + row, block->first_key ? vec_load(running->totals + row) * factor : (vec){0});
        vec_store(factors + row, factor);
    }
    if (block->first_key)
        scale_rows(sums, factors);
}

ALWAYS_INLINE void exponentiate_rows(const Block *block, const real *shifts, real *scores, vec *totals, int64_t first,
                                     int rows) {
    const int64_t stride = block->kernel->strides[BY_KEYS], keys = block->keys;
    vec shift[BAND], total[BAND];
    look_ahead(block->lookahead, block->first_query + first, rows, 1);
    scores += first * stride;
    EACH_ROW(i) {
        shift[i] = vec_splat(shifts[first + i]);
        total[i] = (vec){0};
    }
    for (int64_t key = 0; key < keys; key += LANES) {
        vec powers[BAND];
        EACH_ROW(i) powers[i] = vec_load(scores + i * stride + key) - shift[i];
        exp_or_zero(powers, rows);
        EACH_ROW(i) {
            vec_store(scores + i * stride + key, powers[i]);
            total[i] += powers[i];
        }
    }
    EACH_ROW(i) totals[first + i] = total[i];
}

static void exponentiate(const Block *block, Running *running, real *scores) {
    vec totals[MAX_BLOCK_QUERIES];
    int64_t row = 0;
    for (; row + BAND <= block->queries; row += BAND)
        exponentiate_rows(block, running->shifts, scores, totals, row, BAND);
    for (; row < block->queries; row++)
        exponentiate_rows(block, running->shifts, scores, totals, row, 1);
    for (row = 0; row < block->queries; row += LANES)
        vec_store(running->totals + row,
                  vec_load(running->totals + row) + reduce_rows(totals + row, block->queries - row, false));
}

static void drop_out(const Block *block, real *powers) {
    real factors[MAX_BLOCK_KEYS];
    for (int64_t row = 0; row < block->queries; row++, powers += block->kernel->strides[BY_KEYS]) {
        find_dropout_factors(block, row, factors);
        for (int64_t key = 0; key < block->keys; key += LANES)
            vec_store(powers + key, vec_load(powers + key) * vec_load(factors + key));
    }
}

static void store_results(const Block *block, Running *running, Matrix sums) {
    const AttentionKernel *kernel = block->kernel;
    const bool has_statistics = kernel->view_count > ATTENTION_STATISTICS;
    const vec unseen = vec_splat(kernel->settings.strict_rows ? NAN : INFINITY);
    real factors[MAX_BLOCK_QUERIES], logarithms[MAX_BLOCK_QUERIES];
    for (int64_t row = 0; row < block->queries; row += LANES) {
        const vec sum = vec_load(running->totals + row), total = vec_select(sum == 0, unseen, sum);
        vec_store(factors + row, 1 / total);
        if (has_statistics)
            vec_store(logarithms + row, vec_log(total));
    }
    scale_rows(sums, factors);
    convert_matrix(block_queries(block, ATTENTION_OUT), sums, false);
    real *statistics = has_statistics ? block_queries(block, ATTENTION_STATISTICS).data : NULL;
    for (int64_t row = 0; statistics && row < block->queries; row++) {
        statistics[2 * row] = running->shifts[row];
        statistics[2 * row + 1] = logarithms[row];
    }
}

static void attend(const Forward *self, Block block, char *scratch) {
    const AttentionKernel *kernel = &self->shared;
    const Microkernel *microkernel = kernel->microkernel;
    const LeftFactor q =
        as_left_factor(kernel, block_queries(&block, ATTENTION_Q), BY_FEATURES, (real *)(scratch + self->queries_at));
    real *scores = (real *)(scratch + self->scores_at);
    vec tops[MAX_BLOCK_QUERIES];
    const Matrix sums =
        scratch_matrix(kernel, (real *)(scratch + self->sums_at), block.queries, kernel->value_features, BY_FEATURES);
    Running running;
    for (char *packed = scratch + self->packed_at; next_keys(&block); packed += self->block_bytes) {
        const int64_t count = keys_in_block(kernel, block.first_key);
        multiply_block(kernel, q, panels_at(microkernel, packed, kernel->features, count), block.keys, scores, BY_KEYS,
                       false);
        finish_scores(&block, scores, tops);
        raise_tops(&block, &running, tops, sums);
        exponentiate(&block, &running, scores);
        if (kernel->settings.dropout > 0)
            drop_out(&block, scores);
        const LeftFactor powers =
            as_left_factor(kernel, scratch_matrix(kernel, scores, block.queries, block.keys, BY_KEYS), BY_KEYS,
                           (real *)(scratch + self->narrow_at));
        multiply_block(kernel, powers, panels_at(microkernel, packed + self->keys_bytes, count, sums.columns),
                       sums.columns, sums.data, BY_FEATURES, block.first_key > 0);
    }
    store_results(&block, &running, sums);
}

static void run_task(void *context, int64_t task, int thread) {
    const Call *call = context;
    const Forward *self = call->kernel;
    const AttentionKernel *kernel = &self->shared;
    char *scratch = scratch_of_worker(call->scratch, thread);
    Worker *worker = worker_of(call, thread);
    const int64_t blocks = kernel->heads * kernel->query_blocks, end = part_start(blocks, self->tasks, task + 1);
    for (int64_t number = part_start(blocks, self->tasks, task); number < end; number++) {
        const Head head = head_numbered(kernel, number / kernel->query_blocks);
        const int64_t key_head = head.number / kernel->group, block = number % kernel->query_blocks;
        if (worker->packed_head != key_head || block == 0)
            expect_head(kernel, call->args, head.number + 1, &worker->lookahead);
        if (worker->packed_head != key_head)
            pack_head(call, &head, scratch);
        worker->packed_head = key_head;
        attend(self, block_of_queries(kernel, call->args, head, &worker->lookahead, block), scratch);
    }
}

static bk_error *run(const Kernel *base, const Launch *launch) {
    const Forward *self = (const Forward *)base;
    const AttentionKernel *kernel = &self->shared;
    Call call = {self, launch->args, scratch_borrow(kernel->threads, kernel->worker_bytes, launch->workspace)};
    for (int thread = 0; thread < kernel->threads; thread++)
        worker_of(&call, thread)->packed_head = -1;
    parallel_for(kernel->threads, self->tasks, run_task, &call);
    scratch_return(call.scratch);
    return NULL;
}

bk_error *prepare_attention(const Job *job, Kernel **result) {
    Forward *self = attention_kernel_new(job, sizeof *self);
    if (!self)
        return out_of_memory();
    AttentionKernel *kernel = &self->shared;
    const int64_t work = attention_work(kernel);
    self->tasks = MIN(MAX(work / LEAST_TASK_WORK, 1), MIN(kernel->heads * kernel->query_blocks, INT32_MAX));
    kernel->threads = (int)MIN(MAX(job->modes.threads, 1), self->tasks);
    self->keys_bytes = panels_bytes(kernel->microkernel, kernel->features, kernel->block_keys);
    self->block_bytes =
        self->keys_bytes + panels_bytes(kernel->microkernel, kernel->block_keys, kernel->value_features);
    const int64_t rows = divide_up(kernel->queries, kernel->query_blocks);
    self->worker_at = reserve_bytes(&kernel->worker_bytes, sizeof(Worker));
    self->queries_at = reserve_rows(kernel, rows, BY_FEATURES);
    self->sums_at = reserve_rows(kernel, MAX(rows, GEMM_MAX_WIDTH), BY_FEATURES); // which packing borrows
    self->scores_at = reserve_rows(kernel, rows, BY_KEYS);
    self->narrow_at = reserve_rows(kernel, is_narrow(kernel->microkernel) ? rows : 0, BY_KEYS);
    self->packed_at = reserve_bytes(&kernel->worker_bytes, (size_t)kernel->key_blocks * self->block_bytes);
    kernel->base.workspace_bytes = (size_t)kernel->threads * kernel->worker_bytes;
    kernel->base.run = run;
    *result = &kernel->base;
    return NULL;
}
