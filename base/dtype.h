// Element types, and conversions of single elements.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "capi/briki.h"

typedef int32_t DType; // BK_F32 and the rest; 0 is "none"

// One row for each type, which the library, its file formats and the bindings all read.
//
// `name` is used in attributes, in messages and as the type in CUDA kernels, and `full name` by NumPy and PyTorch. The
// last four columns say what files call the type. Integers of every size compute in i64, and wrap when stored.
// clang-format off
#define FLOAT_DTYPES(ROW) \
    /*  CODE  name  full name  stored as  kind      PyTorch's storage  safetensors  NumPy  ONNX */ \
    ROW(F32,  f32,  float32,   float,     FLOAT,    "FloatStorage",    "F32",       "f4",  1) \
    ROW(F64,  f64,  float64,   double,    FLOAT,    "DoubleStorage",   "F64",       "f8",  11) \
    ROW(BF16, bf16, bfloat16,  uint16_t,  FLOAT,    "BFloat16Storage", "BF16",      NULL,  16) \
    ROW(F16,  f16,  float16,   uint16_t,  FLOAT,    "HalfStorage",     "F16",       "f2",  10)
#define INTEGER_DTYPES(ROW) \
    ROW(I64,  i64,  int64,     int64_t,   SIGNED,   "LongStorage",     "I64",       "i8",  7) \
    ROW(I32,  i32,  int32,     int32_t,   SIGNED,   "IntStorage",      "I32",       "i4",  6) \
    ROW(I16,  i16,  int16,     int16_t,   SIGNED,   "ShortStorage",    "I16",       "i2",  5) \
    ROW(I8,   i8,   int8,      int8_t,    SIGNED,   "CharStorage",     "I8",        "i1",  3) \
    ROW(U16,  u16,  uint16,    uint16_t,  UNSIGNED, NULL,              "U16",       "u2",  4) \
    ROW(U8,   u8,   uint8,     uint8_t,   UNSIGNED, "ByteStorage",     "U8",        "u1",  2)
#define DTYPES(ROW) FLOAT_DTYPES(ROW) INTEGER_DTYPES(ROW) \
    ROW(BOOL, bool, bool,      uint8_t,   BOOL,     "BoolStorage",     "BOOL",      "b1",  9)
// clang-format on

enum {
    DTYPE_NONE,
#define ROW(CODE, ...) DTYPE_ROW_##CODE,
    DTYPES(ROW)
#undef ROW
        DTYPE_LIMIT // the length of an array with an entry for each code
};

#define FOR_DTYPES(dtype) for (DType dtype = 1; (dtype) < DTYPE_LIMIT; (dtype)++)

static inline bool dtype_is_valid(int64_t dtype) { return dtype > DTYPE_NONE && dtype < DTYPE_LIMIT; }

// BK_KIND_FLOAT and the rest, or 0 for no type.
static inline int dtype_kind(DType dtype) {
#define ROW(CODE, name, full_name, Stored, kind, ...) [BK_##CODE] = BK_KIND_##kind,
    static const int8_t kinds[DTYPE_LIMIT] = {DTYPES(ROW)};
#undef ROW
    return kinds[dtype];
}

static inline int dtype_size(DType dtype) {
#define ROW(CODE, name, full_name, Stored, ...) [BK_##CODE] = sizeof(Stored),
    static const int8_t sizes[DTYPE_LIMIT] = {DTYPES(ROW)};
#undef ROW
    return sizes[dtype];
}

static inline bool dtype_is_float(DType dtype) { return dtype_kind(dtype) == BK_KIND_FLOAT; }

// Bool is not one.
static inline bool dtype_is_integer(DType dtype) {
    return dtype_kind(dtype) == BK_KIND_SIGNED || dtype_kind(dtype) == BK_KIND_UNSIGNED;
}

// The type that arithmetic on `dtype` is done in: BK_F32, BK_F64 or BK_I64.
static inline DType dtype_lane(DType dtype) {
    if (!dtype_is_float(dtype))
        return BK_I64;
    return dtype == BK_F64 ? BK_F64 : BK_F32;
}

const char *dtype_name(DType dtype);      // "f32"
const char *dtype_full_name(DType dtype); // "float32"
DType dtype_from_name(const char *name);  // 0 if there is none

// The range of an integer type, or of bool.
int64_t dtype_lowest(DType dtype);
int64_t dtype_highest(DType dtype);
bool dtype_holds(DType dtype, DType other); // every value of `other`

// Floats rank above integers, and integers above bool. No type (0) ranks lowest.
int dtype_category(DType dtype);
// The type of the higher category or, within one, the smallest that holds both.
DType dtype_promote(DType a, DType b);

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
