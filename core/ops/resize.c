// Resampling along one axis, and the resizing that is built from it.
#include "core/ops/window.h"

static Resample resample_of(const Call *call) {
    const int64_t *window = attr_find(call->attrs, "window")->ints;
    const double *line = attr_find(call->attrs, "line")->floats;
    return (Resample){.mode = (int32_t)attr_int(call->attrs, "mode"),
                      .transposed = (int32_t)attr_int(call->attrs, "transposed"),
                      .scale = line[0],
                      .shift = line[1],
                      .cubic_a = line[2],
                      .size = window[0],
                      .stride = window[1],
                      .dilation = window[2],
                      .pad_before = window[3],
                      .pad_after = window[4],
                      .widening = line[3],
                      .drops_outside = window[5]};
}

static void run_resample(Scope *scope, Call *call) {
    const Resample resample = resample_of(call);
    call->out[0] = launch_resample(scope, call->in[0], (int)attr_int(call->attrs, "axis"),
                                   attr_int(call->attrs, "length"), &resample);
}

static void grad_resample(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const int axis = (int)attr_int(call->attrs, "axis");
    Resample resample = resample_of(call);
    resample.transposed = !resample.transposed;
    grads[0] = resample_axis(scope, dy[0], axis, call->specs[0].shape[axis], resample);
}

static const Op op_resample = {
    .name = "resample",
    .inputs = "x",
    .attrs = SCHEMA({"axis", ATTR_INT}, {"length", ATTR_INT}, {"mode", ATTR_INT}, {"transposed", ATTR_FLAG},
                    {"line", ATTR_FLOATS}, {"window", ATTR_INTS}),
    .internal = true,
    .run = run_resample,
    .grad = grad_resample,
};

Tensor *resample_axis(Scope *scope, Tensor *x, int axis, int64_t length, Resample resample) {
    const double line[] = {resample.scale, resample.shift, resample.cubic_a, resample.widening};
    const int64_t window[] = {resample.size,       resample.stride,    resample.dilation,
                              resample.pad_before, resample.pad_after, resample.drops_outside};
    return call_op(scope, &op_resample, TENSORS(x),
                   ATTRS(int_attr("axis", axis), int_attr("length", length), int_attr("mode", resample.mode),
                         int_attr("transposed", resample.transposed), floats_attr("line", line, COUNT_OF(line)),
                         ints_attr("window", window, COUNT_OF(window))));
}

static const struct {
    const char *name;
    ResampleMode mode;
    int dims; // 0 for any
} resize_modes[] = {{"nearest", RESAMPLE_NEAREST, 0}, {"nearest-exact", RESAMPLE_NEAREST_EXACT, 0},
                    {"area", RESAMPLE_ADAPTIVE, 0},   {"linear", RESAMPLE_LINEAR, 1},
                    {"bilinear", RESAMPLE_LINEAR, 2}, {"trilinear", RESAMPLE_LINEAR, 3},
                    {"bicubic", RESAMPLE_CUBIC, 2}};

// Gives each spatial axis its new extent, and the step in the input for one step in the result.
static bool read_sizes(Scope *scope, const Call *call, Spec *result, double *scales) {
    const Tensor *x = call->in[0];
    const int dims = x->rank - 2;
    const Attr *factors = attr_given(call->attrs, "scale_factor") ? attr_find(call->attrs, "scale_factor") : NULL;
    if (!REQUIRE(scope, !factors == attr_given(call->attrs, "size"), BK_ERROR_ARGUMENT,
                 "give either size or scale_factor.") ||
        !REQUIRE(scope, !factors || factors->count == 1 || factors->count == dims, BK_ERROR_ARGUMENT,
                 "scale_factor has %d values, but input %s has %d spatial axes.", factors->count, SHAPE_TEXT(x), dims))
        return false;
    int64_t *lengths = result->shape + 2;
    if (!factors)
        attr_ints(scope, call->attrs, "size", dims, lengths);
    for (int axis = 0; axis < dims; axis++) {
        const double extent = (double)x->shape[axis + 2];
        const double factor = factors ? factors->floats[factors->count == 1 ? 0 : axis] : 0;
        if (factors)
            lengths[axis] = float_to_int(extent * factor);
        REQUIRE(scope, extent > 0 && lengths[axis] > 0, BK_ERROR_SHAPE,
                "cannot resize axis %d of input %s to %" PRId64 " elements.", axis + 2, SHAPE_TEXT(x), lengths[axis]);
        const bool as_given = factors && !attr_int(call->attrs, "recompute_scale_factor");
        scales[axis] = as_given ? 1 / factor : extent / (double)lengths[axis];
    }
    return !scope->error && check_shape(scope, result->dtype, result->rank, result->shape);
}

// Whether a fractional factor gives way to the ratio of the sizes, as it does in PyTorch's kernels for the CPU.
static bool scales_by_ratio(const Call *call, ResampleMode mode, const Spec *result, int axis) {
    enum { SMALL_IMAGE = 128 }; // its height plus its width. PyTorch resizes those with a kernel of their own
    const int64_t extent = call->in[0]->shape[axis], length = result->shape[axis];
    if (mode == RESAMPLE_NEAREST)
        return result->rank == 4 && result->shape[2] + result->shape[3] <= SMALL_IMAGE &&
               (length == extent || length == 2 * extent);
    return length == extent &&
           (mode == RESAMPLE_LINEAR || mode == RESAMPLE_ADAPTIVE || attr_int(call->attrs, "antialias"));
}

static Tensor *resize_axis(Scope *scope, const Call *call, Tensor *x, int axis, int64_t length, Resample resample) {
    const int64_t extent = x->shape[axis];
    const bool corners = attr_int(call->attrs, "align_corners"), antialias = attr_int(call->attrs, "antialias");
    if (corners)
        resample.scale = length > 1 ? (double)(extent - 1) / (double)(length - 1) : 0;
    if (length == extent && (corners || resample.scale == 1))
        return x;
    if (!corners || antialias)
        resample.shift = 0.5 * resample.scale - 0.5;
    if (antialias) {
        resample.widening = resample.scale;
        resample.drops_outside = true;
        resample.cubic_a = -0.5; // as in Pillow
    }
    return resample_axis(scope, x, axis, length, resample);
}

static void run_interpolate(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *y = x;
    const int dims = spatial_dims(scope, call->attrs, NULL, x);
    const int64_t choice = attr_int(call->attrs, "mode");
    const char *name = resize_modes[choice].name;
    const ResampleMode mode = resize_modes[choice].mode;
    const bool smooth = mode == RESAMPLE_LINEAR || mode == RESAMPLE_CUBIC;
    const bool is_picture = x->dtype == BK_U8 && smooth;
    Spec result = spec_of(x);
    double scales[MAX_SPATIAL];
    if (!REQUIRE(scope, !smooth || resize_modes[choice].dims == dims, BK_ERROR_SHAPE,
                 "mode %s is for %d spatial axes, but input %s has %d.", name, resize_modes[choice].dims, SHAPE_TEXT(x),
                 dims) ||
        !REQUIRE(scope, smooth || !(attr_int(call->attrs, "align_corners") || attr_int(call->attrs, "antialias")),
                 BK_ERROR_ARGUMENT, "align_corners and antialias are for the linear and cubic modes, not %s.", name) ||
        !REQUIRE(scope,
                 dtype_is_float(x->dtype) || is_picture || mode == RESAMPLE_NEAREST || mode == RESAMPLE_NEAREST_EXACT,
                 BK_ERROR_TYPE, "mode %s needs a floating type, but the input is %s.", name, dtype_name(x->dtype)) ||
        !read_sizes(scope, call, &result, scales))
        return;
    // The largest pass then runs along the outermost axis, where rows are longest. A picture of bytes is rounded
    // after each pass, so there the order matters: as in Pillow and PyTorch, its width comes first.
    const bool grows = is_picture || result.shape[2] > x->shape[2];
    for (int step = 0; step < dims; step++) {
        const int axis = grows ? dims - 1 - step : step;
        if (scales_by_ratio(call, mode, &result, axis + 2))
            scales[axis] = (double)x->shape[axis + 2] / (double)result.shape[axis + 2];
        y = resize_axis(scope, call, is_picture ? cast(scope, y, BK_F32) : y, axis + 2, result.shape[axis + 2],
                        (Resample){.mode = mode, .scale = scales[axis], .cubic_a = -0.75});
        if (is_picture)
            y = formula_with(scope, "y: floor(clip(y, 0, 255) + 0.5)", TENSORS(y), OPTIONS(.dtypes = {BK_U8}));
    }
    call->out[0] = y == x ? clone_tensor(scope, x) : y;
}

static const Op op_interpolate = {
    .name = "interpolate",
    .summary = "Resizes the spatial axes, to a size or by a factor.",
    .inputs = "x",
    .attrs = SCHEMA({"size", ATTR_INTS, ATTR_OPTIONAL | ATTR_POSITIVE},
                    {"scale_factor", ATTR_FLOATS, ATTR_OPTIONAL | ATTR_POSITIVE},
                    {"mode", ATTR_CHOICE, .choices = "nearest|nearest-exact|area|linear|bilinear|trilinear|bicubic"},
                    {"align_corners", ATTR_FLAG}, {"recompute_scale_factor", ATTR_FLAG}, {"antialias", ATTR_FLAG}),
    .run = run_interpolate,
};

REGISTER_OPS(&op_interpolate)
