// What the CPU backend's kernels share, whatever the instruction set.
#pragma once

#include "backends/backend.h"
#include "backends/cpu/scratch.h"

enum { CACHE_LINE = 64, MAX_THREADS = 256 };

// Runs task(context, index, worker) for each index below `count`, on at most `threads` threads, and returns when
// all are done. `worker` is below `threads`, and picks scratch memory. Which worker gets which index varies, and all
// run on the caller if no worker is free, so results must depend on the index alone. Each worker starts on its own
// run of consecutive indices, so that it meets the data that it wrote in the kernel before.
typedef void (*Task)(void *context, int64_t index, int worker);
void parallel_for(int threads, int64_t count, Task task, void *context);

// Makes a kernel for a job, or leaves `*kernel` null if the job or its offers are not for this algorithm.
typedef bk_error *(*Prepare)(const Job *job, Kernel **kernel);

// Ends a Prepare: gives the kernel that it has built, unless building it failed.
static inline bk_error *deliver(Kernel *built, bk_error *error, Kernel **kernel) {
    if (error)
        release(built);
    else
        *kernel = built;
    return error;
}

// Where part `index` starts when `total` things are dealt into `parts` even runs.
static inline int64_t part_start(int64_t total, int64_t parts, int64_t index) {
    return total / parts * index + total % parts * index / parts;
}

// How to spread `work` over at most `threads`, where a task of less than `least` would not repay its start. The tasks
// come in a multiple of the threads, a few for each, so that one slow thread does not hold up the rest.
typedef struct {
    int threads;
    int64_t tasks;
} Spread;

static inline Spread spread_work(int threads, int64_t work, int64_t least) {
    enum { TASKS_PER_THREAD = 4 };
    const int64_t worthwhile = MAX(work / least, 1), used = MIN(MAX(threads, 1), worthwhile);
    return (Spread){(int)used, used == 1 ? 1 : MIN(worthwhile / used, TASKS_PER_THREAD) * used};
}

// Sets `bytes` aside at the end of a workspace of `*total` bytes, on a cache line of their own. Gives their offset.
static inline size_t reserve_bytes(size_t *total, size_t bytes) {
    const size_t offset = (size_t)round_up((int64_t)*total, CACHE_LINE);
    *total = offset + (size_t)round_up((int64_t)bytes, CACHE_LINE);
    return offset;
}

// Runs a job on the kernels of the instruction set in use, so that one algorithm can be built on another.
bk_error *cpu_prepare(const Job *job, Kernel **kernel);
