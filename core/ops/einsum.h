// Equations in Einstein's notation, such as "...ij,...jk->...ik".
#pragma once

#include "core/tensor/tensor.h"

// The letters are labels in the order of their codes. The axes of an ellipsis follow, the last of them being the last.
enum { LETTER_LABELS = 52, LABEL_COUNT = LETTER_LABELS + MAX_RANK, MAX_OPERANDS_OF_EINSUM = 64 };

// The label of each axis of one tensor.
typedef struct {
    int count;
    int8_t labels[MAX_RANK];
} Subscripts;

typedef struct {
    Subscripts inputs[MAX_OPERANDS_OF_EINSUM], output;
} Equation;

// `ranks` has one value for each of the `count` operands. False if the scope fails.
bool equation_parse(Scope *scope, const char *text, const int *ranks, int count, Equation *equation);

Tensor *einsum(Scope *scope, const char *text, Tensors operands);
