// The convolution and its data gradient. A task takes each of its blocks of tiles all the way, in cache.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/winograd/scheme.h"

enum { STAGED_VECTORS = 512 };

// Sizes and offsets in elements. Inputs, filters and products are each a run of blocks, and a block has a matrix
// for each point. Those of the filters are packed for the product.
typedef struct {
    Grid input_grid, output_grid;
    int64_t points, taps, tiles, input_blocks, output_blocks;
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
} Run;

static Layout layout_of(const Scheme *scheme, bool has_prologue) {
    Layout layout = {
        .input_grid = grid_of(GRID_INPUT, scheme->axes, scheme->inputs.count),
        .output_grid = grid_of(GRID_OUTPUT, scheme->axes, scheme->outputs.count),
        .points = scheme_points(scheme),
        .taps = scheme_taps(scheme),
        .tiles = scheme_tiles(scheme),
        .input_blocks = channel_blocks(&scheme->inputs),
        .output_blocks = channel_blocks(&scheme->outputs),
    };
    const int64_t rows = divide_up(layout.tiles, scheme->tile_blocks), points = layout.points;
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
    layout.staging = reserve_elements(&layout.worker, has_prologue ? staging_count(&layout.input_grid) : 0);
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

// Only a data gradient finds its columns adjacent in the weights.
static Filters filters_in_place(const Scheme *scheme, const real *weights, Patch patch, int64_t *column_stride) {
    const int64_t taps = scheme_taps(scheme), inputs = scheme->inputs.count, outputs = scheme->outputs.count;
    *column_stride = scheme->kind == JOB_CONV ? taps * inputs : 1;
    if (scheme->kind == JOB_CONV)
        return (Filters){(real *)weights + patch.column * taps * inputs + patch.row, patch.rows, patch.columns, 1,
                         inputs};
    return (Filters){(real *)weights + ((patch.row + 1) * taps - 1) * outputs + patch.column, patch.rows, patch.columns,
                     taps * outputs, -outputs};
}

static Filters copy_filters(const Scheme *scheme, const real *weights, Patch patch, real *to) {
    int64_t column_stride;
    const Filters from = filters_in_place(scheme, weights, patch, &column_stride);
    const int64_t width = round_up(patch.columns, LANES);
    for (int64_t tap = 0, taps = scheme_taps(scheme); tap < taps; tap++)
        gemm_pack_panel(to + tap * patch.rows * width, from.data + tap * from.tap_stride, patch.rows, patch.columns,
                        from.row_stride, column_stride);
    return (Filters){to, patch.rows, width, width, patch.rows * width};
}

static void transform_patch(const Scheme *scheme, const real *weights, Patch patch, Points to) {
    if (scheme->kind == JOB_CONV_DATA_GRAD) {
        int64_t column_stride;
        filters_to_points(scheme->axes, filters_in_place(scheme, weights, patch, &column_stride), to);
        return;
    }
    vec staged[STAGED_VECTORS];
    const int64_t rows = MIN(LANES, STAGED_VECTORS / scheme_taps(scheme));
    for (int64_t column = 0; column < patch.columns; column += LANES)
        for (int64_t row = 0; row < patch.rows; row += rows) {
            const Patch square = {patch.row + row, MIN(rows, patch.rows - row), patch.column + column,
                                  MIN(LANES, patch.columns - column)};
            filters_to_points(scheme->axes, copy_filters(scheme, weights, square, (real *)staged),
                              (Points){to.data + row * to.row_stride + column, to.row_stride, to.point_stride});
        }
}

// Transforms the rows `some` of a block, from its packed taps if there are any.
static void transform_block(const Scheme *scheme, const real *weights, const real *packed, Patch block, Range some,
                            Points to) {
    const int64_t padded = round_up(block.columns, LANES), width = gemm_panel_width(padded);
    for (int64_t column = 0; column < block.columns; column += width) {
        const Patch patch = {block.row + some.first, some.end - some.first, block.column + column,
                             MIN(width, block.columns - column)};
        const int64_t row = round_up(patch.columns, LANES);
        const Points panel = {to.data + column * block.rows + some.first * row, row, to.point_stride};
        if (packed)
            filters_to_points(scheme->axes,
                              (Filters){(real *)packed + column, block.rows, row, padded, block.rows * padded}, panel);
        else
            transform_patch(scheme, weights, patch, panel);
    }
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
    const int64_t first = index % each * LANES;
    transform_block(scheme, run->operands->weights, NULL, patch_at(scheme, 0, output_block),
                    (Range){first, MIN(first + LANES, scheme->inputs.count)},
                    (Points){to + output_block * layout->points * layout->filter_point, 0, layout->filter_point});
}

void pack_filters(const Scheme *scheme, const real *weights, real *packed) {
    Run run = {scheme, &(Operands){.weights = (real *)weights}, layout_of(scheme, false), packed};
    parallel_for(scheme->threads, filter_tasks(scheme), prepare_filters_task, &run);
}

// ---- Tiles ----

static real *scratch_of(const Run *run, int worker) {
    return run->operands->workspace + run->layout.shared + worker * run->layout.worker;
}

static Points inputs_of(const Run *run, int worker, int64_t tile_block, int64_t input_block) {
    const Layout *layout = &run->layout;
    const int64_t size = layout->points * layout->input_point;
    real *first = run->scheme->shared_inputs
                      ? run->operands->workspace + layout->shared_inputs + tile_block * layout->input_blocks * size
                      : scratch_of(run, worker) + layout->inputs;
    return (Points){first + input_block * size, round_up(run->scheme->inputs.block, LANES), layout->input_point};
}

// Transforms one of `shares` parts of a block of tiles.
static void transform_inputs(const Run *run, int worker, int64_t tile_block, int64_t shares, int64_t share) {
    const Layout *layout = &run->layout;
    const Range all = part_range(layout->tiles, run->scheme->tile_blocks, tile_block);
    const Range some = part_range(all.end - all.first, shares, share);
    Source source = run->operands->input;
    source.staging = scratch_of(run, worker) + layout->staging;
    for (int64_t i = 0; i < layout->input_blocks; i++) {
        Points to = inputs_of(run, worker, tile_block, i);
        to.data += some.first * to.row_stride;
        const Range tiles = {all.first + some.first, all.first + some.end};
        image_to_points(&layout->input_grid, &source, block_at(tiles, &run->scheme->inputs, i), to);
    }
}

static void shared_inputs_task(void *context, int64_t index, int worker) {
    const Run *run = context;
    const int64_t shares = run->scheme->outputs.parts;
    transform_inputs(run, worker, index / shares, shares, index % shares);
}

static void multiply(const Run *run, int worker, int64_t tile_block, Block block, int64_t output_block,
                     Points products) {
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    for (int64_t i = 0; i < layout->input_blocks; i++) {
        const Patch patch = patch_at(scheme, i, output_block);
        const Points inputs = inputs_of(run, worker, tile_block, i);
        Gemm gemm = {.rows = block.tiles,
                     .columns = round_up(block.channels, LANES),
                     .depth = patch.rows,
                     .a = inputs.data,
                     .a_rows = {inputs.row_stride},
                     .a_depth = {1},
                     .c = products.data,
                     .c_rows = {products.row_stride},
                     .accumulate = i > 0};
        const real *upcoming = NULL;
        int64_t upcoming_step = 0;
        if (scheme->whole_filters) {
            gemm.b = run->whole_filters + output_block * layout->points * layout->filter_point;
            upcoming = gemm.b + layout->filter_point;
            upcoming_step = layout->filter_point;
        } else {
            const real *packed = run->operands->packed;
            real *filters = scratch_of(run, worker) + layout->filters;
            if (packed) {
                packed += (output_block * layout->input_blocks + i) * packed_block(scheme);
                upcoming = packed + packed_block(scheme);
                upcoming_step = divide_up(packed_block(scheme), layout->points);
            }
            transform_block(scheme, run->operands->weights, packed, patch, (Range){0, patch.rows},
                            (Points){filters, 0, layout->filter_point});
            gemm.b = filters;
        }
        gemm.upcoming_bytes = upcoming_step * (int64_t)sizeof(real);
        for (int64_t point = 0; point < layout->points; point++) {
            gemm.upcoming = upcoming ? upcoming + point * upcoming_step : NULL;
            gemm_packed(&gemm);
            gemm.a += inputs.point_stride;
            gemm.b += layout->filter_point;
            gemm.c += products.point_stride;
        }
    }
}

static void convolve_task(void *context, int64_t index, int worker) {
    Run *run = context;
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    Sink sink = run->operands->output;
    sink.slot = index % scheme->tile_parts;
    const Range tile_blocks = part_range(scheme->tile_blocks, scheme->tile_parts, sink.slot);
    const Range output_blocks = part_range(layout->output_blocks, scheme->outputs.parts, index / scheme->tile_parts);
    const Points products = {scratch_of(run, worker) + layout->products, scheme->outputs.block, layout->product_point};
    for (int64_t t = tile_blocks.first; t < tile_blocks.end; t++) {
        if (!scheme->shared_inputs)
            transform_inputs(run, worker, t, 1, 0);
        for (int64_t o = output_blocks.first; o < output_blocks.end; o++) {
            const Block block = block_at(part_range(layout->tiles, scheme->tile_blocks, t), &scheme->outputs, o);
            multiply(run, worker, t, block, o, products);
            if (!points_to_image(&layout->output_grid, products, block, &sink))
                atomic_store(&run->spoilt, true);
        }
    }
}

bool run_convolution(const Scheme *scheme, const Operands *operands) {
    Run run = {scheme, operands, layout_of(scheme, operands->input.prologue), operands->packed};
    if (scheme->whole_filters && !scheme->constant_weights) {
        run.whole_filters = operands->workspace + run.layout.shared_filters;
        parallel_for(scheme->threads, filter_tasks(scheme), prepare_filters_task, &run);
    }
    if (scheme->shared_inputs)
        parallel_for(scheme->threads, scheme->tile_blocks * scheme->outputs.parts, shared_inputs_task, &run);
    parallel_for(scheme->threads, scheme->tile_parts * scheme->outputs.parts, convolve_task, &run);
    return !atomic_load(&run.spoilt);
}
