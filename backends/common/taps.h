// The sparse matrix of a JOB_RESAMPLE, built once for all backends.
#pragma once

#include "backends/job.h"
#include "base/error.h"

// y[i] is the sum of weights[t] * x[sources[t]] for t from starts[i] up to starts[i + 1].
typedef struct {
    int64_t *starts, *sources;
    double *weights;
} Taps;

bk_error *taps_new(const Resample *resample, int64_t x_length, int64_t y_length, Taps *taps);
void taps_free(Taps *taps);
