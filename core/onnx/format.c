#include "core/onnx/format.h"

#include "base/text.h"

// By ONNX's number for each.
static const struct {
    const char *name;
    DType dtype;
} types[] = {{"undefined"},
             {"float", BK_F32},
             {"uint8", BK_U8},
             {"int8"},
             {"uint16"},
             {"int16"},
             {"int32", BK_I32},
             {"int64", BK_I64},
             {"string"},
             {"bool", BK_BOOL},
             {"float16", BK_F16},
             {"double", BK_F64},
             {"uint32"},
             {"uint64"},
             {"complex64"},
             {"complex128"},
             {"bfloat16", BK_BF16},
             {"float8e4m3fn"},
             {"float8e4m3fnuz"},
             {"float8e5m2"},
             {"float8e5m2fnuz"},
             {"uint4"},
             {"int4"},
             {"float4e2m1"},
             {"float8e8m0"},
             {"uint2"},
             {"int2"},
             {"float6e2m3"},
             {"float6e3m2"}};

DType dtype_of_onnx(int64_t type) { return type >= 0 && type < COUNT_OF(types) ? types[type].dtype : 0; }

int32_t onnx_type_of(DType dtype) {
    int32_t type = COUNT_OF(types) - 1;
    while (type && types[type].dtype != dtype)
        type--;
    return type;
}

const char *onnx_type_name(int64_t type) { return type >= 0 && type < COUNT_OF(types) ? types[type].name : "unknown"; }

void refuse_missing(Scope *scope, const Dict *missing, const char *preamble) {
    if (scope->error || !missing->strings.count)
        return;
    Text list = {0};
    for (int i = 0; i < missing->strings.count; i++)
        text_add(&list, "%s%s", i ? "; " : "", missing->strings.items[i].name);
    scope_check(scope, list.failed ? out_of_memory() : fail(BK_ERROR_UNSUPPORTED, "%s: %s", preamble, list.chars));
    text_free(&list);
}
