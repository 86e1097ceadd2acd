// Computing a value where it is read, instead of storing it.
#include "core/plan/passes/producer.h"

enum {
    LAUNCH_BYTES = 8192,                  // moving this much takes as long as calling a kernel
    ROUND_TRIP_BYTES = 2 * sizeof(float), // one element stored and loaded
};

static double work_of(const BoundMap *bound) {
    return (double)cost_per_element(bound) * (double)shape_product(bound->map.shape, bound->map.rank);
}

static void inline_value(Ir *ir, int value, BoundMap candidates[MOST_READERS]) {
    BoundMap producer;
    int readers[MOST_READERS];
    const int count = list_readers(ir, value, readers), writer = sole_writer(ir, value);
    if (count < 1 || !producer_of(ir, value, &producer) || (count > 1 && feeds_extreme(ir, value)))
        return;
    const bool alone = ir->steps.items[writer].maps->map.output_count == 1;
    int64_t saving =
        operand_bytes(&producer, producer.map.input_count) + (alone ? input_bytes(&producer) + LAUNCH_BYTES : 0);
    double spare_work = alone ? work_of(&producer) : 0;
    for (int i = 0; i < count; i++) {
        if (!same_part(ir, writer, readers[i]) || !substitute(ir, &producer, readers[i], &candidates[i]))
            return;
        const BoundMap *old = step_map(&ir->steps.items[readers[i]]);
        saving -= input_bytes(&candidates[i]) - input_bytes(old);
        spare_work -= work_of(&candidates[i]) - work_of(old);
    }
    if (saving <= 0 || -spare_work > round_trip_cost(ir, writer) * (double)saving / ROUND_TRIP_BYTES)
        return;
    for (int i = 0; i < count; i++)
        replace_step_map(ir, readers[i], &candidates[i]);
    if (alone && !ir->error)
        step_kill(ir, writer);
}

void inline_producers(Ir *ir) {
    BoundMap candidates[MOST_READERS];
    for (int value = 0; value < ir->values.count && !ir->error; value++)
        if (ir->values.items[value].role == ROLE_TEMPORARY || ir->values.items[value].role == ROLE_DERIVED)
            inline_value(ir, value, candidates);
    drop_dead_work(ir);
}

// Recomputes an input that stays stored for others. That pays if the reader already loads what the input is made from,
// as a gradient often does: at least half of the input's bytes must be saved, for at most the cost of one load.
static bool recompute_one(Ir *ir, int reader) {
    const BoundMap *bound = step_map(&ir->steps.items[reader]);
    for (int operand = 0; bound && operand < bound->map.input_count; operand++) {
        const int value = bound->uses[operand].value;
        BoundMap producer, candidate;
        if (value < 0 || !operand_is_full(&bound->map, operand) || !producer_of(ir, value, &producer) ||
            feeds_extreme(ir, value) || !substitute(ir, &producer, reader, &candidate))
            continue;
        const int64_t saving = input_bytes(bound) - input_bytes(&candidate);
        if (2 * saving > operand_bytes(bound, operand) &&
            cost_per_element(&candidate) - cost_per_element(bound) <= round_trip_cost(ir, reader) / 2) {
            replace_step_map(ir, reader, &candidate);
            return true;
        }
    }
    return false;
}

void recompute_cheap_values(Ir *ir) {
    for (int reader = 0; reader < ir->steps.count; reader++)
        while (!ir->error && recompute_one(ir, reader))
            continue;
}

// The one output that an epilogue stores, if it could as well hold the raw result; else -1.
static int sole_stored_output(const Ir *ir, const BoundMap *epilogue, int position) {
    const Map *map = &epilogue->map;
    int found = -1, count = 0;
    for (int i = map->input_count; i < map_operand_count(map); i++)
        if (!map->operands[i].reduce) {
            found = i;
            count++;
        }
    if (count != 1 || map->output_count == 1)
        return -1;
    const int value = epilogue->uses[found].value;
    const bool fits = ir->values.items[value].role == ROLE_TEMPORARY && sole_writer(ir, value) == position &&
                      map->code[map->operands[found].value].code != CODE_LOAD && !feeds_extreme(ir, value);
    return fits ? found : -1;
}

// Stores the job's raw result in place of the epilogue's elementwise output, which each reader then recomputes. A
// reader may load up to a quarter more for that, and compute as much as one load costs.
static void keep_raw(Ir *ir, int position, BoundMap candidates[MOST_READERS]) {
    const BoundMap epilogue = *ir->steps.items[position].epilogue;
    const int output = sole_stored_output(ir, &epilogue, position);
    int readers[MOST_READERS];
    const int count = output < 0 ? 0 : list_readers(ir, epilogue.uses[output].value, readers);
    if (count < 1)
        return;
    const uint32_t bit = 1U << (output - epilogue.map.input_count);
    const BoundMap store = store_of_raw_result(ir, position);
    BoundMap producer = epilogue, fused;
    producer.uses[0] = store.uses[1];
    prune_outputs(&producer, bit);
    for (int i = 0; i < count; i++) {
        const BoundMap *old = step_map(&ir->steps.items[readers[i]]);
        if (ir->error || !substitute(ir, &producer, readers[i], &candidates[i]) ||
            input_bytes(&candidates[i]) - input_bytes(old) > operand_bytes(&epilogue, output) / 4 ||
            cost_per_element(&producer) > round_trip_cost(ir, position) / 2)
            return;
    }
    if (!fuse_maps(&fused, &store, ALL_OUTPUTS, &epilogue, ~bit, true))
        return;
    for (int i = 0; i < count; i++)
        replace_step_map(ir, readers[i], &candidates[i]);
    replace_step_map(ir, position, &fused);
}

// Some backends may run an epilogue as a pass of its own, which is shorter if it only reduces.
void keep_raw_results(Ir *ir) {
    BoundMap candidates[MOST_READERS];
    for (int position = 0; position < ir->steps.count && !ir->error; position++) {
        const Step *step = &ir->steps.items[position];
        if (step->epilogue && !step->device->backend->fuses_epilogues)
            keep_raw(ir, position, candidates);
    }
}
