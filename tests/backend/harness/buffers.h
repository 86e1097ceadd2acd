// What the harness's files share.
#pragma once

#include "tests/backend/harness/harness.h"

enum { POISON = 0xff }; // NaN in every floating type

static inline size_t buffer_bytes(const Buffer *buffer) { return (size_t)(buffer->count * dtype_size(buffer->dtype)); }

// From the address of offset 0 to that of the buffer's first byte, and back.
static inline char *buffer_start(const Buffer *buffer, void *origin) {
    return (char *)origin + buffer->first * dtype_size(buffer->dtype);
}
static inline void *buffer_origin(const Buffer *buffer, char *start) {
    return start - buffer->first * dtype_size(buffer->dtype);
}

static inline bool owns_memory(const Buffer *buffer) { return buffer->dtype && buffer->same_as < 0; }

void *poisoned(size_t bytes);
void run_reference(const Job *job, const Arg *args);
