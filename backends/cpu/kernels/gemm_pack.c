// Packing of panels, and transposition in registers.
#include "backends/cpu/kernels/conversions.h"
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/shuffles.h"

// `dtype` is constant once inlined, in this whole file.
ALWAYS_INLINE const char *element_at(const void *from, int64_t offset, DType dtype) {
    return (const char *)from + offset * dtype_size(dtype);
}

ALWAYS_INLINE vec load_reals(const void *from, int64_t offset, int count, DType dtype) {
    return load_as(REAL_DTYPE, element_at(from, offset, dtype), count, dtype);
}

// Writes `written` values to each row of `to`: those past `rows` are zeros.
ALWAYS_INLINE void transpose_edge(real *to, int64_t to_stride, const void *from, int64_t from_stride, int rows,
                                  int columns, int written, DType dtype) {
    vec square[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) {
        square[i] = i < rows ? load_reals(from, i * from_stride, columns, dtype) : (vec){0};
    }
    transpose_square(square);
    UNROLLED for (int j = 0; j < LANES; j++) {
        if (j < columns)
            vec_store_first(to + j * to_stride, square[j], written);
    }
}

ALWAYS_INLINE void transpose(real *to, int64_t to_stride, const void *from, int64_t from_stride, int64_t rows,
                             int64_t columns, bool padded, DType dtype) {
    for (int64_t row = 0; row < rows; row += LANES) {
        const int height = (int)MIN(LANES, rows - row);
        int64_t column = 0;
        for (; height == LANES && column + LANES <= columns; column += LANES) {
            vec square[LANES];
            const char *source = element_at(from, row * from_stride + column, dtype);
            UNROLLED for (int i = 0; i < LANES; i++, source = element_at(source, from_stride, dtype)) square[i] =
                load_reals(source, 0, LANES, dtype);
            transpose_square(square);
            real *target = to + column * to_stride + row;
            UNROLLED for (int j = 0; j < LANES; j++, target += to_stride) vec_store(target, square[j]);
        }
        for (; column < columns; column += LANES)
            transpose_edge(to + column * to_stride + row, to_stride,
                           element_at(from, row * from_stride + column, dtype), from_stride, height,
                           (int)MIN(LANES, columns - column), padded ? LANES : height, dtype);
    }
}

void transpose_block(real *to, int64_t to_stride, const real *from, int64_t from_stride, int64_t rows,
                     int64_t columns) {
    transpose(to, to_stride, from, from_stride, rows, columns, false, REAL_DTYPE);
}

ALWAYS_INLINE void pack_panel(real *panel, const void *from, int64_t depth, int64_t columns, int64_t depth_stride,
                              int64_t column_stride, DType dtype) {
    const int64_t width = round_up(columns, LANES), whole = columns / LANES * LANES;
    const int64_t in_real = (int64_t)sizeof(real) / dtype_size(dtype);
    if (column_stride == 1) {
        for (int64_t k = 0; k < depth; k++, panel += width, from = element_at(from, depth_stride, dtype)) {
            if (k + RUNS_AHEAD < depth)
                fetch_later_run(from, divide_up(columns, in_real), depth_stride / in_real);
            for (int64_t j = 0; j < whole; j += LANES)
                vec_store(panel + j, load_reals(from, j, LANES, dtype));
            if (whole < columns)
                vec_store(panel + whole, load_reals(from, whole, (int)(columns - whole), dtype));
        }
    } else if (depth_stride == 1) {
        transpose(panel, width, from, column_stride, columns, depth, true, dtype);
    } else {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < width; j++)
                panel[k * width + j] =
                    j < columns ? (real)load_float(from, dtype, k * depth_stride + j * column_stride) : 0;
    }
}

void gemm_pack_panel(real *panel, const real *from, int64_t depth, int64_t columns, int64_t depth_stride,
                     int64_t column_stride) {
    pack_panel(panel, from, depth, columns, depth_stride, column_stride, REAL_DTYPE);
}

#if REAL_BITS == 32
void gemm_pack_halves(real *panel, const uint16_t *from, DType dtype, int64_t depth, int64_t columns,
                      int64_t depth_stride, int64_t column_stride) {
    if (dtype == BK_BF16)
        pack_panel(panel, from, depth, columns, depth_stride, column_stride, BK_BF16);
    else
        pack_panel(panel, from, depth, columns, depth_stride, column_stride, BK_F16);
}
#endif
