// A model's own functions are inlined in its message, so that nothing else needs to know of them.
#include "core/graph/graph.h"
#include "core/onnx/import/model.h"

enum { SPARE_BYTES = 256 << 20 };

typedef struct {
    Scope *scope;
    const Pb__Model *model;
    Dict *functions; // the position of each, by its key
    bool *is_open;   // for each: whether a call of it is being inlined
    int64_t opset;
    int nesting, nodes, calls;
    int64_t bytes_left; // a few calls that each make a few more could otherwise fill the memory
} Inliner;

// A call that is being inlined. Outside of any, null stands for it.
typedef struct {
    const Pb__Function *function;
    const Pb__Node *node; // with the names and attributes that it has in the end
    int serial;
    Dict *ports;      // the caller's name for each of the function's inputs and outputs
    Dict *attributes; // positions in the node's attributes, or after those in the function's defaults
} Frame;

typedef ARRAY(Pb__Node *) NodeList;

static bool spend(Inliner *inliner, size_t bytes) {
    return REQUIRE(inliner->scope, (inliner->bytes_left -= (int64_t)bytes) >= 0, BK_ERROR_FORMAT,
                   "its functions expand to more than the limit of the file's size plus %d MiB", SPARE_BYTES >> 20);
}

static void *allocate(Inliner *inliner, size_t count, size_t item_bytes) {
    return spend(inliner, count * item_bytes) ? scope_allocate(inliner->scope, count, item_bytes) : NULL;
}

static void *copy_of(Inliner *inliner, const void *from, size_t bytes) {
    void *copy = allocate(inliner, 1, bytes);
    return copy && bytes ? memcpy(copy, from, bytes) : copy;
}

// Frees the text.
static char *keep_text(Inliner *inliner, Text *text) {
    scope_check_memory(inliner->scope, !text->failed);
    char *kept = copy_of(inliner, text_chars(text), strlen(text_chars(text)) + 1);
    text_free(text);
    return kept ? kept : "";
}

// ---- Names ----

static void add_key(Text *key, const char *domain, const char *name, const char *overload) {
    domain = is_standard_domain(domain) ? "" : domain;
    text_add(key, "%zu:%s%zu:%s%s", strlen(domain), domain, strlen(or_empty(name)), or_empty(name), or_empty(overload));
}

// ONNX's own operators cannot be redefined.
static int find_function(Inliner *inliner, const Pb__Node *node) {
    Text key = {0};
    add_key(&key, node->domain, node->kind, node->overload);
    spend(inliner, strlen(text_chars(&key)));
    const int found =
        scope_check_memory(inliner->scope, !key.failed) ? find_number(inliner->functions, key.chars) : ABSENT;
    text_free(&key);
    return found != ABSENT && is_standard_domain(node->domain) && operator_find(or_empty(node->kind)) ? ABSENT : found;
}

// As in "Block#3/sum".
static char *local_name(Inliner *inliner, const Frame *frame, const char *name) {
    Text text = {0};
    if (frame && *or_empty(name))
        text_add(&text, "%s#%d/", or_empty(frame->function->name), frame->serial);
    text_add(&text, "%s", or_empty(name));
    return keep_text(inliner, &text);
}

static char *value_name(Inliner *inliner, const Frame *frame, const char *name) {
    const char *bound =
        frame && spend(inliner, strlen(or_empty(name))) ? dict_get_string(frame->ports, or_empty(name)) : NULL;
    return bound ? local_name(inliner, NULL, bound) : local_name(inliner, frame, name);
}

static char **value_names(Inliner *inliner, const Frame *frame, char *const *names, size_t count) {
    char **renamed = (char **)allocate(inliner, count, sizeof *renamed);
    for (size_t i = 0; i < count && !inliner->scope->error; i++)
        renamed[i] = value_name(inliner, frame, names[i]);
    return renamed;
}

// ---- Copying ----

static void expand_nodes(Inliner *inliner, const Frame *frame, Pb__Node *const *nodes, size_t count, NodeList *list);

static Pb__Port **copy_ports(Inliner *inliner, const Frame *frame, Pb__Port *const *ports, size_t count) {
    Pb__Port **copies = (Pb__Port **)allocate(inliner, count, sizeof *copies);
    for (size_t i = 0; i < count && spend(inliner, protobuf_c_message_get_packed_size(&ports[i]->base)); i++)
        if ((copies[i] = copy_of(inliner, ports[i], sizeof(Pb__Port))))
            copies[i]->name = value_name(inliner, frame, ports[i]->name);
    return copies;
}

static Pb__Tensor **copy_initializers(Inliner *inliner, const Frame *frame, Pb__Tensor *const *tensors, size_t count) {
    Pb__Tensor **copies = (Pb__Tensor **)allocate(inliner, count, sizeof *copies);
    for (size_t i = 0; i < count && spend(inliner, protobuf_c_message_get_packed_size(&tensors[i]->base)); i++)
        if ((copies[i] = copy_of(inliner, tensors[i], sizeof(Pb__Tensor))))
            copies[i]->name = value_name(inliner, frame, tensors[i]->name);
    return copies;
}

// Null if the scope fails.
static Pb__Graph *expand_graph(Inliner *inliner, const Frame *frame, const Pb__Graph *from) {
    Pb__Graph *graph = copy_of(inliner, from, sizeof *from);
    if (!graph)
        return NULL;
    if (frame) // among them are the declared types of values, under their old names
        graph->base.n_unknown_fields = 0;
    graph->n_sparse_initializers = MIN(graph->n_sparse_initializers, 1); // which is enough to be refused
    graph->inputs = copy_ports(inliner, frame, from->inputs, from->n_inputs);
    graph->outputs = copy_ports(inliner, frame, from->outputs, from->n_outputs);
    graph->initializers = copy_initializers(inliner, frame, from->initializers, from->n_initializers);
    NodeList list = {0};
    expand_nodes(inliner, frame, from->nodes, from->n_nodes, &list);
    graph->n_nodes = (size_t)list.count;
    graph->nodes = (Pb__Node **)copy_of(inliner, (void *)list.items, graph->n_nodes * sizeof *list.items);
    free((void *)list.items);
    return graph;
}

// Null for a reference to an attribute that neither the call nor a default gives.
static Pb__Attribute *copy_attribute(Inliner *inliner, const Frame *frame, const Pb__Attribute *own) {
    const Pb__Attribute *from = own;
    if (frame && *or_empty(own->reference) && spend(inliner, strlen(own->reference) + strlen(or_empty(own->name)))) {
        const int position = find_number(frame->attributes, own->reference), given = (int)frame->node->n_attributes;
        if (position == ABSENT)
            return NULL;
        from = position < given ? frame->node->attributes[position] : frame->function->defaults[position - given];
        frame = position < given ? NULL : frame; // a caller's subgraph has its final names
    }
    Pb__Attribute *copy = copy_of(inliner, from, sizeof *from);
    if (!copy)
        return NULL;
    copy->name = own->name;
    copy->graph = NULL;
    spend(inliner, protobuf_c_message_get_packed_size(&copy->base)); // the loader reads each copy's values anew
    copy->graph = from->graph ? expand_graph(inliner, frame, from->graph) : NULL;
    return copy;
}

// Null if the scope fails.
static Pb__Node *copy_node(Inliner *inliner, const Frame *frame, const Pb__Node *from) {
    REQUIRE(inliner->scope, inliner->nodes++ < MAX_NODES, BK_ERROR_FORMAT,
            "its functions expand to more than the limit of %d nodes", MAX_NODES);
    Pb__Node *node = copy_of(inliner, from, sizeof *from);
    if (!node)
        return NULL;
    node->name = local_name(inliner, frame, from->name);
    node->inputs = value_names(inliner, frame, from->inputs, from->n_inputs);
    node->outputs = value_names(inliner, frame, from->outputs, from->n_outputs);
    node->attributes = (Pb__Attribute **)allocate(inliner, from->n_attributes, sizeof *node->attributes);
    node->n_attributes = 0;
    for (size_t i = 0; i < from->n_attributes && !inliner->scope->error; i++)
        if ((node->attributes[node->n_attributes] = copy_attribute(inliner, frame, from->attributes[i])))
            node->n_attributes++;
    return inliner->scope->error ? NULL : node;
}

// ---- Calls ----

// 0 if they do not name ONNX's own domain.
static int64_t standard_opset(Pb__Opset *const *opsets, size_t count) {
    int64_t version = 0;
    for (size_t i = 0; i < count; i++)
        version = is_standard_domain(opsets[i]->domain) ? opsets[i]->version : version;
    return version;
}

// Inlined nodes are read in the model's opset. A valid file's operators mean the same in it as in their function's.
static void check_opset(Inliner *inliner, const Pb__Function *function, const Pb__Node *node) {
    static const struct {
        const char *kinds;
        int opset; // in which a node that looks the same began to mean something else
    } changes[] = {
        {"PRelu", 7}, {"Dropout", 10}, {"OneHot Resize", 11}, {"Hardmax LogSoftmax Softmax", 13}, {"RoiAlign", 16},
        {"DFT", 20},  {"Mod", 28}};
    const int64_t own = standard_opset(function->opsets, function->n_opsets);
    spend(inliner, function->n_opsets);
    for (int i = 0; own && i < COUNT_OF(changes); i++)
        REQUIRE(inliner->scope,
                (own < changes[i].opset) == (inliner->opset < changes[i].opset) ||
                    !is_listed(changes[i].kinds, or_empty(node->kind)),
                BK_ERROR_FORMAT, "its %s of opset %" PRId64 " differs from that of the model's opset %" PRId64,
                node->kind, own, inliner->opset);
}

static void bind_port(Inliner *inliner, Dict *names, const char *name, const char *value) {
    if (spend(inliner, sizeof(DictEntry) + strlen(name) + strlen(value)))
        scope_check(inliner->scope, dict_set_string(names, name, value));
}

static void bind_attributes(Inliner *inliner, const Frame *frame, Pb__Attribute *const *attributes, size_t count,
                            size_t first) {
    for (size_t i = 0; i < count && spend(inliner, sizeof(DictEntry) + strlen(or_empty(attributes[i]->name))); i++)
        set_number(inliner->scope, frame->attributes, attributes[i]->name, (int)(first + i));
}

static void add_identity(Inliner *inliner, const char *input, char **output, NodeList *list) {
    Pb__Node node = PB__NODE__INIT;
    node.kind = "Identity";
    node.n_inputs = node.n_outputs = 1;
    node.inputs = (char **)&input;
    node.outputs = output;
    Pb__Node *copy = copy_node(inliner, NULL, &node);
    scope_check_memory(inliner->scope, ARRAY_PUSH(list, copy));
}

static void bind_ports(Inliner *inliner, const Frame *frame, NodeList *list) {
    const Pb__Function *function = frame->function;
    const Pb__Node *node = frame->node;
    REQUIRE(inliner->scope, node->n_inputs <= function->n_inputs && node->n_outputs <= function->n_outputs,
            BK_ERROR_FORMAT, "it has %zu inputs and %zu outputs, but is called with %zu and %zu", function->n_inputs,
            function->n_outputs, node->n_inputs, node->n_outputs);
    for (size_t i = 0; i < function->n_inputs && !inliner->scope->error; i++)
        if (spend(inliner, 1) && *function->inputs[i])
            bind_port(inliner, frame->ports, function->inputs[i], i < node->n_inputs ? node->inputs[i] : "");
    for (size_t i = 0; i < node->n_outputs && !inliner->scope->error; i++) {
        const char *taken = dict_get_string(frame->ports, function->outputs[i]); // by an input or another output
        if (*node->outputs[i] && taken)
            add_identity(inliner, taken, &node->outputs[i], list);
        else if (*node->outputs[i] && *function->outputs[i])
            bind_port(inliner, frame->ports, function->outputs[i], node->outputs[i]);
    }
}

static void expand_call(Inliner *inliner, int position, const Pb__Node *node, NodeList *list) {
    Scope *scope = inliner->scope;
    const Pb__Function *function = inliner->model->functions[position];
    const Frame frame = {function, node, inliner->calls++, dict_new(), dict_new()};
    if (scope_check_memory(scope, frame.ports && frame.attributes) &&
        REQUIRE(scope, !inliner->is_open[position], BK_ERROR_FORMAT, "it calls itself")) {
        bind_attributes(inliner, &frame, function->defaults, function->n_defaults, node->n_attributes);
        bind_attributes(inliner, &frame, node->attributes, node->n_attributes, 0);
        bind_ports(inliner, &frame, list);
        inliner->is_open[position] = true;
        expand_nodes(inliner, &frame, function->nodes, function->n_nodes, list);
        inliner->is_open[position] = false;
    }
    release(frame.ports);
    release(frame.attributes);
    scope->error = error_prefix(scope->error, "function \"%s\"", or_empty(function->name));
}

static void expand_nodes(Inliner *inliner, const Frame *frame, Pb__Node *const *nodes, size_t count, NodeList *list) {
    REQUIRE(inliner->scope, inliner->nesting < MAX_NESTING, BK_ERROR_FORMAT,
            "calls and subgraphs nest deeper than the limit of %d", MAX_NESTING);
    inliner->nesting++;
    for (size_t i = 0; i < count && !inliner->scope->error; i++) {
        Pb__Node *node = copy_node(inliner, frame, nodes[i]);
        const int function = find_function(inliner, nodes[i]);
        if (frame && function == ABSENT)
            check_opset(inliner, frame->function, nodes[i]);
        if (node && function != ABSENT)
            expand_call(inliner, function, node, list);
        else
            scope_check_memory(inliner->scope, ARRAY_PUSH(list, node));
    }
    inliner->nesting--;
}

// ---- The model ----

static void index_functions(Inliner *inliner) {
    for (size_t i = 0; i < inliner->model->n_functions && !inliner->scope->error; i++) {
        const Pb__Function *function = inliner->model->functions[i];
        Text key = {0};
        add_key(&key, function->domain, function->name, function->overload);
        if (scope_check_memory(inliner->scope, !key.failed) &&
            REQUIRE(inliner->scope, find_number(inliner->functions, key.chars) == ABSENT, BK_ERROR_FORMAT,
                    "two functions are named \"%s\"", or_empty(function->name)))
            set_number(inliner->scope, inliner->functions, key.chars, (int)i);
        text_free(&key);
    }
}

// The model takes on the domains that only its functions name.
static void merge_opsets(Scope *scope, Pb__Model *model) {
    size_t room = model->n_opsets, count = 0;
    for (size_t i = 0; i < model->n_functions; i++)
        room += model->functions[i]->n_opsets;
    Pb__Opset **merged = (Pb__Opset **)scope_allocate(scope, room, sizeof *merged);
    Dict *named = scope_own(scope, dict_new());
    for (size_t i = 0; i <= model->n_functions && !scope->error; i++) {
        Pb__Opset **opsets = i ? model->functions[i - 1]->opsets : model->opsets;
        for (size_t k = 0; k < (i ? model->functions[i - 1]->n_opsets : model->n_opsets); k++) {
            const char *domain = is_standard_domain(opsets[k]->domain) ? "" : opsets[k]->domain;
            if (!i || find_number(named, domain) == ABSENT)
                merged[count++] = opsets[k];
            set_number(scope, named, domain, 0);
        }
    }
    model->opsets = merged;
    model->n_opsets = count;
}

void inline_functions(Scope *scope, Pb__Model *model) {
    if (!model->n_functions)
        return;
    Inliner inliner = {scope, model, scope_own(scope, dict_new()),
                       scope_allocate(scope, model->n_functions, sizeof(bool)),
                       .bytes_left = (int64_t)pb__model__get_packed_size(model) + SPARE_BYTES};
    merge_opsets(scope, model);
    inliner.opset = standard_opset(model->opsets, model->n_opsets);
    index_functions(&inliner);
    model->graph = expand_graph(&inliner, NULL, model->graph);
    model->n_functions = 0;
}
