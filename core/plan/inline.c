// Computing a value where it is read, instead of storing it.
#include "core/plan/cone.h"

enum { LAUNCH_BYTES = 8192 }; // what a kernel call is worth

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
    if (saving <= 0 || -spare_work > cheap_cost(trace, writer) * (double)saving / (2 * sizeof(float)))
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
        if (2 * saving > operand_bytes(piece, operand) &&
            piece_cost(&candidate) - piece_cost(piece) <= cheap_cost(trace, reader) / 2) {
            replace_piece(trace, reader, &candidate);
            return true;
        }
    }
    return false;
}

void recompute_cheap_values(Trace *trace) {
    for (int reader = 0; reader < trace->steps.count; reader++)
        while (!trace->error && recompute_one(trace, reader))
            continue;
}

// The one output that an epilogue stores, if it could as well hold the raw result; else -1.
static int sole_stored_output(const Trace *trace, const Piece *epilogue, int position) {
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
    const bool fits = trace->values.items[value].role == ROLE_TEMPORARY && sole_writer(trace, value) == position &&
                      map->code[map->operands[found].value].code != CODE_LOAD && !is_searched(trace, value);
    return fits ? found : -1;
}

static void keep_raw(Trace *trace, int position, Piece candidates[MOST_READERS]) {
    const Piece epilogue = *trace->steps.items[position].epilogue;
    const int output = sole_stored_output(trace, &epilogue, position);
    int readers[MOST_READERS];
    const int count = output < 0 ? 0 : list_readers(trace, epilogue.uses[output].value, readers);
    if (count < 1)
        return;
    const uint32_t bit = 1U << (output - epilogue.map.input_count);
    const Piece store = store_of_raw_result(trace, position);
    Piece cone = epilogue, woven;
    cone.uses[0] = store.uses[1];
    piece_prune(&cone, bit);
    for (int i = 0; i < count; i++) {
        const Piece *old = reader_piece(&trace->steps.items[readers[i]]);
        if (trace->error || !substitute(trace, &cone, readers[i], &candidates[i]) ||
            piece_input_bytes(&candidates[i]) - piece_input_bytes(old) > operand_bytes(&epilogue, output) / 4 ||
            piece_cost(&cone) > cheap_cost(trace, position) / 2)
            return;
    }
    if (!piece_weave(&woven, &store, ALL_OUTPUTS, &epilogue, ~bit, true))
        return;
    for (int i = 0; i < count; i++)
        replace_piece(trace, readers[i], &candidates[i]);
    replace_piece(trace, position, &woven);
}

// Any backend but the CPU's may run an epilogue as a pass of its own, which is shorter if it only reduces.
void keep_raw_results(Trace *trace) {
    Piece candidates[MOST_READERS];
    for (int position = 0; position < trace->steps.count && !trace->error; position++) {
        const Step *step = &trace->steps.items[position];
        if (step->epilogue && step->device->backend != &cpu_backend)
            keep_raw(trace, position, candidates);
    }
}
