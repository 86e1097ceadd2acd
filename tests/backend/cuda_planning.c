// Without a GPU: every case's kernels compile for an H100, every kind of kernel for each other card, and cuDNN plans
// all convolutions for a description of each. Under CUDA 12 and cuDNN 9.10, the cards are those that only these serve.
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

// From NVIDIA's data sheets and its table of compute capabilities.
typedef struct {
    const char *name;
    int architecture, processors, shared_kibibytes, blocks, threads, cache_kibibytes, bus_bits, gibibytes;
} Card;

static const Card h100 = {"NVIDIA H100 80GB HBM3", 90, 132, 227, 32, 2048, 51200, 5120, 80};
static const Card other_cards[] = {
    {"NVIDIA GeForce GTX 1080 Ti", 61, 28, 48, 32, 2048, 2816, 352, 11},
    {"Tesla V100-SXM2-16GB", 70, 80, 96, 32, 2048, 6144, 4096, 16},
    {"Tesla T4", 75, 40, 64, 16, 1024, 4096, 256, 15},
    {"NVIDIA A100-SXM4-40GB", 80, 108, 163, 32, 2048, 40960, 5120, 40},
    {"NVIDIA GeForce RTX 3090", 86, 82, 99, 16, 1536, 6144, 384, 24},
    {"NVIDIA GeForce RTX 4090", 89, 128, 99, 24, 1536, 73728, 384, 24},
    {"NVIDIA B200", 100, 148, 227, 32, 2048, 129536, 8192, 179},
    {"NVIDIA GeForce RTX 5090", 120, 170, 99, 24, 1536, 98304, 512, 32},
};

static void describe(Gpu *gpu, const Card *card) {
    *gpu = (Gpu){.architecture = card->architecture,
                 .real_architecture = card->architecture,
                 .processors = card->processors,
                 .shared_bytes = card->shared_kibibytes << 10};
    must(gpu_init_planning(gpu));
    char json[1024];
    snprintf(json, sizeof json,
             "{\"deviceName\": \"%s\", \"deviceVer\": %d, \"multiProcessorCount\": %d, "
             "\"maxSharedMemoryPerBlockOptin\": %d, \"reservedSharedMemoryPerBlock\": %d, \"maxCtasPerSM\": %d, "
             "\"maxThreadsPerSM\": %d, \"l2CacheSize\": %d, \"memoryBusWidth\": %d, \"totalGlobalMem\": %lld, "
             "\"warpSize\": 32, \"maxSharedMemoryPerBlock\": 49152, \"maxRegistersPerSM\": 65536, "
             "\"maxThreadsPerBlock\": 1024, \"regsPerBlock\": 65536, \"maxBlockSize\": [1024, 1024, 64], "
             "\"maxGridSize\": [2147483647, 65535, 65535], \"smClockRateKHz\": 1700000, \"memClockRateKHz\": 2600000, "
             "\"supportCoopLaunch\": 1, \"pciDeviceId\": 0, \"isTccDriver\": 0, \"cudaDeviceId\": 0, "
             "\"driverVer\": 13000}",
             card->name, card->architecture / 10 * 100 + card->architecture % 10 * 10, card->processors,
             gpu->shared_bytes, card->architecture >= 80 ? RESERVED_SHARED_BYTES : 0, card->blocks, card->threads,
             card->cache_kibibytes << 10, card->bus_bits, (long long)card->gibibytes << 30);
    if (nv.cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &gpu->description) ||
        nv.cudnnBackendSetAttribute(gpu->description, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                                    (int64_t)strlen(json) + 1, json) ||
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

static bool is_among(const Case *one, const char *const *parts, int count) {
    bool is_found = false;
    for (int i = 0; i < count; i++)
        is_found |= strstr(one->name, parts[i]) != NULL;
    return is_found;
}

// One case for each kind of job, in a half type if it has one, and one for each other template.
static void check_kinds_of_kernel(Gpu *gpu, Case *const *cases, int count) {
    static const char *const templates[] = {"map reduced bf16 [6000, 24]",
                                            "map several f16",
                                            "row map norm gradient bf16 of 768",
                                            "conv stem f32 tf32",
                                            "weight grad first 7x7 bf16 tuned masked",
                                            "conv 3x3 f16 tuned",
                                            "weight grad stem bf16 tuned",
                                            "conv depthwise bf16 tuned normalised"};
    static Case *chosen[MAX_CASES];
    Case *by_kind[JOB_KIND_COUNT] = {0};
    int kept = 0;
    for (int i = 0; i < count; i++) {
        Case **best = &by_kind[cases[i]->job.kind];
        if (cases[i]->needs_tensor_cores && !has_tensor_cores(gpu, cases[i]->job.views[0].dtype))
            continue;
        if (is_among(cases[i], templates, COUNT_OF(templates)))
            chosen[kept++] = cases[i];
        else if (!*best || (!strstr((*best)->name, " f16") && strstr(cases[i]->name, " f16")))
            *best = cases[i];
    }
    for (int kind = 0; kind < JOB_KIND_COUNT; kind++)
        if (by_kind[kind])
            chosen[kept++] = by_kind[kind];
    check_cases(gpu, chosen, kept);
}

// Nothing is tuned or run, so nothing compiles.
static void check_convolutions(Gpu *gpu, Case *const *cases, int count) {
    int planned = 0, failed = 0;
    for (int i = 0; i < count; i++) {
        if (!job_record(&cases[i]->job)->is_convolution || cases[i]->job.modes.tune)
            continue;
        Kernel *kernel = NULL;
        bk_error *error = gpu_prepare_library(gpu, &cases[i]->job, &kernel);
        if (error)
            TAP_NOTE("%s: %s", cases[i]->name, error->message);
        planned += kernel != NULL;
        failed += !kernel;
        release(error);
        release(kernel);
    }
    tap_ok(!failed, "sm_%d: cuDNN plans %d convolutions", gpu->architecture, planned);
}

static void check_pooled_convolution(Gpu *gpu) {
    Job jobs[] = {
        window_job(JOB_CONV, BK_F16, &(Geometry){2, 4, 1, 20, .extent = {28, 28}, .size = {5, 5}}),
        window_job(JOB_MAX_POOL, BK_F16, &(Geometry){2, 4, 20, .extent = {24, 24}, .size = {2, 2}, .stride = {2, 2}})};
    Kernel *kernel;
    int taken;
    must(gpu_prepare_chain(&gpu->device, jobs, COUNT_OF(jobs), &taken, &kernel));
    if (kernel)
        must(generated_ready(kernel));
    tap_ok((kernel != NULL) == has_tensor_cores(gpu, BK_F16), "sm_%d: a convolution and its pooling are %s",
           gpu->architecture, kernel ? kernel->algorithm : "two kernels");
    release(kernel);
}

// Too large for the reference backend, so tests/gpu runs it.
static void check_padded_convolutions(Gpu *gpu) {
    static Case padded = {"padded channels"};
    for (JobKind kind = JOB_CONV; kind <= JOB_CONV_WEIGHT_GRAD; kind++) {
        padded.job = window_job(kind, BK_F16, &(Geometry){2, 64, 75, 150, 3, .extent = {25, 18}, .size = {3, 3}});
        padded.job.modes.tune = true;
        check_cases(gpu, (Case *[]){&padded}, 1);
    }
}

static size_t claimed_version;
static size_t claim_version(void) { return claimed_version; }

// What runs in f32 has a conversion after it.
static void check_faulty_versions(Gpu *gpu) {
    const Nvidia real = nv;
    const Geometry volume = {3, 1, 8, 8, .extent = {6, 6, 6}, .size = {3, 3, 3}};
    const Job job = window_job(JOB_CONV, BK_F16, &volume);
    nv.cudnnGetVersion = claim_version;
    for (claimed_version = 90700; claimed_version <= 91500; claimed_version += 100) {
        Kernel *kernel = NULL;
        must(gpu_prepare_library(gpu, &job, &kernel));
        const bool is_faulty = claimed_version > 90700 && claimed_version < 91500;
        tap_ok((strstr(kernel->algorithm, "+ map") != NULL) == is_faulty, "cuDNN %zu has 3-D halves as: %s",
               claimed_version, kernel->algorithm);
        release(kernel);
    }
    nv = real;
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
        describe(&gpu, &h100);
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
    const bool is_old = nv.nvrtc_major == 12 && nv.cudnnGetVersion() < 91100;
    if (!is_old)
        check_early_exit();
    static Case *cases[MAX_CASES];
    static Gpu hopper, others[COUNT_OF(other_cards)];
    const int count = make_cases(argument_count > 1 ? arguments[1] : NULL, cases);
    if (!is_old) {
        describe(&hopper, &h100);
        check_cases(&hopper, cases, count);
        check_pooled_convolution(&hopper);
        check_padded_convolutions(&hopper);
        check_refusals(&hopper);
        check_faulty_versions(&hopper);
    }
    for (int i = 0; i < COUNT_OF(other_cards); i++) {
        if (is_old != (other_cards[i].architecture < 75))
            continue;
        describe(&others[i], &other_cards[i]);
        check_kinds_of_kernel(&others[i], cases, count);
        check_pooled_convolution(&others[i]);
        check_padded_convolutions(&others[i]);
        check_convolutions(&others[i], cases, count);
    }
    return tap_done();
}
#endif
