// Offering a job the map that makes its input.
#include "core/plan/passes/producer.h"

// Gives the job a prologue for each input that is the producer's output, in `prologues`.
static bool make_prologues(const Trace *trace, const BoundMap *producer, int reader, BoundMap prologues[2],
                           Step *offered) {
    const int output = producer->map.input_count, value = producer->uses[output].value,
              writer = sole_writer(trace, value);
    *offered = trace->steps.items[reader];
    if (!step_is_job(offered) || offered->device != trace->steps.items[writer].device ||
        inputs_change(trace, producer, writer, reader + 1))
        return false;
    for (int i = 0, count = step_use_count(offered); i < count; i++) {
        bool writes;
        const Use use = *step_use(&trace->steps.items[reader], i, &writes);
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

static void install_prologues(Trace *trace, int reader, const Step *offered) {
    Step *step = &trace->steps.items[reader];
    step_unlink(trace, reader);
    for (int i = 0; i < 2; i++)
        if (!step->prologues[i] && offered->prologues[i] &&
            (step->prologues[i] = trace_copy_map(trace, offered->prologues[i])))
            step->uses[i] = (Use){NO_VALUE};
    step_link(trace, reader);
}

// All of the readers must take it, or the value would be stored anyway.
static void offer_value(Trace *trace, int value) {
    BoundMap producer, prologues[MOST_READERS][2];
    Step offered[MOST_READERS];
    int readers[MOST_READERS];
    const int count = list_readers(trace, value, readers), writer = sole_writer(trace, value);
    if (count < 1 || !producer_of(trace, value, &producer) || trace->steps.items[writer].maps->map.output_count > 1 ||
        (count > 1 && cost_per_element(&producer) > round_trip_cost(trace, writer)))
        return;
    const int64_t stored = operand_bytes(&producer, producer.map.input_count), loaded = input_bytes(&producer);
    const int64_t bytes_if_fused = count * loaded, bytes_if_stored = loaded + (count + 1) * stored;
    if (bytes_if_fused >= bytes_if_stored)
        return;
    for (int i = 0; i < count; i++)
        if (!make_prologues(trace, &producer, readers[i], prologues[i], &offered[i]))
            return;
    for (int i = 0; i < count; i++)
        if (!step_is_accepted(trace, &offered[i]))
            return;
    for (int i = 0; i < count; i++)
        install_prologues(trace, readers[i], &offered[i]);
    step_kill(trace, writer);
}

void offer_prologues(Trace *trace) {
    for (int value = 0; value < trace->values.count && !trace->error; value++)
        if (trace->values.items[value].role == ROLE_TEMPORARY)
            offer_value(trace, value);
}
