// Which activations become bytes. Only those that lie in memory anyway do. Whatever follows a product in its epilogue,
// such as an activation function or a residual sum, stays in floats, where it is both exact and free.
#include "core/onnx/quantizer/quantizer.h"

// Rounding and clipping commute with these.
#define MOVERS                                                                                                         \
    "Concat DepthToSpace Flatten Identity MaxPool Reshape Slice SpaceToDepth Split Squeeze Transpose Unsqueeze"
#define ACTIVATIONS "Clip HardSwish LeakyRelu PRelu Relu"

typedef struct {
    int latest_product;  // the position of the last quantised product that it depends on, plus one
    bool leads_to_point; // through activation functions alone
    bool follows;        // its grid is decided by a value before it
} Marks;

typedef struct {
    Quantizer *quantizer;
    const Draft *draft;
    bool calibrated;
    Marks *marks;
} Choice;

static bool is_quantized_product(const Quantizer *quantizer, int position) {
    const int product = quantizer->product_of[position];
    return product != ABSENT && quantizer->products[product].quantized;
}

// A ReLU commutes with them too. It counts where it would keep a mover before it, such as max pooling, in floats.
static bool is_mover(const Draft *draft, const Pb__Node *node) {
    if (!node_is(node, "Relu"))
        return node_is(node, MOVERS);
    const DraftValue *input = &draft->values[input_number(draft, node, 0)];
    return input->uses == 1 && input->producer != ABSENT && node_is(draft->graph->nodes[input->producer], MOVERS);
}

static void find_latest_products(Choice *choice) {
    const Draft *draft = choice->draft;
    for (int value = 0; value < draft->value_count; value++) { // numbered in the order of their nodes
        const int position = draft->values[value].producer;
        int *latest = &choice->marks[value].latest_product;
        for (size_t i = 0; position != ABSENT && i < draft->graph->nodes[position]->n_inputs; i++) {
            const int input = input_number(draft, draft->graph->nodes[position], i);
            *latest = input == ABSENT ? *latest : MAX(*latest, choice->marks[input].latest_product);
        }
        if (position != ABSENT && is_quantized_product(choice->quantizer, position))
            *latest = position + 1;
    }
}

static bool mark(Choice *choice, int value) {
    const DraftValue *known = &choice->draft->values[value];
    Point *point = &choice->quantizer->points[value];
    point->quantized = known->is_float32 && !known->constant && (!choice->calibrated || point->histogram);
    choice->marks[value].leads_to_point |= point->quantized;
    return point->quantized;
}

// A mover runs on bytes if its result is wanted as bytes. What only it reads takes that result's grid.
static void mark_moved(Choice *choice, const Pb__Node *node, int output) {
    Point *points = choice->quantizer->points;
    for (size_t i = 0; i < (node_is(node, "Concat") ? node->n_inputs : 1); i++) {
        const int input = input_number(choice->draft, node, i);
        if (mark(choice, input) && choice->draft->values[input].uses == 1 && node->n_outputs == 1)
            points[input].source = points[output].source;
    }
}

// Of a residual sum or a gate, one operand waits in memory while a product computes the other.
static void mark_waiting(Choice *choice, const Pb__Node *node) {
    const int a = input_number(choice->draft, node, 0), b = input_number(choice->draft, node, 1);
    const int earlier = choice->marks[a].latest_product < choice->marks[b].latest_product ? a : b;
    const int latest = choice->marks[earlier].latest_product;
    if (latest && latest != choice->marks[a + b - earlier].latest_product)
        mark(choice, earlier);
}

static void mark_backwards(Choice *choice) {
    const Draft *draft = choice->draft;
    for (int value = draft->value_count - 1; value >= 0 && draft->values[value].producer != ABSENT; value--) {
        const int position = draft->values[value].producer;
        const Pb__Node *node = draft->graph->nodes[position];
        const bool leads = choice->marks[value].leads_to_point;
        if (is_quantized_product(choice->quantizer, position))
            mark(choice, input_number(draft, node, 0));
        else if (choice->quantizer->points[value].quantized && is_mover(draft, node))
            mark_moved(choice, node, value);
        else if (leads && node_is(node, ACTIVATIONS))
            choice->marks[input_number(draft, node, 0)].leads_to_point = true;
        else if (leads && node_is(node, "Add Mul"))
            mark_waiting(choice, node);
    }
}

// Where a mover's input has a grid of its own, its result keeps that one, and is not rounded twice.
static void share_forwards(Choice *choice) {
    const Draft *draft = choice->draft;
    Point *points = choice->quantizer->points;
    for (int value = 0; value < draft->value_count; value++) {
        const int position = draft->values[value].producer;
        const Pb__Node *node = position == ABSENT ? NULL : draft->graph->nodes[position];
        if (!points[value].quantized || !node || !is_mover(draft, node) || node_is(node, "Concat"))
            continue;
        const int input = input_number(draft, node, 0);
        choice->marks[value].follows =
            points[input].quantized && (points[input].source == input || choice->marks[input].follows);
        if (choice->marks[value].follows)
            points[value].source = points[input].source;
    }
}

void choose_points(Quantizer *quantizer, bool calibrated) {
    const Draft *draft = &quantizer->draft;
    Choice choice = {quantizer, draft, calibrated,
                     scope_allocate(draft->scope, (size_t)draft->value_count, sizeof(Marks))};
    if (draft->scope->error)
        return;
    for (int value = 0; value < draft->value_count; value++) {
        quantizer->points[value].quantized = false;
        quantizer->points[value].source = value;
    }
    find_latest_products(&choice);
    mark_backwards(&choice);
    share_forwards(&choice);
}

// Once a value is bytes, all read those, so that its floats need no memory. The model's inputs are there anyway.
bool reads_quantized_value(const Quantizer *quantizer, int position, int value) {
    const Draft *draft = &quantizer->draft;
    const Pb__Node *node = draft->graph->nodes[position];
    if (value == ABSENT || !quantizer->points[value].quantized)
        return false;
    if (quantizer->product_of[position] != ABSENT)
        return is_quantized_product(quantizer, position);
    const int output = output_number(draft, node);
    return draft->values[value].producer != ABSENT ||
           (output != ABSENT && quantizer->points[output].quantized && node_is(node, MOVERS));
}
