// One use of a program, with everything decided.
#pragma once

#include "core/formula/program.h"
#include "core/launch/submit.h"

typedef struct {
    bool wanted;
    Reduce reduce;
    DType dtype;
    Layout layout;
    Tensor *into;
} Result;

typedef struct {
    const Program *program;
    Tensor *inputs[PROGRAM_MAX_INPUTS];
    Spec space; // the shape that everything broadcasts to, the device, and the type to compute in
    uint32_t axes;
    Result results[PROGRAM_MAX_OUTPUTS];
} Request;

int64_t request_reduced_count(const Request *request);

// Makes the outputs and the map that computes them. False if there is nothing to run.
bool request_lower(Scope *scope, const Request *request, Tensor **outputs, MapCall *call);

// Runs the request and notes it for gradients. Outputs that are not wanted stay as they are.
void request_run(Scope *scope, const Request *request, Tensor **outputs);

// Differentiable.
Tensor *copy_laid_out(Scope *scope, Tensor *x, DType dtype, const Layout *layout);
