#include "core/plan/schedule/executable.h"

#include "base/hash.h"
#include "core/tensor/original.h"

static int scratch_value(Ir *ir, Role role, Device *device, size_t bytes) {
    return bytes ? ir_add_value(ir, (Value){role, device, bytes}) : NO_VALUE;
}

static bool add_uses(Executable *executable, const Step *step, const StepGroup *group) {
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        ActionUse use;
        use.use = *step_use(step, i, &use.writes);
        for (int link = 0; link < group->count - 1; link++)
            if (use.use.value == group->passed[link])
                use.use = (Use){NO_VALUE};
        if (!ARRAY_PUSH(&executable->uses, use))
            return false;
    }
    return true;
}

static uint64_t hash_map(const Map *map) {
    const size_t axes = (size_t)map->rank * sizeof(int64_t);
    uint64_t hash = hash_bytes(map, offsetof(Map, shape) + axes, 0);
    for (int i = 0; i < map_operand_count(map); i++)
        hash = hash_bytes(&map->operands[i], offsetof(Operand, strides) + axes, hash);
    return hash_bytes(map->code, (size_t)map->length * sizeof(Instruction), hash);
}

// `first_use` is where the step's uses start among the action's.
static void add_to_recipe(Action *action, const Step *step, int first_use) {
    if (step->hoisted) {
        action->recipe =
            step->map_count ? hash_map(&step->maps->map) : hash_bytes(&step->job, job_key_bytes(&step->job), 0);
        action->may_fault = !step->map_count || uses_instruction(step->maps, CODE_CHECK);
    }
    if (action->packed < 0 || !step->job.constant_weights)
        return;
    const int input = job_weights(&step->job);
    action->weights[action->weight_count++] = first_use + input;
    action->dense_weight_bytes = dense_bytes(&step->job.views[input]);
    action->recipe =
        hash_bytes(&step->job.views[input], sizeof(View), mix_bits(action->recipe) ^ action->kernel->packing);
}

static void add_action(Ir *ir, Executable *executable, const StepGroup *group) {
    const Step *step = &ir->steps.items[group->positions[0]];
    Kernel *kernel = group->kernel;
    if (!kernel) {
        ir_check(ir, fail(BK_ERROR_UNSUPPORTED, "%s: %s declined a fusion that it had accepted", step->origin,
                          step->device->name));
        return;
    }
    Action action = {kernel,
                     step->device,
                     step->origin,
                     executable->uses.count,
                     0,
                     scratch_value(ir, ROLE_TEMPORARY, step->device, kernel->workspace_bytes),
                     scratch_value(ir, ROLE_DERIVED, step->device, kernel->packed_bytes),
                     .external = step->external != NULL,
                     .recordable = !step->hoisted && step->device->backend->records_graphs &&
                                   step->device == ir->device && (!step->external || step->recordable),
                     .kind = step->job.kind,
                     .on_the_side = job_record(&step->job)->runs_aside};
    Text text = {0};
    bool fits = true;
    for (int link = 0; link < group->count && fits; link++) {
        step = &ir->steps.items[group->positions[link]];
        if (link)
            text_add(&text, " | ");
        describe_step(step, &action, &text);
        if (link < group->count - 1) // neither written nor read
            action.bytes -= 2 * (double)ir->values.items[group->passed[link]].bytes;
        add_to_recipe(&action, step, executable->uses.count - action.first_use);
        fits = add_uses(executable, step, group);
    }
    action.use_count = executable->uses.count - action.first_use;
    action.text = text.chars;
    fits = fits && ARRAY_PUSH(&executable->actions, action);
    if (!fits) {
        release(kernel);
        text_free(&text);
    }
    if (!fits || text.failed)
        ir_check(ir, out_of_memory());
}

static void add_actions(Ir *ir, Executable *executable, bool hoisted, int *step_of_action) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (ir->steps.items[position].alive && ir->steps.items[position].hoisted == hoisted) {
            step_of_action[executable->actions.count] = position;
            const StepGroup group = group_from(ir, position);
            add_action(ir, executable, &group);
            position = group.positions[group.count - 1];
        }
}

static void destroy_executable(void *object) {
    Executable *executable = object;
    for (int i = 0; i < executable->actions.count; i++) {
        release(executable->actions.items[i].kernel);
        free(executable->actions.items[i].text);
    }
    void *arrays[] = {executable->values.items,
                      executable->actions.items,
                      executable->uses.items,
                      executable->waits.items,
                      executable->watched.items,
                      executable->assumptions.varies,
                      executable->assumptions.first_equal};
    for (int i = 0; i < COUNT_OF(arrays); i++)
        free(arrays[i]);
    free(executable);
}

Executable *executable_build(Scope *scope, Ir *ir) {
    static const ObjectKind executable_kind = {"executable", destroy_executable};
    Executable *executable = scope_own(scope, object_new(&executable_kind, sizeof *executable));
    int *step_of_action = scope_allocate(scope, (size_t)ir->steps.count + 1, sizeof(int));
    if (!executable || !step_of_action)
        return NULL;
    executable->device = ir->device;
    add_actions(ir, executable, true, step_of_action);
    executable->hoisted_count = executable->actions.count;
    add_actions(ir, executable, false, step_of_action);
    for (int i = 0; i < ir->values.count && !ir->error; i++) {
        Value value = ir->values.items[i];
        value.in_parts = value.role == ROLE_DERIVED && value.accesses.count > 1 && value.accesses.items[1].writes;
        memset(&value.accesses, 0, sizeof value.accesses);
        if (!ARRAY_PUSH(&executable->values, value))
            ir_check(ir, out_of_memory());
    }
    const bool built =
        scope_check(scope, retain(ir->error)) && scope_check(scope, lay_out_arena(executable, ir, step_of_action)) &&
        scope_check(scope, find_sources_of_packing(executable)) && scope_check(scope, order_actions(executable));
    return built ? executable : NULL;
}
