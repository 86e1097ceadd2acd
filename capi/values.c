// Nested values.
#include "capi/check.h"
#include "core/io/load.h"
#include "core/io/nested/nested.h"
#include "core/io/safetensors.h"

// Closes the scope.
static bk_error *hand_over_value(Scope *scope, Nested *made, bk_value **value) {
    if (!scope->error)
        *value = retain(made);
    return scope_close(scope);
}

static bk_error *check_kind(const Nested *value, bool fits, int32_t wanted, const char *function) {
    return fits ? NULL
                : fail(BK_ERROR_TYPE, "%s: the value is %s, not %s", function, kind_name(value->kind),
                       kind_name(wanted));
}
#define EXPECT_KIND(value, wanted, or_else)                                                                            \
    TRY(check_kind(value, (value)->kind == (wanted) || (or_else), wanted, __func__))

// ---- Making ----

bk_error *bk_value_from_int(int32_t kind, int64_t number, bk_value **value) {
    EXPECT_POINTER(value);
    if (kind != BK_VALUE_NONE && kind != BK_VALUE_BOOL && kind != BK_VALUE_INT)
        return fail(BK_ERROR_ARGUMENT, "%s: kind is %d, but must be that of none, a bool or an integer", __func__,
                    kind);
    Scope scope;
    scope_open(&scope, NULL);
    return hand_over_value(&scope, nested_integer(&scope, kind, kind == BK_VALUE_INT ? number : number != 0), value);
}

bk_error *bk_value_from_float(double number, bk_value **value) {
    EXPECT_POINTER(value);
    Scope scope;
    scope_open(&scope, NULL);
    return hand_over_value(&scope, nested_real(&scope, number), value);
}

bk_error *bk_value_from_string(const char *chars, int64_t bytes, bk_value **value) {
    EXPECT_POINTER(chars);
    EXPECT_POINTER(value);
    if (bytes < -1)
        return fail(BK_ERROR_ARGUMENT, "%s: bytes is %" PRId64 ", but must be a length or -1", __func__, bytes);
    Scope scope;
    scope_open(&scope, NULL);
    return hand_over_value(&scope, nested_string(&scope, chars, bytes < 0 ? strlen(chars) : (size_t)bytes), value);
}

bk_error *bk_value_from_tensor(bk_tensor *tensor, bk_value **value) {
    EXPECT_TENSOR(tensor);
    EXPECT_REAL(&tensor, 1);
    EXPECT_POINTER(value);
    Scope scope;
    scope_open(&scope, NULL);
    return hand_over_value(&scope, nested_tensor(&scope, tensor), value);
}

bk_error *bk_value_from_parts(int32_t kind, bk_value *const *parts, int64_t part_count, bk_value **value) {
    EXPECT_POINTER(value);
    if (part_count)
        EXPECT_POINTER(parts);
    for (int64_t i = 0; i < part_count; i++) {
        EXPECT(parts[i], value_kind);
        if (parts[i]->depth >= MAX_VALUE_NESTING)
            return fail(BK_ERROR_ARGUMENT, "%s: it nests deeper than the limit of %d", __func__, MAX_VALUE_NESTING);
    }
    if (kind != BK_VALUE_LIST && kind != BK_VALUE_TUPLE && kind != BK_VALUE_DICT)
        return fail(BK_ERROR_ARGUMENT, "%s: kind is %d, but must be that of a container", __func__, kind);
    if (part_count < 0 || (kind == BK_VALUE_DICT && part_count % 2))
        return fail(BK_ERROR_ARGUMENT, "%s: %s cannot have %" PRId64 " parts", __func__, kind_name(kind), part_count);
    Scope scope;
    scope_open(&scope, NULL);
    return hand_over_value(&scope, nested_container(&scope, kind, parts, part_count), value);
}

bk_error *bk_value_from_dict(const bk_dict *dict, bk_value **value) {
    EXPECT(dict, dict_kind);
    EXPECT_POINTER(value);
    Scope scope;
    scope_open(&scope, NULL);
    return hand_over_value(&scope, nested_from_dict(&scope, dict), value);
}

// ---- Reading ----

bk_error *bk_value_describe(const bk_value *value, int32_t *kind, int64_t *count) {
    EXPECT(value, value_kind);
    if (kind)
        *kind = value->kind;
    if (count)
        *count = value->count;
    return NULL;
}

bk_error *bk_value_int(const bk_value *value, int64_t *number) {
    EXPECT(value, value_kind);
    EXPECT_POINTER(number);
    EXPECT_KIND(value, BK_VALUE_INT, value->kind == BK_VALUE_BOOL);
    *number = value->integer;
    return NULL;
}

bk_error *bk_value_float(const bk_value *value, double *number) {
    EXPECT(value, value_kind);
    EXPECT_POINTER(number);
    EXPECT_KIND(value, BK_VALUE_FLOAT, value->kind == BK_VALUE_INT);
    *number = value->kind == BK_VALUE_INT ? (double)value->integer : value->real;
    return NULL;
}

bk_error *bk_value_string(const bk_value *value, const char **chars) {
    EXPECT(value, value_kind);
    EXPECT_POINTER(chars);
    EXPECT_KIND(value, BK_VALUE_STRING, false);
    *chars = value->chars;
    return NULL;
}

bk_error *bk_value_tensor(const bk_value *value, bk_tensor **tensor) {
    EXPECT(value, value_kind);
    EXPECT_POINTER(tensor);
    EXPECT_KIND(value, BK_VALUE_TENSOR, false);
    *tensor = retain(value->tensor);
    return NULL;
}

bk_error *bk_value_at(const bk_value *value, int64_t index, bk_value **key, bk_value **item) {
    EXPECT(value, value_kind);
    EXPECT_POINTER(item);
    if (!is_sequence(value) && value->kind != BK_VALUE_DICT)
        return fail(BK_ERROR_TYPE, "%s: the value is %s, which has no items", __func__, kind_name(value->kind));
    if (index < 0 || index >= value->count)
        return fail(BK_ERROR_INDEX, "%s: there is no item %" PRId64 " among %" PRId64, __func__, index, value->count);
    if (key)
        *key = value->kind == BK_VALUE_DICT ? retain(key_at(value, index)) : NULL;
    *item = retain(item_at(value, index));
    return NULL;
}

bk_error *bk_value_get(const bk_value *value, const char *key, bk_value **item) {
    EXPECT(value, value_kind);
    EXPECT_POINTER(key);
    EXPECT_POINTER(item);
    EXPECT_KIND(value, BK_VALUE_DICT, false);
    *item = retain(nested_find(value, key));
    return NULL;
}

bk_error *bk_value_flatten(bk_context *context, const bk_value *value, bk_dict **dict) {
    EXPECT(context, context_kind);
    EXPECT(value, value_kind);
    EXPECT_POINTER(dict);
    Scope scope;
    scope_open(&scope, context);
    Dict *made = nested_flatten(&scope, value);
    if (!scope.error)
        *dict = retain(made);
    return error_prefix(scope_close(&scope), "%s", __func__);
}

// ---- Files ----

bk_error *bk_value_save(bk_context *context, const bk_value *value, const char *path) {
    EXPECT(context, context_kind);
    EXPECT(value, value_kind);
    EXPECT_POINTER(path);
    Scope scope;
    scope_open(&scope, context);
    const Dict *checkpoint = nested_pack(&scope, value);
    scope.error = error_prefix(scope.error, "cannot save %s", path);
    safetensors_save(&scope, checkpoint, path);
    return scope_close(&scope);
}

bk_error *bk_value_load(bk_context *context, bk_device *device, const char *path, bk_value **value) {
    EXPECT(context, context_kind);
    EXPECT(device, device_kind);
    EXPECT_POINTER(path);
    EXPECT_POINTER(value);
    Scope scope;
    scope_open(&scope, context);
    const Dict *checkpoint =
        checkpoint_load(&scope, path, &(LoadOptions){device, .structured = true, .keeps_opaque = true});
    if (!checkpoint)
        return scope_close(&scope);
    return error_prefix(hand_over_value(&scope, nested_unpack(&scope, checkpoint, device), value), "cannot load %s",
                        path);
}
