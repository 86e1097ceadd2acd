// Dictionaries: named tensors in the order of their first setting, and named strings beside them.
#pragma once

#include "core/tensor/tensor.h"

typedef struct bk_dict Dict;

typedef struct {
    char *name;
    union {
        Tensor *tensor;
        char *string;
        void *value;
    };
} DictEntry;

typedef struct {
    DictEntry *items;
    int count, capacity;
    int *slots; // open addressing: an entry's position plus one, or 0
    size_t slot_count;
} DictTable;

// Read the tables' `items` freely, and change them through the functions below.
struct bk_dict {
    Object object;
    DictTable tensors, strings;
};

extern const ObjectKind dict_kind;

Dict *dict_new(void); // null when out of memory

// These copy the name and the string, and retain the tensor.
bk_error *dict_set(Dict *dict, const char *name, Tensor *tensor);
bk_error *dict_set_string(Dict *dict, const char *name, const char *value);
// dict_set under a formatted name, unless the scope has failed.
void dict_put(Scope *scope, Dict *dict, Tensor *tensor, const char *format, ...) PRINTF_LIKE(4);

// Borrowed, and null if the name is absent.
Tensor *dict_get(const Dict *dict, const char *name);
const char *dict_get_string(const Dict *dict, const char *name);
int dict_string_position(const Dict *dict, const char *name); // among the strings, or -1

// See bk_dict_merge and bk_dict_select.
bk_error *dict_merge(Dict *target, const char *prefix, const Dict *source);
bk_error *dict_select(const Dict *dict, const char *prefix, Dict **part);
