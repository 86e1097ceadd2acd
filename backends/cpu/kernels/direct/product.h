// The kernel for problems whose weights are given: convolutions, data gradients and matrix products.
#pragma once

#include "backends/cpu/kernels/direct/lookahead.h"
#include "backends/cpu/kernels/paired.h"

#define plan_product VARIANT(plan_product)
#define product_new VARIANT(product_new)
#define pack_weights VARIANT(pack_weights)
#define weights_to_pack VARIANT(weights_to_pack)
#define pack_all_weights VARIANT(pack_all_weights)
#define packs_every_weight VARIANT(packs_every_weight)
#define unpack_all_weights VARIANT(unpack_all_weights)

typedef enum {
    PACK_ONCE,  // by Kernel.pack
    PACK_FIRST, // into the workspace, before the tasks start
    PACK_LATE,  // piece by piece, by each task that needs them
} Packing;

// The weights are cut into panels, which count through all groups. A task is a run of blocks and a span of panels.
typedef struct {
    Gather gather;
    ViewMemory source_memory, target_memory;
    bool target_is_far;          // probably in no cache, and so worth fetching ahead
    int64_t width, group_panels; // in target channels; panels in each group
    int64_t sums_pitch;          // if the target is converted, its sums lie in scratch rows of this length
    int64_t runs, spans;
    int threads;
    Packing packing;
    DType weight_type;
    bool paired; // see paired.h
    double cycles;
} ProductPlan;

ProductPlan plan_product(const Job *job, const Problem *problem, const Microkernel *microkernel);
bk_error *product_new(const Job *job, const ProductPlan *plan, Kernel **kernel);

static inline const Microkernel *microkernel_of(const ProductPlan *plan) { return plan->gather.options.microkernel; }

// A matrix product in f32 takes halves, and widens them as it packs them.
static inline bool widens_weights(const ProductPlan *plan) {
    return REAL_BITS == 32 && plan->weight_type != microkernel_of(plan)->stored && dtype_is_float(plan->weight_type);
}

static inline bool pairs_steps(const ProductPlan *plan) { return CAN_PAIR && plan->paired; }

// The packed values for one step of the depth and `columns` target channels.
static inline int64_t packed_row(const ProductPlan *plan, int64_t columns) {
    if (plan->gather.problem.bundled)
        return columns * plan->gather.problem.bundled;
    return is_lanewise(&plan->gather.options) ? columns * LANES : round_up(columns, LANES);
}

static inline int64_t packed_depth(const ProductPlan *plan) {
    const Gather *gather = &plan->gather;
    const int64_t taps = gather->options.clipped ? gather->live_taps : gather->problem.taps;
    return taps * divide_up(gather->options.channels, gather->options.lanes);
}

static inline int64_t packed_count(const ProductPlan *plan) {
    const Problem *problem = &plan->gather.problem;
    return problem->groups * packed_depth(plan) * packed_row(plan, problem->target_channels);
}

// Packed, the panels follow each other, each with the depths of all phases.
typedef struct {
    int64_t group, column, columns;
    int64_t offset, row; // among the packed values
} Panel;

static inline Panel panel_at(const ProductPlan *plan, int64_t index) {
    const int64_t channels = plan->gather.problem.target_channels;
    Panel panel = {.group = index / plan->group_panels, .column = index % plan->group_panels * plan->width};
    panel.columns = MIN(plan->width, channels - panel.column);
    panel.offset = (panel.group * packed_row(plan, channels) + packed_row(plan, panel.column)) * packed_depth(plan);
    panel.row = packed_row(plan, panel.columns);
    return panel;
}

// The steps from `begin` to `end` of a phase's depth.
void pack_weights(const ProductPlan *plan, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                  const void *weights, real *to);

// Where pack_weights will read the first of those steps, as far as they lie evenly spaced.
Runs weights_to_pack(const ProductPlan *plan, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                     const void *weights);

// With a zero point, the panels are followed by what it adds to each channel's sum, negated.
static inline int64_t correction_count(const ProductPlan *plan) {
    const Problem *problem = &plan->gather.problem;
    return plan->gather.options.zero_point ? problem->groups * packed_row(plan, problem->target_channels) : 0;
}

static inline Balanced balanced_weights(const ProductPlan *plan, const real *packed) {
    return (Balanced){(real *)packed, packed_depth(plan), plan->gather.problem.target_channels};
}

static inline int64_t correction_offset(const ProductPlan *plan, const Panel *panel) {
    return packed_count(plan) + panel->group * packed_row(plan, plan->gather.problem.target_channels) + panel->column;
}

void pack_all_weights(const ProductPlan *plan, const void *weights, real *packed);
// Taps that meet only padding are left out. If none is, the second undoes packing.
bool packs_every_weight(const ProductPlan *plan);
void unpack_all_weights(const ProductPlan *plan, const real *packed, void *weights);
