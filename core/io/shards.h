// A checkpoint in several files, with a JSON index whose "weight_map" names each tensor's file.
#pragma once

#include "core/io/load.h"

typedef Dict *ShardLoader(Scope *scope, const char *path, const LoadOptions *options);

// The file's text if it is an index, or else null. `start` is its first FILE_START_BYTES.
const char *shards_read_index(Scope *scope, const InputFile *file, const char *start);

// The shards lie beside `path`.
void shards_load(Scope *scope, const char *index, const char *path, const LoadOptions *options, ShardLoader *load,
                 Dict *dict);
