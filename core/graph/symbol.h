// Symbols: numbers that are computed from the extents of dynamic axes. Each has an example, its value in the trace.
//
// Equal expressions of integers mostly get the same symbol, so `a == b` proves that two are equal at every size.
#pragma once

#include "base/text.h"
#include "core/context.h"

typedef int Symbol; // a position in Symbols.nodes. Operands come before what they make

typedef enum {
    SYMBOL_CONSTANT,
    SYMBOL_EXTENT,
    // Of two operands of one type.
    SYMBOL_ADD,
    SYMBOL_MUL,
    SYMBOL_MIN,
    SYMBOL_MAX,
    SYMBOL_FLOOR_DIV, // integers
    SYMBOL_MOD,       // integers; it has the divisor's sign
    SYMBOL_DIV,       // floats, as are the next two
    SYMBOL_FMOD,
    SYMBOL_POW,
    // Comparisons, which give the integer 0 or 1.
    SYMBOL_LESS,
    SYMBOL_LESS_EQUAL,
    SYMBOL_EQUAL,
    SYMBOL_NOT_EQUAL,
    // Of one operand. The last two give integers.
    SYMBOL_TO_FLOAT,
    SYMBOL_TO_SINGLE, // rounds a float to single precision
    SYMBOL_SQRT,
    SYMBOL_FLOOR,
    SYMBOL_ROUND, // ties go to the even one
} SymbolKind;

// How an extent is expected to vary. That decides what export refuses and declares, but never what a file computes.
typedef enum {
    EXTENT_GROWS,    // with a dynamic axis, so a guard may not pin it
    EXTENT_MAY_STAY, // the same at all sizes, for all that is known
    EXTENT_DECLARED, // a loaded model says that it is fixed
} ExtentHint;

typedef struct {
    SymbolKind kind;
    bool is_float;
    Symbol a, b; // the same, for one operand
    Arg example;
    int depth;
    int value; // whose extent it is, or the latest such value among its operands
    // For an extent.
    int axis;
    const char *name; // may be null
    ExtentHint hint;
} SymbolNode;

// A comparison that held in the trace, and that the traced calls depend on.
typedef struct {
    Symbol condition;
    const char *place;
} SymbolGuard;

// The first error sticks, and functions then give the constant 1.
typedef struct {
    ARRAY(SymbolNode) nodes;
    ARRAY(SymbolGuard) guards;
    const char *place; // the user's line, for new guards. It may be ""
    bk_error *error;
} Symbols;

static inline const SymbolNode *symbol_node(const Symbols *symbols, Symbol x) { return &symbols->nodes.items[x]; }
static inline bool symbol_varies(const Symbols *symbols, Symbol x) {
    return symbol_node(symbols, x)->kind != SYMBOL_CONSTANT;
}
static inline int64_t symbol_example(const Symbols *symbols, Symbol x) {
    return symbol_node(symbols, x)->example.integer;
}
static inline bool symbol_has_operands(const SymbolNode *node) { return node->kind > SYMBOL_EXTENT; }
static inline bool symbol_compares(const SymbolNode *node) {
    return node->kind >= SYMBOL_LESS && node->kind <= SYMBOL_NOT_EQUAL;
}

// ---- symbol.c: the nodes ----

// Both need zeroed symbols, which may be used only if the scope has not failed.
void symbols_open(Scope *scope, Symbols *symbols);
void symbols_copy(Scope *scope, Symbols *to, const Symbols *from);
void symbols_free(Symbols *symbols);
// Moves any error to the scope. True if that has not failed.
bool symbols_check(Scope *scope, Symbols *symbols);
Symbol symbols_fail(Symbols *symbols, bk_error *error);

Symbol symbol_int(Symbols *symbols, int64_t value);
Symbol symbol_float(Symbols *symbols, double value);
Symbol symbol_extent(Symbols *symbols, int value, int axis, int64_t example, ExtentHint hint, const char *name);
// The node as it is given, or the constant that it comes to.
Symbol symbol_make(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b);
// The value of a node with operands, given theirs. False on overflow, or on division by zero.
bool symbol_compute(const Symbols *symbols, const SymbolNode *node, Arg a, Arg b, Arg *result);
// `marks` has a flag for each symbol. Sets those of all that the marked ones are made from.
void symbols_mark_operands(const Symbols *symbols, bool *marks);
void symbol_describe(const Symbols *symbols, Symbol x, Text *text);

// ---- linear.c: integers as sums of terms ----

enum { MAX_TERMS = 24 };

typedef struct {
    int count;
    struct {
        Symbol atom; // no sum, constant or multiple. They are in rising order
        int64_t factor;
    } terms[MAX_TERMS];
    int64_t constant;
} Linear;

// Adds `factor` times the integer `x`. False if the sum gets too long or too large.
bool linear_add(const Symbols *symbols, Linear *sum, Symbol x, int64_t factor);
Symbol linear_symbol(Symbols *symbols, const Linear *sum);
// True only if x >= 0, or a + gap <= b, at every size. They may miss that it is so.
bool never_negative(const Symbols *symbols, Symbol x);
bool always_below(const Symbols *symbols, Symbol a, Symbol b, int64_t gap);

// ---- arithmetic.c: as in Python, with simplification. An integer that meets a float becomes one ----

Symbol symbol_add(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_sub(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_mul(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_div(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_floor_div(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_ceil_div(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_min(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_max(Symbols *symbols, Symbol a, Symbol b);
Symbol symbol_compare(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b);
Symbol symbol_to_float(Symbols *symbols, Symbol x);
Symbol symbol_to_single(Symbols *symbols, Symbol x);
Symbol symbol_floor(Symbols *symbols, Symbol x);
Symbol symbol_ceil(Symbols *symbols, Symbol x);
// `condition` is 0 or 1.
Symbol symbol_select(Symbols *symbols, Symbol condition, Symbol a, Symbol b);
// x * factor + shift
Symbol symbol_line(Symbols *symbols, Symbol x, int64_t factor, int64_t shift);
// See bk_number_apply. `b` is null if there is one operand.
Symbol symbol_apply(Symbols *symbols, const char *name, Symbol a, const Symbol *b);

// ---- guards.c ----

// Gives the example, and keeps a guard that the symbol has that value.
Arg symbol_read(Symbols *symbols, Symbol x);
// The same for a comparison of the two.
bool symbol_decide(Symbols *symbols, SymbolKind kind, Symbol a, Symbol b);
// Whether a guard that `x` has its example's value would hold only near the example's sizes.
bool symbol_would_pin(Symbols *symbols, Symbol x);
// Whether the guard is an equality with a constant that pins an axis in that way.
bool guard_pins(Symbols *symbols, SymbolGuard guard);
