#include "core/io/nested/value.h"

static int64_t part_count_of(const Nested *value) {
    return value->kind == BK_VALUE_DICT ? 2 * value->count : is_sequence(value) ? value->count : 0;
}

static void destroy_value(void *object) {
    Nested *value = object;
    for (int64_t i = 0; i < part_count_of(value); i++)
        release(value->items[i]);
    if (value->kind == BK_VALUE_TENSOR)
        release(value->tensor);
    free(value);
}

const ObjectKind value_kind = {"value", destroy_value};

Nested *nested_none(void) {
    static Nested none = {{&value_kind, IMMORTAL}, BK_VALUE_NONE, .size = 1};
    return &none;
}

// With `bytes` of room after it. Null if the scope fails.
static Nested *value_new(Scope *scope, int32_t kind, size_t bytes) {
    Nested *value = scope->error ? NULL : scope_own(scope, object_new(&value_kind, sizeof *value + bytes));
    if (value) {
        value->kind = kind;
        value->size = 1;
    }
    return value;
}

Nested *nested_integer(Scope *scope, int32_t kind, int64_t integer) {
    Nested *value = value_new(scope, kind, 0);
    if (!value)
        return nested_none();
    value->integer = integer;
    return value;
}

Nested *nested_real(Scope *scope, double real) {
    Nested *value = value_new(scope, BK_VALUE_FLOAT, 0);
    if (!value)
        return nested_none();
    value->real = real;
    return value;
}

Nested *nested_string(Scope *scope, const char *chars, size_t count) {
    Nested *value = value_new(scope, BK_VALUE_STRING, count + 1);
    if (!value)
        return nested_none();
    value->chars = memcpy(value + 1, chars, count);
    value->count = (int64_t)count;
    return value;
}

Nested *nested_text(Scope *scope, Text *text) {
    scope_check_memory(scope, !text->failed);
    Nested *value = nested_string(scope, text_chars(text), text->length);
    text_free(text);
    return value;
}

Nested *nested_tensor(Scope *scope, Tensor *tensor) {
    Nested *value = value_new(scope, BK_VALUE_TENSOR, 0);
    if (!value)
        return nested_none();
    value->tensor = retain(tensor);
    return value;
}

Nested *nested_container(Scope *scope, int32_t kind, Nested *const *parts, int64_t part_count) {
    Nested *value = value_new(scope, kind, (size_t)part_count * sizeof(Nested *));
    if (!value)
        return nested_none();
    value->items = (Nested **)(value + 1);
    value->count = kind == BK_VALUE_DICT ? part_count / 2 : part_count;
    for (int64_t i = 0; i < part_count; i++) {
        value->items[i] = retain(parts[i]);
        value->depth = MAX(value->depth, parts[i]->depth + 1);
        value->size += parts[i]->size;
    }
    // Parts may be shared, so a few containers could stand for more values than any walk would finish.
    return REQUIRE(scope, value->size <= MAX_NESTED_VALUES, BK_ERROR_UNSUPPORTED,
                   "it has more than the limit of %d values", MAX_NESTED_VALUES)
               ? value
               : nested_none();
}

Nested *nested_collect(Scope *scope, int32_t kind, NestedList *parts) {
    Nested *value = nested_container(scope, kind, parts->items, parts->count);
    free(parts->items);
    return value;
}

Nested *nested_from_dict(Scope *scope, const Dict *dict) {
    NestedList parts = {0};
    for (int i = 0; i < dict->tensors.count + dict->strings.count; i++) {
        const bool is_tensor = i < dict->tensors.count;
        const DictEntry *entry = is_tensor ? &dict->tensors.items[i] : &dict->strings.items[i - dict->tensors.count];
        nested_append(scope, &parts, nested_string(scope, entry->name, strlen(entry->name)));
        nested_append(scope, &parts,
                      is_tensor ? nested_tensor(scope, entry->tensor)
                                : nested_string(scope, entry->string, strlen(entry->string)));
    }
    return nested_collect(scope, BK_VALUE_DICT, &parts);
}

bool is_string(const Nested *value, const char *chars) {
    return value->kind == BK_VALUE_STRING && (size_t)value->count == strlen(chars) && strcmp(value->chars, chars) == 0;
}

// The last of equal keys counts, as it does in Python.
Nested *nested_find(const Nested *dict, const char *key) {
    for (int64_t i = dict->count - 1; i >= 0; i--)
        if (is_string(key_at(dict, i), key))
            return item_at(dict, i);
    return NULL;
}

const char *kind_name(int32_t kind) {
    static const char *const names[] = {"none",     "a bool", "an integer", "a float",     "a string",
                                        "a tensor", "a list", "a tuple",    "a dictionary"};
    return names[kind];
}
