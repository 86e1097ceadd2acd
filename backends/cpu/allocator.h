// The CPU's memory. Freed blocks are kept for reuse, since fresh pages cost more than most kernels that fill them.
#pragma once

#include "backends/backend.h"

bk_error *cpu_allocate(Device *device, size_t bytes, void **memory);
void cpu_deallocate(Device *device, void *memory, size_t bytes);
MemoryUse cpu_memory_use(Device *device, bool reset_peak);
void cpu_trim(Device *device);
