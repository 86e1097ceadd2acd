// One use of a program, with everything decided.
#pragma once

#include "core/formula/formula.h"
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

// Decides the shape, device and types. False if the scope fails.
bool make_request(Scope *scope, const Program *program, Tensors inputs, const FormulaOptions *options,
                  Request *request);

// Whether an input is a 0-d tensor on the CPU beside others elsewhere. The caller moves those before lowering.
static inline bool request_must_move(const Request *request, int input) {
    const Tensor *tensor = request->inputs[input];
    return tensor && tensor->device && tensor->device != request->space.device;
}

int64_t request_reduced_count(const Request *request);

// Makes the outputs and the map that computes them. False if there is nothing to run.
bool request_lower(Scope *scope, const Request *request, Tensor **outputs, MapCall *call);
