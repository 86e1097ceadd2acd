// Opening a GPU that is short of memory, busy or old. The driver is made to say so.
#include "tests/backend/harness/harness.h"

#ifndef HAVE_CUDA
int main(void) { tap_skip_all("NVIDIA's headers were not found when this was built"); }
#else
#include "backends/cuda/compile/compiler.h"

extern const Backend bk_plugin_backend;

static CUresult refusal;
static CUresult refuse_context(CUcontext *context, CUdevice device) {
    (void)context, (void)device;
    return refusal;
}

static Nvidia real;
static int claimed_architecture;
static CUresult claim_architecture(int *value, CUdevice_attribute name, CUdevice device) {
    if (name != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR && name != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        return real.cuDeviceGetAttribute(value, name, device);
    *value =
        name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? claimed_architecture / 10 : claimed_architecture % 10;
    return CUDA_SUCCESS;
}

// A null `cause` means that the card is usable.
static void check_probe(const char *cause, const char *name) {
    Text description = {0};
    bool is_open = false;
    bk_error *error = bk_plugin_backend.probe(0, &description, &is_open);
    if (!tap_ok(cause ? error && strstr(error->message, cause) : !error && !is_open, "%s", name))
        TAP_NOTE("%s", error ? error->message : "no error");
    release(error);
    text_free(&description);
}

static void check_old_cards(void) {
    nv.cuDeviceGetAttribute = claim_architecture;
    nv.nvrtc_major = 13;
    claimed_architecture = 52;
    check_probe("6.1 or later", "a Maxwell card is refused");
    claimed_architecture = 61;
    check_probe("nvidia-cudnn-cu12==9.10", "a Pascal card under CUDA 13 is told its wheels");
    nv = real;
    const Gpu future = {.architecture = 990};
    const int target = compiler_target(&future);
    tap_ok(target >= 90 && target < 990, "a card that NVRTC does not know gets the PTX of sm_%d", target);
}

static CUresult refuse_memory(CUdeviceptr *memory, size_t bytes) {
    (void)memory, (void)bytes;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static void check_refusal(int32_t code, const char *cause) {
    Device *device;
    bk_error *error = bk_plugin_backend.open(0, &device);
    if (!tap_ok(error && error->code == code && strstr(error->message, cause), "opening fails and says: %s", cause))
        TAP_NOTE("%s", error ? error->message : "no error");
    release(error);
}

int main(void) {
    require_backend("cuda");
    must(load_driver());
    must(load_toolkit());
    real = nv;
    if (!getenv("BRIKI_CUDA_IMITATE"))
        check_old_cards();
    nv.cuDevicePrimaryCtxRetain = refuse_context;
    refusal = CUDA_ERROR_DEVICE_UNAVAILABLE;
    check_probe(NULL, "a busy card is usable, and probing does not take it");
    check_refusal(BK_ERROR_DEVICE, "is busy");
    refusal = CUDA_ERROR_OUT_OF_MEMORY;
    check_refusal(BK_ERROR_MEMORY, "cuDevicePrimaryCtxRetain");
    nv = real;
    nv.cuMemAlloc = refuse_memory;
    check_refusal(BK_ERROR_MEMORY, "cuMemAlloc");
    nv = real;

    Device *device;
    Peaks peaks = {0};
    must(bk_plugin_backend.open(0, &device));
    must(bk_plugin_backend.measure_peaks(device, BK_F32, &(JobModes){.workspace_limit = 1 << 20}, &peaks));
    tap_ok(peaks.flops_per_second > 0 && peaks.bytes_per_second > 0, "with memory it opens, and runs kernels");
    return tap_done();
}
#endif
