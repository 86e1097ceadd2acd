#include "core/autograd/node.h"

static _Atomic uint64_t next_sequence = 1;

uint64_t node_sequence_now(void) { return next_sequence; }

// Nodes that die go on a list rather than the stack, since a graph may be any depth.
static void drop_edge(Edge *edge, Node **dead) {
    Node *node = edge->node;
    if (node && atomic_fetch_sub(&node->object.references, 1) == 1) {
        node->next_dead = *dead;
        *dead = node;
    }
    release(edge->leaf);
    *edge = (Edge){0};
}

static void drop_saved(Node *node, Node **dead) {
    for (int i = 0; i < node->saved_count; i++) {
        release(node->saved[i].value);
        node->saved[i].value = NULL;
        drop_edge(&node->saved[i].edge, dead);
    }
}

static void destroy_nodes(void *first) {
    for (Node *dead = first; dead;) {
        Node *node = dead;
        dead = node->next_dead;
        drop_saved(node, &dead);
        for (int i = 0; i < node->input_count; i++)
            drop_edge(&node->edges[i], &dead);
        for (int i = 0; i < node->output_count; i++)
            release(node->sinks[i]);
        release(node->hooks);
        release(node->attachment);
        release(node->stamp.routines);
        free(node);
    }
}

static const ObjectKind node_kind = {"node", destroy_nodes};

void node_spend(Node *node) {
    bool holds_values = false; // a node that saved none can be passed again
    for (int i = 0; i < node->saved_count; i++)
        holds_values |= node->saved[i].value && node->saved[i].value->storage;
    if (!holds_values)
        return;
    Node *dead = NULL;
    node->spent = true;
    drop_saved(node, &dead);
    destroy_nodes(dead);
}

bool needs_grad(const Tensor *tensor) {
    return tensor && (tensor->requires_grad || tensor->node || (view_is_stale(tensor) && tensor->base->node));
}

bool tracks_gradients(const Scope *scope, Tensors inputs) {
    for (int i = 0; i < inputs.count && scope->context->modes[BK_MODE_GRAD]; i++)
        if (needs_grad(inputs.items[i]))
            return true;
    return false;
}

Edge edge_of(Scope *scope, Tensor *tensor) {
    if (!tensor)
        return (Edge){0};
    capture_touch(scope, tensor);
    if (view_is_stale(tensor))
        refresh_view(scope, tensor);
    if (tensor->node)
        return (Edge){tensor->node, NULL, tensor->output};
    return (Edge){NULL, tensor->requires_grad ? tensor : NULL};
}

static Edge held(Edge edge) { return (Edge){retain(edge.node), retain(edge.leaf), edge.output}; }

static Node *blank_node(Scope *scope, int input_count, int output_count, int saved_count, size_t payload_bytes) {
    const size_t bytes = sizeof(Node) + (size_t)input_count * (sizeof(Edge) + sizeof(Spec)) +
                         (size_t)saved_count * sizeof(Saved) + (size_t)output_count * sizeof(Tensor *);
    Node *node = scope->error ? NULL : scope_own(scope, object_new(&node_kind, bytes + payload_bytes));
    if (!node)
        return NULL;
    node->input_count = input_count;
    node->output_count = output_count;
    node->saved_count = saved_count;
    node->edges = (Edge *)(node + 1);
    node->specs = (Spec *)(node->edges + input_count);
    node->saved = (Saved *)(node->specs + input_count);
    node->sinks = (Tensor **)(node->saved + saved_count);
    node->payload = node->sinks + output_count;
    node->payload_bytes = payload_bytes;
    return node;
}

Node *node_new(Scope *scope, const char *name, Rule rule, Tensors inputs, int output_count, int saved_count,
               size_t payload_bytes) {
    Node *node = blank_node(scope, inputs.count, output_count, saved_count, payload_bytes);
    if (!node)
        return NULL;
    node->name = name;
    node->rule = rule;
    if (scope->context->observer) {
        node->stamp = scope->context->observer->stamp;
        retain(node->stamp.routines);
    }
    for (int i = 0; i < inputs.count; i++) {
        node->edges[i] = held(edge_of(scope, inputs.items[i]));
        if (inputs.items[i])
            node->specs[i] = spec_of(inputs.items[i]);
    }
    node->sequence = next_sequence++;
    return scope->error ? NULL : node;
}

Node *node_copy(Scope *scope, const Node *model) {
    Node *node = blank_node(scope, model->input_count, model->output_count, model->saved_count, model->payload_bytes);
    if (!node)
        return NULL;
    node->name = model->name;
    node->rule = model->rule;
    node->spent = model->spent;
    node->attachment = retain(model->attachment);
    memcpy(node->specs, model->specs, (size_t)model->input_count * sizeof(Spec));
    memcpy(node->payload, model->payload, model->payload_bytes);
    node->sequence = next_sequence++;
    return node;
}

void node_attach(Node *node, Tensor *const *outputs) {
    for (int i = 0; i < node->output_count; i++) {
        Tensor *output = outputs[i];
        if (!output || !dtype_is_float(output->dtype))
            continue;
        Node *old = output->node;
        output->node = retain(node);
        output->output = i;
        release(old);
    }
}

void node_save(Scope *scope, Node *node, int slot, Tensor *tensor) {
    Tensor *value = tensor ? detach(scope, tensor) : NULL;
    if (!value || scope->error)
        return;
    Saved *saved = &node->saved[slot];
    saved->value = retain(value);
    saved->version = value->storage ? value->storage->version : 0;
    if (tensor->node == node)
        saved->own_output = tensor->output + 1;
    else
        saved->edge = held(edge_of(scope, tensor));
}

void pass_rule(Scope *scope, const Backward *step) {
    (void)scope;
    for (int i = 0; i < step->node->input_count; i++)
        step->grads[i] = step->dy[0];
}

Tensor *node_unpack(Scope *scope, Node *node, int slot) {
    const Saved *saved = &node->saved[slot];
    const Edge edge = saved->own_output ? (Edge){node, NULL, saved->own_output - 1} : saved->edge;
    if (!saved->value || !scope->context->modes[BK_MODE_GRAD] || !(edge.node || edge.leaf))
        return saved->value;
    Tensor *tensor = detach(scope, saved->value);
    // The leaf itself would not do, since its data may have been replaced.
    Node *history = edge.leaf ? node_new(scope, "saved", pass_rule, TENSORS(edge.leaf), 1, 0, 0) : edge.node;
    if (!scope->error) {
        tensor->node = retain(history);
        tensor->output = edge.output;
    }
    return tensor;
}

// A heap with the newest node on top.
static bool heap_push(Nodes *heap, Node *node) {
    if (!ARRAY_PUSH(heap, node))
        return false;
    int at = heap->count - 1;
    for (; at && heap->items[(at - 1) / 2]->sequence < node->sequence; at = (at - 1) / 2)
        heap->items[at] = heap->items[(at - 1) / 2];
    heap->items[at] = node;
    return true;
}

static Node *heap_pop(Nodes *heap) {
    Node *top = heap->items[0], *last = heap->items[--heap->count];
    int at = 0;
    for (int child = 1; child < heap->count; at = child, child = 2 * child + 1) {
        child += child + 1 < heap->count && heap->items[child + 1]->sequence > heap->items[child]->sequence;
        if (heap->items[child]->sequence <= last->sequence)
            break;
        heap->items[at] = heap->items[child];
    }
    heap->items[at] = last;
    return top;
}

// Visiting by age brings a node's repeats together, so no marks are left on nodes that other threads may share.
Nodes nodes_behind(Scope *scope, Node *const *roots, int count, uint64_t floor) {
    Nodes heap = {0}, found = {0};
    bool fits = true;
    for (int i = 0; i < count; i++)
        fits = fits && (!roots[i] || heap_push(&heap, roots[i]));
    while (fits && heap.count) {
        Node *node = heap_pop(&heap);
        if (node->sequence < floor || (found.count && found.items[found.count - 1] == node))
            continue;
        fits = ARRAY_PUSH(&found, node);
        for (int i = 0; i < node->input_count; i++)
            fits = fits && (!node->edges[i].node || heap_push(&heap, node->edges[i].node));
    }
    free(heap.items);
    scope_check_memory(scope, fits);
    return found;
}
