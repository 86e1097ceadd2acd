// Nested values in checkpoints. The tensors are named by their paths, and the rest is JSON in the string STRUCTURE_KEY,
// which docs/files.md describes. The scope owns what these give.
#pragma once

#include "core/io/nested/value.h"

// The tensors and strings of the checkpoint that holds `value`.
Dict *nested_pack(Scope *scope, const Nested *value);
// The value in a checkpoint that was loaded with LoadOptions.structured and `keeps_opaque`.
Nested *nested_unpack(Scope *scope, const Dict *checkpoint, Device *device);
// See bk_value_flatten.
Dict *nested_flatten(Scope *scope, const Nested *value);

// Any JSON, with objects as dictionaries. An integer that does not fit in 64 bits becomes a string of its digits.
// cJSON would round integers, end strings at NUL and refuse halves of surrogate pairs, all of which Python saves.
Nested *nested_parse_json(Scope *scope, const char *json);
