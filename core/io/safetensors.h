// The safetensors format, which is Briki's checkpoint: the header's length in 8 bytes, a JSON header, and the values.
#pragma once

#include "core/io/load.h"

// See bk_dict_save.
void safetensors_save(Scope *scope, const Dict *dict, const char *path);
void safetensors_read(Scope *scope, const InputFile *file, const LoadOptions *options, Dict *dict);
