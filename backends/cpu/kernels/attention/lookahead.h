// Fetches what the next head will read and write, a row for each row of this head's scores. Where heads are
// interleaved, each is short pieces of long rows, which a core does not foresee by itself. A bias is seldom in cache.
#pragma once

#include "backends/cpu/kernels/attention/matrices.h"

enum { MAX_STRIPS = 32 };

// A strip is one cache line in each row of a matrix.
typedef struct {
    int count;
    struct {
        const char *first;
        int64_t stride;
    } strips[MAX_STRIPS];
} Lookahead;

static inline void expect_matrix(Lookahead *lookahead, Matrix matrix) {
    enum { MOST_BYTES = 64 << 10 }; // more would crowd the cache
    const int64_t size = dtype_size(matrix.dtype), bytes = matrix.columns * size;
    if (matrix.rows * bytes > MOST_BYTES)
        return;
    for (int64_t byte = 0; byte < bytes && lookahead->count < MAX_STRIPS; byte += CACHE_LINE) {
        lookahead->strips[lookahead->count].first = (const char *)matrix.data + byte;
        lookahead->strips[lookahead->count++].stride = matrix.stride * size;
    }
}

// Two loops over the rows each take a `half` of the strips.
ALWAYS_INLINE void look_ahead(const Lookahead *lookahead, int64_t first_row, int rows, int half) {
    for (int i = half; i < lookahead->count; i += 2) {
        const int64_t stride = lookahead->strips[i].stride;
        const char *first = lookahead->strips[i].first + first_row * stride;
        UNROLLED for (int row = 0; row < rows; row++) __builtin_prefetch(first + row * stride, 0, 2);
    }
}
