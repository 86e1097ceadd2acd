// Machine code for a run of plain arithmetic on elements. Where there is no generator, the loops do the same work.
#pragma once

#include "backends/cpu/map/program.h"

typedef struct {
    uint16_t value, span;
    bool sums; // adds each row to the one row of a subtotal
} Sink;

typedef struct {
    const Instruction *code;
    DType lane;
    bool is_member[MAP_MAX_CODE];
    uint16_t spans[MAP_MAX_CODE]; // where the values that members read, and do not compute, are
    uint8_t levels[MAP_MAX_CODE];
    Sink sinks[MAP_MAX_CODE + MAP_MAX_OPERANDS];
    int sink_count;
} Run;

bool can_generate(int code);

// Adds a function to `machine_code`. False if the run needs more registers than there are.
bool generate(const Run *run, int vector_bytes, Text *machine_code);

void call_generated(const char *entry, int vector_bytes, const Span *spans, int64_t rows, int64_t row_bytes);
