// Machine code for a run of arithmetic on elements. Where there is no generator, the loops do the same work.
#pragma once

#include "backends/cpu/map/facts.h"
#include "backends/cpu/map/program.h"

enum { NO_KEY = -1 };

typedef struct {
    uint16_t value, span;
    uint8_t dtype;
    bool sums; // writes one row, of the sums of the columns
} Sink;

typedef struct {
    const Map *map;
    const Facts *facts;
    DType lane;
    const AccessPattern *access;
    bool is_member[MAP_MAX_CODE];
    uint16_t spans[MAP_MAX_CODE]; // of the members that load, and of the values that members read and do not compute
    uint8_t levels[MAP_MAX_CODE];
    // Unless 0, the span in which a value's key finds the byte that the value converts to.
    uint16_t tables[MAP_MAX_CODE];
    int8_t keys[MAP_MAX_CODE];
    Sink sinks[MAP_MAX_CODE + MAP_MAX_OPERANDS];
    int sink_count;
    bool fills_table; // for its one sink, from all 256 bytes in the span of the value's key
} Run;

bool can_generate(const Map *map, int position);
bool can_generate_store(DType lane, DType dtype);
bool can_look_up(int vector_bytes);

// Adds a function to `machine_code`, and says where it starts. False if the run is too large.
bool generate(const Run *run, int vector_bytes, Text *machine_code, size_t *entry);

// For a block that is not empty. The code has no type signature for a sanitizer to check.
#ifdef __clang__
__attribute__((no_sanitize("function")))
#endif
static inline void
call_generated(const char *entry, const Span *spans, int64_t rows, int64_t columns) {
    ((void (*)(const Span *, int64_t, int64_t))entry)(spans, rows, columns);
}
