// A variant lets a call skip its host code: it says when that is right, which routine to run, and what the host code
// would have left behind.
#pragma once

#include "core/autograd/node.h"
#include "core/plan/capture.h"
#include "core/plan/plan.h"
#include "core/plan/segment.h"

enum { NO_CELL = -1 };

// A tensor as a view of a cell.
typedef struct {
    bool exists;
    TensorKind kind;
    int cell;
    Spec spec;
    int64_t strides[MAX_RANK], offset;
    Arg value; // of a plain number; of a random key, which draw it is
} Sighting;

// A storage that each replay finds through its witnesses, or makes.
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
} Cell;

// A tensor from outside, and how a replay finds the one that takes its place.
typedef struct {
    enum { BY_HANDLE, BY_ARGUMENT, BY_GRAD } found;
    int index;      // of the argument, or of the witness whose gradient it is
    int first;      // the first witness that was the same handle
    Tensor *handle; // only those found by handle keep it after the capture
    bool own;       // made during the capture, so it is no loss if only the plan holds it
    Sighting seen;
    bool needs_grad, is_leaf;
    const GradHook *hook;
    Edge edge; // its history, only to be compared during the capture

    bool grad_read, grad_set;
    Tensor *grad_before; // during a strict capture
    Sighting grad_after;
} Witness;

// Where a gradient goes: to an output of a node of the call's own, to a witness, or with both -1 nowhere.
enum { LOST = -2 }; // as a witness: to some other tensor, which a replay cannot find
typedef struct {
    int node, output, witness;
} Link;

typedef struct {
    Sighting value;
    Link link;
    int own_output;
    uint64_t age; // how often its storage was written after it was saved
} SavedSketch;

// One of the nodes that a call leaves behind its results.
typedef struct {
    Node *model; // a copy that holds neither edges nor tensors
    int first_link, first_saved;
} NodeSketch;

typedef struct {
    ARRAY(NodeSketch) nodes; // oldest first
    ARRAY(Link) links;
    ARRAY(SavedSketch) saved;
    ARRAY(Link) results;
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
    ARRAY(Witness) witnesses;
    ARRAY(Dependency) dependencies;
    ARRAY(Cell) cells;
    ARRAY(Sighting) results;
    History history;

    Routine *routine;
    ARRAY(Arg) numbers;
    ARRAY(RandomNumber) random_numbers;
    int draws;
    ARRAY(Object *) adjoints; // its tapes' backward passes, under the plan's lock
} Variant;

struct bk_plan {
    Object object;
    RoutineCache *routines;
    Mutex mutex;
    ARRAY(Variant *) variants; // the last used first
    bool second_try;
};

// A handle from outside that has been given a gradient or data which may turn out to have no values.
typedef struct {
    Tensor *handle, *old_data;
} Change;

struct Capture {
    uint64_t serial, first_node;
    Segment *segment;
    Plan *plan; // null in a backward pass
    ARRAY(Tensor *) inputs;
    ARRAY(int64_t) draws;
    ARRAY(Change) changes;
    Table steadiness; // by storage

    Variant *variant;     // null unless the call may be replayed
    const char *obstacle; // the first thing that it did which a replay would not repeat
    ARRAY(struct Origin {
        Storage *storage;
        Buffer *home; // in a strict capture, its buffer before a write swapped that for a pending one
    })
    origins;                // for each cell
    Table witnesses, cells; // by handle, and by storage
};

// The tensors that one replay works on.
typedef struct {
    Tensor **found;     // for each witness
    Storage **storages; // for each cell
    int64_t *shifts;    // how many elements further into its storage each cell lies than at capture
    int64_t *keys;      // for each draw
} Match;

// A match's arrays are one block, which starts with `shifts`.
static inline size_t match_words(const Variant *variant) {
    return 2 * (size_t)variant->cells.count + (size_t)variant->draws + (size_t)variant->witnesses.count;
}

static inline Match match_at(const Variant *variant, int64_t *words) {
    Storage **storages = (Storage **)(words + variant->cells.count + variant->draws);
    return (Match){(Tensor **)(storages + variant->cells.count), storages, words, words + variant->cells.count};
}

// In plan.c.
Conditions conditions_now(const Context *context, uint64_t key, int input_count);
Variant *variant_new(void);
void plan_keep(Scope *scope, Plan *plan, Variant *variant);

// In capture.c.
Capture *capture_new(Scope *scope, Plan *plan, RoutineCache *routines, Tensors inputs); // null if the scope fails
bool capture_saw_birth(const Capture *capture, const Tensor *tensor); // made while it was paused, or by another thread
CallStamp replay_stamp(const Plan *plan);
void capture_flush(Scope *scope, Capture *capture, Effort effort);
void capture_undo_failed_changes(Capture *capture);

// In witness.c.
void capture_start_variant(Scope *scope, Capture *capture, uint64_t key);
int capture_add_witness(Scope *scope, Capture *capture, Tensor *tensor, int found, int index);
int capture_witness_of(Scope *scope, Capture *capture, const Tensor *tensor); // -1 for a tensor that the capture made
int capture_cell_of(Scope *scope, Capture *capture, const Tensor *tensor, bool is_made);
Sighting capture_sight(Scope *scope, Capture *capture, Tensor *tensor);
void capture_witness_grad(Scope *scope, Capture *capture, Tensor *tensor, bool sets);
int capture_draw_number(const Capture *capture, int64_t key); // -1 if the capture did not draw it
void capture_drop_variant(Capture *capture);

// A stand-in gathers the gradient of an argument that has history, and each replay then sends it on.
static inline bool passes_gradient_on(const Variant *variant, const Witness *witness) {
    return !variant->by_identity && witness->found == BY_ARGUMENT && !witness->is_leaf;
}

// In finish.c. What gives a text gives null, or the obstacle to replaying. The second needs a sealed segment.
const char *variant_sight_effects(Scope *scope, Capture *capture, Tensors results);
const char *variant_describe_run(Scope *scope, Capture *capture);
// A function that has changed its own conditions would not do the same again.
bool variant_would_repeat(const Scope *scope, const Variant *variant);

// In history.c.
const char *sketch_history(Scope *scope, Capture *capture, Tensors results);
void rebuild_history(Scope *scope, const Plan *plan, const Variant *variant, const Match *match, Tensor **outputs);
void history_free(History *history);

// In guards.c. The second needs the plan's lock, once the plan has the variant.
bool witness_fits(const Witness *witness, const Tensor *tensor);
typedef enum { FITS, MISFITS, OUTLIVED /* the function no longer holds a tensor that it used */ } Fit;
Fit variant_find_tensors(Scope *scope, Variant *variant, Tensors inputs, Match *match);
bool dependencies_hold(const Variant *variant);

// In replay.c. `first` has the ports of a strict capture, whose results the first run fills, or is null.
// With null `outputs` the results are left to variant_show_results.
void variant_run(Scope *scope, Plan *plan, const Variant *variant, const Match *match, const Port *first,
                 Tensor **outputs);
Tensor *variant_show(Scope *scope, const Match *match, const Sighting *sighting);
void variant_show_results(Scope *scope, const Plan *plan, const Variant *variant, const Match *match, Tensor **outputs);

// In tape.c, after a run. The scope owns the tape.
Tape *tape_new(Scope *scope, Plan *plan, Variant *variant, const Match *match);
