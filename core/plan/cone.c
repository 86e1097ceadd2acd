#include "core/plan/cone.h"

int cheap_cost(const Trace *trace, int step) {
    return trace->steps.items[step].device->backend == &cpu_backend ? 8 : 20;
}

Piece *reader_piece(const Step *step) { return step_is_map(step) ? step->pieces : step->epilogue; }

bool cone_of(const Trace *trace, int value, Piece *cone) {
    const int writer = sole_writer(trace, value);
    if (writer < 0 || !step_is_map(&trace->steps.items[writer]) || trace->values.items[value].role == ROLE_SLOT)
        return false;
    *cone = *trace->steps.items[writer].pieces;
    int output = cone->map.input_count;
    while (cone->uses[output].value != value)
        output++;
    if (cone->map.operands[output].reduce)
        return false;
    piece_prune(cone, 1U << (output - cone->map.input_count));
    return true;
}

bool substitute(const Trace *trace, const Piece *cone, int reader, Piece *result) {
    const Step *step = &trace->steps.items[reader];
    const int output = cone->map.input_count, value = cone->uses[output].value, writer = sole_writer(trace, value);
    if (!reader_piece(step) || reader <= writer || step->device != trace->steps.items[writer].device ||
        step->hoisted != trace->steps.items[writer].hoisted ||
        inputs_change(trace, cone, writer, reader + !!step->epilogue))
        return false;
    for (int i = 0; i < step->use_count; i++)
        if (step->uses[i].value == value)
            return false;
    *result = *reader_piece(step);
    for (int operand = 0; operand < result->map.input_count; operand++) {
        if (result->uses[operand].value != value)
            continue;
        Piece first = *cone, second = *result;
        if (!piece_align(&second, operand, &first, output) ||
            !piece_weave(result, &first, 0, &second, ALL_OUTPUTS, true))
            return false;
        operand = -1; // the inputs have new numbers
    }
    return !step->epilogue || piece_suits_offer(result);
}

void replace_piece(Trace *trace, int reader, const Piece *piece) {
    Step *step = &trace->steps.items[reader];
    if (!step->epilogue) {
        step_set_map(trace, reader, reader, piece);
        return;
    }
    step_unlink(trace, reader);
    *step->epilogue = *piece;
    step_link(trace, reader);
}

int list_readers(const Trace *trace, int number, int readers[MOST_READERS]) {
    const Value *value = &trace->values.items[number];
    int count = 0;
    for (int i = 0; i < value->accesses.count; i++) {
        bool known = value->accesses.items[i].writes;
        for (int j = 0; j < count; j++)
            known |= readers[j] == value->accesses.items[i].step;
        if (!known && count == MOST_READERS)
            return -1;
        if (!known)
            readers[count++] = value->accesses.items[i].step;
    }
    return count;
}

bool is_searched(const Trace *trace, int number) {
    const Value *value = &trace->values.items[number];
    for (int i = 0; i < value->accesses.count; i++) {
        const Piece *piece = reader_piece(&trace->steps.items[value->accesses.items[i].step]);
        if (piece && piece_takes_extreme(piece))
            return true;
    }
    return false;
}
