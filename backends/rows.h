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

static inline bool varies_with_every_row(const Map *map, const Operand *operand) {
    for (int axis = 0; axis < map->rank - 1; axis++)
        if (map->shape[axis] > 1 && !operand->strides[axis])
            return false;
    return true;
}

static inline int row_reduction_count(const Map *map) {
    int count = 0;
    for (int i = 0; i < map->length; i++)
        count += map->code[i].code == CODE_ROW;
    return count;
}

// Leaves backends room to pass row results, and parts of column sums, as operands of ordinary maps.
static inline bool row_map_fits(const Map *map) {
    int sums = 0;
    FOR_OUTPUTS(i, map) sums += map->operands[i].reduce != REDUCE_NONE;
    return map_operand_count(map) + row_reduction_count(map) + sums <= MAP_MAX_OPERANDS;
}

static inline DType output_lane(const Map *map, int operand) { return map->code[map->operands[operand].value].lane; }

// Backends sum columns in `parts`, each of which gives a row in the sum's lane. This map adds those up: it has one
// dense input and one output for each reduced output of the row map, in order.
static inline Map column_sum_map(const Map *map, int64_t parts) {
    Map total = {.rank = 2, .shape = {parts, row_length(map)}};
    FOR_OUTPUTS(i, map) total.input_count += map->operands[i].reduce != REDUCE_NONE;
    FOR_OUTPUTS(i, map) {
        const Operand *sum = &map->operands[i];
        if (!sum->reduce)
            continue;
        const int input = total.length++;
        total.code[input] = (Instruction){CODE_LOAD, output_lane(map, i), input};
        total.operands[input] = (Operand){OPERAND_MEMORY, output_lane(map, i), 16, .strides = {row_length(map), 1}};
        total.operands[total.input_count + total.output_count++] =
            (Operand){OPERAND_MEMORY, sum->dtype, sum->alignment, REDUCE_SUM, input, .strides = {0, 1}};
    }
    return total;
}
