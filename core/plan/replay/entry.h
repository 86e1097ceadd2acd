// A plan entry lets a call skip its host code. It holds the guards that say when that is right, the routine to run, and
// what the host code would have left behind: results, gradients and autograd nodes.
#pragma once

#include "core/autograd/node.h"
#include "core/plan/plan.h"
#include "core/plan/replay/keys.h"
#include "core/plan/runtime/routine.h"
#include "core/plan/version.h"

enum { NO_STORAGE = -1 };

// Enough to make a tensor again, as a view of one of the entry's storages.
typedef struct {
    bool exists;
    TensorKind kind;
    int storage_id;
    Spec spec;
    int64_t strides[MAX_RANK], offset;
    Arg value; // a plain number, or for a random key the number of its draw
    bool is_complex;
} TensorMeta;

// A storage that the call uses. Each replay makes it afresh, or else finds it behind the tensor of a guard.
typedef struct {
    bool is_made;
    int value; // in the routine's log, or NO_VALUE if no kernel uses it
    DType dtype;
    Device *device;
    size_t bytes;
    Layout layout;

    // Of one that is found:
    int64_t offset; // of its port, if its views start where they did at capture
    int alignment;  // its address modulo 16, which kernels were chosen for
    bool written;
    bool movable;     // a replay may change its layout, as it may a weight's
    bool lent;        // the host held its address at capture
    uint64_t checked; // the serial of the last storage here that was shown to alias no other
} StorageMeta;

// A tensor that the call used but did not make: where a replay finds its successor, and what that must look like.
typedef struct {
    enum { BY_HANDLE, BY_ARGUMENT, BY_GRAD } source;
    int index;      // of the argument, or of the guard whose gradient it is
    int first;      // the first guard on the same handle, so that aliasing can be checked
    Tensor *handle; // only those found by handle keep it after the capture
    bool own;       // the function itself created it, so the entry stays valid when nothing else holds it
    TensorMeta view;
    bool needs_grad, is_leaf;
    const GradHook *hook;
    bool has_hooks; // of the caller's, which no replay could run
    Edge edge;      // its history, only to be compared during the capture

    bool grad_read, grad_set;
    Tensor *grad_before; // to put back at the end of a strict capture
    TensorMeta grad_after;
} Guard;

// An autograd edge by position: to an output of one of the entry's nodes, to a guard's tensor, or with both -1 nowhere.
enum { LOST = -2 }; // as `guard`: the edge leads to a tensor that a replay cannot find
typedef struct {
    int node, output, guard;
} EdgeRef;

typedef struct {
    TensorMeta value;
    EdgeRef link;
    int own_output;
    uint64_t age; // how often its storage was written after it was saved
} SavedTemplate;

// One of the nodes that a call leaves behind its results.
typedef struct {
    Node *model; // a copy that holds neither edges nor tensors
    int first_link, first_saved;
} NodeTemplate;

// The autograd graph behind the results, which each replay builds anew.
typedef struct {
    ARRAY(NodeTemplate) nodes; // oldest first
    ARRAY(EdgeRef) links;
    ARRAY(SavedTemplate) saved;
    ARRAY(EdgeRef) results;
} History;

typedef struct {
    Version *version;
    uint64_t value;
} Dependency;

// A number of the log that is a random key, which each replay draws afresh.
typedef struct {
    int number, draw;
} RandomNumber;

// What must be equal before guards are looked at. Compared as bytes.
typedef struct {
    uint64_t key, notices;
    int64_t input_count, threads, modes[BK_MODE_CAPTURING];
} Conditions;

typedef struct {
    Object object;
    Conditions conditions;
    int64_t tag;
    // The function created lasting state, such as a lazy buffer. Capture once more, since later calls may differ.
    bool provisional;
    // The function was given the arguments themselves, not stand-ins, so it may have tested which are the same tensor.
    bool by_identity;
    ARRAY(Guard) guards;
    ARRAY(Dependency) dependencies;
    ARRAY(StorageMeta) storages;
    ARRAY(TensorMeta) results;
    History history;

    Routine *routine;
    ARRAY(Arg) numbers;
    ARRAY(RandomNumber) random_numbers;
    int draws;
    ARRAY(Object *) adjoints; // its tapes' backward passes, under the plan's lock
} PlanEntry;

struct bk_plan {
    Object object;
    RoutineCache *routines;
    Mutex mutex;
    ARRAY(PlanEntry *) entries; // the last used first
    bool second_try;            // a provisional entry was just dropped, so the next one is kept for good
    KeyList keys;
    WatchPace pace;
};

// The tensors that one replay works on.
typedef struct {
    Tensor **found;     // for each guard
    Storage **storages; // for each of the entry's
    int64_t *shifts;    // for each storage: how many elements further in its views start than at capture
    int64_t *keys;      // for each draw
} Match;

// A match's arrays are one block, which starts with `shifts`.
static inline size_t match_words(const PlanEntry *entry) {
    return 2 * (size_t)entry->storages.count + (size_t)entry->draws + (size_t)entry->guards.count;
}

static inline Match match_at(const PlanEntry *entry, int64_t *words) {
    Storage **storages = (Storage **)(words + entry->storages.count + entry->draws);
    return (Match){(Tensor **)(storages + entry->storages.count), storages, words, words + entry->storages.count};
}

// In plan.c.
Conditions conditions_now(const Context *context, uint64_t key, int input_count);
PlanEntry *entry_new(void);
void plan_keep(Scope *scope, Plan *plan, PlanEntry *entry);

// A stand-in gathers the gradient of an argument that has history, and each replay then sends it on.
static inline bool passes_gradient_on(const PlanEntry *entry, const Guard *guard) {
    return !entry->by_identity && guard->source == BY_ARGUMENT && !guard->is_leaf;
}

// In history.c.
void rebuild_history(Scope *scope, const Plan *plan, const PlanEntry *entry, const Match *match, Tensor **outputs);
void history_free(History *history);

// In match.c. entry_find_tensors() needs the plan's lock, once the plan has the entry.
bool guard_holds(const Guard *guard, const Tensor *tensor);
typedef enum { FITS, MISFITS, OUTLIVED /* the function no longer holds a tensor that it used */ } Fit;
Fit entry_find_tensors(Scope *scope, PlanEntry *entry, Tensors inputs, Match *match);
bool dependencies_hold(const PlanEntry *entry);

// In replay.c. `first` has the ports of a strict capture, whose results the first run fills, or is null.
// With null `outputs` the results are left to entry_rebuild_results.
void entry_run(Scope *scope, Plan *plan, const PlanEntry *entry, const Match *match, const Port *first,
               Tensor **outputs);
Tensor *rebuild_tensor(Scope *scope, const Match *match, const TensorMeta *meta);
void entry_rebuild_results(Scope *scope, const Plan *plan, const PlanEntry *entry, const Match *match,
                           Tensor **outputs);

// In tape.c, after a run. The scope owns the tape.
Tape *tape_new(Scope *scope, Plan *plan, PlanEntry *entry, const Match *match);
