// PyTorch's three formats: a zip archive since version 1.6, before that a row of pickles, and at first a tar archive.
#pragma once

#include "core/io/pytorch/saved_tensor.h"
#include "core/io/pytorch/zip.h"

typedef struct {
    PickleHeap heap;
    const InputFile *file;
    ZipArchive *zip; // null in the older formats
    // What the pickle's persistent ids refer to. The strings of `keys` are in the order of `stored`.
    Dict *keys;
    PickledList stored;
} TorchFile;

// Gives the saved value, with the place of each storage in it.
typedef Pickled *TorchFormat(TorchFile *torch);

// The format of the file that has these FILE_START_BYTES, or null if it is none of them.
TorchFormat *torch_format_of(const char *start);

// `to` has room for all of the storage.
void torch_read_storage(TorchFile *torch, const SavedStorage *storage, void *to);
