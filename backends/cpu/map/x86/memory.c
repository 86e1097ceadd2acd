// Loads and stores. The tail of a row, which is part of a vector, touches only its own elements.
#include <stddef.h>

#include "backends/cpu/map/x86/emitter.h"

void emit_row_address(Emitter *emitter, int reg, int span, Level level) {
    if (level & LEVEL_ROW) {
        emit_integer(emitter->code, OP_MOV, reg, field_of(span, offsetof(Span, row_step)));
        emit_integer(emitter->code, OP_IMUL, reg, in_register(ROW));
    }
    emit_integer(emitter->code, level & LEVEL_ROW ? OP_ADD : OP_MOV, reg, field_of(span, offsetof(Span, at)));
}

Place locate(Emitter *emitter, const Micro *micro) {
    const Micros *micros = emitter->micros;
    if (micro->code == MICRO_CONSTANT)
        return at_address(IN_CODE, (int32_t)emitter->constants_at + micro->span * micros->vector_bytes);
    int base = (int)emitter->pointers[micro->span];
    if (base == NO_REGISTER)
        emit_row_address(emitter, base = RAX, micro->span, micro->level);
    if (!(micro->level & LEVEL_COLUMN))
        return at_address(base, micro->vector * micros->vector_bytes);
    if (emitter->part == ENDING && micro->vector)
        return (Place){true, base, COLUMNS, micro->size, -micros->lanes * micro->size};
    return (Place){true, base, COLUMN, micro->size, micro->vector * micros->lanes * micro->size};
}

// A subtotal has room for whole vectors.
static bool is_masked(const Emitter *emitter, const Micro *micro) {
    return emitter->part == TAIL && micro->level & LEVEL_COLUMN && micro->code != MICRO_TOTAL;
}

bool is_whole_operand(const Emitter *emitter, const Micro *micro) {
    return micro->code == MICRO_CONSTANT || (micro->level & LEVEL_COLUMN && !is_masked(emitter, micro));
}

// vpinsr or vpextr, of the lowest `bytes` of the register.
static void emit_piece(Emitter *emitter, bool stores, int reg, int bytes) {
    static const Opcode opcodes[][2] = {[1] = {{MAP_0F3A, PREFIX_66, 0x20}, {MAP_0F3A, PREFIX_66, 0x14}},
                                        [2] = {{MAP_0F, PREFIX_66, 0xc4}, {MAP_0F3A, PREFIX_66, 0x15}},
                                        [4] = {{MAP_0F3A, PREFIX_66, 0x22}, {MAP_0F3A, PREFIX_66, 0x16}},
                                        [8] = {{MAP_0F3A, PREFIX_66, 0x22, 1}, {MAP_0F3A, PREFIX_66, 0x16, 1}}};
    emit_vex(emitter->code, (VectorInstruction){opcodes[bytes][stores], 16, reg, stores ? 0 : reg, at_address(RAX, 0),
                                                .has_immediate = true});
}

static void emit_byte_shift(Emitter *emitter, bool down, int reg, int bytes) {
    enum { VPSRLDQ = 3, VPSLLDQ = 7 };
    emit_vex(
        emitter->code,
        (VectorInstruction){
            {MAP_0F, PREFIX_66, 0x73}, 16, down ? VPSRLDQ : VPSLLDQ, reg, in_register(reg), 0, true, (uint8_t)bytes});
}

// AVX2 cannot mask narrow elements, so they move in pieces of 4, 2 and 1. Loads go backwards from the row's end.
static void emit_in_pieces(Emitter *emitter, const Micro *micro, int reg, Place memory) {
    Text *code = emitter->code;
    const bool stores = micro->code == MICRO_STORE;
    memory.index = stores ? COLUMN : COLUMNS;
    emit_integer(code, OP_LEA, RAX, memory);
    if (!stores)
        emit_zero(emitter, reg);
    for (int i = 0; i < 3; i++) {
        const int count = stores ? 4 >> i : 1 << i, bytes = count * micro->size;
        emit_test(code, COLUMNS, count);
        const size_t skip = emit_jump(code, IF_ZERO, 0);
        if (stores)
            emit_piece(emitter, true, reg, bytes);
        emit_byte_shift(emitter, stores, reg, bytes);
        emit_with_number(code, stores ? ADD_NUMBER : SUB_NUMBER, RAX, bytes);
        if (!stores)
            emit_piece(emitter, false, reg, bytes);
        land(code, skip);
    }
}

void emit_access(Emitter *emitter, const Micro *micro, int reg) {
    const Micros *micros = emitter->micros;
    const Place memory = locate(emitter, micro);
    const bool stores = micro->code >= MICRO_TOTAL, masked = is_masked(emitter, micro);
    VectorInstruction move = {
        {MAP_0F, NO_PREFIX, stores ? 0x11 : 0x10}, MAX(micro->bytes, 16), reg, 0, memory}; // vmovups
    if (micro->code == MICRO_LOAD && is_invariant(micro) && micro->size >= 4) {            // bytes are a table's
        move.opcode =
            (Opcode){MAP_0F38, PREFIX_66, 0x18 + micros->doubles, micros->wide && micros->doubles}; // vbroadcast
    } else if (masked && micros->wide) {
        const bool is_even_power = micro->size == 2 || micro->size == 8;
        move.opcode =
            (Opcode){MAP_0F, micro->size <= 2 ? PREFIX_F2 : PREFIX_F3, stores ? 0x7f : 0x6f, is_even_power}; // vmovdqu
        move.masking = stores ? TAIL_MASK_K : TAIL_MASK_K | ZEROING;
    } else if (masked && micro->size >= 4) {
        move.opcode = (Opcode){MAP_0F38, PREFIX_66, stores ? 0x2e : 0x2c}; // vmaskmovps
        move.first = TAIL_MASK_YMM;
    } else if (masked) {
        emit_in_pieces(emitter, micro, reg, memory);
        return;
    } else if (micro->bytes == 8) {
        move.opcode = (Opcode){MAP_0F, stores ? PREFIX_66 : PREFIX_F3, stores ? 0xd6 : 0x7e}; // vmovq
    }
    (micros->wide ? emit_evex : emit_vex)(emitter->code, move);
}

// The table says which lane each word of the mask belongs to.
void emit_tail_mask(Emitter *emitter, int32_t table_at) {
    const Micros *micros = emitter->micros;
    const int spare = TAIL_MASK_YMM;
    emit_integer(emitter->code, OP_MOV, RAX, in_register(COLUMNS));
    emit_with_number(emitter->code, AND_NUMBER, RAX, micros->lanes - 1);
    emit_vex(emitter->code, (VectorInstruction){{MAP_0F, PREFIX_66, 0x6e}, 16, spare, 0, in_register(RAX)}); // vmovd
    emit_vector(emitter, (Opcode){MAP_0F38, PREFIX_66, 0x58}, spare, 0, in_register(spare), 0); // vpbroadcastd
    emit_vector(emitter, (Opcode){MAP_0F, PREFIX_66, 0x66}, micros->wide ? TAIL_MASK_K : TAIL_MASK_YMM, spare,
                at_address(IN_CODE, table_at), 0); // vpcmpgtd
}
