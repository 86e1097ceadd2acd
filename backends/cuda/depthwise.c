// Own depthwise convolutions along one or two axes, with any prologue on the activations and any epilogue.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/jobs.h"
#include "backends/cuda/offers.h"
#include "backends/cuda/sources.h"

enum { THREADS = 128, MOST_TAPS = 49, LONGEST_STRIDE = 4, WIDEST_SPAN = 100 };

// The job along two axes, the first of which may be a dummy.
typedef struct {
    View x, y;
    Window window;
    int64_t tile[2];
    int lanes;
} Plane;

static View as_plane(View view) {
    view.shape[3] = view.shape[view.rank - 1];
    view.shape[2] = view.rank == 3 ? 1 : view.shape[2];
    view.rank = 4;
    return view;
}

static int64_t span(const Plane *plane, bool backwards) {
    int64_t pixels = 1;
    for (int axis = 0; axis < 2; axis++) {
        const int64_t stride = plane->window.stride[axis], tile = plane->tile[axis];
        const int64_t reach = (plane->window.size[axis] - 1) * plane->window.dilation[axis];
        pixels *= backwards ? (tile - 1 + reach) / stride + 1 : (tile - 1) * stride + reach + 1;
    }
    return pixels;
}

// The largest tile whose loads fit in registers, or for variant 1 the next.
static bool choose_tile(const Job *job, Plane *plane, int variant) {
    static const int tiles[][2] = {{4, 2}, {2, 2}, {1, 2}, {1, 1}};
    const bool backwards = job->kind == JOB_CONV_DATA_GRAD;
    const int streams = loaded_streams(job->prologues[job->kind == JOB_CONV_WEIGHT_GRAD]);
    const int words = (int)divide_up((int64_t)plane->lanes * dtype_size(plane->x.dtype), 4) * streams;
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        const bool is_line = plane->y.shape[2] == 1 && plane->x.shape[2] == 1;
        plane->tile[0] = is_line ? 1 : tiles[i][0];
        plane->tile[1] = is_line ? tiles[i][0] * tiles[i][1] : tiles[i][1];
        if (getenv("TMP_TILE")) plane->tile[0] = getenv("TMP_TILE")[0] - '0', plane->tile[1] = getenv("TMP_TILE")[1] - '0';
        for (int axis = 0; backwards && axis < 2; axis++)
            plane->tile[axis] = round_up(plane->tile[axis], plane->window.stride[axis]);
        if (getenv("TMP_TILE")) return !variant;
        const int64_t pixels = span(plane, backwards);
        if ((pixels * words <= 64 || (i == COUNT_OF(tiles) - 1 && pixels <= WIDEST_SPAN)) && variant-- == 0)
            return true;
    }
    return false;
}

static bool pose(const Job *job, Plane *plane) {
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
    plane->lanes = MIN(job_lanes(job), getenv("TMP_TILE") ? getenv("TMP_TILE")[2] - '0' : most_lanes);
    return taps <= MOST_TAPS && MAX(plane->window.stride[0], plane->window.stride[1]) <= LONGEST_STRIDE;
}

bk_error *gpu_prepare_depthwise(Gpu *gpu, const Job *job, int variant, Kernel **kernel) {
    Plane plane;
    if (!pose(job, &plane) || !choose_tile(job, &plane, variant))
        return NULL;
    const bool sums_pixels = job->kind == JOB_CONV_WEIGHT_GRAD;
    const View *tiled = job->kind == JOB_CONV_DATA_GRAD ? &plane.x : &plane.y;
    const int lanes = plane.lanes, resident = getenv("TMP_TILE") ? getenv("TMP_TILE")[3] - '0' : 3;
    const int64_t vectors = tiled->shape[1] / lanes, columns = best_columns(vectors, 8, 32, THREADS);
    const int64_t tiles =
        tiled->shape[0] * divide_up(tiled->shape[2], plane.tile[0]) * divide_up(tiled->shape[3], plane.tile[1]);
    const int64_t groups = divide_up(vectors, columns), runs = divide_up(tiles, THREADS / columns);
    const int64_t splits = divide_up(runs, divide_up(runs, MAX(1, (int64_t)resident * gpu->processors / groups)));

    Recipe recipe = job_recipe(job, "depthwise", source_depthwise, THREADS);
    Text *text = &recipe.definitions;
    emit_window(text, &plane.window, &plane.x, &plane.y);
    emit_axes(text, "tile", plane.tile, 2);
    text_add(text, "enum { FORWARD, DATA_GRAD, DIRECTION = %d, LANES = %d, COLUMNS = %" PRId64 ", RESIDENT = %d };\n",
             job->kind - JOB_CONV, lanes, columns, resident);
    text_add(text, "constexpr offset VECTORS = %" PRId64 ";\n#define SPLITS_SUM %d\n", vectors, sums_pixels);
    text_add(text, "#define PIXELS offset(words.at[SIZES + %d])\n",
             add_size(&recipe.sizes, shape_product(tiled->shape, 4) / tiled->shape[1]));
    text_add(text, "#define TILES offset(words.at[SIZES + %d])\n", add_size(&recipe.sizes, tiles));
    emit_prologue(&recipe, job, sums_pixels, "Image", lanes);
    recipe.grid[0] = (unsigned)splits;
    recipe.grid[1] = (unsigned)groups;
    if (sums_pixels) {
        emit_prologue(&recipe, job, 0, "Gradient", lanes);
        recipe.shared_bytes = (unsigned)(THREADS * lanes * dtype_size(dtype_lane(tiled->dtype)));
    } else {
        emit_epilogue(&recipe, job, lanes, columns, groups, splits);
    }
    Kernel *made;
    TRY(generated_new(gpu, &recipe, &made));
    snprintf(made->algorithm, sizeof made->algorithm, "depthwise %" PRId64 "x%" PRId64, plane.tile[0], plane.tile[1]);
    if (sums_pixels)
        return append_sum(gpu, job, made, splits, NULL, kernel);
    *kernel = made;
    return NULL;
}
