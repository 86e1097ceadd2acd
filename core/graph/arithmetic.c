// Arithmetic on symbols. Integers are simplified. Floats are kept step for step, since each step rounds.
#include "core/graph/symbol.h"

enum { MAX_FACTORS = 16 };

static bool is_float(const Symbols *symbols, Symbol x) { return symbol_node(symbols, x)->is_float; }

Symbol symbol_to_float(Symbols *symbols, Symbol x) {
    return is_float(symbols, x) ? x : symbol_make(symbols, SYMBOL_TO_FLOAT, x, x);
}

static Symbol of_float(Symbols *symbols, SymbolKind kind, Symbol x) {
    x = symbol_to_float(symbols, x);
    return symbol_make(symbols, kind, x, x);
}

static Symbol of_floats(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b) {
    a = symbol_to_float(symbols, a);
    return symbol_make(symbols, kind, a, symbol_to_float(symbols, b));
}

static bool either_is_float(const Symbols *symbols, Symbol a, Symbol b) {
    return is_float(symbols, a) || is_float(symbols, b);
}

// a + b * factor
static Symbol add_multiple(Symbols *symbols, Symbol a, Symbol b, int64_t factor) {
    Linear sum = {0};
    if (linear_add(symbols, &sum, a, 1) && linear_add(symbols, &sum, b, factor))
        return linear_symbol(symbols, &sum);
    return symbol_make(symbols, SYMBOL_ADD, a, symbol_make(symbols, SYMBOL_MUL, b, symbol_int(symbols, factor)));
}

Symbol symbol_line(Symbols *symbols, Symbol x, int64_t factor, int64_t shift) {
    return add_multiple(symbols, symbol_int(symbols, shift), x, factor);
}

static Symbol negated(Symbols *symbols, Symbol x) { return symbol_mul(symbols, x, symbol_int(symbols, -1)); }

Symbol symbol_add(Symbols *symbols, Symbol a, Symbol b) {
    return either_is_float(symbols, a, b) ? of_floats(symbols, SYMBOL_ADD, a, b) : add_multiple(symbols, a, b, 1);
}

Symbol symbol_sub(Symbols *symbols, Symbol a, Symbol b) {
    return either_is_float(symbols, a, b) ? symbol_add(symbols, a, negated(symbols, b))
                                          : add_multiple(symbols, a, b, -1);
}

// ---- Products of integers ----

typedef struct {
    int64_t constant;
    Symbol factors[MAX_FACTORS]; // in rising order
    int count;
} Product;

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : llabs(a); }

// False if the product gets too long or too large.
static bool multiply(Symbols *symbols, Product *product, Symbol x) {
    Linear sum = {0};
    if (!linear_add(symbols, &sum, x, 1))
        return false;
    int64_t common = sum.constant;
    for (int i = 0; i < sum.count; i++)
        common = common_divisor(sum.terms[i].factor, common);
    if (__builtin_mul_overflow(product->constant, common, &product->constant))
        return false;
    if (!sum.count || !common)
        return true;
    for (int i = 0; i < sum.count; i++)
        sum.terms[i].factor /= common;
    sum.constant /= common;
    x = linear_symbol(symbols, &sum);
    const SymbolNode node = *symbol_node(symbols, x);
    if (node.kind == SYMBOL_MUL && symbol_varies(symbols, node.b))
        return multiply(symbols, product, node.a) && multiply(symbols, product, node.b);
    if (product->count == MAX_FACTORS)
        return false;
    int at = product->count++;
    for (; at && product->factors[at - 1] > x; at--)
        product->factors[at] = product->factors[at - 1];
    product->factors[at] = x;
    return true;
}

static Symbol product_symbol(Symbols *symbols, const Product *product) {
    Symbol total = symbol_int(symbols, 1);
    for (int i = 0; i < product->count; i++)
        total = i ? symbol_make(symbols, SYMBOL_MUL, total, product->factors[i]) : product->factors[i];
    return symbol_line(symbols, total, product->constant, 0);
}

Symbol symbol_mul(Symbols *symbols, Symbol a, Symbol b) {
    if (either_is_float(symbols, a, b))
        return of_floats(symbols, SYMBOL_MUL, a, b);
    Product product = {1};
    return multiply(symbols, &product, a) && multiply(symbols, &product, b) ? product_symbol(symbols, &product)
                                                                            : symbol_make(symbols, SYMBOL_MUL, a, b);
}

// Takes the factors that both have out of both, which keeps their quotient.
static void cancel(Symbols *symbols, Symbol *a, Symbol *b) {
    Product above = {1}, below = {1};
    if (!multiply(symbols, &above, *a) || !multiply(symbols, &below, *b) || !below.constant)
        return;
    for (int i = below.count - 1; i >= 0; i--)
        for (int k = 0; k < above.count; k++)
            if (above.factors[k] == below.factors[i]) {
                memmove(&above.factors[k], &above.factors[k + 1], (size_t)(--above.count - k) * sizeof(Symbol));
                memmove(&below.factors[i], &below.factors[i + 1], (size_t)(--below.count - i) * sizeof(Symbol));
                break;
            }
    const int64_t common = common_divisor(above.constant, below.constant);
    above.constant /= common;
    below.constant /= common;
    *a = product_symbol(symbols, &above);
    *b = product_symbol(symbols, &below);
}

// ---- Division ----

// The value of an integer that is a positive constant, or else 0.
static int64_t positive_constant(const Symbols *symbols, Symbol x) {
    return symbol_varies(symbols, x) || is_float(symbols, x) ? 0 : MAX(symbol_example(symbols, x), 0);
}

// Splits `x` into divisor * whole + rest, and gives the rest.
static Symbol take_multiples(Symbols *symbols, Symbol x, int64_t divisor, Symbol *whole) {
    Linear sum = {0}, multiples = {0};
    if (divisor && linear_add(symbols, &sum, x, 1)) {
        for (int i = 0; i < sum.count; i++)
            if (sum.terms[i].factor % divisor == 0)
                linear_add(symbols, &multiples, sum.terms[i].atom, sum.terms[i].factor / divisor);
        multiples.constant = sum.constant / divisor - (sum.constant % divisor < 0);
    }
    *whole = linear_symbol(symbols, &multiples);
    return add_multiple(symbols, x, *whole, -divisor);
}

static Symbol modulo(Symbols *symbols, Symbol a, Symbol b) {
    if (either_is_float(symbols, a, b)) {
        const Symbol rest = of_floats(symbols, SYMBOL_FMOD, a, b), zero = symbol_int(symbols, 0);
        const Symbol signs_differ = symbol_compare(symbols, SYMBOL_LESS, symbol_mul(symbols, rest, b), zero);
        return symbol_add(symbols, rest, symbol_mul(symbols, signs_differ, b));
    }
    Symbol whole;
    return symbol_make(symbols, SYMBOL_MOD, take_multiples(symbols, a, positive_constant(symbols, b), &whole), b);
}

Symbol symbol_div(Symbols *symbols, Symbol a, Symbol b) { return of_floats(symbols, SYMBOL_DIV, a, b); }

static Symbol rounded(Symbols *symbols, Symbol x) {
    return is_float(symbols, x) ? of_float(symbols, SYMBOL_ROUND, x) : x;
}

Symbol symbol_floor_div(Symbols *symbols, Symbol a, Symbol b) {
    if (either_is_float(symbols, a, b)) {
        const Symbol multiple = symbol_sub(symbols, a, modulo(symbols, a, b));
        return symbol_to_float(symbols, rounded(symbols, symbol_div(symbols, multiple, b)));
    }
    if (symbol_example(symbols, b))
        cancel(symbols, &a, &b);
    Symbol whole;
    const Symbol rest = take_multiples(symbols, a, positive_constant(symbols, b), &whole);
    return symbol_add(symbols, whole, symbol_make(symbols, SYMBOL_FLOOR_DIV, rest, b));
}

Symbol symbol_ceil_div(Symbols *symbols, Symbol a, Symbol b) {
    const int64_t divisor = is_float(symbols, a) ? 0 : positive_constant(symbols, b);
    return divisor ? symbol_floor_div(symbols, symbol_line(symbols, a, 1, divisor - 1), b)
                   : negated(symbols, symbol_floor_div(symbols, negated(symbols, a), b));
}

// ---- Rounding ----

// Whether a float is known to be whole, and then the integer that it is.
static bool is_whole(Symbols *symbols, Symbol x, Symbol *integer) {
    const SymbolNode node = *symbol_node(symbols, x);
    const int64_t near = float_to_int(node.example.real);
    if (node.kind == SYMBOL_CONSTANT && (double)near == node.example.real && llabs(near / 2) < INT32_MAX)
        *integer = symbol_int(symbols, near);
    else if (node.kind == SYMBOL_TO_FLOAT)
        *integer = node.a;
    else
        return false;
    return true;
}

static Symbol rounded_towards(Symbols *symbols, Symbol x, bool up) {
    const SymbolNode node = *symbol_node(symbols, x);
    Symbol a, b;
    if (!node.is_float)
        return x;
    if (is_whole(symbols, x, &a))
        return a;
    // The quotient of two sizes is never so near a whole number that it is rounded to it.
    if (node.kind == SYMBOL_DIV && is_whole(symbols, node.a, &a) && is_whole(symbols, node.b, &b))
        return up ? symbol_ceil_div(symbols, a, b) : symbol_floor_div(symbols, a, b);
    if (node.kind == SYMBOL_MUL && is_whole(symbols, node.a, &a) && is_whole(symbols, node.b, &b))
        return symbol_mul(symbols, a, b);
    return up ? negated(symbols, of_float(symbols, SYMBOL_FLOOR, negated(symbols, x)))
              : of_float(symbols, SYMBOL_FLOOR, x);
}

Symbol symbol_floor(Symbols *symbols, Symbol x) { return rounded_towards(symbols, x, false); }
Symbol symbol_ceil(Symbols *symbols, Symbol x) { return rounded_towards(symbols, x, true); }

static Symbol truncated(Symbols *symbols, Symbol x) {
    const Symbol zero = symbol_int(symbols, 0), down = symbol_floor(symbols, x);
    if (down == x || never_negative(symbols, x))
        return down;
    const Symbol up = symbol_ceil(symbols, x), above_zero = symbol_max(symbols, down, zero);
    return symbol_add(symbols, above_zero, symbol_min(symbols, up, zero));
}

Symbol symbol_to_single(Symbols *symbols, Symbol x) { return of_float(symbols, SYMBOL_TO_SINGLE, x); }

// ---- Order ----

static Symbol extreme(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b) {
    if (either_is_float(symbols, a, b))
        return of_floats(symbols, kind, a, b);
    if (always_below(symbols, a, b, 0))
        return kind == SYMBOL_MIN ? a : b;
    if (always_below(symbols, b, a, 0))
        return kind == SYMBOL_MIN ? b : a;
    return symbol_make(symbols, kind, MIN(a, b), MAX(a, b));
}

Symbol symbol_min(Symbols *symbols, Symbol a, Symbol b) { return extreme(symbols, SYMBOL_MIN, a, b); }
Symbol symbol_max(Symbols *symbols, Symbol a, Symbol b) { return extreme(symbols, SYMBOL_MAX, a, b); }

Symbol symbol_compare(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b) {
    if (either_is_float(symbols, a, b))
        return of_floats(symbols, kind, a, b);
    const bool strict = kind == SYMBOL_LESS, ordered = strict || kind == SYMBOL_LESS_EQUAL;
    if (ordered && always_below(symbols, a, b, strict))
        return symbol_int(symbols, 1);
    if (ordered && always_below(symbols, b, a, !strict))
        return symbol_int(symbols, 0);
    if (!ordered && (a == b || always_below(symbols, a, b, 1) || always_below(symbols, b, a, 1)))
        return symbol_int(symbols, (a == b) == (kind == SYMBOL_EQUAL));
    return symbol_make(symbols, kind, a, b);
}

// Each product is exact, and one of them is zero, so this picks floats unchanged too.
Symbol symbol_select(Symbols *symbols, Symbol condition, Symbol a, Symbol b) {
    if (!symbol_varies(symbols, condition))
        return symbol_example(symbols, condition) ? a : b;
    a = symbol_mul(symbols, condition, a);
    return symbol_add(symbols, a, symbol_mul(symbols, symbol_line(symbols, condition, -1, 1), b));
}

// ---- By name ----

static Symbol power(Symbols *symbols, Symbol base, Symbol exponent) {
    // As in Python, the sign of an integer exponent decides the result's type.
    if (either_is_float(symbols, base, exponent) ||
        symbol_decide(symbols, SYMBOL_LESS, exponent, symbol_int(symbols, 0)))
        return of_floats(symbols, SYMBOL_POW, base, exponent);
    if (symbol_varies(symbols, exponent) || symbol_example(symbols, exponent) > MAX_FACTORS)
        return rounded(symbols, of_floats(symbols, SYMBOL_POW, base, exponent));
    Symbol result = symbol_int(symbols, 1);
    for (int64_t i = 0; i < symbol_example(symbols, exponent); i++)
        result = symbol_mul(symbols, result, base);
    return result;
}

static Symbol truncated_div(Symbols *symbols, Symbol a, Symbol b) {
    if (!either_is_float(symbols, a, b))
        return truncated(symbols, symbol_div(symbols, a, b));
    const Symbol multiple = symbol_sub(symbols, a, of_floats(symbols, SYMBOL_FMOD, a, b));
    return symbol_to_float(symbols, rounded(symbols, symbol_div(symbols, multiple, b)));
}

static Symbol truncated_rest(Symbols *symbols, Symbol a, Symbol b) {
    if (either_is_float(symbols, a, b))
        return of_floats(symbols, SYMBOL_FMOD, a, b);
    if (never_negative(symbols, a) && never_negative(symbols, b))
        return modulo(symbols, a, b);
    return symbol_sub(symbols, a, symbol_mul(symbols, truncated_div(symbols, a, b), b));
}

static Symbol absolute(Symbols *symbols, Symbol x) { return symbol_max(symbols, x, negated(symbols, x)); }
static Symbol square_root(Symbols *symbols, Symbol x) { return of_float(symbols, SYMBOL_SQRT, x); }

static const struct {
    const char *name;
    Symbol (*unary)(Symbols *symbols, Symbol x);
    Symbol (*binary)(Symbols *symbols, Symbol a, Symbol b);
    bool divides;
    SymbolKind comparison;
    bool swaps;
} functions[] = {
    {"abs", absolute},
    {"add", .binary = symbol_add},
    {"ceil", symbol_ceil},
    {"ceil_divide", .binary = symbol_ceil_div, .divides = true},
    {"div", .binary = symbol_div},
    {"eq", .comparison = SYMBOL_EQUAL},
    {"float", symbol_to_float},
    {"float32", symbol_to_single},
    {"floor", symbol_floor},
    {"floor_divide", .binary = symbol_floor_div, .divides = true},
    {"fmod", .binary = truncated_rest, .divides = true},
    {"ge", .comparison = SYMBOL_LESS_EQUAL, .swaps = true},
    {"gt", .comparison = SYMBOL_LESS, .swaps = true},
    {"le", .comparison = SYMBOL_LESS_EQUAL},
    {"lt", .comparison = SYMBOL_LESS},
    {"maximum", .binary = symbol_max},
    {"minimum", .binary = symbol_min},
    {"mul", .binary = symbol_mul},
    {"ne", .comparison = SYMBOL_NOT_EQUAL},
    {"neg", negated},
    {"pow", .binary = power},
    {"remainder", .binary = modulo, .divides = true},
    {"round", rounded},
    {"sqrt", square_root},
    {"sub", .binary = symbol_sub},
    {"trunc", truncated},
    {"trunc_divide", .binary = truncated_div, .divides = true},
};

Symbol symbol_apply(Symbols *symbols, const char *name, Symbol a, const Symbol *b) {
    for (int i = 0; i < COUNT_OF(functions); i++) {
        if (strcmp(functions[i].name, name) != 0 || (functions[i].unary != NULL) != (b == NULL))
            continue;
        if (!b)
            return functions[i].unary(symbols, a);
        if (functions[i].comparison)
            return symbol_compare(symbols, functions[i].comparison, functions[i].swaps ? *b : a,
                                  functions[i].swaps ? a : *b);
        if (functions[i].divides && symbol_decide(symbols, SYMBOL_EQUAL, *b, symbol_int(symbols, 0)))
            return symbols_fail(symbols, fail(BK_ERROR_ARGUMENT, "arithmetic on sizes divides by zero"));
        return functions[i].binary(symbols, a, *b);
    }
    return symbols_fail(symbols,
                        fail(BK_ERROR_ARGUMENT, "'%s' is no function of %s", name, b ? "two numbers" : "one number"));
}
