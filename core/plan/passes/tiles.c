// The gradient of a slice is zero outside it. Where two such values are added and their parts tile the result, the
// parts can be stored side by side, with no zeros and no sum.
#include "core/plan/passes/passes.h"

enum { MOST_WRITERS = 32 };

typedef struct {
    int fills[MOST_WRITERS], fill_count, parts[MOST_WRITERS], part_count; // steps
    int64_t bytes;                                                        // of all parts
} Tiling;

// Numbers are inputs of each run, so only a zero in the code counts.
static bool fills_with_zeros(const Map *map) {
    return map->length == 1 && map->code[0].code == CODE_CONSTANT && map->code[0].constant == 0;
}

static bool lie_apart(const Ir *ir, int step, int other) {
    const BoundMap *a = ir->steps.items[step].maps, *b = ir->steps.items[other].maps;
    return operands_are_disjoint(a, a->map.input_count, b, b->map.input_count);
}

// Adds the writers of a term of the sum at `position`. False unless they give zeros everywhere but in parts of their
// own.
static bool add_term(const Ir *ir, int number, int position, Tiling *tiling) {
    const Value *value = &ir->values.items[number];
    const int first_part = tiling->part_count, writers = value->accesses.count - 1;
    if (value->role != ROLE_TEMPORARY || writers < 2 || writers > MOST_WRITERS / 2)
        return false;
    for (const Access *access = value->accesses.items; access < value->accesses.items + writers; access++) {
        const Step *step = &ir->steps.items[access->step];
        if (!access->writes || access->step >= position || !step_is_map(step) || step->maps->map.output_count != 1 ||
            map_reduces(&step->maps->map) || !same_part(ir, access->step, position))
            return false;
        const bool is_fill = fills_with_zeros(&step->maps->map);
        for (int i = is_fill ? first_part : 0; i < tiling->part_count; i++)
            if (!lie_apart(ir, access->step, tiling->parts[i]))
                return false;
        if (is_fill) {
            tiling->fills[tiling->fill_count++] = access->step;
        } else {
            tiling->parts[tiling->part_count++] = access->step;
            tiling->bytes += operand_bytes(step->maps, step->maps->map.input_count);
        }
    }
    return true;
}

// Of two whole values of the result's type, which lie alike.
static bool is_plain_sum(const Ir *ir, const BoundMap *bound) {
    const Map *map = &bound->map;
    if (map->input_count != 2 || map->output_count != 1 || map->length != 3 || map_reduces(map) ||
        map->code[2].code != CODE_ADD || map->code[2].a == map->code[2].b ||
        bound->uses[0].value == bound->uses[1].value || bound->uses[0].arg.integer != bound->uses[1].arg.integer ||
        memcmp(map->operands[0].strides, map->operands[1].strides, (size_t)map->rank * sizeof(int64_t)) != 0)
        return false;
    for (int i = 0; i < 2; i++)
        if (bound->uses[i].value < 0 || map->operands[i].dtype != map->operands[2].dtype ||
            map->code[i].lane != dtype_lane(map->operands[i].dtype) ||
            (size_t)operand_bytes(bound, i) != ir->values.items[bound->uses[i].value].bytes)
            return false;
    return true;
}

static void tile_sum(Ir *ir, int position) {
    BoundMap sum = *ir->steps.items[position].maps;
    Tiling tiling = {0};
    if (!is_plain_sum(ir, &sum) || !add_term(ir, sum.uses[0].value, position, &tiling) ||
        !add_term(ir, sum.uses[1].value, position, &tiling) || tiling.bytes != operand_bytes(&sum, 0))
        return;
    for (int i = 0; i < tiling.fill_count; i++)
        step_kill(ir, tiling.fills[i]);
    const int kept = sum.uses[0].value, dropped = sum.uses[1].value;
    sum.map.operands[2].value = 0;
    sum.map.code[0].a = 0;
    prune_outputs(&sum, ALL_OUTPUTS);
    step_set_map(ir, position, position, &sum);
    rename_value(ir, dropped, kept);
}

void tile_sums(Ir *ir) {
    for (int position = 0; position < ir->steps.count && !ir->error; position++)
        if (step_is_map(&ir->steps.items[position]))
            tile_sum(ir, position);
}
