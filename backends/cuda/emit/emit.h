// Writes a map as a CUDA struct, which a kernel drives. Each thread keeps one position on the map's "fixed" axes, and
// loops over positions on the "looped" ones. A "fold" merges the threads' partial results of a reduction.
//
//   locate(fixed)        sets the thread's position on the fixed axes
//   start()              loads and computes what depends on that alone
//   load(in, looped)     loads the rest for one position on the looped axes
//   apply(in)            computes and stores, or accumulates. A prologue's returns its output instead
//   finish(fold, fixed_count, reduced_count)   merges the accumulators and stores the reduced outputs
//
// A position counts vectors of `lanes` elements along the last axis.
#pragma once

#include "backends/cuda/kernel.h"

typedef enum {
    ROLE_MAP,
    ROLE_PROLOGUE,
    ROLE_EPILOGUE, // the kernel sets `in.x0`
    ROLE_LINK,     // an epilogue that hands its output on, as a prologue does
    ROLE_ROWS,
} MapRole;

typedef struct {
    const char *name;
    MapRole role;
    int lanes;
    int fixed[MAX_RANK], fixed_count, looped[MAX_RANK], looped_count; // axes, slowest first
    bool ragged;                                                      // rank 1 only: the last vector may be short
    bool alone;                 // one thread does a whole reduction, so nothing is folded
    bool unordered;             // blocks add their totals up with atomics
    int args[MAP_MAX_OPERANDS]; // where each operand's Arg is
    Sizes *sizes;               // collects the extents and strides; with none they are written into the source
} Walk;

// The source must have defined `offset`, a signed type that holds every position and offset.
void emit_map(Text *text, const Map *map, const Walk *walk);
// Writes the struct `Body` of a JOB_ROW_MAP, after kernels/team.cuh. Its vectors have `width` elements. A reduced
// output's Arg must point to a row of sums for each block, in the sum's lane.
void emit_row_map(Text *text, const Job *job, int width, Sizes *sizes);

bool map_needs_wide_offsets(const Map *map);

// The shared memory that finish() needs, and the most that a kernel spends on it.
enum { MOST_FOLD_BYTES = 32 << 10 };
unsigned fold_shared_bytes(const Map *map, int lanes, unsigned threads);
bool fold_may_be_unordered(const Map *map, const JobModes *modes);
// Makes room for each group's `splits` blocks to merge `width` totals. Clears `walk->unordered` if there are too few
// counters for it.
void fold_reserve(Recipe *recipe, const Map *map, Walk *walk, int64_t groups, int64_t splits, int64_t width);

// Defines multiply_add_group: (64, 16) times (16, n) halves. A factor is "deep" if its rows run along the sum.
void emit_warpgroup_product(Text *text, DType dtype, int n, bool deep_a, bool deep_b);

const char *cuda_type(DType dtype);
int add_size(Sizes *sizes, int64_t value);
