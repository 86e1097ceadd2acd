// Deferred values: keeping them, and turning them into floats or into other integers.
#include "core/onnx/quantized/deferred.h"

#include <stdio.h>

static Tensor *named_formula(Scope *scope, const char *name, const char *text, Tensors inputs, DType dtype) {
    const char *outer = name_work(scope, name);
    Tensor *result = formula_with(scope, text, inputs, OPTIONS(.compute = BK_F32, .dtypes = {dtype}));
    scope->origin = outer;
    return result;
}

Tensor *affine(Scope *scope, Tensor *x, Tensor *scale, Tensor *shift) {
    if (scope->error)
        return failed_tensor();
    if (is_exactly(x, 0))
        return shift;
    if (is_number(x) && is_number(scale) && is_number(shift))
        return number(scope, x->value.real * scale->value.real + shift->value.real);
    if (is_exactly(shift, 0) && (is_exactly(scale, 1) || is_exactly(x, 1)))
        return is_exactly(scale, 1) ? x : scale;
    return named_formula(scope, "rescale",
                         is_exactly(shift, 0) ? "x, scale, shift: x * scale" : "x, scale, shift: x * scale + shift",
                         TENSORS(x, scale, shift), BK_F32);
}

Tensor *times(Scope *scope, Tensor *a, Tensor *b) { return affine(scope, a, b, number(scope, 0)); }

Deferred scaled_form(Scope *scope, DType dtype, Term term) {
    return (Deferred){.dtype = dtype, .terms = {term}, .bias = number(scope, 0), .low = -INFINITY, .high = INFINITY};
}

static void for_each_reference(const Deferred *deferred, void (*visit)(const void *object)) {
    for (int i = 0; i < COUNT_OF(deferred->terms); i++) {
        visit(deferred->terms[i].values);
        visit(deferred->terms[i].zero);
        visit(deferred->terms[i].scale);
    }
    visit(deferred->bias);
    for (int i = 0; i < deferred->part_count; i++) {
        visit(deferred->parts[i].tensor);
        visit(deferred->parts[i].deferred);
    }
}

static void add_reference(const void *object) { retain(object); }

static void destroy_deferred(void *object) {
    for_each_reference(object, release);
    free(object);
}

static Deferred *keep(Scope *scope, const Deferred *form, const Slot *parts) {
    static const ObjectKind kind = {"deferred value", destroy_deferred};
    const size_t part_bytes = (size_t)form->part_count * sizeof(Slot);
    Deferred *kept = scope->error ? NULL : scope_own(scope, object_new(&kind, sizeof *kept + part_bytes));
    if (!kept)
        return NULL;
    memcpy((char *)kept + sizeof(Object), (const char *)form + sizeof(Object), sizeof *kept - sizeof(Object));
    if (parts)
        memcpy(kept->parts, parts, part_bytes);
    for_each_reference(kept, add_reference);
    return kept;
}

Deferred *keep_deferred(Scope *scope, const Deferred *form) { return keep(scope, form, NULL); }

Deferred *keep_joined(Scope *scope, DType dtype, const Slot *parts, int count, int64_t axis) {
    return keep(scope, &(Deferred){.form = FORM_JOINED, .dtype = dtype, .axis = axis, .part_count = count}, parts);
}

typedef struct {
    char chars[48];
} TermText;

// Whatever would change nothing is left out, since this runs for each element of a product's result.
static TermText term_text(const Term *term, char name) {
    TermText text;
    const int length =
        snprintf(text.chars, sizeof text.chars, is_exactly(term->zero, 0) ? "%c" : "(%c - %c_zero)", name, name);
    if (!is_exactly(term->scale, 1))
        snprintf(text.chars + length, sizeof text.chars - (size_t)length, " * %c_scale", name);
    return text;
}

// As one map. With `rounds`, the bounds are whole numbers.
static Tensor *evaluate(Scope *scope, const Deferred *form, DType dtype, bool rounds) {
    if (scope->error)
        return failed_tensor();
    const Term *a = &form->terms[0], *b = &form->terms[1];
    const char *bias = is_exactly(form->bias, 0) ? "" : " + bias";
    char value[128], text[256];
    if (form->form == FORM_SCALED)
        snprintf(value, sizeof value, "%s%s", term_text(a, 'a').chars, bias);
    else if (form->form == FORM_PRODUCT)
        snprintf(value, sizeof value, "%s * %s%s", term_text(a, 'a').chars, term_text(b, 'b').chars, bias);
    else // two fused multiply-adds
        snprintf(value, sizeof value, "%s + (%s%s)", term_text(a, 'a').chars, term_text(b, 'b').chars, bias);
    const bool bounded = form->low > -INFINITY || form->high < INFINITY;
    // As constants, the bounds tell the planner that the result fits its type.
    const char *bounds = form->low == 0 && form->high == UINT8_MAX ? "0, 255" : "low, high";
#define NAMES "a, a_zero, a_scale, b, b_zero, b_scale, bias, low, high: "
    if (rounds || bounded)
        snprintf(text, sizeof text, rounds ? NAMES "clip(round(%s), %s)" : NAMES "clip(%s, %s)", value, bounds);
    else
        snprintf(text, sizeof text, NAMES "%s", value);
#undef NAMES
    return named_formula(scope, rounds ? "quantize" : "dequantize", text,
                         TENSORS(a->values, a->zero, a->scale, b->values, b->zero, b->scale, form->bias,
                                 number(scope, form->low), number(scope, form->high)),
                         dtype);
}

static Tensor **room_for_parts(Scope *scope, const Deferred *joined) {
    return (Tensor **)scope_allocate(scope, (size_t)joined->part_count, sizeof(Tensor *));
}

static Tensor *join(Scope *scope, const Deferred *joined, Tensor **parts) {
    return call_named(scope, "cat", (Tensors){parts, joined->part_count}, ATTRS(int_attr("dim", joined->axis)));
}

Tensor *slot_values(Scope *scope, Slot slot) {
    const Deferred *form = slot.deferred;
    if (slot.tensor || !form)
        return slot.tensor;
    if (form->form != FORM_JOINED)
        return evaluate(scope, form, form->dtype, false);
    Tensor **parts = room_for_parts(scope, form);
    for (int i = 0; parts && i < form->part_count; i++)
        parts[i] = slot_values(scope, form->parts[i]);
    return join(scope, form, parts);
}

// The same value in units of `scale`, counted from `zero`.
static void change_units(Scope *scope, Deferred *form, double scale, double zero) {
    Tensor *inverse = number(scope, 1 / scale);
    form->bias = affine(scope, form->bias, inverse, number(scope, zero));
    for (int i = 0; i < (form->form == FORM_SUM ? 2 : 1); i++) {
        Term *term = &form->terms[i];
        term->scale = times(scope, term->scale, inverse);
        if (form->form == FORM_PRODUCT)
            continue;
        form->bias = affine(scope, times(scope, term->zero, number(scope, -1)), term->scale, form->bias);
        term->zero = number(scope, 0);
    }
}

static double quantize_bound(double bound, DType dtype, double scale, double zero) {
    return fmin(fmax(rintf((float)bound / (float)scale) + zero, (double)dtype_lowest(dtype)),
                (double)dtype_highest(dtype));
}

Tensor *quantize_slot(Scope *scope, Slot slot, DType dtype, double scale, double zero) {
    if (slot.deferred && slot.deferred->form == FORM_JOINED) {
        Tensor **parts = room_for_parts(scope, slot.deferred);
        for (int i = 0; parts && i < slot.deferred->part_count; i++)
            parts[i] = quantize_slot(scope, slot.deferred->parts[i], dtype, scale, zero);
        return join(scope, slot.deferred, parts);
    }
    Deferred form = slot.deferred ? *slot.deferred
                                  : scaled_form(scope, BK_F32, (Term){slot.tensor, number(scope, 0), number(scope, 1)});
    form.low = quantize_bound(form.low, dtype, scale, zero);
    form.high = quantize_bound(form.high, dtype, scale, zero);
    const Term *term = &form.terms[0];
    if (form.form == FORM_SCALED && term->values->dtype == dtype && is_exactly(term->scale, scale) &&
        is_exactly(term->zero, zero) && is_exactly(form.bias, 0) && form.low == (double)dtype_lowest(dtype) &&
        form.high == (double)dtype_highest(dtype))
        return term->values;
    change_units(scope, &form, scale, zero);
    return evaluate(scope, &form, dtype, true);
}
