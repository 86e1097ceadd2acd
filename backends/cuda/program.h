// CUDA source on its way to a loaded function. Nothing is compiled until some program is needed or announced, and
// then all that are waiting are compiled together, on every core.
#pragma once

#include "backends/cuda/gpu.h"

typedef struct Program Program;

bk_error *programs_new(Gpu *gpu);

// Equal sources give the same program. Its entry point is called `name`. One that is `announced` starts compiling now.
bk_error *program_get(Gpu *gpu, const char *name, const Text *source, bool announced, Program **program);
void program_release(Program *program);

bk_error *program_compile(Program *program);
bk_error *program_load(Program *program, CUfunction *function);
