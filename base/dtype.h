// Element types, and conversions of single elements.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "capi/briki.h"

typedef int32_t DType; // BK_F32 and the rest; 0 is "none"

static inline bool dtype_is_valid(int64_t dtype) { return dtype >= BK_F32 && dtype <= BK_BOOL; }
static inline bool dtype_is_float(DType dtype) { return dtype >= BK_F32 && dtype <= BK_F16; }

static inline int dtype_size(DType dtype) {
    static const int8_t sizes[] = {0, 4, 8, 2, 2, 8, 4, 1, 1};
    return sizes[dtype];
}

// The type that arithmetic on `dtype` is done in: BK_F32, BK_F64 or BK_I64.
static inline DType dtype_lane(DType dtype) {
    if (!dtype_is_float(dtype))
        return BK_I64;
    return dtype == BK_F64 ? BK_F64 : BK_F32;
}

const char *dtype_name(DType dtype);     // "f32"
DType dtype_from_name(const char *name); // 0 if there is none

// Narrowing rounds to nearest even.
float bf16_to_float(uint16_t bits);
float f16_to_float(uint16_t bits);
uint16_t float_to_bf16(float value);
uint16_t float_to_f16(float value);

// Truncates and saturates, and NaN gives 0, as on a GPU.
static inline int64_t float_to_int(double value) {
    if (value >= 0x1p63)
        return INT64_MAX;
    if (value <= -0x1p63)
        return INT64_MIN;
    return value == value ? (int64_t)value : 0;
}

// Element `index` of an array of `dtype`. Narrow integers wrap, and a bool is 1 for anything but 0.
double load_float(const void *array, DType dtype, int64_t index);
int64_t load_int(const void *array, DType dtype, int64_t index);
void store_float(void *array, DType dtype, int64_t index, double value);
void store_int(void *array, DType dtype, int64_t index, int64_t value);
