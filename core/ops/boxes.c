// Overlap and suppression of boxes, which are rows of (x1, y1, x2, y2).
#include "core/launch/job_call.h"
#include "core/ops/selection.h"

// Integers and half types would overflow in an area.
static DType area_type(Tensors boxes) { return promoted_type(boxes) == BK_F64 ? BK_F64 : BK_F32; }

static void run_box_iou(Scope *scope, Call *call) {
    Tensor *corners[2][4];
    for (int side = 0; side < 2; side++) {
        Tensor *boxes = call->in[side];
        const int last = boxes->rank - 1;
        if (!REQUIRE(scope, last >= 1 && boxes->shape[last] == 4, BK_ERROR_SHAPE, "boxes %s must be (..., N, 4).",
                     SHAPE_TEXT(boxes)))
            return;
        // The second set lies along the result's rows, and is read most quickly one coordinate after another.
        boxes =
            side ? copy_laid_out(scope, transpose(scope, boxes, last - 1, last), boxes->dtype, &(Layout){0}) : boxes;
        for (int i = 0; i < 4; i++)
            corners[side][i] = slice(scope, boxes, last - side, i, i + 1, 1);
    }
    const FormulaOptions options = {.compute = area_type(inputs_of(call))};
    Tensor *overlaps[2], *areas[2];
    for (int i = 0; i < 2; i++) {
        overlaps[i] =
            formula_with(scope, "a, b, c, d: length = minimum(b, d) - maximum(a, c); length < 0 ? 0 : length",
                         TENSORS(corners[0][i], corners[0][2 + i], corners[1][i], corners[1][2 + i]), &options);
        areas[i] = formula_with(scope, "x1, y1, x2, y2: (x2 - x1) * (y2 - y1)", (Tensors){corners[i], 4}, &options);
    }
    call->out[0] = FORMULA(scope, "w, h, a, b: w * h / (a + b - w * h)", overlaps[0], overlaps[1], areas[0], areas[1]);
}

static Tensor *launch_suppression(Scope *scope, const Call *call, Tensor *boxes, Tensor *groups) {
    Tensor *kept = tensor_new(scope, &(Spec){BK_BOOL, 1, {boxes->shape[0]}, boxes->device}, ROW_MAJOR);
    Tensor *threshold = float_input(scope, call, "iou_threshold");
    Tensor *limit = integer(scope, attr_given(call->attrs, "limit") ? attr_int(call->attrs, "limit") : INT64_MAX);
    if (scope->error || !element_count(kept))
        return kept;
    JobCall job = {{JOB_SUPPRESS}};
    job_add_row_major(&job, boxes->dtype, 2, boxes->shape, place_dense(scope, boxes, ROW_MAJOR));
    if (groups)
        job_add_row_major(&job, BK_I64, 1, groups->shape, place_dense(scope, groups, ROW_MAJOR));
    else
        job_add_tensor(&job, NULL, (Placement){0});
    job_add_number(&job, threshold);
    job_add_number(&job, limit);
    job_add_row_major(&job, BK_BOOL, 1, kept->shape, place_for_writing(scope, kept, false));
    job_submit(scope, boxes->device, &job);
    return kept;
}

static void run_nms(Scope *scope, Call *call) {
    Tensor *boxes = detach(scope, call->in[0]), *scores = call->in[1], *groups = call->in[2];
    if (!REQUIRE(scope, boxes->rank == 2 && boxes->shape[1] == 4, BK_ERROR_SHAPE, "boxes %s must be (N, 4).",
                 SHAPE_TEXT(boxes)) ||
        !require_vector(scope, boxes, scores, "scores", boxes->shape[0]) ||
        !require_vector(scope, boxes, groups, "groups", boxes->shape[0]))
        return;
    boxes = cast(scope, boxes, area_type(TENSORS(boxes)));
    Tensor *by_score = call_named(scope, "argsort", TENSORS(detach(scope, scores)), ATTRS(int_attr("descending", 1)));
    Tensor *by_group[2] = {NULL, NULL}, *order = by_score; // the groups in order, and their places by score
    if (groups) {
        if (dtype_is_float(groups->dtype)) // as a detector's output has them, perhaps with offsets that are not whole
            call_op_outputs(scope, op_find("unique"), TENSORS(detach(scope, groups)), NO_ATTRS, by_group, 2);
        groups = select_along(scope, by_group[1] ? by_group[1] : cast(scope, groups, BK_I64), 0, by_score);
        call_op_outputs(scope, op_find("sort"), TENSORS(groups), NO_ATTRS, by_group, 2);
        order = select_along(scope, by_score, 0, by_group[1]);
    }
    Tensor *kept = launch_suppression(scope, call, select_along(scope, boxes, 0, order), by_group[0]);
    Tensor *places = nonzero_positions(scope, kept);
    if (groups)
        places = call_named(scope, "sort", TENSORS(select_along(scope, by_group[1], 0, places)), NO_ATTRS);
    call->out[0] = select_along(scope, by_score, 0, places);
}

static const Op box_ops[] = {
    {.name = "box_iou",
     .summary = "The intersection over union of each pair of boxes (x1, y1, x2, y2).",
     .inputs = "boxes1, boxes2",
     .run = run_box_iou},
    {.name = "nms",
     .summary =
         "By falling score, the boxes that overlap no kept one of their group, and at most `limit` of each group.",
     .inputs = "boxes, scores, groups?",
     .attrs =
         SCHEMA({"iou_threshold", ATTR_FLOAT, ATTR_REQUIRED}, {"limit", ATTR_INT, ATTR_OPTIONAL | ATTR_NOT_NEGATIVE}),
     .sized_by_values = true,
     .run = run_nms},
};
REGISTER_OP_TABLE(box_ops)
