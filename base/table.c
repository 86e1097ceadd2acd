#include "base/table.h"

#include <stdlib.h>

#include "base/hash.h"

static struct TableEntry *entry_for(const Table *table, const void *key) {
    size_t at = mix_bits((uintptr_t)key) & (table->capacity - 1);
    while (table->entries[at].key && table->entries[at].key != key)
        at = (at + 1) & (table->capacity - 1);
    return &table->entries[at];
}

int table_find(const Table *table, const void *key) {
    const struct TableEntry *entry = table->count ? entry_for(table, key) : NULL;
    return entry && entry->key ? entry->number : -1;
}

bool table_put(Table *table, const void *key, int number) {
    if (2 * table->count >= table->capacity) {
        const size_t capacity = table->capacity ? 4 * table->capacity : 64;
        const Table grown = {calloc(capacity, sizeof *table->entries), table->count, capacity};
        if (!grown.entries)
            return false;
        for (size_t i = 0; i < table->capacity; i++)
            if (table->entries[i].key)
                *entry_for(&grown, table->entries[i].key) = table->entries[i];
        free(table->entries);
        *table = grown;
    }
    struct TableEntry *entry = entry_for(table, key);
    table->count += !entry->key;
    *entry = (struct TableEntry){key, number};
    return true;
}

void table_free(Table *table) {
    free(table->entries);
    *table = (Table){0};
}
