// Where the samples of a SAMPLE_BINS point lie.
#pragma once

#include <math.h>

#include "backends/common/scalar.h"
#include "backends/job.h"

enum { BIN_IMAGE, BIN_STARTS, BIN_SIZES = BIN_STARTS + 2, BIN_COORDINATES = BIN_SIZES + 2 };

// Along one axis, sample i lies at first + i * step. They ascend, and most that miss the image are left out.
typedef struct {
    double first, step, weight;
    int64_t count;
} Lattice;

static inline Lattice bin_lattice(double start, double size, int32_t samples, int64_t extent) {
    const double count = samples ? samples : ceil(size);
    if (!(count >= 1) || !isfinite(start + size))
        return (Lattice){0};
    const double step = fabs(size) / count, first = start + MIN(size, 0) + step / 2;
    if (samples || count == 1)
        return (Lattice){first, step, 1 / count, (int64_t)count};
    // Steps are over half a pixel here, which bounds the work for a bin of any size.
    const double skipped = MAX(floor((-1 - first) / step), 0);
    return (Lattice){first + skipped * step, step, 1 / count,
                     (int64_t)MAX(MIN(count - skipped, 2.0 * (double)extent + 4), 0)};
}

// False for a sample that is over a pixel outside the image. Any other is moved inside.
static inline bool lattice_position(const Lattice *lattice, int64_t sample, int64_t extent, double *position) {
    const double at = lattice->first + (double)sample * lattice->step;
    *position = MIN(MAX(at, 0), (double)extent - 1);
    return at >= -1 && at <= (double)extent;
}

static inline bk_error *check_bin_image(double image, int64_t images) {
    return image > -1 && image < (double)images ? NULL : index_fault(image == image ? float_to_int(image) : -1, images);
}
