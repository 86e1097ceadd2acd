#include "base/object.h"

#include <stdlib.h>

void *object_new(const ObjectKind *kind, size_t bytes) {
    Object *object = calloc(1, bytes);
    if (object) {
        object->kind = kind;
        atomic_init(&object->references, 1);
    }
    return object;
}

static bool is_counted(Object *object) {
    return object && atomic_load_explicit(&object->references, memory_order_relaxed) != IMMORTAL;
}

void *retain(const void *object) {
    Object *header = (Object *)object;
    if (is_counted(header))
        atomic_fetch_add_explicit(&header->references, 1, memory_order_relaxed);
    return header;
}

void release(const void *object) {
    Object *header = (Object *)object;
    if (is_counted(header) && atomic_fetch_sub_explicit(&header->references, 1, memory_order_acq_rel) == 1)
        header->kind->destroy(header);
}
