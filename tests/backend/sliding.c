// Depthwise convolution and max pooling on seeded random geometries, bare and with offers.
#include <math.h>
#include <string.h>

#include "tests/backend/harness/programs.h"

typedef enum { BARE, SIMPLE_OFFERS, RANDOM_OFFERS } Offers;

static Geometry random_geometry(bool pools, bool is_usual) {
    Geometry g = {.rank = is_usual ? 2 : (int)random_int(1, 3), .batch = random_int(1, 3)};
    g.inputs = g.outputs = g.groups = PICK(2, 3, 8, 16, 20, 32, 50, 64, 150, 333);
    int64_t room = 24000 / g.inputs / g.batch;
    for (int axis = g.rank - 1; axis >= 0; axis--) {
        g.size[axis] = g.rank == 3 ? random_int(1, 3) : is_usual ? PICK(3, 3, 5, 7) : PICK(1, 2, 3, 3, 4, 5, 9);
        g.stride[axis] = is_usual ? PICK(1, 1, 2) : PICK(1, 1, 2, 3);
        g.dilation[axis] = is_usual ? 1 : PICK(1, 1, 2, 3);
        const int64_t span = (g.size[axis] - 1) * g.dilation[axis] + 1;
        g.pad[axis] = is_usual ? span / 2 : random_int(0, pools ? g.size[axis] / 2 : span);
        g.more_pad_after[axis] = is_usual || pools ? 0 : random_int(0, 1);
        const int64_t extent = axis == g.rank - 1 ? PICK(1, 5, 7, 8, 14, 15, 19, 28, 37, 112, 300) : random_int(1, 9);
        g.extent[axis] = MAX(MIN(extent, axis ? room / 3 : room), MAX(span - 2 * g.pad[axis], 1));
        room /= g.extent[axis];
    }
    return g;
}

// Few channels and no stride. Images are large enough to be cut into boxes both ways.
static Geometry random_filter(void) {
    Geometry g = {.rank = (int)random_int(1, 2), .batch = random_int(1, 2)};
    g.inputs = g.outputs = g.groups = PICK(1, 1, 2, 3, 3, 5, 12);
    for (int axis = 0; axis < g.rank; axis++) {
        g.size[axis] = PICK(1, 2, 3, 5, 11);
        g.dilation[axis] = PICK(1, 1, 2);
        const int64_t span = (g.size[axis] - 1) * g.dilation[axis] + 1;
        g.pad[axis] = random_int(0, span + 1);
        g.more_pad_after[axis] = random_int(0, 1);
        g.extent[axis] = span + (axis == g.rank - 1 ? PICK(16, 23, 61, 800 / g.inputs) : PICK(0, 3, 35));
    }
    return g;
}

static void add_offers(Job *job, Offers offers, Map maps[3]) {
    const int inputs = job->kind == JOB_CONV_WEIGHT_GRAD ? 2 : 1;
    for (int i = 0; i < inputs; i++)
        if (random_int(0, 1)) {
            maps[i] = random_offer(&job->views[i], false, offers == SIMPLE_OFFERS);
            job->prologues[i] = &maps[i];
        }
    if (inputs == 1 && random_int(0, 3)) {
        maps[2] = random_offer(&job->views[job_input_count(job)], true, offers == SIMPLE_OFFERS);
        job->epilogue = &maps[2];
    }
}

static void spoil(Trial *trial) {
    const Buffer *x = &trial->buffers[0];
    for (int64_t i = 0; i < x->count; i++)
        if (random_int(0, 9) < 2)
            store_float(x->values, x->dtype, i, random_int(0, 9) ? -INFINITY : NAN);
}

static bool random_job_matches(JobKind kind, DType dtype, Offers offers, int number) {
    const bool pools = kind == JOB_MAX_POOL || kind == JOB_MAX_POOL_GRAD, is_usual = number % 2;
    const Geometry geometry = random_geometry(pools, is_usual);
    Job job = window_job(kind, dtype, &geometry);
    job.view_count -= kind == JOB_MAX_POOL && number % 3 == 0;
    job.constant_weights = kind <= JOB_CONV_DATA_GRAD && number % 3 == 0;
    job.modes.threads = (int32_t)PICK(1, 3, 16);
    Map maps[3];
    if (offers != BARE)
        add_offers(&job, offers, maps);
    Trial *trial = trial_new(&job);
    fill_exactly(trial);
    if (kind == JOB_MAX_POOL && offers == BARE && number % 4 == 0)
        spoil(trial);
    const bool may_decline = !is_usual && !trial->kernel && (job.prologues[0] || job.prologues[1]);
    const bool matches = may_decline || trial_matches(trial);
    if (!matches) {
        TAP_NOTE("%s to %s", SHAPE_TEXT(&job.views[0]), SHAPE_TEXT(&job.views[job_input_count(&job)]));
        TAP_NOTE("size %s, stride %s, dilation %s, padding %s", LIST_TEXT(geometry.size, geometry.rank),
                 LIST_TEXT(geometry.stride, geometry.rank), LIST_TEXT(geometry.dilation, geometry.rank),
                 LIST_TEXT(geometry.pad, geometry.rank));
        if (job.epilogue)
            note_map(job.epilogue);
    }
    trial_free(trial);
    return matches;
}

// Every third reads an image that is not channels-last, and so has no prologue.
static bool random_filter_matches(JobKind kind, DType dtype, Offers offers, int number, int *filters) {
    const Geometry geometry = random_filter();
    Job job = window_job(kind, dtype, &geometry);
    job.modes.threads = (int32_t)PICK(1, 3, 16);
    Map maps[3];
    if (offers != BARE)
        add_offers(&job, offers, maps);
    if (kind == JOB_CONV && geometry.inputs <= FEW_CHANNELS && number % 3 == 0) {
        View *x = &job.views[0];
        *x = dense_view(x->dtype, x->rank, x->shape);
        job.prologues[0] = NULL;
    }
    Trial *trial = trial_new(&job);
    fill_exactly(trial);
    const bool is_filter = trial->kernel && !strcmp(trial->kernel->algorithm, "filter");
    const bool matches = (!trial->kernel && job_has_offer(&job)) || trial_matches(trial);
    *filters += is_filter;
    if (!matches)
        TAP_NOTE("%s to %s", SHAPE_TEXT(&job.views[0]), SHAPE_TEXT(&job.views[2]));
    trial_free(trial);
    return matches;
}

int main(void) {
    require_backend("cpu");
    static const char *const names[] = {[JOB_CONV] = "depthwise convolution",
                                        [JOB_CONV_DATA_GRAD] = "its data gradient",
                                        [JOB_CONV_WEIGHT_GRAD] = "its weight gradient",
                                        [JOB_MAX_POOL] = "max pooling",
                                        [JOB_MAX_POOL_GRAD] = "its gradient"};
    static const char *const manners[] = {"bare", "with simple offers", "with random offers"};
    for (JobKind kind = JOB_CONV; kind <= JOB_MAX_POOL_GRAD; kind++)
        for (Offers offers = BARE; offers <= RANDOM_OFFERS && names[kind]; offers++) {
            bool all_match = true;
            for (int i = 0; i < 40 && all_match; i++)
                all_match = random_job_matches(kind, i < 30 ? BK_F32 : BK_F64, offers, i);
            tap_ok(all_match, "%s, %s", names[kind], manners[offers]);
        }
    for (JobKind kind = JOB_CONV; kind <= JOB_CONV_DATA_GRAD; kind++)
        for (Offers offers = BARE; offers <= RANDOM_OFFERS; offers++) {
            bool all_match = true;
            int filters = 0;
            for (int i = 0; i < 30 && all_match; i++)
                all_match = random_filter_matches(kind, i < 24 ? BK_F32 : BK_F64, offers, i, &filters);
            tap_ok(all_match && filters >= 10, "%s of a few channels, %s", names[kind], manners[offers]);
        }
    for (int channels = 3; channels <= 20; channels += 17)
        for (JobKind kind = JOB_MAX_POOL; kind <= JOB_MAX_POOL_GRAD; kind++) {
            const Geometry wide = {2, 2, channels, .extent = {19, 40}, .size = {17, 17}, .stride = {1, 3}};
            const Job job = window_job(kind, BK_F32, &wide);
            check_job(&job, "%s, with more than 256 taps and %d channels", names[kind], channels);
        }
    const Job long_sum = window_job(JOB_CONV_WEIGHT_GRAD, BK_F32, &(Geometry){1, 1, 2, 2, 2, {400000}, {3}});
    Trial *trial = trial_new(&long_sum);
    trial_fill(trial, 0, 0.1, 0.1);
    trial_fill(trial, 1, 1, 1);
    trial_check(trial, "a long weight gradient does not drift");
    return tap_done();
}
