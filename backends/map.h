// A map: one elementwise program over strided operands, whose outputs are stored or reduced.
// Copies, casts, activations, normalisation, losses, random numbers and optimizer updates are all maps.
#pragma once

#include "backends/instructions.h"
#include "base/dtype.h"

enum { MAX_RANK = BK_MAX_RANK, MAP_MAX_OPERANDS = 28, MAP_MAX_CODE = 120 };

typedef enum {
    CODE_LOAD,     // input operand number `a`, converted to the lane
    CODE_CONSTANT, // `constant`, converted to the lane
    CODE_CAST,     // value `a`, rounded to the type `b` as a store would, then converted to the lane
    CODE_ROW,      // only in a JOB_ROW_MAP, in a float lane: value `a`, reduced along the last axis by the Reduce `b`
    CODE_UNIFORM,  // random_uniform(key `a`, counter `b`); both are in the i64 lane, the result in a float lane
    CODE_CHECK,    // in the i64 lane: `a`, or 0 and an index fault unless 0 <= `a` < `b`
#define ROW(CODE, name, arity, floating, integer, gradients) CODE_##CODE,
    INSTRUCTIONS(ROW)
#undef ROW
        CODE_COUNT
} Code;

// Single assignment: `a`, `b` and `c` are positions of earlier instructions, in the same lane unless said above.
typedef struct {
    uint8_t code;
    uint8_t lane; // BK_F32, BK_F64 or BK_I64
    uint16_t a, b, c;
    double constant;
} Instruction;

typedef enum {
    OPERAND_MEMORY, // its Arg is the address of the element at index zero
    OPERAND_SCALAR, // its Arg is the value: `real` if the type is BK_F64, `integer` if BK_I64
    OPERAND_INDEX,  // no memory: the value is the Arg's `integer` plus the offset that the strides give
} OperandKind;

// Sums do not drift with length. Maxima and minima keep NaN. A mean of equal values is that value exactly, and a
// variance (the mean squared deviation) does not suffer from a large mean.
typedef enum { REDUCE_NONE, REDUCE_SUM, REDUCE_MAX, REDUCE_MIN, REDUCE_MEAN, REDUCE_VARIANCE } Reduce;

typedef struct {
    uint8_t kind;
    uint8_t dtype;
    uint8_t alignment;         // of the address, in bytes: a power of two up to 16
    uint8_t reduce;            // outputs only
    int16_t value;             // outputs only: the instruction whose value is stored or reduced
    int16_t rotated;           // only in a JOB_ROW_MAP: its rows are moved by the job's rotations
    int64_t strides[MAX_RANK]; // in elements; 0 along broadcast and reduced axes; an input's may be negative
} Operand;

// What a kernel is given for one operand at run time.
typedef union {
    void *pointer;
    double real;
    int64_t integer;
} Arg;

// The core hands over maps that are not empty, have rank 1 or more, and have their axes merged where possible and
// sorted with the fastest last. All reduced outputs reduce the same axes. An output either overlaps no input or is
// exactly an input, so all of an element's loads come before its stores.
//
// Formulas lean on the backend to compute what depends only on broadcast operands (a channel's scale, an
// optimizer's bias correction) outside the loop over elements.
typedef struct {
    int32_t rank, input_count, output_count, length;
    int64_t shape[MAX_RANK];
    Operand operands[MAP_MAX_OPERANDS]; // the inputs, then the outputs
    Instruction code[MAP_MAX_CODE];
} Map;

static inline int map_operand_count(const Map *map) { return map ? map->input_count + map->output_count : 0; }

#define FOR_OUTPUTS(i, map) for (int i = (map)->input_count; i < map_operand_count(map); i++)

// Whether every operand walks the two axes as it would walk one.
static inline bool axes_merge(const Map *map, int outer, int inner) {
    for (int i = 0; i < map_operand_count(map); i++)
        if (map->operands[i].strides[outer] != map->operands[i].strides[inner] * map->shape[inner])
            return false;
    return true;
}

static inline bool map_reduces(const Map *map) {
    for (int i = map->input_count; i < map_operand_count(map); i++)
        if (map->operands[i].reduce)
            return true;
    return false;
}

static inline int64_t shape_product(const int64_t *shape, int rank) {
    int64_t product = 1;
    for (int axis = 0; axis < rank; axis++)
        product *= shape[axis];
    return product;
}

// A map that copies or, with a `reduce`, sums. Both operands are aligned to 16 bytes.
static inline Map copy_map(int rank, const int64_t *shape, DType from, const int64_t *from_strides, DType to,
                           const int64_t *to_strides, Reduce reduce) {
    Map map = {.rank = rank, .input_count = 1, .output_count = 1, .length = 1};
    map.code[0] = (Instruction){.code = CODE_LOAD, .lane = (uint8_t)dtype_lane(from)};
    map.operands[0] = (Operand){.dtype = (uint8_t)from, .alignment = 16};
    map.operands[1] = (Operand){.dtype = (uint8_t)to, .alignment = 16, .reduce = (uint8_t)reduce};
    for (int axis = 0; axis < rank; axis++) {
        map.shape[axis] = shape[axis];
        map.operands[0].strides[axis] = from_strides[axis];
        map.operands[1].strides[axis] = to_strides[axis];
    }
    return map;
}

// How many of `a`, `b` and `c` name earlier instructions.
static inline int code_arity(int code) {
    static const uint8_t arities[CODE_COUNT] = {[CODE_CAST] = 1,
                                                [CODE_UNIFORM] = 2,
                                                [CODE_CHECK] = 2,
                                                [CODE_ROW] = 1,
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = (arity),
                                                INSTRUCTIONS(ROW)
#undef ROW
    };
    return arities[code];
}

static inline const char *code_name(int code) {
    static const char *const names[CODE_COUNT] = {"load",           "constant", "cast", "row", "uniform", "checked",
#define ROW(CODE, name, arity, floating, integer, gradients) #name,
                                                  INSTRUCTIONS(ROW)
#undef ROW
    };
    return names[code];
}
