// Tensors as PyTorch saves them: strided views of storages, whose bytes lie elsewhere in the file.
#pragma once

#include "core/io/elements.h"
#include "core/io/pytorch/pickled.h"

enum { MAX_SAVED_RANK = 64 };

typedef struct {
    int64_t bytes;
    const char *location; // the device that it was saved from
    bool is_big_endian;
    const char *memory; // its bytes, if the pickle holds them
    int64_t place;      // else a number from which the file's format finds them, or -1 until that is known
} SavedStorage;

typedef enum { ROLE_STORAGE, ROLE_TENSOR, ROLE_PARAMETER, ROLE_ARRAY, ROLE_SCALAR } TensorRole;

struct SavedTensor {
    SavedStorage *storage;
    const ElementType *type;
    TensorRole role;
    bool requires_grad;
    int rank;
    int64_t start, count; // its first element's offset in bytes, and the number of its elements
    const int64_t *shape, *strides;
};

// In elements.
typedef struct {
    int rank;
    int64_t offset, shape[MAX_SAVED_RANK], strides[MAX_SAVED_RANK];
} Geometry;

// Reads a tuple of sizes, and gives their number.
int read_extents(PickleHeap *heap, const Pickled *tuple, int64_t extents[MAX_SAVED_RANK]);

// These are null if the scope fails. A storage is handled as the tensor of one axis that shows all of it.
SavedTensor *saved_storage(PickleHeap *heap, const ElementType *type, int64_t count, const char *location);
SavedTensor *saved_view(PickleHeap *heap, const SavedTensor *storage, const ElementType *type,
                        const Geometry *geometry);

// Whether its values lie at its start as they would in one of Briki's tensors.
bool lies_densely(const SavedTensor *tensor);
// Copies its values out of its storage's bytes, in row-major order and this machine's byte order.
void gather_values(const SavedTensor *tensor, const char *storage, char *values);

void text_add_shape(Text *text, const SavedTensor *tensor);
