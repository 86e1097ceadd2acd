// A plan belongs to one compiled function: a cache of routines, and a bounded list of the entries that replay them.
#include "base/hash.h"
#include "core/plan/replay/entry.h"

enum { MOST_ENTRIES = 48 };

// A hash of the tokens given to bk_plans_notify, for the caller's own state. The library's state uses Versions.
static _Atomic uint64_t notices;

void plans_notify(uint64_t token) {
    static _Atomic uint64_t fresh;
    notices ^= token ? mix_bits(token) : mix_bits(++fresh * GOLDEN_GAMMA);
}

Conditions conditions_now(const Context *context, uint64_t key, int input_count) {
    Conditions conditions = {key, notices, input_count, context_threads(context)};
    memcpy(conditions.modes, context->modes, sizeof conditions.modes);
    return conditions;
}

static void destroy_entry(void *object) {
    PlanEntry *entry = object;
    for (int i = 0; i < entry->guards.count; i++) {
        Tensor *handle = entry->guards.items[i].handle;
        if (handle)
            handle->plan_references--;
        release(handle);
    }
    for (int i = 0; i < entry->dependencies.count; i++)
        release(entry->dependencies.items[i].version);
    for (int i = 0; i < entry->adjoints.count; i++)
        release(entry->adjoints.items[i]);
    history_free(&entry->history);
    release(entry->routine);
    void *arrays[] = {entry->guards.items,  entry->dependencies.items,   entry->storages.items, entry->results.items,
                      entry->numbers.items, entry->random_numbers.items, entry->adjoints.items};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(entry);
}

PlanEntry *entry_new(void) {
    static const ObjectKind entry_kind = {"entry", destroy_entry};
    return object_new(&entry_kind, sizeof(PlanEntry));
}

static void destroy_plan(void *object) {
    Plan *plan = object;
    for (int i = 0; i < plan->entries.count; i++)
        release(plan->entries.items[i]);
    free(plan->entries.items);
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
    if (!ARRAY_RESERVE(&made->entries, MOST_ENTRIES) || !(made->routines = routine_cache_new())) {
        release(made);
        return out_of_memory();
    }
    *plan = made;
    return NULL;
}

static void lock(Plan *plan) {
    if (!mutex_lock(&plan->mutex)) // at a fork, another thread was changing the lists
        plan->entries.count = plan->keys.count = 0;
}

// The scope takes the entry, which is then freed outside the plan's lock.
static PlanEntry *take_out(Scope *scope, Plan *plan, int position) {
    PlanEntry **items = plan->entries.items, *entry = items[position];
    memmove(items + position, items + position + 1, (size_t)(--plan->entries.count - position) * sizeof(PlanEntry *));
    return scope_own(scope, entry);
}

static void put_first(Plan *plan, PlanEntry *entry) {
    memmove(plan->entries.items + 1, plan->entries.items, (size_t)plan->entries.count++ * sizeof(PlanEntry *));
    plan->entries.items[0] = retain(entry);
}

void plan_keep(Scope *scope, Plan *plan, PlanEntry *entry) {
    lock(plan);
    if (plan->entries.count == MOST_ENTRIES)
        take_out(scope, plan, MOST_ENTRIES - 1);
    entry->provisional &= !plan->second_try;
    plan->second_try = false;
    keys_mark_used(&plan->keys, entry->conditions.key);
    put_first(plan, entry);
    mutex_unlock(&plan->mutex);
}

void plan_forget(Scope *scope, Plan *plan, uint64_t key) {
    lock(plan);
    for (int i = plan->entries.count - 1; i >= 0; i--)
        if (plan->entries.items[i]->conditions.key == key)
            take_out(scope, plan, i);
    keys_remove(&plan->keys, key);
    mutex_unlock(&plan->mutex);
}

uint64_t plan_new_key(Scope *scope, Plan *plan) {
    uint64_t dropped;
    lock(plan);
    const uint64_t key = keys_issue(&plan->keys, &dropped);
    mutex_unlock(&plan->mutex);
    if (dropped)
        plan_forget(scope, plan, dropped);
    return key;
}

bool plan_has_key(Plan *plan, uint64_t key) {
    lock(plan);
    const bool has = keys_find(&plan->keys, key) >= 0;
    mutex_unlock(&plan->mutex);
    return has;
}

bool plan_may_watch(Plan *plan) {
    lock(plan);
    const bool may = pace_allows_watch(&plan->pace);
    mutex_unlock(&plan->mutex);
    return may;
}

void plan_count_watch(Plan *plan) {
    lock(plan);
    pace_count_watch(&plan->pace);
    mutex_unlock(&plan->mutex);
}

// The scope holds the entry.
static PlanEntry *find_entry(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Match *match) {
    const Conditions now = conditions_now(scope->context, key, inputs.count);
    for (int i = 0; i < plan->entries.count && !scope->error; i++) {
        PlanEntry *entry = plan->entries.items[i];
        const Fit fit =
            memcmp(&now, &entry->conditions, sizeof now) ? MISFITS : entry_find_tensors(scope, entry, inputs, match);
        if (fit == MISFITS)
            continue;
        const bool usable = fit == FITS && !entry->provisional;
        plan->second_try |= entry->provisional;
        if (take_out(scope, plan, i--) && usable) {
            put_first(plan, entry);
            return entry;
        }
    }
    return NULL;
}

static PlanEntry *entry_to_replay(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Match *match) {
    if (scope->context->observer) {
        REQUIRE(scope, !capture_is_strict(scope->context), BK_ERROR_CAPTURE,
                "a plan cannot be replayed inside a capture. Call its function instead");
        return NULL;
    }
    lock(plan);
    PlanEntry *entry = find_entry(scope, plan, key, inputs, match);
    plan->pace.replays += entry != NULL;
    mutex_unlock(&plan->mutex);
    return entry;
}

Tape *plan_replay_taped(Scope *scope, Plan *plan, uint64_t key, Tensors inputs) {
    Match match;
    PlanEntry *entry = entry_to_replay(scope, plan, key, inputs, &match);
    if (!entry || !entry->by_identity) // the history of a strict capture may call back
        return NULL;
    entry_run(scope, plan, entry, &match, NULL, NULL);
    return tape_new(scope, plan, entry, &match);
}

int64_t plan_replay(Scope *scope, Plan *plan, uint64_t key, Tensors inputs, Tensor **outputs, int capacity) {
    Match match;
    const PlanEntry *entry = entry_to_replay(scope, plan, key, inputs, &match);
    if (!entry || !REQUIRE(scope, entry->results.count <= capacity, BK_ERROR_ARGUMENT,
                           "the plan has %d outputs, but there is room for %d", entry->results.count, capacity))
        return -1;
    entry_run(scope, plan, entry, &match, NULL, outputs);
    return entry->tag;
}

bk_error *plan_explain(Plan *plan, Text *text) { return routines_explain(plan->routines, text); }
