// Finds the results that Winograd's rounding would spoil, so that they can be computed directly.
//
// A transform mixes all values of a tile, so each result errs by a share of the tile's largest value, whether or not
// its own window holds that value.
#pragma once

#include "backends/cpu/kernels/winograd/scheme.h"
#include "backends/cpu/kernels/winograd/strips.h"

#define most_unevenness VARIANT(most_unevenness)
#define is_even VARIANT(is_even)
#define add_scales VARIANT(add_scales)
#define has_outliers VARIANT(has_outliers)
#define marking_of VARIANT(marking_of)
#define mark_cancelled VARIANT(mark_cancelled)

real most_unevenness(const Scheme *scheme); // see Grid

// Whether each window of the strip's tile `index` holds, in some channel, a value not far below the tile's largest,
// which is in a lane of `peak`. A tile of zeros is even too: its results are exact.
bool is_even(const Grid *grid, const Strip *strip, int64_t index, Place image, vec peak);

// In each lane, the binary exponents of the peaks that are not zero. It starts zeroed.
typedef struct {
    vec count, total, largest;
} Scales;

void add_scales(Scales *scales, const vec *peaks, int64_t count);
bool has_outliers(const Scales *scales); // tiles far above the geometric mean

// A weight gradient sums over all tiles, so it is judged by its outcome. A weight has cancelled if it is smaller than
// `ratio` times the sums that it was made from. A tap of a channel is marked if more than `share` of its weights have.
typedef struct {
    Mark *marks; // for each channel and tap
    real ratio, share;
    bool wary; // a single weight is then enough in a channel that stands far above the others
} Marking;

// For weights that run along the channels `along`. Be `wary` if the images have outliers.
Marking marking_of(const Scheme *scheme, Mark *marks, const Channels *along, bool wary);

// Marks the rows and channels of `filters`, which `transform` has made from `sums`.
void mark_cancelled(const Transform *transform, Points sums, Filters filters, Marking rows, Marking channels);
