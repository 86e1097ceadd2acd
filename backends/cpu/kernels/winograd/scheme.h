// A scheme: a correlation with stride 1, and how it is cut into tiles, blocks and tasks.
#pragma once

#include "backends/cpu/kernels/winograd/images.h"

#define choose_scheme VARIANT(choose_scheme)
#define convolution_memory VARIANT(convolution_memory)
#define pack_filters VARIANT(pack_filters)
#define unpack_filters VARIANT(unpack_filters)
#define panel_from_packed VARIANT(panel_from_packed)
#define run_convolution VARIANT(run_convolution)
#define weight_grad_memory VARIANT(weight_grad_memory)
#define run_weight_grad VARIANT(run_weight_grad)

enum {
    WIDE_BLOCK = 256 / sizeof(real)
}; // the most output channels in a block, and in a weight gradient input channels

// Things are dealt evenly into blocks, which are worked on in cache, and blocks into parts, which make tasks.
typedef struct {
    int64_t count, block, parts;
    int64_t pieces; // how many of them folding has made of each real one
} Channels;

// A data gradient is a correlation from dy to dx, with the filters turned round. Or else it `spreads`: it runs the
// convolution's own tiles backwards and adds up their windows, which takes fewer tiles where dy is smaller than dx.
typedef struct {
    JobKind kind;
    int threads;
    bool constant_weights, spreads;
    bool any_size;         // the packed filters must not depend on the image's size
    bool is_coarse;        // the result is rounded to bf16, which hides more of the transforms' errors
    bool has_half_weights; // or a gradient in halves
    int image_size;        // of an image's elements in memory
    Axis axes[AXES];
    int64_t batch;
    Channels inputs, outputs;
    int64_t tile_blocks, tile_parts;
    bool whole_filters; // all filters are transformed beforehand, rather than block by block in each task
    bool shared_inputs; // likewise all tiles of the input
    double cycles;
} Scheme;

static inline int64_t scheme_points(const Scheme *scheme) {
    const Axis *axes = scheme->axes;
    return (int64_t)axis_points(&axes[DEPTH]) * axis_points(&axes[HEIGHT]) * axis_points(&axes[WIDTH]);
}

static inline int64_t scheme_taps(const Scheme *scheme) {
    return (int64_t)scheme->axes[DEPTH].taps * scheme->axes[HEIGHT].taps * scheme->axes[WIDTH].taps;
}

static inline int64_t scheme_tiles(const Scheme *scheme) {
    const Axis *axes = scheme->axes;
    return scheme->batch * axis_tiles(&axes[DEPTH]) * axis_tiles(&axes[HEIGHT]) * axis_tiles(&axes[WIDTH]);
}

static inline Range part_range(int64_t total, int64_t parts, int64_t index) {
    return (Range){part_start(total, parts, index), part_start(total, parts, index + 1)};
}

// Blocks of tiles are made of whole units.
static inline int64_t tile_unit(const Scheme *scheme) {
    return scheme->spreads ? scheme_tiles(scheme) / scheme->batch : 1;
}

// The first task of each worker is the only one that nothing has been fetched for.
static inline bool is_first_task(const Scheme *scheme, int64_t tasks, int64_t index, int worker) {
    return index == part_start(tasks, MIN(tasks, scheme->threads), worker);
}

static inline int64_t channel_blocks(const Channels *channels) { return divide_up(channels->count, channels->block); }

static inline Block block_at(Range tiles, const Channels *channels, int64_t index) {
    const int64_t first = index * channels->block;
    return (Block){tiles, first, MIN(channels->block, channels->count - first)};
}

static inline Transform filter_transform(const Scheme *scheme, Matrix matrix) {
    const Axis *axes = scheme->axes;
    const int points[] = {axis_points(&axes[DEPTH]), axis_points(&axes[HEIGHT]), axis_points(&axes[WIDTH])};
    Transform transform = transform_of(matrix, points, (int[]){axes[DEPTH].taps, axes[HEIGHT].taps, axes[WIDTH].taps});
    if (points[DEPTH] == 1 && points[HEIGHT] == points[WIDTH] && axes[HEIGHT].taps == PLANE_TAPS &&
        axes[WIDTH].taps == PLANE_TAPS)
        transform.plane = plane_transform(matrix, points[WIDTH]);
    return transform;
}

// Tap t of row i starts at data[i * row_stride + t * tap_stride].
typedef struct {
    real *data;
    int64_t rows, channels, row_stride, tap_stride;
    const real *ahead; // see Tiles
} Filters;

// To the points, or back if there is a finish.
static inline void transform_filters(const Transform *transform, Filters filters, Points points, Finish *finish) {
    const int *taps = transform->values;
    const int64_t line = taps[WIDTH] * filters.tap_stride;
    const Place here = {filters.data, {taps[HEIGHT] * line, line, filters.tap_stride}, filters.row_stride};
    const Place there = place_of_points(transform, points, 0);
    transform_tiles(transform,
                    &(Tiles){finish ? there : here,
                             finish ? here : there,
                             filters.rows,
                             filters.channels,
                             {bit_range(0, taps[DEPTH]), bit_range(0, taps[HEIGHT]), bit_range(0, taps[WIDTH])},
                             finish,
                             filters.ahead});
}

// Where inputs are read only once, each point's products take the place of the previous point's inputs.
static inline bool scheme_overwrites_inputs(const Scheme *scheme) {
    return scheme->whole_filters && !scheme->shared_inputs && scheme->outputs.parts == channel_blocks(&scheme->outputs);
}

// Given the kind, the threads, the channels and the axes of the convolution itself, fills in the rest.
// False if nothing beats `scheme->cycles`.
bool choose_scheme(Scheme *scheme);

// In elements, each a whole number of cache lines.
typedef struct {
    int64_t workspace, packed;
} Memory;

// For a weight gradient, `other` is dy and `weights` is the result. An epilogue needs `tile_parts` slots.
typedef struct {
    Source input, other;
    Sink output;
    Weights weights; // its data is null if `packed` stands in for them
    const real *packed;
    real *workspace;
    Mark *marks; // `mark_count` of them, all clear
} Operands;

// One for each tile, or in a weight gradient for each tap of each input channel, and then of each output channel.
static inline int64_t mark_count(const Scheme *scheme) {
    if (scheme->kind != JOB_CONV_WEIGHT_GRAD)
        return scheme_tiles(scheme);
    return (scheme->inputs.count + scheme->outputs.count) * scheme_taps(scheme);
}

// Both `run` functions are false if a result was not finite. What they mark is left to redo.h.
Memory convolution_memory(const Scheme *scheme, bool has_prologue);
void pack_filters(const Scheme *scheme, Weights weights, real *packed);
bool run_convolution(const Scheme *scheme, const Operands *operands);

// Both need a convolution whose packed filters are only reordered: they are not `whole_filters`.
void unpack_filters(const Scheme *scheme, const real *packed, real *weights);
void panel_from_packed(const Scheme *scheme, const real *packed, Block columns, real *panel);

Memory weight_grad_memory(const Scheme *scheme, bool has_prologue);
bool run_weight_grad(const Scheme *scheme, const Operands *operands);

// Sets `count` elements aside at the end of `*total`, on cache lines of their own. Gives their offset.
static inline int64_t reserve_elements(int64_t *total, int64_t count) {
    const int64_t offset = *total;
    *total += round_up(count, CACHE_LINE / sizeof(real));
    return offset;
}
