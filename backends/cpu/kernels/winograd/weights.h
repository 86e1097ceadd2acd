// Filters and their gradients as they lie in memory: in reals, or in a half type that is converted piece by piece.
#pragma once

#include "backends/cpu/kernels/conversions.h"
#include "backends/cpu/kernels/gemm.h"

#define load_weights VARIANT(load_weights)
#define store_weights VARIANT(store_weights)

typedef struct {
    void *data;
    DType dtype;
} Weights;

static inline bool is_half(DType dtype) { return REAL_BITS == 32 && dtype != REAL_DTYPE; }

static inline Weights weights_from(Weights weights, int64_t offset) {
    return (Weights){(char *)weights.data + offset * dtype_size(weights.dtype), weights.dtype};
}

// As gemm_pack_panel.
static inline void pack_weight_panel(real *panel, Weights from, int64_t depth, int64_t columns, int64_t depth_stride,
                                     int64_t column_stride) {
    if (is_half(from.dtype))
        gemm_pack_halves(panel, from.data, from.dtype, depth, columns, depth_stride, column_stride);
    else
        gemm_pack_panel(panel, from.data, depth, columns, depth_stride, column_stride);
}

// `rows` runs of `count` elements, and how far apart they start among the reals and among the weights.
typedef struct {
    int64_t rows, count, real_stride, weight_stride;
} WeightRows;

void load_weights(real *to, Weights from, WeightRows rows);
void store_weights(Weights to, const real *from, WeightRows rows);
