// Finding the jobs that hand their result straight to the next, so that a backend can keep it out of memory.
#include "core/plan/schedule/executable.h"

static int next_in_part(const Ir *ir, int position) {
    for (int next = position + 1; next < ir->steps.count; next++)
        if (ir->steps.items[next].alive && !ir->steps.items[next].hoisted)
            return same_part(ir, position, next) ? next : -1;
    return -1;
}

static bool views_match(const View *a, const View *b) {
    bool match = a->dtype == b->dtype && a->rank == b->rank;
    for (int axis = 0; match && axis < a->rank; axis++)
        match = a->shape[axis] == b->shape[axis] && (a->shape[axis] == 1 || a->strides[axis] == b->strides[axis]);
    return match;
}

static int uses_of(const Step *step, int value) {
    int found = 0;
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        bool writes;
        found += step_use(step, i, &writes)->value == value;
    }
    return found;
}

// The temporary that is the first output of one step and input 0 of the other, and nothing else to anyone.
static int passed_value(const Ir *ir, const Step *from, const Step *to) {
    const Use *output = &from->uses[from->read_count], *input = &to->uses[0];
    if (output->value < 0 || output->value != input->value || output->arg.integer != input->arg.integer ||
        !views_match(&from->job.views[from->read_count], &to->job.views[0]))
        return NO_VALUE;
    const Value *value = &ir->values.items[output->value];
    const int own_uses = from->epilogue ? 3 : 1;
    const bool is_private = uses_of(from, output->value) == own_uses && value->accesses.count == own_uses + 1;
    return value->role == ROLE_TEMPORARY && is_private ? output->value : NO_VALUE;
}

static bool writes_into(const Step *writer, const Step *other, int passed) {
    for (int i = 0, count = step_use_count(writer); i < count; i++) {
        bool writes;
        const int value = step_use(writer, i, &writes)->value;
        if (writes && value >= 0 && value != passed && uses_of(other, value))
            return true;
    }
    return false;
}

static bool extend(const Ir *ir, StepGroup *group) {
    const Step *steps = ir->steps.items;
    const int last = group->positions[group->count - 1], next = next_in_part(ir, last);
    if (next < 0 || !step_is_job(&steps[next]))
        return false;
    const int passed = passed_value(ir, &steps[last], &steps[next]);
    for (const int *link = group->positions; link < group->positions + group->count; link++)
        if (passed == NO_VALUE || writes_into(&steps[*link], &steps[next], passed) ||
            writes_into(&steps[next], &steps[*link], NO_VALUE))
            return false;
    group->passed[group->count - 1] = passed;
    group->positions[group->count++] = next;
    return true;
}

StepGroup group_from(Ir *ir, int position) {
    const Step *step = &ir->steps.items[position];
    const Backend *backend = step->device->backend;
    StepGroup group = {.positions = {position}, .count = 1};
    while (backend->prepare_chain && step_is_job(step) && !step->hoisted && group.count < MAX_CHAIN &&
           extend(ir, &group))
        continue;
    if (group.count > 1) {
        Job jobs[MAX_CHAIN];
        for (int i = 0; i < group.count; i++)
            jobs[i] = step_job(&ir->steps.items[group.positions[i]]);
        ir_check(ir, error_prefix(backend->prepare_chain(step->device, jobs, group.count, &group.count, &group.kernel),
                                  "%s", step->origin));
    }
    if (!group.kernel) {
        group.count = 1;
        group.kernel = step->external ? retain(step->external) : step_prepare(ir, step);
    }
    return group;
}
