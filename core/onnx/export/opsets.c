// How operators have changed between opsets, as far as a loaded node must change with them.
#include "core/onnx/export/loaded.h"

#define REDUCTIONS                                                                                                     \
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"

static bool is(const NodeCopy *copy, const char *kinds) { return is_listed(kinds, copy->kind); }
static bool rises_to(const NodeCopy *copy, int opset) {
    return copy->model->opset < opset && copy->writer->opset >= opset;
}
static bool falls_below(const NodeCopy *copy, int opset) {
    return copy->model->opset >= opset && copy->writer->opset < opset;
}

static Option *find(NodeCopy *copy, const char *name) {
    for (int i = 0; i < copy->option_count; i++)
        if (strcmp(copy->options[i].name, name) == 0)
            return &copy->options[i];
    return NULL;
}

// Its `type` is 0 if there was none.
static Option take(NodeCopy *copy, const char *name) {
    Option *found = find(copy, name);
    const Option taken = found ? *found : (Option){0};
    if (found)
        *found = copy->options[--copy->option_count];
    return taken;
}

static void put(NodeCopy *copy, Option option) {
    take(copy, option.name);
    if (copy->option_count < MOST_NODE_OPTIONS)
        copy->options[copy->option_count++] = option;
}

static void put_text(NodeCopy *copy, const char *name, const char *text) {
    put(copy, (Option){name, .text = text, .type = PB_STRING});
}

static void needs_opset(NodeCopy *copy, const char *part, int opset) {
    cannot(copy->writer, "with %s%s%s before opset %d", copy->kind, *part ? "'s " : "", part, opset);
}

// Null unless the file holds its values.
static Tensor *stored_input(const NodeCopy *copy, int position) {
    const bool given = position < copy->node->input_count && copy->node->inputs[position] != ABSENT;
    return given ? copy->model->values.items[copy->node->inputs[position]].tensor : NULL;
}

// Null unless the file holds them.
static double *stored_values(const NodeCopy *copy, int position, int *count) {
    Scope *scope = copy->writer->scope;
    Tensor *tensor = stored_input(copy, position);
    if (!tensor || element_count(tensor) > MAX_RANK)
        return NULL;
    *count = (int)element_count(tensor);
    double *values = scope_allocate(scope, MAX_RANK, sizeof *values);
    tensor_read(scope, cast(scope, tensor, BK_F64), values);
    return scope->error ? NULL : values;
}

// ---- Attributes that became inputs ----

static const struct {
    const char *kinds, *name;
    int opset, position;
    DType dtype; // for a float. 0 is that of the first input
} moves[] = {
    {"Clip", "min", 11, 1},      {"Clip", "max", 11, 2},
    {"Pad", "pads", 11, 1},      {"Pad", "value", 11, 2},
    {"Slice", "starts", 10, 1},  {"Slice", "ends", 10, 2},
    {"Slice", "axes", 10, 3},    {"Split", "split", 13, 1},
    {"TopK", "k", 10, 1},        {"Dropout", "ratio", 12, 1, BK_F32},
    {REDUCTIONS, "axes", 18, 1}, {"ReduceSum Squeeze Unsqueeze", "axes", 13, 1},
};

static Name add_float_like_input(NodeCopy *copy, double value) {
    Writer *writer = copy->writer;
    Name number = add_scalar(writer, copy->float_type, value);
    return writer->opset < 15 ? number : NODE(writer, "CastLike", number, copy->inputs[0]);
}

static void move_to_input(NodeCopy *copy, Option option, int position, DType dtype) {
    Writer *writer = copy->writer;
    if (option.type == PB_FLOAT)
        copy->inputs[position] =
            dtype ? add_scalar(writer, dtype, option.real) : add_float_like_input(copy, option.real);
    else if (option.type == PB_INT)
        copy->inputs[position] = INTS(writer, option.integer);
    else if (option.ints.count)
        copy->inputs[position] = add_ints(writer, option.ints.items, option.ints.count);
}

static void move_to_attribute(NodeCopy *copy, const char *name, int position, int opset) {
    int count = 0;
    const double *values = stored_values(copy, position, &count);
    int64_t *ints = scope_allocate(copy->writer->scope, MAX_RANK, sizeof *ints);
    if (copy->inputs[position] && !values)
        needs_opset(copy, make_name(copy->writer, "computed %s", name), opset);
    for (int i = 0; ints && values && i < count; i++)
        ints[i] = float_to_int(values[i]);
    if (ints && count) {
        put(copy, (Option){name, .ints = {ints, count}, .type = PB_INTS});
        take(copy, "noop_with_empty_axes");
    }
    copy->inputs[position] = NULL;
}

// ---- What came after opset 13 ----

static const struct {
    const char *kinds;
    int opset;
    const char *option; // null for the whole operator
    const char *choice; // of the option. Null for any value but 0, "none" or all ones
} additions[] = {
    {"HardSwish Trilu", 14},
    {"Reshape", 14, "allowzero"},
    {"GRU LSTM RNN", 14, "layout"},
    {"BatchNormalization", 14, "training_mode"},
    {"CastLike", 15},
    {"Optional OptionalGetElement OptionalHasElement", OPTIONALS_OPSET},
    {"Shape", 15, "start"},
    {"GridSample", 16},
    {"ScatterElements ScatterND", 16, "reduction"},
    {"LayerNormalization SequenceMap", 17},
    {"BlackmanWindow DFT HammingWindow HannWindow MelWeightMatrix STFT", 17},
    {"OptionalGetElement OptionalHasElement", 18}, // which then began to take other values too
    {"BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Mish", 18},
    {REDUCTIONS, 18, "noop_with_empty_axes"},
    {"ScatterElements ScatterND", 18, "reduction", "max"},
    {"ScatterElements ScatterND", 18, "reduction", "min"},
    {"LpPool", 18, "ceil_mode"},
    {"LpPool", 18, "dilations"},
    {"Resize", 18, "antialias"},
    {"Resize", 18, "keep_aspect_ratio_policy"},
    {"Col2Im", 18},
    {"DeformConv", 19},
    {"AveragePool", 19, "dilations"},
    {"Pad", 19, "mode", "wrap"},
    {"Resize", 19, "coordinate_transformation_mode", "half_pixel_symmetric"},
    {"Gelu AffineGrid", 20},
    {"GroupNormalization", 21},
    {"DequantizeLinear QuantizeLinear", 21, "block_size"},
    {"QuantizeLinear", 21, "output_dtype"},
    {"Attention RMSNormalization RotaryEmbedding", 23},
    {"DequantizeLinear", 23, "output_dtype"},
    {"QuantizeLinear", 23, "precision"},
    {"Swish TensorScatter", 24},
    {"CumProd", 26},
};

static bool changes_nothing(const Option *option) {
    bool plain = !option->integer;
    for (int i = 0; i < option->ints.count; i++)
        plain &= option->ints.items[i] == 1;
    return plain;
}

static void leave_out_additions(NodeCopy *copy) {
    for (int i = 0; i < COUNT_OF(additions); i++) {
        const char *name = additions[i].option, *choice = additions[i].choice;
        const Option *option = name ? find(copy, name) : NULL;
        if (!is(copy, additions[i].kinds) || !falls_below(copy, additions[i].opset) || (name && !option))
            continue;
        if (option && !choice && changes_nothing(option))
            take(copy, name);
        else if (!option || !choice || strcmp(option->text, choice) == 0)
            needs_opset(copy, or_empty(name), additions[i].opset);
    }
    if (is(copy, "Shape") && falls_below(copy, 15) && find(copy, "end"))
        needs_opset(copy, "end", 15);
    if (falls_below(copy, 18) && (is(copy, "Pad") ? copy->inputs[3] != NULL : is(copy, "Resize") && find(copy, "axes")))
        needs_opset(copy, "axes", 18);
    if (is(copy, "Attention") && falls_below(copy, 24) && copy->input_count > 6 && copy->inputs[6])
        needs_opset(copy, "nonpad_kv_seqlen", 24);
    if (falls_below(copy, 19))
        take(copy, "saturate");
    if (falls_below(copy, 24))
        take(copy, "round_mode");
    if (falls_below(copy, NEWEST_WRITTEN_OPSET + 1)) // what changed after that is not listed
        needs_opset(copy, "", NEWEST_WRITTEN_OPSET + 1);
}

// ---- Changes of meaning ----

static Name add_rank(Writer *writer, Name x) { return NODE(writer, "Shape", NODE(writer, "Shape", x)); }

// Opset 6 lines the second input up with the first from an axis on, and later ones from the end.
static void align_second_input(NodeCopy *copy, int64_t axis) {
    Writer *writer = copy->writer;
    Name rank = add_rank(writer, copy->inputs[0]), b = copy->inputs[1];
    Name after = axis < 0 ? INTS(writer, -axis) : NODE(writer, "Sub", rank, INTS(writer, axis));
    Name lacking = NODE(writer, "Sub", after, add_rank(writer, b));
    Name ones = NODE(writer, "Expand", INTS(writer, 1), lacking);
    Name shape = NODE(writer, "Concat", NODE(writer, "Shape", b), ones);
    set_int(writer, "axis", 0);
    copy->inputs[1] = NODE(writer, "Reshape", b, shape);
}

static void leave_opset_6(NodeCopy *copy) {
    const Tensor *slope = is(copy, "PRelu") ? stored_input(copy, 1) : NULL;
    const bool broadcasts = take(copy, "broadcast").integer;
    const Option axis =
        is(copy, "Add And Div Equal Greater Less Mul Or Pow Sub Xor") ? take(copy, "axis") : (Option){0};
    if ((broadcasts && axis.type) || (slope && slope->rank == 1 && slope->shape[0] > 1))
        align_second_input(copy, slope ? 1 : axis.integer);
    take(copy, "is_test");
}

// Before opset 13 these run over the axis and all that follow it.
static void flatten_for_softmax(NodeCopy *copy) {
    const Option axis = take(copy, "axis");
    if (axis.type && axis.integer == -1)
        return;
    copy->result_shape = NODE(copy->writer, "Shape", copy->inputs[0]);
    copy->inputs[0] = NODE(copy->writer, "Flatten", copy->inputs[0]);
    set_int(copy->writer, "axis", axis.type ? axis.integer : 1);
}

// Before opset 11 the nearest element lies behind on an axis that grows, and ahead on one that shrinks.
static void modernise_resize(NodeCopy *copy) {
    Writer *writer = copy->writer;
    const Option listed = take(copy, "scales"), *mode = find(copy, "mode");
    int count = listed.floats.count;
    const double *known = listed.type ? listed.floats.items : stored_values(copy, 1, &count);
    Name scales = copy->inputs[1];
    if (listed.type)
        scales = add_cast(writer, add_values(writer, BK_F64, 1, &(int64_t){count}, known), BK_F64, BK_F32);
    bool may_shrink = !known && is(copy, "Resize");
    for (int i = 0; known && i < count; i++)
        may_shrink |= known[i] < 1;
    if (may_shrink && !(mode && mode->integer)) {
        Name one = add_scalar(writer, BK_F32, 1);
        copy->inputs[0] = NODE(writer, "Resize", copy->inputs[0], "", NODE(writer, "Min", scales, one));
        set_text(writer, "coordinate_transformation_mode", "asymmetric");
        set_text(writer, "nearest_mode", "ceil");
        scales = NODE(writer, "Max", scales, one);
    }
    copy->kind = "Resize";
    copy->inputs[1] = NULL;
    copy->inputs[2] = scales;
    put_text(copy, "coordinate_transformation_mode", "asymmetric");
    put_text(copy, "nearest_mode", "floor");
}

// Opset 20 took the "bi" off their names.
static void rename_sampling_mode(NodeCopy *copy) {
    const char *mode = find(copy, "mode")->text;
    if (strstr(mode, "linear"))
        take(copy, "mode"); // the default
    else if (strstr(mode, "cubic"))
        put_text(copy, "mode", copy->writer->opset < 20 ? "bicubic" : "cubic");
}

// Opset 16 added a shift by half a pixel, and made it the default.
static void keep_roi_alignment(NodeCopy *copy) {
    static const char *const name = "coordinate_transformation_mode";
    if (rises_to(copy, 16))
        put_text(copy, name, "output_half_pixel");
    else if (falls_below(copy, 16) && !take(copy, name).integer)
        needs_opset(copy, "half_pixel", 16);
}

// Before opset 21 the scale and the bias have one value for each group.
static void spread_over_groups(NodeCopy *copy) {
    Writer *writer = copy->writer;
    Name shape = NODE(writer, "Shape", copy->inputs[0]), channels = NODE(writer, "Gather", shape, INTS(writer, 1));
    for (int i = 1; i <= 2; i++) {
        Name members = NODE(writer, "Div", channels, NODE(writer, "Shape", copy->inputs[i]));
        Name column = NODE(writer, "Unsqueeze", copy->inputs[i], INTS(writer, 1));
        Name rows = NODE(writer, "Expand", column, members);
        copy->inputs[i] = NODE(writer, "Reshape", rows, channels);
    }
}

// Without `spatial`, the statistics of an input (N, C, ...) may be (C, ...). They then fit it as (N, C * ..., 1).
static void flatten_features(NodeCopy *copy) {
    Writer *writer = copy->writer;
    for (int i = 1; i <= 4; i++)
        copy->inputs[i] = NODE(writer, "Reshape", copy->inputs[i], INTS(writer, -1));
    copy->result_shape = NODE(writer, "Shape", copy->inputs[0]);
    Name shape = NODE(writer, "Concat", INTS(writer, 0), NODE(writer, "Shape", copy->inputs[1]), INTS(writer, -1));
    set_int(writer, "axis", 0);
    copy->inputs[0] = NODE(writer, "Reshape", copy->inputs[0], shape);
}

// Opset 20 made the axis an input, and changed its default.
static void move_transform_axis(NodeCopy *copy) {
    enum { OPSET = 20, INPUT = 2 };
    if (rises_to(copy, OPSET)) {
        const Option axis = take(copy, "axis");
        copy->inputs[INPUT] = add_values(copy->writer, BK_I64, 0, NULL, &(int64_t){axis.type ? axis.integer : 1});
    } else if (falls_below(copy, OPSET)) {
        int count = 0;
        const double *axis = stored_values(copy, INPUT, &count);
        if (copy->inputs[INPUT] && count != 1)
            needs_opset(copy, "computed axis", OPSET);
        put(copy, (Option){"axis", axis && count == 1 ? float_to_int(*axis) : -2, .type = PB_INT});
        copy->inputs[INPUT] = NULL;
    }
}

static void change_meanings(NodeCopy *copy) {
    if (rises_to(copy, 7))
        leave_opset_6(copy);
    if (is(copy, "BatchNormalization") && find(copy, "spatial") && !take(copy, "spatial").integer)
        flatten_features(copy);
    if (is(copy, "SequenceEmpty") && !find(copy, "dtype")) // so that it follows a converted layer
        put(copy, (Option){"dtype", BK_F32, .type = PB_INT, .is_dtype = true});
    if (is(copy, "Loop")) // it has these two inputs even if they are empty
        for (int i = 0; i < 2; i++)
            copy->inputs[i] = or_empty(copy->inputs[i]);
    if (is(copy, "Scatter"))
        copy->kind = "ScatterElements";
    if (is(copy, "Resize Upsample") && rises_to(copy, 11))
        modernise_resize(copy);
    else if (is(copy, "Resize") && rises_to(copy, 13)) // inputs that are not wanted had to be empty tensors
        for (int i = 1; i <= 2; i++)
            copy->inputs[i] = stored_input(copy, i) && !element_count(stored_input(copy, i)) ? NULL : copy->inputs[i];
    if (is(copy, "Hardmax LogSoftmax Softmax") && rises_to(copy, 13))
        flatten_for_softmax(copy);
    if (is(copy, "Split") && rises_to(copy, 18) && !copy->inputs[1])
        put(copy, (Option){"num_outputs", copy->node->output_count, .type = PB_INT});
    if (is(copy, "Split") && falls_below(copy, 18))
        take(copy, "num_outputs");
    if (is(copy, "GridSample") && find(copy, "mode"))
        rename_sampling_mode(copy);
    if (is(copy, "DFT"))
        move_transform_axis(copy);
    if (is(copy, "RoiAlign"))
        keep_roi_alignment(copy);
    if (is(copy, "GroupNormalization") && rises_to(copy, 21))
        spread_over_groups(copy);
}

void convert_node(NodeCopy *copy) {
    for (int i = 0; i < COUNT_OF(moves); i++)
        if (is(copy, moves[i].kinds) && rises_to(copy, moves[i].opset))
            move_to_input(copy, take(copy, moves[i].name), moves[i].position, moves[i].dtype);
        else if (is(copy, moves[i].kinds) && falls_below(copy, moves[i].opset))
            move_to_attribute(copy, moves[i].name, moves[i].position, moves[i].opset);
    leave_out_additions(copy);
    change_meanings(copy);
}
