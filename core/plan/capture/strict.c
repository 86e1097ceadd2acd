// A strict capture: the function runs once on stand-ins, and its caller promises that it need never run again.
#include "core/plan/capture/capture.h"

// A stand-in is a leaf with the argument's memory and, for a leaf, its gradient.
static Tensor *stand_in_for(Scope *scope, Capture *capture, int position) {
    Tensor *input = capture->inputs.items[position], *stand_in = detach(scope, input);
    if (scope->error)
        return stand_in;
    stand_in->is_complex = input->is_complex;
    stand_in->requires_grad = needs_grad(input);
    const bool is_leaf = !tensor_producer(input);
    stand_in->hooks = is_leaf ? retain(input->hooks) : NULL;
    stand_in->grad = is_leaf ? retain(input->grad) : NULL;
    const int number = capture_add_guard(scope, capture, stand_in, BY_ARGUMENT, position);
    if (number >= 0) {
        capture->entry->guards.items[number].is_leaf = is_leaf;
        capture->entry->guards.items[number].hook = input->hook;
    }
    return stand_in;
}

void plan_begin(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **stand_ins) {
    Capture *capture = capture_new(scope, plan, plan->routines, inputs);
    if (!capture)
        return;
    capture->observer.strict = capture->segment->strict = capture->segment->call.needs_routine = true;
    capture_start_entry(scope, capture, key);
    for (int i = 0; i < inputs.count && !scope->error; i++)
        stand_ins[i] = stand_in_for(scope, capture, i);
    if (scope->error)
        release(capture);
    else
        scope->context->observer = &capture->observer;
}

// A write that needed plain order gave the storage a temporary buffer, whose values are copied back at the end.
static void write_back(Scope *scope, Capture *capture) {
    for (int i = 0; i < capture->storages.count && !scope->error; i++) {
        CapturedStorage *captured = &capture->storages.items[i];
        if (!captured->original)
            continue;
        copy_buffer(scope, captured->original, captured->storage->buffer, capture->entry->storages.items[i].dtype);
        release(storage_exchange(captured->storage, captured->original));
        captured->original = NULL;
    }
}

static void check_gradients(Scope *scope, const Capture *capture) {
    for (int i = 0; i < capture->inputs.count; i++)
        REQUIRE(scope,
                !capture->entry->guards.items[i].grad_set ||
                    table_find(&capture->guard_ids, capture->inputs.items[i]) < 0,
                BK_ERROR_CAPTURE,
                "a compiled function sets the gradient of its argument %d, and also reaches that "
                "tensor in another way. Do not pass it as an argument",
                i);
}

// A tensor that the function made and still holds, such as a lazy buffer, becomes state that each replay writes. That
// leaves out the entry's first `handed_out` storages, which are its results and gradients.
static void keep_escaped(Scope *scope, Capture *capture, int handed_out) {
    for (int i = 0; i < capture->segment->buffers.count && !scope->error; i++) {
        Port *port = &capture->segment->buffers.items[i].port;
        Buffer *buffer = port->buffer;
        Storage *storage = buffer->pending ? buffer->holder : NULL;
        const int storage_id = storage ? table_find(&capture->storage_ids, storage) : NO_STORAGE;
        if (!storage || (storage_id >= 0 && (storage_id < handed_out || reference_count(storage) == 1)))
            continue;
        if (!scope_check(scope, buffer_allocate(buffer)))
            return;
        buffer->pending = false;
        port->storage = retain(storage);
        capture->entry->provisional = true;
        if (storage_id >= 0)
            capture->entry->storages.items[storage_id].is_made = false;
        static const DType by_size[] = {[1] = BK_U8, [2] = BK_BF16, [4] = BK_I32, [8] = BK_I64};
        Tensor whole = {
            .dtype = by_size[buffer->bytes / (size_t)storage->count], .device = buffer->device, .storage = storage};
        Observer *paused = capture_pause(scope);
        Tensor *handle = tensor_alias(scope, &whole, 1, &storage->count, &(int64_t){1}, 0);
        capture_resume(scope, paused);
        if (!scope->error)
            capture_add_guard(scope, capture, handle, BY_HANDLE, 0);
    }
}

// Completes the entry and plans its routine. Gives the ports for the first run.
static const Port *build(Scope *scope, Capture *capture, Tensors results) {
    Segment *segment = capture->segment;
    spotter_settle(capture->spotter);
    Scope inner; // whose temporaries must be gone before what has escaped is counted
    scope_nest(&inner, scope);
    write_back(&inner, capture);
    check_gradients(&inner, capture);
    entry_describe_effects(&inner, capture, results);
    const int handed_out = capture->entry->storages.count;
    const char *obstacle = copy_history(&inner, capture, results);
    scope_check(scope, scope_close(&inner));
    keep_escaped(scope, capture, handed_out);
    const Port *ports = segment_seal(scope, segment);
    obstacle = obstacle || !ports ? obstacle : entry_describe_run(scope, capture);
    if (!REQUIRE(scope, !obstacle, BK_ERROR_CAPTURE, "a captured function %s", obstacle))
        return NULL;
    capture->entry->routine =
        retain(routine_for(scope, segment->routines, &segment->log, segment->numbers.items, &segment->call));
    for (int i = 0; i < segment->log.values.count; i++)
        if (segment->log.values.items[i].role == ROLE_RESULT)
            scope_own(scope, retain(ports[i].buffer));
    return ports;
}

void plan_end(Scope *scope, int64_t tag, Tensors results, Tensor **outputs) {
    Capture *capture = capture_of(scope->context);
    Plan *plan = scope_own(scope, retain(capture->plan));
    PlanEntry *entry = scope_own(scope, retain(capture->entry));
    const int input_count = capture->inputs.count;
    Tensor **inputs = scope_allocate(scope, (size_t)input_count, sizeof(Tensor *));
    for (int i = 0; inputs && i < input_count; i++)
        inputs[i] = scope_own(scope, retain(capture->inputs.items[i]));
    const Port *ports = scope->error ? NULL : build(scope, capture, results);
    plan_cancel(scope->context);
    if (scope->error)
        return;
    entry->tag = tag;
    const bool repeats = entry_would_repeat(scope, entry);
    while (!repeats && entry->dependencies.count) // the entry runs once, whatever has changed since
        release(entry->dependencies.items[--entry->dependencies.count].version);
    Match match;
    const Fit fit = entry_find_tensors(scope, entry, (Tensors){inputs, input_count}, &match);
    if (!REQUIRE(scope, fit != MISFITS, BK_ERROR_CAPTURE,
                 "a tensor that a compiled function uses was replaced or frozen while it was being captured"))
        return;
    if (repeats)
        plan_keep(scope, plan, entry);
    entry_run(scope, plan, entry, &match, ports, outputs);
}
