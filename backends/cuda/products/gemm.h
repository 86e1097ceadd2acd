// A job as the gemm kernel sees it, and the ways to tile it.
#pragma once

#include "backends/cuda/jobs.h"

typedef enum { FORWARD, DATA_GRAD, WEIGHT_GRAD } Direction;

typedef struct {
    Direction direction;
    bool swapped;  // a weight gradient that takes patches of dy, and so comes out as (inputs, taps, outputs)
    bool in_parts; // full f32: each factor is split in two, for three products
    int element_bytes;
    View image, grid; // what the patches are cut from, and the pixels that have one
    Window window;
    int patch_arg, patch_lanes, dense_lanes;
    int64_t dense_width, dense_step;
    int64_t pixels, patch_width, outputs;
    int64_t read_channels; // the image may have fewer than the weights, and the rest count as zeros
    int strip;             // the elements of a strip, with its padding, or 0 if whole patches are fetched
    int64_t columns;       // of the patches as they are multiplied, with any padding of their strips
    const Map *prologue;   // of a weight gradient's dy
    const Job *pool;       // that takes the result
} Problem;

typedef struct {
    int m, n, k, warps_m, warps_n, warps_k, stages, resident;
    bool keeps_b; // all of the block's weights stay in shared memory
    int a_pitch, b_pitch, result_pitch, shared_bytes;
    int64_t splits, groups_m, groups_n;
    double cycles;
} Tiling;

enum { RANKED_TILINGS = 6 };

// Gives how many there are, with the best first.
int find_gemm_tilings(const Gpu *gpu, const Problem *p, Tiling best[RANKED_TILINGS]);
