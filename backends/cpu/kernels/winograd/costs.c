#include "backends/cpu/kernels/winograd/costs.h"

// Fitted to timings of many schemes for many layers on a Zen 3 core, with the weights in no cache.
static const struct {
    double line, line_point, wide_point, unfused_line, stored_point, leaving, tile, unfused_tile; // transforms
    double product, accumulate, call;
    double cache, cache_fade, stream_weight; // bytes
    // Cycles for each byte.
    double spilt, sprawl, reread, refetched, cold, hidden, written, written_far, copied, raw, sums;
} cost = {
    .line = 2.1,
    .line_point = 1.6,
    .wide_point = 1.9,
    .unfused_line = 6,
    .stored_point = 0.71,
    .leaving = 1.2,
    .tile = 51,
    .unfused_tile = 53,
    .product = 1.1,
    .accumulate = 0.78,
    .call = 1600,
    .cache = 600e3,
    .cache_fade = 800e3,
    .stream_weight = 0.31,
    .spilt = 0.04,
    .sprawl = 0.23,
    .reread = 0.017,
    .refetched = 0.014,
    .cold = 0.3,
    .hidden = 0.037,
    .written = 0.11,
    .written_far = 0.53,
    .copied = 0.23,
    .raw = 0.14,
    .sums = 0.03,
};

#define BARRIER_CYCLES 3000.0
#define SHARED_CACHE_BYTES 12e6
#define SPRAWL_BYTES 4e6
#define CORES_TO_FILL_MEMORY 5.0
#define CACHE_SCALE (VEC_BYTES == 64 ? 1 : 0.75) // the second-level caches of CPUs without AVX-512 are smaller

static const int lanes = LANES;

static double least_of(double a, double b) { return a < b ? a : b; }
static double most_of(double a, double b) { return a > b ? a : b; }
static double padded(int64_t channels) { return (double)round_up(channels, LANES); }

static double part_blocks(const Channels *channels) {
    return (double)divide_up(channel_blocks(channels), channels->parts);
}

// The share of a task's `bytes` that does not stay in its cache.
static double missed(double bytes) {
    return least_of(1, most_of(0, bytes / CACHE_SCALE - cost.cache) / cost.cache_fade);
}

// Blocks of several megabytes miss the last cache too, which other cores share.
static double sprawling(double bytes) { return cost.sprawl * bytes * least_of(1, bytes / SPRAWL_BYTES); }

static double crowding(const Scheme *scheme) { return most_of(1, scheme->threads / CORES_TO_FILL_MEMORY); }

// What fetching `bytes` from memory adds to `work` that runs meanwhile.
static double fetching(const Scheme *scheme, double bytes, double work) {
    return cost.hidden * bytes + most_of(0, cost.cold * crowding(scheme) * bytes - work);
}

static double transform_cycles(const Transform *transform, int64_t channels) {
    const int *points = transform->points, *values = transform->values;
    double cycles = 0, lines = values[DEPTH] * values[HEIGHT] * values[WIDTH];
    for (int i = 0; i < AXES; i++) {
        lines /= values[i];
        if (points[i] > 1 || i == WIDTH) {
            const double each =
                cost.line + points[i] * (points[i] > 6 ? cost.wide_point : cost.line_point) *
                                (transform->matrix == WINDOW || transform->matrix == SPREAD ? 1 : cost.leaving);
            cycles += lines * (each + (i == DEPTH || !transform->plane ? cost.unfused_line : 0));
        }
        lines *= points[i];
    }
    const double calls = cost.tile + (transform->plane ? 0 : cost.unfused_tile * points[DEPTH]);
    return (cycles + lines * cost.stored_point * VEC_BYTES / CACHE_LINE) / lanes +
           calls / least_of(padded(channels), 64);
}

TileCosts tile_costs_of(const Scheme *scheme) {
    const Axis *axes = scheme->axes;
    const bool gradient = scheme->kind == JOB_CONV_WEIGHT_GRAD;
    const Transform filter = filter_transform(scheme, gradient ? COMBINATION : EVALUATION);
    const int sizes[AXES] = {axes[DEPTH].tile, axes[HEIGHT].tile, axes[WIDTH].tile};
    const Transform window = transform_of(scheme->spreads ? SPREAD : WINDOW, filter.points, filter.points);
    const Transform tile = transform_of(gradient || scheme->spreads ? EVALUATION : COMBINATION, filter.points, sizes);
    TileCosts tiles = {
        .points = (double)scheme_points(scheme),
        .taps = (double)scheme_taps(scheme),
        .tiles = (double)scheme_tiles(scheme),
        .needed = 1,
        .pixels = sizes[DEPTH] * sizes[HEIGHT] * sizes[WIDTH],
        .input = transform_cycles(scheme->spreads ? &tile : &window, scheme->inputs.count),
        .output = transform_cycles(scheme->spreads ? &window : &tile, scheme->outputs.count),
        .filter = transform_cycles(&filter, INT32_MAX),
    };
    for (int i = HEIGHT; i < AXES && !scheme->spreads; i++)
        tiles.needed *= skips_infinity(&axes[i]) ? 1 - 1 / (double)(phase_tiles(&axes[i]) * filter.points[i]) : 1;
    const double inputs = (double)scheme->inputs.count, outputs = (double)scheme->outputs.count;
    const double products = tiles.needed * tiles.points * inputs * outputs / (2 * lanes);
    tiles.least = tiles.tiles * (products + inputs * tiles.input + outputs * tiles.output) / scheme->threads;
    return tiles;
}

static double convolution_cycles(const Scheme *scheme, const TileCosts *tiles) {
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    const double rows = tiles->tiles / (double)scheme->tile_blocks, point_bytes = tiles->points * sizeof(real);
    const double depth = (double)inputs->count, steps = (double)channel_blocks(inputs);
    const double blocks = part_blocks(outputs), width = (double)outputs->block, columns = blocks * width;
    const double turns = (double)divide_up(scheme->tile_blocks * outputs->parts, scheme->threads);
    const double input_bytes = point_bytes * rows * padded(inputs->count), product_bytes = point_bytes * rows * width;
    const double filter_bytes = point_bytes * depth * columns, all_filter_bytes = filter_bytes * (double)outputs->parts;
    const double image_bytes = tiles->pixels * rows * (depth + width) * sizeof(real);
    const double held =
        scheme_overwrites_inputs(scheme) ? most_of(input_bytes, product_bytes) : input_bytes + product_bytes;
    const double product = blocks * steps *
                           (cost.call + cost.product * tiles->needed * tiles->points *
                                            product_cycles(rows, outputs->block, depth / steps));
    const double transforms = rows * padded(inputs->count) * tiles->input;

    double each = product + rows * columns * tiles->output, once = 0, streamed = filter_bytes / blocks;
    if (scheme->shared_inputs)
        once +=
            BARRIER_CYCLES + (transforms + cost.written * input_bytes) * (double)scheme->tile_blocks / scheme->threads;
    each += scheme->shared_inputs ? cost.spilt * input_bytes : transforms;
    if (scheme->whole_filters) {
        const bool far = all_filter_bytes > SHARED_CACHE_BYTES;
        const double again =
            far ? fetching(scheme, filter_bytes, product)
                : missed(held + image_bytes + filter_bytes) * cost.refetched * filter_bytes * (1 + 12 / rows);
        each += again;
        if (scheme->constant_weights)
            once += most_of(0, fetching(scheme, filter_bytes, product) - again);
        else
            once += BARRIER_CYCLES + cost.refetched * filter_bytes +
                    (depth * padded(outputs->count) * tiles->filter +
                     all_filter_bytes * (cost.written + cost.raw * tiles->taps / tiles->points +
                                         cost.written_far * least_of(1, all_filter_bytes / SHARED_CACHE_BYTES))) /
                        scheme->threads;
    } else {
        const double tap_bytes = filter_bytes * tiles->taps / tiles->points;
        streamed /= steps;
        each += depth * columns * tiles->filter + (scheme->constant_weights ? 0 : cost.copied * tap_bytes);
        each += (steps - 1) * blocks * product_bytes * cost.accumulate / CACHE_LINE;
        each += missed(product_bytes + (input_bytes + filter_bytes / blocks) / steps) * cost.sums *
                (filter_bytes + (steps - 1) * blocks * product_bytes);
        once += fetching(scheme, tap_bytes, product);
    }
    each += missed(held + image_bytes + cost.stream_weight * streamed) *
            (cost.spilt * input_bytes + cost.reread * blocks * input_bytes);
    each += missed(product_bytes + cost.stream_weight * (streamed + input_bytes / steps)) * cost.spilt * blocks *
            product_bytes;
    return once + turns * (each + sprawling(held));
}

static double weight_grad_cycles(const Scheme *scheme, const TileCosts *tiles) {
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    const double depth = tiles->tiles / (double)scheme->tile_blocks, point_bytes = tiles->points * sizeof(real);
    const double rounds = (double)scheme->tile_blocks / (double)scheme->tile_parts, parts = (double)scheme->tile_parts;
    const double across = part_blocks(inputs), down = part_blocks(outputs);
    const double rows = down * (double)outputs->block, columns = across * (double)inputs->block;
    const double input_bytes = point_bytes * depth * (double)inputs->block, output_bytes = point_bytes * depth * rows;
    const double sum_bytes = point_bytes * rows * columns,
                 image_bytes = tiles->pixels * depth * (rows + columns) * sizeof(real);
    const double near = input_bytes + output_bytes / down + sum_bytes / (across * down);
    const double all = input_bytes + (across > 1 ? output_bytes : output_bytes / down) +
                       cost.stream_weight * image_bytes + (rounds > 1 ? sum_bytes : sum_bytes / (across * down));
    const double height = least_of((double)outputs->block, (double)outputs->count);

    double each =
        across * down *
        (cost.call + cost.product * tiles->points * product_cycles(height, inputs->block, depth * tiles->needed));
    each += depth * (columns * tiles->input + rows * tiles->output);
    each += missed(all) * (cost.spilt * output_bytes + cost.reread * (across - 1) * output_bytes);
    each += missed(near) * (cost.spilt * across * input_bytes + cost.reread * across * (down - 1) * input_bytes);
    each += missed(rounds > 1 ? all : near) * cost.sums * sum_bytes *
            (rounds > 1 && sum_bytes * scheme->threads > SHARED_CACHE_BYTES ? 3 : 1);
    const double task = rounds * (each + sprawling(input_bytes + output_bytes)) +
                        (rounds - 1) * sum_bytes * cost.accumulate / CACHE_LINE + rows * columns * tiles->filter +
                        cost.raw * sum_bytes * tiles->taps / tiles->points;
    const double gradient_bytes = tiles->taps * (double)(inputs->count * outputs->count) * sizeof(real);
    const double adding = parts > 1 ? BARRIER_CYCLES + cost.raw * parts * gradient_bytes / scheme->threads : 0;
    return (double)divide_up(scheme->tile_parts * inputs->parts * outputs->parts, scheme->threads) * task + adding;
}

double scheme_cycles(const Scheme *scheme, const TileCosts *tiles) {
    return (scheme->kind == JOB_CONV_WEIGHT_GRAD ? weight_grad_cycles : convolution_cycles)(scheme, tiles);
}
