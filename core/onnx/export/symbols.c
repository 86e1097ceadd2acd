// Symbols and guards as nodes. Each symbol is a vector of one int64 or double.
#include "core/onnx/export/writer.h"

static Name add_float_constant(Writer *writer, double value) {
    return add_values(writer, BK_F64, 1, &(int64_t){1}, &value);
}

static Name add_test(Writer *writer, const char *kind, Name a, Name b) {
    return add_cast(writer, NODE(writer, kind, a, b), BK_BOOL, BK_I64);
}

// A guard refuses a divisor of zero, but a runtime may get here first, and some do not survive that.
static Name add_divisor(Writer *writer, Symbol x) {
    Name name = add_symbol(writer, x);
    if (always_below(writer->symbols, constant(writer, 0), x, 1) || !varies(writer, x))
        return name;
    return NODE(writer, "Add", name, add_test(writer, "Equal", name, INTS(writer, 0)));
}

static Name add_integer_division(Writer *writer, const SymbolNode *node, Name a) {
    Name b = add_divisor(writer, node->b);
    if (node->kind == SYMBOL_MOD)
        return NODE(writer, "Mod", a, b);
    if (!never_negative(writer->symbols, node->a) || !never_negative(writer->symbols, node->b))
        a = NODE(writer, "Sub", a, NODE(writer, "Mod", a, b)); // Div rounds towards zero
    return NODE(writer, "Div", a, b);
}

// Older runtimes have no Floor for doubles.
static Name add_floor(Writer *writer, const SymbolNode *node, Name a) {
    Name whole = add_cast(writer, a, BK_F64, BK_I64);
    if (never_negative(writer->symbols, node->a))
        return whole;
    return NODE(writer, "Sub", whole, add_test(writer, "Less", a, add_cast(writer, whole, BK_I64, BK_F64)));
}

static Name add_operation(Writer *writer, const SymbolNode *node) {
    static const char *const kinds[] = {
        [SYMBOL_ADD] = "Add",     [SYMBOL_MUL] = "Mul",   [SYMBOL_MIN] = "Min",
        [SYMBOL_MAX] = "Max",     [SYMBOL_DIV] = "Div",   [SYMBOL_FMOD] = "Mod",
        [SYMBOL_POW] = "Pow",     [SYMBOL_LESS] = "Less", [SYMBOL_LESS_EQUAL] = "LessOrEqual",
        [SYMBOL_EQUAL] = "Equal",
    };
    Name a = add_symbol(writer, node->a);
    switch (node->kind) {
    case SYMBOL_FLOOR_DIV:
    case SYMBOL_MOD:
        return add_integer_division(writer, node, a);
    case SYMBOL_NOT_EQUAL:
        return add_cast(writer, NODE(writer, "Not", NODE(writer, "Equal", a, add_symbol(writer, node->b))), BK_BOOL,
                        BK_I64);
    case SYMBOL_TO_FLOAT:
        return add_cast(writer, a, BK_I64, BK_F64);
    case SYMBOL_TO_SINGLE:
        return add_cast(writer, add_cast(writer, a, BK_F64, BK_F32), BK_F32, BK_F64);
    case SYMBOL_SQRT:
        return NODE(writer, "Sqrt", a);
    case SYMBOL_FLOOR:
        return add_floor(writer, node, a);
    case SYMBOL_ROUND:
        return add_cast(writer, NODE(writer, "Round", a), BK_F64, BK_I64);
    default:
        a = NODE(writer, kinds[node->kind], a, add_symbol(writer, node->b));
        if (node->kind == SYMBOL_FMOD)
            set_int(writer, "fmod", 1);
        return symbol_compares(node) ? add_cast(writer, a, BK_BOOL, BK_I64) : a;
    }
}

Name add_symbol(Writer *writer, Symbol x) {
    const SymbolNode node = *symbol_node(writer->symbols, x);
    while (writer->symbol_names.count <= x)
        if (!scope_check_memory(writer->scope, ARRAY_PUSH(&writer->symbol_names, NULL)))
            return "";
    Name name = writer->symbol_names.items[x];
    if (name)
        return name;
    if (node.kind == SYMBOL_CONSTANT) {
        name = node.is_float ? add_float_constant(writer, node.example.real) : INTS(writer, node.example.integer);
    } else if (node.kind == SYMBOL_EXTENT) {
        Name shape = NODE(writer, "Shape", value_name(writer, node.value));
        name = NODE(writer, "Gather", shape, INTS(writer, node.axis));
    } else {
        name = add_operation(writer, &node);
    }
    return writer->symbol_names.items[x] = name;
}

Name add_symbols(Writer *writer, const Symbol *symbols, int count) {
    int64_t fixed[ATTR_MAX_VALUES];
    bool all_fixed = true;
    for (int i = 0; i < count; i++) {
        fixed[i] = symbol_example(writer->symbols, symbols[i]);
        all_fixed &= !varies(writer, symbols[i]) && !symbol_node(writer->symbols, symbols[i])->is_float;
    }
    if (all_fixed)
        return add_ints(writer, fixed, count);
    Name parts[ATTR_MAX_VALUES];
    for (int i = 0; i < count; i++)
        parts[i] = add_symbol(writer, symbols[i]);
    if (count == 1)
        return parts[0];
    Name joined = add_node(writer, "Concat", parts, count);
    set_int(writer, "axis", 0);
    return joined;
}

Name add_number(Writer *writer, Symbol x, DType dtype) {
    const SymbolNode node = *symbol_node(writer->symbols, x);
    if (node.kind == SYMBOL_CONSTANT && !node.is_float && dtype == BK_I64)
        return add_values(writer, dtype, 0, NULL, &node.example.integer);
    if (node.kind == SYMBOL_CONSTANT)
        return add_scalar(writer, dtype, node.is_float ? node.example.real : (double)node.example.integer);
    Name vector = add_symbol(writer, x);
    return add_cast(writer, NODE(writer, "Squeeze", vector, INTS(writer, 0)), node.is_float ? BK_F64 : BK_I64, dtype);
}

Name add_slice(Writer *writer, Name x, int axis, Symbol start, Symbol stop) {
    Name starts = add_symbol(writer, start), stops = add_symbol(writer, stop);
    return NODE(writer, "Slice", x, starts, stops, INTS(writer, axis));
}

Name add_positions(Writer *writer, Symbol count, DType dtype) {
    Name zero = add_scalar(writer, BK_I64, 0), limit = add_number(writer, count, BK_I64);
    return add_cast(writer, NODE(writer, "Range", zero, limit, add_scalar(writer, BK_I64, 1)), BK_I64, dtype);
}

// ONNX cannot assert. So a guard is a Gather whose index is out of range where it fails, and which says why in its
// name.
void add_guard(Writer *writer, Name holds, Name message) {
    Name one = add_symbol(writer, constant(writer, 1));
    writer->gate = NODE(writer, "Gather", writer->gate ? writer->gate : one, NODE(writer, "Sub", one, holds));
    name_node(writer, message);
}

static void write_guard(Writer *writer, SymbolGuard guard) {
    Text text = {0};
    symbol_describe(writer->symbols, guard.condition, &text);
    scope_check_memory(writer->scope, !text.failed);
    Name condition = make_name(writer, "%s%s%s", text_chars(&text), *guard.place ? " at " : "", guard.place);
    text_free(&text);
    REQUIRE(writer->scope, !guard_pins(writer->symbols, guard), BK_ERROR_UNSUPPORTED,
            "the model needs %s, so a dynamic axis could hardly change. A size that becomes a plain number there, or "
            "bounds a loop, is fixed. Compute with the size itself, or leave that axis fixed",
            condition);
    add_guard(writer, add_symbol(writer, guard.condition),
              make_name(writer, "the model was exported for sizes with %s", condition));
}

void write_guards(Writer *writer, int values_written) {
    while (writer->guards_written < writer->symbols->guards.count) {
        const SymbolGuard guard = writer->symbols->guards.items[writer->guards_written];
        if (symbol_node(writer->symbols, guard.condition)->value >= values_written)
            return;
        write_guard(writer, guard);
        writer->guards_written++;
    }
}

Name behind_guards(Writer *writer, int value) {
    Name x = value_name(writer, value);
    if (!writer->gate)
        return NODE(writer, "Identity", x);
    x = NODE(writer, "Expand", x, writer->gate);
    return writer->graph->values.items[value].spec.rank ? x : NODE(writer, "Squeeze", x, INTS(writer, 0));
}
