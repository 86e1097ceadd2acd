#include "core/plan/ir/ir.h"

#include "core/launch/kernel_cache.h"

static void free_step(Step *step) {
    free(step->uses);
    free(step->maps);
    free(step->prologues[0]);
    free(step->prologues[1]);
    free(step->epilogue);
    release(step->external);
    *step = (Step){0};
}

void ir_free(Ir *ir) {
    for (int i = 0; i < ir->steps.count; i++)
        free_step(&ir->steps.items[i]);
    for (int i = 0; i < ir->values.count; i++)
        free(ir->values.items[i].accesses.items);
    free(ir->steps.items);
    free(ir->values.items);
    release(ir->error);
    *ir = (Ir){0};
}

void ir_check(Ir *ir, bk_error *error) {
    if (ir->error)
        release(error);
    else
        ir->error = error;
}

int ir_add_value(Ir *ir, Value value) {
    if (ARRAY_PUSH(&ir->values, value))
        return ir->values.count - 1;
    ir_check(ir, out_of_memory());
    return NO_VALUE;
}

int ir_add_step(Ir *ir, Step step) {
    if (ir->error || !ARRAY_PUSH(&ir->steps, step)) {
        free_step(&step);
        ir_check(ir, out_of_memory());
        return -1;
    }
    step_link(ir, ir->steps.count - 1);
    return ir->steps.count - 1;
}

BoundMap *ir_copy_map(Ir *ir, const BoundMap *bound) {
    BoundMap *copy = malloc(sizeof *copy);
    if (copy)
        *copy = *bound;
    else
        ir_check(ir, out_of_memory());
    return copy;
}

static int operand_count(const BoundMap *bound) { return bound ? map_operand_count(&bound->map) : 0; }

int step_use_count(const Step *step) {
    return step->use_count + step->map_count * operand_count(step->maps) + operand_count(step->prologues[0]) +
           operand_count(step->prologues[1]) + operand_count(step->epilogue);
}

Use *step_use(const Step *step, int position, bool *writes) {
    if (position < step->use_count) {
        *writes = position >= step->read_count;
        return &step->uses[position];
    }
    position -= step->use_count;
    BoundMap *bound = step->epilogue;
    if (step->map_count) {
        bound = &step->maps[position / operand_count(step->maps)];
        position %= operand_count(step->maps);
    }
    for (int i = 0; i < 2 && !step->map_count; i++) {
        if (position < operand_count(step->prologues[i])) {
            bound = step->prologues[i];
            break;
        }
        position -= operand_count(step->prologues[i]);
    }
    *writes = position >= bound->map.input_count;
    return &bound->uses[position];
}

void step_kill(Ir *ir, int position) {
    step_unlink(ir, position);
    free_step(&ir->steps.items[position]);
}

void step_set_map(Ir *ir, int position, int model, const BoundMap *bound) {
    BoundMap *copy = ir_copy_map(ir, bound);
    if (!copy)
        return;
    const Step like = ir->steps.items[model];
    map_normalize(&copy->map);
    step_kill(ir, position);
    ir->steps.items[position] = (Step){
        true, like.hoisted, like.device, like.origin, {JOB_MAP, .modes = like.job.modes}, .maps = copy, .map_count = 1};
    step_link(ir, position);
}

Job step_job(const Step *step) {
    Job job = step->job;
    job.modes.tune = !step->hoisted;
    for (int i = 0; i < 2; i++)
        job.prologues[i] = step->prologues[i] ? &step->prologues[i]->map : NULL;
    job.epilogue = step->epilogue ? &step->epilogue->map : NULL;
    return job;
}

Kernel *step_prepare(Ir *ir, const Step *step) {
    Job job = step_job(step);
    Map *maps = step->map_count ? malloc((size_t)step->map_count * sizeof *maps) : NULL;
    if (step->map_count && !maps)
        ir_check(ir, out_of_memory());
    for (int i = 0; maps && i < step->map_count; i++)
        maps[i] = step->maps[i].map;
    job.maps = maps;
    job.map_count = step->map_count;
    Kernel *kernel = NULL;
    if (!ir->error)
        ir_check(ir, error_prefix(kernel_for(step->device, &job, &kernel), "%s", step->origin));
    free(maps);
    return kernel;
}

bool step_is_accepted(Ir *ir, const Step *step) {
    const Backend *backend = step->device->backend;
    if (!backend->accepts) {
        Kernel *kernel = step_prepare(ir, step);
        release(kernel);
        return kernel != NULL;
    }
    const Job job = step_job(step);
    bool accepted = false;
    if (!ir->error)
        ir_check(ir, error_prefix(backend->accepts(step->device, &job, &accepted), "%s", step->origin));
    return accepted;
}

bool view_as_matrix(const Job *job, int number, int64_t *rows, int64_t *channels) {
    const View *view = &job->views[number];
    const JobRecord *record = job_record(job);
    const bool takes_offer =
        number == record->inputs ? record->epilogue : number < record->inputs && record->prologues & INPUT(number);
    if (!takes_offer)
        return false;
    *channels = view->shape[record->channel_axis];
    *rows = shape_product(view->shape, view->rank) / *channels;
    int64_t stride = *channels;
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        const bool is_channel = axis == record->channel_axis;
        if (view->shape[axis] > 1 && view->strides[axis] != (is_channel ? 1 : stride))
            return false;
        stride *= is_channel ? 1 : view->shape[axis];
    }
    return true;
}
