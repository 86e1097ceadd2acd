#include "backends/cpu/kernels/winograd/costs.h"

#include "backends/cpu/kernels/gemm.h"

// Fitted to timings of many schemes for many layers: with AVX-512 on two Zen 5 cores, inside whole networks, and
// otherwise on a Zen 3 core, with the weights in no cache. That core has not timed long lines, narrow blocks or sharing
// among cores, whose terms are cautious guesses from Zen 5.
static const struct {
    // Transforms, in cycles for each vector of channels unless said otherwise.
    double line;               // to transform one line of a tile
    double line_loop;          // more for each line, shared by the vectors of its channels
    double line_point;         // more for each of its points
    double long_line_point;    // the same in a line of over WIDEST_CHEAP_LINE points
    double longest_line_point; // and in one of over SHORT_LINE
    double unfused_line;       // more for a line that goes through memory between two axes
    double spread_point;       // more for each point of a window that is added to the result
    double stored_point;       // for each cache line of the result
    double non_window_factor;  // how much more a point costs if the matrix is not a window's
    double tile_call;          // for each tile and block of channels
    double unfused_plane_call; // more for each plane that has no fused transform

    // Products.
    double product_factor; // measured over ideal cycles
    double narrow_factor;  // more for each further time that its columns would fit in the widest panel
    double point_call;     // cycles for each point of a block
    double accumulate;     // cycles for each cache line that is added to
    double product_call;   // cycles for each block

    // The second-level cache.
    double cache_bytes;      // what stays in it
    double cache_fade_bytes; // this much more, and nothing stays
    double streamed_share;   // how much of what streams through displaces other data

    // Cycles for each byte.
    double evicted;           // written, evicted and read back
    double huge_block;        // of a block that misses the last cache too
    double reread;            // of evicted inputs, for each further pass
    double refetched;         // of filters that come again from the last cache
    double from_memory;       // if no work hides the wait
    double prefetched;        // from memory, even if work hides the wait
    double written;           // for other tasks to read
    double written_to_memory; // more if that does not fit in the last cache
    double gathered_tap;      // of filters that each task gathers, unpacked
    double untransformed;     // of filters or gradients that are read or written as taps
    double evicted_sum;       // of partial sums that miss the cache
    double foreign;           // of an input, if tasks share its tiles, so that another core has written some
    double split_result;      // of a result whose channels come from several tasks
    double shared_line;       // more if those share cache lines

    double waiting; // the share of its last task that a thread waits for the others
} cost = {
#if VEC_BYTES == 64
    .line = 1.4,
    .line_loop = 13,
    .line_point = 1.7,
    .long_line_point = 2.6,
    .longest_line_point = 3.6,
    .unfused_line = 6.3,
    .spread_point = 1.2,
    .stored_point = 0.57,
    .non_window_factor = 0.7,
    .tile_call = 94,
    .unfused_plane_call = 68,
    .product_factor = 1,
    .narrow_factor = 0.05,
    .point_call = 15,
    .accumulate = 0.29,
    .product_call = 2300,
    .cache_bytes = 900e3,
    .cache_fade_bytes = 4200e3,
    .streamed_share = 0.21,
    .evicted = 0.021,
    .huge_block = 0.12,
    .reread = 0.014,
    .refetched = 0.0091,
    .from_memory = 0.16,
    .prefetched = 0.025,
    .written = 0.2,
    .written_to_memory = 0.19,
    .gathered_tap = 0.085,
    .untransformed = 0.14,
    .evicted_sum = 0.075,
    .foreign = 0.055,
    .split_result = 0.12,
    .shared_line = 1.4,
    .waiting = 0.018,
#else
    .line = 2.1,
    .line_loop = 6,
    .line_point = 1.6,
    .long_line_point = 1.9,
    .longest_line_point = 3.2,
    .unfused_line = 6,
    .spread_point = 1,
    .stored_point = 0.71,
    .non_window_factor = 1.2,
    .tile_call = 51,
    .unfused_plane_call = 53,
    .product_factor = 1.1,
    .narrow_factor = 0.05,
    .point_call = 10,
    .accumulate = 0.78,
    .product_call = 1600,
    .cache_bytes = 600e3,
    .cache_fade_bytes = 800e3,
    .streamed_share = 0.31,
    .evicted = 0.04,
    .huge_block = 0.23,
    .reread = 0.017,
    .refetched = 0.014,
    .from_memory = 0.3,
    .prefetched = 0.037,
    .written = 0.11,
    .written_to_memory = 0.53,
    .gathered_tap = 0.23,
    .untransformed = 0.14,
    .evicted_sum = 0.03,
    .foreign = 0.08,
    .split_result = 0.05,
    .shared_line = 1.5,
    .waiting = 0.05,
#endif
};

enum {
    WIDEST_CHEAP_LINE = 6,  // points
    CHANNELS_PER_CALL = 64, // that share the cost of calling a transform
    FMAS_PER_CYCLE = 2,
    ROWS_THAT_HIDE_FETCH =
        12, // with this many rows of tiles in a block, fetch_cycles filters again costs twice the least
    SUMS_IN_MEMORY_FACTOR = 3, // how much more partial sums cost if they miss the last cache too
};

#define BARRIER_CYCLES 3000.0
#define SHARED_CACHE_BYTES 12e6
#define HUGE_BLOCK_BYTES 4e6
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
static double miss_rate(double bytes) {
    return least_of(1, most_of(0, bytes / CACHE_SCALE - cost.cache_bytes) / cost.cache_fade_bytes);
}

// Blocks of several megabytes miss the last cache too, which other cores share.
static double huge_block_cycles(double bytes) {
    return cost.huge_block * bytes * least_of(1, bytes / HUGE_BLOCK_BYTES);
}

// How much slower memory is for each thread when all of them fetch at once.
static double memory_contention(const Scheme *scheme) { return most_of(1, scheme->threads / CORES_TO_FILL_MEMORY); }

// What fetch_cycles `bytes` from memory adds to `work` that runs meanwhile.
static double fetch_cycles(const Scheme *scheme, double bytes, double work) {
    return cost.prefetched * bytes + most_of(0, cost.from_memory * memory_contention(scheme) * bytes - work);
}

static double transform_cycles(const Transform *transform, int64_t channels) {
    const int *points = transform->points, *values = transform->values;
    const double loop = cost.line_loop * lanes / least_of(padded(channels), CHANNELS_PER_CALL);
    double cycles = 0, lines = values[DEPTH] * values[HEIGHT] * values[WIDTH];
    for (int i = 0; i < AXES; i++) {
        lines /= values[i];
        if (points[i] > 1 || i == WIDTH) {
            const double each =
                cost.line + loop +
                points[i] *
                    (points[i] > SHORT_LINE          ? cost.longest_line_point
                     : points[i] > WIDEST_CHEAP_LINE ? cost.long_line_point
                                                     : cost.line_point) *
                    (transform->matrix == WINDOW || transform->matrix == SPREAD ? 1 : cost.non_window_factor);
            cycles += lines * (each + (i == DEPTH || !transform->plane ? cost.unfused_line : 0));
        }
        lines *= points[i];
    }
    const double calls = cost.tile_call + (transform->plane ? 0 : cost.unfused_plane_call * points[DEPTH]);
    cycles += transform->matrix == SPREAD ? lines * cost.spread_point : 0;
    return (cycles + lines * cost.stored_point * VEC_BYTES / CACHE_LINE) / lanes +
           calls / least_of(padded(channels), CHANNELS_PER_CALL);
}

// A window that holds only padding makes its tile uneven.
static double redone_share(const Scheme *scheme) {
    double kept = 1;
    for (const Axis *axis = scheme->axes; axis < scheme->axes + AXES; axis++) {
        const int ends = (axis->pad >= (axis->taps - axis->trail) * axis->dilation - axis->dilation + 1) +
                         (axis->out - 1 - axis->pad + axis->lead * axis->dilation >= axis->in);
        kept *= most_of(0, 1 - ends / (double)phase_tiles(axis));
    }
    return scheme->kind == JOB_CONV_WEIGHT_GRAD || scheme->spreads ? 0 : 1 - kept;
}

// For all points of a block.
static double block_product_cycles(double points, double rows, int64_t columns, double depth) {
    const double factor =
        cost.product_factor + cost.narrow_factor * (GEMM_MAX_WIDTH / padded(MIN(columns, GEMM_MAX_WIDTH)) - 1);
    return cost.product_call + points * (cost.point_call + factor * product_cycles(rows, columns, depth));
}

static double foreign_cycles(const Scheme *scheme, double elements) {
    const double sharers = least_of(scheme->threads, (double)(scheme->inputs.parts * scheme->outputs.parts));
    return cost.foreign * (1 - 1 / sharers) * elements * scheme->image_size;
}

static double split_result_cycles(const Scheme *scheme, double bytes) {
    const Channels *outputs = &scheme->outputs;
    const bool shares_lines =
        outputs->count * scheme->image_size % CACHE_LINE || outputs->block * scheme->image_size % CACHE_LINE;
    const double part_lines = part_blocks(outputs) * (double)(outputs->block * scheme->image_size) / CACHE_LINE;
    return outputs->parts > 1
               ? bytes * (cost.split_result + (shares_lines ? cost.shared_line / most_of(1, part_lines) : 0))
               : 0;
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
    const double products = tiles.needed * tiles.points * inputs * outputs / (FMAS_PER_CYCLE * lanes);
    tiles.redone = redone_share(scheme) * tiles.pixels * tiles.taps *
                   product_cycles(GEMM_MAX_HEIGHT * 3, scheme->outputs.count, inputs) / (GEMM_MAX_HEIGHT * 3);
    tiles.least = tiles.tiles * (products + inputs * tiles.input + outputs * tiles.output) / scheme->threads;
    return tiles;
}

// The bytes of filters as taps, over those at the points. Constant ones have been widened.
static double tap_share(const Scheme *scheme, const TileCosts *tiles) {
    return tiles->taps / tiles->points / (scheme->has_half_weights && !scheme->constant_weights ? 2 : 1);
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
    const double product =
        blocks * steps * block_product_cycles(tiles->needed * tiles->points, rows, outputs->block, depth / steps);
    const double transforms = rows * padded(inputs->count) * tiles->input;

    // `each` is the time of one task, and `once` that of the work before the tasks.
    double each = product + rows * columns * tiles->output, once = 0, streamed = filter_bytes / blocks;
    if (scheme->shared_inputs)
        once +=
            BARRIER_CYCLES + (transforms + cost.written * input_bytes) * (double)scheme->tile_blocks / scheme->threads;
    each += scheme->shared_inputs ? cost.evicted * input_bytes : transforms;
    if (scheme->whole_filters) {
        const bool far = all_filter_bytes > SHARED_CACHE_BYTES;
        const double again = far ? fetch_cycles(scheme, filter_bytes, product)
                                 : miss_rate(held + image_bytes + filter_bytes) * cost.refetched * filter_bytes *
                                       (1 + ROWS_THAT_HIDE_FETCH / rows);
        each += again;
        if (scheme->constant_weights)
            once += most_of(0, fetch_cycles(scheme, filter_bytes, product) - again);
        else
            once += BARRIER_CYCLES + cost.refetched * filter_bytes +
                    (depth * padded(outputs->count) * tiles->filter +
                     all_filter_bytes * (cost.written + cost.untransformed * tap_share(scheme, tiles) +
                                         cost.written_to_memory * least_of(1, all_filter_bytes / SHARED_CACHE_BYTES))) /
                        scheme->threads;
    } else {
        const double tap_bytes = filter_bytes * tap_share(scheme, tiles);
        streamed /= steps;
        each += depth * columns * tiles->filter + (scheme->constant_weights ? 0 : cost.gathered_tap * tap_bytes);
        each += (steps - 1) * blocks * product_bytes * cost.accumulate / CACHE_LINE;
        each += miss_rate(product_bytes + (input_bytes + filter_bytes / blocks) / steps) * cost.evicted_sum *
                (filter_bytes + (steps - 1) * blocks * product_bytes);
        once += fetch_cycles(scheme, tap_bytes, product);
    }
    each += miss_rate(held + image_bytes + cost.streamed_share * streamed) *
            (cost.evicted * input_bytes + cost.reread * blocks * input_bytes);
    each += miss_rate(product_bytes + cost.streamed_share * (streamed + input_bytes / steps)) * cost.evicted * blocks *
            product_bytes;
    each += foreign_cycles(scheme, tiles->pixels * rows * depth);
    each += split_result_cycles(scheme, tiles->pixels * rows * columns * scheme->image_size);
    once += tiles->redone * tiles->tiles / scheme->threads;
    const double last_task = scheme->threads > 1 ? (double)scheme->tile_blocks / (double)scheme->tile_parts : 0;
    return once + (turns + cost.waiting * last_task) * (each + huge_block_cycles(held));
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
    // What must stay in cache for one pair of blocks, and for a whole round.
    const double near = input_bytes + output_bytes / down + sum_bytes / (across * down);
    const double all = input_bytes + (across > 1 ? output_bytes : output_bytes / down) +
                       cost.streamed_share * image_bytes + (rounds > 1 ? sum_bytes : sum_bytes / (across * down));
    const double height = least_of((double)outputs->block, (double)outputs->count);

    double each = across * down * block_product_cycles(tiles->points, height, inputs->block, depth * tiles->needed);
    each += depth * (columns * tiles->input + rows * tiles->output);
    each += foreign_cycles(scheme, tiles->pixels * depth * (rows + columns));
    each += miss_rate(all) * (cost.evicted * output_bytes + cost.reread * (across - 1) * output_bytes);
    each += miss_rate(near) * (cost.evicted * across * input_bytes + cost.reread * across * (down - 1) * input_bytes);
    each += miss_rate(rounds > 1 ? all : near) * cost.evicted_sum * sum_bytes *
            (rounds > 1 && sum_bytes * scheme->threads > SHARED_CACHE_BYTES ? SUMS_IN_MEMORY_FACTOR : 1);
    const double task = rounds * (each + huge_block_cycles(input_bytes + output_bytes)) +
                        (rounds - 1) * sum_bytes * cost.accumulate / CACHE_LINE + rows * columns * tiles->filter +
                        cost.untransformed * sum_bytes * tap_share(scheme, tiles);
    const double gradient_bytes = tiles->taps * (double)(inputs->count * outputs->count) * sizeof(real);
    const double adding =
        parts > 1 ? BARRIER_CYCLES + cost.untransformed * parts * gradient_bytes / scheme->threads : 0;
    const double turns = (double)divide_up(scheme->tile_parts * inputs->parts * outputs->parts, scheme->threads);
    return (turns + (scheme->threads > 1 ? cost.waiting : 0)) * task + adding;
}

double scheme_cycles(const Scheme *scheme, const TileCosts *tiles) {
    return (scheme->kind == JOB_CONV_WEIGHT_GRAD ? weight_grad_cycles : convolution_cycles)(scheme, tiles);
}
