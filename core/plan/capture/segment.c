#include "core/plan/capture/segment.h"

#include "core/tensor/claims.h"
#include "core/tensor/observer.h"

enum {
    MOST_CALLS = 1 << 16,     // a longer log is flushed, which bounds the memory of a long loop
    FEWEST_PLANNED_CALLS = 4, // planning a shorter part of a call cannot pay
};

static void segment_clear(Segment *segment) {
    for (int i = 0; i < segment->buffers.count; i++) {
        const Port *port = &segment->buffers.items[i].port;
        if (port->storage && port->storage->is_claimed)
            storage_drop_claim(port->storage, &segment->promise);
        release(port->buffer);
        release(port->storage);
    }
    segment->buffers.count = segment->used.count = segment->numbers.count = segment->keys.count = 0;
    segment->snapshot_bytes = 0;
    table_free(&segment->by_buffer);
    log_free(&segment->log);
    segment->trains = segment->trusts_host = segment->shares_with_host = segment->has_aliases = false;
    segment->was_flushed = true;
}

void segment_close(Segment *segment) {
    mutex_lock(&segment->mutex);
    segment_clear(segment);
    void *arrays[] = {segment->buffers.items, segment->used.items, segment->numbers.items, segment->keys.items,
                      segment->call.inputs};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    release(segment->routines);
    release(segment->error);
    const size_t kept = offsetof(Segment, routines); // pending buffers still point here
    memset((char *)segment + kept, 0, sizeof *segment - kept);
    mutex_unlock(&segment->mutex);
}

static void destroy_segment(void *object) {
    Segment *segment = object;
    segment_close(segment);
    mutex_destroy(&segment->mutex);
    free(segment);
}

static void fulfil(Scope *scope, Promise *promise) {
    Segment *segment = (Segment *)promise;
    if (!segment->strict)
        segment_flush(scope, segment, PLAN_IF_LARGE);
}

Segment *segment_new(Scope *scope, RoutineCache *routines, Tensors inputs) {
    static const ObjectKind segment_kind = {"segment", destroy_segment};
    Segment *segment = scope->error ? NULL : object_new(&segment_kind, sizeof *segment);
    if (segment)
        mutex_init(&segment->mutex);
    if (!scope_own(scope, segment) || !segment)
        return NULL;
    segment->promise.fulfil = fulfil;
    segment->routines = retain(routines);
    segment->call = (Invocation){calloc((size_t)inputs.count + 1, sizeof(Spec)), inputs.count};
    if (!scope_check_memory(scope, segment->call.inputs))
        return NULL;
    for (int i = 0; i < inputs.count; i++)
        segment->call.inputs[i] = spec_of(inputs.items[i]);
    return segment;
}

const LoggedBuffer *segment_find(const Segment *segment, const Buffer *buffer) {
    const int found = table_find(&segment->by_buffer, buffer);
    return found < 0 ? NULL : &segment->buffers.items[found];
}

bool segment_uses(Segment *segment, const Buffer *buffer) {
    mutex_lock(&segment->mutex);
    const LoggedBuffer *memory = segment_find(segment, buffer);
    const bool used = memory && memory->value >= 0;
    mutex_unlock(&segment->mutex);
    return used;
}

int segment_buffer(Scope *scope, Segment *segment, Buffer *buffer) {
    const int found = table_find(&segment->by_buffer, buffer), next = segment->buffers.count;
    if (found >= 0)
        return found;
    if (!scope_check_memory(scope,
                            ARRAY_RESERVE(&segment->buffers, next + 1) && table_put(&segment->by_buffer, buffer, next)))
        return -1;
    segment->buffers.items[segment->buffers.count++] = (LoggedBuffer){{retain(buffer)}, NO_VALUE, .snapshot = -1};
    return next;
}

void segment_adopt(Scope *scope, Segment *segment, Buffer *pending) {
    mutex_lock(&segment->mutex);
    segment_buffer(scope, segment, pending);
    mutex_unlock(&segment->mutex);
}

bool segment_hold(Scope *scope, Segment *segment, Buffer *buffer, Storage *storage, ChangeRate change_rate) {
    mutex_lock(&segment->mutex);
    const bool known = !buffer->pending || segment_find(segment, buffer);
    const int number = buffer->pending ? -1 : segment_buffer(scope, segment, buffer);
    LoggedBuffer *memory = number < 0 ? NULL : &segment->buffers.items[number];
    if (memory && !memory->port.storage) {
        memory->port.storage = retain(storage);
        memory->port.revision = storage->revision;
    }
    if (memory)
        memory->change_rate = change_rate;
    mutex_unlock(&segment->mutex);
    return known;
}

static bool is_host_writable(const Segment *segment, const Buffer *buffer) {
    const LoggedBuffer *memory = buffer->pending ? NULL : segment_find(segment, buffer);
    return buffer->foreign || (memory && memory->port.storage && storage_is_pinned(memory->port.storage));
}

static const Operand *operand_at(const Job *job, int position, bool *writes) {
    const int count = map_operand_count(job->maps);
    *writes = position % count >= job->maps->input_count;
    return &job->maps[position / count].operands[position % count];
}

static Use use_of_number(Scope *scope, Segment *segment, const Binding *binding) {
    const int number = segment->log.number_count++;
    scope_check_memory(scope, ARRAY_PUSH(&segment->numbers, binding->arg) &&
                                  (!binding->random || ARRAY_PUSH(&segment->keys, number)));
    return (Use){NO_VALUE, binding->random ? VARYING_NUMBER : INVARIANT_NUMBER, {.integer = number}};
}

// A slot's offsets count from its first use, so that slices of one data set give the same log.
static Use use_of_memory(Scope *scope, Segment *segment, const Binding *binding, bool writes) {
    const int number = segment_buffer(scope, segment, binding->buffer);
    if (number < 0)
        return (Use){NO_VALUE};
    LoggedBuffer *memory = &segment->buffers.items[number];
    if (memory->port.storage && !segment->strict && (memory->value < 0 || (writes && !memory->written)))
        scope_check_memory(scope, storage_claim(memory->port.storage, &segment->promise, scope->context, writes));
    if (memory->value < 0) {
        memory->value = segment->used.count;
        memory->port.offset = binding->buffer->pending ? 0 : binding->arg.integer;
        scope_check_memory(scope, ARRAY_PUSH(&segment->used, number));
    }
    memory->written |= writes;
    return (Use){memory->value, .arg.integer = binding->arg.integer - memory->port.offset};
}

// Whether another buffer that the log uses lies over the same memory, and one of the two is written.
static bool is_aliased(const Segment *segment, const LoggedBuffer *memory) {
    for (int i = 0; i < segment->used.count; i++) {
        const LoggedBuffer *other = &segment->buffers.items[segment->used.items[i]];
        if (other != memory && (other->written || memory->written) &&
            buffers_overlap(other->port.buffer, memory->port.buffer))
            return true;
    }
    return false;
}

// Tells whether the call must run before the host goes on, since it shares memory with the host.
static bool log_use(Scope *scope, Segment *segment, const Submission *submission, int position) {
    const Job *job = submission->job;
    Binding binding = submission->bindings[position];
    bool writes = position >= (job ? job_input_count(job) : submission->read_count), is_urgent = false;
    const Operand *operand = job && job->map_count ? operand_at(job, position, &writes) : NULL;
    Use use = {NO_VALUE, .arg = binding.arg};
    if (operand ? operand->kind == OPERAND_SCALAR : job && job_takes_number(job, position)) {
        use = use_of_number(scope, segment, &binding);
    } else if (binding.buffer && binding.buffer->bytes) {
        const bool is_shared = !segment->strict && is_host_writable(segment, binding.buffer);
        segment->shares_with_host |= is_shared && segment->trusts_host;
        if (is_shared && !segment->trusts_host)
            is_urgent = writes || !bind_snapshot(scope, segment, submission, position, &binding);
        const LoggedBuffer *known = is_shared ? segment_find(segment, binding.buffer) : NULL;
        const bool is_new_use = is_shared && (!known || known->value < 0 || (writes && !known->written));
        use = use_of_memory(scope, segment, &binding, writes);
        if (is_new_use && segment->trusts_host && !scope->error)
            segment->has_aliases |= is_aliased(segment, segment_find(segment, binding.buffer));
    }
    log_add_use(&segment->log, use);
    return is_urgent;
}

void segment_log_call(Scope *scope, Segment *segment, const Submission *submission) {
    bool is_urgent = false;
    mutex_lock(&segment->mutex);
    segment->trains |= scope->trains;
    log_add_call(&segment->log, submission, scope->origin ? scope->origin : "update");
    for (int i = 0; i < submission->binding_count; i++)
        is_urgent |= log_use(scope, segment, submission, i);
    if (!scope_check_memory(scope, !segment->log.bytes.failed) && !segment->error)
        segment->error = retain(scope->error); // half a call is in the log, so none of it may run
    is_urgent |= !segment->strict && segment->log.call_count == MOST_CALLS;
    const bool has_aliases = segment->has_aliases; // the passes assume that buffers never overlap
    mutex_unlock(&segment->mutex);
    if (is_urgent || has_aliases)
        segment_flush(scope, segment, has_aliases ? INTERPRET : PLAN_IF_LARGE);
}

static Value describe_slot(Scope *scope, const Segment *segment, const LoggedBuffer *memory) {
    const Port *port = &memory->port;
    Value slot = {ROLE_SLOT, port->buffer->device, port->buffer->bytes, .offset = (size_t)port->offset};
    slot.written = memory->written;
    slot.resident = port->storage && memory->change_rate != CHANGES_OFTEN && !storage_is_pinned(port->storage);
    slot.invariant = slot.resident && !slot.written && (memory->change_rate == CHANGES_RARELY || !segment->trains);
    REQUIRE(scope, !slot.written || !port->storage || port->storage->buffer == port->buffer, BK_ERROR_CAPTURE,
            "another thread asked for a tensor's memory while a compiled function was changing it. Call again");
    return slot;
}

Port *segment_seal(Scope *scope, Segment *segment) {
    scope_check(scope, segment->error);
    segment->error = NULL;
    Port *ports = scope_allocate(scope, (size_t)segment->used.count, sizeof *ports);
    for (int i = 0; i < segment->used.count && !scope->error; i++) {
        const LoggedBuffer *memory = &segment->buffers.items[segment->used.items[i]];
        const Buffer *buffer = memory->port.buffer;
        const Role role = reference_count(buffer) > 1 ? ROLE_RESULT : ROLE_TEMPORARY;
        ports[i] = memory->port;
        log_add_value(&segment->log, buffer->pending ? (Value){role, buffer->device, buffer->bytes}
                                                     : describe_slot(scope, segment, memory));
    }
    return scope_check_memory(scope, !segment->log.bytes.failed) ? ports : NULL;
}

// A null routine interprets the log.
static void segment_run(Scope *scope, Segment *segment, Routine *routine, const Port *ports) {
    for (int i = 0; i < segment->buffers.count; i++) {
        const LoggedBuffer *memory = &segment->buffers.items[i];
        if (memory->value < 0 && memory->port.buffer->pending && reference_count(memory->port.buffer) > 1 &&
            !scope->error && scope_check(scope, buffer_allocate(memory->port.buffer)))
            memory->port.buffer->pending = false; // no call wrote it, so it is merely uninitialised
    }
    if (scope->error)
        return;
    if (routine) {
        routine_run(scope, segment->routines, routine, ports, segment->numbers.items);
    } else {
        log_interpret(scope, &segment->log, ports, segment->numbers.items);
        settle_ports(&segment->log, ports, !scope->error);
    }
}

static bool should_plan(Effort effort, int calls) {
    return effort == PLAN_EVEN_IF_EMPTY || (effort == PLAN && calls) ||
           (effort == PLAN_IF_LARGE && calls >= FEWEST_PLANNED_CALLS);
}

void segment_flush(Scope *scope, Segment *segment, Effort effort) {
    segment_flush_with(scope, segment, effort, NULL, NULL);
}

void segment_flush_with(Scope *scope, Segment *segment, Effort effort, FlushHook hook, void *user) {
    Scope own; // work that was logged runs even if the call that needs it has failed
    scope_open(&own, scope->context);
    Observer *paused = capture_pause(scope);
    mutex_lock(&segment->mutex);
    if (segment->routines) {
        const Port *ports = segment_seal(&own, segment);
        Routine *routine = NULL;
        if (ports && should_plan(effort, segment->log.call_count))
            routine = routine_for(&own, segment->routines, &segment->log, segment->numbers.items, &segment->call);
        if (hook && !own.error)
            hook(&own, routine, ports, user);
        segment_run(&own, segment, routine, ports);
        segment_clear(segment);
        if (!paused || paused->promise != &segment->promise)
            segment->error = retain(own.error); // for the thread whose segment this is
    }
    mutex_unlock(&segment->mutex);
    capture_resume(scope, paused);
    scope_check(scope, scope_close(&own));
}
