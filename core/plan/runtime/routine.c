#include "core/plan/runtime/routine.h"

#include "base/hash.h"
#include "core/plan/runtime/runner.h"

enum { MOST_ROUTINES = 48, MOST_IDLE_RUNNERS = 64, REMEMBERED = 512 };
// A token bucket: planning costs credit, and each reuse of a routine earns 1. So a function whose shapes never repeat
// soon stops planning.
enum { PLANNING_COST = 8, MOST_CREDIT = 12 * PLANNING_COST };
// On a CPU, planning calls with this much arithmetic each takes less time than it saves in their first run.
enum { FLOPS_THAT_REPAY_PLANNING = 4000000 };
// Other sizes may pack the same weights in other forms, which may add this much to the memory of derived values.
enum { SPARE_FORMS_PERCENT = 75, SPARE_FORMS_BYTES = 1 << 20 };
// Weights are packed specially for the first few sizes, and for a later one that runs this many times in a row.
enum { SIZES_WITH_OWN_FORMS = 2, RUNS_THAT_EARN_OWN_FORMS = 64 };
// An input that changes in this many runs in a row is no longer worth deriving from, until it has been unchanged for
// long.
enum { MOST_STALE_RUNS = 4, FIRST_RETRY_AFTER = 64, LONGEST_RETRY_AFTER = 1 << 20 };

struct Routine {
    Object object;
    Log log;
    Text label;
    uint64_t inputs_hash;
    Executable *executable; // this and `runs` are under the cache's lock
    int64_t runs;
};

struct RoutineCache {
    Object object;
    Mutex mutex;
    ARRAY(Routine *) routines; // the last used first
    ARRAY(Runner *) runners;   // those that are idle, likewise
    ARRAY(Buffer *) arenas;    // likewise: as many as calls have run at once
    int64_t captures;
    int64_t streak; // how many times in a row the first routine has run
    int credit;
    bool planning_pays;            // the last new log was heavy enough to repay planning in its first run
    uint64_t declined[REMEMBERED]; // hashes of logs and of inputs' shapes, which are planned if they come again
};

static void destroy_routine(void *object) {
    Routine *routine = object;
    log_free(&routine->log);
    text_free(&routine->label);
    release(routine->executable);
    free(routine);
}

static void destroy_cache(void *object) {
    RoutineCache *cache = object;
    for (int i = 0; i < cache->routines.count; i++)
        release(cache->routines.items[i]);
    for (int i = 0; i < cache->runners.count; i++)
        release(cache->runners.items[i]);
    for (int i = 0; i < cache->arenas.count; i++)
        release(cache->arenas.items[i]);
    free(cache->routines.items);
    free(cache->runners.items);
    free(cache->arenas.items);
    mutex_destroy(&cache->mutex);
    free(cache);
}

RoutineCache *routine_cache_new(void) {
    static const ObjectKind cache_kind = {"routine cache", destroy_cache};
    RoutineCache *cache = object_new(&cache_kind, sizeof *cache);
    if (!cache)
        return NULL;
    mutex_init(&cache->mutex);
    cache->credit = MOST_CREDIT;
    if (ARRAY_RESERVE(&cache->routines, MOST_ROUTINES) && ARRAY_RESERVE(&cache->runners, MOST_IDLE_RUNNERS))
        return cache;
    release(cache);
    return NULL;
}

static void lock(RoutineCache *cache) {
    if (!mutex_lock(&cache->mutex)) // at a fork, another thread was changing the lists
        cache->routines.count = cache->runners.count = cache->arenas.count = 0;
}

static void unlock(RoutineCache *cache) { mutex_unlock(&cache->mutex); }

const Log *routine_log(const Routine *routine) { return &routine->log; }

// ---- Finding and planning ----

static bool may_plan(RoutineCache *cache, uint64_t hash) {
    uint64_t *entry = &cache->declined[hash % REMEMBERED];
    if (cache->planning_pays || cache->credit >= PLANNING_COST ||
        (*entry == hash && cache->routines.count < MOST_ROUTINES))
        return true;
    if (*entry == hash) // it recurs but the cache is full, so it is planned after a few more calls
        cache->credit++;
    *entry = hash;
    return false;
}

static uint64_t hash_inputs(const Invocation *call) {
    uint64_t hash = 1;
    for (const Spec *spec = call->inputs; spec < call->inputs + call->input_count; spec++)
        hash = hash_bytes(spec->shape, (size_t)spec->rank * sizeof(int64_t), hash);
    return hash;
}

bool is_worth_capturing(RoutineCache *cache, const Invocation *call) {
    const uint64_t hash = hash_inputs(call);
    bool known = false;
    lock(cache);
    for (int i = 0; i < cache->routines.count && !known; i++)
        known = cache->routines.items[i]->inputs_hash == hash;
    known = known || may_plan(cache, hash);
    unlock(cache);
    return known;
}

static bool repays_planning(const Log *log) {
    for (int i = 0; i < log->values.count; i++)
        if (!log->values.items[i].device->backend->host_memory)
            return false;
    return log->flops >= (double)FLOPS_THAT_REPAY_PLANNING * log->call_count;
}

static void describe_call(const Invocation *call, Text *label) {
    text_add(label, "%s", call->is_backward ? "the backward pass" : "(");
    for (int i = 0; i < call->input_count; i++)
        text_add(label, "%s%s %s", i ? ", " : "", dtype_name(call->inputs[i].dtype), SHAPE_TEXT(&call->inputs[i]));
    text_add(label, "%s", call->is_backward ? "" : ")");
}

static bool is_one_of_many_sizes(const RoutineCache *cache, const Invocation *call) {
    uint64_t sizes[SIZES_WITH_OWN_FORMS + 1] = {hash_inputs(call)};
    int count = 1;
    for (int i = 0; i < cache->routines.count && count < COUNT_OF(sizes); i++) {
        const Routine *routine = cache->routines.items[i];
        bool is_new = true;
        for (int j = 0; j < count; j++)
            is_new &= sizes[j] != routine->inputs_hash;
        if (is_new)
            sizes[count++] = routine->inputs_hash;
    }
    return count == COUNT_OF(sizes);
}

static Routine *plan_routine(Scope *scope, const Log *log, const Arg *numbers, const Invocation *call, bool any_size) {
    static const ObjectKind routine_kind = {"routine", destroy_routine};
    Routine *routine = scope_own(scope, object_new(&routine_kind, sizeof *routine));
    if (!routine)
        return NULL;
    routine->inputs_hash = hash_inputs(call);
    describe_call(call, &routine->label);
    if (!scope_check_memory(scope, !routine->label.failed && log_copy(log, &routine->log)))
        return NULL;
    routine->executable = retain(executable_from_log(
        scope, log, numbers, &(Assumptions){.serves_any_size = any_size, .retry_after = FIRST_RETRY_AFTER}));
    return scope->error ? NULL : routine;
}

Routine *routine_for(Scope *scope, RoutineCache *cache, const Log *log, const Arg *numbers, Invocation *call) {
    Routine *found = NULL;
    lock(cache);
    for (int i = 0; i < cache->routines.count && !found; i++)
        found = logs_are_equal(&cache->routines.items[i]->log, log) ? retain(cache->routines.items[i]) : NULL;
    if (!found)
        cache->planning_pays = repays_planning(log);
    const bool plans =
        !found && (call->needs_routine || may_plan(cache, hash_bytes(text_chars(&log->bytes), log->bytes.length, 0)));
    if (plans) {
        cache->credit = MAX(cache->credit - PLANNING_COST, 0);
        cache->captures += !call->was_counted && !call->is_backward;
        call->was_counted = true;
    }
    const bool any_size = plans && is_one_of_many_sizes(cache, call);
    unlock(cache);
    if (found)
        return scope_own(scope, found);
    return plans ? plan_routine(scope, log, numbers, call, any_size) : NULL;
}

// ---- Running ----

// The scope takes what leaves a list, which is then freed outside the lock.
static Runner *take_runner_at(Scope *scope, RoutineCache *cache, int position) {
    Runner **items = cache->runners.items, *runner = items[position];
    memmove(items + position, items + position + 1, (size_t)(--cache->runners.count - position) * sizeof(Runner *));
    return scope_own(scope, runner);
}

static void drop_runners(Scope *scope, RoutineCache *cache, const Executable *executable) {
    for (int i = cache->runners.count - 1; i >= 0; i--)
        if (cache->runners.items[i]->executable == executable)
            take_runner_at(scope, cache, i);
}

static void put_first(Scope *scope, RoutineCache *cache, Routine *routine) {
    Routine **items = cache->routines.items;
    int position = 0;
    while (position < cache->routines.count && items[position] != routine)
        position++;
    cache->streak = position ? 0 : cache->streak + 1;
    if (position == cache->routines.count)
        retain(routine);
    if (position == MOST_ROUTINES) {
        drop_runners(scope, cache, items[--position]->executable);
        scope_own(scope, items[position]);
    }
    cache->routines.count = MAX(cache->routines.count, position + 1);
    memmove(items + 1, items, (size_t)position * sizeof(Routine *));
    items[0] = routine;
}

static Runner *take_runner(Scope *scope, RoutineCache *cache, Routine *routine, int64_t *streak) {
    Runner *runner = NULL;
    lock(cache);
    put_first(scope, cache, routine);
    *streak = cache->streak;
    for (int i = 0; i < cache->runners.count && !runner && !scope->error; i++)
        if (cache->runners.items[i]->executable == routine->executable)
            runner = take_runner_at(scope, cache, i);
    Executable *executable = runner ? NULL : scope_own(scope, retain(routine->executable));
    const Device *device = routine->executable->device;
    if (device && device->backend->records_graphs && !(runner && runner_has_spare_results(runner, &routine->log)))
        for (int i = 0; i < cache->runners.count; i++) // this run must allocate results, so free those of idle runners
            runner_drop_spare_results(cache->runners.items[i]);
    unlock(cache);
    return runner || scope->error ? runner : scope_own(scope, runner_new(scope, executable));
}

// Bounds the memory of weights that are packed in several forms, by dropping the runners used longest ago. The latest
// two always stay, so that two sizes can alternate without packing again.
static void limit_forms(Scope *scope, RoutineCache *cache) {
    FormCount count = {0};
    for (int i = 0; i < cache->runners.count; i++) {
        const size_t spare = count.spare_bytes;
        runner_count_forms(cache->runners.items[i], &count);
        if (i >= 2 && count.spare_bytes > spare &&
            count.spare_bytes > count.first_bytes / 100 * SPARE_FORMS_PERCENT + SPARE_FORMS_BYTES) {
            while (cache->runners.count > i)
                take_runner_at(scope, cache, cache->runners.count - 1);
        }
    }
    table_free(&count.seen);
}

// Prefers the arena of the runner's last run, since its graphs hold addresses in it.
static Buffer *take_arena(Scope *scope, RoutineCache *cache, const Runner *runner) {
    const Executable *executable = runner->executable;
    Buffer *arena = NULL;
    if (!executable->arena_bytes)
        return NULL;
    lock(cache);
    if (cache->arenas.count) {
        int position = cache->arenas.count - 1;
        while (position && cache->arenas.items[position]->data != runner->arena)
            position--;
        arena = cache->arenas.items[position];
        cache->arenas.items[position] = cache->arenas.items[--cache->arenas.count];
    }
    unlock(cache);
    if (arena && arena->device == executable->device && arena->bytes >= executable->arena_bytes)
        return scope_own(scope, arena);
    release(arena);
    if (!scope_check(scope, buffer_new(executable->device, executable->arena_bytes, (Layout){0}, false, &arena)))
        return NULL;
    return scope_own(scope, arena);
}

static void give_back(Scope *scope, RoutineCache *cache, Routine *routine, Runner *runner, Buffer *arena,
                      bool derived) {
    const bool ran = runner->derived && !scope->error;
    lock(cache);
    cache->credit = MIN(cache->credit + (ran && routine->runs), MOST_CREDIT);
    routine->runs += ran;
    if (arena && ARRAY_PUSH(&cache->arenas, arena))
        retain(arena);
    if (runner->executable == routine->executable) {
        if (cache->runners.count == MOST_IDLE_RUNNERS)
            take_runner_at(scope, cache, MOST_IDLE_RUNNERS - 1);
        memmove(cache->runners.items + 1, cache->runners.items, (size_t)cache->runners.count++ * sizeof(Runner *));
        cache->runners.items[0] = retain(runner);
    }
    if (derived)
        limit_forms(scope, cache);
    unlock(cache);
}

static void replan(Scope *scope, RoutineCache *cache, Routine *routine, const Arg *numbers,
                   const Assumptions *assumptions) {
    Executable *executable = executable_from_log(scope, &routine->log, numbers, assumptions);
    if (!executable)
        return;
    lock(cache);
    drop_runners(scope, cache, routine->executable);
    scope_own(scope, routine->executable);
    routine->executable = retain(executable);
    unlock(cache);
}

// Tells whether the last runs have shown the runner's assumptions to be wrong, and if so, gives better ones.
static bool revise(Scope *scope, const Runner *runner, const Log *log, const Arg *numbers, int64_t streak,
                   Assumptions *revised) {
    const Executable *executable = runner->executable;
    for (int i = 0; i < log->number_count; i++)
        if (numbers[i].integer != numbers[revised->first_equal[i]].integer)
            return true;
    if (revised->has_varying && runner->unchanged_runs >= revised->retry_after) {
        revised->varies = NULL;
        revised->has_varying = false;
        revised->retry_after = MIN(4 * revised->retry_after, LONGEST_RETRY_AFTER);
        return true;
    }
    if (revised->serves_any_size && streak >= RUNS_THAT_EARN_OWN_FORMS && executable->device &&
        executable->device->backend->host_memory) {
        revised->serves_any_size = false;
        return true;
    }
    if (runner->stale_runs < MOST_STALE_RUNS)
        return false;
    revised->has_varying = true;
    revised->varies = scope_allocate(scope, (size_t)log->values.count + (size_t)log->number_count, sizeof(bool));
    for (int i = 0; revised->varies && i < executable->watched.count; i++) {
        const int input = executable->watched.items[i];
        revised->varies[input] = executable->assumptions.varies[input] || runner->observations[i].changed;
    }
    return true;
}

void settle_ports(const Log *log, const Port *ports, bool succeeded) {
    for (int i = 0; i < log->ports.count; i++) {
        const Value *value = &log->values.items[log->ports.items[i]];
        const Port *port = &ports[log->ports.items[i]];
        if (value->role == ROLE_RESULT && succeeded)
            port->buffer->pending = false;
        else if (value->written && port->storage)
            port->storage->revision++;
    }
}

// False if the routine had to be planned again first.
static bool try_run(Scope *scope, RoutineCache *cache, Routine *routine, const Port *ports, const Arg *numbers) {
    const Log *log = &routine->log;
    int64_t streak;
    Runner *runner = take_runner(scope, cache, routine, &streak);
    if (!runner)
        return true;
    const bool stale = runner_observe(runner, log, ports, numbers);
    runner->derived &= !stale;
    Assumptions assumptions = runner->executable->assumptions;
    if (revise(scope, runner, log, numbers, streak, &assumptions)) {
        replan(scope, cache, routine, numbers, &assumptions);
        return false;
    }
    Buffer *arena = take_arena(scope, cache, runner);
    if (!scope->error)
        runner_place(scope, runner, log, ports, arena ? arena->data : NULL);
    const bool folds_safely = scope->error || !stale || runner_derive(scope, runner, ports, numbers);
    if (!folds_safely) {
        assumptions.avoids_folding = true;
        replan(scope, cache, routine, numbers, &assumptions);
    } else if (!scope->error) {
        runner->derived = scope_check(scope, runner_run(runner, numbers));
        settle_ports(log, ports, !scope->error);
        runner_observe_updates(runner, log, ports);
        if (runner->derived && runner->holds_twice)
            runner_drop_originals(runner, ports);
    }
    give_back(scope, cache, routine, runner, arena, stale);
    return folds_safely;
}

void routine_run(Scope *scope, RoutineCache *cache, Routine *routine, const Port *ports, const Arg *numbers) {
    for (bool done = false; !done && !scope->error;) {
        Scope attempt;
        scope_nest(&attempt, scope);
        done = try_run(&attempt, cache, routine, ports, numbers);
        scope_check(scope, scope_close(&attempt));
    }
}

bk_error *routines_explain(RoutineCache *cache, Text *text) {
    bk_error *error = NULL;
    lock(cache);
    text_add(text, "captured %" PRId64 " times; %d kept\n", cache->captures, cache->routines.count);
    for (int i = 0; i < cache->routines.count && !error; i++) {
        const Routine *routine = cache->routines.items[i];
        text_add(text, "\nplan for %s, run %" PRId64 " times\n", text_chars(&routine->label), routine->runs);
        error = executable_explain(routine->executable, routine->log.number_count, text);
    }
    unlock(cache);
    return error;
}
