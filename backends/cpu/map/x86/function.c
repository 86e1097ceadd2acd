// Makes a function of a run, for AVX2 or AVX-512, with the System V calling convention. Its constants lie before it.
//
//     for each row:
//         the widest body, as often as it fits
//         each narrower body, if it fits
//         if part of a vector is left: the ending, which computes some elements twice; or in a short row, the tail
//
// A masked store delays any load that its whole vector would overlap. In a map that runs in place, that is the first
// load of the next row, so tails would let no two rows run at once.
#include <stddef.h>

#include "backends/cpu/extensions.h"
#include "backends/cpu/map/x86/emitter.h"

enum { ROWS_ARGUMENT = RSI, BODY_COLUMNS = RSI, WIDEST_COLUMNS = RCX }; // what all bodies cover, and the widest alone
enum { ROWS_AT = STACK_SLOTS * SLOT_BYTES, STACK_BYTES = ROWS_AT + sizeof(int64_t) };
enum { MAX_BODIES = 3 };
enum { LONGEST_BODY = 256 };    // in micros. A longer one has work enough without more vectors abreast
enum { LOADING_REGISTERS = 3 }; // for the arguments of one instruction that come from memory
enum { MASK_REGISTERS = 0xff & ~((2U << SPARE_MASK_K) - 1) };

static const uint8_t pointer_registers[] = {R8, R9, RBX, RBP, R12, R13, R14, R15};
enum { UNSAVED_POINTERS = 2 }; // the caller does not expect the first of them to last

typedef struct {
    Micros micros;
    Emitter emitter;
    Body bodies[MAX_BODIES]; // the widest first
    int body_count;
    Body ending;  // or none abreast
    int pressure; // the most vector registers that any needs
    struct {
        uint16_t span;
        uint8_t level;
    } pointed[COUNT_OF(pointer_registers)];
    int pointer_count;
} Function;

static uint32_t vector_registers(const Micros *micros) { return micros->wide ? UINT32_MAX : (1U << TAIL_MASK_YMM) - 1; }

// False if it is too long, or would not stay in registers.
static bool make_body(Function *function, const Run *run, int abreast, int adjacent, Body *body) {
    Micros *micros = &function->micros;
    micros->abreast = abreast;
    micros->adjacent = adjacent;
    *body = (Body){.first = micros->count, .abreast = abreast};
    lower(run, micros);
    body->end = micros->count;
    if (micros->overflowed)
        return false;
    int most[FILE_COUNT];
    measure_pressure(&function->emitter, *body, most);
    function->pressure = MAX(function->pressure, most[VECTORS]);
    const bool is_crowded = most[VECTORS] + LOADING_REGISTERS > __builtin_popcount(vector_registers(micros)) ||
                            most[MASKS] > __builtin_popcount(MASK_REGISTERS);
    return abreast == 1 || (!is_crowded && body->end - body->first <= LONGEST_BODY);
}

static bool make_bodies(Function *function, const Run *run, int widest) {
    Micros *micros = &function->micros;
    micros->count = micros->constant_count = function->body_count = function->pressure = function->ending.abreast = 0;
    micros->overflowed = false;
    for (int abreast = widest; abreast > 0; abreast /= 2)
        if (!make_body(function, run, abreast, abreast, &function->bodies[function->body_count++]))
            return false;
    // The next row could not load a subtotal until both of an ending's stores had reached the cache.
    bool has_ending = widest > 1;
    for (int i = 0; i < run->sink_count; i++)
        has_ending &= !run->sinks[i].sums;
    return !has_ending || make_body(function, run, 2, 1, &function->ending);
}

// Invariants keep the registers that are left. Constants come last, since most instructions can read them in memory.
static void pin_invariants(Function *function) {
    Emitter *emitter = &function->emitter;
    const Micros *micros = &function->micros;
    uint32_t *free_set = &emitter->free_registers[VECTORS];
    for (int code = MICRO_LOAD; code <= MICRO_CONSTANT; code++)
        for (int i = 0; i < micros->count; i++)
            if (micros->items[i].code == code && is_invariant(&micros->items[i]) &&
                __builtin_popcount(*free_set) > function->pressure + LOADING_REGISTERS) {
                emitter->homes[i] = (Home){(int8_t)__builtin_ctz(*free_set), .pinned = true};
                *free_set &= *free_set - 1;
            }
}

static void load_pinned(Function *function, Level level) {
    for (int i = 0; i < function->micros.count; i++)
        if (function->emitter.homes[i].pinned && function->micros.items[i].level == level)
            emit_access(&function->emitter, &function->micros.items[i], function->emitter.homes[i].reg);
}

static void choose_pointers(Function *function) {
    const Micros *micros = &function->micros;
    int8_t *pointers = function->emitter.pointers;
    memset(pointers, NO_REGISTER, sizeof function->emitter.pointers);
    static const Level by_use[] = {LEVEL_ELEMENT, LEVEL_COLUMN, LEVEL_ROW};
    for (int turn = 0; turn < COUNT_OF(by_use); turn++)
        for (const Micro *micro = micros->items; micro < micros->items + micros->count; micro++)
            if (micro->code <= MICRO_STORE && micro->level == by_use[turn] && pointers[micro->span] == NO_REGISTER &&
                function->pointer_count < COUNT_OF(pointer_registers)) {
                function->pointed[function->pointer_count].span = micro->span;
                function->pointed[function->pointer_count].level = micro->level;
                pointers[micro->span] = (int8_t)pointer_registers[function->pointer_count++];
            }
}

// Gives where the lanes' numbers are, which come after the constants.
static int32_t emit_constants(Emitter *emitter) {
    const Micros *micros = emitter->micros;
    emit_padding(emitter->code, CACHE_LINE);
    emitter->constants_at = emitter->code->length;
    for (int i = 0; i < micros->constant_count; i++)
        text_add_bytes(emitter->code, &micros->constants[i], (size_t)micros->vector_bytes);
    Constant numbers;
    for (uint32_t i = 0; i < WIDEST_VECTOR; i++)
        numbers.words[i] = micros->doubles && !micros->wide ? i / 2 : i;
    const size_t numbers_at = emitter->code->length;
    text_add_bytes(emitter->code, &numbers, sizeof numbers);
    return (int32_t)numbers_at;
}

static int columns_of(const Function *function, int body) {
    return function->bodies[body].abreast * function->micros.lanes;
}

static size_t emit_jump_if_short(Function *function) {
    emit_with_number(function->emitter.code, CMP_NUMBER, COLUMNS, function->micros.lanes);
    return emit_jump(function->emitter.code, IF_BELOW, 0);
}

static void emit_entry(Function *function, int32_t lane_numbers_at) {
    Emitter *emitter = &function->emitter;
    Text *code = emitter->code;
    emit_landing_pad(code);
    for (int i = 0; i < function->pointer_count; i++) {
        if (i >= UNSAVED_POINTERS)
            emit_push(code, pointer_registers[i]);
        emit_row_address(emitter, pointer_registers[i], function->pointed[i].span, LEVEL_UNIFORM);
    }
    emit_with_number(code, SUB_NUMBER, RSP, STACK_BYTES);
    emit_tail_mask(emitter, lane_numbers_at);
    load_pinned(function, LEVEL_UNIFORM);
    emit_integer(code, OP_STORE, ROWS_ARGUMENT, at_address(RSP, ROWS_AT));
    emit_integer(code, OP_MOV, BODY_COLUMNS, in_register(COLUMNS));
    if (function->ending.abreast) {
        emit_test(code, COLUMNS, function->micros.lanes - 1);
        const size_t is_whole = emit_jump(code, IF_ZERO, 0), is_short = emit_jump_if_short(function);
        emit_with_number(code, SUB_NUMBER, BODY_COLUMNS, function->micros.lanes);
        land(code, is_whole);
        land(code, is_short);
    }
    emit_integer(code, OP_MOV, WIDEST_COLUMNS, in_register(BODY_COLUMNS));
    emit_with_number(code, AND_NUMBER, WIDEST_COLUMNS, -columns_of(function, 0));
    emit_integer(code, OP_XOR, ROW, in_register(ROW));
}

static void emit_exit(Function *function) {
    Text *code = function->emitter.code;
    emit_with_number(code, ADD_NUMBER, RSP, STACK_BYTES);
    for (int i = function->pointer_count - 1; i >= UNSAVED_POINTERS; i--)
        emit_pop(code, pointer_registers[i]);
    emit_return(code);
}

// What the widest body leaves of a row. It lies after the function's end, out of the way of rows that leave nothing.
static void emit_rest_of_row(Function *function, size_t row_end) {
    Emitter *emitter = &function->emitter;
    for (int body = 1; body < function->body_count; body++) {
        emit_test(emitter->code, BODY_COLUMNS, columns_of(function, body));
        const size_t skip = emit_jump(emitter->code, IF_ZERO, 0);
        emit_body(emitter, function->bodies[body]);
        emit_with_number(emitter->code, ADD_NUMBER, COLUMN, columns_of(function, body));
        land(emitter->code, skip);
    }
    emit_test(emitter->code, COLUMNS, function->micros.lanes - 1);
    emit_jump(emitter->code, IF_ZERO, row_end);
    if (function->ending.abreast) {
        const size_t is_short = emit_jump_if_short(function);
        emitter->part = ENDING;
        emit_body(emitter, function->ending);
        emit_jump(emitter->code, ALWAYS, row_end);
        land(emitter->code, is_short);
    }
    emitter->part = TAIL;
    emit_body(emitter, function->bodies[function->body_count - 1]);
    emit_jump(emitter->code, ALWAYS, row_end);
}

static void emit_rows(Function *function) {
    Emitter *emitter = &function->emitter;
    Text *code = emitter->code;
    const size_t next_row = code->length;
    load_pinned(function, LEVEL_ROW);
    emit_integer(code, OP_XOR, COLUMN, in_register(COLUMN));
    emit_integer(code, OP_CMP, COLUMN, in_register(WIDEST_COLUMNS));
    const size_t is_short = emit_jump(code, IF_ZERO, 0), next_body = is_short;
    emit_body(emitter, function->bodies[0]);
    emit_with_number(code, ADD_NUMBER, COLUMN, columns_of(function, 0));
    emit_integer(code, OP_CMP, COLUMN, in_register(WIDEST_COLUMNS));
    emit_jump(code, IF_BELOW, next_body);
    emit_integer(code, OP_CMP, COLUMN, in_register(COLUMNS));
    const size_t has_rest = emit_jump(code, IF_BELOW, 0), row_end = has_rest;

    for (int i = 0; i < function->pointer_count; i++)
        if (function->pointed[i].level & LEVEL_ROW) {
            const size_t row_step = function->pointed[i].span * sizeof(Span) + offsetof(Span, row_step);
            emit_integer(code, OP_ADD, pointer_registers[i], at_address(SPANS, (int32_t)row_step));
        }
    emit_with_number(code, ADD_NUMBER, ROW, 1);
    emit_integer(code, OP_CMP, ROW, at_address(RSP, ROWS_AT));
    emit_jump(code, IF_BELOW, next_row);
    emit_exit(function);

    land(code, is_short);
    land(code, has_rest);
    emit_rest_of_row(function, row_end);
}

static bool make_function(Function *function, const Run *run, size_t *entry) {
    Emitter *emitter = &function->emitter;
    for (int abreast = MAX_ABREAST; !make_bodies(function, run, abreast); abreast /= 2)
        if (abreast == 1)
            return false;
    emitter->free_registers[VECTORS] = vector_registers(&function->micros);
    emitter->free_registers[MASKS] = MASK_REGISTERS;
    pin_invariants(function);
    choose_pointers(function);
    const int32_t lane_numbers_at = emit_constants(emitter);
    *entry = emitter->code->length;
    emit_entry(function, lane_numbers_at);
    emit_rows(function);
    return !emitter->out_of_slots;
}

bool can_look_up(int vector_bytes) { return vector_bytes == 64 && cpu_extensions() & EXTENSION_AVX512_VBMI; }

bool generate(const Run *run, int vector_bytes, Text *machine_code, size_t *entry) {
    Function *function = calloc(1, sizeof *function);
    machine_code->failed |= !function;
    if (!function)
        return false;
    Micros *micros = &function->micros;
    micros->vector_bytes = vector_bytes;
    micros->lanes = vector_bytes / dtype_size(run->lane);
    micros->wide = vector_bytes == 64;
    micros->doubles = run->lane == BK_F64;
    micros->converts_bf16 = micros->wide && run->flushes_subnormals && cpu_extensions() & EXTENSION_AVX512_BF16;
    function->emitter.code = machine_code;
    function->emitter.micros = micros;
    const bool made = make_function(function, run, entry);
    free(function);
    return made;
}
