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
};

// Those in use: all that the processor has, unless BRIKI_CPU_EXTENSIONS is "none" or "twins".
unsigned cpu_extensions(void);
bk_error *check_extensions_setting(void);
