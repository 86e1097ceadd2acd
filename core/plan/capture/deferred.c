// A deferred call: the function runs as it would eagerly, while its kernel calls gather to be run as planned routines.
#include "core/plan/capture/capture.h"

void plan_enter(Scope *scope, Plan *plan, Tensors inputs) {
    Capture *capture = capture_new(scope, plan, plan->routines, inputs);
    if (capture && is_worth_capturing(plan->routines, &capture->segment->call))
        scope->context->observer = &capture->observer;
    else
        release(capture);
}

// Whether the library holds the argument too, as an optimizer holds a parameter. The function may reach it that way.
static bool is_held_elsewhere(const Capture *capture, const Tensor *input) {
    int64_t holders = reference_count(input) - input->plan_references;
    for (int i = 0; i < capture->inputs.count; i++)
        holders -= capture->inputs.items[i] == input;
    return holders > 1;
}

void plan_vouch(Scope *scope, uint64_t key, Tensors watched) {
    Capture *capture = capture_of(scope->context);
    Segment *segment = capture->segment;
    if (!REQUIRE(scope,
                 !capture->entry && !capture->obstacle && !segment->was_flushed && !segment->buffers.count &&
                     !capture->changes.count && !capture->draws.count,
                 BK_ERROR_CAPTURE, "a call can be vouched for only once, before its function runs"))
        return;
    capture_start_entry(scope, capture, key);
    for (int i = 0; i < capture->inputs.count && !scope->error; i++)
        capture_add_guard(scope, capture, capture->inputs.items[i], BY_ARGUMENT, i);
    for (int i = 0; i < capture->inputs.count && !scope->error; i++)
        if (is_held_elsewhere(capture, capture->inputs.items[i]))
            capture_add_guard(scope, capture, capture->inputs.items[i], BY_HANDLE, 0);
    for (int i = 0; i < watched.count && !scope->error; i++) {
        const int known = table_find(&capture->guard_ids, watched.items[i]);
        if (known < capture->inputs.count)
            capture_add_guard(scope, capture, watched.items[i], BY_HANDLE, 0);
    }
    if (scope->error)
        capture_drop_entry(capture);
    else
        capture->entry->by_identity = segment->trusts_host = true;
}

void plan_doubt(Scope *scope) {
    Capture *capture = capture_of(scope->context);
    capture_drop_entry(capture);
    if (capture->segment->shares_with_host)
        capture_flush(scope, capture, PLAN_IF_LARGE);
    capture->segment->trusts_host = false;
}

const char *plan_obstacle(const Context *context) {
    const Capture *capture = capture_of(context);
    if (capture->obstacle || !capture->entry)
        return capture->obstacle;
    return capture->segment->was_flushed ? "has to run in parts" : NULL;
}

static const char *guard_obstacle(const Capture *capture) {
    for (int i = 0; i < capture->entry->guards.count; i++) {
        const Guard *guard = &capture->entry->guards.items[i];
        if (guard->handle && (!guard_holds(guard, guard->handle) || guard->handle->node != guard->edge.node))
            return "leaves a tensor from outside with another requires_grad or history";
    }
    return NULL;
}

// A replay makes a fresh handle for each result, so it cannot keep the ties between views and their bases.
static const char *result_obstacle(Scope *scope, const Capture *capture, Tensors results) {
    const PlanEntry *entry = capture->entry;
    const Tensor **first_views = scope_allocate(scope, (size_t)entry->storages.count, sizeof(Tensor *));
    for (int i = 0; i < results.count && !scope->error; i++) {
        const Tensor *result = results.items[i];
        const int storage_id = entry->results.items[i].storage_id;
        if (result->birth != capture->observer.stamp.call || result->requires_grad || storage_id == NO_STORAGE)
            return "returns a tensor from outside, or a new leaf that requires a gradient";
        const Tensor *other = first_views[storage_id];
        if ((!entry->storages.items[storage_id].is_made && (result->base || result->untracked_view)) ||
            (other && (other == result || needs_grad(other) || needs_grad(result))))
            return "returns a view of another tensor that the caller has";
        first_views[storage_id] = result;
    }
    return NULL;
}

static const char *describe_effects(Scope *outer, Capture *capture, Tensors results) {
    Scope scope; // closed before the flush, which takes each buffer that is still held for a result
    scope_nest(&scope, outer);
    const char *obstacle = entry_describe_effects(&scope, capture, results);
    obstacle = obstacle ? obstacle : result_obstacle(&scope, capture, results);
    obstacle = obstacle || scope.error ? obstacle : copy_history(&scope, capture, results);
    obstacle = obstacle ? obstacle : guard_obstacle(capture);
    if (!obstacle && !entry_would_repeat(&scope, capture->entry))
        obstacle = "leaves a mode, a layer or an optimizer changed";
    bk_error *error = scope_close(&scope);
    release(error); // the call itself can still succeed
    return error ? "ran out of memory while it was captured" : obstacle;
}

// A FlushHook.
static void complete_entry(Scope *scope, Routine *routine, const Port *ports, void *user) {
    (void)ports;
    Capture *capture = user;
    capture->obstacle = capture->segment->was_flushed ? "has to run in parts" : entry_describe_run(scope, capture);
    if (!capture->obstacle && !routine)
        capture->obstacle = "has sizes that are too rare to plan for";
    capture->entry->routine = retain(routine);
}

const char *plan_leave(Scope *scope, int64_t tag, Tensors results) {
    Capture *capture = capture_of(scope->context);
    spotter_settle(capture->spotter);
    const char *obstacle = plan_obstacle(scope->context);
    if (!obstacle && (tag < 0 || !capture->entry))
        obstacle = "was not vouched for";
    obstacle = obstacle ? obstacle : describe_effects(scope, capture, results);
    if (obstacle) {
        capture_drop_entry(capture);
        capture_flush(scope, capture, capture->segment->was_flushed ? PLAN_IF_LARGE : PLAN);
    } else {
        segment_flush_with(scope, capture->segment, PLAN_EVEN_IF_EMPTY, complete_entry, capture);
        obstacle = capture->obstacle;
    }
    Plan *plan = scope_own(scope, retain(capture->plan));
    PlanEntry *entry = obstacle ? NULL : scope_own(scope, retain(capture->entry));
    plan_cancel(scope->context);
    if (entry && !scope->error) {
        entry->tag = tag;
        plan_keep(scope, plan, entry);
    }
    return obstacle;
}

void plan_abort(Scope *scope) {
    capture_drop_entry(capture_of(scope->context));
    capture_flush(scope, capture_of(scope->context), INTERPRET);
    plan_cancel(scope->context);
}
