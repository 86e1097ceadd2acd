// A copy that changes neither the type nor the order of a whole value is not needed: one value can serve as both.
#include "core/plan/passes/passes.h"

static void drop_copy(Ir *ir, int position) {
    const BoundMap *copy = ir->steps.items[position].maps;
    const Use from = copy->uses[0], to = copy->uses[1];
    const Value *source = &ir->values.items[from.value], *target = &ir->values.items[to.value];
    const int writer = sole_writer(ir, from.value);
    const bool is_whole = !from.arg.integer && !to.arg.integer && source->bytes == target->bytes &&
                          source->bytes == (size_t)operand_bytes(copy, 0);
    if (!is_whole || writer < 0 || writer >= position || sole_writer(ir, to.value) != position ||
        !same_part(ir, writer, position))
        return;
    const bool keeps_source =
        target->role == ROLE_TEMPORARY && (source->role == ROLE_TEMPORARY || source->role == ROLE_RESULT);
    // In a graph, a library's kernel would have to be recorded again for each new address of a result.
    const bool keeps_target =
        target->role == ROLE_RESULT && source->role == ROLE_TEMPORARY && !target->device->backend->records_graphs;
    if (!keeps_source && !keeps_target)
        return;
    step_kill(ir, position);
    rename_value(ir, keeps_source ? to.value : from.value, keeps_source ? from.value : to.value);
}

void drop_plain_copies(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (is_dense_copy(&ir->steps.items[position]))
            drop_copy(ir, position);
}
