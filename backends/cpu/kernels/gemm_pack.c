// Packing of panels, and transposition in registers.
#include "backends/cpu/kernels/gemm.h"

// Lane i of the first or second half of a and b, interleaved.
#define ZIP_2(i) (i), (i) + LANES
#define ZIP_4(i) ZIP_2(i), ZIP_2((i) + 1)
#define ZIP_8(i) ZIP_4(i), ZIP_4((i) + 2)
#define ZIP_16(i) ZIP_8(i), ZIP_8((i) + 4)
#if LANES == 16
#define ZIP ZIP_16
#elif LANES == 8
#define ZIP ZIP_8
#elif LANES == 4
#define ZIP ZIP_4
#else
#define ZIP ZIP_2
#endif

#ifdef __clang__
#define INTERLEAVE(a, b, first) __builtin_shufflevector(a, b, ZIP(first))
#else
#define INTERLEAVE(a, b, first) __builtin_shuffle(a, b, (vec_mask){ZIP(first)})
#endif

#if VEC_BYTES == 32 && REAL_BITS == 32
// AVX2 has no cheap interleave across its two halves.
ALWAYS_INLINE void transpose_square(vec *rows) {
    vec pairs[LANES], quads[LANES];
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < LANES; i += 2) {
        const int first = i / 4 * 4 + i / 2 % 2;
        quads[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}
#else
ALWAYS_INLINE void transpose_square(vec *rows) {
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        vec zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            zipped[i] = INTERLEAVE(rows[i / 2], rows[(i + LANES) / 2], 0);
            zipped[i + 1] = INTERLEAVE(rows[i / 2], rows[(i + LANES) / 2], LANES / 2);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}
#endif

// Writes `written` values to each row of `to`: those past `rows` are zeros.
static void transpose_edge(real *to, int64_t to_stride, const real *from, int64_t from_stride, int rows, int columns,
                           int written) {
    vec square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        square[i] = i < rows ? vec_load_first(from + i * from_stride, columns) : (vec){0};
    }
    transpose_square(square);
    UNROLLED for (int j = 0; j < LANES; j++) {
        if (j < columns)
            vec_store_first(to + j * to_stride, square[j], written);
    }
}

static void transpose(real *to, int64_t to_stride, const real *from, int64_t from_stride, int64_t rows, int64_t columns,
                      bool padded) {
    for (int64_t row = 0; row < rows; row += LANES) {
        const int height = (int)MIN(LANES, rows - row);
        int64_t column = 0;
        for (; height == LANES && column + LANES <= columns; column += LANES) {
            vec square[LANES];
            const real *source = from + row * from_stride + column;
            UNROLLED for (int i = 0; i < LANES; i++, source += from_stride) square[i] = vec_load(source);
            transpose_square(square);
            real *target = to + column * to_stride + row;
            UNROLLED for (int j = 0; j < LANES; j++, target += to_stride) vec_store(target, square[j]);
        }
        for (; column < columns; column += LANES)
            transpose_edge(to + column * to_stride + row, to_stride, from + row * from_stride + column, from_stride,
                           height, (int)MIN(LANES, columns - column), padded ? LANES : height);
    }
}

void transpose_block(real *to, int64_t to_stride, const real *from, int64_t from_stride, int64_t rows,
                     int64_t columns) {
    transpose(to, to_stride, from, from_stride, rows, columns, false);
}

void gemm_pack_panel(real *panel, const real *from, int64_t depth, int64_t columns, int64_t depth_stride,
                     int64_t column_stride) {
    const int64_t width = round_up(columns, LANES), whole = columns / LANES * LANES;
    if (column_stride == 1) {
        for (int64_t k = 0; k < depth; k++, panel += width, from += depth_stride) {
            for (int64_t j = 0; j < whole; j += LANES)
                vec_store(panel + j, vec_load(from + j));
            if (whole < columns)
                vec_store(panel + whole, vec_load_first(from + whole, (int)(columns - whole)));
        }
    } else if (depth_stride == 1) {
        transpose(panel, width, from, column_stride, columns, depth, true);
    } else {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < width; j++)
                panel[k * width + j] = j < columns ? from[k * depth_stride + j * column_stride] : 0;
    }
}

void gemm_pack(real *packed, const real *from, int64_t depth, int64_t columns, int64_t depth_stride,
               int64_t column_stride) {
    const int64_t width = gemm_panel_width(columns);
    for (int64_t column = 0; column < columns; column += width)
        gemm_pack_panel(packed + column * depth, from + column * column_stride, depth, MIN(width, columns - column),
                        depth_stride, column_stride);
}
