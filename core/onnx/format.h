// What import and export both know of the file format.
#pragma once

#include "core/onnx/schema.pb-c.h"
#include "core/tensor/dict.h"

enum { OLDEST_OPSET = 6, NEWEST_OPSET = 29 };

// Values of Pb__Attribute.type.
enum { PB_FLOAT = 1, PB_INT, PB_STRING, PB_TENSOR, PB_GRAPH, PB_FLOATS, PB_INTS, PB_STRINGS, PB_TYPE = 13 };

// The values of Pb__Tensor.type that hold two integers in a byte.
enum { PB_UINT4 = 21, PB_INT4 };

DType dtype_of_onnx(int64_t type); // 0 for one that Briki lacks
int32_t onnx_type_of(DType dtype);
const char *onnx_type_name(int64_t type);

// Fails the scope with `preamble` and the names of the dictionary's strings, if it has any.
void refuse_missing(Scope *scope, const Dict *missing, const char *preamble);

// Absent strings are null.
static inline const char *or_empty(const char *text) { return text ? text : ""; }
static inline bool is_standard_domain(const char *domain) { return !*or_empty(domain) || !strcmp(domain, "ai.onnx"); }
