// From a graph's names to numbered values and a flat list of nodes.
#include <stdio.h>

#include "core/onnx/import/model.h"

enum { MAX_REPEATED_BYTES = 256 << 20 };

static int find_value(Loader *loader, const char *name) {
    const int value = find_number(loader->visible, name);
    REQUIRE(loader->scope, value != ABSENT, BK_ERROR_FORMAT, "nothing gives the value \"%s\"", or_empty(name));
    return value;
}

static int add_value(Loader *loader, const char *name, Source source, Tensor *tensor) {
    OnnxModel *model = loader->model;
    const OnnxValue value = {model_string(loader, name),
                             source,
                             tensor,
                             .known = source != SOURCE_INPUT,
                             .depth = loader->depth,
                             .hides = ABSENT,
                             .last_use = ABSENT};
    return scope_check_memory(loader->scope, ARRAY_PUSH(&model->values, value)) ? model->values.count - 1 : ABSENT;
}

// A subgraph may reuse a name of the graphs around it.
static int publish(Loader *loader, const char *name, int number) {
    OnnxValue *values = loader->model->values.items;
    const int same = find_number(loader->visible, name);
    if (REQUIRE(loader->scope, *or_empty(name), BK_ERROR_FORMAT, "a value has no name") &&
        REQUIRE(loader->scope, same == ABSENT || values[same].depth < loader->depth, BK_ERROR_FORMAT,
                "two values are named \"%s\"", name)) {
        values[number].hides = same;
        set_number(loader->scope, loader->visible, name, number);
    }
    return number;
}

static int define(Loader *loader, const char *name, Source source, Tensor *tensor) {
    return publish(loader, name, add_value(loader, name, source, tensor));
}

// Gives its position.
static int add_node(Loader *loader, OnnxNode node) {
    const int position = loader->model->nodes.count;
    if (REQUIRE(loader->scope, position < MAX_NODES, BK_ERROR_FORMAT, "the model has more than the limit of %d nodes",
                MAX_NODES))
        scope_check_memory(loader->scope, ARRAY_PUSH(&loader->model->nodes, node));
    return position;
}

static void load_initializers(Loader *loader, const Pb__Graph *graph) {
    if (graph->n_sparse_initializers)
        note_missing(loader, "sparse initializers");
    for (size_t i = 0; i < graph->n_sparse_initializers; i++)
        if (graph->sparse_initializers[i]->values)
            define(loader, graph->sparse_initializers[i]->values->name, SOURCE_INITIALIZER, NULL);
    for (size_t i = 0; i < graph->n_initializers && !loader->scope->error; i++) {
        Scope scope;
        scope_nest(&scope, loader->scope);
        const Pb__Tensor *from = graph->initializers[i];
        Tensor *tensor = model_keep(loader, load_initializer(loader, &scope, graph, i));
        if (!scope_check(loader->scope, scope_close(&scope)))
            return;
        const int value = define(loader, from->name, SOURCE_INITIALIZER, tensor);
        if (value != ABSENT)
            loader->model->values.items[value].four_bits = has_four_bits(from);
    }
}

// `reader` is null for an output of a graph.
static void check_four_bits(Loader *loader, int number, const Operator *reader) {
    const OnnxValue *value = number == ABSENT ? NULL : &loader->model->values.items[number];
    if (value && value->four_bits && value->tensor && !(reader && strstr(reader->name, "DequantizeLinear")))
        note_missing(loader, "the element type %s, except in weights that DequantizeLinear reads",
                     onnx_type_name(value->tensor->dtype == BK_I8 ? PB_INT4 : PB_UINT4));
}

static void load_nodes(Loader *loader, const Pb__Graph *graph);

static void load_inputs(Loader *loader, const Pb__Graph *graph, OnnxPorts *inputs) {
    inputs->items = model_allocate(loader, graph->n_inputs, sizeof(OnnxPort));
    const int first = loader->model->values.count;
    load_initializers(loader, graph);
    const int end = loader->model->values.count;
    for (size_t i = 0; i < graph->n_inputs && !loader->scope->error; i++) {
        const int same = find_number(loader->visible, graph->inputs[i]->name);
        if (same >= first && same < end) // older files list their weights as inputs too
            continue;
        OnnxPort *port = &inputs->items[inputs->count++];
        port->value = define(loader, graph->inputs[i]->name, SOURCE_INPUT, NULL);
        load_port_type(loader, graph->inputs[i]->type, port);
    }
}

static void load_outputs(Loader *loader, const Pb__Graph *graph, OnnxPorts *outputs) {
    outputs->items = model_allocate(loader, graph->n_outputs, sizeof(OnnxPort));
    for (size_t i = 0; i < graph->n_outputs && !loader->scope->error; i++) {
        OnnxPort *port = &outputs->items[outputs->count++];
        port->value = find_number(loader->visible, graph->outputs[i]->name);
        REQUIRE(loader->scope, port->value != ABSENT, BK_ERROR_FORMAT, "nothing gives its output \"%s\"",
                or_empty(graph->outputs[i]->name));
        check_four_bits(loader, port->value, NULL);
        load_port_type(loader, graph->outputs[i]->type, port);
    }
}

// `to` then counts as known, until assign_roles() finds that something which it is handed is not.
static void add_handover(Loader *loader, int from, int to, bool chosen) {
    OnnxModel *model = loader->model;
    scope_check_memory(loader->scope, ARRAY_PUSH(&model->handovers, (Handover){from, to, model->nodes.count, chosen}));
    model->values.items[to].known = true;
}

static void wire_inputs(Loader *loader, const OnnxNode *node, Wiring wiring, const OnnxPort *inputs) {
    const int first = wiring.counts ? 2 : 0;
    for (int i = 0; i < first; i++) // the host makes these
        loader->model->values.items[inputs[i].value].known = true;
    for (int i = first; i < first + wiring.carried; i++)
        add_handover(loader, node->inputs[i], inputs[i].value, false);
}

static void wire_outputs(Loader *loader, const OnnxNode *node, Wiring wiring, const Subgraph *graph) {
    const OnnxPort *outputs = graph->outputs.items;
    if (wiring.counts)
        loader->model->values.items[outputs++->value].read = true;
    for (int i = 0; i < wiring.carried; i++) {
        const int input = graph->inputs.items[wiring.counts ? i + 2 : i].value;
        add_handover(loader, outputs[i].value, input, false);
        add_handover(loader, input, node->outputs[i], false);
    }
    for (int i = 0; wiring.chooses && i < node->output_count; i++)
        add_handover(loader, outputs[i].value, node->outputs[i], true);
}

static bool require_ports(Loader *loader, const char *name, const char *noun, int count, int wanted) {
    return REQUIRE(loader->scope, count == wanted, BK_ERROR_FORMAT, "its %s has %d %ss, but needs %d", name, count,
                   noun, wanted);
}

// Null if the scope fails.
static Subgraph *load_subgraph(Loader *loader, const OnnxNode *node, Wiring wiring, const Pb__Attribute *from) {
    OnnxModel *model = loader->model;
    Subgraph *graph = model_allocate(loader, 1, sizeof *graph);
    if (!REQUIRE(loader->scope, from->graph, BK_ERROR_FORMAT, "its attribute %s holds no graph", from->name))
        return NULL;
    const int first_value = model->values.count;
    *graph = (Subgraph){.first = model->nodes.count, .depth = ++loader->depth};
    load_inputs(loader, from->graph, &graph->inputs);
    if (require_ports(loader, from->name, "input", graph->inputs.count, wiring.input_count))
        wire_inputs(loader, node, wiring, graph->inputs.items);
    loader->loops += !wiring.chooses;
    load_nodes(loader, from->graph);
    loader->loops -= !wiring.chooses;
    load_outputs(loader, from->graph, &graph->outputs);
    if (require_ports(loader, from->name, "output", graph->outputs.count, wiring.output_count))
        wire_outputs(loader, node, wiring, graph);
    graph->end = model->nodes.count;
    for (int i = first_value; i < model->values.count; i++) // the names that a subgraph defines are its own
        if (model->values.items[i].depth == loader->depth)
            set_number(loader->scope, loader->visible, model->values.items[i].name, model->values.items[i].hides);
    loader->depth--;
    return loader->scope->error ? NULL : graph;
}

static void load_with_subgraphs(Loader *loader, const Pb__Node *from, const OnnxNode *node) {
    OnnxModel *model = loader->model;
    const Wiring wiring = node->kind->wiring(loader->scope, node);
    const int position = add_node(loader, *node);
    for (int i = 0; i < node->output_count; i++)
        model->values.items[node->outputs[i]].known = false;
    Option *options = (Option *)node->options;
    for (int i = 0; i < node->option_count && !loader->scope->error; i++)
        if (options[i].type == PB_GRAPH)
            options[i].graph = load_subgraph(loader, node, wiring, find_attribute(from, options[i].name));
    if (!loader->scope->error)
        model->nodes.items[position].inner_count = model->nodes.count - position - 1;
}

static Tensor *constant_of(Loader *loader, Scope *scope, const OnnxNode *node) {
    if (loader->missing->strings.count ||
        !REQUIRE(scope, node->option_count == 1, BK_ERROR_FORMAT, "it needs exactly one value"))
        return NULL;
    const Option *option = node->options;
    if (option->tensor)
        return option->tensor;
    const bool real = strstr(option->name, "float"), list = option->ints.given || option->floats.given;
    const Spec spec = {real ? BK_F64 : BK_I64, list, {option->ints.count + option->floats.count}, loader->model->host};
    if (!real)
        return tensor_from_host(scope, &spec, list ? option->ints.items : &option->integer);
    return cast(scope, tensor_from_host(scope, &spec, list ? option->floats.items : &option->real), BK_F32);
}

// PyTorch's exporter stores equal weights once, and brings the others back with Identity. They must train apart.
// Saved checkpoints have a key for each copy, also in a branch. In a loop's body, Identity only hands a value on.
static const OnnxValue *repeated_vector(const Loader *loader, const OnnxNode *node) {
    const OnnxValue *value = node->kind == operator_find("Identity") && !loader->loops
                                 ? &loader->model->values.items[node->inputs[0]]
                                 : NULL;
    return value && value->source == SOURCE_INITIALIZER && value->tensor && value->tensor->rank == 1 ? value : NULL;
}

// A few bytes of the file ask for each copy, so without a limit a small file could fill the memory.
static Tensor *copy_repeated(Loader *loader, Scope *scope, Tensor *vector) {
    loader->repeated_bytes += element_count(vector) * dtype_size(vector->dtype);
    return REQUIRE(scope, loader->repeated_bytes <= MAX_REPEATED_BYTES, BK_ERROR_FORMAT,
                   "the weights that the model repeats take more than the limit of %d MiB", MAX_REPEATED_BYTES >> 20)
               ? clone_tensor(scope, vector)
               : NULL;
}

// True if the node only gives a tensor, which is now the value's own.
static bool load_as_tensor(Loader *loader, const OnnxNode *node) {
    const OnnxValue *repeated = repeated_vector(loader, node);
    if (!repeated && node->kind != operator_find("Constant"))
        return false;
    Scope scope;
    scope_nest(&scope, loader->scope);
    OnnxValue *value = &loader->model->values.items[node->outputs[0]];
    Tensor *tensor = repeated ? copy_repeated(loader, &scope, repeated->tensor) : constant_of(loader, &scope, node);
    value->tensor = model_keep(loader, tensor);
    value->source = repeated ? SOURCE_INITIALIZER : SOURCE_CONSTANT;
    scope_check(loader->scope, scope_close(&scope));
    return true;
}

static void check_ports(Loader *loader, const OnnxNode *node) {
    const Operator *kind = node->kind;
    for (int i = 0; i < node->input_count; i++)
        check_four_bits(loader, node->inputs[i], kind);
    for (int i = 0; i <= node->input_count; i++) {
        const InputPort port = operator_input(kind, i);
        if (i < node->input_count && node->inputs[i] != ABSENT)
            REQUIRE(loader->scope, port.exists, BK_ERROR_FORMAT, "it has %d inputs, but takes (%s)", node->input_count,
                    kind->inputs);
        else
            REQUIRE(loader->scope, !port.exists || port.optional || (port.repeats && i && i == node->input_count),
                    BK_ERROR_FORMAT, "it lacks input %d of (%s)", i, kind->inputs);
    }
    REQUIRE(loader->scope, node->output_count, BK_ERROR_FORMAT, "it has no output");
    if (node->output_count > MAX(kind->outputs, 1))
        note_missing(loader, "%s with %d outputs", kind->name, node->output_count);
}

static const Operator *find_operator(Loader *loader, const Pb__Node *from) {
    const char *domain = or_empty(from->domain), *name = or_empty(from->kind);
    const bool standard = is_standard_domain(domain);
    char qualified[64];
    snprintf(qualified, sizeof qualified, "%s.%s", domain, name);
    const Operator *kind = operator_find(standard ? name : qualified);
    if (!kind)
        note_missing(loader, "the operator %s%s%s", standard ? "" : domain, standard ? "" : ".", name);
    return kind;
}

// Only to list what they lack.
static void survey_subgraphs(Loader *loader, const Pb__Node *from) {
    for (size_t i = 0; i < from->n_attributes; i++) {
        const Pb__Graph *graph = from->attributes[i]->graph;
        for (size_t k = 0; graph && k < graph->n_nodes; k++) {
            find_operator(loader, graph->nodes[k]);
            survey_subgraphs(loader, graph->nodes[k]);
        }
    }
}

static void load_node(Loader *loader, const Pb__Node *from) {
    const Operator *kind = find_operator(loader, from);
    size_t output_count = from->n_outputs;
    while (!(kind && kind->wiring) && output_count && !*from->outputs[output_count - 1])
        output_count--;
    int *inputs = model_allocate(loader, from->n_inputs + output_count, sizeof *inputs);
    if (!inputs)
        return;
    int *outputs = inputs + from->n_inputs;
    OnnxNode node = {kind, model_string(loader, from->name), inputs, outputs, (int)from->n_inputs, (int)output_count};
    for (size_t i = 0; i < from->n_inputs; i++)
        inputs[i] = *from->inputs[i] ? find_value(loader, from->inputs[i]) : ABSENT;
    for (size_t i = 0; i < output_count; i++)
        outputs[i] = add_value(loader, from->outputs[i], SOURCE_NODE, NULL);
    if (node.kind) {
        check_ports(loader, &node);
        load_options(loader, from, &node);
    }
    if (loader->scope->error)
        return;
    const char *lack = node.kind && node.kind->lacks ? node.kind->lacks(&node, loader->model->opset) : NULL;
    if (lack)
        note_missing(loader, "%s %s", node.kind->name, lack);
    if (!node.kind || lack)
        survey_subgraphs(loader, from);
    else if (node.kind->wiring)
        load_with_subgraphs(loader, from, &node);
    else if (!load_as_tensor(loader, &node))
        add_node(loader, node);
    for (size_t i = 0; i < output_count; i++)
        if (*from->outputs[i])
            publish(loader, from->outputs[i], outputs[i]);
}

static void load_nodes(Loader *loader, const Pb__Graph *graph) {
    Scope *scope = loader->scope;
    const int *order = sort_nodes(scope, graph);
    for (size_t i = 0; order && i < graph->n_nodes && !scope->error; i++) {
        const Pb__Node *node = graph->nodes[order[i]];
        load_node(loader, node);
        scope->error = error_prefix(scope->error, "%s node \"%s\"", or_empty(node->kind), node_label(node));
    }
}

void load_graph(Loader *loader, const Pb__Graph *graph) {
    REQUIRE(loader->scope, graph->n_outputs, BK_ERROR_FORMAT, "its graph has no output");
    load_inputs(loader, graph, &loader->model->inputs);
    load_nodes(loader, graph);
    load_outputs(loader, graph, &loader->model->outputs);
}
