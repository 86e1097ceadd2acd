#include "backends/cuda/runtime/backlog.h"

#include <stdlib.h>

#include "backends/cuda/kernel.h"

enum { MOST_ENTRIES = 4096, SHARE_OF_MEMORY = 8 }; // at most an eighth of the GPU's memory waits to be freed

// A launch, or without a kernel, memory that the launches before it still need.
typedef struct Entry {
    struct Entry *next;
    Kernel *kernel;
    Launch launch;
    void *memory;
    size_t bytes;
    Arg args[];
} Entry;

struct Backlog {
    pthread_mutex_t lock; // taken before the GPU's other locks
    Entry *first, **end;
    atomic_int count; // an entry counts until it has been launched
    size_t held_bytes;
    atomic_bool is_closed;
    _Atomic(bk_error *) failure;
};

bk_error *backlog_new(Gpu *gpu) {
    Backlog *backlog = gpu->backlog = calloc(1, sizeof *backlog);
    if (!backlog)
        return out_of_memory();
    pthread_mutex_init(&backlog->lock, NULL);
    backlog->end = &backlog->first;
    return NULL;
}

static void push(Backlog *backlog, Entry *entry) {
    *backlog->end = entry;
    backlog->end = &entry->next;
    backlog->held_bytes += entry->bytes;
    backlog->count++;
}

// Launches from the front, as far as the kernels are ready. With `waits`, all of them.
static void advance(Gpu *gpu, bool waits) {
    Backlog *backlog = gpu->backlog;
    for (Entry *entry; (entry = backlog->first) && (waits || !entry->kernel || kernel_is_ready(entry->kernel));) {
        bk_error *error = entry->kernel ? entry->kernel->run(entry->kernel, &entry->launch) : NULL, *none = NULL;
        if (error && !atomic_compare_exchange_strong(&backlog->failure, &none, error))
            release(error);
        if (entry->memory)
            pool_take_back(gpu, entry->memory, entry->bytes);
        if (!(backlog->first = entry->next))
            backlog->end = &backlog->first;
        backlog->held_bytes -= entry->bytes;
        backlog->count--;
        release(entry->kernel);
        free(entry);
    }
}

static bk_error *take_failure(Gpu *gpu) {
    bk_error *error = gpu->backlog->failure ? atomic_exchange(&gpu->backlog->failure, NULL) : NULL;
    return error ? error_prefix(error, "an earlier call on %s", gpu->device.name) : NULL;
}

void backlog_flush(Gpu *gpu) {
    if (gpu->backlog->count) {
        LOCKED(&gpu->backlog->lock);
        advance(gpu, true);
    }
}

bk_error *backlog_drain(Gpu *gpu) {
    backlog_flush(gpu);
    return take_failure(gpu);
}

bk_error *backlog_close(Device *device) {
    Gpu *gpu = (Gpu *)device;
    if (!gpu->backlog->is_closed) {
        LOCKED(&gpu->backlog->lock);
        advance(gpu, true);
        gpu->backlog->is_closed = true;
    }
    return take_failure(gpu);
}

// False if the launch has not joined the backlog, which is then empty.
static bool defer(Gpu *gpu, const Kernel *kernel, const Launch *launch, int arg_count) {
    Backlog *backlog = gpu->backlog;
    start_compiling(kernel);
    LOCKED(&backlog->lock);
    const size_t bytes = (size_t)arg_count * sizeof(Arg);
    Entry *entry = backlog->is_closed || backlog->count >= MOST_ENTRIES ? NULL : calloc(1, sizeof *entry + bytes);
    if (entry) {
        entry->kernel = retain((Kernel *)kernel);
        entry->launch = *launch;
        entry->launch.args = memcpy(entry->args, launch->args, bytes);
        push(backlog, entry);
    }
    advance(gpu, !entry);
    return entry;
}

bk_error *backlog_run(Device *device, const Kernel *kernel, const Launch *launch, int arg_count) {
    Gpu *gpu = (Gpu *)device;
    const bool must_wait = !gpu->backlog->is_closed && (gpu->backlog->count || !kernel_is_ready(kernel));
    if (!must_wait || !defer(gpu, kernel, launch, arg_count))
        TRY(kernel->run(kernel, launch));
    return take_failure(gpu);
}

// Its next user comes later in the backlog than its last.
static void *reuse_held(Backlog *backlog, size_t bytes) {
    LOCKED(&backlog->lock);
    for (Entry *entry = backlog->first; entry; entry = entry->next)
        if (entry->memory && entry->bytes == bytes) {
            void *memory = entry->memory;
            backlog->held_bytes -= bytes;
            entry->memory = NULL;
            entry->bytes = 0;
            return memory;
        }
    return NULL;
}

bk_error *backlog_allocate(Device *device, size_t bytes, void **memory) {
    Gpu *gpu = (Gpu *)device;
    if (gpu->backlog->count && (*memory = reuse_held(gpu->backlog, bytes))) {
        pool_count(gpu, (int64_t)bytes);
        return NULL;
    }
    bk_error *error = gpu_allocate(device, bytes, memory);
    if (!error || error->code != BK_ERROR_MEMORY || !gpu->backlog->count)
        return error;
    release(error);
    TRY(backlog_drain(gpu));
    return gpu_allocate(device, bytes, memory);
}

void backlog_deallocate(Device *device, void *memory, size_t bytes) {
    Gpu *gpu = (Gpu *)device;
    Backlog *backlog = gpu->backlog;
    if (!backlog->count) {
        gpu_deallocate(device, memory, bytes);
        return;
    }
    pool_count(gpu, -(int64_t)bytes);
    LOCKED(&backlog->lock);
    Entry *entry = backlog->held_bytes + bytes > gpu->total_bytes / SHARE_OF_MEMORY ? NULL : calloc(1, sizeof *entry);
    if (entry) {
        entry->memory = memory;
        entry->bytes = bytes;
        push(backlog, entry);
    }
    advance(gpu, !entry);
    if (!entry)
        pool_take_back(gpu, memory, bytes);
}
