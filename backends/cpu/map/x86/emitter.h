// What the parts that turn micros into a function share.
#pragma once

#include "backends/cpu/map/x86/encode.h"
#include "backends/cpu/map/x86/micro.h"

enum { SPANS = RDI, COLUMNS = RDX, COLUMN = R10, ROW = R11 }; // RAX is for any use
enum { TAIL_MASK_K = 1, SPARE_MASK_K = 2, TAIL_MASK_YMM = 15 };
enum { NO_REGISTER = -1, NO_SLOT = -1 };
enum { STACK_SLOTS = 56, SLOT_BYTES = 64 }; // less than a page, so that no guard page is jumped over

typedef struct {
    int first, end; // of its micros
    int abreast;
    int pressure; // the vector registers that it needs, besides those that are pinned
} Body;

// Where a micro's value is.
typedef struct {
    int8_t reg, slot;
    bool pinned;   // in a register of its own, while the body runs again and again
    uint8_t reads; // in this body, up to a few
    Ref last_read;
} Home;

// Of a row. An ending is two vectors, of which the second ends where the row does. A tail is one, masked.
typedef enum { WHOLE_VECTORS, ENDING, TAIL } Part;

typedef enum { VECTORS, MASKS, FILE_COUNT } RegisterFile;

typedef struct {
    Text *code;
    const Micros *micros;
    size_t constants_at;
    int8_t pointers[MAX_SPANS]; // the register that holds where the span's current row is
    Part part;
    Home homes[MAX_MICROS];
    uint32_t free_registers[FILE_COUNT];
    uint64_t free_slots;
    bool out_of_slots;
} Emitter;

static inline Place field_of(int span, size_t field) {
    return at_address(SPANS, (int32_t)((size_t)span * sizeof(Span) + field));
}

static inline void emit_vector(Emitter *emitter, Opcode opcode, int reg, int first, Place second, int masking) {
    const VectorInstruction instruction = {opcode, emitter->micros->vector_bytes, reg, first, second, masking};
    (emitter->micros->wide ? emit_evex : emit_vex)(emitter->code, instruction);
}

static inline void emit_zero(Emitter *emitter, int reg) {
    emit_vector(emitter, (Opcode){MAP_0F, NO_PREFIX, 0x57}, reg, reg, in_register(reg), 0); // vxorps
}

// ---- memory.c ----

// Puts the address of the span's current row in a register.
void emit_row_address(Emitter *emitter, int reg, int span, Level level);
// The memory of a load, a store or a constant, valid until the next call.
Place locate(Emitter *emitter, const Micro *micro);
// Whether an instruction can read it from there by itself.
bool is_whole_operand(const Emitter *emitter, const Micro *micro);
// A store of narrow elements in a tail overwrites its register.
void emit_access(Emitter *emitter, const Micro *micro, int reg);
void emit_tail_mask(Emitter *emitter, int32_t table_at);

// ---- operations.c ----

// Which arguments the instruction can read from memory, as a bit for each.
unsigned memory_arguments(const Micro *micro);
// Those of which the result must replace one. None, if it may go to any register.
unsigned overwritten_arguments(const Micro *micro);
// At most one of the arguments is in memory.
void emit_operation(Emitter *emitter, const Micro *micro, int result, const Place arguments[3]);

// ---- registers.c ----

// How many registers of each file the body needs at once, for what is not invariant.
void measure_pressure(Emitter *emitter, Body body, int most[FILE_COUNT]);
void emit_body(Emitter *emitter, Body body);
