// Putting epilogues in the form that backends are offered, and taking back those that they decline.
#include "core/plan/passes/passes.h"

// The primary output is the one whose memory the job may use for its raw result. -1 if no output suits.
static int find_primary_output(const BoundMap *epilogue, bool of_any_type) {
    const Map *map = &epilogue->map;
    const Operand *raw = &map->operands[0];
    int found = -1;
    for (int i = map_operand_count(map) - 1; i >= map->input_count; i--) {
        const Operand *output = &map->operands[i];
        const bool fits = !output->reduce && (of_any_type || output->dtype == raw->dtype) && output->alignment == 16 &&
                          (map->shape[0] == 1 || output->strides[0] == raw->strides[0]);
        // If the raw result is stored anyway, that costs nothing.
        const bool is_raw = map->code[output->value].code == CODE_LOAD && map->code[output->value].a == 0;
        if (fits && (found < 0 || is_raw))
            found = i;
    }
    return found;
}

BoundMap store_of_raw_result(Ir *ir, int position) {
    const Step *step = &ir->steps.items[position];
    const Map *map = &step->epilogue->map;
    const DType dtype = map->operands[0].dtype;
    const size_t bytes = (size_t)(map->shape[0] * map->shape[1] * dtype_size(dtype));
    const Use room = {ir_add_value(ir, (Value){ROLE_TEMPORARY, step->device, bytes})};
    return matrix_copy(map->shape[0], map->shape[1], dtype, 16, step->epilogue->uses[0], room);
}

static int add_primary_output(Ir *ir, int position) {
    const Step *step = &ir->steps.items[position];
    const BoundMap store = store_of_raw_result(ir, position);
    BoundMap fused, *epilogue = step->epilogue;
    step->uses[step->read_count] = store.uses[1];
    if (!fuse_maps(&fused, &store, ALL_OUTPUTS, epilogue, ALL_OUTPUTS, true))
        return -1;
    *epilogue = fused;
    return fused.map.input_count;
}

static bool only_copies(const Map *map) { return map->output_count == 1 && map->length == 1 && map->input_count == 1; }

// An output whose rows lie apart in a wider tensor, as in a concatenation. -1 if there is none.
static int find_spread_output(const BoundMap *epilogue) {
    const Map *map = &epilogue->map;
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        if (!output->reduce && map->shape[0] > 1 && output->strides[0] > map->shape[1] && output->strides[1] == 1)
            return i;
    }
    return -1;
}

// Makes it output 0 of the epilogue, and the job's own.
static void put_first(Step *step, int primary) {
    BoundMap *epilogue = step->epilogue;
    Map *map = &epilogue->map;
    const int first = map->input_count;
    const Operand operand = map->operands[primary];
    const Use use = epilogue->uses[primary];
    map->operands[primary] = map->operands[first];
    epilogue->uses[primary] = epilogue->uses[first];
    map->operands[first] = operand;
    if (map->shape[0] == 1)
        map->operands[first].strides[0] = map->shape[1];
    step->job.views[step->read_count].alignment = operand.alignment;
    step->job.views[step->read_count].dtype = operand.dtype;
    step->uses[step->read_count] = epilogue->uses[0] = epilogue->uses[first] = use;
}

// Where no output has the raw result's type and place, a backend may need no memory for that result at all.
static bool settle_converted(Ir *ir, int position) {
    Step *step = &ir->steps.items[position];
    const int dense = find_primary_output(step->epilogue, true);
    const int primary = dense >= 0 ? dense : find_spread_output(step->epilogue);
    if (primary < 0 || !step->device->backend->converts_results)
        return false;
    const Step before = *step;
    const BoundMap epilogue = *step->epilogue;
    put_first(step, primary);
    if (step_is_accepted(ir, step))
        return true;
    *step = before;
    *step->epilogue = epilogue;
    return false;
}

// An epilogue that the backend declines becomes a map right after the job.
static void settle(Ir *ir, int position) {
    Step *step = &ir->steps.items[position];
    BoundMap *epilogue = step->epilogue;
    Map *map = &epilogue->map;
    step_unlink(ir, position);
    int primary = find_primary_output(epilogue, false);
    if (primary < 0 && settle_converted(ir, position)) {
        step_link(ir, position);
        return;
    }
    primary = primary < 0 ? add_primary_output(ir, position) : primary;
    const int first = map->input_count;
    if (primary >= 0)
        put_first(step, primary);
    epilogue->uses[0] = step->uses[step->read_count];
    const bool stores_raw = primary >= 0 && map->code[map->operands[first].value].code == CODE_LOAD &&
                            map->code[map->operands[first].value].a == 0;
    const bool is_plain_store = stores_raw && only_copies(map);
    const bool accepted = primary >= 0 && !is_plain_store && step_is_accepted(ir, step);
    if (!accepted)
        step->epilogue = NULL;
    step_link(ir, position);
    if (accepted)
        return;
    if (!is_plain_store) {
        const uint32_t wanted = stores_raw ? ALL_OUTPUTS & ~1U : ALL_OUTPUTS; // the job itself writes output 0
        prune_outputs(epilogue, wanted);
        step_set_map(ir, position + 1, position, epilogue);
    }
    free(epilogue);
}

void settle_epilogues(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (ir->steps.items[position].epilogue)
            settle(ir, position);
}
