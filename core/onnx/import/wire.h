// From bytes to messages, within limits.
#pragma once

#include "core/context.h"
#include "core/io/file.h"
#include "core/onnx/format.h"

// A model as it is stored.
typedef struct {
    const InputFile *file; // null if it is in memory
    const uint8_t *memory;
    int64_t size;
    const int64_t *raw_offsets; // see unpack_outline()
} StoredModel;

bk_error *read_stored(const StoredModel *stored, int64_t offset, void *to, size_t bytes);

// The scope owns the result, which has a graph. Null if the scope fails.
Pb__Model *unpack_model(Scope *scope, const StoredModel *stored);
// The same without the raw values of the main graph's initializers, so that those can be read straight into tensors.
// Each has the `raw.len` of its values, and their place in `raw_offsets`, which the scope owns too.
Pb__Model *unpack_outline(Scope *scope, StoredModel *stored);
