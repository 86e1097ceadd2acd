#include "backends/cpu/map/simple.h"

#include <math.h>

typedef struct {
    const Map *offer;
    const AccessPattern *access;
    bool is_epilogue;
    DType dtype, stored; // the lane, and the type of output 0
    uint8_t levels[MAP_MAX_CODE];
    int terms[TERM_COUNT]; // values in the form's `terms`
    SimpleForm *form;
    bool out_of_room;
} Search;

static int append(Search *search, Instruction instruction) {
    Map *terms = &search->form->terms;
    if (terms->length == MAP_MAX_CODE) {
        search->out_of_room = true;
        return 0;
    }
    instruction.lane = (uint8_t)search->dtype;
    terms->code[terms->length] = instruction;
    return terms->length++;
}

static int apply(Search *search, Code code, int a, int b) {
    return append(search, (Instruction){.code = code, .a = (uint16_t)a, .b = (uint16_t)b});
}

static int constant(Search *search, double value) {
    return append(search, (Instruction){.code = CODE_CONSTANT, .constant = value});
}

static bool is_by_channel(const Search *search, int value) { return search->levels[value] <= LEVEL_COLUMN; }

// Looks through casts that change nothing.
static int plain(const Search *search, int value) {
    const Instruction *code = search->offer->code;
    while (code[value].code == CODE_CAST && code[value].b == search->dtype && code[code[value].a].lane == search->dtype)
        value = code[value].a;
    return value;
}

// The input that a value loads, if it lies in memory like the view.
static int dense_input(const Search *search, int value) {
    const Instruction *load = &search->offer->code[plain(search, value)];
    if (load->code != CODE_LOAD)
        return ABSENT;
    const Operand *input = &search->offer->operands[load->a];
    const bool dense = search->access->dense_columns[load->a] && input->strides[0] == search->offer->shape[1];
    return input->kind == OPERAND_MEMORY && (input->dtype == search->stored || (search->is_epilogue && !load->a)) &&
                   dense
               ? load->a
               : ABSENT;
}

static bool can_be_residual(const Search *search, int value) {
    return dense_input(search, value) >= (search->is_epilogue ? 1 : 0);
}

static void add_to(Search *search, int term) {
    int *bias = &search->terms[TERM_BIAS];
    *bias = *bias == ABSENT ? term : apply(search, CODE_ADD, *bias, term);
}

static void subtract_from(Search *search, int term) {
    int *terms = search->terms;
    if (terms[TERM_SHIFT] == ABSENT && terms[TERM_SCALE] == ABSENT && terms[TERM_BIAS] == ABSENT)
        terms[TERM_SHIFT] = term;
    else
        add_to(search, apply(search, CODE_NEG, term, 0));
}

static bool multiply_by(Search *search, int factor) {
    int *terms = search->terms;
    terms[TERM_SCALE] = terms[TERM_SCALE] == ABSENT ? factor : apply(search, CODE_MUL, terms[TERM_SCALE], factor);
    if (terms[TERM_BIAS] != ABSENT)
        terms[TERM_BIAS] = apply(search, CODE_MUL, terms[TERM_BIAS], factor);
    return search->form->residual == ABSENT;
}

// Whether a value is (x - shift) * scale + bias + residual. Composes the terms on the way out.
static bool match_affine(Search *search, int value) {
    const Instruction *instruction = &search->offer->code[plain(search, value)];
    if (instruction->code == CODE_LOAD) {
        search->form->source = (int8_t)dense_input(search, value);
        return search->is_epilogue ? instruction->a == 0 : search->form->source != ABSENT;
    }
    if (instruction->code < CODE_ADD || instruction->code > CODE_DIV)
        return false;
    int inner = instruction->a, other = instruction->b;
    const bool commutes = instruction->code == CODE_ADD || instruction->code == CODE_MUL;
    if (commutes && !is_by_channel(search, other) &&
        (is_by_channel(search, inner) || !can_be_residual(search, other))) {
        inner = instruction->b;
        other = instruction->a;
    }
    if (!match_affine(search, inner))
        return false;
    if (!is_by_channel(search, other)) {
        const bool fits = instruction->code == CODE_ADD && search->form->residual == ABSENT;
        search->form->residual = (int8_t)dense_input(search, other);
        return fits && can_be_residual(search, other);
    }
    if (instruction->code == CODE_ADD)
        add_to(search, other);
    else if (instruction->code == CODE_SUB)
        subtract_from(search, other);
    else
        return multiply_by(search,
                           instruction->code == CODE_MUL ? other : apply(search, CODE_DIV, constant(search, 1), other));
    return true;
}

static bool is_constant(const Search *search, int value, double *number) {
    *number = search->offer->code[value].constant;
    return search->offer->code[value].code == CODE_CONSTANT && *number == *number;
}

// v > 0 ? v : v * slope, in any of its spellings. Gives v, or ABSENT.
static int match_slope(Search *search, const Instruction *select) {
    const Instruction *code = search->offer->code, *test = &code[select->a];
    if (test->code != CODE_LT && test->code != CODE_LE)
        return ABSENT;
    const bool tests_positive = search->levels[test->a] == LEVEL_UNIFORM;
    const int value = tests_positive ? test->b : test->a;
    const Instruction *product = &code[tests_positive ? select->c : select->b];
    double zero;
    if (!is_constant(search, tests_positive ? test->a : test->b, &zero) || zero != 0 ||
        (tests_positive ? select->b : select->c) != value || product->code != CODE_MUL ||
        (product->a != value && product->b != value))
        return ABSENT;
    search->terms[TERM_SLOPE] = product->a == value ? product->b : product->a;
    return is_by_channel(search, search->terms[TERM_SLOPE]) ? value : ABSENT;
}

// Gives the activation's argument, the value itself if it is no activation, or ABSENT.
static int match_activation(Search *search, int value) {
    const Instruction *instruction = &search->offer->code[value];
    int *terms = search->terms;
    double low, high;
    if (instruction->code == CODE_SELECT)
        return match_slope(search, instruction);
    if (instruction->code == CODE_RELU ||
        (instruction->code == CODE_MAXIMUM && is_constant(search, instruction->b, &low))) {
        terms[TERM_LOW] = instruction->code == CODE_RELU ? constant(search, 0) : instruction->b;
        terms[TERM_HIGH] = constant(search, INFINITY);
        return instruction->a;
    }
    if (instruction->code != CODE_CLIP)
        return value;
    terms[TERM_LOW] = instruction->b;
    terms[TERM_HIGH] = instruction->c;
    const bool reversed =
        is_constant(search, instruction->b, &low) && is_constant(search, instruction->c, &high) && low > high;
    return search->levels[instruction->b] | search->levels[instruction->c] || reversed ? ABSENT : instruction->a;
}

// False if another output needs the bare result, or a step on the way from it.
static bool make_rest(const Map *offer, int result, Map *rest) {
    bool needs_bare[MAP_MAX_CODE] = {0};
    *rest = *offer;
    rest->operands[0].dtype = offer->operands[offer->input_count].dtype;
    for (int i = 0; i < offer->length; i++) {
        const Instruction *instruction = &offer->code[i];
        const int arguments[] = {instruction->a, instruction->b, instruction->c};
        needs_bare[i] = i != result && instruction->code == CODE_LOAD && instruction->a == 0;
        for (int number = 0; i != result && number < code_arity(instruction->code); number++)
            needs_bare[i] |= needs_bare[arguments[number]];
    }
    rest->code[result] = (Instruction){.code = CODE_LOAD, .lane = offer->code[result].lane};
    for (int i = offer->input_count; i < map_operand_count(offer); i++)
        if (needs_bare[offer->operands[i].value])
            return false;
    return true;
}

static bool make_terms(const Search *search, SimpleForm *form) {
    Map *terms = &form->terms;
    terms->rank = 1;
    terms->shape[0] = search->offer->shape[1];
    terms->output_count = 0;
    for (int i = 0; i < terms->input_count; i++)
        terms->operands[i].strides[0] = terms->operands[i].strides[1];
    for (int term = 0; term < TERM_COUNT; term++) {
        form->outputs[term] = (int8_t)(search->terms[term] == ABSENT ? ABSENT : map_operand_count(terms));
        if (search->terms[term] == ABSENT)
            continue;
        if (map_operand_count(terms) == MAP_MAX_OPERANDS)
            return false;
        terms->operands[terms->input_count + terms->output_count++] =
            (Operand){.dtype = (uint8_t)search->dtype, .value = search->terms[term], .strides = {1}};
    }
    return true;
}

static bool is_byte(const Search *search, int value) {
    double number;
    return is_constant(search, value, &number) && number >= 0 && number <= UINT8_MAX && number == floor(number);
}

// The first clip(round(x * scale + bias), low, high) that gives a byte, or ABSENT.
static int match_quantization(Search *search) {
    const Instruction *code = search->offer->code;
    for (int i = 0; i < search->offer->length; i++) {
        if (code[i].code != CODE_CLIP || search->levels[i] != LEVEL_ELEMENT || code[i].lane != BK_F32)
            continue;
        const bool matches = code[code[i].a].code == CODE_ROUND && is_byte(search, code[i].b) &&
                             is_byte(search, code[i].c) && match_activation(search, i) != ABSENT &&
                             match_affine(search, code[code[i].a].a);
        if (!matches || search->form->residual != ABSENT || search->terms[TERM_SHIFT] != ABSENT)
            return ABSENT;
        if (search->terms[TERM_SCALE] == ABSENT) // kernels read both terms
            search->terms[TERM_SCALE] = constant(search, 1);
        if (search->terms[TERM_BIAS] == ABSENT)
            search->terms[TERM_BIAS] = constant(search, 0);
        return i;
    }
    return ABSENT;
}

bool find_simple_form(const Map *offer, const AccessPattern *access, bool is_epilogue, SimpleForm *form) {
    const Operand *output = &offer->operands[offer->input_count];
    const bool quantizes = output->dtype == BK_U8;
    const DType lane = quantizes ? BK_F32 : dtype_lane(output->dtype);
    if (offer->code[output->value].lane != lane)
        return false;
    form->terms = *offer;
    form->source = form->residual = ABSENT;
    Search search = {offer, access, is_epilogue, lane, output->dtype, .form = form};
    for (int term = 0; term < TERM_COUNT; term++)
        search.terms[term] = ABSENT;
    for (int i = 0; i < offer->length; i++) {
        const Instruction *instruction = &offer->code[i];
        const int arguments[] = {instruction->a, instruction->b, instruction->c};
        search.levels[i] = instruction->code == CODE_LOAD ? access->levels[instruction->a] : LEVEL_UNIFORM;
        for (int number = 0; number < code_arity(instruction->code); number++)
            search.levels[i] |= search.levels[arguments[number]];
    }
    int result = output->value;
    if (quantizes) {
        result = match_quantization(&search);
    } else {
        // The store rounds anyway, and the rest sees what was stored.
        const Instruction *last = &offer->code[result];
        const bool only_rounds =
            last->code == CODE_CAST && last->b == output->dtype && offer->code[last->a].lane == lane;
        const int affine = match_activation(&search, plain(&search, only_rounds ? last->a : result));
        result = affine != ABSENT && match_affine(&search, affine) ? result : ABSENT;
    }
    form->has_rest = offer->output_count > 1 || result != output->value;
    return result != ABSENT && !search.out_of_room && make_terms(&search, form) &&
           (!is_epilogue || make_rest(offer, result, &form->rest));
}
