#include "core/launch/attention.h"

#include "core/launch/job_call.h"

// Axes of extent 1 get fixed strides, so that equal jobs look equal.
static void add_heads(JobCall *call, const Tensor *tensor, Placement place) {
    for (int axis = 0; axis < 3; axis++)
        place.strides[axis] = tensor->shape[axis] == 1 ? 0 : place.strides[axis];
    place.strides[3] = tensor->shape[3] == 1 ? tensor->shape[4] : place.strides[3];
    place.strides[4] = 1;
    job_add_tensor(call, tensor, place);
}

static Placement place_with_dense_features(Scope *scope, Tensor *tensor) {
    const Placement place = place_for_reading(scope, tensor);
    return tensor->shape[4] == 1 || place.strides[4] == 1 ? place : place_copy(scope, tensor, (Layout){0});
}

static void add_bias(Scope *scope, JobCall *call, Tensor *bias) {
    Placement place = place_for_reading(scope, bias);
    for (int axis = 0; axis < 5; axis++)
        place.strides[axis] = bias->shape[axis] == 1 ? 0 : place.strides[axis];
    job_add_tensor(call, bias, place);
    View *views = call->job.views;
    memcpy(views[ATTENTION_BIAS].shape, views[ATTENTION_Q].shape, 4 * sizeof(int64_t));
    views[ATTENTION_BIAS].shape[4] = views[ATTENTION_K].shape[3];
}

void launch_attention(Scope *scope, JobKind kind, const Attention *settings, Tensor *const *tensors) {
    JobCall call = {{kind}};
    const JobRecord *record = job_record(&call.job);
    for (int i = 0; i < record->inputs + record->outputs && !scope->error; i++) {
        Tensor *tensor = tensors[i];
        const bool writes = i >= record->inputs;
        if (!tensor)
            call.job.view_count += !writes;
        else if (i == ATTENTION_KEY)
            job_add_number(&call, tensor);
        else if (i == ATTENTION_BIAS)
            add_bias(scope, &call, tensor);
        else if (i == ATTENTION_STATISTICS || i == ATTENTION_DBIAS)
            job_add_row_major(&call, tensor->dtype, 5, tensor->shape,
                              writes ? place_for_writing(scope, tensor, false) : place_dense(scope, tensor, ROW_MAJOR));
        else
            add_heads(&call, tensor,
                      writes ? place_for_writing(scope, tensor, false) : place_with_dense_features(scope, tensor));
    }
    call.job.attention = *settings;
    if (!scope->error)
        job_submit(scope, tensors[ATTENTION_Q]->device, &call);
}
