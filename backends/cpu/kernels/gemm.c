// The microkernels: one function for each shape of register tile, all from one body.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/gemm_prefetch.h"

typedef vec Sums[GEMM_MAX_HEIGHT][GEMM_MAX_VECTORS];

// Constant once inlined, but for `tail`: the lanes in use in the last vector.
typedef struct {
    int height, vectors, tail;
} TileShape;

// Where a tile's rows start. A stride becomes a table of one tile with a moving base, so that no tile has to branch.
typedef struct {
    int64_t base, base_step;
    const int64_t *table;
    int64_t table_step;
} Rows;

// Keeps the compiler from spreading a sum over every row, for which it has too few registers.
ALWAYS_INLINE void *opaque(const void *address) {
    void *same;
    __asm__("" : "=r"(same) : "0"(address));
    return same;
}

ALWAYS_INLINE Rows rows_from(Offsets offsets, int64_t row, int height, int64_t *spare) {
    if (offsets.table)
        return (Rows){0, 0, offsets.table + row, height};
    UNROLLED for (int i = 0; i < height; i++) spare[i] = i * offsets.stride;
    return (Rows){row * offsets.stride, height * offsets.stride, spare, 0};
}

ALWAYS_INLINE void next_tile(Rows *rows) {
    rows->base += rows->base_step;
    rows->table += rows->table_step;
}

#define EACH_ROW(i) UNROLLED for (int i = 0; (i) < shape.height; (i)++)
#define EACH_VECTOR(j) UNROLLED for (int64_t j = 0; (j) < shape.vectors; (j)++)

// Masked moves are free only with AVX-512.
ALWAYS_INLINE bool is_whole(TileShape shape, int64_t j) {
    return j < shape.vectors - 1 || (VEC_BYTES < 64 && shape.tail == LANES);
}

ALWAYS_INLINE vec load_columns(TileShape shape, const real *row, int64_t j) {
    return is_whole(shape, j) ? vec_load(row + j * LANES) : vec_load_first(row + j * LANES, shape.tail);
}

ALWAYS_INLINE void store_columns(TileShape shape, real *row, int64_t j, vec value) {
    if (is_whole(shape, j))
        vec_store(row + j * LANES, value);
    else
        vec_store_first(row + j * LANES, value, shape.tail);
}

ALWAYS_INLINE void add_outer_product(TileShape shape, Sums sums, const real *const *a, int64_t offset, const real *b) {
    vec row[GEMM_MAX_VECTORS];
    EACH_VECTOR(j) row[j] = vec_load(b + j * LANES);
    EACH_ROW(i) {
        const vec factor = vec_splat(a[i][offset]);
        EACH_VECTOR(j) sums[i][j] += factor * row[j];
    }
}

ALWAYS_INLINE void multiply_tile(TileShape shape, Sums sums, const Gemm *gemm, const Rows *rows, Prefetch *prefetch) {
    const real *first = opaque(gemm->a + rows->base), *a[GEMM_MAX_HEIGHT], *b = gemm->b;
    EACH_ROW(i) {
        a[i] = first + rows->table[i];
        EACH_VECTOR(j) sums[i][j] = (vec){0};
    }
    const int64_t b_stride = gemm->b_stride;
    for (int64_t begin = 0; begin < gemm->depth;) {
        prefetch_some(prefetch);
        const int64_t count = MIN(prefetch->stretch, gemm->depth - begin);
        if (gemm->a_depth.table) {
            const int64_t *k = gemm->a_depth.table + begin, *end = k + count;
            do {
                add_outer_product(shape, sums, a, *k, b);
                b += b_stride;
            } while (++k != end);
        } else {
            const int64_t stride = gemm->a_depth.stride;
            int64_t offset = begin * stride, left = count;
            do {
                add_outer_product(shape, sums, a, offset, b);
                b += b_stride;
                offset += stride;
            } while (--left);
        }
        begin += count;
    }
}

ALWAYS_INLINE void add_rows(TileShape shape, Sums sums, const real *matrix, const int64_t *rows) {
    rows = opaque(rows);
    EACH_ROW(i) EACH_VECTOR(j) sums[i][j] += load_columns(shape, matrix + rows[i], j);
}

ALWAYS_INLINE void finish_tile(TileShape shape, Sums sums, const Gemm *gemm, const Rows *rows) {
    const GemmFinish *finish = &gemm->finish;
    real *c = opaque(gemm->c + rows->base);
    if (gemm->accumulate)
        add_rows(shape, sums, c, rows->table);
    if (finish->bias)
        EACH_VECTOR(j) {
            const vec bias = load_columns(shape, finish->bias, j);
            EACH_ROW(i) sums[i][j] += bias;
        }
    if (finish->addend)
        add_rows(shape, sums, opaque(finish->addend + rows->base), rows->table);
    if (finish->slope)
        EACH_VECTOR(j) {
            const vec slope = load_columns(shape, finish->slope, j);
            EACH_ROW(i) sums[i][j] = vec_select(sums[i][j] < 0, sums[i][j] * slope, sums[i][j]);
        }
    if (finish->clamp) {
        const vec low = vec_splat(finish->low), high = vec_splat(finish->high);
        EACH_ROW(i) EACH_VECTOR(j) sums[i][j] = vec_at_most(vec_at_least(sums[i][j], low), high);
    }
    EACH_ROW(i) {
        real *to = c + rows->table[i];
        EACH_VECTOR(j) store_columns(shape, to, j, sums[i][j]);
    }
}

ALWAYS_INLINE void run_tiles(int height, int vectors, const Gemm *gemm, int64_t row, int64_t end, Prefetch *prefetch) {
    const TileShape shape = {height, vectors, (int)gemm->columns - (vectors - 1) * LANES};
    int64_t spare[2][GEMM_MAX_HEIGHT];
    Rows a = rows_from(gemm->a_rows, row, height, spare[0]), c = rows_from(gemm->c_rows, row, height, spare[1]);
    for (; row < end; row += height, next_tile(&a), next_tile(&c)) {
        Sums sums;
        multiply_tile(shape, sums, gemm, &a, prefetch);
        finish_tile(shape, sums, gemm, &c);
    }
}

// clang-format off
#define UP_TO_4(TILE, vectors) TILE(1, vectors) TILE(2, vectors) TILE(3, vectors) TILE(4, vectors)
#define UP_TO_6(TILE, vectors) UP_TO_4(TILE, vectors) TILE(5, vectors) TILE(6, vectors)
#define UP_TO_8(TILE, vectors) UP_TO_6(TILE, vectors) TILE(7, vectors) TILE(8, vectors)
#if VEC_REGISTERS == 32
#define TILES(TILE) UP_TO_8(TILE, 1) UP_TO_8(TILE, 2) UP_TO_8(TILE, 3) UP_TO_6(TILE, 4)
#else
#define TILES(TILE) UP_TO_8(TILE, 1) UP_TO_6(TILE, 2) UP_TO_4(TILE, 3)
#endif

#define DEFINE(height, vectors) \
    static void tiles_##height##x##vectors(const Gemm *gemm, int64_t row, int64_t end, Prefetch *prefetch) { \
        run_tiles(height, vectors, gemm, row, end, prefetch); \
    }
TILES(DEFINE)

#define ENTRY(height, vectors) [vectors][height] = tiles_##height##x##vectors,
static void (*const microkernels[GEMM_MAX_VECTORS + 1][GEMM_MAX_HEIGHT + 1])(const Gemm *, int64_t, int64_t, Prefetch *) = {
    TILES(ENTRY)
};
// clang-format on

void gemm_panel(const Gemm *gemm) {
    if (gemm->rows <= 0)
        return;
    const int vectors = (int)divide_up(gemm->columns, LANES);
    const int64_t tiles = divide_up(gemm->rows, gemm_height(vectors));
    Prefetch prefetch;
    plan_prefetch(gemm, tiles, &prefetch);
    // Tiles of nearly equal height, because a short one cannot hide the latency of its sums.
    const int64_t height = gemm->rows / tiles, tall_rows = gemm->rows % tiles * (height + 1);
    if (tall_rows)
        microkernels[vectors][height + 1](gemm, 0, tall_rows, &prefetch);
    microkernels[vectors][height](gemm, tall_rows, gemm->rows, &prefetch);
}

static const real *skip(const real *values, int64_t count) { return values ? values + count : NULL; }

void gemm_packed(const Gemm *gemm) {
    const int64_t width = gemm_panel_width(gemm->columns);
    Gemm panel = *gemm;
    panel.upcoming_bytes = gemm->upcoming_bytes ? gemm->upcoming_bytes / divide_up(gemm->columns, width) : 0;
    for (int64_t column = 0; column < gemm->columns; column += width) {
        panel.columns = MIN(width, gemm->columns - column);
        panel.b = gemm->b + column * gemm->depth;
        panel.b_stride = round_up(panel.columns, LANES);
        panel.c = gemm->c + column;
        panel.finish.bias = skip(gemm->finish.bias, column);
        panel.finish.addend = skip(gemm->finish.addend, column);
        panel.finish.slope = skip(gemm->finish.slope, column);
        gemm_panel(&panel);
        if (panel.upcoming_bytes)
            panel.upcoming = (const char *)panel.upcoming + panel.upcoming_bytes;
    }
}

static double panel_cycles(int64_t rows, int64_t columns, int64_t depth) {
    enum { FMA_LATENCY = 4, TILE_OVERHEAD = 16, CALL_OVERHEAD = 40 };
    const double vectors = (double)divide_up(columns, LANES);
    const double tiles = (double)divide_up(rows, gemm_height((int)vectors)), height = (double)rows / tiles;
    const double step = MAX(FMA_LATENCY, MAX(height * vectors, height + vectors + 1) / 2);
    return CALL_OVERHEAD + tiles * (step * (double)depth + height * vectors + TILE_OVERHEAD);
}

double gemm_cycles(int64_t rows, int64_t columns, int64_t depth) {
    if (rows <= 0 || columns <= 0)
        return 0;
    const int64_t width = gemm_panel_width(columns), whole = columns / width, rest = columns % width;
    return (double)whole * panel_cycles(rows, width, depth) + (rest ? panel_cycles(rows, rest, depth) : 0);
}
