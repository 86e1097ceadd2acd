// Row maps in the IR: making one of a map that reduces its rows, and joining it with other maps over the same rows.
// A row map's axes are split and merged but never reordered, since its rotations count rows.
#pragma once

#include "core/plan/ir/ir.h"

typedef struct {
    BoundMap bound;
    Rotations rotations;
} RowMap;

static inline bool step_is_row_map(const Step *step) { return step->alive && step->job.kind == JOB_ROW_MAP; }
static inline RowMap step_row_map(const Step *step) { return (RowMap){*step->maps, step->job.rotations}; }
// Like step_set_map().
void step_set_row_map(Ir *ir, int position, int model, const RowMap *rows);

// Turns the map's reductions along its last axis into CODE_ROW. False if it breaks a rule of JOB_ROW_MAP.
bool to_row_form(BoundMap *bound);

// Whether it only copies its one input, which is rotated, with both operands dense.
bool is_roll(const RowMap *rows);
// The same rotations for rows of another length. False if they would cut such rows.
bool rescale_rotations(Rotations *rotations, int64_t from_length, int64_t to_length);

// Rewrites `other`, which is a roll or has no rotations, over the rows of `base`, so that the two named operands
// coincide. `base` may gain axes and rotations. False, with both in any state, if that cannot be done.
bool align_rows(RowMap *base, int base_operand, RowMap *other, int other_operand);
