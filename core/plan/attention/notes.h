// What the spotter knows of the results of recent calls.
#pragma once

#include "core/autograd/node.h"
#include "core/plan/attention/spotter.h"

// An input as a call read it.
typedef struct {
    Tensor *tensor; // a handle of its own, or null
    uint64_t version;
} ReadTensor;

typedef enum {
    // These are no scores.
    STAGE_CONSTANT, // `number` in every element
    STAGE_COPY,     // `number` * input 0, in row-major order
    STAGE_NAN_TEST, // which of the probabilities before it are NaN
    // These lead from the scores to the probabilities.
    STAGE_PRODUCT, // input 0 @ input 1
    STAGE_SCALE,   // times `number`, or times input 0
    STAGE_DIVIDE,  // divided by input 0
    STAGE_ADD,     // plus `number` * input 0
    STAGE_FILL,    // `number` where input 0 is true
    STAGE_KEEP,    // `number` where input 0 is false
    STAGE_SAME,    // a copy, perhaps in another type
    STAGE_SOFTMAX, //
    STAGE_NO_NAN,  // zeros for a query that sees no key
    STAGE_DROPOUT, // with the probability `number` and the random `key`
} StageKind;

// One call that went into a result.
typedef struct Stage Stage;
struct Stage {
    Object object;
    StageKind kind;
    Stage *before;
    int length; // of the chain that ends here
    Spec result;
    ReadTensor inputs[2];
    double number;
    int64_t key;
    bool grad_mode;
    uint64_t first_node; // the sequence number of the oldest history that a result has had up to here, or 0
};

// Notes are found by storage, so they hold for every view of a result.
typedef struct {
    Tensor *root; // the result, or its base if it is a view
    Storage *storage;
    uint64_t version, node; // of the storage and the history, when the note was made
    Stage *stage;
} Note;

// The gradient of a fused result can go through the fused op, or through the spelled-out calls: see history.c.
typedef struct {
    Node *node; // the result's, whose one edge is either of the next two
    Edge fused, spelled;
    uint64_t first_node; // see Stage
    ReadTensor saved[3]; // the query, key and value that the fused op keeps
} Fork;

enum { MOST_NOTES = 32, MOST_STAGES = 24 };

struct Spotter {
    Object object;
    Note notes[MOST_NOTES]; // oldest first
    int note_count;
    ARRAY(Fork) forks;
    int open_compositions; // ops in progress whose own calls are looked at
    bool is_fusing;        // the calls are the spotter's own
    int64_t last_key;      // the latest random key, or while it is fusing, that of the dropout
};

// ---- notes.c ----

Stage *stage_new(Scope *scope, StageKind kind, Stage *before); // the scope owns it. Null if the scope fails
const Stage *stage_find(const Stage *last, StageKind kind);    // null if there is none
void reading_take(ReadTensor *reading, Tensor *tensor);
bool reading_holds(ReadTensor reading);

void note_add(Spotter *spotter, Tensor *result, Stage *stage);
void notes_clear(Spotter *spotter);
// What the storage of `x` holds now, or null.
const Stage *stage_of_storage(const Spotter *spotter, const Tensor *x);
// Null unless `x` is all of some scores or probabilities, with their last two axes and their history.
Stage *stage_of_scores(Scope *scope, const Spotter *spotter, const Tensor *x);

// ---- sources.c ----

// The values of `x`, divided by `*factor`, as a view of what they were copied from, or else `x` itself. With a null
// `factor`, only plain copies are looked through. The gradient still goes to `x`.
Tensor *uncopied(Scope *scope, const Spotter *spotter, Tensor *x, double *factor);
// Converts tensors that may be views of one.
void convert_together(Scope *scope, Tensor **parts, int count, DType dtype);
// If `x` shows a copy: the strides in it at which its source changes from one stride to another, and then zeros.
void list_source_blocks(const Spotter *spotter, const Tensor *x, int64_t blocks[MAX_RANK]);

// ---- fuse.c ----

// The fused form of `product`, which is `probabilities` times `value`, or else `product` itself.
Tensor *fuse_attention(Scope *scope, Spotter *spotter, const Stage *probabilities, Tensor *value, Tensor *product);

// ---- history.c ----

// The values of `fused`, with a history that may become that of either. `saved` are the query, key and value.
Tensor *fork_history(Scope *scope, Spotter *spotter, Tensor *fused, Tensor *spelled, uint64_t first_node,
                     Tensor *const *saved);
void forks_settle(Spotter *spotter);
