// What the cost models assume of a core. Plans follow from shapes and these figures alone, never from timings, so
// that results repeat.
#pragma once

#include "backends/cpu/kernels/direct/problem.h"

enum {
    NEAR_CACHE_BYTES = 48 << 10,
    CACHE_BUDGET = 384 << 10, // the bytes that stay in the second-level cache beside what streams through
    SHARED_BUDGET = 10 << 20, // likewise in the last cache
    FAR_BYTES_PER_CYCLE = 16, // from beyond the second level
    PARALLEL_CYCLES = 4000,   // to start and join the threads
    VISIT_CYCLES = 250,       // to find a block or a panel
    TASKS_PER_THREAD = 4,     // so that a thread that falls behind can be helped
};

// The cycles that it takes to move one vector.
enum {
    COPY_CYCLES = 2,
    REVISIT_CYCLES = 3,   // loading sums and storing them again
    TRANSPOSE_CYCLES = 4, // into a panel
    PROLOGUE_CYCLES = 5,  // computed into a panel
    SCATTER_CYCLES = 5,   // transposed into rows that lie far apart
};

// The shares of the time for reading far memory that a core spends waiting.
#define PREFETCHED_WAIT 0.5
#define UNFORESEEN_WAIT 1.5

static inline double in_vectors(double count) { return count * sizeof(real) / VEC_BYTES; }

static inline double far_cycles(int64_t count) { return (double)count * sizeof(real) / FAR_BYTES_PER_CYCLE; }

static inline bool fits_cache(int64_t count) { return count * (int64_t)sizeof(real) <= CACHE_BUDGET; }

// The factor by which products slow down as their working set outgrows the cache.
static inline double crowding(int64_t count) {
    const double share = (double)count * sizeof(real) / CACHE_BUDGET;
    const double per_budget = 0.01, per_spilled_budget = 0.03, most_spilled = 2;
    return 1 + per_budget * share + per_spilled_budget * MIN(most_spilled, MAX(0, share - 1));
}

static inline double bundle_cycles(const Problem *problem, int64_t rows, int64_t depth) {
    const double lane_swaps = 1.3; // their factor on the multiplications
    return lane_swaps * gemm_cycles(rows, problem->bundled * LANES, depth);
}

// 1, 2, 3, 4, 6, 8, 12, ...
static inline int64_t next_split(int64_t parts) {
    return parts & (parts - 1) ? parts / 3 * 4 : parts + (parts + 1) / 2;
}
