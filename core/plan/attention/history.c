// The history of a fused result. Its gradient skips the scores and probabilities, which is wrong for a caller who wants
// theirs. So the result keeps both histories for as long as the capture can still choose: each backward pass inside it
// takes the one that it needs, and before the jobs run, the spelled-out one is dropped if nobody else can reach it.
#include "core/autograd/hooks.h"
#include "core/plan/attention/notes.h"

static Edge held_edge(Scope *scope, Tensor *tensor) {
    const Edge edge = edge_of(scope, tensor);
    return (Edge){retain(edge.node), NULL, edge.output};
}

Tensor *fork_history(Scope *scope, Spotter *spotter, Tensor *fused, Tensor *spelled, uint64_t first_node,
                     Tensor *const *saved) {
    Tensor *result = detach(scope, fused);
    Node *node = tracks_gradients(scope, TENSORS(spelled))
                     ? node_new(scope, tensor_producer(spelled), pass_rule, TENSORS(spelled), 1, 0, 0)
                     : NULL;
    if (!node || !scope_check_memory(scope, ARRAY_RESERVE(&spotter->forks, spotter->forks.count + 1)))
        return result;
    node_attach(node, &result);
    Fork *fork = &spotter->forks.items[spotter->forks.count++];
    *fork = (Fork){retain(node), held_edge(scope, fused), held_edge(scope, spelled), first_node};
    for (int i = 0; i < COUNT_OF(fork->saved); i++)
        reading_take(&fork->saved[i], saved[i]);
    return result;
}

static int position_of(const Nodes *nodes, const Node *node) {
    for (int i = 0; i < nodes->count; i++)
        if (nodes->items[i] == node)
            return i;
    return -1;
}

// The nodes that the fused history skips: those between the scores and the spelled-out product. The caller frees them.
static Nodes skipped_nodes(Scope *scope, const Fork *fork) {
    Nodes behind = fork->first_node ? nodes_behind(scope, &fork->spelled.node, 1, fork->first_node) : (Nodes){0};
    Nodes skipped = {0};
    for (int i = behind.count - 1; i >= 0 && !scope->error; i--) {
        Node *node = behind.items[i];
        bool is_skipped = node->sequence == fork->first_node;
        for (int j = 0; j < node->input_count; j++)
            is_skipped |= position_of(&skipped, node->edges[j].node) >= 0;
        scope_check_memory(scope, !is_skipped || ARRAY_PUSH(&skipped, node));
    }
    free(behind.items);
    return skipped;
}

// Whether one of them retains its gradient or has a hook, or the fused op's inputs have been changed since.
static bool needs_spelled(const Fork *fork, const Nodes *skipped) {
    bool needs = false;
    for (int i = 0; i < skipped->count; i++)
        for (int j = 0; j < skipped->items[i]->output_count; j++)
            needs |= skipped->items[i]->sinks[j] || hooks_exist(skipped->items[i]->hooks);
    for (int i = 0; i < COUNT_OF(fork->saved); i++)
        needs |= !reading_holds(fork->saved[i]);
    return needs;
}

// Whether anything but the fork and the nodes themselves holds one of them.
static bool is_reachable(const Fork *fork, const Nodes *skipped) {
    int64_t others = -1 - (fork->node->edges[0].node == fork->spelled.node);
    for (int i = 0; i < skipped->count; i++) {
        const Node *node = skipped->items[i];
        others += reference_count(node);
        for (int j = 0; j < node->input_count; j++)
            others -= position_of(skipped, node->edges[j].node) >= 0;
        for (int j = 0; j < node->saved_count; j++)
            others -= position_of(skipped, node->saved[j].edge.node) >= 0;
    }
    return others > 0;
}

static void take_history(const Fork *fork, bool spelled) {
    Node *old = fork->node->edges[0].node;
    fork->node->edges[0] = spelled ? fork->spelled : fork->fused;
    retain(fork->node->edges[0].node);
    release(old);
}

// A later pass may differentiate the graph that this one creates by the probabilities.
void spotter_before_backward(Scope *scope, Spotter *spotter, Tensors sources, bool creates_graph) {
    for (int i = 0; spotter && i < spotter->forks.count && !scope->error; i++) {
        const Fork *fork = &spotter->forks.items[i];
        const Nodes skipped = skipped_nodes(scope, fork);
        bool spelled = creates_graph || needs_spelled(fork, &skipped);
        for (int j = 0; j < sources.count; j++)
            spelled |= position_of(&skipped, edge_of(scope, sources.items[j]).node) >= 0;
        take_history(fork, spelled);
        free(skipped.items);
    }
}

// Newest first, since dropping one history may leave an older one unreachable.
void forks_settle(Spotter *spotter) {
    while (spotter->forks.count) {
        const Fork *fork = &spotter->forks.items[--spotter->forks.count];
        Scope scope;
        scope_open(&scope, NULL);
        const Nodes skipped = skipped_nodes(&scope, fork);
        take_history(fork, scope.error || needs_spelled(fork, &skipped) || is_reachable(fork, &skipped));
        release(scope_close(&scope)); // without memory, the spelled-out history is still right
        free(skipped.items);
        release(fork->node);
        release(fork->fused.node);
        release(fork->spelled.node);
        for (int i = 0; i < COUNT_OF(fork->saved); i++)
            release(fork->saved[i].tensor);
    }
}
