// What the passes that compile a map share.
#pragma once

#include "backends/cpu/map/generate.h"

typedef struct {
    bool live, generated;
    uint8_t level;
    uint8_t stage;               // on the level of elements: loops run in even stages, generated code in odd ones
    uint16_t home;               // the span that holds it
    uint16_t dense[LEVEL_COUNT]; // a span that holds it as a dense block of that level, or NONE
    uint16_t subtotal;
} Value;

typedef struct {
    uint8_t level;
    int16_t last_read; // the step of its level after which its slot is free
    bool is_used_in_blocks;
} Life;

typedef struct {
    Program *program;
    Map map; // a copy, simplified
    Facts facts[MAP_MAX_CODE];
    Value values[MAP_MAX_CODE];
    Life lives[MAX_SPANS];
    bool stored[MAP_MAX_OPERANDS];
    int store_count, table_count, subtotal_count, last_stage;
    DType generated_lane; // generated code works in one
    Text machine_code;
    bool out_of_memory, is_too_large;
} Compiler;

static inline uint16_t *argument(Instruction *instruction, int number) {
    return number == 0 ? &instruction->a : number == 1 ? &instruction->b : &instruction->c;
}

#define FOR_ARGUMENTS(name, instruction)                                                                               \
    for (int number_ = 0, name;                                                                                        \
         number_ < code_arity((instruction)->code) && (name = *argument(instruction, number_), true); number_++)

void find_levels(const Map *map, const AccessPattern *access, uint8_t *levels);

// For each value, the position of the byte that decides it, if a table could be looked up by that. Else NO_KEY.
void find_keys(const Map *map, const Program *program, int8_t *keys);

// Leaves the facts of the new instructions.
void simplify(Map *map, const Program *program, Facts *facts);

// Whether generated code in the last stage can store the output where it belongs.
bool is_stored_directly(const Compiler *compiler, int operand);

// The loop that reduces a bf16 input where it lies, if that is what the output asks for and there is one.
Accumulate direct_reduction(const Compiler *compiler, const Reduced *reduced);

// Finds which values are live, their levels and stages, and the program's reductions.
void analyse_values(Compiler *compiler, bool generates);

// Gives each step's result a slot, and limits the blocks to what the slots hold.
void plan_scratch(Compiler *compiler);
