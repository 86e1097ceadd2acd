// From a run's instructions to micros.
#include <math.h>

#include "backends/cpu/map/x86/conversions.h"
#include "backends/cpu/map/x86/elementary.h"

typedef struct {
    const Run *run;
    const Instruction *code;
    const Facts *facts;
    Micros *micros;
    Ref values[MAP_MAX_CODE], truths[MAP_MAX_CODE];
    Bytes looked_up[MAP_MAX_CODE];
    int readers[MAP_MAX_CODE];
} Lowering;

bool can_generate_store(DType lane, DType dtype) {
    const bool is_narrow = dtype == BK_BF16 || dtype == BK_F16 || dtype == BK_BOOL || is_byte(dtype);
    return lane == BK_F32 ? dtype == lane || is_narrow : lane == BK_F64 && dtype == lane;
}

bool can_generate(const Map *map, int position) {
    static const bool plain[CODE_COUNT] = {
        [CODE_NEG] = 1,   [CODE_ABS] = 1,  [CODE_SIGN] = 1,    [CODE_FLOOR] = 1,   [CODE_CEIL] = 1,   [CODE_ROUND] = 1,
        [CODE_TRUNC] = 1, [CODE_SQRT] = 1, [CODE_RSQRT] = 1,   [CODE_RELU] = 1,    [CODE_ADD] = 1,    [CODE_SUB] = 1,
        [CODE_MUL] = 1,   [CODE_DIV] = 1,  [CODE_MAXIMUM] = 1, [CODE_MINIMUM] = 1, [CODE_EQ] = 1,     [CODE_NE] = 1,
        [CODE_LT] = 1,    [CODE_LE] = 1,   [CODE_AND] = 1,     [CODE_OR] = 1,      [CODE_SELECT] = 1, [CODE_CLIP] = 1};
    const Instruction *instruction = &map->code[position];
    if (instruction->lane != BK_F32)
        return instruction->lane == BK_F64 && plain[instruction->code];
    if (instruction->code == CODE_LOAD) { // one that converts nothing needs no work
        const Operand *operand = &map->operands[instruction->a];
        return operand->kind == OPERAND_MEMORY && operand->dtype != BK_F32 && dtype_size(operand->dtype) <= 4;
    }
    if (instruction->code == CODE_CAST)
        return map->code[instruction->a].lane == BK_F32 && can_generate_store(BK_F32, instruction->b);
    return plain[instruction->code] || is_elementary(instruction->code);
}

static Ref value_of(Lowering *lowering, int position);

static bool is_member(const Lowering *lowering, int position, Code code) {
    return lowering->run->is_member[position] && lowering->code[position].code == code;
}

static bool is_exactly(const Lowering *lowering, int position, double number) {
    return lowering->code[position].code == CODE_CONSTANT && lowering->facts[position].low == number &&
           lowering->facts[position].is_number;
}

static bool is_positive_zero(const Lowering *lowering, int position) {
    return is_exactly(lowering, position, 0) && !signbit(lowering->code[position].constant);
}

// ---- Masks ----

// Gradients ask whether a clipped value is at most its lower bound, or at least its upper one. The value before the
// clip has the same answer.
static int unclipped(const Lowering *lowering, int position, int bound, bool is_upper) {
    const Instruction *clip = &lowering->code[position];
    if (is_member(lowering, position, CODE_RELU))
        return !is_upper && is_exactly(lowering, bound, 0) ? clip->a : position;
    if (!is_member(lowering, position, CODE_CLIP))
        return position;
    const double low = lowering->facts[clip->b].low, high = lowering->facts[clip->c].low;
    const bool has_room = is_exactly(lowering, clip->b, low) && is_exactly(lowering, clip->c, high) && low < high;
    return has_room && is_exactly(lowering, bound, is_upper ? high : low) ? clip->a : position;
}

static bool is_bf16_constant(const Lowering *lowering, int position) {
    const Facts *facts = &lowering->facts[position];
    return is_exactly(lowering, position, facts->low) && isfinite(facts->low) && facts->exact_in >> BK_BF16 & 1;
}

// The largest f32 that rounds to this bf16.
static float last_rounded_to(float half) {
    uint32_t bits;
    memcpy(&bits, &(float){half == 0 ? 0 : half}, sizeof bits);
    const uint32_t reach = 0x8000 - (bits >> 16 & 1); // ties go to the even one
    bits = half < 0 ? bits - reach : bits + reach;
    memcpy(&half, &bits, sizeof half);
    return half;
}

// The mask of `value <= bound`, or of `bound <= value`. A value that is rounded to bf16 for it is compared as it was
// before, with the last number that rounds to the bound.
static Ref is_at_bound(Lowering *lowering, int position, int bound, bool is_upper) {
    position = unclipped(lowering, position, bound, is_upper);
    const Instruction *cast = &lowering->code[position], *inner = &lowering->code[cast->a];
    Ref limit;
    if (is_member(lowering, position, CODE_CAST) && cast->b == BK_BF16 && cast->lane == BK_F32 &&
        is_bf16_constant(lowering, bound)) {
        const float sign = is_upper ? -1 : 1;
        const bool commutes = inner->code != CODE_CLIP || is_bf16_constant(lowering, is_upper ? inner->b : inner->c);
        position = commutes ? unclipped(lowering, cast->a, bound, is_upper) : cast->a;
        limit = real_constant(lowering->micros, sign * last_rounded_to(sign * (float)lowering->facts[bound].low));
    } else {
        limit = value_of(lowering, bound);
    }
    const Ref value = value_of(lowering, position);
    return compare(lowering->micros, is_upper ? limit : value, LESS_OR_EQUAL, is_upper ? value : limit);
}

// A mask of where the value is not 0.
static Ref truth_of(Lowering *lowering, int position) {
    static const uint8_t predicates[] = {[CODE_EQ] = EQUAL, [CODE_NE] = NOT_EQUAL, [CODE_LT] = LESS};
    Micros *micros = lowering->micros;
    const Instruction *instruction = &lowering->code[position];
    Ref *truth = &lowering->truths[position];
    if (*truth != NO_MICRO)
        return *truth;
    if (!lowering->run->is_member[position] || !gives_truth(instruction->code)) {
        const Ref value = value_of(lowering, position);
        return *truth = compare(micros, value, NOT_EQUAL, real_constant(micros, 0));
    }
    if (instruction->code == CODE_AND || instruction->code == CODE_OR) {
        const Ref a = truth_of(lowering, instruction->a), b = truth_of(lowering, instruction->b);
        return *truth = two(micros, instruction->code == CODE_AND ? MICRO_BOTH : MICRO_EITHER, a, b);
    }
    if (instruction->code == CODE_LE && lowering->code[instruction->a].code == CODE_CONSTANT)
        return *truth = is_at_bound(lowering, instruction->b, instruction->a, true);
    if (instruction->code == CODE_LE)
        return *truth = is_at_bound(lowering, instruction->a, instruction->b, false);
    const Ref a = value_of(lowering, instruction->a), b = value_of(lowering, instruction->b);
    return *truth = compare(micros, a, predicates[instruction->code], b);
}

static Ref one_where_true(Lowering *lowering, int position) {
    const Ref mask = truth_of(lowering, position);
    return two(lowering->micros, MICRO_KEEP, mask, real_constant(lowering->micros, 1));
}

static Ref lower_select(Lowering *lowering, const Instruction *select) {
    const bool drops = is_positive_zero(lowering, select->b);
    if (drops || is_positive_zero(lowering, select->c)) {
        const Ref value = value_of(lowering, drops ? select->c : select->b);
        return two(lowering->micros, drops ? MICRO_DROP : MICRO_KEEP, truth_of(lowering, select->a), value);
    }
    const Ref yes = value_of(lowering, select->b), no = value_of(lowering, select->c);
    return choose(lowering->micros, truth_of(lowering, select->a), yes, no);
}

// ---- Arithmetic ----

static bool is_lone_product(const Lowering *lowering, int position) {
    return is_member(lowering, position, CODE_MUL) && lowering->readers[position] == 1;
}

static Ref contract(Lowering *lowering, MicroCode code, int product, int term) {
    const Instruction *factors = &lowering->code[product];
    const Ref a = value_of(lowering, factors->a), b = value_of(lowering, factors->b);
    return three(lowering->micros, code, a, b, value_of(lowering, term));
}

// MICRO_MIN and MICRO_MAX give their second argument if either is NaN.
static Ref extreme(Lowering *lowering, MicroCode code, const Instruction *instruction, Ref a, Ref b) {
    Micros *micros = lowering->micros;
    if (lowering->facts[instruction->b].is_number)
        return two(micros, code, b, a);
    const Ref plain = two(micros, code, a, b);
    return lowering->facts[instruction->a].is_number ? plain
                                                     : choose(micros, compare(micros, a, UNORDERED, a), a, plain);
}

static Ref clip(Lowering *lowering, const Instruction *instruction, Ref value, Ref low, Ref high) {
    Micros *micros = lowering->micros;
    const Ref capped = two(micros, MICRO_MIN, high, value);
    if (has_ordered_bounds(lowering->facts, instruction))
        return two(micros, MICRO_MAX, low, capped);
    return choose(micros, compare(micros, value, LESS, low), low, capped);
}

static Ref sign(Micros *micros, Ref value) {
    const Ref zero = real_constant(micros, 0), plus = real_constant(micros, 1), minus = real_constant(micros, -1);
    const Ref at_most_zero = choose(micros, compare(micros, value, LESS, zero), minus, zero);
    return choose(micros, compare(micros, zero, LESS, value), plus, at_most_zero);
}

static Ref lower_plain(Lowering *lowering, const Instruction *instruction) {
    static const uint8_t manners[] = {
        [CODE_FLOOR] = DOWNWARD, [CODE_CEIL] = UPWARD, [CODE_ROUND] = TO_NEAREST, [CODE_TRUNC] = TOWARD_ZERO};
    Micros *micros = lowering->micros;
    const int code = instruction->code;
    const Ref a = value_of(lowering, instruction->a);
    const Ref b = (Ref)(code_arity(code) > 1 ? value_of(lowering, instruction->b) : NO_MICRO);
    switch (code) {
    case CODE_NEG:
        return two(micros, MICRO_XOR, real_constant(micros, -0.0), a);
    case CODE_ABS:
        return two(micros, MICRO_AND_NOT, real_constant(micros, -0.0), a);
    case CODE_SIGN:
        return sign(micros, a);
    case CODE_SQRT:
        return one(micros, MICRO_SQRT, a);
    case CODE_RSQRT: {
        const Ref root = one(micros, MICRO_SQRT, a);
        return two(micros, MICRO_DIV, real_constant(micros, 1), root);
    }
    case CODE_RELU:
        return two(micros, MICRO_MAX, real_constant(micros, 0), a);
    case CODE_ADD:
    case CODE_SUB:
    case CODE_MUL:
    case CODE_DIV:
        return two(micros, MICRO_ADD + (code - CODE_ADD), a, b);
    case CODE_MAXIMUM:
    case CODE_MINIMUM:
        return extreme(lowering, code == CODE_MAXIMUM ? MICRO_MAX : MICRO_MIN, instruction, a, b);
    case CODE_CLIP:
        return clip(lowering, instruction, a, b, value_of(lowering, instruction->c));
    default:
        return with_immediate(micros, MICRO_ROUND, a, manners[code]);
    }
}

// ---- Bytes ----

// Whether the value is clip(x, 0, high), within the range of u8.
static bool is_clip_from_zero(const Lowering *lowering, int position) {
    const Instruction *clip = &lowering->code[position];
    return is_member(lowering, position, CODE_CLIP) && is_exactly(lowering, clip->b, 0) &&
           has_ordered_bounds(lowering->facts, clip) && fits_integer_type(&lowering->facts[position], BK_U8);
}

static Ref below_upper_bound(Lowering *lowering, const Instruction *clip, int position) {
    const Ref value = value_of(lowering, position);
    return two(lowering->micros, MICRO_MIN, value_of(lowering, clip->c), value);
}

// NaN and -0 become 0.
static Ref cast_to_byte(Lowering *lowering, int position, DType dtype) {
    Micros *micros = lowering->micros;
    const Facts *facts = &lowering->facts[position];
    const Instruction *clip = &lowering->code[position];
    if (!facts->is_whole || !fits_integer_type(facts, dtype)) {
        const Ref integers = wrapping_integers(micros, value_of(lowering, position));
        return one(micros, MICRO_FROM_INT, low_bytes(micros, integers, dtype));
    }
    const Ref zero = real_constant(micros, 0);
    if (is_clip_from_zero(lowering, position))
        return two(micros, MICRO_MAX, below_upper_bound(lowering, clip, clip->a), zero);
    const Ref value = value_of(lowering, position);
    return two(micros, MICRO_KEEP, compare(micros, value, ORDERED_NOT_EQUAL, zero), value);
}

// Of clip(round(x) + zero point, 0, 255), or NO_MICRO. A NaN becomes a large negative number, which saturates to 0.
static Ref quantized_integers(Lowering *lowering, const Instruction *clip) {
    Micros *micros = lowering->micros;
    const Instruction *sum = &lowering->code[clip->a];
    if (!is_member(lowering, clip->a, CODE_ADD) || !is_exactly(lowering, clip->c, UINT8_MAX))
        return NO_MICRO;
    const bool rounds_first = is_member(lowering, sum->a, CODE_ROUND);
    const int rounded = rounds_first ? sum->a : sum->b, zero_point = rounds_first ? sum->b : sum->a;
    const Facts *facts = &lowering->facts[zero_point];
    if (!is_member(lowering, rounded, CODE_ROUND) || !facts->is_whole || !facts->is_number ||
        !fits_integer_type(facts, BK_U8))
        return NO_MICRO;
    const Ref steps = one(micros, MICRO_ROUND_TO_INT, below_upper_bound(lowering, clip, lowering->code[rounded].a));
    if (is_exactly(lowering, zero_point, facts->low))
        return two(micros, MICRO_INT_ADD, steps, bits_constant(micros, (uint32_t)facts->low));
    return two(micros, MICRO_INT_ADD, steps, one(micros, MICRO_TRUNC_TO_INT, value_of(lowering, zero_point)));
}

// Integers that saturate to the bytes that a store to u8 or i8 would write.
static Ref byte_integers(Lowering *lowering, int position) {
    Micros *micros = lowering->micros;
    const Facts *facts = &lowering->facts[position];
    const Instruction *clip = &lowering->code[position];
    if (is_clip_from_zero(lowering, position)) {
        const Ref quantized = quantized_integers(lowering, clip);
        if (quantized != NO_MICRO)
            return quantized;
        const bool rounds = is_member(lowering, clip->a, CODE_ROUND) && facts->is_whole;
        const Ref capped = below_upper_bound(lowering, clip, rounds ? lowering->code[clip->a].a : clip->a);
        return one(micros, rounds ? MICRO_ROUND_TO_INT : MICRO_TRUNC_TO_INT, capped);
    }
    if (!lies_within(facts, INT16_MIN, INT16_MAX))
        return low_bytes(micros, wrapping_integers(micros, value_of(lowering, position)), BK_U8);
    const bool rounds = is_member(lowering, position, CODE_ROUND);
    const Ref value = value_of(lowering, rounds ? lowering->code[position].a : position);
    const Ref integers = one(micros, rounds ? MICRO_ROUND_TO_INT : MICRO_TRUNC_TO_INT, value);
    return fits_integer_type(facts, BK_U8) ? integers : low_bytes(micros, integers, BK_U8);
}

// What a store of the value to u8 or i8 would write.
static Bytes bytes_of(Lowering *lowering, int position) {
    const Run *run = lowering->run;
    if (!run->tables[position])
        return saturated_bytes(lowering->micros, byte_integers(lowering, position));
    Bytes *bytes = &lowering->looked_up[position];
    if (bytes->groups[0] != NO_MICRO)
        return *bytes;
    const int key = (int)run->keys[position];
    const Bytes keys = lowering->code[key].code == CODE_LOAD ? load_bytes(lowering->micros, run->spans[key])
                                                             : bytes_of(lowering, lowering->code[key].a);
    return *bytes = look_up_bytes(lowering->micros, run->tables[position], keys);
}

// ---- Values and sinks ----

static Ref lower_cast(Lowering *lowering, int position, DType dtype) {
    if (dtype == BK_BOOL)
        return one_where_true(lowering, position);
    if (is_byte(dtype) && lowering->run->tables[position])
        return unpack_bytes(lowering->micros, bytes_of(lowering, position), dtype);
    if (is_byte(dtype))
        return cast_to_byte(lowering, position, dtype);
    const Ref value = value_of(lowering, position);
    return (Ref)(dtype == BK_F32 ? value : round_to_half(lowering->micros, value, dtype));
}

// Whether the value goes only into products, as it is or through an activation.
static bool is_only_a_factor(const Lowering *lowering, int position) {
    const Map *map = lowering->run->map;
    if (!lowering->run->access->feeds_products || lowering->run->lane != BK_F32)
        return false;
    const int output = map->operands[map->input_count].value;
    const Instruction *last = &map->code[output];
    const bool is_activated = (last->code == CODE_RELU || last->code == CODE_CLIP) && last->a == position;
    return output == position || (is_activated && lowering->readers[position] == 1);
}

static Ref lower_member(Lowering *lowering, int position) {
    const Run *run = lowering->run;
    const Instruction *instruction = &lowering->code[position];
    const int code = instruction->code;
    if (code == CODE_LOAD)
        return load_as_real(lowering->micros, run->spans[position], LEVEL_ELEMENT,
                            run->map->operands[instruction->a].dtype);
    if (code == CODE_CAST && instruction->b == BK_BF16 && is_only_a_factor(lowering, position))
        return round_factor_to_bf16(lowering->micros, value_of(lowering, instruction->a));
    if (code == CODE_CAST)
        return lower_cast(lowering, instruction->a, instruction->b);
    if (is_elementary(code))
        return lower_elementary(lowering->micros, code, value_of(lowering, instruction->a),
                                lowering->facts[position].is_coarse && !run->fills_table);
    if (gives_truth(code))
        return one_where_true(lowering, position);
    if (code == CODE_SELECT)
        return lower_select(lowering, instruction);
    if ((code == CODE_ADD || code == CODE_SUB) && is_lone_product(lowering, instruction->a))
        return contract(lowering, code == CODE_ADD ? MICRO_MUL_ADD : MICRO_MUL_SUB, instruction->a, instruction->b);
    if ((code == CODE_ADD || code == CODE_SUB) && is_lone_product(lowering, instruction->b))
        return contract(lowering, code == CODE_ADD ? MICRO_MUL_ADD : MICRO_NEG_MUL_ADD, instruction->b, instruction->a);
    return lower_plain(lowering, instruction);
}

static Ref value_of(Lowering *lowering, int position) {
    const Run *run = lowering->run;
    Ref *value = &lowering->values[position];
    if (*value != NO_MICRO)
        return *value;
    if (run->is_member[position])
        return *value = lower_member(lowering, position);
    if (lowering->code[position].code == CODE_CONSTANT)
        return *value = real_constant(lowering->micros, lowering->code[position].constant);
    return *value = load_as_real(lowering->micros, run->spans[position], run->levels[position], run->lane);
}

static void lower_subtotal(Lowering *lowering, const Sink *sink) {
    Micros *micros = lowering->micros;
    const bool contracts = is_lone_product(lowering, sink->value);
    const Instruction *factors = &lowering->code[sink->value];
    const Ref a = value_of(lowering, contracts ? factors->a : sink->value);
    const Ref b = (Ref)(contracts ? value_of(lowering, factors->b) : NO_MICRO);
    const Ref total =
        micro_add(micros, micro_access(micros, MICRO_TOTAL, sink->span, LEVEL_COLUMN, dtype_size(sink->dtype)));
    if (contracts)
        three(micros, MICRO_MUL_ADD, a, b, total);
    else
        two(micros, MICRO_ADD, a, total);
}

static Stores store_bytes(Lowering *lowering, const Sink *sink) {
    Micros *micros = lowering->micros;
    if (sink->dtype != BK_BOOL)
        return store_packed_bytes(micros, sink->span, bytes_of(lowering, sink->value));
    const Ref mask = truth_of(lowering, sink->value);
    return store_packed_bytes(micros, sink->span,
                              saturated_bytes(micros, two(micros, MICRO_KEEP, mask, bits_constant(micros, 1))));
}

static Stores lower_stores(Lowering *lowering, const Sink *sink) {
    Micros *micros = lowering->micros;
    if (dtype_size(sink->dtype) == 1)
        return store_bytes(lowering, sink);
    const Ref value = value_of(lowering, sink->value);
    if (sink->dtype == lowering->run->lane)
        return store_reals(micros, sink->span, value);
    return store_halves(micros, sink->span, value, sink->dtype, lowering->facts[sink->value].exact_in >> BK_BF16 & 1);
}

void lower(const Run *run, Micros *micros) {
    const Instruction *code = run->map->code;
    Lowering lowering = {run, code, run->facts, micros};
    memset(lowering.values, NO_MICRO, sizeof lowering.values);
    memset(lowering.looked_up, NO_MICRO, sizeof lowering.looked_up);
    memset(lowering.truths, NO_MICRO, sizeof lowering.truths);
    for (int i = 0; i < run->map->length; i++) {
        const int arguments[] = {code[i].a, code[i].b, code[i].c};
        for (int number = 0; run->is_member[i] && number < code_arity(code[i].code); number++)
            lowering.readers[arguments[number]]++;
    }
    for (int i = 0; i < run->sink_count; i++)
        lowering.readers[run->sinks[i].value]++;

    if (run->fills_table) {
        const int key = (int)run->keys[run->sinks->value];
        const DType dtype = code[key].code == CODE_LOAD ? run->map->operands[code[key].a].dtype : code[key].b;
        lowering.values[key] = load_as_real(micros, run->spans[key], LEVEL_ELEMENT, dtype);
    }

    Stores stores[COUNT_OF(run->sinks)];
    for (int i = 0; i < run->sink_count; i++) {
        stores[i].count = 0;
        if (run->sinks[i].sums)
            lower_subtotal(&lowering, &run->sinks[i]);
        else
            stores[i] = lower_stores(&lowering, &run->sinks[i]);
    }
    for (int i = 0; i < run->sink_count; i++)
        for (int store = 0; store < stores[i].count; store++)
            micro_add_one(micros, stores[i].items[store]);
}
