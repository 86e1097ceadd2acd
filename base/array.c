#include "base/array.h"

#include <limits.h>
#include <string.h>

bool array_reserve(void *items_address, int *capacity, int wanted, size_t item_bytes) {
    if (wanted > INT_MAX / 2 - 8)
        return false;
    void *items;
    memcpy(&items, items_address, sizeof items);
    const int grown = 2 * wanted + 8;
    items = realloc(items, (size_t)grown * item_bytes);
    if (!items)
        return false;
    memcpy(items_address, &items, sizeof items);
    *capacity = grown;
    return true;
}
