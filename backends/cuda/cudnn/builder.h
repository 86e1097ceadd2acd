// Describing a job to cuDNN's graph API, and finding the engines that can run it.
#pragma once

#include "backends/cuda/jobs.h"

enum { MAX_DESCRIPTORS = 200, MAX_BOUND = 16, MAX_CONSTANTS = 2 };
// A tensor's id is the number of its Arg, or tells that it is a number on the host, or has no memory.
enum { FIRST_CONSTANT = 500, FIRST_VIRTUAL = 1000 };

typedef cudnnBackendDescriptor_t Descriptor;

// The tensors that a run has to be given.
typedef struct {
    int64_t ids[MAX_BOUND];
    int count;
    float constants[MAX_CONSTANTS];
} Bindings;

// Owns the descriptors that it makes, and keeps the first failure, so that a description is written without checks.
typedef struct {
    Gpu *gpu;
    Descriptor owned[MAX_DESCRIPTORS];
    int count;
    cudnnStatus_t status;
    char reason[600];
    Bindings bindings;
    bool has_relu;
} Builder;

bool builder_check(Builder *builder, cudnnStatus_t status);
bk_error *builder_error(const Builder *builder);
void builder_free(Builder *builder);

Descriptor create(Builder *builder, cudnnBackendDescriptorType_t type);
void set(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
         int64_t count, const void *values);
#define SET(descriptor, name, type, count, values)                                                                     \
    set(builder, descriptor, CUDNN_ATTR_##name, CUDNN_TYPE_##type, count, values)
void link_to(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name, Descriptor target);
int64_t get(Builder *builder, Descriptor descriptor, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
            int64_t capacity, void *values);
Descriptor finish(Builder *builder, Descriptor descriptor);

cudnnDataType_t cudnn_type(DType dtype);
Descriptor describe_view(Builder *builder, const View *view, int64_t id);
// The operation y = mode(x, b), in f32. `b` may be null. A ReLU keeps NaN.
Descriptor describe_pointwise(Builder *builder, cudnnPointwiseMode_t mode, Descriptor x, Descriptor b, Descriptor y);
Descriptor describe_graph(Builder *builder, const Descriptor *operations, int count);

// Gives up to `wanted` kernels, in the order of cuDNN's guess. Call it with Gpu.cudnn_lock held.
int find_engines(Builder *builder, Descriptor graph, cudnnBackendHeurMode_t mode, const Job *job, int wanted,
                 Kernel **engines);
