// Formulas: elementwise arithmetic and reductions, written as text, run as one kernel and differentiated
// symbolically to any order.
//
//     "x, slope: x > 0 ? x : x * slope"
//     "x, top: e = exp(x - top); e; sum(e)"
//
// The inputs' names come before the colon. After it, `name = value` names a value and any other statement is an
// output. Expressions have C's + - * / < <= > >= == != && || ! ?: and brackets, numbers, inf, nan, and:
//
//     the instructions of backends/instructions.h, by name
//     sum, max, min, mean, variance   only around a whole output: reduce it over `axes`. max and min pass no
//                                     gradient, and a variance passes one only beside the mean of the same value
//     detach(a)                       passes no gradient
//     f32(a), f64(a), i64(a)          computes `a` in that type
//     uniform(key, counter)           in [0, 1), from random_key() and positions()
//     checked(index, limit)           the index, or a fault unless 0 <= index < limit
//
// Inputs broadcast, and one that the text does not use may be null. What depends only on small inputs is computed
// once, not for each element. Each distinct text is parsed once and kept, so texts must not hold varying numbers.
#pragma once

#include "core/tensor/tensor.h"

enum { FORMULA_MAX_INPUTS = 14, FORMULA_MAX_OUTPUTS = 6 };

typedef struct {
    DType compute;                     // default: the inputs' promoted type. Half types compute in f32
    bool floating;                     // integer inputs compute in f32
    DType dtypes[FORMULA_MAX_OUTPUTS]; // of each output; default: `compute`
    uint32_t axes;                     // bit mask of the axes that reductions run over, and leave with extent 1
    const Spec *space;                 // a shape to broadcast with the inputs, and the device if they have none
    // Outputs to write into existing tensors, such as views of a fresh one or an optimizer's state. Then nothing
    // is tracked for gradients. Each may be one of the inputs, and may lack the leading axes of extent 1.
    Tensor *into[FORMULA_MAX_OUTPUTS];
} FormulaOptions;

// One formula without reductions on `count` independent sets of tensors, in as few launches as may be. `inputs`
// holds one set after the other, and `into` likewise the outputs. Each set computes in the type of its first output.
void formula_each(Scope *scope, const char *text, int count, Tensor *const *inputs, Tensor *const *into);

// Broadcasts the shape in `space` with that of `tensor`. Fails the scope if they do not fit.
bool broadcast_into(Scope *scope, Spec *space, const Tensor *tensor);
