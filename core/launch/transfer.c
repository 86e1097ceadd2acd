// Copies between devices, as kernels, so that plans can replay them.
#include <stdio.h>

#include "core/launch/submit.h"

typedef struct {
    Kernel kernel;
    Device *from, *to;
    size_t bytes;
} Transfer;

static const ObjectKind transfer_kind = {"transfer", free};

static bk_error *run_transfer(const Kernel *kernel, const Launch *launch) {
    const Transfer *move = (const Transfer *)kernel;
    void *source = launch->args[0].pointer, *target = launch->args[1].pointer;
    if (move->from->backend->host_memory)
        return move->to->backend->upload(move->to, target, source, move->bytes);
    if (move->to->backend->host_memory)
        return move->from->backend->download(move->from, target, source, move->bytes);
    void *staging = malloc(move->bytes);
    if (!staging)
        return out_of_memory();
    bk_error *error = move->from->backend->download(move->from, staging, source, move->bytes);
    if (!error)
        error = move->to->backend->upload(move->to, target, staging, move->bytes);
    free(staging);
    return error;
}

Tensor *transfer(Scope *scope, Tensor *tensor, Device *device) {
    Spec spec = spec_of(tensor);
    spec.device = device;
    if (device == &meta_device || element_count(tensor) == 0)
        return tensor_new(scope, &spec, ROW_MAJOR);
    if (!REQUIRE(scope, tensor->device != &meta_device, BK_ERROR_DEVICE, "a tensor on 'meta' has no values to copy"))
        return failed_tensor();
    const Order order = order_of(tensor);
    const Placement source = place_dense(scope, tensor, order);
    Tensor *copy = tensor_new(scope, &spec, order);
    const Placement target = place_for_writing(scope, copy, false);
    Transfer *move = scope->error ? NULL : scope_own(scope, object_new(&transfer_kind, sizeof *move));
    if (!move)
        return failed_tensor();
    move->kernel.run = run_transfer;
    move->from = tensor->device;
    move->to = device;
    move->bytes = target.buffer->bytes;
    snprintf(move->kernel.algorithm, sizeof move->kernel.algorithm, "%s to %s", tensor->device->name, device->name);
    const Binding bindings[] = {binding_of(&source, spec.dtype), binding_of(&target, spec.dtype)};
    submit(scope, &(Submission){device, bindings, 2, .external = &move->kernel, sizeof *move, .read_count = 1});
    return scope->error ? failed_tensor() : copy;
}
