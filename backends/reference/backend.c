#include <stdio.h>
#include <stdlib.h>

#include "backends/common/host.h"
#include "backends/reference/reference.h"
#include "base/platform.h"

typedef struct {
    Kernel kernel;
    Job job;
    Taps taps;
    Map maps[];
} ReferenceKernel;

bk_error *reference_maps(const Job *job, const Arg *args) {
    for (int i = 0; i < job->map_count; i++, args += map_operand_count(job->maps))
        TRY(reference_map(&job->maps[i], args));
    return NULL;
}

static bk_error *run(const Kernel *base, const Launch *launch) {
    const ReferenceKernel *kernel = (const ReferenceKernel *)base;
    const ReferenceJob entry = reference_job(kernel->job.kind);
    if (entry.run)
        return entry.run(&kernel->job, launch->args);
    entry.run_with_taps(&kernel->job, &kernel->taps, launch->args);
    return NULL;
}

static void destroy_kernel(void *object) {
    taps_free(&((ReferenceKernel *)object)->taps);
    free(object);
}

static bk_error *prepare(Device *device, const Job *job, Kernel **result) {
    static const ObjectKind kind = {"kernel", destroy_kernel};
    (void)device;
    *result = NULL;
    const ReferenceJob entry = reference_job(job->kind);
    if (job_has_offer(job) || (!entry.run && !entry.run_with_taps))
        return NULL;
    const size_t map_bytes = (size_t)job->map_count * sizeof(Map);
    ReferenceKernel *kernel = object_new(&kind, sizeof *kernel + map_bytes);
    if (!kernel)
        return out_of_memory();
    kernel->kernel.run = run;
    snprintf(kernel->kernel.algorithm, sizeof kernel->kernel.algorithm, "reference");
    kernel->job = *job;
    kernel->job.maps = map_bytes ? memcpy(kernel->maps, job->maps, map_bytes) : NULL;
    bk_error *error = NULL;
    if (entry.run_with_taps)
        error = taps_new(&job->resample, job->views[0].shape[1], job->views[1].shape[1], &kernel->taps);
    if (error)
        release(kernel);
    else
        *result = &kernel->kernel;
    return error;
}

static atomic_int_fast64_t bytes_in_use, peak_bytes;

static bk_error *allocate(Device *device, size_t bytes, void **memory) {
    if (!machine_could_hold(bytes) || posix_memalign(memory, 64, MAX(bytes, 1)))
        return fail(BK_ERROR_MEMORY, "out of memory on %s: cannot allocate %zu bytes", device->name, bytes);
    const int_fast64_t in_use = atomic_fetch_add(&bytes_in_use, bytes) + (int_fast64_t)bytes;
    int_fast64_t peak = peak_bytes;
    while (peak < in_use && !atomic_compare_exchange_weak(&peak_bytes, &peak, in_use))
        continue;
    return NULL;
}

static void deallocate(Device *device, void *memory, size_t bytes) {
    (void)device;
    bytes_in_use -= (int_fast64_t)bytes;
    free(memory);
}

static MemoryUse memory_use(Device *device, bool reset_peak) {
    (void)device;
    const MemoryUse use = {.in_use = bytes_in_use, .peak = peak_bytes, .reserved = bytes_in_use};
    if (reset_peak)
        peak_bytes = use.in_use;
    return use;
}

static void trim(Device *device) { (void)device; }

static bk_error *open_device(int index, Device **device) {
    static Device only = {.object.references = IMMORTAL, .backend = &reference_backend, .name = "reference"};
    if (index)
        return fail(BK_ERROR_DEVICE, "there is no device reference:%d. Use \"reference\".", index);
    *device = &only;
    return NULL;
}

static void describe(Device *device, Text *description) {
    (void)device;
    text_add(description, "plain loops on one thread, for checking the other backends");
}

const Backend reference_backend = {
    .version = BK_VERSION,
    .name = "reference",
    .host_memory = true,
    .integer_kernels = true,
    .round_trip_cost = 20, // as on a GPU, so that its plans can be checked without one
    .longest_row = 4096,   // likewise
    .open = open_device,
    .device_count = host_device_count,
    .describe = describe,
    .allocate = allocate,
    .deallocate = deallocate,
    .memory_use = memory_use,
    .trim = trim,
    .upload = host_copy,
    .download = host_copy,
    .synchronize = host_synchronize,
    .prepare = prepare,
};
