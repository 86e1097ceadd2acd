// What is known of a map's values before any step is made.
#include "backends/cpu/map/compiler.h"
#include "backends/cpu/map/generate.h"

static void drop_idle_casts(Map *map) {
    uint16_t same[MAP_MAX_CODE];
    for (int i = 0; i < map->length; i++) {
        Instruction *instruction = &map->code[i];
        for (int number = 0; number < code_arity(instruction->code); number++)
            *argument(instruction, number) = same[*argument(instruction, number)];
        const bool idle = instruction->code == CODE_CAST && instruction->b == instruction->lane &&
                          map->code[instruction->a].lane == instruction->lane;
        same[i] = idle ? instruction->a : (uint16_t)i;
    }
    FOR_OUTPUTS(i, map) map->operands[i].value = same[map->operands[i].value];
}

static void find_live_values(Compiler *compiler) {
    Map *map = &compiler->map;
    FOR_OUTPUTS(i, map) {
        compiler->values[map->operands[i].value].live = true;
        compiler->store_count += !map->operands[i].reduce;
    }
    for (int i = map->length - 1; i >= 0; i--)
        if ((compiler->values[i].live |= map->code[i].code == CODE_CHECK))
            FOR_ARGUMENTS(read, &map->code[i]) compiler->values[read].live = true;
}

static void find_levels(Compiler *compiler) {
    for (int i = 0; i < compiler->map.length; i++) {
        Instruction *instruction = &compiler->map.code[i];
        if (instruction->code == CODE_LOAD)
            compiler->values[i].level = compiler->program->access.levels[instruction->a];
        FOR_ARGUMENTS(read, instruction) compiler->values[i].level |= compiler->values[read].level;
    }
}

static void find_stages(Compiler *compiler, bool generates) {
    DType lane = 0; // generated code works in one
    for (int i = 0; i < compiler->map.length; i++) {
        Instruction *instruction = &compiler->map.code[i];
        Value *value = &compiler->values[i];
        if (!value->live || value->level != LEVEL_ELEMENT)
            continue;
        if (generates && can_generate(instruction->code) && instruction->lane != BK_I64) {
            lane = lane ? lane : instruction->lane;
            value->generated = instruction->lane == lane;
        }
        FOR_ARGUMENTS(read, instruction) value->stage = MAX(value->stage, compiler->values[read].stage);
        value->stage += value->stage % 2 != value->generated;
        compiler->last_stage = MAX(compiler->last_stage, value->stage);
    }
}

static void list_reductions(Program *program, const Map *map) {
    static const uint8_t kinds[] = {[REDUCE_SUM] = TALLY_SUM,
                                    [REDUCE_MAX] = TALLY_MAX,
                                    [REDUCE_MIN] = TALLY_MIN,
                                    [REDUCE_MEAN] = TALLY_MOMENTS,
                                    [REDUCE_VARIANCE] = TALLY_MOMENTS};
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        if (!output->reduce)
            continue;
        Reduced reduced = {(uint8_t)i, output->reduce, output->dtype, kinds[output->reduce],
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
    drop_idle_casts(&compiler->map);
    find_live_values(compiler);
    find_levels(compiler);
    find_stages(compiler, generates);
    list_reductions(compiler->program, &compiler->map);
}
