// How a scatter joins each element of its source with the one that is already in its place.
#pragma once

#include "base/dtype.h"

// The values of Job.accumulate. The extremes pass NaN on.
typedef enum { SCATTER_REPLACE, SCATTER_ADD, SCATTER_MUL, SCATTER_MAX, SCATTER_MIN } ScatterMode;

// For any mode but SCATTER_REPLACE.
static inline void combine_element(ScatterMode mode, DType dtype, void *target, const void *source) {
    if (dtype_is_float(dtype)) {
        const double a = load_float(target, dtype, 0), b = load_float(source, dtype, 0);
        const double extreme = (mode == SCATTER_MAX ? a > b : a < b) || a != a ? a : b;
        store_float(target, dtype, 0, mode == SCATTER_ADD ? a + b : mode == SCATTER_MUL ? a * b : extreme);
        return;
    }
    const int64_t a = load_int(target, dtype, 0), b = load_int(source, dtype, 0);
    const int64_t sum = (int64_t)((uint64_t)a + (uint64_t)b), product = (int64_t)((uint64_t)a * (uint64_t)b);
    const int64_t extreme = (mode == SCATTER_MAX ? a > b : a < b) ? a : b;
    store_int(target, dtype, 0, mode == SCATTER_ADD ? sum : mode == SCATTER_MUL ? product : extreme);
}
