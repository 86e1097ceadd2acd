// The loops that maps are made of. Each instruction set has its own, in kernels/map/.
#pragma once

#include "backends/cpu/cpu.h"

// Where the elements of a block of rows and columns lie. Steps are in bytes, and 0 along an axis that is broadcast.
typedef struct {
    union {
        char *at;
        uint64_t index; // of an OPERAND_INDEX, whose steps are in its own units
    };
    int64_t row_step, column_step;
} Span;

static inline Span span_from(Span span, int64_t row, int64_t column) {
    span.index += (uint64_t)(row * span.row_step + column * span.column_step);
    return span;
}

// An instruction, or a conversion of `a`, over dense arrays.
typedef void (*Compute)(void *to, const void *a, const void *b, const void *c, int64_t count);

// Copies elements of one size.
typedef void (*Move)(Span to, Span from, int64_t rows, int64_t columns);

// A tally is the state of some reductions, one to a cell, in 64 bits whatever the lane.
typedef union {
    double real;
    int64_t integer;
} Cell;

// A wide sum is added in f64 throughout, so that of equal f32 values is exact. It only runs down the columns.
typedef enum { TALLY_SUM, TALLY_MAX, TALLY_MIN, TALLY_MOMENTS, TALLY_WIDE_SUM, TALLY_KINDS } TallyKind;

// Moments take four planes of cells. The sums are of distances from `shift`, which lies among the values, so that
// they neither cancel nor round where the values are equal. Where the count is 0 the other planes mean nothing.
enum { PLANE_COUNT, PLANE_SHIFT, PLANE_SUM, PLANE_SQUARES, MOMENT_PLANES };

typedef struct {
    Cell *cells;
    int64_t plane; // cells from one plane to the next
} Tally;

// Adds a block whose columns are dense: down its columns into a cell for each, or across its rows likewise.
typedef void (*Accumulate)(Tally tally, Span from, int64_t rows, int64_t columns);

typedef struct {
    Compute compute[CODE_COUNT];
    Compute load[DTYPE_LIMIT], store[DTYPE_LIMIT]; // from and to each type
} Arithmetic;

typedef struct {
    Accumulate down[TALLY_KINDS], across[TALLY_KINDS];
    Accumulate bf16_down[TALLY_KINDS], bf16_across[TALLY_KINDS]; // those that networks use, in the f32 lane
    void (*merge_moments)(Tally into, Tally from, int64_t count);
    void (*finish_moments)(Cell *results, Tally tally, Reduce reduce, int64_t count);
} Reductions;

typedef struct {
    const Arithmetic *arithmetic;
    const Reductions *reductions;
    Move move;
} Lane;
