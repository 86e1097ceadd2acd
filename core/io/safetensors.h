// The safetensors format, which is Briki's checkpoint: the header's length in 8 bytes, a JSON header, and the values.
#pragma once

#include "core/dict.h"

// See bk_dict_save and bk_dict_load. The scope owns the dictionary, which is null after an error.
void safetensors_save(Scope *scope, const Dict *dict, const char *path);
Dict *safetensors_load(Scope *scope, const char *path, Device *device);
