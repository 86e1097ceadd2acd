// The autograd nodes behind a call's results: copied at capture, and made again by each replay.
#include "core/plan/capture/capture.h"

typedef struct {
    Scope *scope;
    Capture *capture;
    Table own;     // from a node that the call made to its position in the history
    Table outside; // from an older node to the first guard whose tensor it made
} HistoryCopier;

static EdgeRef link_of(const HistoryCopier *copier, Edge edge) {
    const Capture *capture = copier->capture;
    EdgeRef link = {edge.node ? table_find(&copier->own, edge.node) : -1, edge.output, -1};
    if (edge.leaf)
        link.guard = table_find(&capture->guard_ids,
                                edge.leaf); // -1 for a leaf that the call made, whose gradient nobody can read
    if (!edge.node || link.node >= 0)
        return link;
    const Guard *guards = capture->entry->guards.items;
    for (int i = table_find(&copier->outside, edge.node); i >= 0 && i < capture->entry->guards.count; i++)
        if (guards[i].edge.node == edge.node && guards[i].edge.output == edge.output)
            return (EdgeRef){-1, 0, i};
    return (EdgeRef){-1, 0, LOST};
}

static void copy_node(HistoryCopier *copier, const Node *node) {
    Scope *scope = copier->scope;
    History *history = &copier->capture->entry->history;
    const NodeTemplate template = {node_copy(scope, node), history->links.count, history->saved.count};
    if (!template.model || !scope_check_memory(scope, ARRAY_PUSH(&history->nodes, template)))
        return;
    retain(template.model);
    for (int i = 0; i < node->input_count; i++)
        scope_check_memory(scope, ARRAY_PUSH(&history->links, link_of(copier, node->edges[i])));
    for (const Saved *saved = node->saved; saved < node->saved + node->saved_count; saved++) {
        const Storage *storage = saved->value ? saved->value->storage : NULL;
        const SavedTemplate value = {capture_describe(scope, copier->capture, saved->value),
                                     link_of(copier, saved->edge), saved->own_output,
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
        if (history->links.items[i].guard == LOST)
            return false;
    for (int i = 0; i < history->saved.count; i++) {
        const SavedTemplate *saved = &history->saved.items[i];
        if (saved->link.guard == LOST || (saved->value.kind == TENSOR_RANDOM_KEY && saved->value.value.integer < 0))
            return false;
    }
    return true;
}

const char *copy_history(Scope *scope, Capture *capture, Tensors results) {
    PlanEntry *entry = capture->entry;
    Node **heads = scope_allocate(scope, (size_t)results.count, sizeof(Node *));
    for (int i = 0; heads && i < results.count; i++)
        heads[i] = edge_of(scope, results.items[i]).node;
    Nodes nodes = heads ? nodes_behind(scope, heads, results.count, capture->observer.first_node) : (Nodes){0};
    HistoryCopier copier = {scope, capture};
    for (int i = entry->guards.count - 1; i >= 0 && nodes.count; i--)
        if (entry->guards.items[i].edge.node)
            scope_check_memory(scope, table_put(&copier.outside, entry->guards.items[i].edge.node, i));
    const char *obstacle = NULL;
    for (int i = nodes.count - 1; i >= 0 && !scope->error; i--) {
        obstacle = obstacle || capture->segment->strict ? obstacle : node_obstacle(nodes.items[i]);
        scope_check_memory(scope, table_put(&copier.own, nodes.items[i], entry->history.nodes.count));
        copy_node(&copier, nodes.items[i]);
    }
    for (int i = 0; i < results.count && !scope->error; i++) {
        const int guard = table_find(&capture->guard_ids, results.items[i]);
        const EdgeRef link = guard >= 0 ? (EdgeRef){-1, 0, guard} : link_of(&copier, edge_of(scope, results.items[i]));
        scope_check_memory(scope, ARRAY_PUSH(&entry->history.results, link));
    }
    for (int i = 0; i < nodes.count && capture->segment->strict; i++)
        node_spend(nodes.items[i]); // what they hold must not count as state that the function keeps
    free(nodes.items);
    table_free(&copier.own);
    table_free(&copier.outside);
    return is_whole(&entry->history) ? obstacle : "returns a history that leads to tensors which it was not given";
}

static Edge held_edge(Scope *scope, const Match *match, Node *const *nodes, EdgeRef link) {
    const Edge edge = link.node >= 0    ? (Edge){nodes[link.node], NULL, link.output}
                      : link.guard >= 0 ? edge_of(scope, match->found[link.guard])
                                        : (Edge){0};
    return (Edge){retain(edge.node), retain(edge.leaf), edge.output};
}

static void fill_node(Scope *scope, const History *history, const Match *match, Node *const *nodes, int position) {
    const NodeTemplate *template = &history->nodes.items[position];
    Node *node = nodes[position];
    for (int i = 0; i < node->input_count; i++)
        node->edges[i] = held_edge(scope, match, nodes, history->links.items[template->first_link + i]);
    for (int i = 0; i < node->saved_count; i++) {
        const SavedTemplate *saved = &history->saved.items[template->first_saved + i];
        Tensor *value = rebuild_tensor(scope, match, &saved->value);
        if (value && !scope->error)
            node->saved[i] = (Saved){retain(value), value->storage ? value->storage->version - saved->age : 0,
                                     held_edge(scope, match, nodes, saved->link), saved->own_output};
    }
}

void rebuild_history(Scope *scope, const Plan *plan, const PlanEntry *entry, const Match *match, Tensor **outputs) {
    const History *history = &entry->history;
    Node **nodes = history->nodes.count ? scope_allocate(scope, (size_t)history->nodes.count, sizeof(Node *)) : NULL;
    const CallStamp stamp = nodes ? new_stamp(plan->routines) : (CallStamp){0};
    // A view of an argument may get a node here, which must be older than those that lead to it.
    for (int i = 0; nodes && i < entry->guards.count; i++)
        edge_of(scope, match->found[i]);
    for (int i = 0; nodes && i < history->nodes.count && (nodes[i] = node_copy(scope, history->nodes.items[i].model));
         i++) {
        nodes[i]->stamp = stamp;
        retain(stamp.routines);
        fill_node(scope, history, match, nodes, i);
    }
    for (int i = 0; i < history->results.count && !scope->error; i++) {
        const EdgeRef link = history->results.items[i];
        if (nodes && link.node >= 0) {
            outputs[i]->node = retain(nodes[link.node]);
            outputs[i]->output = link.output;
        } else if (link.guard >= 0 && tracks_gradients(scope, TENSORS(match->found[link.guard]))) {
            Node *node = node_new(scope, "alias", pass_rule, TENSORS(match->found[link.guard]), 1, 0, 0);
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
