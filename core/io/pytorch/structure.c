// A saved value as JSON, in the kinds that python/briki/_structure.py lists.
#include <math.h>
#include <stdio.h>

#include "core/io/json.h"
#include "core/io/pytorch/modules.h"
#include "core/io/pytorch/output.h"

// An object's parts may nest less deeply than the limit, which leaves room for saving them again under a path.
enum { OBJECT_DEPTH = 10 };

typedef struct {
    TorchOutput *output;
    PickleHeap *heap;
    Text json;
    size_t charged; // how much of `json` the heap has been told of
    // Objects are written one after another and referred to by number, since they often hold each other.
    PickledList objects;
    bool is_in_object;
} StructureWriter;

static const char *const kind_names[] = {
    [PICKLED_BIG_INTEGER] = "hex_integer",
    [PICKLED_PYTHON2_STRING] = "hex_string",
    [PICKLED_BYTES] = "hex_bytes",
    [PICKLED_TUPLE] = "tuple",
    [PICKLED_SET] = "set",
    [PICKLED_FROZENSET] = "frozenset",
    [PICKLED_DICT] = "dict",
    [PICKLED_ORDERED_DICT] = "ordered_dict",
    [PICKLED_COUNTER] = "counter",
    [PICKLED_NAMESPACE] = "dict",
};

static void write_value(StructureWriter *writer, Pickled *value, int depth);

static void put(StructureWriter *writer, const char *text) { text_add_bytes(&writer->json, text, strlen(text)); }

static void write_string(StructureWriter *writer, PickledText text) {
    text_add_json_bytes(&writer->json, text.chars, (size_t)text.length);
}

static void write_hex(StructureWriter *writer, const Pickled *value) {
    static const char digits[] = "0123456789abcdef";
    text_add(&writer->json, "{\"%s\":\"", kind_names[value->kind]);
    for (int64_t at = 0; at < value->text.length; at++) {
        const unsigned char byte = (unsigned char)value->text.chars[at];
        text_add_bytes(&writer->json, (char[]){digits[byte >> 4], digits[byte & 15]}, 2);
    }
    put(writer, "\"}");
}

static void write_items(StructureWriter *writer, PickledList list, bool are_pairs, int depth) {
    put(writer, are_pairs && list.count ? "[[" : "[");
    for (int i = 0; i < list.count && !writer->heap->scope->error; i++) {
        if (i)
            put(writer, are_pairs && i % 2 == 0 ? "],[" : ",");
        write_value(writer, list.items[i], depth + 1);
    }
    put(writer, are_pairs && list.count ? "]]" : "]");
}

static void write_container(StructureWriter *writer, Pickled *value, int depth) {
    Pickled *versions =
        value->kind == PICKLED_ORDERED_DICT ? pickled_field(writer->heap, value->state, "_metadata") : NULL;
    Pickled *second = value->kind == PICKLED_OBJECT_ARRAY ? value->state
                      : versions && is_mapping(versions)  ? versions
                                                          : NULL;
    const char *kind = kind_names[value->kind];
    value->is_open = true;
    if (second)
        put(writer, value->kind == PICKLED_OBJECT_ARRAY ? "{\"object_array\":[" : "{\"state_dict\":[");
    if (value->kind == PICKLED_NAMESPACE)
        put(writer, "{\"namespace\":");
    if (kind)
        text_add(&writer->json, "{\"%s\":", kind);
    write_items(writer, value->items, is_mapping(value), depth);
    put(writer, value->kind == PICKLED_NAMESPACE ? "}}" : kind ? "}" : "");
    if (second) {
        put(writer, ",");
        write_value(writer, second, depth + 1);
        put(writer, "]}");
    }
    value->is_open = false;
}

static void name_tensor(StructureWriter *writer, Pickled *value, bool as_bytes) {
    char name[16], key[sizeof LOCATION_PREFIX + sizeof name], location[64];
    value->number = writer->output->tensors.count + 1;
    snprintf(name, sizeof name, "%d", value->number);
    snprintf(key, sizeof key, LOCATION_PREFIX "%s", name);
    snprintf(location, sizeof location, "%.63s", value->tensor->storage->location);
    output_tensor(writer->output, name, value->tensor, as_bytes);
    scope_check(writer->heap->scope, dict_set_string(writer->output->dict, key, location));
}

static void write_tensor(StructureWriter *writer, Pickled *value) {
    const SavedTensor *saved = value->tensor;
    const bool is_numpy = saved->role == ROLE_ARRAY || saved->role == ROLE_SCALAR;
    if (!value->number)
        name_tensor(writer, value, is_numpy);
    Text *json = &writer->json;
    if (is_numpy) {
        text_add(json, "{\"%s\":[\"%d\",\"%s\",", saved->role == ROLE_ARRAY ? "array" : "scalar", value->number,
                 saved->type->names[NUMPY_DTYPE]);
        text_add_shape(json, saved);
        put(writer, "]}");
    } else if (saved->role == ROLE_PARAMETER) {
        text_add(json, "{\"parameter\":[\"%d\",%s]}", value->number, saved->requires_grad ? "true" : "false");
    } else {
        text_add(json, "{\"%s\":\"%d\"}", saved->requires_grad ? "variable" : "tensor", value->number);
    }
}

static bool charge(StructureWriter *writer) {
    const size_t added = writer->json.length - writer->charged;
    writer->charged = writer->json.length;
    return scope_check_memory(writer->heap->scope, !writer->json.failed) &&
           heap_spend_bytes(writer->heap, (int64_t)added) && heap_spend_steps(writer->heap, 1);
}

static void write_value(StructureWriter *writer, Pickled *value, int depth) {
    if (!charge(writer) || !can_enter(writer->heap, value, depth, writer->is_in_object)) {
        put(writer, "{\"left_out\":null}");
        return;
    }
    switch (value->kind) {
    case PICKLED_NONE:
        put(writer, "null");
        break;
    case PICKLED_BOOL:
        put(writer, value->integer ? "true" : "false");
        break;
    case PICKLED_INTEGER:
        text_add(&writer->json, "%" PRId64, value->integer);
        break;
    case PICKLED_FLOAT:
        put(writer, isfinite(value->real) ? "" : "{\"float\":\"");
        text_add_real(&writer->json, value->real, false);
        put(writer, isfinite(value->real) ? "" : "\"}");
        break;
    case PICKLED_TEXT:
        write_string(writer, value->text);
        break;
    case PICKLED_BIG_INTEGER:
    case PICKLED_PYTHON2_STRING:
    case PICKLED_BYTES:
        write_hex(writer, value);
        break;
    case PICKLED_TENSOR:
        write_tensor(writer, value);
        break;
    case PICKLED_NAME:
    case PICKLED_OBJECT:
        if (!value->number) {
            pickled_append(writer->heap, &writer->objects, &value, 1);
            value->number = writer->objects.count;
        }
        text_add(&writer->json, "{\"object\":%d}", value->number - 1);
        break;
    default:
        write_container(writer, value, depth);
    }
}

// [form, class, arguments, state, contents]
static void write_object(StructureWriter *writer, Pickled *value) {
    const PickledObject name = {value->text, &writer->heap->none};
    const PickledObject *object = value->kind == PICKLED_NAME ? &name : value->object;
    PickledList pairs;
    const bool is_module = module_state_dict(writer->heap, value, &pairs);
    if (!is_module)
        pairs = object->pairs;
    const char *form = is_module ? "module" : pairs.count ? "dict" : object->items.count ? "list" : "object";
    text_add(&writer->json, "[\"%s\",", form);
    write_string(writer, object->class_name);
    put(writer, ",");
    write_value(writer, object->arguments, OBJECT_DEPTH);
    put(writer, ",");
    write_value(writer, value->state ? value->state : &writer->heap->none, OBJECT_DEPTH);
    put(writer, ",");
    const bool has_pairs = is_module || pairs.count;
    write_items(writer, has_pairs ? pairs : object->items, has_pairs, OBJECT_DEPTH);
    put(writer, "]");
}

void output_structure(TorchOutput *output, Pickled *value) {
    Scope *scope = output->heap->scope;
    StructureWriter writer = {output, output->heap};
    put(&writer, "{\"with_objects\":[");
    write_value(&writer, value, 0);
    put(&writer, ",[");
    writer.is_in_object = true;
    for (int i = 0; i < writer.objects.count && !scope->error; i++) {
        put(&writer, i ? "," : "");
        write_object(&writer, writer.objects.items[i]);
    }
    put(&writer, "]]}");
    if (charge(&writer))
        scope_check(scope, dict_set_string(output->dict, STRUCTURE_KEY, writer.json.chars));
    text_free(&writer.json);
}
