// The weights of products: folding batch norms into them, and rounding them to int8.
#include "core/onnx/quantizer/quantizer.h"

int weight_axis(const Draft *draft, const Pb__Node *node) {
    const Tensor *weights = node_is(node, "Conv Gemm MatMul") ? constant_input(draft, node, 1) : NULL;
    if (!weights || !element_count(weights))
        return ABSENT;
    const DraftValue *input = &draft->values[input_number(draft, node, 0)];
    if (input->constant || !input->is_float32)
        return ABSENT;
    return node_is(node, "Conv") ? 0 : weights->rank != 2 ? ABSENT : !node_int(node, "transB", 0);
}

Tensor *bias_of(const Draft *draft, const Pb__Node *node, int axis) {
    Tensor *bias = constant_input(draft, node, 2);
    return bias && has_shape(bias, 1, &constant_input(draft, node, 1)->shape[axis]) ? bias : NULL;
}

static bool can_fold(const Draft *draft, const Pb__Node *product, const Pb__Node *norm) {
    const int axis = weight_axis(draft, product);
    bool can = axis != ABSENT && !node_is(product, "MatMul") && node_float(product, "beta", 1) == 1 &&
               (input_number(draft, product, 2) == ABSENT || bias_of(draft, product, axis)) && norm->n_outputs == 1 &&
               !node_int(norm, "training_mode", 0);
    for (size_t i = 1; i <= 4; i++)
        can = can && constant_input(draft, norm, i) &&
              has_shape(constant_input(draft, norm, i), 1, &constant_input(draft, product, 1)->shape[axis]);
    return can;
}

static void fold(Draft *draft, Pb__Node *product, const Pb__Node *norm) {
    Scope *scope = draft->scope;
    const int axis = weight_axis(draft, product);
    Tensor *weights = constant_input(draft, product, 1), *made[2];
    formula_outputs(scope,
                    "bias, scale, shift, centre, spread, eps: factor = scale / sqrt(spread + eps); factor; "
                    "(bias - centre) * factor + shift",
                    TENSORS(or_number(scope, bias_of(draft, product, axis), 0), constant_input(draft, norm, 1),
                            constant_input(draft, norm, 2), constant_input(draft, norm, 3),
                            constant_input(draft, norm, 4), number(scope, node_float(norm, "epsilon", 1e-5))),
                    NULL, made);
    weights =
        FORMULA(scope, "weights, factor: weights * factor", weights, along_axis(scope, made[0], axis, weights->rank));
    char **inputs = (char **)scope_allocate(scope, 3, sizeof *inputs);
    if (!inputs)
        return;
    inputs[0] = product->inputs[0];
    inputs[1] = add_initializer(draft, product->inputs[1], "_folded", weights);
    inputs[2] = add_initializer(draft, product->name, "_bias", made[1]);
    product->inputs = inputs;
    product->n_inputs = 3;
    product->outputs[0] = norm->outputs[0];
}

bool fold_batch_norms(Draft *draft) {
    Pb__Graph *graph = draft->graph;
    Pb__Node **kept = (Pb__Node **)scope_allocate(draft->scope, graph->n_nodes, sizeof *kept);
    size_t count = 0;
    for (size_t i = 0; i < graph->n_nodes && !draft->scope->error; i++) {
        Pb__Node *node = graph->nodes[i];
        const DraftValue *input =
            node_is(node, "BatchNormalization") ? &draft->values[input_number(draft, node, 0)] : NULL;
        if (input && input->uses == 1 && input->producer != ABSENT &&
            can_fold(draft, graph->nodes[input->producer], node))
            fold(draft, graph->nodes[input->producer], node);
        else
            kept[count++] = node;
    }
    if (draft->scope->error || count == graph->n_nodes)
        return false;
    graph->nodes = kept;
    graph->n_nodes = count;
    return true;
}

// Symmetric, with a scale for each output, which is never so small that the bias would overflow int32.
void quantize_weights(const Draft *draft, Product *product, Grid input) {
    static const char text[] =
        "largest, bias, unit: scale = maximum(largest / 127, abs(bias) / unit); scale > 1e-20 ? scale : 1e-20";
    Scope *scope = draft->scope;
    Tensor *weights = constant_input(draft, product->node, 1);
    Tensor *bias = along_axis(scope, bias_of(draft, product->node, product->axis), product->axis, weights->rank);
    Tensor *largest = formula_with(scope, "x: max(abs(x))", TENSORS(weights),
                                   OPTIONS(.axes = all_axes(weights->rank) & ~AXIS(product->axis)));
    product->scales = FORMULA(scope, text, largest, or_number(scope, bias, 0), number(scope, input.scale * 0x1p30));
    product->integers = formula_with(scope, "x, scale: clip(round(x / scale), -127, 127)",
                                     TENSORS(weights, product->scales), OPTIONS(.dtypes = {BK_I8}));
}
