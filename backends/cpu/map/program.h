// A map's code, compiled for blocks of rows and columns.
//
// Each value has a level: which axes of the block it varies along. It is computed at that level, so a channel's
// scale costs one row's work and a bias correction one element's. A level is a list of steps. Each step runs one
// loop over the whole block and leaves its result in scratch memory that stays in the first cache. On x86-64, each
// run of arithmetic and conversions on elements is one step of generated code instead, which keeps them in registers.
#pragma once

#include <stdalign.h>

#include "backends/cpu/variant.h"
#include "base/array.h"

typedef enum { LEVEL_UNIFORM, LEVEL_COLUMN, LEVEL_ROW, LEVEL_ELEMENT, LEVEL_COUNT } Level; // they combine by |

// Scratch memory is parted into one area for each level, and one for the sums that generated code keeps.
enum { AREA_SUBTOTALS = LEVEL_COUNT, AREA_COUNT };

enum {
    MAX_SPANS = 5 * MAP_MAX_CODE + 4 * MAP_MAX_OPERANDS, // a value may be loaded, converted, and spread to 3 levels
    WIDEST_VECTOR = 16,                                  // in elements
    BYTE_VALUES = 256,
};

// All that compiling needs to know of the shape and the strides. Zeroed before it is filled, to compare as bytes.
typedef struct {
    uint8_t levels[MAP_MAX_OPERANDS];
    bool dense_columns[MAP_MAX_OPERANDS];
    bool across;   // reductions run across the rows, not down the columns
    bool generate; // the map is large enough to be worth machine code
    // Where a result is rounded to bf16 or a byte, a subnormal number may count as 0, in it or as a divisor.
    bool flushes_subnormals;
    bool in_tiles;           // blocks are small, and in cache
    bool feeds_products;     // the one output is only multiplied and summed
    uint8_t first_came_from; // if not 0, input 0 holds only values of this narrower type
} AccessPattern;

typedef enum {
    STEP_CONSTANT,  // to = `constant`
    STEP_SCALAR,    // to = the one element of `a`, converted from `dtype` to `lane`
    STEP_INDEX,     // to = the positions that `a` stands for
    STEP_VIEW,      // to = `a`, dense: a copy, unless it is dense already
    STEP_COPY,      // to = a dense copy of `a`
    STEP_COMPUTE,   // to = compute(a, b, c)
    STEP_CHECK,     // to = `a`, or 0 and a fault
    STEP_RESERVE,   // to = room for what the next generated step writes
    STEP_SUBTOTAL,  // to = room for one row, where the next generated step puts the sums of columns
    STEP_TABLE,     // to = the bytes that machine code makes of all 256 bytes, which it finds in `a`
    STEP_GENERATED, // machine code, which finds its own spans
    STEP_STORE,     // the operand `to` = `a`
    STEP_REDUCE,    // adds `a` to the tally that starts at `plane`
} StepKind;

typedef struct {
    uint8_t kind, size; // of an element of the result, in bytes
    uint8_t dtype, lane;
    bool one_row;         // `a` is a subtotal
    uint16_t to, a, b, c; // spans: the map's operands, then the steps' results
    uint16_t slot, plane; // the result's place in its area
    union {
        Compute compute;
        Move move;
        Accumulate accumulate;
        Cell constant;
        size_t entry; // in the machine code
    };
} Step;

typedef struct {
    uint8_t operand, reduce, dtype;
    uint8_t kind; // of its tally, which means and variances of one value share
    bool integer, shares;
    uint16_t plane;
} Reduced;

typedef struct {
    const InstructionSet *set;
    AccessPattern access;
    ARRAY(Step) steps[LEVEL_COUNT];
    int input_count, operand_count, span_count;
    int slots[AREA_COUNT], slot_size[AREA_COUNT]; // how many results an area holds at once, and their widest element
    Reduced reduced[MAP_MAX_OPERANDS];
    int reduced_count, planes;
    double terms;                                // in each reduction
    int64_t max_rows, max_columns, max_elements; // of a block
    char *machine_code;
    size_t machine_code_bytes;
    bool is_one_pass;                // one call of the machine code is all the work on rows and elements
    uint16_t block_spans[MAX_SPANS]; // those that this work uses, and does not make
    int block_span_count;
} Program;

#define FOR_REDUCED(name, program)                                                                                     \
    for (const Reduced *name = (program)->reduced; name < (program)->reduced + (program)->reduced_count; name++)

#define FOR_BLOCK_SPANS(name, program)                                                                                 \
    for (int turn_ = 0, name; turn_ < (program)->block_span_count && (name = (program)->block_spans[turn_], true);     \
         turn_++)

bk_error *program_new(const Map *map, const AccessPattern *access, const InstructionSet *set, Program **program);
void program_free(Program *program);

// ---- Running ----

enum { UNIFORM_BYTES = 8 * MAX_SPANS, ROW_BYTES = 6 << 10, TABLE_BYTES = 24 << 10, BLOCK_BYTES = 20 << 10 };
enum { SUBTOTAL_BYTES = 8 << 10 };

// The state of one thread's run. It lives on the stack, and a small map touches little of it.
typedef struct {
    const Program *program;
    char *areas[AREA_COUNT];
    int64_t slot_bytes[AREA_COUNT];
    Tally tally; // of the first reduction; the others follow it
    bool faulted;
    int64_t bad_index, index_limit;
    Span spans[MAX_SPANS];
    alignas(CACHE_LINE) char scratch[UNIFORM_BYTES + ROW_BYTES + TABLE_BYTES + BLOCK_BYTES + SUBTOTAL_BYTES +
                                     AREA_COUNT * CACHE_LINE];
} Frame;

// For blocks of up to `columns`, which is at most the program's limit.
void frame_start(Frame *frame, const Program *program, int64_t columns);

// The span of an operand that starts at `arg`, with strides in elements.
Span operand_span(const Operand *operand, int64_t row_stride, int64_t column_stride);
static inline uint64_t operand_origin(int kind, const Arg *arg) {
    return kind == OPERAND_SCALAR ? (uintptr_t)arg : (uint64_t)arg->integer;
}

// Runs a level's steps on one block. LEVEL_COLUMN makes `rows` copies of its row, end to end.
void run_level(Frame *frame, Level level, int64_t rows, int64_t columns);

// Runs the levels of rows and elements, block by block, and leaves the operands' spans moved. With a `fold` above 1,
// that many rows count as one, which the operands must be dense enough for.
void run_rows(Frame *frame, int64_t rows, int64_t columns, int64_t fold);

// Rows `row`, `row + row_step`, ... and columns from `column` on, of a map whose reductions run down the columns.
typedef struct {
    int64_t row, rows, row_step, column, columns;
    int64_t fold;        // as for run_rows
    Span source, target; // unless null, where the tile's part of input 0 and of output 0 starts
    Tally tally;         // for all of the map's columns
} MapTile;

// `hoisted` holds a frame's spans as they were after the uniform level and that of all the map's columns.
void run_tile(const Program *program, const Span *hoisted, const MapTile *tile);

// How many short rows to take as one, so that they fill whole vectors. The result times `columns` is within `limit`.
int64_t best_fold(int64_t rows, int64_t columns, int64_t limit);

// ---- Tallies: all of a program's, one after the other ----

void tally_clear(const Program *program, Tally tally, int64_t count);
void tally_merge(const Program *program, Tally into, Tally from, int64_t count);
// Merges each of `count` cells into the one of the first `period` that it repeats.
void tally_unfold(const Program *program, Tally tally, int64_t count, int64_t period);
// Finishes `count` cells and writes them along the columns of each reduced operand's span.
void tally_store(const Program *program, Tally tally, int64_t count, const Span *operands);
