#include "core/plan/ir/row_map.h"

#include "backends/rows.h"

static void merge_row_axes(Map *map) {
    for (int outer = map->rank - 3; outer >= 0; outer--) {
        if (!axes_merge(map, outer, outer + 1))
            continue;
        const size_t moved = (size_t)(--map->rank - outer) * sizeof(int64_t);
        map->shape[outer + 1] *= map->shape[outer];
        memmove(&map->shape[outer], &map->shape[outer + 1], moved);
        for (int i = 0; i < map_operand_count(map); i++)
            memmove(&map->operands[i].strides[outer], &map->operands[i].strides[outer + 1], moved);
    }
}

void step_set_row_map(Ir *ir, int position, int model, const RowMap *rows) {
    step_set_map(ir, position, model, &rows->bound);
    if (ir->error)
        return;
    Step *step = &ir->steps.items[position];
    step->job.kind = JOB_ROW_MAP;
    step->job.rotations = rows->rotations;
    step->maps->map = rows->bound.map; // with its axes in their own order again
    merge_row_axes(&step->maps->map);
}

bool to_row_form(BoundMap *bound) {
    Map *map = &bound->map;
    for (int i = 0; i < map_operand_count(map); i++) {
        Operand *operand = &map->operands[i];
        const int64_t along = operand->strides[map->rank - 1];
        if (operand->kind == OPERAND_MEMORY && along != 0 && along != 1)
            return false;
        if (!operand->reduce)
            continue;
        const DType lane = map->code[operand->value].lane;
        if (lane == BK_I64 || (along ? operand->reduce != REDUCE_SUM || varies_by_row(map, operand)
                                     : !varies_with_every_row(map, operand)))
            return false;
        if (along)
            continue;
        if ((operand->value = map_emit(map, CODE_ROW, lane, operand->value, operand->reduce, 0, 0)) < 0)
            return false;
        operand->reduce = REDUCE_NONE;
    }
    return !uses_instruction(bound, CODE_CHECK);
}

// Whether it lies in memory in the map's own order, without gaps.
static bool is_dense(const Map *map, const Operand *operand) {
    for (int axis = 0; axis < map->rank; axis++)
        if (map->shape[axis] > 1 &&
            operand->strides[axis] != shape_product(map->shape + axis + 1, map->rank - axis - 1))
            return false;
    return true;
}

bool is_roll(const RowMap *rows) {
    const Map *map = &rows->bound.map;
    return is_plain_copy(&rows->bound) && map->operands[0].rotated && !map->operands[1].rotated &&
           is_dense(map, &map->operands[0]) && is_dense(map, &map->operands[1]);
}

bool rescale_rotations(Rotations *rotations, int64_t from_length, int64_t to_length) {
    for (Rotation *turn = rotations->items; turn < rotations->items + rotations->count; turn++) {
        if (turn->period * from_length % to_length || turn->shift * from_length % to_length)
            return false;
        *turn = (Rotation){turn->period * from_length / to_length, turn->shift * from_length / to_length};
    }
    return true;
}

static Rotations inverse_of(const Rotations *rotations) {
    Rotations inverse = {rotations->count};
    for (int64_t i = 0; i < rotations->count; i++) {
        const Rotation turn = rotations->items[rotations->count - 1 - i];
        inverse.items[i] = (Rotation){turn.period, turn.period - turn.shift};
    }
    return inverse;
}

// The operand that the roll shares with `base` is not rotated, so its other one is.
static bool align_roll(RowMap *base, int base_operand, RowMap *roll, int shared) {
    const Map *space = &base->bound.map;
    const Operand *walker = &space->operands[base_operand];
    Map *map = &roll->bound.map;
    if (!is_dense(space, walker) || !rescale_rotations(&roll->rotations, row_length(map), row_length(space)))
        return false;
    const Rotations needed = shared == 0 ? inverse_of(&roll->rotations) : roll->rotations;
    if (base->rotations.count && memcmp(&base->rotations, &needed, sizeof needed) != 0)
        return false;
    base->rotations = needed;
    map->rank = space->rank;
    memcpy(map->shape, space->shape, sizeof map->shape);
    for (int i = 0; i < 2; i++) {
        memcpy(map->operands[i].strides, walker->strides, sizeof walker->strides);
        map->operands[i].rotated = i != shared;
    }
    return true;
}

// A map that meets the base at a rotated operand runs in the rotated order altogether.
static bool align_plain(BoundMap *base, int base_operand, BoundMap *other, int other_operand) {
    Map *map = &other->map;
    const int64_t length = row_length(&base->map);
    const bool is_per_row = !varies_along_row(&base->map, &base->map.operands[base_operand]);
    if ((is_per_row && map_reduces(map)) || !align_maps(base, base_operand, other, other_operand) ||
        row_length(map) != length)
        return false;
    for (int i = 0; i < map_operand_count(map); i++)
        map->operands[i].rotated = base->map.operands[base_operand].rotated && varies_by_row(map, &map->operands[i]);
    return to_row_form(other);
}

bool align_rows(RowMap *base, int base_operand, RowMap *other, int other_operand) {
    const Map *space = &base->bound.map, *map = &other->bound.map;
    // Each position of `other` must be reached once: for each row of the base, or for each of its elements.
    if (!varies_with_every_row(space, &space->operands[base_operand]) || operand_overlaps(space, base_operand) ||
        operand_elements(space, base_operand) != shape_product(map->shape, map->rank))
        return false;
    const bool aligned = other->rotations.count ? align_roll(base, base_operand, other, other_operand)
                                                : align_plain(&base->bound, base_operand, &other->bound, other_operand);
    return aligned && operands_coincide(&base->bound, base_operand, &other->bound, other_operand);
}
