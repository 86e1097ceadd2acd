#include "core/plan/executable.h"

#include "base/platform.h"
#include "core/launch/submit.h"

static Part part_of(const Trace *trace, int position) {
    if (trace->steps.items[position].hoisted)
        return PART_STEADY;
    return position < trace->boundary ? PART_FORWARD : PART_BACKWARD;
}

static int scratch_value(Trace *trace, Role role, Device *device, size_t bytes) {
    return bytes ? trace_add_value(trace, (Value){role, device, bytes}) : NO_VALUE;
}

static bool add_uses(Executable *executable, const Step *step, const Chain *chain) {
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        ActionUse use;
        use.use = *step_use(step, i, &use.writes);
        for (int link = 0; link < chain->count - 1; link++)
            if (use.use.value == chain->passed[link])
                use.use = (Use){NO_VALUE};
        if (!ARRAY_PUSH(&executable->uses, use))
            return false;
    }
    return true;
}

static void add_action(Trace *trace, Executable *executable, const Chain *chain) {
    const Step *step = &trace->steps.items[chain->positions[0]];
    Kernel *kernel = chain->kernel;
    if (!kernel) {
        trace_check(trace, fail(BK_ERROR_UNSUPPORTED, "%s: %s declined a fusion that it had accepted", step->origin,
                                step->device->name));
        return;
    }
    Action action = {kernel,
                     step->device,
                     step->origin,
                     executable->uses.count,
                     0,
                     scratch_value(trace, ROLE_TEMPORARY, step->device, kernel->workspace_bytes),
                     scratch_value(trace, ROLE_DERIVED, step->device, kernel->packed_bytes),
                     .external = step->external != NULL,
                     .recordable = !step->hoisted && step->device->backend->graph_new &&
                                   step->device == trace->device && (!step->external || step->recordable),
                     .on_the_side = step->job.kind == JOB_CONV_WEIGHT_GRAD};
    Text text = {0};
    bool fits = true;
    for (int link = 0; link < chain->count && fits; link++) {
        step = &trace->steps.items[chain->positions[link]];
        if (link)
            text_add(&text, " | ");
        describe_step(step, &action, &text);
        if (link < chain->count - 1) // neither written nor read
            action.bytes -= 2 * (double)trace->values.items[chain->passed[link]].bytes;
        fits = add_uses(executable, step, chain);
    }
    action.use_count = executable->uses.count - action.first_use;
    action.text = text.chars;
    fits = fits && ARRAY_PUSH(&executable->actions, action);
    if (!fits) {
        release(kernel);
        text_free(&text);
    }
    if (!fits || text.failed)
        trace_check(trace, out_of_memory());
}

bk_error *executable_build(Trace *trace, Executable *executable) {
    int *step_of_action = calloc((size_t)trace->steps.count + 1, sizeof(int));
    if (!step_of_action)
        return out_of_memory();
    executable->device = trace->device;
    for (Part part = 0; part < PART_COUNT; part++) {
        for (int position = 0; position < trace->steps.count && !trace->error; position++)
            if (trace->steps.items[position].alive && part_of(trace, position) == part) {
                step_of_action[executable->actions.count] = position;
                const Chain chain = chain_from(trace, position);
                add_action(trace, executable, &chain);
                position = chain.positions[chain.count - 1];
            }
        executable->parts[part + 1] = executable->actions.count;
        for (int i = executable->parts[part]; i < executable->actions.count; i++)
            executable->flops[part] += executable->actions.items[i].flops;
    }
    for (int i = 0; i < trace->values.count && !trace->error; i++) {
        Value value = trace->values.items[i];
        memset(&value.accesses, 0, sizeof value.accesses);
        if (!ARRAY_PUSH(&executable->values, value))
            trace_check(trace, out_of_memory());
    }
    executable->launches = calloc((size_t)executable->actions.count + 1, sizeof(GraphStep));
    executable->changed = calloc((size_t)executable->actions.count + 1, sizeof(int));
    executable->args = calloc((size_t)executable->uses.count + 1, sizeof(Arg));
    if (!executable->launches || !executable->changed || !executable->args)
        trace_check(trace, out_of_memory());
    if (!trace->error)
        trace_check(trace, lay_out_arena(executable, trace, step_of_action));
    free(step_of_action);
    TRY(retain(trace->error));
    for (int i = 0; i < executable->actions.count; i++) {
        const Action *action = &executable->actions.items[i];
        executable->launches[i] =
            (GraphStep){action->kernel, {executable->args + action->first_use}, action->use_count};
    }
    return order_actions(executable);
}

void executable_forget_graphs(Executable *executable) {
    for (int i = 0; i < executable->actions.count; i++) {
        Action *action = &executable->actions.items[i];
        if (action->graph)
            action->device->backend->graph_free(action->graph);
        action->graph = NULL;
    }
}

void executable_free(Executable *executable) {
    executable_forget_graphs(executable);
    for (int i = 0; i < executable->actions.count; i++) {
        release(executable->actions.items[i].kernel);
        free(executable->actions.items[i].text);
    }
    free(executable->values.items);
    free(executable->actions.items);
    free(executable->uses.items);
    free(executable->waits.items);
    free(executable->launches);
    free(executable->args);
    free(executable->changed);
}

bool executable_bind(Executable *executable, int number, char *const *addresses, const int64_t *keys) {
    const Action *action = &executable->actions.items[number];
    bool changed = false;
    for (int i = action->first_use; i < action->first_use + action->use_count; i++) {
        const Use *use = &executable->uses.items[i].use;
        Arg arg = use->arg;
        if (use->value >= 0)
            arg.pointer = addresses[use->value] + use->arg.integer;
        else if (use->random)
            arg.integer = keys[use->arg.integer];
        changed |= arg.integer != executable->args[i].integer;
        executable->args[i] = arg;
    }
    Launch *launch = &executable->launches[number].launch;
    launch->workspace = action->workspace >= 0 ? addresses[action->workspace] : NULL;
    launch->packed = action->packed >= 0 ? addresses[action->packed] : NULL;
    return changed;
}

static bk_error *run_graph(Executable *executable, int first, char *const *addresses, const int64_t *keys) {
    Action *action = &executable->actions.items[first];
    const Backend *backend = action->device->backend;
    int changed = 0;
    for (int i = 0; i < action->graph_count; i++)
        if (executable_bind(executable, first + i, addresses, keys) && action->graph)
            executable->changed[changed++] = i;
    if (!action->graph)
        TRY(backend->graph_new(action->device, executable->launches + first, action->graph_count, &action->graph));
    bk_error *error = backend->graph_launch(action->graph, executable->launches + first, executable->changed, changed);
    if (error) // it may have taken only some of the changes
        executable_forget_graphs(executable);
    return error;
}

static bk_error *run_action(Executable *executable, int number, char *const *addresses, const int64_t *keys) {
    const Action *action = &executable->actions.items[number];
    executable_bind(executable, number, addresses, keys);
    Launch launch = executable->launches[number].launch;
    if (action->external && action->device->backend->stream)
        TRY(action->device->backend->stream(action->device, &launch.stream));
    return error_prefix(action->kernel->run(action->kernel, &launch), "%s", action->origin);
}

static bk_error *pack_weights(Executable *executable, char *const *addresses, const int64_t *keys) {
    for (int i = 0; i < executable->actions.count; i++) {
        const Action *action = &executable->actions.items[i];
        if (action->packed < 0)
            continue;
        if (action->kernel->pack_chain) {
            executable_bind(executable, i, addresses, keys);
            TRY(action->kernel->pack_chain(action->kernel, executable->args + action->first_use,
                                           addresses[action->packed]));
            continue;
        }
        const Use *weights = &executable->uses.items[action->first_use + 1].use;
        TRY(action->kernel->pack(action->kernel, addresses[weights->value] + weights->arg.integer,
                                 addresses[action->packed]));
    }
    return NULL;
}

bk_error *executable_run(Executable *executable, Part part, char *const *addresses, const int64_t *keys) {
    double start = seconds_now();
    for (int i = executable->parts[part]; i < executable->parts[part + 1];) {
        Action *action = &executable->actions.items[i];
        if (action->graph_count) {
            TRY(run_graph(executable, i, addresses, keys));
            i += action->graph_count;
            continue;
        }
        TRY(run_action(executable, i++, addresses, keys));
        const double end = seconds_now();
        if (action->device->backend->host_memory && (action->best_seconds == 0 || end - start < action->best_seconds))
            action->best_seconds = end - start;
        start = end;
    }
    return part == PART_STEADY ? pack_weights(executable, addresses, keys) : NULL;
}
