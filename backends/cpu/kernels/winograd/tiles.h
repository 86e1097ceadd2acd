// Transforms of whole tiles of images and filters, one axis after another, through the first-level cache.
#pragma once

#include "backends/cpu/kernels/winograd/lines.h"

#define grid_of VARIANT(grid_of)
#define image_to_points VARIANT(image_to_points)
#define points_to_image VARIANT(points_to_image)
#define filters_to_points VARIANT(filters_to_points)
#define points_to_filters VARIANT(points_to_filters)

// Fewer axes are padded in front with axes of one element, tap and point.
enum { DEPTH, HEIGHT, WIDTH, AXES };

// The most points in a tile, which the transforms' memory on the stack is sized for.
enum { MAX_TILE_POINTS = 288 };

// One axis of a correlation with stride 1, cut up for F(tile, taps). Each phase of a dilation is tiled apart.
typedef struct {
    int64_t in, out, pad, dilation;
    int taps, tile;
} Axis;

static inline int axis_points(const Axis *axis) { return axis->tile + axis->taps - 1; }
static inline int64_t axis_tiles(const Axis *axis) {
    return axis->dilation * divide_up(divide_up(axis->out, axis->dilation), axis->tile);
}

// How the tiles of one operand lie in its dense, channels-last memory. They count in row-major order.
typedef struct {
    struct GridAxis {
        LineTransform transform;
        int points, span, step; // a tile covers `span` values, and the next starts `step` further on
        int64_t extent, pad, dilation, phase_tiles;
        int64_t pitch; // in pixels, from one value to the next
    } axes[AXES];
    int64_t channels;
    int64_t run_tiles, run_channels; // how much is transformed at a time
} Grid;

typedef enum { GRID_INPUT, GRID_OUTPUT_GRAD, GRID_OUTPUT } GridKind;

Grid grid_of(GridKind kind, const Axis *axes, int64_t channels);

// A matrix for each point, with a row for each tile or filter. Rows are padded to whole vectors.
typedef struct {
    real *data;
    int64_t row_stride, point_stride;
} Points;

// An odd number of cache lines for each point, so that the values of one line do not meet in one cache set.
static inline int64_t point_stride_for(int64_t count) {
    const int64_t line = CACHE_LINE / sizeof(real);
    return (divide_up(count, line) | 1) * line;
}

// Some tiles and channels of an operand.
typedef struct {
    int64_t tile, tiles, channel, channels;
} Block;

// An input: its memory, or its prologue and room for `staging_count` elements that the prologue makes.
typedef struct {
    const real *view;
    const FusionRun *prologue;
    real *staging;
} Source;

static inline int64_t staging_count(const Grid *grid) {
    const struct GridAxis *width = &grid->axes[WIDTH];
    const int64_t columns = (grid->run_tiles - 1) * width->step + width->span;
    return columns * grid->axes[DEPTH].span * grid->axes[HEIGHT].span * round_up(grid->channels, LANES);
}

typedef struct {
    real *view;
    const FusionRun *epilogue;
    bool simple; // the epilogue is
    int64_t slot;
} Sink;

void image_to_points(const Grid *grid, const Source *source, Block block, Points points);

// False if a result was not finite before the epilogue.
bool points_to_image(const Grid *grid, Points points, Block block, const Sink *sink);

// Tap t of row i starts at data[i * row_stride + t * tap_stride].
typedef struct {
    real *data;
    int64_t rows, channels, row_stride, tap_stride;
} Filters;

void filters_to_points(const Axis *axes, Filters filters, Points points);
bool points_to_filters(const Axis *axes, Points points, Filters filters);
