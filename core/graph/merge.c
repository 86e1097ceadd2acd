// One graph from several traces of a function that was given plain sizes. Nothing is guessed from their numbers: the
// traces must make the same calls with the same numbers, but for shapes that follow from what is reshaped.
#include "core/graph/graph.h"
#include "core/launch/host.h"

#define ADVICE "Name the dynamic axes to bk_recording_begin, and compute with bk_tensor_extent"

typedef struct {
    Scope *scope;
    OpGraph *merged;
    OpGraph *const *graphs;
    int count;
} Merger;

static void copy_graph(Scope *scope, OpGraph *to, const OpGraph *from) {
    symbols_copy(scope, &to->symbols, &from->symbols);
    for (int i = 0; i < from->values.count; i++)
        if (scope_check_memory(scope, !scope->error && ARRAY_PUSH(&to->values, from->values.items[i]))) {
            retain(from->values.items[i].handle);
            retain(from->values.items[i].constant);
        }
    for (int i = 0; i < from->calls.count; i++)
        if (scope_check_memory(scope, !scope->error && ARRAY_PUSH(&to->calls, from->calls.items[i])))
            retain(from->calls.items[i].body.owner);
    for (int i = 0; i < from->inputs.count; i++)
        scope_check_memory(scope, ARRAY_PUSH(&to->inputs, from->inputs.items[i]));
    for (int i = 0; i < from->outputs.count; i++)
        scope_check_memory(scope, ARRAY_PUSH(&to->outputs, from->outputs.items[i]));
    for (int i = 0; i < from->attr_symbols.count; i++)
        scope_check_memory(scope, ARRAY_PUSH(&to->attr_symbols, from->attr_symbols.items[i]));
}

static bool same_numbers(const int *a, const int *b, int count) {
    return !count || memcmp(a, b, (size_t)count * sizeof(int)) == 0;
}

static bool same_ports(const GraphPorts *a, const GraphPorts *b) {
    bool same = a->count == b->count;
    for (int i = 0; same && i < a->count; i++)
        same = a->items[i].value == b->items[i].value;
    return same;
}

static bool same_calls(const OpGraph *a, const OpGraph *b) {
    bool same = a->values.count == b->values.count && a->calls.count == b->calls.count &&
                same_ports(&a->inputs, &b->inputs) && same_ports(&a->outputs, &b->outputs);
    for (int i = 0; same && i < a->values.count; i++) {
        const GraphValue *x = &a->values.items[i], *y = &b->values.items[i];
        same = x->spec.rank == y->spec.rank && x->spec.dtype == y->spec.dtype && !x->constant == !y->constant &&
               !x->handle->storage == !y->handle->storage;
    }
    for (int i = 0; same && i < a->calls.count; i++) {
        const GraphCall *x = &a->calls.items[i], *y = &b->calls.items[i];
        same = x->op == y->op && x->stores == y->stores && x->body.owner == y->body.owner &&
               x->input_count == y->input_count && x->output_count == y->output_count &&
               same_numbers(x->inputs, y->inputs, x->input_count) &&
               same_numbers(x->outputs, y->outputs, x->output_count);
        for (int k = 0; same && k < x->attrs.count; k++)
            same =
                x->attrs.items[k].kind == y->attrs.items[k].kind && x->attrs.items[k].count == y->attrs.items[k].count;
    }
    return same;
}

static bool same_values(Scope *scope, Tensor *a, Tensor *b) {
    if (!a->storage)
        return a->value.integer == b->value.integer;
    if (!has_shape(a, b->rank, b->shape))
        return false;
    if (a->storage == b->storage && a->offset == b->offset)
        return true;
    const size_t bytes = (size_t)(element_count(a) * dtype_size(a->dtype));
    char *values = scope_allocate(scope, 2, bytes);
    if (!values)
        return false;
    tensor_read(scope, a, values);
    tensor_read(scope, b, values + bytes);
    return memcmp(values, values + bytes, bytes) == 0;
}

static void check_constants(const Merger *merger, const OpGraph *other) {
    const OpGraph *graph = merger->merged;
    for (int i = 0; i < graph->values.count && !merger->scope->error; i++) {
        const GraphValue *value = &graph->values.items[i];
        if (value->constant && !symbol_varies(&graph->symbols, value->number))
            REQUIRE(merger->scope, same_values(merger->scope, value->constant, other->values.items[i].constant),
                    BK_ERROR_UNSUPPORTED, "a number or a tensor from the host differs between the recordings. " ADVICE);
    }
}

static void open_input_axes(const Merger *merger, const OpGraph *other) {
    OpGraph *graph = merger->merged;
    for (int i = 0; i < graph->inputs.count; i++) {
        const int number = graph->inputs.items[i].value;
        GraphValue *value = &graph->values.items[number];
        for (int axis = 0; axis < value->spec.rank; axis++)
            if (!symbol_varies(&graph->symbols, value->extents[axis]) &&
                other->values.items[number].spec.shape[axis] != value->spec.shape[axis])
                value->extents[axis] =
                    symbol_extent(&graph->symbols, number, axis, value->spec.shape[axis], EXTENT_GROWS, NULL);
    }
}

static int64_t attr_bits(const OpGraph *graph, int position, int attr, int index) {
    return graph->calls.items[position].attrs.items[attr].ints[index];
}

// Whether a plain number among a call's attributes differs between the graphs.
static bool differs(const Merger *merger, int position, int attr, int index) {
    const OpGraph *first = merger->graphs[0];
    const Symbol *symbols = graph_attr_symbols(first, &first->calls.items[position].attrs.items[attr]);
    bool found = false;
    for (int i = 1; i < merger->count; i++)
        found |= attr_bits(merger->graphs[i], position, attr, index) != attr_bits(first, position, attr, index);
    return found && !(symbols && symbol_varies(&first->symbols, symbols[index]));
}

// The extent of a reshaped value that an entry of its new shape repeats in all graphs. Otherwise -1, "the rest".
static Symbol find_kept_extent(const Merger *merger, int position, int index) {
    const int input = merger->merged->calls.items[position].inputs[0];
    const GraphValue *value = &merger->merged->values.items[input];
    for (int axis = 0; axis < value->spec.rank; axis++) {
        bool same = true;
        for (int i = 0; i < merger->count; i++)
            same &= merger->graphs[i]->values.items[input].spec.shape[axis] ==
                    attr_bits(merger->graphs[i], position, 0, index);
        if (same)
            return value->extents[axis];
    }
    return symbol_int(&merger->merged->symbols, -1);
}

// False if more than one entry of the shape is left to follow from the number of elements.
static bool open_shape(const Merger *merger, int position) {
    OpGraph *graph = merger->merged;
    GraphCall *call = &graph->calls.items[position];
    Attr *shape = graph_allocate(merger->scope, graph, 1, sizeof *shape);
    Symbol entries[ATTR_MAX_VALUES];
    int open = 0;
    if (!shape)
        return true;
    *shape = call->attrs.items[0];
    for (int i = 0; i < shape->count; i++) {
        entries[i] = differs(merger, position, 0, i) ? find_kept_extent(merger, position, i)
                                                     : graph_attr(graph, call, "shape", i);
        open += symbol_example(&graph->symbols, entries[i]) == -1;
    }
    graph_set_attr_symbols(merger->scope, graph, shape, entries);
    call->attrs.items = shape;
    return open <= 1;
}

static void merge_call(const Merger *merger, int position) {
    const GraphCall *call = &merger->merged->calls.items[position];
    const char *different = NULL;
    for (int attr = 0; attr < call->attrs.count; attr++)
        for (int i = 0; i < call->attrs.items[attr].count; i++)
            different = differs(merger, position, attr, i) ? call->attrs.items[attr].name : different;
    const bool reshapes = is_listed("reshape view", call->op->name);
    if (REQUIRE(merger->scope, !different || (reshapes && (call->stores || open_shape(merger, position))),
                BK_ERROR_UNSUPPORTED, "the attribute '%s' of %s differs between the recordings. " ADVICE, different,
                call->op->name))
        infer_extents(merger->merged, call);
}

OpGraph *graph_merge(Scope *scope, OpGraph *const *graphs, int count) {
    const Merger merger = {scope, graph_new(scope), graphs, count};
    if (merger.merged)
        copy_graph(scope, merger.merged, graphs[0]);
    for (int i = 1; i < count && REQUIRE(scope, same_calls(graphs[0], graphs[i]), BK_ERROR_UNSUPPORTED,
                                         "the pass makes other calls, or tensors of other ranks, when a dynamic axis "
                                         "has another size");
         i++) {
        check_constants(&merger, graphs[i]);
        open_input_axes(&merger, graphs[i]);
    }
    for (int position = 0; count > 1 && !scope->error && position < merger.merged->calls.count; position++)
        merge_call(&merger, position);
    return !scope->error && symbols_check(scope, &merger.merged->symbols) ? merger.merged : NULL;
}
