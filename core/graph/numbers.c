// Outside the library, a symbol is a plain number that holds the example. The traced graph knows it by its handle.
#include "core/graph/graph.h"

static Symbol constant_symbol(Symbols *symbols, const Tensor *number) {
    return dtype_is_float(number->dtype) ? symbol_float(symbols, number->value.real)
                                         : symbol_int(symbols, number->value.integer);
}

Symbol number_symbol(OpGraph *graph, const Tensor *number) {
    const Symbol known = table_find(&graph->numbers, number);
    return known >= 0 ? known : constant_symbol(&graph->symbols, number);
}

// `graph` may be null for a constant.
static Tensor *number_of(Scope *scope, OpGraph *graph, Symbols *symbols, Symbol x) {
    if (!symbols_check(scope, symbols))
        return failed_tensor();
    const SymbolNode *node = symbol_node(symbols, x);
    Tensor *made = node->is_float ? number(scope, node->example.real) : integer(scope, node->example.integer);
    if (graph && !scope->error && node->kind != SYMBOL_CONSTANT)
        scope_check_memory(scope, scope_own(&graph->memory, retain(made)) && table_put(&graph->numbers, made, x));
    return made;
}

Tensor *tensor_extent(Scope *scope, Tensor *tensor, int axis) {
    OpGraph *graph = traced_graph(scope);
    const int value = graph ? table_find(&graph->current, tensor) : NOTHING;
    if (value < 0 || !has_shape(tensor, graph->values.items[value].spec.rank, graph->values.items[value].spec.shape))
        return integer(scope, tensor->shape[axis]);
    return number_of(scope, graph, &graph->symbols, graph->values.items[value].extents[axis]);
}

Tensor *number_apply(Scope *scope, const char *name, const Tensor *a, const Tensor *b) {
    OpGraph *graph = traced_graph(scope), spare = {0};
    OpGraph *used = graph ? graph : &spare;
    Tensor *result = failed_tensor();
    if (graph)
        trace_place(scope);
    else
        symbols_open(scope, &spare.symbols);
    if (!scope->error) {
        const Symbol first = number_symbol(used, a), second = b ? number_symbol(used, b) : first;
        result = number_of(scope, graph, &used->symbols, symbol_apply(&used->symbols, name, first, b ? &second : NULL));
    }
    symbols_free(&spare.symbols);
    return result;
}

// NOTHING for an ordinary number.
static Symbol find_symbol(const Scope *scope, const Tensor *number) {
    return traced_graph(scope) ? table_find(&traced_graph(scope)->numbers, number) : NOTHING;
}

void number_guard(Scope *scope, const Tensor *number) {
    const Symbol x = find_symbol(scope, number);
    if (x == NOTHING)
        return;
    trace_place(scope);
    symbol_read(&traced_graph(scope)->symbols, x);
    symbols_check(scope, &traced_graph(scope)->symbols);
}

bool number_describe(Scope *scope, const Tensor *number, Text *expression) {
    const Symbol x = find_symbol(scope, number);
    if (expression && x != NOTHING)
        symbol_describe(&traced_graph(scope)->symbols, x, expression);
    else if (expression && dtype_is_float(number->dtype))
        text_add(expression, "%g", number->value.real);
    else if (expression)
        text_add(expression, "%" PRId64, number->value.integer);
    return x != NOTHING;
}

Attr numbers_attr(Scope *scope, const char *name, Tensors numbers) {
    Attr attr = {name, VALUE_INTS, numbers.count};
    bool varies = false;
    for (int i = 0; i < numbers.count; i++) {
        attr.kind = dtype_is_float(numbers.items[i]->dtype) ? VALUE_FLOATS : attr.kind;
        varies |= find_symbol(scope, numbers.items[i]) != NOTHING;
    }
    Symbol symbols[ATTR_MAX_VALUES];
    for (int i = 0; i < numbers.count; i++) {
        const Tensor *each = numbers.items[i];
        if (attr.kind == VALUE_INTS)
            attr.ints[i] = each->value.integer;
        else
            attr.floats[i] = dtype_is_float(each->dtype) ? each->value.real : (double)each->value.integer;
        symbols[i] = varies ? number_symbol(traced_graph(scope), each) : NOTHING;
    }
    if (varies && symbols_check(scope, &traced_graph(scope)->symbols))
        graph_set_attr_symbols(scope, traced_graph(scope), &attr, symbols);
    return attr;
}
