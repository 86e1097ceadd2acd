// Operators on boxes, and others whose results' sizes depend on values.
#include "core/onnx/operators/operator.h"
#include "core/tensor/observer.h"

static Tensor *column(Task *task, Tensor *x, int index) {
    return CALL(task, "select", ATTRS(int_attr("dim", -1), int_attr("index", index)), x);
}

static void run_nonzero(Task *task) {
    task->out[0] = transpose(task->scope, CALL(task, "nonzero", NO_ATTRS, task_input(task, 0)), 0, 1);
}

static void run_compress(Task *task) {
    Tensor *x = task_input(task, 0), *condition = task_input(task, 1);
    const bool has_axis = has_option(task, "axis");
    const int axis = has_axis ? axis_option(task, "axis", x->rank) : 0;
    if (require_rank(task, condition, 1, 1))
        task->out[0] = select_along(task->scope, has_axis ? x : merge_from(task->scope, x, 0), axis,
                                    column(task, CALL(task, "nonzero", NO_ATTRS, condition), 0));
}

static void run_unique(Task *task) {
    const Attr attrs[] = {int_attr("sorted", int_option(task, "sorted")), int_attr("dim", int_option(task, "axis"))};
    Tensor *results[4];
    call_op_outputs(task->scope, op_find("unique"), TENSORS(task_input(task, 0)),
                    (Attrs){attrs, 1 + has_option(task, "axis")}, results, 4);
    task->out[0] = results[0];
    task->out[1] = results[3];
    task->out[2] = merge_from(task->scope, results[1], 0);
    task->out[3] = results[2];
}

// Rows of any two opposite corners, or of a centre and a size, as rows of the low corner and the high one.
static Tensor *as_corners(Task *task, Tensor *boxes) {
    const char *text = int_option(task, "center_point_box") ? "centre, size: centre - size / 2; centre + size / 2"
                                                            : "a, b: minimum(a, b); maximum(a, b)";
    Tensor *corners[2];
    formula_outputs(task->scope, text,
                    TENSORS(task_slice(task, boxes, 1, 0, 2, 1), task_slice(task, boxes, 1, 2, 4, 1)), NULL, corners);
    return concatenate(task->scope, (Tensors){corners, 2}, 1);
}

// Only the candidates above the score's threshold are listed, and each pair of an image and a class is one group.
static void run_suppression(Task *task) {
    Scope *scope = task->scope;
    Tensor *boxes = task_input(task, 0), *scores = task_input(task, 1);
    const int64_t limit = MAX(int_input(task, 2, 0), 0);
    const double iou_threshold = float_input_or(task, 3, 0), least = float_input_or(task, 4, NAN);
    if (!REQUIRE(scope, scores->rank == 3 && has_shape(boxes, 3, (int64_t[]){scores->shape[0], scores->shape[2], 4}),
                 BK_ERROR_SHAPE, "boxes %s must be (batch, count, 4), and scores %s (batch, classes, count)",
                 SHAPE_TEXT(boxes), SHAPE_TEXT(scores)))
        return;
    Tensor *is_candidate = formula_with(scope, "score, least: score > least || least != least",
                                        TENSORS(scores, number(scope, least)), OPTIONS(.dtypes = {BK_BOOL}));
    Tensor *candidates = CALL(task, "nonzero", NO_ATTRS, is_candidate);
    Tensor *image = column(task, candidates, 0), *label = column(task, candidates, 1),
           *box = column(task, candidates, 2);
    Tensor *groups = FORMULA(scope, "image, label, classes: image * classes + label", image, label,
                             integer(scope, scores->shape[1]));
    Tensor *corners = as_corners(task, CALL(task, "index", NO_ATTRS, boxes, image, box));
    Tensor *kept = CALL(task, "nms", ATTRS(float_attr("iou_threshold", iou_threshold), int_attr("limit", limit)),
                        corners, CALL(task, "index", NO_ATTRS, scores, image, label, box), groups);
    Tensor *by_group = CALL(task, "argsort", NO_ATTRS, select_along(scope, groups, 0, kept));
    task->out[0] = select_along(scope, candidates, 0, select_along(scope, kept, 0, by_group));
}

// ---- RoiAlign ----

// The taps of all bins along one axis, as (boxes, bins, 2 * samples).
typedef struct {
    Tensor *pixels, *weights;
} BinTaps;

static int64_t most_samples(Task *task, Tensor *counts) {
    int64_t most = 1;
    Tensor *largest = task_cast(task, CALL(task, "amax", NO_ATTRS, counts), BK_I64);
    capture_split(task->scope, "runs a RoiAlign whose number of samples depends on its boxes");
    Observer *paused = capture_pause(task->scope);
    tensor_read(task->scope, largest, &most);
    capture_resume(task->scope, paused);
    return MAX(most, 1);
}

// A bin with fewer samples than others repeats its last.
static BinTaps bin_taps(Task *task, Tensor *rois, int axis, int64_t bins, int64_t extent, bool aligned) {
    Scope *scope = task->scope;
    const int64_t ratio = MAX(int_option(task, "sampling_ratio"), 0);
    Tensor *bin[3], *taps[2];
    formula_outputs(
        scope,
        "low, high, scale, shift, least, bins, ratio: start = low * scale - shift; "
        "size = maximum(high * scale - shift - start, least) / bins; start; size; ratio ? ratio : ceil(size)",
        TENSORS(RESHAPED(task, column(task, rois, 1 - axis), -1, 1, 1, 1),
                RESHAPED(task, column(task, rois, 3 - axis), -1, 1, 1, 1),
                number(scope, float_option(task, "spatial_scale")), number(scope, aligned ? 0.5 : 0),
                number(scope, aligned ? -INFINITY : 1), integer(scope, bins), integer(scope, ratio)),
        NULL, bin);
    const int64_t samples = ratio ? ratio : most_samples(task, bin[2]);
    formula_outputs(scope,
                    "start, size, count, bin, sample, side, extent: "
                    "at = start + bin * size + (minimum(sample, count - 1) + 0.5) * size / count; "
                    "inside = count > 0 && at >= -1 && at <= extent; p = inside ? clip(at, 0, extent - 1) : 0; "
                    "minimum(floor(p) + side, extent - 1); inside ? (side ? p - floor(p) : 1 - (p - floor(p))) : 0",
                    TENSORS(bin[0], bin[1], bin[2], positions_along(scope, task->device, 4, 1, bins),
                            positions_along(scope, task->device, 4, 2, samples),
                            positions_along(scope, task->device, 4, 3, 2), integer(scope, extent)),
                    OPTIONS(.compute = rois->dtype, .dtypes = {BK_I64}), taps);
    return (BinTaps){merge_from(scope, taps[0], 2), merge_from(scope, taps[1], 2)};
}

// As ONNX defines it, this is the largest of a bin's weighted taps, not of its samples.
static Tensor *largest_taps(Task *task, Tensor *x, Tensor *rois, Tensor *images, const int64_t size[2], bool aligned) {
    Scope *scope = task->scope;
    const BinTaps down = bin_taps(task, rois, 0, size[0], x->shape[2], aligned);
    const BinTaps across = bin_taps(task, rois, 1, size[1], x->shape[3], aligned);
    const int64_t rows[] = {rois->shape[0], size[0], 1, down.pixels->shape[2], 1, 1};
    const int64_t columns[] = {rois->shape[0], 1, size[1], 1, across.pixels->shape[2], 1};
    Tensor *values = CALL(task, "index", NO_ATTRS, move_axis(scope, x, 1, 3), RESHAPED(task, images, -1, 1, 1, 1, 1),
                          task_reshape(task, down.pixels, 5, rows), task_reshape(task, across.pixels, 5, columns));
    values = FORMULA(scope, "x, a, b: a * b * x", values, task_reshape(task, down.weights, 6, rows),
                     task_reshape(task, across.weights, 6, columns));
    Tensor *largest = CALL(task, "amax", ATTRS(axes_attr("dim", AXIS(3) | AXIS(4))), values);
    return task_cast(task, move_axis(scope, largest, 3, 1), x->dtype);
}

static void run_roi_align(Task *task) {
    enum { HALF_PIXEL_OPSET = 16 };
    Scope *scope = task->scope;
    Tensor *x = task_input(task, 0), *rois = task_input(task, 1), *images = task_input(task, 2);
    const int64_t size[] = {int_option(task, "output_height"), int_option(task, "output_width")};
    const bool aligned = task->opset >= HALF_PIXEL_OPSET && !int_option(task, "coordinate_transformation_mode");
    if (!require_rank(task, x, 4, 4) ||
        !REQUIRE(scope, images->rank == 1 && has_shape(rois, 2, (int64_t[]){images->shape[0], 4}), BK_ERROR_SHAPE,
                 "rois %s must have a row of 4 for each of batch_indices %s", SHAPE_TEXT(rois), SHAPE_TEXT(images)))
        return;
    rois = task_cast(task, rois, x->dtype == BK_F64 ? BK_F64 : BK_F32);
    if (int_option(task, "mode") && images->shape[0]) {
        task->out[0] = largest_taps(task, x, rois, images, size, aligned);
        return;
    }
    rois = concatenate(scope, TENSORS(unsqueeze(scope, task_cast(task, images, rois->dtype), 1), rois), 1);
    task->out[0] = CALL(task, "roi_align",
                        ATTRS(ints_attr("output_size", size, 2), int_attr("aligned", aligned),
                              float_attr("spatial_scale", float_option(task, "spatial_scale")),
                              int_attr("sampling_ratio", int_option(task, "sampling_ratio"))),
                        x, rois);
}

const Operator detection_operators[] = {
    {"Compress", run_compress, "x, condition", "axis:int", .half_rule = HALF_SELECTS, .sized_by_values = true},
    {"NonMaxSuppression", run_suppression, "boxes, scores, limit!?, iou_threshold!?, score_threshold!?",
     "center_point_box:flag", .sized_by_values = true},
    {"NonZero", run_nonzero, "x", "", .half_rule = HALF_SELECTS, .sized_by_values = true},
    {"RoiAlign", run_roi_align, "x, rois, batch_indices",
     "coordinate_transformation_mode:half_pixel|output_half_pixel mode:avg|max output_height:int=1 output_width:int=1 "
     "sampling_ratio:int spatial_scale:float=1",
     .sized_by_values = true},
    {"Unique", run_unique, "x", "axis:int sorted:flag=1", .outputs = 4, .half_rule = HALF_SELECTS,
     .sized_by_values = true},
    {0},
};
