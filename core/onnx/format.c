#include "core/onnx/format.h"

#include "base/text.h"

#define ROW(CODE, name, full_name, Stored, kind, storage, safetensors, numpy, onnx) [BK_##CODE] = (onnx),
static const int32_t onnx_types[DTYPE_LIMIT] = {DTYPES(ROW)};
#undef ROW

int32_t onnx_type_of(DType dtype) { return onnx_types[dtype]; }

DType dtype_of_onnx(int64_t type) {
    FOR_DTYPES (dtype)
        if (onnx_types[dtype] == type)
            return dtype;
    return 0;
}

const char *onnx_type_name(int64_t type) {
    static const char *const names[] = {"undefined",      "float",    "uint8",        "int8",           "uint16",
                                        "int16",          "int32",    "int64",        "string",         "bool",
                                        "float16",        "double",   "uint32",       "uint64",         "complex64",
                                        "complex128",     "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
                                        "float8e5m2fnuz", "uint4",    "int4",         "float4e2m1",     "float8e8m0",
                                        "uint2",          "int2",     "float6e2m3",   "float6e3m2"};
    return type >= 0 && type < COUNT_OF(names) ? names[type] : "unknown";
}

void refuse_missing(Scope *scope, const Dict *missing, const char *preamble) {
    if (scope->error || !missing->strings.count)
        return;
    Text list = {0};
    for (int i = 0; i < missing->strings.count; i++)
        text_add(&list, "%s%s", i ? "; " : "", missing->strings.items[i].name);
    scope_check(scope, list.failed ? out_of_memory() : fail(BK_ERROR_UNSUPPORTED, "%s: %s", preamble, list.chars));
    text_free(&list);
}
