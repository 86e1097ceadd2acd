// Times the kernels that are bound by memory: maps, depthwise convolution and pooling. Data stays in cache as far as
// it fits. The rate counts each operand's bytes once.
//
//     streams [WORD...]     only the cases whose names hold one of the words
#include "tests/backend/harness/harness.h"

static char **words;

static void report(const Job *job, const char *format, ...) PRINTF_LIKE(2);
static void report(const Job *job, const char *format, ...) {
    char name[100];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    bool is_wanted = !*words;
    for (char **word = words; *word; word++)
        is_wanted |= strstr(name, *word) != NULL;
    if (!is_wanted)
        return;
    Trial *trial = trial_new(job);
    if (strstr(name, "softmax")) // in place, as plans run it
        trial->buffers[trial->arg_count - 1].same_as = 0;
    double bytes = 0;
    for (const Buffer *buffer = trial->buffers; buffer < trial->buffers + trial->arg_count; buffer++)
        bytes += buffer->dtype && buffer->same_as < 0 ? (double)buffer->count * dtype_size(buffer->dtype) : 0;
    const double seconds = trial_seconds(trial, 0.02);
    printf("%-58s %9.2f us %7.1f GB/s\n", name, 1e6 * seconds, 1e-9 * bytes / seconds);
    trial_free(trial);
}

typedef enum { COPY, STATISTICS, NORMALISE, GRADIENT_SUMS, NORM_GRADIENT, SILU, ROW_SUMS, FORMULA_COUNT } Formula;
static const char *const formula_names[] = {"copy",          "statistics", "normalise", "gradient sums",
                                            "norm gradient", "silu",       "row sums"};

static int add_real(Map *map, DType dtype, const int64_t *strides) {
    const int load = test_input(map, OPERAND_MEMORY, dtype, strides);
    map->code[load].lane = BK_F32;
    return load;
}

// Over (rows, channels). Input 0 is x, or in the gradients that of the result.
static Map make_map(Map map, Formula formula, DType dtype, bool is_epilogue) {
    const int first = add_real(&map, dtype, NULL);
    const bool is_gradient = formula == GRADIENT_SUMS || formula == NORM_GRADIENT;
    const int x = is_gradient ? add_real(&map, dtype, NULL) : first;
    int result = first, centred = 0, masked = 0, terms[5];
    if (formula == NORMALISE || is_gradient) {
        for (int i = 0; i < COUNT_OF(terms); i++)
            terms[i] = test_input(&map, OPERAND_MEMORY, BK_F32, INTS(0, 1));
        const int zero = test_constant(&map, BK_F32, 0), six = test_constant(&map, BK_F32, 6);
        centred = test_code(&map, CODE_SUB, x, terms[0], 0);
        const int affine = test_code(&map, CODE_ADD, test_code(&map, CODE_MUL, centred, terms[1], 0), terms[2], 0);
        result = test_code(&map, CODE_CLIP, affine, zero, six);
        const int low = test_code(&map, CODE_LE, result, zero, 0), high = test_code(&map, CODE_LE, six, result, 0);
        masked = test_code(&map, CODE_SELECT, test_code(&map, CODE_OR, low, high, 0), zero, first);
    }
    if (formula == NORM_GRADIENT) {
        const int pull = test_code(&map, CODE_ADD, test_code(&map, CODE_MUL, centred, terms[3], 0), terms[4], 0);
        result = test_code(&map, CODE_MUL, test_code(&map, CODE_SUB, first, pull, 0), terms[1], 0);
    } else if (formula == SILU) {
        result = test_code(&map, CODE_MUL, x, test_code(&map, CODE_SIGMOID, x, 0, 0), 0);
    }
    const bool reduces = formula == STATISTICS || formula == GRADIENT_SUMS || formula == ROW_SUMS;
    if (!reduces || is_epilogue)
        test_output(&map, formula == GRADIENT_SUMS ? masked : result, dtype, REDUCE_NONE, NULL);
    if (formula == STATISTICS) {
        test_output(&map, x, BK_F32, REDUCE_MEAN, INTS(0, 1));
        test_output(&map, x, BK_F32, REDUCE_VARIANCE, INTS(0, 1));
    } else if (formula == GRADIENT_SUMS) {
        test_output(&map, masked, BK_F32, REDUCE_SUM, INTS(0, 1));
        test_output(&map, test_code(&map, CODE_MUL, masked, centred, 0), BK_F32, REDUCE_SUM, INTS(0, 1));
    } else if (formula == ROW_SUMS) {
        test_output(&map, x, BK_F32, REDUCE_SUM, INTS(1, 0));
    }
    return map;
}

static void time_maps(DType dtype) {
    static const int64_t shapes[][2] = {{2, 10},    {160, 128}, {1024, 64},   {8192, 3},
                                        {3200, 20}, {392, 960}, {25088, 144}, {100352, 96}};
    for (Formula formula = COPY; formula < FORMULA_COUNT; formula++)
        for (int i = 0; i < COUNT_OF(shapes); i++) {
            const Map map = make_map(test_map(2, shapes[i]), formula, dtype, false);
            const Job job = map_job(&map, 1);
            report(&job, "map %s %s %s", formula_names[formula], dtype_name(dtype), SHAPE_TEXT(&map));
        }
}

typedef enum { MAXIMA, EXP_SUMS, SOFTMAX, MOMENTS, LAYER_NORM, GELU, ROW_FORMULA_COUNT } RowFormula;
static const char *const row_formula_names[] = {"maxima", "exp sums", "softmax", "moments", "layer norm", "gelu"};

static Map make_row_map(Map map, RowFormula formula, DType dtype) {
    const int x = add_real(&map, dtype, NULL);
    const int centre = add_real(&map, BK_F32, INTS(1, 0)), spread = add_real(&map, BK_F32, INTS(1, 0));
    const int weight = add_real(&map, BK_F32, INTS(0, 1)), bias = add_real(&map, BK_F32, INTS(0, 1));
    const int centred = test_code(&map, CODE_SUB, x, centre, 0), grown = test_code(&map, CODE_EXP, centred, 0, 0);
    if (formula == MAXIMA || formula == EXP_SUMS) {
        test_output(&map, formula == MAXIMA ? x : grown, BK_F32, formula == MAXIMA ? REDUCE_MAX : REDUCE_SUM,
                    INTS(1, 0));
    } else if (formula == MOMENTS) {
        test_output(&map, x, BK_F32, REDUCE_MEAN, INTS(1, 0));
        test_output(&map, x, BK_F32, REDUCE_VARIANCE, INTS(1, 0));
    } else if (formula == SOFTMAX) {
        test_output(&map, test_code(&map, CODE_DIV, grown, spread, 0), dtype, REDUCE_NONE, NULL);
    } else if (formula == LAYER_NORM) {
        const int scaled = test_code(&map, CODE_MUL, centred, test_code(&map, CODE_RSQRT, spread, 0, 0), 0);
        const int weighted = test_code(&map, CODE_MUL, scaled, weight, 0);
        test_output(&map, test_code(&map, CODE_ADD, weighted, bias, 0), dtype, REDUCE_NONE, NULL);
    } else {
        const int half = test_code(&map, CODE_MUL, test_constant(&map, BK_F32, 0.5), x, 0);
        const int scaled = test_code(&map, CODE_MUL, x, test_constant(&map, BK_F32, 0.70710678), 0);
        const int erf = test_code(&map, CODE_ERF, scaled, 0, 0);
        const int twice = test_code(&map, CODE_ADD, test_constant(&map, BK_F32, 1), erf, 0);
        test_output(&map, test_code(&map, CODE_MUL, half, twice, 0), dtype, REDUCE_NONE, NULL);
    }
    return map;
}

// The maps of a transformer.
static void time_rows(DType dtype) {
    static const int64_t shapes[][2] = {{2352, 49}, {1182, 197}, {1568, 96}, {197, 384}};
    for (RowFormula formula = 0; formula < ROW_FORMULA_COUNT; formula++)
        for (int i = 0; i < COUNT_OF(shapes); i++) {
            const Map map = make_row_map(test_map(2, shapes[i]), formula, dtype);
            const Job job = map_job(&map, 1);
            report(&job, "rows %s %s %s", row_formula_names[formula], dtype_name(dtype), SHAPE_TEXT(&map));
        }
}

static void time_copy(const char *name, DType dtype, int rank, const int64_t *shape, const int64_t *strides) {
    Map map = test_map(rank, shape);
    test_output(&map, test_input(&map, OPERAND_MEMORY, dtype, strides), dtype, REDUCE_NONE, NULL);
    const Job job = map_job(&map, 1);
    report(&job, "layout %s %s %s", name, dtype_name(dtype), SHAPE_TEXT(&map));
}

static void time_layouts(DType dtype) {
    static const int64_t shapes[][3] = {{8, 3, 50176}, {8, 64, 3136}, {128, 50, 16}, {512, 512, 9}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        const int64_t n = shapes[i][0], c = shapes[i][1], s = shapes[i][2];
        time_copy("to channels-last", dtype, 3, INTS(n, s, c), INTS(c * s, 1, s));
        time_copy("from channels-last", dtype, 3, INTS(n, c, s), INTS(c * s, 1, c));
    }
    time_copy("pixel shuffle", dtype, 5, INTS(192, 2, 48, 2, 64), INTS(12288, 2, 256, 1, 4));
    time_copy("pixel unshuffle", dtype, 5, INTS(192, 48, 64, 2, 2), INTS(12288, 128, 1, 6144, 64));
    time_copy("heads", dtype, 3, INTS(197, 6, 32), INTS(32, 6304, 1));
    time_copy("fill", dtype, 1, INTS(100000), INTS(0));
}

// Bare, then with the offers of a network with batch norm.
static void time_window(JobKind kind, const char *name, const Geometry *g) {
    Job job = window_job(kind, BK_F32, g);
    job.constant_weights = g->batch == 1;
    const View *image = &job.views[kind == JOB_CONV || kind == JOB_MAX_POOL ? 0 : kind == JOB_CONV_WEIGHT_GRAD ? 1 : 2];
    const ListText shape = list_text(image->shape, image->rank);
    report(&job, "%s bare %s k%d s%d", name, shape.chars, (int)g->size[0], (int)g->stride[0]);
    const bool is_gradient = kind == JOB_CONV_DATA_GRAD || kind == JOB_MAX_POOL_GRAD;
    const Map normalise = make_map(test_offer(image), NORMALISE, BK_F32, false);
    const Formula last = is_gradient ? GRADIENT_SUMS : g->batch == 1 ? NORMALISE : STATISTICS;
    const Map epilogue = make_map(test_offer(&job.views[2]), last, BK_F32, true);
    if (!is_gradient && g->batch > 1)
        job.prologues[kind == JOB_CONV_WEIGHT_GRAD] = &normalise;
    const Map gradient = make_map(test_offer(&job.views[0]), NORM_GRADIENT, BK_F32, false);
    if (kind == JOB_CONV_DATA_GRAD || kind == JOB_CONV_WEIGHT_GRAD)
        job.prologues[0] = &gradient;
    if (kind != JOB_CONV_WEIGHT_GRAD && kind != JOB_MAX_POOL)
        job.epilogue = &epilogue;
    report(&job, "%s fused %s k%d s%d", name, shape.chars, (int)g->size[0], (int)g->stride[0]);
}

static Geometry square(const int64_t *layer) {
    const int64_t channels = layer[1], extent = layer[2], size = layer[3], stride = layer[4], pad = (size - 1) / 2;
    return (Geometry){
        2, layer[0], channels, channels, channels, {extent, extent}, {size, size}, {stride, stride}, .pad = {pad, pad}};
}

static void time_windows(void) {
    // The batch, channels, extent, window and stride.
    static const int64_t layers[][5] = {{1, 32, 112, 3, 1}, {1, 96, 112, 3, 2}, {1, 144, 56, 3, 1}, {1, 192, 28, 3, 1},
                                        {1, 384, 14, 3, 1}, {1, 960, 7, 3, 1},  {1, 240, 28, 5, 1}, {1, 96, 56, 7, 1},
                                        {8, 96, 112, 3, 2}, {8, 144, 56, 3, 1}, {8, 384, 14, 3, 1}, {8, 960, 7, 3, 1}};
    for (int i = 0; i < COUNT_OF(layers); i++) {
        const Geometry geometry = square(layers[i]);
        time_window(JOB_CONV, "depthwise forward", &geometry);
        if (geometry.batch > 1) {
            time_window(JOB_CONV_DATA_GRAD, "depthwise data", &geometry);
            time_window(JOB_CONV_WEIGHT_GRAD, "depthwise weight", &geometry);
        }
    }
    static const int64_t pools[][5] = {{1, 64, 112, 3, 2}, {8, 64, 112, 3, 2}, {128, 20, 24, 2, 2}, {128, 50, 8, 2, 2}};
    for (int i = 0; i < COUNT_OF(pools); i++) {
        const Geometry geometry = square(pools[i]);
        time_window(JOB_MAX_POOL, "pool forward", &geometry);
        time_window(JOB_MAX_POOL_GRAD, "pool gradient", &geometry);
    }
}

int main(int count, char **arguments) {
    (void)count;
    words = arguments + 1;
    static const DType types[] = {BK_F32, BK_BF16, BK_U8};
    for (int i = 0; i < COUNT_OF(types); i++) {
        time_maps(types[i]);
        time_rows(types[i]);
        time_layouts(types[i]);
    }
    time_windows();
    return 0;
}
