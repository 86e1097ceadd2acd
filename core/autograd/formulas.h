// Running formulas, with their gradients tracked. core/formula/formula.h describes the language.
#pragma once

#include "core/formula/formula.h"

// Give the first output.
Tensor *formula(Scope *scope, const char *text, Tensors inputs);
Tensor *formula_with(Scope *scope, const char *text, Tensors inputs, const FormulaOptions *options);
#define FORMULA(scope, text, ...) formula(scope, text, TENSORS(__VA_ARGS__))

// Fills `outputs` with all of them. `options` may be null.
void formula_outputs(Scope *scope, const char *text, Tensors inputs, const FormulaOptions *options, Tensor **outputs);

// A contiguous copy in `dtype`. A null `layout` keeps that of `x`.
Tensor *copy_laid_out(Scope *scope, Tensor *x, DType dtype, const Layout *layout);
