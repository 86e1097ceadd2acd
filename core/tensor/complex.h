// A complex tensor is a real one of shape (..., 2) whose handle has `is_complex` set. Its last axis has the stride 1,
// and the others have even strides. Only the public API and the dispatcher look at the flag, and they hide that axis.
// So kernels, plans and autograd see pairs of reals, and the gradient of a pair is PyTorch's complex gradient.
//
// BK_C64 and BK_C128 are therefore no DTypes of the core: dtype_is_valid() is false for them.
#pragma once

#include "core/tensor/tensor.h"

static inline bool dtype_is_complex(int64_t dtype) { return dtype == BK_C64 || dtype == BK_C128; }
// The type of each part. A real type stays as it is.
static inline DType part_type(DType dtype) { return dtype == BK_C64 ? BK_F32 : dtype == BK_C128 ? BK_F64 : dtype; }
// The complex type that arithmetic with `dtype` gives.
static inline DType complex_type(DType dtype) { return part_type(dtype) == BK_F64 ? BK_C128 : BK_C64; }
static inline const char *complex_name(DType dtype) { return dtype == BK_C64 ? "c64" : "c128"; }

// What users see of a tensor.
static inline DType shown_type(const Tensor *x) { return x->is_complex ? complex_type(x->dtype) : x->dtype; }
static inline int shown_rank(const Tensor *x) { return x->rank - (x->is_complex && x->storage); }

// For a handle that nothing else holds yet. Null stays null.
static inline Tensor *mark_complex(const Scope *scope, Tensor *pairs, bool is_complex) {
    if (pairs && !scope->error)
        pairs->is_complex = is_complex;
    return pairs;
}
