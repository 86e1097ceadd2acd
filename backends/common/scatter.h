// What each mode of a scatter does to one element on the host.
#pragma once

#include "backends/scatter.h"
#include "base/dtype.h"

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
