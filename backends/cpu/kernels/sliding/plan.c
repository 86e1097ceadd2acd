// Cuts a walk into blocks, patches and tasks.
#include <stdlib.h>

#include "backends/cpu/kernels/sliding/walk.h"

// For the rows under the window and the line that is written. Whole rows of all channels stream best, but a high window
// reads each row so often that it must stay in the first cache.
enum { WINDOW_BYTES = 256 << 10, CLOSE_WINDOW_BYTES = 32 << 10, HIGH_WINDOW = 6 };
enum { AHEAD_BYTES = 4 << 10, PREFETCHED_FROM_BYTES = 4 << 20 };
enum { LEAST_PATCH = 14, LEAST_BLOCK_BYTES = 256, MAX_RING_BYTES = 512 << 10, FINISHED_BYTES = 24 << 10 };
enum { LEAST_TASK_CYCLES = 6000, LEAST_LINES = 4 };
// A reduction pays for each channel once in each tile, and more dearly once in each part.
enum { LEAST_REDUCED_TILE = 32, LEAST_REDUCED_PART = 96 };

// The taps whose windows hold position `at` of the input, from the last to the first.
static Phase gradient_phase(int64_t at, int64_t size, int64_t stride, int64_t dilation, int64_t pad) {
    Phase phase = {.step = 1, .tap_step = 1};
    for (int64_t tap = size - 1; tap >= 0; tap--) {
        const int64_t start = at + pad - tap * dilation;
        if (start % stride)
            continue;
        if (phase.taps == 0) {
            phase.first = start / stride;
            phase.number = tap;
        } else if (phase.taps == 1) {
            phase.tap_step = start / stride - phase.first;
            phase.number_step = tap - phase.number;
        }
        phase.taps++;
    }
    return phase;
}

static bool describe_axis(const Job *job, const WalkRequest *request, int number, Axis *axis) {
    const View *source = &job->views[request->source], *target = &job->views[request->target];
    const int own = number - AXES + source->rank - 2; // missing axes are the first
    const Window *window = &job->window;
    *axis = (Axis){1, 1, 1, 1};
    if (own >= 0)
        *axis = (Axis){source->shape[2 + own], target->shape[2 + own], window->size[own], 1};
    if (own >= 0 && request->transposed)
        axis->phase_count = MIN(window->stride[own], axis->targets);
    if (!(axis->phases = malloc((size_t)axis->phase_count * sizeof(Phase))))
        return false;
    for (int64_t p = 0; p < axis->phase_count; p++) {
        if (own < 0)
            axis->phases[p] = (Phase){0, 1, 1, 1, 0, 1};
        else if (request->transposed)
            axis->phases[p] =
                gradient_phase(p, axis->size, window->stride[own], window->dilation[own], window->pad_before[own]);
        else
            axis->phases[p] =
                (Phase){-window->pad_before[own], window->stride[own], axis->size, window->dilation[own], 0, 1};
    }
    return true;
}

// How many sources lie between the first and the last that one target of each phase reads.
static int64_t reach(const Axis *axis) {
    int64_t low = INT64_MAX, high = INT64_MIN;
    for (const Phase *phase = axis->phases; phase < axis->phases + axis->phase_count; phase++)
        if (phase->taps) {
            low = MIN(low, phase->first);
            high = MAX(high, phase->first + (phase->taps - 1) * phase->tap_step);
        }
    return low > high ? 1 : high - low + 1;
}

static bool has_reduction(const Map *epilogue) { return epilogue && map_reduces(epilogue); }

static int64_t most_parts(const Walk *walk, const Job *job) {
    const int64_t pixels =
        walk->images * walk->axes[DEPTH].targets * walk->axes[HEIGHT].targets * walk->axes[WIDTH].targets;
    return has_reduction(job->epilogue) ? MAX(pixels / LEAST_REDUCED_PART, 1) : pixels;
}

static void cut_patches(Walk *walk, const Job *job) {
    const int threads = MAX(job->modes.threads, 1);
    const Axis *across = &walk->axes[WIDTH];
    const int64_t targets = divide_up(across->targets, across->phase_count), step = across->phases->step;
    const int64_t rows = MIN(reach(&walk->axes[HEIGHT]), walk->axes[HEIGHT].size) * walk->axes[DEPTH].size;
    const int64_t pixels_per_target = rows * step + across->phase_count;
    const bool is_close = walk->axes[HEIGHT].size >= HIGH_WINDOW || walk->axes[HEIGHT].targets == 1;
    const int64_t target_bytes = pixels_per_target * (int64_t)sizeof(real);             // in each channel
    const int64_t room = (is_close ? CLOSE_WINDOW_BYTES : WINDOW_BYTES) / target_bytes; // for targets times channels
    // Where there are too few lines to go round, the threads share the channels.
    const int64_t lines =
        walk->images * walk->axes[DEPTH].targets * walk->axes[HEIGHT].targets * divide_up(targets, 4 * LEAST_PATCH);
    const int64_t share =
        walk->channels / divide_up(LEAST_LINES * (int64_t)(threads - 1) + 1, MIN(lines, most_parts(walk, job)));
    const int64_t widest = MAX(MIN(WINDOW_BYTES / target_bytes / MIN(targets, LEAST_PATCH), share),
                               LEAST_BLOCK_BYTES / (int64_t)sizeof(real));
    const int64_t vectors = MAX(walk->channels / LANES, 1);
    const int64_t block_vectors = divide_up(vectors, divide_up(vectors, (widest + widest / 4) / LANES));
    walk->block_channels = block_vectors * LANES;
    walk->blocks = divide_up(vectors, block_vectors);
    walk->ring_stride = walk->blocks == 1
                            ? walk->channels
                            : round_up(MAX(walk->block_channels, block_width(walk, walk->blocks - 1)), LANES);

    const int64_t longest = MAX(room / walk->ring_stride, LEAST_PATCH);
    walk->patch_targets = divide_up(targets, MAX((targets + longest / 2) / longest, 1));
    if (walk->patch_targets < targets) // in whole tiles of the operation
        walk->patch_targets = round_up(walk->patch_targets, targets % 7 ? 8 : 7);
    walk->patches = divide_up(targets, walk->patch_targets);
    walk->ring_rows = reach(&walk->axes[HEIGHT]);
    walk->ring_pixels = MIN((walk->patch_targets - 1) * step + reach(across), across->sources);
    // Whole lines follow each other in the view, so an epilogue can take several at once.
    const int64_t line_bytes = across->targets * walk->ring_stride * (int64_t)sizeof(real);
    const int64_t least_lines = has_reduction(job->epilogue) ? divide_up(LEAST_REDUCED_TILE, across->targets) : 1;
    walk->finished_lines = walk->patches == 1 ? MAX(FINISHED_BYTES / line_bytes, least_lines) : 1;
}

static void plan_prefetching(Walk *walk, const Job *job) {
    const int64_t bytes = view_bytes(&job->views[walk->request.source]) + view_bytes(&job->views[walk->request.target]);
    const int64_t patch_bytes =
        walk->patch_targets * walk->axes[WIDTH].phase_count * walk->channels * (int64_t)sizeof(real);
    // Short lines follow each other closely enough for the processor.
    if (!is_converted(job, walk->request.source) && !walk->converts_target && walk->blocks == 1 &&
        bytes >= PREFETCHED_FROM_BYTES && 2 * patch_bytes >= AHEAD_BYTES)
        walk->lines_ahead = divide_up(AHEAD_BYTES, patch_bytes);
}

static void cut_tasks(Walk *walk, const Job *job) {
    const int64_t planes = walk->images * walk->axes[DEPTH].targets, height = walk->axes[HEIGHT].targets;
    const int64_t vectors = planes * height * walk->axes[WIDTH].targets * divide_up(walk->channels, LANES);
    const Spread spread = spread_work(job->modes.threads, vectors * walk->request.vector_cycles, LEAST_TASK_CYCLES);
    const int64_t rounds = spread.tasks / (walk->threads = spread.threads);
    // Parts come in a multiple of the threads, so that a thread meets the pixels that it had in the kernel before.
    const int64_t parts = MIN(divide_up(rounds, walk->blocks) * walk->threads,
                              MAX(most_parts(walk, job), divide_up(walk->threads, walk->blocks)));
    const int64_t columns = planes * walk->patches;
    walk->bands = 1;
    while (walk->bands < height && columns * walk->bands < 8 * parts && columns * walk->bands % parts)
        walk->bands++;
    walk->parts = MIN(parts, columns * walk->bands);
}

static size_t ring_bytes(const Walk *walk) {
    return (size_t)(walk->axes[DEPTH].size * walk->ring_rows * round_up(walk->ring_pixels * walk->ring_stride, LANES)) *
           sizeof(real);
}

static bool takes_offers(const Walk *walk, const Job *job) {
    const WalkRequest *request = &walk->request;
    for (int i = 0; i < EPILOGUE; i++)
        if (job->prologues[i] && i != request->source && i != request->target)
            return false;
    if (job->epilogue && request->reads_target)
        return false;
    // The ring holds one plane's rows, so a prologue runs again for each depth that reads them.
    const Phase *deep = walk->axes[DEPTH].phases;
    const bool repeats =
        deep->taps > deep->step || (walk->patches > 1 && reach(&walk->axes[WIDTH]) > 2 * walk->patch_targets);
    return !job->prologues[request->source] || (!repeats && ring_bytes(walk) <= MAX_RING_BYTES);
}

static bk_error *lay_out_workspace(Walk *walk, const Job *job) {
    size_t *total = &walk->base.workspace_bytes, *own = &walk->worker_bytes;
    for (int i = 0; i <= EPILOGUE; i++) {
        TRY(fusion_new(job, i, walk->parts, &walk->offers[i]));
        walk->offers_at[i] = reserve_bytes(total, fusion_workspace_bytes(walk->offers[i]));
    }
    const size_t depth = (size_t)walk->axes[DEPTH].size;
    walk->rows_at = reserve_bytes(own, depth * (size_t)walk->axes[HEIGHT].size * sizeof(SourceRow));
    if (walk->offers[walk->request.source]) {
        walk->tags_at = reserve_bytes(own, depth * (size_t)walk->ring_rows * sizeof(int64_t));
        walk->ring_at = reserve_bytes(own, ring_bytes(walk));
    }
    if (walk->request.reads_target && walk->offers[walk->request.target])
        walk->line_at = reserve_bytes(own, (size_t)(walk->patch_targets * walk->ring_stride) * sizeof(real));
    const int64_t line_pixels = walk->patch_targets * walk->axes[WIDTH].phase_count;
    if (walk->converts_target)
        walk->line_at =
            reserve_bytes(own, (size_t)(walk->finished_lines * line_pixels * walk->ring_stride) * sizeof(real));
    walk->workers_at = reserve_bytes(total, *own * (size_t)walk->threads);
    return NULL;
}

static void destroy(void *object) {
    Walk *walk = object;
    for (int i = 0; i < AXES; i++)
        free(walk->axes[i].phases);
    for (int i = 0; i <= EPILOGUE; i++)
        fusion_free(walk->offers[i]);
    free(walk);
}

static bk_error *plan(Walk *walk, const Job *job, bool *suits) {
    walk->images = job->views[0].shape[0];
    walk->channels = job->views[0].shape[1];
    walk->converts_target = !walk->request.reads_target && is_converted(job, EPILOGUE);
    walk->taps = 1;
    for (int i = 0; i < AXES; i++) {
        if (!describe_axis(job, &walk->request, i, &walk->axes[i]))
            return out_of_memory();
        walk->taps *= walk->axes[i].size;
    }
    cut_patches(walk, job);
    cut_tasks(walk, job);
    plan_prefetching(walk, job);
    *suits = takes_offers(walk, job);
    return *suits ? lay_out_workspace(walk, job) : NULL;
}

bk_error *walk_new(const Job *job, const WalkRequest *request, Walk **walk) {
    static const ObjectKind kind = {"kernel", destroy};
    *walk = NULL;
    if (job->views[0].rank - 2 > AXES || !is_channels_last(&job->views[request->source]))
        return NULL;
    Walk *made = object_new(&kind, request->kernel_bytes);
    if (!made)
        return out_of_memory();
    made->request = *request;
    bool suits = false;
    bk_error *error = plan(made, job, &suits);
    if (error || !suits)
        release(made);
    else
        *walk = made;
    return error;
}
