// Dropping what nobody reads.
#include "core/plan/passes/passes.h"

static uint32_t needed_outputs(const Trace *trace, const BoundMap *bound, int position) {
    uint32_t needed = 0;
    for (int i = 0; i < bound->map.output_count; i++)
        needed |= (uint32_t)is_needed(trace, bound->uses[bound->map.input_count + i].value, position, -1) << i;
    return needed;
}

static void trim_step(Trace *trace, int position) {
    Step *step = &trace->steps.items[position];
    BoundMap *bound = step->map_count ? step->maps : step->epilogue;
    const uint32_t outputs = bound ? needed_outputs(trace, bound, position) : 0;
    int needed_views = 0; // up to the last output that is read
    for (int i = step->read_count; i < step->use_count; i++)
        if (step->uses[i].value >= 0 && is_needed(trace, step->uses[i].value, position, -1))
            needed_views = i + 1;
    if (!outputs && !needed_views) {
        step_kill(trace, position);
        return;
    }
    step_unlink(trace, position);
    if (bound && outputs != (1U << bound->map.output_count) - 1) {
        prune_outputs(bound, outputs);
        if (step->map_count)
            map_normalize(&bound->map);
    }
    const JobRecord *record = job_record(&step->job);
    while (step->use_count > MAX(needed_views, record->inputs + record->outputs - record->optional_outputs)) {
        step->job.view_count = --step->use_count;
        step->job.views[step->use_count] = (View){0};
    }
    step_link(trace, position);
}

void drop_dead_work(Trace *trace) {
    for (int position = trace->steps.count - 1; position >= 0 && !trace->error; position--)
        if (trace->steps.items[position].alive && !trace->steps.items[position].external)
            trim_step(trace, position);
}
