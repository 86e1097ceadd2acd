// A tape is a replay whose history has not been built. Its backward pass is recorded once and then replayed too, so
// that neither direction makes, walks or frees a node.
#include "base/hash.h"
#include "core/plan/variant.h"

enum { MOST_ADJOINTS = 8 };

struct bk_tape {
    Object object;
    Plan *plan;
    Variant *variant;
    Match match;        // holds its tensors and storages
    uint64_t *versions; // of the cells, when the replay ended
};

// What a backward pass can reach: the tape's cells, then the seeds, then the targets.
typedef struct {
    Storage *storage;
    int64_t start; // in bytes
} Place;

// How the port of one of the log's values is found. A result, which nobody reads, has the place -1.
typedef struct {
    int place, alignment;
    int64_t offset;
    Layout layout;
} Route;

// A recorded backward pass.
typedef struct {
    Object object;
    uint64_t key;
    Routine *routine;
    Route *routes; // for each of the log's ports
    Arg *numbers;
    int *draws; // for each number: which draw of the forward pass it is, or -1
    int32_t *reached;
} Adjoint;

typedef struct {
    Tape *tape;
    Tensors seeds, targets;
    Place *places;
    int place_count;
    uint64_t key;
    int32_t *reached;
} Pass;

// ---- The forward pass ----

static void destroy_tape(void *object) {
    Tape *tape = object;
    for (int i = 0; i < tape->variant->witnesses.count; i++)
        release(tape->match.found[i]);
    for (int i = 0; i < tape->variant->cells.count; i++)
        release(tape->match.storages[i]);
    release(tape->variant);
    release(tape->plan);
    free(tape);
}

const ObjectKind tape_kind = {"tape", destroy_tape};

Tape *tape_new(Scope *scope, Plan *plan, Variant *variant, const Match *match) {
    const size_t cells = (size_t)variant->cells.count, words = match_words(variant);
    Tape *tape = scope->error ? NULL : object_new(&tape_kind, sizeof *tape + (cells + words) * sizeof(int64_t));
    if (!scope_check_memory(scope, tape) || !tape)
        return NULL;
    tape->plan = retain(plan);
    tape->variant = retain(variant);
    tape->versions = (uint64_t *)(tape + 1);
    tape->match = match_at(variant, memcpy(tape->versions + cells, match->shifts, words * sizeof(int64_t)));
    for (int i = 0; i < variant->witnesses.count; i++)
        retain(match->found[i]);
    for (size_t i = 0; i < cells; i++)
        tape->versions[i] = ((const Storage *)retain(match->storages[i]))->version;
    return scope_own(scope, tape);
}

static bool check_saved(Scope *scope, const Tape *tape) {
    const History *history = &tape->variant->history;
    for (const SavedSketch *saved = history->saved.items; saved < history->saved.items + history->saved.count;
         saved++) {
        const int cell = saved->value.exists ? saved->value.cell : NO_CELL;
        if (cell != NO_CELL && tape->match.storages[cell]->version != tape->versions[cell])
            return REQUIRE(scope, false, BK_ERROR_AUTOGRAD,
                           "a tensor of shape %s that a gradient needs has been modified by an in-place operation "
                           "(inplace change). Change a clone of it instead",
                           SHAPE_TEXT(&saved->value.spec));
    }
    return !scope->error;
}

int tape_result_count(const Tape *tape) { return tape->variant->results.count; }

void tape_results(Scope *scope, Tape *tape, Tensor **outputs) {
    if (!check_saved(scope, tape))
        return;
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, tape->variant->conditions.modes[BK_MODE_GRAD]);
    variant_show_results(scope, tape->plan, tape->variant, &tape->match, outputs);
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

static bool describe_pass(Scope *scope, Pass *pass) {
    const Variant *variant = pass->tape->variant;
    const Match *match = &pass->tape->match;
    const int given = pass->seeds.count + pass->targets.count;
    if (!(pass->places = scope_allocate(scope, (size_t)variant->cells.count + (size_t)given, sizeof(Place))))
        return false;
    for (int i = 0; i < variant->cells.count; i++)
        pass->places[pass->place_count++] =
            (Place){match->storages[i], match->shifts[i] * dtype_size(variant->cells.items[i].dtype)};
    Conditions conditions = conditions_now(scope->context, 0, given);
    conditions.modes[BK_MODE_GRAD] = 0;
    pass->key = hash_bytes(&conditions, sizeof conditions, 0);
    for (int i = 0; i < given; i++) {
        const Tensor *tensor =
            i < pass->seeds.count ? pass->seeds.items[i] : pass->targets.items[i - pass->seeds.count];
        pass->key = add_format(pass->key, tensor);
        pass->places[pass->place_count++] =
            tensor ? (Place){tensor->storage, tensor->offset * dtype_size(tensor->dtype)} : (Place){0};
    }
    return true;
}

static int alignment_of(const Port *port) {
    return (int)(((uintptr_t)port->buffer->data + (uintptr_t)port->offset) % 16);
}

// ---- Recording it ----

static void destroy_adjoint(void *object) {
    Adjoint *adjoint = object;
    release(adjoint->routine);
    void *arrays[] = {adjoint->routes, adjoint->numbers, adjoint->draws, adjoint->reached};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(adjoint);
}

// False if a port's memory is at no place, or at two, which a later pass may hold apart.
static bool find_routes(const Pass *pass, const Log *log, const Port *ports, Route *routes) {
    Table places = {0};
    bool found = true;
    for (int i = 0; i < pass->place_count && found; i++) {
        const Storage *storage = pass->places[i].storage;
        found = !storage || (table_find(&places, storage) < 0 && table_put(&places, storage, i));
    }
    for (int i = 0; i < log->ports.count && found; i++) {
        const Port *port = &ports[log->ports.items[i]];
        const bool is_result = log->values.items[log->ports.items[i]].role == ROLE_RESULT;
        const int place = is_result || !port->storage ? -1 : table_find(&places, port->storage);
        routes[i].place = place;
        if (place >= 0)
            routes[i] =
                (Route){place, alignment_of(port), port->offset - pass->places[place].start, port->buffer->layout};
        // A storage that the pass has moved to other memory would not be moved by a replay.
        found = is_result ? !port->buffer->holder || table_find(&places, port->buffer->holder) < 0 : place >= 0;
    }
    table_free(&places);
    return found;
}

static bool find_draws(const Tape *tape, const Segment *segment, Adjoint *adjoint) {
    for (int i = 0; i < segment->numbers.count; i++) {
        adjoint->numbers[i] = segment->numbers.items[i];
        adjoint->draws[i] = -1;
    }
    for (int i = 0; i < segment->keys.count; i++) {
        int *draw = &adjoint->draws[segment->keys.items[i]];
        for (int j = 0; j < tape->variant->draws; j++)
            *draw = tape->match.keys[j] == adjoint->numbers[segment->keys.items[i]].integer ? j : *draw;
        if (*draw < 0)
            return false;
    }
    return true;
}

// Null if the pass cannot be replayed, which is no error. The caller owns it.
static Adjoint *adjoint_new(const Pass *pass, const Segment *segment, Routine *routine, const Port *ports) {
    static const ObjectKind adjoint_kind = {"adjoint", destroy_adjoint};
    Adjoint *adjoint = object_new(&adjoint_kind, sizeof *adjoint);
    if (!adjoint)
        return NULL;
    adjoint->key = pass->key;
    adjoint->routine = retain(routine);
    adjoint->routes = calloc((size_t)segment->log.ports.count + 1, sizeof(Route));
    adjoint->numbers = calloc((size_t)segment->numbers.count + 1, sizeof(Arg));
    adjoint->draws = calloc((size_t)segment->numbers.count + 1, sizeof(int));
    adjoint->reached = calloc((size_t)pass->targets.count + 1, sizeof(int32_t));
    if (adjoint->routes && adjoint->numbers && adjoint->draws && adjoint->reached &&
        find_routes(pass, &segment->log, ports, adjoint->routes) && find_draws(pass->tape, segment, adjoint)) {
        memcpy(adjoint->reached, pass->reached, (size_t)pass->targets.count * sizeof(int32_t));
        return adjoint;
    }
    release(adjoint);
    return NULL;
}

static void keep_adjoint(const Tape *tape, Adjoint *adjoint) {
    Variant *variant = tape->variant;
    mutex_lock(&tape->plan->mutex);
    if (!adjoint || variant->adjoints.count == MOST_ADJOINTS || !ARRAY_PUSH(&variant->adjoints, &adjoint->object))
        release(adjoint);
    mutex_unlock(&tape->plan->mutex);
}

// A flush that also keeps what it ran.
static void run_and_keep(Scope *scope, const Pass *pass) {
    Segment *segment = scope->context->capture->segment;
    Capture *paused = capture_pause(scope);
    mutex_lock(&segment->mutex);
    const Port *ports = segment_seal(scope, segment);
    Routine *routine = ports && segment->log.call_count ? routine_for(scope, segment->routines, &segment->log,
                                                                      segment->numbers.items, &segment->call)
                                                        : NULL;
    Adjoint *adjoint = routine && !segment->was_flushed ? adjoint_new(pass, segment, routine, ports) : NULL;
    segment_run(scope, segment, routine, ports);
    segment_clear(segment);
    mutex_unlock(&segment->mutex);
    capture_resume(scope, paused);
    keep_adjoint(pass->tape, adjoint);
}

static void walk_history(Scope *outer, const Pass *pass) {
    Scope scope; // whose temporaries must not count as results
    scope_nest(&scope, outer);
    const int inputs = (int)pass->tape->variant->conditions.input_count, results = pass->seeds.count;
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
            if (pass->tape->variant->witnesses.items[i].needs_grad)
                sources[source_count++] = pass->tape->match.found[i];
        capture_begin_backward(&scope, pass->tape->plan->routines, true);
        store_gradients_in(&scope, (Tensors){roots, root_count}, seeds, (Tensors){sources, source_count}, 0,
                           pass->targets.items, pass->reached);
    }
    scope_check(outer, scope_close(&scope));
    if (outer->context->capture && !outer->error)
        run_and_keep(outer, pass);
    capture_end_backward(outer);
}

// ---- Replaying it ----

// Null if some memory lies otherwise than it did.
static Port *follow_routes(Scope *scope, const Pass *pass, const Adjoint *adjoint) {
    const Log *log = routine_log(adjoint->routine);
    Port *ports = scope_allocate(scope, (size_t)log->values.count, sizeof *ports);
    for (int i = 0; i < log->ports.count && !scope->error; i++) {
        const Route *route = &adjoint->routes[i];
        const Value *value = &log->values.items[log->ports.items[i]];
        Port *port = &ports[log->ports.items[i]];
        if (route->place < 0) {
            if (scope_check(scope, buffer_new(value->device, value->bytes, (Layout){0}, true, &port->buffer)))
                scope_own(scope, port->buffer);
            continue;
        }
        const Place *place = &pass->places[route->place];
        *port = (Port){scope_own(scope, storage_buffer(place->storage)), place->storage, place->start + route->offset,
                       place->storage->revision};
        if (!port->buffer || port->buffer->pending || !layout_equals(port->buffer->layout, route->layout) ||
            alignment_of(port) != route->alignment)
            return NULL;
    }
    return scope->error ? NULL : ports;
}

static bool replay_adjoint(Scope *scope, const Pass *pass, const Adjoint *adjoint) {
    const Log *log = routine_log(adjoint->routine);
    const Port *ports = adjoint->key == pass->key ? follow_routes(scope, pass, adjoint) : NULL;
    Arg *numbers = ports ? scope_allocate(scope, (size_t)log->number_count + 1, sizeof *numbers) : NULL;
    if (!numbers)
        return false;
    for (int i = 0; i < log->number_count; i++)
        numbers[i] =
            adjoint->draws[i] < 0 ? adjoint->numbers[i] : (Arg){.integer = pass->tape->match.keys[adjoint->draws[i]]};
    for (int i = 0; i < pass->targets.count; i++)
        if ((pass->reached[i] = adjoint->reached[i]))
            storage_note_write(pass->targets.items[i]->storage);
    routine_run(scope, pass->tape->plan->routines, adjoint->routine, ports, numbers);
    count_flops(scope->context, log->flops);
    return true;
}

// A variant keeps its adjoints for life, so they need the lock only to be listed.
static bool replay_any(Scope *scope, const Pass *pass) {
    const Variant *variant = pass->tape->variant;
    for (int i = 0; !scope->error; i++) {
        mutex_lock(&pass->tape->plan->mutex);
        const Adjoint *adjoint = i < variant->adjoints.count ? (const Adjoint *)variant->adjoints.items[i] : NULL;
        mutex_unlock(&pass->tape->plan->mutex);
        if (!adjoint || replay_adjoint(scope, pass, adjoint))
            return adjoint;
    }
    return false;
}

void tape_gradients(Scope *scope, Tape *tape, Tensors seeds, Tensors targets, int32_t *reached) {
    const Variant *variant = tape->variant;
    int sources = 0;
    for (int i = 0; i < variant->conditions.input_count; i++)
        sources += variant->witnesses.items[i].needs_grad;
    REQUIRE(scope, !scope->context->capture, BK_ERROR_CAPTURE, "a tape cannot be differentiated inside a capture");
    REQUIRE(scope, seeds.count == variant->results.count && targets.count == sources, BK_ERROR_ARGUMENT,
            "the tape takes %d seeds and %d targets, not %d and %d", variant->results.count, sources, seeds.count,
            targets.count);
    Pass pass = {tape, seeds, targets, .reached = scope_allocate(scope, (size_t)targets.count + 1, sizeof(int32_t))};
    if (!check_saved(scope, tape) || !describe_pass(scope, &pass))
        return;
    if (!replay_any(scope, &pass) && !scope->error)
        walk_history(scope, &pass);
    if (!scope->error)
        memcpy(reached, pass.reached, (size_t)targets.count * sizeof *reached);
}
