// Sampling at points, and its gradients. Each job walks the taps of each point.
#include <stdlib.h>

#include "backends/common/bins.h"
#include "backends/reference/reference.h"

enum { MOST_AXIS_TAPS = 4 };

typedef struct Walk Walk;
struct Walk {
    const Job *job;
    const Arg *args;
    const View *x;
    int64_t channels; // of a group
    int64_t point;
    double *sums;
    void (*visit)(const Walk *walk, int64_t x_offset, double weight);
};

// Applies border or reflection padding. Multiplies `slope` by the result's derivative.
static double moved_inside(const Sampling *sampling, double position, int64_t extent, double *slope) {
    const double last = (double)extent - 1, low = sampling->units == UNITS_EDGES ? -0.5 : 0, span = last - 2 * low;
    if (sampling->padding == OUTSIDE_REFLECTION && span > 0) {
        const double phase = fmod(fabs(position - low), 2 * span);
        *slope *= (position < low) == (phase > span) ? 1 : -1;
        position = low + (phase > span ? 2 * span - phase : phase);
    }
    *slope *= position > 0 && position < last;
    return position > 0 ? MIN(position, last) : 0;
}

// A tap's weight, or a derivative of it, as a polynomial in the position within the cell.
static double tap_weight(SampleFilter filter, int tap, int order, double fraction) {
    static const double polynomials[][MOST_AXIS_TAPS][4] = {
        [SAMPLE_NEAREST] = {{1}},
        [SAMPLE_LINEAR] = {{1, -1}, {0, 1}},
        [SAMPLE_CUBIC] = {{0, -0.75, 1.5, -0.75}, {1, 0, -2.25, 1.25}, {0, 0.75, 1.5, -1.25}, {0, 0, -0.75, 0.75}},
    };
    double sum = 0;
    for (int power = order; power < 4; power++) {
        double factor = polynomials[filter][tap][power];
        for (int i = 0; i < order; i++)
            factor *= power - i;
        sum += factor == 0 ? 0 : factor * pow(fraction, power - order);
    }
    return sum;
}

static double coordinate_of(const Walk *walk, int number) {
    const View *points = &walk->job->views[1];
    return load_float(walk->args[1].pointer, points->dtype, walk->point * points->shape[4] + number);
}

// A tap outside the image reads zero, and is visited with the offset -1.
static void walk_axes(const Walk *walk, const int32_t *orders, int axis, int64_t offset, double weight) {
    const Sampling *sampling = &walk->job->sampling;
    const int axes = walk->x->rank - 2;
    if (axis == axes) {
        walk->visit(walk, offset, weight);
        return;
    }
    const int number = sampling->units == UNITS_PIXELS ? axis : axes - 1 - axis;
    const int64_t extent = walk->x->shape[2 + axis];
    const bool cubic = sampling->filter == SAMPLE_CUBIC, nearest = sampling->filter == SAMPLE_NEAREST;
    double position = coordinate_of(walk, number), slope = 1;
    if (sampling->units != UNITS_PIXELS) {
        slope = (double)(extent - (sampling->units == UNITS_CENTRES)) / 2;
        position = (position + 1) * slope - (sampling->units == UNITS_EDGES ? 0.5 : 0);
    }
    if (sampling->padding != OUTSIDE_ZEROS && !cubic)
        position = moved_inside(sampling, position, extent, &slope);
    const double cell = nearest ? rint(position) : floor(position), fraction = isinf(position) ? 0 : position - cell;
    for (int tap = 0; tap < (cubic ? 4 : nearest ? 1 : 2); tap++) {
        double at = cell + tap - cubic;
        if (sampling->padding != OUTSIDE_ZEROS && cubic)
            at = moved_inside(sampling, at, extent, &(double){0});
        const bool inside = offset >= 0 && at >= 0 && at < (double)extent;
        walk_axes(walk, orders, axis + 1, inside ? offset + (int64_t)at * walk->x->strides[2 + axis] : -1,
                  weight * tap_weight(sampling->filter, tap, orders[number], fraction) * pow(slope, orders[number]));
    }
}

static void walk_bin(const Walk *walk, int axis, int64_t offset, double weight) {
    if (axis == 2) {
        walk->visit(walk, offset, weight);
        return;
    }
    const int64_t extent = walk->x->shape[2 + axis], stride = walk->x->strides[2 + axis];
    const Lattice lattice = bin_lattice(coordinate_of(walk, BIN_STARTS + axis), coordinate_of(walk, BIN_SIZES + axis),
                                        walk->job->sampling.samples, extent);
    for (int64_t sample = 0; sample < lattice.count; sample++) {
        double position;
        if (!lattice_position(&lattice, sample, extent, &position))
            continue;
        const int64_t cell = (int64_t)position;
        const double fraction = position - (double)cell;
        walk_bin(walk, axis + 1, offset + cell * stride, weight * lattice.weight * (1 - fraction));
        if (fraction > 0)
            walk_bin(walk, axis + 1, offset + (cell + 1) * stride, weight * lattice.weight * fraction);
    }
}

static double scale_of(const Walk *walk) {
    const DType dtype = walk->job->views[2].dtype;
    return dtype ? load_float(walk->args[2].pointer, dtype, walk->point) : 1;
}

static bk_error *walk_point(const Walk *walk, const int32_t *orders, double scale) {
    const int64_t *shape = walk->job->views[1].shape;
    if (walk->job->sampling.filter == SAMPLE_BINS) {
        const double image = coordinate_of(walk, BIN_IMAGE);
        TRY(check_bin_image(image, walk->x->shape[0]));
        walk_bin(walk, 0, (int64_t)image * walk->x->strides[0], scale);
        return NULL;
    }
    const int64_t image = walk->point / shape_product(shape + 1, 3), group = walk->point / shape[3] % shape[2];
    walk_axes(walk, orders, 0, image * walk->x->strides[0] + group * walk->channels, scale);
    return NULL;
}

static Walk walk_new(const Job *job, const Arg *args, int x_view) {
    return (Walk){job, args, &job->views[x_view], job->views[x_view].shape[1] / job->views[1].shape[2]};
}

static int64_t point_count(const Job *job) { return shape_product(job->views[1].shape, 4); }

static double x_at(const Walk *walk, int64_t offset, int64_t channel) {
    return offset < 0 ? 0 : load_float(walk->args[0].pointer, walk->x->dtype, offset + channel);
}

static void add_to_sample(const Walk *walk, int64_t offset, double weight) {
    for (int64_t c = 0; c < walk->channels; c++)
        walk->sums[c] += weight * x_at(walk, offset, c);
}

bk_error *reference_sample(const Job *job, const Arg *args) {
    Walk walk = walk_new(job, args, 0);
    walk.visit = add_to_sample;
    walk.sums = calloc((size_t)walk.channels, sizeof(double));
    bk_error *error = walk.sums ? NULL : out_of_memory();
    for (; walk.sums && !error && walk.point < point_count(job); walk.point++) {
        error = walk_point(&walk, job->sampling.orders, scale_of(&walk));
        for (int64_t c = 0; c < walk.channels; c++) {
            store_float(args[3].pointer, walk.x->dtype, walk.point * walk.channels + c, walk.sums[c]);
            walk.sums[c] = 0;
        }
    }
    free(walk.sums);
    return error;
}

static double dy_at(const Walk *walk, int view, int64_t channel) {
    return load_float(walk->args[view].pointer, walk->job->views[view].dtype, walk->point * walk->channels + channel);
}

static void add_to_image(const Walk *walk, int64_t offset, double weight) {
    for (int64_t c = 0; offset >= 0 && c < walk->channels; c++)
        walk->sums[offset + c] += weight * dy_at(walk, 0, c);
}

bk_error *reference_sample_data_grad(const Job *job, const Arg *args) {
    Walk walk = walk_new(job, args, 3);
    walk.visit = add_to_image;
    walk.sums = calloc((size_t)view_elements(walk.x), sizeof(double));
    if (!walk.sums)
        return out_of_memory();
    bk_error *error = NULL;
    for (; !error && walk.point < point_count(job); walk.point++)
        error = walk_point(&walk, job->sampling.orders, scale_of(&walk));
    for (int64_t i = 0; i < view_elements(walk.x); i++)
        store_float(args[3].pointer, walk.x->dtype, i, walk.sums[i]);
    free(walk.sums);
    return error;
}

static void add_to_product(const Walk *walk, int64_t offset, double weight) {
    for (int64_t c = 0; c < walk->channels; c++)
        *walk->sums += weight * x_at(walk, offset, c) * dy_at(walk, 3, c);
}

bk_error *reference_sample_point_grad(const Job *job, const Arg *args) {
    double sum;
    Walk walk = walk_new(job, args, 0);
    walk.visit = add_to_product;
    walk.sums = &sum;
    const int axes = walk.x->rank - 2;
    const DType lane = job->views[1].dtype;
    for (; walk.point < point_count(job); walk.point++) {
        for (int number = 0; number < axes; number++) {
            Sampling derived = job->sampling;
            derived.orders[number]++;
            sum = 0;
            TRY(walk_point(&walk, derived.orders, scale_of(&walk)));
            store_float(args[4].pointer, lane, walk.point * axes + number, sum);
        }
        if (job->view_count > 5) {
            sum = 0;
            TRY(walk_point(&walk, job->sampling.orders, 1));
            store_float(args[5].pointer, lane, walk.point, sum);
        }
    }
    return NULL;
}
