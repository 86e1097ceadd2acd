// A graph's memory, and the symbols among its attributes.
#include "core/graph/graph.h"

static void destroy_graph(void *object) {
    OpGraph *graph = object;
    for (int i = 0; i < graph->values.count; i++) {
        release(graph->values.items[i].handle);
        release(graph->values.items[i].constant);
    }
    for (int i = 0; i < graph->calls.count; i++)
        release(graph->calls.items[i].body.owner);
    release(scope_close(&graph->memory));
    free(graph->values.items);
    free(graph->calls.items);
    free(graph->inputs.items);
    free(graph->outputs.items);
    free(graph->attr_symbols.items);
    symbols_free(&graph->symbols);
    table_free(&graph->current);
    table_free(&graph->storages);
    table_free(&graph->numbers);
    free(graph);
}

const ObjectKind graph_kind = {"recording", destroy_graph};

OpGraph *graph_new(Scope *scope) { return scope_own(scope, object_new(&graph_kind, sizeof(OpGraph))); }

void *graph_allocate(Scope *scope, OpGraph *graph, size_t count, size_t item_bytes) {
    void *memory = scope_allocate(&graph->memory, count, item_bytes);
    return scope_check_memory(scope, memory) ? memory : NULL;
}

const char *graph_string(Scope *scope, OpGraph *graph, const char *text) {
    char *copy = *text ? graph_allocate(scope, graph, strlen(text) + 1, 1) : NULL;
    return copy ? memcpy(copy, text, strlen(text) + 1) : "";
}

const Symbol *graph_attr_symbols(const OpGraph *graph, const Attr *attr) {
    for (int i = graph->attr_symbols.count - 1; attr->symbols && i >= 0; i--)
        if (graph->attr_symbols.items[i].key == attr->symbols)
            return graph->attr_symbols.items[i].items;
    return NULL;
}

void graph_set_attr_symbols(Scope *scope, OpGraph *graph, Attr *attr, const Symbol *symbols) {
    // Attributes may outlive their trace, so no two graphs use one key.
    static _Atomic uint32_t last_key;
    AttrSymbols kept = {0};
    while (!kept.key)
        kept.key = ++last_key;
    memcpy(kept.items, symbols, (size_t)attr->count * sizeof *symbols);
    if (scope_check_memory(scope, ARRAY_PUSH(&graph->attr_symbols, kept)))
        attr->symbols = kept.key;
}

Symbol graph_attr(OpGraph *graph, const GraphCall *call, const char *name, int index) {
    const Attr *attr = attr_find(call->attrs, name);
    const Symbol *symbols = graph_attr_symbols(graph, attr);
    index = attr->count == 1 ? 0 : index;
    if (attr->kind != VALUE_FLOATS)
        return symbols ? symbols[index] : symbol_int(&graph->symbols, attr->ints[index]);
    return symbols ? symbol_to_float(&graph->symbols, symbols[index])
                   : symbol_float(&graph->symbols, attr->floats[index]);
}

bool is_listed(const char *list, const char *word) {
    const size_t length = strlen(word);
    for (const char *at = list; at && length && (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ' ') && (!at[length] || at[length] == ' '))
            return true;
    return false;
}
