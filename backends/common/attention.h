// What attention on the host shares: where a head lies, and which probabilities dropout keeps.
#pragma once

#include "backends/common/scalar.h"
#include "backends/job.h"

// Heads are numbered in row-major order over the first three axes of q.
static inline int64_t attention_head_count(const View *views) { return shape_product(views[ATTENTION_Q].shape, 3); }

// The offset of the matrix that belongs to a head, in a view of `shape` that may share it among several.
static inline int64_t attention_head_offset(const View *q, const int64_t *shape, const int64_t *strides, int64_t head) {
    int64_t offset = 0;
    for (int axis = 2; axis >= 0; head /= q->shape[axis--])
        offset += head % q->shape[axis] / (q->shape[axis] / shape[axis]) * strides[axis];
    return offset;
}

static inline double dropout_gain(double dropout) { return dropout < 1 ? 1 / (1 - dropout) : 0; }

static inline bool dropout_keeps(double dropout, int64_t key, int64_t position) {
    return random_uniform_f32(key, position) >= (float)dropout;
}
