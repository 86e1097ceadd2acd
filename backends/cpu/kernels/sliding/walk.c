#include "backends/cpu/kernels/sliding/walk.h"

// One task's place in the walk.
typedef struct {
    const WalkRun *run;
    char *scratch;
    int64_t part, channel, channels;
    int64_t image, depth;
    int64_t first_target, target_count; // of each phase, across the patch
    int64_t first_source, source_count;
} Patch;

WalkRun walk_begin(const Walk *walk, const Launch *launch) {
    WalkRun run = {walk, launch};
    for (int i = 0; i <= EPILOGUE; i++)
        run.offers[i] = fusion_begin(walk->offers[i], launch->args, (char *)launch->workspace + walk->offers_at[i]);
    run.scratch = scratch_borrow(walk->threads, walk->worker_bytes, (char *)launch->workspace + walk->workers_at);
    return run;
}

void walk_end(const WalkRun *run) {
    scratch_return(run->scratch);
    fusion_end(run->offers[EPILOGUE]);
}

static void place_across(Patch *patch, int64_t number) {
    const Walk *walk = patch->run->walk;
    const Axis *axis = &walk->axes[WIDTH];
    patch->first_target = number * walk->patch_targets;
    patch->target_count = MIN(walk->patch_targets, divide_up(axis->targets, axis->phase_count) - patch->first_target);
    int64_t low = axis->sources, high = 0;
    for (const Phase *phase = axis->phases; phase < axis->phases + axis->phase_count; phase++)
        if (phase->taps) {
            const int64_t first = phase->first + patch->first_target * phase->step;
            low = MIN(low, first);
            high = MAX(high, first + (patch->target_count - 1) * phase->step + (phase->taps - 1) * phase->tap_step + 1);
        }
    patch->first_source = MAX(low, 0);
    patch->source_count = MAX(MIN(high, axis->sources) - patch->first_source, 0);
}

static void compute_pixels(const Patch *patch, int offer, real *to, int64_t pixel, int64_t count) {
    const Tile tile = {to, patch->run->walk->ring_stride, pixel, count, 1, patch->channel, patch->channels};
    fusion_tile(patch->run->offers[offer], &tile);
}

static const real *source_row(const Patch *patch, int64_t depth_tap, int64_t row, int64_t pixel) {
    const Walk *walk = patch->run->walk;
    const int source = walk->request.source;
    if (!walk->offers[source])
        return (const real *)patch->run->launch->args[source].pointer + pixel * walk->channels + patch->channel;
    const int64_t slot = depth_tap * walk->ring_rows + (uint32_t)row % (uint32_t)walk->ring_rows;
    int64_t *tag = (int64_t *)(patch->scratch + walk->tags_at) + slot;
    real *pixels =
        (real *)(patch->scratch + walk->ring_at) + slot * round_up(walk->ring_pixels * walk->ring_stride, LANES);
    if (*tag != row)
        compute_pixels(patch, source, pixels, pixel, patch->source_count);
    *tag = row;
    return pixels;
}

// The phase of one target, with `first` moved to it.
static Phase phase_at(const Axis *axis, int64_t target) {
    const int64_t number = axis->phase_count == 1 ? target : target / axis->phase_count;
    Phase phase = axis->phases[target - number * axis->phase_count];
    phase.first += number * phase.step;
    return phase;
}

static int64_t list_rows(const Patch *patch, int64_t line, SourceRow *rows) {
    const Axis *axes = patch->run->walk->axes;
    const Phase deep = phase_at(&axes[DEPTH], patch->depth), down = phase_at(&axes[HEIGHT], line);
    int64_t count = 0;
    for (int64_t i = 0; i < deep.taps && patch->source_count; i++)
        for (int64_t j = 0; j < down.taps; j++) {
            const int64_t plane = deep.first + i * deep.tap_step, row = down.first + j * down.tap_step;
            if (plane < 0 || plane >= axes[DEPTH].sources || row < 0 || row >= axes[HEIGHT].sources)
                continue;
            const int64_t pixel =
                ((patch->image * axes[DEPTH].sources + plane) * axes[HEIGHT].sources + row) * axes[WIDTH].sources +
                patch->first_source;
            const int64_t number =
                (deep.number + i * deep.number_step) * axes[HEIGHT].size + down.number + j * down.number_step;
            rows[count++] = (SourceRow){source_row(patch, i, row, pixel), pixel, number * axes[WIDTH].size};
        }
    return count;
}

static real *target_at(const Patch *patch, int64_t pixel) {
    const Walk *walk = patch->run->walk;
    return (real *)patch->run->launch->args[walk->request.target].pointer + pixel * walk->channels + patch->channel;
}

static void add_ahead(Line *line, OfferStream stream, int64_t offset) {
    if (line->ahead_count < MAX_AHEAD)
        line->ahead[line->ahead_count++] = (OfferStream){stream.at + offset * stream.size, stream.size};
}

// Adds the memory behind a view, from `pixel` on: its own, and that of the offer on it.
static void look_ahead(const Patch *patch, int view, int offer, int64_t pixel, Line *line) {
    const int64_t offset = pixel * patch->channels;
    const FusionRun *run = patch->run->offers[offer];
    if (!run || offer == EPILOGUE)
        add_ahead(line, (OfferStream){patch->run->launch->args[view].pointer, sizeof(real)}, offset);
    for (int i = 0; run && i < run->stream_count; i++)
        add_ahead(line, run->streams[i], offset);
}

// The same targets some lines down, or in a later patch if there is one line, and the sources that are new to them.
// Each phase takes a part of the targets.
static void list_ahead(const Patch *patch, int64_t phase, Line *line) {
    const Walk *walk = patch->run->walk;
    const Axis *across = &walk->axes[WIDTH], *down = &walk->axes[HEIGHT];
    const WalkRequest *request = &walk->request;
    const bool is_flat = down->targets == 1;
    const int64_t step = line->phase.step, rows_down = down->phases->step;
    const int64_t targets = is_flat ? walk->patch_targets * across->phase_count : across->targets;
    look_ahead(patch, request->target, request->reads_target ? request->target : EPILOGUE,
               line->pixel + phase * (line->count - 1) + walk->lines_ahead * targets, line);
    if (phase)
        return;
    const int64_t sources = is_flat ? walk->patch_targets * step : rows_down * across->sources;
    const SourceRow *end = line->rows + line->row_count;
    for (const SourceRow *row = line->rows; row < end; row++) {
        const bool is_read_above = row + rows_down < end && row[rows_down].pixel == row->pixel + sources;
        const bool is_read_before =
            walk->axes[DEPTH].phases->step == 1 && end[-1].pixel - row->pixel >= down->sources * across->sources;
        for (int64_t i = 0; i < step && !is_read_above && !is_read_before; i++)
            look_ahead(patch, request->source, request->source,
                       row->pixel + i * line->count + walk->lines_ahead * sources, line);
    }
}

// `pixel` is the patch's first on this line, and `count` its pixels of all phases. The epilogue has yet to see
// the `unfinished` pixels before them.
static void run_line(const Patch *patch, int64_t height, int64_t pixel, int64_t count, int64_t unfinished,
                     LineOperation operation, void *context) {
    const Walk *walk = patch->run->walk;
    const Axis *across = &walk->axes[WIDTH];
    SourceRow *rows = (SourceRow *)(patch->scratch + walk->rows_at);
    OfferStream ahead[MAX_AHEAD];
    Line line = {.rows = rows,
                 .row_count = list_rows(patch, height, rows),
                 .source_stride = walk->offers[walk->request.source] ? walk->ring_stride : walk->channels,
                 .width = patch->source_count,
                 .pixel_step = across->phase_count,
                 .channel = patch->channel,
                 .channels = patch->channels,
                 .ahead = ahead};
    for (int64_t p = 0; p < MIN(across->phase_count, count); p++) {
        line.phase = across->phases[p];
        line.phase.first += patch->first_target * line.phase.step - patch->first_source;
        line.pixel = pixel + p;
        line.count = across->phase_count == 1 ? count : divide_up(count - p, across->phase_count);
        if (walk->request.reads_target && walk->offers[walk->request.target]) {
            line.target = (real *)(patch->scratch + walk->line_at);
            line.target_stride = walk->ring_stride;
            compute_pixels(patch, walk->request.target, line.target, pixel, count);
        } else if (walk->converts_target) {
            line.target = (real *)(patch->scratch + walk->line_at) + (unfinished + p) * walk->ring_stride;
            line.target_stride = walk->ring_stride * across->phase_count;
        } else {
            line.target = target_at(patch, line.pixel);
            line.target_stride = walk->channels * across->phase_count;
        }
        line.ahead_count = 0;
        if (walk->lines_ahead)
            list_ahead(patch, p, &line);
        operation(&line, context);
    }
}

static void finish_pixels(const Patch *patch, int64_t pixel, int64_t count) {
    const Walk *walk = patch->run->walk;
    const Tile tile = {.data =
                           walk->converts_target ? (real *)(patch->scratch + walk->line_at) : target_at(patch, pixel),
                       .stride = walk->converts_target ? walk->ring_stride : walk->channels,
                       .row = pixel,
                       .rows = count,
                       .channel = patch->channel,
                       .channels = patch->channels,
                       .slot = patch->part};
    const bool applied = walk->request.applies_simple && fusion_is_simple(walk->offers[EPILOGUE]);
    (applied ? fusion_rest : fusion_tile)(patch->run->offers[EPILOGUE], &tile);
}

static void run_band(const Patch *patch, int64_t band, LineOperation operation, void *context) {
    const Walk *walk = patch->run->walk;
    const Axis *axes = walk->axes;
    if (walk->offers[walk->request.source])
        memset(patch->scratch + walk->tags_at, -1, (size_t)(axes[DEPTH].size * walk->ring_rows) * sizeof(int64_t));
    const int64_t width = axes[WIDTH].targets, left = patch->first_target * axes[WIDTH].phase_count;
    const int64_t count = MIN(patch->target_count * axes[WIDTH].phase_count, width - left);
    const int64_t top = (patch->image * axes[DEPTH].targets + patch->depth) * axes[HEIGHT].targets;
    const int64_t end = part_start(axes[HEIGHT].targets, walk->bands, band + 1);
    for (int64_t line = part_start(axes[HEIGHT].targets, walk->bands, band), finished = line; line < end;) {
        run_line(patch, line, (top + line) * width + left, count, (line - finished) * count, operation, context);
        line++;
        if (walk->offers[EPILOGUE] && (line == end || line - finished == walk->finished_lines)) {
            finish_pixels(patch, (top + finished) * width + left, (line - finished) * count);
            finished = line;
        }
    }
}

void walk_task(const WalkRun *run, int64_t task, int worker, LineOperation operation, void *context) {
    const Walk *walk = run->walk;
    const int64_t block = task % walk->blocks, depths = walk->axes[DEPTH].targets;
    Patch patch = {run, scratch_of_worker(run->scratch, worker), task / walk->blocks, block * walk->block_channels,
                   block_width(walk, block)};
    const int64_t units = walk->images * depths * walk->bands * walk->patches;
    const int64_t end = part_start(units, walk->parts, patch.part + 1);
    for (int64_t unit = part_start(units, walk->parts, patch.part); unit < end; unit++) {
        const int64_t band = unit / walk->patches, plane = band / walk->bands;
        patch.image = plane / depths;
        patch.depth = plane % depths;
        place_across(&patch, unit % walk->patches);
        run_band(&patch, band % walk->bands, operation, context);
    }
}
