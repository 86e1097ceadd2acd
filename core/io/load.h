// Loading a checkpoint in any format, which its first bytes tell.
#pragma once

#include "core/io/file.h"
#include "core/tensor/dict.h"

// Strings from which a nested value is rebuilt. docs/files.md describes them.
#define STRUCTURE_KEY "briki.structure"
#define OPAQUE_PREFIX "briki.opaque."
#define LOCATION_PREFIX "briki.location."

typedef struct {
    Device *device;
    bool structured;   // a PyTorch file gives numbered tensors and STRUCTURE_KEY, instead of tensors named by path
    bool keeps_opaque; // see put_opaque
} LoadOptions;

// See bk_dict_load. The scope owns the dictionary, which is null after an error.
Dict *checkpoint_load(Scope *scope, const char *path, const LoadOptions *options);

// Runs what a compiled call has deferred, since a replay cannot use a file. True if the scope has not failed.
bool interrupt_capture_for_file(Scope *scope);

// An opaque tensor is one whose type or rank Briki lacks. Its description, {"dtype", "shape"}, becomes a string of
// its name. With `keeps_opaque` its bytes become the tensor of that name, and the string's name has OPAQUE_PREFIX.
void put_opaque(Scope *scope, const LoadOptions *options, Dict *dict, const char *name, const char *description,
                Tensor *bytes);
