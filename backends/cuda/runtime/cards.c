// What a card is and whether it can be used, found without taking it.
#include <stdlib.h>

#include "backends/cuda/gpu.h"

enum { OLDEST_ARCHITECTURE = 61, CUDNN_WITHOUT_PASCAL = 91100 };

// For tests: generates code and picks kernels as for an older card. One before 8.0 also goes without the driver's
// pools, as a virtual slice of it does.
static bk_error *imitate(Gpu *gpu, const char *wanted) {
    static const struct {
        const char *name;
        int architecture, shared_kibibytes;
    } cards[] = {{"61", 61, 48}, {"70", 70, 96}, {"75", 75, 64}, {"80", 80, 163}, {"86", 86, 99}, {"89", 89, 99}};
    for (int i = 0; i < COUNT_OF(cards); i++)
        if (strcmp(wanted, cards[i].name) == 0 && cards[i].architecture <= gpu->architecture) {
            gpu->architecture = cards[i].architecture;
            gpu->shared_bytes = MIN(gpu->shared_bytes, cards[i].shared_kibibytes << 10);
            gpu->has_pools &= gpu->architecture >= 80;
            return NULL;
        }
    return fail(BK_ERROR_ARGUMENT, "BRIKI_CUDA_IMITATE is '%s'. Give 61, 70, 75, 80, 86 or 89, and at most %d", wanted,
                gpu->architecture);
}

static bk_error *check_toolkit(const Gpu *gpu) {
    TRY(load_toolkit());
    const bool is_dropped = gpu->real_architecture < OLDEST_FOR_NEW_TOOLKITS &&
                            (nv.nvrtc_major > 12 || nv.cudnnGetVersion() >= CUDNN_WITHOUT_PASCAL);
    if (!is_dropped)
        return NULL;
    return fail(BK_ERROR_DEVICE, "%s needs CUDA 12 and cuDNN 9.10 or earlier, but has CUDA %d and cuDNN 9.%zu. %s",
                gpu->model, nv.nvrtc_major, nv.cudnnGetVersion() / 100 % 100, toolkit_cure());
}

bk_error *read_card(Gpu *gpu) {
    CUdevice handle;
    TRY(DRIVER(cuDeviceGet, &handle, gpu->ordinal));
    TRY(DRIVER(cuDeviceGetName, gpu->model, sizeof gpu->model, handle));
    TRY(DRIVER(cuDeviceTotalMem, &gpu->total_bytes, handle));
    gpu->architecture = gpu->real_architecture = card_architecture(gpu->ordinal);
    gpu->processors = card_attribute(gpu->ordinal, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    gpu->shared_bytes = MAX(card_attribute(gpu->ordinal, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                            card_attribute(gpu->ordinal, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK));
    gpu->has_pools = card_attribute(gpu->ordinal, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
    if (gpu->architecture < OLDEST_ARCHITECTURE)
        return fail(BK_ERROR_DEVICE, "%s has compute capability %d.%d, but 6.1 or later is needed", gpu->model,
                    gpu->architecture / 10, gpu->architecture % 10);
    if (card_attribute(gpu->ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) == CU_COMPUTEMODE_PROHIBITED)
        return fail(BK_ERROR_DEVICE, "%s is closed to computing. Run `nvidia-smi -c DEFAULT` as root", gpu->model);
    const char *imitated = getenv("BRIKI_CUDA_IMITATE");
    if (imitated && *imitated)
        TRY(imitate(gpu, imitated));
    return check_toolkit(gpu);
}

void describe_card(const Gpu *gpu, Text *description) {
    const size_t cudnn = nv.cudnnGetVersion(), cublas = nv.cublasLtGetVersion();
    text_add(description, "%s, %.0f GiB, %scompute capability %d.%d, driver for CUDA %d.%d, ", gpu->model,
             (double)gpu->total_bytes / (1 << 30), gpu->architecture < gpu->real_architecture ? "imitating " : "",
             gpu->architecture / 10, gpu->architecture % 10, nv.driver_version / 1000, nv.driver_version % 1000 / 10);
    text_add(description, "cuDNN %zu.%zu.%zu, cuBLASLt %zu.%zu, NVRTC %d.%d", cudnn / 10000, cudnn / 100 % 100,
             cudnn % 100, cublas / 10000, cublas / 100 % 100, nv.nvrtc_major, nv.nvrtc_minor);
}
