// What the files behind emit.h share.
#pragma once

#include <stdio.h>

#include "backends/cuda/emit/emit.h"

// What a value changes with. Without BY_LOOP it is computed once for each fixed position.
enum { BY_LANE = 1, BY_LOOP = 2 };

typedef struct {
    char chars[48];
} Name;

typedef struct {
    Text *text;
    const Map *map;
    const Walk *walk;
    int last;                      // axis
    bool lanes_are_looped;         // the last axis is looped, so a reduction merges the lanes too
    int layouts[MAP_MAX_OPERANDS]; // the first operand with the same strides
    uint8_t varies[MAP_MAX_CODE];
    bool used[MAP_MAX_CODE];
    Name valid; // the expression for how many lanes lie inside the map
} Emitter;

#define WRITE(...) text_add(e->text, __VA_ARGS__)

PRINTF_LIKE(1) static inline Name name(const char *format, ...) {
    Name result;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(result.chars, sizeof result.chars, format, arguments);
    va_end(arguments);
    return result;
}

static inline int64_t stride_of(const Emitter *e, int operand, int axis) {
    const Operand *o = &e->map->operands[operand];
    return o->kind == OPERAND_SCALAR || (e->map->shape[axis] == 1 && !e->walk->ragged) ? 0 : o->strides[axis];
}

// Whether the kernel hands this operand over in registers.
static inline bool is_fed(const Emitter *e, int operand) {
    return (e->walk->role == ROLE_EPILOGUE || e->walk->role == ROLE_LINK) && operand == 0;
}

static inline int operand_varies(const Emitter *e, int operand) {
    int varies = is_fed(e, operand) ? BY_LANE | BY_LOOP : stride_of(e, operand, e->last) ? BY_LANE : 0;
    for (int i = 0; i < e->walk->looped_count; i++)
        varies |= stride_of(e, operand, e->walk->looped[i]) ? BY_LOOP : 0;
    return varies;
}

static inline int argument(const Instruction *instruction, int i) {
    return i == 0 ? instruction->a : i == 1 ? instruction->b : instruction->c;
}

static inline Name arg_text(const Emitter *e, int operand) { return name("args[%d]", e->walk->args[operand]); }

static inline Name value_text(const Emitter *e, int value) {
    return name(e->varies[value] & BY_LANE ? "v%d[i]" : "v%d", value);
}

#define FOR_LOADED(i, e, by_loop)                                                                                      \
    for (int i = 0; i < (e)->map->input_count; i++)                                                                    \
        if ((e)->map->operands[i].kind == OPERAND_MEMORY && (operand_varies(e, i) & BY_LOOP) == (by_loop))

#define FOR_LAYOUTS(i, e)                                                                                              \
    for (int i = 0; i < map_operand_count((e)->map); i++)                                                              \
        if ((e)->layouts[i] == i)

// In emit.c.
void analyse_map(Emitter *e);
Name size_text(const Emitter *e, int64_t value);
int64_t reciprocal(int64_t extent); // the shift and the multiplier with which a kernel divides by it, in one word
bool operand_is_vector(const Map *map, const Operand *operand, int lanes); // whether its vectors can be moved whole
// Splits `rest` into coordinates, and sets `<target>N` to its offset plus `<base>N` for each layout that is `rotated`
// or not.
void write_offsets(Emitter *e, const int *axes, int count, const char *target, const char *base, bool rotated);

// In rows.c.
void write_row_reduction(Emitter *e, int position);

// In values.c. `by_loop` is BY_LOOP or 0, and picks the values.
void write_functions(Emitter *e);
void declare_values(Emitter *e, int by_loop);
void write_instructions(Emitter *e, int by_loop);

// In reductions.c.
void declare_accumulators(Emitter *e);
void write_accumulation(Emitter *e);
void write_finish(Emitter *e);
