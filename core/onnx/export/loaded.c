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

static Name node_input(const Copier *copier, const OnnxNode *node, int position) {
    const int number = node->inputs[position];
    if (number == ABSENT)
        return NULL;
    const OnnxValue *value = &copier->model->values.items[number];
    if (!value->on_host)
        return copier->names[number];
    if (!copier->names[number])
        copier->names[number] = add_tensor(copier->writer, NULL, value->tensor);
    const bool is_setting = operator_input(node->kind, position).read && !is_listed("Pad Range", node->kind->name);
    const DType own = value->tensor->dtype;
    return add_cast(copier->writer, copier->names[number], own, is_setting ? own : type_for(copier, node, own));
}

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
    write_floats(writer, attribute, option->floats);
    if (option->tensor) {
        add_tensor(writer, NULL, cast(writer->scope, option->tensor, type_for(copier, node, option->tensor->dtype)));
        attribute->tensor = writer->scope->error ? NULL : writer->initializers.items[--writer->initializers.count];
    }
}

// Gives the latest node the name and the outputs of `node`.
static void finish_node(const Copier *copier, const OnnxNode *node, Name first, int output_count) {
    if (*node->name)
        name_node(copier->writer, node->name);
    for (int i = 0; i < output_count; i++)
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
    finish_node(copier, node, add_copy(writer, &copy), node->output_count);
    for (int i = 0; i < copy.option_count; i++)
        write_option(copier, node, &copy.options[i]);
    if (copy.result_shape)
        copier->names[node->outputs[0]] = NODE(writer, "Reshape", copier->names[node->outputs[0]], copy.result_shape);
}

static void write_nodes(const Copier *copier, int position, int end);

// The nodes in the range end with those that give the outputs of `test`. Null if the scope fails.
static Pb__Graph *write_branch(const Copier *copier, const OnnxNode *test, int position, int end) {
    Writer *writer = copier->writer;
    const Nodes outer = writer->nodes;
    writer->nodes = (Nodes){0};
    write_nodes(copier, position, end);
    const size_t node_count = (size_t)writer->nodes.count, output_count = (size_t)test->branch_outputs;
    Pb__Graph *graph = scope_allocate(writer->scope, 1, sizeof *graph);
    Pb__Port *ports = scope_allocate(writer->scope, output_count, sizeof *ports);
    Pb__Port **outputs = (Pb__Port **)scope_allocate(writer->scope, output_count, sizeof *outputs);
    Pb__Node **nodes = (Pb__Node **)scope_allocate(writer->scope, node_count, sizeof *nodes);
    if (!writer->scope->error) {
        pb__graph__init(graph);
        graph->name = "branch";
        for (graph->nodes = nodes; graph->n_nodes < node_count; graph->n_nodes++)
            nodes[graph->n_nodes] = writer->nodes.items[graph->n_nodes];
        for (graph->outputs = outputs; graph->n_outputs < output_count; graph->n_outputs++) {
            pb__port__init(outputs[graph->n_outputs] = &ports[graph->n_outputs]);
            ports[graph->n_outputs].name = (char *)copier->names[test->outputs[graph->n_outputs]];
        }
    }
    free((void *)writer->nodes.items);
    writer->nodes = outer;
    return writer->scope->error ? NULL : graph;
}

// The loader has turned it into a test, a branch, a jump and another branch. Gives the position after them.
static int write_if(const Copier *copier, int position) {
    static const char *const names[] = {"then_branch", "else_branch"};
    const OnnxNode *nodes = copier->model->nodes.items, *test = &nodes[position];
    const int jump = test->skips_to - 1, end = nodes[jump].skips_to;
    Name condition = node_input(copier, test, 0);
    Pb__Graph *branches[2];
    branches[0] = write_branch(copier, test, position + 1, jump);
    branches[1] = write_branch(copier, test, jump + 1, end);
    finish_node(copier, test, add_wide_node(copier->writer, "If", &condition, 1, test->branch_outputs),
                test->branch_outputs);
    for (int i = 0; i < COUNT_OF(names); i++) {
        Pb__Attribute *attribute = add_attribute(copier->writer, names[i], PB_GRAPH);
        if (attribute)
            attribute->graph = branches[i];
    }
    return end;
}

static void write_nodes(const Copier *copier, int position, int end) {
    while (position < end && !copier->writer->scope->error)
        if (copier->model->nodes.items[position].skips_to)
            position = write_if(copier, position);
        else
            write_node(copier, &copier->model->nodes.items[position++]);
}

static void find_types(Copier *copier) {
    const OnnxModel *model = copier->model;
    DType stored = 0, given = 0;
    for (int i = 0; i < model->values.count; i++) {
        const OnnxValue *value = &model->values.items[i];
        if (!is_state(value) || !dtype_is_float(value->tensor->dtype))
            continue;
        stored = stored ? stored : value->tensor->dtype;
        copier->new_float = value->tensor->dtype == value->file_dtype ? copier->new_float : value->tensor->dtype;
    }
    for (int i = 0; i < model->inputs.count && !given; i++) {
        const DType own = input_spec(copier->writer, i)->dtype, declared = model->inputs.items[i].dtype;
        given = dtype_is_float(own) ? own : 0;
        copier->new_float = given && !stored && declared && own != declared ? own : copier->new_float;
        given = given && declared ? declared : given;
    }
    copier->float_type = type_for(copier, NULL, given ? given : stored ? stored : BK_F32);
}

// The call's inputs are the model's, and then its state.
static void name_inputs(const Copier *copier) {
    Writer *writer = copier->writer;
    const OnnxModel *model = copier->model;
    int position = 0;
    for (; position < model->inputs.count; position++) {
        const OnnxPort *port = &model->inputs.items[position];
        for (int axis = 0; axis < port->rank; axis++)
            if (port->shape[axis] >= 0)
                fixed(writer, input_extent(writer, position, axis));
        copier->names[port->value] = input_as(writer, position, port->dtype ? type_for(copier, NULL, port->dtype) : 0);
    }
    for (int i = 0; i < model->values.count; i++)
        if (is_state(&model->values.items[i])) {
            copier->names[i] = input_as(writer, position, type_for(copier, NULL, input_spec(writer, position)->dtype));
            position++;
        }
}

static Name name_output(const Copier *copier, int position) {
    const OnnxPort *port = &copier->model->outputs.items[position];
    const OnnxValue *value = &copier->model->values.items[port->value];
    const DType dtype = output_spec(copier->writer, position)->dtype;
    if (value->on_host)
        return add_tensor(copier->writer, NULL, value->tensor);
    return add_cast(copier->writer, copier->names[port->value],
                    port->dtype ? type_for(copier, NULL, port->dtype) : dtype, dtype);
}

static Name write_loaded(Writer *writer) {
    const OnnxModel *model = model_of(writer->call);
    Copier copier = {writer, model, (Name *)scope_allocate(writer->scope, (size_t)model->values.count, sizeof(Name))};
    if (!copier.names)
        return "";
    find_types(&copier);
    name_inputs(&copier);
    write_nodes(&copier, 0, model->nodes.count);
    for (int i = 1; i < writer->call->output_count; i++)
        set_output(writer, i, name_output(&copier, i));
    return name_output(&copier, 0);
}

const ExportRule loaded_rules[] = {{"onnx_model", write_loaded}, {0}};
