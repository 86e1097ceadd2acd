// Winograd's transforms along one axis, on many lines at once, with channels in the lanes.
//
// The points are 0, then pairs +a and -a, then infinity, which an odd count of points leaves out.
#pragma once

#include "backends/cpu/kernels/fusion.h"

#define window_transform VARIANT(window_transform)
#define evaluation_transform VARIANT(evaluation_transform)
#define combination_transform VARIANT(combination_transform)

enum { MAX_POINTS = 8 };

// `count` repeats, and how far each moves the source and the target, in elements.
typedef struct {
    int64_t count, from, to;
} Loop;

// What the last pass of a combination does to results on their way out.
typedef struct {
    Simple simple;
    const real *view; // the start of the output, which places the residual
    int64_t channel;  // that of the lines' first lane
    vec poison;       // zeros, until a result is not finite
} Finish;

typedef struct {
    const real *from;
    real *to;
    int64_t from_step, to_step; // from one value of a line to the next
    Loop outer, inner;
    int64_t channels;       // adjacent. Stores are padded to whole vectors, unless there is a finish
    unsigned read, written; // a bit for each value of a line. What is not read counts as 0
    Finish *finish;
} Lines;

typedef void (*LineTransform)(const Lines *lines);

// The matrix B^T: a window of `points` inputs to the points. It holds the interpolation's divisors.
LineTransform window_transform(int points);

// G and A: `terms` filter taps or output gradients, as a polynomial, to its values at the points.
LineTransform evaluation_transform(int points, int terms);

// The transposes of those: the products at the points to `terms` outputs or filter gradients.
LineTransform combination_transform(int points, int terms);

// vec_load_first and vec_store_first, for counts that are mostly LANES.
ALWAYS_INLINE vec vec_load_some(const real *from, int count) {
    return count == LANES ? vec_load(from) : vec_load_first(from, count);
}

ALWAYS_INLINE void vec_store_some(real *to, vec value, int count) {
    if (count == LANES)
        vec_store(to, value);
    else
        vec_store_first(to, value, count);
}

static inline unsigned bit_range(int64_t first, int64_t end) { return first < end ? (1U << end) - (1U << first) : 0; }

static inline bool finish_is_finite(const Finish *finish) {
    for (int lane = 0; lane < LANES; lane++)
        if (finish->poison[lane] != 0)
            return false;
    return true;
}
