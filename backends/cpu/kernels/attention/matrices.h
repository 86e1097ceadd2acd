// Small matrices of any floating type: converting them, packing them for a microkernel, and multiplying them.
#pragma once

#include "backends/cpu/kernels/gemm.h"

#define convert_matrix VARIANT(convert_matrix)
#define gather_matrix VARIANT(gather_matrix)
#define pack_steps VARIANT(pack_steps)
#define pack_panels VARIANT(pack_panels)
#define pack_transposed VARIANT(pack_transposed)
#define multiply_panels VARIANT(multiply_panels)

// Row-major, with `stride` elements from one row to the next.
typedef struct {
    void *data;
    DType dtype;
    int64_t rows, columns, stride;
} Matrix;

static inline Matrix rows_of(Matrix matrix, int64_t first, int64_t count) {
    matrix.data = (char *)matrix.data + first * matrix.stride * dtype_size(matrix.dtype);
    matrix.rows = count;
    return matrix;
}

// Copies `from` to the start of `to`, and with `pads` fills each row's last vector with zeros. Unless the two types are
// the same, one is `real`.
void convert_matrix(Matrix to, Matrix from, bool pads);

// The same into reals and without padding, where the columns of `from` lie `step` apart.
void gather_matrix(Matrix to, Matrix from, int64_t step);

// Makes each row of `from`, or for a microkernel of bf16 each pair of rows, one step of words. Those lie `stride`
// apart.
void pack_steps(const Microkernel *microkernel, real *to, int64_t stride, Matrix from);

// The right factor of a product, packed as gemm.h describes.
typedef struct {
    real *data;
    int64_t steps, columns;
} Panels;

static inline size_t panels_bytes(const Microkernel *microkernel, int64_t depth, int64_t columns) {
    return (size_t)(divide_up(depth, microkernel->group) * round_up(columns, LANES)) * sizeof(real);
}

static inline Panels panels_at(const Microkernel *microkernel, void *data, int64_t depth, int64_t columns) {
    return (Panels){data, divide_up(depth, microkernel->group), columns};
}

Panels pack_panels(const Microkernel *microkernel, void *to, Matrix from);
// Packs the transpose. `spare` has room for GEMM_MAX_WIDTH rows of `from` as reals, padded to whole vectors.
Panels pack_transposed(const Microkernel *microkernel, void *to, Matrix from, real *spare);

// `product` holds all but b. It may use only the first steps and columns of the panels.
void multiply_panels(const Microkernel *microkernel, Gemm product, Panels b);
