// Keeping derived values, such as folded and packed weights, up to date with what they come from.
#include "base/hash.h"
#include "core/plan/runtime/runner.h"
#include "core/tensor/original.h"

enum { BYTES_WORTH_A_TRIM = 1 << 20 };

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

// One pass over all derived values.
typedef struct {
    Scope *scope;
    Runner *runner;
    const Port *ports;
    const Arg *numbers;
    size_t freed_bytes;
} Derivation;

// An action's uses. Those that it reads come first.
typedef struct {
    const ActionUse *first, *outputs, *end;
} Uses;

static Uses uses_of(const Executable *executable, int position) {
    const Action *action = &executable->actions.items[position];
    const ActionUse *first = &executable->uses.items[action->first_use];
    Uses uses = {first, first, first + action->use_count};
    while (uses.outputs < uses.end && !uses.outputs->writes)
        uses.outputs++;
    return uses;
}

static void place_slots(const Derivation *derivation, Uses uses) {
    for (const ActionUse *use = uses.first; use < uses.end; use++)
        if (use->use.value >= 0 && derivation->runner->executable->values.items[use->use.value].role == ROLE_SLOT)
            runner_place_port(derivation->scope, derivation->runner, use->use.value, derivation->ports);
}

static uint64_t hoisted_key(const Derivation *derivation, int position) {
    const Executable *executable = derivation->runner->executable;
    const Uses uses = uses_of(executable, position);
    uint64_t key = executable->actions.items[position].recipe;
    for (const ActionUse *input = uses.first; input < uses.outputs; input++)
        key = use_key(derivation->runner, key, &input->use, derivation->numbers);
    for (const ActionUse *output = uses.outputs; output < uses.end; output++)
        key =
            combine(combine(key, executable->values.items[output->use.value].bytes), (uint64_t)output->use.arg.integer);
    return key;
}

static bool run_hoisted(const Derivation *derivation, int position) {
    Scope *scope = derivation->scope;
    Runner *runner = derivation->runner;
    const Action *action = &runner->executable->actions.items[position];
    const Uses uses = uses_of(runner->executable, position);
    const uint64_t key = hoisted_key(derivation, position);
    bool found = true;
    for (const ActionUse *output = uses.outputs; output < uses.end; output++)
        found &= find(runner, output->use.value, combine(key, (uint64_t)(output - uses.outputs)));
    if (found)
        return true;
    place_slots(derivation, uses);
    for (const ActionUse *output = uses.outputs; output < uses.end; output++)
        make_room(scope, runner, output->use.value);
    if (!scope->error)
        scope_check(scope, runner_run_action(runner, position, derivation->numbers));
    // A GPU reports a fault only at its next wait. The result must not be kept before then, or later calls would pass.
    if (!scope->error && action->may_fault)
        scope_check(scope, action->device->backend->synchronize(action->device));
    for (const ActionUse *output = uses.outputs; output < uses.end && !scope->error; output++) {
        const int number = output->use.value;
        const Value *value = &runner->executable->values.items[number];
        if (value->must_be_finite && !is_finite(scope, value, runner->locations[number].address))
            return false;
        publish(scope, runner, number, combine(key, (uint64_t)(output - uses.outputs)));
    }
    return true;
}

// Leaves a hoisted action's transient results with their keys alone, by which what is packed from them is found.
static void forget_results(Derivation *derivation, int position) {
    const Uses uses = uses_of(derivation->runner->executable, position);
    const uint64_t key = hoisted_key(derivation, position);
    for (const ActionUse *output = uses.outputs; output < uses.end; output++) {
        Location *location = &derivation->runner->locations[output->use.value];
        derivation->freed_bytes += location->shared ? shared_buffer(location->shared)->bytes : 0;
        hold(location, combine(key, (uint64_t)(output - uses.outputs)), NULL);
    }
}

// The slot that the action's packed weights could stand in for, or null.
static const Port *replaceable_slot(const Executable *executable, const Action *action, const Port *ports) {
    if (action->packed < 0 || !action->kernel->unpack)
        return NULL;
    const int number = executable->uses.items[action->first_use + action->weights[0]].use.value;
    const Value *value = &executable->values.items[number];
    if (value->role != ROLE_SLOT || value->used_by_runs)
        return NULL;
    const Port *port = &ports[number];
    return port->storage && port->buffer->bytes == action->dense_weight_bytes ? port : NULL;
}

// Gives the number of bytes that it has freed.
static size_t replace_slot(const Runner *runner, const Action *action, const Port *port) {
    Buffer *packed = shared_buffer(runner->locations[action->packed].shared);
    return drop_original(port->storage, port->buffer, port->revision, action->kernel, packed) ? port->buffer->bytes : 0;
}

static void pack(Derivation *derivation, int position, uint64_t key) {
    Scope *scope = derivation->scope;
    Runner *runner = derivation->runner;
    const Action *action = &runner->executable->actions.items[position];
    const Port *slot = replaceable_slot(runner->executable, action, derivation->ports);
    const bool has_no_writer = slot && is_sole_user(slot->storage, slot->buffer);
    place_slots(derivation, uses_of(runner->executable, position));
    make_room(scope, runner, action->packed);
    if (scope->error)
        return;
    runner_bind(runner, position, derivation->numbers);
    const Kernel *kernel = action->kernel;
    const Arg *args = runner->args + action->first_use;
    char *packed = runner->locations[action->packed].address;
    scope_check(scope, kernel->pack_chain ? kernel->pack_chain(kernel, args, packed)
                                          : kernel->pack(kernel, args[action->weights[0]].pointer, packed));
    publish(scope, runner, action->packed, key);
    if (has_no_writer && !scope->error) // now, so that the next weight can be packed into its memory
        derivation->freed_bytes += replace_slot(runner, action, slot);
}

static bool find_or_pack(Derivation *derivation, int position) {
    Runner *runner = derivation->runner;
    const Executable *executable = runner->executable;
    const Action *actions = executable->actions.items, *action = &actions[position];
    const ActionUse *uses = &executable->uses.items[action->first_use];
    uint64_t source = (uint64_t)action->kind;
    for (int i = 0; i < action->weight_count; i++)
        source = use_key(runner, source, &uses[action->weights[i]].use, derivation->numbers);
    runner->locations[action->packed].source = source;
    const uint64_t key = combine(source, action->recipe);
    if (find(runner, action->packed, key))
        return true;
    for (int i = 0; i < executable->hoisted_count; i++)
        if (actions[i].packed_by == position && !derivation->scope->error && !run_hoisted(derivation, i))
            return false;
    pack(derivation, position, key);
    for (int i = 0; i < executable->hoisted_count; i++)
        if (actions[i].packed_by == position)
            forget_results(derivation, i);
    return true;
}

// The allocator would keep the memory for tensors that a model which is only run never makes.
static void give_back(Device *device, size_t freed_bytes) {
    if (freed_bytes >= BYTES_WORTH_A_TRIM)
        device->backend->trim(device);
}

bool runner_derive(Scope *scope, Runner *runner, const Port *ports, const Arg *numbers) {
    const Executable *executable = runner->executable;
    Derivation derivation = {scope, runner, ports, numbers};
    runner->derived = false;
    for (int i = 0; i < executable->values.count; i++)
        if (executable->values.items[i].in_parts)
            runner->locations[i].key = 0;
    for (int i = 0; i < executable->actions.count && !scope->error; i++) {
        const Action *action = &executable->actions.items[i];
        if (i < executable->hoisted_count && action->packed_by >= 0)
            forget_results(&derivation, i);
        else if (i < executable->hoisted_count ? !run_hoisted(&derivation, i)
                                               : action->packed >= 0 && !find_or_pack(&derivation, i))
            return false;
    }
    runner->derived = !scope->error;
    if (!runner->has_derived) // later, the weights are changing, and the memory will be wanted again
        give_back(executable->device, derivation.freed_bytes);
    runner->holds_twice = runner->has_derived = true;
    return true;
}

// A writer counts its write before it makes it, so one may have been under way during the packing. That is ruled out
// only for a weight that has never been written.
void runner_drop_originals(Runner *runner, const Port *ports) {
    const Executable *executable = runner->executable;
    size_t freed_bytes = 0;
    runner->holds_twice = false;
    for (int i = executable->hoisted_count; i < executable->actions.count; i++) {
        const Action *action = &executable->actions.items[i];
        const Port *slot = replaceable_slot(executable, action, ports);
        if (!slot || slot->storage->version || storage_is_pinned(slot->storage) || !may_drop_original(slot->buffer))
            continue;
        const size_t bytes = replace_slot(runner, action, slot);
        runner->holds_twice |= !bytes;
        freed_bytes += bytes;
    }
    give_back(executable->device, freed_bytes);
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
