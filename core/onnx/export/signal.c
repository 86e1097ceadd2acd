// Rules for Fourier transforms and complex numbers, which are pairs in a file as they are in a graph.
#include "core/graph/signal_extents.h"
#include "core/onnx/export/writer.h"

enum { DFT_OPSET = 17, AXIS_AS_INPUT_OPSET = 20 };

static Name concatenated(Writer *writer, Name first, Name second, int axis) {
    Name y = NODE(writer, "Concat", first, second);
    set_int(writer, "axis", axis);
    return y;
}

static Name write_complex(Writer *writer) {
    const Spec *to = output_spec(writer, 0);
    Name parts[2];
    bool alike = input_spec(writer, 0)->rank == input_spec(writer, 1)->rank;
    for (int i = 0; i < 2; i++)
        parts[i] = NODE(writer, "Unsqueeze", input_as(writer, i, to->dtype), INTS(writer, -1));
    for (int axis = 0; alike && axis < to->rank - 1; axis++)
        alike = input_extent(writer, 0, axis) == input_extent(writer, 1, axis);
    for (int i = 0; i < 2 && !alike; i++)
        parts[i] = NODE(writer, "Expand", parts[i], NODE(writer, "Shape", parts[1 - i]));
    return concatenated(writer, parts[0], parts[1], -1);
}

// Cuts the axis to `kept`, and pads it with zeros to `length`.
static Name fitted(Writer *writer, Name x, int rank, int axis, Symbol extent, Symbol kept, Symbol length) {
    Symbol pads[2 * MAX_RANK];
    kept = symbol_min(writer->symbols, kept, extent);
    x = kept == extent ? x : add_slice(writer, x, axis, constant(writer, 0), kept);
    for (int i = 0; i < 2 * rank; i++)
        pads[i] = i == rank + axis ? symbol_sub(writer->symbols, length, kept) : constant(writer, 0);
    return kept == length ? x : NODE(writer, "Pad", x, add_symbols(writer, pads, 2 * rank));
}

// Doubles the frequencies that also stand for their conjugates.
static Name weighted(Writer *writer, Name x, int rank, int axis, Symbol length, DType dtype) {
    const int64_t later_axes[MAX_RANK] = {1, 2, 3, 4, 5, 6, 7};
    Name twice = NODE(writer, "Mul", add_positions(writer, length, BK_I64), add_scalar(writer, BK_I64, 2));
    Name rest = NODE(writer, "Mod", twice, add_number(writer, length, BK_I64));
    Name weights = NODE(writer, "Add", NODE(writer, "Sign", rest), add_scalar(writer, BK_I64, 1));
    weights = NODE(writer, "Unsqueeze", add_cast(writer, weights, BK_I64, dtype),
                   add_ints(writer, later_axes, rank - 1 - axis));
    return NODE(writer, "Mul", x, weights);
}

static Name add_dft(Writer *writer, Name x, int axis, bool inverse, bool one_sided) {
    const bool as_input = writer->opset >= AXIS_AS_INPUT_OPSET;
    x = NODE(writer, "DFT", x, NULL, as_input ? add_scalar(writer, BK_I64, axis) : NULL);
    if (!as_input)
        set_int(writer, "axis", axis);
    set_int(writer, "inverse", inverse);
    set_int(writer, "onesided", one_sided);
    return x;
}

// One DFT for each axis, the last first, which a one-sided transform needs to be real.
static Name write_transform(Writer *writer) {
    if (writer->opset < DFT_OPSET)
        return cannot(writer, "before opset %d", DFT_OPSET);
    Symbols *symbols = writer->symbols;
    const bool is_paired = writer->graph->values.items[writer->call->inputs[0]].handle->is_complex;
    const DType dtype = output_spec(writer, 0)->dtype;
    const int rank = input_spec(writer, 0)->rank + !is_paired;
    const Fourier fourier = fourier_of(writer->scope, writer->call->op, writer->call->attrs, rank - 1);
    if (!fourier.count)
        return cannot(writer, "over no axes");
    Name x = input_as(writer, 0, dtype);
    x = is_paired ? x : NODE(writer, "Unsqueeze", x, INTS(writer, -1));
    Symbol points = constant(writer, 1);
    for (int i = fourier.count - 1; i >= 0; i--) {
        const int axis = fourier.axes[i];
        const Symbol extent = input_extent(writer, 0, axis),
                     length = fourier_length(writer->graph, writer->call, &fourier, i);
        const bool mirrors = fourier.inverse && is_halved(&fourier, i);
        x = fitted(writer, x, rank, axis, extent, mirrors ? halved_length(symbols, length) : length, length);
        x = mirrors ? weighted(writer, x, rank, axis, length, dtype) : x;
        x = add_dft(writer, x, axis, fourier.inverse, is_halved(&fourier, i) && !mirrors);
        points = symbol_mul(symbols, points, length);
    }
    if (fourier.inverse && fourier.one_sided) {
        x = NODE(writer, "Gather", x, add_scalar(writer, BK_I64, 0));
        set_int(writer, "axis", -1);
    }
    const double exponent = scale_exponent(&fourier) + fourier.inverse; // ONNX's inverse has divided already
    if (exponent == 0)
        return x;
    return NODE(writer, "Mul", x,
                NODE(writer, "Pow", add_number(writer, points, dtype), add_scalar(writer, dtype, exponent)));
}

static Name write_shift(Writer *writer) {
    const int rank = input_spec(writer, 0)->rank;
    const uint32_t axes = attr_axes(writer->scope, writer->call->attrs, "dim", rank);
    Name x = input_name(writer, 0);
    for (int axis = 0; axis < rank; axis++) {
        if (!(axes & AXIS(axis)))
            continue;
        const Symbol extent = input_extent(writer, 0, axis);
        const Symbol rounded = symbol_line(writer->symbols, extent, 1, !shift_rounding(writer->call->op));
        const Symbol cut = symbol_floor_div(writer->symbols, rounded, constant(writer, 2));
        Name tail = add_slice(writer, x, axis, cut, extent);
        x = concatenated(writer, tail, add_slice(writer, x, axis, constant(writer, 0), cut), axis);
    }
    return x;
}

static Name write_frequencies(Writer *writer) {
    const Symbol length = attr_symbol(writer, "n", 0),
                 span = symbol_mul(writer->symbols, length, attr_symbol(writer, "d", 0));
    const Name arguments[3] = {add_positions(writer, output_extents(writer, 0)[0], BK_F64),
                               add_number(writer, length, BK_F64), add_number(writer, span, BK_F64)};
    return add_cast(writer, add_expression(writer, writer->rule->text, BK_F64, arguments), BK_F64,
                    output_spec(writer, 0)->dtype);
}

const ExportRule signal_rules[] = {
    {"complex", write_complex},
    {"complex_view", write_complex},
    {"fftfreq", write_frequencies, "Div(Where(Less(Add(x, x), y), x, Sub(x, y)), z)", "n d"},
    {"fftn", write_transform, .varying = "s"},
    {"fftshift", write_shift},
    {"ifftn", write_transform, .varying = "s"},
    {"ifftshift", write_shift},
    {"irfftn", write_transform, .varying = "s"},
    {"rfftfreq", write_frequencies, "Div(x, z)", "n d"},
    {"rfftn", write_transform, .varying = "s"},
    {0},
};
