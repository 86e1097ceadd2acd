#include "backends/cuda/compile/program.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "backends/cuda/compile/compiler.h"
#include "backends/cuda/compile/disk_cache.h"
#include "base/array.h"
#include "base/platform.h"

enum { MAX_WORKERS = 32, MAX_UNUSED = 256 };

struct Program {
    Gpu *gpu;
    CacheKey key;
    char name[32];
    int users;
    bool wanted;
    bool compiling; // outside the lock
    char *source;   // until it is compiled
    void *cubin;    // from then until it is loaded
    bk_error *failure;
    CUmodule module;
    _Atomic(CUfunction) function;
};

typedef ARRAY(Program *) ProgramList;

struct Programs {
    pthread_mutex_t lock;
    pthread_cond_t finished; // signalled whenever a program has been compiled
    ProgramList all;         // oldest first
    int workers, most_workers;
};

// Users do not matter: a planner prepares and drops kernels several times before it keeps one.
static bool is_waiting(const Program *program) {
    return program->wanted && program->source && !program->failure && !program->compiling;
}
// Starts a thread for each waiting program, but for the `left_to_caller` that the calling thread will compile.
static void start_workers(Programs *programs, int left_to_caller);

// NVRTC must not be torn down under a worker.
static pthread_rwlock_t nvrtc_in_use = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static pid_t compiling_process;
static atomic_bool exiting;

static void await_workers(void) {
    exiting = true;
    if (compiling_process == getpid() && pthread_rwlock_wrlock(&nvrtc_in_use) == 0)
        pthread_rwlock_unlock(&nvrtc_in_use);
}

// NVRTC adds exit handlers all through its first compilation for an architecture. Ours must be added after them, to
// run before them.
static bk_error *guard_exit(Gpu *gpu) {
    static atomic_int guarded;
    if (guarded == gpu->architecture)
        return NULL;
    void *cubin = NULL;
    size_t bytes = 0;
    TRY(compile_cubin(gpu, "empty", "extern \"C\" __global__ void empty() {}", &cubin, &bytes));
    free(cubin);
    compiling_process = getpid();
    atexit(await_workers);
    guarded = gpu->architecture;
    return NULL;
}

bk_error *programs_new(Gpu *gpu) {
    TRY(guard_exit(gpu));
    if (!(gpu->programs = calloc(1, sizeof *gpu->programs)))
        return out_of_memory();
    pthread_mutex_init(&gpu->programs->lock, NULL);
    pthread_cond_init(&gpu->programs->finished, NULL);
    gpu->programs->most_workers = MIN(allowed_cores(), MAX_WORKERS);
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

static bool is_unused(const Program *program) { return !program->users && !program->compiling && !is_waiting(program); }

// Unused programs stay for a while, since jobs that differ only in size come and go but share their source.
static void forget_unused(ProgramList *all) {
    int unused = 0, kept = 0;
    for (int i = 0; i < all->count; i++)
        unused += is_unused(all->items[i]);
    if (unused <= MAX_UNUSED)
        return;
    for (int i = 0; i < all->count; i++) {
        if (is_unused(all->items[i]) && unused-- > MAX_UNUSED / 2)
            program_free(all->items[i]);
        else
            all->items[kept++] = all->items[i];
    }
    all->count = kept;
}

bk_error *program_get(Gpu *gpu, const char *name, const Text *source, Start start, Program **program) {
    if (source->failed)
        return out_of_memory();
    CacheKey key = cache_key((uint64_t)gpu->real_architecture << 48 | (uint64_t)gpu->architecture << 32 |
                             (uint64_t)compiler_version());
    cache_key_add(&key, source->chars, source->length);
    ProgramList *all = &gpu->programs->all;
    LOCKED(&gpu->programs->lock);
    for (int i = 0; i < all->count; i++)
        if (memcmp(&all->items[i]->key, &key, sizeof key) == 0) {
            (*program = all->items[i])->users++;
            all->items[i]->wanted |= start != START_IF_USED;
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
    *made = (Program){.gpu = gpu, .key = key, .users = 1, .wanted = start != START_IF_USED, .source = copy};
    snprintf(made->name, sizeof made->name, "%s", name);
    *program = made;
    if (start == START_NOW)
        start_workers(gpu->programs, 0);
    return NULL;
}

void program_release(Program *program) {
    if (!program)
        return;
    LOCKED(&program->gpu->programs->lock);
    program->users--;
}

static bk_error *make_cubin(Program *program) {
    size_t bytes = 0;
    if ((program->cubin = disk_cache_read(program->key, &bytes)))
        return NULL;
    TRY(compile_cubin(program->gpu, program->name, program->source, &program->cubin, &bytes));
    disk_cache_write(program->key, program->cubin, bytes);
    return NULL;
}

// Called with the lock held, as start_workers() is.
static void compile_one(Programs *programs, Program *program) {
    program->compiling = true;
    pthread_mutex_unlock(&programs->lock);
    pthread_rwlock_rdlock(&nvrtc_in_use);
    bk_error *error =
        exiting ? fail(BK_ERROR_DEVICE, "the kernel %s was not compiled, since the process is exiting", program->name)
                : make_cubin(program);
    pthread_rwlock_unlock(&nvrtc_in_use);
    pthread_mutex_lock(&programs->lock);
    program->compiling = false;
    if (!(program->failure = error)) {
        free(program->source);
        program->source = NULL;
    }
    pthread_cond_broadcast(&programs->finished);
}

static Program *first_waiting(const Programs *programs) {
    for (int i = 0; i < programs->all.count; i++)
        if (is_waiting(programs->all.items[i]))
            return programs->all.items[i];
    return NULL;
}

static void *work(void *argument) {
    Programs *programs = argument;
    LOCKED(&programs->lock);
    for (Program *program; !exiting && (program = first_waiting(programs));)
        compile_one(programs, program);
    programs->workers--;
    return NULL;
}

static void start_workers(Programs *programs, int left_to_caller) {
    int wanted = -left_to_caller;
    for (int i = 0; i < programs->all.count; i++)
        wanted += is_waiting(programs->all.items[i]);
    for (pthread_t thread; wanted-- > 0 && programs->workers < programs->most_workers; programs->workers++) {
        if (pthread_create(&thread, NULL, work, programs) != 0)
            break;
        pthread_detach(thread);
    }
}

void program_start(Program *program) {
    LOCKED(&program->gpu->programs->lock);
    program->wanted = true;
    if (is_waiting(program))
        start_workers(program->gpu->programs, 0);
}

bool program_is_ready(Program *program) {
    if (program->function)
        return true;
    LOCKED(&program->gpu->programs->lock);
    return !program->source || program->failure;
}

bk_error *program_compile(Program *program) {
    Programs *programs = program->gpu->programs;
    LOCKED(&programs->lock);
    program->wanted = true;
    while (program->compiling || is_waiting(program)) {
        start_workers(programs, !program->compiling);
        if (program->compiling)
            pthread_cond_wait(&programs->finished, &programs->lock);
        else
            compile_one(programs, program);
    }
    bk_error *error = program->failure;
    program->failure = NULL; // the next call tries again, since memory may have been short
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
    int static_bytes = 0;
    TRY(DRIVER(cuFuncGetAttribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, *function));
    TRY(DRIVER(cuFuncSetAttribute, *function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
               program->gpu->shared_bytes - static_bytes));
    free(program->cubin);
    program->cubin = NULL;
    program->function = *function;
    return NULL;
}
