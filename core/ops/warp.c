// Ops that read images at computed places: grids of points, and regions of interest.
#include "core/ops/sample.h"

enum { MOST_CUBIC_AXES = 3 };

static Tensor *element_at(Scope *scope, Tensor *x, int axis, int64_t index) {
    return slice(scope, x, axis, index, index + 1, 1);
}

static void run_grid_sample(Scope *scope, Call *call) {
    Tensor *x = call->in[0], *grid = call->in[1];
    const int dims = x->rank - 2;
    const Sampling sampling = {(int32_t)attr_int(call->attrs, "mode"), (int32_t)attr_int(call->attrs, "padding_mode"),
                               attr_int(call->attrs, "align_corners") ? UNITS_CENTRES : UNITS_EDGES};
    if (!REQUIRE(scope,
                 dims >= 1 && grid->rank == x->rank && grid->shape[0] == x->shape[0] && grid->shape[dims + 1] == dims,
                 BK_ERROR_SHAPE,
                 "grid %s does not fit input %s. For (N, C, H, W) it is (N, height, width, 2), and likewise in 3-D.",
                 SHAPE_TEXT(grid), SHAPE_TEXT(x)) ||
        !REQUIRE(scope, dtype_is_float(grid->dtype), BK_ERROR_TYPE, "the grid is %s, but must have a floating type.",
                 dtype_name(grid->dtype)) ||
        !REQUIRE(scope, sampling.filter != SAMPLE_CUBIC || dims <= MOST_CUBIC_AXES, BK_ERROR_UNSUPPORTED,
                 "cubic sampling takes at most %d spatial axes, but input %s has %d.", MOST_CUBIC_AXES, SHAPE_TEXT(x),
                 dims))
        return;
    Spec result = spec_of(x);
    memcpy(result.shape + 2, grid->shape + 1, dims * sizeof(int64_t));
    Tensor *points = RESHAPE(scope, cast(scope, grid, dtype_lane(x->dtype)), x->shape[0],
                             shape_product(grid->shape + 1, dims), 1, 1, dims);
    call->out[0] = reshape(scope, sample(scope, (SampleInputs){x, points}, sampling), result.rank, result.shape);
}

// The columns of theta are added one at a time, so that only the last sum has the grid's size.
static void run_affine_grid(Scope *scope, Call *call) {
    Tensor *theta = call->in[0];
    const Attr *size = attr_find(call->attrs, "size");
    const int dims = size->count - 2, rank = size->count;
    const bool corners = attr_int(call->attrs, "align_corners");
    if (!REQUIRE(scope, (dims == 2 || dims == 3) && has_shape(theta, 3, (int64_t[]){size->ints[0], dims, dims + 1}),
                 BK_ERROR_SHAPE,
                 "theta %s does not fit size %s. It is (N, 2, 3) for (N, C, H, W), and (N, 3, 4) for (N, C, D, H, W).",
                 SHAPE_TEXT(theta), LIST_TEXT(size->ints, size->count)))
        return;
    int64_t shape[MAX_RANK] = {theta->shape[0], 1, 1, 1};
    shape[rank - 1] = dims;
    const DType lane = dtype_lane(theta->dtype);
    Tensor *grid = reshape(scope, element_at(scope, theta, 2, dims), rank, shape);
    for (int axis = 0; axis < dims; axis++) {
        const int64_t extent = size->ints[2 + axis];
        Tensor *ramp = formula_with(scope, "i, last, span: (2 * i - last) / span",
                                    TENSORS(positions_along(scope, theta->device, rank, 1 + axis, extent),
                                            integer(scope, extent - 1), integer(scope, MAX(extent - corners, 1))),
                                    OPTIONS(.compute = lane));
        Tensor *column = reshape(scope, element_at(scope, theta, 2, dims - 1 - axis), rank, shape);
        grid = formula_with(scope, "grid, ramp, column: grid + ramp * column", TENSORS(grid, ramp, column),
                            OPTIONS(.compute = lane, .dtypes = {axis == dims - 1 ? theta->dtype : lane}));
    }
    call->out[0] = grid;
}

// The points of SAMPLE_BINS.
static Tensor *bins_of(Scope *scope, const Call *call, DType lane, const int64_t size[2]) {
    enum { FIELDS = 5 };
    const int64_t count = call->in[1]->shape[0];
    Tensor *rois = RESHAPE(scope, detach(scope, call->in[1]), count, 1, 1, FIELDS);
    Tensor *bins = tensor_new(scope, &(Spec){lane, 4, {count, size[0], size[1], FIELDS}, rois->device}, ROW_MAJOR);
    const bool aligned = attr_int(call->attrs, "aligned");
    store_into(scope, element_at(scope, bins, 3, 0), element_at(scope, rois, 3, 0));
    for (int axis = 0; axis < 2; axis++) {
        Tensor *starts = element_at(scope, bins, 3, 1 + axis), *sizes = element_at(scope, bins, 3, 3 + axis);
        const Spec space = spec_of(starts);
        formula_with(scope,
                     "low, high, i, count, scale, shift, least: start = low * scale - shift; "
                     "size = maximum(high * scale - shift - start, least) / count; start + i * size; size",
                     TENSORS(element_at(scope, rois, 3, 2 - axis), element_at(scope, rois, 3, 4 - axis),
                             positions_along(scope, rois->device, 4, 1 + axis, size[axis]), integer(scope, size[axis]),
                             float_input(scope, call, "spatial_scale"), number(scope, aligned ? 0.5 : 0),
                             number(scope, aligned ? -INFINITY : 1)),
                     OPTIONS(.compute = lane, .space = &space, .into = {starts, sizes}));
    }
    return RESHAPE(scope, bins, count, size[0] * size[1], 1, 1, FIELDS);
}

static void run_roi_align(Scope *scope, Call *call) {
    enum { MOST_ALONG_AXIS = 1 << 15 };
    Tensor *x = call->in[0], *rois = call->in[1];
    const int64_t samples = MAX(attr_int(call->attrs, "sampling_ratio"), 0);
    int64_t size[2];
    attr_ints(scope, call->attrs, "output_size", 2, size);
    if (!REQUIRE(scope, x->rank == 4 && rois->rank == 2 && rois->shape[1] == 5, BK_ERROR_SHAPE,
                 "takes images (N, C, H, W) and boxes (K, 5) as (image, x1, y1, x2, y2), but got %s and %s.",
                 SHAPE_TEXT(x), SHAPE_TEXT(rois)) ||
        !REQUIRE(scope, MAX(MAX(size[0], size[1]), samples) <= MOST_ALONG_AXIS, BK_ERROR_ARGUMENT,
                 "output_size and sampling_ratio must be at most %d.", MOST_ALONG_AXIS) ||
        !require_indexable(scope, x, 0, rois->shape[0]))
        return;
    Tensor *y = sample(scope, (SampleInputs){x, bins_of(scope, call, dtype_lane(x->dtype), size)},
                       (Sampling){SAMPLE_BINS, .samples = (int32_t)samples});
    call->out[0] = RESHAPE(scope, y, rois->shape[0], x->shape[1], size[0], size[1]);
}

static const Op warp_ops[] = {
    {.name = "grid_sample",
     .summary = "Interpolates x at the points of a grid, which run from -1 to 1, with the last axis first.",
     .inputs = "x, grid",
     .attrs = SCHEMA({"mode", ATTR_CHOICE, .choices = "bilinear|nearest|bicubic"},
                     {"padding_mode", ATTR_CHOICE, .choices = "zeros|border|reflection"}, {"align_corners", ATTR_FLAG}),
     .types = FLOAT_TYPES,
     .autocast = AUTOCAST_F32,
     .run = run_grid_sample},
    {.name = "affine_grid",
     .summary = "The grid that a batch of affine matrices makes for images of the given size.",
     .inputs = "theta",
     .attrs = SCHEMA({"size", ATTR_INTS, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, {"align_corners", ATTR_FLAG}),
     .types = FLOAT_TYPES,
     .run = run_affine_grid},
    {.name = "roi_align",
     .summary = "Pools each box (image, x1, y1, x2, y2) into bins, by the mean of bilinear samples.",
     .inputs = "x, boxes",
     .attrs =
         SCHEMA({"output_size", ATTR_INTS, ATTR_REQUIRED | ATTR_POSITIVE}, {"spatial_scale", ATTR_FLOAT, .fallback = 1},
                {"sampling_ratio", ATTR_INT, .fallback = -1}, {"aligned", ATTR_FLAG}),
     .types = FLOAT_TYPES,
     .run = run_roi_align},
};
REGISTER_OP_TABLE(warp_ops)
