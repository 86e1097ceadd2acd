// Lending a tensor's memory by its raw address.
#pragma once

#include "core/tensor/tensor.h"

// Lays the storage out as its strides say, and keeps it so until the loan, which the scope owns, is released.
// Null if the scope fails.
bk_loan *tensor_lend(Scope *scope, Tensor *tensor, void **data);
