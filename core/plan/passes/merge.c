// Merging a map into an earlier map, or into a job's epilogue, that runs over the same elements.
#include "core/plan/passes/passes.h"

// What a later map would be fused with: the step's map, its epilogue, or a new epilogue that only stores.
static bool fusion_target(const Step *step, BoundMap *bound) {
    if (step_is_map(step) || step->epilogue) {
        *bound = step->epilogue ? *step->epilogue : *step->maps;
        return true;
    }
    int64_t rows, channels;
    if (!step_is_job(step) || !view_as_matrix(&step->job, step->read_count, &rows, &channels))
        return false;
    const View *view = &step->job.views[step->read_count];
    *bound = matrix_copy(rows, channels, view->dtype, view->alignment, (Use){RAW_RESULT}, step->uses[step->read_count]);
    return true;
}

// A job visits its operands in any order, so its epilogue must not write what the job reads, nor use what it writes.
static bool keeps_clear(const Step *job, const BoundMap *epilogue) {
    const Map *map = &epilogue->map;
    for (int i = 1; i < map_operand_count(map); i++) {
        const int value = epilogue->uses[i].value;
        for (int j = 0; j < job->use_count && value >= 0; j++)
            if (job->uses[j].value == value && j != job->read_count && (i >= map->input_count || j > job->read_count))
                return false;
        for (int j = 0; j < map->input_count && i >= map->input_count; j++)
            if (epilogue->uses[j].value == value)
                return false;
    }
    return suits_offer(epilogue);
}

static bool try_fusing(const Ir *ir, int earlier, int later, int operand, BoundMap *fused) {
    const Step *step = &ir->steps.items[earlier];
    BoundMap first, second = *ir->steps.items[later].maps;
    if (!fusion_target(step, &first) ||
        shape_product(first.map.shape, first.map.rank) != shape_product(second.map.shape, second.map.rank))
        return false;
    int shared = map_operand_count(&first.map) - 1;
    while (shared >= 0 && first.uses[shared].value != second.uses[operand].value)
        shared--;
    if (shared < 0 || !operand_is_full(&first.map, shared) || operand_overlaps(&first.map, shared) ||
        !align_maps(&first, shared, &second, operand) || !operands_coincide(&first, shared, &second, operand))
        return false;

    uint32_t kept = 0;
    bool exact = takes_extreme(&second) || uses_instruction(&second, CODE_EQ) || uses_instruction(&second, CODE_NE);
    for (int i = 0; i < first.map.output_count; i++) {
        const int output = first.map.input_count + i, value = first.uses[output].value;
        bool needed = is_needed(ir, value, earlier, later);
        for (int j = 0; j < second.map.input_count; j++) {
            if (second.uses[j].value != value)
                continue;
            if (first.map.operands[output].reduce || !operands_coincide(&first, output, &second, j))
                return false;
            exact |= needed;
        }
        kept |= (uint32_t)needed << i;
    }
    return fuse_maps(fused, &first, kept, &second, ALL_OUTPUTS, exact) &&
           (step_is_map(step) || keeps_clear(step, fused));
}

static void install(Ir *ir, int earlier, int later, int position, const BoundMap *fused) {
    Step *step = &ir->steps.items[earlier];
    if (step_is_map(step)) {
        if (!uses_instruction(step->maps, CODE_CHECK) &&
            uses_instruction(fused, CODE_CHECK)) // a failed check must name its own op
            step->origin = ir->steps.items[later].origin;
        step_set_map(ir, position, earlier, fused);
        step_kill(ir, position == earlier ? later : earlier);
        return;
    }
    BoundMap *epilogue = ir_copy_map(ir, fused);
    if (!epilogue)
        return;
    step_kill(ir, later);
    step_unlink(ir, earlier);
    free(step->epilogue);
    step->epilogue = epilogue;
    step->uses[step->read_count].value = NO_VALUE;
    step_link(ir, earlier);
}

// Producers are tried before steps that only read the same input.
static void merge_one(Ir *ir, int later, bool may_sink) {
    const BoundMap *bound = ir->steps.items[later].maps;
    for (int turn = 0; turn < 2 * bound->map.input_count; turn++) {
        const int operand = turn % bound->map.input_count, value = bound->uses[operand].value;
        const bool sibling = turn >= bound->map.input_count;
        if (value < 0 || !operand_is_full(&bound->map, operand))
            continue;
        const int earlier = previous_access(ir, value, later, sibling);
        if (earlier < 0)
            continue;
        const bool rises = may_move(ir, later, earlier);
        const bool sinks =
            may_sink && !sibling && step_is_map(&ir->steps.items[earlier]) && may_move(ir, earlier, later);
        BoundMap fused;
        if ((rises || sinks) && try_fusing(ir, earlier, later, operand, &fused)) {
            install(ir, earlier, later, rises ? earlier : later, &fused);
            return;
        }
    }
}

void merge_neighbours(Ir *ir, bool may_sink) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (step_is_map(&ir->steps.items[position]))
            merge_one(ir, position, may_sink);
}
