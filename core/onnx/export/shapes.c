// Rules for views, copies, indexing and factories.
#include "core/onnx/export/writer.h"

static int rank_of_input(const Writer *writer) { return input_spec(writer, 0)->rank; }
static Name with_axis(Writer *writer, Name node, int axis) {
    set_int(writer, "axis", axis);
    return node;
}

static Name write_same(Writer *writer) { return input_as(writer, 0, output_spec(writer, 0)->dtype); }

// Reshape reads -1 as the rest of the elements, and 0 as the input's extent. `from` has `kept` extents of `x`.
static Name reshape_keeping(Writer *writer, Name x, const Symbol *from, int kept) {
    const int rank = output_spec(writer, 0)->rank;
    const Symbol *to = output_extents(writer, 0), zero = constant(writer, 0);
    int open = 0, changed = 0;
    for (int axis = 0; axis < rank; axis++) {
        if (to[axis] == zero)
            return cannot(writer, "of an empty tensor");
        open += varies(writer, to[axis]);
        changed += varies(writer, to[axis]) && !(axis < kept && to[axis] == from[axis]);
    }
    const bool computed = changed > 1, allows_zero = computed && writer->opset >= 14;
    Symbol shape[MAX_RANK];
    for (int axis = 0; axis < rank; axis++) {
        const bool stays = open > 1 && axis < kept && to[axis] == from[axis];
        shape[axis] = computed || !varies(writer, to[axis]) ? to[axis] : constant(writer, stays ? 0 : -1);
        if (computed && !allows_zero && !stays && symbol_decide(writer->symbols, SYMBOL_EQUAL, to[axis], zero))
            return cannot(writer, "of an empty tensor before opset 14");
    }
    x = NODE(writer, "Reshape", x, add_symbols(writer, shape, rank));
    if (allows_zero)
        set_int(writer, "allowzero", 1);
    return x;
}

static Name reshaped_to_output(Writer *writer, Name x) { return reshape_keeping(writer, x, NULL, 0); }

static Name write_reshape(Writer *writer) {
    const GraphValue *x = &writer->graph->values.items[writer->call->inputs[0]];
    return reshape_keeping(writer, input_name(writer, 0), x->extents, x->spec.rank);
}

static Name store_reshaped(Writer *writer) { return reshaped_to_output(writer, input_name(writer, 1)); }

static Name write_unsqueeze(Writer *writer) {
    return NODE(writer, "Unsqueeze", input_name(writer, 0),
                INTS(writer, dim_attr(writer, "dim", rank_of_input(writer) + 1)));
}

static Name expanded(Writer *writer, Name x) { return NODE(writer, "Expand", x, add_output_shape(writer)); }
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
    const Symbol value =
        writer->rule->text ? constant(writer, writer->rule->text[0] - '0') : attr_symbol(writer, "fill_value", 0);
    Name scalar = add_number(writer, value, output_spec(writer, 0)->dtype);
    return has_input(writer, 0) ? like_input(writer, scalar) : expanded(writer, scalar);
}

static Name add_progression(Writer *writer, Symbol start, Symbol step, DType wide) {
    Name y = add_positions(writer, output_extents(writer, 0)[0], wide);
    y = step == symbol_float(writer->symbols, 1) ? y : NODE(writer, "Mul", y, add_number(writer, step, wide));
    y = start == symbol_float(writer->symbols, 0) ? y : NODE(writer, "Add", y, add_number(writer, start, wide));
    return add_cast(writer, y, wide, output_spec(writer, 0)->dtype);
}

static bool is_whole(Writer *writer, Symbol x) {
    const Symbol whole = symbol_to_float(writer->symbols, symbol_floor(writer->symbols, x));
    return whole == x || symbol_decide(writer->symbols, SYMBOL_EQUAL, whole, x);
}

static Name write_arange(Writer *writer) {
    const Symbol start = attr_symbol(writer, "start", 0), step = attr_symbol(writer, "step", 0);
    const bool real = dtype_is_float(output_spec(writer, 0)->dtype);
    if (!real && !(is_whole(writer, start) && is_whole(writer, step)))
        return cannot(writer, "of integers in fractional steps");
    return add_progression(writer, start, step, real ? BK_F64 : BK_I64);
}

// An op that sees only constants keeps its own rounding.
static Name write_linspace(Writer *writer) {
    Symbols *symbols = writer->symbols;
    Tensor *values = graph_evaluate(writer->scope, writer->graph, writer->call->outputs[0], false);
    if (values)
        return add_tensor(writer, NULL, values);
    if (!dtype_is_float(output_spec(writer, 0)->dtype))
        return cannot(writer, "of integers that depend on a dynamic axis");
    const Symbol start = attr_symbol(writer, "start", 0),
                 span = symbol_sub(symbols, attr_symbol(writer, "end", 0), start);
    const Symbol last =
        symbol_max(symbols, symbol_line(symbols, output_extents(writer, 0)[0], 1, -1), constant(writer, 1));
    return add_progression(writer, start, symbol_div(symbols, span, last), BK_F64);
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

static Name write_select(Writer *writer) {
    Name x = input_name(writer, 0);
    return with_axis(writer, NODE(writer, "Gather", x, add_number(writer, attr_symbol(writer, "index", 0), BK_I64)),
                     dim_attr(writer, "dim", rank_of_input(writer)));
}

static Name write_slice(Writer *writer) {
    const bool stops = attr_given(writer->call->attrs, "stop");
    const Symbol step = attr_symbol(writer, "step", 0), one = constant(writer, 1);
    symbol_decide(writer->symbols, SYMBOL_LESS_EQUAL, one, step);
    Name x = input_name(writer, 0), starts = add_symbol(writer, attr_symbol(writer, "start", 0));
    Name ends = add_symbol(writer, stops ? attr_symbol(writer, "stop", 0) : constant(writer, INT64_MAX));
    Name axes = INTS(writer, dim_attr(writer, "dim", rank_of_input(writer)));
    return NODE(writer, "Slice", x, starts, ends, axes, step == one ? NULL : add_symbol(writer, step));
}

static Name write_narrow(Writer *writer) {
    const int axis = dim_attr(writer, "dim", rank_of_input(writer));
    const Symbol start = cut_start(writer->graph, writer->call, input_extent(writer, 0, axis));
    return add_slice(writer, input_name(writer, 0), axis, start,
                     symbol_add(writer->symbols, start, output_extents(writer, 0)[axis]));
}

// For slice, narrow and select.
static Name store_cut(Writer *writer) {
    const int axis = dim_attr(writer, "dim", rank_of_input(writer));
    const bool drops_axis = has_attr(writer->call->attrs, "index");
    const Symbol start = cut_start(writer->graph, writer->call, input_extent(writer, 0, axis));
    const Symbol length = drops_axis ? constant(writer, 1) : input_extent(writer, 1, axis);
    Name whole = input_name(writer, 0), part = input_name(writer, 1);
    if (has_attr(writer->call->attrs, "step") && attr_symbol(writer, "step", 0) != constant(writer, 1))
        return cannot(writer, "with a step, whose result is changed in place");
    if (length == constant(writer, 0))
        return whole;
    Name before = add_slice(writer, whole, axis, constant(writer, 0), start);
    Name after =
        add_slice(writer, whole, axis, symbol_add(writer->symbols, start, length), constant(writer, INT64_MAX));
    part = drops_axis ? NODE(writer, "Unsqueeze", part, INTS(writer, axis)) : part;
    return with_axis(writer, NODE(writer, "Concat", before, part, after), axis);
}

static Name write_parts(Writer *writer) {
    const int axis = dim_attr(writer, "dim", rank_of_input(writer));
    const bool drops_axis = output_spec(writer, 0)->rank < rank_of_input(writer);
    Name x = input_name(writer, 0), first = "";
    Symbol start = constant(writer, 0);
    for (int part = 0; part < writer->call->output_count; part++) {
        const Symbol length = drops_axis ? constant(writer, 1) : output_extents(writer, part)[axis];
        const Symbol stop = symbol_add(writer->symbols, start, length);
        if (output_is_needed(writer, part)) {
            Name y = add_slice(writer, x, axis, start, stop);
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
    for (int i = 0; i < dims->count && rank_of_input(writer); i++) {
        Name last = add_symbol(writer, constant(writer, -1)), end = add_symbol(writer, constant(writer, -INT64_MAX));
        x = NODE(writer, "Slice", x, last, end, INTS(writer, dims->ints[i]), last);
    }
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
        const Symbol extent = input_extent(writer, 0, axis);
        const Symbol back = symbol_line(writer->symbols, attr_symbol(writer, "shifts", i), -1, 0);
        const Symbol cut = symbol_make(writer->symbols, SYMBOL_MOD, back, extent);
        Name tail = add_slice(writer, x, axis, cut, extent);
        x = with_axis(writer, NODE(writer, "Concat", tail, add_slice(writer, x, axis, constant(writer, 0), cut)), axis);
    }
    return x;
}

static Name write_repeat(Writer *writer) {
    const char *name = writer->rule->varying;
    const int rank = output_spec(writer, 0)->rank, unlisted = rank - attr_find(writer->call->attrs, name)->count;
    Name x = input_name(writer, 0);
    Symbol repeats[MAX_RANK];
    for (int axis = 0; axis < rank; axis++)
        repeats[axis] = axis < unlisted ? constant(writer, 1) : attr_symbol(writer, name, axis - unlisted);
    for (int axis = rank_of_input(writer); axis < rank; axis++)
        x = NODE(writer, "Unsqueeze", x, INTS(writer, 0));
    return NODE(writer, "Tile", x, add_symbols(writer, repeats, rank));
}

static Name write_repeat_interleave(Writer *writer) {
    const int rank = rank_of_input(writer);
    const int axis = attr_given(writer->call->attrs, "dim") ? dim_attr(writer, "dim", rank) : rank - 1;
    Symbol repeats[MAX_RANK + 1];
    for (int i = 0; i <= rank; i++)
        repeats[i] = i == MIN(axis + 1, rank) ? attr_symbol(writer, "repeats", 0) : constant(writer, 1);
    Name x = NODE(writer, "Unsqueeze", input_name(writer, 0), INTS(writer, MIN(axis + 1, rank)));
    return reshaped_to_output(writer, NODE(writer, "Tile", x, add_symbols(writer, repeats, rank + 1)));
}

// Transposes the channels as a matrix of so many rows.
static Name shuffled_channels(Writer *writer, Name x, int64_t rows) {
    const int64_t channels = fixed(writer, output_extents(writer, 0)[1]);
    int64_t *sources = scope_allocate(writer->scope, (size_t)channels, sizeof *sources);
    if (!sources)
        return "";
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

// With an index for each of the first `count` axes. Adding zeros of their common shape broadcasts them.
static Name gather_by_coordinates(Writer *writer, int count) {
    Name indices[MAX_RANK], zeros = add_scalar(writer, BK_I64, 0);
    for (int axis = 0; axis < count; axis++) {
        indices[axis] = input_as(writer, 1 + axis, BK_I64);
        zeros = NODE(writer, "Mul", zeros, indices[axis]);
    }
    for (int axis = 0; axis < count; axis++) {
        Name whole = NODE(writer, "Add", indices[axis], zeros);
        indices[axis] = NODE(writer, "Unsqueeze", whole, INTS(writer, -1));
    }
    Name coordinates = with_axis(writer, add_node(writer, "Concat", indices, count), -1);
    return NODE(writer, "GatherND", input_name(writer, 0), coordinates);
}

static Name write_index(Writer *writer) {
    int count = 0, axis = 0;
    for (int i = 1; i < writer->call->input_count; i++)
        if (has_input(writer, i)) {
            count++;
            axis = i - 1;
        }
    if (count > 1)
        return count == axis + 1 ? gather_by_coordinates(writer, count)
                                 : cannot(writer, "with tensors for several axes that are not the first");
    Name x = input_name(writer, 0);
    return with_axis(writer, NODE(writer, "Gather", x, input_name(writer, axis + 1)), axis);
}

static Name write_triangle(Writer *writer) {
    if (writer->opset < 14)
        return cannot(writer, "before opset 14");
    Name x = input_name(writer, 0);
    x = NODE(writer, "Trilu", x, add_number(writer, attr_symbol(writer, "diagonal", 0), BK_I64));
    set_int(writer, "upper", strcmp(writer->rule->op, "triu") == 0);
    return x;
}

const ExportRule shape_rules[] = {
    {"arange", write_arange, .varying = "start end step"},
    {"cat", write_join},
    {"channel_shuffle", write_channel_shuffle},
    {"chunk", write_parts},
    {"clone", write_same},
    {"conj", write_same},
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
    {"full", write_full, .varying = "size fill_value"},
    {"full_like", write_full, .varying = "fill_value"},
    {"gather", write_gather},
    {"index", write_index},
    {"index_select", write_index_select},
    {"linspace", write_linspace, .varying = "start end steps"},
    {"narrow", write_narrow, .varying = "start length", .store = store_cut},
    {"ones", write_full, "1", "size"},
    {"ones_like", write_full, "1"},
    {"permute", write_permute, .store = write_permute},
    {"pixel_shuffle", write_pixels, "DepthToSpace"},
    {"pixel_unshuffle", write_pixels, "SpaceToDepth"},
    {"real", write_same},
    {"repeat", write_repeat, .varying = "repeats"},
    {"repeat_interleave", write_repeat_interleave, .varying = "repeats"},
    {"reshape", write_reshape, .varying = "shape", .store = store_reshaped},
    {"roll", write_roll, .varying = "shifts"},
    {"select", write_select, .varying = "index", .store = store_cut},
    {"slice", write_slice, .varying = "start stop step", .store = store_cut},
    {"split", write_parts, .varying = "split_size sections"},
    {"squeeze", write_reshape, .store = store_reshaped},
    {"stack", write_join, "Unsqueeze"},
    {"tile", write_repeat, .varying = "dims"},
    {"to", write_same},
    {"transpose", write_transpose, .store = write_transpose},
    {"tril", write_triangle, .varying = "diagonal"},
    {"triu", write_triangle, .varying = "diagonal"},
    {"unbind", write_parts},
    {"unflatten", write_reshape, .store = store_reshaped},
    {"unsqueeze", write_unsqueeze, .store = store_reshaped},
    {"view", write_reshape, .varying = "shape", .store = store_reshaped},
    {"view_as_complex", write_same, .store = store_reshaped},
    {"view_as_real", write_same, .store = store_reshaped},
    {"zeros", write_full, "0", "size"},
    {"zeros_like", write_full, "0"},
    {0},
};
