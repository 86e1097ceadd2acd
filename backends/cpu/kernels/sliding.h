// Windows that slide over each channel by itself. These leave other jobs, and over three spatial axes, to others.
#pragma once

#include "backends/cpu/cpu.h"
#include "backends/cpu/kernels/vec.h"

#define is_depthwise VARIANT(is_depthwise)
#define prepare_depthwise VARIANT(prepare_depthwise)
#define is_filter VARIANT(is_filter)
#define prepare_filter VARIANT(prepare_filter)
#define prepare_max_pool VARIANT(prepare_max_pool)

bool is_depthwise(const Job *job);                            // of a convolution
bk_error *prepare_depthwise(const Job *job, Kernel **kernel); // in all three directions
bool is_filter(const Job *job); // of a convolution: one that takes each of a few channels alone
bk_error *prepare_filter(const Job *job, Kernel **kernel);   // forwards, and the data gradient
bk_error *prepare_max_pool(const Job *job, Kernel **kernel); // and its gradient

// Where vector `index` of some channels starts. The last overlaps the one before it, so that it needs no mask.
static inline int64_t vector_start(int64_t channels, int64_t index) {
    return MAX(MIN(index * LANES, channels - LANES), 0);
}
