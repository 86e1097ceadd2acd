// Images are transformed in strips of tiles along the width, so that neighbours share the passes along the other axes.
#include "backends/cpu/kernels/winograd/tiles.h"

// A run aims at the first size. One vector of one tile always fits in the second.
enum { RUN_VECTORS = 12288 / VEC_BYTES, SCRATCH_VECTORS = RUN_VECTORS + MAX_TILE_POINTS + MAX_POINTS * MAX_POINTS };

typedef struct {
    int64_t tiles;
    int64_t pixel;                  // of the first tile's first value, which may be padding
    int64_t first[AXES], end[AXES]; // the values that lie in the image, counted from there
} Strip;

// Where a strip's first value lies, and the elements from there to its neighbours.
typedef struct {
    real *data;
    int64_t strides[AXES];
} Place;

static int64_t columns_of(const struct GridAxis *axis, int64_t tiles) { return (tiles - 1) * axis->step + axis->span; }

Grid grid_of(GridKind kind, const Axis *axes, int64_t channels) {
    Grid grid = {.channels = channels};
    int64_t pixels = 1;
    for (int i = AXES - 1; i >= 0; i--) {
        const Axis *axis = &axes[i];
        const int points = axis_points(axis);
        grid.axes[i] = (struct GridAxis){
            .transform = kind == GRID_INPUT    ? window_transform(points)
                         : kind == GRID_OUTPUT ? combination_transform(points, axis->tile)
                                               : evaluation_transform(points, axis->tile),
            .points = points,
            .span = kind == GRID_INPUT ? points : axis->tile,
            .step = axis->tile,
            .extent = kind == GRID_INPUT ? axis->in : axis->out,
            .pad = kind == GRID_INPUT ? axis->pad : 0,
            .dilation = axis->dilation,
            .phase_tiles = axis_tiles(axis) / axis->dilation,
            .pitch = pixels * axis->dilation,
        };
        pixels *= grid.axes[i].extent;
    }
    const struct GridAxis *depth = &grid.axes[DEPTH], *height = &grid.axes[HEIGHT], *width = &grid.axes[WIDTH];
    const int64_t column = height->points + (depth->points > 1 ? depth->points * height->span : 0);
    const int64_t room = RUN_VECTORS / column, vectors = divide_up(channels, LANES);
    const int64_t wanted = MIN(vectors, 256 / VEC_BYTES);
    grid.run_tiles = MAX(1, MIN(width->phase_tiles, (room / wanted - width->span) / width->step + 1));
    grid.run_channels = MAX(1, room / columns_of(width, grid.run_tiles)) * LANES;
    return grid;
}

static Strip strip_at(const Grid *grid, int64_t tile, int64_t most) {
    Strip strip = {0};
    int64_t pixels = 1;
    for (int i = AXES - 1; i >= 0; i--) {
        const struct GridAxis *axis = &grid->axes[i];
        const int64_t index = tile % axis->phase_tiles, dilation = axis->dilation;
        int64_t start = index * axis->step * dilation - axis->pad, before = -start, inside = axis->extent - start;
        tile /= axis->phase_tiles;
        if (dilation > 1) {
            start += tile % dilation;
            tile /= dilation;
            before = divide_up(-start, dilation);
            inside = divide_up(axis->extent - start, dilation);
        }
        if (i == WIDTH)
            strip.tiles = MIN(most, axis->phase_tiles - index);
        const int64_t count = columns_of(axis, i == WIDTH ? strip.tiles : 1);
        strip.first[i] = MIN(count, MAX(0, before));
        strip.end[i] = MAX(strip.first[i], MIN(count, inside));
        strip.pixel += start * pixels;
        pixels *= axis->extent;
    }
    strip.pixel += tile * pixels;
    return strip;
}

static Place place_in_view(const Grid *grid, const real *view, const Strip *strip, int64_t channel) {
    Place place = {(real *)view + strip->pixel * grid->channels + channel};
    for (int i = 0; i < AXES; i++)
        place.strides[i] = grid->axes[i].pitch * grid->channels;
    return place;
}

// Calls `visit` on the part of a strip that lies in the image, in as few tiles as the layouts allow.
static void visit_rows(const Grid *grid, const Strip *strip, Place place, Tile tile, const FusionRun *run,
                       void (*visit)(const FusionRun *, const Tile *)) {
    const int64_t *first = strip->first, *end = strip->end, columns = end[WIDTH] - first[WIDTH];
    const int64_t step = grid->axes[WIDTH].pitch, pitch = grid->axes[HEIGHT].pitch;
    const bool joined = columns * step == pitch && columns * place.strides[WIDTH] == place.strides[HEIGHT];
    const int64_t together = joined ? end[HEIGHT] - first[HEIGHT] : 1;
    tile.stride = place.strides[WIDTH];
    tile.rows = together * columns;
    tile.row_step = step;
    for (int64_t d = first[DEPTH]; d < end[DEPTH] && columns; d++)
        for (int64_t h = first[HEIGHT]; h < end[HEIGHT]; h += together) {
            tile.data = place.data + d * place.strides[DEPTH] + h * place.strides[HEIGHT] + first[WIDTH] * tile.stride;
            tile.row = strip->pixel + d * grid->axes[DEPTH].pitch + h * pitch + first[WIDTH] * step;
            visit(run, &tile);
        }
}

static Place stage(const Grid *grid, const Source *source, const Strip *strip, Block block) {
    const int64_t pixel = round_up(block.channels, LANES), row = (strip->end[WIDTH] - strip->first[WIDTH]) * pixel;
    const Place place = {source->staging - strip->first[WIDTH] * pixel, {grid->axes[HEIGHT].span * row, row, pixel}};
    const Tile tile = {.channel = block.channel, .channels = block.channels};
    visit_rows(grid, strip, place, tile, source->prologue, fusion_tile);
    return place;
}

static void clear_columns(real *rows, int count, int64_t row_stride, int64_t elements) {
    for (int64_t i = 0; i < elements; i += LANES)
        for (int row = 0; row < count; row++)
            vec_store(rows + row * row_stride + i, (vec){0});
}

static void run_to_points(const Grid *grid, const Strip *strip, Place place, int64_t channels, Points points) {
    const struct GridAxis *depth = &grid->axes[DEPTH], *height = &grid->axes[HEIGHT], *width = &grid->axes[WIDTH];
    const int64_t *first = strip->first, *end = strip->end, columns = end[WIDTH] - first[WIDTH];
    const int64_t pixel = round_up(channels, LANES), row = columns_of(width, strip->tiles) * pixel;
    vec scratch[SCRATCH_VECTORS];
    real *rows = (real *)scratch, *planes = rows + height->points * row;
    clear_columns(rows, height->points, row, first[WIDTH] * pixel);
    clear_columns(rows + end[WIDTH] * pixel, height->points, row, row - end[WIDTH] * pixel);
    place.data += first[WIDTH] * place.strides[WIDTH];

    unsigned rows_inside = bit_range(first[HEIGHT], end[HEIGHT]);
    if (depth->points > 1) {
        depth->transform(&(Lines){place.data + first[HEIGHT] * place.strides[HEIGHT], planes + first[HEIGHT] * row,
                                  place.strides[DEPTH], height->span * row,
                                  (Loop){end[HEIGHT] - first[HEIGHT], place.strides[HEIGHT], row},
                                  (Loop){columns, place.strides[WIDTH], pixel}, channels,
                                  bit_range(first[DEPTH], end[DEPTH]), bit_range(0, depth->points)});
        place = (Place){planes, {height->span * row, row, pixel}};
    } else if (first[DEPTH] == end[DEPTH]) {
        rows_inside = 0;
    }
    const int64_t line = width->points * points.point_stride;
    for (int64_t d = 0; d < depth->points; d++) {
        height->transform(&(Lines){place.data + d * place.strides[DEPTH], rows + first[WIDTH] * pixel,
                                   place.strides[HEIGHT], row, (Loop){1}, (Loop){columns, place.strides[WIDTH], pixel},
                                   channels, rows_inside, bit_range(0, height->points)});
        width->transform(&(Lines){rows, points.data + d * height->points * line, pixel, points.point_stride,
                                  (Loop){height->points, row, line},
                                  (Loop){strip->tiles, width->step * pixel, points.row_stride}, pixel,
                                  bit_range(0, width->span), bit_range(0, width->points)});
    }
}

static void run_to_image(const Grid *grid, const Strip *strip, Points points, int64_t channels, Place place,
                         Finish *finish) {
    const struct GridAxis *depth = &grid->axes[DEPTH], *height = &grid->axes[HEIGHT], *width = &grid->axes[WIDTH];
    const int64_t *end = strip->end, pixel = round_up(channels, LANES), row = columns_of(width, strip->tiles) * pixel;
    const int64_t line = width->points * points.point_stride;
    if (!end[DEPTH])
        return;
    vec scratch[SCRATCH_VECTORS];
    real *rows = (real *)scratch, *planes = rows + height->points * row;
    const bool flat = depth->points == 1;
    const Place next = flat ? place : (Place){planes, {height->span * row, row, pixel}};
    for (int64_t d = 0; d < depth->points; d++) {
        width->transform(&(Lines){points.data + d * height->points * line, rows, points.point_stride, pixel,
                                  (Loop){height->points, line, row},
                                  (Loop){strip->tiles, points.row_stride, width->step * pixel}, pixel,
                                  bit_range(0, width->points), bit_range(0, width->span)});
        height->transform(&(Lines){rows, next.data + d * next.strides[DEPTH], row, next.strides[HEIGHT], (Loop){1},
                                   (Loop){end[WIDTH], pixel, next.strides[WIDTH]}, channels,
                                   bit_range(0, height->points), bit_range(0, end[HEIGHT]), flat ? finish : NULL});
    }
    if (!flat)
        depth->transform(&(Lines){planes, place.data, next.strides[DEPTH], place.strides[DEPTH],
                                  (Loop){end[HEIGHT], row, place.strides[HEIGHT]},
                                  (Loop){end[WIDTH], pixel, place.strides[WIDTH]}, channels,
                                  bit_range(0, depth->points), bit_range(0, end[DEPTH]), finish});
}

// The tiles of `strip` from `skipped` on, as many as make a run.
static Strip run_of(const Grid *grid, Strip strip, int64_t skipped) {
    const struct GridAxis *width = &grid->axes[WIDTH];
    strip.tiles = MIN(grid->run_tiles, strip.tiles - skipped);
    const int64_t shift = skipped * width->step, count = columns_of(width, strip.tiles);
    strip.pixel += shift * width->pitch;
    strip.first[WIDTH] = MIN(count, MAX(0, strip.first[WIDTH] - shift));
    strip.end[WIDTH] = MAX(strip.first[WIDTH], MIN(count, strip.end[WIDTH] - shift));
    return strip;
}

void image_to_points(const Grid *grid, const Source *source, Block block, Points points) {
    for (int64_t done = 0; done < block.tiles;) {
        const Strip strip = strip_at(grid, block.tile + done, block.tiles - done);
        for (int64_t skipped = 0; skipped < strip.tiles; skipped += grid->run_tiles) {
            const Strip run = run_of(grid, strip, skipped);
            Place place = source->prologue ? stage(grid, source, &run, block)
                                           : place_in_view(grid, source->view, &run, block.channel);
            Points to = points;
            to.data += (done + skipped) * points.row_stride;
            for (int64_t left = block.channels; left > 0; left -= grid->run_channels) {
                run_to_points(grid, &run, place, MIN(left, grid->run_channels), to);
                place.data += grid->run_channels;
                to.data += grid->run_channels;
            }
        }
        done += strip.tiles;
    }
}

bool points_to_image(const Grid *grid, Points points, Block block, const Sink *sink) {
    Finish finish = {.view = sink->view};
    if (sink->epilogue)
        finish.simple = sink->epilogue->simple;
    for (int64_t done = 0; done < block.tiles;) {
        const Strip strip = strip_at(grid, block.tile + done, block.tiles - done);
        for (int64_t skipped = 0; skipped < strip.tiles; skipped += grid->run_tiles) {
            const Strip run = run_of(grid, strip, skipped);
            for (int64_t channel = 0; channel < block.channels; channel += grid->run_channels) {
                Points from = points;
                from.data += (done + skipped) * points.row_stride + channel;
                finish.channel = block.channel + channel;
                run_to_image(grid, &run, from, MIN(block.channels - channel, grid->run_channels),
                             place_in_view(grid, sink->view, &run, finish.channel), &finish);
            }
        }
        if (sink->epilogue && (!sink->simple || sink->epilogue->has_rest))
            visit_rows(grid, &strip, place_in_view(grid, sink->view, &strip, block.channel),
                       (Tile){.channel = block.channel, .channels = block.channels, .slot = sink->slot}, sink->epilogue,
                       sink->simple ? fusion_rest : fusion_tile);
        done += strip.tiles;
    }
    return finish_is_finite(&finish);
}
