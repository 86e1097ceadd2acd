// Storing a value where a copy, its only reader, would have put it.
#include "core/launch/submit.h"
#include "core/plan/passes/passes.h"

bool is_dense_copy(const Step *step) {
    const Map *map = step_is_map(step) && !step->hoisted ? &step->maps->map : NULL;
    if (!map || map->rank != 1 || !is_plain_copy(step->maps))
        return false;
    const Operand *from = &map->operands[0], *to = &map->operands[1];
    return from->strides[0] == 1 && to->strides[0] == 1 && to->alignment >= from->alignment;
}

// A product's dense result, into a tensor from outside.
static void forward_product(Ir *ir, int position) {
    const BoundMap *copy = ir->steps.items[position].maps;
    const Use from = copy->uses[0], to = copy->uses[1];
    const Value *source = &ir->values.items[from.value], *target = &ir->values.items[to.value];
    const int writer = sole_writer(ir, from.value);
    if (source->role != ROLE_TEMPORARY || source->accesses.count != 2 || from.arg.integer ||
        source->bytes != (size_t)operand_bytes(copy, 0) || target->role != ROLE_SLOT || target->accesses.count != 1 ||
        writer < 0 || !step_is_job(&ir->steps.items[writer]) || !same_part(ir, writer, position))
        return;
    Step *job = &ir->steps.items[writer];
    if (job->uses[job->read_count].value != from.value || job->uses[job->read_count].arg.integer ||
        !job_flops(&job->job))
        return;
    step_kill(ir, position);
    step_unlink(ir, writer);
    job->uses[job->read_count] = to;
    step_link(ir, writer);
}

// Where a step's use lies, as a map of that one operand.
static BoundMap region_of(const Step *step, int use) {
    BoundMap region = {{.input_count = 1}, {step->map_count ? step->maps->uses[use] : step->uses[use]}};
    if (step->map_count) {
        region.map.rank = step->maps->map.rank;
        memcpy(region.map.shape, step->maps->map.shape, sizeof region.map.shape);
        region.map.operands[0] = step->maps->map.operands[use];
        return region;
    }
    const View *view = &step->job.views[use];
    region.map.rank = view->rank;
    region.map.operands[0] = (Operand){OPERAND_MEMORY, view->dtype, view->alignment};
    memcpy(region.map.shape, view->shape, sizeof view->shape);
    memcpy(region.map.operands[0].strides, view->strides, sizeof view->strides);
    return region;
}

// Whether the copy's target is unread from `first` up to the copy, and written only beside the copy's part of it.
static bool is_free_from(const Ir *ir, int first, int position) {
    const BoundMap *copy = ir->steps.items[position].maps;
    const Value *target = &ir->values.items[copy->uses[1].value];
    for (const Access *access = target->accesses.items; access < target->accesses.items + target->accesses.count;
         access++) {
        const Step *step = &ir->steps.items[access->step];
        if (access->step < first || access->step >= position)
            continue;
        if (!access->writes || !(step_is_map(step) || step_is_job(step)))
            return false;
        for (int i = 0, count = step_use_count(step); i < count; i++) {
            bool writes;
            if (step_use(step, i, &writes)->value != copy->uses[1].value)
                continue;
            const BoundMap region = region_of(step, i);
            if (!operands_are_disjoint(&region, 0, copy, 1))
                return false;
        }
    }
    return true;
}

static int use_of_value(const Step *step, int value) {
    int found = -1;
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        bool writes;
        if (step_use(step, i, &writes)->value == value)
            found = found == -1 ? i : -2;
    }
    return found; // negative unless there is exactly one
}

// These make the step write through the copy if `commits`, and otherwise only tell whether it can.

static bool redirect_map(Ir *ir, int position, BoundMap copy, bool commits) {
    const Step *step = &ir->steps.items[position];
    BoundMap bound = *step->maps;
    const int output = use_of_value(step, copy.uses[0].value);
    if (output < 0 || use_of_value(step, copy.uses[1].value) != -1 || !align_maps(&bound, output, &copy, 0))
        return false;
    Operand *operand = &bound.map.operands[output];
    memcpy(operand->strides, copy.map.operands[1].strides, sizeof operand->strides);
    operand->alignment = copy.map.operands[1].alignment;
    bound.uses[output] = copy.uses[1];
    if (commits)
        step_set_map(ir, position, position, &bound);
    return !operand->reduce && shape_product(bound.map.shape, bound.map.rank) > 1;
}

static bool redirect_job(Ir *ir, int position, BoundMap copy, bool commits) {
    Step *step = &ir->steps.items[position];
    const int output = use_of_value(step, copy.uses[0].value);
    if (output < 0 || !(job_record(&step->job)->strided_outputs & OUTPUT(output - step->read_count)))
        return false;
    View view = step->job.views[output];
    BoundMap region = region_of(step, output);
    if (!align_maps(&region, 0, &copy, 0) || region.map.rank != view.rank)
        return false;
    const Operand *target = &copy.map.operands[1];
    for (int axis = 0; axis < view.rank; axis++) {
        if (view.shape[axis] == 1)
            continue;
        view.strides[axis] = target->strides[axis];
        if (view.strides[axis] < 1 || (axis == view.rank - 1 && view.strides[axis] != 1))
            return false;
    }
    if (!commits)
        return target->alignment >= view.alignment;
    step_unlink(ir, position);
    step->job.views[output] = view;
    step->uses[output] = copy.uses[1];
    step_link(ir, position);
    return true;
}

static bool redirect(Ir *ir, int writer, int position, bool commits) {
    const Step *step = &ir->steps.items[writer];
    const BoundMap *copy = ir->steps.items[position].maps;
    if (writer > position || !same_part(ir, writer, position))
        return false;
    // In a graph, a library's kernel would have to be recorded again for each new address.
    const bool may_store =
        ir->values.items[copy->uses[1].value].role == ROLE_TEMPORARY || !step->device->backend->records_graphs;
    return step_is_map(step) ? redirect_map(ir, writer, *copy, commits)
                             : step_is_job(step) && may_store && redirect_job(ir, writer, *copy, commits);
}

// A value that maps write in parts, or that a job with strided outputs writes. One map would be merged with the copy.
static void forward_strided(Ir *ir, int position) {
    const BoundMap *copy = ir->steps.items[position].maps;
    const Value *source = &ir->values.items[copy->uses[0].value];
    const int writers = source->accesses.count - 1; // they come first, and the copy is the one reader
    if (source->role != ROLE_TEMPORARY || writers < 1 || !source->accesses.items[writers - 1].writes ||
        copy->uses[0].value == copy->uses[1].value || source->bytes != (size_t)operand_bytes(copy, 0) ||
        !operand_is_full(&copy->map, 0) ||
        (writers == 1 && step_is_map(&ir->steps.items[source->accesses.items[0].step])) ||
        !is_free_from(ir, source->accesses.items[0].step, position))
        return;
    for (int i = 0; i < writers; i++)
        if (!redirect(ir, source->accesses.items[i].step, position, false))
            return;
    for (int i = 0; i < writers && !ir->error; i++)
        redirect(ir, source->accesses.items[0].step, position, true);
    step_kill(ir, position);
}

// From the last copy back, so that copies of copies all go.
void forward_copies(Ir *ir) {
    for (int position = ir->steps.count - 1; position >= 0 && !ir->error; position--) {
        const Step *step = &ir->steps.items[position];
        if (is_dense_copy(step) && !step->device->backend->records_graphs)
            forward_product(ir, position);
        if (step_is_map(step) && !step->hoisted && is_plain_copy(step->maps))
            forward_strided(ir, position);
    }
}
