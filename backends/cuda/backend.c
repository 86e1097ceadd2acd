// The plug-in's table, and opening a GPU.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/jobs.h"
#include "base/hash.h"

enum { MAX_GPUS = 64, OLDEST_ARCHITECTURE = 75 };

extern const Backend bk_plugin_backend;

static int gpu_count(void) {
    int count = 0;
    bk_error *error = load_driver();
    if (!error)
        nv.cuDeviceGetCount(&count);
    release(error);
    return MIN(count, MAX_GPUS);
}

static void gpu_describe(Device *device, Text *description) {
    const Gpu *gpu = (const Gpu *)device;
    const size_t cudnn = nv.cudnnGetVersion(), cublas = nv.cublasLtGetVersion();
    text_add(description, "%s, %.0f GiB, compute capability %d.%d, driver for CUDA %d.%d, ", gpu->model,
             (double)gpu->total_bytes / (1 << 30), gpu->architecture / 10, gpu->architecture % 10,
             nv.driver_version / 1000, nv.driver_version % 1000 / 10);
    text_add(description, "cuDNN %zu.%zu.%zu, cuBLASLt %zu.%zu, NVRTC %d.%d", cudnn / 10000, cudnn / 100 % 100,
             cudnn % 100, cublas / 10000, cublas / 100 % 100, nv.nvrtc_major, nv.nvrtc_minor);
}

bk_error *gpu_init_planning(Gpu *gpu) {
    Text description = {0};
    gpu_describe(&gpu->device, &description);
    gpu->identity = hash_bytes(description.chars, description.length, (uint64_t)gpu->processors);
    const bool described = !description.failed;
    text_free(&description);

    pthread_mutexattr_t recursive;
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&gpu->record_lock, &recursive);
    pthread_mutex_init(&gpu->cudnn_lock, &recursive);
    pthread_mutexattr_destroy(&recursive);
    return described ? programs_new(gpu) : out_of_memory();
}

static bk_error *read_properties(Gpu *gpu) {
    int major = 0, minor = 0;
    CUdevice handle;
    TRY(DRIVER(cuDeviceGet, &handle, gpu->ordinal));
    TRY(DRIVER(cuDeviceGetName, gpu->model, sizeof gpu->model, handle));
    TRY(DRIVER(cuDeviceTotalMem, &gpu->total_bytes, handle));
    TRY(DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle));
    TRY(DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle));
    TRY(DRIVER(cuDeviceGetAttribute, &gpu->processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle));
    TRY(DRIVER(cuDeviceGetAttribute, &gpu->shared_bytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
               handle));
    gpu->architecture = 10 * major + minor;
    if (gpu->architecture < OLDEST_ARCHITECTURE)
        return fail(BK_ERROR_DEVICE, "%s has compute capability %d.%d, but 7.5 or later is needed", gpu->model, major,
                    minor);
    return NULL;
}

static bk_error *join_context(Gpu *gpu) {
    CUdevice handle;
    CUcontext context;
    TRY(DRIVER(cuDeviceGet, &handle, gpu->ordinal));
    TRY(DRIVER(cuDevicePrimaryCtxRetain, &context, handle));
    gpu->context = context;
    return NULL;
}

static bk_error *make_streams(Gpu *gpu) {
    TRY(DRIVER(cuStreamCreate, &gpu->queue, CU_STREAM_NON_BLOCKING));
    TRY(DRIVER(cuStreamCreate, &gpu->recorder, CU_STREAM_NON_BLOCKING));
    TRY(DRIVER(cuEventCreate, &gpu->stopwatch[0], CU_EVENT_DEFAULT));
    return DRIVER(cuEventCreate, &gpu->stopwatch[1], CU_EVENT_DEFAULT);
}

static bk_error *make_fault(Gpu *gpu) {
    void *fault;
    TRY(DRIVER(cuMemHostAlloc, &fault, sizeof(Fault), CU_MEMHOSTALLOC_DEVICEMAP));
    gpu->fault = memset(fault, 0, sizeof(Fault));
    return NULL;
}

static bk_error *make_counters(Gpu *gpu) {
    CUdeviceptr counters;
    TRY(DRIVER(cuMemAlloc, &counters, COUNTER_COUNT * sizeof(unsigned)));
    memcpy(&gpu->counters, &counters, sizeof counters);
    return DRIVER(cuMemsetD8Async, counters, 0, COUNTER_COUNT * sizeof(unsigned), gpu->queue);
}

// Goes on from the first step that has not yet succeeded.
static bk_error *start(Gpu *gpu, int index, int *steps_done) {
    static bk_error *(*const steps[])(Gpu *) = {read_properties, gpu_init_planning, join_context, make_streams,
                                                make_fault,      pool_new,          uploader_new, make_counters,
                                                cudnn_start,     cublas_start};
    if (!*steps_done) {
        *gpu = (Gpu){.device = {.object.references = IMMORTAL, .backend = &bk_plugin_backend}, .ordinal = index};
        snprintf(gpu->device.name, sizeof gpu->device.name, "cuda:%d", index);
    }
    for (; *steps_done < COUNT_OF(steps); ++*steps_done) {
        ON_GPU(gpu);
        TRY(error_prefix(steps[*steps_done](gpu), "cuda:%d did not start", index));
    }
    return NULL;
}

static bk_error *gpu_open(int index, Device **device) {
    static struct {
        Gpu gpu;
        int steps_done;
        bk_error *failure; // kept, since a retry would fail alike. A lack of memory is not kept
    } slots[MAX_GPUS];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    TRY(load_driver());
    const int count = gpu_count();
    if (index < 0 || index >= count)
        return fail(BK_ERROR_DEVICE, "there is no cuda:%d: the driver sees %d GPU%s", index, count,
                    count == 1 ? "" : "s");
    TRY(load_toolkit());
    LOCKED(&lock);
    TRY(retain(slots[index].failure));
    bk_error *error = start(&slots[index].gpu, index, &slots[index].steps_done);
    if (error && error->code != BK_ERROR_MEMORY)
        slots[index].failure = retain(error);
    TRY(error);
    *device = &slots[index].gpu.device;
    return NULL;
}

static bk_error *gpu_stream(Device *device, void **stream) {
    TRY(DRIVER(cuCtxSetCurrent, ((Gpu *)device)->context));
    *stream = ((Gpu *)device)->queue;
    return NULL;
}

static bk_error *gpu_order(Device *device, void *stream, Precedence precedence) {
    Gpu *gpu = (Gpu *)device;
    ON_GPU(gpu);
    CUevent event;
    TRY(DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    bk_error *error = DRIVER(cuEventRecord, event, precedence == QUEUE_FIRST ? gpu->queue : stream);
    if (!error)
        error = DRIVER(cuStreamWaitEvent, precedence == QUEUE_FIRST ? stream : gpu->queue, event, 0);
    nv.cuEventDestroy(event);
    return error;
}

static bk_error *make_kernel(Gpu *gpu, const Job *job, Kernel **kernel) {
    const GpuJob entry = gpu_job(job->kind);
    *kernel = NULL;
    if (job_has_offer(job) && !entry.takes_offers)
        return NULL;
    if (!entry.prepare)
        return fail(BK_ERROR_UNSUPPORTED, "cuda has no kernel for %s. Use the CPU", job_record(job)->name);
    return entry.prepare(gpu, job, kernel);
}

bk_error *gpu_prepare(Device *device, const Job *job, Kernel **kernel) {
    ON_GPU((Gpu *)device);
    TRY(make_kernel((Gpu *)device, job, kernel));
    if (*kernel && job->modes.tune)
        start_compiling(*kernel);
    return NULL;
}

bk_error *gpu_accepts(Device *device, const Job *job, bool *accepted) {
    ON_GPU((Gpu *)device);
    *accepted = false;
    if (gpu_job(job->kind).accepts)
        return gpu_job(job->kind).accepts((Gpu *)device, job, accepted);
    Kernel *kernel;
    TRY(make_kernel((Gpu *)device, job, &kernel));
    *accepted = kernel;
    release(kernel);
    return NULL;
}

BK_API const Backend bk_plugin_backend = {
    .version = BK_VERSION,
    .name = "cuda",
    .is_gpu = true,
    .records_graphs = true,
    .round_trip_cost = 20,
    .longest_row = 4096, // a block holds it in registers
    .open = gpu_open,
    .device_count = gpu_count,
    .describe = gpu_describe,
    .allocate = gpu_allocate,
    .deallocate = gpu_deallocate,
    .memory_use = gpu_memory_use,
    .trim = gpu_trim,
    .upload = gpu_upload,
    .download = gpu_download,
    .synchronize = gpu_synchronize,
    .has_fault = gpu_has_fault,
    .prepare = gpu_prepare,
    .accepts = gpu_accepts,
    .measure_peaks = gpu_measure_peaks,
    .stream = gpu_stream,
    .order = gpu_order,
    .graph_new = gpu_graph_new,
    .graph_launch = gpu_graph_launch,
    .graph_free = gpu_graph_free,
};
