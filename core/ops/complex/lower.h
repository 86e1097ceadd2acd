// What the lowerings of complex calls share.
#pragma once

#include "core/ops/complex/complex.h"

typedef struct ComplexRule ComplexRule;

// One call that is being lowered.
typedef struct {
    Scope *scope;
    const Op *op;
    const ComplexRule *rule;
    Tensors inputs;
    Attrs attrs;        // resolved, and with the type of the parts in place of a complex dtype
    bool asks_for_real; // the attribute dtype is given, and is not complex
    Tensor **outputs;
    int output_count;
} Lowering;

struct ComplexRule {
    const char *ops;                        // names, parted by spaces
    Tensor *(*lower)(const Lowering *self); // gives the first output
    int input_count;                        // or 0 for any
    uint32_t indices; // the inputs that hold positions or masks. The last bit stands for all later
    const char *text; // for a `lower` that serves several ops
};

// Real tensors or plain numbers. `imag` is null for a real value.
typedef struct {
    Tensor *real, *imag;
} Parts;

Parts parts_of(Scope *scope, Tensor *x);
// With zeros in place of a null.
Parts both_parts_of(Scope *scope, Tensor *x);
Tensor *from_parts(Scope *scope, Parts parts);

#define REAL_CALL(scope, name, ...) call_named(scope, name, TENSORS(__VA_ARGS__), NO_ATTRS)

extern const ComplexRule arithmetic_rules[]; // ends with null `ops`
