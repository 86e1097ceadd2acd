// A loaded model in a graph: one call, whose inputs are the model's and then its state.
#include "core/graph/graph.h"
#include "core/onnx/import/model.h"

const Op op_onnx_model = {.name = "onnx_model", .autocast = AUTOCAST_LOWER, .internal = true};

static void run_body(Scope *scope, void *owner, Tensors inputs, Tensor **outputs, int output_count) {
    Layer *layer = owner;
    Scope inner;
    scope_nest(&inner, scope);
    inner.inside_op = true; // which hides the nodes' own calls from a trace
    run_model(&inner, layer, (Tensors){inputs.items, ((const OnnxModel *)layer->data)->inputs.count}, outputs,
              output_count);
    for (int i = 0; i < output_count; i++) // an output may be an input, or another output
        outputs[i] = inner.error ? failed_tensor() : scope_own(scope, retain(clone_tensor(&inner, outputs[i])));
    scope_check(scope, scope_close(&inner));
}

// Whether a size or a branch depends on the values of the inputs.
static bool reads_data(const OnnxModel *model) {
    bool found = false;
    for (int position = 0; position < model->nodes.count; position++) {
        const OnnxNode *node = &model->nodes.items[position];
        for (int i = 0; i < node->input_count; i++)
            found |= node->inputs[i] != ABSENT && operator_input(node->kind, i).read &&
                     !model->values.items[node->inputs[i]].known;
    }
    return found;
}

// Only a run on the example's values gives the shapes of such a model's outputs.
static void run_on_examples(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    Tensor **examples = (Tensor **)scope_allocate(scope, (size_t)inputs.count, sizeof(Tensor *));
    for (int i = 0; i < inputs.count && !scope->error; i++) {
        const int value = trace_value(scope, inputs.items[i]);
        examples[i] = scope->error ? NULL : graph_evaluate(scope, traced_graph(scope), value, true);
        REQUIRE(scope, examples[i], BK_ERROR_UNSUPPORTED,
                "export needs the values of a loaded model's inputs, but they are random or come from training");
    }
    if (scope->error)
        return;
    Observer *paused = capture_pause(scope);
    run_body(scope, layer, (Tensors){examples, inputs.count}, outputs, output_count);
    capture_resume(scope, paused);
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

void trace_model(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    const OnnxModel *model = layer->data;
    check_call(scope, model, inputs, output_count);
    require_inference(scope, layer);
    Tensor **operands = (Tensor **)scope_allocate(scope, (size_t)model->values.count, sizeof(Tensor *));
    if (scope->error)
        return;
    int count = 0;
    for (; count < inputs.count; count++)
        operands[count] = inputs.items[count];
    for (int i = 0; i < model->values.count; i++)
        if (is_state(&model->values.items[i]))
            operands[count++] = model->values.items[i].tensor;
    const bool needs_values = reads_data(model);
    if (needs_values)
        run_on_examples(scope, layer, inputs, outputs, output_count);
    else
        run_body(scope, layer, inputs, outputs, output_count);
    trace_body(scope, &op_onnx_model, (CallBody){layer, run_body}, (Tensors){operands, count},
               (Tensors){outputs, output_count});
    for (int i = 0; i < output_count && !scope->error; i++)
        open_extents(scope, &model->outputs.items[i], outputs[i], needs_values);
}
