// Layers that run their children one after the other.
#include "core/layers/layer.h"
#include "core/ops/op.h"

static void run_sequential(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    const int count = layer->children.count;
    if (!count && REQUIRE(scope, output_count <= inputs.count, BK_ERROR_ARGUMENT,
                          "an empty container gives back its %d inputs, so not %d outputs", inputs.count, output_count))
        memcpy(outputs, inputs.items, (size_t)output_count * sizeof(Tensor *));
    // Each child has a scope of its own, so that only the latest activation stays alive.
    Tensor *passed = NULL;
    for (int i = 0; i < count && !scope->error; i++) {
        const Child *child = &layer->children.items[i];
        const bool is_last = i == count - 1;
        Scope own;
        scope_open(&own, scope->context);
        Tensor *input = passed ? scope_own(&own, passed) : NULL, *output;
        layer_forward(&own, child->layer, i ? TENSORS(input) : inputs, is_last ? outputs : &output,
                      is_last ? output_count : 1);
        passed = is_last || own.error ? NULL : retain(output);
        for (int k = 0; is_last && k < output_count; k++)
            if (outputs[k] && (own.error || !scope_own(scope, retain(outputs[k]))))
                outputs[k] = failed_tensor();
        scope_check(scope, error_prefix(scope_close(&own), "layer \"%s\"", child->name));
    }
}

static void run_residual(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    if (!REQUIRE(scope, inputs.count == 1 && inputs.items[0] && output_count == 1, BK_ERROR_ARGUMENT,
                 "residual: it has one input and one output"))
        return;
    run_sequential(scope, layer, inputs, outputs, 1);
    Tensor *x = inputs.items[0], *branch = outputs[0];
    if (REQUIRE(scope, has_shape(branch, x->rank, x->shape), BK_ERROR_SHAPE,
                "residual: its children turn %s into %s, but must keep the shape", SHAPE_TEXT(x), SHAPE_TEXT(branch)))
        outputs[0] = call_named(scope, "add", TENSORS(branch, x), NO_ATTRS);
}

const LayerType sequential_layer = {run_sequential, .is_container = true};
const LayerType residual_layer = {run_residual, .is_container = true};
