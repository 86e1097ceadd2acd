#include "backends/cpu/kernels/winograd/products.h"

#include <math.h>

#include "backends/cpu/kernels/gemm.h"

// Steps of the depth between two bursts of fetches.
enum { STRETCH = VEC_BYTES == 64 ? 16 : 32 };

void fetch_bytes(Fetch *fetch, const char *at, int64_t rows, int64_t length, int64_t stride) {
    struct Pieces pieces = {at, length, stride, rows};
    if (length == stride)
        pieces = (struct Pieces){pieces.at, pieces.bytes * rows, 0, 1};
    for (int i = fetch->count - 1; i >= MAX(0, fetch->count - MAX_POINTS) && pieces.count == 1; i--) {
        const struct Pieces *earlier = &fetch->pieces[i];
        const int64_t shared = (intptr_t)earlier->at + earlier->bytes - (intptr_t)pieces.at;
        if (earlier->count == 1 && shared > 0 && shared <= earlier->bytes) {
            pieces.at += shared;
            pieces.bytes -= shared;
        }
    }
    if (pieces.bytes <= 0 || pieces.count <= 0 || fetch->count == MAX_FETCHES)
        return;
    fetch->pieces[fetch->count++] = pieces;
    fetch->lines += pieces.count * divide_up(pieces.bytes, CACHE_LINE);
}

typedef struct {
    const struct Pieces *next, *end;
    struct Pieces current;
    int64_t offset;
    int64_t burst; // in bytes
} Cursor;

ALWAYS_INLINE void fetch_burst(Cursor *cursor) {
    for (int64_t left = cursor->burst; left > 0;) {
        if (cursor->offset >= cursor->current.bytes) {
            cursor->offset = 0;
            cursor->current.at += cursor->current.stride;
            if (--cursor->current.count <= 0 && cursor->next == cursor->end) {
                cursor->burst = 0;
                return;
            }
            if (cursor->current.count <= 0)
                cursor->current = *cursor->next++;
        }
        const int64_t bytes = MIN(left, cursor->current.bytes - cursor->offset);
        for (int64_t i = 0; i < bytes; i += CACHE_LINE)
            __builtin_prefetch(cursor->current.at + cursor->offset + i, 0, 2);
        cursor->offset += bytes;
        left -= bytes;
    }
}

void fetch_now(const Fetch *fetch) {
    fetch_burst(&(Cursor){fetch->pieces, fetch->pieces + fetch->count, .burst = INT64_MAX});
}

// Register tiles of one height, down one panel.
typedef struct {
    const real *a, *b;
    real *c;
    int64_t a_row, a_step, b_step, c_row, depth;
    bool accumulate;
    const char *ahead;
    int64_t ahead_step; // in bytes, for each step of the depth
    Cursor cursor;
} Panel;

typedef vec Sums[GEMM_MAX_HEIGHT][GEMM_MAX_VECTORS];

// Constant once inlined. In `a`, the rows are adjacent if it is transposed, and else the steps are.
typedef struct {
    int height, vectors;
    bool transposed;
} TileShape;

// Where a register tile has got to along the depth.
typedef struct {
    const real *rows[GEMM_MAX_HEIGHT], *a, *b;
    int64_t offset, a_step, b_step;
} Walk;

ALWAYS_INLINE void take_steps(TileShape shape, int count, Sums sums, Walk *walk) {
    EACH(step, count) {
        vec row[GEMM_MAX_VECTORS];
        EACH(j, shape.vectors) row[j] = pinned(vec_load(walk->b + j * LANES), VEC_REGISTERS - 2 - j);
        EACH(i, shape.height) {
            const real value = shape.transposed ? walk->a[i] : walk->rows[i][walk->offset + step];
            const vec factor = pinned(vec_splat(value), VEC_REGISTERS - 1);
            EACH(j, shape.vectors) sums[i][j] = pinned(sums[i][j] + factor * row[j], i * shape.vectors + j);
        }
        ADVANCE(walk->b, walk->b_step);
        if (shape.transposed)
            ADVANCE(walk->a, walk->a_step);
    }
    walk->offset += count;
}

ALWAYS_INLINE void multiply_tile(TileShape shape, Panel *panel, Sums sums) {
    // Tall tiles come several to a panel, so that each has less to fetch.
    const int fetches = VEC_BYTES < 64 && shape.height > 4 ? GEMM_UNROLL / 2 : GEMM_UNROLL;
    const int64_t ahead_step = MIN(CACHE_LINE, panel->ahead_step * GEMM_UNROLL / fetches);
    const char *ahead = panel->ahead;
    Walk walk = {.a = panel->a, .b = panel->b, .a_step = panel->a_step, .b_step = panel->b_step};
    EACH(i, shape.height) walk.rows[i] = panel->a + i * panel->a_row;
    while (walk.offset + GEMM_UNROLL <= panel->depth) {
        fetch_burst(&panel->cursor);
        const int64_t end = MIN(panel->depth & -GEMM_UNROLL, walk.offset + STRETCH);
        do {
            EACH(i, fetches) {
                __builtin_prefetch(ahead, 0, 2);
                ADVANCE(ahead, ahead_step);
            }
            take_steps(shape, GEMM_UNROLL, sums, &walk);
        } while (walk.offset != end);
    }
    panel->ahead = ahead;
    while (walk.offset < panel->depth)
        take_steps(shape, 1, sums, &walk);
}

ALWAYS_INLINE void multiply_tiles(TileShape shape, Panel *panel, int64_t count) {
    const int height = shape.height, vectors = shape.vectors;
    for (; count > 0; count--, panel->a += height * panel->a_row, panel->c += height * panel->c_row) {
        Sums sums;
        EACH(i, height) EACH(j, vectors) sums[i][j] = (vec){0};
        multiply_tile(shape, panel, sums);
        real *c = panel->c;
        const int64_t c_row = panel->c_row;
        const bool accumulate = panel->accumulate;
        if (accumulate)
            EACH(i, height) EACH(j, vectors) sums[i][j] += vec_load(c + i * c_row + j * LANES);
        EACH(i, height) EACH(j, vectors) vec_store(c + i * c_row + j * LANES, sums[i][j]);
    }
}

typedef void (*PointsKernel)(Panel *panel, int64_t count);

// clang-format off
#define DEFINE(height, vectors) \
    static void points_##height##x##vectors(Panel *panel, int64_t count) { \
        if (panel->a_row == 1) \
            multiply_tiles((TileShape){height, vectors, true}, panel, count); \
        else \
            multiply_tiles((TileShape){height, vectors, false}, panel, count); \
    }
GEMM_TILES(DEFINE)

#define ENTRY(height, vectors) [vectors][height] = points_##height##x##vectors,
static const PointsKernel microkernels[GEMM_MAX_VECTORS + 1][GEMM_MAX_HEIGHT + 1] = {GEMM_TILES(ENTRY)};
// clang-format on

// The columns are dealt into panels, of which the first `wide` have one vector more than `vectors`.
typedef struct {
    int64_t count, vectors, wide;
} Panels;

static Panels panels_of(int64_t columns) {
    const int64_t vectors = divide_up(columns, LANES), count = divide_up(vectors * LANES, gemm_panel_width(columns));
    return (Panels){count, vectors / count, vectors % count};
}

// A panel's rows go in tiles of nearly equal height, because a short one cannot hide latency.
typedef struct {
    PointsKernel tall_kernel, kernel;
    int64_t tall, others;
} Heights;

static Heights heights_of(int64_t rows, int64_t vectors) {
    const int64_t parts = divide_up(rows, gemm_height((int)vectors)), height = rows / parts, tall = rows % parts;
    return (Heights){microkernels[vectors][height + (tall > 0)], microkernels[vectors][height], tall, parts - tall};
}

// How one kind of point is multiplied.
typedef struct {
    int64_t a, b, c, depth; // the offsets skip the tiles that do not need the point
    Heights heights[2];     // by whether the panel is wide
    int64_t register_tiles, ahead_step;
} Split;

static Split split_of(const Products *products, Range tiles, Panels panels) {
    const int64_t count = tiles.end - tiles.first, rows = products->sums_tiles ? products->a_columns : count;
    Split split = {tiles.first * products->a.row_stride, .depth = products->sums_tiles ? count : products->a_columns};
    *(products->sums_tiles ? &split.b : &split.c) =
        tiles.first * (products->sums_tiles ? products->b : products->c).row_stride;
    for (int wide = 0; rows && wide <= (panels.wide > 0); wide++) {
        const Heights heights = split.heights[wide] = heights_of(rows, panels.vectors + wide);
        split.register_tiles += (wide ? panels.wide : panels.count - panels.wide) * (heights.tall + heights.others);
    }
    const int64_t steps = MAX(1, split.register_tiles * split.depth);
    split.ahead_step = MIN(CACHE_LINE, divide_up(products->ahead_step * (int64_t)sizeof(real), steps));
    return split;
}

ALWAYS_INLINE void multiply_point(const Products *products, int64_t point, const Split *split, Panels panels,
                                  Panel *panel) {
    const real *a = products->a.data + point * products->a.point_stride + split->a;
    const real *b = products->b.data + point * products->b.point_stride + split->b;
    real *c = products->c.data + point * products->c.point_stride + split->c;
    panel->depth = split->depth;
    panel->ahead = (const char *)(products->ahead + point * products->ahead_step);
    panel->ahead_step = split->ahead_step;
    for (int64_t i = 0, column = 0; i < panels.count; column += (panels.vectors + (i++ < panels.wide)) * LANES) {
        const Heights *heights = &split->heights[i < panels.wide];
        panel->a = a;
        panel->b = b + column;
        panel->c = c + column;
        if (heights->tall)
            heights->tall_kernel(panel, heights->tall);
        heights->kernel(panel, heights->others);
    }
}

void multiply_points(const Products *products) {
    const Panels panels = panels_of(products->b_columns);
    const int *points = products->points;
    Split splits[2][2];
    for (int i = 0; i < 4; i++)
        splits[i / 2][i % 2] = split_of(products, products->order->needed[i / 2][i % 2], panels);
    const int64_t bursts = splits[0][0].register_tiles * divide_up(splits[0][0].depth, STRETCH) * points[DEPTH] *
                           points[HEIGHT] * points[WIDTH];
    const Fetch *fetch = products->fetch;
    Panel panel = {.a_row = products->sums_tiles ? 1 : products->a.row_stride,
                   .a_step = products->sums_tiles ? products->a.row_stride : 1,
                   .b_step = products->b.row_stride,
                   .c_row = products->c.row_stride,
                   .accumulate = products->accumulate,
                   .cursor = {fetch->pieces, fetch->pieces + fetch->count,
                              .burst = divide_up(fetch->lines + fetch->lines / 8, bursts) * CACHE_LINE}};
    int64_t point = 0;
    for (int d = 0; d < points[DEPTH]; d++)
        for (int h = 1; h <= points[HEIGHT]; h++)
            for (int w = 1; w <= points[WIDTH]; w++, point++) {
                const Split *split = &splits[h == points[HEIGHT]][w == points[WIDTH]];
                if (split->register_tiles)
                    multiply_point(products, point, split, panels, &panel);
            }
}

double product_cycles(double rows, int64_t columns, double depth) {
    enum { FMA_LATENCY = 4, TILE_CYCLES = 12, PANEL_CYCLES = 15 };
    const Panels panels = panels_of(columns);
    double cycles = 0;
    for (int wide = 0; wide <= (panels.wide > 0); wide++) {
        const double count = (double)(wide ? panels.wide : panels.count - panels.wide);
        const double vectors = (double)(panels.vectors + wide);
        const double tiles = ceil(rows / gemm_height((int)vectors)), height = rows / tiles;
        const double step = MAX(FMA_LATENCY, MAX(height * vectors, height + vectors + 1) / 2);
        cycles += count * (PANEL_CYCLES + tiles * (TILE_CYCLES + depth * step));
    }
    return cycles;
}
