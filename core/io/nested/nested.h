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
// Strings may hold NUL and halves of surrogate pairs, since Python saves those.
Nested *nested_parse_json(Scope *scope, const char *json);
// A file's header or index: an object that passes json_check, whose strings are UTF-8 and whose numbers stay numbers.
const Nested *json_parse(Scope *scope, const char *subject, const char *json, size_t length);
// A none if `object` is no object, or lacks the key.
const Nested *json_member(const Nested *object, const char *key);
