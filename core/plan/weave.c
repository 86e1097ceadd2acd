// Weaving two pieces into one.
#include "base/object.h"
#include "core/plan/piece.h"

typedef struct {
    Piece *woven;
    const Piece *sources[2];
    bool exact;
    int moved[2][MAP_MAX_CODE]; // an instruction's new position plus one
} Loom;

static int add_input(Piece *woven, const Piece *source, int operand) {
    Map *map = &woven->map;
    for (int i = 0; i < map->input_count; i++)
        if (operands_coincide(woven, i, source, operand))
            return i;
    if (map->input_count == MAP_MAX_OPERANDS)
        return -1;
    map->operands[map->input_count] = source->map.operands[operand];
    woven->uses[map->input_count] = source->uses[operand];
    return map->input_count++;
}

// The output of `first` that stores exactly this operand of `second`, or -1.
static int stored_by(const Piece *first, const Piece *second, int operand) {
    for (int i = first ? first->map.input_count : 0; first && i < map_operand_count(&first->map); i++)
        if (!first->map.operands[i].reduce && operands_coincide(first, i, second, operand))
            return i;
    return -1;
}

static int import(Loom *loom, int side, int position);

static int import_load(Loom *loom, int side, const Instruction *load) {
    Map *map = &loom->woven->map;
    const Piece *source = loom->sources[side], *first = loom->sources[0];
    const int output = side ? stored_by(first, source, load->a) : -1;
    if (output < 0)
        return map_emit(map, CODE_LOAD, load->lane, add_input(loom->woven, source, load->a), 0, 0, 0);
    const Operand *stored = &first->map.operands[output];
    const int value = import(loom, 0, stored->value);
    if (value < 0)
        return -1;
    const bool is_conversion = first->map.code[stored->value].code == CODE_LOAD; // then rounding is the point
    const bool stays_wide = !loom->exact && !is_conversion && dtype_is_float(stored->dtype);
    const DType through = stays_wide ? dtype_lane(stored->dtype) : stored->dtype;
    if (through == load->lane && map->code[value].lane == load->lane)
        return value;
    return map_emit(map, CODE_CAST, load->lane, value, through, 0, 0);
}

static int import(Loom *loom, int side, int position) {
    int *moved = &loom->moved[side][position];
    if (*moved)
        return *moved - 1;
    const Instruction *instruction = &loom->sources[side]->map.code[position];
    int args[] = {instruction->a, instruction->b, instruction->c}, value;
    for (int arg = 0; arg < code_arity(instruction->code); arg++)
        if ((args[arg] = import(loom, side, args[arg])) < 0)
            return -1;
    if (instruction->code == CODE_LOAD)
        value = import_load(loom, side, instruction);
    else
        value = map_emit(&loom->woven->map, instruction->code, instruction->lane, args[0], args[1], args[2],
                         instruction->constant);
    *moved = value + 1;
    return value;
}

static bool reduce_alike(const Map *map, const Operand *a, const Operand *b) {
    for (int axis = 0; axis < map->rank && a->reduce && b->reduce; axis++)
        if (map->shape[axis] > 1 && !a->strides[axis] != !b->strides[axis])
            return false;
    return true;
}

static bool is_sound(const Piece *piece) {
    const Map *map = &piece->map;
    for (int output = map->input_count; output < map_operand_count(map); output++)
        for (int other = 0; other < output; other++) {
            const bool updates = other < map->input_count && !map->operands[output].reduce &&
                                 operands_coincide(piece, output, piece, other);
            if ((piece->uses[output].value == piece->uses[other].value && !updates) ||
                !reduce_alike(map, &map->operands[output], &map->operands[other]))
                return false;
        }
    return true;
}

static bool weave(Loom *loom, const uint32_t kept[2]) {
    Piece *woven = loom->woven;
    *woven = (Piece){.map.rank = loom->sources[1]->map.rank};
    memcpy(woven->map.shape, loom->sources[1]->map.shape, sizeof woven->map.shape);
    Operand outputs[2 * MAP_MAX_OPERANDS];
    Use uses[2 * MAP_MAX_OPERANDS];
    int count = 0;
    for (int side = 0; side < 2; side++)
        if (loom->sources[side] && loom->sources[side]->map.input_count &&
            loom->sources[side]->uses[0].value == RAW_RESULT)
            add_input(woven, loom->sources[side], 0);
    for (int side = 0; side < 2; side++) {
        const Piece *source = loom->sources[side];
        for (int i = 0; source && i < source->map.output_count; i++) {
            const int operand = source->map.input_count + i;
            if (!(kept[side] >> i & 1) || (side == 0 && stored_by(loom->sources[1], source, operand) >= 0))
                continue; // not wanted, or overwritten
            outputs[count] = source->map.operands[operand];
            uses[count] = source->uses[operand];
            if ((outputs[count++].value = import(loom, side, source->map.operands[operand].value)) < 0)
                return false;
        }
    }
    if (woven->map.input_count + count > MAP_MAX_OPERANDS)
        return false;
    memcpy(woven->map.operands + woven->map.input_count, outputs, (size_t)count * sizeof *outputs);
    memcpy(woven->uses + woven->map.input_count, uses, (size_t)count * sizeof *uses);
    woven->map.output_count = count;
    return true;
}

bool piece_weave(Piece *woven, const Piece *first, uint32_t first_outputs, const Piece *second, uint32_t second_outputs,
                 bool exact) {
    Loom loom = {woven, {first, second}, exact};
    return weave(&loom, (uint32_t[]){first_outputs, second_outputs}) && is_sound(woven);
}

void piece_prune(Piece *piece, uint32_t outputs) {
    const Piece whole = *piece;
    Loom loom = {piece, {NULL, &whole}};
    weave(&loom, (uint32_t[]){0, outputs});
}
