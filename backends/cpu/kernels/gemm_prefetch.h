// Spreads the fetches that a product was asked for evenly over its tiles.
#pragma once

#include "backends/cpu/kernels/gemm.h"

// Moves on a few times in every turn of the microkernel's loop, by at most a cache line.
typedef struct {
    const char *at;
    int64_t step;
} Trickle;

// What the trickle cannot carry is fetched in bursts: before each tile, every range goes `step` bytes further.
typedef struct {
    Trickle trickle;
    int count;
    Trickle bursts[MAX_STREAMS + 1];
} Prefetch;

ALWAYS_INLINE void prefetch_trickle(Trickle *trickle) {
    __builtin_prefetch(trickle->at, 0, 2);
    trickle->at += trickle->step;
}

ALWAYS_INLINE void prefetch_burst(Prefetch *prefetch) {
    for (int i = 0; i < prefetch->count; i++) {
        const char *at = prefetch->bursts[i].at, *end = prefetch->bursts[i].at += prefetch->bursts[i].step;
        do
            __builtin_prefetch(at, 0, 2);
        while ((at += CACHE_LINE) < end);
    }
}

static inline void plan_prefetch(const Gemm *gemm, int64_t tiles, int moves_per_turn, Prefetch *prefetch) {
    enum { MOST_BYTES = 48 * CACHE_LINE }; // more at once would stall the core
    const int count = 1 + (gemm->streams ? gemm->streams->count : 0);
    prefetch->trickle = (Trickle){(const char *)gemm->b, 0};
    prefetch->count = 0;
    if (count == 1 && !gemm->upcoming_bytes)
        return;
    Stream ranges[MAX_STREAMS + 1];
    ranges[0] = (Stream){gemm->upcoming ? gemm->upcoming : gemm->b, gemm->upcoming_bytes};
    Stream *longest = ranges;
    for (int i = 1; i < count; i++) {
        Stream *stream = &gemm->streams->ranges[i - 1];
        ranges[i] = (Stream){stream->at, (int64_t)((double)stream->bytes * gemm->share)};
        stream->at += ranges[i].bytes;
        longest = ranges[i].bytes > longest->bytes ? &ranges[i] : longest;
    }
    const int64_t moves = moves_per_turn * tiles * (gemm->depth / GEMM_UNROLL);
    prefetch->trickle = (Trickle){longest->at, moves ? MIN(CACHE_LINE, divide_up(longest->bytes, moves)) : 0};
    *longest = (Stream){longest->at + prefetch->trickle.step * moves, longest->bytes - prefetch->trickle.step * moves};
    for (const Stream *range = ranges; range < ranges + count; range++)
        if (range->bytes > 0)
            prefetch->bursts[prefetch->count++] = (Trickle){range->at, MIN(MOST_BYTES, divide_up(range->bytes, tiles))};
}
