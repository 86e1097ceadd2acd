// Mixed-precision training casts each weight and later updates it. The update can write the next run's cast as well.
#include "core/plan/passes/passes.h"

static bool is_cast(const Step *step) {
    const Map *map = step_is_map(step) && !step->hoisted ? &step->maps->map : NULL;
    return map && map->input_count == 1 && map->output_count == 1 && map->length == 1 && !map_reduces(map) &&
           step->maps->uses[0].value >= 0 && operand_is_full(map, 0);
}

static bool ends_before(const Value *value, int position) {
    for (int i = 0; i < value->accesses.count; i++)
        if (value->accesses.items[i].step >= position)
            return false;
    return true;
}

static void fuse_cast(Ir *ir, int position) {
    BoundMap cast = *ir->steps.items[position].maps;
    Value *weights = &ir->values.items[cast.uses[0].value], *copy = &ir->values.items[cast.uses[1].value];
    const int updater = sole_writer(ir, cast.uses[0].value);
    if (!weights->resident || copy->role != ROLE_TEMPORARY || sole_writer(ir, cast.uses[1].value) != position ||
        updater < 0 || !step_is_map(&ir->steps.items[updater]) || !same_part(ir, position, updater) ||
        !ends_before(copy, updater))
        return;
    BoundMap update = *ir->steps.items[updater].maps, fused;
    int output = update.map.input_count;
    while (update.uses[output].value != cast.uses[0].value)
        output++;
    if (!operand_is_full(&update.map, output) ||
        operand_elements(&update.map, output) != operand_elements(&cast.map, 0) ||
        !align_maps(&update, output, &cast, 0) || !fuse_maps(&fused, &update, ALL_OUTPUTS, &cast, ALL_OUTPUTS, true))
        return;
    step_set_map(ir, updater, updater, &fused);
    ir->steps.items[position].hoisted = true; // for the first replay, and for when others change the weights
    copy->role = ROLE_DERIVED;
    copy->written = true;
    weights->invariant = true;
}

void fuse_casts_into_updates(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (is_cast(&ir->steps.items[position]))
            fuse_cast(ir, position);
}
