// The taps of a block of sampled points: which pixels each reads, and with what weights. Vectors run across the points.
#pragma once

#include "backends/cpu/kernels/detection.h"

enum { BLOCK_POINTS = 64, MOST_AXIS_TAPS = 4, MOST_TAPS = 64, OUTSIDE = -1 };

typedef struct {
    Sampling sampling;
    int axes, axis_taps, taps;
    int32_t extents[MAX_SPATIAL];
} Sampler;

typedef real BlockValues[BLOCK_POINTS];

typedef struct {
    int count;
    _Alignas(CACHE_LINE) int32_t pixels[MOST_TAPS][BLOCK_POINTS]; // row-major positions in an image, or OUTSIDE
    // For each coordinate: where a point lies in its cell, and the derivative of that.
    BlockValues fractions[MAX_SPATIAL], slopes[MAX_SPATIAL];
} Block;

#define locate_points VARIANT(locate_points)
#define weigh_taps VARIANT(weigh_taps)

// Fills in the block for its `count` points.
void locate_points(const Sampler *sampler, const real *points, Block *block);
// The weight of each tap, differentiated once more by the coordinate `derived` unless that is -1. `scales` may be null.
void weigh_taps(const Sampler *sampler, const Block *block, const real *scales, int derived, BlockValues *weights);
