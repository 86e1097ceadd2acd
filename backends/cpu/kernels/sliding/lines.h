// Depthwise arithmetic on one line of a walk.
#pragma once

#include "backends/cpu/kernels/sliding/walk.h"

#define convolve_line VARIANT(convolve_line)
#define correlate_line VARIANT(correlate_line)

// Filters are held as (vector of channels, tap, lane), with the vectors of each block placed by vector_start.
typedef struct {
    vec *filters; // the block's
    int64_t taps;
    const Simple *simple; // or null
} Depthwise;

// Both take a Depthwise. The first writes the targets, and the second adds their products with the sources to the
// filters.
void convolve_line(const Line *line, void *context);
void correlate_line(const Line *line, void *context);
