// Offering a job the map that makes its input.
#include "core/plan/passes/producer.h"

// Gives the job a prologue for each input that is the producer's output, in `prologues`.
static bool make_prologues(const Ir *ir, const BoundMap *producer, int reader, BoundMap prologues[2], Step *offered) {
    const int output = producer->map.input_count, value = producer->uses[output].value, writer = sole_writer(ir, value);
    *offered = ir->steps.items[reader];
    if (!step_is_job(offered) || offered->device != ir->steps.items[writer].device ||
        inputs_change(ir, producer, writer, reader + 1))
        return false;
    for (int i = 0, count = step_use_count(offered); i < count; i++) {
        bool writes;
        const Use use = *step_use(&ir->steps.items[reader], i, &writes);
        int64_t rows, channels;
        if (use.value != value)
            continue;
        if (i >= offered->read_count || !view_as_matrix(&offered->job, i, &rows, &channels))
            return false;
        BoundMap matrix = matrix_copy(rows, channels, offered->job.views[i].dtype, 16, use, use);
        prologues[i] = *producer;
        if (!align_maps(&matrix, 0, &prologues[i], output) || !suits_offer(&prologues[i]))
            return false;
        prologues[i].uses[output] = (Use){NO_VALUE};
        offered->prologues[i] = &prologues[i];
    }
    return true;
}

static void install_prologues(Ir *ir, int reader, const Step *offered) {
    Step *step = &ir->steps.items[reader];
    step_unlink(ir, reader);
    for (int i = 0; i < 2; i++)
        if (!step->prologues[i] && offered->prologues[i] &&
            (step->prologues[i] = ir_copy_map(ir, offered->prologues[i])))
            step->uses[i] = (Use){NO_VALUE};
    step_link(ir, reader);
}

// All of the readers must take it, or the value would be stored anyway.
static void offer_value(Ir *ir, int value) {
    BoundMap producer, prologues[MOST_READERS][2];
    Step offered[MOST_READERS];
    int readers[MOST_READERS];
    const int count = list_readers(ir, value, readers), writer = sole_writer(ir, value);
    if (count < 1 || !producer_of(ir, value, &producer) || ir->steps.items[writer].maps->map.output_count > 1 ||
        (count > 1 && cost_per_element(&producer) > round_trip_cost(ir, writer)))
        return;
    const int64_t stored = operand_bytes(&producer, producer.map.input_count), loaded = input_bytes(&producer);
    const int64_t bytes_if_fused = count * loaded, bytes_if_stored = loaded + (count + 1) * stored;
    if (bytes_if_fused >= bytes_if_stored)
        return;
    for (int i = 0; i < count; i++)
        if (!make_prologues(ir, &producer, readers[i], prologues[i], &offered[i]))
            return;
    for (int i = 0; i < count; i++)
        if (!step_is_accepted(ir, &offered[i]))
            return;
    for (int i = 0; i < count; i++)
        install_prologues(ir, readers[i], &offered[i]);
    step_kill(ir, writer);
}

void offer_prologues(Ir *ir) {
    for (int value = 0; value < ir->values.count && !ir->error; value++)
        if (ir->values.items[value].role == ROLE_TEMPORARY)
            offer_value(ir, value);
}
