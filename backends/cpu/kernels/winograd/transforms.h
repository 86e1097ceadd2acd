// Winograd's transforms of whole tiles, with channels in the lanes.
#pragma once

#include "backends/cpu/kernels/fusion.h"
#include "backends/cpu/kernels/winograd/pixels.h"

#define line_transform VARIANT(line_transform)
#define plane_transform VARIANT(plane_transform)
#define transform_of VARIANT(transform_of)
#define transform_tiles VARIANT(transform_tiles)

// Hides a value from the compiler, which then cannot turn what depends on it into further moving pointers.
#define OPAQUE(value) __asm__("" : "+r"(value))

// Keeps one moving pointer. Otherwise the compiler gives each value a pointer of its own, and spills them.
#define ADVANCE(pointer, step)                                                                                         \
    do {                                                                                                               \
        (pointer) += (step);                                                                                           \
        OPAQUE(pointer);                                                                                               \
    } while (0)

// Fewer axes are padded in front with axes of one element, tap and point.
enum { DEPTH, HEIGHT, WIDTH, AXES };

// Lines of over SHORT_LINE points round too much for results in f32, and so serve only those in bf16.
enum { SHORT_LINE = 8, MAX_POINTS = REAL_BITS == 32 ? 12 : SHORT_LINE, MAX_TILE_POINTS = 600 };
enum { PLANE_TAPS = 3, AHEAD_VECTORS = 4 };

typedef enum {
    WINDOW,      // B^T: a window of inputs to the points. It holds the interpolation's divisors
    EVALUATION,  // G and A: filter taps or output gradients, as the terms of a polynomial, to its values at the points
    COMBINATION, // their transposes: the products at the points to outputs or filter gradients
    SPREAD,      // B: the products at the points to what a tile adds to its window's gradient
} Matrix;

ALWAYS_INLINE bool leaves_points(Matrix matrix) { return matrix == COMBINATION || matrix == SPREAD; }
ALWAYS_INLINE bool has_terms(Matrix matrix) { return matrix == EVALUATION || matrix == COMBINATION; }

// What happens to results on their way out.
typedef struct {
    const Simple *simple; // may be null
    const void *view;     // the start of the output, which places the residual
    int64_t channel;      // that of the first lane
    vec poison;           // zeros, until a result is not finite
} Finish;

// Elements from one value of a tile to the next along each axis, and from one tile to the next.
typedef struct {
    void *data;
    int64_t strides[AXES], next;
    bool is_bf16; // only an image may be
} Place;

static inline char *value_at(const Place *place, int64_t offset) {
    return (char *)place->data + offset * value_size(place->is_bf16);
}

// `count` tiles alike. At the points every value exists, and channels are padded to whole vectors.
typedef struct {
    Place from, to;
    int64_t count, channels;
    unsigned inside[AXES]; // on the other side, a bit for each value that exists. The rest are read as 0
    Finish *finish;        // for what leaves the points
    const real *ahead;     // a plane transform fetches AHEAD_VECTORS from here on for each vector of filters
    vec *peaks;            // if not null, one for each tile, raised to the magnitudes that go to the points
} Tiles;

// `count` repeats, and how far each moves the source and the target, in elements.
typedef struct {
    int64_t count, from, to;
} Loop;

// A pass takes at most this many vectors of a tile's channels.
enum { PIECE_VECTORS = 8 };

// One pass over a tile, along one axis.
typedef struct {
    int64_t from_step, to_step; // from one value of a line to the next
    Loop outer, inner;
    unsigned inside; // a bit for each value that exists, on the side away from the points
    bool has_infinity;
    bool is_bf16; // the image is, where the pass has a peak or a finish
    Finish *finish;
    vec *peak; // see Tiles
} Lines;

// Stores are padded to whole vectors, unless there is a finish.
typedef void (*LineTransform)(const Lines *lines, const void *from, void *to, int64_t channels);

// For whole vectors of whole filters, whose rows follow each other on both sides.
typedef void (*PlaneTransform)(const Tiles *tiles);

LineTransform line_transform(Matrix matrix, int points, int terms);
PlaneTransform plane_transform(Matrix matrix, int points); // null but for the commonest sizes

typedef struct {
    Matrix matrix;
    int points[AXES], values[AXES]; // the latter on the side away from the points
    LineTransform lines[AXES];
    PlaneTransform plane; // only for filters
} Transform;

Transform transform_of(Matrix matrix, const int *points, const int *values);
void transform_tiles(const Transform *transform, const Tiles *tiles);

// May drop a NaN, which the check of the results finds.
ALWAYS_INLINE vec raise_peak(vec peak, vec value) {
#ifdef __AVX512F__
    enum { LARGER_MAGNITUDE = 11 };
    return INTRINSIC(_mm512_range)(peak, value, LARGER_MAGNITUDE);
#else
    return vec_at_least(vec_abs(value), peak);
#endif
}

static inline unsigned bit_range(int64_t first, int64_t end) { return first < end ? (1U << end) - (1U << first) : 0; }

static inline bool finish_is_finite(const Finish *finish) {
    for (int lane = 0; lane < LANES; lane++)
        if (finish->poison[lane] != 0)
            return false;
    return true;
}
