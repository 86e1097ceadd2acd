#include "core/launch/maps.h"

#include <stdlib.h>

#include "base/object.h"

static bool same_instruction(const Instruction *a, const Instruction *b) {
    uint64_t left[2], right[2]; // as bits, so that NaN equals itself and 0 differs from -0
    _Static_assert(sizeof left == sizeof *a, "an instruction has no padding");
    memcpy(left, a, sizeof left);
    memcpy(right, b, sizeof right);
    return left[0] == right[0] && left[1] == right[1];
}

int map_emit(Map *map, int code, DType lane, int a, int b, int c, double constant) {
    if (a < 0 || b < 0 || c < 0)
        return -1;
    const Instruction instruction = {(uint8_t)code, (uint8_t)lane, (uint16_t)a, (uint16_t)b, (uint16_t)c, constant};
    for (int i = 0; i < map->length; i++)
        if (same_instruction(&map->code[i], &instruction))
            return i;
    if (map->length == MAP_MAX_CODE)
        return -1;
    map->code[map->length] = instruction;
    return map->length++;
}

// Positive if axis `a` should be the faster. The first operand that walks both decides, stored outputs first.
static int compare_axes(const Map *map, int a, int b) {
    const int count = map_operand_count(map);
    for (int turn = 0; turn < 2 * count; turn++) {
        const Operand *operand = &map->operands[(turn + map->input_count) % count];
        const int64_t left = llabs(operand->strides[a]), right = llabs(operand->strides[b]);
        const bool has_its_turn = operand->kind == OPERAND_MEMORY && (turn >= count || !operand->reduce);
        if (has_its_turn && left && right && left != right)
            return left < right ? 1 : -1;
    }
    return 0;
}

void map_normalize(Map *map) {
    int order[MAX_RANK], count = 0;
    for (int axis = 0; axis < map->rank; axis++) {
        if (map->shape[axis] == 1)
            continue;
        int place = count;
        for (int before = count - 1; before >= 0; before--) {
            const int verdict = compare_axes(map, order[before], axis);
            if (verdict < 0)
                break;
            place = verdict > 0 ? before : place;
        }
        memmove(order + place + 1, order + place, (size_t)(count++ - place) * sizeof *order);
        order[place] = axis;
    }

    int rank = 0, innermost[MAX_RANK]; // of each merged axis, whose strides it takes
    int64_t shape[MAX_RANK] = {1};
    for (int i = 0; i < count; i++) {
        if (!i || !axes_merge(map, order[i - 1], order[i]))
            shape[rank++] = 1;
        shape[rank - 1] *= map->shape[order[i]];
        innermost[rank - 1] = order[i];
    }
    for (int i = 0; i < map_operand_count(map); i++) {
        int64_t strides[MAX_RANK] = {!rank && i >= map->input_count && !map->operands[i].reduce};
        for (int axis = 0; axis < rank; axis++)
            strides[axis] = map->operands[i].strides[innermost[axis]];
        memcpy(map->operands[i].strides, strides, sizeof strides);
    }
    memcpy(map->shape, shape, sizeof shape);
    map->rank = MAX(rank, 1);
}

bool maps_are_alike(const Map *a, const Map *b) {
    if (a->input_count != b->input_count || a->output_count != b->output_count || a->length != b->length ||
        map_reduces(a) || map_reduces(b))
        return false;
    for (int i = 0; i < map_operand_count(a); i++) {
        const Operand *left = &a->operands[i], *right = &b->operands[i];
        if (left->kind != right->kind || left->dtype != right->dtype || left->value != right->value)
            return false;
    }
    for (int i = 0; i < a->length; i++)
        if (!same_instruction(&a->code[i], &b->code[i]))
            return false;
    return true;
}
