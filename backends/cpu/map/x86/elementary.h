// Micros for the elementary functions that networks use most, in f32.
#pragma once

#include "backends/cpu/map/x86/micro.h"

static inline bool is_elementary(int code) {
    return code == CODE_EXP || code == CODE_SIGMOID || code == CODE_TANH || code == CODE_ERF;
}

// A coarse result may be off by one part in ten thousand.
Ref lower_elementary(Micros *micros, int code, Ref x, bool is_coarse);
