// Reductions of a block in a floating lane. A block is reduced in registers, and then joins its tally in f64.
#include <math.h>

#include "backends/cpu/kernels/map/elements.h"
#include "backends/cpu/kernels/map/map.h"
#include "backends/cpu/kernels/shuffles.h"

enum { STRIP = 4 }; // vectors at once: enough to hide an addition's latency
enum { SAMPLES = 4, SHORT_ROWS = LANES < STRIP ? LANES : STRIP };
enum { RUN = 32 }; // of a variance's terms, added apart from the rest: in a long chain, equal ones all round one way

// A block holds reals or bf16, as its column step tells. Each entry point makes that a constant.
ALWAYS_INLINE bool holds_bf16(Span from) { return REAL_BITS == 32 && from.column_step == sizeof(uint16_t); }

ALWAYS_INLINE real value_at(Span from, int64_t row, int64_t column) {
    const void *at = span_from(from, row, column).at;
    return holds_bf16(from) ? widen_bf16(*(const uint16_t *)at) : *(const real *)at;
}

ALWAYS_INLINE vec values_at(Span from, int64_t row, int64_t column, int lanes) {
    const char *at = span_from(from, row, column).at;
    if (!holds_bf16(from))
        return lanes == LANES ? vec_load((const real *)at) : vec_load_first((const real *)at, lanes);
    return (vec)((vec_bits)(lanes == LANES ? load_elements(at, sizeof(uint16_t))
                                           : load_first_elements(at, lanes, sizeof(uint16_t)))
                 << 16);
}

typedef struct {
    vec total; // the sum, the extreme, or the sum of distances from `shift`
    vec shift, squares;
} Partial;

ALWAYS_INLINE vec combine(TallyKind kind, vec total, vec value) {
    if (kind == TALLY_SUM || kind == TALLY_MOMENTS)
        return total + value;
    return vec_select(value != value, value,
                      kind == TALLY_MAX ? vec_at_least(total, value) : vec_at_most(total, value));
}

// From some of the values, which this does not count.
ALWAYS_INLINE Partial partial_start(TallyKind kind, const vec samples[SAMPLES]) {
    if (kind == TALLY_MAX || kind == TALLY_MIN)
        return (Partial){.total = samples[0]};
    const vec mean = (samples[0] / 4 + samples[1] / 4) + (samples[2] / 4 + samples[3] / 4);
    return (Partial){.shift = vec_select(mean - mean == 0, mean, (vec){0})};
}

static inline int64_t sample_at(int64_t count, int sample) { return (count - 1) * sample / (SAMPLES - 1); }

ALWAYS_INLINE void partial_add(TallyKind kind, Partial *partial, vec value) {
    if (kind == TALLY_MOMENTS) {
        value -= partial->shift;
        partial->squares += value * value;
    }
    partial->total = combine(kind, partial->total, value);
}

// Both have the same shift.
ALWAYS_INLINE void partial_merge(TallyKind kind, Partial *all, Partial part) {
    all->total = combine(kind, all->total, part.total);
    all->squares += part.squares;
}

// A shift over two deviations from the mean costs a variance its precision, so such a block is summed again.
ALWAYS_INLINE vec_mask is_off_centre(Partial done, int64_t count) {
    return done.total * done.total > (real)0.8 * (real)count * done.squares;
}

ALWAYS_INLINE Partial centred_start(Partial done, int64_t count) {
    return (Partial){.shift = done.shift + vec_select(is_off_centre(done, count), done.total / (real)count, (vec){0})};
}

ALWAYS_INLINE void join_moments(Tally tally, int64_t cell, double count, double shift, double sum, double squares) {
    double *counts = &tally.cells->real, *shifts = counts + PLANE_SHIFT * tally.plane;
    double *sums = counts + PLANE_SUM * tally.plane, *all_squares = counts + PLANE_SQUARES * tally.plane;
    const double old_count = counts[cell], old_shift = shifts[cell], old_sum = sums[cell];
    const double old_squares = all_squares[cell], gap = shift - old_shift;
    const double new_sum = old_sum + (sum + count * gap);
    const double new_squares = old_squares + (squares + gap * (2 * sum + count * gap));
    counts[cell] = old_count + count;
    shifts[cell] = old_count == 0 ? shift : old_shift;
    sums[cell] = old_count == 0 ? sum : count == 0 ? old_sum : new_sum;
    all_squares[cell] = old_count == 0 ? squares : count == 0 ? old_squares : new_squares;
}

ALWAYS_INLINE void join(TallyKind kind, Tally tally, int64_t cell, double count, double shift, double total,
                        double squares) {
    double *cells = &tally.cells->real;
    if (kind == TALLY_MOMENTS)
        join_moments(tally, cell, count, shift, total, squares);
    else if (kind == TALLY_SUM)
        cells[cell] += total;
    else
        cells[cell] =
            (total != total) | (kind == TALLY_MAX ? total > cells[cell] : total < cells[cell]) ? total : cells[cell];
}

static void merge_moments(Tally into, Tally from, int64_t count) {
    const double *cells = &from.cells->real;
    SIMD for (int64_t i = 0; i < count; i++)
        join_moments(into, i, cells[i], cells[PLANE_SHIFT * from.plane + i], cells[PLANE_SUM * from.plane + i],
                     cells[PLANE_SQUARES * from.plane + i]);
}

// Of `vectors` side by side, the last with `lanes`.
ALWAYS_INLINE vec strip_part(Span from, int64_t row, int i, int vectors, int lanes) {
    return values_at(from, row, (int64_t)i * LANES, i < vectors - 1 ? LANES : lanes);
}

ALWAYS_INLINE void add_run(TallyKind kind, Partial *partials, Span from, int64_t rows, int vectors, int lanes) {
    for (int64_t row = 0; row < rows; row++) {
        UNROLLED for (int i = 0; i < vectors; i++)
            partial_add(kind, &partials[i], strip_part(from, row, i, vectors, lanes));
    }
}

// The partials have just been started, so the first run needs none of its own.
ALWAYS_INLINE void add_rows(TallyKind kind, Partial *partials, Span from, int64_t rows, int vectors, int lanes) {
    const int64_t first_run = kind == TALLY_MOMENTS ? MIN(RUN, rows) : rows;
    add_run(kind, partials, from, first_run, vectors, lanes);
    for (int64_t row = first_run; row < rows; row += RUN) {
        Partial runs[STRIP];
        UNROLLED for (int i = 0; i < vectors; i++) runs[i] = (Partial){.shift = partials[i].shift};
        add_run(kind, runs, span_from(from, row, 0), MIN(RUN, rows - row), vectors, lanes);
        UNROLLED for (int i = 0; i < vectors; i++) partial_merge(kind, &partials[i], runs[i]);
    }
}

ALWAYS_INLINE void down_strip(TallyKind kind, Tally tally, Span from, int64_t rows, int vectors, int lanes) {
    // The processor does not foresee a walk by strips. Reals mostly come from scratch memory, but bf16 never does.
    for (int64_t row = rows; holds_bf16(from) && row < 2 * rows; row++)
        for (int64_t column = 0; column < (int64_t)vectors * LANES; column += CACHE_LINE / sizeof(uint16_t))
            __builtin_prefetch(span_from(from, row, column).at, 0, 2);
    Partial partials[STRIP];
    UNROLLED for (int i = 0; i < vectors; i++) {
        vec samples[SAMPLES];
        UNROLLED for (int j = 0; j < SAMPLES; j++) samples[j] = strip_part(from, sample_at(rows, j), i, vectors, lanes);
        partials[i] = partial_start(kind, samples);
    }
    add_rows(kind, partials, from, rows, vectors, lanes);
    vec_mask off_centre = {0};
    UNROLLED for (int i = 0; i < vectors; i++) off_centre |= is_off_centre(partials[i], rows);
    if (kind == TALLY_MOMENTS && any_lane(off_centre)) {
        UNROLLED for (int i = 0; i < vectors; i++) partials[i] = centred_start(partials[i], rows);
        add_rows(kind, partials, from, rows, vectors, lanes);
    }
    real totals[STRIP * LANES], shifts[STRIP * LANES], squares[STRIP * LANES];
    UNROLLED for (int i = 0; i < vectors; i++) {
        vec_store(totals + i * LANES, partials[i].total);
        vec_store(shifts + i * LANES, partials[i].shift);
        vec_store(squares + i * LANES, partials[i].squares);
    }
    const int count = (vectors - 1) * LANES + lanes;
    SIMD for (int i = 0; i < count; i++) join(kind, tally, i, (double)rows, shifts[i], totals[i], squares[i]);
}

ALWAYS_INLINE void down(TallyKind kind, Tally tally, Span from, int64_t rows, int64_t columns) {
    for (int64_t width; columns > 0; columns -= width, from = span_from(from, 0, width), tally.cells += width) {
        if (columns >= (width = STRIP * LANES))
            down_strip(kind, tally, from, rows, STRIP, LANES);
        else if (columns >= (width = 2 * LANES))
            down_strip(kind, tally, from, rows, 2, LANES);
        else
            down_strip(kind, tally, from, rows, 1, (int)(width = MIN(columns, LANES)));
    }
}

// Lane i of the result combines the lanes of rows[i].
ALWAYS_INLINE vec combine_each(TallyKind kind, const vec *rows) {
    vec halves[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) halves[i] = rows[i];
    UNROLLED for (int count = LANES / 2; count > 0; count /= 2) {
        UNROLLED for (int i = 0; i < count; i++) halves[i] = combine(
            kind, INTERLEAVE(halves[i], halves[i + count], 0), INTERLEAVE(halves[i], halves[i + count], LANES / 2));
    }
    return halves[0];
}

// What whole vectors have left of a row. A long row reads some values again, and passes over them.
ALWAYS_INLINE void add_row_end(TallyKind kind, Partial *partial, Span row, int64_t columns) {
    const int lanes = (int)(columns % LANES);
    const vec neutral = kind == TALLY_MOMENTS ? partial->shift : kind == TALLY_SUM ? (vec){0} : partial->total;
    if (columns > LANES)
        partial_add(kind, partial,
                    vec_select(lane_numbers() >= LANES - lanes, values_at(row, 0, columns - LANES, LANES), neutral));
    else
        partial_add(kind, partial, vec_select(lane_numbers() < lanes, values_at(row, 0, 0, lanes), neutral));
}

// The row's result is still spread over the lanes.
ALWAYS_INLINE Partial add_columns(TallyKind kind, Partial start, Span row, int64_t columns) {
    Partial all = start;
    int64_t done = 0;
    if (columns >= 2 * STRIP * LANES) {
        const int64_t rows = columns / (STRIP * LANES);
        Partial partials[STRIP];
        UNROLLED for (int i = 0; i < STRIP; i++) partials[i] = start;
        add_rows(kind, partials, (Span){{row.at}, row.column_step * STRIP * LANES, row.column_step}, rows, STRIP,
                 LANES);
        UNROLLED for (int i = 0; i < STRIP; i++) partial_merge(kind, &all, partials[i]);
        done = rows * STRIP * LANES;
    }
    for (; done + LANES <= columns; done += LANES)
        partial_add(kind, &all, values_at(row, 0, done, LANES));
    if (done < columns)
        add_row_end(kind, &all, row, columns);
    return all;
}

ALWAYS_INLINE Partial row_start(TallyKind kind, Span row, real shift) {
    return (Partial){kind == TALLY_MAX || kind == TALLY_MIN ? vec_splat(value_at(row, 0, 0)) : (vec){0},
                     vec_splat(shift)};
}

// Rows that are no longer than a run need no strips of their own: several go side by side.
ALWAYS_INLINE void add_short_rows(TallyKind kind, Partial *partials, Span from, int64_t columns) {
    int64_t done = 0;
    for (; done + LANES <= columns; done += LANES) {
        UNROLLED for (int i = 0; i < SHORT_ROWS; i++) partial_add(kind, &partials[i], values_at(from, i, done, LANES));
    }
    if (done < columns) {
        UNROLLED for (int i = 0; i < SHORT_ROWS; i++) add_row_end(kind, &partials[i], span_from(from, i, 0), columns);
    }
}

// Of up to LANES rows, one in each lane. Combining the lanes of many rows at once costs a fraction of doing so for
// each.
ALWAYS_INLINE Partial add_group(TallyKind kind, vec shifts, Span from, int rows, int64_t columns) {
    vec totals[LANES], squares[LANES];
    int row = 0;
    for (; row + SHORT_ROWS <= rows && columns <= RUN * LANES; row += SHORT_ROWS) {
        Partial partials[SHORT_ROWS];
        UNROLLED for (int i = 0; i < SHORT_ROWS; i++) partials[i] =
            row_start(kind, span_from(from, row + i, 0), shifts[row + i]);
        add_short_rows(kind, partials, span_from(from, row, 0), columns);
        UNROLLED for (int i = 0; i < SHORT_ROWS; i++) {
            totals[row + i] = partials[i].total;
            squares[row + i] = partials[i].squares;
        }
    }
    for (; row < rows; row++) {
        const Span values = span_from(from, row, 0);
        const Partial all = add_columns(kind, row_start(kind, values, shifts[row]), values, columns);
        totals[row] = all.total;
        squares[row] = all.squares;
    }
    for (; row < LANES; row++)
        totals[row] = squares[row] = (vec){0};
    return (Partial){combine_each(kind, totals), shifts, combine_each(kind, squares)};
}

ALWAYS_INLINE void across(TallyKind kind, Tally tally, Span from, int64_t rows, int64_t columns) {
    for (; rows > 0; rows -= LANES, from = span_from(from, LANES, 0), tally.cells += LANES) {
        const int count = (int)MIN(rows, LANES);
        real sampled[SAMPLES][LANES] = {0};
        for (int row = 0; row < count && kind == TALLY_MOMENTS; row++) {
            UNROLLED for (int j = 0; j < SAMPLES; j++) sampled[j][row] = value_at(from, row, sample_at(columns, j));
        }
        vec samples[SAMPLES];
        UNROLLED for (int j = 0; j < SAMPLES; j++) samples[j] = vec_load(sampled[j]);
        Partial all = partial_start(kind, samples);
        for (int turn = 0; turn < 2; turn++) {
            all = add_group(kind, turn ? centred_start(all, columns).shift : all.shift, from, count, columns);
            if (kind != TALLY_MOMENTS || !any_lane(is_off_centre(all, columns)))
                break;
        }
        real totals[LANES], shifts[LANES], squares[LANES];
        vec_store(totals, all.total);
        vec_store(shifts, all.shift);
        vec_store(squares, all.squares);
        SIMD for (int i = 0; i < count; i++) join(kind, tally, i, (double)columns, shifts[i], totals[i], squares[i]);
    }
}

// ---- In f64 throughout ----

enum { WIDE_LANES = VEC_BYTES / sizeof(double), WIDE_STRIP = 2 * STRIP * WIDE_LANES };

ALWAYS_INLINE void down_wide_strip(double *cells, Span from, int64_t rows, int width) {
    double totals[WIDE_STRIP] = {0};
    for (int64_t row = 0; row < rows; row++) {
        SIMD for (int i = 0; i < width; i++) totals[i] += value_at(from, row, i);
    }
    SIMD for (int i = 0; i < width; i++) cells[i] += totals[i];
}

ALWAYS_INLINE void down_wide(TallyKind kind, Tally tally, Span from, int64_t rows, int64_t columns) {
    (void)kind;
    for (int64_t width; columns > 0; columns -= width, from = span_from(from, 0, width), tally.cells += width) {
        if (columns >= (width = WIDE_STRIP))
            down_wide_strip(&tally.cells->real, from, rows, WIDE_STRIP);
        else if (columns >= (width = WIDE_STRIP / STRIP))
            down_wide_strip(&tally.cells->real, from, rows, WIDE_STRIP / STRIP);
        else if (columns >= (width = WIDE_LANES))
            down_wide_strip(&tally.cells->real, from, rows, WIDE_LANES);
        else
            down_wide_strip(&tally.cells->real, from, rows, (int)(width = columns));
    }
}

static void finish_moments(Cell *results, Tally tally, Reduce reduce, int64_t count) {
    const double *counts = &tally.cells->real, *shifts = counts + PLANE_SHIFT * tally.plane;
    const double *sums = counts + PLANE_SUM * tally.plane, *squares = counts + PLANE_SQUARES * tally.plane;
    double *finished = &results->real;
    if (reduce == REDUCE_MEAN) {
        SIMD for (int64_t i = 0; i < count; i++) finished[i] = shifts[i] + sums[i] / counts[i];
        return;
    }
    SIMD for (int64_t i = 0; i < count; i++) {
        const double share = 1 / counts[i], offset = sums[i] * share, variance = squares[i] * share - offset * offset;
        finished[i] = variance < 0 ? 0 : variance;
    }
}

ACCUMULATE(down_sum, down, TALLY_SUM, real)
ACCUMULATE(down_max, down, TALLY_MAX, real)
ACCUMULATE(down_min, down, TALLY_MIN, real)
ACCUMULATE(down_moments, down, TALLY_MOMENTS, real)
ACCUMULATE(down_wide_sum, down_wide, TALLY_WIDE_SUM, real)
ACCUMULATE(across_sum, across, TALLY_SUM, real)
ACCUMULATE(across_max, across, TALLY_MAX, real)
ACCUMULATE(across_min, across, TALLY_MIN, real)
ACCUMULATE(across_moments, across, TALLY_MOMENTS, real)

#if REAL_BITS == 32
ACCUMULATE(down_moments_of_bf16, down, TALLY_MOMENTS, uint16_t)
ACCUMULATE(down_wide_sum_of_bf16, down_wide, TALLY_WIDE_SUM, uint16_t)
ACCUMULATE(across_sum_of_bf16, across, TALLY_SUM, uint16_t)
ACCUMULATE(across_max_of_bf16, across, TALLY_MAX, uint16_t)
ACCUMULATE(across_moments_of_bf16, across, TALLY_MOMENTS, uint16_t)
#endif

const Reductions real_reductions = {
    .down = {down_sum, down_max, down_min, down_moments, down_wide_sum},
    .across = {across_sum, across_max, across_min, across_moments},
    .merge_moments = merge_moments,
    .finish_moments = finish_moments,
#if REAL_BITS == 32
    .bf16_down = {[TALLY_MOMENTS] = down_moments_of_bf16, [TALLY_WIDE_SUM] = down_wide_sum_of_bf16},
    .bf16_across = {across_sum_of_bf16, across_max_of_bf16, [TALLY_MOMENTS] = across_moments_of_bf16},
#endif
};
