// The gradient computes each block of probabilities again, from the statistics of its rows.
//
// No two tasks add to the same memory, so that results do not depend on timing. A task takes whole heads of keys, with
// the query heads that share them. Where that would leave threads idle, the queries are dealt into `parts`, each with
// sums of its own for dk and dv. Likewise the heads that add to the same dbias are dealt into `chunks`. A last pass
// adds these up.
#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention/blocks.h"

typedef struct {
    AttentionKernel shared;
    // The leading axes of k, as the product of those that dbias has and those that it sums over.
    int64_t kept[3], summed[3];
    int64_t runs, chunks, parts; // a task is one of each. The runs share out the kept heads
    bool has_dbias;
    int64_t key_sums_size;                           // of dk and dv together, in reals
    size_t values_offset, steps_offset, block_bytes; // in a packed block: after k', v' and then k
    // In a worker's scratch memory.
    size_t packed_at, key_sums_at, dq_at, left_at[2], panels_at[2], scores_at, dscores_at, narrow_at;
    size_t partial_sums_at, partial_dbias_at; // in the workspace
} Backward;

typedef struct {
    const Backward *kernel;
    const Arg *args;
    char *workspace;
    Scratch scratch;
} Call;

// What a task works with. `args` has the dbias of its chunk.
typedef struct {
    const Backward *kernel;
    Arg args[JOB_MAX_VIEWS];
    char *scratch;
    real *key_sums;
    bool has_key_sums; // they hold something to add to
    bool adds_dbias;   // likewise
    int64_t next_key_head;
} Worker;

static real *scratch_at(const Worker *worker, size_t offset) { return (real *)(worker->scratch + offset); }

static Matrix key_sums_of(const AttentionKernel *kernel, real *sums, int view) {
    if (view == ATTENTION_DK)
        return scratch_matrix(kernel, sums, kernel->keys, kernel->features, BY_FEATURES);
    return scratch_matrix(kernel, sums + kernel->keys * kernel->strides[BY_FEATURES], kernel->keys,
                          kernel->value_features, BY_FEATURES);
}

static void pack_head(const Worker *worker, const Head *head) {
    const Backward *self = worker->kernel;
    const AttentionKernel *kernel = &self->shared;
    const Matrix k = head_matrix(kernel, worker->args, ATTENTION_K, head);
    const Matrix v = head_matrix(kernel, worker->args, ATTENTION_V, head);
    char *to = worker->scratch + self->packed_at;
    real *spare = scratch_at(worker, self->dq_at);
    for (int64_t key = 0; key < kernel->keys; key += kernel->block_keys, to += self->block_bytes) {
        const int64_t count = keys_in_block(kernel, key);
        pack_transposed(kernel->microkernel, to, rows_of(k, key, count), spare);
        pack_transposed(kernel->microkernel, to + self->values_offset, rows_of(v, key, count), spare);
        pack_panels(kernel->microkernel, to + self->steps_offset, rows_of(k, key, count));
    }
}

// For each query, the mean of its probabilities' gradients under those probabilities, which equals out . dout.
static void find_means(const Worker *worker, const Block *block, real *means) {
    const AttentionKernel *kernel = block->kernel;
    Matrix factors[] = {block_queries(block, ATTENTION_OUT), block_queries(block, ATTENTION_DOUT)};
    for (int i = 0; i < 2 && factors[i].dtype != REAL_DTYPE; i++) {
        const Matrix wide = scratch_matrix(kernel, scratch_at(worker, worker->kernel->left_at[i]), block->queries,
                                           kernel->value_features, BY_FEATURES);
        convert_matrix(wide, factors[i], true);
        factors[i] = wide;
    }
    vec sums[MAX_BLOCK_QUERIES];
    for (int64_t row = 0; row < block->queries; row++) {
        const real *out = rows_of(factors[0], row, 1).data, *dout = rows_of(factors[1], row, 1).data;
        vec sum = {0};
        int64_t j = 0;
        for (; j + LANES <= kernel->value_features; j += LANES)
            sum += vec_load(out + j) * vec_load(dout + j);
        const int rest = (int)(kernel->value_features - j);
        if (rest)
            sum += vec_load_first(out + j, rest) * vec_load_first(dout + j, rest);
        sums[row] = sum;
    }
    for (int64_t row = 0; row < block->queries; row += LANES)
        vec_store(means + row, reduce_rows(sums + row, block->queries - row, false));
}

// A block's rows, from some row on. Null leaves out dbias and dropout.
typedef struct {
    real *scores, *dscores, *dbias;
    const real *statistics, *means, *dropout_factors; // the factors are those of one row
    int64_t stride, dbias_stride;
    real scale;
    bool adds_dbias;
} Band;

ALWAYS_INLINE void differentiate_vectors(const Band *band, int rows, int64_t key, int count) {
    const vec factor = rows == 1 && band->dropout_factors ? vec_load(band->dropout_factors + key) : vec_splat(1);
    vec probabilities[BAND];
    EACH_ROW(i) {
        const real *statistics = band->statistics + 2 * (int64_t)i;
        probabilities[i] =
            vec_at_most(vec_load(band->scores + i * band->stride + key) - statistics[0] - statistics[1], (vec){0});
    }
    exp_or_zero(probabilities, rows);
    EACH_ROW(i) {
        real *dscores = band->dscores + i * band->stride + key;
        const vec dscore = probabilities[i] * (vec_load_first(dscores, count) * factor - band->means[i]);
        vec_store(band->scores + i * band->stride + key, probabilities[i] * factor);
        vec_store(dscores, dscore * band->scale);
        if (band->dbias) {
            real *dbias = band->dbias + i * band->dbias_stride + key;
            vec_store_first(dbias, band->adds_dbias ? vec_load_first(dbias, count) + dscore : dscore, count);
        }
    }
}

ALWAYS_INLINE void differentiate_rows(const Block *block, Band band, int64_t first, int rows) {
    const int64_t keys = block->keys;
    look_ahead(block->lookahead, block->first_query + first, rows, 1);
    band.scores += first * band.stride;
    band.dscores += first * band.stride;
    band.dbias = band.dbias ? band.dbias + first * band.dbias_stride : NULL;
    band.statistics += 2 * first;
    band.means += first;
    int64_t key = 0;
    for (; key + LANES <= keys; key += LANES)
        differentiate_vectors(&band, rows, key, LANES);
    if (key < keys)
        differentiate_vectors(&band, rows, key, (int)(keys - key));
}

// Turns scores into probabilities after dropout, and the gradients of those into the gradients of q k'.
static void differentiate_softmax(const Worker *worker, const Block *block, const real *means) {
    const Backward *self = worker->kernel;
    const AttentionKernel *kernel = &self->shared;
    const bool drops = kernel->settings.dropout > 0;
    real factors[MAX_BLOCK_KEYS];
    const Band band = {scratch_at(worker, self->scores_at),
                       scratch_at(worker, self->dscores_at),
                       self->has_dbias ? (real *)block_queries(block, ATTENTION_DBIAS).data + block->first_key : NULL,
                       block_queries(block, ATTENTION_STATISTICS).data,
                       means,
                       drops ? factors : NULL,
                       kernel->strides[BY_KEYS],
                       kernel->keys,
                       (real)kernel->settings.scale,
                       worker->adds_dbias};
    int64_t row = 0;
    for (; !drops && row + BAND <= block->queries; row += BAND)
        differentiate_rows(block, band, row, BAND);
    for (; row < block->queries; row++) {
        if (drops)
            find_dropout_factors(block, row, factors);
        differentiate_rows(block, band, row, 1);
    }
}

// Adds tile' b to the block's rows of dk or dv.
static void add_to_keys(const Worker *worker, const Block *block, Matrix tile, Panels b, int view) {
    const AttentionKernel *kernel = block->kernel;
    real *words = tile.data;
    if (is_narrow(kernel->microkernel)) {
        words = scratch_at(worker, worker->kernel->narrow_at);
        pack_steps(kernel->microkernel, words, tile.stride, tile);
    }
    const Matrix sums = rows_of(key_sums_of(kernel, worker->key_sums, view), block->first_key, block->keys);
    multiply_block(kernel, (LeftFactor){words, tile.columns, tile.rows, BY_ONE, BY_KEYS}, b, sums.columns, sums.data,
                   BY_FEATURES, worker->has_key_sums);
}

static void differentiate_queries(Worker *worker, Block block) {
    const Backward *self = worker->kernel;
    const AttentionKernel *kernel = &self->shared;
    const Microkernel *microkernel = kernel->microkernel;
    real means[MAX_BLOCK_QUERIES];
    vec unused_tops[MAX_BLOCK_QUERIES];
    find_means(worker, &block, means);
    const Matrix q = block_queries(&block, ATTENTION_Q), dout = block_queries(&block, ATTENTION_DOUT);
    const LeftFactor q_left = as_left_factor(kernel, q, BY_FEATURES, scratch_at(worker, self->left_at[0]));
    const LeftFactor dout_left = as_left_factor(kernel, dout, BY_FEATURES, scratch_at(worker, self->left_at[1]));
    const Panels q_panels = pack_panels(microkernel, scratch_at(worker, self->panels_at[0]), q);
    const Panels dout_panels = pack_panels(microkernel, scratch_at(worker, self->panels_at[1]), dout);
    const Matrix dq = scratch_matrix(kernel, scratch_at(worker, self->dq_at), q.rows, q.columns, BY_FEATURES);
    for (char *packed = worker->scratch + self->packed_at; next_keys(&block); packed += self->block_bytes) {
        const int64_t count = keys_in_block(kernel, block.first_key);
        const Matrix scores = scratch_matrix(kernel, scratch_at(worker, self->scores_at), q.rows, block.keys, BY_KEYS);
        const Matrix dscores =
            scratch_matrix(kernel, scratch_at(worker, self->dscores_at), q.rows, block.keys, BY_KEYS);
        multiply_block(kernel, q_left, panels_at(microkernel, packed, q.columns, count), block.keys, scores.data,
                       BY_KEYS, false);
        finish_scores(&block, scores.data, unused_tops);
        multiply_block(kernel, dout_left, panels_at(microkernel, packed + self->values_offset, dout.columns, count),
                       block.keys, dscores.data, BY_KEYS, false);
        differentiate_softmax(worker, &block, means);
        add_to_keys(worker, &block, scores, dout_panels, ATTENTION_DV);
        add_to_keys(worker, &block, dscores, q_panels, ATTENTION_DK);
        multiply_block(kernel, as_left_factor(kernel, dscores, BY_KEYS, scratch_at(worker, self->narrow_at)),
                       panels_at(microkernel, packed + self->steps_offset, count, q.columns), q.columns, dq.data,
                       BY_FEATURES, block.first_key > 0);
    }
    convert_matrix(block_queries(&block, ATTENTION_DQ), dq, false);
    worker->has_key_sums = true;
}

static void store_key_sums(const AttentionKernel *kernel, const Arg *args, const Head *head, real *sums) {
    for (int view = ATTENTION_DK; view <= ATTENTION_DV; view++)
        convert_matrix(head_matrix(kernel, args, view, head), key_sums_of(kernel, sums, view), false);
}

static real *partial_sums(const Call *call, int64_t key_head, int64_t part) {
    const Backward *self = call->kernel;
    return (real *)(call->workspace + self->partial_sums_at) + (key_head * self->parts + part) * self->key_sums_size;
}

// `key_head` counts over all leading axes. Causal queries leave the sums for later keys untouched, so those start as 0.
static void differentiate_head(const Call *call, Worker *worker, int64_t key_head, int64_t part, bool adds_dbias) {
    const Backward *self = call->kernel;
    const AttentionKernel *kernel = &self->shared;
    const Head first = head_numbered(kernel, key_head * kernel->group);
    pack_head(worker, &first);
    worker->key_sums = self->parts > 1 ? partial_sums(call, key_head, part) : scratch_at(worker, self->key_sums_at);
    worker->has_key_sums = kernel->settings.causal;
    if (kernel->settings.causal)
        memset(worker->key_sums, 0, (size_t)self->key_sums_size * sizeof(real));
    for (int64_t member = 0; member < kernel->group; member++) {
        const Head head = member ? head_numbered(kernel, first.number + member) : first;
        worker->adds_dbias = adds_dbias || (member && kernel->views[ATTENTION_DBIAS].shape[2] == 1);
        Lookahead lookahead;
        expect_head(kernel, worker->args,
                    member + 1 < kernel->group ? head.number + 1 : worker->next_key_head * kernel->group, &lookahead);
        for (int64_t number = part; number < kernel->query_blocks; number += self->parts) {
            const Block block = block_of_queries(kernel, worker->args, head, &lookahead, number);
            if (self->has_dbias && kernel->settings.causal && !worker->adds_dbias)
                memset(block_queries(&block, ATTENTION_DBIAS).data, 0,
                       (size_t)(block.queries * kernel->keys) * sizeof(real));
            differentiate_queries(worker, block);
        }
    }
    if (self->parts == 1)
        store_key_sums(kernel, worker->args, &first, worker->key_sums);
}

static int64_t key_head_at(const Backward *self, int64_t kept, int64_t summed) {
    int64_t number = 0;
    for (int64_t axis = 2, stride = 1; axis >= 0; axis--) {
        number += (kept % self->kept[axis] + summed % self->summed[axis]) * stride;
        kept /= self->kept[axis];
        summed /= self->summed[axis];
        stride *= self->kept[axis] * self->summed[axis];
    }
    return number;
}

static real *dbias_of_chunk(const Call *call, int64_t chunk) {
    const Backward *self = call->kernel;
    if (!chunk)
        return call->args[ATTENTION_DBIAS].pointer;
    return (real *)(call->workspace + self->partial_dbias_at) +
           (chunk - 1) * view_elements(&self->shared.views[ATTENTION_DBIAS]);
}

static void run_task(void *context, int64_t task, int thread) {
    const Call *call = context;
    const Backward *self = call->kernel;
    const int64_t part = task % self->parts, run = task / self->parts % self->runs;
    const int64_t chunk = task / self->parts / self->runs;
    Worker worker = {self, .scratch = scratch_of_worker(call->scratch, thread)};
    memcpy(worker.args, call->args, (size_t)self->shared.view_count * sizeof(Arg));
    if (self->has_dbias)
        worker.args[ATTENTION_DBIAS].pointer = dbias_of_chunk(call, chunk);
    const int64_t all_kept = shape_product(self->kept, 3), all_summed = shape_product(self->summed, 3);
    const int64_t first_summed = part_start(all_summed, self->chunks, chunk),
                  first_kept = part_start(all_kept, self->runs, run);
    const int64_t kept = part_start(all_kept, self->runs, run + 1) - first_kept;
    const int64_t count = kept * (part_start(all_summed, self->chunks, chunk + 1) - first_summed);
    worker.next_key_head = key_head_at(self, first_kept, first_summed);
    for (int64_t i = 1; i <= count; i++) {
        const int64_t key_head = worker.next_key_head;
        worker.next_key_head =
            i < count ? key_head_at(self, first_kept + i % kept, first_summed + i / kept) : key_head + 1;
        differentiate_head(call, &worker, key_head, part, i > kept);
    }
}

static void add_values(real *to, const real *from, int64_t count) {
    SIMD for (int64_t i = 0; i < count; i++) to[i] += from[i];
}

static void add_up_parts(void *context, int64_t key_head, int thread) {
    (void)thread;
    const Call *call = context;
    const AttentionKernel *kernel = &call->kernel->shared;
    real *sums = partial_sums(call, key_head, 0);
    for (int64_t part = 1; part < call->kernel->parts; part++)
        add_values(sums, partial_sums(call, key_head, part), call->kernel->key_sums_size);
    const Head head = head_numbered(kernel, key_head * kernel->group);
    store_key_sums(kernel, call->args, &head, sums);
}

static void add_up_chunks(void *context, int64_t task, int thread) {
    (void)thread;
    const Call *call = context;
    const AttentionKernel *kernel = &call->kernel->shared;
    const int64_t count = view_elements(&kernel->views[ATTENTION_DBIAS]);
    const int64_t first = part_start(count, kernel->threads, task), end = part_start(count, kernel->threads, task + 1);
    for (int64_t chunk = 1; chunk < call->kernel->chunks; chunk++)
        add_values(dbias_of_chunk(call, 0) + first, dbias_of_chunk(call, chunk) + first, end - first);
}

static bk_error *run(const Kernel *base, const Launch *launch) {
    const Backward *self = (const Backward *)base;
    const AttentionKernel *kernel = &self->shared;
    Call call = {self, launch->args, launch->workspace,
                 scratch_borrow(kernel->threads, kernel->worker_bytes, launch->workspace)};
    parallel_for(kernel->threads, self->runs * self->chunks * self->parts, run_task, &call);
    scratch_return(call.scratch);
    if (self->parts > 1)
        parallel_for(kernel->threads, kernel->heads / kernel->group, add_up_parts, &call);
    if (self->chunks > 1)
        parallel_for(kernel->threads, kernel->threads, add_up_chunks, &call);
    return NULL;
}

// The least count up to `most` that, times `others`, keeps the threads busy nearly all of the time.
static int64_t count_to_fill(int threads, int64_t others, int64_t most) {
    const double busy_enough = 0.85;
    int64_t count = 1;
    while (count < most && (double)(count * others) < busy_enough * (double)round_up(count * others, threads))
        count++;
    return count;
}

static void plan_tasks(Backward *self, int threads) {
    AttentionKernel *kernel = &self->shared;
    const Spread spread = spread_work(threads, attention_work(kernel), LEAST_TASK_WORK);
    for (int axis = 0; axis < 3; axis++) {
        const int64_t extent = kernel->views[ATTENTION_K].shape[axis];
        const bool sums = self->has_dbias && kernel->views[ATTENTION_DBIAS].shape[axis] == 1;
        self->kept[axis] = sums ? 1 : extent;
        self->summed[axis] = sums ? extent : 1;
    }
    const int64_t kept = shape_product(self->kept, 3), summed = shape_product(self->summed, 3);
    self->runs = kept < 4 * spread.tasks ? kept : spread.tasks;
    self->chunks = count_to_fill(spread.threads, self->runs, summed);
    self->parts = count_to_fill(spread.threads, self->runs * self->chunks, kernel->query_blocks);
    kernel->threads = (int)MIN(spread.threads, self->runs * self->chunks * self->parts);
}

static void plan_memory(Backward *self) {
    AttentionKernel *kernel = &self->shared;
    const Microkernel *microkernel = kernel->microkernel;
    const int64_t rows = divide_up(kernel->queries, kernel->query_blocks);
    self->values_offset = panels_bytes(microkernel, kernel->features, kernel->block_keys);
    self->steps_offset = self->values_offset + panels_bytes(microkernel, kernel->value_features, kernel->block_keys);
    self->block_bytes = self->steps_offset + panels_bytes(microkernel, kernel->block_keys, kernel->features);
    self->key_sums_size = 2 * kernel->keys * kernel->strides[BY_FEATURES];
    for (int i = 0; i < 2; i++) {
        self->left_at[i] = reserve_rows(kernel, rows, BY_FEATURES);
        self->panels_at[i] = reserve_rows(kernel, rows, BY_FEATURES);
    }
    self->dq_at = reserve_rows(kernel, MAX(rows, GEMM_MAX_WIDTH), BY_FEATURES); // which packing borrows
    self->scores_at = reserve_rows(kernel, rows, BY_KEYS);
    self->dscores_at = reserve_rows(kernel, rows, BY_KEYS);
    self->narrow_at = reserve_rows(kernel, is_narrow(microkernel) ? rows : 0, BY_KEYS);
    self->packed_at = reserve_bytes(&kernel->worker_bytes, (size_t)kernel->key_blocks * self->block_bytes);
    self->key_sums_at = reserve_rows(kernel, self->parts > 1 ? 0 : 2 * kernel->keys, BY_FEATURES);

    size_t *total = &kernel->base.workspace_bytes;
    *total = (size_t)kernel->threads * kernel->worker_bytes;
    const int64_t partial_sums = self->parts > 1 ? kernel->heads / kernel->group * self->parts : 0;
    self->partial_sums_at = reserve_bytes(total, (size_t)(partial_sums * self->key_sums_size) * sizeof(real));
    self->partial_dbias_at = reserve_bytes(
        total, (size_t)((self->chunks - 1) * view_elements(&kernel->views[ATTENTION_DBIAS])) * sizeof(real));
}

bk_error *prepare_attention_grad(const Job *job, Kernel **result) {
    Backward *self = attention_kernel_new(job, sizeof *self);
    if (!self)
        return out_of_memory();
    self->has_dbias = job->view_count > ATTENTION_DBIAS;
    plan_tasks(self, job->modes.threads);
    plan_memory(self);
    self->shared.base.run = run;
    *result = &self->shared.base;
    return NULL;
}
