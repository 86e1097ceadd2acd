#include "core/plan/ir/bound_map.h"

#include <stdlib.h>

#include "base/object.h"

BoundMap matrix_copy(int64_t rows, int64_t channels, DType dtype, int alignment, Use from, Use to) {
    const Operand dense = {OPERAND_MEMORY, (uint8_t)dtype, (uint8_t)alignment, .strides = {channels, 1}};
    return (BoundMap){{2, 1, 1, 1, {rows, channels}, {dense, dense}, {{CODE_LOAD, (uint8_t)dtype_lane(dtype)}}},
                      {from, to}};
}

int64_t operand_elements(const Map *map, int operand) {
    int64_t count = 1;
    for (int axis = 0; axis < map->rank; axis++)
        count *= map->operands[operand].strides[axis] ? map->shape[axis] : 1;
    return count;
}

bool operand_is_full(const Map *map, int operand) {
    return map->operands[operand].kind != OPERAND_SCALAR &&
           operand_elements(map, operand) == shape_product(map->shape, map->rank);
}

int64_t operand_bytes(const BoundMap *bound, int operand) {
    if (bound->uses[operand].value < 0)
        return 0;
    return operand_elements(&bound->map, operand) * dtype_size(bound->map.operands[operand].dtype);
}

int64_t input_bytes(const BoundMap *bound) {
    int64_t bytes = 0;
    for (int i = 0; i < bound->map.input_count; i++)
        bytes += operand_bytes(bound, i);
    return bytes;
}

bool operands_coincide(const BoundMap *a, int in_a, const BoundMap *b, int in_b) {
    const Operand *left = &a->map.operands[in_a], *right = &b->map.operands[in_b];
    const Use *first = &a->uses[in_a], *second = &b->uses[in_b];
    for (int axis = 0; axis < a->map.rank; axis++)
        if (a->map.shape[axis] > 1 && left->strides[axis] != right->strides[axis])
            return false;
    return left->kind == right->kind && left->dtype == right->dtype && left->rotated == right->rotated &&
           first->value == second->value && first->number == second->number &&
           first->arg.integer == second->arg.integer;
}

// The bytes that an operand reaches, as offsets modulo `period`. False if they wrap around it.
static bool find_span(const BoundMap *bound, int number, int64_t period, int64_t span[2]) {
    const Map *map = &bound->map;
    const int64_t size = dtype_size(map->operands[number].dtype);
    span[0] = bound->uses[number].arg.integer % period;
    span[1] = span[0] + size;
    for (int axis = 0; axis < map->rank; axis++) {
        const int64_t step = map->operands[number].strides[axis] * size;
        if (step % period)
            span[step > 0] += step * (map->shape[axis] - 1);
    }
    return span[0] >= 0 && span[1] <= period;
}

// Slices of one tensor lie apart within each step of the axis outside the one that was sliced.
bool operands_are_disjoint(const BoundMap *a, int in_a, const BoundMap *b, int in_b) {
    const Operand *operand = &a->map.operands[in_a];
    for (int axis = -1; axis < a->map.rank; axis++) {
        const int64_t period = axis < 0 ? INT64_MAX : llabs(operand->strides[axis]) * dtype_size(operand->dtype);
        int64_t first[2], second[2];
        if (period && find_span(a, in_a, period, first) && find_span(b, in_b, period, second) &&
            (first[1] <= second[0] || second[1] <= first[0]))
            return true;
    }
    return false;
}

bool is_plain_copy(const BoundMap *bound) {
    const Map *map = &bound->map;
    return map->input_count == 1 && map->output_count == 1 && map->length == 1 && bound->uses[0].value >= 0 &&
           map->operands[0].dtype == map->operands[1].dtype &&
           map->code[0].lane == dtype_lane(map->operands[0].dtype) && !map_reduces(map);
}

bool uses_instruction(const BoundMap *bound, int code) {
    for (int i = 0; i < bound->map.length; i++)
        if (bound->map.code[i].code == code)
            return true;
    return false;
}

bool takes_extreme(const BoundMap *bound) {
    for (int i = bound->map.input_count; i < map_operand_count(&bound->map); i++)
        if (bound->map.operands[i].reduce == REDUCE_MAX || bound->map.operands[i].reduce == REDUCE_MIN)
            return true;
    return false;
}

// In additions.
enum { DIVISION_COST = 5, TRANSCENDENTAL_COST = 16 };

static int code_cost(int code) {
    if (code == CODE_LOAD || code == CODE_CONSTANT || code == CODE_CAST)
        return 0;
    if (code == CODE_DIV || code == CODE_SQRT || code == CODE_RSQRT)
        return DIVISION_COST;
    const bool transcendental = code >= CODE_EXP && code <= CODE_SIGMOID;
    return transcendental || code == CODE_UNIFORM || (code >= CODE_FMOD && code <= CODE_ATAN2) ? TRANSCENDENTAL_COST
                                                                                               : 1;
}

int cost_per_element(const BoundMap *bound) {
    const Map *map = &bound->map;
    uint32_t axes[MAP_MAX_CODE], all = 0; // those that a value varies along
    for (int axis = 0; axis < map->rank; axis++)
        all |= (uint32_t)(map->shape[axis] > 1) << axis;
    int cost = 0;
    for (int i = 0; i < map->length; i++) {
        const Instruction *instruction = &map->code[i];
        const int args[] = {instruction->a, instruction->b, instruction->c};
        axes[i] = 0;
        for (int axis = 0; axis < map->rank && instruction->code == CODE_LOAD; axis++)
            axes[i] |= (uint32_t)(map->operands[instruction->a].strides[axis] != 0) << axis & all;
        for (int arg = 0; arg < code_arity(instruction->code); arg++)
            axes[i] |= axes[args[arg]];
        if (axes[i] == all || __builtin_popcount(axes[i]) > 1)
            cost += code_cost(instruction->code);
    }
    return cost;
}

bool suits_offer(const BoundMap *bound) {
    const Map *map = &bound->map;
    for (int i = 0; i < map_operand_count(map); i++) {
        const Operand *operand = &map->operands[i];
        const int64_t across = operand->strides[1];
        if (operand->kind == OPERAND_MEMORY && across != 1 && (across != 0 || i >= map->input_count))
            return false;
        if (operand->reduce && operand->strides[0])
            return false;
    }
    return map->rank == 2 && !uses_instruction(bound, CODE_CHECK);
}

bool split_axis(Map *map, int axis, int64_t inner) {
    if (map->rank == MAX_RANK)
        return false;
    const size_t moved = (size_t)(map->rank++ - axis) * sizeof(int64_t);
    memmove(&map->shape[axis + 1], &map->shape[axis], moved);
    map->shape[axis] /= inner;
    map->shape[axis + 1] = inner;
    for (int i = 0; i < map_operand_count(map); i++) {
        int64_t *strides = map->operands[i].strides;
        memmove(&strides[axis + 1], &strides[axis], moved);
        strides[axis] *= inner;
    }
    return true;
}

// An operand's axes as a mixed radix, largest stride first: the digits of an offset are its position in the space.
typedef struct {
    int count, axes[MAX_RANK];
    int64_t weights[MAX_RANK];
} Radix;

static bool find_radix(const Map *map, const Operand *operand, Radix *radix) {
    radix->count = 0;
    for (int axis = 0; axis < map->rank; axis++) {
        if (map->shape[axis] == 1)
            continue;
        int at = radix->count++;
        for (; at && radix->weights[at - 1] < operand->strides[axis]; at--) {
            radix->weights[at] = radix->weights[at - 1];
            radix->axes[at] = radix->axes[at - 1];
        }
        radix->weights[at] = operand->strides[axis];
        radix->axes[at] = axis;
    }
    int64_t least = 1;
    for (int i = radix->count - 1; i >= 0; i--) {
        if (radix->weights[i] < least)
            return false;
        least = radix->weights[i] * map->shape[radix->axes[i]];
    }
    return true;
}

bool operand_overlaps(const Map *map, int operand) {
    Map walked = {.rank = map->rank};
    for (int axis = 0; axis < map->rank; axis++) {
        walked.operands[0].strides[axis] = llabs(map->operands[operand].strides[axis]);
        walked.shape[axis] = walked.operands[0].strides[axis] ? map->shape[axis] : 1;
    }
    return !find_radix(&walked, walked.operands, &(Radix){0});
}

static bool to_digits(const Radix *radix, int64_t offset, int64_t *digits) {
    for (int i = 0; i < radix->count; i++) {
        digits[i] = offset / radix->weights[i];
        offset %= radix->weights[i];
    }
    return offset == 0;
}

static int64_t from_digits(const Radix *radix, const int64_t *digits, const int64_t *strides) {
    int64_t offset = 0;
    for (int i = 0; i < radix->count; i++)
        offset += digits[i] * strides[radix->axes[i]];
    return offset;
}

static bool split_at_digits(Map *map, const Operand *operand, const Radix *radix) {
    for (int i = 0; i < radix->count; i++)
        for (int axis = 0; axis < map->rank; axis++) {
            const int64_t stride = llabs(operand->strides[axis]), weight = radix->weights[i];
            if (stride && stride < weight && weight % stride == 0 && map->shape[axis] > weight / stride &&
                map->shape[axis] % (weight / stride) == 0 && !split_axis(map, axis, weight / stride))
                return false;
        }
    return true;
}

bool align_maps(BoundMap *base, int base_operand, BoundMap *other, int other_operand) {
    Map *space = &base->map, *map = &other->map;
    const Operand *walker = &space->operands[base_operand];
    const int64_t distance = base->uses[base_operand].arg.integer - other->uses[other_operand].arg.integer;
    Radix radix;
    int64_t start[MAX_RANK], steps[MAX_RANK][MAX_RANK] = {{0}};
    if (walker->dtype != map->operands[other_operand].dtype ||
        !find_radix(map, &map->operands[other_operand], &radix) || !split_at_digits(space, walker, &radix) ||
        !to_digits(&radix, distance / dtype_size(walker->dtype), start))
        return false;
    for (int axis = 0; axis < space->rank; axis++)
        if (space->shape[axis] > 1 && !to_digits(&radix, walker->strides[axis], steps[axis]))
            return false;
    for (int i = 0; i < radix.count; i++) {
        int64_t reach[2] = {start[i], start[i]};
        for (int axis = 0; axis < space->rank; axis++)
            reach[steps[axis][i] > 0] += steps[axis][i] * (space->shape[axis] - 1);
        if (reach[0] < 0 || reach[1] >= map->shape[radix.axes[i]])
            return false;
    }
    for (int i = 0; i < map_operand_count(map); i++) {
        Operand *operand = &map->operands[i];
        const int64_t unit = operand->kind == OPERAND_MEMORY ? dtype_size(operand->dtype) : 1;
        const int64_t shift = from_digits(&radix, start, operand->strides) * unit;
        int64_t strides[MAX_RANK] = {0};
        for (int axis = 0; axis < space->rank; axis++)
            strides[axis] = from_digits(&radix, steps[axis], operand->strides);
        memcpy(operand->strides, strides, sizeof strides);
        other->uses[i].arg.integer += shift;
        if (operand->alignment)
            operand->alignment = (uint8_t)(1 << __builtin_ctzll((uint64_t)shift | operand->alignment));
    }
    map->rank = space->rank;
    memcpy(map->shape, space->shape, sizeof map->shape);
    return true;
}
