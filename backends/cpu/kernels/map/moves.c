// Copies of blocks between any strides. Elements move as bits, so integers of the same size come here too.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/map/elements.h"
#include "backends/cpu/kernels/map/map.h"
#include "backends/cpu/kernels/shuffles.h"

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
        else
            move_each(to, block.to.column_step, from, block.from.column_step, block.columns, size);
    }
}

#define FOR_ROWS(block, to, from)                                                                                      \
    char *to = (block).to.at;                                                                                          \
    const char *from = (block).from.at;                                                                                \
    for (int64_t left_ = (block).rows; left_ > 0; left_--, to += (block).to.row_step, from += (block).from.row_step)

ALWAYS_INLINE void copy_rows(Block block, int size) {
    const int64_t bytes = block.columns * size, whole = bytes / VEC_BYTES * VEC_BYTES;
    const int full = VEC_BYTES / size, rest = (int)(bytes - whole) / size;
    FOR_ROWS(block, to, from) {
        for (int64_t i = 0; i < whole; i += VEC_BYTES)
            store_packed(to + i, load_packed(from + i, full, size), full, size);
        if (rest)
            store_packed(to + whole, load_packed(from + whole, rest, size), rest, size);
    }
}

ALWAYS_INLINE void fill_rows(Block block, int size) {
    const int64_t bytes = block.columns * size, whole = bytes / VEC_BYTES * VEC_BYTES;
    const int full = VEC_BYTES / size, rest = (int)(bytes - whole) / size;
    FOR_ROWS(block, to, from) {
        real_bits bits;
        UNROLLED for (int at = 0; at < SIZE; at += size) memcpy((char *)&bits + at, from, (size_t)size);
        const vec value = (vec)(bits + (vec_mask){0});
        for (int64_t i = 0; i < whole; i += VEC_BYTES)
            store_packed(to + i, value, full, size);
        if (rest)
            store_packed(to + whole, value, rest, size);
    }
}

// Up to a vector's bytes of each of LANES columns. A lane carries several rows through the transposition.
ALWAYS_INLINE void transpose_packed(Span to, Span from, int rows, int columns, int size) {
    vec square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++, from.at += from.column_step) square[i] =
        i < columns ? load_packed(from.at, rows, size) : (vec){0};
    transpose_square(square);
    const int most_rows = VEC_BYTES / size;
    UNROLLED for (int row = 0; row < most_rows; row++, to.at += to.row_step) {
        const vec_bits lanes = (vec_bits)square[row * size / SIZE] >> (row * size % SIZE * 8);
        if (row < rows)
            store_packed(to.at, pack_elements((vec)lanes, size), columns, size);
    }
}

ALWAYS_INLINE void transpose_narrow(Block block, int size) {
    const int full = VEC_BYTES / size;
    for (int64_t column = 0; column < block.columns; column += LANES)
        for (int64_t row = 0; row < block.rows; row += full) {
            const Span to = span_from(block.to, row, column), from = span_from(block.from, row, column);
            if (row + full <= block.rows && column + LANES <= block.columns)
                transpose_packed(to, from, full, LANES, size);
            else
                transpose_packed(to, from, (int)MIN(block.rows - row, full), (int)MIN(block.columns - column, LANES),
                                 size);
        }
}

// Lane i of the result is element positions[i] of `count` vectors laid end to end.
ALWAYS_INLINE vec pick(const vec *vectors, int count, vec_mask positions) {
    vec picked = vec_permute(vectors[0], positions);
    UNROLLED for (int i = 1; i < count; i++) picked =
        vec_select(positions >= i * LANES, vec_permute(vectors[i], positions), picked);
    return picked;
}

// A vector's worth of every `stride`th element, to `to`. No load goes past the last of them.
ALWAYS_INLINE void thin_vector(char *to, const char *from, int stride, int size) {
    const vec_mask positions = lane_numbers() * stride;
#if defined(__AVX512F__) && REAL_BITS == 32
    if (size == 2 && stride > 2) { // two loads hold them all
        const int second = (LANES - 1) * stride + 1 - 2 * LANES;
        const vec_mask places = positions + ((positions >= 2 * LANES) & (2 * LANES - second));
        const __m512i picked =
            _mm512_permutex2var_epi16(_mm512_loadu_si512(from), (__m512i)pack_elements((vec)places, size),
                                      _mm512_loadu_si512(from + (int64_t)second * size));
        store_packed(to, (vec)picked, LANES, size);
        return;
    }
#endif
    vec vectors[FEW];
    UNROLLED for (int j = 0; j < stride - 1; j++) vectors[j] = load_elements(from + j * LANES * size, size);
    vectors[stride - 1] = load_elements(from + (stride - 1) * (LANES - 1) * size, size);
    const vec_mask is_in_last = positions >= (stride - 1) * LANES;
    store_elements(to, pick(vectors, stride, positions + (is_in_last & (stride - 1))), size);
}

// From every `stride`th element to dense rows.
ALWAYS_INLINE void thin_rows(Block block, int stride, int size) {
    const int64_t step = (int64_t)stride * size;
    FOR_ROWS(block, to, from) {
        int64_t i = 0;
        for (; i + LANES <= block.columns; i += LANES)
            thin_vector(to + i * size, from + i * step, stride, size);
        move_each(to + i * size, size, from + i * step, step, block.columns - i, (size_t)size);
    }
}

// From `count` dense columns to one dense run of short rows.
ALWAYS_INLINE void interleave(Block block, int count, int size) {
    const int64_t bytes = (int64_t)LANES * size;
    vec_mask positions[FEW];
    UNROLLED for (int j = 0; j < count; j++) {
        const vec_mask places = lane_numbers() + j * LANES;
        positions[j] = places % count * LANES + places / count;
    }
    for (; block.rows >= LANES; block.rows -= LANES, block.to.at += count * bytes, block.from.at += bytes) {
        vec vectors[FEW];
        UNROLLED for (int j = 0; j < count; j++) vectors[j] = load_elements(span_from(block.from, 0, j).at, size);
        UNROLLED for (int j = 0; j < count; j++)
            store_elements(block.to.at + j * bytes, pick(vectors, count, positions[j]), size);
    }
    move_plainly(block, (size_t)size);
}

// From one dense column to one dense run of rows that are shorter than a vector.
ALWAYS_INLINE void repeat_elements(Block block, int size) {
    const int count = (int)block.columns;
    const int64_t bytes = (int64_t)LANES * size;
    vec_mask positions[LANES];
    for (int j = 0; j < count; j++) // the reciprocal is exact enough for numbers this small
        positions[j] = (lane_numbers() + j * LANES) * ((1 << 16) / count + 1) >> 16;
    for (; block.rows >= LANES; block.rows -= LANES, block.from.at += bytes) {
        const vec values = load_elements(block.from.at, size);
        for (int j = 0; j < count; j++, block.to.at += bytes)
            store_elements(block.to.at, vec_permute(values, positions[j]), size);
    }
    fill_rows(block, size);
}

#ifdef __AVX512F__
// From dense rows to every `stride`th element.
ALWAYS_INLINE void spread_rows(Block block, int stride, int size) {
    const int64_t step = (int64_t)stride * size;
    FOR_ROWS(block, to, from) {
        int64_t i = 0;
        for (; i + LANES <= block.columns; i += LANES) {
            const vec values = load_elements(from + i * size, size);
            UNROLLED for (int j = 0; j < stride; j++) {
                unsigned lanes = 0;
                UNROLLED for (int lane = 0; lane < LANES; lane++) lanes |= (unsigned)((j * LANES + lane) % stride == 0)
                                                                           << lane;
                store_some_elements(to + i * step + j * LANES * size,
                                    vec_permute(values, (lane_numbers() + j * LANES) / stride), lanes, size);
            }
        }
        move_each(to + i * step, step, from + i * size, size, block.columns - i, (size_t)size);
    }
}
#endif

// Such as one filter's taps by its channels. The processor foresees none of its accesses, so this fetches the memory
// that follows on both sides, where the next such block is likely to lie.
static bool is_small_and_dense(Block block) {
    enum { MOST_BYTES = 64 << 10 };
    return block.to.row_step == block.columns * SIZE && block.from.column_step == block.rows * SIZE &&
           block.rows * block.columns * SIZE <= MOST_BYTES;
}

static void transpose_fetching(Block block) {
    enum { PIECE = LANES };
    const bool is_high = block.rows > block.columns;
    const int64_t length = MAX(block.rows, block.columns), line_bytes = MIN(block.rows, block.columns) * SIZE;
    for (int64_t first = 0, fetched = length * line_bytes; first < length; first += PIECE) {
        const int64_t count = MIN(PIECE, length - first), row = is_high ? first : 0, column = first - row;
        for (; fetched < (length + first + count) * line_bytes; fetched += CACHE_LINE) {
            __builtin_prefetch(block.from.at + fetched, 0, 2);
            __builtin_prefetch(block.to.at + fetched, 0, 2);
        }
        transpose_block((real *)span_from(block.to, row, column).at, block.columns,
                        (const real *)span_from(block.from, row, column).at, block.rows,
                        is_high ? block.columns : count, is_high ? count : block.rows);
    }
}

// Shuffles pay only where a vector has many lanes.
static bool is_few(int64_t count) { return LANES >= 2 * FEW && count >= 2 && count <= FEW; }
#define WITH_FEW(function, block, count, size)                                                                         \
    ((count) == 2 ? function(block, 2, size) : (count) == 3 ? function(block, 3, size) : function(block, 4, size))

ALWAYS_INLINE void move(Span to, Span from, int64_t rows, int64_t columns, int size) {
    const Block block = tidy((Block){to, from, rows, columns}, size);
    const int64_t to_stride = block.to.column_step / size, from_stride = block.from.column_step / size;
    const bool transposes = to_stride == 1 && block.from.row_step == size;
    const bool has_squares = transposes && block.rows > 2 && block.columns > 2;
    if (to_stride == 1 && from_stride == 1 && block.columns * size < LONG_RUN_BYTES)
        copy_rows(block, size);
    else if (transposes && from_stride == 0 && block.columns < LANES && block.to.row_step == block.columns * size)
        repeat_elements(block, size);
    else if (to_stride == 1 && from_stride == 0)
        fill_rows(block, size);
    else if (transposes && is_few(block.columns) && block.to.row_step == block.columns * size)
        WITH_FEW(interleave, block, block.columns, size);
    else if (to_stride == 1 && is_few(from_stride))
        WITH_FEW(thin_rows, block, from_stride, size);
    else if (has_squares && size == SIZE && is_small_and_dense(block))
        transpose_fetching(block);
    else if (has_squares && size == SIZE)
        transpose_block((real *)block.to.at, block.to.row_step / SIZE, (const real *)block.from.at, from_stride,
                        block.columns, block.rows);
    else if (has_squares)
        transpose_narrow(block, size);
#ifdef __AVX512F__
    else if (from_stride == 1 && is_few(to_stride))
        WITH_FEW(spread_rows, block, to_stride, size);
#endif
    else
        move_plainly(block, (size_t)size);
}

void move_reals(Span to, Span from, int64_t rows, int64_t columns) { move(to, from, rows, columns, SIZE); }

#if REAL_BITS == 32
void move_1_byte(Span to, Span from, int64_t rows, int64_t columns) { move(to, from, rows, columns, 1); }
void move_2_bytes(Span to, Span from, int64_t rows, int64_t columns) { move(to, from, rows, columns, 2); }
#endif
