// From a graph's names to numbered values and a flat list of nodes.
#include <stdio.h>

#include "core/onnx/import/model.h"

enum { MAX_NODES = 200000, MAX_REPEATED_BYTES = 256 << 20 };

static int find_value(Loader *loader, const char *name) {
    const int value = find_number(loader->visible, name);
    REQUIRE(loader->scope, value != ABSENT, BK_ERROR_FORMAT, "nothing gives the value \"%s\"", or_empty(name));
    return value;
}

static int add_value(Loader *loader, const char *name, Source source, Tensor *tensor) {
    OnnxModel *model = loader->model;
    const OnnxValue value = {model_string(loader, name), source, tensor};
    return scope_check_memory(loader->scope, ARRAY_PUSH(&model->values, value)) ? model->values.count - 1 : ABSENT;
}

static int publish(Loader *loader, const char *name, int value) {
    if (REQUIRE(loader->scope, *or_empty(name), BK_ERROR_FORMAT, "a value has no name") &&
        REQUIRE(loader->scope, find_number(loader->visible, name) == ABSENT, BK_ERROR_FORMAT,
                "two values are named \"%s\"", name))
        set_number(loader->scope, loader->visible, name, value);
    return value;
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

static void load_port(Loader *loader, const Pb__Port *from, OnnxPort *port) {
    const Pb__Type *type = from->type;
    port->rank = -1;
    if (type && (type->sequence || type->map || type->sparse || type->maybe))
        note_missing(loader, "%s as inputs or outputs",
                     type->sequence ? "sequences"
                     : type->map    ? "maps"
                     : type->sparse ? "sparse tensors"
                                    : "optionals");
    if (!type || !type->tensor)
        return;
    port->dtype = type->tensor->type ? load_type(loader, type->tensor->type) : 0;
    const Pb__Shape *shape = type->tensor->shape;
    if (shape && shape->n_extents > MAX_RANK)
        note_missing(loader, "tensors of more than %d axes", MAX_RANK);
    else if (shape)
        port->rank = (int)shape->n_extents;
    for (int axis = 0; shape && axis < port->rank; axis++) {
        const Pb__Extent *extent = shape->extents[axis];
        port->shape[axis] = extent->has_size ? MAX(extent->size, -1) : -1;
        port->extent_names[axis] = extent->name ? model_string(loader, extent->name) : NULL;
    }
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
        Tensor *tensor = model_keep(loader, (has_four_bits(from) ? load_four_bits : load_tensor)(loader, &scope, from));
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

// The names that a subgraph defines are its own.
static void hide_since(Loader *loader, int first) {
    for (int value = first; value < loader->model->values.count && !loader->scope->error; value++) {
        loader->model->values.items[value].local = true;
        set_number(loader->scope, loader->visible, loader->model->values.items[value].name, ABSENT);
    }
}

// The branch's nodes, then one that hands each result to the If's own output.
static void load_branch(Loader *loader, const Pb__Attribute *branch, const OnnxNode *node) {
    const Pb__Graph *graph = branch ? branch->graph : NULL;
    if (!REQUIRE(loader->scope, graph && !graph->n_inputs && graph->n_outputs == (size_t)node->output_count,
                 BK_ERROR_FORMAT, "it needs two branches, with no inputs and as many outputs as it has"))
        return;
    const int first = loader->model->values.count;
    load_initializers(loader, graph);
    load_nodes(loader, graph);
    int *results = model_allocate(loader, graph->n_outputs, sizeof *results);
    for (int i = 0; i < node->output_count && !loader->scope->error; i++) {
        load_port(loader, graph->outputs[i], &(OnnxPort){0});
        results[i] = find_value(loader, graph->outputs[i]->name);
        check_four_bits(loader, results[i], NULL);
        add_node(loader, (OnnxNode){operator_find("Identity"), node->name, &results[i], &node->outputs[i], 1, 1});
    }
    hide_since(loader, first);
}

static void load_if(Loader *loader, const Pb__Node *from, const OnnxNode *node) {
    OnnxNode jump = *node;
    jump.output_count = 0;
    jump.branch_outputs = node->output_count;
    const int test = add_node(loader, jump);
    load_branch(loader, find_attribute(from, "then_branch"), node);
    jump.input_count = 0;
    const int middle = add_node(loader, jump);
    load_branch(loader, find_attribute(from, "else_branch"), node);
    if (loader->scope->error)
        return;
    loader->model->nodes.items[test].skips_to = middle + 1;
    loader->model->nodes.items[middle].skips_to = loader->model->nodes.count;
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
static const OnnxValue *repeated_vector(const Loader *loader, const OnnxNode *node) {
    const OnnxValue *value =
        node->kind == operator_find("Identity") ? &loader->model->values.items[node->inputs[0]] : NULL;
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
    const bool standard = !*domain || strcmp(domain, "ai.onnx") == 0;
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
    size_t output_count = from->n_outputs;
    while (output_count && !*from->outputs[output_count - 1])
        output_count--;
    int *inputs = model_allocate(loader, from->n_inputs + output_count, sizeof *inputs);
    if (!inputs)
        return;
    int *outputs = inputs + from->n_inputs;
    OnnxNode node = {find_operator(loader, from),
                     model_string(loader, from->name),
                     inputs,
                     outputs,
                     (int)from->n_inputs,
                     (int)output_count};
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
    if (!node.kind)
        survey_subgraphs(loader, from);
    else if (node.kind == operator_find("If"))
        load_if(loader, from, &node);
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
    OnnxPorts *inputs = &loader->model->inputs, *outputs = &loader->model->outputs;
    REQUIRE(loader->scope, graph->n_outputs, BK_ERROR_FORMAT, "its graph has no output");
    inputs->items = model_allocate(loader, graph->n_inputs, sizeof(OnnxPort));
    outputs->items = model_allocate(loader, graph->n_outputs, sizeof(OnnxPort));
    load_initializers(loader, graph);
    const int initializers = loader->model->values.count;
    for (size_t i = 0; i < graph->n_inputs && !loader->scope->error; i++) {
        const int same = find_number(loader->visible, graph->inputs[i]->name);
        if (same != ABSENT && same < initializers) // older files list their weights as inputs too
            continue;
        OnnxPort *port = &inputs->items[inputs->count++];
        port->value = define(loader, graph->inputs[i]->name, SOURCE_INPUT, NULL);
        load_port(loader, graph->inputs[i], port);
    }
    load_nodes(loader, graph);
    for (size_t i = 0; i < graph->n_outputs && !loader->scope->error; i++) {
        OnnxPort *port = &outputs->items[outputs->count++];
        port->value = find_number(loader->visible, graph->outputs[i]->name);
        REQUIRE(loader->scope, port->value != ABSENT, BK_ERROR_FORMAT, "nothing gives its output \"%s\"",
                or_empty(graph->outputs[i]->name));
        check_four_bits(loader, port->value, NULL);
        load_port(loader, graph->outputs[i], port);
    }
}
