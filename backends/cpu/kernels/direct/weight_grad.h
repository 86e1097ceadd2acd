// The kernel for problems whose weights are wanted, given the source and the target.
//
// It is the product of a gather with its rows and depth exchanged: each tap and source channel is a row, the
// positions are the depth, and the target's channels are the vectors. Either x or dy can be the source.
//
// A bf16 microkernel needs two steps of the depth in each word. So each position of the first half of the batch is
// *paired* with the same one of the second, which leaves a problem of half the size whose elements are words.
#pragma once

#include "backends/cpu/kernels/direct/lookahead.h"

#define plan_weight_grad VARIANT(plan_weight_grad)
#define weight_grad_new VARIANT(weight_grad_new)

// The weights are cut into tiles: all taps, a chunk of source channels, and a span of panels in one group. The
// blocks are dealt into slices. A task sums one slice for one tile, and the slices are added in order.
typedef struct {
    Gather gather; // stages one chunk
    ViewMemory source_memory, target_memory;
    const Microkernel *microkernel;
    int64_t source_partner, target_partner; // as in a Source
    int source_input;                       // the job's other input is the target
    int64_t width, panels, chunks, spans, slices;
    bool slices_stay; // each is one block, and stays in the cache from one tile to the next
    int threads;
    double cycles;
} WeightGradPlan;

// Replaces `*best`, which starts zeroed, by any plan that beats it. The problem has one phase. A batch that
// cannot be halved has no plan for a narrow microkernel.
void plan_weight_grad(const Job *job, const Problem *problem, int source_input, const Microkernel *microkernel,
                      WeightGradPlan *best);
bk_error *weight_grad_new(const Job *job, const WeightGradPlan *plan, Kernel **kernel);

static inline int64_t tile_rows(const WeightGradPlan *plan) {
    return plan->gather.problem.taps * plan->gather.options.channels / plan->gather.options.lanes;
}

static inline int64_t tile_count(const WeightGradPlan *plan) {
    return plan->gather.problem.groups * plan->chunks * plan->spans;
}

// The values that hold the sums of one tile.
static inline int64_t tile_size(const WeightGradPlan *plan) {
    return tile_rows(plan) * divide_up(plan->panels, plan->spans) * plan->width;
}

// A target whose rows lie far apart is copied into a panel, and so is one that a prologue computes.
static inline bool packs_target(const Problem *problem) {
    const int64_t bytes = problem->target_stride * (int64_t)sizeof(real);
    return bytes >= 1024 || (bytes > 256 && bytes % VEC_BYTES);
}
