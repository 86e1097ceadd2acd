// Jobs that choose some of their input's elements: the true ones of a mask, and the boxes that survive suppression.
#include "backends/reference/reference.h"

bk_error *reference_nonzero(const Job *job, const Arg *args) {
    const View *mask = &job->views[0];
    const uint8_t *element = args[0].pointer;
    int64_t *next = args[1].pointer;
    const int64_t *end = next + view_elements(&job->views[1]);
    FOR_INDEX(at, mask->shape, mask->rank) {
        if (*element++ && next < end) {
            memcpy(next, at, (size_t)mask->rank * sizeof *at);
            next += mask->rank;
        }
    }
    return NULL;
}

// Rounded to the boxes' type, in which other backends compare it with the threshold.
static double intersection_over_union(const void *boxes, DType dtype, int64_t first, int64_t second) {
    double areas[2] = {1, 1}, shared = 1;
    for (int axis = 0; axis < 2; axis++) {
        const double lows[] = {load_float(boxes, dtype, 4 * first + axis), load_float(boxes, dtype, 4 * second + axis)};
        const double highs[] = {load_float(boxes, dtype, 4 * first + 2 + axis),
                                load_float(boxes, dtype, 4 * second + 2 + axis)};
        for (int i = 0; i < 2; i++)
            areas[i] *= highs[i] - lows[i];
        shared *= MAX(MIN(highs[0], highs[1]) - MAX(lows[0], lows[1]), 0);
    }
    const double ratio = shared / (areas[0] + areas[1] - shared);
    return dtype == BK_F32 ? (float)ratio : ratio;
}

bk_error *reference_suppress(const Job *job, const Arg *args) {
    const int64_t *groups = args[1].pointer;
    uint8_t *kept = args[4].pointer;
    for (int64_t box = 0; box < job->views[0].shape[0]; box++) {
        int64_t rivals = 0;
        bool overlaps = false;
        for (int64_t earlier = 0; earlier < box; earlier++)
            if (kept[earlier] && (!groups || groups[earlier] == groups[box])) {
                rivals++;
                overlaps |= intersection_over_union(args[0].pointer, job->views[0].dtype, earlier, box) > args[2].real;
            }
        kept[box] = !overlaps && rivals < args[3].integer;
    }
    return NULL;
}
