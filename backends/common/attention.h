// Attention's dropout on the host.
#pragma once

#include "backends/common/scalar.h"

static inline double dropout_gain(double dropout) { return dropout < 1 ? 1 / (1 - dropout) : 0; }

static inline bool dropout_keeps(double dropout, int64_t key, int64_t position) {
    return random_uniform_f32(key, position) >= (float)dropout;
}
