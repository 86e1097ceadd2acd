// Runs a program on one tile of a heavy kernel.
#include "backends/cpu/map/generate.h"

static inline Span span_in_tile(const Span *hoisted, const MapTile *tile, int64_t column) {
    Span span = span_from(*hoisted, tile->row, tile->column + column);
    span.row_step *= tile->row_step;
    return span;
}

static inline void place_tile(const Program *program, const MapTile *tile, int64_t column, Span *spans) {
    if (tile->source.at)
        spans[0] = span_from(tile->source, 0, column);
    if (tile->target.at)
        spans[program->input_count] = span_from(tile->target, 0, column);
}

// Apart, so that only programs that need a frame pay for its stack.
__attribute__((noinline)) static void run_steps(const Program *program, const Span *hoisted, const MapTile *tile) {
    Frame frame;
    frame_start(&frame, program, tile->columns * tile->fold);
    for (int64_t done = 0; done < tile->columns; done += program->max_columns) {
        FOR_BLOCK_SPANS(i, program)
        frame.spans[i] = span_in_tile(&hoisted[i], tile, done);
        place_tile(program, tile, done, frame.spans);
        if (program->planes)
            frame.tally = (Tally){tile->tally.cells + tile->column + done, tile->tally.plane};
        run_rows(&frame, tile->rows, MIN(program->max_columns, tile->columns - done), tile->fold);
    }
}

static void run_folded(const Program *program, const char *entry, Span *spans, const MapTile *tile) {
    const int64_t whole = tile->rows / tile->fold, rest = tile->rows - whole * tile->fold;
    FOR_BLOCK_SPANS(i, program)
    spans[i].row_step *= tile->fold;
    if (whole)
        call_generated(entry, spans, whole, tile->columns * tile->fold);
    if (!rest)
        return;
    FOR_BLOCK_SPANS(i, program)
    spans[i] = span_from(spans[i], whole, 0);
    call_generated(entry, spans, 1, rest * tile->columns);
}

void run_tile(const Program *program, const Span *hoisted, const MapTile *tile) {
    if (tile->rows <= 0)
        return;
    if (!program->is_one_pass) {
        run_steps(program, hoisted, tile);
        return;
    }
    Span spans[MAX_SPANS];
    FOR_BLOCK_SPANS(i, program)
    spans[i] = span_in_tile(&hoisted[i], tile, 0);
    place_tile(program, tile, 0, spans);
    const char *entry = program->machine_code + program->steps[LEVEL_ELEMENT].items->entry;
    if (tile->fold == 1)
        call_generated(entry, spans, tile->rows, tile->columns);
    else
        run_folded(program, entry, spans, tile);
}
