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
