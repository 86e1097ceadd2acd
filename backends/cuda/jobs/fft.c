// FFTs through cuFFT. A plan owns no scratch memory and is told its stream at each run, so it can be recorded in a
// graph.
#include <stdlib.h>

#include "backends/cuda/jobs.h"

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    bool has_plan, is_double;
    int direction;
    cufftHandle plan;
    pthread_mutex_t lock; // the stream and the workspace are settings of the plan
} Fft;

static bk_error *cufft_error(cufftResult result, const char *call) {
    if (result == CUFFT_SUCCESS)
        return NULL;
    if (result == CUFFT_ALLOC_FAILED)
        return fail(BK_ERROR_MEMORY, "%s failed: the GPU is out of memory", call);
    return fail(BK_ERROR_DEVICE, "%s failed with cuFFT's error %d", call, (int)result);
}
#define CUFFT(function, ...) cufft_error(nv.function(__VA_ARGS__), #function)

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    Fft *self = (Fft *)kernel;
    ON_GPU(self->gpu);
    LOCKED(&self->lock);
    TRY(CUFFT(cufftSetStream, self->plan, launch->stream ? launch->stream : self->gpu->queue));
    if (kernel->workspace_bytes)
        TRY(CUFFT(cufftSetWorkArea, self->plan, launch->workspace));
    void *x = launch->args[0].pointer, *y = launch->args[1].pointer;
    return self->is_double ? CUFFT(cufftExecZ2Z, self->plan, x, y, self->direction)
                           : CUFFT(cufftExecC2C, self->plan, x, y, self->direction);
}

// Making and destroying a plan may wait for the whole device, which would spoil another thread's recording.
static bk_error *make_plan(Fft *self, const View *x) {
    LOCKED(&self->gpu->record_lock);
    long long lengths[MAX_RANK];
    for (int axis = 1; axis < x->rank - 1; axis++)
        lengths[axis - 1] = x->shape[axis];
    TRY(CUFFT(cufftCreate, &self->plan));
    self->has_plan = true;
    TRY(CUFFT(cufftSetAutoAllocation, self->plan, 0));
    const long long distance = x->strides[0] / 2;
    return CUFFT(cufftMakePlanMany64, self->plan, x->rank - 2, lengths, NULL, 1, distance, NULL, 1, distance,
                 self->is_double ? CUFFT_Z2Z : CUFFT_C2C, x->shape[0], &self->kernel.workspace_bytes);
}

static void destroy(void *object) {
    Fft *self = object;
    if (self->has_plan) {
        ON_GPU(self->gpu);
        LOCKED(&self->gpu->record_lock);
        nv.cuStreamSynchronize(self->gpu->queue); // its kernels may still be reading its tables
        nv.cufftDestroy(self->plan);
    }
    pthread_mutex_destroy(&self->lock);
    free(self);
}

bk_error *gpu_prepare_fft(Gpu *gpu, const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"cufft plan", destroy};
    TRY(load_cufft());
    Fft *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    pthread_mutex_init(&self->lock, NULL);
    self->gpu = gpu;
    self->is_double = job->views[0].dtype == BK_F64;
    self->direction = job->inverse ? CUFFT_INVERSE : CUFFT_FORWARD;
    self->kernel.run = run;
    strcpy(self->kernel.algorithm, "cufft");
    *kernel = &self->kernel;
    return keep_unless(gpu->context ? make_plan(self, &job->views[0]) : NULL, kernel);
}
