// The CPU's convolutions, products, pooling and resampling on bf16, f16 and bytes against the reference. The suite runs
// itself again with plain twins for the processor's dot products, with twins for AMX, and with none.
#include <math.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/backend/harness/layers.h"

enum { WHEREVER_POSSIBLE = 2 };

static int failures, on_amx[JOB_KIND_COUNT], bytes_on_amx, on_twins, by_winograd, in_boxes, paired, prologues_taken;

static void judge(Trial *trial) {
    const Job *job = &trial->job;
    const char *algorithm = trial_algorithm(trial);
    on_twins += strstr(algorithm, "twin") != NULL;
    on_amx[job->kind] += strstr(algorithm, "amx-bf16") != NULL;
    bytes_on_amx += strstr(algorithm, "amx-int8") != NULL;
    by_winograd += strstr(algorithm, "winograd") != NULL;
    in_boxes += strstr(algorithm, "boxes") != NULL;
    paired += job->kind == JOB_CONV_WEIGHT_GRAD && !strstr(algorithm, "in f32");
    prologues_taken += job_has_prologue(job);
    if (!trial_matches(trial)) {
        failures++;
        TAP_NOTE("kind %d, %s %s, %s -> %s %s, %d threads, zero point %d, offers %d%d%d: %s", job->kind,
                 dtype_name(job->views[0].dtype), SHAPE_TEXT(&job->views[0]), SHAPE_TEXT(&job->views[1]),
                 dtype_name(job->views[2].dtype), SHAPE_TEXT(&job->views[2]), job->modes.threads, job->zero_point,
                 !!job->prologues[0], !!job->prologues[1], !!job->epilogue, algorithm);
    }
    trial_free(trial);
}

// Only a prologue may be declined.
static Trial *trial_of(Job job) {
    Trial *trial = trial_new(&job);
    if (trial->kernel)
        return trial;
    trial_free(trial);
    job.prologues[0] = job.prologues[1] = NULL;
    return trial_new(&job);
}

static int64_t channels_of(const Job *job, int view) { return job->views[view].shape[job->kind == JOB_MATMUL ? 2 : 1]; }

static void draw_modes(Job *job) {
    job->modes.threads = (int32_t)PICK(1, 2, 3, 7);
    job->modes.winograd = (uint8_t)PICK(0, 1, 1, WHEREVER_POSSIBLE);
    job->constant_weights =
        (job->kind == JOB_CONV || job->kind == JOB_CONV_DATA_GRAD || job->kind == JOB_MATMUL) && random_int(0, 1);
}

static void check_halves(Job job, bool with_offers) {
    const int output = job_input_count(&job);
    draw_modes(&job);
    const Offer offer = with_offers && job.kind != JOB_CONV_WEIGHT_GRAD ? (Offer)random_int(0, OFFER_COUNT - 1) : BARE;
    Map epilogue = make_offer(offer, &job.views[output], channels_of(&job, output)), prologues[2];
    job.epilogue = offer == BARE ? NULL : &epilogue;
    if (job.epilogue && random_int(0, 3) == 0)
        job.views[output].dtype = epilogue.operands[epilogue.input_count].dtype = BK_F32;
    for (int i = 0; i < (job.kind == JOB_CONV_WEIGHT_GRAD ? 2 : 1); i++) {
        prologues[i] = make_offer(BIAS_RESIDUAL_RELU, &job.views[i], channels_of(&job, i));
        if (with_offers && job.kind != JOB_MATMUL && is_channels_last(&job.views[i]) && random_int(0, 1))
            job.prologues[i] = &prologues[i];
    }
    judge(trial_of(job));
}

static int to_byte(Map *map, int value) {
    const int low = test_constant(map, BK_F32, (double)PICK(0, 0, 20)), high = test_constant(map, BK_F32, UINT8_MAX);
    return test_code(map, CODE_CLIP, test_code(map, CODE_ROUND, value, 0, 0), low, high);
}

// Scales by a power of two, so that every way of computing it gives the same bytes.
static Map requantization(const Job *job, DType stored) {
    const int64_t channels = channels_of(job, 2);
    Map map = test_map(2, INTS(shape_product(job->views[2].shape, job->views[2].rank) / channels, channels));
    int y = test_input(&map, OPERAND_MEMORY, BK_I32, NULL);
    map.code[y].lane = BK_F32;
    const int residual = test_input(&map, OPERAND_MEMORY, BK_U8, NULL);
    map.code[residual].lane = BK_F32;
    y = test_code(&map, CODE_MUL, y, test_constant(&map, BK_F32, 0x1p-9), 0);
    if (random_int(0, 2))
        y = to_byte(&map, test_code(&map, CODE_ADD, y, test_constant(&map, BK_F32, 100), 0));
    if (random_int(0, 1) || map.code[y].code != CODE_CLIP)
        y = to_byte(&map, test_code(&map, CODE_ADD, y, residual, 0));
    test_output(&map, y, stored, REDUCE_NONE, NULL);
    if (random_int(0, 3) == 0)
        test_output(&map, y, BK_F32, REDUCE_MEAN, INTS(0, 1));
    return map;
}

static void check_bytes(Job job, bool with_offers) {
    job.views[1].dtype = BK_I8;
    job.views[2].dtype = BK_I32;
    job.zero_point = (int32_t)PICK(0, 0, 3, 128, 255);
    draw_modes(&job);
    const DType stored = random_int(0, 2) ? BK_U8 : BK_F32;
    const Map epilogue = requantization(&job, stored);
    if (with_offers) {
        job.epilogue = &epilogue;
        job.views[2].dtype = (int16_t)stored;
    }
    Trial *trial = trial_new(&job);
    const bool is_extreme = !with_offers && random_int(0, 3) == 0; // where a sum of two products would saturate
    trial_fill(trial, 0, is_extreme ? 250 : 0, UINT8_MAX);
    trial_fill(trial, 1, INT8_MIN, is_extreme ? -125 : INT8_MAX);
    judge(trial);
}

static DType random_half(void) { return random_int(0, 3) ? BK_BF16 : BK_F16; }

static void check_layer(const Geometry *geometry) {
    static const JobKind kinds[] = {JOB_CONV, JOB_CONV, JOB_CONV_DATA_GRAD, JOB_CONV_WEIGHT_GRAD};
    // A depthwise layer beyond the sliding kernels' three axes declines every offer.
    const bool with_offers = random_int(0, 2) && (geometry->groups <= 1 || geometry->rank <= 3);
    const bool may_scatter = geometry->groups <= 1 || !with_offers; // and so does one whose input is strided
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        Job job = window_job(kinds[i], i ? random_half() : BK_U8, geometry);
        if (job.kind != JOB_CONV_DATA_GRAD && geometry->inputs <= FEW_CHANNELS && may_scatter && random_int(0, 1))
            scatter_input(&job.views[job.kind == JOB_CONV ? 0 : 1]);
        (i ? check_halves : check_bytes)(job, with_offers);
    }
}

static void check_sliding(void) {
    const int64_t channels = PICK(3, 16, 24, 40, 136), size = PICK(2, 3, 5, 5, 7), stride = PICK(1, 1, 2);
    const Geometry geometry = {2,
                               PICK(1, 2),
                               channels,
                               channels,
                               channels,
                               .extent = {random_int(7, 20), random_int(7, 40)},
                               .size = {size, size},
                               .stride = {stride, stride},
                               .pad = {size / 2, random_int(0, size / 2)}};
    check_layer(&geometry);
    check_halves(window_job(JOB_MAX_POOL, random_half(), &geometry), random_int(0, 1));
    check_halves(window_job(JOB_MAX_POOL_GRAD, random_half(), &geometry), random_int(0, 1));
    Job pool = window_job(JOB_MAX_POOL, BK_U8, &geometry);
    pool.view_count = 2;
    Trial *trial = trial_new(&pool);
    trial_fill(trial, 0, 0, UINT8_MAX);
    judge(trial);
}

// The zero weight that pads an odd number of channels must not meet a neighbour's NaN.
static void check_nan_stays_local(void) {
    for (int64_t channels = 1; channels <= 33; channels += 16) {
        Job job = window_job(JOB_CONV, BK_BF16, &(Geometry){2, 1, channels, 64, .extent = {9, 9}});
        Trial *trial = trial_new(&job);
        store_float(trial->buffers[0].values, BK_BF16, 40 * channels, NAN);
        judge(trial);
    }
}

// A box's pairs of pixels must not reach past the window, and must keep an infinity.
static void check_infinity_stays_local(void) {
    Job job = window_job(JOB_CONV, BK_BF16, &(Geometry){2, 1, 16, 16, 16, {12, 20}, {5, 5}, .pad = {2, 2}});
    job.constant_weights = true;
    Trial *trial = trial_new(&job);
    store_float(trial->buffers[0].values, BK_BF16, (6 * 20 + 9) * INT64_C(16), INFINITY);
    judge(trial);
}

// Lines long enough for vectors, whose words run on from tap to tap, but not past the window.
static void check_first_layer(void) {
    const int64_t size = PICK(2, 3, 5, 7);
    const Geometry geometry = {2,
                               PICK(1, 2),
                               PICK(1, 2, 3),
                               PICK(20, 64),
                               .extent = {random_int(7, 9), random_int(30, 90)},
                               .size = {PICK(1, 3), size},
                               .stride = {1, PICK(1, 2, 2, 4)},
                               .dilation = {1, PICK(1, 1, 2)},
                               .pad = {1, random_int(-1, size)}};
    check_layer(&geometry);
    const Job job = window_job(JOB_CONV, BK_BF16, &geometry);
    Trial *trial = trial_new(&job);
    store_float(trial->buffers[0].values, BK_BF16, random_int(0, view_elements(&job.views[0]) - 1), INFINITY);
    judge(trial);
}

// Halves are converted in registers, unless their rows are so short that they are transposed.
static void check_resampling(void) {
    const DType dtype = random_half();
    const int64_t inner = PICK(1, 5, 16, 40, 64, 119), from = random_int(2, 20), to = random_int(1, 40);
    Job job = job_new(JOB_RESAMPLE);
    job.view_count = 2;
    job.views[0] = dense_view(dtype, 3, INTS(3, from, inner));
    job.views[1] = dense_view(dtype, 3, INTS(3, to, inner));
    job.resample = (Resample){(int32_t)PICK(RESAMPLE_NEAREST, RESAMPLE_LINEAR, RESAMPLE_ADAPTIVE),
                              .scale = (double)from / (double)to};
    Trial *trial = trial_new(&job);
    failures += inner > 4 && strstr(trial_algorithm(trial), "in f32");
    if (job.resample.mode == RESAMPLE_NEAREST)
        store_float(trial->buffers[0].values, dtype, random_int(0, inner - 1), random_int(0, 1) ? NAN : -INFINITY);
    judge(trial);
}

// Large enough to repay AMX's tiles. The comments tell how the forward pass is cut.
static const Geometry tiled_layers[] = {
    {2, 2, 128, 64, .extent = {8, 8}},                                // whole tiles
    {2, 2, 148, 40, .extent = {5, 7}},                                // overlapping strips, steps left
    {2, 2, 96, 64, .extent = {3, 14}, .size = {3, 3}, .pad = {1, 1}}, // a strip for each line
    {2, 2, 72, 50, .extent = {2, 17}, .size = {3, 3}, .pad = {1, 1}}, // strips that cross lines
    {2, 2, 64, 64, .extent = {6, 38}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}}, // phases, in the data gradient
};

// In bf16, with a NaN and an infinity that must reach only the sums that they belong to.
static void check_tiles(const Geometry *geometry) {
    static const JobKind kinds[] = {JOB_CONV, JOB_CONV_DATA_GRAD, JOB_CONV_WEIGHT_GRAD};
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        Job job = window_job(kinds[i], BK_BF16, geometry);
        job.modes.threads = 1 + i % 2;
        job.modes.winograd = 0;
        Trial *trial = trial_new(&job);
        const int source = kinds[i] == JOB_CONV_WEIGHT_GRAD;
        for (int rare = 0; rare < 2; rare++)
            store_float(trial->buffers[source].values, BK_BF16, random_int(0, view_elements(&job.views[source]) - 1),
                        rare ? NAN : INFINITY);
        judge(trial);
    }
    check_halves(window_job(JOB_CONV, BK_BF16, geometry), true);
    check_bytes(window_job(JOB_CONV, BK_U8, geometry), false);
    check_bytes(window_job(JOB_CONV, BK_U8, geometry), true);
}

static void check_attention(JobKind kind) {
    const Job job = attention_job(kind, BK_BF16, &(AttentionShape){{1, 1, 2}, 49, 70, 64, .causal = true});
    Trial *trial = trial_new(&job);
    trial->tolerance = kind == JOB_ATTENTION_GRAD ? 0x1p-5 : 0; // as in the suite for attention
    judge(trial);
}

static bool device_names(const char *word) {
    Text description = {0};
    test_device()->backend->describe(test_device(), &description);
    const bool found = description.chars && strstr(description.chars, word);
    text_free(&description);
    return found;
}

// AMX takes every kind of product if the device names it, and otherwise none.
static bool amx_ran_as_named(void) {
    static const JobKind kinds[] = {JOB_CONV,   JOB_CONV_DATA_GRAD, JOB_CONV_WEIGHT_GRAD,
                                    JOB_MATMUL, JOB_ATTENTION,      JOB_ATTENTION_GRAD};
    bool agrees = device_names("amx-int8") == (bytes_on_amx > 0);
    for (int i = 0; i < COUNT_OF(kinds); i++)
        agrees &= device_names("amx-bf16") == (on_amx[kinds[i]] > 0);
    return agrees;
}

static void check_products(int rounds) {
    check_nan_stays_local();
    for (int i = 0; i < large_layer_count; i++)
        check_layer(&large_layers[i]);
    for (int i = 0; i < rounds; i++) {
        Geometry geometry = random_geometry();
        geometry.batch += geometry.batch % 2 * random_int(0, 1); // weight gradients pair the halves of even ones
        check_layer(&geometry);
        check_halves(random_matmul(random_half()), random_int(0, 1));
        check_bytes(random_matmul(BK_U8), random_int(0, 1));
    }
    for (int i = 0; i < rounds / 2; i++)
        check_first_layer();
    for (int i = 0; i < COUNT_OF(tiled_layers) && device_names("amx"); i++)
        check_tiles(&tiled_layers[i]);
    check_halves(matmul_job(BK_BF16, 1, 50, 70, 290, false, true), true);
    check_attention(JOB_ATTENTION);
    check_attention(JOB_ATTENTION_GRAD);
}

static void check_other_kernels(int rounds) {
    check_infinity_stays_local();
    for (int i = 0; i < rounds; i++) {
        check_sliding();
        check_resampling();
    }
}

static bool cases_pass(const char *extensions, int rounds) {
    const bool has_twins = strcmp(extensions, "twins") == 0, has_amx_twins = strcmp(extensions, "amx-twins") == 0;
    check_products(rounds);
    if (!has_amx_twins)
        check_other_kernels(rounds);
    TAP_NOTE("%d on twins, %d by Winograd, %d in boxes, %d paired, %d with prologues", on_twins, by_winograd, in_boxes,
             paired, prologues_taken);
    TAP_NOTE("on AMX: %d forward, %d data gradients, %d weight gradients, %d matrix products, %d of bytes",
             on_amx[JOB_CONV], on_amx[JOB_CONV_DATA_GRAD], on_amx[JOB_CONV_WEIGHT_GRAD], on_amx[JOB_MATMUL],
             bytes_on_amx);
    const bool twins_ran = on_twins >= rounds && paired >= rounds / 5 && (in_boxes || has_amx_twins);
    return !failures && (has_twins || has_amx_twins ? twins_ran : !on_twins) && by_winograd && prologues_taken &&
           amx_ran_as_named();
}

static bool takes_small_signal_stack(void) {
    static char stack[8192]; // too small for AMX's registers
    return sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL) == 0;
}

// Such a stack is allowed until Linux has granted AMX, and then makes it refuse.
static bool works_when_amx_is_refused(const char *extensions, int rounds) {
    (void)extensions, (void)rounds;
    const Job job = window_job(JOB_CONV, BK_F32, &tiled_layers[0]);
    judge(trial_new(&job));
    const bool f32_did_not_ask = takes_small_signal_stack();
    check_tiles(&tiled_layers[0]);
    return f32_did_not_ask && !failures && !device_names("amx") && amx_ran_as_named();
}

static bool has_amx(const char *extensions, int rounds) {
    (void)extensions, (void)rounds;
    return device_names("amx");
}

// The setting is read once, when a narrow job first needs it, so each gets a process of its own.
static bool in_child(bool (*check)(const char *, int), const char *extensions, int rounds) {
    (void)fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
        setenv("BRIKI_CPU_EXTENSIONS", extensions, true);
        const bool passed = check(extensions, rounds);
        (void)fflush(stdout);
        _exit(!passed);
    }
    int status = -1;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

// The arguments are the number of rounds, and the only setting to try.
int main(int argc, char **argv) {
    static const char *const settings[] = {"", "twins", "amx-twins", "none"};
    static const char *const without_amx = "AMX can be turned off, or refused by the system";
    const int rounds = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 45;
    require_backend("cpu");
    for (int i = 0; i < COUNT_OF(settings); i++)
        if (argc <= 2 || strcmp(argv[2], settings[i]) == 0)
            tap_ok(in_child(cases_pass, settings[i], rounds), "BRIKI_CPU_EXTENSIONS=%s", settings[i]);
    if (in_child(has_amx, "", 0))
        tap_ok(!in_child(has_amx, "no-amx", 0) && in_child(works_when_amx_is_refused, "", 0), "%s", without_amx);
    else
        tap_skip(without_amx, "no AMX");
    return tap_done();
}
