// A tape stands for the autograd graph of one replay, without building it. Its backward pass is captured once, as an
// "adjoint", and then replayed too, so that neither direction makes, walks or frees a node.
#include "base/hash.h"
#include "core/plan/capture/capture.h"

enum { MOST_ADJOINTS = 8 };

struct bk_tape {
    Object object;
    Plan *plan;
    PlanEntry *entry;
    Match match;        // holds its tensors and storages
    uint64_t *versions; // of the storages, when the replay ended
};

// Memory that a backward pass can reach. The tape's storages are listed first, then the seeds, then the targets.
typedef struct {
    Storage *storage;
    int64_t start; // in bytes
} Region;

// Where a later pass finds the port of one of the log's values. Region -1 is for a result, which nobody will read.
typedef struct {
    int region, alignment;
    int64_t offset;
    Layout layout;
} PortSource;

// A logged backward pass.
typedef struct {
    Object object;
    uint64_t key;
    Routine *routine;
    PortSource *sources; // for each of the log's ports
    Arg *numbers;
    int *draws; // for each number: which draw of the forward pass it is, or -1
    int32_t *reached;
} Adjoint;

typedef struct {
    Tape *tape;
    Tensors seeds, targets;
    Region *regions;
    int region_count;
    uint64_t key;
    int32_t *reached; // for each target: whether it got a gradient

    // While it is captured:
    Segment *segment;
    Adjoint *made;
} BackwardPass;

// ---- The forward pass ----

static void destroy_tape(void *object) {
    Tape *tape = object;
    for (int i = 0; i < tape->entry->guards.count; i++)
        release(tape->match.found[i]);
    for (int i = 0; i < tape->entry->storages.count; i++)
        release(tape->match.storages[i]);
    release(tape->entry);
    release(tape->plan);
    free(tape);
}

const ObjectKind tape_kind = {"tape", destroy_tape};

Tape *tape_new(Scope *scope, Plan *plan, PlanEntry *entry, const Match *match) {
    const size_t storages = (size_t)entry->storages.count, words = match_words(entry);
    Tape *tape = scope->error ? NULL : object_new(&tape_kind, sizeof *tape + (storages + words) * sizeof(int64_t));
    if (!scope_check_memory(scope, tape) || !tape)
        return NULL;
    tape->plan = retain(plan);
    tape->entry = retain(entry);
    tape->versions = (uint64_t *)(tape + 1);
    tape->match = match_at(entry, memcpy(tape->versions + storages, match->shifts, words * sizeof(int64_t)));
    for (int i = 0; i < entry->guards.count; i++)
        retain(match->found[i]);
    for (size_t i = 0; i < storages; i++)
        tape->versions[i] = ((const Storage *)retain(match->storages[i]))->version;
    return scope_own(scope, tape);
}

static bool check_saved(Scope *scope, const Tape *tape) {
    const History *history = &tape->entry->history;
    for (int i = 0; i < history->saved.count; i++) {
        const SavedTemplate *saved = &history->saved.items[i];
        const int storage_id = saved->value.exists ? saved->value.storage_id : NO_STORAGE;
        if (storage_id != NO_STORAGE && tape->match.storages[storage_id]->version != tape->versions[storage_id])
            return REQUIRE(scope, false, BK_ERROR_AUTOGRAD,
                           "a tensor of shape %s that a gradient needs has been modified by an in-place operation "
                           "(inplace change). Change a clone of it instead",
                           SHAPE_TEXT(&saved->value.spec));
    }
    return !scope->error;
}

int tape_result_count(const Tape *tape) { return tape->entry->results.count; }

void tape_results(Scope *scope, Tape *tape, Tensor **outputs) {
    if (!check_saved(scope, tape))
        return;
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, tape->entry->conditions.modes[BK_MODE_GRAD]);
    entry_rebuild_results(scope, tape->plan, tape->entry, &tape->match, outputs);
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}

// ---- Describing a backward pass ----

static uint64_t add_format(uint64_t key, const Tensor *tensor) {
    if (!tensor)
        return mix_bits(key + 1);
    const size_t bytes = (size_t)tensor->rank * sizeof(int64_t);
    const uint64_t facts[] = {(uint64_t)tensor->dtype, (uintptr_t)tensor->device, (uint64_t)tensor->rank};
    return hash_bytes(tensor->strides, bytes, hash_bytes(tensor->shape, bytes, hash_bytes(facts, sizeof facts, key)));
}

static bool describe_pass(Scope *scope, BackwardPass *pass) {
    const PlanEntry *entry = pass->tape->entry;
    const Match *match = &pass->tape->match;
    const int given = pass->seeds.count + pass->targets.count;
    if (!(pass->regions = scope_allocate(scope, (size_t)entry->storages.count + (size_t)given, sizeof(Region))))
        return false;
    for (int i = 0; i < entry->storages.count; i++)
        pass->regions[pass->region_count++] =
            (Region){match->storages[i], match->shifts[i] * dtype_size(entry->storages.items[i].dtype)};
    Conditions conditions = conditions_now(scope->context, 0, given);
    conditions.modes[BK_MODE_GRAD] = 0;
    pass->key = hash_bytes(&conditions, sizeof conditions, 0);
    for (int i = 0; i < given; i++) {
        const Tensor *tensor =
            i < pass->seeds.count ? pass->seeds.items[i] : pass->targets.items[i - pass->seeds.count];
        pass->key = add_format(pass->key, tensor);
        pass->regions[pass->region_count++] =
            tensor ? (Region){tensor->storage, tensor->offset * dtype_size(tensor->dtype)} : (Region){0};
    }
    return true;
}

static int alignment_of(const Port *port) {
    return (int)((buffer_address(port->buffer) + (uintptr_t)port->offset) % 16);
}

// ---- Capturing it ----

static void destroy_adjoint(void *object) {
    Adjoint *adjoint = object;
    release(adjoint->routine);
    void *arrays[] = {adjoint->sources, adjoint->numbers, adjoint->draws, adjoint->reached};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(adjoint);
}

// False if a port's memory is in no region, or if two regions share a storage, since a later pass may keep them apart.
static bool find_sources(const BackwardPass *pass, const Log *log, const Port *ports, PortSource *sources) {
    Table regions = {0};
    bool found = true;
    for (int i = 0; i < pass->region_count && found; i++) {
        const Storage *storage = pass->regions[i].storage;
        found = !storage || (table_find(&regions, storage) < 0 && table_put(&regions, storage, i));
    }
    for (int i = 0; i < log->ports.count && found; i++) {
        const Port *port = &ports[log->ports.items[i]];
        const bool is_result = log->values.items[log->ports.items[i]].role == ROLE_RESULT;
        const int region = is_result || !port->storage ? -1 : table_find(&regions, port->storage);
        sources[i].region = region;
        if (region >= 0)
            sources[i] = (PortSource){region, alignment_of(port), port->offset - pass->regions[region].start,
                                      port->buffer->layout};
        // A storage that the pass has moved to other memory would not be moved by a replay.
        found = is_result ? !port->buffer->holder || table_find(&regions, port->buffer->holder) < 0 : region >= 0;
    }
    table_free(&regions);
    return found;
}

static bool find_draws(const Tape *tape, const Segment *segment, Adjoint *adjoint) {
    for (int i = 0; i < segment->numbers.count; i++) {
        adjoint->numbers[i] = segment->numbers.items[i];
        adjoint->draws[i] = -1;
    }
    for (int i = 0; i < segment->keys.count; i++) {
        int *draw = &adjoint->draws[segment->keys.items[i]];
        for (int j = 0; j < tape->entry->draws; j++)
            *draw = tape->match.keys[j] == adjoint->numbers[segment->keys.items[i]].integer ? j : *draw;
        if (*draw < 0)
            return false;
    }
    return true;
}

// Null if the pass cannot be replayed, which is no error. The caller owns it.
static Adjoint *adjoint_new(const BackwardPass *pass, const Segment *segment, Routine *routine, const Port *ports) {
    static const ObjectKind adjoint_kind = {"adjoint", destroy_adjoint};
    Adjoint *adjoint = object_new(&adjoint_kind, sizeof *adjoint);
    if (!adjoint)
        return NULL;
    adjoint->key = pass->key;
    adjoint->routine = retain(routine);
    adjoint->sources = calloc((size_t)segment->log.ports.count + 1, sizeof(PortSource));
    adjoint->numbers = calloc((size_t)segment->numbers.count + 1, sizeof(Arg));
    adjoint->draws = calloc((size_t)segment->numbers.count + 1, sizeof(int));
    adjoint->reached = calloc((size_t)pass->targets.count + 1, sizeof(int32_t));
    if (adjoint->sources && adjoint->numbers && adjoint->draws && adjoint->reached &&
        find_sources(pass, &segment->log, ports, adjoint->sources) && find_draws(pass->tape, segment, adjoint)) {
        memcpy(adjoint->reached, pass->reached, (size_t)pass->targets.count * sizeof(int32_t));
        return adjoint;
    }
    release(adjoint);
    return NULL;
}

// A FlushHook.
static void make_adjoint(Scope *scope, Routine *routine, const Port *ports, void *user) {
    BackwardPass *pass = user;
    if (routine && !pass->segment->was_flushed)
        pass->made = adjoint_new(pass, pass->segment, routine, ports);
    (void)scope;
}

// Runs the captured pass, and keeps it for later tapes.
static void run_and_keep(Scope *scope, BackwardPass *pass) {
    pass->segment = capture_of(scope->context)->segment;
    segment_flush_with(scope, pass->segment, PLAN, make_adjoint, pass);
    PlanEntry *entry = pass->tape->entry;
    mutex_lock(&pass->tape->plan->mutex);
    if (!pass->made || entry->adjoints.count == MOST_ADJOINTS || !ARRAY_PUSH(&entry->adjoints, &pass->made->object))
        release(pass->made);
    mutex_unlock(&pass->tape->plan->mutex);
}

static void walk_history(Scope *outer, BackwardPass *pass) {
    Scope scope; // closed before the flush, which takes each buffer that is still held for a result
    scope_nest(&scope, outer);
    const int inputs = (int)pass->tape->entry->conditions.input_count, results = pass->seeds.count;
    Tensor **roots = scope_allocate(&scope, 2 * (size_t)results + (size_t)inputs, sizeof(Tensor *));
    if (roots)
        tape_results(&scope, pass->tape, roots);
    if (roots && !scope.error) {
        Tensor **seeds = roots + results, **sources = seeds + results;
        int root_count = 0, source_count = 0;
        for (int i = 0; i < results; i++) {
            roots[root_count] = roots[i];
            seeds[root_count] = pass->seeds.items[i];
            root_count += pass->seeds.items[i] != NULL;
        }
        for (int i = 0; i < inputs; i++)
            if (pass->tape->entry->guards.items[i].needs_grad)
                sources[source_count++] = pass->tape->match.found[i];
        capture_begin_backward(&scope, (Object *)pass->tape->plan->routines, true);
        store_gradients_in(&scope, (Tensors){roots, root_count}, seeds, (Tensors){sources, source_count}, 0,
                           pass->targets.items, pass->reached);
    }
    scope_check(outer, scope_close(&scope));
    if (outer->context->observer && !outer->error)
        run_and_keep(outer, pass);
    capture_end_backward(outer);
}

// ---- Replaying it ----

// Null if some memory has another layout or alignment than at capture.
static Port *find_ports(Scope *scope, const BackwardPass *pass, const Adjoint *adjoint) {
    const Log *log = routine_log(adjoint->routine);
    Port *ports = scope_allocate(scope, (size_t)log->values.count, sizeof *ports);
    for (int i = 0; i < log->ports.count && !scope->error; i++) {
        const PortSource *source = &adjoint->sources[i];
        const Value *value = &log->values.items[log->ports.items[i]];
        Port *port = &ports[log->ports.items[i]];
        if (source->region < 0) {
            if (scope_check(scope, buffer_new(value->device, value->bytes, (Layout){0}, true, &port->buffer)))
                scope_own(scope, port->buffer);
            continue;
        }
        const Region *region = &pass->regions[source->region];
        *port = (Port){scope_own(scope, storage_buffer(region->storage)), region->storage,
                       region->start + source->offset, region->storage->revision};
        if (!port->buffer || port->buffer->pending || !layout_equals(port->buffer->layout, source->layout) ||
            alignment_of(port) != source->alignment)
            return NULL;
    }
    return scope->error ? NULL : ports;
}

static bool replay_adjoint(Scope *scope, const BackwardPass *pass, const Adjoint *adjoint) {
    const Log *log = routine_log(adjoint->routine);
    const Port *ports = adjoint->key == pass->key ? find_ports(scope, pass, adjoint) : NULL;
    Arg *numbers = ports ? scope_allocate(scope, (size_t)log->number_count + 1, sizeof *numbers) : NULL;
    if (!numbers)
        return false;
    for (int i = 0; i < log->number_count; i++)
        numbers[i] =
            adjoint->draws[i] < 0 ? adjoint->numbers[i] : (Arg){.integer = pass->tape->match.keys[adjoint->draws[i]]};
    for (int i = 0; i < pass->targets.count; i++)
        if ((pass->reached[i] = adjoint->reached[i]))
            storage_count_write(pass->targets.items[i]->storage);
    routine_run(scope, pass->tape->plan->routines, adjoint->routine, ports, numbers);
    count_flops(scope->context, log->flops);
    return true;
}

// An entry keeps its adjoints for life, so they need the lock only to be listed.
static bool replay_any(Scope *scope, const BackwardPass *pass) {
    const PlanEntry *entry = pass->tape->entry;
    for (int i = 0; !scope->error; i++) {
        mutex_lock(&pass->tape->plan->mutex);
        const Adjoint *adjoint = i < entry->adjoints.count ? (const Adjoint *)entry->adjoints.items[i] : NULL;
        mutex_unlock(&pass->tape->plan->mutex);
        if (!adjoint || replay_adjoint(scope, pass, adjoint))
            return adjoint;
    }
    return false;
}

void tape_gradients(Scope *scope, Tape *tape, Tensors seeds, Tensors targets, int32_t *reached) {
    const PlanEntry *entry = tape->entry;
    int sources = 0;
    for (int i = 0; i < entry->conditions.input_count; i++)
        sources += entry->guards.items[i].needs_grad;
    REQUIRE(scope, !scope->context->observer, BK_ERROR_CAPTURE, "a tape cannot be differentiated inside a capture");
    REQUIRE(scope, seeds.count == entry->results.count && targets.count == sources, BK_ERROR_ARGUMENT,
            "the tape takes %d seeds and %d targets, not %d and %d", entry->results.count, sources, seeds.count,
            targets.count);
    BackwardPass pass = {tape, seeds, targets,
                         .reached = scope_allocate(scope, (size_t)targets.count + 1, sizeof(int32_t))};
    if (!check_saved(scope, tape) || !describe_pass(scope, &pass))
        return;
    if (!replay_any(scope, &pass) && !scope->error)
        walk_history(scope, &pass);
    if (!scope->error)
        memcpy(reached, pass.reached, (size_t)targets.count * sizeof *reached);
}
