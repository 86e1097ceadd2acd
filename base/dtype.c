#include "base/dtype.h"

#include <math.h>

typedef struct {
    const char *name, *full_name;
} Names;

#define ROW(CODE, name, full_name, ...) [BK_##CODE] = {#name, #full_name},
static const Names names[DTYPE_LIMIT] = {{"none", "none"}, DTYPES(ROW)};
#undef ROW

const char *dtype_name(DType dtype) { return names[dtype_is_valid(dtype) ? dtype : 0].name; }
const char *dtype_full_name(DType dtype) { return names[dtype_is_valid(dtype) ? dtype : 0].full_name; }

DType dtype_from_name(const char *name) {
    FOR_DTYPES (dtype)
        if (strcmp(name, names[dtype].name) == 0)
            return dtype;
    return 0;
}

int64_t dtype_lowest(DType dtype) { return dtype_kind(dtype) == BK_KIND_SIGNED ? -dtype_highest(dtype) - 1 : 0; }

int64_t dtype_highest(DType dtype) {
    const int value_bits = dtype == BK_BOOL ? 1 : 8 * dtype_size(dtype) - (dtype_kind(dtype) == BK_KIND_SIGNED);
    return (int64_t)((UINT64_C(1) << value_bits) - 1);
}

bool dtype_holds(DType dtype, DType other) {
    if (dtype_is_float(dtype))
        return dtype == other || dtype_size(dtype) > dtype_size(other);
    return !dtype_is_float(other) && dtype_lowest(dtype) <= dtype_lowest(other) &&
           dtype_highest(dtype) >= dtype_highest(other);
}

int dtype_category(DType dtype) {
    static const int8_t categories[] = {
        [BK_KIND_BOOL] = 1, [BK_KIND_SIGNED] = 2, [BK_KIND_UNSIGNED] = 2, [BK_KIND_FLOAT] = 3};
    return categories[dtype_kind(dtype)];
}

DType dtype_promote(DType a, DType b) {
    if (a == b || dtype_category(a) != dtype_category(b))
        return dtype_category(a) > dtype_category(b) ? a : b;
    DType smallest = 0;
    FOR_DTYPES (dtype)
        if (dtype_category(dtype) == dtype_category(a) && dtype_holds(dtype, a) && dtype_holds(dtype, b) &&
            (!smallest || dtype_size(dtype) < dtype_size(smallest)))
            smallest = dtype;
    return smallest;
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
    switch (dtype) {
#define ROW(CODE, name, full_name, Stored, ...)                                                                        \
    case BK_##CODE:                                                                                                    \
        return (int64_t)((const Stored *)array)[index];
        INTEGER_DTYPES(ROW)
#undef ROW
    case BK_BOOL:
        return ((const uint8_t *)array)[index] != 0;
    default:
        return float_to_int(load_float(array, dtype, index));
    }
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
    switch (dtype) {
#define ROW(CODE, name, full_name, Stored, ...)                                                                        \
    case BK_##CODE:                                                                                                    \
        ((Stored *)array)[index] = (Stored)value;                                                                      \
        break;
        INTEGER_DTYPES(ROW)
#undef ROW
    case BK_BOOL:
        ((uint8_t *)array)[index] = value != 0;
        break;
    default:
        store_float(array, dtype, index, (double)value);
    }
}
