// cuDNN's engines as kernels, and which of them a job may have.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/cudnn/builder.h"

enum { MAX_CONFIGS = 48 };
enum { UNMARKED_WINOGRAD = 17 }; // a weight gradient's engine whose notes do not say what it is

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    Descriptor plan;
    Bindings bindings;
} Engine;

static bk_error *engine_run(const Kernel *kernel, const Launch *launch) {
    const Engine *self = (const Engine *)kernel;
    Gpu *gpu = self->gpu;
    ON_GPU(gpu);
    LOCKED(&gpu->cudnn_lock);
    void *pointers[MAX_BOUND];
    Bindings bindings = self->bindings;
    for (int i = 0; i < bindings.count; i++) {
        const int64_t id = bindings.ids[i] - 1;
        pointers[i] = id < FIRST_CONSTANT ? launch->args[id].pointer : &bindings.constants[id - FIRST_CONSTANT];
    }
    Builder call, *builder = &call;
    call.count = 0;
    call.status = CUDNN_STATUS_SUCCESS;
    const Descriptor pack = create(builder, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    SET(pack, VARIANT_PACK_UNIQUE_IDS, INT64, bindings.count, bindings.ids);
    SET(pack, VARIANT_PACK_DATA_POINTERS, VOID_PTR, bindings.count, pointers);
    SET(pack, VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &launch->workspace);
    finish(builder, pack);
    if (builder_check(builder, nv.cudnnSetStream(gpu->cudnn, launch->stream ? launch->stream : gpu->queue)))
        builder_check(builder, nv.cudnnBackendExecute(gpu->cudnn, self->plan, pack));
    builder_free(builder);
    return builder_error(builder);
}

static void engine_destroy(void *object) {
    Engine *self = object;
    ON_GPU(self->gpu);
    nv.cudnnBackendDestroyDescriptor(self->plan);
    free(self);
}

static const ObjectKind engine_kind = {"cudnn engine", engine_destroy};

static bool is_faulty(const Gpu *gpu, const Job *job, int64_t number) {
    // These two can reach a cuBLASLt kernel that reads out of bounds (pytorch/pytorch 190112 and 191701).
    const bool strays = gpu->real_architecture / 10 == 12 && nv.cublasLtGetVersion() < 130601 &&
                        job_record(job)->is_convolution && (number == 58 || number == 63);
    return strays || (job->kind == JOB_CONV_WEIGHT_GRAD && number == UNMARKED_WINOGRAD);
}

// Whether an engine is as precise and as deterministic as the job asks. Only attention is worth waiting for one that
// compiles.
static bool is_acceptable(Builder *builder, Descriptor config, const Job *job, int64_t *number, bool *promises_nan) {
    enum { MAX_NOTES = 32 };
    cudnnBackendNumericalNote_t notes[MAX_NOTES];
    cudnnBackendBehaviorNote_t behaviours[MAX_NOTES];
    Descriptor engine = create(builder, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    get(builder, config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
    get(builder, engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, number);
    unsigned barred =
        1U << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS | 1U << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION;
    barred |= (unsigned)is_full_f32(job) << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    barred |= (unsigned)(job->modes.deterministic != 0) << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    // These transforms spread one value's rounding error, or a NaN, to outputs whose windows do not hold it.
    barred |= 1U << CUDNN_NUMERICAL_NOTE_FFT | 1U << CUDNN_NUMERICAL_NOTE_WINOGRAD |
              1U << CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4 | 1U << CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6 |
              1U << CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13;
    bool acceptable = !is_faulty(builder->gpu, job, *number);
    for (int64_t i =
             get(builder, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, MAX_NOTES, notes);
         i--;) {
        acceptable &= !(barred >> notes[i] & 1);
        *promises_nan |= notes[i] == CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP;
    }
    for (int64_t i =
             get(builder, engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, MAX_NOTES, behaviours);
         i--;)
        acceptable &= behaviours[i] != CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION || !job_record(job)->is_convolution;
    return acceptable && !builder->status;
}

static void link_described_gpu(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name) {
    if (builder->gpu->description)
        link_to(builder, descriptor, name, builder->gpu->description);
}

// Null if this configuration is not usable. If cuDNN says why, that is left in `parent->reason`.
static Kernel *try_config(Builder *parent, Descriptor config, const Job *job) {
    Builder attempt = {.gpu = parent->gpu}, *builder = &attempt;
    int64_t number = 0, workspace = 0;
    Engine *self = NULL;
    bool promises_nan = false;
    if (is_acceptable(builder, config, job, &number, &promises_nan)) {
        const Descriptor plan = create(builder, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
        if (parent->gpu->cudnn)
            SET(plan, EXECUTION_PLAN_HANDLE, HANDLE, 1, &parent->gpu->cudnn);
        link_described_gpu(builder, plan, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
        link_to(builder, plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config);
        get(builder, finish(builder, plan), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &workspace);
        if (!builder->status && workspace <= job->modes.workspace_limit)
            self = object_new(&engine_kind, sizeof *self);
    }
    if (self) {
        self->gpu = parent->gpu;
        self->plan = builder->owned[--builder->count];
        self->bindings = parent->bindings;
        self->kernel.run = engine_run;
        self->kernel.workspace_bytes = (size_t)workspace;
        snprintf(self->kernel.algorithm, sizeof self->kernel.algorithm, "cudnn engine %" PRId64, number);
    } else if (builder->status) {
        memcpy(parent->reason, builder->reason, sizeof parent->reason);
    }
    builder_free(builder);
    // Most engines do not say whether their ReLU keeps NaN, so they are tried.
    if (self && parent->has_relu && !promises_nan && parent->gpu->context &&
        !keeps_nan(parent->gpu, job, &self->kernel, job_input_count(job))) {
        release(self);
        return NULL;
    }
    return self ? &self->kernel : NULL;
}

int find_engines(Builder *builder, Descriptor graph, cudnnBackendHeurMode_t mode, const Job *job, int wanted,
                 Kernel **engines) {
    const Descriptor heuristic = create(builder, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    link_to(builder, heuristic, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    SET(heuristic, ENGINEHEUR_MODE, HEUR_MODE, 1, &mode);
    link_described_gpu(builder, heuristic, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
    finish(builder, heuristic);
    Descriptor configs[MAX_CONFIGS];
    for (int i = 0; i < MAX_CONFIGS; i++)
        configs[i] = create(builder, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    const int64_t count =
        get(builder, heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_CONFIGS, configs);
    int found = 0;
    for (int i = 0; i < count && found < wanted; i++)
        found += (engines[found] = try_config(builder, configs[i], job)) != NULL;
    return found;
}
