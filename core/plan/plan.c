// A plan is a bounded cache of variants.
#include "base/hash.h"
#include "core/plan/variant.h"

enum { MOST_VARIANTS = 12 };

static _Atomic uint64_t epoch;

void plans_notify(uint64_t token) {
    static _Atomic uint64_t fresh;
    epoch ^= token ? mix_bits(token) : mix_bits(++fresh * GOLDEN_GAMMA);
}

Conditions conditions_now(const Context *context, uint64_t key, int input_count) {
    Conditions conditions = {key, epoch, input_count, cpu_thread_count()};
    memcpy(conditions.modes, context->modes, sizeof conditions.modes);
    return conditions;
}

static void destroy_variant(void *object) {
    Variant *variant = object;
    for (int i = 0; i < variant->witnesses.count; i++) {
        Tensor *handle = variant->witnesses.items[i].handle;
        if (handle)
            handle->plan_references--;
        release(handle);
    }
    for (int i = 0; variant->cells && i < variant->executable.values.count; i++) {
        release(variant->cells[i].buffer);
        release(variant->cells[i].derived_from);
    }
    executable_free(&variant->executable);
    release(variant->no_backward);
    void *arrays[] = {variant->witnesses.items,
                      variant->results.items,
                      variant->sources.items,
                      variant->seeds.items,
                      variant->source_grads.items,
                      variant->slots.items,
                      variant->result_values.items,
                      variant->held.items,
                      variant->cells,
                      variant->addresses,
                      variant->keys,
                      variant->found};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(variant);
}

Variant *variant_new(void) {
    static const ObjectKind variant_kind = {"variant", destroy_variant};
    return object_new(&variant_kind, sizeof(Variant));
}

static void destroy_plan(void *object) {
    Plan *plan = object;
    for (int i = 0; i < plan->variants.count; i++)
        release(plan->variants.items[i]);
    free(plan->variants.items);
    release(plan->arena);
    mutex_destroy(&plan->mutex);
    free(plan);
}

const ObjectKind plan_kind = {"plan", destroy_plan};

bk_error *plan_new(Plan **plan) {
    Plan *made = object_new(&plan_kind, sizeof *made);
    if (!made)
        return out_of_memory();
    mutex_init(&made->mutex);
    if (!ARRAY_RESERVE(&made->variants, MOST_VARIANTS)) {
        release(made);
        return out_of_memory();
    }
    *plan = made;
    return NULL;
}

void plan_lock(Plan *plan) {
    if (mutex_lock(&plan->mutex))
        return;
    // Another thread was using the plan when this process was forked, so nothing in it is safe to run or to free.
    plan->variants.count = 0;
    plan->arena = NULL;
}

// The scope takes the variant, which is then freed outside the plan's lock.
static Variant *take_out(Scope *scope, Plan *plan, int position) {
    Variant **items = plan->variants.items, *variant = items[position];
    memmove(items + position, items + position + 1, (size_t)(--plan->variants.count - position) * sizeof(Variant *));
    return scope_own(scope, variant);
}

static void put_first(Plan *plan, Variant *variant) {
    memmove(plan->variants.items + 1, plan->variants.items, (size_t)plan->variants.count++ * sizeof(Variant *));
    plan->variants.items[0] = retain(variant);
}

void plan_keep(Scope *scope, Plan *plan, Variant *variant) {
    if (plan->variants.count == MOST_VARIANTS)
        take_out(scope, plan, MOST_VARIANTS - 1);
    variant->provisional &= !plan->second_try;
    plan->second_try = false;
    put_first(plan, variant);
}

int64_t plan_replay(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **outputs, int capacity) {
    if (!REQUIRE(scope, !scope->context->capture, BK_ERROR_CAPTURE,
                 "a plan cannot be replayed inside a capture. Call its function instead"))
        return -1;
    const Conditions now = conditions_now(scope->context, key, inputs.count);
    plan_lock(plan);
    for (int i = 0; i < plan->variants.count && !scope->error; i++) {
        Variant *variant = plan->variants.items[i];
        const Fit fit =
            memcmp(&now, &variant->conditions, sizeof now) ? MISFITS : variant_find_tensors(variant, inputs);
        if (fit == MISFITS)
            continue;
        const bool usable = fit == FITS && !variant->provisional;
        plan->second_try |= variant->provisional;
        if (!take_out(scope, plan, i--) || !usable)
            continue;
        put_first(plan, variant);
        REQUIRE(scope, variant->results.count <= capacity, BK_ERROR_ARGUMENT,
                "the plan has %d outputs, but there is room for %d", variant->results.count, capacity);
        replay_and_unlock(scope, plan, variant, outputs);
        return variant->tag;
    }
    mutex_unlock(&plan->mutex);
    return -1;
}

bk_error *plan_explain(Plan *plan, Text *text) {
    bk_error *error = NULL;
    plan_lock(plan);
    text_add(text, "captured %" PRId64 " times; %d kept\n", plan->captures, plan->variants.count);
    for (int i = 0; i < plan->variants.count && !error; i++) {
        Variant *variant = plan->variants.items[i];
        text_add(text, "\nplan for (");
        for (int j = 0; j < variant->conditions.input_count; j++) {
            const Spec *spec = &variant->witnesses.items[j].seen.spec;
            text_add(text, "%s%s %s", j ? ", " : "", dtype_name(spec->dtype), SHAPE_TEXT(spec));
        }
        text_add(text, "), run %" PRId64 " times\n", variant->replays);
        error = executable_explain(&variant->executable, text);
    }
    mutex_unlock(&plan->mutex);
    return error;
}
