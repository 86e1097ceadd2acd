// The register-blocked product behind dense layers and convolutions: c (rows, columns) = a (rows, depth) * b.
// Elements of `a` are broadcast from wherever they lie, and rows of `b` and `c` are vectors.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define gemm_panel VARIANT(gemm_panel)
#define gemm_cycles VARIANT(gemm_cycles)
#define dots_panel VARIANT(dots_panel)
#define bundle_panel VARIANT(bundle_panel)
#define lanewise_panel VARIANT(lanewise_panel)
#define dots_cycles VARIANT(dots_cycles)
#define gemm_pack_panel VARIANT(gemm_pack_panel)
#define gemm_pack_halves VARIANT(gemm_pack_halves)
#define transpose_block VARIANT(transpose_block)

// The widest panel, and the tallest tile of any panel.
#define GEMM_MAX_VECTORS (VEC_REGISTERS == 32 ? 4 : 3)
enum { GEMM_MAX_WIDTH = GEMM_MAX_VECTORS * LANES, GEMM_MAX_HEIGHT = 8 };

// The steps of the depth that one turn of the microkernel's loop takes.
enum { GEMM_UNROLL = 4 };

// Applied in registers, in this order. Null pointers are skipped. NaN is kept.
typedef struct {
    const real *bias;   // one for each column; read in whole vectors, like the slope
    const void *addend; // laid out like the result
    const real *slope;  // one for each column: the factor for negative values. Not with a clamp
    bool clamp;
    real low, high;
    // A narrow microkernel can store its results here, in its source's type, and leave `c` as it was. The rows of `c`
    // then lie GEMM_MAX_WIDTH apart, and those of this matrix and of the addend, which has its type, `narrow_stride`.
    void *narrow;
    int64_t narrow_stride;
    const real *scale, *offset; // by column: integer sums go through these, the clamp and rounding on their way there
} GemmFinish;

// Ranges of memory to fetch into the second-level cache, a little at a time, while products run.
enum { MAX_STREAMS = 8 };
typedef struct {
    const char *at;
    int64_t bytes;
} Stream;

typedef struct {
    int count;
    Stream ranges[MAX_STREAMS];
} Streams;

typedef struct {
    const char *at;
    int64_t count, bytes, stride;
} Runs;

typedef struct {
    int64_t rows, columns, depth;
    const void *a; // step k of row i is at a[a_rows[i] + a_depth[k]], in the microkernel's elements
    const int64_t *a_rows, *a_depth;
    bool dense_turns; // the steps of each turn follow each other in `a`
    const real *b;    // row k starts at b + k * b_stride, and is read in whole vectors
    int64_t b_stride;
    real *c; // row i starts at c + c_rows[i]; nothing past `columns` is touched
    const int64_t *c_rows;
    bool accumulate; // c += a * b, before the finish
    GemmFinish finish;
    // Memory that the caller needs next, fetched into the second-level cache bit by bit while the product runs.
    const void *upcoming;
    int64_t upcoming_bytes;
    // Likewise for what several calls fetch together. This one takes its `share`, from 0 to 1, and moves them on.
    Streams *streams;
    double share;
    Runs unpacked;            // likewise, weights that the caller packs next
    const real *partial_sums; // or null: a narrow microkernel adds these too. Their rows are GEMM_MAX_WIDTH long
} Gemm;

// Any number of rows, and at most GEMM_MAX_WIDTH columns. A depth of 0 gives zeros.
void gemm_panel(const Gemm *gemm);

// The cycles that one core takes with the operands in its caches, at two vector multiply-adds a cycle.
double gemm_cycles(int64_t rows, int64_t columns, int64_t depth);

// A way to multiply panels. Each step of the depth takes a *word* of `a` and one for each column of `b`. A word is as
// wide as a `real`, and holds `group` elements that follow each other along the depth.
typedef struct {
    const char *name;
    DType stored, sums; // the source's type in memory, and that of `c`
    int group;
    double cost; // a factor on `cycles`
    void (*run)(const Gemm *gemm);
    double (*cycles)(int64_t rows, int64_t columns, int64_t depth);
} Microkernel;

static const Microkernel real_microkernel = {"direct",  REAL_DTYPE, REAL_DTYPE, .group = 1,
                                             .cost = 1, gemm_panel, gemm_cycles};

static inline bool is_narrow(const Microkernel *microkernel) { return REAL_BITS == 32 && microkernel->group > 1; }

// The bytes of an element in a word. Bytes may have been widened on their way there.
static inline int packed_size(const Microkernel *microkernel) { return (int)sizeof(real) / microkernel->group; }

// Holds a value in the vector register with that number. In an unrolled loop, GCC would move sums about and spill them.
ALWAYS_INLINE vec pinned(vec value, int64_t number) {
#if (defined(__AVX2__) || defined(__aarch64__)) && !defined(__clang__)
    // clang-format off
#ifdef __aarch64__
#define PIN(n) if (number == (n)) { register vec held __asm__("v" #n) = value; __asm__ volatile("" : "+w"(held)); return held; }
#else
#define PIN(n) if (number == (n)) { register vec held __asm__("xmm" #n) = value; __asm__ volatile("" : "+v"(held)); return held; }
#endif
    PIN(0) PIN(1) PIN(2) PIN(3) PIN(4) PIN(5) PIN(6) PIN(7) PIN(8) PIN(9) PIN(10) PIN(11) PIN(12) PIN(13) PIN(14) PIN(15)
#if VEC_REGISTERS == 32
    PIN(16) PIN(17) PIN(18) PIN(19) PIN(20) PIN(21) PIN(22) PIN(23) PIN(24) PIN(25) PIN(26) PIN(27) PIN(28) PIN(29) PIN(30) PIN(31)
#endif
#undef PIN
    // clang-format on
#endif
                (void) number;
    return value;
}

// The height of the register tile for a panel of `vectors`: the best row counts are its multiples.
ALWAYS_INLINE int gemm_height(int vectors) {
    const int fitting = (VEC_REGISTERS - 1 - vectors) / vectors;
    return MIN(fitting, GEMM_MAX_HEIGHT);
}

// Each register tile, as TILE(height, vectors).
// clang-format off
#define UP_TO_4(TILE, vectors) TILE(1, vectors) TILE(2, vectors) TILE(3, vectors) TILE(4, vectors)
#define UP_TO_6(TILE, vectors) UP_TO_4(TILE, vectors) TILE(5, vectors) TILE(6, vectors)
#define UP_TO_8(TILE, vectors) UP_TO_6(TILE, vectors) TILE(7, vectors) TILE(8, vectors)
#if VEC_REGISTERS == 32
#define GEMM_TILES(TILE) UP_TO_8(TILE, 1) UP_TO_8(TILE, 2) UP_TO_8(TILE, 3) UP_TO_6(TILE, 4)
#else
#define GEMM_TILES(TILE) UP_TO_8(TILE, 1) UP_TO_6(TILE, 2) UP_TO_4(TILE, 3)
#endif
// clang-format on

// A packed matrix is a run of panels, each (depth, width) and row-major, so the one that starts at column j lies at
// j * depth. All are this wide but the last, which holds the rest, padded with zeros to whole vectors.
static inline int64_t gemm_panel_width(int64_t columns) {
    const int64_t vectors = divide_up(columns, LANES);
    if (VEC_REGISTERS == 16 && vectors % 2 == 0)
        return 2 * (int64_t)LANES;
    return divide_up(vectors, divide_up(vectors, GEMM_MAX_VECTORS)) * LANES;
}

// For a copy of short runs that lie `stride` apart: fetches one some way ahead. A core foresees little across pages.
enum { RUNS_AHEAD = 16 };
ALWAYS_INLINE void fetch_later_run(const real *run, int64_t count, int64_t stride) {
    enum { FORESEEN_BYTES = 512, LINE = CACHE_LINE / sizeof(real) };
    if (stride * (int64_t)sizeof(real) > FORESEEN_BYTES && count * (int64_t)sizeof(real) <= 2 * (int64_t)FORESEEN_BYTES)
        for (int64_t i = 0; i < count; i += LINE)
            __builtin_prefetch(run + RUNS_AHEAD * stride + i, 0, 2);
}

// Reads element (k, j) at from[k * depth_stride + j * column_stride], and is fast where either stride is 1.
// A panel's rows are `columns` long, rounded up to whole vectors.
void gemm_pack_panel(real *panel, const real *from, int64_t depth, int64_t columns, int64_t depth_stride,
                     int64_t column_stride);
// The same from bf16 or f16, for f32 only.
void gemm_pack_halves(real *panel, const uint16_t *from, DType dtype, int64_t depth, int64_t columns,
                      int64_t depth_stride, int64_t column_stride);

// to[j * to_stride + i] = from[i * from_stride + j], for i below `rows` and j below `columns`.
void transpose_block(real *to, int64_t to_stride, const real *from, int64_t from_stride, int64_t rows, int64_t columns);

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
