// The nodes of symbols: making, computing and printing them.
#include "core/graph/symbol.h"

#include <math.h>

enum { DEEPEST = 400, LONGEST_TEXT = 160 };

void symbols_open(Scope *scope, Symbols *symbols) {
    symbols->place = "";
    scope_check_memory(scope, ARRAY_PUSH(&symbols->nodes, (SymbolNode){SYMBOL_CONSTANT, .example.integer = 1}));
}

void symbols_copy(Scope *scope, Symbols *to, const Symbols *from) {
    to->place = "";
    for (int i = 0; i < from->nodes.count && !scope->error; i++)
        scope_check_memory(scope, ARRAY_PUSH(&to->nodes, from->nodes.items[i]));
    for (int i = 0; i < from->guards.count && !scope->error; i++)
        scope_check_memory(scope, ARRAY_PUSH(&to->guards, from->guards.items[i]));
}

void symbols_free(Symbols *symbols) {
    free(symbols->nodes.items);
    free(symbols->guards.items);
    release(symbols->error);
}

bool symbols_check(Scope *scope, Symbols *symbols) {
    bk_error *error = symbols->error;
    symbols->error = NULL;
    return scope_check(scope, error);
}

Symbol symbols_fail(Symbols *symbols, bk_error *error) {
    if (symbols->error)
        release(error);
    else
        symbols->error = error;
    return 0;
}

static Symbol append(Symbols *symbols, SymbolNode node) {
    if (symbols->error)
        return 0;
    return ARRAY_PUSH(&symbols->nodes, node) ? symbols->nodes.count - 1 : symbols_fail(symbols, out_of_memory());
}

static Symbol find_or_append(Symbols *symbols, SymbolNode node) {
    for (Symbol x = MAX(node.a, node.b); x < symbols->nodes.count && !symbols->error; x++) {
        const SymbolNode *known = symbol_node(symbols, x);
        if (known->kind == node.kind && known->a == node.a && known->b == node.b && known->is_float == node.is_float &&
            known->example.integer == node.example.integer)
            return x;
    }
    return append(symbols, node);
}

Symbol symbol_int(Symbols *symbols, int64_t value) {
    return find_or_append(symbols, (SymbolNode){SYMBOL_CONSTANT, .example.integer = value});
}

Symbol symbol_float(Symbols *symbols, double value) {
    return find_or_append(symbols, (SymbolNode){SYMBOL_CONSTANT, .is_float = true, .example.real = value});
}

Symbol symbol_extent(Symbols *symbols, int value, int axis, int64_t example, ExtentHint hint, const char *name) {
    return append(symbols, (SymbolNode){SYMBOL_EXTENT, .example.integer = example, .value = value, .axis = axis,
                                        .name = name, .hint = hint});
}

static bool compute_integers(SymbolKind kind, int64_t a, int64_t b, Arg *result) {
    int64_t *y = &result->integer;
    switch (kind) {
    case SYMBOL_ADD:
        return !__builtin_add_overflow(a, b, y);
    case SYMBOL_MUL:
        return !__builtin_mul_overflow(a, b, y);
    case SYMBOL_FLOOR_DIV:
    case SYMBOL_MOD: {
        if (!b || a == INT64_MIN)
            return false;
        const bool rounded_up = a % b && (a % b < 0) != (b < 0);
        *y = kind == SYMBOL_MOD ? a % b + rounded_up * b : a / b - rounded_up;
        return true;
    }
    case SYMBOL_TO_FLOAT:
        result->real = (double)a;
        return true;
    default:
        *y = kind == SYMBOL_MIN          ? MIN(a, b)
             : kind == SYMBOL_MAX        ? MAX(a, b)
             : kind == SYMBOL_LESS       ? a < b
             : kind == SYMBOL_LESS_EQUAL ? a <= b
                                         : (a == b) == (kind == SYMBOL_EQUAL);
        return true;
    }
}

static double compute_floats(SymbolKind kind, double a, double b) {
    switch (kind) {
    case SYMBOL_ADD:
        return a + b;
    case SYMBOL_MUL:
        return a * b;
    case SYMBOL_MIN:
        return fmin(a, b);
    case SYMBOL_MAX:
        return fmax(a, b);
    case SYMBOL_DIV:
        return a / b;
    case SYMBOL_FMOD:
        return fmod(a, b);
    case SYMBOL_POW:
        return pow(a, b);
    case SYMBOL_LESS:
        return a < b;
    case SYMBOL_LESS_EQUAL:
        return a <= b;
    case SYMBOL_TO_SINGLE:
        return (float)a;
    case SYMBOL_SQRT:
        return sqrt(a);
    case SYMBOL_FLOOR:
        return floor(a);
    case SYMBOL_ROUND:
        return nearbyint(a);
    default:
        return (a == b) == (kind == SYMBOL_EQUAL);
    }
}

bool symbol_compute(const Symbols *symbols, const SymbolNode *node, Arg a, Arg b, Arg *result) {
    if (!symbol_node(symbols, node->a)->is_float)
        return compute_integers(node->kind, a.integer, b.integer, result);
    const double y = compute_floats(node->kind, a.real, b.real);
    *result = node->is_float ? (Arg){.real = y} : (Arg){.integer = float_to_int(y)};
    return node->is_float || fabs(y) < 0x1p63;
}

Symbol symbol_make(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b) {
    const SymbolNode first = *symbol_node(symbols, a), second = *symbol_node(symbols, b);
    SymbolNode node = {kind, .a = a, .b = b, .depth = MAX(first.depth, second.depth) + 1,
                       .value = MAX(first.value, second.value)};
    node.is_float = kind == SYMBOL_TO_FLOAT || (first.is_float && !symbol_compares(&node) && kind < SYMBOL_FLOOR);
    if (symbols->error)
        return 0;
    if (!symbol_compute(symbols, &node, first.example, second.example, &node.example))
        return symbols_fail(symbols, fail(BK_ERROR_ARGUMENT, "arithmetic on sizes divides by zero or overflows"));
    if (node.depth > DEEPEST)
        return symbols_fail(symbols, fail(BK_ERROR_UNSUPPORTED, "arithmetic on sizes is over %d steps deep", DEEPEST));
    if (first.kind == SYMBOL_CONSTANT && second.kind == SYMBOL_CONSTANT)
        node = (SymbolNode){SYMBOL_CONSTANT, node.is_float, .example = node.example};
    return find_or_append(symbols, node);
}

void symbols_mark_operands(const Symbols *symbols, bool *marks) {
    for (Symbol x = symbols->nodes.count - 1; x >= 0; x--) {
        const SymbolNode *node = symbol_node(symbols, x);
        if (marks[x] && symbol_has_operands(node))
            marks[node->a] = marks[node->b] = true;
    }
}

// A sign has a binding strength. The others are written as calls.
static const struct {
    const char *text;
    int strength;
} forms[] = {
    [SYMBOL_ADD] = {"+", 2},        [SYMBOL_MUL] = {"*", 3},          [SYMBOL_MIN] = {"min"},
    [SYMBOL_MAX] = {"max"},         [SYMBOL_FLOOR_DIV] = {"//", 3},   [SYMBOL_MOD] = {"%", 3},
    [SYMBOL_DIV] = {"/", 3},        [SYMBOL_FMOD] = {"fmod"},         [SYMBOL_POW] = {"pow"},
    [SYMBOL_LESS] = {"<", 1},       [SYMBOL_LESS_EQUAL] = {"<=", 1},  [SYMBOL_EQUAL] = {"==", 1},
    [SYMBOL_NOT_EQUAL] = {"!=", 1}, [SYMBOL_TO_SINGLE] = {"float32"}, [SYMBOL_SQRT] = {"sqrt"},
    [SYMBOL_FLOOR] = {"floor"},     [SYMBOL_ROUND] = {"round"},
};

static bool is_minus_one(const Symbols *symbols, Symbol x) {
    const SymbolNode *node = symbol_node(symbols, x);
    return node->kind == SYMBOL_CONSTANT && (node->is_float ? node->example.real == -1 : node->example.integer == -1);
}

// In brackets if it binds less than `strength`. The text is cut short near the length `end`.
static void describe(const Symbols *symbols, Symbol x, int strength, size_t end, Text *text) {
    const SymbolNode *node = symbol_node(symbols, x);
    const int own = forms[node->kind].strength;
    if (text->failed || (text->length > end && symbol_has_operands(node))) {
        text_add(text, "...");
    } else if (node->kind == SYMBOL_CONSTANT && node->is_float) {
        text_add(text, "%g", node->example.real);
    } else if (node->kind == SYMBOL_CONSTANT) {
        text_add(text, "%" PRId64, node->example.integer);
    } else if (node->kind == SYMBOL_EXTENT && node->name) {
        text_add(text, "%s", node->name);
    } else if (node->kind == SYMBOL_EXTENT) {
        text_add(text, "value%d.shape[%d]", node->value, node->axis);
    } else if (node->kind == SYMBOL_TO_FLOAT) {
        describe(symbols, node->a, strength, end, text);
    } else if (node->kind == SYMBOL_MUL && is_minus_one(symbols, node->b)) {
        text_add(text, "-");
        describe(symbols, node->a, own + 1, end, text);
    } else if (own) {
        text_add(text, "%s", own < strength ? "(" : "");
        describe(symbols, node->a, own, end, text);
        text_add(text, " %s ", forms[node->kind].text);
        describe(symbols, node->b, own + 1, end, text);
        text_add(text, "%s", own < strength ? ")" : "");
    } else {
        text_add(text, "%s(", forms[node->kind].text);
        describe(symbols, node->a, 0, end, text);
        if (node->kind < SYMBOL_TO_FLOAT) {
            text_add(text, ", ");
            describe(symbols, node->b, 0, end, text);
        }
        text_add(text, ")");
    }
}

void symbol_describe(const Symbols *symbols, Symbol x, Text *text) {
    describe(symbols, x, 0, text->length + LONGEST_TEXT, text);
}
