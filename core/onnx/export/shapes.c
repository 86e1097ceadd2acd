// Rules for views, copies, indexing and factories.
#include "core/onnx/export/writer.h"

static int rank_of_input(const Writer *writer) { return input_spec(writer, 0)->rank; }
static Name with_axis(Writer *writer, Name node, int axis) {
    set_int(writer, "axis", axis);
    return node;
}

static Name write_same(Writer *writer) { return input_as(writer, 0, output_spec(writer, 0)->dtype); }

static Name reshaped_to_output(Writer *writer, Name x) {
    const Spec *to = output_spec(writer, 0);
    if (!shape_product(to->shape, to->rank))
        return cannot(writer, "of an empty tensor");
    return NODE(writer, "Reshape", x, add_output_shape(writer, true));
}

static Name write_reshape(Writer *writer) { return reshaped_to_output(writer, input_name(writer, 0)); }
static Name store_reshaped(Writer *writer) { return reshaped_to_output(writer, input_name(writer, 1)); }

static Name write_unsqueeze(Writer *writer) {
    return NODE(writer, "Unsqueeze", input_name(writer, 0),
                INTS(writer, dim_attr(writer, "dim", rank_of_input(writer) + 1)));
}

static Name expanded(Writer *writer, Name x) { return NODE(writer, "Expand", x, add_output_shape(writer, false)); }
static Name write_expand(Writer *writer) { return expanded(writer, input_name(writer, 0)); }

static Name like_input(Writer *writer, Name value) {
    return NODE(writer, "Expand", value, NODE(writer, "Shape", input_name(writer, 0)));
}

static Name write_copy(Writer *writer) {
    Name value = input_as(writer, 1, output_spec(writer, 0)->dtype);
    const int extra = input_spec(writer, 1)->rank - rank_of_input(writer);
    return extra > 0 ? reshaped_to_output(writer, like_input(writer, value)) : like_input(writer, value);
}

static Name write_full(Writer *writer) {
    const double value =
        writer->rule->text ? writer->rule->text[0] - '0' : attr_float(writer->call->attrs, "fill_value");
    Name scalar = add_scalar(writer, output_spec(writer, 0)->dtype, value);
    return has_input(writer, 0) ? like_input(writer, scalar) : expanded(writer, scalar);
}

static Name write_arange(Writer *writer) {
    const DType dtype = output_spec(writer, 0)->dtype, wide = dtype_is_float(dtype) ? BK_F64 : BK_I64;
    const double start = attr_float(writer->call->attrs, "start"), step = attr_float(writer->call->attrs, "step");
    if (wide == BK_I64 && (start != trunc(start) || step != trunc(step)))
        return cannot(writer, "of integers in fractional steps");
    Name zero = add_scalar(writer, wide, 0), count = add_size(writer, output_extent(writer, 0, 0), wide);
    Name y = NODE(writer, "Range", zero, count, add_scalar(writer, wide, 1));
    y = step == 1 ? y : NODE(writer, "Mul", y, add_scalar(writer, wide, step));
    return add_cast(writer, start == 0 ? y : NODE(writer, "Add", y, add_scalar(writer, wide, start)), wide, dtype);
}

// A store takes the view's axes back.
static Name write_permute(Writer *writer) {
    const int rank = rank_of_input(writer);
    const bool stores = writer->call->stores;
    int64_t order[MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        const int source = normal_axis(writer->scope, attr_find(writer->call->attrs, "dims")->ints[axis], rank);
        order[stores ? source : axis] = stores ? axis : source;
    }
    if (rank < 2)
        return input_name(writer, stores);
    Name y = NODE(writer, "Transpose", input_name(writer, stores));
    set_ints(writer, "perm", order, rank);
    return y;
}

static Name write_transpose(Writer *writer) {
    const int rank = rank_of_input(writer);
    return add_transpose(writer, input_name(writer, writer->call->stores), rank, dim_attr(writer, "dim0", rank),
                         dim_attr(writer, "dim1", rank));
}

// What slice, narrow or select takes of its input.
typedef struct {
    int axis;
    Size start, stop;
    int64_t step;
    bool drops_axis;
} Cut;

static Cut read_cut(const Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    Cut cut = {dim_attr(writer, "dim", rank_of_input(writer)), .step = 1, .drops_axis = has_attr(attrs, "index")};
    cut.start = attr_size(writer, cut.drops_axis ? "index" : "start", 0);
    if (has_attr(attrs, "step")) {
        cut.stop = attr_given(attrs, "stop") ? attr_size(writer, "stop", 0) : same_size(INT64_MAX);
        cut.step = attr_int(attrs, "step");
        return cut;
    }
    cut.stop = cut.drops_axis ? same_size(1) : attr_size(writer, "length", 0);
    for (int i = 0; i < writer->recording_count; i++) {
        cut.stop.in[i] += cut.start.in[i];
        cut.stop.in[i] = cut.start.in[i] < 0 && cut.stop.in[i] == 0 ? INT64_MAX : cut.stop.in[i];
    }
    return cut;
}

static Name write_cut(Writer *writer) {
    const Cut cut = read_cut(writer);
    Name y = add_slice(writer, input_name(writer, 0), cut.axis, cut.start, cut.stop, cut.step);
    return cut.drops_axis ? NODE(writer, "Squeeze", y, INTS(writer, cut.axis)) : y;
}

static Name store_cut(Writer *writer) {
    const Cut cut = read_cut(writer);
    Name whole = input_name(writer, 0), part = input_name(writer, 1);
    if (cut.step != 1)
        return cannot(writer, "with a step, whose result is changed in place");
    if (!shape_product(input_spec(writer, 1)->shape, input_spec(writer, 1)->rank))
        return whole;
    Name before = add_slice(writer, whole, cut.axis, same_size(0), cut.start, 1);
    Name after = add_slice(writer, whole, cut.axis, cut.stop, same_size(INT64_MAX), 1);
    part = cut.drops_axis ? NODE(writer, "Unsqueeze", part, INTS(writer, cut.axis)) : part;
    return with_axis(writer, NODE(writer, "Concat", before, part, after), cut.axis);
}

static Name write_parts(Writer *writer) {
    const int axis = dim_attr(writer, "dim", rank_of_input(writer));
    const bool drops_axis = output_spec(writer, 0)->rank < rank_of_input(writer);
    Name x = input_name(writer, 0), first = "";
    Size start = same_size(0);
    for (int part = 0; part < writer->call->output_count; part++) {
        Size stop = drops_axis ? same_size(1) : output_extent(writer, part, axis);
        for (int i = 0; i < writer->recording_count; i++)
            stop.in[i] += start.in[i];
        if (output_is_needed(writer, part)) {
            Name y = add_slice(writer, x, axis, start, stop, 1);
            y = drops_axis ? NODE(writer, "Squeeze", y, INTS(writer, axis)) : y;
            first = part ? first : y;
            set_output(writer, part, y);
        }
        start = stop;
    }
    return first;
}

static Name write_join(Writer *writer) {
    const Spec *to = output_spec(writer, 0);
    const int axis = dim_attr(writer, "dim", to->rank);
    const bool stacks = writer->rule->text;
    Name *parts = (Name *)scope_allocate(writer->scope, (size_t)writer->call->input_count, sizeof(Name));
    int count = 0;
    for (int i = 0; parts && i < writer->call->input_count; i++)
        if (stacks)
            parts[count++] = NODE(writer, "Unsqueeze", input_as(writer, i, to->dtype), INTS(writer, axis));
        else if (input_spec(writer, i)->rank == to->rank)
            parts[count++] = input_as(writer, i, to->dtype);
    return with_axis(writer, add_node(writer, "Concat", parts, count), axis);
}

static Name write_flip(Writer *writer) {
    const Attr *dims = attr_find(writer->call->attrs, "dims");
    Name x = input_name(writer, 0);
    for (int i = 0; i < dims->count && rank_of_input(writer); i++)
        x = add_slice(writer, x, (int)dims->ints[i], same_size(-1), same_size(-INT64_MAX), -1);
    return x;
}

static Name write_roll(Writer *writer) {
    const Attrs attrs = writer->call->attrs;
    if (!attr_given(attrs, "dims"))
        return cannot(writer, "without dims");
    if (!shape_product(input_spec(writer, 0)->shape, rank_of_input(writer)))
        return cannot(writer, "of an empty tensor");
    Name x = input_name(writer, 0);
    for (int i = 0; i < attr_find(attrs, "dims")->count && rank_of_input(writer); i++) {
        const int axis = normal_axis(writer->scope, attr_find(attrs, "dims")->ints[i], rank_of_input(writer));
        const int64_t shift = attr_find(attrs, "shifts")->ints[i];
        Name extent = NODE(writer, "Gather", NODE(writer, "Shape", x), INTS(writer, axis));
        Name cut = NODE(writer, "Mod", INTS(writer, -shift), extent), axes = INTS(writer, axis);
        Name tail = NODE(writer, "Slice", x, cut, extent, axes);
        x = with_axis(writer, NODE(writer, "Concat", tail, NODE(writer, "Slice", x, INTS(writer, 0), cut, axes)), axis);
    }
    return x;
}

static Name write_repeat(Writer *writer) {
    const char *name = writer->rule->varying;
    const int rank = output_spec(writer, 0)->rank, unlisted = rank - attr_find(writer->call->attrs, name)->count;
    Name x = input_name(writer, 0);
    Size repeats[MAX_RANK];
    for (int axis = 0; axis < rank; axis++)
        repeats[axis] = axis < unlisted ? same_size(1) : attr_size(writer, name, axis - unlisted);
    for (int axis = rank_of_input(writer); axis < rank; axis++)
        x = NODE(writer, "Unsqueeze", x, INTS(writer, 0));
    return NODE(writer, "Tile", x, add_sizes(writer, repeats, rank, false));
}

static Name write_repeat_interleave(Writer *writer) {
    const int rank = rank_of_input(writer);
    const int axis = attr_given(writer->call->attrs, "dim") ? dim_attr(writer, "dim", rank) : rank - 1;
    int64_t repeats[MAX_RANK + 1] = {1, 1, 1, 1, 1, 1, 1, 1, 1};
    repeats[MIN(axis + 1, rank)] = attr_int(writer->call->attrs, "repeats");
    Name x = NODE(writer, "Unsqueeze", input_name(writer, 0), INTS(writer, MIN(axis + 1, rank)));
    return reshaped_to_output(writer, NODE(writer, "Tile", x, add_ints(writer, repeats, rank + 1)));
}

// Transposes the channels as a matrix of so many rows.
static Name shuffled_channels(Writer *writer, Name x, int64_t rows) {
    const int64_t channels = output_spec(writer, 0)->shape[1];
    int64_t *sources = scope_allocate(writer->scope, (size_t)channels, sizeof *sources);
    if (!sources || size_varies(writer, output_extent(writer, 0, 1)))
        return cannot(writer, "with dynamic channels");
    for (int64_t i = 0; i < channels; i++)
        sources[i] = i % rows * (channels / rows) + i / rows;
    return with_axis(writer, NODE(writer, "Gather", x, add_ints(writer, sources, (int)channels)), 1);
}

static Name write_channel_shuffle(Writer *writer) {
    return shuffled_channels(writer, input_name(writer, 0), attr_int(writer->call->attrs, "groups"));
}

static Name write_pixels(Writer *writer) {
    const int64_t factor = writer->call->attrs.items[0].ints[0];
    if (rank_of_input(writer) != 4 || attr_int(writer->call->attrs, "dims") != 2)
        return cannot(writer, "of anything but a batch of images");
    Name y = NODE(writer, writer->rule->text, input_name(writer, 0));
    set_int(writer, "blocksize", factor);
    if (strcmp(writer->rule->op, "pixel_unshuffle") == 0)
        return shuffled_channels(writer, y, factor * factor);
    set_text(writer, "mode", "CRD");
    return y;
}

static Name write_gather(Writer *writer) {
    Name x = input_name(writer, 0);
    return with_axis(writer, NODE(writer, "GatherElements", x, input_name(writer, 1)),
                     dim_attr(writer, "dim", rank_of_input(writer)));
}

static Name write_index_select(Writer *writer) {
    Name x = input_name(writer, 0), index = input_name(writer, 1);
    index = input_spec(writer, 1)->rank ? index : NODE(writer, "Unsqueeze", index, INTS(writer, 0));
    return with_axis(writer, NODE(writer, "Gather", x, index), dim_attr(writer, "dim", rank_of_input(writer)));
}

static Name write_embedding(Writer *writer) {
    Name table = input_name(writer, 1);
    return NODE(writer, "Gather", table, input_name(writer, 0));
}

static Name write_index(Writer *writer) {
    int count = 0, axis = 0;
    for (int i = 1; i < writer->call->input_count; i++)
        if (has_input(writer, i)) {
            count++;
            axis = i - 1;
        }
    if (count > 1)
        return cannot(writer, "with tensors for several axes");
    Name x = input_name(writer, 0);
    return with_axis(writer, NODE(writer, "Gather", x, input_name(writer, axis + 1)), axis);
}

static Name write_triangle(Writer *writer) {
    if (writer->opset < 14)
        return cannot(writer, "before opset 14");
    Name x = input_name(writer, 0);
    x = NODE(writer, "Trilu", x, add_scalar(writer, BK_I64, (double)attr_int(writer->call->attrs, "diagonal")));
    set_int(writer, "upper", strcmp(writer->rule->op, "triu") == 0);
    return x;
}

const ExportRule shape_rules[] = {
    {"arange", write_arange, .varying = "end"},
    {"cat", write_join},
    {"channel_shuffle", write_channel_shuffle},
    {"chunk", write_parts},
    {"clone", write_same},
    {"contiguous", write_same},
    {"copy", write_copy},
    {"detach", write_same, .store = store_reshaped},
    {"embedding", write_embedding},
    {"empty", write_full, "0", "size"},
    {"empty_like", write_full, "0"},
    {"expand", write_expand, .varying = "shape"},
    {"fill", write_copy},
    {"flatten", write_reshape, .store = store_reshaped},
    {"flip", write_flip},
    {"full", write_full, .varying = "size"},
    {"full_like", write_full},
    {"gather", write_gather},
    {"index", write_index},
    {"index_select", write_index_select},
    {"narrow", write_cut, .varying = "start length", .store = store_cut},
    {"ones", write_full, "1", "size"},
    {"ones_like", write_full, "1"},
    {"permute", write_permute, .store = write_permute},
    {"pixel_shuffle", write_pixels, "DepthToSpace"},
    {"pixel_unshuffle", write_pixels, "SpaceToDepth"},
    {"repeat", write_repeat, .varying = "repeats"},
    {"repeat_interleave", write_repeat_interleave},
    {"reshape", write_reshape, .varying = "shape", .store = store_reshaped},
    {"roll", write_roll},
    {"select", write_cut, .varying = "index", .store = store_cut},
    {"slice", write_cut, .varying = "start stop", .store = store_cut},
    {"split", write_parts, .varying = "split_size sections"},
    {"squeeze", write_reshape, .store = store_reshaped},
    {"stack", write_join, "Unsqueeze"},
    {"tile", write_repeat, .varying = "dims"},
    {"to", write_same},
    {"transpose", write_transpose, .store = write_transpose},
    {"tril", write_triangle},
    {"triu", write_triangle},
    {"unbind", write_parts},
    {"unsqueeze", write_unsqueeze, .store = store_reshaped},
    {"view", write_reshape, .varying = "shape", .store = store_reshaped},
    {"zeros", write_full, "0", "size"},
    {"zeros_like", write_full, "0"},
    {0},
};
