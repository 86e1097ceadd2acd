// Rules for products, normalisation and reductions.
#include "core/onnx/export/writer.h"
#include "core/ops/einsum.h"
#include "core/ops/window.h"

static DType result_type(const Writer *writer) { return output_spec(writer, 0)->dtype; }
static Name data(Writer *writer, int position) { return input_as(writer, position, result_type(writer)); }
static Name attr_scalar(Writer *writer, const char *name) {
    return add_scalar(writer, result_type(writer), attr_float(writer->call->attrs, name));
}

static Name write_matmul(Writer *writer) {
    Name a = data(writer, 0);
    return NODE(writer, "MatMul", a, data(writer, 1));
}

// Leaves out the axes of one operand that are broadcast, for which ONNX's own shape inference would keep the size 1.
static Name without_broadcast_axes(Writer *writer, const Equation *equation, int operand, Subscripts *kept) {
    const Subscripts *axes = &equation->inputs[operand];
    int64_t dropped[MAX_RANK];
    int drop_count = 0;
    for (int axis = 0; axis < axes->count; axis++) {
        bool is_wider_elsewhere = false;
        for (int i = 0; i < writer->call->input_count; i++)
            for (int other = 0; other < equation->inputs[i].count; other++)
                is_wider_elsewhere |= equation->inputs[i].labels[other] == axes->labels[axis] &&
                                      input_extent(writer, i, other) != constant(writer, 1);
        if (is_wider_elsewhere && input_extent(writer, operand, axis) == constant(writer, 1))
            dropped[drop_count++] = axis;
        else
            kept->labels[kept->count++] = axes->labels[axis];
    }
    Name x = data(writer, operand);
    return drop_count ? NODE(writer, "Squeeze", x, add_ints(writer, dropped, drop_count)) : x;
}

// Every axis gets a small letter, and the output is stated, since runtimes differ on the rest of the notation.
static Name write_einsum(Writer *writer) {
    const int count = writer->call->input_count;
    Equation equation;
    int ranks[MAX_OPERANDS_OF_EINSUM];
    Name operands[MAX_OPERANDS_OF_EINSUM];
    for (int i = 0; i < count; i++)
        ranks[i] = input_spec(writer, i)->rank;
    if (!equation_parse(writer->scope, attr_find(writer->call->attrs, "equation")->string, ranks, count, &equation))
        return "";
    char letters[LABEL_COUNT] = {0}, next = 'a';
    Name text = "";
    for (int i = 0; i <= count; i++) {
        Subscripts kept = {0};
        if (i < count)
            operands[i] = without_broadcast_axes(writer, &equation, i, &kept);
        const Subscripts *axes = i < count ? &kept : &equation.output;
        char word[MAX_RANK + 1] = "";
        for (int axis = 0; axis < axes->count; axis++) {
            char *letter = &letters[axes->labels[axis]];
            if (!*letter && next > 'z')
                return cannot(writer, "with over 26 subscripts");
            word[axis] = *letter = *letter ? *letter : next++;
        }
        text = make_name(writer, "%s%s%s", text, i == count ? "->" : i ? "," : "", word);
    }
    Name y = add_node(writer, "Einsum", operands, count);
    set_text(writer, "equation", text);
    return y;
}

static Name write_linear(Writer *writer) {
    Name x = data(writer, 0), weight = data(writer, 1), bias = data(writer, 2);
    if (input_spec(writer, 0)->rank == 2) {
        x = NODE(writer, "Gemm", x, weight, bias);
        set_int(writer, "transB", 1);
        return x;
    }
    x = NODE(writer, "MatMul", x, add_transpose(writer, weight, 2, 0, 1));
    return bias ? NODE(writer, "Add", x, bias) : x;
}

static Name write_addmm(Writer *writer) {
    Name c = data(writer, 0), a = data(writer, 1);
    c = NODE(writer, "Gemm", a, data(writer, 2), c);
    set_float(writer, "alpha", attr_float(writer->call->attrs, "alpha"));
    set_float(writer, "beta", attr_float(writer->call->attrs, "beta"));
    return c;
}

static Name write_baddbmm(Writer *writer) {
    const DType dtype = result_type(writer);
    const double alpha = attr_float(writer->call->attrs, "alpha"), beta = attr_float(writer->call->attrs, "beta");
    Name first = data(writer, 1), second = data(writer, 2), y = NODE(writer, "MatMul", first, second);
    if (alpha != 1)
        y = NODE(writer, "Mul", y, add_scalar(writer, dtype, alpha));
    if (beta == 0)
        return y;
    Name x = data(writer, 0);
    return NODE(writer, "Add", y, beta == 1 ? x : NODE(writer, "Mul", x, add_scalar(writer, dtype, beta)));
}

// A vector with an axis of size 1 for each that follows the channels.
static Name along_channels(Writer *writer, Name vector) {
    const int rank = input_spec(writer, 0)->rank;
    return vector && rank > 2
               ? NODE(writer, "Unsqueeze", vector, add_ints(writer, (int64_t[]){1, 2, 3, 4, 5, 6}, rank - 2))
               : vector;
}

static Name write_prelu(Writer *writer) {
    Name x = data(writer, 0), slope = data(writer, 1);
    return NODE(writer, "PRelu", x, input_spec(writer, 1)->rank ? along_channels(writer, slope) : slope);
}

static Name write_glu(Writer *writer) {
    const int axis = dim_attr(writer, "dim", input_spec(writer, 0)->rank);
    Name half = NODE(writer, "Split", data(writer, 0)), gate = add_output(writer);
    set_int(writer, "axis", axis);
    if (writer->opset >= 18)
        set_int(writer, "num_outputs", 2);
    return NODE(writer, "Mul", half, NODE(writer, "Sigmoid", gate));
}

static Name filled_vector(Writer *writer, Symbol extent, double value) {
    const DType dtype = result_type(writer);
    if (varies(writer, extent)) {
        Name one = add_scalar(writer, dtype, value);
        return NODE(writer, "Expand", one, add_symbol(writer, extent));
    }
    const int64_t length = symbol_example(writer->symbols, extent);
    void *values = scope_allocate(writer->scope, (size_t)length, (size_t)dtype_size(dtype));
    for (int64_t i = 0; values && i < length; i++)
        store_float(values, dtype, i, value);
    return add_values(writer, dtype, 1, &length, values);
}

static Name with_epsilon(Writer *writer, Name node) {
    set_float(writer, "epsilon", attr_float(writer->call->attrs, "eps"));
    return node;
}

static Name scale_and_shift(Writer *writer, Name y, Name scale, Name shift) {
    y = scale ? NODE(writer, "Mul", y, scale) : y;
    return shift ? NODE(writer, "Add", y, shift) : y;
}

static Name standardized(Writer *writer, Name x, uint32_t axes) {
    x = NODE(writer, "Sub", x, add_reduction(writer, "ReduceMean", x, axes, true));
    Name variance = add_reduction(writer, "ReduceMean", NODE(writer, "Mul", x, x), axes, true);
    return NODE(writer, "Div", x, NODE(writer, "Sqrt", NODE(writer, "Add", variance, attr_scalar(writer, "eps"))));
}

// Inputs `position` and the next are the scale and the shift.
static Name affine_channels(Writer *writer, Name y, int position) {
    Name scale = along_channels(writer, data(writer, position));
    return scale_and_shift(writer, y, scale, along_channels(writer, data(writer, position + 1)));
}

static Name write_channel_norm(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    const bool instance = has_attr(attrs, "use_input_stats"),
               from_input = attr_int(attrs, instance ? "use_input_stats" : "training");
    const int rank = input_spec(writer, 0)->rank;
    if (from_input && !instance)
        return affine_channels(writer, standardized(writer, data(writer, 0), all_axes(rank) & ~AXIS(1)), 3);
    if (instance && attr_given(attrs, "dims") && attr_int(attrs, "dims") != rank - 2)
        return cannot(writer, "without a batch axis");
    Name x = data(writer, 0);
    Name scale = has_input(writer, 3) ? data(writer, 3) : filled_vector(writer, input_extent(writer, 0, 1), 1);
    Name bias = has_input(writer, 4) ? data(writer, 4) : filled_vector(writer, input_extent(writer, 0, 1), 0);
    if (from_input)
        return with_epsilon(writer, NODE(writer, "InstanceNormalization", x, scale, bias));
    Name mean = data(writer, 1);
    return with_epsilon(writer, NODE(writer, "BatchNormalization", x, scale, bias, mean, data(writer, 2)));
}

static Name shaped_like(Writer *writer, Name y, Name x) { return NODE(writer, "Reshape", y, NODE(writer, "Shape", x)); }

static Name write_group_norm(Writer *writer) {
    if (!shape_product(input_spec(writer, 0)->shape, input_spec(writer, 0)->rank))
        return cannot(writer, "of an empty tensor");
    const int64_t groups = attr_int(writer->call->attrs, "num_groups");
    Name x = data(writer, 0), y = NODE(writer, "Reshape", x, INTS(writer, 0, groups, -1));
    Name ones = filled_vector(writer, constant(writer, groups), 1);
    y = with_epsilon(
        writer, NODE(writer, "InstanceNormalization", y, ones, filled_vector(writer, constant(writer, groups), 0)));
    return affine_channels(writer, shaped_like(writer, y, x), 1);
}

static Name write_layer_norm(Writer *writer) {
    const int rank = input_spec(writer, 0)->rank,
              first = rank - attr_find(writer->call->attrs, "normalized_shape")->count;
    const uint32_t axes = all_axes(rank) & ~all_axes(first);
    Name x = data(writer, 0), scale = data(writer, 1), shift = data(writer, 2);
    if (writer->opset >= 17 && scale) {
        x = with_epsilon(writer, NODE(writer, "LayerNormalization", x, scale, shift));
        set_int(writer, "axis", first);
        return x;
    }
    return scale_and_shift(writer, standardized(writer, x, axes), scale, shift);
}

static Name write_local_response_norm(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    if (attr_int(attrs, "size") % 2 == 0)
        return cannot(writer, "of even size");
    const bool images = input_spec(writer, 0)->rank == 4; // ONNX Runtime takes nothing else
    Name x = data(writer, 0),
         y = NODE(writer, "LRN", images ? x : NODE(writer, "Reshape", x, INTS(writer, 0, 0, -1, 1)));
    set_int(writer, "size", attr_int(attrs, "size"));
    set_float(writer, "alpha", attr_float(attrs, "alpha"));
    set_float(writer, "beta", attr_float(attrs, "beta"));
    set_float(writer, "bias", attr_float(attrs, "k"));
    return images ? y : shaped_like(writer, y, x);
}

static uint32_t axes_of(const Writer *writer) {
    const int rank = input_spec(writer, 0)->rank;
    return attr_axes(writer->scope, writer->call->attrs, "dim", rank) & all_axes(rank);
}

static bool keeps_axes(const Writer *writer) { return attr_int(writer->call->attrs, "keepdim"); }

// Reductions take no bools, and the extreme of no integers is far from 0 and 1.
static Name write_logical_reduction(Writer *writer) {
    Name x = add_cast(writer, input_as(writer, 0, BK_BOOL), BK_BOOL, BK_I32);
    x = add_reduction(writer, writer->rule->text, x, axes_of(writer), keeps_axes(writer));
    return add_cast(writer, NODE(writer, "Greater", x, add_scalar(writer, BK_I32, 0)), BK_BOOL, result_type(writer));
}

static Name write_reduction(Writer *writer) {
    if (result_type(writer) == BK_BOOL)
        return write_logical_reduction(writer);
    const DType dtype = result_type(writer), wide = widened_type(dtype);
    Name x = add_cast(writer, data(writer, 0), dtype, wide);
    return add_cast(writer, add_reduction(writer, writer->rule->text, x, axes_of(writer), keeps_axes(writer)), wide,
                    dtype);
}

// ONNX leaves the mean of nothing undefined, and ONNX Runtime makes it 0. Where a cut may be empty, 0 / 0 gives NaN.
static Name write_mean(Writer *writer) {
    Symbols *symbols = writer->symbols;
    Symbol least = constant(writer, 1);
    for (int axis = 0; axis < input_spec(writer, 0)->rank; axis++) {
        const Symbol extent = input_extent(writer, 0, axis);
        if (axes_of(writer) & AXIS(axis) && symbol_has_operands(symbol_node(symbols, extent)))
            least = symbol_min(symbols, least, extent);
    }
    Name y = write_reduction(writer);
    return symbol_varies(symbols, least) ? NODE(writer, "Div", y, add_number(writer, least, result_type(writer))) : y;
}

static Name add_norm(Writer *writer, Name x, bool keeps) {
    const double p = attr_float(writer->call->attrs, "p");
    if (p != 1 && p != 2)
        return cannot(writer, "with p other than 1 or 2");
    return add_reduction(writer, p == 1 ? "ReduceL1" : "ReduceL2", x, axes_of(writer), keeps);
}

static Name write_norm(Writer *writer) { return add_norm(writer, data(writer, 0), keeps_axes(writer)); }

static Name write_normalize(Writer *writer) {
    Name x = data(writer, 0), norm = add_norm(writer, x, true);
    return NODE(writer, "Div", x, NODE(writer, "Max", norm, attr_scalar(writer, "eps")));
}

static Name write_spread(Writer *writer) {
    const uint32_t axes = axes_of(writer);
    Name x = data(writer, 0), mean = add_reduction(writer, "ReduceMean", x, axes, true),
         centred = NODE(writer, "Sub", x, mean);
    Name y = add_reduction(writer, "ReduceMean", NODE(writer, "Mul", centred, centred), axes, keeps_axes(writer));
    if (attr_float(writer->call->attrs, "correction") != 0) {
        Symbols *symbols = writer->symbols;
        Symbol count = constant(writer, 1);
        for (int axis = 0; axis < input_spec(writer, 0)->rank; axis++)
            count = axes & AXIS(axis) ? symbol_mul(symbols, count, input_extent(writer, 0, axis)) : count;
        const Symbol freedom = symbol_sub(symbols, count, attr_symbol(writer, "correction", 0));
        const Symbol factor = symbol_div(symbols, count, symbol_max(symbols, freedom, constant(writer, 0)));
        y = NODE(writer, "Mul", y, add_number(writer, factor, result_type(writer)));
    }
    if (output_is_needed(writer, 1))
        set_output(writer, 1, add_reduction(writer, "ReduceMean", x, axes, keeps_axes(writer)));
    return writer->rule->text ? NODE(writer, writer->rule->text, y) : y;
}

static Name add_search(Writer *writer, const char *kind) {
    const int rank = input_spec(writer, 0)->rank;
    const bool flat = !attr_given(writer->call->attrs, "dim");
    if (!rank || (flat ? keeps_axes(writer) : attr_find(writer->call->attrs, "dim")->count != 1))
        return cannot(writer, "over several axes or none");
    Name x = input_as(writer, 0, widened_type(input_spec(writer, 0)->dtype));
    x = NODE(writer, kind, flat ? NODE(writer, "Reshape", x, INTS(writer, -1)) : x);
    set_int(writer, "axis", flat ? 0 : dim_attr(writer, "dim", rank));
    set_int(writer, "keepdims", keeps_axes(writer));
    return x;
}

static Name write_search(Writer *writer) { return add_search(writer, writer->rule->text); }

static Name write_extreme(Writer *writer) {
    if (output_is_needed(writer, 1))
        set_output(writer, 1, add_search(writer, strcmp(writer->rule->op, "max") == 0 ? "ArgMax" : "ArgMin"));
    return output_is_needed(writer, 0) ? write_reduction(writer) : "";
}

static Name write_softmax(Writer *writer) {
    Name y = NODE(writer, writer->rule->text, data(writer, 0));
    set_int(writer, "axis", dim_attr(writer, "dim", input_spec(writer, 0)->rank));
    return y;
}

static Name write_cumsum(Writer *writer) {
    Name x = data(writer, 0);
    return NODE(writer, "CumSum", x, add_scalar(writer, BK_I64, dim_attr(writer, "dim", input_spec(writer, 0)->rank)));
}

static Name write_top_k(Writer *writer) {
    const DType dtype = result_type(writer), wide = widened_type(dtype);
    Name x = input_as(writer, 0, wide);
    x = NODE(writer, "TopK", x, add_symbol(writer, attr_symbol(writer, "k", 0)));
    set_output(writer, 1, add_output(writer));
    set_int(writer, "axis", dim_attr(writer, "dim", input_spec(writer, 0)->rank));
    set_int(writer, "largest", attr_int(writer->call->attrs, "largest"));
    return add_cast(writer, x, wide, dtype);
}

const ExportRule network_rules[] = {
    {"addmm", write_addmm},
    {"baddbmm", write_baddbmm},
    {"all", write_logical_reduction, "ReduceMin"},
    {"amax", write_reduction, "ReduceMax"},
    {"amin", write_reduction, "ReduceMin"},
    {"any", write_logical_reduction, "ReduceMax"},
    {"argmax", write_search, "ArgMax"},
    {"argmin", write_search, "ArgMin"},
    {"batch_norm", write_channel_norm},
    {"bmm", write_matmul},
    {"cumsum", write_cumsum},
    {"dot", write_matmul},
    {"einsum", write_einsum},
    {"glu", write_glu},
    {"group_norm", write_group_norm},
    {"instance_norm", write_channel_norm},
    {"layer_norm", write_layer_norm, .varying = "normalized_shape"},
    {"linear", write_linear},
    {"local_response_norm", write_local_response_norm},
    {"log_softmax", write_softmax, "LogSoftmax"},
    {"logsumexp", write_reduction, "ReduceLogSumExp"},
    {"matmul", write_matmul},
    {"max", write_extreme, "ReduceMax"},
    {"mean", write_mean, "ReduceMean"},
    {"min", write_extreme, "ReduceMin"},
    {"mm", write_matmul},
    {"mv", write_matmul},
    {"norm", write_norm},
    {"normalize", write_normalize},
    {"prelu", write_prelu},
    {"prod", write_reduction, "ReduceProd"},
    {"softmax", write_softmax, "Softmax"},
    {"std", write_spread, "Sqrt"},
    {"std_mean", write_spread, "Sqrt"},
    {"sum", write_reduction, "ReduceSum"},
    {"topk", write_top_k, .varying = "k"},
    {"var", write_spread},
    {"var_mean", write_spread},
    {0},
};
