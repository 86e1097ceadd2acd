#include "backends/cpu/map/rows/stages.h"

#include "backends/rows.h"
#include "base/object.h"

// Stage k finds the row results that depend on k others in turn. Then one stage stores rows, and one what is the same
// along a row.
typedef struct {
    const Map *map;
    RowStages *stages;
    uint32_t needs[MAP_MAX_CODE]; // a bit for each stage that computes or loads the value
    uint8_t makers[MAP_MAX_CODE]; // the stage that hands it on
    uint8_t places[MAP_MAX_CODE]; // where it is handed on, or 0
    uint8_t copies[MAP_MAX_CODE]; // its position in the current stage, plus one
} Splitter;

static int argument(const Instruction *instruction, int i) {
    return i == 0 ? instruction->a : i == 1 ? instruction->b : instruction->c;
}

// Whether computing it again would take longer than storing and loading it.
static bool is_costly(int code) {
    return (code >= CODE_SQRT && code <= CODE_SIGMOID) || (code >= CODE_DIV && code <= CODE_ATAN2) ||
           code == CODE_UNIFORM;
}

static void hand_on(Splitter *splitter, int value, int maker) {
    const Instruction *instruction = &splitter->map->code[value];
    Operand *place = &splitter->stages->places[splitter->stages->place_count];
    *place = (Operand){OPERAND_MEMORY, instruction->lane, dtype_size(instruction->lane), .value = value,
                       .strides = {row_length(splitter->map), 1}};
    if (instruction->code == CODE_ROW)
        *place = (Operand){OPERAND_MEMORY, place->dtype,   place->alignment,
                           instruction->b, instruction->a, .strides = {1, 0}};
    splitter->places[value] = splitter->stages->place_count++;
    splitter->makers[value] = maker;
}

// Gives the number of stages that reduce.
static int assign_stages(Splitter *splitter) {
    const Map *map = splitter->map;
    uint8_t depths[MAP_MAX_CODE] = {0};
    bool along[MAP_MAX_CODE] = {0}; // varies along a row
    int deepest = 0;
    for (int i = 0; i < map->length; i++) {
        const Instruction *instruction = &map->code[i];
        along[i] = instruction->code == CODE_LOAD && varies_along_row(map, &map->operands[instruction->a]);
        for (int a = 0; a < code_arity(instruction->code); a++) {
            depths[i] = MAX(depths[i], depths[argument(instruction, a)]);
            along[i] |= instruction->code != CODE_ROW && along[argument(instruction, a)];
        }
        if (instruction->code == CODE_ROW)
            hand_on(splitter, i, depths[i]++);
        deepest = MAX(deepest, depths[i]);
    }
    FOR_OUTPUTS(i, map)
    splitter->needs[map->operands[i].value] |= 1U << (deepest + !varies_along_row(map, &map->operands[i]));
    for (int i = map->length - 1; i >= 0; i--) {
        const Instruction *instruction = &map->code[i];
        const uint32_t needs = splitter->needs[i];
        if (along[i] && is_costly(instruction->code) && __builtin_popcount(needs) > 1 &&
            splitter->stages->place_count < MAX_PLACES)
            hand_on(splitter, i, __builtin_ctz(needs));
        for (int a = 0; a < code_arity(instruction->code); a++)
            splitter->needs[argument(instruction, a)] |= splitter->places[i] ? 1U << splitter->makers[i] : needs;
    }
    return deepest;
}

static int add_input(const Splitter *splitter, RowStage *stage, int place) {
    for (int i = 0; i < stage->map.input_count; i++)
        if (stage->places[i] == place)
            return i;
    Operand *input = &stage->map.operands[stage->map.input_count];
    *input = splitter->stages->places[place];
    input->reduce = input->value = 0;
    stage->places[stage->map.input_count] = place;
    return stage->map.input_count++;
}

static void add_output(const Splitter *splitter, RowStage *stage, int place) {
    const int operand = stage->map.input_count + stage->map.output_count++;
    Operand *output = &stage->map.operands[operand];
    *output = splitter->stages->places[place];
    output->value = splitter->copies[output->value] - 1;
    stage->places[operand] = place;
}

static void copy_code(Splitter *splitter, int number, RowStage *stage) {
    for (int i = 0; i < splitter->map->length; i++) {
        if (!(splitter->needs[i] >> number & 1))
            continue;
        Instruction instruction = splitter->map->code[i];
        if (splitter->places[i] && splitter->makers[i] < number)
            instruction = (Instruction){CODE_LOAD, instruction.lane, splitter->places[i]};
        if (instruction.code == CODE_LOAD)
            instruction.a = add_input(splitter, stage, instruction.a);
        uint16_t *args[] = {&instruction.a, &instruction.b, &instruction.c};
        for (int a = 0; a < code_arity(instruction.code); a++)
            *args[a] = splitter->copies[*args[a]] - 1;
        stage->map.code[stage->map.length++] = instruction;
        splitter->copies[i] = stage->map.length;
    }
}

void split_row_map(const Map *map, RowStages *stages) {
    Splitter splitter = {map, stages};
    stages->count = 0;
    stages->place_count = map_operand_count(map);
    memcpy(stages->places, map->operands, sizeof map->operands);
    const int reducing = assign_stages(&splitter);
    for (int number = 0; number < reducing + 2; number++) {
        RowStage *stage = &stages->items[stages->count];
        const bool is_per_row = number > reducing;
        *stage = (RowStage){{.rank = is_per_row ? 1 : 2, .shape = {map->shape[0], is_per_row ? 0 : map->shape[1]}}};
        copy_code(&splitter, number, stage);
        for (int i = 0; i < map->length; i++)
            if (splitter.places[i] && splitter.makers[i] == number)
                add_output(&splitter, stage, splitter.places[i]);
        FOR_OUTPUTS(i, map)
        if (number == reducing + !varies_along_row(map, &map->operands[i]))
            add_output(&splitter, stage, i);
        stages->count += stage->map.output_count > 0;
    }
}
