// The graph of tracked calls. A tensor owns its node; a node owns earlier nodes and the values that its rule reads,
// but never a handle that has history, so no cycle forms.
#pragma once

#include "core/autograd/autograd.h"

// Where a gradient goes: to an output of `node`, to `leaf`, or nowhere.
typedef struct {
    Node *node;
    Tensor *leaf;
    int output;
} Edge;

typedef struct {
    Tensor *value; // without history
    uint64_t version;
    Edge edge;      // its history, unless it is an output of the node that saves it
    int own_output; // that output's number plus one
} Saved;

// What a rule is given. It stores tensors of its scope in `grads`.
typedef struct {
    void *payload;
    const Spec *specs; // of the inputs
    Tensor *const *saved, *const *dy;
    const bool *wants;
    Tensor **grads;
    const Node *node;
} Backward;

typedef void (*Rule)(Scope *scope, const Backward *step);

struct Node {
    Object object;
    const char *name;
    Rule rule;
    uint64_t sequence; // greater than that of every node that it leads to
    int input_count, output_count, saved_count;
    bool spent;         // a backward pass has freed what it saved
    bool copy_on_write; // if its output is changed in place, it keeps a copy of what it saved
    Edge *edges;
    Spec *specs;
    Saved *saved;
    Tensor **sinks;        // for each output that retains its gradient, a bare handle whose slot holds it
    struct bk_hook *hooks; // on its outputs
    void *payload;
    size_t payload_bytes;
    void *attachment; // an object that the payload needs, or null
    CallStamp stamp;
    Node *next_dead;
};

// The scope owns the node, whose payload is zeroed. Null if the scope fails.
Node *node_new(Scope *scope, const char *name, Rule rule, Tensors inputs, int output_count, int saved_count,
               size_t payload_bytes);
// A new node like `model`, but with no edges, saved tensors or stamp.
Node *node_copy(Scope *scope, const Node *model);
// Makes the node the history of those outputs that are floating and not null.
void node_attach(Node *node, Tensor *const *outputs);
// After node_attach. A null saves nothing.
void node_save(Scope *scope, Node *node, int slot, Tensor *tensor);
// With its history if gradients are being tracked.
Tensor *node_unpack(Scope *scope, Node *node, int slot);
void node_spend(Node *node);

// The sequence number that the next node will have at least.
uint64_t node_sequence_now(void);

// Borrowed.
Edge edge_of(Scope *scope, Tensor *tensor);

// Gives the gradient of each input as it is: the engine sums, converts and moves it to fit.
void pass_rule(Scope *scope, const Backward *step);

typedef ARRAY(Node *) Nodes;
// The nodes that `roots` lead to, newest first, down to the sequence number `floor`. The caller frees the array.
Nodes nodes_behind(Scope *scope, Node *const *roots, int count, uint64_t floor);

// Marks that `view` shows the storage of `source`, so that a change of either rewrites the history of both.
void track_view(Scope *scope, Tensor *view, Tensor *source);
// Gives a view whose base has a new history a node that leads there.
void refresh_view(Scope *scope, Tensor *view);
bool view_is_stale(const Tensor *tensor);

// Fails the scope if `target` may not be changed in place. `tracked` says whether the change would be tracked.
bool check_in_place(Scope *scope, const Tensor *target, bool tracked);
// Before a change of `target`: lets the node that made it take its copy, if that is `copy_on_write`.
void copy_before_write(Scope *scope, const Tensor *target);
// Stores in `target` the `result` of a call on `inputs`, whose nodes start at the sequence number `first`.
void store_result(Scope *scope, Tensor *target, Tensor *result, Tensors inputs, uint64_t first);

// See bk_custom_gradient.
void track_custom(Scope *scope, Tensors inputs, Tensors saved, Tensors results, bk_gradient_rule rule,
                  bk_destructor destructor, void *user, Tensor **outputs);
