#include "backends/cpu/map/x86/encode.h"

#include <string.h>

#define EMIT(code, ...) text_add_bytes(code, (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))

static int bit(int value, int position) { return value >> position & 1; }
static uint8_t modrm(int mode, int reg, int rm) { return (uint8_t)(mode << 6 | (reg & 7) << 3 | (rm & 7)); }

// In the byte order of the machine that will run it.
static void emit_int32(Text *code, int32_t value) { text_add_bytes(code, &value, sizeof value); }

// The high bits of the register numbers: R, X and B.
static int extension(int reg, Place place) {
    const int x = place.in_memory ? bit(place.index, 3) : bit(place.base, 4);
    return bit(reg, 3) << 2 | x << 1 | (place.base != IN_CODE && bit(place.base, 3));
}

// A short displacement is used only for 0, since AVX-512 scales it.
static void emit_operands(Text *code, int reg, Place place, int bytes_after) {
    if (!place.in_memory) {
        EMIT(code, modrm(3, reg, place.base));
    } else if (place.base == IN_CODE) {
        EMIT(code, modrm(0, reg, RBP));
        emit_int32(code, place.displacement - (int32_t)code->length - 4 - bytes_after);
    } else {
        EMIT(code, modrm(place.displacement ? 2 : 1, reg, RSP),
             modrm(__builtin_ctz((unsigned)place.scale), place.index, place.base));
        text_add_bytes(code, &place.displacement, place.displacement ? 4 : 1);
    }
}

void emit_integer(Text *code, int opcode, int reg, Place place) {
    EMIT(code, (uint8_t)(0x48 | extension(reg, place)));
    if (opcode > UINT8_MAX)
        EMIT(code, (uint8_t)(opcode >> 8));
    EMIT(code, (uint8_t)opcode);
    emit_operands(code, reg, place, 0);
}

void emit_with_number(Text *code, NumberOperation operation, int reg, int32_t number) {
    emit_integer(code, 0x81, (int)operation, in_register(reg));
    emit_int32(code, number);
}

void emit_test(Text *code, int reg, int32_t bits) {
    emit_integer(code, 0xf7, 0, in_register(reg));
    emit_int32(code, bits);
}

void emit_prefetch(Text *code, Place memory) { emit_integer(code, 0x0f18, 2, memory); } // prefetcht1

void emit_push(Text *code, int reg) { EMIT(code, (uint8_t)(0x40 | bit(reg, 3)), (uint8_t)(0x50 | (reg & 7))); }
void emit_pop(Text *code, int reg) { EMIT(code, (uint8_t)(0x40 | bit(reg, 3)), (uint8_t)(0x58 | (reg & 7))); }
void emit_landing_pad(Text *code) { EMIT(code, 0xf3, 0x0f, 0x1e, 0xfa); } // endbr64
void emit_return(Text *code) { EMIT(code, 0xc5, 0xf8, 0x77, 0xc3); }      // vzeroupper, ret

void emit_padding(Text *code, size_t alignment) {
    while (code->length % alignment && !code->failed)
        EMIT(code, 0xcc); // int3
}

size_t emit_jump(Text *code, Condition condition, size_t target) {
    if (condition == ALWAYS)
        EMIT(code, 0xe9);
    else
        EMIT(code, 0x0f, (uint8_t)condition);
    emit_int32(code, (int32_t)target - (int32_t)code->length - 4);
    return code->length;
}

void land(Text *code, size_t jump) {
    const int32_t distance = (int32_t)(code->length - jump);
    if (!code->failed)
        memcpy(code->chars + jump - sizeof distance, &distance, sizeof distance);
}

static void emit_after_prefix(Text *code, const VectorInstruction *instruction) {
    EMIT(code, instruction->opcode.opcode);
    emit_operands(code, instruction->reg, instruction->second, instruction->has_immediate);
    if (instruction->has_immediate)
        EMIT(code, instruction->immediate);
}

void emit_vex(Text *code, VectorInstruction instruction) {
    const Opcode opcode = instruction.opcode;
    EMIT(code, 0xc4, (uint8_t)((extension(instruction.reg, instruction.second) ^ 7) << 5 | opcode.map),
         (uint8_t)(opcode.w << 7 | (~instruction.first & 15) << 3 | (instruction.bytes == 32) << 2 | opcode.prefix));
    emit_after_prefix(code, &instruction);
}

void emit_evex(Text *code, VectorInstruction instruction) {
    const Opcode opcode = instruction.opcode;
    const int extended = extension(instruction.reg, instruction.second) << 1 | bit(instruction.reg, 4);
    EMIT(code, 0x62, (uint8_t)((extended ^ 15) << 4 | opcode.map),
         (uint8_t)(opcode.w << 7 | (~instruction.first & 15) << 3 | 4 | opcode.prefix),
         (uint8_t)(instruction.bytes / 32 << 5 | !bit(instruction.first, 4) << 3 | instruction.masking));
    emit_after_prefix(code, &instruction);
}
