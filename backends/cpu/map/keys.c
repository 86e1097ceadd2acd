// Finds the values that one byte decides, given the uniform values. A table of 256 entries can stand for such a value.
#include "backends/cpu/map/compiler.h"

static bool holds_byte(const Map *map, const Instruction *instruction) {
    return instruction->code == CODE_LOAD ? is_byte(map->operands[instruction->a].dtype)
                                          : instruction->code == CODE_CAST && is_byte(instruction->b);
}

static int key_of_arguments(Instruction instruction, const uint8_t *levels, const int8_t *keys) {
    int key = NO_KEY;
    FOR_ARGUMENTS(read, &instruction) {
        if (levels[read] == LEVEL_UNIFORM)
            continue;
        if (keys[read] == NO_KEY || (key != NO_KEY && key != keys[read]))
            return NO_KEY;
        key = (int)keys[read];
    }
    return key;
}

void find_keys(const Map *map, const Program *program, int8_t *keys) {
    memset(keys, NO_KEY, MAP_MAX_CODE);
    if (!program->access.generate || !can_look_up(program->set->generated_bytes))
        return;
    uint8_t levels[MAP_MAX_CODE];
    find_levels(map, &program->access, levels);
    for (int i = 0; i < map->length; i++) {
        if (levels[i] != LEVEL_ELEMENT || map->code[i].lane != BK_F32 || !can_generate(map, i))
            continue;
        const int key = key_of_arguments(map->code[i], levels, keys);
        keys[i] = (int8_t)(key == NO_KEY && holds_byte(map, &map->code[i]) ? i : key);
    }
}
