// From a nested value to tensors that are named by their paths.
#include <math.h>

#include "core/io/json.h"
#include "core/io/load.h"
#include "core/io/nested/nested.h"
#include "core/launch/host.h"

typedef struct {
    Scope *scope;
    Dict *dict;
    Text path, json;
    int depth;
    size_t name_bytes;
} Packer;

// Makes the path that of an item. Gives what leave() takes.
static size_t enter(Packer *packer, const Nested *container, int64_t position) {
    Text *path = &packer->path;
    const size_t length = path->length;
    const Nested *key = container->kind == BK_VALUE_DICT ? key_at(container, position) : NULL;
    text_add_bytes(path, ".", packer->depth++ > 0);
    if (key && key->kind == BK_VALUE_STRING)
        text_add_utf8(path, key->chars, (size_t)key->count);
    else
        text_add(path, "%" PRId64, key && key->kind == BK_VALUE_INT ? key->integer : position);
    packer->name_bytes += path->length - length;
    scope_check_memory(packer->scope, !path->failed);
    return length;
}

static void leave(Packer *packer, size_t length) {
    packer->depth--;
    if (packer->path.chars)
        packer->path.chars[packer->path.length = length] = '\0';
}

static bool is_within_limits(Packer *packer) {
    return REQUIRE(packer->scope, packer->name_bytes + packer->json.length <= MAX_JSON_BYTES, BK_ERROR_ARGUMENT,
                   "its names and strings take more than the limit of %d bytes", MAX_JSON_BYTES);
}

// Sets the tensor under its path, or a name like it if "a.b" and "a": {"b"} have the same. Gives that name.
static const char *put_tensor(Packer *packer, Tensor *tensor) {
    const DictTable *tensors = &packer->dict->tensors;
    Text name = {0};
    text_add(&name, "%s", packer->path.length ? packer->path.chars : "tensor");
    while (!name.failed && (dict_get(packer->dict, name.chars) || strcmp(name.chars, "__metadata__") == 0))
        text_add(&name, "#%d", tensors->count);
    packer->name_bytes += name.length;
    if (scope_check_memory(packer->scope, !name.failed))
        scope_check(packer->scope, dict_set(packer->dict, name.chars, tensor));
    text_free(&name);
    return packer->scope->error ? "" : tensors->items[tensors->count - 1].name;
}

// ---- With a structure ----

// Python must be able to hash it.
static bool is_key(const Nested *value) {
    bool fits = value->kind != BK_VALUE_TENSOR && value->kind != BK_VALUE_LIST && value->kind != BK_VALUE_DICT;
    for (int64_t i = 0; value->kind == BK_VALUE_TUPLE && i < value->count; i++)
        fits &= is_key(item_at(value, i));
    return fits;
}

static void write_value(Packer *packer, const Nested *value);

static void write_container(Packer *packer, const Nested *value) {
    const bool is_dict = value->kind == BK_VALUE_DICT, is_list = value->kind == BK_VALUE_LIST;
    text_add(&packer->json, is_list ? "[" : is_dict ? "{\"dict\":[" : "{\"tuple\":[");
    for (int64_t i = 0; i < value->count && is_within_limits(packer); i++) {
        text_add(&packer->json, "%s%s", i ? "," : "", is_dict ? "[" : "");
        if (is_dict && REQUIRE(packer->scope, is_key(key_at(value, i)), BK_ERROR_TYPE,
                               "a key cannot be or hold a tensor, a list or a dictionary")) {
            write_value(packer, key_at(value, i));
            text_add(&packer->json, ",");
        }
        const size_t length = enter(packer, value, i);
        write_value(packer, item_at(value, i));
        leave(packer, length);
        text_add(&packer->json, "%s", is_dict ? "]" : "");
    }
    text_add(&packer->json, is_list ? "]" : "]}");
}

static void write_real(Text *json, double real) {
    const size_t start = json->length;
    if (!isfinite(real)) {
        text_add(json, "{\"float\":\"%s\"}", isnan(real) ? "nan" : real > 0 ? "inf" : "-inf");
        return;
    }
    text_add_real(json, real, true);
    if (!json->failed && !strpbrk(json->chars + start, ".e"))
        text_add(json, ".0"); // or it would come back as an integer
}

static void write_value(Packer *packer, const Nested *value) {
    Text *json = &packer->json;
    switch (value->kind) {
    case BK_VALUE_NONE:
        text_add(json, "null");
        break;
    case BK_VALUE_BOOL:
        text_add(json, value->integer ? "true" : "false");
        break;
    case BK_VALUE_INT:
        text_add(json, "%" PRId64, value->integer);
        break;
    case BK_VALUE_FLOAT:
        write_real(json, value->real);
        break;
    case BK_VALUE_STRING:
        text_add_json_bytes(json, value->chars, (size_t)value->count);
        break;
    case BK_VALUE_TENSOR:
        text_add(json, "{\"tensor\":");
        text_add_json(json, put_tensor(packer, value->tensor));
        text_add(json, "}");
        break;
    default:
        write_container(packer, value);
    }
}

// Whether it is a dictionary of tensors that got their keys for names.
static bool names_say_it_all(const Nested *value, const Dict *dict) {
    bool do_so = value->kind == BK_VALUE_DICT && value->count == dict->tensors.count;
    for (int i = 0; do_so && i < value->count; i++)
        do_so = item_at(value, i)->kind == BK_VALUE_TENSOR && is_string(key_at(value, i), dict->tensors.items[i].name);
    return do_so;
}

Dict *nested_pack(Scope *scope, const Nested *value) {
    Packer packer = {scope, scope_own(scope, dict_new())};
    if (!scope->error)
        write_value(&packer, value);
    if (scope_check_memory(scope, !packer.json.failed) && !names_say_it_all(value, packer.dict))
        scope_check(scope, dict_set_string(packer.dict, STRUCTURE_KEY, packer.json.chars));
    text_free(&packer.path);
    text_free(&packer.json);
    return packer.dict;
}

// ---- Without one ----

// The type of a tensor that holds these values, or 0 unless all are numbers.
static DType common_type(Nested *const *values, int64_t count) {
    DType dtype = BK_BOOL;
    for (int64_t i = 0; i < count; i++) {
        const int32_t kind = values[i]->kind;
        if (kind != BK_VALUE_BOOL && kind != BK_VALUE_INT && kind != BK_VALUE_FLOAT)
            return 0;
        dtype = kind == BK_VALUE_FLOAT || dtype == BK_F64 ? BK_F64 : kind == BK_VALUE_INT ? BK_I64 : dtype;
    }
    return count ? dtype : 0;
}

static void put_numbers(Packer *packer, Nested *const *values, Spec spec) {
    const int64_t count = shape_product(spec.shape, spec.rank);
    void *data = scope_allocate(packer->scope, (size_t)count, sizeof(int64_t));
    for (int64_t i = 0; data && i < count; i++) {
        if (spec.dtype == BK_F64)
            ((double *)data)[i] = values[i]->kind == BK_VALUE_FLOAT ? values[i]->real : (double)values[i]->integer;
        else if (spec.dtype == BK_I64)
            ((int64_t *)data)[i] = values[i]->integer;
        else
            ((bool *)data)[i] = values[i]->integer;
    }
    if (scope_check(packer->scope, device_open("cpu", &spec.device)))
        put_tensor(packer, tensor_from_host(packer->scope, &spec, data));
}

static void flatten_value(Packer *packer, Nested *value) {
    Nested *const *numbers = is_sequence(value) ? value->items : &value;
    const int64_t count = is_sequence(value) ? value->count : 1;
    const DType dtype = common_type(numbers, count);
    if (dtype) {
        put_numbers(packer, numbers, (Spec){dtype, is_sequence(value), {count}});
    } else if (value->kind == BK_VALUE_TENSOR) {
        put_tensor(packer, value->tensor);
    } else if (value->kind == BK_VALUE_STRING) {
        packer->name_bytes += packer->path.length + (size_t)value->count;
        scope_check(packer->scope,
                    dict_set_string(packer->dict, packer->depth ? text_chars(&packer->path) : "value", value->chars));
    } else {
        for (int64_t i = 0; i < value->count && is_within_limits(packer); i++) {
            const size_t length = enter(packer, value, i);
            flatten_value(packer, item_at(value, i));
            leave(packer, length);
        }
    }
}

Dict *nested_flatten(Scope *scope, const Nested *value) {
    Packer packer = {scope, scope_own(scope, dict_new())};
    if (!scope->error)
        flatten_value(&packer, (Nested *)value);
    text_free(&packer.path);
    return packer.dict;
}
