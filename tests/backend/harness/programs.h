// Random programs whose arithmetic is exact, so that comparisons and roundings fall the same way on every backend.
#pragma once

#include "tests/backend/harness/harness.h"

typedef struct {
    Map *map;
    DType lane;
    int values[MAP_MAX_CODE], count;                           // those in the lane
    int whole_bits[MAP_MAX_CODE], fraction_bits[MAP_MAX_CODE]; // bounds, by instruction
} Draft;

int draft_input(Draft *draft, OperandKind kind, DType dtype, const int64_t *strides);
void draft_instructions(Draft *draft, int count);
int draft_pick(const Draft *draft); // mostly a late value

// Rounds every floating input to a multiple of 1/4.
void fill_exactly(Trial *trial);

void note_map(const Map *map);

// A prologue or an epilogue over a view: any program, or one of the forms that kernels apply in registers.
Map random_offer(const View *view, bool is_epilogue, bool is_simple);
