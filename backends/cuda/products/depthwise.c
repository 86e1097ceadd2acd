// Own depthwise convolutions along one or two axes, with any prologue on the activations and any epilogue.
#include <math.h>
#include <stdio.h>

#include "backends/cuda/compose/stages.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum {
    THREADS = 128,
    MOST_TAPS = 49,
    LONGEST_STRIDE = 4,
    SHORTEST_COLUMN = 4,
    WIDEST_SPAN = 100,      // the most pixels that one tile may read
    LOAD_REGISTERS = 64,    // that the loads of a tile may fill
    RESIDENT = 3,           // blocks on each processor
    STAGE_BYTES = 40 << 10, // of shared memory in each
};

// The cost model of a staged block, in instructions of one thread.
enum {
    RUN_SETUP = 300,
    STAGED_PIXEL = 20,    // finding a pixel and storing it in shared memory
    PROLOGUE_ELEMENT = 8, // for each element of each stream
    TILE_SETUP = 150,
    EPILOGUE_ELEMENT = 10,
};

// The job along two axes, the first of which may be a dummy.
typedef struct {
    View x, y;
    Window window;
    int lanes;
    int64_t columns, groups; // vectors of channels in a block, and the blocks that share a pixel
} Plane;

// A thread takes a tile of pixels. A staged block takes a patch of tiles from each of some images.
typedef struct {
    int64_t tile[2], patch[2], images;
    int64_t runs; // how many times in all the blocks of a group take a patch, or a tile for each thread
    int64_t stage_bytes;
    int ahead, resident; // rows that are loaded before their use, and blocks on each processor
} Tiling;

static View as_plane(View view) {
    view.shape[3] = view.shape[view.rank - 1];
    view.shape[2] = view.rank == 3 ? 1 : view.shape[2];
    view.rank = 4;
    return view;
}

static const View *tiled_view(const Job *job, const Plane *plane) {
    return job->kind == JOB_CONV_DATA_GRAD ? &plane->x : &plane->y;
}

static const Map *image_prologue(const Job *job) { return job->prologues[job->kind == JOB_CONV_WEIGHT_GRAD]; }

// How many pixels are read for a rectangle of this size.
static int64_t span(const Job *job, const Plane *plane, const int64_t *size) {
    int64_t pixels = 1;
    for (int axis = 0; axis < 2; axis++) {
        const int64_t stride = plane->window.stride[axis], before = plane->window.pad_before[axis];
        const int64_t reach = (plane->window.size[axis] - 1) * plane->window.dilation[axis];
        const int64_t phase = ((before - reach) % stride + stride) % stride;
        pixels *= job->kind == JOB_CONV_DATA_GRAD ? (size[axis] - 1 + reach + phase) / stride + 1
                                                  : (size[axis] - 1) * stride + reach + 1;
    }
    return pixels;
}

static void set_lanes(const Job *job, Plane *plane, int most_lanes) {
    plane->lanes = MIN(job_lanes(job), most_lanes);
    const int64_t vectors = plane->x.shape[1] / plane->lanes;
    plane->columns = best_columns(vectors, 8, image_prologue(job) ? 16 : 32, THREADS);
    plane->groups = divide_up(vectors, plane->columns);
}

static int64_t tile_count(const Job *job, const Plane *plane, const Tiling *t) {
    const View *tiled = tiled_view(job, plane);
    return tiled->shape[0] * divide_up(tiled->shape[2], t->tile[0]) * divide_up(tiled->shape[3], t->tile[1]);
}

// A tall tile, whose rows are loaded as the thread moves down it, reads the least again and hides its loads best.
// It needs a compact window, few other tensors in flight, and enough tiles to fill the GPU. The sizes are from timings.
static bool tile_in_columns(const Gpu *gpu, const Job *job, Plane *plane, Tiling *t) {
    const Window *window = &plane->window;
    const int64_t taps = shape_product(window->size, 2), height = tiled_view(job, plane)->shape[2];
    const bool is_half = dtype_size(plane->x.dtype) == 2, sums_pixels = job->kind == JOB_CONV_WEIGHT_GRAD;
    if (job_has_prologue(job) || plane->x.dtype == BK_F64 || height < SHORTEST_COLUMN || window->size[1] > 7 ||
        loaded_streams(job->epilogue) > 2 || MAX(window->dilation[0], window->dilation[1]) > 1 ||
        MAX(window->stride[0], window->stride[1]) > 2)
        return false;
    const bool is_light =
        is_half && !sums_pixels && loaded_streams(job->epilogue) == 1 && !(job->epilogue && map_reduces(job->epilogue));
    Plane tall = *plane;
    set_lanes(job, &tall, taps <= 9 ? 4 : taps <= 25 || is_light ? 2 : 1);
    const int64_t unit = job->kind == JOB_CONV_DATA_GRAD ? window->stride[0] : 1;
    const bool is_wide = taps > 9 && (tall.lanes == 1 || (taps <= 25 && is_light && window->stride[1] == 1));
    for (int64_t most = taps <= 9 && is_light ? 16 : 8; most >= SHORTEST_COLUMN; most /= 2) {
        *t = (Tiling){{round_up(divide_up(height, divide_up(height, most)), unit), is_wide ? 4 : 2}, {1, 1}, 1};
        t->ahead = taps <= 9 && is_half ? 3 : 2;
        t->resident = taps <= 9 && is_light ? RESIDENT + 1 : RESIDENT;
        t->runs = divide_up(tile_count(job, &tall, t), THREADS / tall.columns);
        if (t->runs * tall.groups >= gpu->processors * 3 / 2) {
            *plane = tall;
            return true;
        }
    }
    return false;
}

// The largest tile whose loads fit in registers.
static bool tile_directly(const Job *job, const Plane *plane, Tiling *t) {
    static const int tiles[][2] = {{4, 2}, {2, 2}, {1, 2}, {1, 1}};
    const View *tiled = tiled_view(job, plane);
    const int64_t words = divide_up((int64_t)plane->lanes * dtype_size(tiled->dtype), 4);
    const bool is_line = plane->y.shape[2] == 1 && plane->x.shape[2] == 1;
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        *t = (Tiling){{is_line ? 1 : tiles[i][0], is_line ? tiles[i][0] * tiles[i][1] : tiles[i][1]}, {1, 1}, 1};
        for (int axis = 0; job->kind == JOB_CONV_DATA_GRAD && axis < 2; axis++)
            t->tile[axis] = round_up(t->tile[axis], plane->window.stride[axis]);
        t->runs = divide_up(tile_count(job, plane, t), THREADS / plane->columns);
        if (span(job, plane, t->tile) * words * loaded_streams(image_prologue(job)) <= LOAD_REGISTERS)
            return true;
    }
    return span(job, plane, t->tile) <= WIDEST_SPAN;
}

// Completes a staged tiling, and gives a rough count of a thread's instructions.
static double staged_cost(const Gpu *gpu, const Job *job, const Plane *plane, Tiling *t) {
    const View *tiled = tiled_view(job, plane);
    const int64_t size[] = {t->tile[0] * t->patch[0], t->tile[1] * t->patch[1]}, rows = THREADS / plane->columns;
    const int64_t stage = t->images * span(job, plane, size), lanes = plane->lanes;
    t->stage_bytes = stage * plane->columns * lanes * dtype_size(tiled->dtype);
    t->runs = divide_up(tiled->shape[0], t->images) * divide_up(tiled->shape[2], size[0]) *
              divide_up(tiled->shape[3], size[1]);
    const int64_t taps = shape_product(plane->window.size, 2) /
                         (job->kind == JOB_CONV_DATA_GRAD ? shape_product(plane->window.stride, 2) : 1);
    const int64_t staging =
        divide_up(stage, rows) * (STAGED_PIXEL + PROLOGUE_ELEMENT * lanes * loaded_streams(image_prologue(job)));
    const int64_t tile = TILE_SETUP + span(job, plane, t->tile) * (1 + lanes) +
                         t->tile[0] * t->tile[1] * lanes * (taps + EPILOGUE_ELEMENT);
    const int64_t rounds = divide_up(t->runs, MAX(1, RESIDENT * (int64_t)gpu->processors / plane->groups));
    const int64_t run = RUN_SETUP + staging + divide_up(t->images * t->patch[0] * t->patch[1], rows) * tile;
    return t->stage_bytes > STAGE_BYTES ? INFINITY : (double)(rounds * run);
}

static void try_patches(const Gpu *gpu, const Job *job, const Plane *plane, Tiling t, Tiling *best, double *least) {
    const View *tiled = tiled_view(job, plane);
    const int64_t down = divide_up(tiled->shape[2], t.tile[0]), across = divide_up(tiled->shape[3], t.tile[1]);
    for (t.patch[0] = 1; t.patch[0] <= MIN(down, 16); t.patch[0]++)
        for (t.patch[1] = 1; t.patch[1] <= MIN(across, 64); t.patch[1]++)
            for (t.images = 1; t.images <= (t.patch[0] == down && t.patch[1] == across ? 16 : 1); t.images++) {
                const double cost = staged_cost(gpu, job, plane, &t);
                *best = cost < *least ? t : *best;
                *least = fmin(cost, *least);
            }
}

static bool tile_in_stages(const Gpu *gpu, const Job *job, const Plane *plane, Tiling *best) {
    enum { LARGEST_TILE = 8 };
    const int64_t *unit = job->kind == JOB_CONV_DATA_GRAD ? plane->window.stride : (int64_t[]){1, 1};
    double least = INFINITY;
    for (int64_t h = unit[0]; h <= LARGEST_TILE; h += unit[0])
        for (int64_t w = unit[1]; h * w <= LARGEST_TILE; w += unit[1])
            if (span(job, plane, (int64_t[]){h, w}) <= WIDEST_SPAN)
                try_patches(gpu, job, plane, (Tiling){{h, w}}, best, &least);
    return isfinite(least);
}

static bool describe_problem(const Job *job, Plane *plane) {
    const ConvViews views = conv_views(job);
    const int spatial = views.x->rank - 2;
    if (job->kind == JOB_MATMUL || spatial > 2 || views.w->shape[1] != 1 || job->window.groups < 2 ||
        job->window.groups != views.w->shape[0] || !is_channels_last(views.x) ||
        (job->kind != JOB_CONV_WEIGHT_GRAD && job->prologues[1]))
        return false;
    *plane = (Plane){as_plane(*views.x), as_plane(*views.y), {.size = {1}, .stride = {1}, .dilation = {1}}};
    for (int axis = 0, at = 2 - spatial; axis < spatial; axis++, at++) {
        plane->window.size[at] = job->window.size[axis];
        plane->window.stride[at] = job->window.stride[axis];
        plane->window.dilation[at] = job->window.dilation[axis];
        plane->window.pad_before[at] = job->window.pad_before[axis];
    }
    const int64_t taps = shape_product(plane->window.size, 2);
    const int most_lanes = (taps <= 9 ? 4 : taps <= 25 ? 2 : 1) / (views.x->dtype == BK_F64 && taps <= 25 ? 2 : 1);
    set_lanes(job, plane, most_lanes);
    return taps <= MOST_TAPS && MAX(plane->window.stride[0], plane->window.stride[1]) <= LONGEST_STRIDE;
}

bk_error *gpu_prepare_depthwise(Gpu *gpu, const Job *job, int config, Kernel **kernel) {
    Plane plane;
    Tiling t = {0};
    if (config || !describe_problem(job, &plane))
        return NULL;
    const bool staged = image_prologue(job) && tile_in_stages(gpu, job, &plane, &t);
    const bool is_tall = !staged && tile_in_columns(gpu, job, &plane, &t);
    if (!staged && !is_tall && !tile_directly(job, &plane, &t))
        return NULL;
    const int resident = is_tall ? t.resident : RESIDENT;
    const bool sums_pixels = job->kind == JOB_CONV_WEIGHT_GRAD;
    const View *tiled = tiled_view(job, &plane);
    const int lanes = plane.lanes;
    const int64_t columns = plane.columns, groups = plane.groups;
    const int64_t splits = divide_up(t.runs, divide_up(t.runs, MAX(1, resident * (int64_t)gpu->processors / groups)));

    Recipe recipe = job_recipe(job, "depthwise", source_depthwise, THREADS);
    recipe.start = job->modes.tune ? START_IF_USED : recipe.start;
    Text *text = &recipe.definitions;
    emit_window(text, &plane.window, &plane.x, &plane.y);
    emit_axes(text, "tile", t.tile, 2);
    emit_axes(text, "patch", t.patch, 2);
    text_add(text, "#define STAGED %d\nenum { PATCH_IMAGES = %" PRId64 ", STREAMS = %d };\n", staged, t.images,
             MIN(loaded_streams(image_prologue(job)), 12));
    recipe.shared_bytes = (unsigned)t.stage_bytes;
    text_add(text, "enum { FORWARD, DATA_GRAD, DIRECTION = %d, LANES = %d, COLUMNS = %" PRId64 ", RESIDENT = %d };\n",
             job->kind - JOB_CONV, lanes, columns, resident);
    text_add(text, "enum { AHEAD = %d };\n", is_tall ? t.ahead : WIDEST_SPAN);
    text_add(text, "constexpr offset VECTORS = %" PRId64 ";\n#define SPLITS_SUM %d\n", tiled->shape[1] / lanes,
             sums_pixels);
    text_add(text, "#define PIXELS offset(words.at[SIZES + %d])\n",
             add_size(&recipe.sizes, shape_product(tiled->shape, 4) / tiled->shape[1]));
    text_add(text, "#define BATCH offset(words.at[SIZES + %d])\n", add_size(&recipe.sizes, tiled->shape[0]));
    emit_prologue(&recipe, job, sums_pixels, "Image", lanes);
    recipe.grid[0] = (unsigned)splits;
    recipe.grid[1] = (unsigned)groups;
    if (sums_pixels) {
        emit_prologue(&recipe, job, 0, "Gradient", lanes);
        recipe.shared_bytes =
            MAX(recipe.shared_bytes, (unsigned)(THREADS * lanes * dtype_size(dtype_lane(tiled->dtype))));
    } else {
        emit_epilogue(&recipe, job, lanes, columns, groups, splits);
    }
    Kernel *made;
    TRY(generated_new(gpu, &recipe, &made));
    snprintf(made->algorithm, sizeof made->algorithm, "%sdepthwise %" PRId64 "x%" PRId64, staged ? "staged " : "",
             t.tile[0], t.tile[1]);
    if (sums_pixels)
        return append_sum(gpu, job, made, splits, NULL, kernel);
    *kernel = made;
    return NULL;
}
