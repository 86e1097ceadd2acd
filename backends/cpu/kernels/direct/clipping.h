// A *clipped* gather multiplies no padding, which is much of the work on a small image or with a large dilation.
//
// Its blocks are whole images. Each tap is a phase, with the pairs of a source and a target position that the tap
// joins, and the phases add to the target in turn. Before and after them comes a phase with every row and no depth:
// one clears the target and the other finishes it.
#pragma once

#include "backends/cpu/kernels/direct/gather.h"

#define clipping_start VARIANT(clipping_start)
#define clipping_shape VARIANT(clipping_shape)
#define clipping_build VARIANT(clipping_build)

// Makes a gather that has its problem and options a clipped one. False, with no change, where that cannot gain.
bool clipping_start(Gather *gather);

// The parts of gather_shape and gather_build that differ.
void clipping_shape(Gather *gather);
bk_error *clipping_build(Gather *gather);

static inline const Phase *phase_of_tap(const Gather *gather, int64_t tap) { return &gather->phases[1 + tap]; }
