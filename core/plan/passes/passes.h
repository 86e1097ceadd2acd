// The passes that optimise a trace. Each sees only jobs, strides and byte counts.
#pragma once

#include "core/plan/ir/trace.h"

void optimise_trace(Trace *trace); // runs all of them

void drop_dead_work(Trace *trace);
void hoist_invariant_work(Trace *trace);
void forward_copies(Trace *trace);
void merge_neighbours(Trace *trace, bool may_sink); // with `may_sink`, a producer may move down to its reader
void inline_producers(Trace *trace);
void recompute_cheap_values(Trace *trace);
void keep_raw_results(Trace *trace);
void simplify_masks(Trace *trace);
void fold_scales_into_weights(Trace *trace);
void settle_epilogues(Trace *trace);
void offer_prologues(Trace *trace);
void fuse_casts_into_updates(Trace *trace);
void batch_parameter_work(Trace *trace);

// A map that copies the input of a job's epilogue into a new temporary.
BoundMap store_of_raw_result(Trace *trace, int position);

static inline bool is_invariant(const Trace *trace, const Use *use) {
    return use->value == NO_VALUE ? use->number != VARYING_NUMBER
                                  : use->value >= 0 && trace->values.items[use->value].invariant;
}
