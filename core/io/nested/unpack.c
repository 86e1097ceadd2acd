// From a checkpoint's tensors and structure to a nested value. Python's kinds of value become the nearest plain ones.
#include "base/platform.h"
#include "core/io/elements.h"
#include "core/io/json.h"
#include "core/io/load.h"
#include "core/io/nested/nested.h"
#include "core/launch/host.h"

// The parts of a row in the table of objects.
enum { ROW_FORM, ROW_CLASS, ROW_ARGUMENTS, ROW_STATE, ROW_CONTENTS, ROW_LENGTH };

typedef struct {
    Scope *scope;
    const Dict *checkpoint;
    Device *device;
    Dict *used;         // what each tensor that the structure names has become
    const Nested *rows; // the table of objects
    Nested **objects;   // for each row: what a further reference to it gives, or null
    int open_objects;
} Unpacker;

static Nested *unpack(Unpacker *unpacker, const Nested *node, int depth);

static bool is_kind(Unpacker *unpacker, const Nested *node, int32_t kind) {
    return REQUIRE(unpacker->scope, node->kind == kind, BK_ERROR_FORMAT, "it has %s in the place of %s",
                   kind_name(node->kind), kind_name(kind));
}

static bool is_record(Unpacker *unpacker, const Nested *node, int length) {
    return is_kind(unpacker, node, BK_VALUE_LIST) &&
           REQUIRE(unpacker->scope, node->count == length, BK_ERROR_FORMAT,
                   "it has a list of %" PRId64 " in the place of one of %d", node->count, length);
}

// ---- Tensors ----

// Or its description, if it is opaque.
static Nested *stored_value(Unpacker *unpacker, const char *name, Tensor *tensor) {
    Text key = {0};
    text_add(&key, OPAQUE_PREFIX "%s", name);
    const char *description =
        scope_check_memory(unpacker->scope, !key.failed) ? dict_get_string(unpacker->checkpoint, key.chars) : NULL;
    text_free(&key);
    return description ? nested_string(unpacker->scope, description, strlen(description))
                       : nested_tensor(unpacker->scope, tensor);
}

// A NumPy array may be stored as its bytes, with `array` as [name, type, shape]. It stays so if no tensor can hold it.
static Tensor *array_from_bytes(Unpacker *unpacker, Tensor *bytes, const Nested *array) {
    Scope *scope = unpacker->scope;
    const Nested *code = item_at(array, 1), *shape = item_at(array, 2);
    if (!is_kind(unpacker, code, BK_VALUE_STRING) || !is_kind(unpacker, shape, BK_VALUE_LIST))
        return bytes;
    const ElementType *type = element_type_named(NUMPY_DTYPE, code->chars + strspn(code->chars, "<|"));
    if (!type || !type->dtype || shape->count > MAX_RANK || bytes->dtype != BK_U8 || bytes->rank != 1)
        return bytes;
    Spec spec = {type->dtype, (int32_t)shape->count, .device = unpacker->device};
    for (int axis = 0; axis < spec.rank && is_kind(unpacker, item_at(shape, axis), BK_VALUE_INT); axis++)
        spec.shape[axis] = item_at(shape, axis)->integer;
    bool fits = true;
    int64_t length = type->size;
    for (int axis = 0; axis < spec.rank; axis++)
        fits &= spec.shape[axis] >= 0 && !__builtin_mul_overflow(length, spec.shape[axis], &length);
    if (!REQUIRE(scope, fits && length == bytes->shape[0], BK_ERROR_FORMAT,
                 "an array of shape %s has %" PRId64 " bytes", SHAPE_TEXT(&spec), bytes->shape[0]))
        return bytes;
    void *values = bytes->device == &meta_device ? NULL : scope_allocate(scope, (size_t)length, 1);
    if (values)
        tensor_read(scope, bytes, values);
    Tensor *tensor = scope->error ? NULL : tensor_from_elements(scope, type, spec, values);
    return tensor ? tensor : bytes;
}

static Nested *unpack_tensor(Unpacker *unpacker, const Nested *name, const Nested *array) {
    if (!is_kind(unpacker, name, BK_VALUE_STRING))
        return nested_none();
    Tensor *tensor = dict_get(unpacker->used, name->chars);
    if (!tensor) {
        tensor = dict_get(unpacker->checkpoint, name->chars);
        if (!REQUIRE(unpacker->scope, tensor, BK_ERROR_FORMAT, "the tensor \"%.200s\" is missing", name->chars))
            return nested_none();
        tensor = array ? array_from_bytes(unpacker, tensor, array) : tensor;
        dict_put(unpacker->scope, unpacker->used, tensor, "%s", name->chars);
    }
    return stored_value(unpacker, name->chars, tensor);
}

// ---- Bytes ----

// Decodes base 64 if `bits` is 6, and hexadecimal if it is 4.
static Nested *decode(Unpacker *unpacker, const Nested *text, int bits) {
    const char *digits =
        bits == 4 ? "0123456789abcdef" : "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    Text bytes = {0};
    unsigned held = 0;
    int held_bits = 0;
    for (const char *at = text->chars; *at && *at != '=' && !unpacker->scope->error; at++) {
        const char *digit = strchr(digits, *at);
        REQUIRE(unpacker->scope, digit, BK_ERROR_FORMAT, "it has bytes with a bad digit");
        held = held << bits | (digit ? (unsigned)(digit - digits) : 0);
        if ((held_bits += bits) >= 8)
            text_add_bytes(&bytes, &(unsigned char){(unsigned char)(held >> (held_bits -= 8))}, 1);
    }
    return nested_text(unpacker->scope, &bytes);
}

static Nested *bytes_as_tensor(Unpacker *unpacker, const Nested *bytes) {
    Scope *scope = unpacker->scope;
    const Spec spec = {BK_U8, 1, {bytes->count}, unpacker->device};
    return scope->error ? nested_none() : nested_tensor(scope, tensor_from_host(scope, &spec, bytes->chars));
}

static Nested *bytes_as_string(Unpacker *unpacker, const Nested *bytes) {
    Text text = {0};
    text_add_utf8(&text, bytes->chars, (size_t)bytes->count);
    return nested_text(unpacker->scope, &text);
}

// From two's complement, lowest byte first, to a string such as "-0x1f".
static Nested *bytes_as_integer(Unpacker *unpacker, const Nested *bytes) {
    const unsigned char *digits = (const unsigned char *)bytes->chars;
    const bool is_negative = bytes->count && digits[bytes->count - 1] >= 0x80;
    int64_t lowest = 0; // negating leaves the zeros below this byte, and inverts the bytes above it
    while (lowest < bytes->count && !digits[lowest])
        lowest++;
    Text text = {0};
    text_add(&text, is_negative ? "-0x0" : "0x0");
    for (int64_t i = bytes->count - 1; i >= 0; i--)
        text_add(&text, "%02x", (is_negative ? ~digits[i] + (i <= lowest) : digits[i]) & 0xff);
    return nested_text(unpacker->scope, &text);
}

// ---- Containers ----

static Nested *unpack_items(Unpacker *unpacker, int32_t kind, const Nested *list, int depth) {
    NestedList parts = {0};
    for (int64_t i = 0; is_kind(unpacker, list, BK_VALUE_LIST) && i < list->count; i++) {
        const Nested *item = item_at(list, i);
        if (kind == BK_VALUE_DICT && is_record(unpacker, item, 2)) {
            nested_append(unpacker->scope, &parts, unpack(unpacker, item_at(item, 0), depth + 1));
            item = item_at(item, 1);
        }
        nested_append(unpacker->scope, &parts, unpack(unpacker, item, depth + 1));
    }
    return nested_collect(unpacker->scope, kind, &parts);
}

static Nested *describe_object(Unpacker *unpacker, const Nested *row, int depth) {
    static const char *const keys[] = {[ROW_CLASS] = "class", [ROW_ARGUMENTS] = "args", [ROW_STATE] = "state"};
    NestedList parts = {0};
    for (int i = ROW_CLASS; i <= ROW_STATE; i++) {
        nested_append(unpacker->scope, &parts, nested_string(unpacker->scope, keys[i], strlen(keys[i])));
        nested_append(unpacker->scope, &parts, unpack(unpacker, item_at(row, i), depth + 1));
    }
    return nested_collect(unpacker->scope, BK_VALUE_DICT, &parts);
}

// Objects often hold each other. So one that is no container shows its parts only once, and is otherwise its class's
// name. So is any object inside itself.
static Nested *unpack_object(Unpacker *unpacker, const Nested *number, int depth) {
    if (!is_kind(unpacker, number, BK_VALUE_INT) ||
        !REQUIRE(unpacker->scope, number->integer >= 0 && number->integer < unpacker->rows->count, BK_ERROR_FORMAT,
                 "it lacks object %" PRId64, number->integer))
        return nested_none();
    const Nested *row = item_at(unpacker->rows, number->integer);
    if (!is_record(unpacker, row, ROW_LENGTH) || !is_kind(unpacker, item_at(row, ROW_CLASS), BK_VALUE_STRING))
        return nested_none();
    Nested **known = &unpacker->objects[number->integer], *value;
    if (*known)
        return depth + (*known)->depth <= MAX_VALUE_NESTING ? *known : item_at(row, ROW_CLASS);
    *known = item_at(row, ROW_CLASS);
    unpacker->open_objects++;
    const Nested *form = item_at(row, ROW_FORM), *contents = item_at(row, ROW_CONTENTS);
    if (depth == MAX_VALUE_NESTING)
        value = *known;
    else if (is_string(form, "object"))
        value = describe_object(unpacker, row, depth);
    else
        value = *known =
            unpack_items(unpacker, is_string(form, "list") ? BK_VALUE_LIST : BK_VALUE_DICT, contents, depth);
    unpacker->open_objects--;
    return value;
}

// ---- Kinds ----

static bool is_any(const Nested *kind, const char *const *names) {
    while (*names && !is_string(kind, *names))
        names++;
    return *names;
}
#define IS_ANY(kind, ...) is_any(kind, (const char *const[]){__VA_ARGS__, NULL})

// Null if the kind is not one whose body is a string.
static Nested *unpack_text(Unpacker *unpacker, const Nested *kind, Nested *body) {
    if (IS_ANY(kind, "tensor", "variable"))
        return unpack_tensor(unpacker, body, NULL);
    if (IS_ANY(kind, "dtype", "device", "path"))
        return body;
    if (is_string(kind, "float")) {
        char *end;
        const double real = parse_double(body->chars, &end);
        REQUIRE(unpacker->scope, body->count && !*end, BK_ERROR_FORMAT, "\"%.40s\" is not a float", body->chars);
        return nested_real(unpacker->scope, real);
    }
    if (IS_ANY(kind, "bytes", "hex_bytes"))
        return bytes_as_tensor(unpacker, decode(unpacker, body, is_string(kind, "bytes") ? 6 : 4));
    if (is_string(kind, "hex_string"))
        return bytes_as_string(unpacker, decode(unpacker, body, 4));
    return is_string(kind, "hex_integer") ? bytes_as_integer(unpacker, decode(unpacker, body, 4)) : NULL;
}

// Null if the kind is not one whose body is a list.
static Nested *unpack_list(Unpacker *unpacker, const Nested *kind, const Nested *body, int depth) {
    if (IS_ANY(kind, "dict", "ordered_dict", "counter"))
        return unpack_items(unpacker, BK_VALUE_DICT, body, depth);
    if (IS_ANY(kind, "tuple", "size", "frozenset"))
        return unpack_items(unpacker, BK_VALUE_TUPLE, body, depth);
    if (is_string(kind, "set"))
        return unpack_items(unpacker, BK_VALUE_LIST, body, depth);
    if (IS_ANY(kind, "array", "scalar"))
        return is_record(unpacker, body, 3) ? unpack_tensor(unpacker, item_at(body, 0), body) : nested_none();
    if (is_string(kind, "parameter"))
        return is_record(unpacker, body, 2) ? unpack_tensor(unpacker, item_at(body, 0), NULL) : nested_none();
    return NULL;
}

// What a namespace holds, a state_dict without its modules' versions, or an array of objects without its shape.
static const Nested *unwrapped(Unpacker *unpacker, const Nested *node) {
    while (node->kind == BK_VALUE_DICT && node->count == 1) {
        if (is_string(key_at(node, 0), "namespace"))
            node = item_at(node, 0);
        else if (IS_ANY(key_at(node, 0), "state_dict", "object_array") && is_record(unpacker, item_at(node, 0), 2))
            node = item_at(item_at(node, 0), 0);
        else
            break;
    }
    return node;
}

static Nested *unpack(Unpacker *unpacker, const Nested *node, int depth) {
    Scope *scope = unpacker->scope;
    node = unwrapped(unpacker, node);
    if (!REQUIRE(scope, depth <= MAX_VALUE_NESTING, BK_ERROR_FORMAT, "it nests deeper than the limit of %d",
                 MAX_VALUE_NESTING))
        return nested_none();
    if (node->kind != BK_VALUE_LIST && node->kind != BK_VALUE_DICT)
        return (Nested *)node;
    if (depth == MAX_VALUE_NESTING && unpacker->open_objects) // a chain of objects is cut, since it is no damage
        return nested_none();
    if (node->kind == BK_VALUE_LIST)
        return unpack_items(unpacker, BK_VALUE_LIST, node, depth);
    if (!REQUIRE(scope, node->count == 1, BK_ERROR_FORMAT, "it has a value with %" PRId64 " kinds", node->count))
        return nested_none();
    const Nested *kind = key_at(node, 0);
    Nested *body = item_at(node, 0);
    Nested *value = is_string(kind, "left_out")     ? nested_none()
                    : is_string(kind, "object")     ? unpack_object(unpacker, body, depth)
                    : body->kind == BK_VALUE_STRING ? unpack_text(unpacker, kind, body)
                    : body->kind == BK_VALUE_LIST   ? unpack_list(unpacker, kind, body, depth)
                                                    : NULL;
    REQUIRE(scope, value, BK_ERROR_FORMAT, "it has a value of the unknown kind \"%.40s\", perhaps from a newer release",
            kind->chars);
    return value ? value : nested_none();
}

static void mark_named(Unpacker *unpacker, const Nested *node) {
    const Nested *body = node->kind == BK_VALUE_DICT && node->count == 1 ? item_at(node, 0) : NULL;
    if (body && IS_ANY(key_at(node, 0), "tensor", "variable", "parameter", "array", "scalar")) {
        const Nested *name = body->kind == BK_VALUE_LIST && body->count ? item_at(body, 0) : body;
        if (name->kind == BK_VALUE_STRING)
            scope_check(unpacker->scope, dict_set_string(unpacker->used, name->chars, ""));
    } else if (body || node->kind == BK_VALUE_LIST) {
        for (int64_t i = 0; i < node->count; i++)
            mark_named(unpacker, item_at(node, i));
    }
}

// Tensors that the structure does not name go under their own names. A flat dictionary leaves all of them out.
static Nested *add_unnamed_tensors(Unpacker *unpacker, const Nested *dict) {
    Scope *scope = unpacker->scope;
    NestedList parts = {0};
    for (int64_t i = 0; i < 2 * dict->count; i++) {
        nested_append(scope, &parts, dict->items[i]);
        if (i % 2 == 0 && dict->items[i]->kind == BK_VALUE_STRING) // the structure's own key wins
            scope_check(scope, dict_set_string(unpacker->used, dict->items[i]->chars, ""));
    }
    for (int i = 0; i < unpacker->checkpoint->tensors.count; i++) {
        const DictEntry *entry = &unpacker->checkpoint->tensors.items[i];
        if (dict_get_string(unpacker->used, entry->name))
            continue;
        nested_append(scope, &parts, nested_string(scope, entry->name, strlen(entry->name)));
        nested_append(scope, &parts, stored_value(unpacker, entry->name, entry->tensor));
    }
    return nested_collect(scope, BK_VALUE_DICT, &parts);
}

Nested *nested_unpack(Scope *scope, const Dict *checkpoint, Device *device) {
    if (scope->error)
        return nested_none();
    const char *json = dict_get_string(checkpoint, STRUCTURE_KEY);
    Unpacker unpacker = {scope, checkpoint, device, scope_own(scope, dict_new()), nested_none()};
    const Nested *whole = nested_parse_json(scope, json ? json : "{\"dict\": []}"), *root = whole;
    const Nested *pair = whole->kind == BK_VALUE_DICT ? nested_find(whole, "with_objects") : NULL;
    if (pair && is_record(&unpacker, pair, 2) && is_kind(&unpacker, item_at(pair, 1), BK_VALUE_LIST)) {
        root = item_at(pair, 0);
        unpacker.rows = item_at(pair, 1);
        unpacker.objects = scope_allocate(scope, (size_t)unpacker.rows->count, sizeof(Nested *));
    }
    Nested *value = unpack(&unpacker, root, 0);
    if (!scope->error && value->kind == BK_VALUE_DICT) {
        mark_named(&unpacker, whole); // also in the parts that are left out, such as a module's attributes
        value = add_unnamed_tensors(&unpacker, value);
    }
    if (scope->error && scope->error->code == BK_ERROR_FORMAT)
        scope->error = error_prefix(scope->error, "the checkpoint's structure is damaged");
    return value;
}
