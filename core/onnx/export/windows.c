// Rules for convolution, pooling, padding and resizing.
#include "core/onnx/export/writer.h"
#include "core/ops/window.h"

// Input 0, with a batch axis.
static Name batch_of(Writer *writer, int dims) {
    Name x = input_name(writer, 0);
    return input_spec(writer, 0)->rank == dims + 2 ? x : NODE(writer, "Unsqueeze", x, INTS(writer, 0));
}

static Name like_batch(Writer *writer, Name y, int dims) {
    return input_spec(writer, 0)->rank == dims + 2 ? y : NODE(writer, "Squeeze", y, INTS(writer, 0));
}

static int dims_of(const Writer *writer, const char *list) {
    return spatial_dims(writer->scope, writer->call->attrs, list, &(Tensor){.rank = input_spec(writer, 0)->rank});
}

static Geometry read_geometry(Writer *writer, int dims) {
    const Attrs attrs = writer->call->attrs;
    Geometry geometry = {dims, .window.dilation = {1, 1, 1, 1, 1, 1}};
    if (has_input(writer, 1))
        memcpy(geometry.window.size, input_spec(writer, 1)->shape + 2, (size_t)dims * sizeof(int64_t));
    else
        attr_ints(writer->scope, attrs, "kernel_size", dims, geometry.window.size);
    attr_ints(writer->scope, attrs, attr_given(attrs, "stride") ? "stride" : "kernel_size", dims,
              geometry.window.stride);
    if (has_attr(attrs, "dilation"))
        attr_ints(writer->scope, attrs, "dilation", dims, geometry.window.dilation);
    read_padding(writer->scope, attrs, &geometry);
    return geometry;
}

static void set_geometry(Writer *writer, const Geometry *geometry) {
    int64_t pads[2 * MAX_SPATIAL];
    const int dims = geometry->dims;
    for (int axis = 0; axis < dims; axis++) {
        pads[axis] = geometry->window.pad_before[axis];
        pads[dims + axis] = geometry->pad_after[axis];
    }
    set_ints(writer, "kernel_shape", geometry->window.size, dims);
    set_ints(writer, "strides", geometry->window.stride, dims);
    set_ints(writer, "pads", pads, 2 * dims);
    if (has_attr(writer->call->attrs, "dilation"))
        set_ints(writer, "dilations", geometry->window.dilation, dims);
}

// Pad has no such mode before opset 19.
static Name wrap_by_slices(Writer *writer, Name x, const Size *pads, int rank) {
    for (int axis = 0; axis < rank; axis++) {
        if (size_varies(writer, pads[axis]) || size_varies(writer, pads[rank + axis]))
            return cannot(writer, "with circular padding that depends on a dynamic axis, before opset 19");
        const int64_t before = pads[axis].in[0], after = pads[rank + axis].in[0];
        if (!before && !after)
            continue;
        Name tail = add_slice(writer, x, axis, same_size(-before), same_size(before ? INT64_MAX : 0), 1);
        x = NODE(writer, "Concat", tail, x, add_slice(writer, x, axis, same_size(0), same_size(after), 1));
        set_int(writer, "axis", axis);
    }
    return x;
}

// `pads` has the amounts before each axis, then those after.
static Name add_pad(Writer *writer, Name x, const Size *pads, int rank, PadMode mode, double value) {
    static const char *const modes[] = {"constant", "reflect", "edge", "wrap"};
    if (mode == PAD_CIRCULAR && writer->opset < 19)
        return wrap_by_slices(writer, x, pads, rank);
    Name amounts = add_sizes(writer, pads, 2 * rank, false);
    const DType dtype = input_spec(writer, 0)->dtype, wide = dtype_size(dtype) == 2 ? widened_type(dtype) : dtype;
    x = add_cast(writer, x, dtype, wide);
    x = NODE(writer, "Pad", x, amounts, value == 0 ? NULL : add_scalar(writer, wide, value));
    set_text(writer, "mode", modes[mode]);
    return add_cast(writer, x, wide, dtype);
}

static Name write_pad(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const int rank = input_spec(writer, 0)->rank;
    const PadMode mode = (PadMode)attr_int(attrs, "mode");
    Size pads[2 * MAX_RANK] = {0};
    for (int i = 0; i < attr_find(attrs, "pad")->count; i++) {
        pads[i % 2 * rank + rank - 1 - i / 2] = attr_size(writer, "pad", i);
        if (mode != PAD_CONSTANT && attr_find(attrs, "pad")->ints[i] < 0)
            return cannot(writer, "that crops in a mode other than constant");
    }
    return add_pad(writer, input_name(writer, 0), pads, rank, mode, attr_float(attrs, "value"));
}

// Takes the padding out of the geometry. `x` has a batch axis.
static Name pad_beforehand(Writer *writer, Name x, Geometry *geometry, PadMode mode) {
    const int rank = geometry->dims + 2;
    Size pads[2 * MAX_RANK] = {0};
    for (int axis = 0; axis < geometry->dims; axis++) {
        pads[axis + 2] = same_size(geometry->window.pad_before[axis]);
        pads[rank + axis + 2] = same_size(geometry->pad_after[axis]);
        geometry->window.pad_before[axis] = geometry->pad_after[axis] = 0;
    }
    return add_pad(writer, x, pads, rank, mode, 0);
}

static Name convolve(Writer *writer, const char *kind, Name x, const Geometry *geometry) {
    Name weight = input_name(writer, 1);
    x = NODE(writer, kind, x, weight, input_name(writer, 2));
    set_geometry(writer, geometry);
    set_int(writer, "group", attr_int(writer->call->attrs, "groups"));
    return x;
}

static Name write_conv(Writer *writer) {
    const int dims = input_spec(writer, 1)->rank - 2;
    const PadMode mode = (PadMode)attr_int(writer->call->attrs, "padding_mode");
    Geometry geometry = read_geometry(writer, dims);
    Name x = batch_of(writer, dims);
    for (int axis = 0; axis < dims && attr_int(writer->call->attrs, "same"); axis++) {
        geometry.window.pad_before[axis] = (window_span(&geometry.window, axis) - 1) / 2;
        geometry.pad_after[axis] = window_span(&geometry.window, axis) / 2;
    }
    x = mode == PAD_CONSTANT ? x : pad_beforehand(writer, x, &geometry, mode);
    return like_batch(writer, convolve(writer, "Conv", x, &geometry), dims);
}

static Name write_conv_transpose(Writer *writer) {
    const int dims = input_spec(writer, 1)->rank - 2, first = input_spec(writer, 0)->rank - dims;
    Geometry geometry = read_geometry(writer, dims);
    const Window *window = &geometry.window;
    int64_t extra[MAX_SPATIAL];
    Size zeros[2 * MAX_RANK] = {0};
    bool lengthens = false;
    for (int axis = 0; axis < dims; axis++) {
        Size rest = output_extent(writer, 0, first + axis);
        for (int i = 0; i < writer->recording_count; i++)
            rest.in[i] -= (input_extent(writer, 0, first + axis).in[i] - 1) * window->stride[axis] +
                          window_span(window, axis) - window->pad_before[axis] - geometry.pad_after[axis];
        if (size_varies(writer, rest))
            return cannot(writer, "whose output_size depends on a dynamic axis");
        // ONNX Runtime takes less than a stride of it. A zero after the input stands for each whole one.
        extra[axis] = rest.in[0] % window->stride[axis];
        zeros[dims + 2 + axis + 2] = same_size(rest.in[0] / window->stride[axis]);
        lengthens |= rest.in[0] >= window->stride[axis];
    }
    Name x = batch_of(writer, dims);
    x = lengthens ? add_pad(writer, x, zeros, dims + 2, PAD_CONSTANT, 0) : x;
    Name y = convolve(writer, "ConvTranspose", x, &geometry);
    set_ints(writer, "output_padding", extra, dims);
    return like_batch(writer, y, dims);
}

// Opsets and runtimes disagree on ceil_mode's last window, so more padding stands for it. ONNX Runtime takes only
// less than the window's size, which a dilated one may need: false then.
static bool find_ceil_padding(const Geometry *geometry, int64_t more[MAX_SPATIAL]) {
    const Window *window = &geometry->window;
    bool fits = true;
    for (int axis = 0; axis < geometry->dims; axis++) {
        more[axis] = MIN(window->stride[axis] - 1, window_span(window, axis) - 1 - geometry->pad_after[axis]);
        fits &= geometry->pad_after[axis] + more[axis] < window->size[axis];
    }
    return fits;
}

// ONNX counts positions through the whole tensor, and Briki within each channel of `x`.
static Name within_channel(Writer *writer, Name indices, Name x, int dims) {
    Name extents = add_slice(writer, NODE(writer, "Shape", x), 0, same_size(2), same_size(dims + 2), 1);
    return NODE(writer, "Mod", indices, add_reduction(writer, "ReduceProd", extents, AXIS(0), false));
}

static Name write_pool(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const int dims = dims_of(writer, "kernel_size");
    if (attr_given(attrs, "divisor_override"))
        return cannot(writer, "with divisor_override");
    Geometry geometry = read_geometry(writer, dims);
    int64_t more[MAX_SPATIAL];
    const bool ceil_mode = attr_int(attrs, "ceil_mode"), widens = ceil_mode && find_ceil_padding(&geometry, more);
    const bool counts_padding = attr_int(attrs, "count_include_pad");
    Name x = batch_of(writer, dims);
    if (widens && counts_padding)
        x = pad_beforehand(writer, x, &geometry, PAD_CONSTANT);
    for (int axis = 0; widens && axis < dims; axis++)
        geometry.pad_after[axis] += more[axis];
    Name y = NODE(writer, writer->rule->text, x);
    set_geometry(writer, &geometry);
    set_int(writer, "ceil_mode", ceil_mode && !widens);
    if (counts_padding && !widens)
        set_int(writer, "count_include_pad", 1);
    if (output_is_needed(writer, 1))
        set_output(writer, 1, like_batch(writer, within_channel(writer, add_output(writer), x, dims), dims));
    return like_batch(writer, y, dims);
}

static Name write_max_unpool(Writer *writer) {
    const int dims = dims_of(writer, "kernel_size");
    Name zero = add_scalar(writer, input_spec(writer, 0)->dtype, 0), shape = add_output_shape(writer, false);
    Name rows = input_spec(writer, 0)->rank == dims + 2 ? INTS(writer, 0, 0, -1) : INTS(writer, 0, -1);
    Name y = NODE(writer, "Reshape", NODE(writer, "Expand", zero, shape), rows);
    Name indices = NODE(writer, "Reshape", input_name(writer, 1), rows);
    y = NODE(writer, "ScatterElements", y, indices, NODE(writer, "Reshape", input_name(writer, 0), rows));
    set_int(writer, "axis", -1);
    return NODE(writer, "Reshape", y, shape);
}

// Uneven windows along an axis, as a product with a matrix.
static Name average_unevenly(Writer *writer, Name x, int rank, int axis, int64_t extent, int64_t length) {
    const DType dtype = input_spec(writer, 0)->dtype;
    void *matrix = scope_allocate(writer->scope, (size_t)(extent * length), (size_t)dtype_size(dtype));
    for (int64_t i = 0; matrix && i < length; i++) {
        const int64_t begin = i * extent / length, end = divide_up((i + 1) * extent, length);
        for (int64_t source = begin; source < end; source++)
            store_float(matrix, dtype, source * length + i, 1 / (double)(end - begin));
    }
    x = add_transpose(writer, x, rank, axis, rank - 1);
    x = NODE(writer, "MatMul", x, add_values(writer, dtype, 2, (int64_t[]){extent, length}, matrix));
    return add_transpose(writer, x, rank, axis, rank - 1);
}

static Name pool_adaptively(Writer *writer, const char *kind, int dims) {
    const Spec *from = input_spec(writer, 0), *to = output_spec(writer, 0);
    const int first = from->rank - dims;
    bool global = true, fixed = true, even = true;
    int64_t size[MAX_SPATIAL];
    for (int axis = first; axis < from->rank; axis++) {
        global &= sizes_agree(writer, output_extent(writer, 0, axis), same_size(1));
        fixed &=
            !size_varies(writer, input_extent(writer, 0, axis)) && !size_varies(writer, output_extent(writer, 0, axis));
        even &= from->shape[axis] % to->shape[axis] == 0;
        size[axis - first] = from->shape[axis] / to->shape[axis];
    }
    if (output_is_needed(writer, 1) || !(global || (fixed && (even || strcmp(kind, "AveragePool") == 0))))
        return cannot(writer, output_is_needed(writer, 1) ? "with indices"
                              : fixed                     ? "with uneven windows"
                                                          : "of dynamic axes to more than one pixel");
    Name y = batch_of(writer, dims);
    if (global || even)
        y = NODE(writer, global ? make_name(writer, "Global%s", kind) : kind, y);
    if (even && !global) {
        set_ints(writer, "kernel_shape", size, dims);
        set_ints(writer, "strides", size, dims);
    }
    for (int axis = 0; !even && axis < dims; axis++)
        y = average_unevenly(writer, y, dims + 2, axis + 2, from->shape[first + axis], to->shape[first + axis]);
    return like_batch(writer, y, dims);
}

static Name write_adaptive_pool(Writer *writer) {
    return pool_adaptively(writer, writer->rule->text, dims_of(writer, "output_size"));
}

// By `scales`, or without them to the output's shape.
static Name add_resize(Writer *writer, const float *scales, const char *mode, const char *coordinates) {
    const int64_t rank = input_spec(writer, 0)->rank;
    Name x = input_name(writer, 0);
    x = scales ? NODE(writer, "Resize", x, "", add_values(writer, BK_F32, 1, &rank, scales))
               : NODE(writer, "Resize", x, "", "", add_output_shape(writer, false));
    set_text(writer, "mode", mode);
    set_text(writer, "coordinate_transformation_mode", coordinates);
    return x;
}

// Runtimes round a fractional position each in their own way, so the sources are listed.
static Name gather_nearest(Writer *writer) {
    Scope *scope = writer->scope;
    const Spec *from = input_spec(writer, 0);
    Name y = input_name(writer, 0);
    for (int axis = 2; axis < from->rank; axis++) {
        int64_t shape[MAX_RANK] = {1, 1}; // the other extents stay, since the rounding may depend on them
        memcpy(shape + 2, from->shape + 2, (size_t)(from->rank - 2) * sizeof *shape);
        Tensor *line = FORMULA(scope, "i: i", positions_along(scope, from->device, from->rank, axis, shape[axis]));
        line = call_op(scope, writer->call->op, TENSORS(expand(scope, line, from->rank, shape)), writer->call->attrs);
        for (int other = 2; other < from->rank; other++)
            line = other == axis ? line : slice(scope, line, other, 0, 1, 1);
        y = NODE(writer, "Gather", y, add_tensor(writer, NULL, RESHAPE(scope, line, -1)));
        set_int(writer, "axis", axis);
    }
    return y;
}

static Name write_interpolate(Writer *writer) {
    enum { NEAREST, NEAREST_EXACT, AREA, CUBIC = 6 };
    const Attrs attrs = writer->call->attrs;
    const Spec *from = input_spec(writer, 0), *to = output_spec(writer, 0);
    const int64_t mode = attr_int(attrs, "mode");
    const bool corners = attr_int(attrs, "align_corners"), antialias = attr_int(attrs, "antialias");
    const Attr *factors = attr_given(attrs, "scale_factor") ? attr_find(attrs, "scale_factor") : NULL;
    float scales[MAX_RANK] = {1, 1};
    bool fixed = true, multiples = true;
    for (int axis = 2; axis < from->rank; axis++) {
        scales[axis] = factors ? (float)factors->floats[factors->count > 1 ? axis - 2 : 0] : 1;
        multiples &= factors ? scales[axis] == truncf(scales[axis]) : to->shape[axis] % from->shape[axis] == 0;
        fixed &=
            !size_varies(writer, input_extent(writer, 0, axis)) && !size_varies(writer, output_extent(writer, 0, axis));
        if (fixed && (mode != CUBIC || antialias) && to->shape[axis] == from->shape[axis])
            scales[axis] = 1;
    }
    if (mode == AREA)
        return pool_adaptively(writer, "AveragePool", from->rank - 2);
    if (mode < AREA && fixed && !multiples)
        return gather_nearest(writer);
    if (antialias && (writer->opset < 18 || corners))
        return cannot(writer, "with antialias before opset 18, or with align_corners");
    const bool by_scales = factors && (multiples || !(attr_int(attrs, "recompute_scale_factor") || (corners && fixed)));
    Name y = add_resize(writer, by_scales ? scales : NULL,
                        mode < AREA     ? "nearest"
                        : mode == CUBIC ? "cubic"
                                        : "linear",
                        mode == NEAREST ? "asymmetric"
                        : corners       ? "align_corners"
                                        : "half_pixel");
    if (mode < AREA)
        set_text(writer, "nearest_mode", mode == NEAREST ? "floor" : "round_prefer_ceil");
    if (antialias) {
        set_int(writer, "antialias", 1);
        set_int(writer, "exclude_outside", 1);
        set_float(writer, "cubic_coeff_a", -0.5);
    }
    return y;
}

const ExportRule window_rules[] = {
    {"adaptive_avg_pool", write_adaptive_pool, "AveragePool"},
    {"adaptive_max_pool", write_adaptive_pool, "MaxPool"},
    {"avg_pool", write_pool, "AveragePool"},
    {"conv", write_conv},
    {"conv_transpose", write_conv_transpose, .varying = "output_size"},
    {"interpolate", write_interpolate, .varying = "size"},
    {"max_pool", write_pool, "MaxPool"},
    {"max_unpool", write_max_unpool, .varying = "output_size"},
    {"pad", write_pad, .varying = "pad"},
    {0},
};
