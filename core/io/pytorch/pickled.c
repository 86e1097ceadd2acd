#include "core/io/pytorch/pickled.h"

#include <stdio.h>

enum {
    BYTES_PER_ALLOCATION = 32, // the scope's and the allocator's own records
    COMPARED_BYTES_PER_STEP = 256,
};

bool heap_spend_steps(PickleHeap *heap, int64_t steps) {
    heap->steps += steps;
    return REQUIRE(heap->scope, heap->steps <= MAX_PICKLE_STEPS, BK_ERROR_FORMAT,
                   "it unpacks to more than the limit of %d values", MAX_PICKLE_STEPS);
}

bool heap_spend_bytes(PickleHeap *heap, int64_t bytes) {
    if (!REQUIRE(heap->scope, bytes <= heap->byte_limit - heap->bytes, BK_ERROR_FORMAT,
                 "it unpacks to more than the limit of %" PRId64 " bytes for a file of its size", heap->byte_limit))
        return false;
    heap->bytes += bytes;
    return true;
}

void *heap_allocate(PickleHeap *heap, int64_t bytes) {
    heap_spend_bytes(heap, bytes);
    heap_spend_bytes(heap, BYTES_PER_ALLOCATION);
    return scope_allocate(heap->scope, (size_t)bytes, 1);
}

Pickled *pickled_new(PickleHeap *heap, PickledKind kind) {
    Pickled *value = heap_allocate(heap, sizeof *value);
    if (!value)
        return &heap->none;
    value->kind = kind;
    return value;
}

Pickled *pickled_new_text(PickleHeap *heap, PickledKind kind, int64_t length, char **chars) {
    Pickled *value = pickled_new(heap, kind);
    *chars = heap_allocate(heap, length + 1);
    if (!*chars)
        return &heap->none;
    value->text = (PickledText){*chars, length};
    return value;
}

Pickled *pickled_join(PickleHeap *heap, PickledKind kind, PickledText first, PickledText second) {
    char *chars;
    Pickled *value = pickled_new_text(heap, kind, first.length + 1 + second.length, &chars);
    if (chars) {
        memcpy(chars, first.chars, (size_t)first.length);
        chars[first.length] = '.';
        memcpy(chars + first.length + 1, second.chars, (size_t)second.length);
    }
    return value;
}

void pickled_append(PickleHeap *heap, PickledList *list, Pickled *const *values, int count) {
    if (heap->scope->error || !count)
        return;
    if (count > list->capacity - list->count) {
        const int capacity = MAX(2 * list->capacity, list->count + count);
        Pickled **items = heap_allocate(heap, capacity * (int64_t)sizeof *items);
        if (!items)
            return;
        if (list->count)
            memcpy(items, list->items, (size_t)list->count * sizeof *items);
        *list = (PickledList){items, list->count, capacity};
    }
    memcpy(list->items + list->count, values, (size_t)count * sizeof *values);
    list->count += count;
}

const char *pickled_chars(const Pickled *string) { return is_string(string) ? string->text.chars : ""; }

int pickled_count(const Pickled *sequence) { return is_sequence(sequence) ? sequence->items.count : 0; }

Pickled *pickled_item(PickleHeap *heap, const Pickled *sequence, int index) {
    return index < pickled_count(sequence) ? sequence->items.items[index] : &heap->none;
}

// The position of a string among every `step`th item, or -1.
static int find_string(PickleHeap *heap, const PickledList *list, int step, const char *string) {
    const int64_t work = (list->count + 1) * (int64_t)(strlen(string) + 1);
    if (heap_spend_steps(heap, work / COMPARED_BYTES_PER_STEP))
        for (int i = 0; i + step <= list->count; i += step)
            if (is_string(list->items[i]) && strcmp(list->items[i]->text.chars, string) == 0)
                return i;
    return -1;
}

Pickled *pickled_field(PickleHeap *heap, const Pickled *mapping, const char *key) {
    const int at = mapping && is_mapping(mapping) ? find_string(heap, &mapping->items, 2, key) : -1;
    return at < 0 ? &heap->none : mapping->items.items[at + 1];
}

bool pickled_contains(PickleHeap *heap, const Pickled *collection, const char *string) {
    return is_collection(collection) && find_string(heap, &collection->items, 1, string) >= 0;
}

int64_t pickled_size(PickleHeap *heap, const Pickled *value) {
    const bool is_size = value->kind == PICKLED_INTEGER && value->integer >= 0 && value->integer < (int64_t)1 << 53;
    return REQUIRE(heap->scope, is_size, BK_ERROR_FORMAT,
                   "a size, stride or offset is negative, too large or not an integer")
               ? value->integer
               : 0;
}

bool can_enter(PickleHeap *heap, const Pickled *value, int depth, bool is_in_object) {
    const bool can = !value->is_open && depth <= MAX_VALUE_NESTING;
    REQUIRE(heap->scope, can || is_in_object, BK_ERROR_FORMAT, "it holds itself, or nests deeper than the limit of %d",
            MAX_VALUE_NESTING);
    return can;
}
