// A line is cut into tiles of 7 or 8 targets, which stay in registers for one vector of channels at a time. For the
// usual window widths and strides, each source of a row is loaded once for all the taps that read it.
#include "backends/cpu/kernels/sliding/lines.h"
#include "backends/cpu/kernels/shuffles.h"

enum { MAX_TILE = 8, MAX_TAPS = 7, ANY = 0 };

// What is known at compile time. With ANY taps, the tile may be short and the channels fewer than a vector's.
typedef struct {
    int taps, step, targets;
    bool is_narrow;
} Shape;

typedef void (*TileLoop)(const Line *line, const Depthwise *depthwise, int64_t first, int count);

ALWAYS_INLINE vec load(Shape shape, const real *from, int lanes) {
    return shape.is_narrow ? vec_load_first(from, lanes) : vec_load(from);
}

#define FOR_TARGETS(i) UNROLLED for (int i = 0; i < shape.targets; i++)
#define IS_TARGET(i) (shape.taps != ANY || (i) < count)

// Keeps the compiler from holding a register, or a slot on the stack, for each multiple of the stride.
ALWAYS_INLINE const real *step_on(const real *at, int64_t stride) {
    at += stride;
    __asm__("" : "+r"(at));
    return at;
}

// One row of the window. Forwards the filters are read, and otherwise the tile is.
ALWAYS_INLINE void slide_known(Shape shape, bool forwards, vec *tile, vec *filters, int64_t filter_step,
                               const real *source, int64_t stride, int64_t start, int64_t width) {
    const int span = (shape.targets - 1) * shape.step + shape.taps;
    vec taps[MAX_TAPS];
    UNROLLED for (int t = 0; t < shape.taps; t++) taps[t] = forwards ? filters[t * filter_step] : (vec){0};
    UNROLLED for (int i = 0; i < span; i++, source = step_on(source, stride)) {
        if ((i < shape.taps / 2 && start + i < 0) || (i >= span - shape.taps / 2 && start + i >= width))
            continue;
        const vec value = in_register(vec_load(source));
        UNROLLED for (int t = i % shape.step; t < shape.taps; t += shape.step) {
            const int target = (i - t) / shape.step;
            if (t <= i && target < shape.targets && forwards)
                tile[target] += value * taps[t];
            else if (t <= i && target < shape.targets)
                taps[t] += value * tile[target];
        }
    }
    if (!forwards) {
        UNROLLED for (int t = 0; t < shape.taps; t++) filters[t * filter_step] += taps[t];
    }
}

ALWAYS_INLINE void slide_any(Shape shape, bool forwards, vec *tile, vec *filters, const Line *line, const real *source,
                             int64_t start, int count, int lanes) {
    const Phase *phase = &line->phase;
    const int64_t step = phase->step, stride = step * line->source_stride;
    for (int64_t t = phase->taps; t > 0; t--, filters += phase->number_step) {
        const uint64_t end = (uint64_t)MAX(MIN(line->width, start + (count - 1) * step + 1), 0);
        const real *at = source;
        vec tap = forwards ? *filters : (vec){0};
        FOR_TARGETS(i) {
            if ((uint64_t)(start + i * step) < end && forwards)
                tile[i] += load(shape, at, lanes) * tap;
            else if ((uint64_t)(start + i * step) < end)
                tap += load(shape, at, lanes) * tile[i];
            at = step_on(at, stride);
        }
        if (!forwards)
            *filters += tap;
        start += phase->tap_step;
        source += phase->tap_step * line->source_stride;
    }
}

ALWAYS_INLINE void apply_simple(Shape shape, vec *tile, const Simple *simple, int64_t pixel, int64_t pixel_step,
                                int64_t channel, int count, int lanes) {
    if (simple->shift) {
        FOR_TARGETS(i) tile[i] -= vec_load(simple->shift + channel);
    }
    if (simple->scale) {
        FOR_TARGETS(i) tile[i] *= vec_load(simple->scale + channel);
    }
    if (simple->bias) {
        FOR_TARGETS(i) tile[i] += vec_load(simple->bias + channel);
    }
    if (simple->residual) {
        const real *residual = simple->residual + pixel * simple->channels + channel;
        FOR_TARGETS(i) {
            if (IS_TARGET(i))
                tile[i] += load(shape, residual, lanes);
            residual = step_on(residual, pixel_step * simple->channels);
        }
    }
    if (simple->clips) {
        FOR_TARGETS(i) tile[i] = vec_at_most(vec_at_least(tile[i], vec_splat(simple->low)), vec_splat(simple->high));
    } else if (simple->slope) {
        FOR_TARGETS(i) tile[i] = vec_select(tile[i] < 0, tile[i] * vec_load(simple->slope + channel), tile[i]);
    }
}

ALWAYS_INLINE void run_tiles(Shape shape, bool forwards, const Line *shared, const Depthwise *depthwise, int64_t first,
                             int count) {
    const Line line = *shared; // a copy, which no store can change
    const int64_t start = line.phase.first + first * line.phase.step, vectors = divide_up(line.channels, LANES);
    const int lanes = (int)MIN(line.channels, LANES);
    vec *filters = depthwise->filters + line.phase.number;
    for (int64_t vector = 0; vector < vectors; vector++, filters += depthwise->taps) {
        const int64_t channel = vector_start(line.channels, vector);
        const real *target = line.target + first * line.target_stride + channel;
        fetch_ahead(&line, first * line.channels + vector * shape.targets * LANES, shape.targets * LANES);
        vec tile[MAX_TILE];
        FOR_TARGETS(i) {
            tile[i] = !forwards && IS_TARGET(i) ? load(shape, target, lanes) : (vec){0};
            target = forwards ? target : step_on(target, line.target_stride);
        }
        for (const SourceRow *row = line.rows; row < line.rows + line.row_count; row++) {
            const real *source = row->at + start * line.source_stride + channel;
            if (shape.taps == ANY)
                slide_any(shape, forwards, tile, filters + row->number, &line, source, start, count, lanes);
            else
                slide_known(shape, forwards, tile, filters + row->number, line.phase.number_step, source,
                            line.source_stride, start, line.width);
        }
        if (!forwards)
            continue;
        if (depthwise->simple)
            apply_simple(shape, tile, depthwise->simple, line.pixel + first * line.pixel_step, line.pixel_step,
                         line.channel + channel, count, lanes);
        FOR_TARGETS(i) {
            if (IS_TARGET(i) && shape.is_narrow)
                vec_store_first((real *)target, tile[i], lanes);
            else if (IS_TARGET(i))
                vec_store((real *)target, tile[i]);
            target = step_on(target, line.target_stride);
        }
    }
}

// The commonest case, with all that it can know hoisted out: three whole rows of a 3x3 window, whose taps run in
// `direction`, and at most a bias and a clamp. It has a third fewer instructions.
ALWAYS_INLINE void run_square_tiles(Shape shape, int direction, const Line *line, const Depthwise *depthwise,
                                    int64_t first) {
    static const real no_bias[LANES];
    const Simple *simple = depthwise->simple;
    const int64_t stride = line->source_stride, target_stride = line->target_stride, width = line->width;
    const int64_t start = line->phase.first + first * shape.step, channels = line->channels, last = channels - LANES;
    const int64_t row_steps[] = {0, line->rows[1].at - line->rows->at, line->rows[2].at - line->rows->at};
    const real *source = line->rows->at + start * stride;
    const real *bias = simple && simple->bias ? simple->bias + line->channel : NULL;
    const bool clips = simple && simple->clips, fetches = line->ahead_count;
    const vec low = vec_splat(clips ? simple->low : 0), high = vec_splat(clips ? simple->high : 0);
    real *target = line->target + first * target_stride;
    vec *filters = depthwise->filters + (direction < 0 ? 8 : 0);
    for (int64_t next = 0; next < channels; next += LANES, filters += 9) {
        const int64_t channel = MIN(next, last);
        if (fetches)
            fetch_ahead(line, first * channels + next * shape.targets, (int64_t)shape.targets * LANES);
        vec tile[MAX_TILE];
        FOR_TARGETS(i) tile[i] = vec_load(bias ? bias + channel : no_bias);
        UNROLLED for (int64_t row = 0; row < 3; row++)
            slide_known(shape, true, tile, filters + 3 * row * direction, direction, source + row_steps[row] + channel,
                        stride, start, width);
        if (clips) {
            FOR_TARGETS(i) tile[i] = vec_at_most(vec_at_least(tile[i], low), high);
        }
        const real *to = target + channel;
        FOR_TARGETS(i) {
            vec_store((real *)to, tile[i]);
            to = step_on(to, target_stride);
        }
    }
}

#define SQUARE_LOOP(name, step, targets, direction)                                                                    \
    static void name(const Line *line, const Depthwise *depthwise, int64_t first, int count) {                         \
        (void)count;                                                                                                   \
        run_square_tiles((Shape){3, step, targets}, direction, line, depthwise, first);                                \
    }

SQUARE_LOOP(square_short, 1, 7, 1)
SQUARE_LOOP(square_long, 1, 8, 1)
SQUARE_LOOP(square_strided_short, 2, 7, 1)
SQUARE_LOOP(square_strided_long, 2, 8, 1)
SQUARE_LOOP(square_reversed_short, 1, 7, -1)
SQUARE_LOOP(square_reversed_long, 1, 8, -1)

// For 7 and 8 targets, or null.
static const TileLoop *square_loops(const Line *line, const Depthwise *depthwise) {
    static const TileLoop loops[][2] = {{square_short, square_long},
                                        {square_strided_short, square_strided_long},
                                        {square_reversed_short, square_reversed_long}};
    const Simple *simple = depthwise->simple;
    if (depthwise->taps != 9 || line->phase.taps != 3 || line->row_count != 3 ||
        (simple && (simple->shift || simple->scale || simple->residual || simple->slope)))
        return NULL;
    const int64_t first_row = line->rows->number, step = line->phase.number_step;
    if (first_row == 0 && step == 1)
        return loops[line->phase.step - 1];
    return first_row == 6 && step == -1 && line->phase.step == 1 ? loops[2] : NULL;
}

#define TILE_LOOPS(name, ...)                                                                                          \
    static void convolve_##name(const Line *line, const Depthwise *depthwise, int64_t first, int count) {              \
        run_tiles((Shape){__VA_ARGS__}, true, line, depthwise, first, count);                                          \
    }                                                                                                                  \
    static void correlate_##name(const Line *line, const Depthwise *depthwise, int64_t first, int count) {             \
        run_tiles((Shape){__VA_ARGS__}, false, line, depthwise, first, count);                                         \
    }

// Window widths and strides with loops of their own. Those of 1 and 2 are the phases of strided gradients.
#define KNOWN_WINDOWS(ROW) ROW(1, 1) ROW(2, 1) ROW(3, 1) ROW(3, 2) ROW(5, 1) ROW(5, 2) ROW(7, 1)

#define ROW(taps, step) TILE_LOOPS(taps##_##step##_short, taps, step, 7) TILE_LOOPS(taps##_##step##_long, taps, step, 8)
KNOWN_WINDOWS(ROW)
#undef ROW
TILE_LOOPS(any, ANY, ANY, MAX_TILE)
TILE_LOOPS(narrow, ANY, ANY, MAX_TILE, true)

// By direction, then for 7 and 8 targets.
static const TileLoop known_loops[MAX_TAPS + 1][3][2][2] = {
#define ROW(taps, step)                                                                                                \
    [taps][step] = {{correlate_##taps##_##step##_short, correlate_##taps##_##step##_long},                             \
                    {convolve_##taps##_##step##_short, convolve_##taps##_##step##_long}},
    KNOWN_WINDOWS(ROW)
#undef ROW
};

static void run_line(const Line *line, const Depthwise *depthwise, bool forwards) {
    const Phase *phase = &line->phase;
    const bool is_narrow = line->channels < LANES;
    const bool is_usual = !is_narrow && phase->taps <= MAX_TAPS && phase->step <= 2 && phase->tap_step == 1;
    const TileLoop *known = known_loops[is_usual ? phase->taps : 0][is_usual ? phase->step : 0][forwards];
    const TileLoop *square = forwards && is_usual ? square_loops(line, depthwise) : NULL;
    known = square ? square : known;
    const TileLoop any = is_narrow  ? (forwards ? convolve_narrow : correlate_narrow)
                         : forwards ? convolve_any
                                    : correlate_any;
    for (int64_t first = 0, count; first < line->count; first += count) {
        const int64_t left = line->count - first, short_tiles = -left & (MAX_TILE - 1);
        count = MIN(left, short_tiles && short_tiles * (MAX_TILE - 1) <= left ? MAX_TILE - 1 : MAX_TILE);
        // The known loops look for padding only within half a window of each end.
        const int64_t start = phase->first + first * phase->step, end = start + (count - 1) * phase->step + phase->taps;
        const bool fits = count >= MAX_TILE - 1 && start >= -(phase->taps / 2) && end <= line->width + phase->taps / 2;
        (fits && known[0] ? known[count == MAX_TILE] : any)(line, depthwise, first, (int)count);
    }
}

void convolve_line(const Line *line, void *context) { run_line(line, context, true); }
void correlate_line(const Line *line, void *context) { run_line(line, context, false); }
