// A block of the input is staged as *planes* of words, with a word for each pooled pixel. One step of the depth, at one
// position of the pooling's window, is then a run of one plane. There is a plane for each column that a word can start
// in, and even and odd rows have a half each.
#pragma once

#include "backends/cpu/kernels/fusion.h"

#define list_steps VARIANT(list_steps)
#define pack_stem_weights VARIANT(pack_stem_weights)
#define stage_planes VARIANT(stage_planes)
#define pool_windows VARIANT(pool_windows)

enum { DEPTH, HEIGHT, WIDTH, AXES };
enum { MOST_STEPS = 128, MOST_OUTPUTS = 128 };
enum { TILE_CHANNELS = VEC_REGISTERS / 8 }; // each with the four sums of a 2x2 window

typedef enum { IN_F32, IN_PAIRS, IN_TWIN_PAIRS } Arithmetic;

typedef struct {
    int64_t source, stride, taps, pad, pooled;
} StemAxis;

typedef struct {
    int32_t offsets[2]; // in the planes, for the window's upper and lower row. Its right column lies a plane further on
    int32_t weights[2]; // among an output channel's. The second is -1 unless the word is a pair
} Step;

// A block is `rows` pooled rows at one pooled depth of one image.
typedef struct {
    DType dtype;
    Arithmetic arithmetic;
    StemAxis axes[AXES];
    int64_t inputs, outputs, batch_stride, channel_stride;
    int64_t window_depth, rows;
    int step_count;
    Step steps[MOST_STEPS];
} Stem;

// A *slab* is the planes of one channel at one depth. Pairs run along the rows. A last column that is left over takes
// two more planes for pairs down the columns, and two for single taps.
static inline int64_t slab_planes(const Stem *stem) {
    const int64_t taps = stem->axes[WIDTH].taps;
    return stem->arithmetic == IN_F32 ? taps + 1 : taps + (taps % 2 ? 3 : 0);
}

static inline int64_t block_depth(const Stem *stem) { return stem->axes[DEPTH].taps + stem->window_depth - 1; }

static inline int64_t half_plane_words(const Stem *stem) {
    return round_up((stem->rows + stem->axes[HEIGHT].taps / 2) * stem->axes[WIDTH].pooled + LANES, LANES);
}

static inline int64_t slab_words(const Stem *stem) { return slab_planes(stem) * 2 * half_plane_words(stem); }
static inline int64_t block_words(const Stem *stem) { return stem->inputs * block_depth(stem) * slab_words(stem); }

// Each row is copied with its padding on its way to the planes. A pair reads one row more than the block has.
static inline int64_t padded_row_bytes(const Stem *stem) {
    const StemAxis *width = &stem->axes[WIDTH];
    return round_up((2 * round_up(width->pooled, LANES) + width->taps + 1) * dtype_size(stem->dtype), VEC_BYTES);
}

static inline int64_t padded_bytes(const Stem *stem) {
    return (2 * stem->rows + stem->axes[HEIGHT].taps) * padded_row_bytes(stem);
}

static inline int64_t stem_weight_words(const Stem *stem) {
    return round_up(stem->outputs, TILE_CHANNELS) * stem->step_count;
}

typedef struct {
    int64_t image, depth, row, rows; // in the pooled result
} StemBlock;

void list_steps(Stem *stem);
void pack_stem_weights(const Stem *stem, const void *weights, real *packed);
void stage_planes(const Stem *stem, const char *source, StemBlock block, char *padded, real *planes);

typedef struct {
    const real *weights;
    const Simple *simple;
    char *values, *winners; // of the first pixel. The latter may be null
} Windows;

// Makes `count` pixels of the result.
void pool_windows(const Stem *stem, const real *planes, int64_t count, Windows windows);
