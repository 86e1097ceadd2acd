// The weight gradient: at each point, the transformed dy times the transformed x, summed over the tiles.
// Each part of the tiles makes a gradient of its own, and those are added in order.
#include "backends/cpu/kernels/winograd/guards.h"

enum { FEW_TILES = 8 }; // fewer have no usual size to tell outliers by

// Sizes and offsets in elements. A task holds one block of inputs and all its blocks of dy. It holds all its blocks
// of sums if it has several blocks of tiles, and else turns each into filters at once.
typedef struct {
    Grid input_grid, output_grid;
    Transform filter_transform;
    int64_t points, tiles, filter_count;
    int64_t input_point, output_point, sum_point; // from one point's matrix to the next
    int64_t shared, inputs, outputs, sums, filters, staging, worker;
} Layout;

typedef struct {
    const Scheme *scheme;
    const Operands *operands;
    Layout layout;
    atomic_bool spoilt;
    Scratch scratch;
} Run;

static int64_t blocks_in_part(const Channels *channels) { return divide_up(channel_blocks(channels), channels->parts); }

static bool keeps_sums(const Scheme *scheme) { return scheme->tile_blocks > scheme->tile_parts; }

// Those that make their gradient in the workspace. Halves are rounded only once, so none of several can be the result.
static int64_t parts_aside(const Scheme *scheme) {
    return scheme->tile_parts > 1 ? scheme->tile_parts - !scheme->has_half_weights : 0;
}

static bool rounds_each_block(const Scheme *scheme) { return scheme->has_half_weights && scheme->tile_parts == 1; }

static Layout layout_of(const Scheme *scheme, bool has_prologue) {
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    Layout layout = {
        .input_grid = grid_of(WINDOW, scheme->axes, inputs->count),
        .output_grid = grid_of(EVALUATION, scheme->axes, outputs->count),
        .filter_transform = filter_transform(scheme, COMBINATION),
        .points = scheme_points(scheme),
        .tiles = scheme_tiles(scheme),
        .filter_count = outputs->count * scheme_taps(scheme) * inputs->count,
    };
    const int64_t rows = divide_up(layout.tiles, scheme->tile_blocks), points = layout.points;
    const int64_t kept = keeps_sums(scheme) ? blocks_in_part(inputs) * blocks_in_part(outputs) : 1;
    const int64_t staging = MAX(staging_count(&layout.input_grid), staging_count(&layout.output_grid));
    layout.input_point = point_stride_for(rows * inputs->block);
    layout.output_point = point_stride_for(rows * outputs->block);
    layout.sum_point = point_stride_for(outputs->block * inputs->block);
    reserve_elements(&layout.shared, parts_aside(scheme) * layout.filter_count);
    layout.inputs = reserve_elements(&layout.worker, points * layout.input_point);
    layout.outputs = reserve_elements(&layout.worker, (blocks_in_part(inputs) > 1 ? blocks_in_part(outputs) : 1) *
                                                          points * layout.output_point);
    layout.sums = reserve_elements(&layout.worker, kept * points * layout.sum_point);
    layout.filters = reserve_elements(
        &layout.worker, rounds_each_block(scheme) ? outputs->block * scheme_taps(scheme) * inputs->block : 0);
    layout.staging = reserve_elements(&layout.worker, has_prologue ? staging : 0);
    return layout;
}

Memory weight_grad_memory(const Scheme *scheme, bool has_prologue) {
    const Layout layout = layout_of(scheme, has_prologue);
    const int64_t tasks = scheme->tile_parts * scheme->inputs.parts * scheme->outputs.parts;
    return (Memory){layout.shared + MIN(scheme->threads, tasks) * layout.worker};
}

static Weights gradient_of_part(const Run *run, int64_t part) {
    const int64_t aside = part - (run->scheme->tile_parts - parts_aside(run->scheme));
    return aside < 0 ? run->operands->weights
                     : (Weights){run->operands->workspace + aside * run->layout.filter_count, REAL_DTYPE};
}

// A task's blocks, and the one of each that it has reached.
typedef struct {
    Range tile_blocks, input_blocks, output_blocks;
    int64_t t, i, o;
    real *scratch;
    Weights gradient;
} Progress;

// Moves on, dy's channels fastest. False at the end.
static bool advance(Progress *at) {
    if (++at->o < at->output_blocks.end)
        return true;
    at->o = at->output_blocks.first;
    if (++at->i < at->input_blocks.end)
        return true;
    at->i = at->input_blocks.first;
    return ++at->t < at->tile_blocks.end;
}

static Range tiles_at(const Run *run, const Progress *at) {
    return part_range(run->layout.tiles, run->scheme->tile_blocks, at->t);
}

static void fetch_images(const Run *run, Progress next, Fetch *fetch) {
    const Range tiles = tiles_at(run, &next);
    if (next.o == next.output_blocks.first)
        fetch_source(&run->layout.input_grid, &run->operands->input, block_at(tiles, &run->scheme->inputs, next.i),
                     fetch);
    if (next.i == next.input_blocks.first)
        fetch_source(&run->layout.output_grid, &run->operands->other, block_at(tiles, &run->scheme->outputs, next.o),
                     fetch);
}

static void transform_block(const Grid *grid, const Source *source, Block block, const TileOrder *order, Points points,
                            Scales *scales) {
    vec peaks[MAX_BLOCK_TILES];
    image_to_points(grid, source, block, order->rows, (PointBlocks){points, block.channels}, peaks, NULL);
    add_scales(scales, peaks, block.tiles.end - block.tiles.first);
}

// `scales` are those of x and dy.
static void take_step(Run *run, const Progress *at, const TileOrder *order, Scales *scales) {
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    const int64_t i = at->i - at->input_blocks.first, o = at->o - at->output_blocks.first;
    const int64_t kept = keeps_sums(scheme) ? i * blocks_in_part(outputs) + o : 0;
    const Block columns = block_at(tiles_at(run, at), inputs, at->i), rows = block_at(columns.tiles, outputs, at->o);
    Fetch fetch;
    Products products = {
        .a = {at->scratch + layout->outputs +
                  (blocks_in_part(inputs) > 1 ? o : 0) * layout->points * layout->output_point,
              outputs->block, layout->output_point},
        .b = {at->scratch + layout->inputs, inputs->block, layout->input_point},
        .c = {at->scratch + layout->sums + kept * layout->points * layout->sum_point, inputs->block, layout->sum_point},
        .sums_tiles = true,
        .accumulate = at->t > at->tile_blocks.first,
        .a_columns = rows.channels,
        .b_columns = columns.channels,
        .points = layout->filter_transform.points,
        .order = order,
        .fetch = &fetch};
    const Points *farthest = keeps_sums(scheme) ? &products.c : i ? &products.a : &products.b;
    products.ahead = farthest->data + farthest->point_stride;
    products.ahead_step = farthest->point_stride;

    Source x = run->operands->input, dy = run->operands->other;
    x.staging = dy.staging = at->scratch + layout->staging;
    if (o == 0)
        transform_block(&layout->input_grid, &x, columns, order, products.b, &scales[0]);
    if (i == 0)
        transform_block(&layout->output_grid, &dy, rows, order, products.a, &scales[1]);

    const int64_t taps = scheme_taps(scheme);
    const Weights target = weights_from(at->gradient, rows.channel * taps * inputs->count + columns.channel);
    const int64_t pitch = rounds_each_block(scheme) ? inputs->block : inputs->count;
    const Filters filters = {rounds_each_block(scheme) ? at->scratch + layout->filters : target.data, rows.channels,
                             columns.channels, taps * pitch, pitch};
    const bool is_complete = at->t == at->tile_blocks.end - 1;
    fetch_clear(&fetch);
    Progress next = *at;
    if (advance(&next))
        fetch_images(run, next, &fetch);
    if (is_complete)
        fetch_weights(&fetch, target, filters.rows * taps, filters.channels, inputs->count);
    multiply_points(&products);
    if (!is_complete)
        return;
    Finish finish = {0};
    transform_filters(&layout->filter_transform, filters, products.c, &finish);
    if (!finish_is_finite(&finish))
        atomic_store(&run->spoilt, true);
    if (rounds_each_block(scheme))
        store_weights(target, filters.data, (WeightRows){filters.rows * taps, filters.channels, pitch, inputs->count});
    Mark *marks = run->operands->marks;
    const bool wary = layout->tiles < FEW_TILES || has_outliers(&scales[0]) || has_outliers(&scales[1]);
    mark_cancelled(&layout->filter_transform, products.c, filters,
                   marking_of(scheme, marks + (inputs->count + rows.channel) * taps, inputs, wary),
                   marking_of(scheme, marks + columns.channel * taps, outputs, wary));
}

static void gradient_task(void *context, int64_t index, int worker) {
    Run *run = context;
    const Scheme *scheme = run->scheme;
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    const int64_t part = index / (inputs->parts * outputs->parts);
    Progress at = {.tile_blocks = part_range(scheme->tile_blocks, scheme->tile_parts, part),
                   .input_blocks = part_range(channel_blocks(inputs), inputs->parts, index % inputs->parts),
                   .output_blocks =
                       part_range(channel_blocks(outputs), outputs->parts, index / inputs->parts % outputs->parts),
                   .scratch = (real *)scratch_of_worker(run->scratch, worker),
                   .gradient = gradient_of_part(run, part)};
    at.t = at.tile_blocks.first;
    at.i = at.input_blocks.first;
    at.o = at.output_blocks.first;
    Fetch fetch;
    fetch_clear(&fetch);
    fetch_images(run, at, &fetch);
    fetch_now(&fetch);
    TileOrder order;
    Scales scales[2] = {0};
    do {
        if (at.i == at.input_blocks.first && at.o == at.output_blocks.first)
            order_tiles(scheme->axes, tiles_at(run, &at), true, &order);
        take_step(run, &at, &order, scales);
    } while (advance(&at));
}

static void add_parts_task(void *context, int64_t index, int worker) {
    (void)worker;
    const Run *run = context;
    enum { STRETCH = 64 * LANES };
    const int64_t count = run->layout.filter_count;
    const Range vectors = part_range(divide_up(count, LANES), run->scheme->threads, index);
    for (int64_t first = vectors.first * LANES, end = MIN(count, vectors.end * LANES); first < end; first += STRETCH) {
        const int64_t length = MIN(STRETCH, end - first);
        real sums[STRETCH];
        memset(sums, 0, sizeof sums);
        for (int64_t part = 0; part < run->scheme->tile_parts; part++) {
            const real *from = weights_from(gradient_of_part(run, part), first).data;
            SIMD for (int64_t i = 0; i < length; i++) sums[i] += from[i];
        }
        store_weights(weights_from(run->operands->weights, first), sums, (WeightRows){1, length});
    }
}

bool run_weight_grad(const Scheme *scheme, const Operands *operands) {
    Run run = {scheme, operands, layout_of(scheme, operands->input.prologue || operands->other.prologue)};
    run.scratch = scratch_borrow(scheme->threads, (size_t)run.layout.worker * sizeof(real),
                                 operands->workspace + run.layout.shared);
    parallel_for(scheme->threads, scheme->tile_parts * scheme->inputs.parts * scheme->outputs.parts, gradient_task,
                 &run);
    scratch_return(run.scratch);
    if (scheme->tile_parts > 1)
        parallel_for(scheme->threads, scheme->threads, add_parts_task, &run);
    return !atomic_load(&run.spoilt);
}
