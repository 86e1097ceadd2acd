#include "core/launch/submit.h"

#include "base/hash.h"
#include "core/launch/kernel_cache.h"
#include "core/tensor/observer.h"

Binding binding_of(const Placement *place, DType dtype) {
    return (Binding){place->buffer, {.integer = place->offset * dtype_size(dtype)}};
}

int binding_alignment(const Binding *binding) {
    const uintptr_t base = binding->buffer && binding->buffer->foreign ? (uintptr_t)binding->buffer->data : 0;
    return 1 << __builtin_ctzll((base + (uintptr_t)binding->arg.integer) | 16);
}

void map_call_bind(MapCall *call, int position, DType dtype, const Placement *place) {
    Operand *operand = &call->map.operands[position];
    call->bindings[position] = binding_of(place, dtype);
    operand->kind = OPERAND_MEMORY;
    operand->dtype = (uint8_t)dtype;
    operand->alignment = (uint8_t)binding_alignment(&call->bindings[position]);
    memcpy(operand->strides, place->strides, sizeof operand->strides);
}

void submit_map(Scope *scope, Device *device, MapCall *call) {
    map_normalize(&call->map);
    Job job = {.kind = JOB_MAP, .map_count = 1, .maps = &call->map};
    submit(scope, &(Submission){device, call->bindings, map_operand_count(&call->map), &job});
}

static JobModes job_modes(const Context *context, const Job *job) {
    const int64_t tf32 = context->modes[BK_MODE_TF32];
    return (JobModes){.workspace_limit = context->modes[BK_MODE_WORKSPACE_LIMIT],
                      .threads = context_threads(context),
                      .tf32 = tf32 == BK_TF32_CONVOLUTIONS ? job_record(job)->is_convolution : tf32 != 0,
                      .deterministic = context->modes[BK_MODE_DETERMINISTIC] != 0,
                      .winograd = context->modes[BK_MODE_WINOGRAD] != 0};
}

void count_flops(Context *context, double flops) {
    int64_t *count = &context->modes[BK_MODE_FLOPS];
    *count = (int64_t)((uint64_t)*count + (uint64_t)float_to_int(flops));
}

static const void *packed_weights(Scope *scope, const Submission *submission, const Kernel *kernel, const Arg *args) {
    const int input = job_weights(submission->job);
    const uint64_t key = hash_bytes(&submission->job->views[input], sizeof(View),
                                    mix_bits(kernel->packing) ^ (uint64_t)submission->bindings[input].arg.integer);
    const uint64_t revision = submission->weights ? submission->weights->revision : 0;
    Buffer *packed = submission->weights ? storage_find_packed(submission->weights, key) : NULL;
    if (packed)
        return scope_own(scope, packed) ? packed->data : NULL;
    packed = buffer_in_scope(scope, submission->device, kernel->packed_bytes, (Layout){0});
    if (!packed || !scope_check(scope, kernel->pack(kernel, args[input].pointer, packed->data)))
        return NULL;
    if (submission->weights)
        storage_keep_packed(submission->weights, key, revision, packed);
    return packed->data;
}

static void run(Scope *scope, const Submission *submission, const Kernel *kernel) {
    Device *device = submission->device;
    Arg few[2 * MAP_MAX_OPERANDS];
    const int count = submission->binding_count;
    Arg *args = count <= COUNT_OF(few) ? few : scope_allocate(scope, (size_t)count, sizeof *args);
    if (!args)
        return;
    for (int i = 0; i < count; i++) {
        const Binding *binding = &submission->bindings[i];
        args[i] = binding->arg;
        if (binding->buffer)
            args[i].pointer = binding->buffer->data ? (char *)binding->buffer->data + binding->arg.integer : NULL;
    }
    Launch launch = {args};
    if (kernel->packed_bytes && submission->job)
        launch.packed = packed_weights(scope, submission, kernel, args);
    if (submission->external && device->backend->is_gpu)
        scope_check(scope, device->backend->stream(device, &launch.stream));
    if (scope->error ||
        (kernel->workspace_bytes &&
         !scope_check(scope, device->backend->allocate(device, kernel->workspace_bytes, &launch.workspace))))
        return;
    scope_check(scope, device_run(device, kernel, &launch, count));
    if (launch.workspace)
        device->backend->deallocate(device, launch.workspace, kernel->workspace_bytes);
}

bool run_submission(Scope *scope, const Submission *submission) {
    Kernel *kernel = NULL;
    if (!submission->job) {
        run(scope, submission, submission->external);
    } else if (scope_check(scope, kernel_for(submission->device, submission->job, &kernel))) {
        if (!kernel)
            return false;
        run(scope, submission, kernel);
        release(kernel);
    }
    return true;
}

bool submit(Scope *scope, const Submission *submission) {
    if (scope->error)
        return true;
    Job *job = submission->job;
    if (job)
        job->modes = job_modes(scope->context, job);
    if (submission->device == &meta_device) {
        // a shape query
    } else if (scope->context->observer) {
        if (job && job_has_offer(job))
            return false; // a plan makes its own offers
        scope->context->observer->calls->submit(scope, submission);
    } else if (!run_submission(scope, submission)) {
        return false;
    }
    if (job && !capture_is_strict(scope->context))
        count_flops(scope->context, job_flops(job));
    return true;
}
