// The register-blocked product behind dense layers and convolutions: c (rows, columns) = a (rows, depth) * b.
// Elements of `a` are broadcast from wherever they lie, and rows of `b` and `c` are vectors.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define gemm_panel VARIANT(gemm_panel)
#define gemm_packed VARIANT(gemm_packed)
#define gemm_cycles VARIANT(gemm_cycles)
#define dots_panel VARIANT(dots_panel)
#define bundle_panel VARIANT(bundle_panel)
#define lanewise_panel VARIANT(lanewise_panel)
#define dots_cycles VARIANT(dots_cycles)
#define gemm_pack_panel VARIANT(gemm_pack_panel)
#define gemm_pack VARIANT(gemm_pack)
#define transpose_block VARIANT(transpose_block)

// The widest panel, and the tallest tile of any panel.
#define GEMM_MAX_VECTORS (VEC_REGISTERS == 32 ? 4 : 3)
enum { GEMM_MAX_WIDTH = GEMM_MAX_VECTORS * LANES, GEMM_MAX_HEIGHT = 8 };

// Index i lies at table[i], or at i * stride where there is no table. In elements.
typedef struct {
    int64_t stride;
    const int64_t *table;
} Offsets;

ALWAYS_INLINE int64_t offset_at(Offsets offsets, int64_t index) {
    return offsets.table ? offsets.table[index] : index * offsets.stride;
}

// Applied in registers, in this order. Null pointers are skipped. NaN is kept.
typedef struct {
    const real *bias;   // one for each column
    const real *addend; // laid out like c
    const real *slope;  // one for each column: the factor for negative values
    bool clamp;
    real low, high;
} GemmFinish;

// Ranges of memory to fetch into the second-level cache, a little at a time, while products run.
enum { MAX_STREAMS = 8 };
typedef struct {
    int count;
    struct {
        const char *at;
        int64_t bytes;
    } ranges[MAX_STREAMS];
} Streams;

typedef struct {
    int64_t rows, columns, depth;
    const real *a; // element (i, k) is a[offset_at(a_rows, i) + offset_at(a_depth, k)]
    Offsets a_rows, a_depth;
    const real *b; // row k starts at b + k * b_stride, and is read in whole vectors
    int64_t b_stride;
    real *c; // row i starts at c + offset_at(c_rows, i); nothing past `columns` is touched
    Offsets c_rows;
    bool accumulate; // c += a * b, before the finish
    GemmFinish finish;
    // Memory that the caller needs next, fetched into the second-level cache bit by bit while the product runs.
    const void *upcoming;
    int64_t upcoming_bytes;
    // Likewise for what several calls fetch together. This one takes its `share`, from 0 to 1, and moves them on.
    Streams *streams;
    double share;
} Gemm;

// Any number of rows, and at most GEMM_MAX_WIDTH columns. A depth of 0 gives zeros.
void gemm_panel(const Gemm *gemm);

// The height of the register tile for a panel of `vectors`: the best row counts are its multiples.
ALWAYS_INLINE int gemm_height(int vectors) {
    const int fitting = (VEC_REGISTERS - 1 - vectors) / vectors;
    return MIN(fitting, GEMM_MAX_HEIGHT);
}

// A packed matrix is a run of panels, each (depth, width) and row-major, so the one that starts at column j lies at
// j * depth. All are this wide but the last, which holds the rest, padded with zeros to whole vectors.
static inline int64_t gemm_panel_width(int64_t columns) {
    const int64_t vectors = divide_up(columns, LANES);
    if (VEC_REGISTERS == 16 && vectors % 2 == 0)
        return 2 * (int64_t)LANES;
    return divide_up(vectors, divide_up(vectors, GEMM_MAX_VECTORS)) * LANES;
}

static inline int64_t gemm_packed_count(int64_t depth, int64_t columns) { return depth * round_up(columns, LANES); }

// Any number of columns, with `b` packed. Ignores `b_stride`, and takes no `streams`.
void gemm_packed(const Gemm *gemm);

// Both read element (k, j) at from[k * depth_stride + j * column_stride], and are fast where either stride is 1.
// A panel's rows are `columns` long, rounded up to whole vectors.
void gemm_pack_panel(real *panel, const real *from, int64_t depth, int64_t columns, int64_t depth_stride,
                     int64_t column_stride);
void gemm_pack(real *packed, const real *from, int64_t depth, int64_t columns, int64_t depth_stride,
               int64_t column_stride);

// to[j * to_stride + i] = from[i * from_stride + j], for i below `rows` and j below `columns`.
void transpose_block(real *to, int64_t to_stride, const real *from, int64_t from_stride, int64_t rows, int64_t columns);

// The cycles that one core takes with the operands in its caches, at two vector multiply-adds a cycle.
double gemm_cycles(int64_t rows, int64_t columns, int64_t depth);

// In the products below, each step of the depth is a whole vector of `a`, which multiplies several vectors of `b`
// lane by lane. They ignore `finish`.

// For at most GEMM_MAX_VECTORS columns, too few to fill a vector. Each has a vector of `b`, whose lanes are summed.
void dots_panel(const Gemm *gemm);
double dots_cycles(int64_t rows, int64_t columns, int64_t depth);

// For a vector that bundles several groups of a convolution, each a power of two wide. `b` has as many vectors as
// a group has channels, and vector j carries lane i of `a` to lane i ^ j of the one vector in each row of `c`.
void bundle_panel(const Gemm *gemm);

// Keeps the product with each vector of `b` apart. The columns are an even number of whole vectors.
void lanewise_panel(const Gemm *gemm);
