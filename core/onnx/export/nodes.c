// The nodes and constants of the file that is being written.
#include <stdio.h>

#include "core/onnx/export/writer.h"

static void *allocate(Writer *writer, size_t count, size_t item_bytes) {
    return scope_allocate(writer->scope, count, item_bytes);
}

__attribute__((nonnull(2))) static char *format_text(Writer *writer, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    const size_t bytes = (size_t)vsnprintf(NULL, 0, format, again) + 1;
    va_end(again);
    char *text = allocate(writer, bytes, 1);
    if (text)
        vsnprintf(text, bytes, format, arguments);
    return text;
}

Name make_name(Writer *writer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *name = format_text(writer, format, arguments);
    va_end(arguments);
    return or_empty(name);
}

Name cannot(Writer *writer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *what = or_empty(format_text(writer, format, arguments));
    va_end(arguments);
    const char *place = writer->call->place;
    what = make_name(writer, "%s%s%s%s%s", writer->call->op->name, *what ? " " : "", what, *place ? " at " : "", place);
    if (!writer->scope->error)
        scope_check(writer->scope, dict_set_string(writer->missing, what, ""));
    return "";
}

static Name claim(Writer *writer, Name name) {
    if (!writer->scope->error)
        scope_check(writer->scope, dict_set_string(writer->taken, name, ""));
    return name;
}

Name unused_name(Writer *writer, const char *stem) {
    Name name;
    do
        name = make_name(writer, "%s_%d", stem, writer->serial++);
    while (*name &&
           (dict_get_string(writer->taken, name) || (writer->given_names && dict_get(writer->given_names, name))));
    return claim(writer, name);
}

// The name itself unless it is empty or in use.
static Name take_name(Writer *writer, Name name) {
    return *name && !dict_get_string(writer->taken, name) ? claim(writer, name) : unused_name(writer, name);
}

Name add_node(Writer *writer, const char *kind, const Name *inputs, int count) {
    return add_wide_node(writer, kind, inputs, count, 2);
}

Name add_wide_node(Writer *writer, const char *kind, const Name *inputs, int count, int most_outputs) {
    enum { MOST_ATTRIBUTES = 16 };
    while (count && !inputs[count - 1])
        count--;
    Pb__Node *node = allocate(writer, 1, sizeof *node);
    char **names = (char **)allocate(writer, (size_t)count + (size_t)most_outputs, sizeof *names);
    Pb__Attribute **attributes = (Pb__Attribute **)allocate(writer, MOST_ATTRIBUTES, sizeof *attributes);
    if (writer->scope->error || !scope_check_memory(writer->scope, ARRAY_PUSH(&writer->nodes, node)))
        return "";
    for (int i = 0; i < count; i++)
        names[i] = (char *)or_empty(inputs[i]);
    pb__node__init(node);
    node->kind = (char *)kind;
    node->n_inputs = (size_t)count;
    node->inputs = names;
    node->outputs = names + count;
    node->attributes = attributes;
    return node->name = (char *)add_output(writer);
}

Name add_output(Writer *writer) {
    if (writer->scope->error)
        return "";
    Pb__Node *node = writer->nodes.items[writer->nodes.count - 1];
    return node->outputs[node->n_outputs++] = (char *)unused_name(writer, node->kind);
}

void name_node(Writer *writer, Name name) {
    name = take_name(writer, name);
    if (!writer->scope->error)
        writer->nodes.items[writer->nodes.count - 1]->name = (char *)name;
}

Pb__Attribute *add_attribute(Writer *writer, const char *name, int32_t type) {
    Pb__Attribute *attribute = allocate(writer, 1, sizeof *attribute);
    if (!attribute)
        return NULL;
    Pb__Node *node = writer->nodes.items[writer->nodes.count - 1];
    pb__attribute__init(attribute);
    attribute->name = (char *)name;
    attribute->type = type;
    attribute->has_type = true;
    attribute->has_integer = type == PB_INT;
    attribute->has_real = type == PB_FLOAT;
    return node->attributes[node->n_attributes++] = attribute;
}

void set_int(Writer *writer, const char *name, int64_t value) {
    Pb__Attribute *attribute = add_attribute(writer, name, PB_INT);
    if (attribute)
        attribute->integer = value;
}

static int64_t *copy_ints(Writer *writer, const int64_t *values, int count) {
    int64_t *copy = allocate(writer, (size_t)count, sizeof *copy);
    for (int i = 0; copy && i < count; i++)
        copy[i] = values[i];
    return copy;
}

void set_ints(Writer *writer, const char *name, const int64_t *values, int count) {
    int64_t *copy = copy_ints(writer, values, count);
    Pb__Attribute *attribute = add_attribute(writer, name, PB_INTS);
    if (attribute) {
        attribute->integers = copy;
        attribute->n_integers = (size_t)count;
    }
}

void set_float(Writer *writer, const char *name, double value) {
    Pb__Attribute *attribute = add_attribute(writer, name, PB_FLOAT);
    if (attribute)
        attribute->real = (float)value;
}

void set_text(Writer *writer, const char *name, const char *value) {
    Pb__Attribute *attribute = add_attribute(writer, name, PB_STRING);
    if (attribute)
        attribute->text = (char *)value;
}

// With room for its values. Null if the scope fails.
static Pb__Tensor *add_initializer(Writer *writer, Name name, DType dtype, int rank, const int64_t *shape) {
    const size_t bytes = (size_t)(shape_product(shape, rank) * dtype_size(dtype));
    Pb__Tensor *tensor = allocate(writer, 1, sizeof *tensor);
    if (!tensor)
        return NULL;
    pb__tensor__init(tensor);
    tensor->name = (char *)(name ? take_name(writer, name) : unused_name(writer, "constant"));
    tensor->n_shape = (size_t)rank;
    tensor->shape = copy_ints(writer, shape, rank);
    tensor->has_type = tensor->has_raw = true;
    tensor->type = onnx_type_of(dtype);
    tensor->raw = (ProtobufCBinaryData){bytes, allocate(writer, bytes, 1)};
    return scope_check_memory(writer->scope, ARRAY_PUSH(&writer->initializers, tensor)) ? tensor : NULL;
}

Name add_tensor(Writer *writer, Name name, Tensor *tensor) {
    const Pb__Tensor *made = add_initializer(writer, name, tensor->dtype, tensor->rank, tensor->shape);
    if (!made)
        return "";
    Scope reading;
    scope_nest(&reading, writer->scope);
    tensor_read(&reading, tensor, made->raw.data);
    scope_check(writer->scope, scope_close(&reading));
    return made->name;
}

Name add_values(Writer *writer, DType dtype, int rank, const int64_t *shape, const void *values) {
    const Pb__Tensor *made = add_initializer(writer, NULL, dtype, rank, shape);
    if (made && made->raw.len)
        memcpy(made->raw.data, values, made->raw.len);
    return made ? made->name : "";
}

Name add_ints(Writer *writer, const int64_t *values, int count) {
    return add_values(writer, BK_I64, 1, &(int64_t){count}, values);
}

Name add_scalar(Writer *writer, DType dtype, double value) {
    const Pb__Tensor *made = add_initializer(writer, NULL, dtype, 0, NULL);
    if (made)
        store_float(made->raw.data, dtype, 0, value);
    return made ? made->name : "";
}

Name add_cast(Writer *writer, Name x, DType from, DType to) {
    if (from == to)
        return x;
    x = NODE(writer, "Cast", x);
    set_int(writer, "to", onnx_type_of(to));
    return x;
}

Name add_transpose(Writer *writer, Name x, int rank, int axis, int other) {
    int64_t order[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    if (axis == other)
        return x;
    order[axis] = other;
    order[other] = axis;
    x = NODE(writer, "Transpose", x);
    set_ints(writer, "perm", order, rank);
    return x;
}

Name add_reduction(Writer *writer, const char *kind, Name x, uint32_t axes, bool keeps_axes) {
    int64_t list[MAX_RANK];
    int count = 0;
    for (int axis = 0; axis < MAX_RANK; axis++)
        if (axes & AXIS(axis))
            list[count++] = axis;
    const bool as_input = writer->opset >= 18 || strcmp(kind, "ReduceSum") == 0;
    x = NODE(writer, kind, x, count && as_input ? add_ints(writer, list, count) : NULL);
    if (count && !as_input)
        set_ints(writer, "axes", list, count);
    set_int(writer, "keepdims", keeps_axes);
    return x;
}
