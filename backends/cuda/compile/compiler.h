// One call to NVRTC.
#pragma once

#include "backends/cuda/runtime/libraries.h"

static inline int compiler_version(void) { return 100 * nv.nvrtc_major + nv.nvrtc_minor; }

// The caller frees `*cubin`, which an error leaves as it was.
bk_error *compile_cubin(const char *name, const char *source, int architecture, void **cubin, size_t *bytes);
