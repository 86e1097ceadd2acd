// Attention and its gradient, one query at a time.
#include "backends/common/attention.h"

#include <math.h>
#include <stdlib.h>

#include "backends/reference/reference.h"

// One query of one head.
typedef struct {
    const Job *job;
    const Arg *args;
    int64_t head, query;
    int64_t keys;                   // how many it sees
    int64_t offsets[JOB_MAX_VIEWS]; // of the head in each view
} Query;

// The offset of the matrix that belongs to a head, in a view of `shape` that may share it among several.
static int64_t head_offset(const View *q, const int64_t *shape, const int64_t *strides, int64_t head) {
    int64_t offset = 0;
    for (int axis = 2; axis >= 0; head /= q->shape[axis--])
        offset += head % q->shape[axis] / (q->shape[axis] / shape[axis]) * strides[axis];
    return offset;
}

static Query query_of(const Job *job, const Arg *args, int64_t number) {
    const View *q = &job->views[ATTENTION_Q];
    Query at = {job, args, number / q->shape[3], number % q->shape[3], job->views[ATTENTION_K].shape[3]};
    if (job->attention.causal)
        at.keys = MIN(at.keys, at.query + 1);
    for (int i = 0; i < job->view_count; i++)
        if (job->views[i].rank)
            at.offsets[i] = head_offset(q, job->views[i].shape, job->views[i].strides, at.head);
    return at;
}

static int64_t offset_in(const Query *at, int view, int64_t row, int64_t column) {
    const int64_t *strides = at->job->views[view].strides;
    return at->offsets[view] + row * strides[3] + column * strides[4];
}

static double get(const Query *at, int view, int64_t row, int64_t column) {
    return load_float(at->args[view].pointer, at->job->views[view].dtype, offset_in(at, view, row, column));
}

static void put(const Query *at, int view, int64_t column, double value) {
    store_float(at->args[view].pointer, at->job->views[view].dtype, offset_in(at, view, at->query, column), value);
}

// Of the query's row in `view`, and row `row` of `other`.
static double dot(const Query *at, int view, int other, int64_t row) {
    double sum = 0;
    for (int64_t i = 0; i < at->job->views[view].shape[4]; i++)
        sum += get(at, view, at->query, i) * get(at, other, row, i);
    return sum;
}

static void find_scores(const Query *at, double *scores) {
    for (int64_t key = 0; key < at->keys; key++) {
        scores[key] = at->job->attention.scale * dot(at, ATTENTION_Q, ATTENTION_K, key);
        if (at->job->views[ATTENTION_BIAS].dtype)
            scores[key] += get(at, ATTENTION_BIAS, at->query, key);
        // The statistics hold one of the scores, which must then cancel exactly.
        if (at->job->views[ATTENTION_Q].dtype != BK_F64)
            scores[key] = (float)scores[key];
    }
}

// Turns scores into probabilities, and stores their statistics if those are wanted.
static void softmax(const Query *at, double *row) {
    double top = -INFINITY, total = 0;
    for (int64_t key = 0; key < at->keys; key++)
        top = fmax(top, row[key]);
    top = top == -INFINITY ? 0 : top;
    for (int64_t key = 0; key < at->keys; key++)
        total += row[key] = exp(row[key] - top);
    if (total == 0)
        total = at->job->attention.strict_rows ? NAN : INFINITY;
    for (int64_t key = 0; key < at->keys; key++)
        row[key] /= total;
    if (at->job->view_count > ATTENTION_STATISTICS) {
        put(at, ATTENTION_STATISTICS, 0, top);
        put(at, ATTENTION_STATISTICS, 1, log(total));
    }
}

static double dropout_factor(const Query *at, int64_t key) {
    const double dropout = at->job->attention.dropout;
    const View *views = at->job->views;
    const int64_t position = (at->head * views[ATTENTION_Q].shape[3] + at->query) * views[ATTENTION_K].shape[3] + key;
    return dropout == 0 || dropout_keeps(dropout, at->args[ATTENTION_KEY].integer, position) ? dropout_gain(dropout)
                                                                                             : 0;
}

static int64_t query_count(const Job *job) { return shape_product(job->views[ATTENTION_Q].shape, 4); }

bk_error *reference_attention(const Job *job, const Arg *args) {
    double *row = calloc((size_t)job->views[ATTENTION_K].shape[3], sizeof *row);
    if (!row)
        return out_of_memory();
    for (int64_t number = 0; number < query_count(job); number++) {
        const Query at = query_of(job, args, number);
        find_scores(&at, row);
        softmax(&at, row);
        for (int64_t key = 0; key < at.keys; key++)
            row[key] *= dropout_factor(&at, key);
        for (int64_t feature = 0; feature < job->views[ATTENTION_V].shape[4]; feature++) {
            double sum = 0;
            for (int64_t key = 0; key < at.keys; key++)
                sum += row[key] * get(&at, ATTENTION_V, key, feature);
            put(&at, ATTENTION_OUT, feature, sum);
        }
    }
    free(row);
    return NULL;
}

// A row of the dense sums that stand for one of the gradients.
static double *row_of_sums(const Query *at, double *const *sums, int view, int64_t row) {
    const int64_t *shape = at->job->views[view].shape;
    const int64_t strides[] = {shape[1] * shape[2], shape[2], 1};
    const int64_t matrix = head_offset(&at->job->views[ATTENTION_Q], shape, strides, at->head);
    return sums[view] + (matrix * shape[3] + row) * shape[4];
}

static void add_row(const Query *at, double *sums, double factor, int view, int64_t row) {
    for (int64_t i = 0; i < at->job->views[view].shape[4]; i++)
        sums[i] += factor * get(at, view, row, i);
}

static void add_gradients(const Query *at, double *row, double *const *sums) {
    find_scores(at, row);
    for (int64_t key = 0; key < at->keys; key++)
        row[key] =
            exp(row[key] - get(at, ATTENTION_STATISTICS, at->query, 0) - get(at, ATTENTION_STATISTICS, at->query, 1));
    const double mean = dot(at, ATTENTION_DOUT, ATTENTION_OUT, at->query), scale = at->job->attention.scale;
    for (int64_t key = 0; key < at->keys; key++) {
        const double factor = dropout_factor(at, key);
        const double dscore = row[key] * (factor * dot(at, ATTENTION_DOUT, ATTENTION_V, key) - mean);
        add_row(at, row_of_sums(at, sums, ATTENTION_DQ, at->query), scale * dscore, ATTENTION_K, key);
        add_row(at, row_of_sums(at, sums, ATTENTION_DK, key), scale * dscore, ATTENTION_Q, at->query);
        add_row(at, row_of_sums(at, sums, ATTENTION_DV, key), factor * row[key], ATTENTION_DOUT, at->query);
        if (sums[ATTENTION_DBIAS])
            row_of_sums(at, sums, ATTENTION_DBIAS, at->query)[key] += dscore;
    }
}

bk_error *reference_attention_grad(const Job *job, const Arg *args) {
    const View *views = job->views;
    int64_t count = views[ATTENTION_K].shape[3];
    for (int i = ATTENTION_DQ; i < job->view_count; i++)
        count += view_elements(&views[i]);
    double *row = calloc((size_t)count, sizeof *row), *sums[JOB_MAX_VIEWS] = {0};
    if (!row)
        return out_of_memory();
    for (int i = job->view_count - 1; i >= ATTENTION_DQ; i--)
        sums[i] = row + (count -= view_elements(&views[i]));
    for (int64_t number = 0; number < query_count(job); number++) {
        const Query at = query_of(job, args, number);
        add_gradients(&at, row, sums);
    }
    for (int i = ATTENTION_DQ; i < job->view_count; i++)
        FOR_INDEX(index, views[i].shape, views[i].rank)
    store_float(args[i].pointer, views[i].dtype, offset_of(index, views[i].strides, views[i].rank), *sums[i]++);
    free(row);
    return NULL;
}
