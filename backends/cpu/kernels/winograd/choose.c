// Searches the tiles, blocks and tasks for the scheme that the cost model likes best. Nothing is timed.
#include "backends/cpu/kernels/winograd/costs.h"

// The most by which the transforms together may amplify rounding errors. bf16's own are 65,536 times those of f32.
#define MAX_ERROR_GROWTH 23.0
#define MAX_COARSE_GROWTH 600.0

enum { NARROW_BLOCK = WIDE_BLOCK / 2, TASKS_PER_THREAD = 8 };

typedef struct {
    Scheme scheme, *best;
    TileCosts tiles;
} Search;

// Blocks of whole vectors, as even as they can be.
static int64_t even_block(int64_t count, int64_t most) {
    return round_up(divide_up(count, divide_up(count, most)), LANES);
}

static void consider(Search *search) {
    Scheme *scheme = &search->scheme;
    scheme->cycles = scheme_cycles(scheme, &search->tiles);
    if (scheme->cycles < search->best->cycles)
        *search->best = *scheme;
}

static const int block_tiles[] = {12, 18, 24, 36, 48, 72, 96, MAX_BLOCK_TILES};

// Tries the sizes of a block of tiles, for `teams` tasks that each take some of the blocks.
static void try_tile_blocks(Search *search, int64_t teams) {
    Scheme *scheme = &search->scheme;
    const int64_t unit = tile_unit(scheme), units = (int64_t)search->tiles.tiles / unit;
    scheme->tile_blocks = 0;
    for (int i = 0; i < COUNT_OF(block_tiles); i++) {
        if (block_tiles[i] < unit)
            continue;
        const int64_t blocks = MIN(units, round_up(divide_up(units, block_tiles[i] / unit), teams));
        if (blocks == scheme->tile_blocks)
            continue;
        scheme->tile_blocks = blocks;
        scheme->tile_parts = MIN(blocks, scheme->kind == JOB_CONV_WEIGHT_GRAD ? teams : teams * TASKS_PER_THREAD);
        consider(search);
    }
}

static void try_convolutions(Search *search) {
    Scheme *scheme = &search->scheme;
    Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    inputs->parts = 1;
    for (outputs->parts = 1; outputs->parts <= MIN(scheme->threads, channel_blocks(outputs)); outputs->parts++) {
        if (scheme->threads % outputs->parts && outputs->parts != channel_blocks(outputs))
            continue;
        // Filters are transformed whole beforehand, or by each task in wide or in narrow blocks.
        enum { WHOLE_FILTERS, WIDE_BLOCKS, NARROW_BLOCKS };
        for (int shared = 0; shared <= (outputs->parts > 2); shared++)
            for (int way = scheme->any_size ? NARROW_BLOCKS : WHOLE_FILTERS; way <= NARROW_BLOCKS; way++) {
                scheme->shared_inputs = shared;
                scheme->whole_filters = way == WHOLE_FILTERS;
                inputs->block = way == WHOLE_FILTERS
                                    ? inputs->count
                                    : even_block(inputs->count, way == WIDE_BLOCKS ? WIDE_BLOCK : NARROW_BLOCK);
                try_tile_blocks(search, scheme->threads / outputs->parts);
            }
    }
}

static void try_weight_grads(Search *search) {
    Scheme *scheme = &search->scheme;
    Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    for (int most = WIDE_BLOCK; most >= NARROW_BLOCK; most /= 2) {
        inputs->block = even_block(inputs->count, most);
        for (outputs->parts = 1; outputs->parts <= channel_blocks(outputs); outputs->parts *= 2)
            for (inputs->parts = 1; inputs->parts <= channel_blocks(inputs); inputs->parts *= 2) {
                const int64_t parts = inputs->parts * outputs->parts;
                // Parts much longer than wide only repeat more transforms.
                const int64_t rows = outputs->count / outputs->parts, columns = inputs->count / inputs->parts;
                if (parts <= 4 * (int64_t)scheme->threads && (inputs->parts == 1 || rows <= 4 * columns) &&
                    (outputs->parts == 1 || columns <= 4 * rows))
                    try_tile_blocks(search, MAX(1, scheme->threads / parts));
            }
        if (inputs->count <= NARROW_BLOCK)
            break;
    }
}

static void try_tiles(Search *search) {
    Scheme *scheme = &search->scheme;
    search->tiles = tile_costs_of(scheme);
    if (search->tiles.least >= search->best->cycles)
        return;
    for (int most = WIDE_BLOCK; most >= NARROW_BLOCK; most /= 2) {
        scheme->outputs.block = even_block(scheme->outputs.count, most);
        (scheme->kind == JOB_CONV_WEIGHT_GRAD ? try_weight_grads : try_convolutions)(search);
        if (scheme->outputs.count <= NARROW_BLOCK || scheme->any_size)
            break;
    }
}

// Longer lines would save too few multiplications to repay their transforms and their code.
static int most_points(const Scheme *scheme, int taps) {
    if (taps == 1)
        return 1;
    return !scheme->is_coarse || taps < 3 ? SHORT_LINE : MIN(MAX_POINTS, taps < 5 ? SHORT_LINE + 2 : SHORT_LINE + 4);
}

static void try_axes(Search *search, int from) {
    Scheme *scheme = &search->scheme;
    if (from == AXES) {
        if (error_growth(scheme->axes) <= (scheme->is_coarse ? MAX_COARSE_GROWTH : MAX_ERROR_GROWTH) &&
            scheme_points(scheme) <= MAX_TILE_POINTS)
            try_tiles(search);
        return;
    }
    Axis *axis = &scheme->axes[from];
    const int64_t length = divide_up(axis->out, axis->dilation);
    const int smallest = axis->taps == 1 ? 1 : 2, largest = most_points(scheme, axis->taps) + 1 - axis->taps;
    for (axis->tile = largest; axis->tile >= smallest; axis->tile--)
        if (axis->tile == smallest || divide_up(length, axis->tile) < divide_up(length, axis->tile - 1))
            try_axes(search, from + 1);
}

bool choose_scheme(Scheme *scheme) {
    const double rival = scheme->cycles;
    Search search = {.scheme = *scheme, .best = scheme};
    if (scheme_taps(scheme) == 1)
        return false;
    Axis *axes = search.scheme.axes;
    if (scheme->kind == JOB_CONV_DATA_GRAD) {
        search.scheme.spreads = true;
        for (int i = 0; i < AXES; i++)
            search.scheme.spreads &= axes[i].pad == 0 && axes[i].dilation == 1 && !axes[i].lead && !axes[i].trail;
        if (search.scheme.spreads)
            try_axes(&search, DEPTH);
        search.scheme.spreads = false;
        for (Axis *axis = axes; axis < axes + AXES; axis++)
            *axis = turned_round(*axis);
    }
    try_axes(&search, DEPTH);
    return scheme->cycles < rival;
}
