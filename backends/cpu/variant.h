// The entry points of the kernels in kernels/, which are compiled once for each instruction set and floating type.
#pragma once

#include "backends/cpu/map/loops.h"

typedef struct {
    Prepare prepare;
    Prepare prepare_for_narrow;               // in the f32 variant
    const char *(*dot_product)(DType stored); // likewise: the instruction that multiplies a narrow type, or null
    double (*spin_narrow)(DType stored, int64_t rounds);           // likewise: spin_arithmetic with that instruction
    bk_error *(*prepare_pooled)(const Job *jobs, Kernel **kernel); // likewise: see kernels/stem.h
    Move move_bytes, move_pairs;                                   // likewise
    double (*spin_arithmetic)(int64_t rounds); // for measuring the peak: gives the flops that it did
    Lane reals;
    // The f64 variant also has what does not depend on a floating type.
    Lane integers;
    Move positions; // writes the values of an index operand
} Variant;

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    const Variant *f32, *f64;
    int generated_bytes; // the vector size that machine code is generated for, or 0
} InstructionSet;

// BRIKI_CPU_ISA, or else the best that this processor runs. The choice is made once.
bk_error *choose_instruction_set(const InstructionSet **chosen);

static inline const Lane *lane_loops(const InstructionSet *set, DType lane) {
    return lane == BK_F32 ? &set->f32->reals : lane == BK_F64 ? &set->f64->reals : &set->f64->integers;
}

static inline Move mover_of(const InstructionSet *set, int size) {
    if (size < 4)
        return size == 1 ? set->f32->move_bytes : set->f32->move_pairs;
    return (size == 4 ? set->f32 : set->f64)->reals.move;
}
