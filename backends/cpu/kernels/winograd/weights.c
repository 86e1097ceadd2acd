#include "backends/cpu/kernels/winograd/weights.h"

ALWAYS_INLINE void convert(bool loads, real *reals, char *weights, int count, DType dtype) {
    if (loads)
        store_as(REAL_DTYPE, (char *)reals, load_as(REAL_DTYPE, weights, count, dtype), count);
    else
        store_as(dtype, weights, load_as(REAL_DTYPE, (const char *)reals, count, REAL_DTYPE), count);
}

ALWAYS_INLINE void convert_rows(bool loads, real *reals, char *weights, WeightRows rows, DType dtype) {
    const int64_t size = dtype_size(dtype), whole = rows.count / LANES * LANES;
    for (; rows.rows > 0; rows.rows--, reals += rows.real_stride, weights += rows.weight_stride * size) {
        for (int64_t i = 0; i < whole; i += LANES)
            convert(loads, reals + i, weights + i * size, LANES, dtype);
        if (whole < rows.count)
            convert(loads, reals + whole, weights + whole * size, (int)(rows.count - whole), dtype);
    }
}

ALWAYS_INLINE void convert_any(bool loads, real *reals, Weights weights, WeightRows rows) {
    if (!is_half(weights.dtype))
        convert_rows(loads, reals, weights.data, rows, REAL_DTYPE);
    else if (weights.dtype == BK_BF16)
        convert_rows(loads, reals, weights.data, rows, BK_BF16);
    else
        convert_rows(loads, reals, weights.data, rows, BK_F16);
}

void load_weights(real *to, Weights from, WeightRows rows) { convert_any(true, to, from, rows); }
void store_weights(Weights to, const real *from, WeightRows rows) { convert_any(false, (real *)from, to, rows); }
