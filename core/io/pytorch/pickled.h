// The values of a Python pickle, held as data. Nothing that a pickle names is ever imported or called.
#pragma once

#include "base/text.h"
#include "core/context.h"

enum { MAX_PICKLE_STEPS = 10000000, MAX_VALUE_NESTING = 100 };

typedef enum {
    PICKLED_NONE,
    PICKLED_BOOL,    // `integer`
    PICKLED_INTEGER, // `integer`
    PICKLED_FLOAT,   // `real`
    // These have `text`.
    PICKLED_BIG_INTEGER, // two's complement, lowest byte first
    PICKLED_TEXT,
    PICKLED_PYTHON2_STRING, // text or bytes, in an encoding that the file does not give
    PICKLED_BYTES,
    PICKLED_NAME, // of a class or function, such as "torch.Size"
    // These have `items`. In a mapping, keys and values take turns.
    PICKLED_TUPLE,
    PICKLED_LIST,
    PICKLED_SET,
    PICKLED_FROZENSET,
    PICKLED_OBJECT_ARRAY, // NumPy's, whose `state` is its shape
    PICKLED_DICT,
    PICKLED_ORDERED_DICT,
    PICKLED_COUNTER,
    PICKLED_NAMESPACE,
    PICKLED_TENSOR, // `tensor`: also a storage, or NumPy's array or scalar
    PICKLED_OBJECT, // `object`: the result of any other call
} PickledKind;

typedef struct Pickled Pickled;
typedef struct SavedTensor SavedTensor;

typedef struct {
    Pickled **items;
    int count, capacity;
} PickledList;

typedef struct {
    const char *chars; // a NUL follows them, and some of them may be NUL
    int64_t length;
} PickledText;

typedef struct {
    PickledText class_name; // or the function's
    Pickled *arguments;
    PickledList items, pairs; // what was put into it as into a list, and as into a dictionary
} PickledObject;

struct Pickled {
    PickledKind kind;
    // For walks over the values, which may be shared and may hold themselves.
    int number;   // 0 until the walk has met it
    bool is_open; // the walk is inside it
    union {
        int64_t integer;
        double real;
        PickledText text;
        PickledList items;
        PickledObject *object;
        SavedTensor *tensor;
    };
    Pickled *state; // usually its attributes, or null
};

// Owns one file's values, and bounds the work: a small file could multiply it by using one large value many times.
typedef struct {
    Scope *scope;
    int64_t steps, bytes, byte_limit;
    Pickled none; // what functions give in place of a value that is missing, or once the scope has failed
} PickleHeap;

// Both are true if the scope has not failed.
bool heap_spend_steps(PickleHeap *heap, int64_t steps);
bool heap_spend_bytes(PickleHeap *heap, int64_t bytes);
void *heap_allocate(PickleHeap *heap, int64_t bytes); // zeroed, and null if the scope fails

Pickled *pickled_new(PickleHeap *heap, PickledKind kind);
// `*chars` is the room for the caller to fill, and null if the scope fails.
Pickled *pickled_new_text(PickleHeap *heap, PickledKind kind, int64_t length, char **chars);
Pickled *pickled_join(PickleHeap *heap, PickledKind kind, PickledText first, PickledText second); // with a dot
void pickled_append(PickleHeap *heap, PickledList *list, Pickled *const *values, int count);

static inline bool is_string(const Pickled *v) { return v->kind == PICKLED_TEXT || v->kind == PICKLED_PYTHON2_STRING; }
static inline bool is_sequence(const Pickled *v) { return v->kind == PICKLED_TUPLE || v->kind == PICKLED_LIST; }
static inline bool is_collection(const Pickled *v) { return v->kind >= PICKLED_TUPLE && v->kind < PICKLED_DICT; }
static inline bool is_mapping(const Pickled *v) { return v->kind >= PICKLED_DICT && v->kind <= PICKLED_NAMESPACE; }
static inline bool is_true(const Pickled *v) {
    return (v->kind == PICKLED_BOOL || v->kind == PICKLED_INTEGER) && v->integer;
}

// These take any value, and give "", 0 or None for one of the wrong kind.
const char *pickled_chars(const Pickled *string);
int pickled_count(const Pickled *sequence);
Pickled *pickled_item(PickleHeap *heap, const Pickled *sequence, int index);
Pickled *pickled_field(PickleHeap *heap, const Pickled *mapping, const char *key); // `mapping` may be null
bool pickled_contains(PickleHeap *heap, const Pickled *collection, const char *string);

// Fails the scope, and gives 0, unless it is an integer that can be a size.
int64_t pickled_size(PickleHeap *heap, const Pickled *value);

// Whether a walk may go into the value. One that holds itself or lies too deep is left out of an object, so that no
// object can make a file unreadable. Elsewhere it fails the scope.
bool can_enter(PickleHeap *heap, const Pickled *value, int depth, bool is_in_object);
