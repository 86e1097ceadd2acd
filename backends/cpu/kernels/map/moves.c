// Copies of blocks between any strides. Elements move as bits, so integers of the same size come here too.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/map/map.h"

enum { SIZE = sizeof(real), FEW = 4, LONG_RUN_BYTES = 2048 };

typedef struct {
    Span to, from;
    int64_t rows, columns;
} Block;

static Span swapped(Span span) { return (Span){{span.at}, span.column_step, span.row_step}; }
static Block turned(Block block) { return (Block){swapped(block.to), swapped(block.from), block.columns, block.rows}; }

// The same copy, with the target's dense axis last and with rows joined where they continue each other.
static Block tidy(Block block, int64_t size) {
    if (block.columns == 1 || (block.rows > 1 && block.to.column_step != size && block.to.row_step == size &&
                               (block.rows > FEW || block.to.column_step == block.rows * size)))
        block = turned(block);
    if (block.to.row_step == block.columns * block.to.column_step &&
        block.from.row_step == block.columns * block.from.column_step) {
        block.columns *= block.rows;
        block.rows = 1;
    }
    return block;
}

ALWAYS_INLINE void move_each(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t count,
                             size_t size) {
    for (; count > 0; count--, to += to_step, from += from_step)
        memcpy(to, from, size);
}

ALWAYS_INLINE void move_plainly(Block block, size_t size) {
    if (block.columns <= FEW && block.rows > block.columns)
        block = turned(block);
    for (int64_t row = 0; row < block.rows; row++) {
        char *to = span_from(block.to, row, 0).at;
        const char *from = span_from(block.from, row, 0).at;
        if (block.to.column_step == (int64_t)size && block.from.column_step == (int64_t)size)
            memcpy(to, from, (size_t)block.columns * size);
        else if (block.to.column_step == 1 && block.from.column_step == 0)
            memset(to, *from, (size_t)block.columns);
        else
            move_each(to, block.to.column_step, from, block.from.column_step, block.columns, size);
    }
}

#if REAL_BITS == 64
void move_1_byte(Span to, Span from, int64_t rows, int64_t columns) {
    move_plainly(tidy((Block){to, from, rows, columns}, 1), 1);
}

void move_2_bytes(Span to, Span from, int64_t rows, int64_t columns) {
    move_plainly(tidy((Block){to, from, rows, columns}, 2), 2);
}
#endif

#define FOR_ROWS(block, to, from)                                                                                      \
    real *to = (real *)(block).to.at;                                                                                  \
    const real *from = (const real *)(block).from.at;                                                                  \
    for (int64_t left_ = (block).rows; left_ > 0;                                                                      \
         left_--, to += (block).to.row_step / SIZE, from += (block).from.row_step / SIZE)

static void copy_rows(Block block) {
    const int64_t whole = block.columns / LANES * LANES;
    FOR_ROWS(block, to, from) {
        for (int64_t i = 0; i < whole; i += LANES)
            vec_store(to + i, vec_load(from + i));
        if (whole < block.columns)
            vec_store_first(to + whole, vec_load_first(from + whole, (int)(block.columns - whole)),
                            (int)(block.columns - whole));
    }
}

static void fill_rows(Block block) {
    const int64_t whole = block.columns / LANES * LANES;
    FOR_ROWS(block, to, from) {
        real_bits bits;
        memcpy(&bits, from, SIZE);
        const vec value = (vec)(bits + (vec_mask){0});
        for (int64_t i = 0; i < whole; i += LANES)
            vec_store(to + i, value);
        if (whole < block.columns)
            vec_store_first(to + whole, value, (int)(block.columns - whole));
    }
}

// Lane i of the result is element positions[i] of `count` vectors laid end to end.
ALWAYS_INLINE vec pick(const vec *vectors, int count, vec_mask positions) {
    vec picked = vec_permute(vectors[0], positions);
    UNROLLED for (int i = 1; i < count; i++) picked =
        vec_select(positions >= i * LANES, vec_permute(vectors[i], positions), picked);
    return picked;
}

// From every `stride`th element to dense rows.
ALWAYS_INLINE void thin_rows(Block block, int stride) {
    const vec_mask positions = lane_numbers() * stride;
    FOR_ROWS(block, to, from) {
        int64_t i = 0;
        for (; i + LANES <= block.columns; i += LANES) {
            vec vectors[FEW];
            UNROLLED for (int j = 0; j < stride - 1; j++) vectors[j] = vec_load(from + i * stride + j * LANES);
            vectors[stride - 1] = vec_load_first(from + i * stride + (stride - 1) * LANES, LANES - stride + 1);
            vec_store(to + i, pick(vectors, stride, positions));
        }
        move_each((char *)(to + i), SIZE, (const char *)(from + i * stride), stride * SIZE, block.columns - i, SIZE);
    }
}

// From `count` dense columns to one dense run of short rows.
ALWAYS_INLINE void interleave(Block block, int count) {
    vec_mask positions[FEW];
    UNROLLED for (int j = 0; j < count; j++) {
        const vec_mask places = lane_numbers() + j * LANES;
        positions[j] = places % count * LANES + places / count;
    }
    for (; block.rows >= LANES; block.rows -= LANES, block.to.at += count * VEC_BYTES, block.from.at += VEC_BYTES) {
        vec vectors[FEW];
        UNROLLED for (int j = 0; j < count; j++) vectors[j] = vec_load((const real *)span_from(block.from, 0, j).at);
        UNROLLED for (int j = 0; j < count; j++)
            vec_store((real *)block.to.at + j * LANES, pick(vectors, count, positions[j]));
    }
    move_plainly(block, SIZE);
}

#ifdef __AVX512F__
// From dense rows to every `stride`th element.
ALWAYS_INLINE void spread_rows(Block block, int stride) {
    FOR_ROWS(block, to, from) {
        int64_t i = 0;
        for (; i + LANES <= block.columns; i += LANES) {
            const vec values = vec_load(from + i);
            UNROLLED for (int j = 0; j < stride; j++) {
                unsigned lanes = 0;
                UNROLLED for (int lane = 0; lane < LANES; lane++) lanes |= (unsigned)((j * LANES + lane) % stride == 0)
                                                                           << lane;
                INTRINSIC(_mm512_mask_storeu)
                (to + i * stride + j * LANES, lanes, vec_permute(values, (lane_numbers() + j * LANES) / stride));
            }
        }
        move_each((char *)(to + i * stride), stride * SIZE, (const char *)(from + i), SIZE, block.columns - i, SIZE);
    }
}
#endif

// Shuffles pay only where a vector has many lanes.
static bool is_few(int64_t count) { return LANES >= 2 * FEW && count >= 2 && count <= FEW; }
#define WITH_FEW(function, block, count)                                                                               \
    ((count) == 2 ? function(block, 2) : (count) == 3 ? function(block, 3) : function(block, 4))

void move_reals(Span to, Span from, int64_t rows, int64_t columns) {
    const Block block = tidy((Block){to, from, rows, columns}, SIZE);
    const int64_t to_stride = block.to.column_step / SIZE, from_stride = block.from.column_step / SIZE;
    const bool transposes = to_stride == 1 && block.from.row_step == SIZE;
    if (to_stride == 1 && from_stride == 1 && block.columns * SIZE < LONG_RUN_BYTES)
        copy_rows(block);
    else if (to_stride == 1 && from_stride == 0)
        fill_rows(block);
    else if (transposes && is_few(block.columns) && block.to.row_step == block.columns * SIZE)
        WITH_FEW(interleave, block, block.columns);
    else if (to_stride == 1 && is_few(from_stride))
        WITH_FEW(thin_rows, block, from_stride);
    else if (transposes && block.rows > 2 && block.columns > 2)
        transpose_block((real *)block.to.at, block.to.row_step / SIZE, (const real *)block.from.at, from_stride,
                        block.columns, block.rows);
#ifdef __AVX512F__
    else if (from_stride == 1 && is_few(to_stride))
        WITH_FEW(spread_rows, block, to_stride);
#endif
    else
        move_plainly(block, SIZE);
}
