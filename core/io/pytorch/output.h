// Turning a file's saved value into a dictionary. A walk names the tensors, and their values are read afterwards.
#pragma once

#include "core/io/load.h"
#include "core/io/pytorch/formats.h"

typedef struct {
    const char *name;
    const SavedTensor *saved;
    bool as_bytes; // one axis of raw bytes in host memory, which a binding makes an array of
    // Once it has been read:
    Tensor *tensor;
    bool is_opaque; // `tensor` is its raw bytes, or null
} NamedTensor;

typedef struct {
    PickleHeap *heap;
    Dict *dict;
    ARRAY(NamedTensor) tensors;
} TorchOutput;

// Copies the name.
void output_tensor(TorchOutput *output, const char *name, const SavedTensor *saved, bool as_bytes);

// Names tensors and plain values by their paths, such as "model.0.weight".
void output_by_path(TorchOutput *output, Pickled *value);
// Numbers the tensors, and describes the value in the string STRUCTURE_KEY.
void output_structure(TorchOutput *output, Pickled *value);

// Reads the values of the named tensors, and puts them into the dictionary.
void output_read_tensors(TorchOutput *output, TorchFile *torch, const LoadOptions *options);
