// Takes the place of malloc and its kin in a program, to count allocations and to fail them.
#pragma once

#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

// While `last_failure` is not 0, the caller's allocations are numbered, and those from the first to the last fail.
static atomic_long allocations, first_failure, last_failure;
static atomic_long all_allocations, live_blocks;     // of all threads
static _Thread_local bool is_caller;                 // a sanitizer allocates as a worker starts, and cannot do without
static uintptr_t code_start, code_end = UINTPTR_MAX; // only calls from here fail

// The loader allocates before the sanitizers have started.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

UNCHECKED static bool refuses(const void *origin) {
    all_allocations++;
    if (!last_failure || !is_caller || (uintptr_t)origin < code_start || (uintptr_t)origin >= code_end)
        return false;
    const long number = ++allocations;
    const bool refused = number >= first_failure && number <= last_failure;
    if (refused)
        errno = ENOMEM;
    return refused;
}

#define REPLACEMENT __attribute__((visibility("default"))) UNCHECKED
#define FIND_NEXT(type, name, parameters)                                                                              \
    static type(*next) parameters;                                                                                     \
    if (!next)                                                                                                         \
    *(void **)&next = dlsym(RTLD_NEXT, #name)

#define REFUSING(type, name, parameters, arguments, refusal, new_blocks)                                               \
    REPLACEMENT type name parameters {                                                                                 \
        FIND_NEXT(type, name, parameters);                                                                             \
        if (refuses(__builtin_return_address(0)))                                                                      \
            return refusal;                                                                                            \
        live_blocks += (new_blocks);                                                                                   \
        return next arguments;                                                                                         \
    }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr)
REFUSING(void *, malloc, (size_t bytes), (bytes), NULL, 1)
REFUSING(void *, calloc, (size_t count, size_t bytes), (count, bytes), NULL, 1)
REFUSING(void *, realloc, (void *old, size_t bytes), (old, bytes), NULL, !old)
REFUSING(void *, aligned_alloc, (size_t alignment, size_t bytes), (alignment, bytes), NULL, 1)
REFUSING(int, posix_memalign, (void **memory, size_t alignment, size_t bytes), (memory, alignment, bytes), ENOMEM, 1)

#if defined(__SANITIZE_ADDRESS__) || defined(BESIDE_ASAN) // which needs these two for itself
enum { COUNTS_BLOCKS = false };
#else
enum { COUNTS_BLOCKS = true };

REFUSING(void *, mmap, (void *at, size_t bytes, int access, int flags, int file, off_t offset),
         (at, bytes, access, flags, file, offset), MAP_FAILED, 0)

REPLACEMENT void free(void *block) {
    FIND_NEXT(void, free, (void *));
    live_blocks -= block != NULL;
    next(block);
}
#endif
// NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr)
