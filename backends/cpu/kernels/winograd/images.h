// Cuts images into tiles, and takes blocks of them to the points and back, with the job's offers.
#pragma once

#include "backends/cpu/kernels/winograd/products.h"

#define grid_of VARIANT(grid_of)
#define order_tiles VARIANT(order_tiles)
#define image_to_points VARIANT(image_to_points)
#define points_to_image VARIANT(points_to_image)
#define fetch_image VARIANT(fetch_image)

// One axis of a correlation with stride 1, cut up for F(tile, taps). Each phase of a dilation is tiled apart.
typedef struct {
    int64_t in, out, pad, dilation;
    int taps, tile;
} Axis;

static inline int axis_points(const Axis *axis) { return axis->tile + axis->taps - 1; }
static inline int64_t phase_tiles(const Axis *axis) { return divide_up(axis->out, axis->dilation * axis->tile); }
static inline int64_t axis_tiles(const Axis *axis) { return axis->dilation * phase_tiles(axis); }

// Whether the last tile of each phase can do without the point at infinity.
static inline bool skips_infinity(const Axis *axis) {
    return axis_points(axis) % 2 == 0 && divide_up(axis->out, axis->dilation) % axis->tile != 0;
}

// How the tiles of one operand lie in its dense, channels-last memory. They count in row-major order.
typedef struct {
    Transform transform;
    struct GridAxis {
        int span, step; // a tile covers `span` values, and the next starts `step` further on
        int64_t extent, pad, dilation, phase_tiles;
        int64_t pitch; // in pixels, from one value to the next
    } axes[AXES];
    int64_t channels;
    int64_t staged_tiles; // how many a prologue makes at a time
} Grid;

// A matrix with terms has the output's grid, and the others the input's.
Grid grid_of(Matrix matrix, const Axis *axes, int64_t channels);

void order_tiles(const Axis *axes, Range tiles, bool may_skip, TileOrder *order);

// Some tiles and channels of an operand.
typedef struct {
    Range tiles;
    int64_t channel, channels;
} Block;

// An input: its memory, or its prologue and room for `staging_count` elements that the prologue makes.
typedef struct {
    const real *view;
    const FusionRun *prologue;
    real *staging;
} Source;

static inline int64_t staging_count(const Grid *grid) {
    const struct GridAxis *width = &grid->axes[WIDTH];
    const int64_t columns = (grid->staged_tiles - 1) * width->step + width->span;
    return columns * grid->axes[DEPTH].span * grid->axes[HEIGHT].span * round_up(grid->channels, LANES);
}

// What a source reads, as far as is known.
static inline const real *source_memory(const Source *source) {
    return source->prologue ? source->prologue->simple.source : source->view;
}

typedef struct {
    real *view;
    const FusionRun *epilogue;
    bool simple; // the epilogue is
    int64_t slot;
} Sink;

// Tile i of the block has row `rows[i]` of each point's matrix.
void image_to_points(const Grid *grid, const Source *source, Block block, const uint8_t *rows, Points points);

// False if a result was not finite before the epilogue. Tiles that spread overlap, so their block is whole images.
bool points_to_image(const Grid *grid, Points points, const uint8_t *rows, Block block, const Sink *sink);

// Ignores a null view.
void fetch_image(const Grid *grid, const real *view, Block block, Fetch *fetch);

// Where row `row` of the matrices lies, for a transform.
static inline Place place_of_points(const Transform *transform, Points points, int64_t row) {
    const int64_t line = transform->points[WIDTH] * points.point_stride;
    return (Place){points.data + row * points.row_stride,
                   {transform->points[HEIGHT] * line, line, points.point_stride},
                   points.row_stride};
}

static inline void clear_pixels(real *to, int64_t stride, int64_t count, int64_t channels) {
    if (stride == channels) {
        memset(to, 0, (size_t)(count * channels) * sizeof *to);
        return;
    }
    for (; count > 0; count--, to += stride)
        for (int64_t channel = 0; channel < channels; channel += LANES)
            vec_store_some(to + channel, (vec){0}, (int)MIN(LANES, channels - channel));
}
