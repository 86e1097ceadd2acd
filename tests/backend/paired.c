// The CPU's paired products: geometry, offers, the error bound on uneven values, and what must be multiplied plainly.
#include <math.h>

#include "tests/backend/harness/layers.h"

enum { WHEREVER_POSSIBLE = 2, X = 0, W = 1, Y = 2 };

static Trial *paired_trial(Job job) {
    job.modes.winograd = WHEREVER_POSSIBLE;
    job.modes.threads = (int32_t)PICK(1, 2, 3, 7);
    job.constant_weights = true;
    return trial_new(&job);
}

static bool is_paired(const Trial *trial) { return strstr(trial_algorithm(trial), "paired") != NULL; }

// ---- Geometry and offers ----

static Job random_layer(void) {
    const int64_t outputs = PICK(random_int(1, 40), random_int(41, 150), 64);
    if (random_int(0, 1))
        return matmul_job(BK_F32, 1, random_int(1, 70), outputs, PICK(16, random_int(17, 200), random_int(500, 1100)),
                          false, random_int(0, 1));
    // Winograd's convolution takes no stride above the filter's size.
    const int64_t size = PICK(1, 1, 2, 3), stride = size > 1 ? size + 1 : random_int(1, 2);
    return window_job(JOB_CONV, BK_F32,
                      &(Geometry){2, random_int(1, 2), size > 1 ? 16 * random_int(1, 5) : random_int(16, 90), outputs,
                                  .extent = {random_int(3, 14), random_int(3, 14)}, .size = {size, size},
                                  .stride = {stride, stride}, .pad = {random_int(0, 1), size / 2}});
}

static void check_layers(int count) {
    int paired = 0, passed = 0;
    for (int i = 0; i < count; i++) {
        Job job = random_layer();
        const Offer offer = (Offer)random_int(BARE, OFFER_COUNT - 1);
        const Map epilogue = make_offer(offer, &job.views[Y], job.views[Y].shape[job.kind == JOB_MATMUL ? 2 : 1]);
        const Map prologue = make_offer(SCALED, &job.views[X], job.views[X].shape[1]);
        job.epilogue = offer == BARE ? NULL : &epilogue;
        job.prologues[0] = job.kind == JOB_CONV && random_int(0, 1) ? &prologue : NULL;
        Trial *trial = paired_trial(job);
        paired += is_paired(trial);
        if (trial_matches(trial))
            passed++;
        else
            TAP_NOTE("%s: %s by %s, epilogue %d", trial_algorithm(trial), SHAPE_TEXT(&job.views[X]),
                     SHAPE_TEXT(&job.views[W]), offer);
        trial_free(trial);
    }
    tap_ok(passed == count && paired > count * 9 / 10, "%d of %d random layers agree, and %d were paired", passed,
           count, paired);
}

// ---- Values ----

enum { ROWS = 45, COLUMNS = 80 };

typedef struct {
    Trial *trial;
    int64_t depth;
    float *x, *w; // row-major
} Layer;

static Layer layer_new(int64_t depth) {
    Trial *trial = paired_trial(matmul_job(BK_F32, 1, ROWS, COLUMNS, depth, false, false));
    return (Layer){trial, depth, trial->buffers[X].values, trial->buffers[W].values};
}

static void scale_row(Layer layer, int64_t i, double factor) {
    for (int64_t k = 0; k < layer.depth; k++)
        layer.x[i * layer.depth + k] *= (float)factor;
}

static void scale_column(Layer layer, int64_t j, double factor) {
    for (int64_t k = 0; k < layer.depth; k++)
        layer.w[k * COLUMNS + j] *= (float)factor;
}

static void scale_step(Layer layer, int64_t k, double x_factor, double w_factor) {
    for (int64_t i = 0; i < ROWS; i++)
        layer.x[i * layer.depth + k] *= (float)x_factor;
    for (int64_t j = 0; j < COLUMNS; j++)
        layer.w[k * COLUMNS + j] *= (float)w_factor;
}

static double random_size(double digits) { return pow(10, random_real(-digits, digits)); }

static void as_drawn(Layer layer) { (void)layer; }

static void positive_inputs(Layer layer) {
    for (int64_t i = 0; i < ROWS * layer.depth; i++)
        layer.x[i] += 10;
}

static void uneven_sizes(Layer layer) {
    for (int64_t i = 0; i < ROWS; i++)
        scale_row(layer, i, random_size(6));
    for (int64_t j = 0; j < COLUMNS; j++)
        scale_column(layer, j, random_size(8));
    for (int64_t k = 0; k < layer.depth; k++) {
        const double size = random_size(3);
        scale_step(layer, k, size, 1 / size);
    }
}

static void dead_channels(Layer layer) {
    scale_row(layer, 7, 0);
    scale_column(layer, 3, 0);
    scale_column(layer, 40, 1e-15);
    scale_step(layer, 0, 1e9, 0);
    scale_step(layer, 4, 1e20, 1e-20);
    scale_step(layer, 6, 1, 1e-38);
}

static void extreme_rows(Layer layer) {
    scale_row(layer, 1, 1e30);
    scale_row(layer, ROWS - 1, 1e-30);
}

static void inputs_not_finite(Layer layer) {
    layer.x[3] = INFINITY;
    layer.x[ROWS * layer.depth - 1] = NAN;
}

static void weights_not_finite(Layer layer) {
    layer.w[5] = -INFINITY;
    layer.w[layer.depth * COLUMNS - 1] = NAN;
}

// The last step is huge, and reaches all columns but two.
static void a_zero_weight(Layer layer) {
    scale_step(layer, layer.depth - 1, 1e8, 1);
    for (int64_t j = 0; j < COLUMNS; j++)
        layer.w[(layer.depth - 1) * COLUMNS + j] = j == 2 || j == COLUMNS - 1 ? 0 : 0.5F;
}

// Two blocks, whose inputs differ much in size, with next to nothing between them.
static void two_blocks(Layer layer) {
    for (int64_t k = 0; k < layer.depth; k++) {
        scale_step(layer, k, k % 2 ? 1e6 : 1, 1);
        for (int64_t j = k % 2; j < COLUMNS; j += 2)
            layer.w[k * COLUMNS + j] *= 1e-12F;
    }
}

// Each error is measured against the size that the element would have if its terms had random signs.
static void check_values(const char *name, void (*change)(Layer), int64_t depth) {
    const double largest_allowed = 1e-5, mean_allowed = 1.5e-6; // the bounds of docs/winograd.md
    const Layer layer = layer_new(depth);
    change(layer);
    must(trial_run(layer.trial));
    const float *y = layer.trial->buffers[Y].result;
    double largest = 0, squares = 0;
    for (int64_t i = 0; i < ROWS; i++)
        for (int64_t j = 0; j < COLUMNS; j++) {
            double sum = 0, size = 0;
            for (int64_t k = 0; k < depth; k++) {
                const double term = (double)layer.x[i * depth + k] * layer.w[k * COLUMNS + j];
                sum += term;
                size += term * term;
            }
            const double found = y[i * COLUMNS + j];
            const bool is_same = found == sum || (isnan(found) && isnan(sum));
            const double error = is_same ? 0 : fabs(found - sum) / sqrt(size);
            largest = fmax(largest, error);
            squares += error * error;
        }
    const double mean = sqrt(squares / (ROWS * COLUMNS));
    tap_ok(is_paired(layer.trial) && largest < largest_allowed && mean < mean_allowed,
           "%s, depth %" PRId64 ": errors of %.1e at most, and %.1e on average", name, depth, largest, mean);
    trial_free(layer.trial);
}

// A plain product of zeros and ones is exact, and a paired one is not. So this tells that pairs were really taken.
static void check_that_dense_weights_are_paired(void) {
    const Layer layer = layer_new(64);
    for (int64_t i = 0; i < ROWS * layer.depth; i++)
        layer.x[i] = i % layer.depth == i / layer.depth;
    dead_channels(layer);
    scale_row(layer, 6, 0); // which has only the dead step
    must(trial_run(layer.trial));
    const float *y = layer.trial->buffers[Y].result;
    int rounded[COLUMNS] = {0}, columns = 0;
    for (int64_t i = 0; i < ROWS; i++)
        for (int64_t j = 0; j < COLUMNS; j++)
            rounded[j] += layer.x[i * layer.depth + i] == 1 && y[i * COLUMNS + j] != layer.w[i * COLUMNS + j];
    for (int j = 0; j < COLUMNS; j++)
        columns += rounded[j] > 0;
    tap_ok(columns == COLUMNS - 1, "%d columns were paired: all but the one of zeros", columns);
    trial_free(layer.trial);
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*change)(Layer);
    } cases[] = {{"random values", as_drawn},
                 {"inputs with a large mean", positive_inputs},
                 {"rows, columns and steps of very different sizes", uneven_sizes},
                 {"dead channels", dead_channels},
                 {"rows too large and too small to scale", extreme_rows},
                 {"infinity and NaN in the inputs", inputs_not_finite},
                 {"infinity and NaN in the weights", weights_not_finite},
                 {"a huge input and a zero weight", a_zero_weight},
                 {"weights in two blocks", two_blocks}};
    require_backend("cpu");
    const Layer probe = layer_new(64);
    const bool can_pair = is_paired(probe.trial);
    trial_free(probe.trial);
    if (!can_pair)
        tap_skip_all("paired products need AVX-512");
    check_layers(argc > 1 ? (int)strtol(argv[1], NULL, 10) : 200);
    Trial *bundled = paired_trial(window_job(JOB_CONV, BK_F32, &(Geometry){2, 1, 16, 16, 2, .extent = {9, 9}}));
    trial_check(bundled, "groups that share a vector");
    check_that_dense_weights_are_paired();
    for (int i = 0; i < COUNT_OF(cases); i++)
        for (int64_t depth = 40; depth < 5000; depth *= 10)
            check_values(cases[i].name, cases[i].change, depth);
    return tap_done();
}
