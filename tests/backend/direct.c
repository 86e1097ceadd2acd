// The CPU's direct convolutions and matrix products against the reference, with random geometry, offers and threads.
#include <math.h>

#include "tests/backend/harness/layers.h"

static const JobKind directions[] = {JOB_CONV, JOB_CONV_DATA_GRAD, JOB_CONV_WEIGHT_GRAD};
static const char *const kind_names[] = {[JOB_CONV] = "forward",
                                         [JOB_CONV_DATA_GRAD] = "data gradient",
                                         [JOB_CONV_WEIGHT_GRAD] = "weight gradient",
                                         [JOB_MATMUL] = "matmul"};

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
    // A dense layer's weight gradient at a small batch, whose tiles write straight to the weights.
    for (int64_t batch = 1; batch <= 9; batch += 2)
        check(matmul_job(random_dtype(), 1, 601, 523, batch, true, false), false);
    check_nan_in_corner();
    const int rounds = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 60;
    for (int with_offers = 0; with_offers < 2; with_offers++) {
        for (int i = 0; i < large_layer_count; i++)
            check_layer(&large_layers[i], with_offers);
        for (int i = 0; i < rounds; i++) {
            const Geometry geometry = random_geometry();
            check_layer(&geometry, with_offers);
            check(random_matmul(random_dtype()), with_offers);
        }
    }
    tap_ok(prologues_taken >= 10, "%d prologues were taken", prologues_taken);
    for (int i = 0; i < COUNT_OF(directions); i++)
        tap_ok(clipped[directions[i]] >= 5, "%s: %d left their padding out", kind_names[directions[i]],
               clipped[directions[i]]);
    return tap_done();
}
