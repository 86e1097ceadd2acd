// Integer symbols as sums of terms. That form cancels what can be cancelled, and shows bounds.
#include "core/graph/symbol.h"

enum { MOST_PROOF_STEPS = 200 };

static bool add_term(Linear *sum, Symbol atom, int64_t factor) {
    int at = 0;
    while (at < sum->count && sum->terms[at].atom < atom)
        at++;
    if (at == sum->count || sum->terms[at].atom != atom) {
        if (sum->count == MAX_TERMS)
            return false;
        memmove(&sum->terms[at + 1], &sum->terms[at], (size_t)(sum->count++ - at) * sizeof *sum->terms);
        sum->terms[at].atom = atom;
        sum->terms[at].factor = 0;
    }
    if (__builtin_add_overflow(sum->terms[at].factor, factor, &sum->terms[at].factor) ||
        sum->terms[at].factor == INT64_MIN)
        return false;
    if (!sum->terms[at].factor)
        memmove(&sum->terms[at], &sum->terms[at + 1], (size_t)(--sum->count - at) * sizeof *sum->terms);
    return true;
}

bool linear_add(const Symbols *symbols, Linear *sum, Symbol x, int64_t factor) {
    const SymbolNode *node = symbol_node(symbols, x);
    int64_t product;
    if (node->kind == SYMBOL_CONSTANT)
        return !__builtin_mul_overflow(node->example.integer, factor, &product) &&
               !__builtin_add_overflow(sum->constant, product, &sum->constant) && sum->constant != INT64_MIN;
    if (node->kind == SYMBOL_ADD)
        return linear_add(symbols, sum, node->a, factor) && linear_add(symbols, sum, node->b, factor);
    if (node->kind == SYMBOL_MUL && !symbol_varies(symbols, node->b))
        return !__builtin_mul_overflow(symbol_example(symbols, node->b), factor, &product) &&
               linear_add(symbols, sum, node->a, product);
    return add_term(sum, x, factor);
}

Symbol linear_symbol(Symbols *symbols, const Linear *sum) {
    Symbol total = 0;
    for (int i = 0; i < sum->count; i++) {
        Symbol term = sum->terms[i].atom;
        if (sum->terms[i].factor != 1)
            term = symbol_make(symbols, SYMBOL_MUL, term, symbol_int(symbols, sum->terms[i].factor));
        total = i ? symbol_make(symbols, SYMBOL_ADD, total, term) : term;
    }
    if (!sum->count)
        return symbol_int(symbols, sum->constant);
    return sum->constant ? symbol_make(symbols, SYMBOL_ADD, total, symbol_int(symbols, sum->constant)) : total;
}

typedef struct {
    const Symbols *symbols;
    int steps_left;
} Proof;

static bool sum_is_not_negative(Proof *proof, Linear sum);
static bool is_not_negative(Proof *proof, Symbol x);

// Whether rest + factor * (x + shift) is never negative.
static bool holds_with(Proof *proof, Linear rest, int64_t factor, Symbol x, int64_t shift) {
    return !__builtin_mul_overflow(factor, shift, &shift) &&
           !__builtin_add_overflow(rest.constant, shift, &rest.constant) &&
           linear_add(proof->symbols, &rest, x, factor) && sum_is_not_negative(proof, rest);
}

static bool scale(Linear *sum, int64_t factor) {
    bool overflows = __builtin_mul_overflow(sum->constant, factor, &sum->constant);
    for (int i = 0; i < sum->count; i++)
        overflows |= __builtin_mul_overflow(sum->terms[i].factor, factor, &sum->terms[i].factor);
    return !overflows;
}

// From the signs of the operands alone.
static bool has_no_negative_part(Proof *proof, const SymbolNode *node) {
    if (node->kind == SYMBOL_CONSTANT)
        return node->is_float ? node->example.real >= 0 : node->example.integer >= 0;
    if (node->kind == SYMBOL_EXTENT || symbol_compares(node))
        return true;
    if (node->kind == SYMBOL_MOD)
        return is_not_negative(proof, node->b);
    if (node->kind == SYMBOL_MAX)
        return is_not_negative(proof, node->a) || is_not_negative(proof, node->b);
    return is_not_negative(proof, node->a) && (node->a == node->b || is_not_negative(proof, node->b));
}

// Replaces the latest atom by a bound on it. That is made of earlier atoms, so the recursion ends.
static bool sum_is_not_negative(Proof *proof, Linear sum) {
    if (!sum.count)
        return sum.constant >= 0;
    if (proof->steps_left-- <= 0)
        return false;
    const int64_t factor = sum.terms[--sum.count].factor;
    const SymbolNode *atom = symbol_node(proof->symbols, sum.terms[sum.count].atom);
    if (atom->kind == SYMBOL_MIN || atom->kind == SYMBOL_MAX) {
        const bool needs_both = (atom->kind == SYMBOL_MIN) == (factor > 0);
        const bool first = holds_with(proof, sum, factor, atom->a, 0);
        return first == needs_both ? holds_with(proof, sum, factor, atom->b, 0) : first;
    }
    if (factor > 0 && has_no_negative_part(proof, atom) && sum_is_not_negative(proof, sum))
        return true;
    if (symbol_compares(atom))
        return factor < 0 && !__builtin_add_overflow(sum.constant, factor, &sum.constant) &&
               sum_is_not_negative(proof, sum);
    const int64_t divisor = symbol_varies(proof->symbols, atom->b) ? 0 : symbol_example(proof->symbols, atom->b);
    if (atom->kind == SYMBOL_FLOOR_DIV && divisor > 0) {
        // The sum is whole, so it is enough that `divisor` times it is above -divisor.
        return scale(&sum, divisor) && !__builtin_add_overflow(sum.constant, divisor - 1, &sum.constant) &&
               holds_with(proof, sum, factor, atom->a, factor > 0 ? 1 - divisor : 0);
    }
    if (atom->kind == SYMBOL_MOD && divisor > 0 && factor < 0)
        return holds_with(proof, sum, factor, atom->b, -1) ||
               (is_not_negative(proof, atom->a) && holds_with(proof, sum, factor, atom->a, 0));
    return false;
}

static bool is_not_negative(Proof *proof, Symbol x) {
    const SymbolNode *node = symbol_node(proof->symbols, x);
    if (node->is_float)
        return proof->steps_left-- > 0 && has_no_negative_part(proof, node);
    return holds_with(proof, (Linear){0}, 1, x, 0);
}

bool never_negative(const Symbols *symbols, Symbol x) {
    return is_not_negative(&(Proof){symbols, MOST_PROOF_STEPS}, x);
}

bool always_below(const Symbols *symbols, Symbol a, Symbol b, int64_t gap) {
    Linear difference = {0};
    return !symbol_node(symbols, a)->is_float && linear_add(symbols, &difference, b, 1) &&
           holds_with(&(Proof){symbols, MOST_PROOF_STEPS}, difference, -1, a, gap);
}
