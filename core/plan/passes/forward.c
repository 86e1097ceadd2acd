// A job whose result is only copied into a tensor from outside can store it there itself.
#include "core/launch/submit.h"
#include "core/plan/passes/passes.h"

bool is_dense_copy(const Step *step) {
    const Map *map = step_is_map(step) && !step->hoisted ? &step->maps->map : NULL;
    if (!map || map->rank != 1 || map->input_count != 1 || map->output_count != 1 || map->length != 1)
        return false;
    const Operand *from = &map->operands[0], *to = &map->operands[1];
    return step->maps->uses[0].value >= 0 && from->dtype == to->dtype && from->strides[0] == 1 && to->strides[0] == 1 &&
           to->alignment >= from->alignment;
}

static void forward_copy(Ir *ir, int position) {
    const BoundMap *copy = ir->steps.items[position].maps;
    const Use from = copy->uses[0], to = copy->uses[1];
    const Value *source = &ir->values.items[from.value], *target = &ir->values.items[to.value];
    const int writer = sole_writer(ir, from.value);
    if (source->role != ROLE_TEMPORARY || source->accesses.count != 2 || from.arg.integer ||
        source->bytes != (size_t)operand_bytes(copy, 0) || target->role != ROLE_SLOT || target->accesses.count != 1 ||
        writer < 0 || !step_is_job(&ir->steps.items[writer]) || !same_part(ir, writer, position))
        return;
    Step *job = &ir->steps.items[writer];
    if (job->uses[job->read_count].value != from.value || job->uses[job->read_count].arg.integer ||
        !job_flops(&job->job))
        return;
    step_kill(ir, position);
    step_unlink(ir, writer);
    job->uses[job->read_count] = to;
    step_link(ir, writer);
}

// In a graph, a library's kernel would have to be recorded again for each new address.
void forward_copies(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (is_dense_copy(&ir->steps.items[position]) && !ir->steps.items[position].device->backend->records_graphs)
            forward_copy(ir, position);
}
