// The files that torch.save writes, read without PyTorch and without running anything that they name.
#pragma once

#include "core/io/load.h"

// False, with nothing done, unless `start`, the file's FILE_START_BYTES, is that of one of PyTorch's formats.
bool pytorch_read(Scope *scope, const InputFile *file, const char *start, const LoadOptions *options, Dict *dict);
