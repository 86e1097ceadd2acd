// Sampling at points, and its gradients. Once a point's taps are known, vectors run along its channels.
// In the data gradient each task owns some channels of one image, so no sum depends on the threads.
#include <stdlib.h>

#include "backends/common/bins.h"
#include "backends/cpu/kernels/sample_taps.h"

enum { LEAST_TASK_PRODUCTS = 1 << 15, FEWEST_IN_VECTORS = 4, LINE_CHANNELS = CACHE_LINE / sizeof(real) };

typedef struct {
    Kernel base;
    JobKind kind;
    Sampler sampler;
    int64_t images, image_elements, row;  // of x; a row is one pixel's channels
    int64_t groups, run, channels;        // G, K and C
    int64_t points, image_points, slices; // `slices` of the channels share an image's data gradient
    bool gives_dscales;
    Spread spread;
} Sample;

typedef struct {
    const Sample *kernel;
    const Launch *launch;
} Call;

// The taps of one point. Those of a block lie BLOCK_POINTS apart.
typedef struct {
    const int32_t *pixels;
    const real *weights;
    int64_t count, step, row;
} PointTaps;

#define EACH_TAP(t, taps)                                                                                              \
    _Pragma("GCC unroll 4") for (int64_t t = 0; t < (taps).count * (taps).step;                                        \
                                 t += (taps).step) if ((taps).pixels[t] != OUTSIDE)

// Sets y to `start`, or to itself if that is null, plus the weighted taps.
ALWAYS_INLINE void gather_taps(PointTaps taps, const real *x, real *y, int64_t channels, const real *start) {
    enum { WIDE = 4 };
    if (channels < FEWEST_IN_VECTORS) {
        real sums[FEWEST_IN_VECTORS] = {0};
        UNROLLED for (int c = 0; c < channels; c++) sums[c] = start ? *start : y[c];
        EACH_TAP(t, taps) {
            UNROLLED for (int c = 0; c < channels; c++) sums[c] += taps.weights[t] * x[taps.pixels[t] * taps.row + c];
        }
        UNROLLED for (int c = 0; c < channels; c++) y[c] = sums[c];
        return;
    }
    int64_t c = 0;
    for (; c + (int64_t)WIDE * LANES <= channels; c += (int64_t)WIDE * LANES) {
        vec sums[WIDE];
        UNROLLED for (int64_t v = 0; v < WIDE; v++) sums[v] = start ? vec_splat(*start) : vec_load(y + c + v * LANES);
        EACH_TAP(t, taps) {
            const real *from = x + taps.pixels[t] * taps.row + c;
            UNROLLED for (int64_t v = 0; v < WIDE; v++) sums[v] += taps.weights[t] * vec_load(from + v * LANES);
        }
        UNROLLED for (int64_t v = 0; v < WIDE; v++) vec_store(y + c + v * LANES, sums[v]);
    }
    for (; c < channels; c += LANES) {
        const int lanes = (int)MIN(channels - c, LANES);
        vec sum = start ? vec_splat(*start) : vec_load_first(y + c, lanes);
        EACH_TAP(t, taps) sum += taps.weights[t] * vec_load_first(x + taps.pixels[t] * taps.row + c, lanes);
        vec_store_first(y + c, sum, lanes);
    }
}

ALWAYS_INLINE void spread_taps(PointTaps taps, real *dx, const real *dy, int64_t channels) {
    EACH_TAP(t, taps) {
        real *to = dx + taps.pixels[t] * taps.row;
        const real weight = taps.weights[t];
        int64_t c = 0;
        for (; c + LANES <= channels; c += LANES)
            vec_store(to + c, vec_load(to + c) + weight * vec_load(dy + c));
        // In plain pieces, since a load waits long for a masked store near it.
        for (; c + FEWEST_IN_VECTORS <= channels; c += FEWEST_IN_VECTORS) {
            SIMD for (int lane = 0; lane < FEWEST_IN_VECTORS; lane++) to[c + lane] += weight * dy[c + lane];
        }
        UNROLLED for (int lane = 0; lane < channels % MIN(FEWEST_IN_VECTORS, LANES); lane++) to[c + lane] +=
            weight * dy[c + lane];
    }
}

ALWAYS_INLINE real dot_product(const real *a, const real *b, int64_t count) {
    real total = 0;
    if (count < FEWEST_IN_VECTORS) {
        UNROLLED for (int c = 0; c < count; c++) total += a[c] * b[c];
        return total;
    }
    vec sum = {0};
    for (int64_t c = 0; c < count; c += LANES) {
        const int lanes = (int)MIN(count - c, LANES);
        sum += vec_load_first(a + c, lanes) * vec_load_first(b + c, lanes);
    }
    UNROLLED for (int half = LANES / 2; half; half /= 2) sum += vec_permute(sum, lane_numbers() ^ half);
    return sum[0];
}

// ---- Points with a fixed number of taps ----

// A block of points of one image, and the channels that its task owns.
typedef struct {
    Block block;
    BlockValues weights[MOST_TAPS], products[MOST_TAPS];
    int64_t first_channels[BLOCK_POINTS]; // of each point's group
    real *image, *values;                 // x or dx, and y or dy
    int64_t low, high;
} Work;

ALWAYS_INLINE void visit_points(const Sample *self, Work *work, JobKind kind, int tap_count, int64_t channels) {
    const int64_t row = self->row;
    for (int i = 0; i < work->block.count; i++) {
        const PointTaps taps = {&work->block.pixels[0][0] + i, &work->weights[0][0] + i, tap_count, BLOCK_POINTS, row};
        const int64_t first = work->first_channels[i];
        real *image = work->image + first, *values = work->values + i * channels;
        if (kind == JOB_SAMPLE) {
            const real zero_or_nan = 0 * *taps.weights; // a NaN coordinate has no tap inside
            gather_taps(taps, image, values, channels, &zero_or_nan);
        } else if (kind == JOB_SAMPLE_POINT_GRAD) {
            for (int t = 0; t < tap_count; t++) {
                const int32_t pixel = work->block.pixels[t][i];
                work->products[t][i] = pixel == OUTSIDE ? 0 : dot_product(image + pixel * row, values, channels);
            }
        } else if (channels < FEWEST_IN_VECTORS && self->slices == 1) {
            spread_taps(taps, image, values, channels);
        } else {
            const int64_t skipped = MAX(work->low - first, 0), end = MIN(work->high - first, channels);
            if (skipped < end)
                spread_taps(taps, image + skipped, values + skipped, end - skipped);
        }
    }
}

// Bilinear sampling has loops of its own, and so have images with few channels.
ALWAYS_INLINE void visit_block(const Sample *self, Work *work, JobKind kind) {
    const int taps = self->sampler.taps;
    if (self->channels == 1)
        visit_points(self, work, kind, taps, 1);
    else if (self->channels == 2)
        visit_points(self, work, kind, taps, 2);
    else if (self->channels == 3 && taps == 4)
        visit_points(self, work, kind, 4, 3);
    else if (self->channels == 3)
        visit_points(self, work, kind, taps, 3);
    else if (self->channels > 3 && taps == 4)
        visit_points(self, work, kind, 4, self->channels);
    else if (self->channels > 3)
        visit_points(self, work, kind, taps, self->channels);
}

// For each point, the sum of its taps' products times their weights.
static void sum_products(const Sample *self, const Work *work, real *to, int64_t stride) {
    const int count = work->block.count;
    _Alignas(CACHE_LINE) BlockValues sums = {0};
    for (int t = 0; t < self->sampler.taps; t++) {
        SIMD for (int i = 0; i < count; i++) sums[i] += work->weights[t][i] * work->products[t][i];
    }
    for (int i = 0; i < count; i++)
        to[i * stride] = sums[i];
}

static void run_block(const Sample *self, const Arg *args, Work *work, int64_t first) {
    const Sampler *sampler = &self->sampler;
    const real *scales = args[2].pointer ? (const real *)args[2].pointer + first : NULL;
    locate_points(sampler, (const real *)args[1].pointer + first * sampler->axes, &work->block);
    if (self->kind != JOB_SAMPLE_POINT_GRAD)
        weigh_taps(sampler, &work->block, scales, -1, work->weights);
    if (self->kind == JOB_SAMPLE) {
        visit_block(self, work, JOB_SAMPLE);
    } else if (self->kind == JOB_SAMPLE_DATA_GRAD) {
        visit_block(self, work, JOB_SAMPLE_DATA_GRAD);
    } else {
        visit_block(self, work, JOB_SAMPLE_POINT_GRAD);
        for (int number = 0; number < sampler->axes; number++) {
            weigh_taps(sampler, &work->block, scales, number, work->weights);
            sum_products(self, work, (real *)args[4].pointer + first * sampler->axes + number, sampler->axes);
        }
        if (self->gives_dscales) {
            weigh_taps(sampler, &work->block, NULL, -1, work->weights);
            sum_products(self, work, (real *)args[5].pointer + first, 1);
        }
    }
}

// What one task covers.
typedef struct {
    int64_t start, end; // of the points
    int64_t low, high;  // of the channels
    int64_t image;      // the one that it owns, in the data gradient
} Share;

static void run_points(const Sample *self, const Arg *args, Share share, Work *work) {
    const bool spreads = self->kind == JOB_SAMPLE_DATA_GRAD;
    real *images = args[spreads ? 3 : 0].pointer, *values = args[spreads ? 0 : 3].pointer;
    int64_t place = share.start % self->run, group = share.start / self->run % self->groups;
    work->low = share.low;
    work->high = share.high;
    memset(work->first_channels, 0, sizeof work->first_channels);
    for (int64_t first = share.start; first < share.end; first += work->block.count) {
        const int64_t image = first / self->image_points, end = MIN(share.end, (image + 1) * self->image_points);
        work->block.count = (int)MIN(end - first, BLOCK_POINTS);
        work->image = images + image * self->image_elements;
        work->values = values + first * self->channels;
        for (int i = 0; self->groups > 1 && i < work->block.count; i++) {
            work->first_channels[i] = group * self->channels;
            place = place + 1 == self->run ? 0 : place + 1;
            group = place ? group : group + 1 == self->groups ? 0 : group + 1;
        }
        run_block(self, args, work, first);
    }
}

// ---- Bins ----

typedef struct {
    int32_t pixel;
    real weight;
} AxisTap;

// The samples of a bin along one axis, with the taps that they share merged. Gives how many taps there are.
static int64_t list_bin_taps(const Sample *self, const real *bin, int axis, AxisTap *taps) {
    const int32_t extent = self->sampler.extents[axis];
    const Lattice lattice =
        bin_lattice(bin[BIN_STARTS + axis], bin[BIN_SIZES + axis], self->sampler.sampling.samples, extent);
    int64_t count = 0;
    for (int64_t sample = 0; sample < lattice.count; sample++) {
        double position;
        if (!lattice_position(&lattice, sample, extent, &position))
            continue;
        const int32_t cell = (int32_t)position;
        const double fraction = position - cell;
        for (int32_t pixel = cell; pixel <= cell + (fraction > 0); pixel++) {
            if (!count || taps[count - 1].pixel < pixel)
                taps[count++] = (AxisTap){pixel};
            taps[count - 1 - (taps[count - 1].pixel > pixel)].weight +=
                (real)(lattice.weight * (pixel == cell ? 1 - fraction : fraction));
        }
    }
    return count;
}

// `image` and `values` start at the task's first channel.
static void run_bin(const Sample *self, const real *bin, real *image, real *values, int64_t channels, AxisTap *down) {
    AxisTap *across = down + self->sampler.extents[0];
    const int64_t height = list_bin_taps(self, bin, 0, down), width = list_bin_taps(self, bin, 1, across);
    int32_t pixels[MOST_TAPS];
    real weights[MOST_TAPS];
    const real zero = 0, *start = &zero;
    int64_t i = 0, j = 0;
    do {
        PointTaps taps = {pixels, weights, 0, 1, self->row};
        for (; width && i < height && taps.count < MOST_TAPS; taps.count++) {
            pixels[taps.count] = down[i].pixel * self->sampler.extents[1] + across[j].pixel;
            weights[taps.count] = down[i].weight * across[j].weight;
            j = j + 1 == width ? 0 : j + 1;
            i += j == 0;
        }
        if (self->kind == JOB_SAMPLE)
            gather_taps(taps, image, values, channels, start);
        else
            spread_taps(taps, image, values, channels);
        start = NULL;
    } while (width && i < height);
}

static void run_bins(const Sample *self, const Arg *args, Share share, AxisTap *scratch) {
    const bool spreads = self->kind == JOB_SAMPLE_DATA_GRAD;
    real *images = args[spreads ? 3 : 0].pointer, *values = args[spreads ? 0 : 3].pointer;
    for (int64_t point = share.start; point < share.end; point++) {
        const real *bin = (const real *)args[1].pointer + point * BIN_COORDINATES;
        const int64_t image = (int64_t)bin[BIN_IMAGE];
        if (!spreads || image == share.image)
            run_bin(self, bin, images + image * self->image_elements + share.low,
                    values + point * self->channels + share.low, share.high - share.low, scratch);
    }
}

// ---- The kernel ----

static bool has_bins(const Sample *self) { return self->sampler.sampling.filter == SAMPLE_BINS; }

// Also zeroes the task's part of dx.
static Share own_part_of_image(const Sample *self, real *dx, int64_t task) {
    const int64_t image = task / self->slices, slice = task % self->slices, lines = divide_up(self->row, LINE_CHANNELS);
    const int64_t low = part_start(lines, self->slices, slice) * LINE_CHANNELS;
    const int64_t high = MIN(part_start(lines, self->slices, slice + 1) * LINE_CHANNELS, self->row);
    const int64_t stretch = self->slices == 1 ? self->image_elements : self->row;
    for (int64_t at = 0; at < self->image_elements; at += stretch)
        memset(dx + image * self->image_elements + at + low, 0,
               (size_t)(self->slices == 1 ? stretch : high - low) * sizeof(real));
    if (has_bins(self))
        return (Share){0, self->points, low, high, image};
    return (Share){image * self->image_points, (image + 1) * self->image_points, low, high, image};
}

static void run_task(void *context, int64_t task, int worker) {
    const Call *call = context;
    const Sample *self = call->kernel;
    const Arg *args = call->launch->args;
    void *scratch =
        (char *)call->launch->workspace + self->base.workspace_bytes / (size_t)self->spread.threads * (size_t)worker;
    const Share share = self->kind == JOB_SAMPLE_DATA_GRAD
                            ? own_part_of_image(self, args[3].pointer, task)
                            : (Share){part_start(self->points, self->spread.tasks, task),
                                      part_start(self->points, self->spread.tasks, task + 1), 0, self->row};
    if (has_bins(self))
        run_bins(self, args, share, scratch);
    else
        run_points(self, args, share, scratch);
}

static bk_error *run(const Kernel *kernel, const Launch *launch) {
    const Sample *self = (const Sample *)kernel;
    const real *points = launch->args[1].pointer;
    for (int64_t point = 0; has_bins(self) && point < self->points; point++)
        TRY(check_bin_image(points[point * BIN_COORDINATES + BIN_IMAGE], self->images));
    parallel_for(self->spread.threads, self->spread.tasks, run_task, &(Call){self, launch});
    return NULL;
}

static void share_work(Sample *self, int threads) {
    const int64_t products = self->points * self->sampler.taps * (self->channels + LANES);
    self->spread = spread_work(threads, products, LEAST_TASK_PRODUCTS);
    self->slices = 1;
    if (self->kind != JOB_SAMPLE_DATA_GRAD)
        return;
    // Each slice finds the taps again, so there are no more than it takes to give the threads equal shares.
    while (self->images * self->slices % self->spread.threads && self->images * self->slices < self->spread.tasks &&
           self->slices < self->row / LINE_CHANNELS)
        self->slices++;
    self->spread.tasks = self->images * self->slices;
}

bk_error *prepare_sampling(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", free};
    static const int axis_taps[] = {[SAMPLE_NEAREST] = 1, [SAMPLE_LINEAR] = 2, [SAMPLE_CUBIC] = 4, [SAMPLE_BINS] = 4};
    Sample *self = object_new(&kind, sizeof *self);
    if (!self)
        return out_of_memory();
    const View *x = &job->views[job->kind == JOB_SAMPLE_DATA_GRAD ? 3 : 0];
    const int64_t *shape = job->views[1].shape;
    Sampler *sampler = &self->sampler;
    *sampler = (Sampler){job->sampling, x->rank - 2, axis_taps[job->sampling.filter], 1};
    for (int axis = 0; axis < sampler->axes; axis++) {
        sampler->extents[axis] = (int32_t)x->shape[2 + axis];
        sampler->taps *= sampler->axis_taps;
    }
    self->kind = job->kind;
    self->images = x->shape[0];
    self->image_elements = view_elements(x) / self->images;
    self->row = x->shape[1];
    self->groups = shape[2];
    self->run = shape[3];
    self->channels = self->row / self->groups;
    self->points = shape_product(shape, 4);
    self->image_points = self->points / shape[0];
    self->gives_dscales = job->view_count > 5;
    share_work(self, job->modes.threads);
    const size_t scratch = has_bins(self) ? (size_t)(x->shape[2] + x->shape[3]) * sizeof(AxisTap) : sizeof(Work);
    self->base.workspace_bytes = (size_t)(self->spread.threads * round_up((int64_t)scratch, CACHE_LINE));
    self->base.run = run;
    strcpy(self->base.algorithm, has_bins(self) ? "sampling of bins" : "sampling");
    *kernel = &self->base;
    return NULL;
}
