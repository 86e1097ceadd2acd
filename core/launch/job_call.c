#include "core/launch/job_call.h"

static void add_view(JobCall *call, DType dtype, int rank, const int64_t *shape, const Placement *place) {
    View *view = &call->job.views[call->job.view_count];
    Binding *binding = &call->bindings[call->job.view_count++];
    *binding = binding_of(place, dtype);
    view->dtype = (int16_t)dtype;
    view->alignment = (int16_t)binding_alignment(binding);
    view->rank = rank;
    memcpy(view->shape, shape, (size_t)rank * sizeof *shape);
    memcpy(view->strides, place->strides, (size_t)rank * sizeof *shape);
}

void job_add_tensor(JobCall *call, const Tensor *tensor, Placement place) {
    if (tensor)
        add_view(call, tensor->dtype, tensor->rank, tensor->shape, &place);
    else
        call->job.view_count++;
}

void job_add_channels_last(JobCall *call, const Tensor *tensor, Placement place) {
    int64_t stride = tensor->shape[1];
    place.strides[1] = 1;
    for (int axis = tensor->rank - 1; axis >= 2; stride *= tensor->shape[axis--])
        place.strides[axis] = stride;
    place.strides[0] = stride;
    job_add_tensor(call, tensor, place);
}

void job_add_row_major(JobCall *call, DType dtype, int rank, const int64_t *shape, Placement place) {
    row_major_strides(rank, shape, place.strides);
    add_view(call, dtype, rank, shape, &place);
}

void job_add_number(JobCall *call, const Tensor *number) {
    call->job.views[call->job.view_count].dtype = number->dtype == BK_F64 ? BK_F64 : BK_I64;
    call->bindings[call->job.view_count++] = (Binding){NULL, number->value, number->kind == TENSOR_RANDOM_KEY};
}

void job_set_weights(const Scope *scope, JobCall *call, Tensor *weights) {
    const int input = job_weights(&call->job);
    if (input < 0)
        return;
    call->job.constant_weights = !scope->trains;
    // A packed form is filed under its place in the storage, so one made from a temporary copy is not kept.
    Buffer *own = weights->storage ? storage_buffer(weights->storage) : NULL;
    call->weights = own == call->bindings[input].buffer ? weights->storage : NULL;
    release(own);
}

bool job_submit(Scope *scope, Device *device, JobCall *call) {
    return submit(scope, &(Submission){device, call->bindings, job_arg_count(&call->job), &call->job, call->weights});
}
