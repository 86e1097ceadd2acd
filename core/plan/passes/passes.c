#include "core/plan/passes/passes.h"

void optimise_trace(Trace *trace) {
    drop_dead_work(trace);
    hoist_invariant_work(trace);
    forward_copies(trace);
    merge_neighbours(trace, false);
    inline_producers(trace);
    merge_neighbours(trace, true);
    recompute_cheap_values(trace);
    drop_dead_work(trace);
    keep_raw_results(trace);
    simplify_masks(trace);
    fold_scales_into_weights(trace);
    settle_epilogues(trace);
    offer_prologues(trace);
    fuse_casts_into_updates(trace);
    batch_parameter_work(trace);
}
