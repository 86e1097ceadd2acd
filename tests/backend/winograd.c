// The CPU's Winograd kernels against the reference: geometry, offers, uneven values, NaN, and the error bound.
#include <math.h>

#include "tests/backend/harness/harness.h"

enum { WHEREVER_POSSIBLE = 2 };

static const JobKind kinds[] = {JOB_CONV, JOB_CONV_DATA_GRAD, JOB_CONV_WEIGHT_GRAD};
static const char *const kind_names[] = {"convolution", "data gradient", "weight gradient"};

// The bounds of docs/winograd.md: for any one element, and for the root mean square.
static double largest_error(DType dtype) { return dtype == BK_F64 ? 2e-13 : dtype == BK_F32 ? 1e-4 : 0x1p-7; }
static double mean_error(DType dtype) { return dtype == BK_F64 ? 2e-14 : 1e-5; }

static Job winograd_job(JobKind kind, DType dtype, const Geometry *geometry) {
    Job job = window_job(kind, dtype, geometry);
    job.modes.winograd = WHEREVER_POSSIBLE;
    job.modes.threads = (int32_t)(random_int(0, 1) ? random_int(1, 3) : random_int(4, 16));
    job.constant_weights = kind != JOB_CONV_WEIGHT_GRAD && random_int(0, 1);
    return job;
}

static bool is_winograd(const Trial *trial) {
    return trial->kernel && strstr(trial->kernel->algorithm, "winograd") == trial->kernel->algorithm;
}

// Counts, by their points, the axes of the tiles in a name such as "winograd F(8x4, 3x3)".
static int lines_met[13];

static void count_lines(const Trial *trial) {
    const char *tiles = strchr(trial->kernel->algorithm, '('), *taps = strchr(tiles, ',') + 1;
    for (; *tiles != ','; tiles += 2, taps += 2)
        lines_met[tiles[1] - '0' + taps[1] - '0' - 1]++;
}

static bool note_failure(const Trial *trial, const Geometry *geometry, bool passed) {
    const Job *job = &trial->job;
    if (is_winograd(trial))
        count_lines(trial);
    if (!passed) {
        TAP_NOTE("%s: kind %d in %s, %d threads, constant %d, batch %" PRId64 ", %" PRId64 " to %" PRId64 " channels",
                 trial_algorithm(trial), job->kind, dtype_name(job->views[0].dtype), job->modes.threads,
                 job->constant_weights, geometry->batch, geometry->inputs, geometry->outputs);
        const int rank = geometry->rank;
        TAP_NOTE("extent %s, size %s, stride %s, dilation %s, padding %s", LIST_TEXT(geometry->extent, rank),
                 LIST_TEXT(geometry->size, rank), LIST_TEXT(geometry->stride, rank),
                 LIST_TEXT(geometry->dilation, rank), LIST_TEXT(geometry->pad, rank));
    }
    return passed;
}

static bool passes(Trial *trial, const Geometry *geometry) {
    trial->tolerance = largest_error(trial->job.views[0].dtype);
    const bool passed = note_failure(trial, geometry, is_winograd(trial) && trial_matches(trial));
    trial_free(trial);
    return passed;
}

// ---- Geometry ----

typedef enum { PLAIN, UNPADDED, DILATED, STRIDED, LARGE_FILTER, MANY_CHANNELS, MANY_TILES, LONG_LINES, STYLES } Style;
static const char *const style_names[] = {"small filters", "no padding",    "dilation",   "strides",
                                          "large filters", "many channels", "many tiles", "room for long tiles"};

static void draw_axis(Geometry *geometry, int axis, Style style) {
    const int rank = geometry->rank;
    int64_t size = random_int(0, 2) || style >= MANY_CHANNELS ? 3 : random_int(axis ? 1 : 2, rank == 3 ? 4 : 6);
    if (style == LARGE_FILTER)
        size = random_int(5, rank == 3 ? 6 : 11);
    const int64_t stride = style == STRIDED ? random_int(axis ? 1 : 2, 3) : 1;
    const int64_t dilation = style == DILATED ? random_int(1, 3) : 1;
    if (style == STRIDED)
        size = random_int(stride + 1, rank == 3 ? 4 : 7);
    const int64_t longest = (rank == 1   ? 70
                             : rank == 2 ? 18
                                         : 7) *
                            (style == MANY_TILES ? 3 : 1) / (style == MANY_CHANNELS ? 2 : 1);
    const int64_t reach = (size - 1) * dilation + 1;
    geometry->size[axis] = size;
    geometry->stride[axis] = stride;
    geometry->dilation[axis] = dilation;
    geometry->pad[axis] = style == UNPADDED ? 0 : random_int(0, 3) ? reach / 2 : random_int(0, reach);
    geometry->more_pad_after[axis] = random_int(0, 4) == 0;
    const int64_t shortest = MAX(1, reach - 2 * geometry->pad[axis]);
    geometry->extent[axis] = random_int(shortest, MAX(shortest, longest));
}

// Whole tiles of 7 or 8 save the most, and the fewer the taps, the more channels it takes to repay their transforms.
static Geometry draw_for_long_lines(void) {
    const int64_t size = PICK(3, 3, 4, 5, 5, 6, 7);
    Geometry geometry = {2, random_int(1, 2), size < 5 ? PICK(32, 40) : PICK(16, 20),
                         size < 5 ? PICK(32, 47) : PICK(16, 30)};
    for (int axis = 0; axis < 2; axis++) {
        geometry.size[axis] = size;
        geometry.pad[axis] = PICK(0, size / 2);
        geometry.extent[axis] = PICK(7, 8, 14, 16, 23) + size - 1 - 2 * geometry.pad[axis];
    }
    return geometry;
}

static Geometry draw_geometry(Style style) {
    if (style == LONG_LINES)
        return draw_for_long_lines();
    for (;;) {
        const int64_t most = style == MANY_CHANNELS ? 200 : style == MANY_TILES ? 20 : 50;
        Geometry geometry = {(int)random_int(1, 3), random_int(1, 3), random_int(1, most), random_int(1, most)};
        if (random_int(0, 3) == 0)
            geometry.inputs = round_up(geometry.inputs, 16), geometry.outputs = round_up(geometry.outputs, 16);
        if (style == LARGE_FILTER)
            *(random_int(0, 1) ? &geometry.inputs : &geometry.outputs) = random_int(1, 4);
        for (int axis = 0; axis < geometry.rank; axis++)
            draw_axis(&geometry, axis, style);
        const Job job = window_job(JOB_CONV, BK_F32, &geometry);
        const int64_t products = shape_product(job.views[2].shape, job.views[2].rank) * geometry.inputs *
                                 shape_product(geometry.size, geometry.rank);
        if (products < (style >= MANY_CHANNELS ? 6000000 : 1500000)) // the reference is slow
            return geometry;
    }
}

// In turn f32, the given type, and bf16, whose tiles may be longer.
static DType type_of_draw(int draw, DType rare) { return draw % 5 == 4 ? rare : draw % 5 % 2 ? BK_BF16 : BK_F32; }

static void check_geometry(int direction, Style style, int count) {
    bool passed = true;
    for (int i = 0; i < count; i++) {
        const Geometry geometry = draw_geometry(style);
        Job job = winograd_job(kinds[direction], style == LONG_LINES ? BK_BF16 : type_of_draw(i, BK_F64), &geometry);
        View *x = &job.views[job.kind == JOB_CONV ? 0 : 1];
        if (job.kind != JOB_CONV_DATA_GRAD && geometry.inputs <= FEW_CHANNELS && random_int(0, 1))
            *x = dense_view(x->dtype, x->rank, x->shape);
        passed &= passes(trial_new(&job), &geometry);
    }
    tap_ok(passed, "%s with %s", kind_names[direction], style_names[style]);
}

// ---- Uneven values ----

// Multiplies a box of pixels of a channels-last input, in one channel or in all (-1), and what lies outside it.
typedef struct {
    int64_t first[MAX_RANK], end[MAX_RANK], channel;
    double inside, outside;
} Patch;

static void apply_patch(Trial *trial, int arg, const Patch *patch) {
    const View *view = &trial->job.views[arg < trial->job.view_count ? arg : 0]; // later Args are those of prologue 0
    const Buffer *buffer = &trial->buffers[arg];
    for (int64_t i = 0; i < buffer->count; i++) {
        if (patch->channel >= 0 && i % view->shape[1] != patch->channel)
            continue;
        bool inside = true;
        int64_t pixel = i / view->shape[1];
        for (int axis = view->rank - 1; axis >= 2; pixel /= view->shape[axis--])
            inside &= pixel % view->shape[axis] >= patch->first[axis] && pixel % view->shape[axis] < patch->end[axis];
        store_float(buffer->values, view->dtype, i,
                    load_float(buffer->values, view->dtype, i) * (inside ? patch->inside : patch->outside));
    }
}

static Patch draw_patch(const View *view, int64_t longest, double inside, double outside) {
    Patch patch = {.channel = -1, .inside = inside, .outside = outside};
    for (int axis = 2; axis < view->rank; axis++) {
        patch.first[axis] = random_int(0, view->shape[axis] - 1);
        patch.end[axis] = patch.first[axis] + random_int(1, longest);
    }
    return patch;
}

typedef enum { HOT_PIXEL, HOT_VALUE, HOLE, ISLAND, QUIET_PART, SOFTER_PART, PATTERNS } Pattern;
static const char *const pattern_names[] = {"a hot pixel", "one hot value", "a hole",
                                            "an island",   "a quiet part",  "a part that is nearly even"};

static Patch draw_pattern(const View *view, Pattern pattern) {
    if (pattern == SOFTER_PART) // around what the guards let pass in bf16
        return draw_patch(view, 20, 1 / (double)PICK(20, 30, 100, 150, 500, 800, 3000), 1);
    if (pattern >= HOLE)
        return draw_patch(view, pattern == ISLAND ? 3 : 20,
                          pattern == HOLE     ? 0
                          : pattern == ISLAND ? 1
                                              : 1e-6,
                          pattern != ISLAND);
    Patch patch = draw_patch(view, 1, pow(10, (double)PICK(4, 6, 9, 30)), 1);
    patch.channel = pattern == HOT_VALUE ? random_int(0, view->shape[1] - 1) : -1;
    return patch;
}

// In a weight gradient the other image is masked where it would meet the patch, as by a loss that ignores it.
static void make_uneven(Trial *trial, Pattern pattern) {
    const Job *job = &trial->job;
    for (const Buffer *buffer = trial->buffers; buffer < trial->buffers + 2; buffer++) // none small by chance
        for (int64_t i = 0; i < buffer->count; i++)
            store_float(buffer->values, buffer->dtype, i, random_real(0.5, 1) * (double)PICK(-1, 1));
    const int arg = job->kind == JOB_CONV_WEIGHT_GRAD ? (int)random_int(0, 1) : 0;
    Patch patch = draw_pattern(&job->views[arg], pattern);
    if (job->kind == JOB_CONV_WEIGHT_GRAD && pattern == ISLAND && random_int(0, 1))
        patch.channel = random_int(0, job->views[arg].shape[1] - 1);
    apply_patch(trial, arg, &patch);
    if (job->kind != JOB_CONV_WEIGHT_GRAD)
        return;
    const Window *window = &job->window;
    for (int axis = 2; axis < job->views[0].rank; axis++) {
        const int64_t stride = window->stride[axis - 2], pad = window->pad_before[axis - 2];
        const int64_t reach = (window->size[axis - 2] - 1) * window->dilation[axis - 2];
        patch.first[axis] = arg ? (patch.first[axis] + pad - reach) / stride : patch.first[axis] * stride - pad;
        patch.end[axis] =
            arg ? (patch.end[axis] - 1 + pad) / stride + 1 : (patch.end[axis] - 1) * stride - pad + reach + 1;
    }
    patch.channel = -1;
    patch.inside = pattern == HOLE || pattern >= QUIET_PART;
    patch.outside = !patch.inside;
    apply_patch(trial, !arg, &patch);
}

// Direct convolution in f64 of the trial's values, or of their magnitudes.
static Trial *run_exactly(const Trial *trial, const Geometry *geometry, bool magnitudes) {
    Job job = window_job(trial->job.kind, BK_F64, geometry);
    job.modes.winograd = 0;
    Trial *exact = trial_new(&job);
    for (int arg = 0; arg < 2; arg++)
        for (int64_t i = 0; i < trial->buffers[arg].count; i++) {
            const double value = load_float(trial->buffers[arg].values, trial->buffers[arg].dtype, i);
            store_float(exact->buffers[arg].values, BK_F64, i, magnitudes ? fabs(value) : value);
        }
    must(trial_run(exact));
    return exact;
}

// The largest error as a share of the magnitudes of that result's own products. One that has only zeros must be 0.
static double local_error(Trial *trial, const Geometry *geometry) {
    const DType dtype = trial->buffers[2].dtype;
    must(trial_run(trial));
    Trial *exact = run_exactly(trial, geometry, false), *scale = run_exactly(trial, geometry, true);
    double error = 0;
    for (int64_t j = 0; j < trial->buffers[2].count; j++) {
        const double difference =
            fabs(load_float(trial->buffers[2].result, dtype, j) - load_float(exact->buffers[2].result, BK_F64, j));
        if (difference != 0)
            error = isnan(difference) ? INFINITY
                                      : fmax(error, difference / load_float(scale->buffers[2].result, BK_F64, j));
    }
    trial_free(exact);
    trial_free(scale);
    return error;
}

static void check_uneven_values(int direction, Pattern pattern, int count) {
    bool passed = true;
    double worst = 0;
    for (int i = 0; i < count; i++) {
        const Geometry geometry = draw_geometry((Style)(i % STYLES));
        const DType dtype = pattern == SOFTER_PART ? BK_BF16 : type_of_draw(i, BK_F64);
        const Job job = winograd_job(kinds[direction], dtype, &geometry);
        Trial *trial = trial_new(&job);
        make_uneven(trial, pattern);
        const double error = local_error(trial, &geometry);
        worst = fmax(worst, error / largest_error(dtype));
        passed &= note_failure(trial, &geometry, is_winograd(trial) && error < largest_error(dtype));
        trial_free(trial);
    }
    tap_ok(passed, "%s keeps errors within their windows, with %s: %.2g of the bound for even values",
           kind_names[direction], pattern_names[pattern], worst);
}

// Only the first line of one image holds values. Taps that reach it from the other image's padding must be 0.
static void check_border_of_weight_gradient(int count) {
    bool passed = true;
    for (int i = 0; i < count; i++) {
        const Geometry geometry = draw_geometry((Style)(i % STYLES));
        const DType dtype = type_of_draw(i, BK_F32);
        const Job job = winograd_job(JOB_CONV_WEIGHT_GRAD, dtype, &geometry);
        Trial *trial = trial_new(&job);
        trial_fill(trial, 0, 0.5, 1);
        trial_fill(trial, 1, 0.5, 1);
        const Patch border = {.end = {0, 0, 1, INT64_MAX, INT64_MAX}, .channel = i % 4 < 2 ? -1 : 0, .inside = 1};
        apply_patch(trial, i % 2, &border);
        passed &= note_failure(trial, &geometry, local_error(trial, &geometry) < largest_error(dtype));
        trial_free(trial);
    }
    tap_ok(passed, "a weight gradient's taps that meet only zeros are 0");
}

// Half of the other image is zeros, as behind a ReLU. So only half of the weights that the value could reach hold it.
static void check_hot_value_in_sparse_gradient(int arg, double size) {
    const Geometry geometry = {2, 2, 64, 64, .extent = {24, 24}, .size = {3, 3}, .pad = {1, 1}};
    Job job = winograd_job(JOB_CONV_WEIGHT_GRAD, BK_F32, &geometry);
    job.modes.threads = 2;
    Trial *trial = trial_new(&job);
    const Buffer *other = &trial->buffers[!arg];
    for (int64_t i = 0; i < other->count; i++)
        store_float(other->values, BK_F32, i, random_real(0.5, 1) * (double)PICK(-1, 0, 0, 1));
    store_float(trial->buffers[arg].values, BK_F32, (9 * 24 + 8) * INT64_C(64) + 5, size);
    const double error = local_error(trial, &geometry);
    tap_ok(is_winograd(trial) && error < mean_error(BK_F32), "%g in %s of a sparse weight gradient: error %.1e", size,
           arg ? "x" : "dy", error);
    trial_free(trial);
}

// ---- Offers ----

typedef enum { CLIPPED, SLOPED, GENERAL, FORMS } Form;

// relu(x * scale + bias + residual), prelu(x + bias), or x * other + bias, which is not simple.
static Map make_offer(const View *view, Form form, bool is_epilogue) {
    Map map = test_offer(view);
    const DType dtype = view->dtype;
    const int x = test_input(&map, OPERAND_MEMORY, dtype, NULL), other = test_input(&map, OPERAND_MEMORY, dtype, NULL);
    const int bias = test_input(&map, OPERAND_MEMORY, dtype, INTS(0, 1));
    const int factor = test_input(&map, OPERAND_MEMORY, dtype, INTS(0, 1));
    int value = form == SLOPED ? x : test_code(&map, CODE_MUL, x, form == CLIPPED ? factor : other, 0);
    value = test_code(&map, CODE_ADD, value, bias, 0);
    if (form == CLIPPED)
        value = test_code(&map, CODE_RELU, is_epilogue ? test_code(&map, CODE_ADD, value, other, 0) : value, 0, 0);
    if (form == SLOPED)
        value = test_code(&map, CODE_SELECT, test_code(&map, CODE_LT, value, test_constant(&map, dtype, 0), 0),
                          test_code(&map, CODE_MUL, value, factor, 0), value);
    test_output(&map, value, dtype, REDUCE_NONE, NULL);
    if (is_epilogue && random_int(0, 1)) {
        test_output(&map, value, dtype, REDUCE_MEAN, INTS(0, 1));
        test_output(&map, value, dtype, REDUCE_VARIANCE, INTS(0, 1));
    }
    return map;
}

static void check_offers(int direction, int count) {
    bool passed = true;
    for (int i = 0; i < count; i++) {
        const Geometry geometry = draw_geometry((Style)(i % STYLES));
        Job job = winograd_job(kinds[direction], i % 5 == 4 ? BK_F64 : BK_F32, &geometry);
        Map maps[3];
        const Map **offers[] = {&job.prologues[0], &job.prologues[1], &job.epilogue};
        for (int view = 0; view < 3; view++) {
            maps[view] = make_offer(&job.views[view], (Form)random_int(0, FORMS - 1), view == 2);
            if (random_int(0, 2) && view != (job.kind == JOB_CONV_WEIGHT_GRAD ? 2 : 1))
                *offers[view] = &maps[view];
        }
        passed &= passes(trial_new(&job), &geometry);
    }
    tap_ok(passed, "%s with prologues and epilogues", kind_names[direction]);
}

// An offer's residual and statistics must meet each result once, whether its tile is transformed or direct.
static void check_offers_with_holes(int direction, int count) {
    bool passed = true;
    for (int i = 0; i < count; i++) {
        const Geometry geometry = draw_geometry((Style)(i % STYLES));
        Job job = winograd_job(kinds[direction], type_of_draw(i, BK_F32), &geometry);
        const Map epilogue = make_offer(&job.views[2], (Form)(i % FORMS), true);
        Map prologue = test_offer(&job.views[0]);
        const DType dtype = job.views[0].dtype;
        const int x = test_input(&prologue, OPERAND_MEMORY, dtype, NULL);
        test_output(&prologue, test_code(&prologue, CODE_RELU, x, 0, 0), dtype, REDUCE_NONE, NULL);
        job.prologues[0] = i % 2 ? &prologue : NULL;
        job.epilogue = job.kind != JOB_CONV_WEIGHT_GRAD ? &epilogue : NULL;
        Trial *trial = trial_new(&job);
        Patch patch = draw_pattern(&job.views[0], job.epilogue ? HOLE : ISLAND);
        patch.channel = job.epilogue ? -1 : random_int(0, job.views[0].shape[1] - 1);
        apply_patch(trial, job.prologues[0] ? job_offer_args(&job, 0) : 0, &patch);
        passed &= passes(trial, &geometry);
    }
    tap_ok(passed, "%s with offers and holes", kind_names[direction]);
}

// ---- Values ----

static void check_spoilt_inputs(int direction, int count) {
    static const double spoilers[] = {NAN, INFINITY, -INFINITY};
    bool passed = true;
    for (int i = 0; i < count; i++) {
        const Geometry geometry = draw_geometry((Style)(i % MANY_CHANNELS));
        Job job = winograd_job(kinds[direction], type_of_draw(i, BK_F32), &geometry);
        const Map activation = make_offer(&job.views[2], CLIPPED, true); // which would turn -infinity into 0
        job.epilogue = i % 2 && job.kind != JOB_CONV_WEIGHT_GRAD ? &activation : NULL;
        Trial *trial = trial_new(&job);
        const Buffer *buffer = &trial->buffers[job.kind == JOB_CONV_WEIGHT_GRAD];
        store_float(buffer->values, buffer->dtype, random_int(0, buffer->count - 1), spoilers[i % 3]);
        passed &= passes(trial, &geometry);
    }
    tap_ok(passed, "%s neither spreads nor hides NaN and infinity", kind_names[direction]);
}

static void check_one_spoilt_pixel(double spoiler) {
    const Geometry geometry = {2, 1, 64, 64, .extent = {16, 16}, .size = {3, 3}, .pad = {1, 1}};
    const Job job = winograd_job(JOB_CONV, BK_F32, &geometry);
    Trial *trial = trial_new(&job);
    trial_fill(trial, 0, 1, 1);
    trial_fill(trial, 1, 1, 1);
    store_float(trial->buffers[0].values, BK_F32, (7 * 16 + 8) * INT64_C(64), spoiler);
    must(trial_run(trial));
    int spoilt = 0, finite = 0;
    for (int64_t i = 0; i < trial->buffers[2].count; i++) {
        const double value = load_float(trial->buffers[2].result, BK_F32, i);
        spoilt += isnan(spoiler) ? isnan(value) != 0 : value == spoiler;
        finite += isfinite(value) != 0;
    }
    tap_ok(is_winograd(trial) && spoilt == 9 * 64 && finite == (256 - 9) * 64, "one %g reaches nine pixels", spoiler);
    trial_free(trial);
}

// Compared with direct convolution in f64, on the same values.
static void check_mean_error(int direction, DType dtype, const Geometry *geometry) {
    Job job = winograd_job(kinds[direction], dtype, geometry);
    job.modes.threads = 1;
    Trial *trial = trial_new(&job), *exact = run_exactly(trial, geometry, false);
    must(trial_run(trial));
    double difference = 0, size = 0;
    for (int64_t i = 0; i < trial->buffers[2].count; i++) {
        const double wanted = load_float(exact->buffers[2].result, BK_F64, i);
        difference += pow(load_float(trial->buffers[2].result, dtype, i) - wanted, 2);
        size += wanted * wanted;
    }
    const double error = sqrt(difference / size);
    tap_ok(is_winograd(trial) && !is_winograd(exact) && error < mean_error(dtype),
           "%s in %s, %" PRId64 " to %" PRId64 " channels, %s: error %.1e", kind_names[direction], dtype_name(dtype),
           geometry->inputs, geometry->outputs, trial->kernel->algorithm, error);
    trial_free(trial);
    trial_free(exact);
}

// Beside the error of the exact result, once that is rounded to bf16.
static void check_error_in_bf16(int direction, const Geometry *geometry) {
    Job job = winograd_job(kinds[direction], BK_BF16, geometry);
    job.modes.threads = 1;
    Trial *trial = trial_new(&job), *exact = run_exactly(trial, geometry, false);
    must(trial_run(trial));
    double difference = 0, rounding = 0;
    for (int64_t i = 0; i < trial->buffers[2].count; i++) {
        const double wanted = load_float(exact->buffers[2].result, BK_F64, i);
        difference += pow(load_float(trial->buffers[2].result, BK_BF16, i) - wanted, 2);
        rounding += pow(bf16_to_float(float_to_bf16((float)wanted)) - wanted, 2);
    }
    const double ratio = sqrt(difference / rounding);
    tap_ok(is_winograd(trial) && ratio < 1.01,
           "%s in bf16, %" PRId64 " to %" PRId64 " channels, %s: %.4f times the rounding", kind_names[direction],
           geometry->inputs, geometry->outputs, trial->kernel->algorithm, ratio);
    trial_free(trial);
    trial_free(exact);
}

// The epilogue takes away all but the last bits of the sums, and only then rounds to bf16.
static void check_cast_after_f32(void) {
    const Geometry geometry = {2, 4, 32, 32, .extent = {20, 20}, .size = {5, 5}};
    Job job = winograd_job(JOB_CONV, BK_F32, &geometry);
    job.modes.threads = 1;
    Map epilogue = test_offer(&job.views[2]);
    const int sums = test_input(&epilogue, OPERAND_MEMORY, BK_F32, NULL);
    const int known = test_input(&epilogue, OPERAND_MEMORY, BK_F32, NULL);
    test_output(&epilogue, test_code(&epilogue, CODE_SUB, sums, known, 0), BK_BF16, REDUCE_NONE, NULL);
    job.views[2].dtype = BK_BF16;
    job.epilogue = &epilogue;
    Trial *trial = trial_new(&job), *exact = run_exactly(trial, &geometry, false);
    const int64_t count = exact->buffers[2].count;
    for (int64_t i = 0; i < count; i++)
        store_float(trial->buffers[job_offer_args(&job, 2) + 1].values, BK_F32, i,
                    load_float(exact->buffers[2].result, BK_F64, i));
    must(trial_run(trial));
    double left = 0, size = 0;
    for (int64_t i = 0; i < count; i++) {
        left += pow(load_float(trial->buffers[2].result, BK_BF16, i), 2);
        size += pow(load_float(exact->buffers[2].result, BK_F64, i), 2);
    }
    tap_ok(is_winograd(trial) && sqrt(left / size) < mean_error(BK_F32), "a cast to bf16 leaves f32's error: %.1e",
           sqrt(left / size));
    trial_free(trial);
    trial_free(exact);
}

static void check_modes(void) {
    const Geometry geometry = {2, 2, 64, 64, .extent = {24, 24}, .size = {3, 3}, .pad = {1, 1}};
    for (int direction = 0; direction < COUNT_OF(kinds); direction++)
        for (uint8_t allowed = 0; allowed < 2; allowed++) {
            Job job = window_job(kinds[direction], BK_F32, &geometry);
            job.modes.winograd = allowed;
            Trial *trial = trial_new(&job);
            tap_ok(is_winograd(trial) == allowed, "%s with Winograd %s", kind_names[direction], allowed ? "on" : "off");
            trial_free(trial);
        }
}

int main(int count, char **arguments) {
    static const Geometry layers[] = {
        {2, 2, 64, 64, .extent = {48, 48}, .size = {3, 3}, .pad = {1, 1}},
        {2, 1, 512, 64, .extent = {48, 48}, .size = {3, 3}, .pad = {1, 1}},
        {2, 32, 20, 50, .extent = {12, 12}, .size = {5, 5}},
        {2, 4, 256, 64, .extent = {24, 24}, .size = {5, 5}, .pad = {2, 2}},
        {3, 1, 32, 64, .extent = {16, 16, 24}, .size = {3, 3, 3}, .pad = {1, 1, 1}},
    };
    require_backend("cpu");
    const int draws = count > 1 ? (int)strtol(arguments[1], NULL, 10) : 20;
    for (int direction = 0; direction < COUNT_OF(kinds); direction++) {
        for (Style style = 0; style < STYLES; style++)
            check_geometry(direction, style, draws);
        check_offers(direction, 2 * draws);
        check_offers_with_holes(direction, 2 * draws);
        for (Pattern pattern = 0; pattern < PATTERNS; pattern++)
            check_uneven_values(direction, pattern, 2 * draws);
        check_spoilt_inputs(direction, draws);
        for (int i = 0; i < COUNT_OF(layers); i++) {
            check_mean_error(direction, BK_F32, &layers[i]);
            check_error_in_bf16(direction, &layers[i]);
        }
        check_mean_error(direction, BK_F64, &layers[0]);
    }
    check_one_spoilt_pixel(NAN);
    check_one_spoilt_pixel(INFINITY);
    for (int arg = 0; arg < 2; arg++) {
        check_hot_value_in_sparse_gradient(arg, 65504);
        check_hot_value_in_sparse_gradient(arg, 1e20);
    }
    check_border_of_weight_gradient(4 * draws);
    check_cast_after_f32();
    check_modes();
    tap_ok(lines_met[9] && lines_met[10] && lines_met[11] && lines_met[12],
           "tiles of 9 to 12 points were met: %d, %d, %d and %d times", lines_met[9], lines_met[10], lines_met[11],
           lines_met[12]);
    return tap_done();
}
