#include <math.h>

#include "backends/cpu/map/micro.h"

// The immediates of x86's compare and round instructions.
enum { EQUAL = 0x00, UNORDERED = 0x03, NOT_EQUAL = 0x04, LESS = 0x11, LESS_OR_EQUAL = 0x12 };
enum { TO_NEAREST = 8, DOWNWARD, UPWARD, TOWARD_ZERO };

typedef enum { ZERO, ONE, MINUS_ONE, SIGN_BIT, CONSTANT_COUNT } Constant;

typedef struct {
    const Run *run;
    Micros *micros;
    int16_t values[MAP_MAX_CODE], truths[MAP_MAX_CODE], constants[CONSTANT_COUNT];
    int readers[MAP_MAX_CODE];
} Lowering;

bool can_generate(int code) {
    static const bool plain[CODE_COUNT] = {
        [CODE_NEG] = 1,   [CODE_ABS] = 1,  [CODE_SIGN] = 1,    [CODE_FLOOR] = 1,   [CODE_CEIL] = 1,   [CODE_ROUND] = 1,
        [CODE_TRUNC] = 1, [CODE_SQRT] = 1, [CODE_RSQRT] = 1,   [CODE_RELU] = 1,    [CODE_ADD] = 1,    [CODE_SUB] = 1,
        [CODE_MUL] = 1,   [CODE_DIV] = 1,  [CODE_MAXIMUM] = 1, [CODE_MINIMUM] = 1, [CODE_EQ] = 1,     [CODE_NE] = 1,
        [CODE_LT] = 1,    [CODE_LE] = 1,   [CODE_AND] = 1,     [CODE_OR] = 1,      [CODE_SELECT] = 1, [CODE_CLIP] = 1};
    return plain[code];
}

static int16_t push(Lowering *lowering, Micro micro) {
    lowering->micros->items[lowering->micros->count] = micro;
    return (int16_t)lowering->micros->count++;
}

static int16_t three(Lowering *lowering, MicroCode code, int16_t a, int16_t b, int16_t c) {
    return push(lowering, (Micro){.code = code, .a = a, .b = b, .c = c});
}

static int16_t two(Lowering *lowering, MicroCode code, int16_t a, int16_t b) {
    return three(lowering, code, a, b, NO_MICRO);
}

static int16_t with_immediate(Lowering *lowering, MicroCode code, int immediate, int16_t a, int16_t b) {
    return push(lowering, (Micro){.code = code, .immediate = (uint8_t)immediate, .a = a, .b = b, .c = NO_MICRO});
}

static int16_t compare(Lowering *lowering, int16_t a, int predicate, int16_t b) {
    return with_immediate(lowering, MICRO_COMPARE, predicate, a, b);
}

static int16_t choose(Lowering *lowering, int16_t mask, int16_t yes, int16_t no) {
    return three(lowering, MICRO_BLEND, no, yes, mask);
}

static Micro access(MicroCode code, uint16_t span, Level level, int16_t stored) {
    return (Micro){.code = code, .level = level, .a = stored, .b = NO_MICRO, .c = NO_MICRO, .span = span};
}

static int16_t constant(Lowering *lowering, Constant which) {
    static const float singles[CONSTANT_COUNT] = {0, 1, -1, -0.0F};
    static const double doubles[CONSTANT_COUNT] = {0, 1, -1, -0.0};
    if (lowering->constants[which] == NO_MICRO) {
        Micro micro = access(MICRO_CONSTANT, 0, LEVEL_UNIFORM, NO_MICRO);
        micro.address = lowering->run->lane == BK_F32 ? (const void *)&singles[which] : &doubles[which];
        lowering->constants[which] = push(lowering, micro);
    }
    return lowering->constants[which];
}

static int16_t value_of(Lowering *lowering, int position);

static bool gives_truth(int code) { return code >= CODE_EQ && code <= CODE_OR; }

static bool is_number(const Instruction *instruction) {
    return instruction->code == CODE_CONSTANT && instruction->constant == instruction->constant;
}

static bool is_exactly(const Instruction *instruction, double number) {
    return instruction->code == CODE_CONSTANT && instruction->constant == number;
}

static bool is_positive_zero(const Instruction *instruction) {
    return is_exactly(instruction, 0) && !signbit(instruction->constant);
}

// Gradients ask whether a clipped value is at most its lower bound, or at least its upper one. The value before the
// clip has the same answer.
static int unclipped(const Lowering *lowering, int position, int bound, bool is_upper) {
    const Instruction *code = lowering->run->code, *clip = &code[position];
    if (!lowering->run->is_member[position])
        return position;
    if (clip->code == CODE_RELU)
        return !is_upper && is_exactly(&code[bound], 0) ? clip->a : position;
    const bool has_room = clip->code == CODE_CLIP && is_number(&code[clip->b]) && is_number(&code[clip->c]) &&
                          (float)code[clip->b].constant < (float)code[clip->c].constant;
    return has_room && is_exactly(&code[bound], code[is_upper ? clip->c : clip->b].constant) ? clip->a : position;
}

// A mask of where the value is not 0.
static int16_t truth_of(Lowering *lowering, int position) {
    static const uint8_t predicates[] = {
        [CODE_EQ] = EQUAL, [CODE_NE] = NOT_EQUAL, [CODE_LT] = LESS, [CODE_LE] = LESS_OR_EQUAL};
    const Instruction *instruction = &lowering->run->code[position];
    int16_t *truth = &lowering->truths[position];
    if (*truth != NO_MICRO)
        return *truth;
    if (!lowering->run->is_member[position] || !gives_truth(instruction->code)) {
        const int16_t value = value_of(lowering, position);
        return *truth = compare(lowering, value, NOT_EQUAL, constant(lowering, ZERO));
    }
    if (instruction->code == CODE_AND || instruction->code == CODE_OR) {
        const int16_t a = truth_of(lowering, instruction->a), b = truth_of(lowering, instruction->b);
        return *truth = two(lowering, instruction->code == CODE_AND ? MICRO_BOTH : MICRO_EITHER, a, b);
    }
    const bool may_unclip = instruction->code == CODE_LE;
    const int16_t a =
        value_of(lowering, may_unclip ? unclipped(lowering, instruction->a, instruction->b, false) : instruction->a);
    const int16_t b =
        value_of(lowering, may_unclip ? unclipped(lowering, instruction->b, instruction->a, true) : instruction->b);
    return *truth = compare(lowering, a, predicates[instruction->code], b);
}

static bool is_lone_product(const Lowering *lowering, int position) {
    const Run *run = lowering->run;
    return run->is_member[position] && run->code[position].code == CODE_MUL && lowering->readers[position] == 1;
}

static int16_t contract(Lowering *lowering, MicroCode code, int product, int term) {
    const Instruction *factors = &lowering->run->code[product];
    const int16_t a = value_of(lowering, factors->a), b = value_of(lowering, factors->b);
    return three(lowering, code, a, b, value_of(lowering, term));
}

// MICRO_MIN and MICRO_MAX give their second argument if either is NaN.
static int16_t extreme(Lowering *lowering, MicroCode code, const Instruction *instruction, int16_t a, int16_t b) {
    if (is_number(&lowering->run->code[instruction->b]))
        return two(lowering, code, b, a);
    const int16_t plain = two(lowering, code, a, b);
    return is_number(&lowering->run->code[instruction->a])
               ? plain
               : choose(lowering, compare(lowering, a, UNORDERED, a), a, plain);
}

static int16_t clip(Lowering *lowering, const Instruction *instruction, int16_t value, int16_t low, int16_t high) {
    const Instruction *code = lowering->run->code;
    const int16_t capped = two(lowering, MICRO_MIN, high, value);
    if (is_number(&code[instruction->b]) && is_number(&code[instruction->c]) &&
        code[instruction->b].constant <= code[instruction->c].constant)
        return two(lowering, MICRO_MAX, low, capped);
    return choose(lowering, compare(lowering, value, LESS, low), low, capped);
}

static int16_t sign(Lowering *lowering, int16_t value) {
    const int16_t zero = constant(lowering, ZERO), one = constant(lowering, ONE);
    const int16_t minus_one = constant(lowering, MINUS_ONE);
    const int16_t at_most_zero = choose(lowering, compare(lowering, value, LESS, zero), minus_one, zero);
    return choose(lowering, compare(lowering, zero, LESS, value), one, at_most_zero);
}

static int16_t lower_plain(Lowering *lowering, const Instruction *instruction) {
    static const uint8_t manners[] = {
        [CODE_FLOOR] = DOWNWARD, [CODE_CEIL] = UPWARD, [CODE_ROUND] = TO_NEAREST, [CODE_TRUNC] = TOWARD_ZERO};
    const int code = instruction->code;
    const int16_t a = value_of(lowering, instruction->a);
    const int16_t b = code_arity(code) > 1 ? value_of(lowering, instruction->b) : NO_MICRO;
    switch (code) {
    case CODE_NEG:
        return two(lowering, MICRO_XOR, constant(lowering, SIGN_BIT), a);
    case CODE_ABS:
        return two(lowering, MICRO_AND_NOT, constant(lowering, SIGN_BIT), a);
    case CODE_SIGN:
        return sign(lowering, a);
    case CODE_SQRT:
        return two(lowering, MICRO_SQRT, a, NO_MICRO);
    case CODE_RSQRT: {
        const int16_t root = two(lowering, MICRO_SQRT, a, NO_MICRO);
        return two(lowering, MICRO_DIV, constant(lowering, ONE), root);
    }
    case CODE_RELU:
        return two(lowering, MICRO_MAX, constant(lowering, ZERO), a);
    case CODE_ADD:
    case CODE_SUB:
    case CODE_MUL:
    case CODE_DIV:
        return two(lowering, MICRO_ADD + (code - CODE_ADD), a, b);
    case CODE_MAXIMUM:
    case CODE_MINIMUM:
        return extreme(lowering, code == CODE_MAXIMUM ? MICRO_MAX : MICRO_MIN, instruction, a, b);
    case CODE_CLIP:
        return clip(lowering, instruction, a, b, value_of(lowering, instruction->c));
    default:
        return with_immediate(lowering, MICRO_ROUND, manners[code], a, NO_MICRO);
    }
}

static int16_t lower_member(Lowering *lowering, int position) {
    const Instruction *instruction = &lowering->run->code[position];
    const int code = instruction->code;
    if (gives_truth(code)) {
        const int16_t mask = truth_of(lowering, position);
        return two(lowering, MICRO_KEEP, mask, constant(lowering, ONE));
    }
    const bool drops = code == CODE_SELECT && is_positive_zero(&lowering->run->code[instruction->b]);
    if (drops || (code == CODE_SELECT && is_positive_zero(&lowering->run->code[instruction->c]))) {
        const int16_t mask = truth_of(lowering, instruction->a);
        return two(lowering, drops ? MICRO_DROP : MICRO_KEEP, mask,
                   value_of(lowering, drops ? instruction->c : instruction->b));
    }
    if (code == CODE_SELECT) {
        const int16_t yes = value_of(lowering, instruction->b), no = value_of(lowering, instruction->c);
        return choose(lowering, truth_of(lowering, instruction->a), yes, no);
    }
    if ((code == CODE_ADD || code == CODE_SUB) && is_lone_product(lowering, instruction->a))
        return contract(lowering, code == CODE_ADD ? MICRO_MUL_ADD : MICRO_MUL_SUB, instruction->a, instruction->b);
    if ((code == CODE_ADD || code == CODE_SUB) && is_lone_product(lowering, instruction->b))
        return contract(lowering, code == CODE_ADD ? MICRO_MUL_ADD : MICRO_NEG_MUL_ADD, instruction->b, instruction->a);
    return lower_plain(lowering, instruction);
}

static int16_t value_of(Lowering *lowering, int position) {
    const Run *run = lowering->run;
    if (lowering->values[position] == NO_MICRO)
        lowering->values[position] =
            run->is_member[position]
                ? lower_member(lowering, position)
                : push(lowering, access(MICRO_LOAD, run->spans[position], run->levels[position], NO_MICRO));
    return lowering->values[position];
}

static void lower_subtotal(Lowering *lowering, const Sink *sink) {
    const bool contracts = is_lone_product(lowering, sink->value);
    const Instruction *factors = &lowering->run->code[sink->value];
    const int16_t a = value_of(lowering, contracts ? factors->a : sink->value);
    const int16_t b = contracts ? value_of(lowering, factors->b) : NO_MICRO;
    Micro load = access(MICRO_LOAD, sink->span, LEVEL_COLUMN, NO_MICRO), store = load;
    load.padded = store.padded = true;
    const int16_t before = push(lowering, load);
    store.code = MICRO_STORE;
    store.a = contracts ? three(lowering, MICRO_MUL_ADD, a, b, before) : two(lowering, MICRO_ADD, a, before);
    push(lowering, store);
}

void lower(const Run *run, Micros *micros) {
    Lowering lowering = {.run = run, .micros = micros};
    memset(lowering.values, NO_MICRO, sizeof lowering.values);
    memset(lowering.truths, NO_MICRO, sizeof lowering.truths);
    memset(lowering.constants, NO_MICRO, sizeof lowering.constants);
    micros->count = 0;
    for (int i = 0; i < MAP_MAX_CODE; i++) {
        const int arguments[] = {run->code[i].a, run->code[i].b, run->code[i].c};
        for (int number = 0; run->is_member[i] && number < code_arity(run->code[i].code); number++)
            lowering.readers[arguments[number]]++;
    }
    const Sink *sinks_end = run->sinks + run->sink_count;
    for (const Sink *sink = run->sinks; sink < sinks_end; sink++)
        lowering.readers[sink->value]++;
    for (const Sink *sink = run->sinks; sink < sinks_end; sink++) {
        if (sink->sums)
            lower_subtotal(&lowering, sink);
        else
            value_of(&lowering, sink->value);
    }
    for (const Sink *sink = run->sinks; sink < sinks_end; sink++)
        if (!sink->sums)
            push(&lowering, access(MICRO_STORE, sink->span, LEVEL_ELEMENT, lowering.values[sink->value]));
}
