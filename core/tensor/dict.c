#include "core/tensor/dict.h"

#include <stdio.h>

#include "base/hash.h"

// The slot that holds `name`, or the empty one where it belongs.
static int *find_slot(const DictTable *table, const char *name) {
    const size_t mask = table->slot_count - 1;
    size_t at = hash_bytes(name, strlen(name), 0) & mask;
    while (table->slots[at] && strcmp(table->items[table->slots[at] - 1].name, name) != 0)
        at = (at + 1) & mask;
    return &table->slots[at];
}

static DictEntry *find_entry(const DictTable *table, const char *name) {
    const int slot = table->count ? *find_slot(table, name) : 0;
    return slot ? &table->items[slot - 1] : NULL;
}

static bool make_room(DictTable *table, int count) {
    if (!ARRAY_RESERVE(table, count))
        return false;
    if (2 * (size_t)count <= table->slot_count)
        return true;
    size_t slot_count = 16;
    while (slot_count < 2 * (size_t)count)
        slot_count *= 4;
    int *slots = calloc(slot_count, sizeof *slots);
    if (!slots)
        return false;
    free(table->slots);
    table->slots = slots;
    table->slot_count = slot_count;
    for (int i = 0; i < table->count; i++)
        *find_slot(table, table->items[i].name) = i + 1;
    return true;
}

// A new entry has a null value. Null when out of memory.
static DictEntry *find_or_add(DictTable *table, const char *name) {
    DictEntry *entry = find_entry(table, name);
    if (entry || !make_room(table, table->count + 1))
        return entry;
    char *copy = strdup(name);
    if (!copy)
        return NULL;
    entry = &table->items[table->count];
    *entry = (DictEntry){.name = copy};
    int *slot = find_slot(table, name);
    *slot = ++table->count;
    return entry;
}

static void free_table(DictTable *table, void (*free_value)(void *)) {
    for (int i = 0; i < table->count; i++) {
        free(table->items[i].name);
        free_value(table->items[i].value);
    }
    free(table->items);
    free(table->slots);
}

static void release_value(void *value) { release(value); }

static void destroy_dict(void *object) {
    Dict *dict = object;
    free_table(&dict->tensors, release_value);
    free_table(&dict->strings, free);
    free(dict);
}

const ObjectKind dict_kind = {"dictionary", destroy_dict};

Dict *dict_new(void) { return object_new(&dict_kind, sizeof(Dict)); }

bk_error *dict_set(Dict *dict, const char *name, Tensor *tensor) {
    DictEntry *entry = find_or_add(&dict->tensors, name);
    if (!entry)
        return out_of_memory();
    Tensor *old = entry->tensor;
    entry->tensor = retain(tensor);
    release(old);
    return NULL;
}

bk_error *dict_set_string(Dict *dict, const char *name, const char *value) {
    char *copy = strdup(value);
    DictEntry *entry = copy ? find_or_add(&dict->strings, name) : NULL;
    if (!entry) {
        free(copy);
        return out_of_memory();
    }
    free(entry->string);
    entry->string = copy;
    return NULL;
}

void dict_put(Scope *scope, Dict *dict, Tensor *tensor, const char *format, ...) {
    if (scope->error)
        return;
    char *name;
    va_list arguments;
    va_start(arguments, format);
    const bool formatted = vasprintf(&name, format, arguments) >= 0;
    va_end(arguments);
    scope_check(scope, formatted ? dict_set(dict, name, tensor) : out_of_memory());
    if (formatted)
        free(name);
}

Tensor *dict_get(const Dict *dict, const char *name) {
    const DictEntry *entry = find_entry(&dict->tensors, name);
    return entry ? entry->tensor : NULL;
}

const char *dict_get_string(const Dict *dict, const char *name) {
    const DictEntry *entry = find_entry(&dict->strings, name);
    return entry ? entry->string : NULL;
}

int dict_string_position(const Dict *dict, const char *name) {
    const DictEntry *entry = find_entry(&dict->strings, name);
    return entry ? (int)(entry - dict->strings.items) : -1;
}

// Sets the entries of `source` whose names start with `dropped`, with `added` in its place.
static bk_error *copy_entries(Dict *target, const Dict *source, const char *dropped, const char *added) {
    const size_t length = strlen(dropped);
    const int tensors = source->tensors.count;
    Text name = {0};
    bk_error *error = NULL;
    for (int i = 0; i < tensors + source->strings.count && !error; i++) {
        const DictEntry *entry = i < tensors ? &source->tensors.items[i] : &source->strings.items[i - tensors];
        if (strncmp(entry->name, dropped, length) != 0)
            continue;
        name.length = 0;
        text_add(&name, "%s%s", added, entry->name + length);
        if (name.failed)
            error = out_of_memory();
        else if (i < tensors)
            error = dict_set(target, text_chars(&name), entry->tensor);
        else
            error = dict_set_string(target, text_chars(&name), entry->string);
    }
    text_free(&name);
    return error;
}

// Makes room for the entries of `source`, so that move_entries cannot fail.
static bool reserve_for(DictTable *table, const DictTable *source) {
    return make_room(table, table->count + source->count);
}

// Leaves in `source` only what the entries have displaced, for it to free.
static void move_entries(DictTable *table, DictTable *source) {
    for (int i = 0; i < source->count; i++) {
        DictEntry *entry = &source->items[i];
        int *slot = find_slot(table, entry->name);
        if (!*slot) {
            table->items[table->count] = (DictEntry){.name = entry->name};
            entry->name = NULL;
            *slot = ++table->count;
        }
        void *displaced = table->items[*slot - 1].value;
        table->items[*slot - 1].value = entry->value;
        entry->value = displaced;
    }
}

bk_error *dict_merge(Dict *target, const char *prefix, const Dict *source) {
    Dict *renamed = dict_new();
    if (!renamed)
        return out_of_memory();
    bk_error *error = copy_entries(renamed, source, "", prefix);
    if (!error && reserve_for(&target->tensors, &renamed->tensors) &&
        reserve_for(&target->strings, &renamed->strings)) {
        move_entries(&target->tensors, &renamed->tensors);
        move_entries(&target->strings, &renamed->strings);
    } else if (!error) {
        error = out_of_memory();
    }
    release(renamed);
    return error;
}

bk_error *dict_select(const Dict *dict, const char *prefix, Dict **part) {
    Dict *selected = dict_new();
    bk_error *error = selected ? copy_entries(selected, dict, prefix, "") : out_of_memory();
    if (error)
        release(selected);
    else
        *part = selected;
    return error;
}
