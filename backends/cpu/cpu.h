// What the CPU backend's kernels share, whatever the instruction set.
#pragma once

#include "backends/backend.h"

// Runs task(context, index, worker) for each index below `count`, on at most `threads` threads, and returns when
// all are done. `worker` is below `threads`, and picks scratch memory. Which worker gets which index varies, and all
// run on the caller when the pool is busy, so results must depend on the index alone. Each worker starts on its own
// run of consecutive indices, so that it meets the data that it wrote in the kernel before.
typedef void (*Task)(void *context, int64_t index, int worker);
void parallel_for(int threads, int64_t count, Task task, void *context);

// Makes a kernel for a job, or leaves `*kernel` null if the job or its offers are not for this algorithm.
typedef bk_error *(*Prepare)(const Job *job, Kernel **kernel);
