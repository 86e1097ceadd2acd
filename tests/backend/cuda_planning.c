// Without a GPU: every case's kernels compile under NVRTC, and cuDNN plans its convolutions for a described H100.
#include "tests/backend/cuda/cases.h"

static void skip_if_a_device_is_named(void) {
    const char *device = getenv("BRIKI_DEVICE");
    if (device && *device)
        tap_skip_all("runs where BRIKI_DEVICE is not set");
}

static void do_without(const char *what) {
    const char *required = getenv("BRIKI_REQUIRE_PEERS");
    if (required && strcmp(required, "1") == 0)
        tap_abandon(what);
    tap_skip_all(what);
}

#ifndef HAVE_CUDA
int main(void) {
    skip_if_a_device_is_named();
    do_without("NVIDIA's headers were not found when this was built");
}
#else
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "backends/cuda/jobs.h"

enum { H100_SHARED_BYTES = 232448 };
static const char h100[] =
    "{\"deviceVer\": 900, \"multiProcessorCount\": 132, \"warpSize\": 32, \"maxSharedMemoryPerBlock\": 49152, "
    "\"maxSharedMemoryPerBlockOptin\": 232448, \"reservedSharedMemoryPerBlock\": 1024, \"maxRegistersPerSM\": 65536, "
    "\"maxCtasPerSM\": 32, \"maxThreadsPerBlock\": 1024, \"maxThreadsPerSM\": 2048, \"regsPerBlock\": 65536, "
    "\"maxBlockSize\": [1024, 1024, 64], \"maxGridSize\": [2147483647, 65535, 65535], \"totalGlobalMem\": 85017624576, "
    "\"smClockRateKHz\": 1980000, \"memClockRateKHz\": 2619000, \"l2CacheSize\": 52428800, \"supportCoopLaunch\": 1, "
    "\"pciDeviceId\": 0, \"isTccDriver\": 0, \"cudaDeviceId\": 0, \"driverVer\": 13000, "
    "\"deviceName\": \"NVIDIA H100 80GB HBM3\"}";

static void describe(Gpu *gpu, int architecture, int shared_bytes) {
    *gpu = (Gpu){.architecture = architecture, .processors = 132, .shared_bytes = shared_bytes};
    must(gpu_init_planning(gpu));
    if (nv.cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &gpu->description) ||
        nv.cudnnBackendSetAttribute(gpu->description, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                    sizeof h100, h100) ||
        nv.cudnnBackendFinalize(gpu->description))
        tap_abandon("cuDNN refused the description of a GPU");
}

static bk_error *compile_leaf(void *user, const Kernel *leaf, const Launch *launch, bool joins) {
    (void)user, (void)launch, (void)joins;
    return is_generated(leaf) ? generated_ready(leaf) : NULL;
}

static void check_cases(Gpu *gpu, Case *const *cases, int count) {
    static Kernel *kernels[MAX_CASES];
    static bk_error *errors[MAX_CASES];
    static const Arg args[MAX_CASE_MAPS * MAP_MAX_OPERANDS];
    static bool accepted[MAX_CASES];
    for (int i = 0; i < count; i++)
        if (!(errors[i] = gpu_accepts(&gpu->device, &cases[i]->job, &accepted[i])))
            errors[i] = gpu_prepare(&gpu->device, &cases[i]->job, &kernels[i]);
    for (int i = 0; i < count; i++) {
        if (!errors[i] && kernels[i])
            errors[i] = visit_leaves(kernels[i], &(Launch){.args = args}, compile_leaf, NULL);
        if (!tap_ok(accepted[i] && kernels[i] && !errors[i], "sm_%d %s: %s", gpu->architecture, cases[i]->name,
                    kernels[i] ? kernels[i]->algorithm : "no kernel"))
            TAP_NOTE("%s", errors[i] ? errors[i]->message : "declined");
        release(errors[i]);
        release(kernels[i]);
        kernels[i] = NULL;
    }
}

// Older GPUs have their own branches in the kernels. cuDNN still plans for the H100.
static void check_older(Gpu *gpu, Case *const *cases, int count) {
    static const char *const samples[] = {"map several bf16",
                                          "map several f16",
                                          "map reduced bf16 [6000, 24]",
                                          "row map norm gradient bf16 of 768",
                                          "resample bf16",
                                          "gather bf16",
                                          "scatter add bf16",
                                          "top 5 bf16",
                                          "conv stem f32 t",
                                          "weight grad stem bf16 tuned",
                                          "conv depthwise bf16 tuned normalised",
                                          "overlapping bf16",
                                          "attention windows bf16",
                                          "attention grad short"};
    static Case *chosen[MAX_CASES];
    int kept = 0;
    for (int i = 0; i < count; i++)
        for (int s = 0; s < COUNT_OF(samples); s++)
            if (strstr(cases[i]->name, samples[s]))
                chosen[kept++] = cases[i];
    check_cases(gpu, chosen, kept);
}

static void check_refusals(Gpu *gpu) {
    Kernel *kernel = NULL;
    const Job four_axes = window_job(JOB_CONV, BK_F32, &(Geometry){4, 1, 2, 2, .extent = {3, 3, 3, 3}});
    bk_error *error = gpu_prepare(&gpu->device, &four_axes, &kernel);
    tap_ok(error && error->code == BK_ERROR_UNSUPPORTED && strstr(error->message, "not 4"), "four axes are refused");
    release(error);

    Job mismatched = window_job(JOB_CONV, BK_F32, &(Geometry){2, 1, 8, 8, .extent = {9, 9}, .size = {3, 3}});
    mismatched.views[2].shape[0] = 2;
    error = gpu_prepare(&gpu->device, &mismatched, &kernel);
    if (!tap_ok(error && strstr(error->message, "[1, 8, 9, 9]") && strstr(error->message, "CUDNN_STATUS_BAD_PARAM"),
                "a failure names the shapes and gives cuDNN's reason"))
        TAP_NOTE("%s", error ? error->message : "no error");
    release(error);
}

// Only before this process has compiled anything, so that the child's kernel is its first.
static void check_early_exit(void) {
    const pid_t child = fork();
    if (child == 0) {
        static Gpu gpu;
        static Kernel *kernel;
        alarm(300);
        setenv("BRIKI_CACHE_DIR", "/dev/null", 1);
        describe(&gpu, 90, H100_SHARED_BYTES);
        Job job = window_job(JOB_CONV, BK_BF16, &(Geometry){2, 4, 20, 50, .extent = {12, 12}, .size = {5, 5}});
        job.modes.tune = true;
        must(gpu_prepare(&gpu.device, &job, &kernel));
        nanosleep(&(struct timespec){0, 100000000}, NULL);
        exit(0);
    }
    int status = -1;
    if (!tap_ok(child > 0 && waitpid(child, &status, 0) == child && status == 0,
                "a process can exit while its first kernel compiles"))
        TAP_NOTE("the child gave the wait status %#x", status);
}

int main(int argument_count, char **arguments) {
    skip_if_a_device_is_named();
    alarm(1800); // NVRTC can loop for ever
    bk_error *missing = load_toolkit();
    if (missing)
        do_without(missing->message);
    check_early_exit();
    static Case *cases[MAX_CASES];
    static Gpu hopper, ampere, turing;
    const int count = make_cases(argument_count > 1 ? arguments[1] : NULL, cases);
    describe(&hopper, 90, H100_SHARED_BYTES);
    check_cases(&hopper, cases, count);
    check_refusals(&hopper);
    describe(&ampere, 86, 99 << 10);
    check_older(&ampere, cases, count);
    describe(&turing, 75, 64 << 10);
    check_older(&turing, cases, count);
    return tap_done();
}
#endif
