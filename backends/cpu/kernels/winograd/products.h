// The matrix products at all points of a block. They are small and many, so they have a lean microkernel of their
// own, which also fetches what the transforms will need next.
#pragma once

#include "backends/cpu/kernels/winograd/transforms.h"
#include "backends/cpu/kernels/winograd/weights.h"

#define multiply_points VARIANT(multiply_points)
#define product_cycles VARIANT(product_cycles)
#define fetch_bytes VARIANT(fetch_bytes)
#define fetch_now VARIANT(fetch_now)

enum { MAX_BLOCK_TILES = 144, MAX_FETCHES = 256 };

typedef struct {
    int64_t first, end;
} Range;

// A matrix for each point. Rows are padded to whole vectors.
typedef struct {
    real *data;
    int64_t row_stride, point_stride;
} Points;

// An odd number of cache lines for each point, so that the values of one tile do not meet in one cache set.
static inline int64_t point_stride_for(int64_t count) {
    const int64_t line = CACHE_LINE / sizeof(real);
    return (divide_up(count, line) | 1) * line;
}

// Only a tile's last output along an axis needs the point at infinity, so tiles that the image's edge cuts short
// skip it. The rows of a block's matrices are ordered so that the tiles that need a point are adjacent.
typedef struct {
    uint8_t rows[MAX_BLOCK_TILES]; // of each tile
    Range needed[2][2];            // by whether the point is at infinity along the height, and along the width
} TileOrder;

// Memory to bring into the second-level cache.
typedef struct {
    int count;
    int64_t lines;
    struct Pieces {
        const char *at;
        int64_t bytes, stride, count;
    } pieces[MAX_FETCHES];
} Fetch;

static inline void fetch_clear(Fetch *fetch) { fetch->lines = fetch->count = 0; }

// `rows` runs of `length`. What does not fit in the list is dropped.
void fetch_bytes(Fetch *fetch, const char *at, int64_t rows, int64_t length, int64_t stride);

static inline void fetch_weights(Fetch *fetch, Weights weights, int64_t rows, int64_t length, int64_t stride) {
    const int64_t size = dtype_size(weights.dtype);
    fetch_bytes(fetch, weights.data, rows, length * size, stride * size);
}

// For what no product can fetch: loads alone would wait for far fewer lines at a time.
void fetch_now(const Fetch *fetch);

// c = a * b with a row of `a` and `c` for each tile, or else c = a^T * b with a row of `a` and `b` for each.
typedef struct {
    Points a, b, c;
    bool sums_tiles, accumulate;
    int64_t a_columns, b_columns;
    const int *points; // along each axis
    const TileOrder *order;
    const real *ahead; // read in order, `ahead_step` elements for each point
    int64_t ahead_step;
    const Fetch *fetch;
} Products;

void multiply_points(const Products *products);

// For one point.
double product_cycles(double rows, int64_t columns, double depth);
