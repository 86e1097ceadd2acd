// Tracing: the op calls of a function become a graph. A change in place gives the tensor a new value.
#include "core/graph/graph.h"

enum { MOST_FIXED_INPUTS = 8, LONGEST_PLACE = 256 };

const char *trace_place(Scope *scope) {
    OpGraph *graph = traced_graph(scope);
    char place[LONGEST_PLACE] = "";
    if (graph->locate)
        graph->locate(graph->locator_user, place, LONGEST_PLACE - 1);
    if (strcmp(place, graph->symbols.place) != 0)
        graph->symbols.place = graph_string(scope, graph, place);
    return graph->symbols.place;
}

static uint64_t version_of(const Tensor *tensor) { return tensor->storage ? tensor->storage->version : 0; }

// With the example's extents as constants.
static int add_value(Scope *scope, Tensor *handle, Tensor *constant, int call, int view_call) {
    OpGraph *graph = traced_graph(scope);
    const int number = graph->values.count;
    GraphValue value = {spec_of(handle), .handle = handle,      .constant = constant, .version = version_of(handle),
                        .call = call,    .view_call = view_call};
    for (int axis = 0; axis < handle->rank; axis++)
        value.extents[axis] = symbol_int(&graph->symbols, handle->shape[axis]);
    if (!handle->storage)
        value.number = number_symbol(graph, handle);
    if (!symbols_check(scope, &graph->symbols) || !scope_check_memory(scope, ARRAY_PUSH(&graph->values, value)))
        return NOTHING;
    retain(handle);
    retain(constant);
    scope_check_memory(scope, table_put(&graph->current, handle, number));
    if (handle->storage && table_find(&graph->storages, handle->storage) < 0)
        scope_check_memory(scope, table_put(&graph->storages, handle->storage, number));
    return scope->error ? NOTHING : number;
}

// Whether a handle that no traced call made holds what it held before the trace began.
static bool is_outside(const Scope *scope, const Tensor *tensor) {
    const OpGraph *graph = traced_graph(scope);
    const int first = table_find(&graph->storages, tensor->storage);
    if (first < 0)
        return tensor->birth != capture_birth(scope) || !tensor->storage->buffer->pending;
    const GraphValue *value = &graph->values.items[first];
    return value->constant == value->handle && value->version == version_of(tensor);
}

int trace_value(Scope *scope, Tensor *tensor) {
    const OpGraph *graph = traced_graph(scope);
    if (!tensor->storage) // each use of a number is a value, however the caller reuses handles
        return add_value(scope, tensor, tensor, NOTHING, NOTHING);
    const int value = table_find(&graph->current, tensor);
    if (value >= 0)
        return REQUIRE(
                   scope, graph->values.items[value].version == version_of(tensor), BK_ERROR_UNSUPPORTED,
                   "export cannot follow a tensor of shape %s that was changed in place through another tensor on the "
                   "same memory. Make that change out of place",
                   SHAPE_TEXT(tensor))
                   ? value
                   : NOTHING;
    if (!REQUIRE(scope, is_outside(scope, tensor), BK_ERROR_UNSUPPORTED,
                 "export cannot tell how a tensor of shape %s was made: it comes from no op, but from a gradient or "
                 "another view of an input",
                 SHAPE_TEXT(tensor)))
        return NOTHING;
    return add_value(scope, tensor, tensor, NOTHING, NOTHING);
}

static void add_constant(Scope *scope, Tensor *copy, Tensor *constant) {
    add_value(scope, copy, constant, NOTHING, NOTHING);
}

// Gives its number, with every input NOTHING.
static int add_call(Scope *scope, GraphCall call) {
    OpGraph *graph = traced_graph(scope);
    const int room = MAX(call.input_count, MOST_FIXED_INPUTS);
    call.inputs = graph_allocate(scope, graph, (size_t)room, sizeof(int));
    for (int i = 0; call.inputs && i < room; i++)
        call.inputs[i] = NOTHING;
    return call.inputs && scope_check_memory(scope, ARRAY_PUSH(&graph->calls, call)) ? graph->calls.count - 1 : NOTHING;
}

static int open_call(Scope *scope, const Op *op, Tensors inputs) {
    const int64_t *modes = scope->context->modes;
    REQUIRE(scope, !op->autocast || !(modes[BK_MODE_AUTOCAST_CPU] || modes[BK_MODE_AUTOCAST_CUDA]),
            BK_ERROR_UNSUPPORTED,
            "export cannot follow autocast. Switch it off, or convert the model to the half type");
    const int call = add_call(scope, (GraphCall){op, .promoted = promoted_type(inputs), .input_count = inputs.count,
                                                 .place = trace_place(scope)});
    for (int i = 0; i < inputs.count && !scope->error; i++)
        if (inputs.items[i])
            traced_graph(scope)->calls.items[call].inputs[i] = trace_value(scope, inputs.items[i]);
    return call;
}

static Tensors example_inputs(Scope *scope, int position) {
    const OpGraph *graph = traced_graph(scope);
    const GraphCall *call = &graph->calls.items[position];
    Tensor **examples = (Tensor **)scope_allocate(scope, (size_t)call->input_count, sizeof(Tensor *));
    for (int i = 0; i < call->input_count && !scope->error; i++) {
        examples[i] = call->inputs[i] == NOTHING ? NULL : graph_evaluate(scope, graph, call->inputs[i], true);
        REQUIRE(scope, examples[i] || call->inputs[i] == NOTHING, BK_ERROR_UNSUPPORTED,
                "export needs the values of the inputs of %s, but they are random or come from training",
                call->op->name);
    }
    return (Tensors){examples, call->input_count};
}

// Whether it is a view of a cut that takes a whole inner axis in the example, but not at every size.
static bool is_cut_at_other_sizes(const OpGraph *graph, const GraphValue *value) {
    while (value->view_call != NOTHING) {
        const GraphCall *call = &graph->calls.items[value->view_call];
        const GraphValue *whole = &graph->values.items[call->inputs[0]];
        const bool cuts = is_listed("chunk narrow slice split", call->op->name);
        for (int axis = 1; cuts && axis < value->spec.rank; axis++)
            if (value->extents[axis] != whole->extents[axis] && value->spec.shape[axis] == whole->spec.shape[axis])
                return true;
        value = whole;
    }
    return false;
}

// Whether the value is contiguous only at sizes like the example's, as when a dynamic axis has one element there.
static bool is_contiguous_by_chance(const OpGraph *graph, const GraphValue *value) {
    int64_t step = 1;
    bool has_gap = is_cut_at_other_sizes(graph, value);
    for (int axis = value->spec.rank - 1; axis >= 0; step *= value->spec.shape[axis--])
        has_gap |= symbol_varies(&graph->symbols, value->extents[axis]) && value->spec.shape[axis] == 1 &&
                   value->handle->strides[axis] > step;
    return has_gap && is_contiguous(value->handle);
}

// Gives a new value to each tensor that the changed one is a view of.
static void store_through_views(Scope *scope, int changed, uint64_t version_before) {
    OpGraph *graph = traced_graph(scope);
    while (!scope->error && graph->values.items[changed].view_call != NOTHING) {
        const GraphCall view = graph->calls.items[graph->values.items[changed].view_call];
        const int whole = table_find(&graph->current, graph->values.items[view.inputs[0]].handle);
        const GraphValue before = graph->values.items[whole];
        if (before.version != version_before || view.output_count != 1)
            return;
        const int call = add_call(scope, (GraphCall){view.op, view.attrs, view.promoted, .input_count = 2,
                                                     .stores = true, .place = graph->symbols.place});
        int *output = graph_allocate(scope, graph, 1, sizeof *output);
        if (scope->error)
            return;
        GraphCall *store = &graph->calls.items[call];
        store->inputs[0] = whole;
        store->inputs[1] = changed;
        store->outputs = output;
        store->output_count = 1;
        changed = *output = add_value(scope, before.handle, NULL, call, before.view_call);
        if (!scope->error)
            infer_extents(graph, store);
    }
}

// The call that a change of `output` must be stored through, or NOTHING.
static int find_view_call(const OpGraph *graph, int position, const Tensor *output) {
    const GraphCall *call = &graph->calls.items[position];
    const GraphValue *first = call->inputs[0] == NOTHING ? NULL : &graph->values.items[call->inputs[0]];
    if (!first || output->storage != first->handle->storage)
        return NOTHING;
    // At other sizes these may copy. If the result is changed, a later use of the base is then refused.
    if (is_listed("flatten reshape", call->op->name) && is_contiguous_by_chance(graph, first))
        return NOTHING;
    return output == first->handle ? first->view_call : position;
}

static void close_call(Scope *scope, int position, Attrs attrs, Tensors outputs, bool in_place) {
    OpGraph *graph = traced_graph(scope);
    if (scope->error)
        return;
    GraphCall *call = &graph->calls.items[position];
    Attr resolved[MAX_ATTRS];
    attrs = attrs_resolve(scope, call->op->attrs, attrs, resolved);
    Attr *kept = graph_allocate(scope, graph, (size_t)attrs.count, sizeof *kept);
    call->outputs = graph_allocate(scope, graph, (size_t)outputs.count, sizeof(int));
    if (scope->error)
        return;
    call->attrs = (Attrs){memcpy(kept, resolved, (size_t)attrs.count * sizeof *kept), attrs.count};
    call->in_place = in_place;
    // At other sizes it copies, and the caller must see the same here. The list is the dispatcher's own.
    if (strcmp(call->op->name, "contiguous") == 0 && outputs.count && !in_place &&
        is_contiguous_by_chance(graph, &graph->values.items[call->inputs[0]]))
        *(Tensor **)outputs.items = clone_tensor(scope, outputs.items[0]);
    for (; call->output_count < outputs.count; call->output_count++) {
        Tensor *output = outputs.items[call->output_count];
        call->outputs[call->output_count] =
            output ? add_value(scope, output, NULL, position, find_view_call(graph, position, output)) : NOTHING;
    }
    if (!scope->error)
        infer_extents(graph, call);
    if (in_place && !scope->error)
        store_through_views(scope, call->outputs[0], graph->values.items[call->inputs[0]].version);
    symbols_check(scope, &graph->symbols);
}

void trace_body(Scope *scope, const Op *op, CallBody body, Tensors inputs, Tensors outputs) {
    const int position = scope->error ? NOTHING : open_call(scope, op, inputs);
    if (scope->error)
        return;
    retain(body.owner);
    traced_graph(scope)->calls.items[position].body = body;
    close_call(scope, position, NO_ATTRS, outputs, false);
}

static void add_port(Scope *scope, GraphPorts *ports, const char *name, int value) {
    name = graph_string(scope, traced_graph(scope), name);
    if (REQUIRE(scope, *name, BK_ERROR_ARGUMENT, "an input or output has an empty name"))
        scope_check_memory(scope, ARRAY_PUSH(ports, (GraphPort){name, value}));
}

// Runtimes do not check that axes of one name are equal, so each has its own symbol.
static Symbol input_symbol(Scope *scope, OpGraph *graph, int value, int axis, const char *name) {
    const int64_t size = graph->values.items[value].spec.shape[axis];
    return symbol_extent(&graph->symbols, value, axis, size, EXTENT_GROWS, graph_string(scope, graph, name));
}

static void add_input(Scope *scope, OpGraph *graph, const Dict *inputs, const DictEntry *entry) {
    REQUIRE(scope, table_find(&graph->current, entry->tensor) < 0, BK_ERROR_ARGUMENT,
            "the input \"%s\" is the same tensor as another. Clone it", entry->name);
    const int value = add_value(scope, entry->tensor, NULL, NOTHING, NOTHING);
    add_port(scope, &graph->inputs, entry->name, value);
    for (int axis = 0; axis < entry->tensor->rank && !scope->error; axis++) {
        Text key = {0};
        text_add(&key, "%s:%d", entry->name, axis);
        const char *name = scope_check_memory(scope, !key.failed) ? dict_get_string(inputs, key.chars) : NULL;
        if (name && REQUIRE(scope, *name, BK_ERROR_ARGUMENT, "the dynamic axis \"%s\" has an empty name", key.chars))
            graph->values.items[value].extents[axis] = input_symbol(scope, graph, value, axis, name);
        text_free(&key);
    }
    symbols_check(scope, &graph->symbols);
}

void trace_inputs(Scope *scope, const Dict *inputs) {
    OpGraph *graph = graph_new(scope);
    if (!graph)
        return;
    symbols_open(scope, &graph->symbols);
    graph->tracer.open_call = open_call;
    graph->tracer.close_call = close_call;
    graph->tracer.example_inputs = example_inputs;
    graph->tracer.add_constant = add_constant;
    scope->context->observer->tracer = retain(graph);
    for (int i = 0; i < inputs->tensors.count && !scope->error; i++)
        add_input(scope, graph, inputs, &inputs->tensors.items[i]);
}

void trace_outputs(Scope *scope, const Dict *outputs) {
    REQUIRE(scope, outputs->tensors.count, BK_ERROR_ARGUMENT, "a model needs an output");
    for (int i = 0; i < outputs->tensors.count && !scope->error; i++)
        add_port(scope, &traced_graph(scope)->outputs, outputs->tensors.items[i].name,
                 trace_value(scope, outputs->tensors.items[i].tensor));
}
