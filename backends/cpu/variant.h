// The entry points of the kernels in kernels/, which are compiled once for each instruction set and floating type.
#pragma once

#include "backends/cpu/cpu.h"

typedef struct {
    Prepare prepare;
} Variant;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    const Variant *f32, *f64;
} InstructionSet;

// BRIKI_CPU_ISA, or else the best that this processor runs. The choice is made once.
bk_error *choose_instruction_set(const InstructionSet **chosen);
