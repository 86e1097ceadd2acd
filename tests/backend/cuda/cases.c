#include "tests/backend/cuda/cases.h"

#include "tests/backend/harness/row_maps.h"

static Case all[MAX_CASES];
static int count;

PRINTF_LIKE(2) static Case *add(Job job, const char *name, ...) {
    if (count == MAX_CASES)
        tap_abandon("too many cases");
    Case *made = &all[count++];
    made->job = job;
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(made->name, sizeof made->name, name, arguments);
    va_end(arguments);
    return made;
}

static void add_maps(const Map *maps, int map_count, const char *name) {
    Case *made =
        add(map_job(maps, map_count), "map %s %s %s", name, dtype_name(maps->operands[0].dtype), SHAPE_TEXT(maps));
    memcpy(made->maps, maps, (size_t)map_count * sizeof *maps);
}

static int add_code(Map *map, Code code, int a, int b) { return test_code(map, code, a, b, 0); }
static int add_input(Map *map, DType dtype, const int64_t *strides) {
    return test_input(map, OPERAND_MEMORY, dtype, strides);
}

// ---- Maps ----

static Map scaled(DType dtype, int rank, const int64_t *shape, const int64_t *x_strides, const int64_t *scale_strides) {
    Map map = test_map(rank, shape);
    const int x = add_input(&map, dtype, x_strides), scale = add_input(&map, dtype, scale_strides);
    test_output(&map, add_code(&map, CODE_MUL, x, add_code(&map, CODE_ABS, scale, 0)), dtype, REDUCE_NONE, NULL);
    return map;
}

static void add_elementwise(DType dtype) {
    const Map maps[] = {scaled(dtype, 1, INTS(40003), NULL, INTS(0)), scaled(dtype, 2, INTS(700, 24), NULL, INTS(0, 1)),
                        scaled(dtype, 3, INTS(2, 5, 1024), NULL, INTS(0, 1, 0)),
                        scaled(dtype, 3, INTS(2, 70, 48), INTS(3360, 1, 70), INTS(0, 0, -1))};
    for (int i = 0; i < COUNT_OF(maps); i++)
        add_maps(&maps[i], 1, "scaled");
    const Map several[] = {scaled(dtype, 1, INTS(9001), NULL, INTS(0)), scaled(dtype, 1, INTS(1), NULL, INTS(0)),
                           scaled(dtype, 3, INTS(6, 9, 8), INTS(72, 1, 9), INTS(0)),
                           scaled(dtype, 1, INTS(64), NULL, INTS(0)),
                           scaled(dtype, 3, INTS(20, 9, 16), INTS(144, 1, 9), INTS(0))};
    add_maps(several, COUNT_OF(several), "several");
}

static void add_reduction(DType dtype, int rank, const int64_t *shape, const int64_t *kept) {
    Map map = test_map(rank, shape);
    const int x = add_input(&map, dtype, NULL);
    for (Reduce reduce = REDUCE_SUM; reduce <= (dtype_is_float(dtype) ? REDUCE_VARIANCE : REDUCE_MIN); reduce++)
        test_output(&map, x, dtype_lane(dtype), reduce, kept);
    test_output(&map, add_code(&map, CODE_NEG, x, 0), dtype, REDUCE_NONE, NULL);
    add_maps(&map, 1, "reduced");
}

static void add_reductions(DType dtype) {
    add_reduction(dtype, 1, INTS(70001), INTS(0));
    add_reduction(dtype, 2, INTS(6000, 24), INTS(0, 1));
    add_reduction(dtype, 2, INTS(37, 1000), INTS(1, 0));
    add_reduction(dtype, 2, INTS(5, 1200), INTS(0, 1));
    add_reduction(dtype, 3, INTS(30, 3, 1024), INTS(0, 1, 0));
    add_reduction(dtype, 3, INTS(6, 49, 40), INTS(40, 0, 1));
}

// One map holds every instruction of a lane, and stores them in turn.
static void add_instructions(DType lane) {
    static const bool floats_only[CODE_COUNT] = {
#undef NO_INT
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = sizeof #integer == sizeof "NO_INT",
        INSTRUCTIONS(ROW)
#undef ROW
    };
    for (int first = CODE_NEG; first < CODE_COUNT; first += 20) {
        Map map = test_map(1, INTS(500));
        const int a = add_input(&map, lane, NULL), b = add_input(&map, lane, NULL);
        for (int code = first; code < MIN(first + 20, CODE_COUNT); code++)
            if (lane != BK_I64 || !floats_only[code])
                test_output(&map, test_code(&map, code, a, b, a), lane, REDUCE_NONE, NULL);
        add_maps(&map, 1, code_name(first));
    }
}

static void add_gelu(void) {
    Map map = test_map(1, INTS(5000));
    const int x = add_code(&map, CODE_MUL, add_input(&map, BK_F32, NULL), test_constant(&map, BK_F32, 6));
    const int share = add_code(&map, CODE_ADD, test_constant(&map, BK_F32, 1), add_code(&map, CODE_ERF, x, 0));
    test_output(&map, share, BK_F32, REDUCE_NONE, NULL);
    add_maps(&map, 1, "one plus erf");
}

static void add_random_numbers(void) {
    Map map = test_map(2, INTS(50, 64));
    const int key = test_input(&map, OPERAND_SCALAR, BK_I64, NULL),
              at = test_input(&map, OPERAND_INDEX, BK_I64, INTS(1, 50));
    const int checked = add_code(&map, CODE_CHECK, at, test_constant(&map, BK_I64, 4000));
    const int drawn = add_code(&map, CODE_UNIFORM, key, checked);
    test_output(&map, add_code(&map, CODE_CAST, drawn, BK_F16), BK_BF16, REDUCE_NONE, NULL);
    add_maps(&map, 1, "random");
}

// The lengths give teams of part of a warp, a warp and several, with and without idle lanes.
static void add_row_maps(void) {
    static const struct {
        DType dtype;
        int64_t images, length;
    } sizes[] = {{BK_BF16, 301, 96}, {BK_BF16, 11, 768}, {BK_F32, 5, 197}, {BK_F16, 1, 4000}, {BK_F64, 3, 6}};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        for (RowForm form = 0; form < ROW_FORM_COUNT; form++) {
            Case *made = add((Job){0}, "row map %s %s of %" PRId64, row_form_names[form], dtype_name(sizes[i].dtype),
                             sizes[i].length);
            made->job = row_map_job(made->maps, form, sizes[i].dtype, sizes[i].images, sizes[i].length);
        }
}

// ---- Offers ----

typedef enum { BARE, BIAS_RELU, RESIDUAL_RELU, STATISTICS, NORMALISED, GATED, MASKED } Offer;
static const char *const offer_names[] = {"",       " bias relu", " residual relu", " statistics", " normalised",
                                          " gated", " masked"};

static Map offer_map(const View *view, Offer offer) {
    Map map = test_offer(view);
    int value = add_input(&map, view->dtype, NULL);
    if (offer == GATED)
        value = add_code(&map, CODE_MUL, value, add_input(&map, view->dtype, NULL));
    else if (offer != STATISTICS)
        value = add_code(&map, CODE_ADD, value, add_input(&map, view->dtype, INTS(0, 1)));
    if (offer == RESIDUAL_RELU || offer == MASKED)
        value = add_code(&map, CODE_ADD, value, add_input(&map, view->dtype, NULL));
    test_output(&map, offer == STATISTICS ? value : add_code(&map, CODE_RELU, value, 0), view->dtype, REDUCE_NONE,
                NULL);
    for (Reduce reduce = REDUCE_MEAN; offer == STATISTICS && reduce <= REDUCE_VARIANCE; reduce++)
        test_output(&map, value, dtype_lane(view->dtype), reduce, INTS(0, 1));
    return map;
}

static void add_offered(Job job, Offer offer, const char *name) {
    Case *made = add(job, "%s %s %s%s%s%s", job_record(&job)->name, name, dtype_name(job.views[0].dtype),
                     job.modes.tf32 ? " tf32" : "", job.modes.tune ? " tuned" : "", offer_names[offer]);
    const int input = job.kind == JOB_CONV_WEIGHT_GRAD && offer == NORMALISED;
    const bool is_prologue = offer == NORMALISED || offer == MASKED;
    made->needs_tensor_cores = offer == MASKED;
    if (offer)
        made->maps[0] = offer_map(&job.views[is_prologue ? input : job_input_count(&job)], offer);
    if (is_prologue)
        made->job.prologues[input] = made->maps;
    else if (offer)
        made->job.epilogue = made->maps;
}

// ---- Windows and products ----

typedef struct {
    const char *name;
    Geometry geometry;
} Layer;

// From "stem" to "volume", the channels do not fill 16 bytes.
enum { FIRST_AWKWARD = 6, LAST_AWKWARD = 9 };

static const Layer layers[] = {
    {"3x3", {2, 3, 32, 48, .extent = {13, 11}, .size = {3, 3}, .pad = {1, 1}}},
    {"1x1", {2, 5, 24, 144, .extent = {14, 14}}},
    {"deep", {2, 5, 136, 200, .extent = {9, 20}, .size = {3, 3}, .pad = {1, 1}}},
    {"wide", {2, 2, 64, 64, .extent = {50, 61}, .size = {2, 3}, .dilation = {2, 1}, .pad = {2, 0}}},
    {"thick volume", {3, 2, 32, 64, .extent = {5, 6, 7}, .size = {3, 3, 3}, .pad = {1, 1, 1}}},
    {"strided", {2, 2, 16, 32, .extent = {12, 15}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}}},
    {"stem", {2, 2, 3, 64, .extent = {30, 34}, .size = {7, 7}, .stride = {2, 2}, .pad = {3, 3}}},
    {"odd channels", {2, 4, 20, 50, .extent = {12, 12}, .size = {5, 5}}},
    {"few outputs", {2, 2, 32, 3, .extent = {14, 17}, .size = {5, 5}, .pad = {2, 2}}},
    {"volume", {3, 2, 1, 32, .extent = {8, 9, 10}, .size = {3, 3, 3}, .pad = {1, 1, 1}}},
    {"deep volume", {3, 1, 8, 16, .extent = {5, 6, 7}, .size = {3, 3, 3}, .pad = {1, 1, 1}}},
    {"dilated line", {1, 3, 5, 7, .extent = {90}, .size = {4}, .dilation = {3}, .pad = {4}, .more_pad_after = {1}}},
    {"uneven", {2, 2, 8, 8, .extent = {10, 10}, .size = {3, 3}, .stride = {2, 2}, .more_pad_after = {1, 1}}},
    {"cropped", {2, 2, 8, 8, .extent = {10, 10}, .size = {3, 3}, .pad = {-1, 1}, .more_pad_after = {0, -3}}},
    {"groups", {2, 2, 12, 18, 3, .extent = {9, 9}, .size = {3, 3}, .pad = {1, 1}}},
    {"depthwise", {2, 3, 72, 72, 72, .extent = {14, 13}, .size = {3, 3}, .pad = {1, 1}}},
    {"depthwise strided", {2, 2, 24, 24, 24, .extent = {15, 16}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}}},
    {"depthwise large", {2, 2, 40, 40, 40, .extent = {15, 17}, .size = {7, 7}, .pad = {3, 3}}},
    {"depthwise line", {1, 2, 5, 5, 5, .extent = {70}, .size = {5}, .stride = {3}, .dilation = {2}, .pad = {3}}},
};

static void add_convolutions(const Layer *layer, int number, JobKind kind) {
    for (DType dtype = BK_F32; dtype <= BK_F16; dtype++) {
        Job job = window_job(kind, dtype, &layer->geometry);
        View *x = &job.views[kind == JOB_CONV_WEIGHT_GRAD];
        if (kind != JOB_CONV_DATA_GRAD && x->shape[1] <= FEW_CHANNELS)
            *x = dense_view(dtype, x->rank, x->shape);
        job.modes.deterministic = dtype != BK_BF16;
        if (dtype != BK_F16 || number % 4 == 0)
            add_offered(job, BARE, layer->name);
        job.modes.tune = true;
        if (dtype == BK_F16 && number == 0) // the only type for which compute capability 7.5 has own kernels
            add_offered(job, kind == JOB_CONV_WEIGHT_GRAD ? BARE : STATISTICS, layer->name);
        if (dtype != BK_F32 && dtype != BK_BF16)
            continue;
        if (dtype == BK_F32 && number >= FIRST_AWKWARD && number <= LAST_AWKWARD) // own kernels at full precision
            add_offered(job, BARE, layer->name);
        job.modes.tf32 = dtype == BK_F32;
        job.modes.deterministic = false;
        const Offer offer = kind == JOB_CONV_WEIGHT_GRAD ? BARE : BIAS_RELU + (number + dtype + kind) % 3;
        add_offered(job, offer, layer->name);
        if (dtype == BK_BF16 && offer != BARE && offer != STATISTICS && number <= FIRST_AWKWARD) {
            Job repeatable = job; // own kernels, with no library to be timed against
            repeatable.modes.deterministic = true;
            add_offered(repeatable, STATISTICS, layer->name);
        }
        if (dtype == BK_BF16 && layer->geometry.groups == layer->geometry.inputs)
            add_offered(job, NORMALISED, layer->name);
    }
}

static void add_matmuls(DType dtype) {
    for (int way = 0; way < 4; way++) {
        Job job = matmul_job(dtype, way == 3 ? 3 : 1, 70, way ? 52 : 10, 200, way & 2, way & 1);
        job.views[1].strides[0] = 0;
        add_offered(job, BARE, way & 2 ? "a transposed" : "a plain");
        job.modes.tune = true;
        job.modes.tf32 = dtype == BK_F32;
        add_offered(job, way < 2 ? BIAS_RELU : BARE, way & 1 ? "b transposed" : "b plain");
    }
    Job job = matmul_job(dtype, 2, 9, 1, 33, false, false);
    job.views[0].strides[1] = 0;
    job.views[1].alignment = (int16_t)dtype_size(dtype);
    add_offered(job, BARE, "repeated rows");
}

// Large enough for Hopper's kernel of dense layers, and deterministic so that it is not timed against others. The
// shapes bring out each arrangement of its teams, both ways to hold the weights, and every ragged edge.
static void add_linear(void) {
    static const int64_t shapes[][3] = {{40003, 24, 72},  {9001, 200, 40}, {1500, 136, 520},
                                        {130, 1000, 520}, {4500, 392, 40}, {23000, 96, 32}};
    for (int i = 0; i < 2 * COUNT_OF(shapes); i++) {
        const int64_t *shape = shapes[i / 2];
        Job job = matmul_job(i % 4 < 2 ? BK_F16 : BK_BF16, 1, shape[0], shape[1], shape[2], false, i % 2);
        job.views[1].strides[0] = 0;
        job.modes.tune = job.modes.deterministic = true;
        add_offered(job, i % 4 < 2 ? STATISTICS : GATED, i % 2 ? "linear" : "linear, deep weights");
    }
    static const Layer windowed[] = {
        {"linear 3x3", {2, 7, 64, 64, .extent = {17, 19}, .size = {3, 3}, .pad = {1, 1}}},
        {"linear strided", {2, 9, 64, 64, .extent = {29, 30}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}}},
        {"linear in rounds", {2, 3, 64, 64, .extent = {90, 101}, .size = {2, 2}, .stride = {2, 1}, .pad = {1, 1}}},
        {"linear uneven",
         {2, 12, 64, 64, .extent = {23, 31}, .size = {2, 4}, .stride = {1, 3}, .dilation = {2, 1}, .pad = {2, -1},
          .more_pad_after = {0, 3}}},
    };
    for (int i = 0; i < COUNT_OF(windowed); i++)
        for (JobKind kind = JOB_CONV; kind <= JOB_CONV_DATA_GRAD; kind++) {
            Job job = window_job(kind, BK_BF16, &windowed[i].geometry);
            job.modes.tune = job.modes.deterministic = true;
            add_offered(job, STATISTICS, windowed[i].name);
        }
}

// Images whose channels are gathered singly. tests/gpu has those that are large enough to take several rounds.
static void add_first_layers(void) {
    static const Layer firsts[] = {
        {"first 7x7", {2, 2, 3, 24, .extent = {70, 55}, .size = {7, 7}, .stride = {2, 2}, .pad = {3, 3}}},
        {"first volume", {3, 2, 1, 32, .extent = {9, 13, 17}, .size = {3, 3, 3}, .pad = {1, 1, 1}}},
        {"first 9x9", {2, 3, 3, 136, .extent = {13, 11}, .size = {9, 9}, .pad = {4, 4}}},
        {"first 3x3", {2, 5, 3, 24, .extent = {31, 40}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}}},
        {"first line", {1, 2, 2, 20, .extent = {900}, .size = {31}, .stride = {3}, .dilation = {2}, .pad = {-4}}},
        {"first of 21", {2, 3, 21, 37, .extent = {13, 19}, .size = {3, 3}, .pad = {1, 1}}},
        {"last dilated", {2, 3, 40, 2, .extent = {21, 26}, .size = {3, 5}, .dilation = {2, 3}, .pad = {1, 4}}},
    };
    for (int i = 0; i < 2 * COUNT_OF(firsts); i++) {
        const Layer *layer = &firsts[i / 2];
        const bool is_last = layer->geometry.outputs <= FEW_CHANNELS;
        const DType dtype = i % 2 ? BK_BF16 : i % 4 ? BK_F32 : BK_F16;
        Job forward = window_job(is_last ? JOB_CONV_DATA_GRAD : JOB_CONV, dtype, &layer->geometry);
        Job backward = window_job(JOB_CONV_WEIGHT_GRAD, dtype, &layer->geometry);
        const bool is_first = layer->geometry.inputs <= FEW_CHANNELS;
        if (i % 2 && is_first)
            forward.views[0] = backward.views[1] = dense_view(dtype, forward.views[0].rank, forward.views[0].shape);
        forward.modes.tune = backward.modes.tune = true;
        add_offered(forward, i % 2 ? STATISTICS : BIAS_RELU, layer->name);
        add_offered(backward, BARE, layer->name);
        if (i % 2 && is_first)
            add_offered(backward, MASKED, layer->name);
    }
}

// With enough pixels for tall tiles.
static void add_tall_depthwise(void) {
    static const Layer tall[] = {
        {"depthwise tall", {2, 110, 128, 128, 128, .extent = {13, 15}, .size = {3, 3}, .pad = {1, 1}}},
        {"depthwise tall strided",
         {2, 50, 96, 96, 96, .extent = {27, 22}, .size = {5, 5}, .stride = {2, 2}, .pad = {2, 2}}},
        {"depthwise tall large", {2, 44, 96, 96, 96, .extent = {13, 14}, .size = {7, 7}, .pad = {3, 3}}},
    };
    for (int i = 0; i < COUNT_OF(tall); i++)
        for (JobKind kind = JOB_CONV; kind <= JOB_CONV_WEIGHT_GRAD; kind++)
            add_offered(window_job(kind, BK_BF16, &tall[i].geometry), BARE, tall[i].name);
}

static void add_attention(void) {
    static const struct {
        const char *name;
        DType dtypes[4];
        AttentionShape shape;
    } kinds[] = {
        {"patches", {BK_BF16, BK_F32, BK_F64}, {{1, 2, 3}, 197, 197, 64}},
        {"windows", {BK_BF16, BK_F32}, {{90, 4, 3}, 49, 49, 32, .biased = true, .bias_varies = {0, 1, 1}}},
        {"short", {BK_F16}, {{1, 700, 2}, 9, 20, 30}},
        {"biased", {BK_F16, BK_F64}, {{2, 3, 2}, 70, 150, 24, 40, .causal = true, .biased = true, {0, 0, 1}}},
        {"grouped", {BK_BF16, BK_F32}, {{1, 2, 4}, 150, 170, 15, 7, 2, .causal = true, .dropout = 0.25}},
        {"wide", {BK_BF16}, {{1, 1, 2}, 40, 90, 200, 136}},
        {"long", {BK_BF16}, {{1, 2, 2}, 700, 750, 64}},
        {"too wide to stage", {BK_F32}, {{1, 1, 1}, 20, 35, 1100, 9}},
    };
    for (int i = 0; i < COUNT_OF(kinds); i++)
        for (const DType *dtype = kinds[i].dtypes; *dtype; dtype++)
            for (JobKind kind = JOB_ATTENTION; kind <= JOB_ATTENTION_GRAD; kind++) {
                Job job = attention_job(kind, *dtype, &kinds[i].shape);
                job.modes.tf32 = *dtype == BK_F32 && job.attention.causal;
                job.modes.tune = kinds[i].shape.keys > 500; // so that cuDNN is asked too
                job.modes.deterministic = !job.modes.tune;
                add(job, "%s %s %s", job_record(&job)->name, kinds[i].name, dtype_name(*dtype));
            }
}

static const Layer pools[] = {
    {"overlapping", {2, 3, 24, .extent = {15, 16}, .size = {3, 3}, .stride = {2, 2}, .pad = {1, 1}}},
    {"volume", {3, 2, 32, .extent = {8, 9, 6}, .size = {2, 2, 2}, .stride = {2, 2, 2}}},
    {"dilated", {2, 2, 3, .extent = {20, 23}, .size = {3, 4}, .stride = {3, 5}, .dilation = {2, 2}, .pad = {1, 2}}},
    {"long", {1, 2, 6, .extent = {700}, .size = {300}, .stride = {11}, .more_pad_after = {7}}},
};

static void add_indexing(DType dtype) {
    Job job = job_new(JOB_RESAMPLE);
    job.view_count = 2;
    job.views[0] = dense_view(dtype, 3, INTS(3, 10, 8));
    job.views[1] = dense_view(dtype, 3, INTS(3, 25, 8));
    job.resample = (Resample){.mode = dtype_is_float(dtype) ? RESAMPLE_LINEAR : RESAMPLE_NEAREST, .scale = 0.4};
    add(job, "resample %s", dtype_name(dtype));

    const View few = dense_view(dtype, 3, INTS(4, 9, 6)), many = channels_last_view(dtype, 3, INTS(4, 50, 6));
    static const char *const names[] = {"gather",      "scatter",     "scatter add",
                                        "scatter mul", "scatter max", "scatter min"};
    for (int variant = 0; variant < (dtype == BK_F32 || dtype == BK_I32 ? COUNT_OF(names) : 3); variant++) {
        job = job_new(variant ? JOB_SCATTER : JOB_GATHER);
        job.view_count = 3;
        job.axis = 1;
        job.accumulate = MAX(variant - 1, 0);
        job.views[0] = variant ? many : few;
        job.views[1] = dense_view(BK_I64, 3, many.shape);
        job.views[2] = variant ? few : many;
        add(job, "%s %s", names[variant], dtype_name(dtype));
    }
    for (int k = 5; k <= 300; k += 295) {
        job = job_new(JOB_TOP_K);
        job.view_count = 3;
        job.largest = (k == 5) == dtype_is_float(dtype);
        for (int i = 0; i < 3; i++)
            job.views[i] = dense_view(i == 2 ? BK_I64 : dtype, 2, INTS(3, i ? k : 300));
        add(job, "top %d %s", k, dtype_name(dtype));
        job.views[0] = dense_view(dtype, 2, INTS(3, 20000));
        if (dtype == BK_F32)
            add(job, "top %d of merged runs", k);
    }
}

static void add_sampling(DType dtype, Sampling sampling, int axes, int64_t channels) {
    const JobKind last = sampling.filter == SAMPLE_BINS ? JOB_SAMPLE_DATA_GRAD : JOB_SAMPLE_POINT_GRAD;
    for (JobKind kind = JOB_SAMPLE; kind <= last; kind++)
        add(sampling_job(kind, dtype, sampling, axes, channels), "%s %s with filter %d", job_records[kind].name,
            dtype_name(dtype), sampling.filter);
}

static void add_detection(void) {
    add_sampling(BK_BF16, (Sampling){SAMPLE_LINEAR}, 2, 10);
    add_sampling(BK_F64, (Sampling){SAMPLE_CUBIC, OUTSIDE_REFLECTION, UNITS_EDGES, .orders = {1}}, 2, 3);
    add_sampling(BK_F32, (Sampling){SAMPLE_NEAREST, OUTSIDE_BORDER, UNITS_CENTRES}, 3, 132);
    add_sampling(BK_F32, (Sampling){SAMPLE_BINS}, 2, 16);

    Job job = job_new(JOB_NONZERO);
    job.view_count = 2;
    job.views[0] = dense_view(BK_BOOL, 3, INTS(7, 30, 25));
    job.views[1] = dense_view(BK_I64, 2, INTS(2400, 3)); // fewer than are true
    add(job, "nonzero");
    add(suppression_job(BK_F32, 700, false), "suppress");
    add(suppression_job(BK_F64, 3000, true), "suppress in groups");
}

static void add_ffts(void) {
    static const int64_t shapes[][MAX_RANK] = {{3, 64, 2}, {2, 131, 2}, {2, 6, 14, 2}, {1, 3, 4, 5, 2}};
    static const int ranks[] = {3, 3, 4, 5};
    for (int i = 0; i < 2 * COUNT_OF(shapes); i++) {
        const DType dtype = i % 2 ? BK_F64 : BK_F32;
        Job job = job_new(JOB_FFT);
        job.view_count = 2;
        job.inverse = i % 3 == 0;
        job.views[0] = job.views[1] = dense_view(dtype, ranks[i / 2], shapes[i / 2]);
        add(job, "fft %d %s", i / 2, dtype_name(dtype));
    }
}

int make_cases(const char *filter, Case **cases) {
    FOR_DTYPES (dtype) {
        add_elementwise(dtype);
        if (dtype == dtype_lane(dtype))
            add_instructions(dtype);
        if (dtype == dtype_lane(dtype) || dtype == BK_BF16)
            add_reductions(dtype);
        if (dtype_is_float(dtype))
            add_matmuls(dtype);
        if (dtype % 2)
            add_indexing(dtype);
    }
    add_random_numbers();
    add_gelu();
    add_linear();
    add_first_layers();
    add_tall_depthwise();
    add_attention();
    add_row_maps();
    add_detection();
    add_ffts();
    for (int i = 0; i < COUNT_OF(layers); i++)
        for (JobKind kind = JOB_CONV; kind <= JOB_CONV_WEIGHT_GRAD; kind++)
            add_convolutions(&layers[i], i, kind);
    for (int i = 0; i < COUNT_OF(pools); i++)
        for (JobKind kind = JOB_MAX_POOL; kind <= JOB_MAX_POOL_GRAD; kind++) {
            add_offered(window_job(kind, BK_F32 + i, &pools[i].geometry), BARE, pools[i].name);
            add_offered(window_job(kind, BK_BF16, &pools[i].geometry), i % 2 ? STATISTICS : NORMALISED, pools[i].name);
        }

    int kept = 0;
    for (int i = 0; i < count; i++) {
        if (all[i].job.map_count)
            all[i].job.maps = all[i].maps;
        if (!filter || strstr(all[i].name, filter))
            cases[kept++] = &all[i];
    }
    return kept;
}
