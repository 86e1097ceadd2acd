// Guards: conditions on symbols that the traced code relied on, and that other sizes must meet too.
#include "core/graph/symbol.h"

enum { LONGEST_PERIOD = 1024 }; // of a remainder that a guard may fix

static Symbol opposite(Symbols *symbols, SymbolNode comparison) {
    if (comparison.kind == SYMBOL_LESS || comparison.kind == SYMBOL_LESS_EQUAL)
        return symbol_make(symbols, comparison.kind == SYMBOL_LESS ? SYMBOL_LESS_EQUAL : SYMBOL_LESS, comparison.b,
                           comparison.a);
    return symbol_make(symbols, comparison.kind == SYMBOL_EQUAL ? SYMBOL_NOT_EQUAL : SYMBOL_EQUAL, comparison.a,
                       comparison.b);
}

Arg symbol_read(Symbols *symbols, Symbol x) {
    const SymbolNode node = *symbol_node(symbols, x);
    if (node.kind == SYMBOL_CONSTANT)
        return node.example;
    if (!symbol_compares(&node))
        x = symbol_make(symbols, SYMBOL_EQUAL, x,
                        node.is_float ? symbol_float(symbols, node.example.real)
                                      : symbol_int(symbols, node.example.integer));
    else if (!node.example.integer)
        x = opposite(symbols, node);
    bool known = symbols->error;
    for (int i = 0; i < symbols->guards.count; i++)
        known |= symbols->guards.items[i].condition == x;
    if (!known && !ARRAY_PUSH(&symbols->guards, (SymbolGuard){x, symbols->place}))
        symbols_fail(symbols, out_of_memory());
    return node.example;
}

bool symbol_decide(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b) {
    return symbol_read(symbols, symbol_compare(symbols, kind, a, b)).integer;
}

// Computes a symbol at other sizes, to see whether a guard on it pins an axis to about its size in the example.
// That only decides whether export refuses. The guard keeps the file right either way.
typedef struct {
    const Symbols *symbols;
    ARRAY(Symbol) parts; // all that the symbol is made from, in order, and last itself
    Arg *values;         // of each symbol
} Trial;

enum { ALL_EXTENTS = -1 };

static bool stays_when_moved(const Trial *trial, Symbol moved, int64_t factor, int64_t shift) {
    Symbol x = 0;
    for (int i = 0; i < trial->parts.count; i++) {
        const SymbolNode *node = symbol_node(trial->symbols, x = trial->parts.items[i]);
        Arg *value = &trial->values[x];
        *value = node->example;
        if (node->kind == SYMBOL_EXTENT && (moved == x || moved == ALL_EXTENTS))
            value->integer = MAX(MIN(value->integer, INT32_MAX) * factor + shift, 1);
        if (symbol_has_operands(node) &&
            !symbol_compute(trial->symbols, node, trial->values[node->a], trial->values[node->b], value))
            return false;
    }
    return trial->values[x].integer == symbol_example(trial->symbols, x);
}

// Whether the extent can change by half or more, alone or with the others, while the symbol keeps its value.
static bool can_move(const Trial *trial, Symbol extent) {
    const int64_t size = symbol_example(trial->symbols, extent), least = MAX(size / 2, 2);
    const Symbol choices[] = {extent, ALL_EXTENTS};
    for (int i = 0; i < COUNT_OF(choices); i++) {
        if ((size && stays_when_moved(trial, choices[i], 3, 0)) ||
            (size > least && stays_when_moved(trial, choices[i], 1, -least)))
            return true;
        for (int64_t shift = least; shift < least + LONGEST_PERIOD; shift++)
            if (stays_when_moved(trial, choices[i], 1, shift))
                return true;
    }
    return false;
}

bool symbol_would_pin(Symbols *symbols, Symbol x) {
    if (!symbol_has_operands(symbol_node(symbols, x)))
        return symbol_varies(symbols, x) && symbol_node(symbols, x)->hint == EXTENT_GROWS;
    bool *marks = calloc((size_t)symbols->nodes.count, sizeof *marks);
    Trial trial = {symbols, .values = calloc((size_t)symbols->nodes.count, sizeof(Arg))};
    bool allocated = marks && trial.values, pins = false;
    if (allocated) {
        marks[x] = true;
        symbols_mark_operands(symbols, marks);
    }
    for (Symbol part = 0; allocated && part <= x; part++)
        allocated = !marks[part] || ARRAY_PUSH(&trial.parts, part);
    for (int i = 0; allocated && i < trial.parts.count && !pins; i++) {
        const SymbolNode *part = symbol_node(symbols, trial.parts.items[i]);
        pins = part->kind == SYMBOL_EXTENT && part->hint == EXTENT_GROWS && !can_move(&trial, trial.parts.items[i]);
    }
    if (!allocated)
        symbols_fail(symbols, out_of_memory());
    free(marks);
    free(trial.values);
    free(trial.parts.items);
    return pins;
}

bool guard_pins(Symbols *symbols, SymbolGuard guard) {
    const SymbolNode node = *symbol_node(symbols, guard.condition);
    return node.kind == SYMBOL_EQUAL && symbol_varies(symbols, node.a) != symbol_varies(symbols, node.b) &&
           symbol_would_pin(symbols, symbol_varies(symbols, node.a) ? node.a : node.b);
}
