// Sizes are rounded up to one of eight classes in each doubling. A class hands out the block that it got back last,
// which may still be in cache. Before it asks the system for more, the allocator gives back the blocks of the
// classes that have rested longest, until it holds no more than half again the most that was ever in use.
#include "backends/cpu/allocator.h"

#include <pthread.h>
#include <stdlib.h>

#include "backends/cpu/cpu.h"
#include "base/platform.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes) ((void)0)
#endif

enum { STEP_BITS = 3, LARGEST_BITS = 48, CLASS_COUNT = LARGEST_BITS << STEP_BITS };
enum { PAGES_FROM_BYTES = 256 << 10, SPARE_BYTES = 32 << 20 };

typedef struct Block {
    struct Block *next;
} Block;

typedef struct {
    Block *blocks;
    size_t bytes;
    uint64_t last_used;
} SizeClass;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static SizeClass classes[CLASS_COUNT];
static MemoryUse use;
static int64_t high_water; // the peak since the last trim
static uint64_t ticks;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

static SizeClass *class_of(size_t bytes) {
    const size_t last_line = (MAX(bytes, 1) - 1) / CACHE_LINE;
    const int bits = 64 - __builtin_clzll(last_line | 1), dropped = MAX(bits - 1 - STEP_BITS, 0);
    SizeClass *sized = &classes[((size_t)dropped << STEP_BITS) + (last_line >> dropped)];
    sized->bytes = (((last_line >> dropped) + 1) << dropped) * CACHE_LINE;
    sized->last_used = ++ticks;
    return sized;
}

static void *pop_block(SizeClass *sized) {
    Block *block = sized->blocks;
    ASAN_UNPOISON_MEMORY_REGION(block, sized->bytes);
    sized->blocks = block->next;
    return block;
}

static void shrink_to(int64_t bound) {
    while (use.reserved > bound) {
        SizeClass *oldest = NULL;
        for (SizeClass *sized = classes; sized < classes + CLASS_COUNT; sized++)
            if (sized->blocks && (!oldest || sized->last_used < oldest->last_used))
                oldest = sized;
        if (!oldest)
            return;
        for (; oldest->blocks && use.reserved > bound; use.reserved -= (int64_t)oldest->bytes) {
            if (oldest->bytes >= PAGES_FROM_BYTES)
                pages_unmap(pop_block(oldest), oldest->bytes);
            else
                free(pop_block(oldest));
        }
    }
}

static void *ask_system(size_t bytes) {
    return bytes >= PAGES_FROM_BYTES ? pages_map(bytes) : aligned_alloc(CACHE_LINE, bytes);
}

static void *new_block(size_t bytes) {
    const int64_t most = MAX(high_water, use.in_use + (int64_t)bytes);
    shrink_to(most + most / 2 + SPARE_BYTES - (int64_t)bytes);
    void *block = ask_system(bytes);
    if (!block) {
        shrink_to(0);
        block = ask_system(bytes);
    }
    use.reserved += block ? (int64_t)bytes : 0;
    return block;
}

bk_error *cpu_allocate(Device *device, size_t bytes, void **memory) {
    (void)device;
    void *block = NULL;
    take_lock();
    if (bytes >> LARGEST_BITS == 0) {
        SizeClass *sized = class_of(bytes);
        block = sized->blocks ? pop_block(sized) : new_block(sized->bytes);
        if (block) {
            ASAN_POISON_MEMORY_REGION((char *)block + bytes, sized->bytes - bytes);
            use.in_use += (int64_t)bytes;
            use.peak = MAX(use.peak, use.in_use);
            high_water = MAX(high_water, use.in_use);
        }
    }
    const int64_t in_use = use.in_use;
    drop_lock();
    if (!block)
        return fail(BK_ERROR_MEMORY, "out of memory on cpu: cannot allocate %zu bytes, with %" PRId64 " in use", bytes,
                    in_use);
    *memory = block;
    return NULL;
}

void cpu_deallocate(Device *device, void *memory, size_t bytes) {
    (void)device;
    if (!memory)
        return;
    take_lock();
    SizeClass *sized = class_of(bytes);
    Block *block = memory;
    ASAN_UNPOISON_MEMORY_REGION(block, sizeof *block);
    block->next = sized->blocks;
    sized->blocks = block;
    ASAN_POISON_MEMORY_REGION(block + 1, sized->bytes - sizeof *block);
    use.in_use -= (int64_t)bytes;
    drop_lock();
}

MemoryUse cpu_memory_use(Device *device, bool reset_peak) {
    (void)device;
    take_lock();
    const MemoryUse now = use;
    if (reset_peak)
        use.peak = use.in_use;
    drop_lock();
    return now;
}

void cpu_trim(Device *device) {
    (void)device;
    take_lock();
    shrink_to(0);
    high_water = use.in_use;
    drop_lock();
}
