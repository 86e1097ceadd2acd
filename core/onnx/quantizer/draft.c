#include "core/onnx/quantizer/draft.h"

int64_t node_int(const Pb__Node *node, const char *name, int64_t fallback) {
    const Pb__Attribute *attribute = find_attribute(node, name);
    return attribute ? attribute->integer : fallback;
}

double node_float(const Pb__Node *node, const char *name, double fallback) {
    const Pb__Attribute *attribute = find_attribute(node, name);
    return attribute ? attribute->real : fallback;
}

int input_number(const Draft *draft, const Pb__Node *node, size_t position) {
    return position < node->n_inputs ? find_number(draft->numbers, node->inputs[position]) : ABSENT;
}

int output_number(const Draft *draft, const Pb__Node *node) { return find_number(draft->numbers, node->outputs[0]); }

Tensor *constant_input(const Draft *draft, const Pb__Node *node, size_t position) {
    const int number = input_number(draft, node, position);
    return number != ABSENT && draft->values[number].is_float32 ? draft->values[number].tensor : NULL;
}

// ---- Finding the values and their uses ----

static void take_name(Draft *draft, const char *name) {
    if (!draft->scope->error)
        scope_check(draft->scope, dict_set_string(draft->taken, or_empty(name), ""));
}

static void add_value(Draft *draft, const char *name, int producer, bool constant) {
    if (!*or_empty(name) || find_number(draft->numbers, name) != ABSENT)
        return;
    take_name(draft, name);
    set_number(draft->scope, draft->numbers, name, draft->value_count);
    draft->values[draft->value_count++] = (DraftValue){name, producer, .constant = constant};
}

static void count_use(Draft *draft, const char *name, int change) {
    const int number = find_number(draft->numbers, name);
    if (number != ABSENT)
        draft->values[number].uses += change;
}

static void count_uses(Draft *draft, const Pb__Graph *graph) {
    for (size_t i = 0; i < graph->n_initializers; i++)
        take_name(draft, graph->initializers[i]->name);
    for (size_t i = 0; i < graph->n_outputs; i++)
        count_use(draft, graph->outputs[i]->name, 1);
    for (size_t i = 0; i < graph->n_nodes; i++) {
        const Pb__Node *node = graph->nodes[i];
        for (size_t k = 0; k < node->n_inputs; k++)
            count_use(draft, node->inputs[k], 1);
        for (size_t k = 0; k < node->n_outputs; k++)
            take_name(draft, node->outputs[k]);
        for (size_t k = 0; k < node->n_attributes; k++)
            if (node->attributes[k]->graph)
                count_uses(draft, node->attributes[k]->graph);
    }
}

static bool gives_constants(const Draft *draft, const Pb__Node *node) {
    const Operator *kind = operator_find(or_empty(node->kind));
    bool constant = kind && !kind->random && !kind->wiring;
    for (size_t i = 0; i < node->n_inputs; i++) {
        const int number = input_number(draft, node, i);
        constant &= number == ABSENT || draft->values[number].constant;
    }
    return constant;
}

static void put_in_order(Scope *scope, Pb__Graph *graph) {
    const int *order = sort_nodes(scope, graph);
    Pb__Node **sorted = (Pb__Node **)scope_allocate(scope, graph->n_nodes, sizeof *sorted);
    for (size_t i = 0; i < graph->n_nodes && !scope->error; i++)
        sorted[i] = graph->nodes[order[i]];
    graph->nodes = scope->error ? graph->nodes : sorted;
}

bool draft_open(Scope *scope, Pb__Model *model, Draft *draft) {
    if (scope->error)
        return false;
    Pb__Graph *graph = model->graph;
    size_t room = graph->n_initializers + graph->n_inputs;
    for (size_t i = 0; i < graph->n_nodes; i++)
        room += graph->nodes[i]->n_outputs;
    *draft = (Draft){scope,
                     model,
                     graph,
                     scope_own(scope, dict_new()),
                     scope_own(scope, dict_new()),
                     scope_allocate(scope, room, sizeof(DraftValue)),
                     .initializer_room = graph->n_initializers};
    put_in_order(scope, graph);
    if (scope->error)
        return false;
    for (size_t i = 0; i < graph->n_initializers; i++)
        add_value(draft, graph->initializers[i]->name, ABSENT, true);
    for (size_t i = 0; i < graph->n_inputs; i++)
        add_value(draft, graph->inputs[i]->name, ABSENT, false);
    for (size_t i = 0; i < graph->n_nodes; i++) {
        const bool constant = gives_constants(draft, graph->nodes[i]);
        for (size_t k = 0; k < graph->nodes[i]->n_outputs; k++)
            add_value(draft, graph->nodes[i]->outputs[k], (int)i, constant);
    }
    count_uses(draft, graph);
    return !scope->error;
}

static bool is_unused_constant(const Draft *draft, const char *name) {
    const int number = find_number(draft->numbers, name);
    return number == ABSENT || (draft->values[number].constant && !draft->values[number].uses);
}

static void drop_unused_nodes(Draft *draft) {
    Pb__Graph *graph = draft->graph;
    size_t first = graph->n_nodes;
    for (size_t i = graph->n_nodes; i-- > 0;) {
        Pb__Node *node = graph->nodes[i];
        bool unused = true;
        for (size_t k = 0; k < node->n_outputs; k++)
            unused &= is_unused_constant(draft, node->outputs[k]);
        for (size_t k = 0; unused && k < node->n_inputs; k++)
            count_use(draft, node->inputs[k], -1);
        if (!unused)
            graph->nodes[--first] = node;
    }
    graph->nodes += first;
    graph->n_nodes -= first;
}

void draft_close(Draft *draft) {
    enum { FIRST_WITH_UNLISTED_WEIGHTS = 4 }; // older formats list each initializer among the inputs
    if (!draft_open(draft->scope, draft->model, draft))
        return;
    Pb__Graph *graph = draft->graph;
    drop_unused_nodes(draft);
    size_t kept = 0;
    for (size_t i = 0; i < graph->n_initializers; i++)
        if (!is_unused_constant(draft, graph->initializers[i]->name))
            graph->initializers[kept++] = graph->initializers[i];
    graph->n_initializers = kept;
    kept = 0;
    for (size_t i = 0; i < graph->n_inputs; i++)
        if (!draft->values[find_number(draft->numbers, graph->inputs[i]->name)].constant)
            graph->inputs[kept++] = graph->inputs[i];
    graph->n_inputs = kept;
    draft->model->has_ir_version = true;
    draft->model->ir_version = MAX(draft->model->ir_version, FIRST_WITH_UNLISTED_WEIGHTS);
}

// ---- Adding to the graph ----

char *fresh_name(Draft *draft, const char *base, const char *suffix) {
    Text name = {0};
    text_add(&name, "%s%s", base, suffix);
    while (!draft->scope->error && !name.failed && dict_get_string(draft->taken, text_chars(&name)))
        text_add(&name, "_");
    scope_check_memory(draft->scope, !name.failed);
    const size_t bytes = strlen(text_chars(&name)) + 1;
    char *kept = scope_allocate(draft->scope, bytes, 1);
    if (kept)
        take_name(draft, memcpy(kept, text_chars(&name), bytes));
    text_free(&name);
    return kept ? kept : "";
}

void embed_tensor(Scope *scope, Pb__Tensor *message, Tensor *tensor) {
    const size_t bytes = (size_t)(element_count(tensor) * dtype_size(tensor->dtype));
    int64_t *shape = scope_allocate(scope, MAX_RANK, sizeof *shape);
    uint8_t *values = scope_allocate(scope, bytes, 1);
    tensor_read(scope, tensor, values);
    if (scope->error)
        return;
    char *name = message->name;
    pb__tensor__init(message);
    message->name = name;
    message->n_shape = (size_t)tensor->rank;
    message->shape = memcpy(shape, tensor->shape, sizeof tensor->shape);
    message->has_type = message->has_raw = true;
    message->type = onnx_type_of(tensor->dtype);
    message->raw = (ProtobufCBinaryData){bytes, values};
}

char *add_initializer(Draft *draft, const char *base, const char *suffix, Tensor *tensor) {
    Scope *scope = draft->scope;
    Pb__Graph *graph = draft->graph;
    if (graph->n_initializers == draft->initializer_room) {
        Pb__Tensor **larger = (Pb__Tensor **)scope_allocate(scope, 2 * graph->n_initializers + 1, sizeof *larger);
        if (!larger)
            return "";
        for (size_t i = 0; i < graph->n_initializers; i++)
            larger[i] = graph->initializers[i];
        graph->initializers = larger;
        draft->initializer_room = 2 * graph->n_initializers + 1;
    }
    Pb__Tensor *message = scope_allocate(scope, 1, sizeof *message);
    if (!message)
        return "";
    message->name = fresh_name(draft, base, suffix);
    embed_tensor(scope, message, tensor);
    if (!scope->error)
        graph->initializers[graph->n_initializers++] = message;
    return message->name;
}

Pb__Node *make_node(Draft *draft, const char *kind, char *const *inputs, size_t input_count, char *output, int axis) {
    struct {
        Pb__Node node;
        Pb__Attribute axis, *attributes;
        char *output;
    } *made = scope_allocate(draft->scope, 1, sizeof *made);
    char **names = (char **)scope_allocate(draft->scope, input_count, sizeof *names);
    if (draft->scope->error)
        return NULL;
    for (size_t i = 0; i < input_count; i++)
        names[i] = inputs[i];
    Pb__Node *node = &made->node;
    pb__node__init(node);
    node->kind = (char *)kind;
    node->n_inputs = input_count;
    node->inputs = names;
    made->output = output;
    node->n_outputs = 1;
    node->outputs = &made->output;
    pb__attribute__init(made->attributes = &made->axis);
    made->axis.name = "axis";
    made->axis.has_type = made->axis.has_integer = true;
    made->axis.type = PB_INT;
    made->axis.integer = axis;
    node->n_attributes = axis != ABSENT;
    node->attributes = &made->attributes;
    return node;
}
