// A model's messages while they are being edited, with what is known of each value of the main graph.
#pragma once

#include "core/graph/graph.h"
#include "core/onnx/import/model.h"

typedef struct {
    const char *name;
    int producer; // the position of its node, or ABSENT
    int uses;     // by nodes, those of subgraphs too, and as an output of the model
    bool constant;
    // From a run of the model:
    bool is_float32;
    Tensor *tensor; // of a constant that a product or a batch norm reads
} DraftValue;

typedef struct {
    Scope *scope; // owns everything
    Pb__Model *model;
    Pb__Graph *graph; // its nodes are in an order that can run
    Dict *numbers;    // of the values, by name
    Dict *taken;      // its strings' names are those of all values, in subgraphs too
    DraftValue *values;
    int value_count;
    size_t initializer_room;
} Draft;

// The model has loaded without an error. False if the scope fails.
bool draft_open(Scope *scope, Pb__Model *model, Draft *draft);
// Drops the constants that edits have left unused. The draft must then be opened again.
void draft_close(Draft *draft);

// `kinds` has names parted by spaces.
static inline bool node_is(const Pb__Node *node, const char *kinds) { return is_listed(kinds, or_empty(node->kind)); }
int64_t node_int(const Pb__Node *node, const char *name, int64_t fallback);
double node_float(const Pb__Node *node, const char *name, double fallback);
// The numbers of values. ABSENT for one that the node lacks, or that is newer than the draft.
int input_number(const Draft *draft, const Pb__Node *node, size_t position);
int output_number(const Draft *draft, const Pb__Node *node);
// Null unless the input is a float32 constant.
Tensor *constant_input(const Draft *draft, const Pb__Node *node, size_t position);

// All of these are harmless once the scope has failed. A new name starts with `base` and `suffix`.
char *fresh_name(Draft *draft, const char *base, const char *suffix);
// Gives the name.
char *add_initializer(Draft *draft, const char *base, const char *suffix, Tensor *tensor);
// Makes the message hold the tensor's values itself.
void embed_tensor(Scope *scope, Pb__Tensor *message, Tensor *tensor);
// Not yet part of the graph. An `axis` of ABSENT is left out. Null if the scope fails.
Pb__Node *make_node(Draft *draft, const char *kind, char *const *inputs, size_t input_count, char *output, int axis);
