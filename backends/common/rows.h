// Finding the rows of a JOB_ROW_MAP.
#pragma once

#include "backends/job.h"

static inline int64_t row_length(const Map *map) { return map->shape[map->rank - 1]; }
static inline int64_t row_count(const Map *map) { return shape_product(map->shape, map->rank - 1); }

static inline int64_t rotated_row(const Rotations *rotations, int64_t row) {
    for (const Rotation *turn = rotations->items; turn < rotations->items + rotations->count; turn++)
        row += row % turn->period + turn->shift < turn->period ? turn->shift : turn->shift - turn->period;
    return row;
}

// The position of a row's first element.
static inline void row_index(const Map *map, int64_t row, int64_t *index) {
    index[map->rank - 1] = 0;
    for (int axis = map->rank - 2; axis >= 0; axis--) {
        index[axis] = row % map->shape[axis];
        row /= map->shape[axis];
    }
}

static inline bool varies_along_row(const Map *map, const Operand *operand) {
    return operand->kind != OPERAND_SCALAR && operand->strides[map->rank - 1];
}

static inline bool varies_by_row(const Map *map, const Operand *operand) {
    bool varies = false;
    for (int axis = 0; axis < map->rank - 1; axis++)
        varies |= map->shape[axis] > 1 && operand->strides[axis];
    return varies && operand->kind != OPERAND_SCALAR;
}
