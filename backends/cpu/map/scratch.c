// Fits the results of a program's steps into a frame's scratch memory.
#include "backends/cpu/map/compiler.h"

enum { SUMMED_ROWS = 256, SUMMED_COLUMNS = 4096 }; // how much is added in the lane before it joins a tally
enum { CACHED_ELEMENTS = 8192 };                   // of a block that is passed over more than once

static bool has_result(const Step *step) { return step->kind < STEP_GENERATED; }

static void place_results(Compiler *compiler, Level level) {
    Program *program = compiler->program;
    int16_t busy_until[MAX_SPANS];
    for (int i = 0; i < program->steps[level].count; i++) {
        Step *step = &program->steps[level].items[i];
        if (!has_result(step))
            continue;
        if (step->kind == STEP_TABLE) {
            step->slot = (uint16_t)program->slots[level];
            for (int bytes = 0; bytes < BYTE_VALUES; bytes += step->size)
                busy_until[program->slots[level]++] = INT16_MAX;
            program->slot_size[level] = MAX(program->slot_size[level], step->size);
            continue;
        }
        const int area = step->kind == STEP_SUBTOTAL ? AREA_SUBTOTALS : (int)level;
        int slot = area == AREA_SUBTOTALS ? program->slots[area] : 0;
        while (slot < program->slots[area] && busy_until[slot] >= i)
            slot++;
        if (area != AREA_SUBTOTALS)
            busy_until[slot] = compiler->lives[step->to].last_read;
        step->slot = (uint16_t)slot;
        program->slots[area] = MAX(program->slots[area], slot + 1);
        program->slot_size[area] = MAX(program->slot_size[area], step->size);
    }
}

// How many elements each of an area's slots can have.
static int64_t capacity(const Program *program, int area, int64_t bytes) {
    if (!program->slots[area])
        return INT64_MAX / 2;
    const int64_t elements = bytes / program->slots[area] / program->slot_size[area];
    return elements < WIDEST_VECTOR ? elements : elements / WIDEST_VECTOR * WIDEST_VECTOR;
}

static void set_limits(Program *program) {
    int passes = 0;
    for (int i = 0; i < program->steps[LEVEL_ELEMENT].count; i++) {
        const Step *step = &program->steps[LEVEL_ELEMENT].items[i];
        passes += step->kind != STEP_SUBTOTAL && !step->one_row;
        passes += step->kind == STEP_REDUCE && !step->one_row && !program->access.across; // it takes strips
        passes += step->kind == STEP_SUBTOTAL; // and so does the code that fills it
    }
    program->max_elements = capacity(program, LEVEL_ELEMENT, BLOCK_BYTES);
    if (passes > 1)
        program->max_elements = MIN(program->max_elements, CACHED_ELEMENTS);
    program->max_rows = capacity(program, LEVEL_ROW, ROW_BYTES);
    program->max_columns =
        MIN(capacity(program, LEVEL_COLUMN, TABLE_BYTES), capacity(program, AREA_SUBTOTALS, SUBTOTAL_BYTES));
    program->max_columns = MIN(program->max_columns, program->max_elements);
    if (program->reduced_count && program->access.across) {
        program->max_columns = MIN(program->max_columns, SUMMED_COLUMNS);
    } else if (program->reduced_count) {
        program->max_rows = MIN(program->max_rows, SUMMED_ROWS);
        // Joining a tally costs as much as several rows.
        program->max_columns = MIN(program->max_columns, round_up(divide_up(program->max_elements, 16), WIDEST_VECTOR));
    }
}

void plan_scratch(Compiler *compiler) {
    for (Level level = 0; level < LEVEL_COUNT; level++)
        place_results(compiler, level);
    set_limits(compiler->program);
}
