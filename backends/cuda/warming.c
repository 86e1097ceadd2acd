// An eager convolution starts with the engine that cuDNN's heuristics name first, and has the others timed once it has
// proved to recur. Shapes that come and go then cost no timing.
#include <stdlib.h>

#include "backends/cuda/jobs.h"

enum { UNTIMED_RUNS = 8 };

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    Job job;
    Map epilogue;
    Fusion fusion;
    Kernel *first;
    _Atomic(Kernel *) fastest;
    atomic_long runs;
} Warming;

static void warming_destroy(void *object) {
    Warming *self = object;
    release(self->first);
    release(self->fastest);
    free(self);
}

static const ObjectKind warming_kind = {"cuda warming kernel", warming_destroy};

static bk_error *warming_run(const Kernel *kernel, const Launch *launch) {
    Warming *self = (Warming *)kernel;
    if (!launch->stream && self->runs++ == UNTIMED_RUNS) {
        ON_GPU(self->gpu);
        Kernel *timed = NULL;
        release(gpu_prepare_cudnn(self->gpu, &self->job, self->job.epilogue ? &self->fusion : NULL, &timed));
        self->fastest = timed;
    }
    const Kernel *fastest = launch->stream ? NULL : self->fastest;
    if (fastest && fastest->workspace_bytes <= kernel->workspace_bytes)
        return fastest->run(fastest, launch);
    Launch roomier = *launch;
    bk_error *error = fastest ? gpu_allocate(&self->gpu->device, fastest->workspace_bytes, &roomier.workspace) : NULL;
    if (!fastest || error) {
        release(error);
        return self->first->run(self->first, launch);
    }
    error = fastest->run(fastest, &roomier);
    gpu_deallocate(&self->gpu->device, roomier.workspace, fastest->workspace_bytes);
    return error;
}

bk_error *warming_new(Gpu *gpu, const Job *job, const Fusion *fusion, Kernel *first, Kernel **kernel) {
    Warming *self = object_new(&warming_kind, sizeof *self);
    if (!self) {
        release(first);
        return out_of_memory();
    }
    self->gpu = gpu;
    self->first = first;
    memcpy(&self->job, job, sizeof *job);
    self->job.modes.tune = true;
    self->job.epilogue = fusion ? memcpy(&self->epilogue, job->epilogue, sizeof self->epilogue) : NULL;
    self->fusion = fusion ? *fusion : (Fusion){0};
    self->kernel.run = warming_run;
    self->kernel.workspace_bytes = first->workspace_bytes;
    memcpy(self->kernel.algorithm, first->algorithm, sizeof first->algorithm);
    *kernel = &self->kernel;
    return NULL;
}
