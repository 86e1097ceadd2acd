#include "backends/cpu/kernels/attention/matrices.h"

#include "backends/cpu/kernels/conversions.h"

// ---- Converting and packing ----

ALWAYS_INLINE void convert_types(Matrix to, DType to_type, Matrix from, DType from_type, bool pads) {
    const int64_t to_size = dtype_size(to_type), from_size = dtype_size(from_type);
    const int64_t whole = from.columns / LANES * LANES;
    const int rest = (int)(from.columns - whole);
    for (int64_t row = 0; row < from.rows; row++) {
        const char *source = (const char *)from.data + row * from.stride * from_size;
        char *target = (char *)to.data + row * to.stride * to_size;
        for (int64_t j = 0; j < whole; j += LANES)
            store_elements(target + j * to_size, load_as(to_type, source + j * from_size, LANES, from_type),
                           (int)to_size);
        if (!rest)
            continue;
        const vec last = load_as(to_type, source + whole * from_size, rest, from_type);
        store_packed(target + whole * to_size, pack_elements(last, (int)to_size), pads ? LANES : rest, (int)to_size);
    }
}

void convert_matrix(Matrix to, Matrix from, bool pads) {
#define CASE(to_type, from_type)                                                                                       \
    if (to.dtype == (to_type) && from.dtype == (from_type))                                                            \
        convert_types(to, to_type, from, from_type, pads);
    CASE(REAL_DTYPE, REAL_DTYPE)
#if REAL_BITS == 32
    CASE(BK_BF16, BK_BF16)
    CASE(BK_F32, BK_BF16)
    CASE(BK_BF16, BK_F32)
    CASE(BK_F32, BK_F16)
    CASE(BK_F16, BK_F32)
#endif
}

void gather_matrix(Matrix to, Matrix from, int64_t step) {
    for (int64_t row = 0; row < from.rows; row++) {
        const void *source = rows_of(from, row, 1).data;
        real *target = rows_of(to, row, 1).data;
        for (int64_t j = 0; j < from.columns; j++)
            target[j] = from.dtype == REAL_DTYPE ? ((const real *)source)[j * step]
                                                 : (real)load_float(source, from.dtype, j * step);
    }
}

ALWAYS_INLINE void pack_pairs(real *to, int64_t stride, Matrix from, DType dtype) {
    const int64_t size = dtype_size(dtype);
    for (int64_t row = 0; row < from.rows; row += 2, to += stride)
        for (int64_t j = 0; j < from.columns; j += LANES) {
            const char *even = (const char *)from.data + (row * from.stride + j) * size;
            const int count = (int)MIN(LANES, from.columns - j);
            vec_bits words = (vec_bits)load_as(BK_BF16, even, count, dtype);
            if (row + 1 < from.rows)
                words |= (vec_bits)load_as(BK_BF16, even + from.stride * size, count, dtype) << 16;
            vec_store(to + j, (vec)words);
        }
}

void pack_steps(const Microkernel *microkernel, real *to, int64_t stride, Matrix from) {
    if (!is_narrow(microkernel))
        convert_matrix((Matrix){to, REAL_DTYPE, .stride = stride}, from, true);
    else if (from.dtype == BK_BF16)
        pack_pairs(to, stride, from, BK_BF16);
    else
        pack_pairs(to, stride, from, REAL_DTYPE);
}

Panels pack_panels(const Microkernel *microkernel, void *to, Matrix from) {
    const Panels panels = panels_at(microkernel, to, from.rows, from.columns);
    const int64_t width = gemm_panel_width(panels.columns);
    for (int64_t first = 0; first < panels.columns; first += width) {
        from.columns = MIN(width, panels.columns - first);
        pack_steps(microkernel, panels.data + first * panels.steps, round_up(from.columns, LANES), from);
        from.data = (char *)from.data + from.columns * dtype_size(from.dtype);
    }
    return panels;
}

Panels pack_transposed(const Microkernel *microkernel, void *to, Matrix from, real *spare) {
    const Panels panels = panels_at(microkernel, to, from.columns, from.rows);
    const int64_t width = gemm_panel_width(panels.columns), group = microkernel->group;
    for (int64_t first = 0; first < panels.columns; first += width) {
        const Matrix rows = rows_of(from, first, MIN(width, panels.columns - first));
        Matrix words = rows;
        if (rows.dtype != REAL_DTYPE) {
            words = (Matrix){spare, microkernel->stored, .stride = round_up(rows.columns, LANES)};
            convert_matrix(words, rows, true);
        }
        gemm_pack_panel(panels.data + first * panels.steps, words.data, panels.steps, rows.rows, 1,
                        words.stride / group);
    }
    return panels;
}

void multiply_panels(const Microkernel *microkernel, Gemm product, Panels b) {
    const int64_t width = gemm_panel_width(b.columns), columns = product.columns;
    real *c = product.c;
    for (int64_t first = 0; first < columns; first += width) {
        product.b = b.data + first * b.steps;
        product.b_stride = round_up(MIN(width, b.columns - first), LANES);
        product.columns = MIN(width, columns - first);
        product.c = c + first;
        microkernel->run(&product);
    }
}
