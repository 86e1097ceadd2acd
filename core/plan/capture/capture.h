// A capture is the observer of one call of a compiled function, or of one backward pass through it. It logs kernel
// calls in a segment. If the call may be replayed, it also builds a plan entry, with a guard for each tensor from
// outside.
//
// "From outside" means that the handle was not made by this capture. An "obstacle" is the reason why a call cannot be
// replayed, worded to follow "the function". Functions that return one return null if there is none.
#pragma once

#include "core/plan/attention/spotter.h"
#include "core/plan/capture/segment.h"
#include "core/plan/replay/entry.h"

// A handle from outside that was given a pending gradient or pending data. If the run fails, the change is undone.
typedef struct {
    Tensor *handle, *old_data;
} Change;

typedef struct {
    Storage *storage;
    Buffer *original; // in a strict capture: its buffer before a write swapped that for a pending one
} CapturedStorage;

typedef struct {
    Observer observer;
    Segment *segment;
    Plan *plan; // null in a backward pass
    ARRAY(Tensor *) inputs;
    ARRAY(int64_t) draws; // the random keys, in order
    ARRAY(Change) changes;
    Table change_rate; // from a storage to its ChangeRate
    Spotter *spotter;  // null until it is needed

    PlanEntry *entry;                // null unless the call may be replayed
    const char *obstacle;            // the first one met
    ARRAY(CapturedStorage) storages; // parallel to `entry->storages`
    Table guard_ids, storage_ids;    // from a handle or a storage to its position in the entry
} Capture;

static inline Capture *capture_of(const Context *context) { return (Capture *)context->observer; }

// ---- In capture.c ----

// The caller owns it, and makes it the context's observer. Null if the scope fails.
Capture *capture_new(Scope *scope, Plan *plan, RoutineCache *routines, Tensors inputs);
CallStamp new_stamp(RoutineCache *routines);
// See CallStamp.begin_backward.
void capture_begin_backward(Scope *scope, Object *routines, bool trusts_host);
// Acts even if the scope has failed. Does nothing if the context has no observer.
void capture_end_backward(Scope *scope);
void capture_flush(Scope *scope, Capture *capture, Effort effort);

// ---- In guards.c ----

void capture_start_entry(Scope *scope, Capture *capture, uint64_t key);
// The call will not be replayed, or its entry is complete.
void capture_drop_entry(Capture *capture);
// Both give a position in the entry, or -1 on failure. The second adds one only if there is none yet.
int capture_add_guard(Scope *scope, Capture *capture, Tensor *tensor, int source, int index);
int capture_guard_of(Scope *scope, Capture *capture, const Tensor *tensor); // also -1 if the capture made the tensor
TensorMeta capture_describe(Scope *scope, Capture *capture, Tensor *tensor);
void capture_guard_grad(Scope *scope, Capture *capture, Tensor *tensor, bool sets);
int capture_draw_number(const Capture *capture, int64_t key); // -1 if the capture did not draw this key
void capture_keep_original(Scope *scope, Storage *storage, Buffer *buffer);

// ---- In finish.c and replay/history.c: completing the entry. Those that give a text give an obstacle ----

// The results, and the gradients that the function has set.
const char *entry_describe_effects(Scope *scope, Capture *capture, Tensors results);
// The autograd nodes behind the results.
const char *copy_history(Scope *scope, Capture *capture, Tensors results);
// Which storage is behind each value of the log, and the numbers. The segment must be sealed.
const char *entry_describe_run(Scope *scope, Capture *capture);
// False if the function has changed its own conditions, since it would then not do the same again.
bool entry_would_repeat(const Scope *scope, const PlanEntry *entry);
