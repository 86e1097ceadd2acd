// An entry lets a call skip its host code: it says when that is right, which routine to run, and what the host code
// would have left behind.
#pragma once

#include "core/autograd/node.h"
#include "core/plan/capture/segment.h"
#include "core/plan/plan.h"
#include "core/plan/version.h"

enum { NO_STORAGE = -1 };

// A tensor as a view of a storage.
typedef struct {
    bool exists;
    TensorKind kind;
    int storage_id;
    Spec spec;
    int64_t strides[MAX_RANK], offset;
    Arg value; // of a plain number; of a random key, which draw it is
} TensorMeta;

// A storage that each replay finds through its guards, or makes.
typedef struct {
    bool is_made;
    int value; // in the routine's log, or NO_VALUE if no kernel uses it
    DType dtype;
    Device *device;
    size_t bytes;
    Layout layout;

    // Of one that is found:
    int64_t offset; // the port's, where the views lie as they did at capture
    int alignment;
    bool written, movable, lent; // a replay may change the layout of a `movable` one
    uint64_t checked;            // the serial of the storage that was last found distinct from the others
} StorageMeta;

// A tensor from outside, and how a replay finds the one that takes its place.
typedef struct {
    enum { BY_HANDLE, BY_ARGUMENT, BY_GRAD } source;
    int index;      // of the argument, or of the guard whose gradient it is
    int first;      // the first guard that was the same handle
    Tensor *handle; // only those found by handle keep it after the capture
    bool own;       // made during the capture, so it is no loss if only the plan holds it
    TensorMeta view;
    bool needs_grad, is_leaf;
    const GradHook *hook;
    Edge edge; // its history, only to be compared during the capture

    bool grad_read, grad_set;
    Tensor *grad_before; // during a strict capture
    TensorMeta grad_after;
} Guard;

// Where a gradient goes: to an output of a node of the call's own, to a guard, or with both -1 nowhere.
enum { LOST = -2 }; // as a guard: to some other tensor, which a replay cannot find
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

typedef struct {
    int number, draw;
} RandomNumber;

typedef struct {
    uint64_t key, notices;
    int64_t input_count, threads, modes[BK_MODE_CAPTURING];
} Conditions;

typedef struct {
    Object object;
    Conditions conditions;
    int64_t tag;
    bool provisional; // it left tensors behind, which may have been a first call's doing: capture once more
    bool by_identity; // its function saw the arguments themselves, so it may have told which are the same tensor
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
    bool second_try;
};

// A handle from outside that has been given a gradient or data which may turn out to have no values.
typedef struct {
    Tensor *handle, *old_data;
} Change;

typedef struct {
    Observer observer;
    Segment *segment;
    Plan *plan; // null in a backward pass
    ARRAY(Tensor *) inputs;
    ARRAY(int64_t) draws;
    ARRAY(Change) changes;
    Table change_rate; // by storage

    PlanEntry *entry;     // null unless the call may be replayed
    const char *obstacle; // the first thing that it did which a replay would not repeat
    ARRAY(struct CapturedStorage {
        Storage *storage;
        Buffer *original; // in a strict capture, its buffer before a write swapped that for a pending one
    })
    storages;                     // for each storage
    Table guard_ids, storage_ids; // by handle, and by storage
} Capture;

static inline Capture *capture_of(const Context *context) { return (Capture *)context->observer; }

// The tensors that one replay works on.
typedef struct {
    Tensor **found;     // for each guard
    Storage **storages; // for each storage
    int64_t *shifts;    // how many elements further into its storage each storage lies than at capture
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

// In capture.c.
Capture *capture_new(Scope *scope, Plan *plan, RoutineCache *routines, Tensors inputs); // null if the scope fails
CallStamp new_stamp(RoutineCache *routines);
// See CallStamp. The second also acts when the scope has failed, and does nothing if the first has not succeeded.
void capture_begin_backward(Scope *scope, Object *routines, bool trusts_host);
void capture_end_backward(Scope *scope);
void capture_flush(Scope *scope, Capture *capture, Effort effort);
void capture_undo_failed_changes(Capture *capture);

// In guard.c.
void capture_start_entry(Scope *scope, Capture *capture, uint64_t key);
int capture_add_guard(Scope *scope, Capture *capture, Tensor *tensor, int source, int index);
int capture_guard_of(Scope *scope, Capture *capture, const Tensor *tensor); // -1 for a tensor that the capture made
int capture_storage_id(Scope *scope, Capture *capture, const Tensor *tensor, bool is_made);
TensorMeta capture_describe(Scope *scope, Capture *capture, Tensor *tensor);
void capture_guard_grad(Scope *scope, Capture *capture, Tensor *tensor, bool sets);
int capture_draw_number(const Capture *capture, int64_t key); // -1 if the capture did not draw it
void capture_keep_original(Scope *scope, Storage *storage, Buffer *buffer);
void capture_drop_entry(Capture *capture);

// A stand-in gathers the gradient of an argument that has history, and each replay then sends it on.
static inline bool passes_gradient_on(const PlanEntry *entry, const Guard *guard) {
    return !entry->by_identity && guard->source == BY_ARGUMENT && !guard->is_leaf;
}

// In finish.c. What gives a text gives null, or the obstacle to replaying. The second needs a sealed segment.
const char *entry_describe_effects(Scope *scope, Capture *capture, Tensors results);
const char *entry_describe_run(Scope *scope, Capture *capture);
// A function that has changed its own conditions would not do the same again.
bool entry_would_repeat(const Scope *scope, const PlanEntry *entry);

// In history.c.
const char *copy_history(Scope *scope, Capture *capture, Tensors results);
void rebuild_history(Scope *scope, const Plan *plan, const PlanEntry *entry, const Match *match, Tensor **outputs);
void history_free(History *history);

// In guards.c. The second needs the plan's lock, once the plan has the entry.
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
