// What is known of a map's values before any step is made.
#include "backends/cpu/map/compiler.h"

Accumulate direct_reduction(const Compiler *compiler, const Reduced *reduced) {
    const Map *map = &compiler->map;
    const Program *program = compiler->program;
    const Instruction *load = &map->code[map->operands[reduced->operand].value];
    if (load->code != CODE_LOAD || load->lane != BK_F32 || map->operands[load->a].dtype != BK_BF16 ||
        !program->access.dense_columns[load->a] || program->access.levels[load->a] != LEVEL_ELEMENT)
        return NULL;
    const Reductions *loops = lane_loops(program->set, BK_F32)->reductions;
    return (program->access.across ? loops->bf16_across : loops->bf16_down)[reduced->kind];
}

static void find_live_values(Compiler *compiler) {
    Map *map = &compiler->map;
    FOR_OUTPUTS(i, map) {
        compiler->values[map->operands[i].value].live |= !map->operands[i].reduce;
        compiler->store_count += !map->operands[i].reduce;
    }
    FOR_REDUCED(reduced, compiler->program)
    compiler->values[map->operands[reduced->operand].value].live |= !direct_reduction(compiler, reduced);
    for (int i = map->length - 1; i >= 0; i--)
        if ((compiler->values[i].live |= map->code[i].code == CODE_CHECK))
            FOR_ARGUMENTS(read, &map->code[i]) compiler->values[read].live = true;
}

void find_levels(const Map *map, const AccessPattern *access, uint8_t *levels) {
    for (int i = 0; i < map->length; i++) {
        Instruction instruction = map->code[i];
        levels[i] = instruction.code == CODE_LOAD ? access->levels[instruction.a] : LEVEL_UNIFORM;
        FOR_ARGUMENTS(read, &instruction) levels[i] |= levels[read];
    }
}

bool is_stored_directly(const Compiler *compiler, int operand) {
    const Operand *output = &compiler->map.operands[operand];
    const DType lane = compiler->map.code[output->value].lane;
    return !output->reduce && compiler->program->access.dense_columns[operand] && lane == compiler->generated_lane &&
           compiler->values[output->value].level == LEVEL_ELEMENT && can_generate_store(lane, output->dtype);
}

// A store that converts is worth a generated stage of its own.
static void add_converting_stage(Compiler *compiler) {
    const Map *map = &compiler->map;
    compiler->generated_lane = compiler->generated_lane ? compiler->generated_lane : BK_F32;
    FOR_OUTPUTS(i, map) {
        if (is_stored_directly(compiler, i) && map->operands[i].dtype != compiler->generated_lane)
            compiler->last_stage |= 1;
    }
}

static void find_stages(Compiler *compiler, bool generates) {
    for (int i = 0; i < compiler->map.length; i++) {
        Instruction *instruction = &compiler->map.code[i];
        Value *value = &compiler->values[i];
        if (!value->live || value->level != LEVEL_ELEMENT)
            continue;
        if (generates && can_generate(&compiler->map, i)) {
            compiler->generated_lane = compiler->generated_lane ? compiler->generated_lane : instruction->lane;
            value->generated = instruction->lane == compiler->generated_lane;
        }
        FOR_ARGUMENTS(read, instruction) value->stage = MAX(value->stage, compiler->values[read].stage);
        value->stage += value->stage % 2 != value->generated;
        compiler->last_stage = MAX(compiler->last_stage, value->stage);
    }
    if (generates)
        add_converting_stage(compiler);
}

static bool has_variance(const Map *map, int value) {
    FOR_OUTPUTS(i, map) {
        if (map->operands[i].value == value && map->operands[i].reduce == REDUCE_VARIANCE)
            return true;
    }
    return false;
}

// A mean without a variance needs only a sum, if that of equal values is exact. In f32 that holds for a block of
// small whole numbers, and is of no account after products of narrow types.
static TallyKind kind_of_tally(const Compiler *compiler, const Operand *output) {
    static const uint8_t kinds[] = {[REDUCE_SUM] = TALLY_SUM,
                                    [REDUCE_MAX] = TALLY_MAX,
                                    [REDUCE_MIN] = TALLY_MIN,
                                    [REDUCE_MEAN] = TALLY_MOMENTS,
                                    [REDUCE_VARIANCE] = TALLY_MOMENTS};
    const Map *map = &compiler->map;
    if (output->reduce != REDUCE_MEAN || map->code[output->value].lane != BK_F32 || has_variance(map, output->value))
        return kinds[output->reduce];
    const AccessPattern *access = &compiler->program->access;
    const Facts *facts = &compiler->facts[output->value];
    const bool is_short = facts->is_whole && lies_within(facts, INT8_MIN, UINT8_MAX);
    return is_short || access->flushes_subnormals ? TALLY_SUM : access->across ? TALLY_MOMENTS : TALLY_WIDE_SUM;
}

static void list_reductions(Compiler *compiler) {
    Program *program = compiler->program;
    const Map *map = &compiler->map;
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        if (!output->reduce)
            continue;
        program->terms = 1;
        for (int axis = 0; axis < map->rank; axis++)
            program->terms *= output->strides[axis] ? 1 : (double)map->shape[axis];
        Reduced reduced = {(uint8_t)i, output->reduce, output->dtype, kind_of_tally(compiler, output),
                           .plane = (uint16_t)program->planes};
        reduced.integer = map->code[output->value].lane == BK_I64 && reduced.kind != TALLY_MOMENTS;
        for (const Reduced *other = program->reduced; other < program->reduced + program->reduced_count; other++)
            if (other->kind == reduced.kind && map->operands[other->operand].value == output->value) {
                reduced.shares = true;
                reduced.plane = other->plane;
            }
        program->planes += reduced.shares ? 0 : reduced.kind == TALLY_MOMENTS ? MOMENT_PLANES : 1;
        program->reduced[program->reduced_count++] = reduced;
    }
}

void analyse_values(Compiler *compiler, bool generates) {
    simplify(&compiler->map, compiler->program, compiler->facts);
    list_reductions(compiler);
    find_live_values(compiler);
    uint8_t levels[MAP_MAX_CODE];
    find_levels(&compiler->map, &compiler->program->access, levels);
    for (int i = 0; i < compiler->map.length; i++)
        compiler->values[i].level = levels[i];
    find_stages(compiler, generates);
}
