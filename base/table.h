// A hash table from addresses to numbers.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    struct TableEntry {
        const void *key;
        int number;
    } * entries;
    size_t count, capacity;
} Table;

int table_find(const Table *table, const void *key);       // -1 if it is absent
bool table_put(Table *table, const void *key, int number); // false when out of memory
void table_free(Table *table);
