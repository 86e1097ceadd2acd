// The rule for interpolate. Runtimes round sizes and positions each in their own way, so none of that is left to them.
#include "core/onnx/export/writer.h"

enum { NEAREST, NEAREST_EXACT, AREA, CUBIC = 6 }; // of the attribute "mode"

typedef struct {
    Symbol extent, length;
    Symbol factor; // a float: as it was given, or else length / extent
    bool repeats;  // the length is a fixed multiple of the extent, and the factor is that
} Stretch;

static bool uses_factors(const Writer *writer) {
    return attr_given(writer->call->attrs, "scale_factor") && !attr_int(writer->call->attrs, "recompute_scale_factor");
}

static double real_example(const Writer *writer, Symbol x) { return symbol_node(writer->symbols, x)->example.real; }

static Stretch read_stretch(const Writer *writer, int axis) {
    Symbols *symbols = writer->symbols;
    Stretch stretch = {input_extent(writer, 0, axis), output_extents(writer, 0)[axis]};
    const int64_t times = output_spec(writer, 0)->shape[axis] / input_spec(writer, 0)->shape[axis];
    const bool multiple = stretch.length == symbol_line(symbols, stretch.extent, times, 0);
    stretch.factor = uses_factors(writer) ? attr_symbol(writer, "scale_factor", axis - 2)
                     : multiple           ? symbol_float(symbols, (double)times)
                                          : symbol_div(symbols, stretch.length, stretch.extent);
    stretch.repeats = multiple && stretch.factor == symbol_float(symbols, (double)times);
    return stretch;
}

static Symbol equals(const Writer *writer, Symbol a, Symbol b) {
    return symbol_compare(writer->symbols, SYMBOL_EQUAL, a, b);
}

// The step in the input for one in the result. For the exceptions, see scales_by_ratio() in core/ops/resize.c.
static Symbol nearest_step(const Writer *writer, Stretch stretch) {
    enum { SMALL_IMAGE = 128 };
    Symbols *symbols = writer->symbols;
    const Symbol ratio = symbol_div(symbols, stretch.extent, stretch.length), *to = output_extents(writer, 0);
    if (!uses_factors(writer))
        return ratio;
    const Symbol step = symbol_div(symbols, constant(writer, 1), stretch.factor);
    if (attr_int(writer->call->attrs, "mode") != NEAREST || output_spec(writer, 0)->rank != 4)
        return step;
    const Symbol small =
        symbol_compare(symbols, SYMBOL_LESS_EQUAL, symbol_add(symbols, to[2], to[3]), constant(writer, SMALL_IMAGE));
    const Symbol same = equals(writer, stretch.length, stretch.extent);
    const Symbol doubled = equals(writer, stretch.length, symbol_line(symbols, stretch.extent, 2, 0));
    return symbol_select(symbols, symbol_mul(symbols, small, symbol_max(symbols, same, doubled)), ratio, step);
}

// In single precision, as the kernels do it.
static Name add_nearest_sources(Writer *writer, Stretch stretch) {
    const Symbol step = nearest_step(writer, stretch), last = symbol_line(writer->symbols, stretch.extent, 1, -1);
    const float shift = attr_int(writer->call->attrs, "mode") == NEAREST_EXACT ? 0.5F : 0;
    if (!varies(writer, step) && !varies(writer, last) && !varies(writer, stretch.length)) {
        const int64_t length = fixed(writer, stretch.length), most = fixed(writer, last);
        int64_t *sources = scope_allocate(writer->scope, (size_t)length, sizeof *sources);
        for (int64_t i = 0; sources && i < length; i++)
            sources[i] = MIN((int64_t)(((float)i + shift) * (float)real_example(writer, step)), most);
        return add_values(writer, BK_I64, 1, &length, sources);
    }
    Name at = add_positions(writer, stretch.length, BK_F32);
    at = shift == 0 ? at : NODE(writer, "Add", at, add_scalar(writer, BK_F32, shift));
    at = add_cast(writer, NODE(writer, "Mul", at, add_number(writer, step, BK_F32)), BK_F32, BK_I64);
    return NODE(writer, "Min", at, add_symbol(writer, last));
}

// Resize finds the length from the factor in single precision. Where that gives another, the factor is nudged.
static Symbol smooth_factor(const Writer *writer, Stretch stretch, bool kept_if_same) {
    const double nudge = 0x1p-23, sixteenths = 16; // a factor in whole sixteenths gives exact products
    Symbols *symbols = writer->symbols;
    const double example = real_example(writer, stretch.factor);
    Symbol factor = stretch.factor;
    if (stretch.repeats)
        return factor;
    if (varies(writer, factor) || example * sixteenths != trunc(example * sixteenths)) {
        const Symbol product = symbol_mul(symbols, stretch.extent, symbol_to_single(symbols, factor));
        const Symbol lacking =
            symbol_sub(symbols, stretch.length, symbol_floor(symbols, symbol_to_single(symbols, product)));
        const Symbol change = symbol_mul(symbols, lacking, symbol_float(symbols, nudge));
        factor = symbol_mul(symbols, factor, symbol_add(symbols, constant(writer, 1), change));
    }
    if (!kept_if_same || (!varies(writer, stretch.factor) && example < 1))
        return factor;
    return symbol_select(symbols, equals(writer, stretch.length, stretch.extent), symbol_float(symbols, 1), factor);
}

// By the factors of the spatial axes, or without them to the output's shape.
static Name add_resize(Writer *writer, const Symbol *factors, const char *mode, const char *coordinates) {
    const int64_t rank = input_spec(writer, 0)->rank;
    Symbol all[MAX_RANK];
    float known[MAX_RANK];
    bool any_varies = false;
    for (int axis = 0; factors && axis < rank; axis++) {
        all[axis] = axis < 2 ? symbol_float(writer->symbols, 1) : factors[axis - 2];
        known[axis] = (float)real_example(writer, all[axis]);
        any_varies |= varies(writer, all[axis]);
    }
    Name x = input_name(writer, 0);
    Name scales = any_varies ? add_cast(writer, add_symbols(writer, all, (int)rank), BK_F64, BK_F32)
                  : factors  ? add_values(writer, BK_F32, 1, &rank, known)
                             : "";
    x = NODE(writer, "Resize", x, "", scales, factors ? NULL : add_output_shape(writer));
    set_text(writer, "mode", mode);
    set_text(writer, "coordinate_transformation_mode", coordinates);
    return x;
}

static Name write_nearest(Writer *writer, const Stretch *stretches, int dims, bool repeats) {
    const bool exact = attr_int(writer->call->attrs, "mode") == NEAREST_EXACT;
    Symbol factors[MAX_SPATIAL] = {0};
    for (int axis = 0; axis < dims; axis++) {
        factors[axis] = stretches[axis].factor;
        // A step that single precision rounds down may fall short of a whole position.
        const double step = 1 / real_example(writer, factors[axis]);
        repeats &= exact || (float)step >= step;
    }
    Name y = input_name(writer, 0);
    for (int axis = 0; axis < dims && !repeats; axis++)
        if (factors[axis] != symbol_float(writer->symbols, 1)) {
            y = NODE(writer, "Gather", y, add_nearest_sources(writer, stretches[axis]));
            set_int(writer, "axis", axis + 2);
        }
    if (!repeats)
        return y;
    y = add_resize(writer, factors, "nearest", exact ? "half_pixel" : "asymmetric");
    set_text(writer, "nearest_mode", exact ? "round_prefer_ceil" : "floor");
    return y;
}

// ONNX Runtime copies an input whose shape stays, even if a factor such as 1.01 should move the samples. This is 1 at
// the sizes where that happens, and otherwise 0.
static Symbol would_be_copied(const Writer *writer, const Stretch *stretches, int dims) {
    Symbol all_stay = constant(writer, 1);
    for (int axis = 0; axis < dims; axis++) {
        const Stretch stretch = stretches[axis];
        const double factor = real_example(writer, stretch.factor);
        if (!varies(writer, stretch.factor) && (factor < 1 || factor >= 2))
            return constant(writer, 0);
        all_stay = symbol_min(writer->symbols, all_stay, equals(writer, stretch.length, stretch.extent));
    }
    return all_stay;
}

static Name write_smooth(Writer *writer, const Stretch *stretches, int dims, bool repeats) {
    const Attrs attrs = writer->call->attrs;
    const bool cubic = attr_int(attrs, "mode") == CUBIC, corners = attr_int(attrs, "align_corners");
    const bool antialias = attr_int(attrs, "antialias"), by_factors = repeats || (uses_factors(writer) && !corners);
    if (antialias && (writer->opset < 18 || corners))
        return cannot(writer, "with antialias before opset 18, or with align_corners");
    Symbol factors[MAX_SPATIAL] = {0};
    for (int axis = 0; axis < dims && by_factors; axis++)
        factors[axis] = smooth_factor(writer, stretches[axis], !cubic || antialias);
    // To avoid the copy, the last axis gets three times the samples, and the middle one of each three is kept.
    const bool moves_samples = cubic && !antialias && by_factors && !repeats;
    const Symbol thrice = moves_samples ? would_be_copied(writer, stretches, dims) : constant(writer, 0);
    const Symbol step = symbol_line(writer->symbols, thrice, 2, 1);
    if (thrice != constant(writer, 0))
        factors[dims - 1] = symbol_mul(writer->symbols, factors[dims - 1], step);
    Name y = add_resize(writer, by_factors ? factors : NULL, cubic ? "cubic" : "linear",
                        corners ? "align_corners" : "half_pixel");
    if (antialias) {
        set_int(writer, "antialias", 1);
        set_int(writer, "exclude_outside", 1);
        set_float(writer, "cubic_coeff_a", -0.5);
    }
    if (thrice == constant(writer, 0))
        return y;
    Name start = add_symbol(writer, thrice), stride = add_symbol(writer, step);
    Name stop = add_symbol(writer, symbol_mul(writer->symbols, stretches[dims - 1].length, step));
    return NODE(writer, "Slice", y, start, stop, INTS(writer, dims + 1), stride);
}

Name write_interpolate(Writer *writer) {
    const int dims = input_spec(writer, 0)->rank - 2;
    const int64_t mode = attr_int(writer->call->attrs, "mode");
    if (mode == AREA)
        return pool_adaptively(writer, "AveragePool", dims);
    if (mode > AREA && input_spec(writer, 0)->dtype == BK_U8)
        return cannot(writer, "that blends bytes"); // Resize leaves their rounding open
    Stretch stretches[MAX_SPATIAL];
    bool repeats = true;
    for (int axis = 0; axis < dims; axis++) {
        stretches[axis] = read_stretch(writer, axis + 2);
        repeats &= stretches[axis].repeats;
    }
    return (mode < AREA ? write_nearest : write_smooth)(writer, stretches, dims, repeats);
}
