// Rules for sampling images, and for their windows as columns.
#include "core/onnx/export/writer.h"

enum { GRID_OPSET = 16, COLUMNS_OPSET = 18, DEFORM_OPSET = 19, VOLUME_GRID_OPSET = 20 };

static DType result_type(const Writer *writer) { return output_spec(writer, 0)->dtype; }
static Name data(Writer *writer, int position) { return input_as(writer, position, result_type(writer)); }

static Name write_grid_sample(Writer *writer) {
    static const char *const paddings[] = {"zeros", "border", "reflection"};
    const Attrs attrs = writer->call->attrs;
    const int needed = input_spec(writer, 0)->rank == 4 ? GRID_OPSET : VOLUME_GRID_OPSET;
    if (writer->opset < needed)
        return cannot(writer, "before opset %d", needed);
    Name x = data(writer, 0);
    x = NODE(writer, "GridSample", x, data(writer, 1));
    const int64_t filter = attr_int(attrs, "mode");
    if (filter != SAMPLE_LINEAR)
        set_text(writer, "mode",
                 filter == SAMPLE_NEAREST            ? "nearest"
                 : writer->opset < VOLUME_GRID_OPSET ? "bicubic"
                                                     : "cubic");
    set_text(writer, "padding_mode", paddings[attr_int(attrs, "padding_mode")]);
    set_int(writer, "align_corners", attr_int(attrs, "align_corners"));
    return x;
}

// One column of theta, shaped to broadcast against the grid.
static Name theta_column(Writer *writer, int column, int dims) {
    Name vectors = NODE(writer, "Gather", data(writer, 0), add_scalar(writer, BK_I64, column));
    set_int(writer, "axis", 2);
    return NODE(writer, "Unsqueeze", vectors, add_ints(writer, (int64_t[]){1, 2, 3}, dims));
}

// AffineGrid is not defined for an axis of one pixel, so it serves only sizes that are known to be larger.
static Name write_affine_grid(Writer *writer) {
    const int dims = output_spec(writer, 0)->rank - 2;
    const int64_t corners = attr_int(writer->call->attrs, "align_corners");
    const DType dtype = result_type(writer);
    Symbol size[MAX_RANK];
    bool has_operator = writer->opset >= VOLUME_GRID_OPSET;
    for (int axis = 0; axis < dims + 2; axis++) {
        size[axis] = attr_symbol(writer, "size", axis);
        has_operator &= axis < 2 || always_below(writer->symbols, constant(writer, 2), size[axis], 0);
    }
    if (has_operator) {
        Name theta = data(writer, 0);
        theta = NODE(writer, "AffineGrid", theta, add_symbols(writer, size, dims + 2));
        set_int(writer, "align_corners", corners);
        return theta;
    }
    Name grid = theta_column(writer, dims, dims);
    for (int axis = 0; axis < dims; axis++) {
        const Symbol extent = size[2 + axis];
        const Symbol span =
            symbol_max(writer->symbols, symbol_line(writer->symbols, extent, 1, -corners), constant(writer, 1));
        Name ramp = add_positions(writer, extent, dtype_lane(dtype));
        Name last = add_number(writer, symbol_line(writer->symbols, extent, 1, -1), dtype_lane(dtype));
        ramp = NODE(writer, "Sub", NODE(writer, "Add", ramp, ramp), last);
        ramp = add_cast(writer, NODE(writer, "Div", ramp, add_number(writer, span, dtype_lane(dtype))),
                        dtype_lane(dtype), dtype);
        ramp = NODE(writer, "Unsqueeze", ramp, add_ints(writer, (int64_t[]){1, 2, 3}, dims - axis));
        grid = NODE(writer, "Add", grid, NODE(writer, "Mul", ramp, theta_column(writer, dims - 1 - axis, dims)));
    }
    return grid;
}

static Name write_roi_align(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const bool aligned = attr_int(attrs, "aligned");
    if (aligned && writer->opset < GRID_OPSET)
        return cannot(writer, "with aligned before opset %d", GRID_OPSET);
    int64_t size[2];
    attr_ints(writer->scope, attrs, "output_size", 2, size);
    // Boxes have the image's type in ONNX, and a half type would move them.
    const DType lane = dtype_lane(result_type(writer));
    Name x = input_as(writer, 0, lane), rois = input_as(writer, 1, lane);
    Name images = NODE(writer, "Gather", rois, add_scalar(writer, BK_I64, 0));
    set_int(writer, "axis", 1);
    images = add_cast(writer, images, lane, BK_I64);
    x = NODE(writer, "RoiAlign", x, add_slice(writer, rois, 1, constant(writer, 1), constant(writer, 5)), images);
    set_int(writer, "output_height", size[0]);
    set_int(writer, "output_width", size[1]);
    set_int(writer, "sampling_ratio", MAX(attr_int(attrs, "sampling_ratio"), 0));
    set_float(writer, "spatial_scale", attr_float(attrs, "spatial_scale"));
    if (writer->opset >= GRID_OPSET)
        set_text(writer, "coordinate_transformation_mode", aligned ? "half_pixel" : "output_half_pixel");
    return add_cast(writer, x, lane, result_type(writer));
}

static Name write_deform_conv(Writer *writer) {
    if (writer->opset < DEFORM_OPSET)
        return cannot(writer, "before opset %d", DEFORM_OPSET);
    const Geometry geometry = read_geometry(writer, 2, 2);
    const int64_t channels = fixed(writer, input_extent(writer, 0, 1)),
                  offsets = fixed(writer, input_extent(writer, 1, 1));
    const int64_t members = fixed(writer, input_extent(writer, 2, 1)), *size = geometry.window.size;
    Name x = data(writer, 0), offset = data(writer, 1), weight = data(writer, 2), bias = data(writer, 3);
    x = NODE(writer, "DeformConv", x, weight, offset, bias || !has_input(writer, 4) ? bias : "", data(writer, 4));
    set_ints(writer, "kernel_shape", size, 2);
    set_int(writer, "group", channels / members);
    set_int(writer, "offset_group", offsets / (2 * size[0] * size[1]));
    set_window_steps(writer, &geometry);
    return x;
}

static Name write_fold(Writer *writer) {
    if (writer->opset < COLUMNS_OPSET)
        return cannot(writer, "before opset %d", COLUMNS_OPSET);
    const bool unbatched = input_spec(writer, 0)->rank == 2;
    const int dims = output_spec(writer, 0)->rank + unbatched - 2;
    const Geometry geometry = read_geometry(writer, dims, 1);
    Symbol size[MAX_RANK];
    for (int axis = 0; axis < dims; axis++)
        size[axis] = attr_symbol(writer, "output_size", axis);
    Name x = data(writer, 0), image = add_symbols(writer, size, dims);
    x = unbatched ? NODE(writer, "Unsqueeze", x, INTS(writer, 0)) : x;
    x = NODE(writer, "Col2Im", x, image, add_ints(writer, geometry.window.size, dims));
    set_window_steps(writer, &geometry);
    return unbatched ? NODE(writer, "Squeeze", x, INTS(writer, 0)) : x;
}

// Replaces an axis by two: the windows, and their taps.
static Name gather_windows(Writer *writer, Name x, int axis, Symbol count, int64_t stride, Symbol size,
                           int64_t dilation) {
    Name starts = add_positions(writer, count, BK_I64), taps = add_positions(writer, size, BK_I64);
    starts = NODE(writer, "Mul", starts, add_scalar(writer, BK_I64, (double)stride));
    starts = NODE(writer, "Unsqueeze", starts, INTS(writer, 1));
    taps = NODE(writer, "Mul", taps, add_scalar(writer, BK_I64, (double)dilation));
    x = NODE(writer, "Gather", x, NODE(writer, "Add", starts, taps));
    set_int(writer, "axis", axis);
    return x;
}

static Symbol count_along(Writer *writer, Symbol room, int64_t stride) {
    return symbol_line(writer->symbols, symbol_floor_div(writer->symbols, room, constant(writer, stride)), 1, 1);
}

static Name write_unfold(Writer *writer) {
    const int rank = input_spec(writer, 0)->rank, first = output_spec(writer, 0)->rank - 1, dims = rank - first;
    const Geometry geometry = read_geometry(writer, dims, 1);
    const Window *window = &geometry.window;
    int64_t pads[2 * MAX_RANK] = {0}, order[MAX_RANK] = {0, 1};
    memcpy(pads + first, window->pad_before, dims * sizeof *pads);
    memcpy(pads + rank + first, geometry.pad_after, dims * sizeof *pads);
    Name x = data(writer, 0);
    x = NODE(writer, "Pad", x, add_ints(writer, pads, 2 * rank));
    Symbol shape[] = {constant(writer, 0), input_extent(writer, 0, first - 1), constant(writer, 1)};
    for (int axis = dims - 1; axis >= 0; axis--) {
        const int64_t spare = window->pad_before[axis] + geometry.pad_after[axis] - window_span(window, axis);
        const Symbol room = symbol_line(writer->symbols, input_extent(writer, 0, first + axis), 1, spare);
        const Symbol count = count_along(writer, room, window->stride[axis]),
                     size = constant(writer, window->size[axis]);
        x = gather_windows(writer, x, first + axis, count, window->stride[axis], size, window->dilation[axis]);
        order[first + axis] = first + 2 * axis + 1;
        order[first + dims + axis] = first + 2 * axis;
        shape[1] = symbol_mul(writer->symbols, shape[1], size);
        shape[2] = symbol_mul(writer->symbols, shape[2], count);
    }
    x = NODE(writer, "Transpose", x);
    set_ints(writer, "perm", order, rank + dims);
    return NODE(writer, "Reshape", x, add_symbols(writer, shape + 2 - first, first + 1));
}

static Name write_windows(Writer *writer) {
    const int rank = input_spec(writer, 0)->rank, axis = dim_attr(writer, "dim", rank);
    if (rank == 0)
        return cannot(writer, "of a 0-d tensor");
    const int64_t step = attr_int(writer->call->attrs, "step");
    const Symbol size = attr_symbol(writer, "size", 0);
    const Symbol count = count_along(writer, symbol_sub(writer->symbols, input_extent(writer, 0, axis), size), step);
    Name x = NODE(writer, "Transpose", gather_windows(writer, data(writer, 0), axis, count, step, size, 1));
    int64_t order[MAX_RANK];
    for (int i = 0; i <= rank; i++)
        order[i] = i == rank ? axis + 1 : i + (i > axis);
    set_ints(writer, "perm", order, rank + 1);
    return x;
}

const ExportRule warping_rules[] = {
    {"affine_grid", write_affine_grid, .varying = "size"},
    {"deform_conv", write_deform_conv},
    {"fold", write_fold, .varying = "output_size"},
    {"grid_sample", write_grid_sample},
    {"roi_align", write_roi_align},
    {"unfold", write_unfold},
    {"windows", write_windows, .varying = "size"},
    {0},
};
