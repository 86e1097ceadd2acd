// A run of instructions, lowered to operations that a vector unit has.
#pragma once

#include "backends/cpu/map/generate.h"

typedef enum {
    MICRO_LOAD,     // from `span`, which has `level`
    MICRO_CONSTANT, // from `address`
    MICRO_STORE,    // `a` to `span`
    MICRO_ADD,
    MICRO_SUB,
    MICRO_MUL,
    MICRO_DIV,
    MICRO_MIN, // a < b ? a : b
    MICRO_MAX, // a > b ? a : b
    MICRO_XOR,
    MICRO_AND_NOT, // ~a & b
    MICRO_SQRT,
    MICRO_ROUND,       // in the manner `immediate`
    MICRO_MUL_ADD,     // a * b + c
    MICRO_MUL_SUB,     // a * b - c
    MICRO_NEG_MUL_ADD, // c - a * b
    MICRO_BLEND,       // c ? b : a
    MICRO_KEEP,        // a ? b : 0
    MICRO_DROP,        // a ? 0 : b
    // These give masks.
    MICRO_COMPARE, // by the predicate `immediate`
    MICRO_BOTH,
    MICRO_EITHER,
} MicroCode;

enum { NO_MICRO = -1, MAX_MICROS = 8 * MAP_MAX_CODE };

typedef struct {
    uint8_t code, immediate, level;
    bool padded; // the span may be read and written to the end of its last vector
    int16_t a, b, c;
    uint16_t span;
    const void *address;
} Micro;

typedef struct {
    Micro items[MAX_MICROS];
    int count;
} Micros;

// All loads come before the first store to an operand.
void lower(const Run *run, Micros *micros);
