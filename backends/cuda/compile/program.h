// CUDA source on its way to a loaded function. Programs compile on every core, while the caller carries on.
#pragma once

#include "backends/cuda/gpu.h"

typedef struct Program Program;

bk_error *programs_new(Gpu *gpu);

// When a program starts compiling, at the latest.
typedef enum {
    START_IF_USED,   // at its first launch, since a plan may yet drop it for a better fusion
    START_WITH_NEXT, // as soon as any other program is needed
    START_NOW,
} Start;

// Equal sources give the same program. Its entry point is called `name`.
bk_error *program_get(Gpu *gpu, const char *name, const Text *source, Start start, Program **program);
void program_start(Program *program);
void program_release(Program *program);

bool program_is_ready(Program *program); // whether loading it would not wait for the compiler
bk_error *program_compile(Program *program);
bk_error *program_load(Program *program, CUfunction *function);
