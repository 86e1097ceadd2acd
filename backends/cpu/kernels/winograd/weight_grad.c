// The weight gradient: at each point, the transformed dy times the transformed x, summed over the tiles.
// Each part of the tiles makes a gradient of its own, and those are added in order.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/winograd/scheme.h"

// Sizes and offsets in elements. A task holds one block of inputs and all its blocks of dy. It holds all its blocks
// of sums if it has several blocks of tiles, and else turns each into filters at once.
typedef struct {
    Grid input_grid, output_grid;
    int64_t points, tiles, filter_count;
    int64_t input_point, output_point, sum_point; // from one point's matrix to the next
    int64_t shared, inputs, outputs, sums, staging, worker;
} Layout;

typedef struct {
    const Scheme *scheme;
    const Operands *operands;
    Layout layout;
    atomic_bool spoilt;
} Run;

static int64_t blocks_in_part(const Channels *channels) { return divide_up(channel_blocks(channels), channels->parts); }

static bool keeps_sums(const Scheme *scheme) { return scheme->tile_blocks > scheme->tile_parts; }

static Layout layout_of(const Scheme *scheme, bool has_prologue) {
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    Layout layout = {
        .input_grid = grid_of(GRID_INPUT, scheme->axes, inputs->count),
        .output_grid = grid_of(GRID_OUTPUT_GRAD, scheme->axes, outputs->count),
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
    reserve_elements(&layout.shared, (scheme->tile_parts - 1) * layout.filter_count);
    layout.inputs = reserve_elements(&layout.worker, points * layout.input_point);
    layout.outputs = reserve_elements(&layout.worker, blocks_in_part(outputs) * points * layout.output_point);
    layout.sums = reserve_elements(&layout.worker, kept * points * layout.sum_point);
    layout.staging = reserve_elements(&layout.worker, has_prologue ? staging : 0);
    return layout;
}

Memory weight_grad_memory(const Scheme *scheme, bool has_prologue) {
    const Layout layout = layout_of(scheme, has_prologue);
    const int64_t tasks = scheme->tile_parts * scheme->inputs.parts * scheme->outputs.parts;
    return (Memory){layout.shared + MIN(scheme->threads, tasks) * layout.worker};
}

static real *gradient_of_part(const Run *run, int64_t part) {
    return part ? run->operands->workspace + (part - 1) * run->layout.filter_count : run->operands->weights;
}

static void multiply(int64_t points, Points outputs, Block rows, Points inputs, Block columns, Points sums, bool add) {
    const int64_t padded = round_up(columns.channels, LANES), width = gemm_panel_width(padded);
    Gemm gemm = {.rows = rows.channels,
                 .depth = rows.tiles,
                 .a_rows = {1},
                 .a_depth = {outputs.row_stride},
                 .b_stride = inputs.row_stride,
                 .c_rows = {sums.row_stride},
                 .accumulate = add};
    const Points *streamed = add ? &sums : &outputs;
    gemm.upcoming_bytes = streamed->point_stride * (int64_t)sizeof(real) / divide_up(padded, width);
    for (int64_t point = 0; point < points; point++) {
        gemm.a = outputs.data + point * outputs.point_stride;
        gemm.upcoming = streamed->data + (point + 1) * streamed->point_stride;
        for (int64_t column = 0; column < padded; column += width) {
            gemm.columns = MIN(width, padded - column);
            gemm.b = inputs.data + point * inputs.point_stride + column;
            gemm.c = sums.data + point * sums.point_stride + column;
            gemm_panel(&gemm);
            gemm.upcoming = (const char *)gemm.upcoming + gemm.upcoming_bytes;
        }
    }
}

static void gradient_task(void *context, int64_t index, int worker) {
    Run *run = context;
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    const Channels *inputs = &scheme->inputs, *outputs = &scheme->outputs;
    const int64_t part = index / (inputs->parts * outputs->parts), taps = scheme_taps(scheme);
    const Range tile_blocks = part_range(scheme->tile_blocks, scheme->tile_parts, part);
    const Range input_blocks = part_range(channel_blocks(inputs), inputs->parts, index % inputs->parts);
    const Range output_blocks =
        part_range(channel_blocks(outputs), outputs->parts, index / inputs->parts % outputs->parts);
    real *scratch = run->operands->workspace + layout->shared + worker * layout->worker;
    Source x = run->operands->input, dy = run->operands->other;
    x.staging = dy.staging = scratch + layout->staging;

    for (int64_t t = tile_blocks.first; t < tile_blocks.end; t++) {
        const Range tiles = part_range(layout->tiles, scheme->tile_blocks, t);
        const Points x_points = {scratch + layout->inputs, inputs->block, layout->input_point};
        Points sums = {scratch + layout->sums, inputs->block, layout->sum_point};
        for (int64_t i = input_blocks.first; i < input_blocks.end; i++) {
            const Block columns = block_at(tiles, inputs, i);
            image_to_points(&layout->input_grid, &x, columns, x_points);
            Points dy_points = {scratch + layout->outputs, outputs->block, layout->output_point};
            for (int64_t o = output_blocks.first; o < output_blocks.end; o++) {
                const Block rows = block_at(tiles, outputs, o);
                if (i == input_blocks.first)
                    image_to_points(&layout->output_grid, &dy, rows, dy_points);
                multiply(layout->points, dy_points, rows, x_points, columns, sums, t > tile_blocks.first);
                const Filters filters = {gradient_of_part(run, part) + rows.channel * taps * inputs->count +
                                             columns.channel,
                                         rows.channels, columns.channels, taps * inputs->count, inputs->count};
                if (t == tile_blocks.end - 1 && !points_to_filters(scheme->axes, sums, filters))
                    atomic_store(&run->spoilt, true);
                dy_points.data += layout->points * layout->output_point;
                sums.data += keeps_sums(scheme) ? layout->points * layout->sum_point : 0;
            }
        }
    }
}

static void add_parts_task(void *context, int64_t index, int worker) {
    (void)worker;
    const Run *run = context;
    const int64_t count = run->layout.filter_count;
    const Range vectors = part_range(divide_up(count, LANES), run->scheme->threads, index);
    for (int64_t i = vectors.first * LANES; i < vectors.end * LANES; i += LANES) {
        const int lanes = (int)MIN(LANES, count - i);
        vec sum = {0};
        for (int64_t part = 0; part < run->scheme->tile_parts; part++)
            sum += vec_load_some(gradient_of_part(run, part) + i, lanes);
        vec_store_some(run->operands->weights + i, sum, lanes);
    }
}

bool run_weight_grad(const Scheme *scheme, const Operands *operands) {
    Run run = {scheme, operands, layout_of(scheme, operands->input.prologue || operands->other.prologue)};
    parallel_for(scheme->threads, scheme->tile_parts * scheme->inputs.parts * scheme->outputs.parts, gradient_task,
                 &run);
    if (scheme->tile_parts > 1)
        parallel_for(scheme->threads, scheme->threads, add_parts_task, &run);
    return !atomic_load(&run.spoilt);
}
