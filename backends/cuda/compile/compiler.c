#include "backends/cuda/compile/compiler.h"

#include <stdio.h>
#include <stdlib.h>

static bk_error *compiler_error(nvrtcProgram unit, nvrtcResult result, const char *name) {
    size_t bytes = 0;
    char *log = unit && nv.nvrtcGetProgramLogSize(unit, &bytes) == NVRTC_SUCCESS ? calloc(1, bytes + 1) : NULL;
    if (log)
        nv.nvrtcGetProgramLog(unit, log);
    bk_error *error = fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? BK_ERROR_MEMORY : BK_ERROR_DEVICE,
                           "NVRTC %d.%d did not compile the kernel %s: %s\n%.2000s", nv.nvrtc_major, nv.nvrtc_minor,
                           name, nv.nvrtcGetErrorString(result), log ? log : "");
    free(log);
    return error;
}

int compiler_target(const Gpu *gpu) {
    int known[64], count = 0;
    if (nv.nvrtcGetNumSupportedArchs(&count) || count < 1 || count > COUNT_OF(known) ||
        nv.nvrtcGetSupportedArchs(known))
        return gpu->architecture;
    while (count > 1 && known[count - 1] > gpu->architecture) // they ascend
        count--;
    return known[count - 1];
}

static bk_error *run_nvrtc(const char *name, const char *source, int target, bool as_ptx, void **code, size_t *bytes) {
    char architecture[32];
    snprintf(architecture, sizeof architecture, "-arch=%s_%d%s", as_ptx ? "compute" : "sm", target,
             target == 90 && !as_ptx ? "a" : "");
    // -minimal (NVRTC 12.4) omits declarations that take much of a small kernel's compile time. -no-cache (12.9) keeps
    // NVRTC from storing what our disk cache has.
    const char *options[] = {architecture, "-std=c++17", "-default-device", "-w", "-minimal", "-no-cache"};
    const int option_count = COUNT_OF(options) - (compiler_version() < 1209) - (compiler_version() < 1204);
    nvrtcProgram unit = NULL;
    nvrtcResult result = nv.nvrtcCreateProgram(&unit, source, name, 0, NULL, NULL);
    if (result == NVRTC_SUCCESS)
        result = nv.nvrtcCompileProgram(unit, option_count, options);
    if (result == NVRTC_SUCCESS)
        result = (as_ptx ? nv.nvrtcGetPTXSize : nv.nvrtcGetCUBINSize)(unit, bytes);
    void *made = result == NVRTC_SUCCESS ? malloc(*bytes) : NULL;
    if (result == NVRTC_SUCCESS)
        result = made ? (as_ptx ? nv.nvrtcGetPTX : nv.nvrtcGetCUBIN)(unit, made) : NVRTC_ERROR_OUT_OF_MEMORY;
    bk_error *error = result == NVRTC_SUCCESS ? NULL : compiler_error(unit, result, name);
    if (unit)
        nv.nvrtcDestroyProgram(&unit);
    if (error)
        free(made);
    else
        *code = made;
    return error;
}

static bk_error *link_ptx(CUlinkState linker, const char *name, void *ptx, void **cubin, size_t *bytes) {
    void *linked;
    TRY(DRIVER(cuLinkAddData, linker, CU_JIT_INPUT_PTX, ptx, *bytes, name, 0, NULL, NULL));
    TRY(DRIVER(cuLinkComplete, linker, &linked, bytes));
    void *copy = malloc(*bytes);
    if (!copy)
        return out_of_memory();
    *cubin = memcpy(copy, linked, *bytes);
    return NULL;
}

bk_error *compile_cubin(Gpu *gpu, const char *name, const char *source, void **cubin, size_t *bytes) {
    const int target = compiler_target(gpu);
    if (target == gpu->real_architecture || !gpu->context)
        return run_nvrtc(name, source, target, false, cubin, bytes);
    void *ptx = NULL;
    TRY(run_nvrtc(name, source, target, true, &ptx, bytes));
    ON_GPU(gpu);
    CUlinkState linker = NULL;
    bk_error *error = DRIVER(cuLinkCreate, 0, NULL, NULL, &linker);
    if (!error) {
        error = link_ptx(linker, name, ptx, cubin, bytes);
        nv.cuLinkDestroy(linker);
    }
    free(ptx);
    return error_prefix(error, "the driver did not translate the kernel %s for %s", name, gpu->model);
}
