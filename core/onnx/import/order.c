// Puts a graph's nodes in an order that can run. The format asks writers to do that, but converters append their own.
#include "core/onnx/import/model.h"

typedef enum { UNSEEN, WAITING, PLACED } Progress;

typedef struct {
    Progress progress;
    int next_need, needs_end; // positions in Sorter.needs
    int waiter;               // the node that is waiting for this one, or ABSENT
} Entry;

typedef struct {
    Scope *scope;
    Dict *producers;  // the position of the node that gives each name
    ARRAY(int) needs; // the nodes whose outputs each node reads, node after node
} Sorter;

// The names that a subgraph, and those around it, define for themselves.
typedef struct Locals {
    Dict *names;
    const struct Locals *outer;
} Locals;

static void index_outputs(Scope *scope, Dict *producers, const Pb__Graph *graph) {
    for (size_t i = 0; i < graph->n_nodes; i++)
        for (size_t k = 0; k < graph->nodes[i]->n_outputs; k++)
            if (*graph->nodes[i]->outputs[k])
                set_number(scope, producers, graph->nodes[i]->outputs[k], (int)i);
}

static void need_name(Sorter *sorter, const Locals *locals, const char *name) {
    const int producer = find_number(sorter->producers, name);
    if (producer == ABSENT)
        return;
    for (; locals; locals = locals->outer)
        if (find_number(locals->names, name) != ABSENT)
            return;
    scope_check_memory(sorter->scope, ARRAY_PUSH(&sorter->needs, producer));
}

static void list_needs(Sorter *sorter, const Locals *locals, const Pb__Node *node);

// A subgraph reads values of the graphs around it without naming them as inputs of its node.
static void list_subgraph_needs(Sorter *sorter, const Locals *outer, const Pb__Graph *graph) {
    Scope *scope = sorter->scope;
    const Locals locals = {dict_new(), outer};
    if (!scope_check_memory(scope, locals.names)) {
        release(locals.names);
        return;
    }
    index_outputs(scope, locals.names, graph);
    for (size_t i = 0; i < graph->n_inputs; i++)
        set_number(scope, locals.names, graph->inputs[i]->name, 0);
    for (size_t i = 0; i < graph->n_initializers; i++)
        set_number(scope, locals.names, graph->initializers[i]->name, 0);
    for (size_t i = 0; i < graph->n_nodes; i++)
        list_needs(sorter, &locals, graph->nodes[i]);
    for (size_t i = 0; i < graph->n_outputs; i++)
        need_name(sorter, &locals, graph->outputs[i]->name);
    release(locals.names);
}

static void list_needs(Sorter *sorter, const Locals *locals, const Pb__Node *node) {
    for (size_t i = 0; i < node->n_inputs; i++)
        need_name(sorter, locals, node->inputs[i]);
    for (size_t i = 0; i < node->n_attributes; i++)
        if (node->attributes[i]->graph)
            list_subgraph_needs(sorter, locals, node->attributes[i]->graph);
}

// Depth first, so that nodes which are in order stay as they are. Not recursive, since a chain may be long.
static void place_nodes(const Sorter *sorter, const Pb__Graph *graph, Entry *entries, int *order) {
    for (int first = 0; first < (int)graph->n_nodes; first++)
        for (int at = first; at != ABSENT && entries[at].progress != PLACED;) {
            Entry *entry = &entries[at];
            entry->progress = WAITING;
            if (entry->next_need == entry->needs_end) {
                entry->progress = PLACED;
                *order++ = at;
                at = entry->waiter;
                continue;
            }
            const int needed = sorter->needs.items[entry->next_need++];
            if (!REQUIRE(sorter->scope, entries[needed].progress != WAITING, BK_ERROR_FORMAT,
                         "its graph has a cycle: %s node \"%s\" needs its own output", or_empty(graph->nodes[at]->kind),
                         node_label(graph->nodes[at])))
                return;
            if (entries[needed].progress == UNSEEN) {
                entries[needed].waiter = at;
                at = needed;
            }
        }
}

const int *sort_nodes(Scope *outer, const Pb__Graph *graph) {
    int *order = scope_allocate(outer, graph->n_nodes, sizeof *order);
    Scope scope;
    scope_nest(&scope, outer);
    Entry *entries = scope_allocate(&scope, graph->n_nodes, sizeof *entries);
    Sorter sorter = {&scope, scope_own(&scope, dict_new())};
    index_outputs(&scope, sorter.producers, graph);
    for (size_t i = 0; i < graph->n_nodes && !scope.error; i++) {
        entries[i] = (Entry){.next_need = sorter.needs.count, .waiter = ABSENT};
        list_needs(&sorter, NULL, graph->nodes[i]);
        entries[i].needs_end = sorter.needs.count;
    }
    if (order && !scope.error)
        place_nodes(&sorter, graph, entries, order);
    free(sorter.needs.items);
    return scope_check(outer, scope_close(&scope)) ? order : NULL;
}
