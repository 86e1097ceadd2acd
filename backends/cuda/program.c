#include "backends/cuda/program.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/disk_cache.h"
#include "base/array.h"
#include "base/platform.h"

enum { MAX_WORKERS = 32, MAX_UNUSED = 256 };

struct Program {
    Gpu *gpu;
    CacheKey key;
    char name[32];
    int users;
    char *source; // until it is compiled
    void *cubin;  // from then until it is loaded
    bk_error *failure;
    CUmodule module;
    _Atomic(CUfunction) function;
};

typedef ARRAY(Program *) ProgramList;

struct Programs {
    pthread_mutex_t lock;
    ProgramList all; // oldest first
};

bk_error *programs_new(Gpu *gpu) {
    if (!(gpu->programs = calloc(1, sizeof *gpu->programs)))
        return out_of_memory();
    pthread_mutex_init(&gpu->programs->lock, NULL);
    return NULL;
}

static void program_free(Program *program) {
    if (program->module) {
        ON_GPU(program->gpu);
        nv.cuStreamSynchronize(program->gpu->queue);
        nv.cuModuleUnload(program->module);
    }
    release(program->failure);
    free(program->source);
    free(program->cubin);
    free(program);
}

// Unused programs stay for a while, since jobs that differ only in size come and go but share their source.
static void forget_unused(ProgramList *all) {
    int unused = 0, kept = 0;
    for (int i = 0; i < all->count; i++)
        unused += !all->items[i]->users;
    if (unused <= MAX_UNUSED)
        return;
    for (int i = 0; i < all->count; i++) {
        if (!all->items[i]->users && unused-- > MAX_UNUSED / 2)
            program_free(all->items[i]);
        else
            all->items[kept++] = all->items[i];
    }
    all->count = kept;
}

bk_error *program_get(Gpu *gpu, const char *name, const Text *source, Program **program) {
    if (source->failed)
        return out_of_memory();
    CacheKey key = cache_key(gpu->identity);
    cache_key_add(&key, source->chars, source->length);
    ProgramList *all = &gpu->programs->all;
    LOCKED(&gpu->programs->lock);
    for (int i = 0; i < all->count; i++)
        if (memcmp(&all->items[i]->key, &key, sizeof key) == 0) {
            (*program = all->items[i])->users++;
            return NULL;
        }
    forget_unused(all);
    Program *made = calloc(1, sizeof *made);
    char *copy = strdup(source->chars);
    if (!made || !copy || !ARRAY_PUSH(all, made)) {
        free(made);
        free(copy);
        return out_of_memory();
    }
    *made = (Program){.gpu = gpu, .key = key, .users = 1, .source = copy};
    snprintf(made->name, sizeof made->name, "%s", name);
    *program = made;
    return NULL;
}

void program_release(Program *program) {
    if (!program)
        return;
    LOCKED(&program->gpu->programs->lock);
    program->users--;
}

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

static bk_error *make_cubin(Program *program) {
    size_t bytes = 0;
    if ((program->cubin = disk_cache_read(program->key, &bytes)))
        return NULL;
    char architecture[32];
    snprintf(architecture, sizeof architecture, "-arch=sm_%d%s", program->gpu->architecture,
             program->gpu->architecture == 90 ? "a" : "");
    // The last option leaves out declarations that no kernel uses, which are much of the time for a small one.
    const char *options[] = {architecture, "-std=c++17", "-default-device", "-w", "-minimal"};
    const int option_count = COUNT_OF(options) - (nv.nvrtc_major == 12 && nv.nvrtc_minor < 4);
    nvrtcProgram unit = NULL;
    nvrtcResult result = nv.nvrtcCreateProgram(&unit, program->source, program->name, 0, NULL, NULL);
    if (result == NVRTC_SUCCESS)
        result = nv.nvrtcCompileProgram(unit, option_count, options);
    if (result == NVRTC_SUCCESS)
        result = nv.nvrtcGetCUBINSize(unit, &bytes);
    void *cubin = result == NVRTC_SUCCESS ? malloc(bytes) : NULL;
    if (result == NVRTC_SUCCESS)
        result = cubin ? nv.nvrtcGetCUBIN(unit, cubin) : NVRTC_ERROR_OUT_OF_MEMORY;
    bk_error *error = result == NVRTC_SUCCESS ? NULL : compiler_error(unit, result, program->name);
    if (unit)
        nv.nvrtcDestroyProgram(&unit);
    if (error)
        free(cubin);
    else
        disk_cache_write(program->key, program->cubin = cubin, bytes);
    return error;
}

typedef struct {
    const ProgramList *programs;
    atomic_int next;
} Batch;

static bool is_waiting(const Program *program) { return program->users && program->source && !program->failure; }

static void *compile_batch(void *argument) {
    Batch *batch = argument;
    for (int i; (i = atomic_fetch_add(&batch->next, 1)) < batch->programs->count;) {
        Program *program = batch->programs->items[i];
        if (is_waiting(program) && !(program->failure = make_cubin(program))) {
            free(program->source);
            program->source = NULL;
        }
    }
    return NULL;
}

static void compile_waiting(const ProgramList *all) {
    int waiting = 0, started = 0;
    for (int i = 0; i < all->count; i++)
        waiting += is_waiting(all->items[i]);
    const int cores = waiting > 1 ? allowed_cores() : 1, helpers = MIN(MIN(waiting, cores), MAX_WORKERS) - 1;
    Batch batch = {.programs = all};
    pthread_t threads[MAX_WORKERS];
    while (started < helpers && pthread_create(&threads[started], NULL, compile_batch, &batch) == 0)
        started++;
    compile_batch(&batch);
    while (started)
        pthread_join(threads[--started], NULL);
}

bk_error *program_compile(Program *program) {
    LOCKED(&program->gpu->programs->lock);
    if (is_waiting(program))
        compile_waiting(&program->gpu->programs->all);
    bk_error *error = program->failure;
    program->failure = NULL; // it may have been a passing lack of memory
    return error;
}

bk_error *program_load(Program *program, CUfunction *function) {
    if ((*function = program->function))
        return NULL;
    TRY(program_compile(program));
    LOCKED(&program->gpu->programs->lock);
    if ((*function = program->function))
        return NULL;
    if (!program->module)
        TRY(DRIVER(cuModuleLoadData, &program->module, program->cubin));
    TRY(DRIVER(cuModuleGetFunction, function, program->module, program->name));
    TRY(DRIVER(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
               program->gpu->shared_bytes));
    free(program->cubin);
    program->cubin = NULL;
    program->function = *function;
    return NULL;
}
