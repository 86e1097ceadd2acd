// Complex arithmetic, in terms of real ops. Formulas are ops of their own here, so that export can write them out.
#include "core/ops/complex/lower.h"

#include "core/ops/common.h"

enum { HIGHEST_POWER_BY_PRODUCTS = 4, MOST_COMPLEX_FACTORS = 8 };

#define PART(op, names, text)                                                                                          \
    { .name = (op), .inputs = (names), .formula = (text), .floating = true, .internal = true }
// Smith's division, which squares nothing that could overflow: p is the divisor's larger part.
#define QUOTIENT "a, b, c, d: wide = abs(c) >= abs(d); p = wide ? c : d; q = wide ? d : c; r = q / (p == 0 ? 1 : p); "

static const Op formula_ops[] = {
    PART("complex_mul_real", "a~, b~, c~, d~", "a, b, c, d: a * c - b * d"),
    PART("complex_mul_imag", "a~, b~, c~, d~", "a, b, c, d: a * d + b * c"),
    PART("complex_div_real", "a~, b~, c~, d~", QUOTIENT "(wide ? a + b * r : a * r + b) / (p + q * r)"),
    PART("complex_div_imag", "a~, b~, c~, d~", QUOTIENT "(wide ? b - a * r : b * r - a) / (p + q * r)"),
    // A zero factor wins over an infinite or undefined one, so that a power of 0 is 0.
    PART("complex_exp_real", "a~, b~", "a, b: e = exp(a); e * cos(e == 0 ? 0 : b)"),
    PART("complex_exp_imag", "a~, b~", "a, b: e = exp(a); (e == inf && b == 0 ? 0 : e) * sin(e == 0 ? 0 : b)"),
    // Scaled against overflow. Its gradient at 0 is 0.
    PART("complex_abs", "a~, b~",
         "a, b: top = detach(maximum(abs(a), abs(b))); s = top == 0 || top == inf ? 1 : top; u = a / s; v = b / s; "
         "top == 0 ? 0 : s * sqrt(top == 0 ? 1 : u * u + v * v)"),
};
REGISTER_OP_TABLE(formula_ops)

static Tensor *input(const Lowering *self, int position) { return self->inputs.items[position]; }

static Parts by_formulas(Scope *scope, const char *real, const char *imag, Parts x, Parts y) {
    const Tensors parts = TENSORS(x.real, x.imag ? x.imag : integer(scope, 0), y.real, y.imag);
    Tensor *first = call_named(scope, real, parts, NO_ATTRS);
    return (Parts){first, call_named(scope, imag, parts, NO_ATTRS)};
}

static Parts by_real(Scope *scope, const char *op, Parts x, Tensor *y) {
    Tensor *first = REAL_CALL(scope, op, x.real, y);
    return (Parts){first, REAL_CALL(scope, op, x.imag, y)};
}

static Parts times(Scope *scope, Parts x, Parts y) {
    if (!x.imag || !y.imag)
        return x.imag ? by_real(scope, "mul", x, y.real) : by_real(scope, "mul", y, x.real);
    return by_formulas(scope, "complex_mul_real", "complex_mul_imag", x, y);
}

static Parts over(Scope *scope, Parts x, Parts y) {
    return y.imag ? by_formulas(scope, "complex_div_real", "complex_div_imag", x, y) : by_real(scope, "div", x, y.real);
}

static Tensor *magnitude(Scope *scope, Parts x) {
    return x.imag ? REAL_CALL(scope, "complex_abs", x.real, x.imag) : REAL_CALL(scope, "abs", x.real);
}

static Parts exponential(Scope *scope, Parts x) {
    Tensor *real = REAL_CALL(scope, "complex_exp_real", x.real, x.imag);
    return (Parts){real, REAL_CALL(scope, "complex_exp_imag", x.real, x.imag)};
}

static Parts logarithm(Scope *scope, Parts x) {
    Tensor *real = REAL_CALL(scope, "log", magnitude(scope, x));
    return (Parts){real, REAL_CALL(scope, "atan2", x.imag, x.real)};
}

static Parts whole_power(Scope *scope, Parts x, int exponent) {
    Parts y = x;
    for (int i = 1; i < abs(exponent); i++)
        y = times(scope, y, x);
    return exponent < 0 ? over(scope, (Parts){integer(scope, 1)}, y) : y;
}

static Parts power(Scope *scope, Parts x, Parts exponent) {
    return exponential(scope, times(scope, logarithm(scope, x), exponent));
}

static Tensor *lower_mul(const Lowering *self) {
    const Parts x = parts_of(self->scope, input(self, 0));
    return from_parts(self->scope, times(self->scope, x, parts_of(self->scope, input(self, 1))));
}

static Tensor *lower_div(const Lowering *self) {
    Scope *scope = self->scope;
    REQUIRE(scope, !attr_int(self->attrs, "rounding_mode"), BK_ERROR_TYPE, "div: a complex quotient cannot be rounded");
    const Parts x = parts_of(scope, input(self, 0));
    return from_parts(scope, over(scope, x, parts_of(scope, input(self, 1))));
}

static Tensor *lower_pow(const Lowering *self) {
    Scope *scope = self->scope;
    Tensor *base = input(self, 0), *exponent = input(self, 1);
    if (!exponent->device && !exponent->is_complex && !tracer_of(scope)) { // in a trace, a number may be a symbol
        const double value = exponent->dtype == BK_F64 ? exponent->value.real : (double)exponent->value.integer;
        if (value == 0) // the real power keeps a gradient
            return from_parts(scope,
                              both_parts_of(scope, REAL_CALL(scope, "pow", parts_of(scope, base).real, exponent)));
        if (value == trunc(value) && fabs(value) <= HIGHEST_POWER_BY_PRODUCTS)
            return from_parts(scope, whole_power(scope, parts_of(scope, base), (int)value));
    }
    const Parts y = parts_of(scope, exponent);
    Parts x = both_parts_of(scope, base);
    if (exponent->device) // so that the logarithm is a tensor, in the result's precision
        x = by_real(scope, "sub", x, REAL_CALL(scope, "zeros_like", y.real));
    return from_parts(scope, power(scope, x, y));
}

static Tensor *lower_function(const Lowering *self) {
    Scope *scope = self->scope;
    const char *name = self->op->name;
    const Parts x = parts_of(scope, input(self, 0));
    if (strcmp(name, "conj") == 0)
        return from_parts(scope, (Parts){x.real, REAL_CALL(scope, "neg", x.imag)});
    if (strcmp(name, "exp") == 0 || strcmp(name, "log") == 0)
        return from_parts(scope, (*name == 'e' ? exponential : logarithm)(scope, x));
    if (strcmp(name, "sqrt") == 0)
        return from_parts(scope, power(scope, x, (Parts){number(scope, 0.5)}));
    return from_parts(scope, whole_power(scope, x, strcmp(name, "square") == 0 ? 2 : -1));
}

static Tensor *lower_part(const Lowering *self) {
    const Attrs which = ATTRS(int_attr("dim", -1), int_attr("index", strcmp(self->op->name, "imag") == 0));
    return call_named(self->scope, "select", TENSORS(REAL_CALL(self->scope, "view_as_real", input(self, 0))), which);
}

static Tensor *lower_abs(const Lowering *self) { return magnitude(self->scope, parts_of(self->scope, input(self, 0))); }

static Tensor *lower_angle(const Lowering *self) {
    const Parts x = parts_of(self->scope, input(self, 0));
    return REAL_CALL(self->scope, "atan2", x.imag, x.real);
}

static Tensor *lower_norm(const Lowering *self) {
    return call_op(self->scope, self->op, TENSORS(lower_abs(self)), self->attrs);
}

static Tensor *distance(const Lowering *self) {
    return REAL_CALL(self->scope, "abs", call_named(self->scope, "sub", self->inputs, NO_ATTRS));
}

static Tensor *lower_l1_loss(const Lowering *self) {
    Tensor *gap = distance(self);
    return call_op(self->scope, self->op, TENSORS(gap, REAL_CALL(self->scope, "zeros_like", gap)), self->attrs);
}

// The test is made on both parts, and the rule's text is the op that joins the answers.
static Tensor *lower_test(const Lowering *self) {
    Tensor *reals[2], *imags[2];
    for (int i = 0; i < self->inputs.count; i++) {
        const Parts parts = both_parts_of(self->scope, input(self, i));
        reals[i] = parts.real;
        imags[i] = parts.imag;
    }
    Tensor *first = call_op(self->scope, self->op, (Tensors){reals, self->inputs.count}, NO_ATTRS);
    return REAL_CALL(self->scope, self->rule->text, first,
                     call_op(self->scope, self->op, (Tensors){imags, self->inputs.count}, NO_ATTRS));
}

static Tensor *lower_isclose(const Lowering *self) {
    Scope *scope = self->scope;
    Tensor *gap = distance(self), *size = magnitude(scope, both_parts_of(scope, input(self, 1)));
    Tensor *allowed = REAL_CALL(scope, "mul", size, number(scope, attr_float(self->attrs, "rtol")));
    allowed = REAL_CALL(scope, "add", allowed, number(scope, attr_float(self->attrs, "atol")));
    Tensor *near = REAL_CALL(scope, "le", gap, allowed);
    near = REAL_CALL(scope, "logical_and", near, REAL_CALL(scope, "isfinite", gap));
    return REAL_CALL(scope, "logical_or", near, call_named(scope, "eq", self->inputs, NO_ATTRS));
}

// For an op that is linear in each input: the sum over every choice of a part for each, times i for each imaginary one.
static Tensor *lower_product(const Lowering *self) {
    Scope *scope = self->scope;
    const int count = self->inputs.count;
    if (!REQUIRE(scope, count <= MOST_COMPLEX_FACTORS, BK_ERROR_UNSUPPORTED,
                 "%s: a complex product has at most %d operands", self->op->name, MOST_COMPLEX_FACTORS))
        return NULL;
    Parts factors[MOST_COMPLEX_FACTORS];
    Tensor *chosen[MOST_COMPLEX_FACTORS], *sums[2] = {0};
    unsigned complex_inputs = 0;
    for (int i = 0; i < count; i++) {
        factors[i] = parts_of(scope, input(self, i));
        complex_inputs |= factors[i].imag ? INPUT(i) : 0;
    }
    for (unsigned imaginary = 0; imaginary <= complex_inputs; imaginary++) {
        if (imaginary & ~complex_inputs)
            continue;
        for (int i = 0; i < count; i++)
            chosen[i] = imaginary & INPUT(i) ? factors[i].imag : factors[i].real;
        const int quarter_turns = __builtin_popcount(imaginary);
        Tensor *term = call_op(scope, self->op, (Tensors){chosen, count}, self->attrs),
               **sum = &sums[quarter_turns % 2];
        *sum = *sum ? REAL_CALL(scope, quarter_turns & 2 ? "sub" : "add", *sum, term) : term;
    }
    return from_parts(scope, (Parts){sums[0], sums[1]});
}

const ComplexRule arithmetic_rules[] = {
    {"mul", lower_mul, 2},
    {"div", lower_div, 2},
    {"pow", lower_pow, 2},
    {"conj exp log sqrt square reciprocal", lower_function, 1},
    {"real imag", lower_part, 1},
    {"abs", lower_abs, 1},
    {"angle", lower_angle, 1},
    {"norm", lower_norm, 1},
    {"l1_loss", lower_l1_loss, 2},
    {"eq", lower_test, 2, .text = "logical_and"},
    {"ne", lower_test, 2, .text = "logical_or"},
    {"isnan isinf", lower_test, 1, .text = "logical_or"},
    {"isfinite", lower_test, 1, .text = "logical_and"},
    {"isclose", lower_isclose, 2},
    {"matmul mm bmm mv dot outer", lower_product, 2},
    {"einsum", lower_product},
    {0},
};
