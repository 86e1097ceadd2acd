// Convolutions through cuDNN's graph API.
#include "backends/cuda/cudnn/builder.h"

enum { TIMED_ENGINES = 6 };

static Descriptor describe_tensor(Builder *builder, View view, int64_t id) {
    if (view.rank == 3) { // cuDNN wants two spatial axes or more
        view.shape[view.rank++] = view.shape[2];
        view.shape[2] = 1;
    }
    view = as_channels_last(view);
    return describe_view(builder, &view, id);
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
    SET(conv, CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){cudnn_type(dtype_lane(views.x->dtype))});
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
        const cudnnPointwiseMode_t mode = i && addends[i - 1] ? CUDNN_POINTWISE_ADD : CUDNN_POINTWISE_RELU_FWD;
        operations[i] = i ? describe_pointwise(builder, mode, previous, addends[i - 1], result)
                          : describe_convolution(builder, job, result);
        previous = result;
    }
    return describe_graph(builder, operations, steps + 1);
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
