// Merging a map into an earlier map, or into a job's epilogue, that runs over the same elements.
#include "core/plan/trace.h"

// The piece that a step offers others to join: its map, its epilogue, or an epilogue that only stores.
static bool host_piece(const Step *step, Piece *piece) {
    if (step_is_map(step) || step->epilogue) {
        *piece = step->epilogue ? *step->epilogue : *step->pieces;
        return true;
    }
    int64_t rows, channels;
    if (!step_is_job(step) || step->job.kind == JOB_CONV_WEIGHT_GRAD ||
        !view_as_matrix(&step->job, step->read_count, &rows, &channels))
        return false;
    const View *view = &step->job.views[step->read_count];
    *piece =
        piece_of_matrix(rows, channels, view->dtype, view->alignment, (Use){RAW_RESULT}, step->uses[step->read_count]);
    return true;
}

// A job reads and writes its own operands in an order of its own, so its epilogue keeps clear of them.
static bool keeps_clear(const Step *job, const Piece *epilogue) {
    const Map *map = &epilogue->map;
    for (int i = 1; i < map_operand_count(map); i++) {
        const int value = epilogue->uses[i].value;
        for (int j = 0; j < job->use_count && value >= 0; j++)
            if (job->uses[j].value == value && j != job->read_count && (i >= map->input_count || j > job->read_count))
                return false;
        for (int j = 0; j < map->input_count && i >= map->input_count; j++)
            if (epilogue->uses[j].value == value)
                return false;
    }
    return piece_suits_offer(epilogue);
}

static bool weave_with_host(const Trace *trace, int host, int guest, int operand, Piece *woven) {
    const Step *step = &trace->steps.items[host];
    Piece first, second = *trace->steps.items[guest].pieces;
    if (!host_piece(step, &first) ||
        shape_product(first.map.shape, first.map.rank) != shape_product(second.map.shape, second.map.rank))
        return false;
    int shared = map_operand_count(&first.map) - 1;
    while (shared >= 0 && first.uses[shared].value != second.uses[operand].value)
        shared--;
    if (shared < 0 || !operand_is_full(&first.map, shared) || !piece_align(&first, shared, &second, operand) ||
        !operands_coincide(&first, shared, &second, operand))
        return false;

    uint32_t kept = 0;
    bool exact = piece_takes_extreme(&second) || piece_has_code(&second, CODE_EQ) || piece_has_code(&second, CODE_NE);
    for (int i = 0; i < first.map.output_count; i++) {
        const int output = first.map.input_count + i, value = first.uses[output].value;
        bool needed = is_needed(trace, value, host, guest);
        for (int j = 0; j < second.map.input_count; j++) {
            if (second.uses[j].value != value)
                continue;
            if (first.map.operands[output].reduce || !operands_coincide(&first, output, &second, j))
                return false;
            exact |= needed;
        }
        kept |= (uint32_t)needed << i;
    }
    return piece_weave(woven, &first, kept, &second, ALL_OUTPUTS, exact) &&
           (step_is_map(step) || keeps_clear(step, woven));
}

static void install(Trace *trace, int host, int guest, int position, const Piece *woven) {
    Step *step = &trace->steps.items[host];
    if (step_is_map(step)) {
        if (!piece_has_code(step->pieces, CODE_CHECK) && piece_has_code(woven, CODE_CHECK)) // an error names its op
            step->origin = trace->steps.items[guest].origin;
        step_set_map(trace, position, host, woven);
        step_kill(trace, position == host ? guest : host);
        return;
    }
    Piece *epilogue = trace_copy_piece(trace, woven);
    if (!epilogue)
        return;
    step_kill(trace, guest);
    step_unlink(trace, host);
    free(step->epilogue);
    step->epilogue = epilogue;
    step->uses[step->read_count].value = NO_VALUE;
    step_link(trace, host);
}

// The last step before `position` that writes the value, or with `or_reads`, that touches it.
static int previous_access(const Trace *trace, int number, int position, bool or_reads) {
    const Value *value = &trace->values.items[number];
    int latest = -1;
    for (int i = 0; i < value->accesses.count; i++) {
        const Access access = value->accesses.items[i];
        if (access.step < position && (access.writes || or_reads))
            latest = MAX(latest, access.step);
    }
    return latest;
}

// Producers are tried before steps that only read the same input.
static void merge_one(Trace *trace, int guest, bool may_sink) {
    const Piece *piece = trace->steps.items[guest].pieces;
    for (int turn = 0; turn < 2 * piece->map.input_count; turn++) {
        const int operand = turn % piece->map.input_count, value = piece->uses[operand].value;
        const bool sibling = turn >= piece->map.input_count;
        if (value < 0 || !operand_is_full(&piece->map, operand))
            continue;
        const int host = previous_access(trace, value, guest, sibling);
        if (host < 0)
            continue;
        const bool rises = may_move(trace, guest, host);
        const bool sinks =
            may_sink && !sibling && step_is_map(&trace->steps.items[host]) && may_move(trace, host, guest);
        Piece woven;
        if ((rises || sinks) && weave_with_host(trace, host, guest, operand, &woven)) {
            install(trace, host, guest, rises ? host : guest, &woven);
            return;
        }
    }
}

void merge_neighbours(Trace *trace, bool may_sink) {
    for (int position = 0; position < trace->steps.count && !trace->error; position++)
        if (step_is_map(&trace->steps.items[position]))
            merge_one(trace, position, may_sink);
}
