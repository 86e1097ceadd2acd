// The bytes of x86-64 instructions.
#pragma once

#include <stdint.h>

#include "base/text.h"

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 };
enum { NO_INDEX = RSP, IN_CODE = -1 };

// An operand that may be in memory.
typedef struct {
    bool in_memory;
    int base; // the register; or IN_CODE, for a displacement from the start of the code
    int index, scale;
    int32_t displacement;
} Place;

static inline Place in_register(int number) { return (Place){false, number}; }
static inline Place at_address(int base, int32_t displacement) {
    return (Place){true, base, NO_INDEX, 1, displacement};
}

// ---- On general registers ----

enum { OP_ADD = 0x03, OP_XOR = 0x33, OP_CMP = 0x3b, OP_STORE = 0x89, OP_MOV = 0x8b, OP_LEA = 0x8d, OP_IMUL = 0x0faf };
void emit_integer(Text *code, int opcode, int reg, Place place);

typedef enum { ADD_NUMBER = 0, AND_NUMBER = 4, SUB_NUMBER = 5, CMP_NUMBER = 7 } NumberOperation;
void emit_with_number(Text *code, NumberOperation operation, int reg, int32_t number);
void emit_test(Text *code, int reg, int32_t bits);
void emit_prefetch(Text *code, Place memory); // to the second cache
void emit_push(Text *code, int reg);
void emit_pop(Text *code, int reg);
void emit_landing_pad(Text *code); // where an indirect call may arrive
void emit_return(Text *code);      // which first clears the upper halves of the vector registers
void emit_padding(Text *code, size_t alignment);

typedef enum { ALWAYS, IF_BELOW = 0x82, IF_ZERO = 0x84 } Condition;
// Gives the position after the jump, for `land` to aim a forward one at the end of the code.
size_t emit_jump(Text *code, Condition condition, size_t target);
void land(Text *code, size_t jump);

// ---- On vectors and masks ----

enum { MAP_0F = 1, MAP_0F38, MAP_0F3A };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };
enum { ZEROING = 0x80 };

typedef struct {
    uint8_t map, prefix, opcode, w;
} Opcode;

// The three operands are in the order of the manuals' fields: reg, vvvv and r/m.
typedef struct {
    Opcode opcode;
    int bytes; // 16, 32 or 64
    int reg, first;
    Place second;
    int masking; // the number of a mask register, plus ZEROING to clear the lanes that it leaves out
    bool has_immediate;
    uint8_t immediate;
} VectorInstruction;

void emit_vex(Text *code, VectorInstruction instruction);
void emit_evex(Text *code, VectorInstruction instruction);
