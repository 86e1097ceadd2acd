// Hoisting work on invariant values, such as weights in inference or a mask that is built from constants, so that it
// runs only when they change.
#include "core/plan/passes/passes.h"

// Hoisted results live outside the arena for good, so one that is larger than what it is made from must be small.
enum { MOST_GROWN_BYTES = 4 << 20 };

typedef struct {
    Ir *ir;
    bool *movable; // for each step: nothing is known yet that keeps it from being hoisted
    bool *fixed;   // for each value: all of its writers are movable, and each run would see only their final result
} Hoister;

// Products stay where they are, or a whole network on a constant input would keep all its activations.
static bool only_moves_elements(const Step *step) {
    const JobRecord *record = job_record(&step->job);
    return step_is_job(step) && !job_flops(&step->job) && !record->epilogue && !record->prologues && !record->packable;
}

static int64_t elements_of(const Step *step, int use) {
    return step->map_count ? operand_elements(&step->maps->map, use) : view_elements(&step->job.views[use]);
}

static bool is_worth_keeping(const Ir *ir, const Step *step, bool may_grow) {
    int64_t largest = 0;
    for (int i = 0, count = step_use_count(step); i < count; i++) { // inputs come first
        bool writes;
        const int value = step_use(step, i, &writes)->value;
        if (value >= 0 && !writes)
            largest = MAX(largest, elements_of(step, i));
        else if (value >= 0 && elements_of(step, i) > largest &&
                 (!may_grow || ir->values.items[value].bytes > MOST_GROWN_BYTES))
            return false;
    }
    return true;
}

static bool is_fixed(const Hoister *hoister, const Value *value) {
    int last_writer = -1;
    for (int i = 0; i < value->accesses.count; i++) { // writes come first
        const Access access = value->accesses.items[i];
        if (!hoister->movable[access.step] && (access.writes || access.step <= last_writer))
            return false;
        last_writer = access.writes ? access.step : last_writer;
    }
    return value->role == ROLE_TEMPORARY && last_writer >= 0;
}

static bool uses_only_fixed_values(const Hoister *hoister, int position) {
    const Ir *ir = hoister->ir;
    const Step *step = &ir->steps.items[position];
    for (int i = 0, count = step_use_count(step); i < count; i++) {
        bool writes;
        const Use *use = step_use(step, i, &writes);
        if (use->value >= 0 ? hoister->fixed[use->value] : is_invariant(ir, use))
            continue;
        // Hoisted steps run in order, and a step may have moved up past one that was hoisted before.
        if (writes || !is_invariant(ir, use) || is_accessed(ir, use->value, position, ir->steps.count, false))
            return false;
    }
    return true;
}

// Tells whether it ruled out any step.
static bool rule_out(Hoister *hoister) {
    const Ir *ir = hoister->ir;
    bool changed = false;
    for (int i = 0; i < ir->values.count; i++)
        hoister->fixed[i] = is_fixed(hoister, &ir->values.items[i]);
    for (int position = 0; position < ir->steps.count; position++) {
        if (!hoister->movable[position] || uses_only_fixed_values(hoister, position))
            continue;
        hoister->movable[position] = false;
        changed = true;
        const Step *step = &ir->steps.items[position];
        for (int i = 0, count = step_use_count(step); i < count; i++) {
            bool writes;
            const int value = step_use(step, i, &writes)->value;
            if (writes && value >= 0)
                hoister->fixed[value] = false;
        }
    }
    return changed;
}

static void mark_constant_weights(const Ir *ir, Step *step) {
    const int weights = job_weights(&step->job);
    const int constant = ir->serves_any_size ? CONSTANT_FOR_ANY_SIZE : true;
    step->job.constant_weights = weights >= 0 && is_invariant(ir, &step->uses[weights]) ? constant : false;
}

void hoist_invariant_work(Ir *ir, bool may_grow) {
    bool *flags = calloc((size_t)ir->steps.count + (size_t)ir->values.count + 1, sizeof *flags);
    if (!flags) {
        ir_check(ir, out_of_memory());
        return;
    }
    Hoister hoister = {ir, flags, flags + ir->steps.count};
    for (int position = 0; position < ir->steps.count; position++) {
        const Step *step = &ir->steps.items[position];
        hoister.movable[position] =
            !step->hoisted && (step_is_map(step) || only_moves_elements(step)) && is_worth_keeping(ir, step, may_grow);
    }
    while (rule_out(&hoister))
        continue;
    for (int i = 0; i < ir->values.count; i++)
        if (hoister.fixed[i]) {
            ir->values.items[i].role = ROLE_DERIVED;
            ir->values.items[i].invariant = true;
        }
    for (int position = 0; position < ir->steps.count; position++) {
        Step *step = &ir->steps.items[position];
        step->hoisted |= hoister.movable[position];
        if (step_is_job(step))
            mark_constant_weights(ir, step);
    }
    free(flags);
}
