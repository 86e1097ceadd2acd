// Recording calls instead of running them.
#include "core/plan/capture.h"

#include "core/autograd/node.h"
#include "core/plan/variant.h"

#define NOT_CAPTURED ((uint64_t)1 << 63)

static _Atomic uint64_t captures_begun;

uint64_t capture_birth(const Scope *scope) {
    const Capture *capture = scope->context->capture;
    return capture ? capture->serial : atomic_load_explicit(&captures_begun, memory_order_relaxed) | NOT_CAPTURED;
}

static Capture *active(const Scope *scope) { return scope->error ? NULL : scope->context->capture; }

static int add_value(Scope *scope, Capture *capture, Role role, Buffer *buffer, Storage *storage) {
    const int wanted = capture->trace.values.count + 1;
    const bool fits = wanted <= capture->origin_capacity ||
                      array_reserve(&capture->origins, &capture->origin_capacity, wanted, sizeof *capture->origins);
    const int number =
        fits ? trace_add_value(&capture->trace, (Value){role, buffer->device, buffer->bytes, buffer->layout})
             : NO_VALUE;
    if (number >= 0)
        capture->origins[capture->recorded_values++] = (struct Origin){retain(buffer), retain(storage)};
    scope_check_memory(scope, number >= 0 && table_put(&capture->values, buffer, number) &&
                                  (!storage || table_put(&capture->values, storage, number)));
    return number;
}

void capture_adopt(Scope *scope, Buffer *pending) {
    if (active(scope))
        add_value(scope, active(scope), ROLE_TEMPORARY, pending, NULL);
}

bool capture_owns(const Scope *scope, const Buffer *pending) {
    const Capture *capture = scope->context->capture;
    const int number = capture ? table_find(&capture->values, pending) : -1;
    return number >= 0 && capture->origins[number].buffer == pending;
}

static int find_slot(const Capture *capture, const Storage *storage) {
    const int number = table_find(&capture->values, storage);
    return number >= 0 && capture->origins[number].storage == storage ? number : NO_VALUE;
}

bool capture_has_used(const Scope *scope, Storage *storage) {
    const Capture *capture = scope->context->capture;
    Buffer *buffer = storage_buffer(storage);
    const bool pending = buffer->pending;
    release(buffer);
    const int slot = capture ? find_slot(capture, storage) : NO_VALUE;
    return pending || (slot >= 0 && capture->trace.values.items[slot].accesses.count);
}

// Until a step uses a slot, its storage may still be laid out afresh.
static int follow_slot(Scope *scope, Capture *capture, Storage *storage, bool may_add) {
    int slot = find_slot(capture, storage);
    Buffer *buffer = slot >= 0 || may_add ? scope_own(scope, storage_buffer(storage)) : NULL;
    if (!buffer)
        return slot;
    if (slot < 0 && REQUIRE(scope, !buffer->pending, BK_ERROR_CAPTURE,
                            "a tensor has no values: it was made by a compiled function that has not finished"))
        return add_value(scope, capture, ROLE_SLOT, buffer, storage);
    if (slot < 0 || buffer->pending || buffer == capture->origins[slot].buffer ||
        !REQUIRE(scope, !capture->trace.values.items[slot].accesses.count, BK_ERROR_CAPTURE,
                 "another thread asked for a tensor's memory while a compiled function was using it. Call again"))
        return slot;
    release(capture->origins[slot].buffer);
    capture->origins[slot].buffer = retain(buffer);
    capture->origins[slot].laid_out = true;
    capture->trace.values.items[slot].layout = buffer->layout;
    scope_check_memory(scope, table_put(&capture->values, buffer, slot));
    return slot;
}

static Sighting sighting_of(const Tensor *tensor, int value) {
    Sighting sighting = {true, value, spec_of(tensor), .offset = tensor->offset};
    memcpy(sighting.strides, tensor->strides, sizeof sighting.strides);
    return sighting;
}

int capture_add_witness(Scope *scope, Capture *capture, Tensor *tensor, int found, int index) {
    Witness witness = {found, index, .seen.value = NO_VALUE};
    if (tensor) {
        witness.handle = tensor;
        witness.own = tensor->birth >= (capture->serial | NOT_CAPTURED);
        witness.seen = sighting_of(tensor, follow_slot(scope, capture, tensor->storage, true));
        witness.needs_grad = needs_grad(tensor);
        witness.is_leaf = !tensor_producer(tensor);
    }
    const int number = capture->variant->witnesses.count;
    if (scope->error || !scope_check_memory(scope, ARRAY_PUSH(&capture->variant->witnesses, witness)))
        return -1;
    if (tensor) {
        retain(tensor);
        tensor->plan_references++;
        if (table_find(&capture->witnesses, tensor) < 0)
            scope_check_memory(scope, table_put(&capture->witnesses, tensor, number));
    }
    return number;
}

// -1 for a tensor that the capture made.
static int witness_of(Scope *scope, Capture *capture, const Tensor *tensor) {
    if (!tensor->storage)
        return -1;
    follow_slot(scope, capture, tensor->storage, false);
    const int number = table_find(&capture->witnesses, tensor);
    if (number >= 0 || tensor->birth == capture->serial)
        return number;
    return capture_add_witness(scope, capture, (Tensor *)tensor, BY_HANDLE, 0);
}

void capture_witness(Scope *scope, const Tensor *tensor) {
    if (active(scope))
        witness_of(scope, active(scope), tensor);
}

Sighting capture_sight(Scope *scope, Capture *capture, Tensor *tensor) {
    if (!tensor || scope->error)
        return (Sighting){.value = NO_VALUE};
    witness_of(scope, capture, tensor);
    int value = find_slot(capture, tensor->storage);
    if (value < 0 && tensor->storage->buffer->pending)
        value = table_find(&capture->values, tensor->storage->buffer);
    return sighting_of(tensor, value);
}

void capture_grad_access(Scope *scope, Tensor *tensor, bool sets) {
    Capture *capture = active(scope);
    const int number = capture ? witness_of(scope, capture, tensor) : -1;
    if (number < 0)
        return;
    Witness *witness = &capture->variant->witnesses.items[number];
    if (sets && !witness->grad_set) {
        witness->grad_set = true;
        witness->grad_before = retain(tensor->grad);
    } else if (!sets && !witness->grad_set && !witness->grad_read) {
        witness->grad_read = true;
        if (witness->is_leaf || witness->found != BY_ARGUMENT)
            capture_add_witness(scope, capture, tensor->grad, BY_GRAD, number);
    }
}

bool capture_follows(const Scope *scope, uint64_t sequence) {
    return scope->context->capture && sequence < scope->context->capture->first_node;
}

int64_t capture_draw(Scope *scope) { return scope->context->capture->variant->draws++; }

static void copy_uses(Scope *scope, Capture *capture, const Binding *bindings, int count, Use *uses) {
    for (int i = 0; i < count; i++) {
        const Buffer *buffer = bindings[i].buffer;
        uses[i] = (Use){buffer && buffer->bytes ? table_find(&capture->values, buffer) : NO_VALUE, bindings[i].random,
                        bindings[i].arg};
        REQUIRE(scope, !buffer || !buffer->bytes || uses[i].value >= 0, BK_ERROR_CAPTURE,
                "a compiled function used memory that it cannot find again");
    }
}

void capture_record(Scope *scope, const Submission *submission) {
    Capture *capture = active(scope);
    if (!capture)
        return;
    Trace *trace = &capture->trace;
    const Job *job = submission->job;
    capture->trains |= scope->trains;
    if (!trace->device || (trace->device->backend->host_memory && !submission->device->backend->host_memory))
        trace->device = submission->device;
    Step step = {true, .device = submission->device, .origin = scope->origin ? scope->origin : "update"};
    if (job)
        step.job = *job;
    step.job.maps = NULL;
    step.job.map_count = 0;

    // The maps of one job become steps of their own, and are gathered again once each has been fused.
    for (int i = 0; job && i < job->map_count && (step.pieces = trace_copy_piece(trace, &(Piece){job->maps[i]})); i++) {
        const int count = map_operand_count(job->maps);
        step.piece_count = 1;
        copy_uses(scope, capture, submission->bindings + (ptrdiff_t)i * count, count, step.pieces->uses);
        trace_add_step(trace, step);
    }
    if (!job || job->kind != JOB_MAP) {
        step.uses = calloc((size_t)submission->binding_count + 1, sizeof(Use));
        if (!scope_check_memory(scope, step.uses)) {
            free(step.uses);
            return;
        }
        step.use_count = submission->binding_count;
        step.read_count = job ? job_input_count(job) : submission->read_count;
        step.external = retain(submission->external);
        step.recordable = submission->recordable;
        copy_uses(scope, capture, submission->bindings, step.use_count, step.uses);
        trace_add_step(trace, step);
        trace_add_step(trace, (Step){0});
    }
    scope_check(scope, retain(trace->error));
}

// Everything that recording changed outside is put back: a replay makes those changes for real.
void capture_discard(Capture *capture) {
    for (int i = 0; capture->variant && i < capture->variant->witnesses.count; i++) {
        Witness *witness = &capture->variant->witnesses.items[i];
        if (witness->grad_set) {
            release(witness->handle->grad);
            witness->handle->grad = witness->grad_before;
            witness->grad_before = NULL;
        }
        if (witness->handle && witness->found != BY_HANDLE) {
            witness->handle->plan_references--;
            release(witness->handle);
            witness->handle = NULL;
        }
    }
    for (int i = 0; i < capture->recorded_values; i++) {
        const struct Origin *origin = &capture->origins[i];
        Buffer *current = origin->storage ? storage_buffer(origin->storage) : NULL;
        if (current && current->pending && current != origin->buffer)
            release(storage_exchange(origin->storage, retain(origin->buffer)));
        release(current);
        release(origin->storage);
        release(origin->buffer);
    }
    for (int i = 0; i < capture->inputs.count; i++)
        release(capture->inputs.items[i]);
    free(capture->inputs.items);
    free(capture->origins);
    table_free(&capture->values);
    table_free(&capture->witnesses);
    trace_free(&capture->trace);
    release(capture->variant);
    release(capture->plan);
    free(capture);
}

void plan_cancel(Context *context) {
    Capture *capture = context->capture;
    context->capture = NULL;
    capture_discard(capture);
}

// A stand-in is a leaf with the argument's memory and, for a leaf, its gradient.
static Tensor *stand_in_for(Scope *scope, Capture *capture, Tensor *input, int position) {
    Tensor *stand_in = detach(scope, input);
    if (scope->error || !scope_check_memory(scope, ARRAY_PUSH(&capture->inputs, input)))
        return stand_in;
    retain(input);
    stand_in->requires_grad = needs_grad(input);
    const bool is_leaf = !tensor_producer(input);
    stand_in->grad = is_leaf ? retain(input->grad) : NULL;
    const int number = capture_add_witness(scope, capture, stand_in, BY_ARGUMENT, position);
    if (number >= 0)
        capture->variant->witnesses.items[number].is_leaf = is_leaf;
    return stand_in;
}

void plan_begin(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **stand_ins) {
    Context *context = scope->context;
    if (!REQUIRE(scope, !context->capture, BK_ERROR_CAPTURE, "the context is already capturing"))
        return;
    Capture *capture = calloc(1, sizeof *capture);
    if (!capture) {
        scope_check(scope, out_of_memory());
        return;
    }
    capture->serial = ++captures_begun;
    capture->first_node = node_sequence_now();
    capture->plan = retain(plan);
    capture->variant = variant_new();
    capture->trace.boundary = INT32_MAX;
    if (capture->variant)
        capture->variant->conditions = conditions_now(context, key, inputs.count);
    scope_check_memory(scope, capture->variant);
    for (int i = 0; i < inputs.count && !scope->error; i++)
        stand_ins[i] = stand_in_for(scope, capture, inputs.items[i], i);
    if (scope->error)
        capture_discard(capture);
    else
        context->capture = capture;
}
