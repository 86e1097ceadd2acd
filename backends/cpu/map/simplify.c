// Rewrites a map's instructions to do less work.
#include <math.h>

#include "backends/cpu/map/compiler.h"

static void bypass(Map *map, int position, uint16_t replacement) {
    for (int i = position + 1; i < map->length; i++)
        for (int number = 0; number < code_arity(map->code[i].code); number++)
            if (*argument(&map->code[i], number) == position)
                *argument(&map->code[i], number) = replacement;
    FOR_OUTPUTS(i, map) {
        if (map->operands[i].value == position)
            map->operands[i].value = replacement;
    }
}

static bool is_cast_within_lane(const Map *map, const Instruction *cast) {
    return cast->code == CODE_CAST && map->code[cast->a].lane == cast->lane;
}

static void drop_idle_casts(Map *map, const Facts *facts) {
    for (int i = 0; i < map->length; i++) {
        const Instruction *cast = &map->code[i];
        if (is_cast_within_lane(map, cast) && (cast->b == cast->lane || facts[cast->a].exact_in >> cast->b & 1))
            bypass(map, i, cast->a);
    }
}

// Whether rounding the result to `dtype` makes it idle to round this argument too. Integers wrap, which keeps no order.
static bool passes_rounding_on(const Instruction *reader, int number, DType dtype, const Facts *facts) {
    const int code = reader->code;
    if (code == CODE_SELECT)
        return number > 0;
    return dtype_is_float(dtype) && reader->lane != BK_I64 &&
           (code == CODE_RELU || code == CODE_MAXIMUM || code == CODE_MINIMUM || code == CODE_NEG || code == CODE_ABS ||
            (code == CODE_CLIP && has_ordered_bounds(facts, reader)));
}

// Rounding to bf16 keeps the sign of all but the least subnormal numbers.
static bool tests_sign(const Instruction *reader, int number, const Facts *facts) {
    return (reader->code == CODE_LT || reader->code == CODE_LE) &&
           lies_within(&facts[number ? reader->a : reader->b], 0, 0);
}

// Drops each cast that all readers repeat. In an offer, so does the test of a sign that a ReLU's gradient makes.
static void drop_early_casts(Map *map, bool is_offer, const Facts *facts) {
    enum { AS_IT_IS = 1 };                // the bit of no type
    uint32_t read_as[MAP_MAX_CODE] = {0}; // a bit for each type that a reader rounds the value to
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        read_as[output->value] |= output->reduce ? AS_IT_IS : 1U << output->dtype;
    }
    for (int i = map->length - 1; i >= 0; i--) {
        Instruction *reader = &map->code[i];
        if (!read_as[i] && reader->code != CODE_CHECK)
            continue;
        const DType only = __builtin_popcount(read_as[i]) == 1 ? __builtin_ctz(read_as[i]) : 0;
        for (int number = 0; number < code_arity(reader->code); number++) {
            const bool passes = passes_rounding_on(reader, number, only, facts);
            const DType own = reader->code == CODE_CAST                       ? reader->b
                              : is_offer && tests_sign(reader, number, facts) ? BK_BF16
                                                                              : 0;
            read_as[*argument(reader, number)] |= 1U << (passes ? only : own);
        }
        if (is_cast_within_lane(map, reader) && only == reader->b && dtype_size(only) <= 2)
            bypass(map, i, reader->a);
    }
}

// A value that is both stored as a half and read as one is rounded only once.
static void store_casts(Map *map) {
    bool is_read[MAP_MAX_CODE] = {0};
    FOR_OUTPUTS(i, map) is_read[map->operands[i].value] = true;
    for (int i = map->length - 1; i >= 0; i--) {
        Instruction *reader = &map->code[i];
        for (int number = 0; is_read[i] && number < code_arity(reader->code); number++)
            is_read[*argument(reader, number)] = true;
        if (!is_read[i] || !is_cast_within_lane(map, reader) || reader->b != BK_BF16)
            continue;
        FOR_OUTPUTS(j, map) {
            Operand *output = &map->operands[j];
            if (output->value == reader->a && output->dtype == BK_BF16 && !output->reduce)
                output->value = (int16_t)i;
        }
    }
}

static void insert(Map *map, int position, Instruction instruction) {
    for (int i = map->length++; i > position; i--) {
        map->code[i] = map->code[i - 1];
        for (int number = 0; number < code_arity(map->code[i].code); number++)
            *argument(&map->code[i], number) += *argument(&map->code[i], number) >= position;
    }
    FOR_OUTPUTS(i, map) map->operands[i].value += map->operands[i].value >= position;
    map->code[position] = instruction;
}

// A subnormal number has no reciprocal, so a divisor that may be one needs leave to count as 0.
static void multiply_by_reciprocals(Map *map, const Program *program, const Facts *facts) {
    const AccessPattern *access = &program->access;
    uint8_t levels[MAP_MAX_CODE];
    find_levels(map, access, levels);
    int8_t keys[MAP_MAX_CODE]; // a table may as well be exact
    find_keys(map, program, keys);
    for (int i = map->length - 1; i >= 0 && map->length + 2 <= MAP_MAX_CODE; i--) {
        const Instruction division = map->code[i];
        if (division.code != CODE_DIV || !facts[i].is_coarse || levels[division.b] == levels[i] || keys[i] != NO_KEY)
            continue;
        const Facts *divisor = &facts[division.b];
        const double size = divisor->low == divisor->high ? fabs(divisor->low) : 0;
        if (!access->flushes_subnormals && !isnormal((float)size))
            continue;
        insert(map, i, (Instruction){CODE_CONSTANT, BK_F32, .constant = 1});
        insert(map, i + 1, (Instruction){CODE_DIV, BK_F32, (uint16_t)i, division.b});
        map->code[i + 2] = (Instruction){CODE_MUL, BK_F32, division.a, (uint16_t)(i + 1)};
    }
}

void simplify(Map *map, const Program *program, Facts *facts) {
    find_facts(map, program->access.first_came_from, facts);
    drop_idle_casts(map, facts);
    drop_early_casts(map, program->access.in_tiles, facts);
    store_casts(map);
    find_facts(map, program->access.first_came_from, facts);
    if (!program->access.generate)
        return;
    multiply_by_reciprocals(map, program, facts);
    find_facts(map, program->access.first_came_from, facts);
}
