// The header that every reference-counted object starts with.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// One static instance for each kind of object: its address is the kind's identity.
typedef struct {
    const char *name;
    void (*destroy)(void *object); // releases what the object holds, and frees it
} ObjectKind;

typedef struct {
    const ObjectKind *kind;
    atomic_int_fast64_t references; // IMMORTAL objects ignore retain and release
} Object;

enum { IMMORTAL = -1 };

// Zeroed, with one reference. Null when out of memory.
void *object_new(const ObjectKind *kind, size_t bytes);

// Both ignore null.
void *retain(const void *object);
void release(const void *object);

static inline bool object_is(const void *object, const ObjectKind *kind) {
    return object && ((const Object *)object)->kind == kind;
}

static inline int64_t reference_count(const void *object) { return atomic_load(&((Object *)object)->references); }
