// What a processor may have on top of its instruction set: mostly instructions for narrow types.
#pragma once

#include "base/error.h"

enum {
    EXTENSION_AVX512_BF16 = 1, // its conversions
    EXTENSION_AVX512_VNNI = 2,
    EXTENSION_AVX_VNNI = 4,
    EXTENSION_AVX512_VBMI = 8,
    EXTENSION_TWINS = 16, // plain loops stand in for the dot products, so that any processor can test their tiling
    EXTENSION_BF16_PRODUCTS = 32, // the dot product of AVX512-BF16, where that beats f32
    EXTENSION_SPARE_ADDERS = 64,  // vector additions have units of their own, beside those for multiply-adds
    EXTENSION_AMX_BF16 = 128,     // these two also need may_use_amx()
    EXTENSION_AMX_INT8 = 256,
    EXTENSION_AMX_TWINS = 512, // plain loops stand in for AMX alone
};

// Those in use: all that the processor has, unless BRIKI_CPU_EXTENSIONS says otherwise.
unsigned cpu_extensions(void);
bk_error *check_extensions_setting(void);

// Asks the system, once. If it agrees, the whole process needs larger alternate signal stacks from then on, so call
// this only when AMX is wanted.
bool may_use_amx(void);
