// The observer's calls: what a capture does with all that the lower floors tell it.

#include "core/plan/capture/capture.h"

// ---- Ending ----

static bool lacks_values(const Tensor *tensor) { return tensor && tensor->storage && tensor->storage->buffer->pending; }

// After a flush. If that failed, no parameter may be left with data or a gradient that has no values.
static void capture_undo_failed_changes(Capture *capture) {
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

static void destroy_capture(void *object) {
    Capture *capture = object;
    release(capture->spotter);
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
    release(capture->observer.tracer);
    free(capture);
}

void plan_cancel(Context *context) {
    const Observer *observer = context->observer;
    context->observer = NULL;
    release(observer);
}

void capture_flush(Scope *scope, Capture *capture, Effort effort) {
    spotter_settle(capture->spotter);
    segment_flush(scope, capture->segment, effort);
    capture_undo_failed_changes(capture);
}

void capture_end_backward(Scope *scope) {
    if (!scope->context->observer)
        return;
    capture_flush(scope, capture_of(scope->context), scope->error ? INTERPRET : PLAN_IF_LARGE);
    plan_cancel(scope->context);
}

// ---- What a replay cannot do ----

static void meet_obstacle(Scope *scope, const char *action) {
    Capture *capture = capture_of(scope->context);
    if (REQUIRE(scope, !capture->observer.strict, BK_ERROR_CAPTURE,
                capture->observer.tracer ? "export cannot follow a pass that %s"
                                         : "a captured function %s, which a replay cannot do. Do that outside it, or "
                                           "use bk_plan_enter",
                action)) {
        capture->obstacle = capture->obstacle ? capture->obstacle : action;
        capture_drop_entry(capture);
    }
}

static void flush_now(Scope *scope) { capture_flush(scope, capture_of(scope->context), PLAN_IF_LARGE); }

// ---- Memory and calls ----

static void set_change_rate(Scope *scope, Capture *capture, const Tensor *tensor, ChangeRate change_rate) {
    const int known = table_find(&capture->change_rate, tensor->storage);
    if (known < 0 || known > (int)change_rate)
        scope_check_memory(scope, table_put(&capture->change_rate, tensor->storage, (int)change_rate));
}

static void touch(Scope *scope, const Tensor *tensor) {
    Capture *capture = capture_of(scope->context);
    if (!tensor->storage || tensor->birth == capture->observer.stamp.call)
        return;
    if (capture->entry)
        capture_guard_of(scope, capture, tensor);
    // In a backward pass, tensors from outside are mostly activations, which change with every call.
    const bool is_old = capture->plan && !born_beside(&capture->observer, tensor);
    set_change_rate(scope, capture, tensor,
                    !is_old              ? CHANGES_OFTEN
                    : needs_grad(tensor) ? CHANGES_IN_TRAINING
                                         : CHANGES_RARELY);
}

static void adopt(Scope *scope, Buffer *pending) {
    Segment *segment = capture_of(scope->context)->segment;
    pending->promise = retain(&segment->promise);
    segment_adopt(scope, segment, pending);
}

static bool use(Scope *scope, const Tensor *tensor, Buffer *buffer) {
    Capture *capture = capture_of(scope->context);
    const ChangeRate rate = (ChangeRate)MAX(table_find(&capture->change_rate, tensor->storage), CHANGES_OFTEN);
    return segment_hold(scope, capture->segment, buffer, tensor->storage, rate);
}

static bool has_used(const Scope *scope, const Buffer *buffer) {
    return segment_uses(capture_of(scope->context)->segment, buffer);
}

static void log_call(Scope *scope, const Submission *submission) {
    segment_log_call(scope, capture_of(scope->context)->segment, submission);
}

// A strict capture leaves the generator alone: its first run draws, as later ones do.
static int64_t draw(Scope *scope) {
    Capture *capture = capture_of(scope->context);
    int64_t key;
    if (spotter_repeats_key(capture->spotter, &key))
        return key;
    key = capture->segment->strict ? capture->draws.count : generator_draw(scope->context->generator);
    spotter_note_key(capture->spotter, key);
    scope_check_memory(scope, ARRAY_PUSH(&capture->draws, key));
    return key;
}

// ---- Spelled-out attention ----

// An export must keep the calls as they were made.
static void *before_call(Scope *scope, const Op *op, Tensors inputs) {
    Capture *capture = capture_of(scope->context);
    const bool trusts_host = capture->segment->strict || capture->segment->trusts_host;
    return capture->observer.tracer ? NULL : spotter_before_call(scope, &capture->spotter, op, inputs, trusts_host);
}

// A fused op does the arithmetic that has been counted for the products which it replaces.
static void after_call(Scope *scope, void *pending, Attrs attrs, Tensor **result, bool in_place) {
    Log *log = &capture_of(scope->context)->segment->log;
    const double logged = log->flops;
    const int64_t counted = scope->context->modes[BK_MODE_FLOPS];
    spotter_after_call(scope, pending, attrs, result, in_place);
    log->flops = MIN(log->flops, logged);
    scope->context->modes[BK_MODE_FLOPS] = counted;
}

static void before_backward(Scope *scope, Tensors sources, bool creates_graph) {
    spotter_before_backward(scope, capture_of(scope->context)->spotter, sources, creates_graph);
}

// ---- Changes to handles ----

static void remember_change(Scope *scope, Capture *capture, Tensor *tensor, Tensor *old_data) {
    if (!capture->segment->strict && tensor->birth != capture->observer.stamp.call &&
        scope_check_memory(scope, ARRAY_PUSH(&capture->changes, (Change){tensor, old_data}))) {
        retain(tensor);
        retain(old_data);
    }
}

static void access_grad(Scope *scope, Tensor *tensor, bool sets) {
    Capture *capture = capture_of(scope->context);
    if (sets)
        remember_change(scope, capture, tensor, NULL);
    else if (tensor->grad && tensor->grad->storage && tensor->grad->birth != capture->observer.stamp.call)
        set_change_rate(scope, capture, tensor->grad, CHANGES_OFTEN);
    if (!tensor->storage && tensor->birth != capture->observer.stamp.call && !capture->segment->strict)
        capture_permits(scope, "uses the retained gradient of a tensor from outside");
    if (capture->entry)
        capture_guard_grad(scope, capture, tensor, sets);
}

static void replace_data(Scope *scope, Tensor *tensor) {
    Capture *capture = capture_of(scope->context);
    if (capture_permits(scope, "replaces a tensor's data") && tensor->storage && !lacks_values(tensor))
        remember_change(scope, capture, tensor, detach(scope, tensor));
}

// ---- Beginning ----

static const ObserverCalls observer_calls = {
    .finish = capture_end_backward,
    .obstacle = meet_obstacle,
    .flush = flush_now,
    .touch = touch,
    .access_grad = access_grad,
    .replace_data = replace_data,
    .draw = draw,
    .adopt = adopt,
    .use = use,
    .has_used = has_used,
    .keep_original = capture_keep_original,
    .submit = log_call,
    .before_call = before_call,
    .after_call = after_call,
    .before_backward = before_backward,
};

CallStamp new_stamp(RoutineCache *routines) {
    return (CallStamp){(Object *)routines, capture_next_serial(), capture_begin_backward};
}

Capture *capture_new(Scope *scope, Plan *plan, RoutineCache *routines, Tensors inputs) {
    static const ObjectKind capture_kind = {"capture", destroy_capture};
    Segment *segment = REQUIRE(scope, !scope->context->observer, BK_ERROR_CAPTURE, "the context is already capturing")
                           ? segment_new(scope, routines, inputs)
                           : NULL;
    Capture *capture = segment ? object_new(&capture_kind, sizeof *capture) : NULL;
    if (!capture) {
        scope_check(scope, out_of_memory());
        return NULL;
    }
    capture->observer.calls = &observer_calls;
    capture->observer.stamp = new_stamp(routines);
    capture->observer.first_node = node_sequence_now();
    capture->observer.promise = &segment->promise;
    capture->segment = retain(segment);
    capture->plan = retain(plan);
    for (int i = 0; i < inputs.count && !scope->error; i++)
        if (scope_check_memory(scope, ARRAY_PUSH(&capture->inputs, inputs.items[i]))) {
            const Storage *storage = ((const Tensor *)retain(inputs.items[i]))->storage;
            scope_check_memory(scope, !storage || table_put(&capture->change_rate, storage, CHANGES_OFTEN));
        }
    if (scope->error)
        release(capture);
    return scope->error ? NULL : capture;
}

void capture_begin_backward(Scope *scope, Object *routines, bool trusts_host) {
    Capture *capture = capture_new(scope, NULL, (RoutineCache *)routines, NO_TENSORS);
    if (!capture)
        return;
    capture->segment->call.is_backward = true;
    capture->segment->trusts_host = trusts_host;
    scope->context->observer = &capture->observer;
}
