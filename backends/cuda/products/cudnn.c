// Convolutions through cuDNN's graph API.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/jobs.h"

enum { MAX_DESCRIPTORS = 160, MAX_CONFIGS = 48, TIMED_ENGINES = 6, MAX_BOUND = 5, FIRST_VIRTUAL = 1000 };
enum { UNMARKED_WINOGRAD = 17 }; // a weight gradient's engine whose notes do not say what it is

typedef cudnnBackendDescriptor_t Descriptor;

// Owns the descriptors that it makes, and keeps the first failure, so that a description is written without checks.
typedef struct {
    Gpu *gpu;
    Descriptor owned[MAX_DESCRIPTORS];
    int count;
    cudnnStatus_t status;
    char reason[600];
    int64_t bound[MAX_BOUND]; // the tensors with memory, whose ids are the numbers of their Args
    int bound_count;
} Builder;

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    Descriptor plan;
    int64_t bound[MAX_BOUND];
    int bound_count;
} Engine;

static bool check(Builder *builder, cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS && builder->status == CUDNN_STATUS_SUCCESS) {
        builder->status = status;
        nv.cudnnGetLastErrorString(builder->reason, sizeof builder->reason);
    }
    return builder->status == CUDNN_STATUS_SUCCESS;
}

static bk_error *builder_error(const Builder *builder) {
    if (builder->status == CUDNN_STATUS_SUCCESS)
        return NULL;
    const bool is_memory = builder->status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED ||
                           builder->status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    const bool is_unsupported = CUDNN_STATUS_CATEGORY(builder->status) == CUDNN_STATUS_NOT_SUPPORTED;
    const int32_t code = is_memory ? BK_ERROR_MEMORY : is_unsupported ? BK_ERROR_UNSUPPORTED : BK_ERROR_DEVICE;
    return fail(code, "cuDNN says %s: %s", nv.cudnnGetErrorString(builder->status), builder->reason);
}

static void builder_free(Builder *builder) {
    while (builder->count)
        nv.cudnnBackendDestroyDescriptor(builder->owned[--builder->count]);
}

static Descriptor create(Builder *builder, cudnnBackendDescriptorType_t type) {
    Descriptor made = NULL;
    if (!builder->status && check(builder, nv.cudnnBackendCreateDescriptor(type, &made)))
        builder->owned[builder->count++] = made;
    return made;
}

static void set(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name,
                cudnnBackendAttributeType_t type, int64_t count, const void *values) {
    if (!builder->status)
        check(builder, nv.cudnnBackendSetAttribute(descriptor, name, type, count, values));
}
#define SET(descriptor, name, type, count, values)                                                                     \
    set(builder, descriptor, CUDNN_ATTR_##name, CUDNN_TYPE_##type, count, values)

static void link_to(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name, Descriptor target) {
    set(builder, descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &target);
}

static int64_t get(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name,
                   cudnnBackendAttributeType_t type, int64_t capacity, void *values) {
    int64_t count = 0;
    if (!builder->status)
        check(builder, nv.cudnnBackendGetAttribute(descriptor, name, type, capacity, &count, values));
    return builder->status ? 0 : MIN(count, capacity);
}

static Descriptor finish(Builder *builder, Descriptor descriptor) {
    if (!builder->status)
        check(builder, nv.cudnnBackendFinalize(descriptor));
    return descriptor;
}

bk_error *cudnn_start(Gpu *gpu) {
    Builder builder = {0};
    check(&builder, nv.cudnnCreate(&gpu->cudnn));
    return builder_error(&builder);
}

// ---- Describing a job ----

static cudnnDataType_t data_type(DType dtype) {
    static const cudnnDataType_t types[] = {[BK_F32] = CUDNN_DATA_FLOAT,
                                            [BK_F64] = CUDNN_DATA_DOUBLE,
                                            [BK_BF16] = CUDNN_DATA_BFLOAT16,
                                            [BK_F16] = CUDNN_DATA_HALF};
    return types[dtype];
}

static Descriptor describe_tensor(Builder *builder, View view, int64_t id) {
    if (view.rank == 3) { // cuDNN wants two spatial axes or more
        view.shape[view.rank++] = view.shape[2];
        view.shape[2] = 1;
    }
    view = as_channels_last(view);
    const Descriptor tensor = create(builder, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    SET(tensor, TENSOR_DATA_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){data_type(view.dtype)});
    SET(tensor, TENSOR_DIMENSIONS, INT64, view.rank, view.shape);
    SET(tensor, TENSOR_STRIDES, INT64, view.rank, view.strides);
    SET(tensor, TENSOR_UNIQUE_ID, INT64, 1, &(int64_t){id + 1});
    SET(tensor, TENSOR_BYTE_ALIGNMENT, INT64, 1, &(int64_t){view.alignment});
    SET(tensor, TENSOR_IS_VIRTUAL, BOOLEAN, 1, &(bool){id >= FIRST_VIRTUAL});
    if (id < FIRST_VIRTUAL)
        builder->bound[builder->bound_count++] = id + 1;
    return finish(builder, tensor);
}

static Descriptor describe_window(Builder *builder, const Job *job) {
    const ConvViews views = conv_views(job);
    const Window *window = &job->window;
    const int spatial = views.x->rank - 2, count = MAX(spatial, 2);
    int64_t before[3] = {0}, after[3] = {0}, stride[3] = {1}, dilation[3] = {1};
    for (int axis = 0, at = count - spatial; axis < spatial; axis++, at++) {
        before[at] = window->pad_before[axis];
        after[at] = padding_after(job, axis);
        stride[at] = window->stride[axis];
        dilation[at] = window->dilation[axis];
    }
    const Descriptor conv = create(builder, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    SET(conv, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){data_type(dtype_lane(views.x->dtype))});
    SET(conv, CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &(cudnnConvolutionMode_t){CUDNN_CROSS_CORRELATION});
    SET(conv, CONVOLUTION_SPATIAL_DIMS, INT64, 1, &(int64_t){count});
    SET(conv, CONVOLUTION_PRE_PADDINGS, INT64, count, before);
    SET(conv, CONVOLUTION_POST_PADDINGS, INT64, count, after);
    SET(conv, CONVOLUTION_FILTER_STRIDES, INT64, count, stride);
    SET(conv, CONVOLUTION_DILATIONS, INT64, count, dilation);
    return finish(builder, conv);
}

static Descriptor describe_convolution(Builder *builder, const Job *job, Descriptor output) {
    // Each row is the scale factors, the window, and the job's three views.
#define NAMES(way, a, b, c)                                                                                            \
    {                                                                                                                  \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##way##_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_##way##_BETA,                 \
            CUDNN_ATTR_OPERATION_CONVOLUTION_##way##_CONV_DESC, CUDNN_ATTR_OPERATION_CONVOLUTION_##way##_##a,          \
            CUDNN_ATTR_OPERATION_CONVOLUTION_##way##_##b, CUDNN_ATTR_OPERATION_CONVOLUTION_##way##_##c                 \
    }
    static const cudnnBackendAttributeName_t all_names[][6] = {NAMES(FORWARD, X, W, Y), NAMES(BWD_DATA, DY, W, DX),
                                                               NAMES(BWD_FILTER, DY, X, DW)};
    static const cudnnBackendDescriptorType_t types[] = {
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR};
    const cudnnBackendAttributeName_t *names = all_names[job->kind - JOB_CONV];
    const Descriptor operation = create(builder, types[job->kind - JOB_CONV]);
    for (int i = 0; i < 2; i++) {
        if (job->views[0].dtype == BK_F64)
            set(builder, operation, names[i], CUDNN_TYPE_DOUBLE, 1, &(double){i == 0});
        else
            set(builder, operation, names[i], CUDNN_TYPE_FLOAT, 1, &(float){i == 0});
        link_to(builder, operation, names[3 + i], describe_tensor(builder, job->views[i], i));
    }
    link_to(builder, operation, names[2], describe_window(builder, job));
    link_to(builder, operation, names[5], output);
    return finish(builder, operation);
}

// An addition, or without `addend` a ReLU.
static Descriptor describe_pointwise(Builder *builder, Descriptor x, Descriptor addend, Descriptor y) {
    const Descriptor function = create(builder, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    const cudnnPointwiseMode_t mode = addend ? CUDNN_POINTWISE_ADD : CUDNN_POINTWISE_RELU_FWD;
    SET(function, POINTWISE_MODE, POINTWISE_MODE, 1, &mode);
    SET(function, POINTWISE_MATH_PREC, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    if (!addend) {
        SET(function, POINTWISE_NAN_PROPAGATION, NAN_PROPOGATION, 1, &(cudnnNanPropagation_t){CUDNN_PROPAGATE_NAN});
        SET(function, POINTWISE_RELU_UPPER_CLIP, DOUBLE, 1, &(double){INFINITY});
    }
    const Descriptor operation = create(builder, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, finish(builder, function));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x);
    if (addend)
        link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, addend);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
    return finish(builder, operation);
}

static Descriptor describe_job(Builder *builder, const Job *job, const LibraryEpilogue *fusion) {
    const View output = job->views[2];
    View unrounded = output, bias = output;
    unrounded.dtype = BK_F32;
    Descriptor addends[3] = {0}, operations[4];
    int steps = 0;
    if (fusion && fusion->residual)
        addends[steps++] = describe_tensor(builder, output, fusion->residual);
    if (fusion && fusion->bias) {
        for (int axis = 0; axis < bias.rank; axis++)
            bias.shape[axis] = axis == 1 ? bias.shape[axis] : 1;
        bias.dtype = (int16_t)fusion->bias_dtype;
        addends[steps++] = describe_tensor(builder, bias, fusion->bias);
    }
    steps += fusion && fusion->relu;
    Descriptor previous = NULL;
    for (int i = 0; i <= steps; i++) {
        const Descriptor result =
            i == steps ? describe_tensor(builder, output, 2) : describe_tensor(builder, unrounded, FIRST_VIRTUAL + i);
        operations[i] = i ? describe_pointwise(builder, previous, addends[i - 1], result)
                          : describe_convolution(builder, job, result);
        previous = result;
    }
    const Descriptor graph = create(builder, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    SET(graph, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, steps + 1, operations);
    if (builder->gpu->cudnn)
        SET(graph, OPERATIONGRAPH_HANDLE, HANDLE, 1, &builder->gpu->cudnn);
    return finish(builder, graph);
}

// ---- Engines ----

static bk_error *engine_run(const Kernel *kernel, const Launch *launch) {
    const Engine *self = (const Engine *)kernel;
    Gpu *gpu = self->gpu;
    ON_GPU(gpu);
    LOCKED(&gpu->cudnn_lock);
    void *pointers[MAX_BOUND];
    for (int i = 0; i < self->bound_count; i++)
        pointers[i] = launch->args[self->bound[i] - 1].pointer;
    Builder call, *builder = &call;
    call.count = 0;
    call.status = CUDNN_STATUS_SUCCESS;
    const Descriptor pack = create(builder, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    SET(pack, VARIANT_PACK_UNIQUE_IDS, INT64, self->bound_count, self->bound);
    SET(pack, VARIANT_PACK_DATA_POINTERS, VOID_PTR, self->bound_count, pointers);
    SET(pack, VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &launch->workspace);
    finish(builder, pack);
    if (check(builder, nv.cudnnSetStream(gpu->cudnn, launch->stream ? launch->stream : gpu->queue)))
        check(builder, nv.cudnnBackendExecute(gpu->cudnn, self->plan, pack));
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

// Whether an engine is as precise and as deterministic as the job asks, and needs no compiling.
static bool is_acceptable(Builder *builder, Descriptor config, const Job *job, int64_t *number) {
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
    bool acceptable = job->kind != JOB_CONV_WEIGHT_GRAD || *number != UNMARKED_WINOGRAD;
    for (int64_t i =
             get(builder, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, MAX_NOTES, notes);
         i--;)
        acceptable &= !(barred >> notes[i] & 1);
    for (int64_t i =
             get(builder, engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, MAX_NOTES, behaviours);
         i--;)
        acceptable &= behaviours[i] != CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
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
    if (is_acceptable(builder, config, job, &number)) {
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
        self->bound_count = parent->bound_count;
        memcpy(self->bound, parent->bound, sizeof self->bound);
        self->kernel.run = engine_run;
        self->kernel.workspace_bytes = (size_t)workspace;
        snprintf(self->kernel.algorithm, sizeof self->kernel.algorithm, "cudnn engine %" PRId64, number);
    } else if (builder->status) {
        memcpy(parent->reason, builder->reason, sizeof parent->reason);
    }
    builder_free(builder);
    return self ? &self->kernel : NULL;
}

static int find_engines(Builder *builder, Descriptor graph, cudnnBackendHeurMode_t mode, const Job *job, int wanted,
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

static bk_error *find_candidates(Gpu *gpu, const Job *job, const LibraryEpilogue *fusion, Kernel **engines,
                                 int *count) {
    LOCKED(&gpu->cudnn_lock);
    Builder builder = {.gpu = gpu};
    const Descriptor graph = describe_job(&builder, job, fusion);
    const bool described = !builder.status;
    *count = find_engines(&builder, graph, CUDNN_HEUR_MODE_A, job, job->modes.tune ? TIMED_ENGINES : 1, engines);
    if (described && !*count && !fusion) {
        builder.status = CUDNN_STATUS_SUCCESS;
        *count = find_engines(&builder, graph, CUDNN_HEUR_MODE_FALLBACK, job, 1, engines);
    }
    builder_free(&builder);
    if (*count || fusion)
        return NULL;
    TRY(builder_error(&builder));
    return fail(BK_ERROR_UNSUPPORTED, "cuDNN has no %sengine within the workspace limit of %" PRId64 " bytes%s%s",
                job->modes.deterministic ? "deterministic " : "", job->modes.workspace_limit,
                *builder.reason ? ". Its last reason: " : "", builder.reason);
}

bk_error *gpu_prepare_cudnn(Gpu *gpu, const Job *job, const LibraryEpilogue *fusion, Kernel **kernel) {
    Kernel *engines[TIMED_ENGINES];
    int count = 0;
    TRY(find_candidates(gpu, job, fusion, engines, &count));
    if (count)
        *kernel = keep_fastest(gpu, job, engines, count);
    return NULL;
}
