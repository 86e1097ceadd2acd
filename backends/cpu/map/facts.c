#include "backends/cpu/map/facts.h"

#include <math.h>

#include "base/object.h"

static const Facts unknown = {-INFINITY, INFINITY};
static const Facts truth = {0, 1, true, true, UINT32_MAX};

static Facts of_type(DType dtype) {
    if (dtype == BK_BOOL)
        return truth;
    Facts facts = unknown;
    facts.is_whole = facts.is_number = !dtype_is_float(dtype);
    if (dtype_size(dtype) > 2) // the lane may round it
        return facts;
    facts.exact_in = 1U << dtype;
    if (!dtype_is_float(dtype)) {
        facts.low = (double)dtype_lowest(dtype);
        facts.high = (double)dtype_highest(dtype);
    }
    return facts;
}

static Facts of_constant(double value) {
    if (isnan(value))
        return unknown;
    Facts facts = {value, value, value == rint(value), true};
    FOR_DTYPES (dtype) {
        Arg element;
        store_float(&element, dtype, 0, value);
        const double back = load_float(&element, dtype, 0);
        facts.exact_in |= (uint32_t)(back == value && !signbit(back) == !signbit(value)) << dtype;
    }
    return facts;
}

static Facts either(Facts a, Facts b) {
    return (Facts){MIN(a.low, b.low), MAX(a.high, b.high), a.is_whole && b.is_whole, a.is_number && b.is_number,
                   a.exact_in & b.exact_in};
}

static Facts of_extreme(Facts a, Facts b, bool largest) {
    Facts facts = either(a, b);
    if (largest)
        facts.low = MAX(a.low, b.low);
    else
        facts.high = MIN(a.high, b.high);
    return facts;
}

static Facts of_clip(Facts value, Facts low, Facts high) {
    const Facts bounds = either(low, high);
    Facts facts = either(value, bounds);
    if (bounds.is_number) {
        facts.low = bounds.low;
        facts.high = bounds.high;
    }
    return facts;
}

// Only sums of small whole numbers have exact bounds in every lane.
static Facts of_sum(Facts a, Facts b, bool subtracts) {
    const Facts both = either(a, b);
    Facts facts = unknown;
    facts.is_whole = both.is_whole;
    if (both.is_whole && lies_within(&both, -0x1p23, 0x1p23)) {
        facts.low = subtracts ? a.low - b.high : a.low + b.low;
        facts.high = subtracts ? a.high - b.low : a.high + b.high;
        facts.is_number = both.is_number;
    }
    return facts;
}

static Facts of_instruction(const Map *map, const Instruction *instruction, const Facts *facts) {
    const int arity = code_arity(instruction->code);
    const Facts a = arity > 0 ? facts[instruction->a] : unknown, b = arity > 1 ? facts[instruction->b] : unknown,
                c = arity > 2 ? facts[instruction->c] : unknown;
    switch (instruction->code) {
    case CODE_LOAD:
        return of_type(map->operands[instruction->a].dtype);
    case CODE_CONSTANT:
        return of_constant(instruction->lane == BK_F32 ? (float)instruction->constant : instruction->constant);
    case CODE_CAST:
        return of_type(instruction->b);
    case CODE_FLOOR:
    case CODE_CEIL:
    case CODE_ROUND:
    case CODE_TRUNC:
        return (Facts){floor(a.low), ceil(a.high), true, a.is_number};
    case CODE_RELU:
        return of_extreme(a, of_constant(0), true);
    case CODE_MAXIMUM:
    case CODE_MINIMUM:
        return of_extreme(a, b, instruction->code == CODE_MAXIMUM);
    case CODE_ADD:
    case CODE_SUB:
        return of_sum(a, b, instruction->code == CODE_SUB);
    case CODE_SELECT:
        return either(b, c);
    case CODE_CLIP:
        return of_clip(a, b, c);
    default:
        return gives_truth(instruction->code) ? truth : unknown;
    }
}

// ---- How exact each value must be ----

// A value has a bit for what each of its readers needs.
enum { NEEDS_ALL_BITS = 1, NEEDS_8_BITS = 2, NEEDS_WHOLE_PART = 4 };

static int need_of_conversion(const Facts *value, DType dtype) {
    if (dtype == BK_BF16)
        return NEEDS_8_BITS;
    return is_byte(dtype) && fits_integer_type(value, dtype) ? NEEDS_WHOLE_PART : NEEDS_ALL_BITS;
}

// A relative error passes through products and choices at its size. A sum may cancel, and so enlarge it.
static int need_of_argument(const Instruction *reader, int number, int need, const Facts *facts) {
    const int code = reader->code;
    if (code == CODE_CAST)
        return need_of_conversion(&facts[reader->a], reader->b);
    if (code == CODE_RELU || code == CODE_MAXIMUM || code == CODE_MINIMUM || (code == CODE_SELECT && number > 0) ||
        (code == CODE_CLIP && has_ordered_bounds(facts, reader)))
        return need;
    if (need == NEEDS_8_BITS)
        return code == CODE_MUL || code == CODE_DIV || code == CODE_NEG || code == CODE_ABS ? need : NEEDS_ALL_BITS;
    if (need == NEEDS_WHOLE_PART && code == CODE_ADD && lies_within(&facts[number ? reader->a : reader->b], -256, 256))
        return need; // a zero point
    return need == NEEDS_WHOLE_PART && code == CODE_ROUND ? NEEDS_8_BITS : NEEDS_ALL_BITS;
}

static void find_coarse_values(const Map *map, Facts *facts) {
    uint8_t needs[MAP_MAX_CODE] = {0};
    FOR_OUTPUTS(i, map) {
        const Operand *output = &map->operands[i];
        needs[output->value] |=
            output->reduce ? NEEDS_ALL_BITS : need_of_conversion(&facts[output->value], output->dtype);
    }
    for (int i = map->length - 1; i >= 0; i--) {
        const Instruction *instruction = &map->code[i];
        const int arguments[] = {instruction->a, instruction->b, instruction->c};
        facts[i].is_coarse = needs[i] == NEEDS_8_BITS && instruction->lane == BK_F32;
        for (int number = 0; needs[i] && number < code_arity(instruction->code); number++)
            needs[arguments[number]] |= need_of_argument(instruction, number, needs[i], facts);
    }
}

void find_facts(const Map *map, DType first_came_from, Facts *facts) {
    for (int i = 0; i < map->length; i++) {
        facts[i] = map->code[i].lane == BK_I64 ? unknown : of_instruction(map, &map->code[i], facts);
        if (first_came_from && map->code[i].code == CODE_LOAD && map->code[i].a == 0)
            facts[i].exact_in |= 1U << first_came_from;
    }
    find_coarse_values(map, facts);
}
