#include "backends/cpu/scratch.h"

#include <stdatomic.h>

#include "base/platform.h"

enum { WORKER_BYTES = 4 << 20 }; // about a core's share of the last cache, which distant cores do not have in common

static atomic_bool is_lent;
static char *memory;
static int workers;

Scratch scratch_borrow(int threads, size_t bytes, void *workspace) {
    const Scratch own = {workspace, bytes};
    if (!bytes || bytes > WORKER_BYTES || atomic_load_explicit(&is_lent, memory_order_relaxed) ||
        atomic_exchange(&is_lent, true))
        return own;
    char *larger = threads > workers ? pages_map((size_t)threads * WORKER_BYTES) : NULL;
    if (larger) {
        if (memory)
            pages_unmap(memory, (size_t)workers * WORKER_BYTES);
        memory = larger;
        workers = threads;
    }
    if (threads <= workers)
        return (Scratch){memory, WORKER_BYTES, true};
    atomic_store(&is_lent, false);
    return own;
}

void scratch_return(Scratch scratch) {
    if (scratch.is_lent)
        atomic_store_explicit(&is_lent, false, memory_order_release);
}
