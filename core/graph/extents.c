// Where the extents of a call's outputs come from. The op itself has found their sizes in the example.
//
// No op needs a row here. An extent that no row accounts for, such as that of a strided window, is a symbol of its own,
// which a file reads from the tensor. Rows keep fixed axes fixed and equal axes equal, and each is checked on the
// example.
#include "core/graph/signal_extents.h"
#include "core/ops/einsum.h"
#include "core/ops/rnn.h"

// In place of a symbol, these ask for a new one with the hint EXTENT_GROWS or EXTENT_MAY_STAY.
enum { GROWS = -1, MAY_STAY = -2 };

// The inference of one output's extents.
typedef struct {
    OpGraph *graph;
    Symbols *symbols;
    const GraphCall *call;
    const GraphValue *x; // the first input, or null
    const Spec *to;      // of the example's output
    int output;
    Symbol extents[MAX_RANK]; // of the output
} Flow;

static const GraphValue *input(const Flow *flow, int position) {
    const bool given = position < flow->call->input_count && flow->call->inputs[position] != NOTHING;
    return given ? &flow->graph->values.items[flow->call->inputs[position]] : NULL;
}

static Symbol constant(const Flow *flow, int64_t value) { return symbol_int(flow->symbols, value); }
static bool varies(const Flow *flow, Symbol x) { return x < 0 || symbol_varies(flow->symbols, x); }
static bool given(const Flow *flow, const char *name) { return attr_given(flow->call->attrs, name); }
static int length_of(const Flow *flow, const char *name) { return attr_find(flow->call->attrs, name)->count; }
static Symbol attr(const Flow *flow, const char *name, int index) {
    return graph_attr(flow->graph, flow->call, name, index);
}

static int axis_of(int64_t axis, int rank) { return (int)(axis < 0 ? axis + MAX(rank, 1) : axis); }
static int dim(const Flow *flow, const char *name, int rank) {
    return axis_of(attr_int(flow->call->attrs, name), rank);
}

// An attribute that lists no axis stands for all of them.
static bool lists_axis(const Flow *flow, const char *name, int axis) {
    const Attr *list = attr_find(flow->call->attrs, name);
    bool found = !list->count;
    for (int i = 0; i < list->count; i++)
        found |= axis_of(list->ints[i], flow->x->spec.rank) == axis;
    return found;
}

// The output's extent is some function of `source`.
static void follow(Flow *flow, int axis, Symbol source) {
    flow->extents[axis] = !varies(flow, source)                     ? constant(flow, flow->to->shape[axis])
                          : symbol_would_pin(flow->symbols, source) ? GROWS
                                                                    : MAY_STAY;
}

// The output's extent is `slope` times the first input's, plus whatever the example shows.
static void follow_line(Flow *flow, int axis, Symbol slope) {
    if (!varies(flow, slope)) {
        const int64_t factor = symbol_example(flow->symbols, slope);
        flow->extents[axis] = symbol_line(flow->symbols, flow->x->extents[axis], factor,
                                          flow->to->shape[axis] - factor * flow->x->spec.shape[axis]);
    }
}

// The op takes only equal extents. Where a weight thus pins a dynamic axis, a guard makes export say so.
static void must_match(const Flow *flow, Symbol extent, Symbol weights) {
    if (!varies(flow, weights) && symbol_would_pin(flow->symbols, extent))
        symbol_read(flow->symbols, extent);
}

// Copies the extents from `first` up to `end` to the output, starting at `axis`. Gives the output's next axis.
static int take_axes(Flow *flow, int axis, const GraphValue *from, int first, int end) {
    while (first < end && axis < MAX_RANK)
        flow->extents[axis++] = from->extents[first++];
    return axis;
}

static Symbol product_of(const Flow *flow, const Symbol *extents, int first, int end) {
    Symbol product = constant(flow, 1);
    while (first < end)
        product = symbol_mul(flow->symbols, product, extents[first++]);
    return product;
}

// ---- Axes that stay ----

static void like_input(Flow *flow) { take_axes(flow, 0, flow->x, 0, flow->x->spec.rank); }

static Symbol broadcast_extents(const Flow *flow, Symbol found, Symbol extent) {
    const Symbol one = constant(flow, 1);
    if (found == one || (extent != one && !varies(flow, extent)))
        return extent;
    if (extent != one && extent != found && varies(flow, found)) // either may be 1 at another size
        return symbol_would_pin(flow->symbols, extent) ? GROWS : MAY_STAY;
    return found;
}

// Over all but the last `skipped` axes of the inputs and the output.
static void broadcast_all_but(Flow *flow, int skipped) {
    const Symbol one = constant(flow, 1);
    for (int axis = 0; axis < flow->to->rank - skipped; axis++) {
        Symbol found = one;
        for (int i = 0; i < flow->call->input_count; i++) {
            const GraphValue *each = input(flow, i);
            const int own = each ? axis + each->spec.rank - flow->to->rank : -1;
            found = broadcast_extents(flow, found, own < 0 ? one : each->extents[own]);
        }
        flow->extents[axis] = found;
    }
}

static void broadcast(Flow *flow) { broadcast_all_but(flow, 0); }

static void reduce(Flow *flow) {
    for (int axis = 0, to = 0; axis < flow->x->spec.rank; axis++)
        if (!lists_axis(flow, "dim", axis))
            flow->extents[to++] = flow->x->extents[axis];
        else if (attr_int(flow->call->attrs, "keepdim"))
            flow->extents[to++] = constant(flow, 1);
}

static void top_k(Flow *flow) {
    like_input(flow);
    flow->extents[dim(flow, "dim", flow->to->rank)] = attr(flow, "k", 0);
}

static void linear(Flow *flow) {
    must_match(flow, flow->x->extents[flow->x->spec.rank - 1], input(flow, 1)->extents[input(flow, 1)->spec.rank - 1]);
    if (input(flow, 1)->spec.rank == 2)
        take_axes(flow, take_axes(flow, 0, flow->x, 0, flow->x->spec.rank - 1), input(flow, 1), 0, 1);
}

// The factors are the last two inputs.
static void product(Flow *flow) {
    const GraphValue *a = input(flow, flow->call->input_count - 2), *b = input(flow, flow->call->input_count - 1);
    const int rows = a->spec.rank - 2, columns = b->spec.rank - 1;
    must_match(flow, a->extents[rows + 1], b->extents[MAX(columns - 1, 0)]);
    int axis = flow->to->rank - 2;
    if (rows < 0)
        axis = take_axes(flow, 0, b, 0, columns - 1);
    else if (columns == 0)
        axis = take_axes(flow, 0, a, 0, rows);
    else
        broadcast_all_but(flow, 2);
    axis = rows < 0 ? axis : take_axes(flow, axis, a, rows, rows + 1);
    take_axes(flow, axis, b, MAX(columns, 1), columns + 1);
}

static void attention(Flow *flow) {
    const GraphValue *value = input(flow, 2);
    const int rank = flow->to->rank, own = flow->x->spec.rank;
    broadcast_all_but(flow, 2);
    if (attr_int(flow->call->attrs, "enable_gqa") && own > 2)
        take_axes(flow, rank - 3, flow->x, own - 3, own - 2);
    take_axes(flow, rank - 2, flow->x, own - 2, own - 1);
    take_axes(flow, rank - 1, value, value->spec.rank - 1, value->spec.rank);
}

// ---- Axes that move ----

static void permute_axes(Flow *flow) {
    const Attr *order = attr_find(flow->call->attrs, "dims");
    for (int axis = 0; axis < order->count; axis++)
        flow->extents[axis] = flow->x->extents[axis_of(order->ints[axis], order->count)];
}

static void swap_axes(Flow *flow) {
    const int first = dim(flow, "dim0", flow->to->rank), second = dim(flow, "dim1", flow->to->rank);
    like_input(flow);
    flow->extents[first] = flow->x->extents[second];
    flow->extents[second] = flow->x->extents[first];
}

// For unsqueeze and stack.
static void add_axis(Flow *flow) {
    const int axis = take_axes(flow, 0, flow->x, 0, dim(flow, "dim", flow->to->rank));
    flow->extents[axis] = constant(flow, flow->call->input_count);
    take_axes(flow, axis + 1, flow->x, axis, flow->x->spec.rank);
}

static void drop_axis(Flow *flow) {
    const int axis = take_axes(flow, 0, flow->x, 0, dim(flow, "dim", flow->x->spec.rank));
    take_axes(flow, axis, flow->x, axis + 1, flow->x->spec.rank);
}

static void squeeze_axes(Flow *flow) {
    for (int axis = 0, to = 0; axis < flow->x->spec.rank; axis++)
        if (!lists_axis(flow, "dim", axis) ||
            !symbol_decide(flow->symbols, SYMBOL_EQUAL, flow->x->extents[axis], constant(flow, 1)))
            flow->extents[to++] = flow->x->extents[axis];
}

static void flatten_axes(Flow *flow) {
    const int rank = flow->x->spec.rank, first = dim(flow, "start_dim", rank);
    const int end = MIN(dim(flow, "end_dim", rank) + 1, rank);
    flow->extents[take_axes(flow, 0, flow->x, 0, first)] = product_of(flow, flow->x->extents, first, end);
    take_axes(flow, first + 1, flow->x, end, rank);
}

static void unflatten_axis(Flow *flow) {
    const Attr *sizes = attr_find(flow->call->attrs, "sizes");
    const int first = take_axes(flow, 0, flow->x, 0, dim(flow, "dim", flow->x->spec.rank));
    const Symbol known = constant(flow, -shape_product(sizes->ints, sizes->count)); // if one size is -1
    for (int i = 0; i < sizes->count; i++)
        flow->extents[first + i] = sizes->ints[i] < 0 ? symbol_floor_div(flow->symbols, flow->x->extents[first], known)
                                                      : constant(flow, sizes->ints[i]);
    take_axes(flow, first + sizes->count, flow->x, first + 1, flow->x->spec.rank);
}

static void like_index(Flow *flow) { take_axes(flow, 0, input(flow, 1), 0, flow->to->rank); }

// The axes of `index` take the place of one of `table`.
static void look_up(Flow *flow, const GraphValue *table, int axis, const GraphValue *index) {
    const int end = take_axes(flow, take_axes(flow, 0, table, 0, axis), index, 0, index->spec.rank);
    take_axes(flow, end, table, axis + 1, table->spec.rank);
}

static void embed(Flow *flow) { look_up(flow, input(flow, 1), 0, flow->x); }

static void select_indices(Flow *flow) {
    const GraphValue *index = input(flow, 1);
    like_input(flow);
    flow->extents[dim(flow, "dim", flow->to->rank)] = product_of(flow, index->extents, 0, index->spec.rank);
}

static void index_one_axis(Flow *flow) {
    int count = 0, last = 0;
    for (int i = 1; i < flow->call->input_count; i++)
        if (input(flow, i)) {
            count++;
            last = i;
        }
    if (count == 1)
        look_up(flow, flow->x, last - 1, input(flow, last));
}

// ---- Extents that attributes give ----

static bool is_negative(const Flow *flow, Symbol x) {
    return symbol_decide(flow->symbols, SYMBOL_LESS, x, constant(flow, 0));
}

static void sized(Flow *flow) {
    for (int axis = 0; axis < flow->to->rank; axis++)
        flow->extents[axis] = attr(flow, "size", axis);
}

static void range(Flow *flow) {
    if (given(flow, "steps")) {
        flow->extents[0] = attr(flow, "steps", 0);
        return;
    }
    Symbols *symbols = flow->symbols;
    const Symbol start = attr(flow, "start", 0), end = attr(flow, "end", 0);
    const Symbol first = symbol_floor(symbols, start), last = symbol_floor(symbols, end);
    const bool whole = symbol_to_float(symbols, first) == start && symbol_to_float(symbols, last) == end;
    const Symbol length = whole ? symbol_sub(symbols, last, first) : symbol_sub(symbols, end, start);
    flow->extents[0] = symbol_ceil(symbols, symbol_div(symbols, length, attr(flow, "step", 0)));
    is_negative(flow, flow->extents[0]);
}

static void reshaped(Flow *flow) {
    int rest = NOTHING;
    for (int axis = 0; axis < flow->to->rank; axis++) {
        flow->extents[axis] = attr(flow, "shape", axis);
        if (is_negative(flow, flow->extents[axis]))
            flow->extents[rest = axis] = constant(flow, 1);
    }
    if (rest == NOTHING)
        return;
    const Symbol all = product_of(flow, flow->x->extents, 0, flow->x->spec.rank);
    const Symbol others = product_of(flow, flow->extents, 0, flow->to->rank);
    flow->extents[rest] = symbol_example(flow->symbols, others) ? symbol_floor_div(flow->symbols, all, others) : GROWS;
}

// The input's extent at the same distance from the end, or 1.
static Symbol aligned_extent(const Flow *flow, int axis) {
    axis += flow->x->spec.rank - flow->to->rank;
    return axis < 0 ? constant(flow, 1) : flow->x->extents[axis];
}

static void expanded(Flow *flow) {
    for (int axis = 0; axis < flow->to->rank; axis++) {
        const Symbol size = attr(flow, "shape", axis);
        flow->extents[axis] = is_negative(flow, size) ? aligned_extent(flow, axis) : size;
    }
}

static void repeated(Flow *flow) {
    const char *name = flow->call->attrs.items[0].name;
    for (int axis = 0, index = length_of(flow, name) - flow->to->rank; axis < flow->to->rank; axis++, index++) {
        const Symbol times = index < 0 ? constant(flow, 1) : attr(flow, name, index);
        flow->extents[axis] = symbol_mul(flow->symbols, aligned_extent(flow, axis), times);
    }
}

static void interleaved(Flow *flow) {
    const int axis = dim(flow, "dim", flow->to->rank);
    like_input(flow);
    if (flow->to->rank == 1)
        flow->extents[0] = product_of(flow, flow->x->extents, 0, flow->x->spec.rank);
    flow->extents[axis] = symbol_mul(flow->symbols, flow->extents[axis], attr(flow, "repeats", 0));
}

static void padded(Flow *flow) {
    like_input(flow);
    for (int i = 0; i < length_of(flow, "pad"); i++) {
        Symbol *extent = &flow->extents[flow->to->rank - 1 - i / 2];
        *extent = symbol_add(flow->symbols, *extent, attr(flow, "pad", i));
    }
}

static void joined(Flow *flow) {
    const int axis = dim(flow, "dim", flow->to->rank);
    Symbol total = constant(flow, 0);
    for (int i = 0; i < flow->call->input_count; i++) {
        const GraphValue *part = input(flow, i);
        if (part->spec.rank != flow->to->rank) { // an empty vector
            symbol_read(flow->symbols, part->extents[0]);
            continue;
        }
        total = symbol_add(flow->symbols, total, part->extents[axis]);
        for (int other = 0; other < part->spec.rank; other++)
            if (flow->extents[other] < 0 || !varies(flow, part->extents[other]))
                flow->extents[other] = part->extents[other];
    }
    flow->extents[axis] = total;
}

static Symbol from_the_end(Symbols *symbols, Symbol index, Symbol extent) {
    const Symbol negative = symbol_compare(symbols, SYMBOL_LESS, index, symbol_int(symbols, 0));
    return symbol_add(symbols, index, symbol_mul(symbols, negative, extent));
}

static Symbol slice_bound(Symbols *symbols, Symbol index, Symbol extent) {
    const int64_t vast = INT64_C(1) << 56; // no tensor is as long, and sums with more could overflow
    if (!symbol_varies(symbols, index) && symbol_example(symbols, index) > vast)
        return extent;
    if (!symbol_varies(symbols, index) && symbol_example(symbols, index) < -vast)
        return symbol_int(symbols, 0);
    index = from_the_end(symbols, index, extent);
    return symbol_min(symbols, symbol_max(symbols, index, symbol_int(symbols, 0)), extent);
}

Symbol cut_start(OpGraph *graph, const GraphCall *call, Symbol extent) {
    const Symbol start = graph_attr(graph, call, attr_given(call->attrs, "index") ? "index" : "start", 0);
    return (attr_given(call->attrs, "step") ? slice_bound : from_the_end)(&graph->symbols, start, extent);
}

static void sliced(Flow *flow) {
    Symbols *symbols = flow->symbols;
    like_input(flow);
    Symbol *extent = &flow->extents[dim(flow, "dim", flow->to->rank)];
    const Symbol start = cut_start(flow->graph, flow->call, *extent);
    const Symbol stop = given(flow, "stop") ? slice_bound(symbols, attr(flow, "stop", 0), *extent) : *extent;
    const Symbol span = symbol_max(symbols, symbol_sub(symbols, stop, start), constant(flow, 0));
    *extent = symbol_ceil_div(symbols, span, attr(flow, "step", 0));
}

// Where the op would refuse the range, a slice would only cut it short.
static void narrowed(Flow *flow) {
    like_input(flow);
    Symbol *extent = &flow->extents[dim(flow, "dim", flow->to->rank)];
    const Symbol start = cut_start(flow->graph, flow->call, *extent), length = attr(flow, "length", 0);
    is_negative(flow, start);
    is_negative(flow, length);
    symbol_decide(flow->symbols, SYMBOL_LESS_EQUAL, symbol_add(flow->symbols, start, length), *extent);
    *extent = length;
}

static void split_up(Flow *flow) {
    Symbols *symbols = flow->symbols;
    like_input(flow);
    Symbol *extent = &flow->extents[dim(flow, "dim", flow->to->rank)];
    if (given(flow, "sections")) {
        *extent = attr(flow, "sections", flow->output);
        return;
    }
    const Symbol size = given(flow, "chunks") ? symbol_ceil_div(symbols, *extent, attr(flow, "chunks", 0))
                                              : attr(flow, "split_size", 0);
    const Symbol rest = symbol_sub(symbols, *extent, symbol_line(symbols, size, flow->output, 0));
    *extent = symbol_min(symbols, size, symbol_max(symbols, rest, constant(flow, 0)));
}

// Each extent is a fixed multiple or part of the input's.
static void scaled(Flow *flow) {
    for (int axis = 0; axis < flow->to->rank; axis++) {
        const int64_t from = flow->x->spec.shape[axis];
        const Symbol multiple = symbol_line(flow->symbols, flow->x->extents[axis], flow->to->shape[axis], 0);
        if (from)
            flow->extents[axis] = symbol_floor_div(flow->symbols, multiple, constant(flow, from));
    }
}

// ---- Windows ----

// `list` is an attribute that may have a value for each spatial axis.
static int first_spatial_axis(const Flow *flow, const char *list) {
    const int listed = length_of(flow, list), rank = flow->to->rank;
    return given(flow, "dims") ? rank - (int)attr_int(flow->call->attrs, "dims") : listed > 1 ? rank - listed : 2;
}

// For the ops that undo a window.
static void widened(Flow *flow, int first, const char *stride) {
    for (int axis = first; axis < flow->to->rank; axis++)
        if (given(flow, "output_size"))
            flow->extents[axis] = attr(flow, "output_size", length_of(flow, "output_size") - flow->to->rank + axis);
        else
            follow_line(flow, axis, attr(flow, stride, axis - first));
}

static void convolved(Flow *flow) {
    const GraphValue *weight = input(flow, 1);
    const int first = flow->to->rank - (weight->spec.rank - 2);
    const bool transposed = attr_find(flow->call->attrs, "output_padding")->name;
    take_axes(flow, 0, flow->x, 0, first - 1);
    must_match(flow, flow->x->extents[first - 1], weight->extents[!transposed]);
    follow(flow, first - 1, weight->extents[transposed]);
    if (varies(flow, product_of(flow, weight->extents, 2, weight->spec.rank)))
        return;
    for (int axis = first; axis < flow->to->rank && !transposed; axis++)
        if (attr(flow, "stride", axis - first) == constant(flow, 1))
            follow_line(flow, axis, constant(flow, 1));
        else
            follow(flow, axis, flow->x->extents[axis]);
    if (transposed)
        widened(flow, first, "stride");
}

bool pools_globally(OpGraph *graph, const GraphCall *call, int dims) {
    const GraphValue *x = &graph->values.items[call->inputs[0]];
    const Attr *padding = attr_find(call->attrs, "padding"), *dilation = attr_find(call->attrs, "dilation");
    bool global = graph_attr_symbols(graph, attr_find(call->attrs, "kernel_size"));
    for (int axis = 0; axis < dims; axis++)
        global &= graph_attr(graph, call, "kernel_size", axis) == x->extents[x->spec.rank - dims + axis];
    for (int i = 0; i < padding->count; i++)
        global &= !padding->ints[i] && !graph_attr_symbols(graph, padding);
    for (int i = 0; i < dilation->count; i++)
        global &= dilation->ints[i] == 1 && !graph_attr_symbols(graph, dilation);
    return global;
}

static void pooled(Flow *flow) {
    const int first = take_axes(flow, 0, flow->x, 0, first_spatial_axis(flow, "kernel_size"));
    const bool is_global = pools_globally(flow->graph, flow->call, flow->to->rank - first);
    const bool is_fixed = !graph_attr_symbols(flow->graph, attr_find(flow->call->attrs, "kernel_size"));
    for (int axis = first; axis < flow->to->rank; axis++)
        if (is_global)
            flow->extents[axis] = constant(flow, 1);
        else if (is_fixed)
            follow(flow, axis, flow->x->extents[axis]);
}

static void unpooled(Flow *flow) {
    const int first = take_axes(flow, 0, flow->x, 0, first_spatial_axis(flow, "kernel_size"));
    widened(flow, first, given(flow, "stride") ? "stride" : "kernel_size");
}

static void adapted(Flow *flow) {
    like_input(flow);
    for (int first = first_spatial_axis(flow, "output_size"), axis = first; axis < flow->to->rank; axis++) {
        const Symbol size = attr(flow, "output_size", axis - first);
        flow->extents[axis] = is_negative(flow, size) ? flow->extents[axis] : size;
    }
}

static void resized(Flow *flow) {
    Symbols *symbols = flow->symbols;
    like_input(flow);
    for (int axis = 2; axis < flow->to->rank; axis++)
        flow->extents[axis] =
            given(flow, "size")
                ? attr(flow, "size", axis - 2)
                : symbol_floor(symbols, symbol_mul(symbols, flow->extents[axis], attr(flow, "scale_factor", axis - 2)));
}

// ---- Warping and detection ----

static void sampled(Flow *flow) {
    take_axes(flow, take_axes(flow, 0, flow->x, 0, 2), input(flow, 1), 1, flow->to->rank - 1);
}

static void affine_points(Flow *flow) {
    const int last = flow->to->rank - 1;
    take_axes(flow, 0, flow->x, 0, 1);
    for (int axis = 1; axis < last; axis++)
        flow->extents[axis] = attr(flow, "size", axis + 1);
    flow->extents[last] = constant(flow, flow->to->shape[last]);
}

// The batch, and channels that are a multiple or a part of the input's.
static int take_batch_and_channels(Flow *flow, int columns_rank) {
    const int axis = take_axes(flow, 0, flow->x, 0, columns_rank - 2);
    follow(flow, axis, flow->x->extents[axis]);
    return axis + 1;
}

static void unfolded(Flow *flow) {
    const int first = take_batch_and_channels(flow, flow->to->rank);
    follow(flow, first, product_of(flow, flow->x->extents, first, flow->x->spec.rank));
}

static void folded(Flow *flow) {
    const int first = take_batch_and_channels(flow, flow->x->spec.rank);
    for (int axis = first; axis < flow->to->rank; axis++)
        flow->extents[axis] = attr(flow, "output_size", axis - first);
}

static void windowed(Flow *flow) {
    const int rank = flow->x->spec.rank, axis = dim(flow, "dim", rank);
    like_input(flow);
    if (rank)
        follow(flow, axis, flow->x->extents[axis]);
    flow->extents[rank] = attr(flow, "size", 0);
}

static void box_pairs(Flow *flow) {
    broadcast_all_but(flow, 2);
    for (int i = 0; i < 2; i++)
        flow->extents[flow->to->rank - 2 + i] = input(flow, i)->extents[input(flow, i)->spec.rank - 2];
}

static void pooled_boxes(Flow *flow) {
    take_axes(flow, take_axes(flow, 0, input(flow, 1), 0, 1), flow->x, 1, 2);
    for (int axis = 2; axis < flow->to->rank; axis++)
        flow->extents[axis] = attr(flow, "output_size", axis - 2);
}

static void deformed(Flow *flow) {
    take_axes(flow, 0, input(flow, 1), 0, flow->to->rank);
    flow->extents[1] = input(flow, 2)->extents[0];
}

static void listed_coordinates(Flow *flow) { flow->extents[1] = constant(flow, flow->x->spec.rank); }

static void distinct(Flow *flow) {
    const bool has_axis = given(flow, "dim");
    const int axis = dim(flow, "dim", flow->x->spec.rank);
    if (flow->output == 0 && has_axis) {
        like_input(flow);
        flow->extents[axis] = GROWS;
    } else if (flow->output == 1) {
        take_axes(flow, 0, flow->x, axis, has_axis ? axis + 1 : flow->x->spec.rank);
    }
}

// ---- Sums of products, spectra and sequences. These read attributes that the op has checked already ----

static void contracted(Flow *flow) {
    const GraphCall *call = flow->call;
    const Symbol one = constant(flow, 1);
    Equation equation;
    int ranks[MAX_OPERANDS_OF_EINSUM];
    for (int i = 0; i < call->input_count; i++)
        ranks[i] = input(flow, i)->spec.rank;
    if (!equation_parse(&flow->graph->memory, attr_find(call->attrs, "equation")->string, ranks, call->input_count,
                        &equation))
        return;
    for (int axis = 0; axis < flow->to->rank; axis++) {
        flow->extents[axis] = one;
        for (int i = 0; i < call->input_count; i++)
            for (int own = 0; own < ranks[i]; own++)
                if (equation.inputs[i].labels[own] == equation.output.labels[axis])
                    flow->extents[axis] = broadcast_extents(flow, flow->extents[axis], input(flow, i)->extents[own]);
    }
}

// The parts of a complex tensor have its axes but the last.
static void paired(Flow *flow) {
    const Spec *pairs = flow->to;
    Spec parts = *pairs;
    parts.rank--;
    flow->to = &parts;
    broadcast(flow);
    flow->to = pairs;
    flow->extents[parts.rank] = constant(flow, 2);
}

static void transformed(Flow *flow) {
    const int rank = flow->x->spec.rank - flow->x->handle->is_complex;
    const Fourier fourier = fourier_of(&flow->graph->memory, flow->call->op, flow->call->attrs, rank);
    like_input(flow);
    flow->extents[rank] = constant(flow, 2);
    for (int i = 0; i < fourier.count; i++) {
        const Symbol length = fourier_length(flow->graph, flow->call, &fourier, i);
        flow->extents[fourier.axes[i]] =
            is_halved(&fourier, i) && !fourier.inverse ? halved_length(flow->symbols, length) : length;
    }
}

static void frequencies(Flow *flow) {
    const Symbol length = attr(flow, "n", 0);
    flow->extents[0] = flow->call->op->name[0] == 'r' ? halved_length(flow->symbols, length) : length;
}

static void recurred(Flow *flow) {
    const RnnForm form = rnn_form(flow->call->op, flow->call->attrs);
    const int last = flow->to->rank - 1;
    const GraphValue *weight = input(flow, first_weight(&form, 0, 0));
    must_match(flow, flow->x->extents[last], weight->extents[1]);
    like_input(flow);
    if (flow->output) {
        flow->extents[0] = constant(flow, flow->to->shape[0]);
        flow->extents[1] = flow->x->extents[!form.batch_first];
    }
    follow(flow, last, weight->extents[0]);
}

typedef struct {
    const char *ops;
    void (*infer)(Flow *flow);
    const char *attrs; // those that may hold symbols. "*" is all
} Row;

static const Row rows[] = {
    {"add addcdiv addcmul bitwise_and bitwise_not bitwise_or bitwise_xor clamp div elu floor_divide fmod gelu hardtanh "
     "lerp "
     "leaky_relu masked_fill maximum minimum mul neg pow remainder square sub where",
     broadcast, "*"},
    {"batch_norm channel_dropout channel_shuffle clone contiguous copy cumsum detach dropout empty_like fill flip "
     "full_like group_norm instance_norm layer_norm local_response_norm log_softmax normalize ones_like prelu roll "
     "softmax to tril triu zeros_like",
     like_input, "*"},
    {"all amax amin any argmax argmin logsumexp max mean min norm prod std std_mean sum var var_mean", reduce},
    {"addmm baddbmm bmm dot matmul mm mv", product},
    {"adaptive_avg_pool adaptive_max_pool", adapted, "output_size"},
    {"affine_grid", affine_points, "size"},
    {"arange linspace", range, "*"},
    {"avg_pool max_pool", pooled, "kernel_size"},
    {"box_iou", box_pairs},
    {"cat", joined},
    {"chunk split", split_up, "sections split_size"},
    {"complex complex_view", paired},
    {"conj fftshift ifftshift real view_as_complex view_as_real", like_input},
    {"einsum", contracted},
    {"fftfreq rfftfreq", frequencies, "d n"},
    {"fftn ifftn irfftn rfftn", transformed, "s"},
    {"gru lstm rnn", recurred},
    {"conv conv_transpose", convolved, "output_size"},
    {"deform_conv", deformed},
    {"embedding", embed},
    {"empty full ones zeros", sized, "*"},
    {"expand", expanded, "shape"},
    {"flatten", flatten_axes},
    {"fold", folded, "output_size"},
    {"gather", like_index},
    {"glu pixel_shuffle pixel_unshuffle", scaled},
    {"grid_sample", sampled},
    {"index", index_one_axis},
    {"index_select", select_indices},
    {"interpolate", resized, "scale_factor size"},
    {"attention", attention},
    {"linear", linear},
    {"max_unpool", unpooled, "output_size"},
    {"narrow", narrowed, "length start"},
    {"nonzero", listed_coordinates},
    {"pad", padded, "pad value"},
    {"permute", permute_axes},
    {"repeat tile", repeated, "*"},
    {"repeat_interleave", interleaved, "repeats"},
    {"reshape view", reshaped, "shape"},
    {"roi_align", pooled_boxes},
    {"select unbind", drop_axis, "index"},
    {"slice", sliced, "start step stop"},
    {"squeeze", squeeze_axes},
    {"stack unsqueeze", add_axis},
    {"topk", top_k, "k"},
    {"transpose", swap_axes},
    {"unflatten", unflatten_axis},
    {"unfold", unfolded},
    {"unique", distinct},
    {"windows", windowed},
};

// Null if none serves the call.
static const Row *find_row(const OpGraph *graph, const GraphCall *call) {
    const Row *row = call->op->formula || call->op->elementwise ? &rows[0] : NULL;
    for (int i = 0; i < COUNT_OF(rows) && !row; i++)
        row = is_listed(rows[i].ops, call->op->name) ? &rows[i] : NULL;
    for (int i = 0; row && i < call->attrs.count; i++)
        if (graph_attr_symbols(graph, &call->attrs.items[i]) && !is_listed(row->attrs, "*") &&
            !is_listed(row->attrs, call->attrs.items[i].name))
            return NULL;
    return row;
}

static bool has_symbols(const Flow *flow) {
    bool found = false;
    for (int i = 0; i < flow->call->attrs.count; i++)
        found |= graph_attr_symbols(flow->graph, &flow->call->attrs.items[i]) != NULL;
    for (int i = 0; i < flow->call->input_count; i++)
        for (int axis = 0; input(flow, i) && axis < input(flow, i)->spec.rank; axis++)
            found |= varies(flow, input(flow, i)->extents[axis]);
    return found;
}

// Stores the extents that agree with the example. Each other one becomes a new symbol.
static void store_extents(const Flow *flow, int number) {
    GraphValue *value = &flow->graph->values.items[number];
    for (int axis = 0; axis < value->spec.rank; axis++) {
        const Symbol found = flow->extents[axis];
        const SymbolNode *old = symbol_node(flow->symbols, value->extents[axis]);
        const bool has_own = old->kind == SYMBOL_EXTENT && old->value == number; // from an earlier inference
        if (found >= 0 && symbol_example(flow->symbols, found) == value->spec.shape[axis])
            value->extents[axis] = found;
        else if (!has_own)
            value->extents[axis] = symbol_extent(flow->symbols, number, axis, value->spec.shape[axis],
                                                 found == MAY_STAY ? EXTENT_MAY_STAY : EXTENT_GROWS, NULL);
    }
}

void infer_extents(OpGraph *graph, const GraphCall *call) {
    Flow flow = {graph, &graph->symbols, call};
    flow.x = input(&flow, 0);
    if (!has_symbols(&flow) && !call->op->sized_by_values)
        return;
    const Row *row = find_row(graph, call);
    graph->symbols.place = call->place;
    for (; flow.output < call->output_count; flow.output++) {
        const int number = call->outputs[flow.output];
        if (number == NOTHING)
            continue;
        flow.to = &graph->values.items[number].spec;
        for (int axis = 0; axis < MAX_RANK; axis++)
            flow.extents[axis] = row ? GROWS : MAY_STAY;
        if (call->in_place || call->stores)
            like_input(&flow);
        else if (row)
            row->infer(&flow);
        store_extents(&flow, number);
    }
}
