// Rules for convolution, pooling and padding.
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

Geometry read_geometry(Writer *writer, int dims, int weight) {
    const Attrs attrs = writer->call->attrs;
    Geometry geometry = {dims, .window.dilation = {1, 1, 1, 1, 1, 1}};
    for (int axis = 0; axis < dims && has_input(writer, weight); axis++)
        geometry.window.size[axis] = fixed(writer, input_extent(writer, weight, axis + 2));
    if (!has_input(writer, weight))
        attr_ints(writer->scope, attrs, "kernel_size", dims, geometry.window.size);
    attr_ints(writer->scope, attrs, attr_given(attrs, "stride") ? "stride" : "kernel_size", dims,
              geometry.window.stride);
    if (has_attr(attrs, "dilation"))
        attr_ints(writer->scope, attrs, "dilation", dims, geometry.window.dilation);
    read_padding(writer->scope, attrs, &geometry);
    return geometry;
}

void set_window_steps(Writer *writer, const Geometry *geometry) {
    int64_t pads[2 * MAX_SPATIAL];
    const int dims = geometry->dims;
    for (int axis = 0; axis < dims; axis++) {
        pads[axis] = geometry->window.pad_before[axis];
        pads[dims + axis] = geometry->pad_after[axis];
    }
    set_ints(writer, "strides", geometry->window.stride, dims);
    set_ints(writer, "pads", pads, 2 * dims);
    if (has_attr(writer->call->attrs, "dilation"))
        set_ints(writer, "dilations", geometry->window.dilation, dims);
}

static void set_geometry(Writer *writer, const Geometry *geometry) {
    set_ints(writer, "kernel_shape", geometry->window.size, geometry->dims);
    set_window_steps(writer, geometry);
}

// Pad has no such mode before opset 19.
static Name wrap_by_slices(Writer *writer, Name x, const Symbol *pads, int rank) {
    const Symbol zero = constant(writer, 0);
    for (int axis = 0; axis < rank; axis++) {
        if (pads[axis] == zero && pads[rank + axis] == zero)
            continue;
        const Symbol extent = input_extent(writer, 0, axis + input_spec(writer, 0)->rank - rank);
        Name tail = add_slice(writer, x, axis, symbol_sub(writer->symbols, extent, pads[axis]), extent);
        x = NODE(writer, "Concat", tail, x, add_slice(writer, x, axis, zero, pads[rank + axis]));
        set_int(writer, "axis", axis);
    }
    return x;
}

// `pads` has the amounts before each axis, then those after.
static Name add_pad(Writer *writer, Name x, const Symbol *pads, int rank, PadMode mode, double value) {
    static const char *const modes[] = {"constant", "reflect", "edge", "wrap"};
    if (mode == PAD_CIRCULAR && writer->opset < 19)
        return wrap_by_slices(writer, x, pads, rank);
    Name amounts = add_symbols(writer, pads, 2 * rank);
    const DType dtype = input_spec(writer, 0)->dtype, wide = dtype_size(dtype) == 2 ? widened_type(dtype) : dtype;
    x = add_cast(writer, x, dtype, wide);
    x = NODE(writer, "Pad", x, amounts, value == 0 ? NULL : add_scalar(writer, wide, value));
    set_text(writer, "mode", modes[mode]);
    return add_cast(writer, x, wide, dtype);
}

static void clear_pads(const Writer *writer, Symbol pads[2 * MAX_RANK]) {
    for (int i = 0; i < 2 * MAX_RANK; i++)
        pads[i] = constant(writer, 0);
}

static Name write_pad(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const int rank = input_spec(writer, 0)->rank;
    const PadMode mode = (PadMode)attr_int(attrs, "mode");
    Symbol pads[2 * MAX_RANK];
    clear_pads(writer, pads);
    for (int i = 0; i < attr_find(attrs, "pad")->count; i++) {
        const Symbol amount = pads[i % 2 * rank + rank - 1 - i / 2] = attr_symbol(writer, "pad", i);
        if (mode != PAD_CONSTANT && symbol_decide(writer->symbols, SYMBOL_LESS, amount, constant(writer, 0)))
            return cannot(writer, "that crops in a mode other than constant");
    }
    return add_pad(writer, input_name(writer, 0), pads, rank, mode, attr_float(attrs, "value"));
}

// Takes the padding out of the geometry. `x` has a batch axis.
static Name pad_beforehand(Writer *writer, Name x, Geometry *geometry, PadMode mode) {
    const int rank = geometry->dims + 2;
    Symbol pads[2 * MAX_RANK];
    clear_pads(writer, pads);
    for (int axis = 0; axis < geometry->dims; axis++) {
        pads[axis + 2] = constant(writer, geometry->window.pad_before[axis]);
        pads[rank + axis + 2] = constant(writer, geometry->pad_after[axis]);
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
    Geometry geometry = read_geometry(writer, dims, 1);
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
    Geometry geometry = read_geometry(writer, dims, 1);
    const Window *window = &geometry.window;
    int64_t extra[MAX_SPATIAL];
    Symbol zeros[2 * MAX_RANK];
    clear_pads(writer, zeros);
    bool lengthens = false, crops[MAX_SPATIAL];
    for (int axis = 0; axis < dims; axis++) {
        const int64_t stride = window->stride[axis];
        const int64_t shift = window_span(window, axis) - stride - window->pad_before[axis] - geometry.pad_after[axis];
        const Symbol least = symbol_line(writer->symbols, input_extent(writer, 0, first + axis), stride, shift);
        const Symbol wanted = symbol_sub(writer->symbols, output_extents(writer, 0)[first + axis], least);
        // An output_size that varies is cut from the largest that the op allows.
        crops[axis] = varies(writer, wanted);
        const int64_t rest = crops[axis] ? MAX(stride, window->dilation[axis]) - 1 : fixed(writer, wanted);
        // ONNX Runtime takes less than a stride of it. A zero after the input stands for each whole one.
        extra[axis] = rest % stride;
        zeros[dims + 2 + axis + 2] = constant(writer, rest / stride);
        lengthens |= rest >= stride;
    }
    Name x = batch_of(writer, dims);
    x = lengthens ? add_pad(writer, x, zeros, dims + 2, PAD_CONSTANT, 0) : x;
    Name y = convolve(writer, "ConvTranspose", x, &geometry);
    set_ints(writer, "output_padding", extra, dims);
    for (int axis = 0; axis < dims; axis++)
        if (crops[axis])
            y = add_slice(writer, y, axis + 2, constant(writer, 0), output_extents(writer, 0)[first + axis]);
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
    Name extents = add_slice(writer, NODE(writer, "Shape", x), 0, constant(writer, 2), constant(writer, dims + 2));
    return NODE(writer, "Mod", indices, add_reduction(writer, "ReduceProd", extents, AXIS(0), false));
}

static Name write_pool(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const int dims = dims_of(writer, "kernel_size");
    if (attr_given(attrs, "divisor_override"))
        return cannot(writer, "with divisor_override");
    if (pools_globally(writer->graph, writer->call, dims))
        return pool_adaptively(writer, writer->rule->text, dims);
    for (int axis = 0; axis < dims; axis++)
        fixed(writer, attr_symbol(writer, "kernel_size", axis));
    Geometry geometry = read_geometry(writer, dims, 1);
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
    Name zero = add_scalar(writer, input_spec(writer, 0)->dtype, 0), shape = add_output_shape(writer);
    Name rows = input_spec(writer, 0)->rank == dims + 2 ? INTS(writer, 0, 0, -1) : INTS(writer, 0, -1);
    Name y = NODE(writer, "Reshape", NODE(writer, "Expand", zero, shape), rows);
    Name indices = NODE(writer, "Reshape", input_name(writer, 1), rows);
    y = NODE(writer, "ScatterElements", y, indices, NODE(writer, "Reshape", input_name(writer, 0), rows));
    set_int(writer, "axis", -1);
    return NODE(writer, "Reshape", y, shape);
}

static Name add_fixed_averages(Writer *writer, int64_t extent, int64_t length) {
    const DType dtype = input_spec(writer, 0)->dtype;
    void *matrix = scope_allocate(writer->scope, (size_t)(extent * length), (size_t)dtype_size(dtype));
    for (int64_t i = 0; matrix && i < length; i++) {
        const int64_t begin = i * extent / length, end = divide_up((i + 1) * extent, length);
        for (int64_t source = begin; source < end; source++)
            store_float(matrix, dtype, source * length + i, 1 / (double)(end - begin));
    }
    return add_values(writer, dtype, 2, (int64_t[]){extent, length}, matrix);
}

// Source s is in window i if [s, s + 1) * length overlaps [i, i + 1) * extent.
static Name add_averages(Writer *writer, Symbol extent, Symbol length) {
    if (!varies(writer, extent) && !varies(writer, length))
        return add_fixed_averages(writer, fixed(writer, extent), fixed(writer, length));
    Name from = add_symbol(writer, extent), to = add_symbol(writer, length);
    Name sources = NODE(writer, "Mul", add_positions(writer, extent, BK_I64), to);
    sources = NODE(writer, "Unsqueeze", sources, INTS(writer, 1));
    Name ahead = NODE(writer, "Sub", sources, NODE(writer, "Mul", add_positions(writer, length, BK_I64), from));
    Name starts_before_end = NODE(writer, "Less", ahead, from);
    Name inside = NODE(writer, "And", starts_before_end, NODE(writer, "Less", NODE(writer, "Neg", ahead), to));
    const DType dtype = input_spec(writer, 0)->dtype, lane = dtype_lane(dtype);
    inside = add_cast(writer, inside, BK_BOOL, lane);
    Name shares = NODE(writer, "Div", inside, add_reduction(writer, "ReduceSum", inside, AXIS(0), true));
    return add_cast(writer, shares, lane, dtype);
}

// Uneven windows along an axis, as a product with a matrix.
static Name average_unevenly(Writer *writer, Name x, int rank, int axis, Symbol extent, Symbol length) {
    if (extent == length)
        return x;
    x = add_transpose(writer, x, rank, axis, rank - 1);
    x = NODE(writer, "MatMul", x, add_averages(writer, extent, length));
    return add_transpose(writer, x, rank, axis, rank - 1);
}

Name pool_adaptively(Writer *writer, const char *kind, int dims) {
    const int first = input_spec(writer, 0)->rank - dims;
    const bool averages = strcmp(kind, "AveragePool") == 0;
    const Symbol *to = output_extents(writer, 0) + first;
    bool global = true, even = true;
    int64_t size[MAX_SPATIAL];
    for (int axis = 0; axis < dims; axis++)
        global &= to[axis] == constant(writer, 1);
    for (int axis = 0; axis < dims && !global; axis++) {
        const Symbol from = input_extent(writer, 0, first + axis);
        if (averages && (varies(writer, from) || varies(writer, to[axis]))) {
            even = false;
            continue;
        }
        size[axis] = fixed(writer, from) / fixed(writer, to[axis]);
        even &= size[axis] * fixed(writer, to[axis]) == fixed(writer, from);
    }
    if (output_is_needed(writer, 1) || !(even || averages))
        return cannot(writer, output_is_needed(writer, 1) ? "with indices" : "with uneven windows");
    Name y = batch_of(writer, dims);
    if (even)
        y = NODE(writer, global ? make_name(writer, "Global%s", kind) : kind, y);
    if (even && !global) {
        set_ints(writer, "kernel_shape", size, dims);
        set_ints(writer, "strides", size, dims);
    }
    for (int axis = 0; !even && axis < dims; axis++)
        y = average_unevenly(writer, y, dims + 2, axis + 2, input_extent(writer, 0, first + axis), to[axis]);
    return like_batch(writer, y, dims);
}

static Name write_adaptive_pool(Writer *writer) {
    return pool_adaptively(writer, writer->rule->text, dims_of(writer, "output_size"));
}

const ExportRule window_rules[] = {
    {"adaptive_avg_pool", write_adaptive_pool, "AveragePool", "output_size"},
    {"adaptive_max_pool", write_adaptive_pool, "MaxPool"},
    {"avg_pool", write_pool, "AveragePool", "kernel_size"},
    {"conv", write_conv},
    {"conv_transpose", write_conv_transpose, .varying = "output_size"},
    {"interpolate", write_interpolate, .varying = "size scale_factor"},
    {"max_pool", write_pool, "MaxPool", "kernel_size"},
    {"max_unpool", write_max_unpool, .varying = "output_size"},
    {"pad", write_pad, .varying = "pad"},
    {0},
};
