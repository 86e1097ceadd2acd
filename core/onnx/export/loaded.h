// A loaded model is one call of a graph. It is written as the nodes that it was loaded from, with today's weights.
#pragma once

#include "core/onnx/export/writer.h"
#include "core/onnx/import/model.h"

enum { MOST_NODE_OPTIONS = 16, FEWEST_NODE_INPUTS = 5, OPTIONALS_OPSET = 15 };

// A node on its way from the loaded file's opset to the written one's.
typedef struct {
    Writer *writer;
    const OnnxModel *model;
    const OnnxNode *node;
    DType float_type; // the one that the model mostly computes in
    const char *kind;
    Name *inputs; // with nulls after the node's own, up to FEWEST_NODE_INPUTS
    int input_count;
    Option options[MOST_NODE_OPTIONS]; // those that the file gave
    int option_count;
    Name result_shape; // if not null, what the first output is to be reshaped to
} NodeCopy;

// ---- loaded.c ----

int newest_loaded_opset(const OpGraph *graph); // 0 if it calls no loaded model

// ---- ports.c. These give null if the scope fails ----

Pb__Type *declare_type(Writer *writer, const OnnxPort *port); // also null if the element type is open
Pb__Port *declare_port(Writer *writer, Name name, const OnnxPort *port);

// ---- opsets.c ----

// Changes the copy so that it means the same in the writer's opset. It may add nodes that go before it.
void convert_node(NodeCopy *copy);
