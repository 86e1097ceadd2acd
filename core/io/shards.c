#include "core/io/shards.h"

#include "core/io/json.h"
#include "core/io/nested/nested.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

const char *shards_read_index(Scope *scope, const InputFile *file, const char *start) {
    const size_t mark = strncmp(start, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0;
    size_t at = mark;
    while (at < FILE_START_BYTES - 1 && start[at] && strchr(" \t\r\n", start[at]))
        at++;
    if (start[at] != '{' || file->size > MAX_JSON_BYTES)
        return NULL;
    char *text = scope_allocate(scope, (size_t)file->size + 1, 1);
    if (!text || !scope_check(scope, file_read(file, 0, text, (size_t)file->size)))
        return NULL;
    return strstr(text, "\"weight_map\"") ? text + mark : NULL;
}

// The shard of each tensor, as strings.
static Dict *read_weight_map(Scope *scope, const char *index) {
    Dict *homes = scope_own(scope, dict_new());
    const Nested *map = json_member(json_parse(scope, "the index", index, strlen(index)), "weight_map");
    REQUIRE(scope, map->kind == BK_VALUE_DICT, BK_ERROR_FORMAT, "the index's weight_map is not a JSON object");
    for (int i = 0; !scope->error && i < map->count; i++) {
        const char *name = key_at(map, i)->chars;
        const Nested *shard = item_at(map, i);
        if (REQUIRE(scope, shard->kind == BK_VALUE_STRING && !strchr(shard->chars, '/'), BK_ERROR_FORMAT,
                    "the shard of \"%.200s\" is not the name of a file beside the index", name) &&
            REQUIRE(scope, !dict_get_string(homes, name), BK_ERROR_FORMAT, "the index has \"%.200s\" twice", name))
            scope_check(scope, dict_set_string(homes, name, shard->chars));
    }
    return homes;
}

// Where two shards have one name, the index decides.
static bool belongs(const Dict *homes, const char *name, const char *shard_name) {
    const size_t prefix = strlen(OPAQUE_PREFIX);
    const char *home = dict_get_string(homes, strncmp(name, OPAQUE_PREFIX, prefix) == 0 ? name + prefix : name);
    return !home || strcmp(home, shard_name) == 0;
}

static void take_shard(Scope *scope, const Dict *homes, const char *shard_name, const Dict *shard, Dict *all) {
    for (int i = 0; i < shard->tensors.count && !scope->error; i++) {
        const DictEntry *entry = &shard->tensors.items[i];
        if (belongs(homes, entry->name, shard_name) &&
            REQUIRE(scope, !dict_get(all, entry->name), BK_ERROR_FORMAT,
                    "two shards have \"%.200s\", and the index does not say which is meant", entry->name))
            scope_check(scope, dict_set(all, entry->name, entry->tensor));
    }
    for (int i = 0; i < shard->strings.count && !scope->error; i++) {
        const DictEntry *entry = &shard->strings.items[i];
        if (strcmp(entry->name, STRUCTURE_KEY) != 0 && belongs(homes, entry->name, shard_name))
            scope_check(scope, dict_set_string(all, entry->name, entry->string));
    }
}

void shards_load(Scope *scope, const char *index, const char *path, const LoadOptions *options, ShardLoader *load,
                 Dict *dict) {
    const LoadOptions by_name = {options->device, .keeps_opaque = options->keeps_opaque};
    const Dict *homes = read_weight_map(scope, index);
    Dict *loaded = scope_own(scope, dict_new()), *all = scope_own(scope, dict_new());
    const char *slash = strrchr(path, '/');
    Text place = {0};
    for (int i = 0; !scope->error && i < homes->strings.count; i++) {
        const char *name = homes->strings.items[i].name, *shard_name = homes->strings.items[i].string;
        if (!dict_get_string(loaded, shard_name)) {
            place.length = 0;
            text_add(&place, "%.*s%s", slash ? (int)(slash + 1 - path) : 0, path, shard_name);
            if (!scope_check_memory(scope, !place.failed) ||
                !scope_check(scope, dict_set_string(loaded, shard_name, "")))
                break;
            Scope one; // so that the readers' temporaries do not pile up
            scope_nest(&one, scope);
            const Dict *shard = load(&one, text_chars(&place), &by_name);
            if (shard)
                take_shard(&one, homes, shard_name, shard, all);
            scope_check(scope, scope_close(&one));
        }
        if (dict_get(all, name))
            dict_put(scope, dict, dict_get(all, name), "%s", name); // first, for the index's order
        else if (!dict_get_string(all, name))
            refuse(scope, BK_ERROR_FORMAT, "the shard %.200s lacks \"%.200s\", which the index puts there", shard_name,
                   name);
    }
    text_free(&place);
    if (!scope->error)
        scope_check(scope, dict_merge(dict, "", all));
}
