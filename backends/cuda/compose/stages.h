// Maps as stages of a sequence: the copies, sums and epilogues that run before and after a heavy kernel.
#pragma once

#include "backends/cuda/kernel.h"

bk_error *sequence_add_map(Gpu *gpu, const Job *job, Kernel *sequence, const Map *map, const Route *routes);
// Copies `shape` between two views. With `channels_last` the channels become the map's last axis.
bk_error *sequence_add_copy(Gpu *gpu, const Job *job, Kernel *sequence, const int64_t *shape, const View *from,
                            const View *to, bool channels_last, const Route *routes);

// Takes over `bare`, the kernel of the job without its epilogue, and runs the epilogue after it as a map.
bk_error *append_epilogue(Gpu *gpu, const Job *job, Kernel *bare, Kernel **kernel);

// Takes over `partial`, which writes `parts` dense arrays where the job's output would go, in that output's lane, and
// sums them with `sum`. Null is the plain sum.
bk_error *append_sum(Gpu *gpu, const Job *job, Kernel *partial, int64_t parts, const Map *sum, Kernel **kernel);
