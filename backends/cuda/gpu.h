// One GPU: its properties, its queue and its memory.
#pragma once

#include <pthread.h>

#include "backends/backend.h"
#include "backends/cuda/runtime/libraries.h"

// The same on every GPU that is supported, or near enough for a cost model.
enum {
    WARP_THREADS = 32,
    PROCESSOR_REGISTERS = 65536,
    RESERVED_SHARED_BYTES = 1024, // that the driver keeps in each block
    SHARED_BYTES_PER_CYCLE = 128, // that one processor reads from shared memory
    BUSY_THREADS = 512,           // on each processor, enough to hide the latency of memory
};

enum { COUNTER_COUNT = 1 << 17, MEMORY_ALIGNMENT = 256 };

typedef struct Backlog Backlog;
typedef struct Pool Pool;
typedef struct Uploader Uploader;
typedef struct Programs Programs;

// Written by a kernel in one store. `limit_plus_one` is 0 while there is no fault.
typedef struct {
    int64_t index, limit_plus_one;
} Fault;

typedef struct {
    Device device;
    int ordinal;
    char model[96];
    int architecture,
        real_architecture; // 90 for compute capability 9.0. The first is less if an older card is imitated
    bool has_pools;        // the driver has stream-ordered memory pools for it
    int processors, shared_bytes;
    size_t total_bytes;
    uint64_t identity; // of the model and the libraries' versions, for the disk cache
    Programs *programs;

    // Null in tests that only describe a GPU: kernels can then be prepared and compiled, but not run.
    CUcontext context;
    cudnnBackendDescriptor_t description; // stands in for the cuDNN handle there

    CUstream queue;
    volatile Fault *fault; // in pinned host memory
    void *counters;        // COUNTER_COUNT zeros, with which the blocks of the running kernel synchronise
    Backlog *backlog;
    Pool *pool;
    Uploader *uploader;

    pthread_mutex_t cudnn_lock; // recursive; taken after record_lock
    cudnnHandle_t cudnn;
    cublasLtHandle_t cublas;

    pthread_mutex_t record_lock; // recursive; guards the rest
    CUstream recorder;           // graphs are captured on it
    CUevent stopwatch[2];
} Gpu;

// Makes the GPU current on this thread until the end of the scope.
static inline Gpu *gpu_enter(Gpu *gpu) {
    return gpu->context && nv.cuCtxPushCurrent(gpu->context) == CUDA_SUCCESS ? gpu : NULL;
}
static inline void gpu_leave(Gpu *const *entered) {
    CUcontext context;
    if (*entered)
        nv.cuCtxPopCurrent(&context);
}
#define ON_GPU(gpu) Gpu *const entered_ __attribute__((cleanup(gpu_leave), unused)) = gpu_enter(gpu)

static inline pthread_mutex_t *mutex_enter(pthread_mutex_t *mutex) {
    pthread_mutex_lock(mutex);
    return mutex;
}
static inline void mutex_leave(pthread_mutex_t *const *mutex) { pthread_mutex_unlock(*mutex); }
// Holds the mutex until the end of the scope.
#define LOCKED(mutex) pthread_mutex_t *const locked_ __attribute__((cleanup(mutex_leave), unused)) = mutex_enter(mutex)

// Fills in the properties of the card `gpu->ordinal`, or says why it cannot be used. Neither takes the card.
bk_error *read_card(Gpu *gpu);
void describe_card(const Gpu *gpu, Text *description);

// Sets up what preparing kernels needs, once the properties are filled in.
bk_error *gpu_init_planning(Gpu *gpu);
bk_error *gpu_prepare(Device *device, const Job *job, Kernel **kernel);
bk_error *gpu_prepare_chain(Device *device, const Job *jobs, int count, int *taken, Kernel **kernel);
bk_error *gpu_accepts(Device *device, const Job *job, bool *accepted);
bk_error *gpu_measure_peaks(Device *device, DType dtype, const JobModes *modes, Peaks *peaks);

bk_error *pool_new(Gpu *gpu);
bk_error *gpu_allocate(Device *device, size_t bytes, void **memory);
void gpu_deallocate(Device *device, void *memory, size_t bytes);
// The two halves of gpu_deallocate: the statistics, and the memory itself.
void pool_count(Gpu *gpu, int64_t more_bytes);
void pool_take_back(Gpu *gpu, void *memory, size_t bytes);
MemoryUse gpu_memory_use(Device *device, bool reset_peak);
void gpu_trim(Device *device);
// For the backend's own needs, which the statistics leave out.
bk_error *scratch_allocate(Gpu *gpu, size_t bytes, void **memory);
void scratch_free(Gpu *gpu, void *memory);

bk_error *uploader_new(Gpu *gpu);
bk_error *gpu_upload(Device *device, void *to, const void *from, size_t bytes);
bk_error *gpu_download(Device *device, void *to, const void *from, size_t bytes);
bk_error *gpu_synchronize(Device *device);
bool gpu_has_fault(Device *device);
void uploader_trim(Gpu *gpu);
