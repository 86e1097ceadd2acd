// Cuts images into tiles, and takes blocks of them to the points and back, with the job's offers.
#pragma once

#include "backends/cpu/kernels/winograd/products.h"

#define grid_of VARIANT(grid_of)
#define order_tiles VARIANT(order_tiles)
#define image_to_points VARIANT(image_to_points)
#define points_to_image VARIANT(points_to_image)
#define fetch_source VARIANT(fetch_source)
#define fetch_sink VARIANT(fetch_sink)
#define tile_to_box VARIANT(tile_to_box)
#define box_to_tile VARIANT(box_to_tile)

// One axis of a correlation with stride 1, cut up for F(tile, taps). Each phase of a dilation is tiled apart.
typedef struct {
    int64_t in, out, pad, dilation;
    int taps, tile;
    int lead, trail; // the taps at each end in which folding has put zeros, for some channels
} Axis;

// The correlation that gives the data gradient.
static inline Axis turned_round(Axis axis) {
    const int64_t pad = (axis.taps - 1) * axis.dilation - axis.pad;
    return (Axis){axis.out, axis.in, pad, axis.dilation, axis.taps, axis.tile, axis.trail, axis.lead};
}

static inline int axis_points(const Axis *axis) { return axis->tile + axis->taps - 1; }
static inline int64_t phase_tiles(const Axis *axis) { return divide_up(axis->out, axis->dilation * axis->tile); }
static inline int64_t axis_tiles(const Axis *axis) { return axis->dilation * phase_tiles(axis); }

// By how much the transforms amplify rounding errors, as a root mean square over a tile's results.
static inline double error_growth(const Axis *axes) {
    static const double by_points[] = {0, 1, 1, 1.3, 1.3, 2.2, 2.2, 4.5, 4.5, 9, 10.6, 22, 24};
    return by_points[axis_points(&axes[DEPTH])] * by_points[axis_points(&axes[HEIGHT])] *
           by_points[axis_points(&axes[WIDTH])];
}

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
        // Where this is the input: a tile has `span` results, and result i reads `length` values from i + offset on.
        struct {
            int span, offset, length;
            int64_t extent;
        } results;
    } axes[AXES];
    int64_t channels;
    int64_t staged_tiles; // how many a prologue makes at a time
    real unevenness;      // where tiles are marked: how far their largest value may exceed that of any of their windows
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
    const void *halves; // if the prologue only widens this bf16, which the transforms then read themselves
} Source;

static inline int64_t staging_count(const Grid *grid) {
    const struct GridAxis *width = &grid->axes[WIDTH];
    const int64_t columns = (grid->staged_tiles - 1) * width->step + width->span;
    return columns * grid->axes[DEPTH].span * grid->axes[HEIGHT].span * round_up(grid->channels, LANES);
}

typedef struct {
    real *view; // null if the results are converted: by the transforms if there are `halves`, or else by the epilogue
    const FusionRun *epilogue;
    bool simple; // the epilogue is
    int64_t slot;
    real *staging; // for the epilogue to convert from: room for staging_count elements
    void *halves;  // the view in bf16. The epilogue is then simple
} Sink;

// Says that a tile or a tap is to be computed directly. Several tasks may set the same one.
typedef atomic_bool Mark;

static inline void set_mark(Mark *mark) { atomic_store_explicit(mark, true, memory_order_relaxed); }
static inline bool is_marked(const Mark *mark) { return atomic_load_explicit(mark, memory_order_relaxed); }

static inline bool any_mark(const Mark *marks, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (is_marked(marks + i))
            return true;
    return false;
}

// Matrices for `channels` channels each, `stride` elements apart.
typedef struct {
    Points first;
    int64_t channels, stride;
} PointBlocks;

// Tile i of the block has row `rows[i]` of each point's matrix. Its largest magnitude goes to a lane of `peaks[i]`.
// Given `marks`, the block has all channels, and tiles that are not even are marked.
void image_to_points(const Grid *grid, const Source *source, Block block, const uint8_t *rows, PointBlocks points,
                     vec *peaks, Mark *marks);

// Leaves out the marked tiles. Tiles that spread overlap, so they come and are left out in whole images.
// False if a result was not finite before the epilogue.
bool points_to_image(const Grid *grid, Points points, const uint8_t *rows, Block block, const Sink *sink,
                     const Mark *marks);

// A box holds one tile as it is. It has a pixel of whole vectors for each point, which is 0 where the tile has none.
void tile_to_box(const Grid *grid, const Source *source, int64_t tile, real *box);
bool box_to_tile(const Grid *grid, const real *box, Block block, const Sink *sink); // false as for points_to_image

static inline int64_t pixel_in_box(const Axis *axes, int64_t index, int64_t height, int64_t width) {
    return (index / width / height * axis_points(&axes[HEIGHT]) + index / width % height) * axis_points(&axes[WIDTH]) +
           index % width;
}

static inline int64_t result_in_box(const Axis *axes, int64_t result) {
    return pixel_in_box(axes, result, axes[HEIGHT].tile, axes[WIDTH].tile);
}

static inline int64_t tap_in_box(const Axis *axes, int64_t tap) {
    return pixel_in_box(axes, tap, axes[HEIGHT].taps, axes[WIDTH].taps);
}

// Each adds all that a block's transform and offer will touch.
void fetch_source(const Grid *grid, const Source *source, Block block, Fetch *fetch);
void fetch_sink(const Grid *grid, const Sink *sink, Block block, Fetch *fetch);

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
