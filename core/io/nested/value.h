// Nested values: what a checkpoint holds, as a tree. A value never changes once it is made, so it cannot hold itself.
#pragma once

#include "core/tensor/dict.h"

enum { MAX_VALUE_NESTING = 100, MAX_NESTED_VALUES = 10000000 };

typedef struct bk_value Nested;

struct bk_value {
    Object object;
    int32_t kind;  // one of BK_VALUE_*
    int32_t depth; // of the containers around its innermost part
    int64_t size;  // how many values a walk of it visits, at most MAX_NESTED_VALUES
    int64_t count; // of a string's bytes, or of a container's items
    union {
        int64_t integer; // of a bool too
        double real;
        Tensor *tensor;
        char *chars;    // with a NUL after them
        Nested **items; // a dictionary has a key before each
    };
};

extern const ObjectKind value_kind;

typedef ARRAY(Nested *) NestedList;

static inline bool is_sequence(const Nested *value) {
    return value->kind == BK_VALUE_LIST || value->kind == BK_VALUE_TUPLE;
}
static inline Nested *key_at(const Nested *dict, int64_t position) { return dict->items[2 * position]; }
static inline Nested *item_at(const Nested *container, int64_t position) {
    return container->items[container->kind == BK_VALUE_DICT ? 2 * position + 1 : position];
}

// The scope owns what these give. Once it has failed, they give a none.
Nested *nested_none(void);
Nested *nested_integer(Scope *scope, int32_t kind, int64_t integer); // an integer or a bool
Nested *nested_real(Scope *scope, double real);
Nested *nested_string(Scope *scope, const char *chars, size_t count);
Nested *nested_text(Scope *scope, Text *text); // frees the text
Nested *nested_tensor(Scope *scope, Tensor *tensor);
Nested *nested_container(Scope *scope, int32_t kind, Nested *const *parts, int64_t part_count); // keys count too
Nested *nested_collect(Scope *scope, int32_t kind, NestedList *parts);                          // frees the list
Nested *nested_from_dict(Scope *scope, const Dict *dict);

static inline void nested_append(Scope *scope, NestedList *list, Nested *value) {
    scope_check_memory(scope, ARRAY_PUSH(list, value));
}

bool is_string(const Nested *value, const char *chars);
Nested *nested_find(const Nested *dict, const char *key); // null if it is absent
const char *kind_name(int32_t kind);
