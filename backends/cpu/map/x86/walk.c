// The loops of a function, which walk a block by rows or by strips.
//
// Along a row, the widest body runs as often as it fits, then each narrower one that fits. If part of a vector is left,
// the tail masks its loads and stores. But a masked store delays any load that its whole vector would overlap, which in
// a map that runs in place is the first of the next row. So a walk by rows has the ending instead, wherever that fits.
#include <stddef.h>

#include "backends/cpu/map/x86/function.h"

enum { ROWS_ARGUMENT = RSI, BODY_COLUMNS = RSI, WIDEST_COLUMNS = RCX }; // what all bodies cover, and the widest alone
enum { ROWS_AT = STACK_SLOTS * SLOT_BYTES, STACK_BYTES = ROWS_AT + sizeof(int64_t) };

static const uint8_t pointer_registers[MAX_POINTERS] = {R8, R9, RBX, RBP, R12, R13, R14, R15};
enum { UNSAVED_POINTERS = 2 }; // the caller does not expect the first of them to last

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
            if (micro->code <= MICRO_STORE && micro->code != MICRO_TOTAL && micro->level == by_use[turn] &&
                pointers[micro->span] == NO_REGISTER && function->pointer_count < COUNT_OF(pointer_registers)) {
                function->pointed[function->pointer_count].span = micro->span;
                function->pointed[function->pointer_count].level = micro->level;
                function->pointed[function->pointer_count].size = micro->size;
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
}

static void emit_exit(Function *function) {
    Text *code = function->emitter.code;
    emit_with_number(code, ADD_NUMBER, RSP, STACK_BYTES);
    for (int i = function->pointer_count - 1; i >= UNSAVED_POINTERS; i--)
        emit_pop(code, pointer_registers[i]);
    emit_return(code);
}

static void emit_next_row(Function *function, size_t row_start) {
    Text *code = function->emitter.code;
    for (int i = 0; i < function->pointer_count; i++)
        if (function->pointed[i].level & LEVEL_ROW)
            emit_integer(code, OP_ADD, pointer_registers[i],
                         field_of(function->pointed[i].span, offsetof(Span, row_step)));
    emit_with_number(code, ADD_NUMBER, ROW, 1);
    emit_integer(code, OP_CMP, ROW, at_address(RSP, ROWS_AT));
    emit_jump(code, IF_BELOW, row_start);
}

// ---- By rows ----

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
    emit_integer(code, OP_XOR, ROW, in_register(ROW));
    const size_t row_start = code->length;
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
    emit_next_row(function, row_start);
    emit_exit(function);

    land(code, is_short);
    land(code, has_rest);
    emit_rest_of_row(function, row_end);
}

// ---- By strips ----

// Totals stay in registers, and so do the values of columns while there are any to spare.
static void start_strip(Function *function, Body body) {
    Emitter *emitter = &function->emitter;
    const Micro *items = function->micros.items;
    for (int i = body.first; i < body.end; i++)
        if (items[i].code == MICRO_TOTAL) {
            pin(emitter, i);
            emit_zero(emitter, emitter->homes[i].reg);
        }
    for (int i = body.first; i < body.end; i++)
        if (items[i].code == MICRO_LOAD && items[i].level == LEVEL_COLUMN &&
            has_spare_register(emitter, body.pressure)) {
            pin(emitter, i);
            emit_access(emitter, &items[i], emitter->homes[i].reg);
        }
    for (int i = 0; i < function->pointer_count; i++)
        if (function->pointed[i].level & LEVEL_ROW)
            emit_row_address(emitter, pointer_registers[i], function->pointed[i].span, LEVEL_UNIFORM);
    emit_integer(emitter->code, OP_XOR, ROW, in_register(ROW));
}

static void end_strip(Function *function, Body body) {
    Emitter *emitter = &function->emitter;
    for (int i = body.first; i < body.end; i++) {
        const Micro *micro = &function->micros.items[i];
        Home *home = &emitter->homes[i];
        if (!home->pinned || is_invariant(micro))
            continue;
        if (micro->code == MICRO_TOTAL)
            emit_access(emitter, micro, home->reg);
        emitter->free_registers[VECTORS] |= 1U << home->reg;
        home->pinned = false;
    }
}

// The processor does not foresee a walk by strips, so each step asks for the same place in the next block.
static void emit_prefetches(Function *function, int columns) {
    Text *code = function->emitter.code;
    for (int i = 0; i < function->pointer_count; i++) {
        const int span = function->pointed[i].span, size = function->pointed[i].size;
        if (function->pointed[i].level != LEVEL_ELEMENT || span >= function->prefetched_spans)
            continue;
        emit_integer(code, OP_MOV, RAX, at_address(RSP, ROWS_AT));
        emit_integer(code, OP_IMUL, RAX, field_of(span, offsetof(Span, row_step)));
        emit_integer(code, OP_ADD, RAX, in_register(pointer_registers[i]));
        for (int at = 0; at < columns * size; at += CACHE_LINE)
            emit_prefetch(code, (Place){true, RAX, COLUMN, size, at});
    }
}

static void emit_strip(Function *function, int number) {
    Emitter *emitter = &function->emitter;
    const Body body = function->bodies[number];
    start_strip(function, body);
    const size_t row_start = emitter->code->length;
    load_pinned(function, LEVEL_ROW);
    emit_prefetches(function, columns_of(function, number));
    emit_body(emitter, body);
    emit_next_row(function, row_start);
    end_strip(function, body);
    emit_with_number(emitter->code, ADD_NUMBER, COLUMN, columns_of(function, number));
}

static void emit_strip_if(Function *function, int number, int32_t bits_of_columns) {
    emit_test(function->emitter.code, COLUMNS, bits_of_columns);
    const size_t skip = emit_jump(function->emitter.code, IF_ZERO, 0);
    emit_strip(function, number);
    if (number == 0 && function->emitter.part != TAIL) {
        emit_integer(function->emitter.code, OP_CMP, COLUMN, in_register(WIDEST_COLUMNS));
        emit_jump(function->emitter.code, IF_BELOW, skip);
    }
    land(function->emitter.code, skip);
}

static void emit_strips(Function *function) {
    emit_integer(function->emitter.code, OP_XOR, COLUMN, in_register(COLUMN));
    emit_strip_if(function, 0, -columns_of(function, 0));
    for (int body = 1; body < function->body_count; body++)
        emit_strip_if(function, body, columns_of(function, body));
    function->emitter.part = TAIL;
    emit_strip_if(function, function->body_count - 1, function->micros.lanes - 1);
    emit_exit(function);
}

size_t emit_function(Function *function) {
    choose_pointers(function);
    const int32_t lane_numbers_at = emit_constants(&function->emitter);
    const size_t entry = function->emitter.code->length;
    emit_entry(function, lane_numbers_at);
    (function->by_strips ? emit_strips : emit_rows)(function);
    return entry;
}
