#include "core/plan/passes/passes.h"

void optimise_ir(Ir *ir) {
    drop_dead_work(ir);
    drop_unread_parts(ir);
    hoist_invariant_work(ir, false);
    find_rolls(ir);
    forward_copies(ir);
    tile_sums(ir);
    forward_copies(ir); // again, for the copies that are now next to a job or to parts
    merge_neighbours(ir, false);
    inline_producers(ir);
    merge_neighbours(ir, true);
    recompute_cheap_values(ir);
    drop_dead_work(ir);
    drop_plain_copies(ir);
    hoist_invariant_work(ir, true);
    keep_raw_results(ir);
    simplify_masks(ir);
    fold_scales_into_weights(ir);
    form_row_maps(ir);
    settle_epilogues(ir);
    offer_prologues(ir);
    fuse_casts_into_updates(ir);
    batch_parameter_work(ir);
}
