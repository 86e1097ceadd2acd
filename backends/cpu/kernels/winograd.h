// Convolution in all three directions by Winograd's minimal filtering. See docs/winograd.md.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define prepare_winograd VARIANT(prepare_winograd)
#define winograd_cycles VARIANT(winograd_cycles)

enum { WHEREVER_POSSIBLE = 2 }; // the mode that forces it

// Makes a kernel only if it expects to take fewer cycles of wall-clock time than `rival_cycles`.
// Unlike other f32 kernels, it takes weights in a half type.
// The job has no prologue for weights, and no epilogue for their gradient.
bk_error *prepare_winograd(const Job *job, double rival_cycles, Kernel **kernel);

// The lesser of what it expects and `rival_cycles`. Where it is forced, less than any.
double winograd_cycles(const Job *job, double rival_cycles);
