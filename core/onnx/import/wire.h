// From bytes to messages, within limits.
#pragma once

#include "core/context.h"
#include "core/onnx/format.h"

// For a file, before all of it is read.
bk_error *check_model_start(const void *start, size_t bytes);
bk_error *check_model_size(uint64_t bytes);

// The scope owns the result, which has a graph. Null if the scope fails.
Pb__Model *unpack_model(Scope *scope, const void *data, size_t bytes);
