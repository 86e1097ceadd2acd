#include "backends/cpu/kernels/winograd/images.h"

#include "backends/cpu/kernels/winograd/finish.h"
#include "backends/cpu/kernels/winograd/guards.h"

enum { STAGED_BYTES = 96 << 10 };

Grid grid_of(Matrix matrix, const Axis *axes, int64_t channels) {
    Grid grid = {.channels = channels};
    int points[AXES], spans[AXES];
    int64_t pixels = 1;
    for (int i = AXES - 1; i >= 0; i--) {
        const Axis *axis = &axes[i];
        points[i] = axis_points(axis);
        spans[i] = has_terms(matrix) ? axis->tile : points[i];
        grid.axes[i] = (struct GridAxis){
            .span = spans[i],
            .step = axis->tile,
            .extent = has_terms(matrix) ? axis->out : axis->in,
            .pad = has_terms(matrix) ? 0 : axis->pad,
            .dilation = axis->dilation,
            .phase_tiles = phase_tiles(axis),
            .pitch = pixels * axis->dilation,
            .results = {.span = has_terms(matrix) ? points[i] : axis->tile,
                        .offset = has_terms(matrix) ? 1 - axis->taps + axis->trail : axis->lead,
                        .length = axis->taps - axis->lead - axis->trail,
                        .extent = has_terms(matrix) ? axis->in : axis->out},
        };
        pixels *= grid.axes[i].extent;
    }
    grid.transform = transform_of(matrix, points, spans);
    const int64_t tile_bytes = channels * (int64_t)sizeof(real) * spans[DEPTH] * spans[HEIGHT] * axes[WIDTH].tile;
    grid.staged_tiles = MIN(grid.axes[WIDTH].phase_tiles, MAX(2, STAGED_BYTES / tile_bytes));
    return grid;
}

void order_tiles(const Axis *axes, Range tiles, bool may_skip, TileOrder *order) {
    enum { SHORT_WIDTH, WHOLE, SHORT_HEIGHT, SHORT_BOTH, KINDS };
    const bool skips_row = may_skip && skips_infinity(&axes[HEIGHT]),
               skips_column = may_skip && skips_infinity(&axes[WIDTH]);
    const int64_t rows = phase_tiles(&axes[HEIGHT]), columns = phase_tiles(&axes[WIDTH]);
    const int64_t count = tiles.end - tiles.first;
    int64_t column = tiles.first % columns, phase = tiles.first / columns % axes[WIDTH].dilation;
    int64_t row = tiles.first / axis_tiles(&axes[WIDTH]) % rows, starts[KINDS + 1] = {0};
    for (int64_t i = 0; i < count; i++) {
        const bool short_height = skips_row && row == rows - 1, short_width = skips_column && column == columns - 1;
        order->rows[i] = short_height ? (short_width ? SHORT_BOTH : SHORT_HEIGHT) : short_width ? SHORT_WIDTH : WHOLE;
        starts[order->rows[i] + 1]++;
        column = column + 1 < columns ? column + 1 : 0;
        if (!column && ++phase == axes[WIDTH].dilation) {
            phase = 0;
            row = row + 1 < rows ? row + 1 : 0;
        }
    }
    for (int kind = 0; kind < KINDS; kind++)
        starts[kind + 1] += starts[kind];
    order->needed[false][false] = (Range){0, count};
    order->needed[false][true] = (Range){starts[WHOLE], starts[SHORT_BOTH]};
    order->needed[true][false] = (Range){0, starts[SHORT_HEIGHT]};
    order->needed[true][true] = (Range){starts[WHOLE], starts[SHORT_HEIGHT]};
    for (int64_t i = 0; i < count; i++)
        order->rows[i] = (uint8_t)starts[order->rows[i]]++;
}

typedef void (*Visit)(void *context, const Tile *tile);

// Calls `visit` on the part of a strip that lies in the image, in as few pieces as the layouts allow.
static void visit_rows(const Grid *grid, const Strip *strip, Place place, Tile tile, Visit visit, const void *context) {
    const int64_t *first = strip->first, *end = strip->end, columns = end[WIDTH] - first[WIDTH];
    const int64_t step = grid->axes[WIDTH].pitch, pitch = grid->axes[HEIGHT].pitch;
    const bool joined = columns * step == pitch && columns * place.strides[WIDTH] == place.strides[HEIGHT];
    const int64_t together = joined ? end[HEIGHT] - first[HEIGHT] : 1;
    tile.stride = place.strides[WIDTH];
    tile.rows = together * columns;
    tile.row_step = step;
    for (int64_t d = first[DEPTH]; d < end[DEPTH] && columns; d++)
        for (int64_t h = first[HEIGHT]; h < end[HEIGHT]; h += together) {
            tile.data = (real *)value_at(&place, d * place.strides[DEPTH] + h * place.strides[HEIGHT] +
                                                     first[WIDTH] * tile.stride);
            tile.row = strip->pixel + d * grid->axes[DEPTH].pitch + h * pitch + first[WIDTH] * step;
            visit((void *)context, &tile);
        }
}

static void run_offer(void *run, const Tile *tile) { fusion_tile(run, tile); }
static void run_rest(void *run, const Tile *tile) { fusion_rest(run, tile); }

static Place place_in_staging(const Grid *grid, real *staging, const Strip *strip, Block block) {
    const int64_t pixel = round_up(block.channels, LANES), row = (strip->end[WIDTH] - strip->first[WIDTH]) * pixel;
    return (Place){staging - strip->first[WIDTH] * pixel, {grid->axes[HEIGHT].span * row, row, pixel}};
}

static Place stage(const Grid *grid, const Source *source, const Strip *strip, Block block) {
    const Place place = place_in_staging(grid, source->staging, strip, block);
    const Tile tile = {.channel = block.channel, .channels = block.channels};
    visit_rows(grid, strip, place, tile, run_offer, source->prologue);
    return place;
}

// Either way, by the grid's matrix. Neighbours go together where they are alike and have adjacent rows.
static void transform_strip(const Grid *grid, const Strip *strip, Place image, Points points, const uint8_t *rows,
                            int64_t channels, Finish *finish, vec *peaks) {
    const struct GridAxis *width = &grid->axes[WIDTH];
    Tiles tiles = {.channels = channels,
                   .inside = {bit_range(strip->first[DEPTH], strip->end[DEPTH]),
                              bit_range(strip->first[HEIGHT], strip->end[HEIGHT])},
                   .finish = finish};
    image.next = width->step * image.strides[WIDTH];
    for (int64_t i = 0; i < strip->tiles; i += tiles.count, image.data = value_at(&image, tiles.count * image.next)) {
        const int64_t first = strip->first[WIDTH] - i * width->step, end = strip->end[WIDTH] - i * width->step;
        tiles.inside[WIDTH] = bit_range(MAX(first, 0), MIN(end, width->span));
        tiles.count = 1;
        while (first <= 0 && i + tiles.count < strip->tiles && columns_of(width, tiles.count + 1) <= end &&
               rows[i + tiles.count] == rows[i] + tiles.count)
            tiles.count++;
        *(finish ? &tiles.to : &tiles.from) = image;
        *(finish ? &tiles.from : &tiles.to) = place_of_points(&grid->transform, points, rows[i]);
        tiles.peaks = peaks ? peaks + i : NULL;
        transform_tiles(&grid->transform, &tiles);
    }
}

void image_to_points(const Grid *grid, const Source *source, Block block, const uint8_t *rows, PointBlocks points,
                     vec *peaks, Mark *marks) {
    const void *view = source->prologue ? source->halves : source->view;
    memset(peaks, 0, (size_t)(block.tiles.end - block.tiles.first) * sizeof *peaks);
    for (int64_t tile = block.tiles.first; tile < block.tiles.end;) {
        const int64_t left = block.tiles.end - tile;
        const Strip strip = strip_at(grid, tile, view ? left : MIN(left, grid->staged_tiles));
        const Place place = view ? place_in_view(grid, view, source->halves, &strip, block.channel)
                                 : stage(grid, source, &strip, block);
        Place from = place;
        Points to = points.first;
        for (int64_t rest = block.channels; rest > 0; rest -= points.channels) {
            transform_strip(grid, &strip, from, to, rows, MIN(points.channels, rest), NULL, peaks);
            from.data = value_at(&from, points.channels);
            to.data += points.stride;
        }
        for (int64_t i = 0; marks && i < strip.tiles; i++)
            if (!is_even(grid, &strip, i, place, peaks[i]))
                set_mark(marks + tile + i);
        peaks += strip.tiles;
        tile += strip.tiles;
        rows += strip.tiles;
    }
}

static bool spread_to_images(const Grid *grid, Points points, const uint8_t *rows, Block block, const Sink *sink,
                             const Mark *marks) {
    int64_t tiles = 1, pixels = 1;
    for (int i = 0; i < AXES; i++) {
        tiles *= grid->axes[i].phase_tiles;
        pixels *= grid->axes[i].extent;
    }
    Finish finish = {&(Simple){.residual = sink->view}, sink->view, block.channel};
    for (int64_t image = block.tiles.first / tiles; image < block.tiles.end / tiles; image++) {
        if (any_mark(marks + image * tiles, tiles)) {
            rows += tiles;
            continue;
        }
        const Tile whole = {sink->view + image * pixels * grid->channels + block.channel,
                            grid->channels,
                            image * pixels,
                            pixels,
                            .channel = block.channel,
                            .channels = block.channels,
                            .slot = sink->slot};
        clear_pixels(whole.data, whole.stride, whole.rows, whole.channels);
        for (int64_t tile = image * tiles; tile < (image + 1) * tiles; tile += grid->axes[WIDTH].phase_tiles) {
            const Strip strip = strip_at(grid, tile, tiles);
            transform_strip(grid, &strip, place_in_view(grid, sink->view, false, &strip, block.channel), points, rows,
                            block.channels, &finish, NULL);
            rows += strip.tiles;
        }
        fusion_tile(sink->epilogue, &whole);
    }
    return finish_is_finite(&finish);
}

static Finish finish_of(const Sink *sink, Block block) {
    return (Finish){sink->simple ? &sink->epilogue->simple : NULL, sink->halves ? sink->halves : sink->view,
                    block.channel};
}

// What the epilogue still has to do once the transforms have finished a strip.
static void offer_strip(const Grid *grid, const Strip *strip, Place place, Block block, const Sink *sink) {
    if (sink->epilogue && (!sink->simple || sink->epilogue->has_rest))
        visit_rows(grid, strip, place, (Tile){.channel = block.channel, .channels = block.channels, .slot = sink->slot},
                   sink->simple ? run_rest : run_offer, sink->epilogue);
}

bool points_to_image(const Grid *grid, Points points, const uint8_t *rows, Block block, const Sink *sink,
                     const Mark *marks) {
    if (grid->transform.matrix == SPREAD)
        return spread_to_images(grid, points, rows, block, sink, marks);
    Finish finish = finish_of(sink, block);
    for (int64_t tile = block.tiles.first, end = tile; tile < block.tiles.end;) {
        while (end < block.tiles.end && !is_marked(marks + end))
            end++;
        if (tile == end) {
            end = ++tile;
            rows++;
            continue;
        }
        const Strip strip = strip_at(grid, tile, finish.view ? end - tile : MIN(end - tile, grid->staged_tiles));
        const Place place = finish.view ? place_in_view(grid, finish.view, sink->halves, &strip, block.channel)
                                        : place_in_staging(grid, sink->staging, &strip, block);
        transform_strip(grid, &strip, place, points, rows, block.channels, &finish, NULL);
        offer_strip(grid, &strip, place, block, sink);
        tile += strip.tiles;
        rows += strip.tiles;
    }
    return finish_is_finite(&finish);
}

// The image whose tile a box holds.
typedef struct {
    const void *view;
    int64_t channels;
    bool is_bf16;
    Finish *finish; // if the box holds results
} Copy;

static char *row_in_view(const Copy *copy, const Tile *tile, int64_t row) {
    return (char *)copy->view +
           ((tile->row + row * tile->row_step) * copy->channels + tile->channel) * value_size(copy->is_bf16);
}

static void load_rows(void *copy, const Tile *tile) {
    for (int64_t row = 0; row < tile->rows; row++)
        copy_values(tile->data + row * tile->stride, (const real *)row_in_view(copy, tile, row), tile->channels);
}

static void store_rows(void *context, const Tile *tile) {
    const Copy *copy = context;
    for (int64_t row = 0; row < tile->rows; row++)
        for (int64_t channel = 0; channel < tile->channels; channel += LANES) {
            const int lanes = (int)MIN(LANES, tile->channels - channel);
            vec value = vec_load_some(tile->data + row * tile->stride + channel, lanes);
            copy->finish->poison += value * 0;
            if (copy->view)
                finish_values(copy->finish, 1, &value, (vec_mask){0},
                              (Targets){row_in_view(copy, tile, row) + channel * value_size(copy->is_bf16),
                                        &(int64_t){0}, channel, lanes, copy->is_bf16});
        }
}

static Place place_of_box(const Grid *grid, const real *box, int64_t channels) {
    return place_of_points(&grid->transform, (Points){(real *)box, .point_stride = round_up(channels, LANES)}, 0);
}

void tile_to_box(const Grid *grid, const Source *source, int64_t tile, real *box) {
    const Strip strip = strip_at(grid, tile, 1);
    const Place place = place_of_box(grid, box, grid->channels);
    const Tile all = {.channels = grid->channels};
    memset(box, 0, (size_t)(grid->transform.points[DEPTH] * place.strides[DEPTH]) * sizeof *box);
    if (source->prologue)
        visit_rows(grid, &strip, place, all, run_offer, source->prologue);
    else
        visit_rows(grid, &strip, place, all, load_rows, &(Copy){source->view, grid->channels});
}

bool box_to_tile(const Grid *grid, const real *box, Block block, const Sink *sink) {
    const Strip strip = strip_at(grid, block.tiles.first, 1);
    Finish finish = finish_of(sink, block);
    const Place in_box = place_of_box(grid, box, block.channels);
    visit_rows(grid, &strip, in_box, (Tile){.channel = block.channel, .channels = block.channels}, store_rows,
               &(Copy){finish.view, grid->channels, sink->halves, &finish});
    offer_strip(grid, &strip,
                finish.view ? place_in_view(grid, finish.view, sink->halves, &strip, block.channel) : in_box, block,
                sink);
    return finish_is_finite(&finish);
}

typedef struct {
    Fetch *fetch;
    OfferStream stream;
    int64_t channels; // of the image
} Fetching;

static void fetch_rows(void *context, const Tile *tile) {
    const Fetching *fetching = context;
    const int64_t size = fetching->stream.size, pixel = fetching->channels * size;
    fetch_bytes(fetching->fetch, fetching->stream.at + tile->row * pixel + tile->channel * size, tile->rows,
                tile->channels * size, tile->row_step * pixel);
}

static void fetch_strips(const Grid *grid, OfferStream stream, Block block, Fetch *fetch) {
    for (int64_t tile = block.tiles.first; tile < block.tiles.end && fetch->count < MAX_FETCHES;) {
        const Strip strip = strip_at(grid, tile, block.tiles.end - tile);
        // Only the place's strides count.
        visit_rows(grid, &strip, place_in_view(grid, stream.at, false, &strip, 0),
                   (Tile){.channel = block.channel, .channels = block.channels}, fetch_rows,
                   &(Fetching){fetch, stream, grid->channels});
        tile += strip.tiles;
    }
}

// From the block's first pixel to its last, or empty if that would take in more than its tiles hold.
static Range pixels_of(const Grid *grid, Range tiles) {
    const Strip first = strip_at(grid, tiles.first, 1), last = strip_at(grid, tiles.end - 1, 1);
    Range pixels = {first.pixel, last.pixel + 1};
    int64_t held = tiles.end - tiles.first;
    for (int i = 0; i < AXES; i++) {
        pixels.first += first.first[i] * grid->axes[i].pitch;
        pixels.end += (last.end[i] - 1) * grid->axes[i].pitch;
        held *= grid->axes[i].span;
    }
    return pixels.end - pixels.first <= held ? pixels : (Range){0};
}

static void fetch_image(const Grid *grid, OfferStream view, const FusionRun *offer, Block block, Fetch *fetch) {
    const Range pixels = pixels_of(grid, block.tiles);
    const Tile run = {.row = pixels.first, .rows = pixels.end - pixels.first, 1, block.channel, block.channels};
    const bool is_flat = grid->transform.points[DEPTH] == 1; // in a volume, an offer's strips cost more than they save
    for (int i = view.at ? -1 : 0; i < (offer ? offer->stream_count : 0); i++) {
        const OfferStream stream = i < 0 ? view : offer->streams[i];
        if (run.rows > 0)
            fetch_rows(&(Fetching){fetch, stream, grid->channels}, &run);
        else if (i < 0 || is_flat)
            fetch_strips(grid, stream, block, fetch);
    }
}

void fetch_source(const Grid *grid, const Source *source, Block block, Fetch *fetch) {
    const void *view = source->prologue ? source->halves : source->view;
    fetch_image(grid, (OfferStream){view, value_size(source->halves)}, view ? NULL : source->prologue, block, fetch);
}

void fetch_sink(const Grid *grid, const Sink *sink, Block block, Fetch *fetch) {
    fetch_image(grid, (OfferStream){(const char *)sink->view, sizeof(real)}, sink->epilogue, block, fetch);
}
