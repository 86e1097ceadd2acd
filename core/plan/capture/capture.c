// Recording calls instead of running them.
#include "core/plan/capture/capture.h"

#include "core/plan/replay/entry.h"

#define NOT_CAPTURED ((uint64_t)1 << 63)

static _Atomic uint64_t captures_begun;

uint64_t capture_birth(const Scope *scope) {
    const Capture *capture = scope->context->capture;
    return capture ? capture->serial : atomic_load_explicit(&captures_begun, memory_order_relaxed) | NOT_CAPTURED;
}

bool capture_saw_birth(const Capture *capture, const Tensor *tensor) {
    return tensor->birth >= (capture->serial | NOT_CAPTURED);
}

static Capture *active(const Scope *scope) { return scope->error ? NULL : scope->context->capture; }

bool capture_is_strict(const Context *context) { return context->capture && context->capture->segment->strict; }

bool capture_records_into(const Capture *capture, const Segment *segment) { return capture->segment == segment; }

bool capture_follows(const Scope *scope, uint64_t sequence) {
    return scope->context->capture && sequence < scope->context->capture->first_node;
}

CallStamp capture_stamp(const Scope *scope) {
    const Capture *capture = scope->context->capture;
    return capture ? (CallStamp){capture->segment->routines, capture->serial} : (CallStamp){0};
}

CallStamp replay_stamp(const Plan *plan) { return (CallStamp){plan->routines, ++captures_begun}; }

// ---- Beginning and ending ----

Capture *capture_new(Scope *scope, Plan *plan, RoutineCache *routines, Tensors inputs) {
    Segment *segment = REQUIRE(scope, !scope->context->capture, BK_ERROR_CAPTURE, "the context is already capturing")
                           ? segment_new(scope, routines, inputs)
                           : NULL;
    Capture *capture = segment ? calloc(1, sizeof *capture) : NULL;
    if (!capture) {
        scope_check(scope, out_of_memory());
        return NULL;
    }
    *capture = (Capture){++captures_begun, node_sequence_now(), retain(segment), retain(plan)};
    for (int i = 0; i < inputs.count && !scope->error; i++)
        if (scope_check_memory(scope, ARRAY_PUSH(&capture->inputs, inputs.items[i]))) {
            const Storage *storage = ((const Tensor *)retain(inputs.items[i]))->storage;
            scope_check_memory(scope, !storage || table_put(&capture->change_rate, storage, CHANGES_OFTEN));
        }
    if (scope->error)
        capture_discard(capture);
    return scope->error ? NULL : capture;
}

static bool lacks_values(const Tensor *tensor) { return tensor && tensor->storage && tensor->storage->buffer->pending; }

// After a flush. If that failed, no parameter may be left with data or a gradient that has no values.
void capture_undo_failed_changes(Capture *capture) {
    while (capture->changes.count) {
        const Change change = capture->changes.items[--capture->changes.count];
        if (change.old_data && lacks_values(change.handle))
            tensor_show(change.handle, change.old_data);
        if (lacks_values(change.handle->grad)) {
            release(change.handle->grad);
            change.handle->grad = NULL;
        }
        release(change.handle);
        release(change.old_data);
    }
}

void capture_discard(Capture *capture) {
    capture_drop_entry(capture);
    segment_close(capture->segment);
    capture_undo_failed_changes(capture);
    for (int i = 0; i < capture->inputs.count; i++)
        release(capture->inputs.items[i]);
    free(capture->inputs.items);
    free(capture->draws.items);
    free(capture->changes.items);
    table_free(&capture->change_rate);
    release(capture->segment);
    release(capture->plan);
    free(capture);
}

void plan_cancel(Context *context) {
    Capture *capture = context->capture;
    context->capture = NULL;
    capture_discard(capture);
}

void capture_flush(Scope *scope, Capture *capture, Effort effort) {
    segment_flush(scope, capture->segment, effort);
    capture_undo_failed_changes(capture);
}

void capture_begin_backward(Scope *scope, RoutineCache *routines, bool trusts_host) {
    if (scope->error || !(scope->context->capture = capture_new(scope, NULL, routines, NO_TENSORS)))
        return;
    scope->context->capture->segment->call.is_backward = true;
    scope->context->capture->segment->trusts_host = trusts_host;
}

void capture_end_backward(Scope *scope) {
    if (!scope->context->capture)
        return;
    capture_flush(scope, scope->context->capture, scope->error ? INTERPRET : PLAN_IF_LARGE);
    plan_cancel(scope->context);
}

// ---- What a replay cannot do ----

bool capture_permits(Scope *scope, const char *action) {
    Capture *capture = active(scope);
    if (capture && REQUIRE(scope, !capture->segment->strict, BK_ERROR_CAPTURE,
                           scope->context->recording ? "export cannot follow a pass that %s"
                                                     : "a captured function %s, which a replay cannot do. Do that "
                                                       "outside it, or use bk_plan_enter",
                           action)) {
        capture->obstacle = capture->obstacle ? capture->obstacle : action;
        capture_drop_entry(capture);
    }
    return !scope->error;
}

bool capture_split(Scope *scope, const char *action) {
    if (capture_permits(scope, action) && scope->context->capture)
        capture_flush(scope, scope->context->capture, PLAN_IF_LARGE);
    return !scope->error;
}

bool capture_split_for(Scope *scope, const Tensor *tensor, const char *action) {
    const bool is_used = active(scope) && tensor->storage && capture_has_used(scope, tensor->storage);
    return is_used ? capture_split(scope, action) : !scope->error;
}

typedef struct {
    Object object;
    Context *context;
    Capture *capture;
} Interruption;

static void end_interruption(void *object) {
    Interruption *interruption = object;
    if (interruption->context)
        interruption->context->capture = interruption->capture;
    free(interruption);
}

bool capture_interrupt(Scope *scope, const char *action) {
    static const ObjectKind interruption_kind = {"interruption", end_interruption};
    if (!capture_split(scope, action) || !scope->context->capture)
        return !scope->error;
    Interruption *interruption = scope_own(scope, object_new(&interruption_kind, sizeof *interruption));
    if (interruption) {
        interruption->context = scope->context;
        interruption->capture = capture_pause(scope);
    }
    return !scope->error;
}

// ---- Memory and calls ----

static void set_change_rate(Scope *scope, Capture *capture, const Tensor *tensor, ChangeRate change_rate) {
    const int known = table_find(&capture->change_rate, tensor->storage);
    if (known < 0 || known > (int)change_rate)
        scope_check_memory(scope, table_put(&capture->change_rate, tensor->storage, (int)change_rate));
}

void capture_touch(Scope *scope, const Tensor *tensor) {
    Capture *capture = active(scope);
    if (!capture || !tensor->storage || tensor->birth == capture->serial)
        return;
    if (capture->entry)
        capture_guard_of(scope, capture, tensor);
    // What a backward pass finds outside is mostly what the forward pass has just saved.
    const bool is_old = capture->plan && !capture_saw_birth(capture, tensor);
    set_change_rate(scope, capture, tensor,
                    !is_old              ? CHANGES_OFTEN
                    : needs_grad(tensor) ? CHANGES_IN_TRAINING
                                         : CHANGES_RARELY);
}

void capture_adopt(Scope *scope, Buffer *pending) {
    if (!active(scope))
        return;
    pending->segment = retain(active(scope)->segment);
    segment_adopt(scope, pending->segment, pending);
}

void capture_use(Scope *scope, const Tensor *tensor, Buffer *buffer) {
    Capture *capture = active(scope);
    if (buffer->pending && buffer->segment && !(capture && capture->segment == buffer->segment) &&
        !buffer->segment->strict)
        segment_flush(scope, buffer->segment, PLAN_IF_LARGE);
    const bool has_values =
        capture ? segment_hold(scope, capture->segment, buffer, tensor->storage,
                               (ChangeRate)MAX(table_find(&capture->change_rate, tensor->storage), CHANGES_OFTEN))
                : !buffer->pending;
    REQUIRE(scope, has_values, BK_ERROR_CAPTURE,
            "a tensor of shape %s has no values: the compiled function that made it has failed, or has not finished",
            SHAPE_TEXT(tensor));
}

bool capture_has_used(const Scope *scope, Storage *storage) {
    const Capture *capture = scope->context->capture;
    Buffer *buffer = storage_buffer(storage);
    const bool used = buffer->pending || (capture && segment_uses(capture->segment, buffer));
    release(buffer);
    return used;
}

void capture_record(Scope *scope, const Submission *submission) {
    if (active(scope))
        segment_record(scope, active(scope)->segment, submission);
}

// A strict capture leaves the generator alone: its first run draws, as later ones do.
int64_t capture_draw(Scope *scope) {
    Capture *capture = scope->context->capture;
    const int64_t key = capture->segment->strict ? capture->draws.count : generator_draw(scope->context->generator);
    scope_check_memory(scope, ARRAY_PUSH(&capture->draws, key));
    return key;
}

// ---- Changes to handles ----

static void note_change(Scope *scope, Capture *capture, Tensor *tensor, Tensor *old_data) {
    if (!capture->segment->strict && tensor->birth != capture->serial &&
        scope_check_memory(scope, ARRAY_PUSH(&capture->changes, (Change){tensor, old_data}))) {
        retain(tensor);
        retain(old_data);
    }
}

void capture_grad_access(Scope *scope, Tensor *tensor, bool sets) {
    Capture *capture = active(scope);
    if (!capture)
        return;
    if (sets)
        note_change(scope, capture, tensor, NULL);
    else if (tensor->grad && tensor->grad->storage && tensor->grad->birth != capture->serial)
        set_change_rate(scope, capture, tensor->grad, CHANGES_OFTEN);
    if (!tensor->storage && tensor->birth != capture->serial && !capture->segment->strict)
        capture_permits(scope, "uses the retained gradient of a tensor from outside");
    if (capture->entry)
        capture_guard_grad(scope, capture, tensor, sets);
}

bool capture_data_change(Scope *scope, Tensor *tensor) {
    Capture *capture = active(scope);
    if (capture && capture_permits(scope, "replaces a tensor's data") && tensor->storage && !lacks_values(tensor))
        note_change(scope, capture, tensor, detach(scope, tensor));
    return !scope->error;
}
