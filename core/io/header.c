#include "core/io/header.h"

#include "core/io/json.h"
#include "core/io/nested/nested.h"

#define METADATA "__metadata__"
// Briki's own metadata, which dictionaries do not show.
#define FORMAT_KEY "briki.format"
#define FORMAT_VERSION "1"
#define TIE_PREFIX "briki.tie."

static bool is_tie(const char *key) { return strncmp(key, TIE_PREFIX, strlen(TIE_PREFIX)) == 0; }

static void format_string(Text *json, const char *prefix, const char *key, const char *value) {
    Text whole = {0};
    text_add(&whole, "%s%s", prefix, key);
    json->failed |= whole.failed;
    text_add(json, ",");
    text_add_json(json, text_chars(&whole));
    text_add(json, ":");
    text_add_json(json, value);
    text_free(&whole);
}

void header_format(Scope *scope, const Header *header, Text *json) {
    text_add(json, "{\"" METADATA "\":{\"" FORMAT_KEY "\":\"" FORMAT_VERSION "\"");
    for (int i = 0; i < header->metadata->strings.count; i++) {
        const DictEntry *entry = &header->metadata->strings.items[i];
        if (REQUIRE(scope, strcmp(entry->name, FORMAT_KEY) != 0 && !is_tie(entry->name), BK_ERROR_ARGUMENT,
                    "the name \"%s\" is reserved", entry->name))
            format_string(json, "", entry->name, entry->string);
    }
    for (int i = 0; i < header->count; i++)
        if (header->entries[i].tied_to)
            format_string(json, TIE_PREFIX, header->entries[i].name, header->entries[i].tied_to);
    text_add(json, "}");
    for (const Entry *entry = header->entries; entry < header->entries + header->count; entry++) {
        if (!REQUIRE(scope, strcmp(entry->name, METADATA) != 0, BK_ERROR_ARGUMENT, "the name \"%s\" is reserved",
                     METADATA))
            return;
        text_add(json, ",");
        text_add_json(json, entry->name);
        text_add(json, ":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":[%" PRId64 ", %" PRId64 "]}",
                 entry->type->names[SAFETENSORS_DTYPE], SHAPE_TEXT(&entry->spec), entry->begin, entry->end);
    }
    text_add(json, "}%*s", (int)(7 - json->length % 8), "");
    if (scope_check_memory(scope, !json->failed) &&
        REQUIRE(scope, json->length <= MAX_JSON_BYTES, BK_ERROR_ARGUMENT,
                "the names and strings take %zu bytes, which is over the limit of %d", json->length, MAX_JSON_BYTES))
        scope_check(scope, json_check("the header", json->chars, json->length, BK_ERROR_ARGUMENT));
}

// -1 unless it is a whole number, in any notation, that JSON's other readers hold exactly.
static int64_t read_size(const Nested *number) {
    const double value = number->kind == BK_VALUE_INT     ? (double)number->integer
                         : number->kind == BK_VALUE_FLOAT ? number->real
                                                          : -1;
    return value >= 0 && value < 0x1p53 && value == (double)(int64_t)value ? (int64_t)value : -1;
}

// How many there are, or -1 unless it is a list of sizes. Only the first `capacity` are kept.
static int read_sizes(const Nested *list, int64_t *sizes, int capacity) {
    if (list->kind != BK_VALUE_LIST)
        return -1;
    for (int i = 0; i < list->count; i++) {
        const int64_t size = read_size(item_at(list, i));
        if (size < 0)
            return -1;
        if (i < capacity)
            sizes[i] = size;
    }
    return (int)list->count;
}

static const char *describe(Scope *scope, const char *type, const Nested *shape) {
    Text text = {0};
    text_add(&text, "{\"dtype\": ");
    text_add_json(&text, type);
    text_add(&text, ", \"shape\": [");
    for (int i = 0; i < shape->count; i++)
        text_add(&text, "%s%" PRId64, i ? ", " : "", read_size(item_at(shape, i)));
    text_add(&text, "]}");
    char *kept = scope_check_memory(scope, !text.failed) ? scope_allocate(scope, text.length + 1, 1) : NULL;
    if (kept)
        memcpy(kept, text.chars, text.length);
    text_free(&text);
    return kept;
}

static bk_error *read_entry(Scope *scope, const Nested *item, Entry *entry) {
    Spec *spec = &entry->spec;
    int64_t offsets[2];
    const Nested *dtype = json_member(item, "dtype"), *shape = json_member(item, "shape");
    const char *type = dtype->kind == BK_VALUE_STRING ? dtype->chars : NULL;
    spec->rank = read_sizes(shape, spec->shape, MAX_RANK);
    if (!type || spec->rank < 0 || read_sizes(json_member(item, "data_offsets"), offsets, 2) != 2 ||
        offsets[1] < offsets[0])
        return fail(BK_ERROR_FORMAT, "it lacks a valid dtype, shape or data_offsets");
    entry->begin = offsets[0];
    entry->end = offsets[1];
    const ElementType *known = element_type_named(SAFETENSORS_DTYPE, type);
    entry->type = spec->rank <= MAX_RANK ? known : NULL;
    if (!entry->type || !entry->type->dtype || entry->type->widen)
        entry->description = describe(scope, known ? known->names[PYTORCH_DTYPE] : type, shape);
    if (!entry->type)
        return NULL;
    spec->dtype = entry->type->dtype;
    int64_t room = spec->dtype ? dtype_size(spec->dtype) : entry->type->size;
    for (int axis = 0; axis < spec->rank; axis++)
        if (__builtin_mul_overflow(room, MAX(spec->shape[axis], 1), &room) || room > INT64_MAX / 2)
            return fail(BK_ERROR_FORMAT, "the size of its shape %s overflows 64 bits", SHAPE_TEXT(spec));
    const int64_t bytes = shape_product(spec->shape, spec->rank) * entry->type->size;
    if (entry->end - entry->begin != bytes)
        return fail(BK_ERROR_FORMAT, "its shape %s of %s takes %" PRId64 " bytes, but its data_offsets are %s",
                    SHAPE_TEXT(spec), type, bytes, LIST_TEXT(offsets, 2));
    return NULL;
}

static bk_error *read_metadata(const Nested *object, Dict *strings, Dict *ties) {
    if (object->kind == BK_VALUE_NONE)
        return NULL;
    if (object->kind != BK_VALUE_DICT)
        return fail(BK_ERROR_FORMAT, "the header's " METADATA " is not a JSON object");
    for (int i = 0; i < object->count; i++) {
        const char *name = key_at(object, i)->chars;
        const Nested *item = item_at(object, i);
        if (item->kind != BK_VALUE_STRING)
            return fail(BK_ERROR_FORMAT, "the metadata \"%.200s\" is not a string", name);
        if (is_tie(name))
            TRY(dict_set_string(ties, name + strlen(TIE_PREFIX), item->chars));
        else if (strcmp(name, FORMAT_KEY) != 0)
            TRY(dict_set_string(strings, name, item->chars));
        else if (strcmp(item->chars, FORMAT_VERSION) != 0)
            return fail(BK_ERROR_UNSUPPORTED,
                        "it is a checkpoint of format %.20s, and Briki " BK_VERSION " reads format " FORMAT_VERSION
                        ". Install a newer release",
                        item->chars);
    }
    return NULL;
}

static Header read_document(Scope *scope, const Nested *root) {
    Dict *strings = scope_own(scope, dict_new()), *ties = scope_own(scope, dict_new());
    Dict *names = scope_own(scope, dict_new());
    Header header = {scope_allocate(scope, (size_t)root->count + 1, sizeof(Entry)), 0, strings};
    if (!scope->error)
        scope_check(scope, read_metadata(json_member(root, METADATA), strings, ties));
    for (int i = 0; i < root->count; i++) {
        const char *name = key_at(root, i)->chars;
        if (!REQUIRE(scope, !dict_get_string(names, name), BK_ERROR_FORMAT, "the header has \"%.200s\" twice", name) ||
            !scope_check(scope, dict_set_string(names, name, "")))
            break;
        if (strcmp(name, METADATA) == 0)
            continue;
        Entry *entry = &header.entries[header.count++];
        entry->name = name;
        entry->tied_to = dict_get_string(ties, entry->name);
        scope_check(scope,
                    error_prefix(read_entry(scope, item_at(root, i), entry), "the tensor \"%.200s\"", entry->name));
    }
    return header;
}

static int compare_places(const void *a, const void *b) {
    const Entry *first = *(const Entry *const *)a, *second = *(const Entry *const *)b;
    if (first->begin != second->begin)
        return first->begin < second->begin ? -1 : 1;
    return (first->end > second->end) - (first->end < second->end);
}

const Entry **entries_in_file_order(Scope *scope, const Header *header) {
    const Entry **order = scope_allocate(scope, (size_t)header->count + 1, sizeof(Entry *));
    if (scope->error)
        return NULL;
    for (int i = 0; i < header->count; i++)
        order[i] = &header->entries[i];
    qsort(order, (size_t)header->count, sizeof(Entry *), compare_places);
    return order;
}

static void check_tiling(Scope *scope, const Header *header, int64_t data_bytes) {
    const Entry **order = entries_in_file_order(scope, header);
    int64_t end = 0;
    for (int i = 0; i < header->count && !scope->error; i++) {
        if (order[i]->begin != end)
            refuse(scope, BK_ERROR_FORMAT, "the data_offsets of \"%.200s\" %s", order[i]->name,
                   order[i]->begin < end ? "overlap another tensor's" : "leave a gap before it");
        end = order[i]->end;
    }
    if (end > data_bytes)
        refuse(scope, BK_ERROR_FORMAT, "the file is truncated: its last %" PRId64 " bytes are missing",
               end - data_bytes);
    if (end < data_bytes)
        refuse(scope, BK_ERROR_FORMAT, "the file has %" PRId64 " stray bytes after its last tensor", data_bytes - end);
}

Header header_parse(Scope *scope, const char *json, size_t length, int64_t data_bytes) {
    Header header = {0};
    const Nested *root = json_parse(scope, "the header", json, length);
    if (!scope->error)
        header = read_document(scope, root);
    check_tiling(scope, &header, data_bytes);
    return header;
}
