// Keeping derived values, such as folded and packed weights, up to date with what they come from.
#include "base/hash.h"
#include "core/plan/runtime/runner.h"

static uint64_t combine(uint64_t key, uint64_t more) { return mix_bits(key * GOLDEN_GAMMA + more); }

static uint64_t contents_key(const Port *port, uint64_t revision) {
    static _Atomic uint64_t unknown;
    if (!port->storage || storage_is_pinned(port->storage)) // the host can change it unseen, so no key ever repeats
        return combine(0, ++unknown);
    const int64_t facts[] = {(int64_t)storage_serial(port->storage), (int64_t)revision, port->offset,
                             port->buffer->layout.channels, port->buffer->layout.pixels};
    return hash_bytes(facts, sizeof facts, 0);
}

bool runner_observe(Runner *runner, const Log *log, const Port *ports, const Arg *numbers) {
    const Executable *executable = runner->executable;
    bool stale = !runner->derived, unchanged = true;
    for (int i = 0; i < executable->watched.count; i++) {
        const int input = executable->watched.items[i], number = input - log->values.count;
        const uint64_t key =
            number < 0 ? contents_key(&ports[input], ports[input].revision) : (uint64_t)numbers[number].integer;
        const bool changed = key != runner->observations[i].key;
        runner->observations[i] = (Observation){key, changed};
        if (number < 0)
            runner->locations[input].key = key;
        if (executable->assumptions.varies[input])
            unchanged &= !changed;
        else
            stale |= changed;
    }
    runner->stale_runs = stale && runner->derived ? runner->stale_runs + 1 : 0;
    runner->unchanged_runs = unchanged ? MIN(runner->unchanged_runs + 1, INT32_MAX / 2) : 0;
    return stale;
}

void runner_observe_updates(Runner *runner, const Log *log, const Port *ports) {
    for (int i = 0; i < runner->executable->watched.count; i++) {
        const int input = runner->executable->watched.items[i];
        if (input < log->values.count && log->values.items[input].written && ports[input].storage)
            runner->observations[i].key = contents_key(&ports[input], ports[input].storage->revision);
    }
}

static uint64_t use_key(const Runner *runner, uint64_t key, const Use *use, const Arg *numbers) {
    if (use->value >= 0)
        key = combine(key, runner->locations[use->value].key);
    return combine(key, (uint64_t)(use->number ? numbers[use->arg.integer] : use->arg).integer);
}

static void hold(Location *location, uint64_t key, SharedValue *shared) {
    shared_release(location->shared);
    location->shared = shared;
    location->key = key;
    location->address = shared ? shared_buffer(shared)->data : NULL;
}

// Whether it is the runner's alone: each run rewrites it, or it changes in place while it is being derived.
static bool is_private(const Value *value) { return value->written || value->in_parts; }

// Tells whether the value is there, computed by this runner or another.
static bool find(Runner *runner, int number, uint64_t key) {
    Location *location = &runner->locations[number];
    if (is_private(&runner->executable->values.items[number]))
        return false;
    if (!location->shared || location->key != key)
        hold(location, key, shared_find(key));
    return location->shared != NULL;
}

static void make_room(Scope *scope, Runner *runner, int number) {
    const Value *value = &runner->executable->values.items[number];
    Location *location = &runner->locations[number];
    hold(location, location->key, NULL);
    if (location->buffer || (!scope->error && scope_check(scope, buffer_new(value->device, value->bytes, (Layout){0},
                                                                            false, &location->buffer))))
        location->address = location->buffer->data;
}

static void publish(Scope *scope, Runner *runner, int number, uint64_t key) {
    Location *location = &runner->locations[number];
    const Value *value = &runner->executable->values.items[number];
    if (value->in_parts) // what is made from it can still be shared
        location->key = combine(location->key, key);
    if (scope->error || is_private(value))
        return;
    hold(location, key, shared_publish(key, location->buffer));
    location->buffer = NULL;
    scope_check_memory(scope, location->shared);
}

static bool is_finite(Scope *scope, const Value *value, const char *address) {
    const size_t size = (size_t)dtype_size(value->finite_as);
    const uint64_t exponent = size == 2 ? 0x7c00 : size == 4 ? 0x7f800000 : 0x7ffULL << 52;
    char *copy = malloc(value->bytes);
    bool finite = true;
    if (scope_check_memory(scope, copy) && copy &&
        scope_check(scope, value->device->backend->download(value->device, copy, address, value->bytes)))
        for (size_t at = 0; at < value->bytes; at += size) {
            uint64_t bits = 0;
            memcpy(&bits, copy + at, size);
            finite &= (bits & exponent) != exponent;
        }
    free(copy);
    return finite;
}

static bool run_hoisted(Scope *scope, Runner *runner, int position, const Arg *numbers) {
    const Executable *executable = runner->executable;
    const Action *action = &executable->actions.items[position];
    const ActionUse *first = &executable->uses.items[action->first_use], *end = first + action->use_count;
    const ActionUse *outputs = first;
    uint64_t key = action->recipe;
    for (; !outputs->writes; outputs++)
        key = use_key(runner, key, &outputs->use, numbers);
    for (const ActionUse *output = outputs; output < end; output++)
        key =
            combine(combine(key, executable->values.items[output->use.value].bytes), (uint64_t)output->use.arg.integer);
    bool found = true;
    for (const ActionUse *output = outputs; output < end; output++)
        found &= find(runner, output->use.value, combine(key, (uint64_t)(output - outputs)));
    if (found)
        return true;
    for (const ActionUse *output = outputs; output < end; output++)
        make_room(scope, runner, output->use.value);
    if (!scope->error)
        scope_check(scope, runner_run_action(runner, position, numbers));
    // A GPU reports a fault only at its next wait. The result must not be kept before then, or later calls would pass.
    if (!scope->error && action->may_fault)
        scope_check(scope, action->device->backend->synchronize(action->device));
    for (const ActionUse *output = outputs; output < end && !scope->error; output++) {
        const int number = output->use.value;
        const Value *value = &executable->values.items[number];
        if (value->must_be_finite && !is_finite(scope, value, runner->locations[number].address))
            return false;
        publish(scope, runner, number, combine(key, (uint64_t)(output - outputs)));
    }
    return true;
}

static void pack_weights(Scope *scope, Runner *runner, int position, const Arg *numbers) {
    const Action *action = &runner->executable->actions.items[position];
    const ActionUse *uses = &runner->executable->uses.items[action->first_use];
    uint64_t source = (uint64_t)action->kind;
    for (int i = 0; i < action->weight_count; i++)
        source = use_key(runner, source, &uses[action->weights[i]].use, numbers);
    runner->locations[action->packed].source = source;
    const uint64_t key = combine(source, action->recipe);
    if (find(runner, action->packed, key))
        return;
    make_room(scope, runner, action->packed);
    if (scope->error)
        return;
    runner_bind(runner, position, numbers);
    const Kernel *kernel = action->kernel;
    const Arg *args = runner->args + action->first_use;
    char *packed = runner->locations[action->packed].address;
    scope_check(scope, kernel->pack_chain ? kernel->pack_chain(kernel, args, packed)
                                          : kernel->pack(kernel, args[action->weights[0]].pointer, packed));
    publish(scope, runner, action->packed, key);
}

bool runner_derive(Scope *scope, Runner *runner, const Arg *numbers) {
    const Executable *executable = runner->executable;
    runner->derived = false;
    for (int i = 0; i < executable->values.count; i++)
        if (executable->values.items[i].in_parts)
            runner->locations[i].key = 0;
    for (int i = 0; i < executable->hoisted_count && !scope->error; i++)
        if (!run_hoisted(scope, runner, i, numbers))
            return false;
    for (int i = executable->hoisted_count; i < executable->actions.count && !scope->error; i++)
        if (executable->actions.items[i].packed >= 0)
            pack_weights(scope, runner, i, numbers);
    runner->derived = !scope->error;
    return true;
}

static bool is_new(Table *seen, uint64_t key) {
    const void *entry = (Arg){.integer = (int64_t)(key | 1)}.pointer;
    return table_find(seen, entry) < 0 && table_put(seen, entry, 0);
}

void runner_count_forms(const Runner *runner, FormCount *count) {
    for (int i = 0; i < runner->executable->values.count; i++) {
        const Location *location = &runner->locations[i];
        if (!location->shared || !is_new(&count->seen, location->key))
            continue;
        const bool is_spare = location->source && !is_new(&count->seen, location->source);
        *(is_spare ? &count->spare_bytes : &count->first_bytes) += shared_buffer(location->shared)->bytes;
    }
}
