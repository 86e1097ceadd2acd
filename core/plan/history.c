// The autograd nodes behind a call's results: sketched at capture, and made again by each replay.
#include "core/plan/variant.h"

typedef struct {
    Scope *scope;
    Capture *capture;
    Table own, outside; // the position of each node of the call's own, and the first witness that each other one made
} Sketcher;

static Link link_of(const Sketcher *sketcher, Edge edge) {
    const Capture *capture = sketcher->capture;
    Link link = {edge.node ? table_find(&sketcher->own, edge.node) : -1, edge.output, -1};
    if (edge.leaf)
        link.witness = table_find(&capture->witnesses, edge.leaf); // no one can ask a leaf of the call's own
    if (!edge.node || link.node >= 0)
        return link;
    const Witness *witnesses = capture->variant->witnesses.items;
    for (int i = table_find(&sketcher->outside, edge.node); i >= 0 && i < capture->variant->witnesses.count; i++)
        if (witnesses[i].edge.node == edge.node && witnesses[i].edge.output == edge.output)
            return (Link){-1, 0, i};
    return (Link){-1, 0, LOST};
}

static void sketch_node(Sketcher *sketcher, const Node *node) {
    Scope *scope = sketcher->scope;
    History *history = &sketcher->capture->variant->history;
    const NodeSketch sketch = {node_copy(scope, node), history->links.count, history->saved.count};
    if (!sketch.model || !scope_check_memory(scope, ARRAY_PUSH(&history->nodes, sketch)))
        return;
    retain(sketch.model);
    for (int i = 0; i < node->input_count; i++)
        scope_check_memory(scope, ARRAY_PUSH(&history->links, link_of(sketcher, node->edges[i])));
    for (const Saved *saved = node->saved; saved < node->saved + node->saved_count; saved++) {
        const Storage *storage = saved->value ? saved->value->storage : NULL;
        const SavedSketch value = {capture_sight(scope, sketcher->capture, saved->value),
                                   link_of(sketcher, saved->edge), saved->own_output,
                                   storage ? storage->version - saved->version : 0};
        scope_check_memory(scope, ARRAY_PUSH(&history->saved, value));
    }
}

static const char *node_obstacle(const Node *node) {
    for (int i = 0; i < node->output_count; i++)
        if (node->sinks[i])
            return "retains a gradient";
    return node->attachment && !node->spent ? "leaves a custom function in its results' history" : NULL;
}

static bool is_whole(const History *history) {
    for (int i = 0; i < history->links.count; i++)
        if (history->links.items[i].witness == LOST)
            return false;
    for (int i = 0; i < history->saved.count; i++) {
        const SavedSketch *saved = &history->saved.items[i];
        if (saved->link.witness == LOST || (saved->value.kind == TENSOR_RANDOM_KEY && saved->value.value.integer < 0))
            return false;
    }
    return true;
}

const char *sketch_history(Scope *scope, Capture *capture, Tensors results) {
    Variant *variant = capture->variant;
    Node **heads = scope_allocate(scope, (size_t)results.count, sizeof(Node *));
    for (int i = 0; heads && i < results.count; i++)
        heads[i] = edge_of(scope, results.items[i]).node;
    Nodes nodes = heads ? nodes_behind(scope, heads, results.count, capture->first_node) : (Nodes){0};
    Sketcher sketcher = {scope, capture};
    for (int i = variant->witnesses.count - 1; i >= 0 && nodes.count; i--)
        if (variant->witnesses.items[i].edge.node)
            scope_check_memory(scope, table_put(&sketcher.outside, variant->witnesses.items[i].edge.node, i));
    const char *obstacle = NULL;
    for (int i = nodes.count - 1; i >= 0 && !scope->error; i--) {
        obstacle = obstacle || capture->segment->strict ? obstacle : node_obstacle(nodes.items[i]);
        scope_check_memory(scope, table_put(&sketcher.own, nodes.items[i], variant->history.nodes.count));
        sketch_node(&sketcher, nodes.items[i]);
    }
    for (int i = 0; i < results.count && !scope->error; i++) {
        const int witness = table_find(&capture->witnesses, results.items[i]);
        const Link link = witness >= 0 ? (Link){-1, 0, witness} : link_of(&sketcher, edge_of(scope, results.items[i]));
        scope_check_memory(scope, ARRAY_PUSH(&variant->history.results, link));
    }
    for (int i = 0; i < nodes.count && capture->segment->strict; i++)
        node_spend(nodes.items[i]); // what they hold must not count as state that the function keeps
    free(nodes.items);
    table_free(&sketcher.own);
    table_free(&sketcher.outside);
    return is_whole(&variant->history) ? obstacle : "returns a history that leads to tensors which it was not given";
}

static Edge held_edge(Scope *scope, const Match *match, Node *const *nodes, Link link) {
    const Edge edge = link.node >= 0      ? (Edge){nodes[link.node], NULL, link.output}
                      : link.witness >= 0 ? edge_of(scope, match->found[link.witness])
                                          : (Edge){0};
    return (Edge){retain(edge.node), retain(edge.leaf), edge.output};
}

static void fill_node(Scope *scope, const History *history, const Match *match, Node *const *nodes, int position) {
    const NodeSketch *sketch = &history->nodes.items[position];
    Node *node = nodes[position];
    for (int i = 0; i < node->input_count; i++)
        node->edges[i] = held_edge(scope, match, nodes, history->links.items[sketch->first_link + i]);
    for (int i = 0; i < node->saved_count; i++) {
        const SavedSketch *saved = &history->saved.items[sketch->first_saved + i];
        Tensor *value = variant_show(scope, match, &saved->value);
        if (value && !scope->error)
            node->saved[i] = (Saved){retain(value), value->storage ? value->storage->version - saved->age : 0,
                                     held_edge(scope, match, nodes, saved->link), saved->own_output};
    }
}

void rebuild_history(Scope *scope, const Plan *plan, const Variant *variant, const Match *match, Tensor **outputs) {
    const History *history = &variant->history;
    Node **nodes = history->nodes.count ? scope_allocate(scope, (size_t)history->nodes.count, sizeof(Node *)) : NULL;
    const CallStamp stamp = nodes ? replay_stamp(plan) : (CallStamp){0};
    // A view of an argument may get a node here, which must be older than those that lead to it.
    for (int i = 0; nodes && i < variant->witnesses.count; i++)
        edge_of(scope, match->found[i]);
    for (int i = 0; nodes && i < history->nodes.count && (nodes[i] = node_copy(scope, history->nodes.items[i].model));
         i++) {
        nodes[i]->stamp = (CallStamp){retain(stamp.routines), stamp.call};
        fill_node(scope, history, match, nodes, i);
    }
    for (int i = 0; i < history->results.count && !scope->error; i++) {
        const Link link = history->results.items[i];
        if (nodes && link.node >= 0) {
            outputs[i]->node = retain(nodes[link.node]);
            outputs[i]->output = link.output;
        } else if (link.witness >= 0 && is_recording(scope, TENSORS(match->found[link.witness]))) {
            Node *node = node_new(scope, "alias", pass_rule, TENSORS(match->found[link.witness]), 1, 0, 0);
            if (node)
                node_attach(node, &outputs[i]);
        }
    }
}

void history_free(History *history) {
    for (int i = 0; i < history->nodes.count; i++)
        release(history->nodes.items[i].model);
    free(history->nodes.items);
    free(history->links.items);
    free(history->saved.items);
    free(history->results.items);
}
