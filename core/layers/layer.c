#include "core/layers/layer.h"

#include <stdio.h>

#include "base/table.h"
#include "core/autograd/autograd.h"
#include "core/autograd/views.h"

static void destroy_layer(void *object) {
    Layer *layer = object;
    if (layer->type->destroy)
        layer->type->destroy(layer->data);
    for (int i = 0; i < layer->children.count; i++) {
        free(layer->children.items[i].name);
        release(layer->children.items[i].layer);
    }
    free(layer->children.items);
    release(layer->parameters);
    release(layer->buffers);
    release(layer->version);
    free(layer);
}

const ObjectKind layer_kind = {"layer", destroy_layer};

Layer *layer_make(Scope *scope, const LayerType *type, void *data) {
    Layer *layer = object_new(&layer_kind, sizeof *layer);
    if (!layer) {
        if (type->destroy)
            type->destroy(data);
        scope_check(scope, out_of_memory());
        return NULL;
    }
    layer->type = type;
    layer->data = data;
    layer->training = true;
    layer->version = version_new(scope);
    layer->parameters = dict_new();
    layer->buffers = dict_new();
    scope_check_memory(scope, layer->parameters && layer->buffers);
    scope_own(scope, layer);
    return scope->error ? NULL : layer;
}

static bool contains(const Layer *layer, const Layer *wanted) {
    for (int i = 0; i < layer->children.count; i++)
        if (contains(layer->children.items[i].layer, wanted))
            return true;
    return layer == wanted;
}

bk_error *layer_add(Layer *container, const char *name, Layer *child) {
    char position[16];
    snprintf(position, sizeof position, "%d", container->children.count);
    name = name ? name : position;
    if (!container->type->is_container)
        return fail(BK_ERROR_ARGUMENT, "only \"sequential\", \"residual\" and \"concat\" layers take children");
    if (!*name || strchr(name, '.'))
        return fail(BK_ERROR_ARGUMENT, "a child's name must not be empty or hold a dot, as \"%s\" does", name);
    for (int i = 0; i < container->children.count; i++)
        if (strcmp(container->children.items[i].name, name) == 0)
            return fail(BK_ERROR_ARGUMENT, "the container already has a child named \"%s\"", name);
    if (contains(child, container))
        return fail(BK_ERROR_ARGUMENT, "a layer cannot contain itself");
    char *copy = strdup(name);
    if (!copy || !ARRAY_PUSH(&container->children, (Child){copy, child})) {
        free(copy);
        return out_of_memory();
    }
    retain(child);
    version_advance(container->version);
    return NULL;
}

void layer_forward(Scope *scope, Layer *layer, Tensors inputs, Tensor **outputs, int output_count) {
    for (int i = 0; i < output_count; i++)
        outputs[i] = failed_tensor();
    capture_depends_on(scope, layer->version);
    if (!scope->error)
        layer->type->forward(scope, layer, inputs, outputs, output_count);
}

void layer_set_training(Layer *layer, bool training) {
    if (atomic_exchange(&layer->training, training) != training)
        version_flip(layer->version);
    for (int i = 0; i < layer->children.count; i++)
        layer_set_training(layer->children.items[i].layer, training);
    if (atomic_exchange(&layer->automatic, false))
        version_advance(layer->version);
}

void layer_set_automatic(Layer *layer) {
    if (!atomic_exchange(&layer->automatic, true))
        version_advance(layer->version);
    for (int i = 0; i < layer->children.count; i++)
        layer_set_automatic(layer->children.items[i].layer);
}

bool layer_trains(const Scope *scope, const Layer *layer) {
    if (scope->context->evaluates)
        return false;
    return layer->automatic ? scope->context->modes[BK_MODE_GRAD] != 0 : layer->training;
}

bk_error *layer_set_tensor(Layer *layer, const char *name, Tensor *tensor) {
    if (!layer->type->rebind)
        return fail(BK_ERROR_UNSUPPORTED, "a container or an ONNX model cannot be given other tensors");
    Dict *holder = dict_get(layer->parameters, name) ? layer->parameters : layer->buffers;
    if (!dict_get(holder, name))
        return fail(BK_ERROR_ARGUMENT, "the layer has no tensor named \"%s\"", name);
    bk_error *error = dict_set(holder, name, tensor);
    if (error)
        return error;
    layer->type->rebind(layer, name, tensor);
    version_advance(layer->version);
    return NULL;
}

typedef struct {
    Scope *scope;
    int which;
    Dict *state;
    Table seen;
    Text prefix;
} Collector;

static bool is_first_sight(Collector *collector, const Tensor *tensor) {
    return table_find(&collector->seen, tensor) < 0 &&
           scope_check_memory(collector->scope, table_put(&collector->seen, tensor, 0));
}

static void collect_own(Collector *collector, const Dict *own) {
    for (int i = 0; i < own->tensors.count && !collector->scope->error; i++) {
        const DictEntry *entry = &own->tensors.items[i];
        if (!(collector->which & BK_UNIQUE) || is_first_sight(collector, entry->tensor))
            dict_put(collector->scope, collector->state, entry->tensor, "%.*s%s", (int)collector->prefix.length,
                     text_chars(&collector->prefix), entry->name);
    }
}

static void collect(Collector *collector, const Layer *layer) {
    if (collector->which & BK_PARAMETERS)
        collect_own(collector, layer->parameters);
    if (collector->which & BK_BUFFERS)
        collect_own(collector, layer->buffers);
    const size_t length = collector->prefix.length;
    for (int i = 0; i < layer->children.count; i++) {
        text_add(&collector->prefix, "%s.", layer->children.items[i].name);
        collect(collector, layer->children.items[i].layer);
        collector->prefix.length = length;
    }
}

Dict *layer_state(Scope *scope, const Layer *layer, int which) {
    Collector collector = {scope, which, scope_own(scope, dict_new())};
    collect(&collector, layer);
    scope_check_memory(scope, !collector.prefix.failed);
    text_free(&collector.prefix);
    table_free(&collector.seen);
    return collector.state;
}

static Tensor *converted(Scope *scope, Tensor *tensor, Device *device, DType dtype) {
    if (dtype && dtype_is_float(tensor->dtype))
        tensor = cast(scope, tensor, dtype);
    return device ? to_device(scope, tensor, device) : tensor;
}

void layer_to(Scope *scope, Layer *layer, Device *device, DType dtype) {
    const Dict *state = layer_state(scope, layer, BK_PARAMETERS | BK_BUFFERS | BK_UNIQUE);
    if (scope->error)
        return;
    // Every copy is made before any tensor changes, so a failure leaves the layer whole.
    struct {
        Tensor *values, *grad;
    } *copies = scope_allocate(scope, (size_t)state->tensors.count, sizeof *copies);
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    for (int i = 0; i < state->tensors.count && !scope->error; i++) {
        Tensor *tensor = state->tensors.items[i].tensor, *grad = tensor_grad(scope, tensor);
        copies[i].values = converted(scope, tensor, device, dtype);
        copies[i].grad = grad ? converted(scope, grad, device, dtype) : NULL;
    }
    for (int i = 0; i < state->tensors.count && !scope->error; i++) {
        Tensor *tensor = state->tensors.items[i].tensor;
        if (copies[i].values == tensor)
            continue;
        tensor_set_data(scope, tensor, copies[i].values);
        tensor_set_grad(scope, tensor, copies[i].grad);
    }
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}
