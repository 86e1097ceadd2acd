#include "core/launch/submit.h"

#include "base/hash.h"
#include "core/launch/kernel_cache.h"
#include "core/tensor/observer.h"
#include "core/tensor/original.h"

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

static Arg bound_arg(Scope *scope, const Binding *binding) {
    if (!binding->buffer)
        return binding->arg;
    return (Arg){placed_address(scope, &(Placement){binding->buffer, binding->arg.integer}, BK_U8)};
}

static const void *packed_weights(Scope *scope, const Submission *submission, const Kernel *kernel) {
    const View *view = &submission->job->views[job_weights(submission->job)];
    const Binding *binding = &submission->bindings[job_weights(submission->job)];
    Storage *storage = submission->weights;
    const uint64_t key = hash_bytes(view, sizeof *view, mix_bits(kernel->packing) ^ (uint64_t)binding->arg.integer);
    const uint64_t revision = storage ? storage->revision : 0;
    Buffer *packed = storage ? storage_find_packed(storage, key) : NULL;
    if (packed)
        return scope_own(scope, packed) ? packed->data : NULL;
    // Any other operand of a product is likely to be read again, and would only have to be unpacked.
    const bool drops = storage && storage->is_parameter && kernel->unpack &&
                       dense_bytes(view) == binding->buffer->bytes && is_sole_user(storage, binding->buffer);
    const void *weights = bound_arg(scope, binding).pointer;
    packed = buffer_in_scope(scope, submission->device, kernel->packed_bytes, (Layout){0});
    if (!packed || !scope_check(scope, kernel->pack(kernel, weights, packed->data)))
        return NULL;
    if (storage)
        storage_keep_packed(storage, key, revision, packed);
    if (drops)
        drop_original(storage, binding->buffer, revision, kernel, packed);
    return packed->data;
}

static void run(Scope *scope, const Submission *submission, const Kernel *kernel) {
    Device *device = submission->device;
    Arg few[2 * MAP_MAX_OPERANDS];
    const int count = submission->binding_count;
    Arg *args = count <= COUNT_OF(few) ? few : scope_allocate(scope, (size_t)count, sizeof *args);
    if (!args)
        return;
    Launch launch = {args};
    if (kernel->packed_bytes && submission->job)
        launch.packed = packed_weights(scope, submission, kernel);
    const int unread = launch.packed && kernel->packed_suffices ? job_weights(submission->job) : -1;
    for (int i = 0; i < count; i++)
        args[i] = i == unread ? (Arg){0} : bound_arg(scope, &submission->bindings[i]);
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
