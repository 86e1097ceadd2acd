// Opening a GPU that is short of memory. The driver is made to say so, since filling the card would fail other suites.
#include "tests/backend/harness/harness.h"

#ifndef HAVE_CUDA
int main(void) { tap_skip_all("NVIDIA's headers were not found when this was built"); }
#else
#include "backends/cuda/gpu.h"

extern const Backend bk_plugin_backend;

static CUresult refuse_context(CUcontext *context, CUdevice device) {
    (void)context, (void)device;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult refuse_memory(CUdeviceptr *memory, size_t bytes) {
    (void)memory, (void)bytes;
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static void check_refusal(const char *call) {
    Device *device;
    bk_error *error = bk_plugin_backend.open(0, &device);
    if (!tap_ok(error && error->code == BK_ERROR_MEMORY && strstr(error->message, call), "%s lacks memory", call))
        TAP_NOTE("%s", error ? error->message : "no error");
    release(error);
}

int main(void) {
    require_backend("cuda");
    must(load_driver());
    must(load_toolkit());
    const Nvidia real = nv;
    nv.cuDevicePrimaryCtxRetain = refuse_context;
    check_refusal("cuDevicePrimaryCtxRetain");
    nv = real;
    nv.cuMemAlloc = refuse_memory;
    check_refusal("cuMemAlloc");
    nv = real;

    Device *device;
    Peaks peaks = {0};
    must(bk_plugin_backend.open(0, &device));
    must(bk_plugin_backend.measure_peaks(device, BK_F32, &(JobModes){.workspace_limit = 1 << 20}, &peaks));
    tap_ok(peaks.flops_per_second > 0 && peaks.bytes_per_second > 0, "with memory it opens, and runs kernels");
    return tap_done();
}
#endif
