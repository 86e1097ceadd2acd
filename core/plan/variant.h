// A variant is one capture of a plan's function: when it may be replayed, what it runs, and what it leaves behind.
#pragma once

#include "base/table.h"
#include "core/plan/executable.h"
#include "core/plan/plan.h"

// A tensor as a view of one of the trace's values.
typedef struct {
    bool exists;
    int value; // NO_VALUE if it has no memory
    Spec spec;
    int64_t strides[MAX_RANK], offset;
} Sighting;

// A tensor from outside, and how a replay finds the one that takes its place.
typedef struct {
    enum { BY_HANDLE, BY_ARGUMENT, BY_GRAD } found;
    int index;      // of the argument, or of the witness whose gradient it is
    Tensor *handle; // only those found by handle keep it after the capture
    bool own;       // made during the capture, so it is no loss if only the plan holds it
    Sighting seen;
    bool needs_grad, is_leaf;

    bool grad_read, grad_set;
    Tensor *grad_before; // during the capture
    Sighting grad_after;
} Witness;

// What a replay keeps for each value.
typedef struct {
    Storage *storage; // of a slot, result or seed, borrowed while a replay lasts
    Buffer *buffer;   // the memory of a derived or remote value, or a result's from last time
    int64_t shift;    // how many elements further into its storage a slot lies than at capture

    DType dtype;

    // Of a slot:
    int alignment;
    bool written, movable, lent; // a replay may change the layout of a `movable` one
    const Storage *checked;      // the storage that was last found distinct from the others
    Storage *derived_from;       // for a steady one, with the revision
    uint64_t revision;
} Cell;

typedef struct {
    uint64_t key, epoch;
    int64_t input_count, threads, modes[BK_MODE_CAPTURING];
} Conditions;

typedef struct {
    Object object;
    Conditions conditions;
    int64_t tag;
    bool provisional; // it left tensors behind, which may have been a first call's doing: capture once more
    ARRAY(Witness) witnesses;
    ARRAY(Sighting) results;
    int draws;

    // Where results need gradients.
    ARRAY(int) sources; // witnesses
    ARRAY(Sighting) seeds, source_grads;
    bk_error *no_backward; // why there is no backward part, if there is none

    int forward_values; // those from this number on belong to the backward part
    Executable executable;
    Cell *cells;
    char **addresses;
    int64_t *keys;
    Tensor **found; // for each witness, while a replay lasts
    ARRAY(int) slots, result_values;
    ARRAY(int) held;   // the slots, results and derived values that a call's node keeps for the backward part
    const void *arena; // where it was at the last replay
    bool derived;      // the steady part has run
    int64_t replays;
} Variant;

struct bk_plan {
    Object object;
    Mutex mutex;               // replays share the arena, so they take turns
    ARRAY(Variant *) variants; // the last used first
    Buffer *arena;
    bool second_try;
    int64_t captures;
};

struct Capture {
    uint64_t serial, first_node;
    Plan *plan;
    Variant *variant;
    ARRAY(Tensor *) inputs;
    Trace trace;
    struct Origin {
        Buffer *buffer;
        Storage *storage; // of a slot
        DType dtype;      // of a result
        bool laid_out;    // an op has given the slot another layout, as a convolution does its filters
    } * origins;          // for each value
    int recorded_values, origin_capacity;
    Table values, witnesses; // by buffer or storage, and by handle
    bool trains;
};

Conditions conditions_now(const Context *context, uint64_t key, int input_count);
Variant *variant_new(void);
void plan_lock(Plan *plan);

// In capture.c.
int capture_add_witness(Scope *scope, Capture *capture, Tensor *tensor, int found, int index);
Sighting capture_sight(Scope *scope, Capture *capture, Tensor *tensor);

// In guards.c and replay.c. All need the plan's lock.
typedef enum { FITS, MISFITS, OUTLIVED /* the function no longer holds a tensor that it used */ } Fit;
Fit variant_find_tensors(Variant *variant, Tensors inputs);
void variant_place_temporaries(Scope *scope, Plan *plan, Variant *variant, const Buffer *saved);
void variant_make_results(Scope *scope, Variant *variant, bool in_backward);
Tensor *variant_show(Scope *scope, const Variant *variant, const Sighting *sighting);

// In backward.c.
void record_backward(Scope *scope, Capture *capture, Tensors results);
// Before the forward part runs: makes the outputs' node, which the scope owns. Null if the scope fails.
Node *note_replay(Scope *scope, Plan *plan, Variant *variant, Buffer *saved, Tensor **outputs);
// After it has run: gives the node the run's random keys, and the versions that it left. This cannot fail.
void stamp_replay(Node *node);

// Runs the variant on tensors that it has found, and unlocks the plan.
void replay_and_unlock(Scope *scope, Plan *plan, Variant *variant, Tensor **outputs);
void plan_keep(Scope *scope, Plan *plan, Variant *variant);
