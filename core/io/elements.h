// The element types that files have, which are more than Briki's own.
#pragma once

#include "core/tensor/tensor.h"

typedef enum { PYTORCH_DTYPE, PYTORCH_STORAGE, SAFETENSORS_DTYPE, NUMPY_DTYPE, NAMING_COUNT } Naming;

typedef struct {
    const char *names[NAMING_COUNT];
    int size;
    DType dtype; // the type of Briki's that holds each value exactly, or 0
    // Null if the bits are those of `dtype` already. False for a value that `dtype` cannot hold after all.
    bool (*widen)(const void *from, void *to, int64_t count);
    int word; // the size of the parts that have a byte order, unless that is `size`
} ElementType;

const ElementType *element_type_named(Naming naming, const char *name); // null if there is none
const ElementType *element_type_of(DType dtype);

// A tensor of the shape and device in `spec`, from row-major `values`, which "meta" does not read.
// Null if Briki has no type for these values.
Tensor *tensor_from_elements(Scope *scope, const ElementType *type, Spec spec, const void *values);
