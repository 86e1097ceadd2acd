// The plug-in's table, and opening a GPU.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/jobs.h"
#include "backends/cuda/runtime/backlog.h"
#include "base/hash.h"

enum { MAX_GPUS = 64 };

extern const Backend bk_plugin_backend;

static int gpu_count(void) {
    int count = 0;
    bk_error *error = load_driver();
    if (!error)
        nv.cuDeviceGetCount(&count);
    release(error);
    return MIN(count, MAX_GPUS);
}

static bk_error *find_card(int index, Gpu *gpu) {
    TRY(load_driver());
    const int count = gpu_count();
    if (index < 0 || index >= count)
        return fail(BK_ERROR_DEVICE, "there is no cuda:%d: the driver sees %d GPU%s", index, count,
                    count == 1 ? "" : "s");
    *gpu = (Gpu){.device = {.object.references = IMMORTAL, .backend = &bk_plugin_backend}, .ordinal = index};
    snprintf(gpu->device.name, sizeof gpu->device.name, "cuda:%d", index);
    return read_card(gpu);
}

static void gpu_describe(Device *device, Text *description) { describe_card((const Gpu *)device, description); }

bk_error *gpu_init_planning(Gpu *gpu) {
    Text description = {0};
    describe_card(gpu, &description);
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

static bk_error *join_context(Gpu *gpu) {
    CUdevice handle;
    CUcontext context;
    TRY(DRIVER(cuDeviceGet, &handle, gpu->ordinal));
    const CUresult result = nv.cuDevicePrimaryCtxRetain(&context, handle);
    if (result == CUDA_ERROR_DEVICE_UNAVAILABLE)
        return fail(BK_ERROR_DEVICE,
                    "%s is busy: another process holds it in exclusive mode. Wait for that process (see nvidia-smi), "
                    "pick a free GPU with CUDA_VISIBLE_DEVICES, or ask for the CPU with BRIKI_DEVICE=cpu",
                    gpu->model);
    TRY(driver_error(result, "cuDevicePrimaryCtxRetain"));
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

static bk_error *(*const opening_steps[])(Gpu *) = {join_context, gpu_init_planning, make_streams, make_fault,
                                                    backlog_new,  pool_new,          uploader_new, make_counters,
                                                    cudnn_start,  cublas_start};

static struct {
    Gpu gpu;
    atomic_int steps_done;
} slots[MAX_GPUS];

static bk_error *gpu_probe(int index, Text *description, bool *is_open) {
    Gpu gpu = {0};
    TRY(find_card(index, &gpu));
    describe_card(&gpu, description);
    *is_open = slots[index].steps_done == COUNT_OF(opening_steps);
    return NULL;
}

// A GPU may be busy or full for a while, so each call goes on from the first step that has not yet succeeded.
static bk_error *gpu_open(int index, Device **device) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    LOCKED(&lock);
    if (index < 0 || index >= MAX_GPUS || !slots[index].steps_done) {
        Gpu found = {0};
        TRY(find_card(index, &found));
        slots[index].gpu = found;
    }
    Gpu *gpu = &slots[index].gpu;
    for (atomic_int *done = &slots[index].steps_done; *done < COUNT_OF(opening_steps); ++*done) {
        ON_GPU(gpu);
        TRY(error_prefix(opening_steps[*done](gpu), "cuda:%d did not start", index));
    }
    *device = &gpu->device;
    return NULL;
}

// ---- What uses the queue, after the backlog ----

static bk_error *upload(Device *device, void *to, const void *from, size_t bytes) {
    TRY(backlog_drain((Gpu *)device));
    return gpu_upload(device, to, from, bytes);
}

static bk_error *download(Device *device, void *to, const void *from, size_t bytes) {
    TRY(backlog_drain((Gpu *)device));
    return gpu_download(device, to, from, bytes);
}

static bk_error *synchronize(Device *device) {
    TRY(backlog_drain((Gpu *)device));
    return gpu_synchronize(device);
}

static bk_error *graph_launch(Graph *graph, const GraphStep *steps, const int *changed, int changed_count) {
    TRY(backlog_drain(gpu_of_graph(graph)));
    return gpu_graph_launch(graph, steps, changed, changed_count);
}

static bk_error *gpu_stream(Device *device, void **stream) {
    TRY(backlog_close(device));
    TRY(DRIVER(cuCtxSetCurrent, ((Gpu *)device)->context));
    *stream = ((Gpu *)device)->queue;
    return NULL;
}

static bk_error *gpu_order(Device *device, void *stream, Precedence precedence) {
    Gpu *gpu = (Gpu *)device;
    TRY(backlog_drain(gpu));
    ON_GPU(gpu);
    CUevent event;
    TRY(DRIVER(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    bk_error *error = DRIVER(cuEventRecord, event, precedence == QUEUE_FIRST ? gpu->queue : stream);
    if (!error)
        error = DRIVER(cuStreamWaitEvent, precedence == QUEUE_FIRST ? stream : gpu->queue, event, 0);
    nv.cuEventDestroy(event);
    return error;
}

static void trim(Device *device) {
    backlog_flush((Gpu *)device);
    gpu_trim(device);
}

// ---- Kernels ----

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

bk_error *gpu_prepare_chain(Device *device, const Job *jobs, int count, int *taken, Kernel **kernel) {
    ON_GPU((Gpu *)device);
    *kernel = NULL;
    *taken = MIN(count, 2);
    return gpu_prepare_pair((Gpu *)device, &jobs[0], &jobs[1], kernel);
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
    .probe = gpu_probe,
    .run = backlog_run,
    .share_memory = backlog_close,
    .device_count = gpu_count,
    .describe = gpu_describe,
    .allocate = backlog_allocate,
    .deallocate = backlog_deallocate,
    .memory_use = gpu_memory_use,
    .trim = trim,
    .upload = upload,
    .download = download,
    .synchronize = synchronize,
    .has_fault = gpu_has_fault,
    .prepare = gpu_prepare,
    .accepts = gpu_accepts,
    .prepare_chain = gpu_prepare_chain,
    .measure_peaks = gpu_measure_peaks,
    .stream = gpu_stream,
    .order = gpu_order,
    .graph_new = gpu_graph_new,
    .graph_launch = graph_launch,
    .graph_free = gpu_graph_free,
};
