// Sorting rows, for top-k.
#pragma once

#include "backends/cpu/cpu.h"

typedef struct {
    uint64_t key; // lower comes first
    int64_t index;
} SortEntry;

// Keys order as the values do, with both zeros equal and NaN above all.
static inline uint64_t ascending_key(const void *row, DType dtype, int64_t index) {
    const uint64_t sign = 1ULL << 63;
    if (!dtype_is_float(dtype))
        return (uint64_t)(dtype == BK_I64 ? ((const int64_t *)row)[index] : load_int(row, dtype, index)) ^ sign;
    const double value = 0.0 + (dtype == BK_F32   ? ((const float *)row)[index]
                                : dtype == BK_F64 ? ((const double *)row)[index]
                                                  : load_float(row, dtype, index));
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? UINT64_MAX : (uint64_t)(bits ^ bits >> 63) ^ (~(uint64_t)bits & sign);
}

// Does a JOB_TOP_K by sorting whole rows.
bk_error *prepare_sort(const Job *job, Kernel **kernel);
