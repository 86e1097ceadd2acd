// The start, the merging and the end of reductions.
#include <math.h>

#include "backends/cpu/map/program.h"

enum { FINISHED_AT_ONCE = 256 };

static Tally own_tally(const Reduced *reduced, Tally all) {
    return (Tally){all.cells + reduced->plane * all.plane, all.plane};
}

static const Lane *lane_of(const Program *program, const Reduced *reduced) {
    return lane_loops(program->set, reduced->integer ? BK_I64 : BK_F64);
}

void tally_clear(const Program *program, Tally tally, int64_t count) {
    FOR_REDUCED(reduced, program) {
        Cell *cells = own_tally(reduced, tally).cells;
        if (reduced->shares)
            continue;
        if (reduced->kind != TALLY_MAX && reduced->kind != TALLY_MIN) {
            memset(cells, 0, (size_t)count * sizeof *cells);
            continue;
        }
        const bool largest = reduced->kind == TALLY_MAX;
        const Cell start = reduced->integer ? (Cell){.integer = largest ? INT64_MIN : INT64_MAX}
                                            : (Cell){.real = largest ? -INFINITY : INFINITY};
        for (int64_t i = 0; i < count; i++)
            cells[i] = start;
    }
}

void tally_merge(const Program *program, Tally into, Tally from, int64_t count) {
    FOR_REDUCED(reduced, program) {
        if (reduced->shares)
            continue;
        const Reductions *loops = lane_of(program, reduced)->reductions;
        const Tally target = own_tally(reduced, into), source = own_tally(reduced, from);
        if (reduced->kind == TALLY_MOMENTS)
            loops->merge_moments(target, source, count);
        else
            loops->down[reduced->kind](target, (Span){{(char *)source.cells}, 0, sizeof(Cell)}, 1, count);
    }
}

void tally_unfold(const Program *program, Tally tally, int64_t count, int64_t period) {
    for (int64_t copies = count / period; copies > 1; copies -= copies / 2) {
        const Tally upper = {tally.cells + (copies - copies / 2) * period, tally.plane};
        tally_merge(program, tally, upper, copies / 2 * period);
    }
}

void tally_store(const Program *program, Tally tally, int64_t count, const Span *operands) {
    FOR_REDUCED(reduced, program) {
        const int size = dtype_size(reduced->dtype);
        for (int64_t first = 0; first < count; first += FINISHED_AT_ONCE) {
            const int64_t length = MIN(FINISHED_AT_ONCE, count - first);
            Cell finished[FINISHED_AT_ONCE], converted[FINISHED_AT_ONCE];
            const Tally own = {own_tally(reduced, tally).cells + first, tally.plane};
            if (reduced->kind == TALLY_MOMENTS)
                lane_of(program, reduced)->reductions->finish_moments(finished, own, reduced->reduce, length);
            else if (reduced->reduce == REDUCE_MEAN)
                for (int64_t i = 0; i < length; i++)
                    finished[i].real = own.cells[i].real / program->terms;
            const Compute convert = lane_of(program, reduced)->arithmetic->store[reduced->dtype];
            convert(converted, reduced->reduce >= REDUCE_MEAN ? finished : own.cells, NULL, NULL, length);
            mover_of(program->set, size)(span_from(operands[reduced->operand], 0, first),
                                         (Span){{(char *)converted}, 0, size}, 1, length);
        }
    }
}
