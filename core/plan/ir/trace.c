#include "core/plan/ir/trace.h"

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

void trace_free(Trace *trace) {
    for (int i = 0; i < trace->steps.count; i++)
        free_step(&trace->steps.items[i]);
    for (int i = 0; i < trace->values.count; i++)
        free(trace->values.items[i].accesses.items);
    free(trace->steps.items);
    free(trace->values.items);
    release(trace->error);
    *trace = (Trace){0};
}

void trace_check(Trace *trace, bk_error *error) {
    if (trace->error)
        release(error);
    else
        trace->error = error;
}

int trace_add_value(Trace *trace, Value value) {
    if (ARRAY_PUSH(&trace->values, value))
        return trace->values.count - 1;
    trace_check(trace, out_of_memory());
    return NO_VALUE;
}

int trace_add_step(Trace *trace, Step step) {
    if (trace->error || !ARRAY_PUSH(&trace->steps, step)) {
        free_step(&step);
        trace_check(trace, out_of_memory());
        return -1;
    }
    step_link(trace, trace->steps.count - 1);
    return trace->steps.count - 1;
}

BoundMap *trace_copy_map(Trace *trace, const BoundMap *bound) {
    BoundMap *copy = malloc(sizeof *copy);
    if (copy)
        *copy = *bound;
    else
        trace_check(trace, out_of_memory());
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

void step_kill(Trace *trace, int position) {
    step_unlink(trace, position);
    free_step(&trace->steps.items[position]);
}

void step_set_map(Trace *trace, int position, int model, const BoundMap *bound) {
    BoundMap *copy = trace_copy_map(trace, bound);
    if (!copy)
        return;
    const Step like = trace->steps.items[model];
    map_normalize(&copy->map);
    step_kill(trace, position);
    trace->steps.items[position] = (Step){
        true, like.hoisted, like.device, like.origin, {JOB_MAP, .modes = like.job.modes}, .maps = copy, .map_count = 1};
    step_link(trace, position);
}

Job step_job(const Step *step) {
    Job job = step->job;
    job.modes.tune = !step->hoisted;
    for (int i = 0; i < 2; i++)
        job.prologues[i] = step->prologues[i] ? &step->prologues[i]->map : NULL;
    job.epilogue = step->epilogue ? &step->epilogue->map : NULL;
    return job;
}

Kernel *step_prepare(Trace *trace, const Step *step) {
    Job job = step_job(step);
    Map *maps = step->map_count ? malloc((size_t)step->map_count * sizeof *maps) : NULL;
    if (step->map_count && !maps)
        trace_check(trace, out_of_memory());
    for (int i = 0; maps && i < step->map_count; i++)
        maps[i] = step->maps[i].map;
    job.maps = maps;
    job.map_count = step->map_count;
    Kernel *kernel = NULL;
    if (!trace->error)
        trace_check(trace, error_prefix(kernel_for(step->device, &job, &kernel), "%s", step->origin));
    free(maps);
    return kernel;
}

bool step_is_accepted(Trace *trace, const Step *step) {
    const Backend *backend = step->device->backend;
    if (!backend->accepts) {
        Kernel *kernel = step_prepare(trace, step);
        release(kernel);
        return kernel != NULL;
    }
    const Job job = step_job(step);
    bool accepted = false;
    if (!trace->error)
        trace_check(trace, error_prefix(backend->accepts(step->device, &job, &accepted), "%s", step->origin));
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
