// Rules for boxes, and for other ops whose results' sizes depend on values.
#include "core/onnx/export/writer.h"

static Name write_nonzero(Writer *writer) {
    if (input_spec(writer, 0)->rank == 0)
        return cannot(writer, "of a 0-d tensor");
    return add_transpose(writer, NODE(writer, "NonZero", input_as(writer, 0, BK_BOOL)), 2, 0, 1);
}

// Runtimes have Unique for few types.
static DType unique_type(DType dtype) { return dtype_lane(dtype); }

static Name write_unique(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    if (attr_int(attrs, "consecutive"))
        return cannot(writer, "of consecutive elements");
    const DType dtype = input_spec(writer, 0)->dtype;
    Name x = input_as(writer, 0, unique_type(dtype));
    Name values = add_wide_node(writer, "Unique", &x, 1, 4), first = add_output(writer), inverse = add_output(writer);
    set_output(writer, 2, add_output(writer));
    set_output(writer, 3, first);
    set_int(writer, "sorted", attr_int(attrs, "sorted"));
    if (attr_given(attrs, "dim"))
        set_int(writer, "axis", dim_attr(writer, "dim", input_spec(writer, 0)->rank));
    else if (output_is_needed(writer, 1) && input_spec(writer, 0)->rank != 1)
        inverse = NODE(writer, "Reshape", inverse, NODE(writer, "Shape", x));
    set_output(writer, 1, inverse);
    return add_cast(writer, values, unique_type(dtype), dtype);
}

static Name take(Writer *writer, Name x, int axis, Name index) {
    x = NODE(writer, "Gather", x, index);
    set_int(writer, "axis", axis);
    return x;
}

// The product of the last axis's two elements.
static Name area_of(Writer *writer, Name sizes) {
    Name width = take(writer, sizes, -1, add_scalar(writer, BK_I64, 0));
    return NODE(writer, "Mul", width, take(writer, sizes, -1, add_scalar(writer, BK_I64, 1)));
}

static Name write_box_iou(Writer *writer) {
    const DType dtype = output_spec(writer, 0)->dtype;
    Name lows[2], highs[2], areas[2];
    for (int side = 0; side < 2; side++) {
        Name boxes = input_as(writer, side, dtype);
        boxes = NODE(writer, "Unsqueeze", boxes, INTS(writer, -2 - side));
        lows[side] = take(writer, boxes, -1, INTS(writer, 0, 1));
        highs[side] = take(writer, boxes, -1, INTS(writer, 2, 3));
        areas[side] = area_of(writer, NODE(writer, "Sub", highs[side], lows[side]));
    }
    Name high = NODE(writer, "Min", highs[0], highs[1]);
    Name sizes = NODE(writer, "Sub", high, NODE(writer, "Max", lows[0], lows[1]));
    Name shared = area_of(writer, NODE(writer, "Max", sizes, add_scalar(writer, dtype, 0)));
    return NODE(writer, "Div", shared, NODE(writer, "Sub", NODE(writer, "Add", areas[0], areas[1]), shared));
}

// Gives the values of a vector in order, and in `*order` their places.
static Name sorted(Writer *writer, Name x, bool descending, Name *order) {
    x = NODE(writer, "TopK", x, NODE(writer, "Shape", x));
    *order = add_output(writer);
    set_int(writer, "largest", descending);
    return x;
}

// The boxes go in by falling score, with their ranks for scores, since ONNX does not say which of equal scores wins.
// Each group is a class, in which the boxes of other groups score 0.
static Name write_nms(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const double exact = attr_float(attrs, "iou_threshold");
    if (!(exact >= 0 && exact <= 1))
        return cannot(writer, "with a threshold that is not between 0 and 1");
    const float nearest = (float)exact, threshold = nearest > exact ? nextafterf(nearest, 0) : nearest;
    const Symbol count = input_extent(writer, 0, 0);
    Name order, places;
    sorted(writer, input_as(writer, 1, dtype_lane(input_spec(writer, 1)->dtype)), true, &order);
    Name boxes = take(writer, input_as(writer, 0, BK_F32), 0, order), ranks = add_positions(writer, count, BK_F32);
    ranks = NODE(writer, "Sub", add_number(writer, count, BK_F32), ranks);
    if (has_input(writer, 2)) {
        Name groups = take(writer, input_as(writer, 2, unique_type(input_spec(writer, 2)->dtype)), 0, order);
        Name classes = NODE(writer, "Unique", groups);
        classes = NODE(writer, "Unsqueeze", classes, INTS(writer, 1));
        ranks = NODE(writer, "Mul", ranks, add_cast(writer, NODE(writer, "Equal", classes, groups), BK_BOOL, BK_F32));
    }
    boxes = NODE(writer, "Unsqueeze", boxes, INTS(writer, 0));
    ranks = NODE(writer, "Unsqueeze", ranks, add_ints(writer, (int64_t[]){0, 1}, has_input(writer, 2) ? 1 : 2));
    Name limit = INTS(writer, attr_given(attrs, "limit") ? attr_int(attrs, "limit") : INT32_MAX);
    Name overlap = add_values(writer, BK_F32, 1, &(int64_t){1}, &threshold);
    Name least = add_values(writer, BK_F32, 1, &(int64_t){1}, &(float){0.5F});
    Name kept = NODE(writer, "NonMaxSuppression", boxes, ranks, limit, overlap, least);
    kept = take(writer, kept, 1, add_scalar(writer, BK_I64, 2));
    return take(writer, order, 0, has_input(writer, 2) ? sorted(writer, kept, false, &places) : kept);
}

const ExportRule detection_rules[] = {
    {"box_iou", write_box_iou}, {"nms", write_nms}, {"nonzero", write_nonzero}, {"unique", write_unique}, {0},
};
