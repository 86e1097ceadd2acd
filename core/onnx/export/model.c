// A graph as a model in a file.
#include "core/io/file.h"
#include "core/onnx/export/loaded.h"
#include "core/onnx/onnx.h"

static const char *given_axis_name(Writer *writer, const GraphPort *port, int axis) {
    return writer->given_names ? dict_get_string(writer->given_names, make_name(writer, "%s:%d", port->name, axis))
                               : NULL;
}

// An axis without a name of its own takes that of the input's axis whose size it has.
static Name axis_name(Writer *writer, const GraphPort *port, int axis) {
    const OpGraph *graph = writer->graph;
    const SymbolNode *node = symbol_node(writer->symbols, graph->values.items[port->value].extents[axis]);
    const char *given = given_axis_name(writer, port, axis);
    if (given || node->name)
        return given ? given : node->name;
    if (node->kind == SYMBOL_EXTENT && node->value < graph->inputs.count && port != &graph->inputs.items[node->value])
        return axis_name(writer, &graph->inputs.items[node->value], node->axis);
    return make_name(writer, "%s_%d", port->name, axis);
}

static Pb__Port *describe_port(Writer *writer, const GraphPort *port) {
    const GraphValue *value = &writer->graph->values.items[port->value];
    OnnxPort declared = {.dtype = value->spec.dtype, .rank = value->spec.rank};
    for (int axis = 0; axis < declared.rank; axis++) {
        const SymbolNode *node = symbol_node(writer->symbols, value->extents[axis]);
        const bool has_size = node->kind == SYMBOL_CONSTANT || node->hint == EXTENT_DECLARED;
        declared.shape[axis] = has_size ? value->spec.shape[axis] : -1;
        declared.extent_names[axis] = has_size ? NULL : axis_name(writer, port, axis);
    }
    return declare_port(writer, port->name, &declared);
}

static Pb__Port **describe_ports(Writer *writer, const GraphPorts *ports) {
    Pb__Port **list = (Pb__Port **)scope_allocate(writer->scope, (size_t)ports->count, sizeof *list);
    for (int i = 0; i < ports->count && !writer->scope->error; i++) {
        const char *name = ports->items[i].name;
        if (REQUIRE(writer->scope, !dict_get_string(writer->taken, name), BK_ERROR_ARGUMENT,
                    "an input and an output are both named \"%s\"", name))
            scope_check(writer->scope, dict_set_string(writer->taken, name, ""));
        list[i] = describe_port(writer, &ports->items[i]);
    }
    return list;
}

static void write_graph(Writer *writer, Pb__Graph *graph) {
    const OpGraph *traced = writer->graph;
    graph->name = "main";
    graph->n_inputs = (size_t)traced->inputs.count;
    graph->inputs = describe_ports(writer, &traced->inputs);
    graph->n_outputs = (size_t)traced->outputs.count;
    graph->outputs = describe_ports(writer, &traced->outputs);
    for (int i = 0; i < traced->inputs.count; i++)
        writer->names[traced->inputs.items[i].value] = traced->inputs.items[i].name;
    if (!writer->scope->error)
        write_calls(writer);
    for (int i = 0; i < traced->outputs.count; i++) {
        behind_guards(writer, traced->outputs.items[i].value);
        if (!writer->scope->error)
            writer->nodes.items[writer->nodes.count - 1]->outputs[0] = (char *)traced->outputs.items[i].name;
    }
    graph->n_nodes = (size_t)writer->nodes.count;
    graph->nodes = writer->nodes.items;
    graph->n_initializers = (size_t)writer->initializers.count;
    graph->initializers = writer->initializers.items;
}

// The oldest that has the opset, so that old readers take the file.
static int64_t ir_version_for(int opset) {
    static const int last_opsets[] = {14, 18, 20, 22, 23, 24};
    int64_t version = 7;
    for (int i = 0; i < COUNT_OF(last_opsets); i++)
        version += opset > last_opsets[i];
    return version;
}

static void write_file(Writer *writer, Pb__Graph *graph, const char *path) {
    const size_t count = 1 + (size_t)writer->domains->strings.count;
    Pb__Opset *items = scope_allocate(writer->scope, count, sizeof *items);
    Pb__Opset **opsets = (Pb__Opset **)scope_allocate(writer->scope, count, sizeof *opsets);
    if (writer->scope->error)
        return;
    for (size_t i = 0; i < count; i++) {
        pb__opset__init(opsets[i] = &items[i]);
        items[i].domain = i ? writer->domains->strings.items[i - 1].name : "";
        items[i].has_version = true;
        items[i].version = i ? 1 : writer->opset;
    }
    Pb__Model model = PB__MODEL__INIT;
    model.has_ir_version = true;
    model.ir_version = ir_version_for(writer->opset);
    model.producer = "briki";
    model.producer_version = BK_VERSION;
    model.graph = graph;
    model.n_opsets = count;
    model.opsets = opsets;
    const size_t bytes = pb__model__get_packed_size(&model);
    REQUIRE(writer->scope, bytes <= INT32_MAX, BK_ERROR_UNSUPPORTED,
            "the model would take %zu bytes, but export writes less than 2 GiB", bytes);
    uint8_t *packed = scope_allocate(writer->scope, bytes, 1);
    if (packed)
        scope_check(writer->scope, file_replace(path, packed, pb__model__pack(&model, packed)));
}

static int choose_opset(Scope *scope, const OpGraph *graph, int wanted) {
    const int loaded = newest_loaded_opset(graph), newest = MAX(NEWEST_WRITTEN_OPSET, loaded);
    REQUIRE(scope, !wanted || (wanted >= OLDEST_WRITTEN_OPSET && wanted <= newest), BK_ERROR_UNSUPPORTED,
            "export writes opsets %d to %d, not %d", OLDEST_WRITTEN_OPSET, newest, wanted);
    return wanted ? wanted : MAX(USUAL_OPSET, loaded);
}

void onnx_save(Scope *scope, OpGraph *const *graphs, int count, const Dict *names, int opset, const char *path) {
    REQUIRE(scope, !scope->context->observer, BK_ERROR_CAPTURE, "the context is capturing");
    if (!REQUIRE(scope, count >= 1, BK_ERROR_ARGUMENT, "it takes at least one recording, not %d", count))
        return;
    opset = choose_opset(scope, graphs[0], opset);
    OpGraph *traced = graph_merge(scope, graphs, count);
    if (!traced)
        return;
    const size_t values = (size_t)traced->values.count;
    Writer writer = {scope,
                     opset,
                     traced,
                     &traced->symbols,
                     names,
                     .taken = scope_own(scope, dict_new()),
                     .missing = scope_own(scope, dict_new()),
                     .domains = scope_own(scope, dict_new()),
                     .names = (Name *)scope_allocate(scope, values, sizeof(Name)),
                     .needed = scope_allocate(scope, values, sizeof(bool))};
    Pb__Graph graph = PB__GRAPH__INIT;
    const int64_t grad = mode_swap(scope, BK_MODE_GRAD, 0);
    if (!scope->error)
        write_graph(&writer, &graph);
    mode_swap(scope, BK_MODE_GRAD, grad);
    symbols_check(scope, writer.symbols);
    refuse_missing(scope, writer.missing, "export has no form for");
    if (!scope->error)
        write_file(&writer, &graph, path);
    free(writer.nodes.items);
    free(writer.initializers.items);
    free((void *)writer.symbol_names.items);
}
