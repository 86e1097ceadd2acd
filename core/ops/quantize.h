// What the quantising ops share with the importer.
#pragma once

#include "core/ops/common.h"

// A scale or zero point of `x`, shaped to broadcast against it. It is one number, or a vector along `axis`, or with a
// `block_size` it has one value for each block of that many along `axis`. Null stays null.
Tensor *spread_parameter(Scope *scope, Tensor *parameter, const char *name, const Tensor *x, int64_t axis,
                         int64_t block_size);

// Each is false, and fails the scope, on a type that does not suit.
bool check_quantized_type(Scope *scope, DType dtype, const Tensor *zero);
bool check_scale_type(Scope *scope, DType dtype);
