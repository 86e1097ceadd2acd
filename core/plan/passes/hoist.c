// Hoisting work on invariant values, such as weights in inference, so that it runs only when they change.
#include "core/plan/passes/passes.h"

// Hoisted results live outside the arena for good, so only maps that make nothing larger than what they read qualify.
static bool may_hoist(const Ir *ir, const BoundMap *bound, int position) {
    const Map *map = &bound->map;
    int64_t largest = 0;
    for (int i = 0; i < map->input_count; i++) {
        if (!is_invariant(ir, &bound->uses[i]))
            return false;
        if (bound->uses[i].value >= 0)
            largest = MAX(largest, operand_elements(map, i));
    }
    for (int i = map->input_count; i < map_operand_count(map); i++)
        if (ir->values.items[bound->uses[i].value].role != ROLE_TEMPORARY ||
            sole_writer(ir, bound->uses[i].value) != position || operand_elements(map, i) > largest)
            return false;
    return !uses_instruction(bound, CODE_CHECK);
}

void hoist_invariant_work(Ir *ir) {
    for (int position = 0; position < ir->steps.count; position++) {
        Step *step = &ir->steps.items[position];
        if (step_is_job(step)) {
            const int weights = job_weights(&step->job);
            const int constant = ir->serves_any_size ? CONSTANT_FOR_ANY_SIZE : true;
            step->job.constant_weights = weights >= 0 && is_invariant(ir, &step->uses[weights]) ? constant : false;
        }
        step->hoisted = step_is_map(step) && may_hoist(ir, step->maps, position);
        for (int i = 0; step->hoisted && i < step->maps->map.output_count; i++) {
            Value *value = &ir->values.items[step->maps->uses[step->maps->map.input_count + i].value];
            value->role = ROLE_DERIVED;
            value->invariant = true;
        }
    }
}
