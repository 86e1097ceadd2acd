// Values on their way between the host and a tensor: copied in, copied out, or lent by their raw address.
#pragma once

#include "core/tensor/tensor.h"

Tensor *tensor_from_host(Scope *scope, const Spec *spec, const void *data);
// Row-major. An error during a strict capture.
void tensor_read(Scope *scope, Tensor *tensor, void *data);

// Lays the storage out as its strides say, and keeps it so until the loan, which the scope owns, is released.
// Null if the scope fails.
bk_loan *tensor_lend(Scope *scope, Tensor *tensor, void **data);
