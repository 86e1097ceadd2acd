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

bk_error *compile_cubin(const char *name, const char *source, int architecture, void **cubin, size_t *bytes) {
    char target[32];
    snprintf(target, sizeof target, "-arch=sm_%d%s", architecture, architecture == 90 ? "a" : "");
    // -minimal (NVRTC 12.4) omits declarations that take much of a small kernel's compile time. -no-cache (12.9) keeps
    // NVRTC from storing what our disk cache has.
    const char *options[] = {target, "-std=c++17", "-default-device", "-w", "-minimal", "-no-cache"};
    const int option_count = COUNT_OF(options) - (compiler_version() < 1209) - (compiler_version() < 1204);
    nvrtcProgram unit = NULL;
    nvrtcResult result = nv.nvrtcCreateProgram(&unit, source, name, 0, NULL, NULL);
    if (result == NVRTC_SUCCESS)
        result = nv.nvrtcCompileProgram(unit, option_count, options);
    if (result == NVRTC_SUCCESS)
        result = nv.nvrtcGetCUBINSize(unit, bytes);
    void *made = result == NVRTC_SUCCESS ? malloc(*bytes) : NULL;
    if (result == NVRTC_SUCCESS)
        result = made ? nv.nvrtcGetCUBIN(unit, made) : NVRTC_ERROR_OUT_OF_MEMORY;
    bk_error *error = result == NVRTC_SUCCESS ? NULL : compiler_error(unit, result, name);
    if (unit)
        nv.nvrtcDestroyProgram(&unit);
    if (error)
        free(made);
    else
        *cubin = made;
    return error;
}
