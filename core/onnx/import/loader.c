// What the steps of loading share.
#include <stdio.h>

#include "core/onnx/import/model.h"

static bool memory_held(Loader *loader) { return scope_check(loader->scope, retain(loader->model->memory.error)); }

void *model_allocate(Loader *loader, size_t count, size_t item_bytes) {
    void *memory = scope_allocate(&loader->model->memory, count, item_bytes);
    return memory_held(loader) ? memory : NULL;
}

const char *model_string(Loader *loader, const char *text) {
    const size_t length = strlen(or_empty(text));
    char *copy = length ? model_allocate(loader, length + 1, 1) : NULL;
    return copy ? memcpy(copy, text, length + 1) : "";
}

Tensor *model_keep(Loader *loader, Tensor *tensor) {
    if (tensor)
        scope_own(&loader->model->memory, retain(tensor));
    return memory_held(loader) ? tensor : NULL;
}

void note_missing(Loader *loader, const char *format, ...) {
    char what[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    if (!loader->scope->error)
        scope_check(loader->scope, dict_set_string(loader->missing, what, ""));
}

DType load_type(Loader *loader, int64_t type) {
    const DType dtype = dtype_of_onnx(type);
    if (!dtype)
        note_missing(loader, "the element type %s", onnx_type_name(type));
    return dtype;
}

void load_port_type(Loader *loader, const Pb__Type *type, OnnxPort *port) {
    port->rank = -1;
    port->is_optional = type && type->maybe;
    type = port->is_optional ? type->maybe->element : type;
    port->is_sequence = type && type->sequence;
    type = port->is_sequence ? type->sequence->element : type;
    if (type && (type->map || type->sparse || type->sequence || type->maybe))
        note_missing(loader, "%s",
                     type->map      ? "maps"
                     : type->sparse ? "sparse tensors"
                                    : "nested sequences or optionals");
    if (!type || !type->tensor)
        return;
    port->dtype = type->tensor->type ? load_type(loader, type->tensor->type) : 0;
    const Pb__Shape *shape = type->tensor->shape;
    if (shape && shape->n_extents > MAX_RANK)
        note_missing(loader, "tensors of more than %d axes", MAX_RANK);
    else if (shape)
        port->rank = (int)shape->n_extents;
    for (int axis = 0; shape && axis < port->rank; axis++) {
        const Pb__Extent *extent = shape->extents[axis];
        port->shape[axis] = extent->has_size ? MAX(extent->size, -1) : -1;
        port->extent_names[axis] = extent->name ? model_string(loader, extent->name) : NULL;
    }
}

int find_number(const Dict *numbers, const char *name) {
    const char *digits = dict_get_string(numbers, or_empty(name));
    return digits ? (int)strtol(digits, NULL, 10) : ABSENT;
}

void set_number(Scope *scope, Dict *numbers, const char *name, int number) {
    char digits[16];
    snprintf(digits, sizeof digits, "%d", number);
    if (!scope->error)
        scope_check(scope, dict_set_string(numbers, or_empty(name), digits));
}

const char *node_label(const Pb__Node *node) {
    return *or_empty(node->name) || !node->n_outputs ? or_empty(node->name) : node->outputs[0];
}
