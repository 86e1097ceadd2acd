#include "core/plan/runtime/runner.h"

#include "base/platform.h"

static void forget_graphs(Runner *runner) {
    for (int i = 0; runner->graphs && i < runner->executable->actions.count; i++) {
        if (runner->graphs[i])
            runner->executable->device->backend->graph_free(runner->graphs[i]);
        runner->graphs[i] = NULL;
    }
}

static void destroy_runner(void *object) {
    Runner *runner = object;
    forget_graphs(runner);
    for (int i = 0; runner->locations && i < runner->executable->values.count; i++) {
        shared_release(runner->locations[i].shared);
        release(runner->locations[i].buffer);
    }
    void *arrays[] = {runner->locations, runner->observations, runner->launches,
                      runner->graphs,    runner->changed,      runner->args};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    release(runner->executable);
    free(runner);
}

static void *zeroed(Scope *scope, int count, size_t item_bytes) {
    void *items = calloc((size_t)count + 1, item_bytes);
    scope_check_memory(scope, items);
    return items;
}

Runner *runner_new(Scope *scope, Executable *executable) {
    static const ObjectKind runner_kind = {"runner", destroy_runner};
    Runner *runner = object_new(&runner_kind, sizeof *runner);
    if (!runner) {
        scope_check(scope, out_of_memory());
        return NULL;
    }
    runner->executable = retain(executable);
    runner->locations = zeroed(scope, executable->values.count, sizeof(Location));
    runner->observations = zeroed(scope, executable->watched.count, sizeof(Observation));
    runner->launches = zeroed(scope, executable->actions.count, sizeof(GraphStep));
    runner->graphs = zeroed(scope, executable->actions.count, sizeof(Graph *));
    runner->changed = zeroed(scope, executable->actions.count, sizeof(int));
    runner->args = zeroed(scope, executable->uses.count, sizeof(Arg));
    for (int i = 0; i < executable->actions.count && !scope->error; i++) {
        const Action *action = &executable->actions.items[i];
        runner->launches[i] = (GraphStep){action->kernel,
                                          {runner->args + action->first_use},
                                          action->use_count,
                                          action->wait_count ? executable->waits.items + action->first_wait : NULL,
                                          action->wait_count};
    }
    for (int i = 0; i < executable->values.count && !scope->error; i++) {
        const Value *value = &executable->values.items[i];
        Location *location = &runner->locations[i];
        if (value->role == ROLE_REMOTE &&
            scope_check(scope, buffer_new(value->device, value->bytes, (Layout){0}, false, &location->buffer)))
            location->address = location->buffer->data;
    }
    if (scope->error)
        release(runner);
    return scope->error ? NULL : runner;
}

static bool is_spare(const Location *location) { return location->buffer && reference_count(location->buffer) == 1; }

bool runner_has_spare_results(const Runner *runner, const Log *log) {
    for (int i = 0; i < log->ports.count; i++)
        if (is_spare(&runner->locations[log->ports.items[i]]))
            return true;
    return false;
}

void runner_drop_spare_results(Runner *runner) {
    for (int i = 0; i < runner->executable->values.count; i++)
        if (runner->executable->values.items[i].role == ROLE_RESULT && is_spare(&runner->locations[i])) {
            release(runner->locations[i].buffer);
            runner->locations[i].buffer = NULL;
        }
}

// A graph is patched for each address that changes, so a result takes the memory of the last one, if that is free.
static void place_result(Scope *scope, Location *location, Buffer *result) {
    if (!result->data && is_spare(location)) {
        result->data = location->buffer->data;
        location->buffer->data = NULL;
    }
    if (!scope_check(scope, buffer_allocate(result)) || !result->device->backend->records_graphs)
        return;
    Buffer *last = location->buffer;
    location->buffer = retain(result);
    release(last);
}

void runner_place_port(Scope *scope, Runner *runner, int number, const Port *ports) {
    const Port *port = &ports[number];
    runner->locations[number].address = placed_address(scope, &(Placement){port->buffer, port->offset}, BK_U8);
}

void runner_place(Scope *scope, Runner *runner, const Log *log, const Port *ports, char *arena) {
    const Executable *executable = runner->executable;
    for (int i = 0; i < log->ports.count && !scope->error; i++) {
        const int number = log->ports.items[i];
        if (log->values.items[number].role == ROLE_RESULT)
            place_result(scope, &runner->locations[number], ports[number].buffer);
        if (executable->values.items[number].used_by_runs)
            runner_place_port(scope, runner, number, ports);
        else
            runner->locations[number].address = NULL;
    }
    if (runner->arena == arena)
        return;
    forget_graphs(runner);
    runner->arena = arena;
    for (int i = 0; i < executable->values.count; i++) {
        const Value *value = &executable->values.items[i];
        if (value->role == ROLE_TEMPORARY && value->bytes)
            runner->locations[i].address = arena + value->offset;
    }
}

bool runner_bind(Runner *runner, int number, const Arg *numbers) {
    const Executable *executable = runner->executable;
    const Action *action = &executable->actions.items[number];
    bool changed = false;
    for (int i = action->first_use; i < action->first_use + action->use_count; i++) {
        const Use *use = &executable->uses.items[i].use;
        Arg arg = use->number ? numbers[use->arg.integer] : use->arg;
        if (use->value >= 0) {
            char *address = runner->locations[use->value].address;
            arg.pointer = address ? address + use->arg.integer : NULL;
        }
        changed |= arg.integer != runner->args[i].integer;
        runner->args[i] = arg;
    }
    Launch *launch = &runner->launches[number].launch;
    launch->workspace = action->workspace >= 0 ? runner->locations[action->workspace].address : NULL;
    launch->packed = action->packed >= 0 ? runner->locations[action->packed].address : NULL;
    return changed;
}

static bk_error *run_graph(Runner *runner, int first, const Arg *numbers) {
    const Action *action = &runner->executable->actions.items[first];
    const Backend *backend = action->device->backend;
    Graph **graph = &runner->graphs[first];
    int changed = 0;
    for (int i = 0; i < action->graph_count; i++)
        if (runner_bind(runner, first + i, numbers) && *graph)
            runner->changed[changed++] = i;
    if (!*graph)
        TRY(backend->graph_new(action->device, runner->launches + first, action->graph_count, graph));
    bk_error *error = backend->graph_launch(*graph, runner->launches + first, runner->changed, changed);
    if (error) // it may have taken only some of the changes
        forget_graphs(runner);
    return error;
}

bk_error *runner_run_action(Runner *runner, int number, const Arg *numbers) {
    Action *action = &runner->executable->actions.items[number];
    const Backend *backend = action->device->backend;
    runner_bind(runner, number, numbers);
    Launch launch = runner->launches[number].launch;
    if (action->external && backend->is_gpu)
        TRY(backend->stream(action->device, &launch.stream));
    const double start = seconds_now();
    TRY(error_prefix(device_run(action->device, action->kernel, &launch, runner->launches[number].arg_count), "%s",
                     action->origin));
    const double seconds = seconds_now() - start, best = action->best_seconds;
    if (backend->host_memory && (best == 0 || seconds < best))
        action->best_seconds = seconds;
    return NULL;
}

bk_error *runner_run(Runner *runner, const Arg *numbers) {
    const Executable *executable = runner->executable;
    for (int i = executable->hoisted_count; i < executable->actions.count;) {
        const int graph_count = executable->actions.items[i].graph_count;
        TRY(graph_count ? run_graph(runner, i, numbers) : runner_run_action(runner, i, numbers));
        i += MAX(graph_count, 1);
    }
    return NULL;
}
