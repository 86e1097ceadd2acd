// A task packs one panel of the filters, and multiplies the windows of its share of the marked tiles by it.
#include "backends/cpu/kernels/gemm.h"
#include "backends/cpu/kernels/winograd/redo.h"

// Offsets in a worker's scratch memory, in elements.
typedef struct {
    int64_t depth, width, panels;
    int64_t panel, window, results, depth_offsets, worker;
} Layout;

typedef struct {
    const Scheme *scheme;
    const Operands *operands;
    Layout layout;
    Grid input_grid, output_grid;
    int64_t unit_tiles, marked, slots;
    atomic_bool spoilt;
} Run;

static Layout layout_of(const Scheme *scheme) {
    Layout layout = {scheme_taps(scheme) * scheme->inputs.count, gemm_panel_width(scheme->outputs.count)};
    layout.panels = divide_up(scheme->outputs.count, layout.width);
    layout.panel = reserve_elements(&layout.worker, layout.depth * layout.width);
    layout.window = reserve_elements(&layout.worker, scheme_points(scheme) * round_up(scheme->inputs.count, LANES));
    layout.results = reserve_elements(&layout.worker, scheme_points(scheme) * layout.width);
    layout.depth_offsets = reserve_elements(&layout.worker, layout.depth * (int64_t)(sizeof(int64_t) / sizeof(real)));
    return layout;
}

int64_t redo_tiles_workspace(const Scheme *scheme) {
    const Layout layout = layout_of(scheme);
    return MIN(scheme->threads, scheme->tile_parts * layout.panels) * layout.worker;
}

// A data gradient's filters are turned round.
static void pack_panel(const Run *run, Block block, real *panel) {
    const Scheme *scheme = run->scheme;
    const int64_t taps = scheme_taps(scheme), inputs = scheme->inputs.count, outputs = scheme->outputs.count;
    const Weights weights = run->operands->weights;
    if (!weights.data) {
        panel_from_packed(scheme, run->operands->packed, block, panel);
        return;
    }
    if (scheme->kind == JOB_CONV) {
        pack_weight_panel(panel, weights_from(weights, block.channel * taps * inputs), taps * inputs, block.channels, 1,
                          taps * inputs);
        return;
    }
    for (int64_t tap = 0; tap < taps; tap++)
        pack_weight_panel(panel + tap * inputs * round_up(block.channels, LANES),
                          weights_from(weights, (taps - 1 - tap) * outputs + block.channel), inputs, block.channels,
                          taps * outputs, 1);
}

static bool redo_tile(const Run *run, int64_t tile, Block block, const Gemm *gemm, const Sink *sink) {
    tile_to_box(&run->input_grid, &run->operands->input, tile, (real *)gemm->a);
    gemm_panel(gemm);
    block.tiles = (Range){tile, tile + 1};
    return box_to_tile(&run->output_grid, gemm->c, block, sink);
}

static void redo_task(void *context, int64_t index, int worker) {
    Run *run = context;
    const Scheme *scheme = run->scheme;
    const Layout *layout = &run->layout;
    const Axis *axes = scheme->axes;
    real *scratch = run->operands->workspace + worker * layout->worker;
    Sink sink = run->operands->output;
    sink.slot = index % run->slots;
    const Block block = block_at((Range){0}, &(Channels){scheme->outputs.count, layout->width}, index / run->slots);
    const int64_t inputs = scheme->inputs.count, pixel = round_up(inputs, LANES);
    int64_t windows[MAX_TILE_POINTS], results[MAX_TILE_POINTS], *depth = (int64_t *)(scratch + layout->depth_offsets);
    const Gemm gemm = {.rows = (int64_t)axes[DEPTH].tile * axes[HEIGHT].tile * axes[WIDTH].tile,
                       .columns = block.channels,
                       .depth = layout->depth,
                       .a = scratch + layout->window,
                       .a_rows = windows,
                       .a_depth = depth,
                       .dense_turns = inputs % GEMM_UNROLL == 0,
                       .b = scratch + layout->panel,
                       .b_stride = round_up(block.channels, LANES),
                       .c = scratch + layout->results,
                       .c_rows = results};
    for (int64_t row = 0; row < gemm.rows; row++) {
        windows[row] = result_in_box(axes, row) * pixel;
        results[row] = result_in_box(axes, row) * gemm.b_stride;
    }
    for (int64_t tap = 0; tap < scheme_taps(scheme); tap++)
        for (int64_t first = tap_in_box(axes, tap) * pixel, i = 0; i < inputs; i++)
            *depth++ = first + i;
    pack_panel(run, block, scratch + layout->panel);

    const Range share = part_range(run->marked, run->slots, sink.slot);
    const int64_t marks = tile_unit(scheme);
    for (int64_t unit = 0, seen = 0; seen < share.end; unit++) {
        if (!any_mark(run->operands->marks + unit * marks, marks) || seen++ < share.first)
            continue;
        for (int64_t tile = unit * run->unit_tiles; tile < (unit + 1) * run->unit_tiles; tile++)
            if (!redo_tile(run, tile, block, &gemm, &sink))
                atomic_store(&run->spoilt, true);
    }
}

bool redo_tiles(const Scheme *scheme, const Operands *operands) {
    const int64_t tiles = scheme_tiles(scheme), unit = tile_unit(scheme);
    int64_t marked = 0;
    for (int64_t tile = 0; tile < tiles; tile += unit)
        marked += any_mark(operands->marks + tile, unit);
    if (!marked)
        return true;
    // Tiles that spread overlap, so their whole image is done again, as the correlation that the gradient also is.
    Scheme plain = *scheme;
    for (int i = 0; scheme->spreads && i < AXES; i++)
        plain.axes[i] = turned_round(scheme->axes[i]);
    Run run = {scheme,
               operands,
               layout_of(scheme),
               grid_of(WINDOW, plain.axes, scheme->inputs.count),
               grid_of(COMBINATION, plain.axes, scheme->outputs.count),
               tile_unit(&plain),
               marked,
               MIN(marked, MIN(scheme->tile_parts, scheme->threads))};
    const int64_t tasks = run.slots * run.layout.panels;
    parallel_for((int)MIN(scheme->threads, tasks), tasks, redo_task, &run);
    return !atomic_load(&run.spoilt);
}
