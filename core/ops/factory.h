// What the ops that make tensors from nothing share.
#pragma once

#include "core/ops/common.h"

// By the attributes "size", "dtype" and "device". An op with an input takes what is not given from that.
Spec factory_spec(Scope *scope, const Call *call, DType fallback);
// The same with a given shape.
Spec factory_spec_shaped(Scope *scope, const Call *call, DType fallback, int rank, const int64_t *shape);

#define PLACE_ATTRS                                                                                                    \
    {"dtype", ATTR_DTYPE}, { "device", ATTR_DEVICE }

// Two rows of a table: the op, and the op like an input. The last arguments are their other attributes.
#define FACTORIES(op, text, function, value, ...)                                                                      \
    {.name = op,                                                                                                       \
     .summary = text ".",                                                                                              \
     .inputs = "",                                                                                                     \
     .run = function,                                                                                                  \
     .data = value,                                                                                                    \
     .attrs = SCHEMA({"size", ATTR_INTS, ATTR_OPTIONAL | ATTR_NOT_NEGATIVE}, __VA_ARGS__)},                            \
    {                                                                                                                  \
        .name = op "_like", .summary = text ", shaped like x.", .inputs = "x", .run = function, .data = value,         \
        .attrs = SCHEMA(__VA_ARGS__)                                                                                   \
    }
