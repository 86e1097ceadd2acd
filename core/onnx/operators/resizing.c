// Resize and Upsample, one axis after the other.
#include "core/onnx/operators/operator.h"

enum { NEAREST, LINEAR, CUBIC };
enum { HALF_PIXEL, HALF_PIXEL_SYMMETRIC, PYTORCH_HALF_PIXEL, ALIGN_CORNERS, ASYMMETRIC, TF_HALF_PIXEL, CROP };
enum { ROUND_PREFER_FLOOR, ROUND_PREFER_CEIL, FLOOR, CEIL };
enum { STRETCH, NOT_LARGER, NOT_SMALLER };

typedef struct {
    int axis, coordinates;
    int64_t extent, length;
    double scale, exact_length; // the length before it was rounded
    double from, to;            // the part of the input that CROP takes
} Stretch;

// Element i of the result lies at i * step + shift in the input.
typedef struct {
    double step, shift;
} Line;

static Line line_of(const Stretch *stretch) {
    const double step = 1 / stretch->scale, last = (double)(stretch->extent - 1), length = stretch->exact_length;
    switch (stretch->coordinates) {
    case HALF_PIXEL_SYMMETRIC:
        return (Line){step, 0.5 * step - 0.5 + (double)stretch->extent / 2 * (1 - (double)stretch->length / length)};
    case PYTORCH_HALF_PIXEL:
        return (Line){step, stretch->length > 1 ? 0.5 * step - 0.5 : 0};
    case ALIGN_CORNERS:
        return (Line){stretch->length > 1 ? last / (double)(stretch->length - 1) : 0};
    case ASYMMETRIC:
        return (Line){step};
    case TF_HALF_PIXEL:
        return (Line){step, 0.5 * step};
    case CROP:
        if (stretch->length == 1)
            return (Line){0, 0.5 * (stretch->from + stretch->to) * last};
        return (Line){(stretch->to - stretch->from) * last / (length - 1), stretch->from * last};
    default:
        return (Line){step, 0.5 * step - 0.5};
    }
}

// In single precision, which decides the ties as ONNX Runtime does.
static float narrow_position(const Stretch *stretch, Line line, int64_t i) {
    const float at = (float)i, scale = (float)stretch->scale;
    if (stretch->coordinates == ASYMMETRIC)
        return at / scale;
    if (stretch->coordinates == TF_HALF_PIXEL)
        return (at + 0.5F) / scale;
    if (stretch->coordinates == HALF_PIXEL || (stretch->coordinates == PYTORCH_HALF_PIXEL && stretch->length > 1))
        return (at + 0.5F) / scale - 0.5F;
    return (float)((double)i * line.step + line.shift);
}

static Tensor *pick_nearest(Task *task, Tensor *x, const Stretch *stretch, Line line) {
    const bool old = task->opset < 11;
    const int64_t rounding = !old ? int_option(task, "nearest_mode") : stretch->scale < 1 ? CEIL : FLOOR;
    const int64_t factor = MAX(stretch->length / stretch->extent, 1);
    int64_t *sources = scope_allocate(task->scope, (size_t)stretch->length, sizeof *sources);
    bool repeats = stretch->length == factor * stretch->extent;
    for (int64_t i = 0; sources && i < stretch->length; i++) {
        const double at = narrow_position(stretch, line, i);
        const double choices[] = {ceil(at - 0.5), floor(at + 0.5), floor(at), ceil(at)};
        sources[i] = MIN(MAX(float_to_int(choices[rounding]), 0), stretch->extent - 1);
        repeats &= sources[i] == i / factor;
    }
    if (repeats && factor == 1)
        return x;
    if (repeats)
        return resample_axis(task->scope, x, stretch->axis, stretch->length,
                             (Resample){RESAMPLE_NEAREST_EXACT, .scale = 1 / (double)factor});
    return CALL(task, "index_select", ATTRS(int_attr("dim", stretch->axis)), x,
                task_vector(task, BK_I64, stretch->length, sources));
}

static Tensor *interpolate_axis(Task *task, Tensor *x, const Stretch *stretch, Line line) {
    const double width = int_option(task, "antialias") ? fmax(1 / stretch->scale, 1) : 1;
    const bool cubic = int_option(task, "mode") == CUBIC;
    if (line.step == 1 && line.shift == 0 && stretch->length == stretch->extent)
        return x;
    return resample_axis(task->scope, x, stretch->axis, stretch->length,
                         (Resample){cubic ? RESAMPLE_CUBIC : RESAMPLE_LINEAR, .scale = line.step, .shift = line.shift,
                                    .cubic_a = float_option(task, "cubic_coeff_a"), .widening = width,
                                    .drops_outside = (width > 1 || cubic) && int_option(task, "exclude_outside")});
}

static Tensor *extrapolate(Task *task, Tensor *y, const Stretch *stretch) {
    Scope *scope = task->scope;
    const Line line = line_of(stretch);
    return formula_with(
        scope, "y, i, step, shift, last, value: at = f32(f64(i * step + shift)); f32(at < 0 || at > last) ? value : y",
        TENSORS(y, positions_along(scope, task->device, y->rank, stretch->axis, stretch->length),
                number(scope, line.step), number(scope, line.shift), number(scope, (double)(stretch->extent - 1)),
                number(scope, float_option(task, "extrapolation_value"))),
        OPTIONS(.compute = y->dtype));
}

static void keep_aspect_ratio(Stretch *stretches, int count, bool not_larger) {
    double scale = stretches[0].scale;
    for (int i = 1; i < count; i++)
        scale = not_larger ? fmin(scale, stretches[i].scale) : fmax(scale, stretches[i].scale);
    for (int i = 0; i < count; i++) {
        stretches[i].scale = scale;
        stretches[i].exact_length = scale * (double)stretches[i].extent;
        stretches[i].length = float_to_int(stretches[i].exact_length + 0.5);
    }
}

// Gives their number.
static int read_stretches(Task *task, const Tensor *x, Stretch stretches[MAX_RANK]) {
    const bool old = task->opset < 11;
    const int coordinates = old ? ASYMMETRIC : (int)int_option(task, "coordinate_transformation_mode");
    const Floats scales = floats_input(task, old ? 1 : 2, "scales");
    const Floats region = coordinates == CROP ? floats_input(task, 1, NULL) : (Floats){0};
    const Ints sizes = ints_input(task, 3, NULL);
    int axes[MAX_RANK];
    const int count = list_axes(task, ints_option(task, "axes"), x->rank, axes);
    if (!REQUIRE(task->scope,
                 (sizes.count ? sizes.count : scales.count) == count && (!region.count || region.count == 2 * count),
                 BK_ERROR_SHAPE, "it needs a scale or a size for each of %d axes", count))
        return 0;
    for (int i = 0; i < count; i++) {
        Stretch *stretch = &stretches[i];
        const double extent = (double)x->shape[axes[i]];
        *stretch = (Stretch){axes[i], coordinates, x->shape[axes[i]], .to = region.count ? region.items[count + i] : 1,
                             .from = region.count ? region.items[i] : 0};
        stretch->length = sizes.count ? sizes.items[i] : float_to_int((float)(extent * scales.items[i]));
        stretch->scale = sizes.count ? (double)stretch->length / extent : scales.items[i];
        stretch->exact_length = sizes.count ? (double)stretch->length : extent * stretch->scale;
    }
    if (count && sizes.count && int_option(task, "keep_aspect_ratio_policy") != STRETCH)
        keep_aspect_ratio(stretches, count, int_option(task, "keep_aspect_ratio_policy") == NOT_LARGER);
    return count;
}

static Tensor *resize_axis(Task *task, Tensor *x, const Stretch *stretch) {
    // TF_HALF_PIXEL would move the elements of an axis that is not resized by half a place.
    if (stretch->length == stretch->extent &&
        (!stretch->extent || (stretch->coordinates == TF_HALF_PIXEL && stretch->scale == 1)))
        return x;
    const Line line = line_of(stretch);
    if (!REQUIRE(task->scope,
                 stretch->extent > 0 && stretch->length > 0 && MAX(stretch->extent, stretch->length) <= INT32_MAX &&
                     fabs(line.step) < 0x1p31 && fabs(line.shift) < 0x1p31,
                 BK_ERROR_SHAPE, "cannot resize axis %d of input %s to %" PRId64 " elements", stretch->axis,
                 SHAPE_TEXT(x), stretch->length))
        return failed_tensor();
    return int_option(task, "mode") == NEAREST ? pick_nearest(task, x, stretch, line)
                                               : interpolate_axis(task, x, stretch, line);
}

static void run_resize(Task *task) {
    Tensor *x = task_input(task, 0);
    const bool widens = !dtype_is_float(x->dtype) && int_option(task, "mode") != NEAREST;
    Tensor *y = widens ? task_cast(task, x, BK_F64) : x;
    Stretch stretches[MAX_RANK] = {0};
    const int count = read_stretches(task, x, stretches);
    Spec result = spec_of(y);
    for (int i = 0; i < count; i++)
        result.shape[stretches[i].axis] = MAX(stretches[i].length, 0);
    if (!check_shape(task->scope, result.dtype, result.rank, result.shape)) // before one axis takes all memory
        return;
    // The largest pass then runs along the outermost axis, where rows are longest.
    const bool grows = count && stretches[count - 1].length > stretches[count - 1].extent;
    for (int i = 0; i < count; i++)
        y = resize_axis(task, y, &stretches[grows ? count - 1 - i : i]);
    for (int i = 0; i < count && stretches[i].coordinates == CROP && !task->scope->error; i++)
        y = extrapolate(task, y, &stretches[i]);
    task->out[0] = task_cast(task, widens ? CALL(task, "round", NO_ATTRS, y) : y, x->dtype);
}

const Operator resizing_operators[] = {
    {"Resize", run_resize, "x, region!?, scales!?, sizes!?",
     "mode:nearest|linear|cubic antialias:flag axes:ints cubic_coeff_a:float=-0.75 exclude_outside:flag "
     "extrapolation_value:float keep_aspect_ratio_policy:stretch|not_larger|not_smaller "
     "nearest_mode:round_prefer_floor|round_prefer_ceil|floor|ceil "
     "coordinate_transformation_mode:half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|"
     "tf_half_pixel_for_nn|tf_crop_and_resize"},
    {"Upsample", run_resize, "x, scales!?", "mode:nearest|linear scales:floats"},
    {0},
};
