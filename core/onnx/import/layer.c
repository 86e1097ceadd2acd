// A model as a layer.
#include "core/onnx/import/model.h"
#include "core/onnx/onnx.h"
#include "core/tensor/observer.h"

static void destroy_model(void *data) {
    OnnxModel *model = data;
    release(scope_close(&model->memory));
    free(model->values.items);
    free(model->nodes.items);
    free(model->handovers.items);
    free(model->mirrors.items);
    free(model);
}

static void forward(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    const Arguments made =
        (tracer_of(scope) ? trace_model : call_model)(scope, layer, plain_arguments(inputs), output_count);
    take_tensors(scope, layer->data, made, outputs);
}

const LayerType onnx_layer = {forward, destroy_model};

static void load_opset(Loader *loader, const Pb__Model *from) {
    int64_t opset = from->n_opsets ? NEWEST_OPSET : 0; // a model may use only other domains
    for (size_t i = 0; i < from->n_opsets; i++)
        if (is_standard_domain(from->opsets[i]->domain))
            opset = from->opsets[i]->version;
    REQUIRE(loader->scope, opset > 0, BK_ERROR_FORMAT, "it is truncated, or not an ONNX model: it names no opset");
    if (opset < OLDEST_OPSET || opset > NEWEST_OPSET)
        note_missing(loader, "opset %" PRId64 " (it reads %d to %d)", opset, OLDEST_OPSET, NEWEST_OPSET);
    loader->model->opset = (int)MIN(MAX(opset, OLDEST_OPSET), NEWEST_OPSET);
}

static Layer *load_model(Scope *scope, const Pb__Model *from, const StoredModel *stored, const char *path,
                         Device *device) {
    capture_interrupt(scope, "loads a model");
    OnnxModel *model = scope->error ? NULL : calloc(1, sizeof *model);
    if (!model) {
        scope_check(scope, out_of_memory());
        return NULL;
    }
    scope_open(&model->memory, NULL);
    model->device = device;
    Layer *layer = layer_make(scope, &onnx_layer, model);
    Loader loader = {scope,
                     model,
                     stored,
                     path,
                     scope_own(scope, dict_new()),
                     scope_own(scope, dict_new()),
                     scope_own(scope, dict_new())};
    if (scope->error || !scope_check(scope, device_open("reference", &model->host)))
        return NULL;
    layer->training = false;
    load_opset(&loader, from);
    load_graph(&loader, from->graph);
    refuse_missing(scope, loader.missing, "it needs what Briki lacks");
    if (!scope->error)
        assign_roles(&loader, layer);
    return scope->error ? NULL : layer;
}

Layer *onnx_load_message(Scope *scope, const Pb__Model *from, const char *path, Device *device) {
    return load_model(scope, from, NULL, path, device);
}

Pb__Model *onnx_read(Scope *scope, const char *path) {
    InputFile file;
    if (!scope_check(scope, file_open(path, &file)))
        return NULL;
    Pb__Model *model = unpack_model(scope, &(StoredModel){&file, .size = file.size});
    file_close(&file);
    if (model)
        inline_functions(scope, model);
    return scope->error ? NULL : model;
}

static Layer *load_stored(Scope *scope, StoredModel stored, const char *path, Device *device) {
    Pb__Model *model = unpack_outline(scope, &stored);
    if (model)
        inline_functions(scope, model);
    return load_model(scope, model, &stored, path, device);
}

Layer *onnx_load(Scope *scope, const char *path, Device *device) {
    InputFile file;
    if (!scope_check(scope, file_open(path, &file)))
        return NULL;
    Layer *layer = load_stored(scope, (StoredModel){&file, .size = file.size}, path, device);
    file_close(&file);
    return layer;
}

Layer *onnx_decode(Scope *scope, const void *data, size_t bytes, Device *device) {
    return load_stored(scope, (StoredModel){.memory = data, .size = (int64_t)bytes}, NULL, device);
}

static void describe_ports(const OnnxModel *model, OnnxPorts ports, Text *json) {
    for (int i = 0; i < ports.count; i++) {
        const OnnxPort *port = &ports.items[i];
        text_add(json, "%s{\"name\": ", i ? ", " : "");
        text_add_json(json, model->values.items[port->value].name);
        text_add(json, "%s%s", port->is_sequence ? ", \"sequence\": true" : "",
                 port->is_optional ? ", \"optional\": true" : "");
        if (port->dtype)
            text_add(json, ", \"dtype\": \"%s\"", dtype_name(port->dtype));
        else
            text_add(json, ", \"dtype\": null");
        text_add(json, ", \"shape\": %s", port->rank < 0 ? "null" : "[");
        for (int axis = 0; axis < port->rank; axis++) {
            text_add(json, "%s", axis ? ", " : "");
            if (port->shape[axis] >= 0)
                text_add(json, "%" PRId64, port->shape[axis]);
            else if (port->extent_names[axis])
                text_add_json(json, port->extent_names[axis]);
            else
                text_add(json, "null");
        }
        text_add(json, "%s}", port->rank < 0 ? "" : "]");
    }
}

void onnx_describe(const Layer *layer, int *input_count, int *output_count, Text *json) {
    const OnnxModel *model = layer->data;
    *input_count = model->inputs.count;
    *output_count = model->outputs.count;
    bool is_quantized = false;
    for (int i = 0; i < model->nodes.count; i++)
        is_quantized |= model->nodes.items[i].kind->quantizes;
    text_add(json, "{\"opset\": %d, \"quantized\": %s, \"inputs\": [", model->opset, is_quantized ? "true" : "false");
    describe_ports(model, model->inputs, json);
    text_add(json, "], \"outputs\": [");
    describe_ports(model, model->outputs, json);
    text_add(json, "]}");
}
