// Computing a value where it is read, instead of storing it.
#include "core/plan/trace.h"

enum {
    MOST_READERS = 4,
    CHEAP = 8,           // the extra cost for each element that a saved pass over memory pays for
    LAUNCH_BYTES = 8192, // what a kernel call is worth
};

static Piece *reader_piece(const Step *step) { return step_is_map(step) ? step->pieces : step->epilogue; }

// The part of a map that computes `value`. False unless the value is one elementwise output of a map.
static bool cone_of(const Trace *trace, int value, Piece *cone) {
    const int writer = sole_writer(trace, value);
    if (writer < 0 || !step_is_map(&trace->steps.items[writer]) || trace->values.items[value].role == ROLE_SLOT)
        return false;
    *cone = *trace->steps.items[writer].pieces;
    int output = cone->map.input_count;
    while (cone->uses[output].value != value)
        output++;
    if (cone->map.operands[output].reduce)
        return false;
    piece_prune(cone, 1U << (output - cone->map.input_count));
    return true;
}

// The reader's piece with every read of the cone's output replaced by the cone.
static bool substitute(const Trace *trace, const Piece *cone, int reader, Piece *result) {
    const Step *step = &trace->steps.items[reader];
    const int output = cone->map.input_count, value = cone->uses[output].value, writer = sole_writer(trace, value);
    if (!reader_piece(step) || reader <= writer || step->device != trace->steps.items[writer].device ||
        step->hoisted != trace->steps.items[writer].hoisted ||
        inputs_change(trace, cone, writer, reader + !!step->epilogue))
        return false;
    for (int i = 0; i < step->use_count; i++)
        if (step->uses[i].value == value)
            return false;
    *result = *reader_piece(step);
    for (int operand = 0; operand < result->map.input_count; operand++) {
        if (result->uses[operand].value != value)
            continue;
        Piece first = *cone, second = *result;
        if (!piece_align(&second, operand, &first, output) ||
            !piece_weave(result, &first, 0, &second, ALL_OUTPUTS, true))
            return false;
        operand = -1; // the inputs have new numbers
    }
    return !step->epilogue || piece_suits_offer(result);
}

static void replace_piece(Trace *trace, int reader, const Piece *piece) {
    Step *step = &trace->steps.items[reader];
    if (!step->epilogue) {
        step_set_map(trace, reader, reader, piece);
        return;
    }
    step_unlink(trace, reader);
    *step->epilogue = *piece;
    step_link(trace, reader);
}

// The steps that read the value, or -1 if there are too many.
static int list_readers(const Trace *trace, int number, int readers[MOST_READERS]) {
    const Value *value = &trace->values.items[number];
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

// Two computations of one value may round differently, and then neither would equal the maximum of the other.
static bool is_searched(const Trace *trace, int number) {
    const Value *value = &trace->values.items[number];
    for (int i = 0; i < value->accesses.count; i++) {
        const Piece *piece = reader_piece(&trace->steps.items[value->accesses.items[i].step]);
        if (piece && piece_takes_extreme(piece))
            return true;
    }
    return false;
}

static double work_of(const Piece *piece) {
    return (double)piece_cost(piece) * (double)shape_product(piece->map.shape, piece->map.rank);
}

static void inline_value(Trace *trace, int value, Piece candidates[MOST_READERS]) {
    Piece cone;
    int readers[MOST_READERS];
    const int count = list_readers(trace, value, readers), writer = sole_writer(trace, value);
    if (count < 1 || !cone_of(trace, value, &cone) || (count > 1 && is_searched(trace, value)))
        return;
    const bool alone = trace->steps.items[writer].pieces->map.output_count == 1;
    int64_t saving = operand_bytes(&cone, cone.map.input_count) + (alone ? piece_input_bytes(&cone) + LAUNCH_BYTES : 0);
    double spare_work = alone ? work_of(&cone) : 0;
    for (int i = 0; i < count; i++) {
        if (!same_part(trace, writer, readers[i]) || !substitute(trace, &cone, readers[i], &candidates[i]))
            return;
        const Piece *old = reader_piece(&trace->steps.items[readers[i]]);
        saving -= piece_input_bytes(&candidates[i]) - piece_input_bytes(old);
        spare_work -= work_of(&candidates[i]) - work_of(old);
    }
    if (saving <= 0 || -spare_work > CHEAP * (double)saving / (2 * sizeof(float)))
        return;
    for (int i = 0; i < count; i++)
        replace_piece(trace, readers[i], &candidates[i]);
    if (alone && !trace->error)
        step_kill(trace, writer);
}

void inline_producers(Trace *trace) {
    Piece candidates[MOST_READERS];
    for (int value = 0; value < trace->values.count && !trace->error; value++)
        if (trace->values.items[value].role == ROLE_TEMPORARY || trace->values.items[value].role == ROLE_DERIVED)
            inline_value(trace, value, candidates);
    drop_dead_work(trace);
}

// Where the reader already loads what the value is made from, as a gradient often does.
static bool recompute_one(Trace *trace, int reader) {
    const Piece *piece = reader_piece(&trace->steps.items[reader]);
    for (int operand = 0; piece && operand < piece->map.input_count; operand++) {
        const int value = piece->uses[operand].value;
        Piece cone, candidate;
        if (value < 0 || !operand_is_full(&piece->map, operand) || !cone_of(trace, value, &cone) ||
            is_searched(trace, value) || !substitute(trace, &cone, reader, &candidate))
            continue;
        const int64_t saving = piece_input_bytes(piece) - piece_input_bytes(&candidate);
        if (2 * saving > operand_bytes(piece, operand) && piece_cost(&candidate) - piece_cost(piece) <= CHEAP / 2) {
            replace_piece(trace, reader, &candidate);
            return true;
        }
    }
    return false;
}

void recompute_cheap_values(Trace *trace) {
    for (int reader = 0; reader < trace->steps.count; reader++)
        while (!trace->error && recompute_one(trace, reader))
            ;
}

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
        (count > 1 && piece_cost(&cone) > CHEAP))
        return;
    const int64_t stored = operand_bytes(&cone, cone.map.input_count), loaded = piece_input_bytes(&cone);
    if (count * loaded >= loaded + (count + 1) * stored)
        return;
    for (int i = 0; i < count; i++)
        if (!make_prologues(trace, &cone, readers[i], prologues[i], &offered[i]))
            return;
    for (int i = 0; i < count; i++) {
        Kernel *kernel = step_prepare(trace, &offered[i]);
        release(kernel);
        if (!kernel)
            return;
    }
    for (int i = 0; i < count; i++)
        install_prologues(trace, readers[i], &offered[i]);
    step_kill(trace, writer);
}

void offer_prologues(Trace *trace) {
    for (int value = 0; value < trace->values.count && !trace->error; value++)
        if (trace->values.items[value].role == ROLE_TEMPORARY)
            offer_value(trace, value);
}
