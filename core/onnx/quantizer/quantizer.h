// Quantisation after training, from a model in floats to one with QuantizeLinear and DequantizeLinear nodes.
#pragma once

#include "core/onnx/quantizer/draft.h"
#include "core/onnx/quantizer/histogram.h"

// A convolution or a matrix product of an activation with constant weights.
typedef struct {
    Pb__Node *node;
    const char *name;
    int axis;       // of the weights: the one that the outputs lie along
    bool quantized; // or else it stays in floats
    Tensor *integers, *scales;
    double noise, signal; // sums of squares: of the error that quantising it alone makes, and of its output
} Product;

// What becomes of an activation.
typedef struct {
    bool quantized;
    int source;           // the value whose grid it has
    Histogram *histogram; // null unless it is calibrated
    Grid grid;            // its own, from the histogram
} Point;

typedef struct {
    Draft draft;
    Product *products;
    int product_count;
    int *product_of; // by the position of a node, or ABSENT
    Point *points;   // by the number of a value
} Quantizer;

static inline Grid grid_of(const Quantizer *quantizer, int value) {
    return quantizer->points[quantizer->points[value].source].grid;
}

// ---- weights.c ----

// ABSENT unless the node is such a product.
int weight_axis(const Draft *draft, const Pb__Node *node);
// Null unless the product has a constant with one value for each output.
Tensor *bias_of(const Draft *draft, const Pb__Node *node, int axis);
// Makes each batch norm after a product part of that one's weights and bias. True if there was any.
bool fold_batch_norms(Draft *draft);
// Sets the product's `integers` and `scales`.
void quantize_weights(const Draft *draft, Product *product, Grid input);

// ---- points.c ----

// Sets `quantized` and `source` in each point. Once `calibrated`, it chooses only among those with a histogram.
void choose_points(Quantizer *quantizer, bool calibrated);

// Whether the node at `position` reads its input `value` through a quantisation.
bool reads_quantized_value(const Quantizer *quantizer, int position, int value);

// ---- write.c ----

// Adds the nodes that quantise and dequantise. `opset` is the model's.
void write_quantized(Quantizer *quantizer, int opset);
