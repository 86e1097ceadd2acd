// Plans.
#include "capi/check.h"
#include "core/plan/plan.h"
#include "core/tensor/observer.h"

bk_error *bk_plan_new(bk_plan **plan) {
    EXPECT_POINTER(plan);
    return plan_new(plan);
}

bk_error *bk_plan_replay(bk_context *context, bk_plan *plan, uint64_t key, bk_tensor *const *inputs,
                         int32_t input_count, bk_tensor **outputs, int32_t output_capacity, int64_t *tag) {
    EXPECT(context, context_kind);
    EXPECT(plan, plan_kind);
    EXPECT_TENSORS(inputs, input_count);
    EXPECT_POINTER(tag);
    if (output_capacity < 0)
        return fail(BK_ERROR_ARGUMENT, "%s: output_capacity is %d", __func__, output_capacity);
    if (output_capacity)
        EXPECT_POINTER(outputs);
    Scope scope;
    scope_open(&scope, context);
    Tensor **made = scope_allocate(&scope, (size_t)output_capacity, sizeof(Tensor *));
    const int64_t found = plan_replay(&scope, plan, key, (Tensors){inputs, input_count}, made, output_capacity);
    if (!scope.error)
        *tag = found;
    return hand_over(&scope, made, found < 0 ? 0 : output_capacity, outputs);
}

bk_error *bk_plan_replay_taped(bk_context *context, bk_plan *plan, uint64_t key, bk_tensor *const *inputs,
                               int32_t input_count, bk_tape **tape) {
    EXPECT(context, context_kind);
    EXPECT(plan, plan_kind);
    EXPECT_TENSORS(inputs, input_count);
    EXPECT_POINTER(tape);
    Scope scope;
    scope_open(&scope, context);
    Tape *made = plan_replay_taped(&scope, plan, key, (Tensors){inputs, input_count});
    if (!scope.error)
        *tape = retain(made);
    return scope_close(&scope);
}

bk_error *bk_tape_results(bk_context *context, bk_tape *tape, bk_tensor **outputs, int32_t output_count) {
    EXPECT(context, context_kind);
    EXPECT(tape, tape_kind);
    EXPECT_POINTER(outputs);
    if (output_count != tape_result_count(tape))
        return fail(BK_ERROR_ARGUMENT, "%s: the tape has %d results, not %d", __func__, tape_result_count(tape),
                    output_count);
    Scope scope;
    scope_open(&scope, context);
    Tensor **made = scope_allocate(&scope, (size_t)output_count, sizeof(Tensor *));
    if (made)
        tape_results(&scope, tape, made);
    return hand_over(&scope, made, output_count, outputs);
}

bk_error *bk_tape_gradients(bk_context *context, bk_tape *tape, bk_tensor *const *seeds, int32_t seed_count,
                            bk_tensor *const *targets, int32_t target_count, int32_t *reached) {
    EXPECT(context, context_kind);
    EXPECT(tape, tape_kind);
    EXPECT_INPUTS(seeds, seed_count);
    for (int i = 0; i < seed_count; i++)
        TRY(check_tensors(&seeds[i], seeds[i] != NULL, false, __func__, "seeds"));
    EXPECT_TENSORS(targets, target_count);
    EXPECT_POINTER(reached);
    Scope scope;
    scope_open(&scope, context);
    tape_gradients(&scope, tape, (Tensors){seeds, seed_count}, (Tensors){targets, target_count}, reached);
    return scope_close(&scope);
}

bk_error *bk_plan_begin(bk_context *context, bk_plan *plan, uint64_t key, bk_tensor *const *inputs, int32_t input_count,
                        bk_tensor **stand_ins) {
    EXPECT(context, context_kind);
    EXPECT(plan, plan_kind);
    EXPECT_TENSORS(inputs, input_count);
    if (input_count)
        EXPECT_POINTER(stand_ins);
    Scope scope;
    scope_open(&scope, context);
    Tensor **made = scope_allocate(&scope, (size_t)input_count, sizeof(Tensor *));
    plan_begin(&scope, plan, key, (Tensors){inputs, input_count}, made);
    return hand_over(&scope, made, input_count, stand_ins);
}

static bk_error *check_capturing(const bk_context *context, const char *function) {
    if (!object_is(context, &context_kind))
        return wrong_handle(context, &context_kind, function, "context");
    return capture_is_strict(context) ? NULL : fail(BK_ERROR_CAPTURE, "%s: the context is not capturing", function);
}

bk_error *bk_plan_end(bk_context *context, int64_t tag, bk_tensor *const *results, int32_t result_count,
                      bk_tensor **outputs) {
    TRY(check_capturing(context, __func__));
    bk_error *error = check_tensors(results, result_count, false, __func__, "results");
    if (!error && (tag < 0 || (result_count && !outputs)))
        error = fail(BK_ERROR_ARGUMENT, "%s: %s", __func__, tag < 0 ? "the tag is negative" : "outputs is null");
    if (error) {
        plan_cancel(context);
        return error;
    }
    Scope scope;
    scope_open(&scope, context);
    Tensor **made = scope_allocate(&scope, (size_t)result_count, sizeof(Tensor *));
    plan_end(&scope, tag, (Tensors){results, result_count}, made);
    return hand_over(&scope, made, result_count, outputs);
}

bk_error *bk_plan_cancel(bk_context *context) {
    TRY(check_capturing(context, __func__));
    plan_cancel(context);
    return NULL;
}

bk_error *bk_plan_enter(bk_context *context, bk_plan *plan, bk_tensor *const *inputs, int32_t input_count) {
    EXPECT(context, context_kind);
    EXPECT(plan, plan_kind);
    EXPECT_TENSORS(inputs, input_count);
    Scope scope;
    scope_open(&scope, context);
    plan_enter(&scope, plan, (Tensors){inputs, input_count});
    return scope_close(&scope);
}

static bool is_deferring(const bk_context *context) { return context->observer && !capture_is_strict(context); }

bk_error *bk_plan_vouch(bk_context *context, uint64_t key, bk_tensor *const *watched, int32_t watched_count) {
    EXPECT(context, context_kind);
    EXPECT_TENSORS(watched, watched_count);
    Scope scope;
    scope_open(&scope, context);
    if (is_deferring(context))
        plan_vouch(&scope, key, (Tensors){watched, watched_count});
    return scope_close(&scope);
}

bk_error *bk_plan_doubt(bk_context *context) {
    EXPECT(context, context_kind);
    Scope scope;
    scope_open(&scope, context);
    if (is_deferring(context))
        plan_doubt(&scope);
    return scope_close(&scope);
}

bk_error *bk_plan_split(bk_context *context) {
    EXPECT(context, context_kind);
    Scope scope;
    scope_open(&scope, context);
    if (is_deferring(context))
        capture_split(&scope, "waits for its kernels");
    return scope_close(&scope);
}

const char *bk_plan_obstacle(const bk_context *context) {
    return object_is(context, &context_kind) && is_deferring(context) ? plan_obstacle(context) : NULL;
}

bk_error *bk_plan_leave(bk_context *context, int64_t tag, bk_tensor *const *results, int32_t result_count,
                        const char **obstacle) {
    EXPECT(context, context_kind);
    Scope scope;
    scope_open(&scope, context);
    bk_error *error = check_tensors(results, result_count, false, __func__, "results");
    const char *found = "has sizes that are too rare to plan for";
    if (is_deferring(context))
        found = plan_leave(&scope, error ? -1 : tag, (Tensors){results, result_count});
    if (scope_check(&scope, error) && obstacle)
        *obstacle = found;
    return scope_close(&scope);
}

bk_error *bk_plan_abort(bk_context *context) {
    EXPECT(context, context_kind);
    Scope scope;
    scope_open(&scope, context);
    if (is_deferring(context))
        plan_abort(&scope);
    return scope_close(&scope);
}

bk_error *bk_plan_forget(bk_context *context, bk_plan *plan, uint64_t key) {
    EXPECT(context, context_kind);
    EXPECT(plan, plan_kind);
    Scope scope;
    scope_open(&scope, context);
    plan_forget(&scope, plan, key);
    return scope_close(&scope);
}

bk_error *bk_plan_new_key(bk_context *context, bk_plan *plan, uint64_t *key) {
    EXPECT(context, context_kind);
    EXPECT(plan, plan_kind);
    EXPECT_POINTER(key);
    Scope scope;
    scope_open(&scope, context);
    *key = plan_new_key(&scope, plan);
    return scope_close(&scope);
}

int32_t bk_plan_has_key(bk_plan *plan, uint64_t key) { return object_is(plan, &plan_kind) && plan_has_key(plan, key); }

int32_t bk_plan_may_watch(bk_plan *plan) { return object_is(plan, &plan_kind) && plan_may_watch(plan); }

bk_error *bk_plan_count_watch(bk_plan *plan) {
    EXPECT(plan, plan_kind);
    plan_count_watch(plan);
    return NULL;
}

bk_error *hand_over_explanation(bk_plan *plan, bk_text **text) {
    Text table = {0};
    bk_error *error = plan_explain(plan, &table);
    if (error)
        text_free(&table);
    return error ? error : hand_over_text(&table, text);
}

bk_error *bk_plan_explain(bk_context *context, bk_plan *plan, bk_text **text) {
    EXPECT(context, context_kind);
    EXPECT(plan, plan_kind);
    EXPECT_POINTER(text);
    return hand_over_explanation(plan, text);
}

void bk_plans_notify(uint64_t token) { plans_notify(token); }

static _Atomic uint64_t changes;

int32_t bk_changes_note(void) {
    changes++;
    return 0;
}

uint64_t bk_changes_count(void) { return changes; }
