#include "backends/cuda/runtime/libraries.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/platform.h"
#include "base/text.h"

enum { OLDEST_DRIVER = 12030, CUDNN_GENERATION = 9 };

#define DRIVER_CURE "Install NVIDIA's driver, version 545 or later"
#define CUFFT_CURE                                                                                                     \
    "Run `pip install nvidia-cufft` (beside cuDNN for CUDA 12: nvidia-cufft-cu12), or list its folder in "             \
    "BRIKI_CUDA_PATH"
#define OR_PATH "`, or list the libraries' folders in BRIKI_CUDA_PATH"

Nvidia nv;

int card_attribute(int ordinal, CUdevice_attribute name) {
    int value = 0;
    CUdevice handle;
    if (nv.cuDeviceGet(&handle, ordinal) == CUDA_SUCCESS)
        nv.cuDeviceGetAttribute(&value, name, handle);
    return value;
}

int card_architecture(int ordinal) {
    return 10 * card_attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
           card_attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

const char *toolkit_cure(void) {
    int count = 0, newest = 0;
    if (nv.driver_version)
        nv.cuDeviceGetCount(&count);
    for (int i = 0; i < count; i++)
        newest = MAX(newest, card_architecture(i));
    if (count && newest < OLDEST_FOR_NEW_TOOLKITS)
        return "Run `pip install 'nvidia-cudnn-cu12==9.10.*' nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12" OR_PATH;
    if (count && nv.driver_version < 13000)
        return "Run `pip install nvidia-cudnn-cu12 nvidia-cublas-cu12 nvidia-cuda-nvrtc-cu12" OR_PATH;
    return "Run `pip install nvidia-cudnn-cu13 nvidia-cublas nvidia-cuda-nvrtc" OR_PATH;
}

typedef struct {
    const char *name;
    void *slot;
} Symbol;
#define QUOTE(name) #name
#define SYMBOL(name) {QUOTE(name), &nv.name},

// Adds the folders that match `pattern` under each of the colon-separated `roots`.
static void add_folders(glob_t *folders, const char *roots, const char *pattern) {
    while (*roots) {
        const int length = (int)strcspn(roots, ":");
        char full[PATH_MAX];
        if (length && snprintf(full, sizeof full, "%.*s%s", length, roots, pattern) < (int)sizeof full)
            glob(full, GLOB_BRACE | GLOB_ONLYDIR | (folders->gl_pathc ? GLOB_APPEND : 0), NULL, folders);
        roots += length + (roots[length] == ':');
    }
}

#define WHEELS "/nvidia/{cudnn,cu13,cublas,cufft,cuda_nvrtc}/lib"
#define PREFIX_WHEELS "/lib/python3*/{site,dist}-packages" WHEELS

static void find_toolkit_folders(glob_t *folders) {
    char path[PATH_MAX];
    if (library_folder(path, sizeof path)) // in site-packages, or in a checkout's build/lib
        add_folders(folders, path, "/{..,../..,../../.tools/cuda}" WHEELS);
    // The path as it was given to exec: resolving its links would lead out of a virtual environment.
    const char *program = program_path(), *slash = strrchr(program, '/');
    if (slash && snprintf(path, sizeof path, "%.*s", (int)(slash - program), program) < (int)sizeof path)
        add_folders(folders, path, "/.." PREFIX_WHEELS);
    add_folders(folders, trusted_variable("PYTHONPATH"), WHEELS);
    add_folders(folders, trusted_variable("VIRTUAL_ENV"), PREFIX_WHEELS);
    add_folders(folders, trusted_variable("PATH"), "/.." PREFIX_WHEELS);
    add_folders(folders, trusted_variable("HOME"), "/.local" PREFIX_WHEELS);
    add_folders(folders, trusted_variable("CONDA_PREFIX"), "/lib");
    add_folders(folders, trusted_variable("CUDA_HOME"), "/{lib64,lib}");
    add_folders(folders, "/usr/local/cuda", "/lib64");
}

static void *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path)
        return NULL;
    return dlopen(path, RTLD_LAZY | RTLD_LOCAL);
}

// BRIKI_CUDA_PATH, if set, is the only place where the toolkit is looked for.
static bk_error *open_library(const char *name, bool is_driver, const char *cure, void **library) {
    *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD);
    const char *chosen = is_driver ? "" : trusted_variable("BRIKI_CUDA_PATH");
    glob_t folders = {0};
    if (!*library && is_driver)
        add_folders(&folders, "/usr/local/nvidia/lib64:/usr/lib/wsl/lib", "");
    else if (!*library && *chosen)
        add_folders(&folders, chosen, "");
    else if (!*library)
        find_toolkit_folders(&folders);

    Text places = {0};
    for (size_t i = 0; i < folders.gl_pathc && !*library; i++) {
        *library = open_in(folders.gl_pathv[i], name);
        text_add(&places, "%s, ", folders.gl_pathv[i]);
    }
    globfree(&folders);
    if (!*library && !*chosen)
        *library = dlopen(name, RTLD_LAZY | RTLD_LOCAL);

    bk_error *error = NULL;
    if (!*library && *chosen)
        error = fail(BK_ERROR_DEVICE, "%s was not found in BRIKI_CUDA_PATH (%s). Add its folder, or unset the variable",
                     name, chosen);
    else if (!*library)
        error = fail(BK_ERROR_DEVICE, "%s was not found. Looked in %s%sthe system's library path (%s). %s", name,
                     is_driver ? "" : "NVIDIA's pip wheels, CONDA_PREFIX, CUDA_HOME, ", text_chars(&places), dlerror(),
                     cure);
    text_free(&places);
    return error;
}

// Opens a library that `library` will ask the loader for by its bare name.
static bk_error *open_beside(void *library, const char *name) {
    char folder[PATH_MAX] = "";
    if (dlopen(name, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD) ||
        (opened_library_folder(library, folder) && open_in(folder, name)))
        return NULL;
    return fail(BK_ERROR_DEVICE, "%s did not load from %s (%s). %s", name, folder, dlerror(), toolkit_cure());
}

static bk_error *find_symbols(void *library, const char *name, const Symbol *symbols, int count, const char *cure) {
    for (int i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return fail(BK_ERROR_DEVICE, "%s is too old: it lacks %s. %s", name, symbols[i].name, cure);
        memcpy(symbols[i].slot, &address, sizeof address);
    }
    return NULL;
}

static bk_error *open_driver(void) {
    static const Symbol symbols[] = {DRIVER_FUNCTIONS(SYMBOL){"cuEventElapsedTime", &nv.elapsed_time}};
    void *library;
    TRY(open_library("libcuda.so.1", true, DRIVER_CURE, &library));
    TRY(find_symbols(library, "the NVIDIA driver", symbols, COUNT_OF(symbols), DRIVER_CURE));
    const CUresult result = nv.cuInit(0);
    if (result == CUDA_ERROR_NO_DEVICE)
        return fail(BK_ERROR_DEVICE, "the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES");
    TRY(error_prefix(driver_error(result, "cuInit"), "the NVIDIA driver did not start (check nvidia-smi)"));
    TRY(DRIVER(cuDriverGetVersion, &nv.driver_version));
    if (nv.driver_version < OLDEST_DRIVER)
        return fail(BK_ERROR_DEVICE, "the NVIDIA driver serves CUDA %d.%d, but 12.3 is needed. " DRIVER_CURE,
                    nv.driver_version / 1000, nv.driver_version % 1000 / 10);
    return NULL;
}

// libcudnn ends the process if it misses a part, so the parts are opened first.
static bk_error *open_cudnn(int *cuda_major) {
    static const Symbol symbols[] = {CUDNN_FUNCTIONS(SYMBOL)};
    static const char *const parts[] = {"libcudnn_graph.so.9", "libcudnn_engines_precompiled.so.9",
                                        "libcudnn_engines_runtime_compiled.so.9", "libcudnn_heuristic.so.9"};
    void *library;
    TRY(open_library("libcudnn.so.9", false, toolkit_cure(), &library));
    for (int i = 0; i < COUNT_OF(parts); i++)
        TRY(open_beside(library, parts[i]));
    TRY(find_symbols(library, "cuDNN", symbols, COUNT_OF(symbols), toolkit_cure()));
    *cuda_major = (int)(nv.cudnnGetCudartVersion() / 1000);
    if (nv.cudnnGetVersion() / 10000 != CUDNN_GENERATION || *cuda_major < 12 || *cuda_major > 13)
        return fail(BK_ERROR_DEVICE, "found cuDNN %zu for CUDA %d, but need cuDNN 9 for CUDA 12 or 13. %s",
                    nv.cudnnGetVersion(), *cuda_major, toolkit_cure());
    if (nv.driver_version && *cuda_major > nv.driver_version / 1000)
        return fail(BK_ERROR_DEVICE, "cuDNN is built for CUDA %d, but the driver serves CUDA %d. %s", *cuda_major,
                    nv.driver_version / 1000, toolkit_cure());
    return NULL;
}

static bk_error *open_toolkit(void) {
    static const Symbol nvrtc_symbols[] = {NVRTC_FUNCTIONS(SYMBOL)}, cublas_symbols[] = {CUBLAS_FUNCTIONS(SYMBOL)};
    char name[64];
    void *library;
    int major = 0;
    TRY(open_cudnn(&major));

    snprintf(name, sizeof name, "libnvrtc.so.%d", major);
    TRY(open_library(name, false, toolkit_cure(), &library));
    TRY(find_symbols(library, name, nvrtc_symbols, COUNT_OF(nvrtc_symbols), toolkit_cure()));
    nv.nvrtcVersion(&nv.nvrtc_major, &nv.nvrtc_minor);
    snprintf(name, sizeof name, "libnvrtc-builtins.so.%d.%d", nv.nvrtc_major, nv.nvrtc_minor);
    TRY(open_beside(library, name));

    snprintf(name, sizeof name, "libcublasLt.so.%d", major);
    TRY(open_library(name, false, toolkit_cure(), &library));
    return find_symbols(library, name, cublas_symbols, COUNT_OF(cublas_symbols), toolkit_cure());
}

// Its number is one below that of the CUDA which it belongs to.
static bk_error *open_cufft(void) {
    static const Symbol symbols[] = {CUFFT_FUNCTIONS(SYMBOL)};
    char name[64];
    void *library;
    snprintf(name, sizeof name, "libcufft.so.%d", nv.nvrtc_major - 1);
    TRY(error_prefix(open_library(name, false, CUFFT_CURE, &library), "FFTs need cuFFT, from the wheel nvidia-cufft"));
    return find_symbols(library, name, symbols, COUNT_OF(symbols), CUFFT_CURE);
}

static bk_error *driver_failure, *toolkit_failure, *cufft_failure;
static void open_cufft_once(void) { cufft_failure = open_cufft(); }
static void open_driver_once(void) { driver_failure = open_driver(); }
static void open_toolkit_once(void) { toolkit_failure = open_toolkit(); }

bk_error *load_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_driver_once);
    return retain(driver_failure);
}

bk_error *load_toolkit(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_toolkit_once);
    return retain(toolkit_failure);
}

bk_error *load_cufft(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_cufft_once);
    return retain(cufft_failure);
}

bk_error *driver_error(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS)
        return NULL;
    const char *name = NULL, *meaning = NULL;
    nv.cuGetErrorName(result, &name);
    nv.cuGetErrorString(result, &meaning);
    return fail(result == CUDA_ERROR_OUT_OF_MEMORY ? BK_ERROR_MEMORY : BK_ERROR_DEVICE, "%s failed with %s (%s)%s",
                call, name ? name : "an unknown error", meaning ? meaning : "no description",
                result == CUDA_ERROR_NOT_INITIALIZED ? ". A forked process cannot use its parent's GPU" : "");
}
