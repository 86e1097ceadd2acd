// Launches that wait on the host for a kernel that is still compiling. The caller carries on meanwhile, so the kernels
// of a first eager step compile side by side. Whatever else uses the queue drains the backlog first.
#pragma once

#include "backends/cuda/gpu.h"

bk_error *backlog_new(Gpu *gpu);

bk_error *backlog_run(Device *device, const Kernel *kernel, const Launch *launch, int arg_count);
// The pool's functions, for memory that launches in the backlog may use.
bk_error *backlog_allocate(Device *device, size_t bytes, void **memory);
void backlog_deallocate(Device *device, void *memory, size_t bytes);

// Launches all that waits.
void backlog_flush(Gpu *gpu);
// Likewise, and gives the first failure that has not been reported.
bk_error *backlog_drain(Gpu *gpu);
// Likewise, and nothing waits from now on.
bk_error *backlog_close(Device *device);
