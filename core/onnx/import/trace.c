// A loaded model in a graph: one call, whose inputs are the model's and then its state.
#include "core/graph/graph.h"
#include "core/onnx/import/model.h"

const Op op_onnx_model = {.name = "onnx_model", .autocast = AUTOCAST_LOWER, .internal = true};

static Arguments run_unseen(Scope *scope, Layer *layer, Arguments inputs, int output_count) {
    Scope inner;
    scope_nest(&inner, scope);
    inner.inside_op = true; // which hides the nodes' own calls from a trace
    const Arguments made = call_model(&inner, layer, inputs, output_count);
    Tensor **tensors = (Tensor **)scope_allocate(scope, (size_t)made.tensors.count, sizeof(Tensor *));
    int *lengths = scope_allocate(scope, (size_t)made.port_count, sizeof *lengths);
    for (int i = 0; i < made.port_count && !scope->error; i++)
        lengths[i] = length_at(made, i);
    for (int i = 0; i < made.tensors.count && !scope->error; i++) // an output may be an input, or another output
        tensors[i] = scope_own(scope, retain(clone_tensor(&inner, made.tensors.items[i])));
    return scope_check(scope, scope_close(&inner))
               ? (Arguments){{tensors, made.tensors.count}, made.port_count, lengths}
               : (Arguments){0};
}

static void run_again(Scope *scope, const CallBody *body, Tensors operands, Tensor **outputs, int output_count) {
    const TracedCall *traced = body->data;
    Arguments inputs = traced->inputs;
    inputs.tensors.items = operands.items;
    const Tensors made = run_unseen(scope, body->owner, inputs, traced->outputs.port_count).tensors;
    if (REQUIRE(scope, made.count == output_count, BK_ERROR_UNSUPPORTED,
                "export needs the values of a loaded model's outputs, but their number changes from run to run"))
        memcpy((void *)outputs, (const void *)made.items, (size_t)output_count * sizeof *outputs);
}

// Whether a size or a branch depends on the values of the inputs.
static bool reads_data(const OnnxModel *model) {
    bool found = false;
    for (int i = 0; i < model->values.count; i++)
        found |= model->values.items[i].read && !model->values.items[i].known;
    for (int i = 0; i < model->nodes.count; i++)
        found |= model->nodes.items[i].kind->sized_by_values;
    return found;
}

// Only a run on the example's values gives the shapes of such a model's outputs.
static Arguments run_on_examples(Scope *scope, Layer *layer, Arguments inputs, int output_count) {
    Tensor **examples = (Tensor **)scope_allocate(scope, (size_t)inputs.tensors.count, sizeof(Tensor *));
    for (int i = 0; i < inputs.tensors.count && !scope->error; i++) {
        const int value = trace_value(scope, inputs.tensors.items[i]);
        examples[i] = scope->error ? NULL : graph_evaluate(scope, traced_graph(scope), value, true);
        REQUIRE(scope, examples[i], BK_ERROR_UNSUPPORTED,
                "export needs the values of a loaded model's inputs, but they are random or come from training");
    }
    if (scope->error)
        return (Arguments){0};
    inputs.tensors.items = examples;
    Observer *paused = capture_pause(scope);
    const Arguments outputs = run_unseen(scope, layer, inputs, output_count);
    capture_resume(scope, paused);
    return outputs;
}

// What the file says of its outputs may be out of date, so it only goes into declarations.
static void open_extents(Scope *scope, const OnnxPort *port, Tensor *output, bool always) {
    OpGraph *graph = traced_graph(scope);
    const int number = trace_value(scope, output);
    for (int axis = 0; !scope->error && axis < output->rank; axis++) {
        Symbol *extent = &graph->values.items[number].extents[axis];
        const bool listed = port->rank == output->rank, declared = listed && port->shape[axis] == output->shape[axis];
        if (always || symbol_varies(&graph->symbols, *extent))
            *extent =
                symbol_extent(&graph->symbols, number, axis, output->shape[axis],
                              declared ? EXTENT_DECLARED : EXTENT_MAY_STAY, listed ? port->extent_names[axis] : NULL);
    }
    symbols_check(scope, &graph->symbols);
}

static void require_inference(Scope *scope, const Layer *layer) {
    const OnnxModel *model = layer->data;
    for (int i = 0; i < model->nodes.count && layer_trains(scope, layer); i++)
        REQUIRE(scope, !is_listed("BatchNormalization Dropout", model->nodes.items[i].kind->name), BK_ERROR_UNSUPPORTED,
                "export has no form for a loaded model's %s in training", model->nodes.items[i].kind->name);
}

// A copy without the tensors, which the graph holds.
static Arguments keep_outline(Scope *scope, Arguments arguments) {
    int *lengths = graph_allocate(scope, traced_graph(scope), (size_t)arguments.port_count, sizeof *lengths);
    for (int i = 0; lengths && i < arguments.port_count; i++)
        lengths[i] = length_at(arguments, i);
    return (Arguments){{NULL, arguments.tensors.count}, arguments.port_count, lengths};
}

Arguments trace_model(Scope *scope, Layer *layer, Arguments inputs, int output_count) {
    const OnnxModel *model = layer->data;
    check_call(scope, model, inputs, output_count);
    require_inference(scope, layer);
    Tensor **operands =
        (Tensor **)scope_allocate(scope, (size_t)inputs.tensors.count + (size_t)model->values.count, sizeof(Tensor *));
    TracedCall *traced = graph_allocate(scope, traced_graph(scope), 1, sizeof *traced);
    if (scope->error)
        return (Arguments){0};
    int count = 0;
    for (; count < inputs.tensors.count; count++)
        operands[count] = inputs.tensors.items[count];
    for (int i = 0; i < model->values.count; i++)
        if (is_state(&model->values.items[i]))
            operands[count++] = model->values.items[i].tensor;
    const bool needs_values = reads_data(model);
    const Arguments outputs = (needs_values ? run_on_examples : run_unseen)(scope, layer, inputs, output_count);
    REQUIRE(scope, outputs.tensors.count, BK_ERROR_UNSUPPORTED,
            "export needs an example for which a loaded model gives a tensor");
    *traced = (TracedCall){keep_outline(scope, inputs), keep_outline(scope, outputs)};
    trace_body(scope, &op_onnx_model, (CallBody){layer, run_again, traced}, (Tensors){operands, count},
               outputs.tensors);
    for (int port = 0, next = 0; port < outputs.port_count; port++)
        for (int i = 0; i < tensors_at(outputs, port) && !scope->error; i++)
            open_extents(scope, &model->outputs.items[port], outputs.tensors.items[next++], needs_values);
    return scope->error ? (Arguments){0} : outputs;
}
