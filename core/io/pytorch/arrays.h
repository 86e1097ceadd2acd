// NumPy's arrays and scalars, whose values lie in the pickle itself.
#pragma once

#include "core/io/pytorch/saved_tensor.h"

typedef struct {
    const Pickled *dtype;
    Pickled *shape;
    const Pickled *data;
    bool is_column_major;
    TensorRole role;
} SavedArray;

// Makes `value` that array if it holds numbers, strings or objects. Records and dates are left as they are.
void rebuild_array(PickleHeap *heap, Pickled *value, const SavedArray *array);
