// Folding moves some of a filter's taps into the channels, which leaves a small filter with stride 1.
//
// - A stride's phases become channels of x: 7x7 with stride 2 over 3 channels is 4x4 over 12.
// - A large filter is cut into pieces, and shifted copies of x or y become channels: 9x9 with 3 is 3x3 with 27.
//
// The folded image is made whole in the workspace. A folded result is unfolded by adding up its copies.
#pragma once

#include "backends/cpu/kernels/winograd/scheme.h"

#define plan_fold VARIANT(plan_fold)
#define fold_image VARIANT(fold_image)
#define unfold_image VARIANT(unfold_image)
#define fold_filters VARIANT(fold_filters)
#define unfold_filters VARIANT(unfold_filters)

enum { MAX_PIECES = 64 };

typedef enum { FOLD_NOTHING, FOLD_X, FOLD_Y } FoldSide;

// Piece f at position q of the folded image is position q * stride + f * shift - offset of the image.
// Piece f at tap j of the folded filter is tap j * stride + f * |shift| - lead. What lies outside is 0.
typedef struct {
    int64_t pieces, stride, shift, offset, lead;
    int64_t extent, folded_extent, taps, folded_taps;
    int64_t memory_stride;
} FoldAxis;

typedef struct {
    FoldSide side;
    int threads;
    FoldAxis axes[AXES];
    int64_t batch, channels, pieces, batch_stride, channel_stride; // of the image that is folded
    int64_t inputs, outputs;                                       // of the filters
    int64_t image_count, filter_count;                             // the elements of the folded forms
} Fold;

// Describes `job` as a scheme's correlation, with filters cut to `most_taps` along axes of stride 1.
// False if it cannot be folded so.
bool plan_fold(const Job *job, FoldSide side, int64_t most_taps, Fold *fold, Scheme *scheme);

static inline int64_t fold_staging_count(const Fold *fold) {
    return round_up(fold->axes[WIDTH].extent * fold->channels, CACHE_LINE);
}

static inline int64_t fold_slots(const Fold *fold) { return 2 * (int64_t)fold->threads; }

// The folded image needs FEW_CHANNELS elements to spare after it.
// A prologue needs `fold_staging_count` elements for each thread, and an epilogue `fold_slots` slots.
void fold_image(const Fold *fold, const Source *image, real *folded);
void unfold_image(const Fold *fold, const real *folded, const Sink *image);

void fold_filters(const Fold *fold, Weights filters, real *folded);
void unfold_filters(const Fold *fold, const real *folded, Weights filters);
