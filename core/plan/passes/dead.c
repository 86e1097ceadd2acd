// Dropping what nobody reads.
#include "core/plan/passes/passes.h"

static uint32_t needed_outputs(const Ir *ir, const BoundMap *bound, int position) {
    uint32_t needed = 0;
    for (int i = 0; i < bound->map.output_count; i++)
        needed |= (uint32_t)is_needed(ir, bound->uses[bound->map.input_count + i].value, position, -1) << i;
    return needed;
}

static void trim_step(Ir *ir, int position) {
    Step *step = &ir->steps.items[position];
    BoundMap *bound = step->map_count ? step->maps : step->epilogue;
    const uint32_t outputs = bound ? needed_outputs(ir, bound, position) : 0;
    int needed_views = 0; // up to the last output that is read
    for (int i = step->read_count; i < step->use_count; i++)
        if (step->uses[i].value >= 0 && is_needed(ir, step->uses[i].value, position, -1))
            needed_views = i + 1;
    if (!outputs && !needed_views) {
        step_kill(ir, position);
        return;
    }
    step_unlink(ir, position);
    if (bound && outputs != (1U << bound->map.output_count) - 1) {
        prune_outputs(bound, outputs);
        if (step_is_map(step))
            map_normalize(&bound->map);
    }
    const JobRecord *record = job_record(&step->job);
    while (step->use_count > MAX(needed_views, record->inputs + record->outputs - record->optional_outputs)) {
        step->job.view_count = --step->use_count;
        step->job.views[step->use_count] = (View){0};
    }
    step_link(ir, position);
}

void drop_dead_work(Ir *ir) {
    for (int position = ir->steps.count - 1; position >= 0 && !ir->error; position--)
        if (ir->steps.items[position].alive && !ir->steps.items[position].external)
            trim_step(ir, position);
}
