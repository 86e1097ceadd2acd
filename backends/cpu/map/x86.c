// Encodes a lowered run for AVX2 or AVX-512, as a function with the System V calling convention:
//
//     for each row:
//         for each whole vector of the row: the operations
//         if part of a vector is left: the operations, with masked loads and stores
#include "backends/cpu/map/micro.h"

typedef void (*Generated)(const Span *spans, int64_t rows, int64_t whole_bytes, int64_t tail_bytes, const void *mask);

enum { RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 };
enum { SPANS = RDI, ROWS = RSI, WHOLE_BYTES = RDX, TAIL_BYTES = RCX, MASK_ADDRESS = R8, COLUMN = R10, ROW = R11 };
enum { NO_INDEX = RSP, NO_REGISTER = -1 };
enum { TAIL_MASK_K = 1, SPARE_MASK_K = 2, TAIL_MASK_YMM = 15 };
enum { MAP_0F = 1, MAP_0F38, MAP_0F3A };
enum { IF_BELOW = 0x82, IF_ZERO = 0x84 };

static const uint8_t saved_registers[] = {RBX, RBP, R12, R13, R14, R15};
static const uint8_t pointer_registers[] = {R8, R9, RBX, RBP, R12, R13, R14, R15};

typedef struct {
    Text *out;
    const Micros *micros;
    bool wide, doubles; // AVX-512; f64
    int8_t pointers[MAX_SPANS];
    uint8_t span_levels[MAX_SPANS];
    int8_t registers[MAX_MICROS];
    int16_t last_read[MAX_MICROS];
    bool pinned[MAX_MICROS]; // loaded once, before the loops
    bool folded[MAX_MICROS]; // loaded by the one instruction that reads it, except in the tail
    bool in_tail;
    uint32_t free_vectors, free_masks;
    bool out_of_registers;
} Encoder;

// The second source of a vector instruction: a register, or the memory at base + index.
typedef struct {
    bool in_memory;
    int base, index;
} Source;

typedef struct {
    uint8_t map, prefix_66, w, opcode;
} Opcode;

// ---- Bytes ----

#define EMIT(encoder, ...)                                                                                             \
    text_add_bytes((encoder)->out, (const uint8_t[]){__VA_ARGS__}, sizeof((const uint8_t[]){__VA_ARGS__}))

static int bit(int value, int position) { return value >> position & 1; }
static uint8_t modrm(int mode, int reg, int rm) { return (uint8_t)(mode << 6 | (reg & 7) << 3 | (rm & 7)); }
static uint8_t rex_w(int reg, int rm) { return (uint8_t)(0x48 | bit(reg, 3) << 2 | bit(rm, 3)); }
static Source in_register(int number) { return (Source){false, number, 0}; }

static void emit_int32(Encoder *encoder, int32_t value) { text_add_bytes(encoder->out, &value, sizeof value); }

static void emit_integer(Encoder *encoder, uint8_t opcode, int reg, int rm) {
    EMIT(encoder, rex_w(reg, rm), opcode, modrm(3, reg, rm));
}

static void emit_with_field(Encoder *encoder, uint8_t opcode, int reg, int span, size_t field) {
    EMIT(encoder, rex_w(reg, SPANS), opcode, modrm(2, reg, SPANS));
    emit_int32(encoder, (int32_t)((size_t)span * sizeof(Span) + field));
}

// Gives the position after the jump, for `land`.
static size_t emit_jump(Encoder *encoder, uint8_t condition, size_t target) {
    EMIT(encoder, 0x0f, condition);
    emit_int32(encoder, (int32_t)target - (int32_t)encoder->out->length - 4);
    return encoder->out->length;
}

static void land(Encoder *encoder, size_t jump) {
    const int32_t distance = (int32_t)(encoder->out->length - jump);
    if (!encoder->out->failed)
        memcpy(encoder->out->chars + jump - sizeof distance, &distance, sizeof distance);
}

static void emit_operands(Encoder *encoder, Opcode opcode, int reg, Source source) {
    if (source.in_memory)
        EMIT(encoder, opcode.opcode, modrm(1, reg, RSP), modrm(0, source.index, source.base), 0);
    else
        EMIT(encoder, opcode.opcode, modrm(3, reg, source.base));
}

static void emit_vex(Encoder *encoder, Opcode opcode, int length, int reg, int first, Source source) {
    const int extended = bit(reg, 3) << 7 | bit(source.index, 3) << 6 | bit(source.base, 3) << 5;
    EMIT(encoder, 0xc4, (uint8_t)((extended ^ 0xe0) | opcode.map),
         (uint8_t)(opcode.w << 7 | (~first & 15) << 3 | length << 2 | opcode.prefix_66));
    emit_operands(encoder, opcode, reg, source);
}

// `masking` is the number of a mask register, plus 0x80 to zero the lanes that it leaves out.
static void emit_vector(Encoder *encoder, Opcode opcode, int reg, int first, Source source, int masking) {
    if (!encoder->wide) {
        emit_vex(encoder, opcode, 1, reg, first, source);
        return;
    }
    const int x = source.in_memory ? bit(source.index, 3) : bit(source.base, 4);
    const int extended = bit(reg, 3) << 7 | x << 6 | bit(source.base, 3) << 5 | bit(reg, 4) << 4;
    EMIT(encoder, 0x62, (uint8_t)((extended ^ 0xf0) | opcode.map),
         (uint8_t)(opcode.w << 7 | (~first & 15) << 3 | 4 | opcode.prefix_66),
         (uint8_t)(0x40 | !bit(first, 4) << 3 | masking));
    emit_operands(encoder, opcode, reg, source);
}

// The ps or pd form of an instruction.
static Opcode packed(const Encoder *encoder, uint8_t opcode) {
    return (Opcode){MAP_0F, encoder->doubles, encoder->wide && encoder->doubles, opcode};
}

// ---- Memory ----

// Where a span's current row is. Those without a register of their own find it again each time.
static Source locate(Encoder *encoder, const Micro *micro) {
    const int index = micro->level & LEVEL_COLUMN ? COLUMN : NO_INDEX;
    if (micro->code == MICRO_CONSTANT) {
        EMIT(encoder, rex_w(0, RAX), 0xb8); // mov rax, address
        text_add_bytes(encoder->out, (const void *)&micro->address, sizeof micro->address);
    } else if (encoder->pointers[micro->span] != NO_REGISTER) {
        return (Source){true, encoder->pointers[micro->span], index};
    } else if (micro->level & LEVEL_ROW) {
        emit_with_field(encoder, 0x8b, RAX, micro->span, offsetof(Span, row_step)); // mov
        EMIT(encoder, rex_w(RAX, ROW), 0x0f, 0xaf, modrm(3, RAX, ROW));             // imul
        emit_with_field(encoder, 0x03, RAX, micro->span, offsetof(Span, at));       // add
    } else {
        emit_with_field(encoder, 0x8b, RAX, micro->span, offsetof(Span, at)); // mov
    }
    return (Source){true, RAX, index};
}

// The tail's mask has a bit for each 4 bytes, so these are the ps forms in either lane.
static void emit_access(Encoder *encoder, const Micro *micro, int reg) {
    const Source memory = locate(encoder, micro);
    const bool stores = micro->code == MICRO_STORE, masked = encoder->in_tail && !micro->padded;
    if (!(micro->level & LEVEL_COLUMN)) {
        const Opcode broadcast = {MAP_0F38, 1, encoder->wide && encoder->doubles, 0x18 + encoder->doubles};
        emit_vector(encoder, broadcast, reg, 0, memory, 0);
    } else if (masked && !encoder->wide) {
        emit_vector(encoder, (Opcode){MAP_0F38, 1, 0, stores ? 0x2e : 0x2c}, reg, TAIL_MASK_YMM, memory, 0); // vmaskmov
    } else {
        const int masking = !masked ? 0 : stores ? TAIL_MASK_K : TAIL_MASK_K | 0x80;
        emit_vector(encoder, (Opcode){MAP_0F, 0, 0, stores ? 0x11 : 0x10}, reg, 0, memory, masking); // vmovups
    }
}

// ---- Registers ----

static uint32_t *register_file(Encoder *encoder, int micro) {
    const bool is_mask = encoder->wide && encoder->micros->items[micro].code >= MICRO_COMPARE;
    return is_mask ? &encoder->free_masks : &encoder->free_vectors;
}

static int take_register(Encoder *encoder, int micro) {
    uint32_t *free_set = register_file(encoder, micro);
    encoder->out_of_registers |= !*free_set;
    encoder->registers[micro] = (int8_t)(*free_set ? __builtin_ctz(*free_set) : 0);
    *free_set &= *free_set - 1;
    return encoder->registers[micro];
}

static bool is_in_memory(const Encoder *encoder, int micro) {
    return micro != NO_MICRO && encoder->folded[micro] && !encoder->in_tail;
}

static bool dies_at(const Encoder *encoder, int micro, int position) {
    return micro != NO_MICRO && !encoder->pinned[micro] && !is_in_memory(encoder, micro) &&
           encoder->last_read[micro] == position;
}

static void free_if_dead(Encoder *encoder, int micro, int position) {
    if (dies_at(encoder, micro, position))
        *register_file(encoder, micro) |= 1U << encoder->registers[micro];
}

static int register_of(const Encoder *encoder, int micro) { return micro == NO_MICRO ? 0 : encoder->registers[micro]; }

static Source source_of(Encoder *encoder, int micro) {
    return is_in_memory(encoder, micro) ? locate(encoder, &encoder->micros->items[micro])
                                        : in_register(register_of(encoder, micro));
}

// ---- Operations ----

static bool is_multiply_add(int code) { return code >= MICRO_MUL_ADD && code <= MICRO_NEG_MUL_ADD; }

// The three forms differ in which argument they overwrite, and in which may be in memory.
static void emit_multiply_add(Encoder *encoder, int position) {
    enum { FORM_132 = 0x98, FORM_213 = 0xa8, FORM_231 = 0xb8 };
    const Micro *micro = &encoder->micros->items[position];
    const bool swaps = is_in_memory(encoder, micro->a) ||
                       (dies_at(encoder, micro->b, position) && !dies_at(encoder, micro->a, position));
    const int a = swaps ? micro->b : micro->a, b = swaps ? micro->a : micro->b, c = micro->c;
    const int form = is_in_memory(encoder, c) ? FORM_213 : dies_at(encoder, c, position) ? FORM_231 : FORM_132;
    const int overwritten = form == FORM_231 ? c : a, second = form == FORM_213 ? b : form == FORM_231 ? a : c;
    int result = register_of(encoder, overwritten);
    if (!dies_at(encoder, overwritten, position)) {
        const Source kept = in_register(result);
        emit_vector(encoder, packed(encoder, 0x28), result = take_register(encoder, position), 0, kept, 0); // vmovaps
    }
    const Opcode opcode = {MAP_0F38, 1, encoder->doubles, (uint8_t)(form + 2 * (micro->code - MICRO_MUL_ADD))};
    emit_vector(encoder, opcode, result, register_of(encoder, second), source_of(encoder, form == FORM_213 ? c : b), 0);
    free_if_dead(encoder, a, position);
    free_if_dead(encoder, b, position);
    free_if_dead(encoder, c, position);
    encoder->registers[position] = (int8_t)result;
    encoder->free_vectors &= ~(1U << result);
}

static void emit_masking(Encoder *encoder, const Micro *micro, int result, Source value) {
    const int mask = register_of(encoder, micro->a);
    if (!encoder->wide) {
        const uint8_t opcode = micro->code == MICRO_KEEP ? 0x54 : 0x55; // vand, vandn
        emit_vector(encoder, packed(encoder, opcode), result, mask, value, 0);
        return;
    }
    if (micro->code == MICRO_DROP)
        emit_vex(encoder, (Opcode){MAP_0F, 0, 0, 0x44}, 0, SPARE_MASK_K, 0, in_register(mask)); // knotw
    const int kept = micro->code == MICRO_DROP ? SPARE_MASK_K : mask;
    emit_vector(encoder, packed(encoder, 0x10), result, 0, value, kept | 0x80); // vmovups
}

static void emit_operation(Encoder *encoder, int position) {
    static const uint8_t opcodes[] = {
        [MICRO_ADD] = 0x58,  [MICRO_SUB] = 0x5c,     [MICRO_MUL] = 0x59,  [MICRO_DIV] = 0x5e,
        [MICRO_MIN] = 0x5d,  [MICRO_MAX] = 0x5f,     [MICRO_XOR] = 0x57,  [MICRO_AND_NOT] = 0x55,
        [MICRO_SQRT] = 0x51, [MICRO_COMPARE] = 0xc2, [MICRO_BOTH] = 0x54, [MICRO_EITHER] = 0x56};
    const Micro *micro = &encoder->micros->items[position];
    const bool swaps = is_in_memory(encoder, micro->a);
    const int code = micro->code, a = register_of(encoder, swaps ? micro->b : micro->a),
              c = register_of(encoder, micro->c);
    const Source b = source_of(encoder, swaps ? micro->a : micro->b);
    const bool wide = encoder->wide, doubles = encoder->doubles;
    free_if_dead(encoder, micro->a, position);
    free_if_dead(encoder, micro->b, position);
    free_if_dead(encoder, micro->c, position);
    const int result = code == MICRO_STORE ? a : take_register(encoder, position);
    if (code <= MICRO_STORE) {
        emit_access(encoder, micro, result);
    } else if (code == MICRO_SQRT) {
        emit_vector(encoder, packed(encoder, opcodes[code]), result, 0, in_register(a), 0);
    } else if (code == MICRO_ROUND) {
        emit_vector(encoder, (Opcode){MAP_0F3A, 1, wide && doubles, 0x08 + doubles}, result, 0, in_register(a), 0);
    } else if (code == MICRO_KEEP || code == MICRO_DROP) {
        emit_masking(encoder, micro, result, b);
    } else if (code == MICRO_BLEND && wide) {
        emit_vector(encoder, (Opcode){MAP_0F38, 1, doubles, 0x65}, result, a, b, c);
    } else if (code == MICRO_BLEND) {
        emit_vector(encoder, (Opcode){MAP_0F3A, 1, 0, 0x4a + doubles}, result, a, b, 0);
        EMIT(encoder, (uint8_t)(c << 4));
    } else if (code > MICRO_COMPARE && wide) {
        emit_vex(encoder, (Opcode){MAP_0F, 0, 0, code == MICRO_BOTH ? 0x41 : 0x45}, 1, result, a, b); // kandw, korw
    } else {
        emit_vector(encoder, packed(encoder, opcodes[code]), result, a, b, 0);
    }
    if (code == MICRO_ROUND || code == MICRO_COMPARE)
        EMIT(encoder, micro->immediate);
}

static void emit_body(Encoder *encoder, bool in_tail) {
    encoder->in_tail = in_tail;
    for (int i = 0; i < encoder->micros->count; i++) {
        if (is_multiply_add(encoder->micros->items[i].code))
            emit_multiply_add(encoder, i);
        else if (!encoder->pinned[i] && !is_in_memory(encoder, i))
            emit_operation(encoder, i);
    }
}

static bool may_be_in_memory(int code, int argument) {
    return is_multiply_add(code) || (argument == 1 && code > MICRO_STORE) || code == MICRO_ADD || code == MICRO_MUL;
}

static void find_readers(Encoder *encoder) {
    const Micros *micros = encoder->micros;
    uint16_t reads[MAX_MICROS] = {0};
    for (int pass = 0; pass < 2; pass++)
        for (int i = 0; i < micros->count; i++) {
            const int16_t arguments[] = {micros->items[i].a, micros->items[i].b, micros->items[i].c};
            bool may_fold = pass == 1;
            for (int number = COUNT_OF(arguments) - 1; number >= 0; number--) {
                const int read = arguments[number];
                if (read == NO_MICRO)
                    continue;
                reads[read] += pass == 0;
                encoder->last_read[read] = (int16_t)i;
                if (may_fold && reads[read] == 1 && micros->items[read].code == MICRO_LOAD &&
                    micros->items[read].level & LEVEL_COLUMN && may_be_in_memory(micros->items[i].code, number)) {
                    encoder->folded[read] = true;
                    may_fold = false;
                }
            }
        }
}

// ---- The function ----

static void emit_entry(Encoder *encoder, int most_pinned) {
    EMIT(encoder, 0xf3, 0x0f, 0x1e, 0xfa); // endbr64
    for (int i = 0; i < COUNT_OF(saved_registers); i++)
        EMIT(encoder, (uint8_t)(0x40 | bit(saved_registers[i], 3)), 0x50 | (saved_registers[i] & 7)); // push
    const Source mask = {true, MASK_ADDRESS, NO_INDEX};
    if (encoder->wide)
        emit_vex(encoder, (Opcode){MAP_0F, 0, 0, 0x90}, 0, TAIL_MASK_K, 0, mask); // kmovw
    else
        emit_vector(encoder, (Opcode){MAP_0F, 0, 0, 0x10}, TAIL_MASK_YMM, 0, mask, 0); // vmovups

    const Micros *micros = encoder->micros;
    for (int i = 0; i < micros->count && most_pinned > 0; i++)
        if (micros->items[i].code < MICRO_STORE && micros->items[i].level == LEVEL_UNIFORM) {
            emit_access(encoder, &micros->items[i], take_register(encoder, i));
            encoder->pinned[i] = true;
            most_pinned--;
        }
    int taken = 0;
    for (int level = LEVEL_ELEMENT; level > LEVEL_UNIFORM; level--)
        for (const Micro *micro = micros->items; micro < micros->items + micros->count; micro++)
            if (micro->code <= MICRO_STORE && micro->level == level && encoder->pointers[micro->span] == NO_REGISTER &&
                taken < COUNT_OF(pointer_registers)) {
                encoder->pointers[micro->span] = (int8_t)pointer_registers[taken];
                encoder->span_levels[micro->span] = micro->level;
                emit_with_field(encoder, 0x8b, pointer_registers[taken++], micro->span, offsetof(Span, at)); // mov
            }
}

static void emit_loops(Encoder *encoder) {
    emit_integer(encoder, 0x33, ROW, ROW); // xor
    const size_t next_row = encoder->out->length;
    emit_integer(encoder, 0x33, COLUMN, COLUMN);           // xor
    emit_integer(encoder, 0x85, WHOLE_BYTES, WHOLE_BYTES); // test
    const size_t skip_vectors = emit_jump(encoder, IF_ZERO, 0), next_vector = skip_vectors;
    emit_body(encoder, false);
    emit_integer(encoder, 0x83, 0, COLUMN); // add
    EMIT(encoder, encoder->wide ? 64 : 32);
    emit_integer(encoder, 0x3b, COLUMN, WHOLE_BYTES); // cmp
    emit_jump(encoder, IF_BELOW, next_vector);
    land(encoder, skip_vectors);

    emit_integer(encoder, 0x85, TAIL_BYTES, TAIL_BYTES); // test
    const size_t skip_tail = emit_jump(encoder, IF_ZERO, 0);
    emit_body(encoder, true);
    land(encoder, skip_tail);

    for (int span = 0; span < MAX_SPANS; span++)
        if (encoder->span_levels[span] & LEVEL_ROW)
            emit_with_field(encoder, 0x03, encoder->pointers[span], span, offsetof(Span, row_step)); // add
    emit_integer(encoder, 0xff, 0, ROW);                                                             // inc
    emit_integer(encoder, 0x3b, ROW, ROWS);                                                          // cmp
    emit_jump(encoder, IF_BELOW, next_row);
}

static void emit_exit(Encoder *encoder) {
    EMIT(encoder, 0xc5, 0xf8, 0x77); // vzeroupper
    for (int i = COUNT_OF(saved_registers) - 1; i >= 0; i--)
        EMIT(encoder, (uint8_t)(0x40 | bit(saved_registers[i], 3)), 0x58 | (saved_registers[i] & 7)); // pop
    EMIT(encoder, 0xc3);                                                                              // ret
}

bool generate(const Run *run, int vector_bytes, Text *machine_code) {
    Micros micros;
    lower(run, &micros);
    const bool wide = vector_bytes == 64;
    const size_t start = machine_code->length;
    // Each uniform value that keeps a register saves a load, but leaves one less for the rest.
    for (int most_pinned = wide ? 24 : 12; most_pinned >= 0; most_pinned -= 4) {
        Encoder encoder = {machine_code, &micros, wide, run->lane == BK_F64};
        encoder.free_vectors = wide ? UINT32_MAX : (1U << TAIL_MASK_YMM) - 1;
        encoder.free_masks = 0xff & ~((2U << SPARE_MASK_K) - 1);
        memset(encoder.pointers, NO_REGISTER, sizeof encoder.pointers);
        find_readers(&encoder);
        emit_entry(&encoder, most_pinned);
        emit_loops(&encoder);
        emit_exit(&encoder);
        if (!encoder.out_of_registers)
            return true;
        machine_code->length = start;
    }
    return false;
}

// The code has no type signature for a sanitizer to check.
#ifdef __clang__
__attribute__((no_sanitize("function")))
#endif
void call_generated(const char *entry, int vector_bytes, const Span *spans, int64_t rows, int64_t row_bytes) {
    static const int32_t lanes[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
    const int64_t tail_bytes = row_bytes & (vector_bytes - 1), words = tail_bytes / 4;
    const uint16_t bits = (uint16_t)((1U << words) - 1);
    const void *mask = vector_bytes == 64 ? (const void *)&bits : lanes + 8 - words;
    ((Generated)entry)(spans, rows, row_bytes - tail_bytes, tail_bytes, mask);
}
