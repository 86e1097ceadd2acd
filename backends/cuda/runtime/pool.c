// Device memory: the driver's stream-ordered pool, behind free lists that make small blocks cost no driver call.
// Where the driver has no pools, as on a virtual GPU, plain allocations are kept for reuse instead.
#include <stdlib.h>

#include "backends/cuda/gpu.h"
#include "base/array.h"

enum { SIZE_CLASSES = 13, LARGEST_LISTED = MEMORY_ALIGNMENT << (SIZE_CLASSES - 1), LIST_LENGTH = 64 };
// Plain allocations come in 16 sizes to an octave, and a request takes a spare block of up to four sizes more.
enum { GRADE_BITS = 4, GRADES = 64 << GRADE_BITS, GRADES_SEARCHED = 5 };

struct Pool {
    pthread_mutex_t lock;
    CUmemoryPool driver_pool;
    pthread_mutex_t plain_lock; // taken after `lock`; guards `spare`
    ARRAY(CUdeviceptr) spare[GRADES];
    _Atomic int64_t plain_bytes;
    int64_t in_use, peak;
    struct {
        void *blocks[LIST_LENGTH];
        int count;
    } lists[SIZE_CLASSES];
};

static int size_class(size_t bytes) {
    return bytes <= MEMORY_ALIGNMENT ? 0 : 64 - __builtin_clzll((bytes - 1) / MEMORY_ALIGNMENT);
}

static double mebibytes(double bytes) { return bytes / (1 << 20); }

bk_error *pool_new(Gpu *gpu) {
    Pool *pool = gpu->pool = calloc(1, sizeof *pool);
    if (!pool)
        return out_of_memory();
    pthread_mutex_init(&pool->lock, NULL);
    pthread_mutex_init(&pool->plain_lock, NULL);
    if (!gpu->has_pools)
        return NULL;
    const CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                       .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->ordinal}};
    cuuint64_t keep_all = UINT64_MAX;
    TRY(DRIVER(cuMemPoolCreate, &pool->driver_pool, &properties));
    return DRIVER(cuMemPoolSetAttribute, pool->driver_pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all);
}

// ---- Without the driver's pool ----

static size_t grade_bytes(int grade) {
    return (size_t)(1 << GRADE_BITS | grade % (1 << GRADE_BITS)) << (grade >> GRADE_BITS);
}

// The smallest that holds `bytes`.
static int grade_of(size_t bytes) {
    const size_t last = MAX(bytes, (size_t)MEMORY_ALIGNMENT) - 1;
    const int octave = 63 - __builtin_clzll(last) - GRADE_BITS;
    return (octave - 1) * (1 << GRADE_BITS) + (int)(last >> octave) + 1;
}

// A spare block may still be in use, but only by work that is ahead in the one queue.
static CUresult allocate_plain(Pool *pool, size_t bytes, CUdeviceptr *address) {
    const int least = grade_of(bytes);
    LOCKED(&pool->plain_lock);
    for (int grade = least; grade < least + GRADES_SEARCHED; grade++)
        if (pool->spare[grade].count) {
            *address = pool->spare[grade].items[--pool->spare[grade].count];
            return CUDA_SUCCESS;
        }
    const CUresult result = nv.cuMemAlloc(address, grade_bytes(least));
    pool->plain_bytes += result == CUDA_SUCCESS ? (int64_t)grade_bytes(least) : 0;
    return result;
}

static void give_up_plain(Gpu *gpu, CUdeviceptr address, int grade) {
    nv.cuStreamSynchronize(gpu->queue);
    nv.cuMemFree(address);
    gpu->pool->plain_bytes -= (int64_t)grade_bytes(grade);
}

static void free_plain(Gpu *gpu, CUdeviceptr address) {
    size_t bytes = 0;
    nv.cuMemGetAddressRange(NULL, &bytes, address);
    const int grade = grade_of(bytes);
    LOCKED(&gpu->pool->plain_lock);
    if (!ARRAY_PUSH(&gpu->pool->spare[grade], address))
        give_up_plain(gpu, address, grade);
}

// ---- Either way ----

static void release_cached(Gpu *gpu) {
    Pool *pool = gpu->pool;
    pthread_mutex_lock(&pool->lock);
    for (int i = 0; i < SIZE_CLASSES; i++)
        while (pool->lists[i].count)
            scratch_free(gpu, pool->lists[i].blocks[--pool->lists[i].count]);
    pthread_mutex_unlock(&pool->lock);
    nv.cuStreamSynchronize(gpu->queue);
    if (gpu->has_pools)
        nv.cuMemPoolTrimTo(pool->driver_pool, 0);
    LOCKED(&pool->plain_lock);
    for (int grade = 0; grade < GRADES; grade++)
        while (pool->spare[grade].count)
            give_up_plain(gpu, pool->spare[grade].items[--pool->spare[grade].count], grade);
}

void gpu_trim(Device *device) {
    ON_GPU((Gpu *)device);
    release_cached((Gpu *)device);
    uploader_trim((Gpu *)device);
}

bk_error *scratch_allocate(Gpu *gpu, size_t bytes, void **memory) {
    ON_GPU(gpu);
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    CUdeviceptr address = 0;
    for (int attempt = 0; attempt < 2 && result == CUDA_ERROR_OUT_OF_MEMORY && bytes <= gpu->total_bytes; attempt++) {
        if (attempt)
            release_cached(gpu);
        result = gpu->has_pools
                     ? nv.cuMemAllocFromPoolAsync(&address, MAX(bytes, 1), gpu->pool->driver_pool, gpu->queue)
                     : allocate_plain(gpu->pool, bytes, &address);
    }
    if (result == CUDA_SUCCESS)
        memcpy(memory, &address, sizeof *memory);
    if (result != CUDA_ERROR_OUT_OF_MEMORY)
        return driver_error(result, "allocating memory");
    size_t free_bytes = 0, total_bytes = 0;
    nv.cuMemGetInfo(&free_bytes, &total_bytes);
    return fail(BK_ERROR_MEMORY,
                "out of memory on %s: asked for %zu bytes (%.0f MiB), with %.0f MiB in use here and %.0f MiB free of "
                "%.0f MiB. Release tensors or use a smaller batch",
                gpu->device.name, bytes, mebibytes((double)bytes),
                mebibytes((double)gpu_memory_use(&gpu->device, false).in_use), mebibytes((double)free_bytes),
                mebibytes((double)total_bytes));
}

void scratch_free(Gpu *gpu, void *memory) {
    ON_GPU(gpu);
    if (memory && gpu->has_pools)
        nv.cuMemFreeAsync((CUdeviceptr)memory, gpu->queue);
    else if (memory)
        free_plain(gpu, (CUdeviceptr)memory);
}

static void *take_listed(Pool *pool, int list) {
    LOCKED(&pool->lock);
    return pool->lists[list].count ? pool->lists[list].blocks[--pool->lists[list].count] : NULL;
}

bk_error *gpu_allocate(Device *device, size_t bytes, void **memory) {
    Gpu *gpu = (Gpu *)device;
    Pool *pool = gpu->pool;
    const bool small = bytes <= LARGEST_LISTED;
    void *block = small ? take_listed(pool, size_class(bytes)) : NULL;
    if (!block)
        TRY(scratch_allocate(gpu, small ? (size_t)MEMORY_ALIGNMENT << size_class(bytes) : bytes, &block));
    pool_count(gpu, (int64_t)bytes);
    *memory = block;
    return NULL;
}

void pool_count(Gpu *gpu, int64_t more_bytes) {
    Pool *pool = gpu->pool;
    LOCKED(&pool->lock);
    pool->in_use += more_bytes;
    pool->peak = MAX(pool->peak, pool->in_use);
}

void pool_take_back(Gpu *gpu, void *memory, size_t bytes) {
    Pool *pool = gpu->pool;
    const int list = size_class(bytes);
    LOCKED(&pool->lock);
    if (bytes <= LARGEST_LISTED && pool->lists[list].count < LIST_LENGTH)
        pool->lists[list].blocks[pool->lists[list].count++] = memory;
    else
        scratch_free(gpu, memory);
}

void gpu_deallocate(Device *device, void *memory, size_t bytes) {
    pool_count((Gpu *)device, -(int64_t)bytes);
    pool_take_back((Gpu *)device, memory, bytes);
}

MemoryUse gpu_memory_use(Device *device, bool reset_peak) {
    Pool *pool = ((Gpu *)device)->pool;
    ON_GPU((Gpu *)device);
    LOCKED(&pool->lock);
    cuuint64_t reserved = (cuuint64_t)pool->plain_bytes;
    if (pool->driver_pool)
        nv.cuMemPoolGetAttribute(pool->driver_pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &reserved);
    if (reset_peak)
        pool->peak = pool->in_use;
    return (MemoryUse){pool->in_use, pool->peak, (int64_t)reserved};
}
