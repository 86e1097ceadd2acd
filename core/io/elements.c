#include "core/io/elements.h"

#include "core/launch/host.h"

#include <math.h>

enum { STAGING_ELEMENTS = 1 << 18 };

#define WIDEN_INTEGERS(function, Narrow, Wide)                                                                         \
    static bool function(const void *from, void *to, int64_t count) {                                                  \
        for (int64_t i = 0; i < count; i++)                                                                            \
            ((Wide *)to)[i] = (Wide)((const Narrow *)from)[i];                                                         \
        return true;                                                                                                   \
    }
WIDEN_INTEGERS(widen_uint32, uint32_t, int64_t)
WIDEN_INTEGERS(widen_bool, uint8_t, bool)

static bool widen_uint64(const void *from, void *to, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof(int64_t));
    for (int64_t i = 0; i < count; i++)
        if (((const int64_t *)to)[i] < 0)
            return false;
    return true;
}

// The value of a sign, an exponent and a fraction, as if no code were set aside for NaN.
static float float8_value(int code, int fraction_bits, int bias) {
    const int exponent = (code & 0x7f) >> fraction_bits, one = 1 << fraction_bits, fraction = code & (one - 1);
    const float size = ldexpf((float)(exponent ? one + fraction : fraction), MAX(exponent, 1) - bias - fraction_bits);
    return code & 0x80 ? -size : size;
}

static float e4m3fn_value(int code) { return (code & 0x7f) == 0x7f ? NAN : float8_value(code, 3, 7); }
static float e4m3fnuz_value(int code) { return code == 0x80 ? NAN : float8_value(code, 3, 8); }
static float e5m2_value(int code) { return f16_to_float((uint16_t)(code << 8)); }
static float e5m2fnuz_value(int code) { return code == 0x80 ? NAN : float8_value(code, 2, 16); }

static bool widen_float8(float (*value_of)(int), const uint8_t *from, uint16_t *to, int64_t count) {
    uint16_t halves[256];
    for (int code = 0; code < COUNT_OF(halves); code++)
        halves[code] = float_to_f16(value_of(code));
    for (int64_t i = 0; i < count; i++)
        to[i] = halves[from[i]];
    return true;
}

static bool widen_e4m3fn(const void *from, void *to, int64_t n) { return widen_float8(e4m3fn_value, from, to, n); }
static bool widen_e4m3fnuz(const void *from, void *to, int64_t n) { return widen_float8(e4m3fnuz_value, from, to, n); }
static bool widen_e5m2(const void *from, void *to, int64_t n) { return widen_float8(e5m2_value, from, to, n); }
static bool widen_e5m2fnuz(const void *from, void *to, int64_t n) { return widen_float8(e5m2fnuz_value, from, to, n); }

static bool widen_e8m0(const void *from, void *to, int64_t count) {
    const uint8_t *codes = from;
    for (int64_t i = 0; i < count; i++)
        ((float *)to)[i] = codes[i] == 0xff ? NAN : ldexpf(1, codes[i] - 127);
    return true;
}

// A bool in a file may be any byte, and kernels count on 0 or 1.
#define ROW(CODE, name, full_name, Stored, kind, storage, safetensors, numpy, onnx)                                    \
    [BK_##CODE] = {{#full_name, storage, safetensors, numpy},                                                          \
                   sizeof(Stored),                                                                                     \
                   BK_##CODE,                                                                                          \
                   BK_##CODE == BK_BOOL ? widen_bool : NULL},
static const ElementType own_types[DTYPE_LIMIT] = {DTYPES(ROW)};
#undef ROW

static const ElementType other_types[] = {
    {{"uint32", NULL, "U32", "u4"}, 4, BK_I64, widen_uint32},
    {{"uint64", NULL, "U64", "u8"}, 8, BK_I64, widen_uint64},
    {{"float8_e4m3fn", NULL, "F8_E4M3"}, 1, BK_F16, widen_e4m3fn},
    {{"float8_e4m3fnuz", NULL, "F8_E4M3FNUZ"}, 1, BK_F16, widen_e4m3fnuz},
    {{"float8_e5m2", NULL, "F8_E5M2"}, 1, BK_F16, widen_e5m2},
    {{"float8_e5m2fnuz", NULL, "F8_E5M2FNUZ"}, 1, BK_F16, widen_e5m2fnuz},
    {{"float8_e8m0fnu", NULL, "F8_E8M0"}, 1, BK_F32, widen_e8m0},
    {{"qint8", "QInt8Storage"}, 1, BK_I8},
    {{"quint8", "QUInt8Storage"}, 1, BK_U8},
    {{"qint32", "QInt32Storage"}, 4, BK_I32},
    {{"quint4x2", "QUInt4x2Storage"}, 1},
    {{"quint2x4", "QUInt2x4Storage"}, 1},
    {{"complex32"}, 4, .word = 2},
    {{"complex64", "ComplexFloatStorage", "C64", "c8"}, 8, .word = 4},
    {{"complex128", "ComplexDoubleStorage", NULL, "c16"}, 16, .word = 8},
    {{"float4_e2m1fn_x2"}, 1},
};

static const ElementType *find_named(const ElementType *types, int count, Naming naming, const char *name) {
    for (int i = 0; i < count; i++)
        if (types[i].names[naming] && strcmp(types[i].names[naming], name) == 0)
            return &types[i];
    return NULL;
}

const ElementType *element_type_named(Naming naming, const char *name) {
    const ElementType *own = find_named(own_types, COUNT_OF(own_types), naming, name);
    return own ? own : find_named(other_types, COUNT_OF(other_types), naming, name);
}

const ElementType *element_type_of(DType dtype) { return &own_types[dtype]; }

Tensor *tensor_from_elements(Scope *scope, const ElementType *type, Spec spec, const void *values) {
    spec.dtype = type->dtype;
    if (!spec.dtype)
        return NULL;
    if (!type->widen)
        return tensor_from_host(scope, &spec, values);
    Tensor *tensor = tensor_new(scope, &spec, ROW_MAJOR);
    char *data = scope->error ? NULL : tensor->storage->buffer->data;
    const int64_t count = data ? element_count(tensor) : 0, size = dtype_size(spec.dtype);
    char *staging = scope_allocate(scope, (size_t)MIN(count, STAGING_ELEMENTS), (size_t)size);
    for (int64_t done = 0; done < count && !scope->error; done += STAGING_ELEMENTS) {
        const int64_t piece = MIN(count - done, STAGING_ELEMENTS);
        if (!type->widen((const char *)values + done * type->size, staging, piece))
            return NULL;
        scope_check(scope, spec.device->backend->upload(spec.device, data + done * size, staging, piece * size));
    }
    return tensor;
}
