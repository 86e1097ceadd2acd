// An eager convolution starts with the engine that cuDNN's heuristics name first. Once its shape has proved to recur,
// it gets the kernel that a plan would choose. Shapes that come and go then cost no compiling and no timing.
#include <stdlib.h>

#include "backends/cuda/jobs.h"

// Between these two runs the candidates compile, along with those of the network's other layers.
enum { RUN_THAT_PREPARES = 3, RUN_THAT_SWITCHES = 8 };

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    Job job;
    Map epilogue;
    Kernel *first;
    _Atomic(Kernel *) tuned;
    atomic_long runs;
} Warming;

static void warming_destroy(void *object) {
    Warming *self = object;
    release(self->first);
    release(self->tuned);
    free(self);
}

static const ObjectKind warming_kind = {"cuda warming kernel", warming_destroy};

const Kernel *before_warming(const Kernel *kernel) {
    return object_is(kernel, &warming_kind) ? ((const Warming *)kernel)->first : kernel;
}

static bk_error *warming_run(const Kernel *kernel, const Launch *launch) {
    Warming *self = (Warming *)kernel;
    Device *device = &self->gpu->device;
    const long run = launch->stream ? 0 : self->runs++;
    if (run == RUN_THAT_PREPARES) {
        Kernel *made = NULL;
        release(gpu_prepare(device, &self->job, &made));
        self->tuned = made;
    }
    const Kernel *tuned = run >= RUN_THAT_SWITCHES ? self->tuned : NULL;
    if (!tuned)
        return self->first->run(self->first, launch);
    if (tuned->workspace_bytes <= kernel->workspace_bytes)
        return tuned->run(tuned, launch);

    Launch roomier = *launch;
    bk_error *error = gpu_allocate(device, tuned->workspace_bytes, &roomier.workspace);
    if (error) {
        release(error);
        return self->first->run(self->first, launch);
    }
    error = tuned->run(tuned, &roomier);
    gpu_deallocate(device, roomier.workspace, tuned->workspace_bytes);
    return error;
}

bk_error *warming_new(Gpu *gpu, const Job *job, Kernel *first, Kernel **kernel) {
    Warming *self = object_new(&warming_kind, sizeof *self);
    if (!self) {
        release(first);
        return out_of_memory();
    }
    self->gpu = gpu;
    self->first = first;
    memcpy(&self->job, job, sizeof *job);
    self->job.modes.tune = true;
    if (job->epilogue)
        self->job.epilogue = memcpy(&self->epilogue, job->epilogue, sizeof self->epilogue);
    self->kernel.run = warming_run;
    self->kernel.workspace_bytes = first->workspace_bytes;
    memcpy(self->kernel.algorithm, first->algorithm, sizeof first->algorithm);
    *kernel = &self->kernel;
    return NULL;
}
