#include "backends/cuda/cudnn/builder.h"

#include <math.h>

bool builder_check(Builder *builder, cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS && builder->status == CUDNN_STATUS_SUCCESS) {
        builder->status = status;
        nv.cudnnGetLastErrorString(builder->reason, sizeof builder->reason);
    }
    return builder->status == CUDNN_STATUS_SUCCESS;
}

bk_error *builder_error(const Builder *builder) {
    if (builder->status == CUDNN_STATUS_SUCCESS)
        return NULL;
    const bool is_memory = builder->status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED ||
                           builder->status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    const bool is_unsupported = CUDNN_STATUS_CATEGORY(builder->status) == CUDNN_STATUS_NOT_SUPPORTED;
    const int32_t code = is_memory ? BK_ERROR_MEMORY : is_unsupported ? BK_ERROR_UNSUPPORTED : BK_ERROR_DEVICE;
    return fail(code, "cuDNN says %s: %s", nv.cudnnGetErrorString(builder->status), builder->reason);
}

void builder_free(Builder *builder) {
    while (builder->count)
        nv.cudnnBackendDestroyDescriptor(builder->owned[--builder->count]);
}

Descriptor create(Builder *builder, cudnnBackendDescriptorType_t type) {
    Descriptor made = NULL;
    if (!builder->status && builder_check(builder, nv.cudnnBackendCreateDescriptor(type, &made)))
        builder->owned[builder->count++] = made;
    return made;
}

void set(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
         int64_t count, const void *values) {
    if (!builder->status)
        builder_check(builder, nv.cudnnBackendSetAttribute(descriptor, name, type, count, values));
}

void link_to(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name, Descriptor target) {
    set(builder, descriptor, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &target);
}

int64_t get(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
            int64_t capacity, void *values) {
    int64_t count = 0;
    if (!builder->status)
        builder_check(builder, nv.cudnnBackendGetAttribute(descriptor, name, type, capacity, &count, values));
    return builder->status ? 0 : MIN(count, capacity);
}

Descriptor finish(Builder *builder, Descriptor descriptor) {
    if (!builder->status)
        builder_check(builder, nv.cudnnBackendFinalize(descriptor));
    return descriptor;
}

bk_error *cudnn_start(Gpu *gpu) {
    Builder builder = {0};
    builder_check(&builder, nv.cudnnCreate(&gpu->cudnn));
    return builder_error(&builder);
}

cudnnDataType_t cudnn_type(DType dtype) {
    static const cudnnDataType_t types[] = {[BK_F32] = CUDNN_DATA_FLOAT,
                                            [BK_F64] = CUDNN_DATA_DOUBLE,
                                            [BK_BF16] = CUDNN_DATA_BFLOAT16,
                                            [BK_F16] = CUDNN_DATA_HALF};
    return types[dtype];
}

Descriptor describe_view(Builder *builder, const View *view, int64_t id) {
    const Descriptor tensor = create(builder, CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    SET(tensor, TENSOR_DATA_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){cudnn_type(view->dtype)});
    SET(tensor, TENSOR_DIMENSIONS, INT64, view->rank, view->shape);
    SET(tensor, TENSOR_STRIDES, INT64, view->rank, view->strides);
    SET(tensor, TENSOR_UNIQUE_ID, INT64, 1, &(int64_t){id + 1});
    SET(tensor, TENSOR_BYTE_ALIGNMENT, INT64, 1, &(int64_t){view->alignment});
    SET(tensor, TENSOR_IS_VIRTUAL, BOOLEAN, 1, &(bool){id >= FIRST_VIRTUAL});
    SET(tensor, TENSOR_IS_BY_VALUE, BOOLEAN, 1, &(bool){id >= FIRST_CONSTANT && id < FIRST_VIRTUAL});
    if (id < FIRST_VIRTUAL)
        builder->bindings.ids[builder->bindings.count++] = id + 1;
    return finish(builder, tensor);
}

Descriptor describe_pointwise(Builder *builder, cudnnPointwiseMode_t mode, Descriptor x, Descriptor b, Descriptor y) {
    const Descriptor function = create(builder, CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    SET(function, POINTWISE_MODE, POINTWISE_MODE, 1, &mode);
    SET(function, POINTWISE_MATH_PREC, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    if (mode == CUDNN_POINTWISE_RELU_FWD) {
        builder->has_relu = true;
        SET(function, POINTWISE_NAN_PROPAGATION, NAN_PROPOGATION, 1, &(cudnnNanPropagation_t){CUDNN_PROPAGATE_NAN});
        SET(function, POINTWISE_RELU_UPPER_CLIP, DOUBLE, 1, &(double){INFINITY});
    }
    const Descriptor operation = create(builder, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, finish(builder, function));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x);
    if (b)
        link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, b);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
    return finish(builder, operation);
}

Descriptor describe_graph(Builder *builder, const Descriptor *operations, int count) {
    const Descriptor graph = create(builder, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    SET(graph, OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, count, operations);
    if (builder->gpu->cudnn)
        SET(graph, OPERATIONGRAPH_HANDLE, HANDLE, 1, &builder->gpu->cudnn);
    return finish(builder, graph);
}
