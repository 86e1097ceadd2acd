// A marked tap of one channel of x or dy is summed against all channels of the other. Most such channels are nearly
// all zeros, which are skipped. Each part of the tiles makes sums of its own, and those are added in order.
#include <math.h>

#include "backends/cpu/kernels/winograd/redo.h"

enum { X, DY, ROUND_TAPS = 512, STORED_OUTPUTS = 8 };

// Offsets in a part's scratch memory, in elements.
typedef struct {
    int64_t parts, boxes[2], sums, part;
} Layout;

typedef struct {
    int side;
    int64_t channel, tap;
    int64_t shift; // from a pixel in the box of dy to the one that it meets in the box of x
} MarkedTap;

// The taps that one pass over the images makes.
typedef struct {
    const Scheme *scheme;
    const Operands *operands;
    Layout layout;
    Grid grids[2];
    int64_t count;
    MarkedTap taps[ROUND_TAPS];
    atomic_bool spoilt;
} Round;

static int64_t sum_stride(const Scheme *scheme) {
    return round_up(MAX(scheme->inputs.count, scheme->outputs.count), LANES);
}

static Layout layout_of(const Scheme *scheme) {
    Layout layout = {MIN(scheme->threads, scheme_tiles(scheme))};
    layout.boxes[X] = reserve_elements(&layout.part, scheme_points(scheme) * round_up(scheme->inputs.count, LANES));
    layout.boxes[DY] = reserve_elements(&layout.part, scheme_points(scheme) * round_up(scheme->outputs.count, LANES));
    layout.sums = reserve_elements(&layout.part, MIN(ROUND_TAPS, mark_count(scheme)) * sum_stride(scheme));
    return layout;
}

int64_t redo_taps_workspace(const Scheme *scheme) {
    const Layout layout = layout_of(scheme);
    return layout.parts * layout.part;
}

typedef struct {
    real factor;
    const real *pixel;
} Term;

ALWAYS_INLINE void add_terms(const Term *terms, const Term *end, int64_t channel, int vectors, real *sums) {
    vec totals[4] = {0};
    for (const Term *term = terms; term < end; term++)
        EACH(i, vectors) totals[i] += term->factor * vec_load(term->pixel + channel + i * LANES);
    EACH(i, vectors) vec_store(sums + channel + i * LANES, vec_load(sums + channel + i * LANES) + totals[i]);
}

// `pixels` are the places of the tile's values in the box of dy.
static void add_tile(const Round *round, const MarkedTap *tap, const real *scratch, const int64_t *pixels,
                     int64_t count, real *sums) {
    const int64_t stride = round_up(round->grids[tap->side].channels, LANES);
    const int64_t columns = round_up(round->grids[!tap->side].channels, LANES);
    const real *own = scratch + round->layout.boxes[tap->side] + (tap->side == X ? tap->shift * stride : 0);
    const real *other = scratch + round->layout.boxes[!tap->side] + (tap->side == X ? 0 : tap->shift * columns);
    Term terms[MAX_TILE_POINTS], *end = terms;
    for (int64_t i = 0; i < count; i++) {
        *end = (Term){own[pixels[i] * stride + tap->channel], other + pixels[i] * columns};
        end += end->factor != 0;
    }
    int64_t channel = 0;
    for (; end > terms && channel + 4 * LANES <= columns; channel += 4 * LANES)
        add_terms(terms, end, channel, 4, sums);
    for (; end > terms && channel < columns; channel += LANES)
        add_terms(terms, end, channel, 1, sums);
}

static void sum_task(void *context, int64_t part, int worker) {
    (void)worker;
    const Round *round = context;
    const Scheme *scheme = round->scheme;
    const Axis *axes = scheme->axes;
    const int64_t count = (int64_t)axes[DEPTH].tile * axes[HEIGHT].tile * axes[WIDTH].tile, stride = sum_stride(scheme);
    real *scratch = round->operands->workspace + part * round->layout.part, *sums = scratch + round->layout.sums;
    int64_t pixels[MAX_TILE_POINTS];
    for (int64_t i = 0; i < count; i++)
        pixels[i] = result_in_box(axes, i);
    memset(sums, 0, (size_t)(round->count * stride) * sizeof *sums);
    const Range tiles = part_range(scheme_tiles(scheme), round->layout.parts, part);
    for (int64_t tile = tiles.first; tile < tiles.end; tile++) {
        tile_to_box(&round->grids[X], &round->operands->input, tile, scratch + round->layout.boxes[X]);
        tile_to_box(&round->grids[DY], &round->operands->other, tile, scratch + round->layout.boxes[DY]);
        for (int64_t i = 0; i < round->count; i++)
            add_tile(round, &round->taps[i], scratch, pixels, count, sums + i * stride);
    }
}

// A task stores the weights of a few output channels, which then stay in its cache from one tap to the next.
static void store_task(void *context, int64_t index, int worker) {
    (void)worker;
    Round *round = context;
    const Scheme *scheme = round->scheme;
    const int64_t inputs = scheme->inputs.count, strides[] = {[X] = 1, [DY] = scheme_taps(scheme) * inputs};
    const Range outputs = {index * STORED_OUTPUTS, MIN(scheme->outputs.count, (index + 1) * STORED_OUTPUTS)};
    const real *sums = round->operands->workspace + round->layout.sums;
    for (const MarkedTap *tap = round->taps; tap < round->taps + round->count; tap++, sums += sum_stride(scheme)) {
        if (tap->side == DY && (tap->channel < outputs.first || tap->channel >= outputs.end))
            continue;
        const Range columns = tap->side == X ? outputs : (Range){0, inputs};
        const Weights to =
            weights_from(round->operands->weights, tap->tap * inputs + tap->channel * strides[tap->side]);
        for (int64_t i = columns.first; i < columns.end; i++) {
            real sum = sums[i];
            for (int64_t part = 1; part < round->layout.parts; part++)
                sum += sums[part * round->layout.part + i];
            store_float(to.data, to.dtype, i * strides[!tap->side], sum);
            if (!isfinite(sum))
                atomic_store(&round->spoilt, true);
        }
    }
}

static void run_round(Round *round) {
    parallel_for(round->scheme->threads, round->layout.parts, sum_task, round);
    parallel_for(round->scheme->threads, divide_up(round->scheme->outputs.count, STORED_OUTPUTS), store_task, round);
    round->count = 0;
}

// For each pixel, in the direct kernel's multiply-adds. Here they take twice as long, and no less than finding the
// pixel.
static int64_t redo_cost(const Mark *marks, int64_t count, int64_t other_channels) {
    enum { FINDING = 10 };
    int64_t marked = 0;
    for (int64_t i = 0; i < count; i++)
        marked += is_marked(marks + i);
    return marked * MAX(2 * divide_up(other_channels, LANES), FINDING);
}

bool redo_taps(const Scheme *scheme, const Operands *operands) {
    const int64_t inputs = scheme->inputs.count, outputs = scheme->outputs.count, taps = scheme_taps(scheme);
    const Mark *mark = operands->marks;
    const int64_t cost =
        redo_cost(mark, inputs * taps, outputs) + redo_cost(mark + inputs * taps, outputs * taps, inputs);
    if (!cost || cost > taps * inputs * divide_up(outputs, LANES)) // the direct kernel would do it all faster
        return !cost;
    Round round = {scheme,
                   operands,
                   layout_of(scheme),
                   {grid_of(WINDOW, scheme->axes, inputs), grid_of(EVALUATION, scheme->axes, outputs)}};
    for (int side = X; side <= DY; side++)
        for (int64_t i = 0; i < round.grids[side].channels * taps; i++) {
            if (is_marked(mark++))
                round.taps[round.count++] = (MarkedTap){side, i / taps, i % taps, tap_in_box(scheme->axes, i % taps)};
            if (round.count == ROUND_TAPS)
                run_round(&round);
        }
    if (round.count)
        run_round(&round);
    return !atomic_load(&round.spoilt);
}
