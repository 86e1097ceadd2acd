// A run of instructions, lowered to the operations that x86's vector units have.
//
// A *body* works on a few vectors *abreast*, since one chain of dependent operations would leave the units idle. A
// value that varies along the columns has one micro for each of them, in a row, and is known by the first.
#pragma once

#include "backends/cpu/map/generate.h"

typedef enum {
    MICRO_LOAD,     // from `span`, which has `level`
    MICRO_CONSTANT, // number `span` of the constants
    MICRO_TOTAL,    // a register that starts at 0 and ends in `span`. The one micro that reads it also writes it
    MICRO_STORE,    // `a` to `span`

    // In the run's lane.
    MICRO_ADD,
    MICRO_SUB,
    MICRO_MUL,
    MICRO_DIV,
    MICRO_MIN, // a < b ? a : b
    MICRO_MAX, // a > b ? a : b
    MICRO_SQRT,
    MICRO_ROUND,       // in the manner `immediate`
    MICRO_MUL_ADD,     // a * b + c
    MICRO_MUL_SUB,     // a * b - c
    MICRO_NEG_MUL_ADD, // c - a * b
    MICRO_BLEND,       // c ? b : a
    MICRO_KEEP,        // a ? b : 0
    MICRO_DROP,        // a ? 0 : b

    // On bits, and on lanes of 32 bits.
    MICRO_AND,
    MICRO_AND_NOT, // ~a & b
    MICRO_XOR,
    MICRO_INT_ADD,
    MICRO_UNSIGNED_MIN,
    MICRO_SHIFT_LEFT, // by `immediate`
    MICRO_SHIFT_RIGHT,
    MICRO_SHIFT_RIGHT_SIGNED,
    MICRO_PERMUTE, // lane i is lane a[i] of b

    // Conversions. One to an integer gives INT32_MIN for NaN and for what is out of range.
    MICRO_FROM_INT,
    MICRO_ROUND_TO_INT,
    MICRO_TRUNC_TO_INT,
    MICRO_WIDEN_U8,
    MICRO_WIDEN_I8,
    MICRO_WIDEN_U16,
    MICRO_WIDEN_I16,
    MICRO_FROM_F16,
    MICRO_TO_F16,
    MICRO_PACK_TO_I16, // these saturate, and put a's half before b's in each 16 bytes
    MICRO_PACK_TO_U16,
    MICRO_PACK_TO_U8, // from i16

    // Only with AVX-512, in f32.
    MICRO_SCALE,        // a * 2^floor(b)
    MICRO_FRACTION,     // a, less a rounded in the manner `immediate`
    MICRO_RECIPROCAL,   // to 14 bits
    MICRO_TO_BF16,      // these two need AVX512-BF16, and take subnormal numbers for 0
    MICRO_PAIR_TO_BF16, // b's, then a's
    MICRO_FIX_UP,       // a, but where b is special, what the table c says
    MICRO_PICK_HALVES,  // 16 bits i are those numbered b[i] of a and c, end to end

    // On bytes, with AVX512-VBMI.
    MICRO_BYTE_PERMUTE, // byte i is byte a[i] of b
    MICRO_LOOK_UP,      // byte i is byte a[i] % 128 of b and c, end to end
    MICRO_BYTE_BLEND,   // c ? b : a

    // These give masks.
    MICRO_COMPARE, // by the predicate `immediate`
    MICRO_TEST,    // (a & b) != 0, only with AVX-512
    MICRO_BYTE_SIGNS,
    MICRO_BOTH,
    MICRO_EITHER,
    MICRO_CODE_COUNT
} MicroCode;

// The immediates of comparing and rounding.
enum { EQUAL = 0, UNORDERED = 3, NOT_EQUAL = 4, ORDERED_NOT_EQUAL = 0x0c, LESS = 0x11, LESS_OR_EQUAL = 0x12 };
enum { TO_NEAREST = 8, DOWNWARD, UPWARD, TOWARD_ZERO };

enum { NO_MICRO = -1, MAX_MICROS = 2048, MAX_CONSTANTS = 2 * MAP_MAX_CODE, MAX_ABREAST = 4 };

typedef int16_t Ref; // a position among the micros

typedef struct {
    uint8_t code, immediate;
    bool varies;
    Ref a, b, c;
    // Of loads and stores.
    uint16_t span;
    uint8_t level, size; // of an element, in bytes
    uint8_t bytes;       // that it touches
    uint8_t vector;      // which of those abreast it starts at
} Micro;

typedef struct {
    uint32_t words[WIDEST_VECTOR];
} Constant;

typedef struct {
    int vector_bytes, lanes;
    bool wide, doubles; // AVX-512; f64
    bool converts_bf16; // may use MICRO_TO_BF16
    int abreast;        // in the body that is being made
    int adjacent;       // how many of those lie end to end in memory
    bool overflowed;
    int count, constant_count;
    Micro items[MAX_MICROS];
    Constant constants[MAX_CONSTANTS];
} Micros;

// The same for a whole row. All bodies share such a micro.
static inline bool is_invariant(const Micro *micro) {
    return micro->code < MICRO_STORE && !(micro->level & LEVEL_COLUMN);
}

// ---- Making micros ----

// Adds it for each vector abreast, if anything that it reads varies.
Ref micro_add(Micros *micros, Micro micro);
// Adds just one, on arguments that `nth` has picked.
Ref micro_add_one(Micros *micros, Micro micro);

static inline Ref nth(const Micros *micros, Ref value, int vector) {
    return (Ref)(value != NO_MICRO && micros->items[value].varies && !micros->overflowed ? value + vector : value);
}

static inline Micro micro_of(MicroCode code, int immediate, Ref a, Ref b, Ref c) {
    return (Micro){.code = code, .immediate = (uint8_t)immediate, .a = a, .b = b, .c = c};
}
static inline Ref three(Micros *micros, MicroCode code, Ref a, Ref b, Ref c) {
    return micro_add(micros, micro_of(code, 0, a, b, c));
}
static inline Ref two(Micros *micros, MicroCode code, Ref a, Ref b) { return three(micros, code, a, b, NO_MICRO); }
static inline Ref one(Micros *micros, MicroCode code, Ref a) { return two(micros, code, a, NO_MICRO); }
static inline Ref with_immediate(Micros *micros, MicroCode code, Ref a, int immediate) {
    return micro_add(micros, micro_of(code, immediate, a, NO_MICRO, NO_MICRO));
}
static inline Ref compare(Micros *micros, Ref a, int predicate, Ref b) {
    return micro_add(micros, micro_of(MICRO_COMPARE, predicate, a, b, NO_MICRO));
}
static inline Ref choose(Micros *micros, Ref mask, Ref yes, Ref no) {
    return three(micros, MICRO_BLEND, no, yes, mask);
}

// A load or a store of one vector's worth of elements.
Micro micro_access(const Micros *micros, MicroCode code, uint16_t span, Level level, int size);

Ref vector_constant(Micros *micros, const Constant *constant);
Ref bits_constant(Micros *micros, uint32_t bits);
Ref real_constant(Micros *micros, double value); // in the run's lane

// ---- Lowering ----

// Adds a body. All its loads come before its first store to an operand.
void lower(const Run *run, Micros *micros);
