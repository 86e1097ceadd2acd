// The passes that optimise the IR. Each sees only jobs, strides and byte counts.
#pragma once

#include "core/plan/ir/ir.h"

void optimise_ir(Ir *ir); // runs all of them

void drop_dead_work(Ir *ir);
void drop_unread_parts(Ir *ir);
// With `may_grow`, also work whose results are larger than its inputs. Its readers can then no longer inline it.
void hoist_invariant_work(Ir *ir, bool may_grow);
void forward_copies(Ir *ir);
void tile_sums(Ir *ir);
void find_rolls(Ir *ir);
void merge_neighbours(Ir *ir, bool may_sink); // with `may_sink`, a producer may move down to its reader
void inline_producers(Ir *ir);
void recompute_cheap_values(Ir *ir);
void drop_plain_copies(Ir *ir);
void keep_raw_results(Ir *ir);
void simplify_masks(Ir *ir);
void fold_scales_into_weights(Ir *ir);
void form_row_maps(Ir *ir);
void settle_epilogues(Ir *ir);
void offer_prologues(Ir *ir);
void fuse_casts_into_updates(Ir *ir);
void batch_parameter_work(Ir *ir);

bool is_dense_copy(const Step *step); // in each run, and of one type
// A map that copies the input of a job's epilogue into a new temporary.
BoundMap store_of_raw_result(Ir *ir, int position);

static inline bool is_invariant(const Ir *ir, const Use *use) {
    return use->value == NO_VALUE ? use->number != VARYING_NUMBER
                                  : use->value >= 0 && ir->values.items[use->value].invariant;
}
