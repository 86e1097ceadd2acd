#include "tests/backend/harness/programs.h"

#include <math.h>

enum { EXACT_BITS = 14 }; // leaves room in f32 for sums of them

static int keep(Draft *draft, int value, int whole_bits, int fraction_bits) {
    draft->whole_bits[value] = whole_bits;
    draft->fraction_bits[value] = fraction_bits;
    return draft->values[draft->count++] = value;
}

int draft_input(Draft *draft, OperandKind kind, DType dtype, const int64_t *strides) {
    Map *map = draft->map;
    int value = test_input(map, kind, dtype, strides);
    if (kind == OPERAND_INDEX) {
        value = test_code(map, CODE_BIT_AND, value, test_constant(map, BK_I64, 15), 0);
        value = test_code(map, CODE_CAST, value, draft->lane, 0);
    }
    map->code[value].lane = (uint8_t)draft->lane;
    return keep(draft, value, dtype_is_float(dtype) ? 2 : 4, 2);
}

int draft_pick(const Draft *draft) {
    return draft->values[random_int(random_int(0, 1) ? MAX(draft->count - 3, 0) : 0, draft->count - 1)];
}

static void add_instruction(Draft *draft) {
    static const Code codes[] = {CODE_NEG,    CODE_ABS,    CODE_SIGN, CODE_FLOOR, CODE_CEIL,    CODE_ROUND,
                                 CODE_TRUNC,  CODE_RELU,   CODE_ADD,  CODE_ADD,   CODE_ADD,     CODE_SUB,
                                 CODE_SUB,    CODE_MUL,    CODE_MUL,  CODE_MUL,   CODE_MAXIMUM, CODE_MINIMUM,
                                 CODE_EQ,     CODE_NE,     CODE_LT,   CODE_LE,    CODE_AND,     CODE_OR,
                                 CODE_SELECT, CODE_SELECT, CODE_CLIP, CODE_CAST,  CODE_CONSTANT};
    const Code code = codes[random_int(0, COUNT_OF(codes) - 1)];
    const int a = draft_pick(draft), b = draft_pick(draft), c = draft_pick(draft);
    const int *wholes = draft->whole_bits, *fractions = draft->fraction_bits;
    const int whole = code == CODE_MUL ? wholes[a] + wholes[b] : MAX(wholes[a], MAX(wholes[b], wholes[c])) + 1;
    const int fraction =
        code == CODE_MUL ? fractions[a] + fractions[b] : MAX(fractions[a], MAX(fractions[b], fractions[c]));
    if (code == CODE_CONSTANT) {
        keep(draft, test_constant(draft->map, draft->lane, (double)random_int(-4, 4) / 2), 2, 1);
    } else if (code == CODE_CAST) {
        const int value = test_code(draft->map, code, a, (int)random_int(1, DTYPE_LIMIT - 1), 0);
        draft->map->code[value].lane = (uint8_t)draft->lane;
        const DType dtype = draft->map->code[value].b;
        const bool wraps = dtype_kind(dtype) == BK_KIND_UNSIGNED; // a small negative number becomes a large one
        keep(draft, value, wraps ? 8 * dtype_size(dtype) : wholes[a], wraps ? 0 : fractions[a]);
    } else if (whole + fraction > EXACT_BITS) {
        keep(draft, test_code(draft->map, CODE_LT, a, b, 0), 1, 0);
    } else {
        keep(draft, test_code(draft->map, code, a, b, c), whole, fraction);
    }
}

void draft_instructions(Draft *draft, int count) {
    for (; count > 0 && draft->map->length < MAP_MAX_CODE; count--)
        add_instruction(draft);
}

// Of the inputs x, a residual, and three by channel.
static int simple_value(Map *map, DType dtype) {
    int value = 0;
    static const Code steps[] = {CODE_SUB, CODE_MUL, CODE_ADD, CODE_ADD};
    for (int i = 0; i < COUNT_OF(steps); i++)
        if (random_int(0, 1)) {
            const int term = i == 3 ? 1 : 2 + i;
            const bool swaps = i > 0 && random_int(0, 1);
            value = test_code(map, steps[i], swaps ? term : value, swaps ? value : term, 0);
        }
    const int zero = test_constant(map, dtype, 0);
    switch (random_int(0, 3)) {
    case 0:
        return test_code(map, CODE_RELU, value, 0, 0);
    case 1:
        return test_code(map, CODE_CLIP, value, zero, test_constant(map, dtype, 6));
    case 2: {
        const int positive = test_code(map, CODE_LT, zero, value, 0);
        return test_code(map, CODE_SELECT, positive, value, test_code(map, CODE_MUL, value, 3, 0));
    }
    default:
        return value;
    }
}

Map random_offer(const View *view, bool is_epilogue, bool is_simple) {
    Map map = test_offer(view);
    const DType dtype = view->dtype;
    Draft draft = {&map, dtype};
    for (int i = 0; i < 5; i++)
        draft_input(&draft, OPERAND_MEMORY, dtype, i < 2 ? NULL : INTS(0, 1));
    if (!is_simple) {
        draft.whole_bits[0] = 6; // an epilogue's input is a sum of products
        draft_input(&draft, OPERAND_MEMORY, BK_BOOL, INTS(1, 0));
        draft_input(&draft, OPERAND_SCALAR, BK_F64, NULL);
        draft_instructions(&draft, (int)random_int(1, 12));
    }
    const int result = is_simple ? simple_value(&map, dtype) : test_code(&map, CODE_ADD, 0, draft_pick(&draft), 0);
    test_output(&map, result, dtype, REDUCE_NONE, NULL);
    for (int64_t more = is_epilogue ? random_int(0, 3) : 0; more > 0; more--) {
        const Reduce reduce = (Reduce)random_int(REDUCE_NONE, REDUCE_VARIANCE);
        const int value =
            is_simple ? (random_int(0, 1) ? result : test_code(&map, CODE_MUL, result, 1, 0)) : draft_pick(&draft);
        test_output(&map, value, dtype, reduce, reduce ? INTS(0, 1) : NULL);
    }
    return map;
}

void fill_exactly(Trial *trial) {
    for (int arg = 0; arg < trial->arg_count; arg++) {
        const Buffer *buffer = &trial->buffers[arg];
        if (!buffer->dtype && trial->args[arg].real > 0.1)
            trial->args[arg].real = 0.75;
        for (int64_t i = 0; dtype_is_float(buffer->dtype) && !buffer->is_output && i < buffer->count; i++)
            store_float(buffer->values, buffer->dtype, buffer->first + i, (double)random_int(-12, 12) / 4);
    }
}

void note_map(const Map *map) {
    TAP_NOTE("shape %s", SHAPE_TEXT(map));
    for (int i = 0; i < map_operand_count(map); i++) {
        const Operand *operand = &map->operands[i];
        TAP_NOTE("%s %d: kind %d, %s, strides %s, value %d, reduce %d", i < map->input_count ? "input" : "output", i,
                 operand->kind, dtype_name(operand->dtype), LIST_TEXT(operand->strides, map->rank), operand->value,
                 operand->reduce);
    }
    for (int i = 0; i < map->length; i++) {
        const Instruction *step = &map->code[i];
        TAP_NOTE("%d = %s %s(%d, %d, %d) %g", i, dtype_name(step->lane), code_name(step->code), step->a, step->b,
                 step->c, step->constant);
    }
}
