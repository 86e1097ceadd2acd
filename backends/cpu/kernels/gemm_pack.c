// Packing of panels, and transposition in registers.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/shuffles.h"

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
            if (k + RUNS_AHEAD < depth)
                fetch_later_run(from, columns, depth_stride);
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
