// The CPU's direct convolutions and matrix products against the reference, with random geometry, offers and threads.
#include <math.h>

#include "tests/backend/harness/harness.h"

static const JobKind directions[] = {JOB_CONV, JOB_CONV_DATA_GRAD, JOB_CONV_WEIGHT_GRAD};
static const char *const kind_names[] = {[JOB_CONV] = "forward",
                                         [JOB_CONV_DATA_GRAD] = "data gradient",
                                         [JOB_CONV_WEIGHT_GRAD] = "weight gradient",
                                         [JOB_MATMUL] = "matmul"};

typedef enum { BARE, BIAS_RESIDUAL_RELU, LEAKY, SCALED, STATISTICS, MASKED_SUMS, OFFER_COUNT } Offer;

static int channel_input(Map *map, DType dtype) { return test_input(map, OPERAND_MEMORY, dtype, INTS(0, 1)); }

static Map make_offer(Offer offer, const View *view, int64_t channels) {
    const DType dtype = view->dtype;
    Map map = test_map(2, INTS(shape_product(view->shape, view->rank) / channels, channels));
    int y = test_input(&map, OPERAND_MEMORY, dtype, NULL);
    if (offer == BIAS_RESIDUAL_RELU) {
        y = test_code(&map, CODE_ADD, y, channel_input(&map, dtype), 0);
        y = test_code(&map, CODE_ADD, y, test_input(&map, OPERAND_MEMORY, dtype, NULL), 0);
        y = test_code(&map, CODE_RELU, y, 0, 0);
    } else if (offer == LEAKY) {
        const int scaled = test_code(&map, CODE_MUL, y, channel_input(&map, dtype), 0);
        y = test_code(&map, CODE_SELECT, test_code(&map, CODE_LT, y, test_constant(&map, dtype, 0), 0), scaled, y);
    } else if (offer == SCALED) {
        y = test_code(&map, CODE_MUL, y, channel_input(&map, dtype), 0);
        y = test_code(&map, CODE_ADD, y, channel_input(&map, dtype), 0);
    } else if (offer == MASKED_SUMS) {
        const int other = test_input(&map, OPERAND_MEMORY, dtype, NULL), zero = test_constant(&map, dtype, 0);
        y = test_code(&map, CODE_SELECT, test_code(&map, CODE_LT, other, zero, 0), zero, y);
    }
    test_output(&map, y, dtype, REDUCE_NONE, NULL);
    if (offer == STATISTICS)
        test_output(&map, y, dtype, REDUCE_VARIANCE, INTS(0, 1));
    if (offer == MASKED_SUMS)
        test_output(&map, test_code(&map, CODE_ABS, y, 0, 0), dtype, REDUCE_SUM, INTS(0, 1));
    return map;
}

static int prologues_taken, clipped[COUNT_OF(kind_names)];

// Only a prologue may be declined.
static void check(Job job, bool with_offers) {
    const bool is_matmul = job.kind == JOB_MATMUL, has_weights = job.kind != JOB_CONV_WEIGHT_GRAD;
    job.modes.winograd = 0;
    job.modes.threads = (int32_t)PICK(1, 2, 3, 4, 7, 16);
    job.constant_weights = has_weights && random_int(0, 1);
    const Offer offer = with_offers && has_weights ? (Offer)random_int(BARE, OFFER_COUNT - 1) : BARE;
    const Map epilogue = make_offer(offer, &job.views[2], job.views[2].shape[is_matmul ? 2 : 1]);
    job.epilogue = offer == BARE ? NULL : &epilogue;
    Map prologues[2];
    for (int i = 0; i < (has_weights ? 1 : 2); i++) {
        prologues[i] = make_offer(random_int(0, 1) ? SCALED : BIAS_RESIDUAL_RELU, &job.views[i], job.views[i].shape[1]);
        if (with_offers && !is_matmul && job.views[i].strides[1] == 1 && random_int(0, 1))
            job.prologues[i] = &prologues[i];
    }
    Trial *trial = trial_new(&job);
    if (!trial->kernel) {
        trial_free(trial);
        job.prologues[0] = job.prologues[1] = NULL;
        trial = trial_new(&job);
    }
    prologues_taken += job.prologues[0] || job.prologues[1];
    const char *algorithm = trial_algorithm(trial);
    clipped[job.kind] += strstr(algorithm, "clipped") != NULL;
    trial_check(trial, "%s %s %s, %s -> %s, %d threads, epilogue %d: %s", dtype_name(job.views[0].dtype),
                kind_names[job.kind], SHAPE_TEXT(&job.views[0]), SHAPE_TEXT(&job.views[1]), SHAPE_TEXT(&job.views[2]),
                job.modes.threads, offer, algorithm);
}

static DType random_dtype(void) { return random_int(0, 2) ? BK_F32 : BK_F64; }

// An input of few channels may lie in planes, and be a slice.
static void scatter_input(View *x) {
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        shape[axis] = x->shape[axis] + random_int(0, 1);
    const View whole = dense_view(x->dtype, x->rank, shape);
    const int64_t spacing = PICK(1, 1, 2);
    for (int axis = 0; axis < x->rank; axis++)
        x->strides[axis] = whole.strides[axis] * spacing;
}

static void check_layer(const Geometry *geometry, bool with_offers) {
    // A depthwise layer beyond the sliding kernels' three axes declines every offer.
    const int64_t groups = geometry->groups;
    const bool is_depthwise = groups > 1 && groups == geometry->inputs && groups == geometry->outputs;
    with_offers &= !is_depthwise || geometry->rank <= 3;
    for (int i = 0; i < COUNT_OF(directions); i++) {
        Job job = window_job(directions[i], random_dtype(), geometry);
        if (job.kind != JOB_CONV_DATA_GRAD && geometry->inputs <= FEW_CHANNELS && !with_offers && random_int(0, 1))
            scatter_input(&job.views[job.kind == JOB_CONV ? 0 : 1]);
        check(job, with_offers);
    }
}

static Geometry random_geometry(void) {
    enum { MOST_MULTIPLICATIONS = 1500000 };
    for (;;) {
        Geometry g = {.rank = (int)PICK(1, 1, 2, 2, 2, 2, 3, 3, 4, 6), .batch = PICK(1, 1, 2, 5)};
        g.groups = PICK(1, 1, 1, 1, 2, 3, 8);
        g.inputs = g.groups * PICK(1, 2, 3, 4, 7, 8, 16, 20, 32, 50, 128);
        g.outputs = g.groups * PICK(1, 2, 3, 4, 5, 8, 16, 24, 50, 64, 80, 136);
        if (random_int(0, 7) == 0) { // narrow groups that fill whole vectors
            g.inputs = g.outputs = PICK(16, 48);
            g.groups = g.inputs / PICK(2, 4, 8);
        }
        const bool pointwise = random_int(0, 5) == 0;
        int64_t work = g.batch * g.inputs * g.outputs / g.groups;
        for (int i = 0; i < g.rank; i++) {
            g.size[i] = pointwise ? 1 : PICK(1, 2, 3, 3, 5);
            g.stride[i] = pointwise ? 1 : PICK(1, 1, 1, 2, 2, 3, 7);
            g.dilation[i] = PICK(1, 1, 1, 2, 9);
            g.pad[i] = pointwise ? 0 : PICK(0, 0, 1, 2, 6);
            g.more_pad_after[i] = pointwise ? 0 : PICK(0, 0, 0, 1, 3);
            const int64_t least = (g.size[i] - 1) * g.dilation[i] + 1 - 2 * g.pad[i] - g.more_pad_after[i];
            g.extent[i] = MAX(least, 1) + random_int(0, g.rank == 1 ? 300 : g.rank == 2 ? 20 : 12 / g.rank);
            const int64_t windows = (g.extent[i] - least) / g.stride[i] + 1;
            work = MIN(work * g.size[i] * MAX(windows, g.extent[i] / g.size[i]), MOST_MULTIPLICATIONS);
        }
        if (work < MOST_MULTIPLICATIONS)
            return g;
    }
}

static void check_random_matmul(bool with_offers) {
    int64_t batch, m, n, k;
    do {
        batch = PICK(1, 1, 1, 2, 5);
        m = PICK(1, 2, 7, 16, 33, 128, 1100);
        n = PICK(1, 3, 10, 16, 48, 65, 200);
        k = PICK(1, 3, 5, 32, 100, 600, 1500);
    } while (batch * m * n * k > 2000000);
    Job job = matmul_job(random_dtype(), batch, m, n, k, random_int(0, 1), random_int(0, 1));
    for (int i = 0; i < 2; i++) {
        View *view = &job.views[i];
        const int64_t spacing = PICK(1, 1, 2); // a slice of a wider matrix
        view->strides[view->strides[2] == 1 ? 1 : 2] *= spacing;
        view->strides[0] *= spacing * PICK(0, 1, 1);
    }
    check(job, with_offers);
}

// Only the first of the nine taps meets the corner, whichever operand the kernel pads.
static void check_nan_in_corner(void) {
    const Geometry geometry = {2, 1, 64, 3, .extent = {18, 17}, .size = {3, 3}};
    Job job = window_job(JOB_CONV_WEIGHT_GRAD, BK_F32, &geometry);
    job.modes.winograd = 0;
    Trial *trial = trial_new(&job);
    store_float(trial->buffers[1].values, BK_F32, 0, NAN);
    trial_check(trial, "a NaN in the corner of x reaches one tap of the weight gradient");
}

int main(int argc, char **argv) {
    require_backend("cpu");
    // Large enough for several blocks, spans, slices and pieces of the depth.
    static const Geometry layers[] = {
        {2, 1, 3, 64, .extent = {45, 46}, .size = {7, 7}, .stride = {2, 2}, .pad = {3, 3}},
        {2, 2, 128, 144, .extent = {9, 9}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}},
        {2, 1, 64, 3, .extent = {18, 17}, .size = {9, 9}, .pad = {4, 4}},
        {2, 3, 16, 96, .extent = {30, 30}},
        {2, 1, 576, 320, .extent = {5, 5}},
        {2, 1, 64, 64, 16, .extent = {19, 20}, .size = {3, 3}, .pad = {1, 1}},
        {3, 1, 1, 32, .extent = {9, 20, 20}, .size = {3, 3, 3}, .pad = {1, 1, 1}},
        {1, 1, 16, 16, .extent = {3000}, .size = {3}, .dilation = {512}, .pad = {512}},
        {2, 1, 5, 4, .extent = {3, 1300}, .size = {2, 3}, .stride = {2, 1}, .pad = {1, 1}},
        {2, 1, 2, 3, .extent = {3, 3}, .size = {2, 2}, .stride = {100000, 100000}, .pad = {100000, 100000}},
        // Mostly padding.
        {2, 37, 64, 72, .extent = {1, 1}, .size = {3, 3}, .pad = {1, 1}},
        {2, 23, 96, 40, 2, .extent = {2, 3}, .size = {3, 3}, .pad = {1, 1}},
        {2, 11, 48, 50, .extent = {4, 4}, .size = {4, 4}, .stride = {2, 2}, .pad = {2, 2}},
        {2, 1, 600, 20, .extent = {7, 7}, .size = {3, 3}, .dilation = {4, 4}, .pad = {4, 4}},
        {2, 2, 32, 16, .extent = {35, 33}, .size = {3, 3}, .dilation = {24, 24}, .pad = {24, 24}},
        {3, 6, 32, 32, .extent = {2, 2, 3}, .size = {3, 3, 3}, .pad = {1, 1, 1}},
    };
    // A dense layer's weight gradient at a small batch, whose tiles write straight to the weights.
    for (int64_t batch = 1; batch <= 9; batch += 2)
        check(matmul_job(random_dtype(), 1, 601, 523, batch, true, false), false);
    check_nan_in_corner();
    const int rounds = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 60;
    for (int with_offers = 0; with_offers < 2; with_offers++) {
        for (int i = 0; i < COUNT_OF(layers); i++)
            check_layer(&layers[i], with_offers);
        for (int i = 0; i < rounds; i++) {
            const Geometry geometry = random_geometry();
            check_layer(&geometry, with_offers);
            check_random_matmul(with_offers);
        }
    }
    tap_ok(prologues_taken >= 10, "%d prologues were taken", prologues_taken);
    for (int i = 0; i < COUNT_OF(directions); i++)
        tap_ok(clipped[directions[i]] >= 5, "%s: %d left their padding out", kind_names[directions[i]],
               clipped[directions[i]]);
    return tap_done();
}
