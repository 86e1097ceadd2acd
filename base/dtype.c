#include "base/dtype.h"

#include <math.h>

static const char *const names[] = {"none", "f32", "f64", "bf16", "f16", "i64", "i32", "u8", "bool"};

const char *dtype_name(DType dtype) { return names[dtype_is_valid(dtype) ? dtype : 0]; }

DType dtype_from_name(const char *name) {
    for (DType dtype = BK_F32; dtype <= BK_BOOL; dtype++)
        if (strcmp(name, names[dtype]) == 0)
            return dtype;
    return 0;
}

float bf16_to_float(uint16_t bits) {
    const uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

uint16_t float_to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

float f16_to_float(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float magnitude;
    if (exponent == 31)
        magnitude = fraction ? NAN : INFINITY;
    else
        magnitude = exponent ? ldexpf((float)(fraction + 1024), exponent - 25) : ldexpf((float)fraction, -24);
    return bits >> 15 ? -magnitude : magnitude;
}

uint16_t float_to_f16(float value) {
    const uint16_t sign = signbit(value) ? 0x8000 : 0;
    const float magnitude = fabsf(value);
    if (isnan(value))
        return 0x7e00;
    if (magnitude >= 65520.0F)
        return sign | 0x7c00;
    const int exponent = magnitude < 0x1p-14F ? -14 : ilogbf(magnitude);
    // The leading bit, and any carry from rounding, land in the exponent field.
    return sign | (uint16_t)(((exponent + 14) << 10) + (int)rintf(ldexpf(magnitude, 10 - exponent)));
}

double load_float(const void *array, DType dtype, int64_t index) {
    switch (dtype) {
    case BK_F32:
        return ((const float *)array)[index];
    case BK_F64:
        return ((const double *)array)[index];
    case BK_BF16:
        return bf16_to_float(((const uint16_t *)array)[index]);
    case BK_F16:
        return f16_to_float(((const uint16_t *)array)[index]);
    default:
        return (double)load_int(array, dtype, index);
    }
}

int64_t load_int(const void *array, DType dtype, int64_t index) {
    if (dtype_is_float(dtype))
        return float_to_int(load_float(array, dtype, index));
    if (dtype == BK_I64)
        return ((const int64_t *)array)[index];
    if (dtype == BK_I32)
        return ((const int32_t *)array)[index];
    const uint8_t byte = ((const uint8_t *)array)[index];
    return dtype == BK_BOOL ? byte != 0 : byte;
}

void store_float(void *array, DType dtype, int64_t index, double value) {
    switch (dtype) {
    case BK_F32:
        ((float *)array)[index] = (float)value;
        break;
    case BK_F64:
        ((double *)array)[index] = value;
        break;
    case BK_BF16:
        ((uint16_t *)array)[index] = float_to_bf16((float)value);
        break;
    case BK_F16:
        ((uint16_t *)array)[index] = float_to_f16((float)value);
        break;
    default:
        store_int(array, dtype, index, dtype == BK_BOOL ? value != 0 : float_to_int(value));
    }
}

void store_int(void *array, DType dtype, int64_t index, int64_t value) {
    if (dtype_is_float(dtype))
        store_float(array, dtype, index, (double)value);
    else if (dtype == BK_I64)
        ((int64_t *)array)[index] = value;
    else if (dtype == BK_I32)
        ((int32_t *)array)[index] = (int32_t)value;
    else
        ((uint8_t *)array)[index] = dtype == BK_BOOL ? value != 0 : (uint8_t)value;
}
