// Offering a job the map that makes its input.
#include "core/plan/cone.h"

// Gives the job a prologue for each input that is the cone's output, in `prologues`.
static bool make_prologues(const Trace *trace, const Piece *cone, int reader, Piece prologues[2], Step *offered) {
    const int output = cone->map.input_count, value = cone->uses[output].value, writer = sole_writer(trace, value);
    *offered = trace->steps.items[reader];
    if (!step_is_job(offered) || offered->device != trace->steps.items[writer].device ||
        inputs_change(trace, cone, writer, reader + 1))
        return false;
    for (int i = 0, count = step_use_count(offered); i < count; i++) {
        bool writes;
        const Use use = *step_use(&trace->steps.items[reader], i, &writes);
        int64_t rows, channels;
        if (use.value != value)
            continue;
        const bool is_data = i == 0 || (i == 1 && offered->job.kind == JOB_CONV_WEIGHT_GRAD);
        if (!is_data || !view_as_matrix(&offered->job, i, &rows, &channels))
            return false;
        Piece matrix = piece_of_matrix(rows, channels, offered->job.views[i].dtype, 16, use, use);
        prologues[i] = *cone;
        if (!piece_align(&matrix, 0, &prologues[i], output) || !piece_suits_offer(&prologues[i]))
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
            (step->prologues[i] = trace_copy_piece(trace, offered->prologues[i])))
            step->uses[i] = (Use){NO_VALUE};
    step_link(trace, reader);
}

// All of the readers must take it, or the value would be stored anyway.
static void offer_value(Trace *trace, int value) {
    Piece cone, prologues[MOST_READERS][2];
    Step offered[MOST_READERS];
    int readers[MOST_READERS];
    const int count = list_readers(trace, value, readers), writer = sole_writer(trace, value);
    if (count < 1 || !cone_of(trace, value, &cone) || trace->steps.items[writer].pieces->map.output_count > 1 ||
        (count > 1 && piece_cost(&cone) > cheap_cost(trace, writer)))
        return;
    const int64_t stored = operand_bytes(&cone, cone.map.input_count), loaded = piece_input_bytes(&cone);
    if (count * loaded >= loaded + (count + 1) * stored)
        return;
    for (int i = 0; i < count; i++)
        if (!make_prologues(trace, &cone, readers[i], prologues[i], &offered[i]))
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
