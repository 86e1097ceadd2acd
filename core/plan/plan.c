// A plan is a cache of routines, and a bounded list of the variants that replay them.
#include "base/hash.h"
#include "core/plan/variant.h"

enum { MOST_VARIANTS = 48 };

// Only bk_plans_notify changes it: the library's own state has versions, which only their dependents look at.
static _Atomic uint64_t notices;

void plans_notify(uint64_t token) {
    static _Atomic uint64_t fresh;
    notices ^= token ? mix_bits(token) : mix_bits(++fresh * GOLDEN_GAMMA);
}

Conditions conditions_now(const Context *context, uint64_t key, int input_count) {
    Conditions conditions = {key, notices, input_count, cpu_thread_count()};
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
    for (int i = 0; i < variant->dependencies.count; i++)
        release(variant->dependencies.items[i].version);
    for (int i = 0; i < variant->adjoints.count; i++)
        release(variant->adjoints.items[i]);
    history_free(&variant->history);
    release(variant->routine);
    void *arrays[] = {variant->witnesses.items, variant->dependencies.items, variant->cells.items,
                      variant->results.items,   variant->numbers.items,      variant->random_numbers.items,
                      variant->adjoints.items};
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
    release(plan->routines);
    mutex_destroy(&plan->mutex);
    free(plan);
}

const ObjectKind plan_kind = {"plan", destroy_plan};

bk_error *plan_new(Plan **plan) {
    Plan *made = object_new(&plan_kind, sizeof *made);
    if (!made)
        return out_of_memory();
    mutex_init(&made->mutex);
    if (!ARRAY_RESERVE(&made->variants, MOST_VARIANTS) || !(made->routines = routine_cache_new())) {
        release(made);
        return out_of_memory();
    }
    *plan = made;
    return NULL;
}

static void lock(Plan *plan) {
    if (!mutex_lock(&plan->mutex)) // at a fork, another thread was changing the list
        plan->variants.count = 0;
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
    lock(plan);
    if (plan->variants.count == MOST_VARIANTS)
        take_out(scope, plan, MOST_VARIANTS - 1);
    variant->provisional &= !plan->second_try;
    plan->second_try = false;
    put_first(plan, variant);
    mutex_unlock(&plan->mutex);
}

void plan_forget(Scope *scope, Plan *plan, uint64_t key) {
    lock(plan);
    for (int i = plan->variants.count - 1; i >= 0; i--)
        if (plan->variants.items[i]->conditions.key == key)
            take_out(scope, plan, i);
    mutex_unlock(&plan->mutex);
}

// The scope holds the variant.
static Variant *find_variant(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Match *match) {
    const Conditions now = conditions_now(scope->context, key, inputs.count);
    for (int i = 0; i < plan->variants.count && !scope->error; i++) {
        Variant *variant = plan->variants.items[i];
        const Fit fit = memcmp(&now, &variant->conditions, sizeof now)
                            ? MISFITS
                            : variant_find_tensors(scope, variant, inputs, match);
        if (fit == MISFITS)
            continue;
        const bool usable = fit == FITS && !variant->provisional;
        plan->second_try |= variant->provisional;
        if (take_out(scope, plan, i--) && usable) {
            put_first(plan, variant);
            return variant;
        }
    }
    return NULL;
}

static Variant *variant_to_replay(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Match *match) {
    if (scope->context->capture) {
        REQUIRE(scope, !capture_is_strict(scope->context), BK_ERROR_CAPTURE,
                "a plan cannot be replayed inside a capture. Call its function instead");
        return NULL;
    }
    lock(plan);
    Variant *variant = find_variant(scope, plan, key, inputs, match);
    mutex_unlock(&plan->mutex);
    return variant;
}

Tape *plan_replay_taped(Scope *scope, Plan *plan, uint64_t key, Tensors inputs) {
    Match match;
    Variant *variant = variant_to_replay(scope, plan, key, inputs, &match);
    if (!variant || !variant->by_identity) // the history of a strict capture may call back
        return NULL;
    variant_run(scope, plan, variant, &match, NULL, NULL);
    return tape_new(scope, plan, variant, &match);
}

int64_t plan_replay(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **outputs, int capacity) {
    Match match;
    const Variant *variant = variant_to_replay(scope, plan, key, inputs, &match);
    if (!variant || !REQUIRE(scope, variant->results.count <= capacity, BK_ERROR_ARGUMENT,
                             "the plan has %d outputs, but there is room for %d", variant->results.count, capacity))
        return -1;
    variant_run(scope, plan, variant, &match, NULL, outputs);
    return variant->tag;
}

bk_error *plan_explain(Plan *plan, Text *text) { return routines_explain(plan->routines, text); }
