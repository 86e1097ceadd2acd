// Fusing two maps into one, by copying the instructions that the wanted outputs need.
#include "base/object.h"
#include "core/plan/ir/bound_map.h"

typedef struct {
    BoundMap *fused;
    const BoundMap *sources[2];
    bool exact;
    int moved[2][MAP_MAX_CODE]; // an instruction's new position plus one
} Fuser;

static int add_input(BoundMap *fused, const BoundMap *source, int operand) {
    Map *map = &fused->map;
    for (int i = 0; i < map->input_count; i++)
        if (operands_coincide(fused, i, source, operand))
            return i;
    if (map->input_count == MAP_MAX_OPERANDS)
        return -1;
    map->operands[map->input_count] = source->map.operands[operand];
    fused->uses[map->input_count] = source->uses[operand];
    return map->input_count++;
}

// The output of `first` that stores exactly this operand of `second`, or -1.
static int stored_by(const BoundMap *first, const BoundMap *second, int operand) {
    for (int i = first ? first->map.input_count : 0; first && i < map_operand_count(&first->map); i++)
        if (!first->map.operands[i].reduce && operands_coincide(first, i, second, operand))
            return i;
    return -1;
}

static int import(Fuser *fuser, int side, int position);

static int import_load(Fuser *fuser, int side, const Instruction *load) {
    Map *map = &fuser->fused->map;
    const BoundMap *source = fuser->sources[side], *first = fuser->sources[0];
    const int output = side ? stored_by(first, source, load->a) : -1;
    if (output < 0)
        return map_emit(map, CODE_LOAD, load->lane, add_input(fuser->fused, source, load->a), 0, 0, 0);
    const Operand *stored = &first->map.operands[output];
    // What was only copied is loaded straight into the reader's lane, as an integer product's sums are into floats.
    const Instruction *origin = &first->map.code[stored->value];
    if (origin->code == CODE_LOAD && origin->lane == dtype_lane(stored->dtype) &&
        first->map.operands[origin->a].dtype == stored->dtype)
        return map_emit(map, CODE_LOAD, load->lane, add_input(fuser->fused, first, origin->a), 0, 0, 0);
    const int value = import(fuser, 0, stored->value);
    if (value < 0)
        return -1;
    const bool is_conversion = first->map.code[stored->value].code == CODE_LOAD; // an explicit cast must round
    const bool stays_wide = !fuser->exact && !is_conversion && dtype_is_float(stored->dtype);
    const DType through = stays_wide ? dtype_lane(stored->dtype) : stored->dtype;
    if (through == load->lane && map->code[value].lane == load->lane)
        return value;
    return map_emit(map, CODE_CAST, load->lane, value, through, 0, 0);
}

static int import(Fuser *fuser, int side, int position) {
    int *moved = &fuser->moved[side][position];
    if (*moved)
        return *moved - 1;
    const Instruction *instruction = &fuser->sources[side]->map.code[position];
    int args[] = {instruction->a, instruction->b, instruction->c}, value;
    for (int arg = 0; arg < code_arity(instruction->code); arg++)
        if ((args[arg] = import(fuser, side, args[arg])) < 0)
            return -1;
    if (instruction->code == CODE_LOAD)
        value = import_load(fuser, side, instruction);
    else
        value = map_emit(&fuser->fused->map, instruction->code, instruction->lane, args[0], args[1], args[2],
                         instruction->constant);
    *moved = value + 1;
    return value;
}

// A copy of stored integers stores what they were made from, and so needs no lane of integers.
static int import_output(Fuser *fuser, int side, const Operand *output) {
    const Instruction *value = &fuser->sources[side]->map.code[output->value];
    const bool copies = side && !output->reduce && value->code == CODE_LOAD && value->lane == BK_I64;
    const int origin = copies ? stored_by(fuser->sources[0], fuser->sources[1], value->a) : -1;
    const Operand *stored = origin < 0 ? NULL : &fuser->sources[0]->map.operands[origin];
    return stored && stored->dtype == output->dtype && !dtype_is_float(output->dtype)
               ? import(fuser, 0, stored->value)
               : import(fuser, side, output->value);
}

static bool reduce_alike(const Map *map, const Operand *a, const Operand *b) {
    for (int axis = 0; axis < map->rank && a->reduce && b->reduce; axis++)
        if (map->shape[axis] > 1 && !a->strides[axis] != !b->strides[axis])
            return false;
    return true;
}

// False if the result would depend on the order in which elements are visited.
static bool is_sound(const BoundMap *bound) {
    const Map *map = &bound->map;
    for (int output = map->input_count; output < map_operand_count(map); output++)
        for (int other = 0; other < output; other++) {
            const bool updates = other < map->input_count && !map->operands[output].reduce &&
                                 operands_coincide(bound, output, bound, other);
            if ((bound->uses[output].value == bound->uses[other].value && !updates) ||
                !reduce_alike(map, &map->operands[output], &map->operands[other]))
                return false;
        }
    return true;
}

static bool fuse(Fuser *fuser, const uint32_t kept[2]) {
    BoundMap *fused = fuser->fused;
    *fused = (BoundMap){.map.rank = fuser->sources[1]->map.rank};
    memcpy(fused->map.shape, fuser->sources[1]->map.shape, sizeof fused->map.shape);
    Operand outputs[2 * MAP_MAX_OPERANDS];
    Use uses[2 * MAP_MAX_OPERANDS];
    int count = 0;
    for (int side = 0; side < 2; side++)
        if (fuser->sources[side] && fuser->sources[side]->map.input_count &&
            fuser->sources[side]->uses[0].value == RAW_RESULT)
            add_input(fused, fuser->sources[side], 0);
    for (int side = 0; side < 2; side++) {
        const BoundMap *source = fuser->sources[side];
        for (int i = 0; source && i < source->map.output_count; i++) {
            const int operand = source->map.input_count + i;
            if (!(kept[side] >> i & 1) || (side == 0 && stored_by(fuser->sources[1], source, operand) >= 0))
                continue; // not wanted, or overwritten
            outputs[count] = source->map.operands[operand];
            uses[count] = source->uses[operand];
            if ((outputs[count++].value = import_output(fuser, side, &source->map.operands[operand])) < 0)
                return false;
        }
    }
    if (fused->map.input_count + count > MAP_MAX_OPERANDS)
        return false;
    memcpy(fused->map.operands + fused->map.input_count, outputs, (size_t)count * sizeof *outputs);
    memcpy(fused->uses + fused->map.input_count, uses, (size_t)count * sizeof *uses);
    fused->map.output_count = count;
    return true;
}

bool fuse_maps(BoundMap *fused, const BoundMap *first, uint32_t first_outputs, const BoundMap *second,
               uint32_t second_outputs, bool exact) {
    Fuser fuser = {fused, {first, second}, exact};
    return fuse(&fuser, (uint32_t[]){first_outputs, second_outputs}) && is_sound(fused);
}

void prune_outputs(BoundMap *bound, uint32_t outputs) {
    const BoundMap whole = *bound;
    Fuser fuser = {bound, {NULL, &whole}};
    fuse(&fuser, (uint32_t[]){0, outputs});
}
