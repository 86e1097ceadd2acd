// Recordings as a model in a file.
#include "core/io/file.h"
#include "core/onnx/export/writer.h"
#include "core/onnx/onnx.h"

static bool same_numbers(const int *a, const int *b, int count) {
    return !count || memcmp(a, b, (size_t)count * sizeof(int)) == 0;
}

static bool same_ports(const NotedPorts *a, const NotedPorts *b) {
    bool same = a->count == b->count;
    for (int i = 0; same && i < a->count; i++)
        same = a->items[i].value == b->items[i].value;
    return same;
}

static bool same_pass(const Recording *a, const Recording *b) {
    bool same = a->values.count == b->values.count && a->calls.count == b->calls.count &&
                same_ports(&a->inputs, &b->inputs) && same_ports(&a->outputs, &b->outputs);
    for (int i = 0; same && i < a->values.count; i++) {
        const NotedValue *x = &a->values.items[i], *y = &b->values.items[i];
        same = x->spec.rank == y->spec.rank && x->spec.dtype == y->spec.dtype && !x->constant == !y->constant &&
               !x->handle->storage == !y->handle->storage;
    }
    for (int i = 0; same && i < a->calls.count; i++) {
        const NotedCall *x = &a->calls.items[i], *y = &b->calls.items[i];
        same = x->op == y->op && x->stores == y->stores && x->input_count == y->input_count &&
               x->output_count == y->output_count && same_numbers(x->inputs, y->inputs, x->input_count) &&
               same_numbers(x->outputs, y->outputs, x->output_count);
    }
    return same;
}

// An axis without a name of its own takes that of an input's axis that always has its size.
static Name axis_name(Writer *writer, const NotedPort *port, int axis) {
    const Recording *recording = writer->recordings[0];
    const char *key = make_name(writer, "%s:%d", port->name, axis);
    const char *given = writer->given_names ? dict_get_string(writer->given_names, key) : NULL;
    const Size size = value_extent(writer, port->value, axis);
    for (const NotedPort *input = recording->inputs.items;
         !given && input != port && input < recording->inputs.items + recording->inputs.count; input++)
        for (int other = 0; other < recording->values.items[input->value].spec.rank; other++)
            if (sizes_agree(writer, size, value_extent(writer, input->value, other)))
                return axis_name(writer, input, other);
    return given ? given : make_name(writer, "%s_%d", port->name, axis);
}

static Pb__Port *describe_port(Writer *writer, const NotedPort *port) {
    struct {
        Pb__Port port;
        Pb__Type type;
        Pb__TensorType tensor;
        Pb__Shape shape;
        Pb__Extent extents[MAX_RANK], *list[MAX_RANK];
    } *made = scope_allocate(writer->scope, 1, sizeof *made);
    if (!made)
        return NULL;
    const Spec *spec = &writer->recordings[0]->values.items[port->value].spec;
    pb__port__init(&made->port);
    pb__type__init(made->port.type = &made->type);
    pb__tensor_type__init(made->type.tensor = &made->tensor);
    pb__shape__init(made->tensor.shape = &made->shape);
    made->port.name = (char *)port->name;
    made->tensor.has_type = true;
    made->tensor.type = onnx_type_of(spec->dtype);
    made->shape.n_extents = (size_t)spec->rank;
    made->shape.extents = made->list;
    for (int axis = 0; axis < spec->rank; axis++) {
        Pb__Extent *extent = made->list[axis] = &made->extents[axis];
        pb__extent__init(extent);
        extent->has_size = !size_varies(writer, value_extent(writer, port->value, axis));
        extent->size = spec->shape[axis];
        extent->name = extent->has_size ? NULL : (char *)axis_name(writer, port, axis);
    }
    return &made->port;
}

static Pb__Port **describe_ports(Writer *writer, const NotedPorts *ports) {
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
    const Recording *recording = writer->recordings[0];
    graph->name = "main";
    graph->n_inputs = (size_t)recording->inputs.count;
    graph->inputs = describe_ports(writer, &recording->inputs);
    graph->n_outputs = (size_t)recording->outputs.count;
    graph->outputs = describe_ports(writer, &recording->outputs);
    for (int i = 0; i < recording->inputs.count; i++)
        writer->names[recording->inputs.items[i].value] = recording->inputs.items[i].name;
    if (!writer->scope->error)
        write_calls(writer);
    for (int i = 0; i < recording->outputs.count; i++) {
        NODE(writer, "Identity", value_name(writer, recording->outputs.items[i].value));
        if (!writer->scope->error)
            writer->nodes.items[writer->nodes.count - 1]->outputs[0] = (char *)recording->outputs.items[i].name;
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
    Pb__Opset opset = PB__OPSET__INIT, *opsets = &opset;
    Pb__Model model = PB__MODEL__INIT;
    opset.domain = "";
    opset.has_version = model.has_ir_version = true;
    opset.version = writer->opset;
    model.ir_version = ir_version_for(writer->opset);
    model.producer = "briki";
    model.producer_version = BK_VERSION;
    model.graph = graph;
    model.n_opsets = 1;
    model.opsets = &opsets;
    const size_t bytes = pb__model__get_packed_size(&model);
    REQUIRE(writer->scope, bytes <= INT32_MAX, BK_ERROR_UNSUPPORTED,
            "the model would take %zu bytes, but export writes less than 2 GiB", bytes);
    uint8_t *packed = scope_allocate(writer->scope, bytes, 1);
    if (packed)
        scope_check(writer->scope, file_replace(path, packed, pb__model__pack(&model, packed)));
}

void onnx_save(Scope *scope, Recording *const *recordings, int count, const Dict *names, int opset, const char *path) {
    opset = opset ? opset : USUAL_OPSET;
    REQUIRE(scope, !scope->context->observer, BK_ERROR_CAPTURE, "the context is capturing");
    REQUIRE(scope, count >= 1 && count <= MAX_RECORDINGS, BK_ERROR_ARGUMENT, "it takes 1 to %d recordings, not %d",
            MAX_RECORDINGS, count);
    REQUIRE(scope, opset >= OLDEST_WRITTEN_OPSET && opset <= NEWEST_WRITTEN_OPSET, BK_ERROR_UNSUPPORTED,
            "export writes opsets %d to %d, not %d", OLDEST_WRITTEN_OPSET, NEWEST_WRITTEN_OPSET, opset);
    for (int i = 1; i < count; i++)
        REQUIRE(scope, same_pass(recordings[0], recordings[i]), BK_ERROR_UNSUPPORTED,
                "the pass makes other calls, or tensors of other ranks, when a dynamic axis has another size");
    if (scope->error)
        return;
    const size_t values = (size_t)recordings[0]->values.count;
    Writer writer = {scope,
                     opset,
                     recordings,
                     count,
                     names,
                     scope_own(scope, dict_new()),
                     scope_own(scope, dict_new()),
                     (Name *)scope_allocate(scope, values, sizeof(Name)),
                     (Tensor **)scope_allocate(scope, values, sizeof(Tensor *)),
                     scope_allocate(scope, values, sizeof(bool))};
    Pb__Graph graph = PB__GRAPH__INIT;
    const int64_t grad = mode_swap(scope, BK_MODE_GRAD, 0);
    if (!scope->error)
        write_graph(&writer, &graph);
    mode_swap(scope, BK_MODE_GRAD, grad);
    refuse_missing(scope, writer.missing, "export has no form for");
    if (!scope->error)
        write_file(&writer, &graph, path);
    free(writer.nodes.items);
    free(writer.initializers.items);
}
