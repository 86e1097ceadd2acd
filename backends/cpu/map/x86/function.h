// The function that a run becomes, for AVX2 or AVX-512, with the System V calling convention.
#pragma once

#include "backends/cpu/map/x86/emitter.h"

enum { MAX_BODIES = 3, MAX_POINTERS = 8 };
enum { LOADING_REGISTERS = 3 }; // for the arguments of one instruction that come from memory

typedef struct {
    Micros micros;
    Emitter emitter;
    bool by_strips;          // each body runs down all rows before the next, instead of each row through all bodies
    int prefetched_spans;    // those numbered below this are worth prefetching
    Body bodies[MAX_BODIES]; // the widest first
    int body_count;
    Body ending;  // or none abreast
    int pressure; // the most vector registers that any needs
    struct {
        uint16_t span;
        uint8_t level, size;
    } pointed[MAX_POINTERS];
    int pointer_count;
} Function;

static inline void pin(Emitter *emitter, int value) {
    uint32_t *free_set = &emitter->free_registers[VECTORS];
    emitter->homes[value] = (Home){(int8_t)__builtin_ctz(*free_set), .pinned = true};
    *free_set &= *free_set - 1;
}

static inline bool has_spare_register(const Emitter *emitter, int needed) {
    return __builtin_popcount(emitter->free_registers[VECTORS]) > needed + LOADING_REGISTERS;
}

// Adds its constants, and then its code. Gives where that starts.
size_t emit_function(Function *function);
