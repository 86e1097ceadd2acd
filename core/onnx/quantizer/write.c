// The quantised graph: each chosen value, and each product's weights, reach their readers through DequantizeLinear.
#include "core/onnx/quantizer/quantizer.h"

enum { FIRST_OPSET_WITH_AXES = 13 }; // before it, only ONNX Runtime's own operators have a scale for each channel
#define MICROSOFT "com.microsoft"

typedef struct {
    char *scale, *zero; // of its own grid
    char *dequantized;
} Names;

typedef struct {
    Quantizer *quantizer;
    Draft *draft;
    char *domain; // of the new nodes
    Names *names; // by value
    Pb__Node **nodes;
    size_t node_count;
} Writer;

static char *add_linear(Writer *writer, const char *kind, char *const inputs[3], char *output, int axis) {
    Pb__Node *node = make_node(writer->draft, kind, inputs, 3, output, axis);
    if (node) {
        node->domain = writer->domain;
        writer->nodes[writer->node_count++] = node;
    }
    return output;
}

static const Names *grid_names(Writer *writer, int value) {
    Draft *draft = writer->draft;
    const int source = writer->quantizer->points[value].source;
    const Grid grid = grid_of(writer->quantizer, value);
    Names *names = &writer->names[source];
    Device *host;
    if (!names->scale && scope_check(draft->scope, device_open("reference", &host))) {
        const char *name = draft->values[source].name;
        names->scale = add_initializer(draft, name, "_scale",
                                       tensor_from_host(draft->scope, &(Spec){BK_F32, .device = host}, &grid.scale));
        names->zero = add_initializer(draft, name, "_zero_point",
                                      tensor_from_host(draft->scope, &(Spec){BK_U8, .device = host}, &grid.zero));
    }
    return names;
}

static char *dequantized_value(Writer *writer, int value) {
    char *name = (char *)writer->draft->values[value].name, **made = &writer->names[value].dequantized;
    if (*made)
        return *made;
    const Names *grid = grid_names(writer, value);
    char *bytes = add_linear(writer, "QuantizeLinear", (char *[]){name, grid->scale, grid->zero},
                             fresh_name(writer->draft, name, "_quantized"), ABSENT);
    return *made = add_linear(writer, "DequantizeLinear", (char *[]){bytes, grid->scale, grid->zero},
                              fresh_name(writer->draft, name, "_dequantized"), ABSENT);
}

// With a zero point of 0. `part` is such as ".weight_quantized".
static char *dequantized_constant(Writer *writer, const Product *product, const char *part, Tensor *integers,
                                  Tensor *scales, int axis) {
    Draft *draft = writer->draft;
    Spec zeros = spec_of(scales);
    zeros.dtype = integers->dtype;
    char *name = add_initializer(draft, product->name, part, integers), *inputs[3] = {name};
    inputs[1] = add_initializer(draft, name, "_scale", scales);
    inputs[2] = add_initializer(draft, name, "_zero_point", tensor_full(draft->scope, &zeros, ROW_MAJOR, 0));
    return add_linear(writer, "DequantizeLinear", inputs, fresh_name(draft, name, "_dequantized"), axis);
}

// Other runtimes want the bias as int32, in the units of the sums.
static void write_constants(Writer *writer, const Product *product, Grid input) {
    Scope *scope = writer->draft->scope;
    Tensor *scales = RESHAPE(scope, product->scales, -1), *bias = bias_of(writer->draft, product->node, product->axis);
    product->node->inputs[1] =
        dequantized_constant(writer, product, ".weight_quantized", product->integers, scales, product->axis);
    if (!bias)
        return;
    Tensor *units = FORMULA(scope, "scale, input: scale * input", scales, number(scope, input.scale));
    Tensor *integers =
        formula_with(scope, "bias, unit: round(bias / unit)", TENSORS(bias, units), OPTIONS(.dtypes = {BK_I32}));
    product->node->inputs[2] = dequantized_constant(writer, product, ".bias_quantized", integers, units, 0);
}

static void write_node(Writer *writer, int position) {
    const Quantizer *quantizer = writer->quantizer;
    Pb__Node *node = writer->draft->graph->nodes[position];
    const int product = quantizer->product_of[position];
    if (product != ABSENT && quantizer->products[product].quantized)
        write_constants(writer, &quantizer->products[product],
                        grid_of(quantizer, input_number(writer->draft, node, 0)));
    for (size_t i = 0; i < node->n_inputs; i++) {
        const int value = input_number(writer->draft, node, i);
        if (reads_quantized_value(quantizer, position, value))
            node->inputs[i] = dequantized_value(writer, value);
    }
    writer->nodes[writer->node_count++] = node;
}

static void import_microsoft_operators(Scope *scope, Pb__Model *model) {
    for (size_t i = 0; i < model->n_opsets; i++)
        if (strcmp(or_empty(model->opsets[i]->domain), MICROSOFT) == 0)
            return;
    Pb__Opset *added = scope_allocate(scope, 1, sizeof *added);
    Pb__Opset **opsets = (Pb__Opset **)scope_allocate(scope, model->n_opsets + 1, sizeof *opsets);
    if (scope->error)
        return;
    pb__opset__init(added);
    added->domain = MICROSOFT;
    added->has_version = true;
    added->version = 1;
    for (size_t i = 0; i < model->n_opsets; i++)
        opsets[i] = model->opsets[i];
    opsets[model->n_opsets++] = added;
    model->opsets = opsets;
}

void write_quantized(Quantizer *quantizer, int opset) {
    Draft *draft = &quantizer->draft;
    Scope *scope = draft->scope;
    Pb__Graph *graph = draft->graph;
    const size_t values = (size_t)draft->value_count;
    Writer writer = {quantizer, draft, opset < FIRST_OPSET_WITH_AXES ? MICROSOFT : NULL,
                     scope_allocate(scope, values, sizeof(Names)),
                     (Pb__Node **)scope_allocate(scope, 3 * graph->n_nodes + 2 * values, sizeof(Pb__Node *))};
    if (writer.domain)
        import_microsoft_operators(scope, draft->model);
    for (size_t i = 0; i < graph->n_nodes && !scope->error; i++)
        write_node(&writer, (int)i);
    if (scope->error)
        return;
    graph->nodes = writer.nodes;
    graph->n_nodes = writer.node_count;
    draft_close(draft);
}
