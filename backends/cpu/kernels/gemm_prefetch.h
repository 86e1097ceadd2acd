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
    bool has_bursts;
    int count;
    Trickle bursts[MAX_STREAMS + 1];
    Runs runs; // what is left of them
    int64_t runs_in_burst;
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
    Runs *runs = &prefetch->runs;
    for (int64_t left = MIN(runs->count, prefetch->runs_in_burst); left > 0;
         left--, runs->count--, runs->at += runs->stride)
        for (int64_t at = 0; at < runs->bytes; at += CACHE_LINE)
            __builtin_prefetch(runs->at + at, 0, 2);
}

static inline void plan_prefetch(const Gemm *gemm, int64_t tiles, int moves_per_turn, Prefetch *prefetch) {
    enum { MOST_BYTES = 48 * CACHE_LINE }; // more at once would stall the core
    const int count = 1 + (gemm->streams ? gemm->streams->count : 0);
    prefetch->trickle = (Trickle){(const char *)gemm->b, 0};
    prefetch->count = 0;
    prefetch->runs = gemm->unpacked;
    prefetch->has_bursts = gemm->unpacked.count > 0;
    prefetch->runs_in_burst =
        prefetch->has_bursts ? MIN(divide_up(gemm->unpacked.count, tiles), MOST_BYTES / gemm->unpacked.bytes) : 0;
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
    prefetch->has_bursts |= prefetch->count > 0;
}
