// Runs a program's steps on blocks.
#include "backends/cpu/map/generate.h"

enum { FOLDED_COLUMNS = 128, MAX_FOLDED_COLUMNS = 512 };

void frame_start(Frame *frame, const Program *program, int64_t columns) {
    frame->program = program;
    frame->faulted = false;
    const int64_t padded = MIN(round_up(columns, WIDEST_VECTOR), program->max_columns);
    const int64_t capacities[AREA_COUNT] = {[LEVEL_UNIFORM] = 1,
                                            [LEVEL_COLUMN] = padded,
                                            [LEVEL_ROW] = program->max_rows,
                                            [LEVEL_ELEMENT] = program->max_elements,
                                            [AREA_SUBTOTALS] = round_up(padded, WIDEST_VECTOR)};
    char *free_room = frame->scratch;
    for (int area = 0; area < AREA_COUNT; area++) {
        frame->areas[area] = free_room;
        frame->slot_bytes[area] = capacities[area] * program->slot_size[area];
        free_room += round_up(frame->slot_bytes[area] * program->slots[area], CACHE_LINE);
    }
}

Span operand_span(const Operand *operand, int64_t row_stride, int64_t column_stride) {
    const int size = operand->kind == OPERAND_INDEX    ? 1
                     : operand->kind == OPERAND_MEMORY ? dtype_size(operand->dtype)
                                                       : 0;
    return (Span){.row_step = row_stride * size, .column_step = column_stride * size};
}

static void load_scalar(const Step *step, void *to, const void *from) {
    if (step->dtype == BK_F32 && step->lane == BK_F32)
        *(float *)to = *(const float *)from;
    else if (step->dtype == BK_F64 && step->lane == BK_F32)
        *(float *)to = (float)*(const double *)from;
    else if (step->lane == BK_I64)
        *(int64_t *)to = load_int(from, step->dtype, 0);
    else
        store_float(to, step->lane, 0, load_float(from, step->dtype, 0));
}

static void check_indices(Frame *frame, int64_t *to, const int64_t *indices, const int64_t *limits, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const bool valid = indices[i] >= 0 && indices[i] < limits[i];
        if (!valid && !frame->faulted) {
            frame->faulted = true;
            frame->bad_index = indices[i];
            frame->index_limit = limits[i];
        }
        to[i] = valid ? indices[i] : 0;
    }
}

static void fill_table(Frame *frame, const Step *step, Span table) {
    uint8_t keys[BYTE_VALUES];
    for (int key = 0; key < BYTE_VALUES; key++)
        keys[key] = (uint8_t)key;
    frame->spans[step->a] = (Span){{(char *)keys}};
    frame->spans[step->to] = table;
    call_generated(frame->program->machine_code + step->entry, frame->spans, 1, BYTE_VALUES);
    frame->spans[step->a].at = NULL;
}

static void run_result(Frame *frame, const Step *step, Level level, int64_t rows, int64_t columns) {
    const int area = step->kind == STEP_SUBTOTAL ? AREA_SUBTOTALS : (int)level;
    const Span *spans = frame->spans, *a = &spans[step->a];
    Span to = {{frame->areas[area] + step->slot * frame->slot_bytes[area]}, columns * step->size, step->size};
    switch (step->kind) {
    case STEP_CONSTANT:
        if (step->size == sizeof(float))
            memcpy(to.at, &step->constant, sizeof(float));
        else
            memcpy(to.at, &step->constant, sizeof step->constant);
        break;
    case STEP_SCALAR:
        load_scalar(step, to.at, a->at);
        break;
    case STEP_INDEX:
        frame->program->set->f64->positions(to, *a, rows, columns);
        break;
    case STEP_VIEW:
        if ((columns == 1 || a->column_step == to.column_step) && (rows == 1 || a->row_step == to.row_step)) {
            to.at = a->at;
            break;
        }
        __attribute__((fallthrough));
    case STEP_COPY:
        step->move(to, *a, rows, columns);
        break;
    case STEP_COMPUTE:
        step->compute(to.at, a->at, spans[step->b].at, spans[step->c].at, rows * columns);
        break;
    case STEP_CHECK:
        check_indices(frame, (int64_t *)to.at, (const int64_t *)a->at, (const int64_t *)spans[step->b].at,
                      rows * columns);
        break;
    case STEP_TABLE:
        fill_table(frame, step, to);
        break;
    case STEP_SUBTOTAL:
        to.row_step = 0;
        break;
    default:
        break;
    }
    to.row_step = level & LEVEL_ROW ? to.row_step : 0;
    to.column_step = level & LEVEL_COLUMN ? to.column_step : 0;
    frame->spans[step->to] = to;
}

void run_level(Frame *frame, Level level, int64_t rows, int64_t columns) {
    const Program *program = frame->program;
    const Span *spans = frame->spans;
    for (int i = 0; i < program->steps[level].count; i++) {
        const Step *step = &program->steps[level].items[i];
        if (step->kind == STEP_GENERATED) {
            call_generated(program->machine_code + step->entry, spans, rows, columns);
        } else if (step->kind == STEP_STORE) {
            if (spans[step->to].at != spans[step->a].at)
                step->move(spans[step->to], spans[step->a], rows, columns);
        } else if (step->kind == STEP_REDUCE) {
            const Tally tally = {frame->tally.cells + step->plane * frame->tally.plane, frame->tally.plane};
            step->accumulate(tally, spans[step->a], step->one_row ? 1 : rows, columns);
        } else {
            run_result(frame, step, level, rows, columns);
        }
    }
}

static void run_blocks(Frame *frame, int64_t rows, int64_t columns) {
    const Program *program = frame->program;
    int64_t height = MIN(rows, program->max_rows);
    if (height * columns > program->max_elements)
        height = program->max_elements / columns;
    if (height < rows && height > WIDEST_VECTOR)
        height -= height % WIDEST_VECTOR; // for those who transpose
    for (; rows > 0; rows -= height) {
        height = MIN(height, rows);
        run_level(frame, LEVEL_ROW, height, 1);
        run_level(frame, LEVEL_ELEMENT, height, columns);
        FOR_BLOCK_SPANS(i, program) frame->spans[i] = span_from(frame->spans[i], height, 0);
        if (program->access.across)
            frame->tally.cells += height;
    }
}

void run_rows(Frame *frame, int64_t rows, int64_t columns, int64_t fold) {
    if (fold == 1) {
        run_blocks(frame, rows, columns);
        return;
    }
    FOR_BLOCK_SPANS(i, frame->program) frame->spans[i].row_step *= fold;
    run_blocks(frame, rows / fold, columns * fold);
    if (rows % fold)
        run_blocks(frame, 1, rows % fold * columns);
}

int64_t best_fold(int64_t rows, int64_t columns, int64_t limit) {
    if (columns >= FOLDED_COLUMNS)
        return 1;
    int64_t whole = 1; // the fewest rows that fill whole vectors
    while (whole * columns % WIDEST_VECTOR)
        whole *= 2;
    const int64_t wanted = round_up(divide_up(FOLDED_COLUMNS, columns), whole);
    const int64_t most = MIN(MIN(limit, MAX_FOLDED_COLUMNS) / columns, rows / 4);
    return wanted <= most ? wanted : most >= whole ? most / whole * whole : MAX(most, 1);
}
