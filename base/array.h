// A growing array of any element type.
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#define ARRAY(type)                                                                                                    \
    struct {                                                                                                           \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                                          \
        int count, capacity;                                                                                           \
    }

bool array_reserve(void *items_address, int *capacity, int wanted, size_t item_bytes);

// Both are false when out of memory, with the array as it was.
#define ARRAY_RESERVE(array, wanted)                                                                                   \
    ((wanted) <= (array)->capacity ||                                                                                  \
     array_reserve(&(array)->items, &(array)->capacity, wanted, sizeof *(array)->items))
#define ARRAY_PUSH(array, ...)                                                                                         \
    (ARRAY_RESERVE(array, (array)->count + 1) && ((array)->items[(array)->count] = __VA_ARGS__, ++(array)->count))
