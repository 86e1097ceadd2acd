// Spreads the fetches that a product was asked for evenly over its tiles.
#pragma once

#include "backends/cpu/kernels/gemm.h"

enum { PREFETCH_STRETCH = 32 };

// Before each stretch of the depth, every range is fetched `step` bytes further.
typedef struct {
    int64_t stretch;
    int count;
    struct {
        const char *at;
        int64_t step;
    } ranges[MAX_STREAMS + 1];
} Prefetch;

ALWAYS_INLINE void prefetch_some(Prefetch *prefetch) {
    for (int i = 0; i < prefetch->count; i++) {
        const char *at = prefetch->ranges[i].at, *end = prefetch->ranges[i].at += prefetch->ranges[i].step;
        do
            __builtin_prefetch(at, 0, 2);
        while ((at += CACHE_LINE) < end);
    }
}

static inline void add_range(Prefetch *prefetch, const char *at, int64_t bytes, double stretches) {
    enum { MOST_BYTES = 48 * CACHE_LINE }; // more at once would stall the core
    prefetch->ranges[prefetch->count].at = at;
    prefetch->ranges[prefetch->count].step = MIN(MOST_BYTES, (int64_t)((double)bytes / stretches) + 1);
    prefetch->count += bytes > 0;
}

static inline void plan_prefetch(const Gemm *gemm, int64_t tiles, Prefetch *prefetch) {

    prefetch->count = 0;
    prefetch->stretch = gemm->depth;
    if (!gemm->depth || (!gemm->upcoming_bytes && !(gemm->streams && gemm->streams->count)))
        return;
    prefetch->stretch = PREFETCH_STRETCH;
    const double stretches = (double)(tiles * divide_up(gemm->depth, PREFETCH_STRETCH));
    add_range(prefetch, gemm->upcoming, gemm->upcoming_bytes, stretches);
    for (int i = 0; gemm->streams && i < gemm->streams->count; i++) {
        const int64_t bytes = (int64_t)((double)gemm->streams->ranges[i].bytes * gemm->share);
        add_range(prefetch, gemm->streams->ranges[i].at, bytes, stretches);
        gemm->streams->ranges[i].at += bytes;
    }
}
