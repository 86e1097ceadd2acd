// The steps of quantisation in order, and its report.
#include <stdio.h>

#include "core/io/file.h"
#include "core/onnx/onnx.h"
#include "core/onnx/quantizer/runs.h"

// ---- The products, and their names ----

// A weight such as "layer1.conv.weight" names its layer, also through the transposes that exporters add.
static void name_product(Draft *draft, Pb__Node *node) {
    static const char ending[] = ".weight";
    const DraftValue *weights = &draft->values[input_number(draft, node, 1)];
    while (weights->producer != ABSENT && node_is(draft->graph->nodes[weights->producer], "Cast Identity Transpose"))
        weights = &draft->values[input_number(draft, draft->graph->nodes[weights->producer], 0)];
    const size_t length = strlen(weights->name), stem = length - MIN(length, strlen(ending));
    const bool names_layer = stem && strcmp(weights->name + stem, ending) == 0;
    if (!names_layer && *or_empty(node->name))
        return;
    char *name = scope_allocate(draft->scope, length + 1, 1);
    if (name)
        node->name = memcpy(name, weights->name, names_layer ? stem : length);
}

// Runtimes refuse two nodes of one name, which a layer that is called twice would give.
static void name_products(Draft *draft) {
    Dict *names = scope_own(draft->scope, dict_new());
    Pb__Graph *graph = draft->graph;
    for (size_t i = 0; i < graph->n_nodes && !draft->scope->error; i++)
        if (weight_axis(draft, graph->nodes[i]) == ABSENT)
            set_number(draft->scope, names, graph->nodes[i]->name, 1);
    for (size_t i = 0; i < graph->n_nodes && !draft->scope->error; i++) {
        Pb__Node *node = graph->nodes[i];
        if (weight_axis(draft, node) == ABSENT)
            continue;
        name_product(draft, node);
        const int earlier = MAX(find_number(names, node->name), 0);
        char suffix[16];
        snprintf(suffix, sizeof suffix, ":%d", earlier + 1);
        set_number(draft->scope, names, node->name, earlier + 1);
        node->name = earlier ? fresh_name(draft, node->name, suffix) : node->name;
    }
}

static void find_products(Quantizer *quantizer) {
    const Draft *draft = &quantizer->draft;
    Scope *scope = draft->scope;
    const size_t count = draft->graph->n_nodes;
    quantizer->products = scope_allocate(scope, count, sizeof(Product));
    quantizer->product_of = scope_allocate(scope, count, sizeof(int));
    quantizer->points = scope_allocate(scope, (size_t)draft->value_count, sizeof(Point));
    for (size_t i = 0; i < count && !scope->error; i++) {
        Pb__Node *node = draft->graph->nodes[i];
        const int axis = weight_axis(draft, node);
        quantizer->product_of[i] = axis == ABSENT ? ABSENT : quantizer->product_count;
        if (axis != ABSENT)
            quantizer->products[quantizer->product_count++] = (Product){node, node->name, axis, true};
    }
    REQUIRE(scope, quantizer->product_count, BK_ERROR_UNSUPPORTED,
            "it has no convolution or matrix product with float32 weights, which are what is quantised");
}

// "layer1" stands for itself, and for all inside it, as "layer1.conv" and "layer1/Conv" are.
static bool lies_within(const char *name, const char *part) {
    const size_t length = strlen(part);
    return length && strncmp(name, part, length) == 0 && strchr("./:", name[length]);
}

static void check_float_layers(const Quantizer *quantizer, const QuantizeOptions *options) {
    for (int i = 0; i < options->float_layer_count && !quantizer->draft.scope->error; i++) {
        bool found = false;
        for (int k = 0; k < quantizer->product_count; k++)
            found |= lies_within(quantizer->products[k].name, options->float_layers[i]);
        REQUIRE(quantizer->draft.scope, found, BK_ERROR_ARGUMENT,
                "no layer to keep in floats is named \"%s\". Their names run from \"%s\" to \"%s\"",
                options->float_layers[i], quantizer->products[0].name,
                quantizer->products[quantizer->product_count - 1].name);
    }
}

static bool stays_in_floats(const Product *product, const QuantizeOptions *options) {
    bool stays = !(relative_error(product->noise, product->signal) <= options->max_error);
    for (int i = 0; i < options->float_layer_count; i++)
        stays |= lies_within(product->name, options->float_layers[i]);
    return stays;
}

// ---- The steps ----

static void check_request(Scope *scope, const OnnxModel *model, Tensors samples) {
    for (int i = 0; i < model->nodes.count; i++)
        REQUIRE(scope, !model->nodes.items[i].kind->quantizes, BK_ERROR_ARGUMENT,
                "it is quantised already: it has a %s node", model->nodes.items[i].kind->name);
    REQUIRE(scope, model->inputs.count, BK_ERROR_ARGUMENT, "it has no input");
    REQUIRE(scope, samples.count % model->inputs.count == 0, BK_ERROR_ARGUMENT,
            "the model takes %d inputs, so %d samples make no whole number of batches", model->inputs.count,
            samples.count);
}

// Runtimes have integer kernels from opset 10. Since opset 7, few operators have changed their form.
static void raise_opset(Draft *draft, const OnnxModel *model) {
    enum { OLDEST_RAISED = 7, FIRST_WITH_INTEGERS = 10 };
    if (model->opset >= FIRST_WITH_INTEGERS)
        return;
    for (int i = 0; i < model->nodes.count; i++) {
        const OnnxNode *node = &model->nodes.items[i];
        const Option *spatial = node_option(node, "spatial");
        const bool changed = is_listed("Slice TopK Upsample", node->kind->name) || (spatial && spatial->type);
        REQUIRE(draft->scope, model->opset >= OLDEST_RAISED && !changed, BK_ERROR_UNSUPPORTED,
                "it has opset %d, whose %s may differ from that of opset %d, the first for quantised models. Raise it "
                "with onnx.version_converter",
                model->opset, node->kind->name, FIRST_WITH_INTEGERS);
    }
    for (size_t i = 0; i < draft->model->n_opsets; i++)
        if (is_standard_domain(draft->model->opsets[i]->domain))
            draft->model->opsets[i]->version = FIRST_WITH_INTEGERS;
}

// The new file may lie in another folder, so it holds all of its weights.
static void embed_external_data(Draft *draft, const OnnxModel *model) {
    for (size_t i = 0; i < draft->graph->n_initializers; i++) // they are the first values of the model
        if (draft->graph->initializers[i]->is_external)
            embed_tensor(draft->scope, draft->graph->initializers[i], model->values.items[i].tensor);
}

// Gives the draft's model, loaded. Null if the scope fails.
static Layer *prepare_draft(Scope *scope, const char *source, Tensors samples, Draft *draft) {
    Device *device = samples.items[0]->device;
    Pb__Model *message = onnx_read(scope, source);
    Layer *layer = onnx_load_message(scope, message, source, device);
    if (layer)
        check_request(scope, layer->data, samples);
    if (!layer || !draft_open(scope, message, draft))
        return NULL;
    embed_external_data(draft, layer->data);
    survey_values(draft, layer, samples);
    name_products(draft);
    if (fold_batch_norms(draft)) {
        draft_close(draft);
        layer = onnx_load_message(scope, message, source, device);
        if (draft_open(scope, message, draft))
            survey_values(draft, layer, samples);
    }
    return scope->error ? NULL : layer;
}

static void decide(Quantizer *quantizer, Layer *layer, Tensors samples, const QuantizeOptions *options) {
    const Draft *draft = &quantizer->draft;
    Scope *scope = draft->scope;
    find_products(quantizer);
    check_float_layers(quantizer, options);
    choose_points(quantizer, false);
    calibrate_points(quantizer, layer, samples);
    for (int i = 0; i < quantizer->product_count && !scope->error; i++) {
        Product *product = &quantizer->products[i];
        quantize_weights(draft, product, grid_of(quantizer, input_number(draft, product->node, 0)));
    }
    measure_products(quantizer, layer, samples);
    for (int i = 0; i < quantizer->product_count; i++)
        quantizer->products[i].quantized = !stays_in_floats(&quantizer->products[i], options);
    choose_points(quantizer, true);
}

static void add_entry(Text *json, int position, const char *name, double error) {
    text_add(json, "%s{\"name\": ", position ? ", " : "");
    text_add_json(json, name);
    if (isfinite(error)) // in millionths, since a locale may write fractions with a comma
        text_add(json, ", \"error\": %.0fe-6", error * 1e6);
    else
        text_add(json, ", \"error\": null");
}

static void write_report(const Quantizer *quantizer, const double *output_errors, Text *json) {
    const Pb__Graph *graph = quantizer->draft.graph;
    text_add(json, "{\"layers\": [");
    for (int i = 0; i < quantizer->product_count; i++) {
        const Product *product = &quantizer->products[i];
        add_entry(json, i, product->name, relative_error(product->noise, product->signal));
        text_add(json, ", \"kind\": \"%s\", \"quantized\": %s}", product->node->kind,
                 product->quantized ? "true" : "false");
    }
    text_add(json, "], \"outputs\": [");
    for (size_t i = 0; i < graph->n_outputs; i++) {
        add_entry(json, (int)i, graph->outputs[i]->name, output_errors[i]);
        text_add(json, "}");
    }
    text_add(json, "]}");
}

static void quantize(Scope *scope, const char *source, Tensors samples, const QuantizeOptions *options,
                     const char *target, Text *report) {
    Quantizer quantizer = {0};
    Layer *original = prepare_draft(scope, source, samples, &quantizer.draft);
    if (!original)
        return;
    const OnnxModel *model = original->data;
    raise_opset(&quantizer.draft, model);
    decide(&quantizer, original, samples, options);
    write_quantized(&quantizer, model->opset);
    const size_t bytes = scope->error ? 0 : pb__model__get_packed_size(quantizer.draft.model);
    REQUIRE(scope, bytes <= INT32_MAX, BK_ERROR_UNSUPPORTED, "the result would take %zu bytes, but must be under 2 GiB",
            bytes);
    uint8_t *packed = scope_allocate(scope, bytes, 1);
    double *errors = scope_allocate(scope, (size_t)model->outputs.count, sizeof *errors);
    if (scope->error)
        return;
    pb__model__pack(quantizer.draft.model, packed);
    measure_outputs(scope, original, onnx_decode(scope, packed, bytes, model->device), samples, errors);
    if (!scope->error)
        write_report(&quantizer, errors, report);
    if (scope_check_memory(scope, !report->failed))
        scope_check(scope, error_prefix(file_replace(target, packed, bytes), "cannot write %s", target));
}

void onnx_quantize(Scope *scope, const char *source, Tensors samples, const QuantizeOptions *options,
                   const char *target, Text *report) {
    static const int modes[] = {BK_MODE_GRAD, BK_MODE_AUTOCAST_CPU, BK_MODE_AUTOCAST_CUDA, BK_MODE_TF32};
    REQUIRE(scope, samples.count > 0, BK_ERROR_ARGUMENT, "it needs at least one batch of samples");
    REQUIRE(scope, options->max_error >= 0, BK_ERROR_ARGUMENT, "max_error is %g, but must not be negative",
            options->max_error);
    for (int i = 0; i < samples.count; i++)
        REQUIRE(scope,
                samples.items[i]->storage && samples.items[i]->device != &meta_device &&
                    element_count(samples.items[i]),
                BK_ERROR_ARGUMENT, "sample %d has no values", i);
    if (!capture_interrupt(scope, "quantises a model"))
        return;
    int64_t saved[COUNT_OF(modes)];
    for (int i = 0; i < COUNT_OF(modes); i++)
        saved[i] = mode_swap(scope, modes[i], 0);
    quantize(scope, source, samples, options, target, report);
    for (int i = 0; i < COUNT_OF(modes); i++)
        mode_swap(scope, modes[i], saved[i]);
}
