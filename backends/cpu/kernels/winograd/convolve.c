// The convolution and its data gradient. A task takes each of its blocks of tiles all the way, in cache.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/winograd/guards.h"

enum { STAGED_VECTORS = 512, LINE_VECTORS = CACHE_LINE / VEC_BYTES };

// Sizes and offsets in elements. Inputs, filters and products are each a run of blocks, and a block has a matrix
// for each point.
typedef struct {
    Grid input_grid, output_grid;
    Transform filter_transform;
    int64_t points, taps, unit, units, input_blocks, output_blocks;
    int64_t input_point, filter_point, product_point; // from one point's matrix to the next
    int64_t shared_inputs, shared_filters, shared;
    int64_t inputs, filters, products, staging, worker;
} Layout;

typedef struct {
    const Scheme *scheme;
    const Operands *operands;
    Layout layout;
    const real *whole_filters;
    atomic_bool spoilt;
    Scratch scratch;
} Run;

static Layout layout_of(const Scheme *scheme, bool has_prologue) {
    Layout layout = {
        .input_grid = grid_of(scheme->spreads ? EVALUATION : WINDOW, scheme->axes, scheme->inputs.count),
        .output_grid = grid_of(scheme->spreads ? SPREAD : COMBINATION, scheme->axes, scheme->outputs.count),
        .filter_transform = filter_transform(scheme, EVALUATION),
        .points = scheme_points(scheme),
        .taps = scheme_taps(scheme),
        .unit = tile_unit(scheme),
        .units = scheme_tiles(scheme) / tile_unit(scheme),
        .input_blocks = channel_blocks(&scheme->inputs),
        .output_blocks = channel_blocks(&scheme->outputs),
    };
    layout.input_grid.unevenness = most_unevenness(scheme);
    const int64_t rows = divide_up(layout.units, scheme->tile_blocks) * layout.unit, points = layout.points;
    layout.input_point = point_stride_for(rows * round_up(scheme->inputs.block, LANES));
    layout.product_point = point_stride_for(rows * scheme->outputs.block);
    layout.filter_point = point_stride_for(scheme->inputs.block * scheme->outputs.block);
    if (!scheme->whole_filters)
        layout.filters = reserve_elements(&layout.worker, points * layout.filter_point);
    else if (!scheme->constant_weights)
        layout.shared_filters = reserve_elements(&layout.shared, layout.output_blocks * points * layout.filter_point);

    if (scheme_overwrites_inputs(scheme)) {
        layout.input_point = layout.product_point = MAX(layout.input_point, layout.product_point);
        layout.products = reserve_elements(&layout.worker, layout.product_point);
    } else {
        layout.products = reserve_elements(&layout.worker, points * layout.product_point);
    }
    const int64_t inputs = layout.input_blocks * points * layout.input_point;
    if (scheme->shared_inputs)
        layout.shared_inputs = reserve_elements(&layout.shared, scheme->tile_blocks * inputs);
    else
        layout.inputs = reserve_elements(&layout.worker, inputs);
    const int64_t staging = MAX(staging_count(&layout.input_grid), staging_count(&layout.output_grid));
    layout.staging = reserve_elements(&layout.worker, has_prologue ? staging : 0);
    return layout;
}

// Constant filters that are transformed block by block are packed as they will be read: (taps, depth, columns).
static int64_t packed_block(const Scheme *scheme) {
    return scheme_taps(scheme) * scheme->inputs.block * scheme->outputs.block;
}

Memory convolution_memory(const Scheme *scheme, bool has_prologue) {
    const Layout layout = layout_of(scheme, has_prologue);
    const int64_t block = scheme->whole_filters ? layout.points * layout.filter_point : packed_block(scheme);
    Memory memory = {layout.shared + scheme->threads * layout.worker};
    if (scheme->constant_weights)
        reserve_elements(&memory.packed, layout.output_blocks * layout.input_blocks * block);
    return memory;
}

// ---- Filters ----

// Some rows and columns of the matrices that multiply the inputs.
typedef struct {
    int64_t row, rows, column, columns;
} Patch;

static Patch patch_at(const Scheme *scheme, int64_t input_block, int64_t output_block) {
    const Block rows = block_at((Range){0}, &scheme->inputs, input_block);
    const Block columns = block_at((Range){0}, &scheme->outputs, output_block);
    return (Patch){rows.channel, rows.channels, columns.channel, columns.channels};
}

// Where a patch lies in the weights, in elements. Only a data gradient finds its columns adjacent.
typedef struct {
    int64_t first, row_stride, tap_stride, column_stride;
} PatchPlace;

static PatchPlace place_of_patch(const Scheme *scheme, Patch patch) {
    const int64_t taps = scheme_taps(scheme), inputs = scheme->inputs.count, outputs = scheme->outputs.count;
    if (scheme->kind == JOB_CONV)
        return (PatchPlace){patch.column * taps * inputs + patch.row, 1, inputs, taps * inputs};
    const int64_t first = patch.row * taps * outputs + patch.column;
    return (PatchPlace){scheme->spreads ? first : first + (taps - 1) * outputs, taps * outputs,
                        scheme->spreads ? outputs : -outputs, 1};
}

static Filters copy_filters(const Scheme *scheme, Weights weights, Patch patch, real *to) {
    const PatchPlace from = place_of_patch(scheme, patch);
    const int64_t width = round_up(patch.columns, LANES);
    for (int64_t tap = 0, taps = scheme_taps(scheme); tap < taps; tap++)
        pack_weight_panel(to + tap * patch.rows * width, weights_from(weights, from.first + tap * from.tap_stride),
                          patch.rows, patch.columns, from.row_stride, from.column_stride);
    return (Filters){to, patch.rows, width, width, patch.rows * width};
}

static void transform_patch(const Run *run, Patch patch, Points to) {
    const Scheme *scheme = run->scheme;
    const Weights weights = run->operands->weights;
    const Transform *transform = &run->layout.filter_transform;
    if (scheme->kind == JOB_CONV_DATA_GRAD && !is_half(weights.dtype)) {
        const PatchPlace from = place_of_patch(scheme, patch);
        transform_filters(transform,
                          (Filters){weights_from(weights, from.first).data, patch.rows, patch.columns, from.row_stride,
                                    from.tap_stride},
                          to, NULL);
        return;
    }
    // A piece runs along whichever of its sides is adjacent in the weights.
    vec staged[STAGED_VECTORS];
    const int64_t room = STAGED_VECTORS / run->layout.taps;
    const int64_t vectors = MIN(room, divide_up(patch.columns, LANES));
    const int64_t rows = MIN(LANES, scheme->kind == JOB_CONV ? room : room / vectors);
    const int64_t columns = (scheme->kind == JOB_CONV ? MIN(room / rows, LINE_VECTORS) : vectors) * LANES;
    for (int64_t column = 0; column < patch.columns; column += columns)
        for (int64_t row = 0; row < patch.rows; row += rows) {
            const Patch piece = {patch.row + row, MIN(rows, patch.rows - row), patch.column + column,
                                 MIN(columns, patch.columns - column)};
            transform_filters(transform, copy_filters(scheme, weights, piece, (real *)staged),
                              (Points){to.data + row * to.row_stride + column, to.row_stride, to.point_stride}, NULL);
        }
}

static void fetch_patch(const Run *run, Patch patch, Fetch *fetch) {
    const Scheme *scheme = run->scheme;
    const int64_t taps = run->layout.taps, inputs = scheme->inputs.count, outputs = scheme->outputs.count;
    const Weights weights = run->operands->weights;
    if (scheme->kind == JOB_CONV)
        fetch_weights(fetch, weights_from(weights, patch.column * taps * inputs + patch.row), patch.columns * taps,
                      patch.rows, inputs);
    else
        fetch_weights(fetch, weights_from(weights, patch.row * taps * outputs + patch.column), patch.rows * taps,
                      patch.columns, outputs);
}

static int64_t filter_tasks(const Scheme *scheme) {
    const int64_t rows = scheme->whole_filters ? LANES : scheme->inputs.block;
    return channel_blocks(&scheme->outputs) * divide_up(scheme->inputs.count, rows);
}

static void prepare_filters_task(void *context, int64_t index, int worker) {
    (void)worker;
    const Run *run = context;
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    const int64_t each = filter_tasks(scheme) / layout->output_blocks, output_block = index / each;
    real *to = (real *)run->whole_filters;
    if (!scheme->whole_filters) {
        copy_filters(scheme, run->operands->weights, patch_at(scheme, index % each, output_block),
                     to + index * packed_block(scheme));
        return;
    }
    Patch patch = patch_at(scheme, 0, output_block);
    patch.row = index % each * LANES;
    patch.rows = MIN(LANES, patch.rows - patch.row);
    Fetch fetch;
    fetch_clear(&fetch);
    fetch_patch(run, patch, &fetch);
    fetch_now(&fetch);
    to += output_block * layout->points * layout->filter_point + patch.row * scheme->outputs.block;
    transform_patch(run, patch, (Points){to, scheme->outputs.block, layout->filter_point});
}

void pack_filters(const Scheme *scheme, Weights weights, real *packed) {
    Run run = {scheme, &(Operands){.weights = weights}, layout_of(scheme, false), packed};
    parallel_for(scheme->threads, filter_tasks(scheme), prepare_filters_task, &run);
}

static Filters packed_patch(const Scheme *scheme, const real *packed, Patch patch) {
    const int64_t width = round_up(patch.columns, LANES);
    const int64_t index =
        patch.column / scheme->outputs.block * channel_blocks(&scheme->inputs) + patch.row / scheme->inputs.block;
    return (Filters){(real *)packed + index * packed_block(scheme), patch.rows, width, width, patch.rows * width};
}

void unpack_filters(const Scheme *scheme, const real *packed, real *weights) {
    for (int64_t output_block = 0; output_block < channel_blocks(&scheme->outputs); output_block++)
        for (int64_t input_block = 0; input_block < channel_blocks(&scheme->inputs); input_block++) {
            const Patch patch = patch_at(scheme, input_block, output_block);
            const Filters from = packed_patch(scheme, packed, patch);
            const PatchPlace to = place_of_patch(scheme, patch);
            for (int64_t tap = 0; tap < scheme_taps(scheme); tap++)
                transpose_block(weights + to.first + tap * to.tap_stride, to.column_stride,
                                from.data + tap * from.tap_stride, from.row_stride, patch.rows, patch.columns);
        }
}

void panel_from_packed(const Scheme *scheme, const real *packed, Block columns, real *panel) {
    const int64_t taps = scheme_taps(scheme), width = round_up(columns.channels, LANES);
    for (int64_t input_block = 0; input_block < channel_blocks(&scheme->inputs); input_block++)
        for (int64_t j = 0; j < width; j += LANES) {
            const Patch patch = patch_at(scheme, input_block, (columns.channel + j) / scheme->outputs.block);
            const Filters from = packed_patch(scheme, packed, patch);
            const real *column = from.data + columns.channel + j - patch.column;
            for (int64_t tap = 0; tap < taps; tap++)
                for (int64_t i = 0; i < patch.rows; i++)
                    vec_store(panel + (tap * scheme->inputs.count + patch.row + i) * width + j,
                              vec_load(column + tap * from.tap_stride + i * from.row_stride));
        }
}

// ---- Tiles ----

static real *scratch_of(const Run *run, int worker) { return (real *)scratch_of_worker(run->scratch, worker); }

static Points inputs_of(const Run *run, int worker, int64_t tile_block, int64_t input_block) {
    const Layout *layout = &run->layout;
    const int64_t size = layout->points * layout->input_point;
    real *first = run->scheme->shared_inputs
                      ? run->operands->workspace + layout->shared_inputs + tile_block * layout->input_blocks * size
                      : scratch_of(run, worker) + layout->inputs;
    return (Points){first + input_block * size, round_up(run->scheme->inputs.block, LANES), layout->input_point};
}

// A block of tiles in the hands of a worker.
typedef struct {
    int worker;
    int64_t index;
    Range tiles;
    TileOrder order;
} Work;

static Range tiles_at(const Run *run, int64_t tile_block) {
    const Range units = part_range(run->layout.units, run->scheme->tile_blocks, tile_block);
    return (Range){units.first * run->layout.unit, units.end * run->layout.unit};
}

static Work work_at(const Run *run, int worker, int64_t index) {
    Work work = {worker, index, tiles_at(run, index)};
    order_tiles(run->scheme->axes, work.tiles, !run->scheme->spreads, &work.order);
    return work;
}

// Transforms one of `shares` parts of the tiles.
static void transform_inputs(const Run *run, const Work *work, int64_t shares, int64_t share) {
    const Layout *layout = &run->layout;
    const Range some = part_range(work->tiles.end - work->tiles.first, shares, share);
    const Range tiles = {work->tiles.first + some.first, work->tiles.first + some.end};
    Source source = run->operands->input;
    source.staging = scratch_of(run, work->worker) + layout->staging;
    const Channels *inputs = &run->scheme->inputs;
    const PointBlocks points = {inputs_of(run, work->worker, work->index, 0), inputs->block,
                                layout->points * layout->input_point};
    vec peaks[MAX_BLOCK_TILES];
    image_to_points(&layout->input_grid, &source, (Block){tiles, 0, inputs->count}, work->order.rows + some.first,
                    points, peaks, run->operands->marks);
}

static void shared_inputs_task(void *context, int64_t index, int worker) {
    const Run *run = context;
    const int64_t shares = run->scheme->outputs.parts;
    const Work work = work_at(run, worker, index / shares);
    transform_inputs(run, &work, shares, index % shares);
}

// Gives a product its filters, and has it fetch the next.
static void supply_filters(const Run *run, int worker, int64_t input_block, int64_t output_block, Products *products,
                           Fetch *fetch) {
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    products->b = (Points){scratch_of(run, worker) + layout->filters, scheme->outputs.block, layout->filter_point};
    if (scheme->whole_filters) {
        products->b.data = (real *)run->whole_filters + output_block * layout->points * layout->filter_point;
        products->ahead = products->b.data + layout->filter_point;
        products->ahead_step = layout->filter_point;
        return;
    }
    const Patch patch = patch_at(scheme, input_block, output_block);
    const int64_t index = output_block * layout->input_blocks + input_block;
    if (scheme->constant_weights) {
        real *packed = (real *)run->operands->packed + index * packed_block(scheme);
        const int64_t width = round_up(patch.columns, LANES);
        const real *next = packed + packed_block(scheme);
        const int64_t fetched = layout->filter_transform.plane ? AHEAD_VECTORS * patch.rows * width : 0;
        transform_filters(&layout->filter_transform,
                          (Filters){packed, patch.rows, width, width, patch.rows * width, next}, products->b, NULL);
        products->ahead = next + fetched;
        products->ahead_step = divide_up(packed_block(scheme) - fetched, layout->points);
        return;
    }
    transform_patch(run, patch, products->b);
    products->ahead = products->a.data + products->a.point_stride;
    products->ahead_step = products->a.point_stride;
    if (index + 1 < layout->output_blocks * layout->input_blocks)
        fetch_patch(run, patch_at(scheme, (index + 1) % layout->input_blocks, (index + 1) / layout->input_blocks),
                    fetch);
}

static void fetch_inputs(const Run *run, Range tiles, Fetch *fetch) {
    fetch_source(&run->layout.input_grid, &run->operands->input, (Block){tiles, 0, run->scheme->inputs.count}, fetch);
}

// What the transforms after a block's last product touch: its output, and the next input if this one is done with.
static void fetch_images(const Run *run, const Work *work, Block block, bool is_last, Fetch *fetch) {
    const Scheme *scheme = run->scheme;
    if (is_last && !scheme->shared_inputs && work->index + 1 < scheme->tile_blocks)
        fetch_inputs(run, tiles_at(run, work->index + 1), fetch);
    fetch_sink(&run->layout.output_grid, &run->operands->output, block, fetch);
}

static void make_outputs(Run *run, const Work *work, int64_t output_block, bool is_last, const Sink *sink) {
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    const Block block = block_at(work->tiles, &scheme->outputs, output_block);
    Fetch fetch;
    Products products = {
        .c = {scratch_of(run, work->worker) + layout->products, scheme->outputs.block, layout->product_point},
        .b_columns = block.channels,
        .points = layout->filter_transform.points,
        .order = &work->order,
        .fetch = &fetch};
    for (int64_t i = 0; i < layout->input_blocks; i++) {
        products.a = inputs_of(run, work->worker, work->index, i);
        products.a_columns = block_at(work->tiles, &scheme->inputs, i).channels;
        products.accumulate = i > 0;
        fetch_clear(&fetch);
        supply_filters(run, work->worker, i, output_block, &products, &fetch);
        if (i == layout->input_blocks - 1)
            fetch_images(run, work, block, is_last, &fetch);
        multiply_points(&products);
    }
    if (!points_to_image(&layout->output_grid, products.c, work->order.rows, block, sink, run->operands->marks))
        atomic_store(&run->spoilt, true);
}

static bool all_marked(const Mark *marks, Range tiles) {
    while (tiles.first < tiles.end && is_marked(marks + tiles.first))
        tiles.first++;
    return tiles.first == tiles.end;
}

static void convolve_task(void *context, int64_t index, int worker) {
    Run *run = context;
    const Scheme *scheme = run->scheme;
    Sink sink = run->operands->output;
    sink.slot = index % scheme->tile_parts;
    sink.staging = scratch_of(run, worker) + run->layout.staging;
    const Range tile_blocks = part_range(scheme->tile_blocks, scheme->tile_parts, sink.slot);
    const Range output_blocks =
        part_range(run->layout.output_blocks, scheme->outputs.parts, index / scheme->tile_parts);
    if (is_first_task(scheme, scheme->tile_parts * scheme->outputs.parts, index, worker)) {
        Fetch fetch;
        fetch_clear(&fetch);
        if (!scheme->shared_inputs)
            fetch_inputs(run, tiles_at(run, tile_blocks.first), &fetch);
        if (!scheme->whole_filters && !scheme->constant_weights)
            fetch_patch(run, patch_at(scheme, 0, output_blocks.first), &fetch);
        fetch_now(&fetch);
    }
    for (int64_t t = tile_blocks.first; t < tile_blocks.end; t++) {
        const Work work = work_at(run, worker, t);
        if (!scheme->shared_inputs)
            transform_inputs(run, &work, 1, 0);
        if (all_marked(run->operands->marks, work.tiles))
            continue;
        for (int64_t o = output_blocks.first; o < output_blocks.end; o++)
            make_outputs(run, &work, o, o == output_blocks.end - 1, &sink);
    }
}

bool run_convolution(const Scheme *scheme, const Operands *operands) {
    Run run = {scheme, operands, layout_of(scheme, operands->input.prologue || !operands->output.view),
               operands->packed};
    run.scratch = scratch_borrow(scheme->threads, (size_t)run.layout.worker * sizeof(real),
                                 operands->workspace + run.layout.shared);
    if (scheme->whole_filters && !scheme->constant_weights) {
        run.whole_filters = operands->workspace + run.layout.shared_filters;
        parallel_for(scheme->threads, filter_tasks(scheme), prepare_filters_task, &run);
    }
    if (scheme->shared_inputs)
        parallel_for(scheme->threads, scheme->tile_blocks * scheme->outputs.parts, shared_inputs_task, &run);
    parallel_for(scheme->threads, scheme->tile_parts * scheme->outputs.parts, convolve_task, &run);
    scratch_return(run.scratch);
    return !atomic_load(&run.spoilt);
}
