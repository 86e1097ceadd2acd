// The initial values of layers' tensors, which are PyTorch's.
#pragma once

#include "core/ops/attrs.h"
#include "core/tensor/dict.h"

typedef struct {
    void (*fill)(Scope *scope, Attrs attrs, const Dict *tensors);
    const AttrSchema *schema; // those of the layer's attributes that the values depend on
    bool is_random;
} Initializer;

// clang-format off
#define PRELU_SLOPE {"init", ATTR_FLOAT, 0, 0.25}
#define HIDDEN_SIZE {"hidden_size", ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE}
// clang-format on

extern const Initializer by_fan_in;      // weight and bias are uniform within one over the root of the weight's fan-in
extern const Initializer as_identity;    // of a norm: the weight and the running variance are 1, and the rest 0
extern const Initializer as_slopes;      // all are `init`
extern const Initializer as_embedding;   // standard normal, but for zeros in the row `padding_idx`
extern const Initializer as_attention;   // Glorot's, but the last projection is a linear layer's, and biases are 0
extern const Initializer by_hidden_size; // all are uniform within one over the root of `hidden_size`

// Fills the tensors in place, in their order and unseen by autograd. They go by PyTorch's names, and may be only some.
void initialize(Scope *scope, const Initializer *initializer, Attrs attrs, const Dict *tensors);
