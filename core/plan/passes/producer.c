#include "core/plan/passes/producer.h"

int round_trip_cost(const Ir *ir, int step) { return ir->steps.items[step].device->backend->round_trip_cost; }

BoundMap *step_map(const Step *step) { return step_is_map(step) ? step->maps : step->epilogue; }

bool producer_of(const Ir *ir, int value, BoundMap *producer) {
    const int writer = sole_writer(ir, value);
    if (writer < 0 || !step_is_map(&ir->steps.items[writer]) || ir->values.items[value].role == ROLE_SLOT)
        return false;
    *producer = *ir->steps.items[writer].maps;
    int output = producer->map.input_count;
    while (producer->uses[output].value != value)
        output++;
    if (producer->map.operands[output].reduce)
        return false;
    prune_outputs(producer, 1U << (output - producer->map.input_count));
    return true;
}

bool substitute(const Ir *ir, const BoundMap *producer, int reader, BoundMap *result) {
    const Step *step = &ir->steps.items[reader];
    const int output = producer->map.input_count, value = producer->uses[output].value, writer = sole_writer(ir, value);
    if (!step_map(step) || reader <= writer || step->device != ir->steps.items[writer].device ||
        step->hoisted != ir->steps.items[writer].hoisted ||
        inputs_change(ir, producer, writer, reader + !!step->epilogue))
        return false;
    for (int i = 0; i < step->use_count; i++)
        if (step->uses[i].value == value)
            return false;
    *result = *step_map(step);
    for (int operand = 0; operand < result->map.input_count; operand++) {
        if (result->uses[operand].value != value)
            continue;
        BoundMap first = *producer, second = *result;
        if (!align_maps(&second, operand, &first, output) || !fuse_maps(result, &first, 0, &second, ALL_OUTPUTS, true))
            return false;
        operand = -1; // the inputs have new numbers
    }
    return !step->epilogue || suits_offer(result);
}

void replace_step_map(Ir *ir, int reader, const BoundMap *bound) {
    Step *step = &ir->steps.items[reader];
    if (!step->epilogue) {
        step_set_map(ir, reader, reader, bound);
        return;
    }
    step_unlink(ir, reader);
    *step->epilogue = *bound;
    step_link(ir, reader);
}

int list_readers(const Ir *ir, int number, int readers[MOST_READERS]) {
    const Value *value = &ir->values.items[number];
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

bool feeds_extreme(const Ir *ir, int number) {
    const Value *value = &ir->values.items[number];
    for (int i = 0; i < value->accesses.count; i++) {
        const BoundMap *bound = step_map(&ir->steps.items[value->accesses.items[i].step]);
        if (bound && takes_extreme(bound))
            return true;
    }
    return false;
}
