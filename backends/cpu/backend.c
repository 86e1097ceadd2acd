// The CPU backend's table, and the route from a job to the code that prepares it.
#include "backends/common/host.h"
#include "backends/cpu/allocator.h"
#include "backends/cpu/extensions.h"
#include "backends/cpu/jobs.h"
#include "backends/cpu/offers.h"
#include "backends/cpu/pool.h"
#include "backends/cpu/variant.h"

static Device cpu_device = {.object = {.references = IMMORTAL}, .backend = &cpu_backend, .name = "cpu"};

static bk_error *open_device(int index, Device **device) {
    if (index != 0)
        return fail(BK_ERROR_DEVICE, "there is no device cpu:%d: all cores together are the device \"cpu\"", index);
    const InstructionSet *set;
    TRY(choose_instruction_set(&set));
    TRY(check_extensions_setting());
    TRY(pool_check_environment());
    *device = &cpu_device;
    return NULL;
}

static void describe(Device *device, Text *description) {
    (void)device;
    const InstructionSet *set;
    bk_error *error = choose_instruction_set(&set);
    const int threads = cpu_thread_count();
    if (error)
        text_add(description, "%s", error->message);
    else
        text_add(description, "%s kernels, %d thread%s", set->name, threads, threads == 1 ? "" : "s");
    if (!error && set->f32->dot_product(BK_BF16))
        text_add(description, ", bf16 by %s", set->f32->dot_product(BK_BF16));
    if (!error)
        text_add(description, ", int8 by %s", set->f32->dot_product(BK_U8));
    release(error);
}

static bk_error *prepare_untuned(const Job *job, Kernel **kernel) {
    Device *reference;
    TRY(reference_backend.open(0, &reference));
    return reference_backend.prepare(reference, job, kernel);
}

bk_error *cpu_prepare(const Job *job, Kernel **kernel) {
    const InstructionSet *set;
    TRY(choose_instruction_set(&set));
    *kernel = NULL;
    const DType dtype = job->views[0].dtype;
    const Prepare plain = plain_preparer(job->kind);
    if (plain)
        return job_has_offer(job) ? NULL : plain(job, kernel);
    if (!offers_have_room(job) || (spread_stride(job) && !has_narrow_inputs(job)))
        return NULL;
    if (has_narrow_inputs(job))
        TRY(set->f32->prepare_for_narrow(job, kernel));
    else if (dtype_is_float(dtype))
        TRY((dtype == BK_F32 ? set->f32 : set->f64)->prepare(job, kernel));
    return *kernel || job_has_offer(job) ? NULL : prepare_untuned(job, kernel);
}

static bk_error *prepare(Device *device, const Job *job, Kernel **kernel) {
    (void)device;
    return cpu_prepare(job, kernel);
}

const Backend cpu_backend = {
    .version = BK_VERSION,
    .name = "cpu",
    .host_memory = true,
    .integer_kernels = true,
    .converts_results = true,
    .lends_scalars = true,
    .fuses_epilogues = true,
    .round_trip_cost = 8,
    .most_repeats = 8,
    .longest_row = 4096, // longer ones may be too few to keep all threads busy
    .open = open_device,
    .device_count = host_device_count,
    .describe = describe,
    .allocate = cpu_allocate,
    .deallocate = cpu_deallocate,
    .memory_use = cpu_memory_use,
    .trim = cpu_trim,
    .upload = host_copy,
    .download = host_copy,
    .synchronize = host_synchronize,
    .prepare = prepare,
    .prepare_chain = cpu_prepare_chain,
    .measure_peaks = cpu_measure_peaks,
};
