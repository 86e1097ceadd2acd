// The values that a tensor takes, and the 8-bit grid that suits them best.
#pragma once

#include "core/tensor/tensor.h"

// A bin is the leading bits of a float32: its sign, exponent and five more. So no range must be known beforehand.
enum { HISTOGRAM_BITS = 14 };

typedef struct {
    float lowest, highest; // finite, and they include zero
    bool has_nan;
    int64_t counts[1 << HISTOGRAM_BITS]; // without zeros and infinities
} Histogram;

// x = (q - zero) * scale, for q from 0 to 255.
typedef struct {
    float scale;
    uint8_t zero;
} Grid;

void histogram_add(Scope *outer, Histogram *histogram, Tensor *x);
// With the least squared error: it clips rare large values where that pays for finer steps.
Grid choose_grid(const Histogram *histogram);
