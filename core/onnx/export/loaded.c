#include "core/onnx/export/loaded.h"

typedef struct {
    Writer *writer;
    const OnnxModel *model;
    Name *names;      // of each of the model's values
    DType new_float;  // if not 0, the type that the layer has been converted to
    DType float_type; // the one that it mostly computes in
} Copier;

static const OnnxModel *model_of(const GraphCall *call) {
    return call->op == &op_onnx_model ? ((const Layer *)call->body.owner)->data : NULL;
}

int newest_loaded_opset(const OpGraph *graph) {
    int newest = 0;
    for (int i = 0; i < graph->calls.count; i++)
        if (model_of(&graph->calls.items[i]))
            newest = MAX(newest, model_of(&graph->calls.items[i])->opset);
    return newest;
}

// Floats that lead to sizes keep their type when the layer is converted.
static DType type_for(const Copier *copier, const OnnxNode *node, DType dtype) {
    return copier->new_float && dtype_is_float(dtype) && !(node && node->steers) ? copier->new_float : dtype;
}

// What the host holds keeps the file's type if it is a setting, and otherwise follows a converted layer.
static Name copied_value(const Copier *copier, const OnnxNode *reader, int number, bool is_setting) {
    const OnnxValue *value = &copier->model->values.items[number];
    if (!value->on_host)
        return copier->names[number];
    if (!copier->names[number])
        copier->names[number] = add_tensor(copier->writer, NULL, value->tensor);
    const DType own = value->tensor->dtype;
    return add_cast(copier->writer, copier->names[number], own, is_setting ? own : type_for(copier, reader, own));
}

static Name node_input(const Copier *copier, const OnnxNode *node, int position) {
    const int number = node->inputs[position];
    if (number == ABSENT)
        return NULL;
    const bool is_read = operator_input(node->kind, position).read && !is_listed("Pad Range", node->kind->name);
    return copied_value(copier, node, number,
                        is_read || (node->kind->wiring && copier->model->values.items[number].steers));
}

// The names of extents are dropped, since they may mean something else in the new file.
static OnnxPort copied_port(const Copier *copier, OnnxPort port, bool keeps_type) {
    port.dtype = keeps_type ? port.dtype : type_for(copier, NULL, port.dtype);
    memset((void *)port.extent_names, 0, sizeof port.extent_names);
    return port;
}

static Pb__Graph *write_subgraph(const Copier *copier, const Subgraph *from);

static void write_floats(Writer *writer, Pb__Attribute *attribute, Floats floats) {
    attribute->reals = scope_allocate(writer->scope, (size_t)floats.count, sizeof(float));
    for (; attribute->reals && attribute->n_reals < (size_t)floats.count; attribute->n_reals++)
        attribute->reals[attribute->n_reals] = (float)floats.items[attribute->n_reals];
}

static void write_option(const Copier *copier, const OnnxNode *node, const Option *option) {
    Writer *writer = copier->writer;
    Pb__Attribute *attribute = add_attribute(writer, option->name, option->type);
    if (!attribute)
        return;
    if (option->type == PB_INT)
        attribute->integer = option->is_dtype    ? onnx_type_of(type_for(copier, node, (DType)option->integer))
                             : option->is_choice ? strtoll(option->text, NULL, 10)
                                                 : option->integer;
    attribute->real = (float)option->real;
    attribute->text = option->type == PB_STRING ? (char *)option->text : NULL;
    attribute->integers = (int64_t *)option->ints.items;
    attribute->n_integers = (size_t)option->ints.count;
    attribute->texts = (char **)option->texts.items;
    attribute->n_texts = (size_t)option->texts.count;
    write_floats(writer, attribute, option->floats);
    attribute->graph = option->graph ? write_subgraph(copier, option->graph) : NULL;
    if (option->value_type) {
        const OnnxPort type = copied_port(copier, *option->value_type, node->steers);
        attribute->value_type = declare_type(writer, &type);
    }
    if (option->tensor) {
        add_tensor(writer, NULL, cast(writer->scope, option->tensor, type_for(copier, node, option->tensor->dtype)));
        attribute->tensor = writer->scope->error ? NULL : writer->initializers.items[--writer->initializers.count];
    }
}

// Gives the latest node the name and the outputs of `node`.
static void finish_node(const Copier *copier, const OnnxNode *node, Name first) {
    if (*node->name)
        name_node(copier->writer, node->name);
    for (int i = 0; i < node->output_count; i++)
        copier->names[node->outputs[i]] = i ? add_output(copier->writer) : first;
}

// An operator of another domain has that before its name.
static Name add_copy(Writer *writer, const NodeCopy *copy) {
    const char *dot = strrchr(copy->kind, '.');
    Name first =
        add_wide_node(writer, dot ? dot + 1 : copy->kind, copy->inputs, copy->input_count, copy->node->output_count);
    Name domain = dot ? make_name(writer, "%.*s", (int)(dot - copy->kind), copy->kind) : NULL;
    if (domain && !writer->scope->error && scope_check(writer->scope, dict_set_string(writer->domains, domain, "")))
        writer->nodes.items[writer->nodes.count - 1]->domain = (char *)domain;
    return first;
}

static void write_node(const Copier *copier, const OnnxNode *node) {
    Writer *writer = copier->writer;
    NodeCopy copy = {writer,
                     copier->model,
                     node,
                     copier->float_type,
                     node->kind->name,
                     .input_count = MAX(node->input_count, FEWEST_NODE_INPUTS)};
    copy.inputs = (Name *)scope_allocate(writer->scope, (size_t)copy.input_count, sizeof(Name));
    if (!copy.inputs)
        return;
    for (int i = 0; i < node->input_count; i++)
        copy.inputs[i] = node_input(copier, node, i);
    for (int i = 0; i < node->option_count && copy.option_count < MOST_NODE_OPTIONS; i++)
        if (node->options[i].type)
            copy.options[copy.option_count++] = node->options[i];
    convert_node(&copy);
    finish_node(copier, node, add_copy(writer, &copy));
    for (int i = 0; i < copy.option_count; i++)
        write_option(copier, node, &copy.options[i]);
    if (copy.result_shape)
        copier->names[node->outputs[0]] = NODE(writer, "Reshape", copier->names[node->outputs[0]], copy.result_shape);
}

static void write_nodes(const Copier *copier, int position, int end) {
    for (; position < end && !copier->writer->scope->error;
         position += 1 + copier->model->nodes.items[position].inner_count)
        write_node(copier, &copier->model->nodes.items[position]);
}

static Pb__Port *subgraph_port(const Copier *copier, Name name, const OnnxPort *port) {
    const OnnxPort copy = copied_port(copier, *port, copier->model->values.items[port->value].steers);
    return declare_port(copier->writer, name, &copy);
}

// Runtimes want each output to come from a node of its own inside the subgraph.
static Name subgraph_output(const Copier *copier, const Subgraph *graph, int position) {
    const int number = graph->outputs.items[position].value;
    const OnnxValue *value = &copier->model->values.items[number];
    bool has_node = value->source == SOURCE_NODE && value->depth == graph->depth;
    for (int i = 0; has_node && i < position; i++)
        has_node = graph->outputs.items[i].value != number;
    Name name = copied_value(copier, NULL, number, value->steers);
    return has_node ? name : NODE(copier->writer, "Identity", name);
}

// Null if the scope fails.
static Pb__Graph *write_subgraph(const Copier *copier, const Subgraph *from) {
    Writer *writer = copier->writer;
    Pb__Graph *graph = scope_allocate(writer->scope, 1, sizeof *graph);
    Pb__Port **ports = (Pb__Port **)scope_allocate(
        writer->scope, (size_t)from->inputs.count + (size_t)from->outputs.count, sizeof *ports);
    if (writer->scope->error)
        return NULL;
    pb__graph__init(graph);
    graph->name = "subgraph";
    graph->inputs = ports;
    graph->outputs = ports + from->inputs.count;
    const Nodes outer = writer->nodes;
    writer->nodes = (Nodes){0};
    for (int i = 0; i < from->inputs.count; i++) {
        const OnnxPort *port = &from->inputs.items[i];
        copier->names[port->value] = unused_name(writer, "input");
        graph->inputs[graph->n_inputs++] = subgraph_port(copier, copier->names[port->value], port);
    }
    write_nodes(copier, from->first, from->end);
    for (int i = 0; i < from->outputs.count && !writer->scope->error; i++)
        graph->outputs[graph->n_outputs++] =
            subgraph_port(copier, subgraph_output(copier, from, i), &from->outputs.items[i]);
    graph->nodes = (Pb__Node **)scope_allocate(writer->scope, (size_t)writer->nodes.count, sizeof *graph->nodes);
    for (; graph->nodes && graph->n_nodes < (size_t)writer->nodes.count; graph->n_nodes++)
        graph->nodes[graph->n_nodes] = writer->nodes.items[graph->n_nodes];
    free((void *)writer->nodes.items);
    writer->nodes = outer;
    return writer->scope->error ? NULL : graph;
}

static void find_types(Copier *copier, Arguments inputs) {
    const OnnxModel *model = copier->model;
    DType stored = 0, given = 0;
    for (int i = 0; i < model->values.count; i++) {
        const OnnxValue *value = &model->values.items[i];
        if (!is_state(value) || !dtype_is_float(value->tensor->dtype))
            continue;
        stored = stored ? stored : value->tensor->dtype;
        copier->new_float = value->tensor->dtype == value->file_dtype ? copier->new_float : value->tensor->dtype;
    }
    for (int i = 0, position = 0; i < inputs.port_count && !given; position += tensors_at(inputs, i++)) {
        const DType own = tensors_at(inputs, i) ? input_spec(copier->writer, position)->dtype : 0;
        const DType declared = model->inputs.items[i].dtype;
        given = dtype_is_float(own) ? own : 0;
        copier->new_float = given && !stored && declared && own != declared ? own : copier->new_float;
        given = given && declared ? declared : given;
    }
    copier->float_type = type_for(copier, NULL, given ? given : stored ? stored : BK_F32);
}

// ---- The call's inputs and outputs. The written model has only tensors, so its nodes pack and unpack the others ----

static Name name_input(const Copier *copier, const OnnxPort *port, int position, int length) {
    Writer *writer = copier->writer;
    const OnnxPort declared = copied_port(copier, *port, false);
    Name *parts = (Name *)scope_allocate(writer->scope, (size_t)MAX(length, 1), sizeof(Name));
    if (!parts)
        return "";
    for (int axis = 0; length == ONE_TENSOR && axis < port->rank; axis++)
        if (port->shape[axis] >= 0)
            fixed(writer, input_extent(writer, position, axis));
    for (int i = 0; i < (length == ONE_TENSOR ? 1 : length); i++)
        parts[i] = input_as(writer, position + i, declared.dtype);
    Name x = length < 0 ? parts[0] : add_node(writer, length ? "SequenceConstruct" : "SequenceEmpty", parts, length);
    if (length == 0 && declared.dtype)
        set_int(writer, "dtype", onnx_type_of(declared.dtype));
    if (!port->is_optional)
        return x;
    if (writer->opset < OPTIONALS_OPSET)
        return cannot(writer, "with an optional input before opset %d", OPTIONALS_OPSET);
    x = NODE(writer, "Optional", x);
    Pb__Attribute *type = length == EMPTY_OPTIONAL ? add_attribute(writer, "type", PB_TYPE) : NULL;
    if (type) {
        OnnxPort element = declared;
        element.is_optional = false;
        type->value_type = declare_type(writer, &element);
    }
    return x;
}

// The call's inputs are the model's, and then its state.
static void name_inputs(const Copier *copier, Arguments inputs) {
    Writer *writer = copier->writer;
    const OnnxModel *model = copier->model;
    int position = 0;
    for (int i = 0; i < inputs.port_count; position += tensors_at(inputs, i++))
        copier->names[model->inputs.items[i].value] =
            name_input(copier, &model->inputs.items[i], position, length_at(inputs, i));
    for (int i = 0; i < model->values.count; i++)
        if (is_state(&model->values.items[i])) {
            copier->names[i] = input_as(writer, position, type_for(copier, NULL, input_spec(writer, position)->dtype));
            position++;
        }
}

// The file fails unless `count`, which is 0-d, is what it was for the example.
static void require_count(const Copier *copier, const OnnxPort *port, Name count, DType dtype, int64_t example) {
    Writer *writer = copier->writer;
    Name same = NODE(writer, "Equal", add_cast(writer, count, dtype, BK_I64), INTS(writer, example));
    add_guard(writer, add_cast(writer, same, BK_BOOL, BK_I64),
              make_name(writer, "the model was exported for inputs that give %s a length of %" PRId64,
                        copier->model->values.items[port->value].name, example));
}

// Fills `tensors` with the names of the call's outputs from `position` on.
static void name_output(const Copier *copier, const OnnxPort *port, int position, int length, Name *tensors) {
    Writer *writer = copier->writer;
    const OnnxValue *value = &copier->model->values.items[port->value];
    if (value->on_host) {
        tensors[position] = add_tensor(writer, NULL, value->tensor);
        return;
    }
    Name x = copier->names[port->value];
    if (port->is_optional || length == EMPTY_OPTIONAL)
        require_count(copier, port, NODE(writer, "OptionalHasElement", x), BK_BOOL, length != EMPTY_OPTIONAL);
    if (port->is_optional && length != EMPTY_OPTIONAL)
        x = NODE(writer, "OptionalGetElement", x);
    if (length >= 0)
        require_count(copier, port, NODE(writer, "SequenceLength", x), BK_I64, length);
    for (int i = 0; i < (length == ONE_TENSOR ? 1 : length); i++) {
        const DType dtype = output_spec(writer, position + i)->dtype;
        Name y = length < 0 ? x : NODE(writer, "SequenceAt", x, add_scalar(writer, BK_I64, i));
        tensors[position + i] = add_cast(writer, y, port->dtype ? type_for(copier, NULL, port->dtype) : dtype, dtype);
    }
}

bool gives_containers(const GraphCall *call) {
    const TracedCall *traced = model_of(call) ? call->body.data : NULL;
    bool found = false;
    for (int i = 0; traced && i < traced->outputs.port_count; i++)
        found |= length_at(traced->outputs, i) != ONE_TENSOR || model_of(call)->outputs.items[i].is_optional;
    return found;
}

static Name write_loaded(Writer *writer) {
    const OnnxModel *model = model_of(writer->call);
    const TracedCall *traced = writer->call->body.data;
    Copier copier = {writer, model, (Name *)scope_allocate(writer->scope, (size_t)model->values.count, sizeof(Name))};
    Name *outputs = (Name *)scope_allocate(writer->scope, (size_t)writer->call->output_count, sizeof(Name));
    if (writer->scope->error)
        return "";
    find_types(&copier, traced->inputs);
    name_inputs(&copier, traced->inputs);
    write_nodes(&copier, 0, model->nodes.count);
    for (int i = 0, position = 0; i < traced->outputs.port_count; position += tensors_at(traced->outputs, i++))
        name_output(&copier, &model->outputs.items[i], position, length_at(traced->outputs, i), outputs);
    for (int i = 1; i < writer->call->output_count; i++)
        set_output(writer, i, outputs[i]);
    return outputs[0];
}

const ExportRule loaded_rules[] = {{"onnx_model", write_loaded}, {0}};
