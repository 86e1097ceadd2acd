// Times single convolutions and matrix products, with their data in cache as far as it fits.
//
//     layers [--JOBS] [--direct] [--peak=GFLOPS] [LAYER...]
//
// JOBS are letters: i (inference, with constant weights), f (forward), d (data gradient), w (weight gradient).
// A layer is batch,inputs,outputs then ,e56x56 (extents) ,k3x3 ,s2x2 ,d2x2 ,p1x1 ,g4, where one number serves all
// axes, and padding defaults to half the window. Without extents it is a dense layer.
// The rate counts the multiplications of the direct algorithm.
#include "tests/backend/harness/harness.h"

static const char *const usual_layers[] = {
    "128,1,20,e28x28,k5,p0",  "128,20,50,e12x12,k5,p0", "128,800,500",           "1,512,1000",
    "8,3,64,e224x224,k7,s2",  "8,64,64,e56x56,k3",      "8,64,128,e56x56,k3,s2", "8,64,128,e56x56,s2",
    "8,256,512,e14x14,k3,s2", "1,512,512,e7x7,k3",      "4,64,3,e96x96,k9",      "8,16,96,e112x112",
    "8,144,24,e56x56",        "8,960,160,e7x7",         "2,1,32,e32x32x32,k3",   "8,128,128,e56x56,k3,g32",
    "4,64,64,e16000,k3,d256"};

static Geometry parse_layer(const char *text) {
    Geometry g = {.groups = 1};
    char *at = (char *)text;
    g.batch = strtol(at, &at, 10);
    g.inputs = *at ? strtol(at + 1, &at, 10) : 0;
    g.outputs = *at ? strtol(at + 1, &at, 10) : 0;
    int64_t groups[MAX_SPATIAL] = {1}, *const lists[] = {g.extent, g.size, g.stride, g.dilation, g.pad, groups};
    const char *const letters = "eksdpg";
    while (*at == ',' && at[1] && strchr(letters, at[1])) {
        int64_t *list = lists[strchr(letters, *++at) - letters];
        int count = 0;
        do
            list[count++] = strtol(at + 1, &at, 10);
        while (*at == 'x' && count < MAX_SPATIAL);
        g.rank = list == g.extent ? count : g.rank;
        for (; count < MAX_SPATIAL; count++)
            list[count] = list[count - 1];
    }
    g.groups = groups[0];
    if (*at || g.batch < 1 || g.inputs < 1 || g.outputs < 1 || g.groups < 1)
        tap_abandon("a layer reads like 8,64,128,e56x56,k3,s2");
    for (int i = 0; i < g.rank && !strstr(text, ",p"); i++)
        g.pad[i] = g.size[i] / 2 * MAX(g.dilation[i], 1);
    return g;
}

static Job make_job(const Geometry *g, char letter) {
    if (!g->rank && letter == 'd')
        return matmul_job(BK_F32, 1, g->batch, g->inputs, g->outputs, false, false);
    if (!g->rank && letter == 'w')
        return matmul_job(BK_F32, 1, g->outputs, g->inputs, g->batch, true, false);
    if (!g->rank)
        return matmul_job(BK_F32, 1, g->batch, g->outputs, g->inputs, false, true);
    Job job = window_job(letter == 'd'   ? JOB_CONV_DATA_GRAD
                         : letter == 'w' ? JOB_CONV_WEIGHT_GRAD
                                         : JOB_CONV,
                         BK_F32, g);
    View *x = &job.views[letter == 'w'];
    if (letter != 'd' && g->inputs <= FEW_CHANNELS) // as images usually come
        *x = dense_view(BK_F32, x->rank, x->shape);
    return job;
}

static double count_flops(const Geometry *g) {
    const Job job = make_job(g, 'f');
    const View *y = &job.views[2];
    const int64_t depth = g->inputs / g->groups * shape_product(job.window.size, g->rank);
    return 2 * (double)shape_product(y->shape, y->rank) * (double)depth;
}

typedef struct {
    const char *jobs;
    JobModes modes;
    double peak; // flops a second
} Options;

static void time_layer(const char *layer, const Options *options) {
    const Geometry geometry = parse_layer(layer);
    for (const char *letter = options->jobs; *letter; letter++) {
        Job job = make_job(&geometry, *letter);
        job.constant_weights = *letter == 'i';
        job.modes = options->modes;
        Trial *trial = trial_new(&job);
        const double seconds = trial_seconds(trial, 0.03), rate = count_flops(&geometry) / seconds;
        printf("%-26s %c %9.1f us %6.0f GFLOP/s", layer, *letter, 1e6 * seconds, 1e-9 * rate);
        if (options->peak)
            printf(" %4.0f%%", 100 * rate / options->peak);
        printf("  %s\n", trial->kernel->algorithm);
        trial_free(trial);
    }
}

int main(int argc, char **argv) {
    Options options = {.jobs = "ifdw", .modes = job_new(JOB_CONV).modes};
    options.modes.threads = cpu_thread_count();
    int next = 1;
    for (; next < argc && !strncmp(argv[next], "--", 2); next++)
        if (!strcmp(argv[next], "--direct"))
            options.modes.winograd = 0;
        else if (!strncmp(argv[next], "--peak=", 7))
            options.peak = 1e9 * strtod(argv[next] + 7, NULL);
        else if (strspn(argv[next] + 2, "ifdw") == strlen(argv[next] + 2))
            options.jobs = argv[next] + 2;
        else
            tap_abandon("the options are --direct, --peak=GFLOPS, and some of --ifdw");
    Device *device = test_device();
    if (!options.peak && device->backend->measure_peaks) {
        Peaks peaks;
        must(device->backend->measure_peaks(device, BK_F32, &options.modes, &peaks));
        options.peak = peaks.flops_per_second;
    }
    for (int i = next; i < argc; i++)
        time_layer(argv[i], &options);
    for (int i = 0; next == argc && i < COUNT_OF(usual_layers); i++)
        time_layer(usual_layers[i], &options);
    return 0;
}
