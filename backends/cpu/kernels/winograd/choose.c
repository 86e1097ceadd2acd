// The cost model, which picks tiles, blocks and tasks from the shapes and the thread count alone.
#include <math.h>

#include "backends/cpu/kernels/winograd/scheme.h"

// What a task may count on in its second-level cache.
#define CACHE_BYTES (VEC_BYTES == 64 ? 800e3 : 450e3)

// Bytes a cycle, for one core and for all together.
#define SHARED_CACHE_RATE 20.0
#define MEMORY_RATE 8.0
#define MEMORY_RATE_IN_ALL 40.0

#define BARRIER_CYCLES 3000.0

// The most by which the transforms together may amplify rounding errors.
#define MAX_ERROR_GROWTH 23.0

enum { WIDE_BLOCK = 256 / sizeof(real), NARROW_BLOCK = WIDE_BLOCK / 2, TASKS_PER_THREAD = 8 };

// A scheme whose tiles are chosen, and the cycles that each transform takes for one channel of one tile or filter.
typedef struct {
    Scheme scheme, *best;
    double points, taps, tiles;
    double window, output, filter;
} Search;

static double padded(int64_t channels) { return (double)round_up(channels, LANES); }

// Blocks of whole vectors, as even as they can be.
static int64_t even_block(int64_t count, int64_t most) {
    return round_up(divide_up(count, divide_up(count, most)), LANES);
}

static double part_blocks(const Channels *channels) {
    return (double)divide_up(channel_blocks(channels), channels->parts);
}

// The share of `bytes` that a task cannot keep in its cache.
static double overflow(double bytes) { return fmin(1, fmax(0, bytes / CACHE_BYTES - 1) * 1.5); }

static double memory_rate(const Scheme *scheme) { return fmin(MEMORY_RATE, MEMORY_RATE_IN_ALL / scheme->threads); }

// Fetching overlaps arithmetic, though not entirely.
static double overlapped(double work, double fetch) { return fmax(work, fetch) + 0.2 * fmin(work, fetch); }

static double convolution_cycles(const Search *search) {
    const Scheme *scheme = &search->scheme;
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    const double rows = search->tiles / (double)scheme->tile_blocks, point_bytes = search->points * sizeof(real);
    const double depth = (double)inputs->count, blocks = part_blocks(outputs),
                 columns = blocks * (double)outputs->block;
    const double tasks = (double)(scheme->tile_blocks * outputs->parts), turns = ceil(tasks / scheme->threads);
    const double input_bytes = point_bytes * rows * depth, filter_bytes = point_bytes * depth * columns;
    const double held = (scheme_overwrites_inputs(scheme) ? point_bytes * rows * fmax(depth, columns)
                                                          : input_bytes + point_bytes * rows * (double)outputs->block);

    const double transforms = rows * padded(inputs->count) * search->window;
    double product = search->points * blocks * depth / (double)inputs->block *
                     product_cycles(rows, outputs->block, (double)inputs->block);
    double each = rows * columns * search->output, once = 0;
    if (scheme->shared_inputs) {
        once += BARRIER_CYCLES +
                (transforms + input_bytes / SHARED_CACHE_RATE) * (double)scheme->tile_blocks / scheme->threads;
        each += 0.5 * input_bytes / SHARED_CACHE_RATE;
    } else {
        each += transforms;
    }
    if (scheme->whole_filters) {
        const double first = filter_bytes / (scheme->constant_weights ? memory_rate(scheme) : SHARED_CACHE_RATE);
        const double later = overflow(held + filter_bytes) * filter_bytes /
                             (filter_bytes * (double)outputs->parts > 16e6 ? memory_rate(scheme) : SHARED_CACHE_RATE);
        once += overlapped(product, first) - overlapped(product, later);
        each += overlapped(product, later) + overflow(held + 0.5 * fmin(filter_bytes, held)) *
                                                 (held + 0.3 * blocks * input_bytes) / SHARED_CACHE_RATE;
        if (!scheme->constant_weights)
            once += BARRIER_CYCLES + depth * padded(outputs->count) *
                                         (search->filter + point_bytes / (filter_bytes * (double)outputs->parts > 16e6
                                                                              ? memory_rate(scheme)
                                                                              : SHARED_CACHE_RATE)) /
                                         scheme->threads;
    } else {
        const double block_bytes = point_bytes * (double)(inputs->block * outputs->block);
        const double spilt = overflow(held + block_bytes) * input_bytes * (1 + 0.3 * blocks) +
                             overflow(held - input_bytes + 2 * block_bytes) * (held - input_bytes + block_bytes) *
                                 blocks * (double)channel_blocks(inputs);
        each += overlapped(product + depth * columns * search->filter,
                           filter_bytes * search->taps / search->points / memory_rate(scheme)) +
                spilt / SHARED_CACHE_RATE;
    }
    return once + turns * each;
}

static double weight_grad_cycles(const Search *search) {
    const Scheme *scheme = &search->scheme;
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    const double depth = search->tiles / (double)scheme->tile_blocks, point_bytes = search->points * sizeof(real);
    const double rounds = (double)scheme->tile_blocks / (double)scheme->tile_parts;
    const double rows = part_blocks(outputs) * (double)outputs->block,
                 columns = part_blocks(inputs) * (double)inputs->block;
    const double input_bytes = point_bytes * depth * (double)inputs->block, output_bytes = point_bytes * depth * rows;
    const double sum_bytes = point_bytes * (rounds > 1 ? rows * columns : (double)(inputs->block * outputs->block));
    const double product = search->points * part_blocks(inputs) * part_blocks(outputs) *
                           product_cycles((double)MIN(outputs->block, outputs->count), inputs->block, depth);
    const double near =
        input_bytes + output_bytes / part_blocks(outputs) + point_bytes * (double)(inputs->block * outputs->block);
    const double spilt = overflow(input_bytes + output_bytes + sum_bytes) *
                             (output_bytes * (1 + 0.3 * part_blocks(inputs)) + (rounds > 1 ? sum_bytes : 0)) +
                         overflow(near) * input_bytes * part_blocks(inputs) * (1 + 0.5 * part_blocks(outputs));
    const double each =
        rounds * (product + depth * (columns * search->window + rows * search->output) + spilt / SHARED_CACHE_RATE) +
        rows * columns * search->filter;
    const double tasks = (double)(scheme->tile_parts * inputs->parts * outputs->parts);
    const double gradient_bytes = search->taps * (double)(inputs->count * outputs->count) * sizeof(real);
    const double adding = scheme->tile_parts > 1 ? BARRIER_CYCLES + 2 * (double)scheme->tile_parts * gradient_bytes /
                                                                        SHARED_CACHE_RATE / scheme->threads
                                                 : 0;
    return ceil(tasks / scheme->threads) * each + adding;
}

static void consider(Search *search) {
    Scheme *scheme = &search->scheme;
    scheme->cycles = (scheme->kind == JOB_CONV_WEIGHT_GRAD ? weight_grad_cycles : convolution_cycles)(search);
    if (scheme->cycles < search->best->cycles)
        *search->best = *scheme;
}

static const int block_tiles[] = {12, 18, 24, 36, 48, 72, 96, 144};

// Tries the sizes of a block of tiles, for `teams` tasks that each take some of the blocks.
static void try_tile_blocks(Search *search, int64_t teams) {
    Scheme *scheme = &search->scheme;
    const int64_t tiles = (int64_t)search->tiles;
    scheme->tile_blocks = 0;
    for (int i = 0; i < COUNT_OF(block_tiles); i++) {
        const int64_t blocks = MIN(tiles, round_up(divide_up(tiles, block_tiles[i]), teams));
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
        for (int shared = 0; shared <= (outputs->parts > 2); shared++)
            for (int way = 0; way < 3; way++) {
                scheme->shared_inputs = shared;
                scheme->whole_filters = way == 0;
                inputs->block =
                    way == 0 ? inputs->count : even_block(inputs->count, way == 1 ? WIDE_BLOCK : NARROW_BLOCK);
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

// The cycles to take one vector of `values` along each axis to the points, or back.
static double transform_cycles(const Axis *axes, const int *values) {
    double cycles = 0, lines = values[DEPTH] * values[HEIGHT] * values[WIDTH];
    for (int i = 0; i < AXES; i++) {
        const int points = axis_points(&axes[i]);
        lines /= values[i];
        if (points > 1 || i > DEPTH)
            cycles += lines * (3 + points * (points > 6 ? 1.5 : 1.2));
        lines *= points;
    }
    return (cycles + lines * 0.7 * VEC_BYTES / CACHE_LINE) / LANES;
}

static void try_tiles(Search *search) {
    Scheme *scheme = &search->scheme;
    const Axis *axes = scheme->axes;
    search->points = (double)scheme_points(scheme);
    search->tiles = (double)scheme_tiles(scheme);
    search->window =
        transform_cycles(axes, (int[]){axis_points(&axes[DEPTH]), axis_points(&axes[HEIGHT]), axes[WIDTH].tile});
    search->output = transform_cycles(axes, (int[]){axes[DEPTH].tile, axes[HEIGHT].tile, axes[WIDTH].tile});
    search->filter = transform_cycles(axes, (int[]){axes[DEPTH].taps, axes[HEIGHT].taps, axes[WIDTH].taps});
    const double inputs = (double)scheme->inputs.count, outputs = (double)scheme->outputs.count;
    const double least = search->tiles * (search->points * inputs * outputs / (2 * LANES) + inputs * search->window +
                                          outputs * search->output);
    if (least / scheme->threads >= search->best->cycles)
        return;
    for (int most = WIDE_BLOCK; most >= NARROW_BLOCK; most /= 2) {
        scheme->outputs.block = even_block(scheme->outputs.count, most);
        (scheme->kind == JOB_CONV_WEIGHT_GRAD ? try_weight_grads : try_convolutions)(search);
        if (scheme->outputs.count <= NARROW_BLOCK)
            break;
    }
}

static void try_axes(Search *search, int from, double growth) {
    static const double growths[MAX_POINTS + 1] = {0, 1, 1, 1.3, 1.3, 2.2, 2.2, 4.5, 4.5};
    if (from == AXES) {
        if (growth <= MAX_ERROR_GROWTH && scheme_points(&search->scheme) <= MAX_TILE_POINTS)
            try_tiles(search);
        return;
    }
    Axis *axis = &search->scheme.axes[from];
    const int64_t length = divide_up(axis->out, axis->dilation);
    const int smallest = axis->taps == 1 ? 1 : 2, largest = axis->taps == 1 ? 1 : MAX_POINTS + 1 - axis->taps;
    for (axis->tile = largest; axis->tile >= smallest; axis->tile--)
        if (axis->tile == smallest || divide_up(length, axis->tile) < divide_up(length, axis->tile - 1))
            try_axes(search, from + 1, growth * growths[axis_points(axis)]);
}

bool choose_scheme(Scheme *scheme) {
    const double rival = scheme->cycles;
    Search search = {.scheme = *scheme, .best = scheme, .taps = (double)scheme_taps(scheme)};
    if (search.taps > 1)
        try_axes(&search, DEPTH, 1);
    return scheme->cycles < rival;
}
