#include "core/tensor/dict.h"
#include "capi/check.h"
#include "core/layers/load_state.h"

bk_error *bk_dict_new(bk_dict **dict) {
    EXPECT_POINTER(dict);
    Dict *made = dict_new();
    if (!made)
        return out_of_memory();
    *dict = made;
    return NULL;
}

bk_error *bk_dict_set(bk_dict *dict, const char *name, bk_tensor *tensor) {
    EXPECT(dict, dict_kind);
    EXPECT_POINTER(name);
    EXPECT_TENSOR(tensor);
    if (tensor->is_complex)
        return fail(BK_ERROR_TYPE, "\"%s\" is complex, but files and ONNX ports hold real tensors. Use view_as_real",
                    name);
    return dict_set(dict, name, tensor);
}

bk_error *bk_dict_get(const bk_dict *dict, const char *name, bk_tensor **tensor) {
    EXPECT(dict, dict_kind);
    EXPECT_POINTER(name);
    EXPECT_POINTER(tensor);
    *tensor = retain(dict_get(dict, name));
    return NULL;
}

bk_error *bk_dict_count(const bk_dict *dict, int64_t *tensors, int64_t *strings) {
    EXPECT(dict, dict_kind);
    if (tensors)
        *tensors = dict->tensors.count;
    if (strings)
        *strings = dict->strings.count;
    return NULL;
}

static bk_error *check_index(const DictTable *table, int64_t index, const char *function) {
    if (index >= 0 && index < table->count)
        return NULL;
    return fail(BK_ERROR_INDEX, "%s: index %" PRId64 " is out of range for %d entries", function, index, table->count);
}

bk_error *bk_dict_at(const bk_dict *dict, int64_t index, const char **name, bk_tensor **tensor) {
    EXPECT(dict, dict_kind);
    TRY(check_index(&dict->tensors, index, __func__));
    if (name)
        *name = dict->tensors.items[index].name;
    if (tensor)
        *tensor = retain(dict->tensors.items[index].tensor);
    return NULL;
}

bk_error *bk_dict_set_string(bk_dict *dict, const char *name, const char *value) {
    EXPECT(dict, dict_kind);
    EXPECT_POINTER(name);
    EXPECT_POINTER(value);
    return dict_set_string(dict, name, value);
}

bk_error *bk_dict_get_string(const bk_dict *dict, const char *name, const char **value) {
    EXPECT(dict, dict_kind);
    EXPECT_POINTER(name);
    EXPECT_POINTER(value);
    *value = dict_get_string(dict, name);
    return NULL;
}

bk_error *bk_dict_string_at(const bk_dict *dict, int64_t index, const char **name, const char **value) {
    EXPECT(dict, dict_kind);
    TRY(check_index(&dict->strings, index, __func__));
    if (name)
        *name = dict->strings.items[index].name;
    if (value)
        *value = dict->strings.items[index].string;
    return NULL;
}

bk_error *bk_dict_assign(bk_context *context, bk_dict *target, const bk_dict *source, int32_t strict) {
    EXPECT(context, context_kind);
    EXPECT(target, dict_kind);
    EXPECT(source, dict_kind);
    Scope scope;
    scope_open(&scope, context);
    dict_assign(&scope, target, source, strict);
    return scope_close(&scope);
}

bk_error *bk_dict_merge(bk_dict *target, const char *prefix, const bk_dict *source) {
    EXPECT(target, dict_kind);
    EXPECT_POINTER(prefix);
    EXPECT(source, dict_kind);
    return dict_merge(target, prefix, source);
}

bk_error *bk_dict_select(const bk_dict *dict, const char *prefix, bk_dict **part) {
    EXPECT(dict, dict_kind);
    EXPECT_POINTER(prefix);
    EXPECT_POINTER(part);
    return dict_select(dict, prefix, part);
}
