#include "core/onnx/quantizer/histogram.h"

#include <math.h>

#include "core/launch/host.h"

enum { DROPPED_BITS = 32 - HISTOGRAM_BITS, BINS_OF_A_SIGN = 1 << (HISTOGRAM_BITS - 1), STEPS = UINT8_MAX };
enum { CANDIDATES = 96 };                // for each end of the range
static const double SHRINK = 0.97;       // from one to the next
static const double FINEST_STEP = 1e-15; // whose product with a weight's scale is still a normal float

void histogram_add(Scope *outer, Histogram *histogram, Tensor *x) {
    Scope scope;
    scope_nest(&scope, outer);
    const int64_t count = element_count(x);
    float *values = scope_allocate(&scope, (size_t)count, sizeof *values);
    tensor_read(&scope, x, values);
    float lowest = histogram->lowest, highest = histogram->highest;
    for (int64_t i = 0; i < count && !scope.error; i++) {
        const float value = values[i];
        if (!isfinite(value)) {
            histogram->has_nan |= isnan(value);
            continue;
        }
        uint32_t bits;
        memcpy(&bits, &value, sizeof bits);
        histogram->counts[bits >> DROPPED_BITS] += value != 0;
        lowest = MIN(lowest, value);
        highest = MAX(highest, value);
    }
    histogram->lowest = lowest;
    histogram->highest = highest;
    scope_check(outer, scope_close(&scope));
}

static double middle_of(int bin) {
    const uint32_t bits = (uint32_t)bin << DROPPED_BITS | 1U << (DROPPED_BITS - 1);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// One end of a range, as a distance from zero.
typedef struct {
    double reach;
    double inside;   // how many values of this sign it holds
    double clipping; // the squared errors of the others
} End;

static void list_ends(const int64_t *counts, double furthest, End ends[CANDIDATES]) {
    for (int i = 0; i < CANDIDATES; i++)
        ends[i] = (End){furthest * pow(SHRINK, i)};
    for (int bin = 0; bin < BINS_OF_A_SIGN; bin++)
        for (int i = 0; counts[bin] && i < CANDIDATES; i++) {
            const double excess = fmin(middle_of(bin), furthest) - ends[i].reach;
            if (excess > 0)
                ends[i].clipping += (double)counts[bin] * excess * excess;
            else
                ends[i].inside += (double)counts[bin];
        }
}

Grid choose_grid(const Histogram *histogram) {
    End above[CANDIDATES], below[CANDIDATES];
    list_ends(histogram->counts, histogram->highest, above);
    list_ends(histogram->counts + BINS_OF_A_SIGN, -histogram->lowest, below);
    double least = INFINITY, scale = 0, depth = 0;
    for (const End *high = above; high < above + CANDIDATES; high++)
        for (const End *low = below; low < below + CANDIDATES; low++) {
            // Rounding errors are spread evenly over a step, so their mean square is a twelfth of its square.
            const double step = (high->reach + low->reach) / STEPS;
            const double error = (high->inside + low->inside) * step * step / 12 + high->clipping + low->clipping;
            if (error < least) {
                least = error;
                scale = step;
                depth = low->reach;
            }
        }
    if (scale < FINEST_STEP) // the samples say nothing, so take the range from -1 to 1
        return (Grid){2.0F / STEPS, STEPS / 2};
    return (Grid){(float)scale, (uint8_t)rint(depth / scale)};
}
