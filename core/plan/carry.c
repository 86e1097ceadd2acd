// A step that casts a weight and later updates it can write the next replay's cast with the update.
#include "core/plan/trace.h"

static bool is_cast(const Step *step) {
    const Map *map = step_is_map(step) && !step->hoisted ? &step->pieces->map : NULL;
    return map && map->input_count == 1 && map->output_count == 1 && map->length == 1 && !map_reduces(map) &&
           step->pieces->uses[0].value >= 0 && operand_is_full(map, 0);
}

static bool ends_before(const Value *value, int position) {
    for (int i = 0; i < value->accesses.count; i++)
        if (value->accesses.items[i].step >= position)
            return false;
    return true;
}

static void carry(Trace *trace, int position) {
    Piece cast = *trace->steps.items[position].pieces;
    Value *weights = &trace->values.items[cast.uses[0].value], *copy = &trace->values.items[cast.uses[1].value];
    const int updater = sole_writer(trace, cast.uses[0].value);
    if (!weights->resident || copy->role != ROLE_TEMPORARY || sole_writer(trace, cast.uses[1].value) != position ||
        updater < 0 || !step_is_map(&trace->steps.items[updater]) || !same_part(trace, position, updater) ||
        !ends_before(copy, updater))
        return;
    Piece update = *trace->steps.items[updater].pieces, woven;
    int output = update.map.input_count;
    while (update.uses[output].value != cast.uses[0].value)
        output++;
    if (!operand_is_full(&update.map, output) ||
        operand_elements(&update.map, output) != operand_elements(&cast.map, 0) ||
        !piece_align(&update, output, &cast, 0) || !piece_weave(&woven, &update, ALL_OUTPUTS, &cast, ALL_OUTPUTS, true))
        return;
    step_set_map(trace, updater, updater, &woven);
    trace->steps.items[position].hoisted = true; // for the first replay, and for when others change the weights
    copy->role = ROLE_DERIVED;
    copy->written = true;
    weights->steady = true;
}

void carry_casts_over(Trace *trace) {
    for (int position = 0; position < trace->steps.count && !trace->error; position++)
        if (is_cast(&trace->steps.items[position]))
            carry(trace, position);
}
