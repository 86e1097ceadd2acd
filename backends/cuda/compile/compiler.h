// From CUDA text to a card's machine code.
#pragma once

#include "backends/cuda/gpu.h"

static inline int compiler_version(void) { return 100 * nv.nvrtc_major + nv.nvrtc_minor; }

// The architecture that NVRTC compiles for. If that is not the real card's, the driver translates the result.
int compiler_target(const Gpu *gpu);

// The caller frees `*cubin`, which an error leaves as it was.
bk_error *compile_cubin(Gpu *gpu, const char *name, const char *source, void **cubin, size_t *bytes);
