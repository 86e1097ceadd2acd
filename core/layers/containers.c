// Layers that run their children: one after the other, beside a shortcut, or side by side.
#include "core/layers/containers.h"

#include "core/ops/common.h"

// The child has a scope of its own, so that only its outputs stay alive. They belong to `scope`.
static void run_child(Scope *scope, const Child *child, Tensors inputs, Tensor **outputs, int output_count) {
    Scope own;
    scope_open(&own, scope->context);
    layer_forward(&own, child->layer, inputs, outputs, output_count);
    for (int k = 0; k < output_count; k++)
        if (outputs[k] && (own.error || !scope_own(scope, retain(outputs[k]))))
            outputs[k] = failed_tensor();
    scope_check(scope, error_prefix(scope_close(&own), "layer \"%s\"", child->name));
}

// Runs all children but `skipped`, which may be null. Only the latest activation stays alive.
static void run_in_order(Scope *scope, const Layer *layer, const Child *skipped, Tensors inputs, Tensor **outputs,
                         int output_count) {
    int left = layer->children.count - (skipped != NULL);
    if (!left && REQUIRE(scope, output_count <= inputs.count, BK_ERROR_ARGUMENT,
                         "an empty container gives back its %d inputs, so not %d outputs", inputs.count, output_count))
        memcpy(outputs, inputs.items, (size_t)output_count * sizeof(Tensor *));
    Tensor *passed = NULL;
    for (const Child *child = layer->children.items; left && !scope->error; child++) {
        if (child == skipped)
            continue;
        Tensor *input = passed, *output = NULL;
        Scope step;
        scope_open(&step, scope->context);
        if (--left)
            run_child(&step, child, inputs, &output, 1);
        else
            run_child(scope, child, inputs, outputs, output_count);
        passed = step.error ? NULL : retain(output);
        inputs = (Tensors){&passed, 1};
        release(input);
        scope_check(scope, scope_close(&step));
    }
}

static void run_sequential(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    run_in_order(scope, layer, NULL, inputs, outputs, output_count);
}

// A container's data is its one attribute.
static const Child *find_shortcut(Scope *scope, const Layer *layer) {
    const Attr *name = layer->data;
    if (name->kind == VALUE_ABSENT)
        return NULL;
    for (int i = 0; i < layer->children.count; i++)
        if (strcmp(layer->children.items[i].name, name->string) == 0)
            return &layer->children.items[i];
    refuse(scope, BK_ERROR_ARGUMENT, "residual: it has no child named \"%s\" to be its shortcut", name->string);
    return NULL;
}

static void run_residual(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    const Child *shortcut = find_shortcut(scope, layer);
    if (!REQUIRE(scope, inputs.count == 1 && inputs.items[0] && output_count == 1, BK_ERROR_ARGUMENT,
                 "residual: it has one input and one output"))
        return;
    Tensor *x = inputs.items[0], *branch = failed_tensor(), *passed = x;
    run_in_order(scope, layer, shortcut, inputs, &branch, 1);
    if (shortcut && !scope->error)
        run_child(scope, shortcut, inputs, &passed, 1);
    if (REQUIRE(scope, has_shape(branch, passed->rank, passed->shape), BK_ERROR_SHAPE,
                "residual: its children turn %s into %s, but %s%s", SHAPE_TEXT(x), SHAPE_TEXT(branch),
                shortcut ? "its shortcut gives " : "must keep the shape", shortcut ? SHAPE_TEXT(passed) : ""))
        outputs[0] = call_named(scope, "add", TENSORS(branch, passed), NO_ATTRS);
}

static void run_concat(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    const int count = layer->children.count;
    REQUIRE(scope, count && output_count == 1, BK_ERROR_ARGUMENT, "concat: it needs a child, and has one output");
    Tensor **parts = scope_allocate(scope, (size_t)count, sizeof(Tensor *));
    for (int i = 0; i < count && !scope->error; i++)
        run_child(scope, &layer->children.items[i], inputs, &parts[i], 1);
    if (!scope->error)
        outputs[0] = call_named(scope, "cat", (Tensors){parts, count}, (Attrs){layer->data, 1});
}

struct Container {
    const char *name;
    LayerType type;
    AttrSchema schema[2];
};

static const Container containers[] = {
    {"sequential", {run_sequential, free, .is_container = true}},
    {"residual", {run_residual, free, .is_container = true}, {{"shortcut", ATTR_TEXT}}},
    {"concat", {run_concat, free, .is_container = true}, {{"dim", ATTR_INT, .fallback = 1}}},
};

const Container *container_find(const char *kind) {
    for (int i = 0; i < COUNT_OF(containers); i++)
        if (strcmp(containers[i].name, kind) == 0)
            return &containers[i];
    return NULL;
}

Layer *container_new(Scope *scope, const Container *container, Attrs attrs) {
    Attr resolved[MAX_ATTRS];
    const int count = attrs_resolve(scope, container->schema, attrs, resolved).count;
    Attr *kept = count ? malloc(sizeof *kept) : NULL;
    if (kept)
        *kept = resolved[0];
    scope_check_memory(scope, kept || !count);
    return layer_make(scope, &container->type, kept);
}
