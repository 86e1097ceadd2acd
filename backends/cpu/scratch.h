// Scratch memory that stays with each worker from one kernel to the next, and so in its core's cache. A workspace has
// often just held another core's results, and taking those lines over can cost as much as a small kernel.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    char *first;
    size_t stride; // from one worker to the next
    bool is_lent;
} Scratch;

// `bytes` for each of `threads` workers. Gives `workspace`, which has room for all of them end to end, if that is much
// or another kernel has the memory.
Scratch scratch_borrow(int threads, size_t bytes, void *workspace);
void scratch_return(Scratch scratch);

static inline char *scratch_of_worker(Scratch scratch, int worker) {
    return scratch.first + (size_t)worker * scratch.stride;
}
