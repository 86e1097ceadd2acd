// Growing row maps. A map that reduces its rows, or a roll, absorbs the maps before and after it that run over the
// same rows, so that each row is loaded once.
#include "backends/rows.h"
#include "core/plan/ir/row_map.h"
#include "core/plan/passes/passes.h"

// On such a backend an epilogue that converts, reduces or stores twice is a pass over memory, and so may as well leave
// its job.
static bool has_loose_epilogue(const Step *step) {
    const Map *map = step->epilogue ? &step->epilogue->map : NULL;
    return map && !step->device->backend->fuses_epilogues &&
           (map->output_count > 1 || map_reduces(map) ||
            map->operands[map->input_count].dtype != map->operands[0].dtype);
}

static bool find_neighbour(const Step *step, bool is_earlier, RowMap *neighbour) {
    if (step_is_map(step) || (is_earlier && has_loose_epilogue(step))) {
        *neighbour = (RowMap){step->epilogue ? *step->epilogue : *step->maps};
        return true;
    }
    if (step_is_row_map(step))
        *neighbour = step_row_map(step);
    return step_is_row_map(step) && is_roll(neighbour);
}

// The maps of the steps `earlier` and `later` are aligned.
static bool fuse_steps(const Ir *ir, int earlier, int later, const BoundMap *first, const BoundMap *second,
                       BoundMap *fused) {
    uint32_t kept = 0;
    FOR_OUTPUTS(output, &first->map) {
        const int value = first->uses[output].value;
        for (int i = 0; i < second->map.input_count; i++)
            if (second->uses[i].value == value &&
                (first->map.operands[output].reduce || !operands_coincide(first, output, second, i)))
                return false;
        kept |= (uint32_t)is_needed(ir, value, earlier, later) << (output - first->map.input_count);
    }
    if (!fuse_maps(fused, first, kept, second, ALL_OUTPUTS, true))
        return false;
    return row_map_fits(&fused->map);
}

// Lets the job store its raw result, for the map that has taken over its epilogue.
static void drop_epilogue(Ir *ir, int position, BoundMap *heir) {
    const Use room = store_of_raw_result(ir, position).uses[1];
    Step *step = &ir->steps.items[position];
    step_unlink(ir, position);
    free(step->epilogue);
    step->epilogue = NULL;
    step->uses[step->read_count] = room;
    step_link(ir, position);
    heir->uses[0].value = room.value;
}

// Joins the step `other` with the row map at `*position`, whose `operand` it shares. The row map may move.
static bool absorb(Ir *ir, RowMap *rows, int *position, int operand, int other) {
    const int earlier = MIN(*position, other), later = MAX(*position, other);
    RowMap neighbour;
    if (other == *position || !find_neighbour(&ir->steps.items[other], other == earlier, &neighbour))
        return false;
    const bool rises = may_move(ir, later, earlier);
    if (!rises && !may_move(ir, earlier, later))
        return false;
    for (int shared = map_operand_count(&neighbour.bound.map) - 1; shared >= 0; shared--) {
        if (neighbour.bound.uses[shared].value != rows->bound.uses[operand].value)
            continue;
        RowMap base = *rows, aligned = neighbour;
        const BoundMap *first = other == earlier ? &aligned.bound : &base.bound;
        const BoundMap *second = other == earlier ? &base.bound : &aligned.bound;
        RowMap fused;
        if (!align_rows(&base, operand, &aligned, shared) ||
            !fuse_steps(ir, earlier, later, first, second, &fused.bound))
            continue;
        fused.rotations = base.rotations;
        const bool stays = ir->steps.items[other].epilogue; // a dead step follows each job
        const int place = rises ? earlier + stays : later;
        if (stays)
            drop_epilogue(ir, other, &fused.bound);
        step_set_row_map(ir, place, *position, &fused);
        if (place != *position)
            step_kill(ir, *position);
        if (place != other && !stays)
            step_kill(ir, other);
        if (ir->error)
            return false;
        *rows = step_row_map(&ir->steps.items[*position = place]);
        return true;
    }
    return false;
}

// Outputs come first, so that the map has taken in its readers before anything can move it away from them.
static bool absorb_any(Ir *ir, RowMap *rows, int *position) {
    for (int operand = map_operand_count(&rows->bound.map) - 1; operand >= 0; operand--) {
        const int value = rows->bound.uses[operand].value;
        if (value < 0 || !varies_with_every_row(&rows->bound.map, &rows->bound.map.operands[operand]))
            continue;
        for (int i = 0; !ir->error && i < ir->values.items[value].accesses.count; i++)
            if (absorb(ir, rows, position, operand, ir->values.items[value].accesses.items[i].step))
                return true;
    }
    return false;
}

static void grow(Ir *ir, RowMap rows, int position) {
    while (absorb_any(ir, &rows, &position))
        continue;
}

void form_row_maps(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++) {
        const Step *step = &ir->steps.items[position];
        if (!step_is_map(step) || step->hoisted || !map_reduces(&step->maps->map) ||
            row_length(&step->maps->map) > step->device->backend->longest_row)
            continue;
        RowMap rows = {*step->maps};
        if (to_row_form(&rows.bound) && row_reduction_count(&rows.bound.map))
            grow(ir, rows, position);
    }
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (step_is_row_map(&ir->steps.items[position]))
            grow(ir, step_row_map(&ir->steps.items[position]), position);
}
