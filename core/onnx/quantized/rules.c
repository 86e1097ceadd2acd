// What operators do with deferred inputs, where that needs no floats in memory.
#include "core/onnx/quantized/deferred.h"

enum { DEEPEST_SUM = INT32_MAX / (255 * 255) }; // more terms could overflow int32

// ---- Running an operator on other inputs ----

Slot task_output(const Task *task, int position) {
    if (task->deferred && task->deferred[position])
        return deferred_slot(task->deferred[position]);
    return (Slot){task->out[position]};
}

void give_slot(Task *task, Slot result) {
    if (result.deferred)
        task->deferred[0] = result.deferred;
    else
        task->out[0] = result.tensor;
}

// `node` is the room for the new task's node. False if the scope fails.
static bool substitute_inputs(Task *task, OnnxNode *node, const Slot *inputs, int count) {
    int *numbers = scope_allocate(task->scope, (size_t)count, sizeof *numbers);
    for (int i = 0; numbers && i < count; i++)
        numbers[i] = slot_is_given(inputs[i]) ? i : ABSENT;
    *node = *task->node;
    node->inputs = numbers;
    node->input_count = count;
    task->node = node;
    task->slots = inputs;
    return !task->scope->error;
}

Slot run_as(const Task *task, const char *name, Slot *inputs, int count) {
    Tensor *out[MAX_FIXED_OUTPUTS] = {0};
    Deferred *deferred[MAX_FIXED_OUTPUTS] = {0};
    Task other = *task;
    OnnxNode node;
    other.out = out;
    other.deferred = task->deferred ? deferred : NULL;
    if (substitute_inputs(&other, &node, inputs, count)) {
        node.kind = operator_find(name);
        node.output_count = 1;
        if (!run_on_integers(&other)) {
            for (int i = 0; i < count; i++)
                inputs[i].tensor = slot_values(task->scope, inputs[i]);
            node.kind->run(&other);
        }
    }
    Slot result = task->scope->error ? (Slot){failed_tensor()} : task_output(&other, 0);
    result.was_quantized = true;
    return result;
}

// ---- Forms ----

static bool is_single(const Tensor *parameter) { return !parameter->rank; }
static bool is_bounded(const Deferred *form) { return form->low > -INFINITY || form->high < INFINITY; }

// Null unless the input is one term, with any bias and bounds.
static const Deferred *scaled_input(const Task *task, int position) {
    const Deferred *form = input_slot(task, position).deferred;
    return form && form->form == FORM_SCALED ? form : NULL;
}

// Null unless all elements of the input have the same scale and zero point.
static const Deferred *uniform_input(const Task *task, int position) {
    const Deferred *form = scaled_input(task, position);
    return form && is_single(form->terms[0].scale) && is_single(form->terms[0].zero) && is_single(form->bias) ? form
                                                                                                              : NULL;
}

static Tensor *with_rank(Scope *scope, Tensor *parameter, int rank) {
    while (!scope->error && parameter->rank && parameter->rank < rank)
        parameter = unsqueeze(scope, parameter, 0);
    return parameter;
}

static bool give_form(Task *task, int position, const Deferred *form) {
    task->out[position] = NULL;
    task->deferred[position] = keep_deferred(task->scope, form);
    return true;
}

// ---- Moving and picking elements ----

// Runs the node with `values` as its first input. With `padding`, that is its third.
static void run_on(Task *task, Tensor *values, Tensor *padding) {
    const int count = MAX(task->node->input_count, padding ? 3 : 1);
    Slot *inputs = scope_allocate(task->scope, (size_t)count, sizeof *inputs);
    for (int i = 1; inputs && i < count; i++) {
        inputs[i] = input_slot(task, i);
        inputs[i].tensor = padding && i == 2 ? padding : slot_values(task->scope, inputs[i]);
    }
    Task other = *task;
    OnnxNode node;
    if (!inputs)
        return;
    inputs[0] = (Slot){values};
    if (substitute_inputs(&other, &node, inputs, count))
        node.kind->run(&other);
}

static bool pass_on(Task *task, const Deferred *form, Tensor *values, Tensor *padding) {
    run_on(task, values, padding);
    for (int i = 0; i < task->node->output_count && !task->scope->error && task->out[i]; i++) {
        Deferred result = *form;
        result.terms[0].values = task->out[i];
        give_form(task, i, &result);
    }
    return true;
}

static bool move(Task *task) {
    const Deferred *form = uniform_input(task, 0);
    return form && pass_on(task, form, form->terms[0].values, NULL);
}

// Scales for each channel go along, as those of a linear layer's weights must.
static bool transpose_scales(Task *task) {
    const Deferred *form = scaled_input(task, 0);
    if (!form || !is_single(form->bias))
        return false;
    Deferred result = *form;
    Term *term = &result.terms[0];
    Tensor **parts[] = {&term->values, &term->zero, &term->scale};
    for (int i = 0; i < COUNT_OF(parts) && !task->scope->error; i++)
        if (!i || !is_single(*parts[i])) {
            run_on(task, *parts[i], NULL);
            *parts[i] = task->out[0];
        }
    return give_form(task, 0, &result);
}

// Shapes are the host's work.
static bool measure(Task *task) {
    const Deferred *form = scaled_input(task, 0);
    Observer *paused = capture_pause(task->scope);
    if (form)
        run_on(task, form->terms[0].values, NULL);
    capture_resume(task->scope, paused);
    return form;
}

static bool pick_largest(Task *task) {
    const Deferred *form = uniform_input(task, 0);
    const Tensor *scale = form ? form->terms[0].scale : NULL;
    return scale && is_number(scale) && scale->value.real > 0 && dtype_size(form->terms[0].values->dtype) == 1 &&
           task->node->output_count == 1 && move(task);
}

static bool pad(Task *task) {
    const Deferred *form = uniform_input(task, 0);
    const Slot value = input_slot(task, 2);
    return form && int_option(task, "mode") == PAD_CONSTANT && is_number(form->terms[0].zero) &&
           is_exactly(form->bias, 0) && form->low <= 0 && form->high >= 0 && (!slot_is_given(value) || value.on_host) &&
           float_input_or(task, 2, float_option(task, "value")) == 0 &&
           pass_on(task, form, form->terms[0].values, form->terms[0].zero);
}

// A mean commutes with scales and shifts, but not with bounds.
static bool average(Task *task) {
    const Deferred *form = uniform_input(task, 0);
    if (!form || is_bounded(form) || !dtype_is_float(form->dtype) || form->terms[0].values->rank < 3)
        return false;
    Deferred result = *form;
    Tensor *values = form->terms[0].values;
    const char *outer = name_work(task->scope, "mean");
    result.terms[0].values = formula_with(task->scope, "x: mean(x)", TENSORS(values),
                                          OPTIONS(.compute = BK_F32, .axes = all_axes(values->rank) & ~all_axes(2)));
    task->scope->origin = outer;
    return give_form(task, 0, &result);
}

static bool same_number(const Tensor *a, const Tensor *b) { return is_number(b) && is_exactly(a, b->value.real); }

static bool have_same_units(const Deferred *a, const Deferred *b) {
    return a && b && a->dtype == b->dtype && a->terms[0].values->dtype == b->terms[0].values->dtype &&
           same_number(a->terms[0].scale, b->terms[0].scale) && same_number(a->terms[0].zero, b->terms[0].zero) &&
           same_number(a->bias, b->bias) && a->low == b->low && a->high == b->high;
}

// With unequal scales, each part is converted by itself once the result's scale is known.
static bool concat(Task *task) {
    const int count = task->node->input_count;
    Slot *parts = scope_allocate(task->scope, (size_t)count, sizeof *parts);
    Tensor **values = (Tensor **)scope_allocate(task->scope, (size_t)count, sizeof(Tensor *));
    bool agree = true, floats = true;
    for (int i = 0; i < count && !task->scope->error; i++) {
        parts[i] = input_slot(task, i);
        const Deferred *form = parts[i].deferred;
        agree = agree && have_same_units(uniform_input(task, 0), uniform_input(task, i));
        values[i] = agree ? form->terms[0].values : NULL;
        floats &= !parts[i].on_host && (form ? form->dtype : slot_dtype(parts[i])) == BK_F32;
    }
    if (task->scope->error || (!agree && !floats))
        return false;
    if (agree) {
        Deferred result = *parts[0].deferred;
        result.terms[0].values =
            call_named(task->scope, "cat", (Tensors){values, count}, ATTRS(int_attr("dim", int_option(task, "axis"))));
        return give_form(task, 0, &result);
    }
    for (int i = 0; i < count; i++)
        if (parts[i].deferred && parts[i].deferred->form == FORM_JOINED) // so that nesting has a limit
            parts[i] = (Slot){slot_values(task->scope, parts[i])};
    task->deferred[0] = keep_joined(task->scope, BK_F32, parts, count, int_option(task, "axis"));
    return true;
}

// ---- Arithmetic ----

static bool bound(Task *task, double low, double high) {
    const Deferred *form = input_slot(task, 0).deferred;
    if (!form || form->form == FORM_JOINED || !dtype_is_float(form->dtype) || !(low <= high))
        return false;
    Deferred result = *form;
    result.low = fmin(fmax(form->low, low), high);
    result.high = fmin(fmax(form->high, low), high);
    return give_form(task, 0, &result);
}

static bool relu(Task *task) { return bound(task, 0, INFINITY); }

static bool clip(Task *task) {
    double bounds[] = {has_option(task, "min") ? float_option(task, "min") : -INFINITY,
                       has_option(task, "max") ? float_option(task, "max") : INFINITY};
    for (int i = 0; i < 2; i++) {
        const Slot given = input_slot(task, 1 + i);
        if (slot_is_given(given) && (!given.on_host || given.tensor->rank))
            return false;
        bounds[i] = float_input_or(task, 1 + i, bounds[i]);
    }
    return bound(task, bounds[0], bounds[1]);
}

// Any float32 input as one term and a bias.
static Deferred as_scaled(const Task *task, int position) {
    const Deferred *form = scaled_input(task, position);
    if (form && !is_bounded(form))
        return *form;
    Scope *scope = task->scope;
    const Slot slot = input_slot(task, position);
    Tensor *values = slot.on_host && !slot.tensor->rank ? number(scope, float_input_or(task, position, 0))
                                                        : task_input(task, position);
    return scaled_form(scope, BK_F32, (Term){values, number(scope, 0), number(scope, 1)});
}

static Tensor *evaluate_now(Scope *scope, const Deferred *form) {
    const Term *term = &form->terms[0];
    if (dtype_is_float(term->values->dtype) && is_exactly(term->zero, 0) && is_exactly(term->scale, 1) &&
        is_exactly(form->bias, 0))
        return term->values;
    return slot_values(scope, deferred_slot((Deferred *)form));
}

// The operand with more elements comes first. False unless that one has the result's shape.
static bool read_operands(const Task *task, Deferred operands[2]) {
    for (int i = 0; i < 2; i++) {
        const Slot slot = input_slot(task, i);
        if ((slot.deferred ? slot.deferred->dtype : slot_dtype(slot)) != BK_F32 || int_option(task, "broadcast"))
            return false;
    }
    const Deferred a = as_scaled(task, 0), b = as_scaled(task, 1);
    const bool swaps = element_count(a.terms[0].values) < element_count(b.terms[0].values);
    operands[swaps] = a;
    operands[!swaps] = b;
    Spec result = spec_of(a.terms[0].values);
    return broadcast_into(task->scope, &result, b.terms[0].values) &&
           has_shape(operands[0].terms[0].values, result.rank, result.shape);
}

static bool is_smaller(const Deferred *a, const Deferred *b) {
    return element_count(a->terms[0].values) < element_count(b->terms[0].values);
}

// A smaller operand joins the bias.
static bool add(Task *task) {
    Scope *scope = task->scope;
    Deferred operands[2], *a = &operands[0], *b = &operands[1];
    if (!read_operands(task, operands))
        return false;
    const bool joins = is_smaller(b, a);
    a->bias = affine(scope, a->bias, number(scope, 1), joins ? evaluate_now(scope, b) : b->bias);
    if (!joins) {
        a->form = FORM_SUM;
        a->terms[1] = b->terms[0];
    }
    return give_form(task, 0, a);
}

// A smaller operand, such as the gate of a squeeze-and-excitation block, joins the scale.
static bool multiply(Task *task) {
    Scope *scope = task->scope;
    Deferred operands[2], *a = &operands[0], *b = &operands[1];
    if (!read_operands(task, operands))
        return false;
    Term *term = &a->terms[0];
    if (is_smaller(b, a)) {
        Tensor *factor = with_rank(scope, evaluate_now(scope, b), term->values->rank);
        term->scale = times(scope, term->scale, factor);
        a->bias = times(scope, a->bias, factor);
        return give_form(task, 0, a);
    }
    if (!is_exactly(a->bias, 0) || !is_exactly(b->bias, 0) || !is_single(b->terms[0].scale))
        return false;
    a->form = FORM_PRODUCT;
    term->scale = times(scope, term->scale, b->terms[0].scale);
    a->terms[1] = (Term){b->terms[0].values, b->terms[0].zero, number(scope, 1)};
    return give_form(task, 0, a);
}

// ---- Normalisation, in which a zero point cancels ----

// Null unless the input is float32 that is held as bytes, with a positive scale that the host knows.
static const Term *row_input(const Task *task) {
    const Deferred *form = uniform_input(task, 0);
    const Term *term = form ? &form->terms[0] : NULL;
    const bool suits = form && form->dtype == BK_F32 && !is_bounded(form) && dtype_size(term->values->dtype) == 1 &&
                       term->values->rank && element_count(term->values) && is_number(term->scale) &&
                       term->scale->value.real > 0;
    return suits ? term : NULL;
}

static bool layer_norm(Task *task) {
    Scope *scope = task->scope;
    const Term *x = row_input(task);
    if (!x || task->node->output_count > 1)
        return false;
    const Spec space = spec_of(x->values);
    const double step = x->scale->value.real, epsilon = float_option(task, "epsilon") / (step * step);
    const uint32_t axes = all_axes(space.rank) & ~all_axes(axis_option(task, "axis", space.rank));
    Tensor *scale = task_input(task, 1), *bias = task_input(task, 2), *moments[2];
    if (!require_broadcasts_to(scope, scale, "the scale", &space) ||
        !require_broadcasts_to(scope, bias, "the bias", &space))
        return true;
    const char *outer = name_work(scope, "layer_norm");
    formula_outputs(scope, "x: mean(x); variance(x)", TENSORS(x->values), OPTIONS(.compute = BK_F32, .axes = axes),
                    moments);
    Tensor *standard =
        formula_with(scope, "x, centre, spread, eps: (x - centre) * rsqrt(spread + eps)",
                     TENSORS(x->values, moments[0], moments[1], number(scope, epsilon)), OPTIONS(.compute = BK_F32));
    scope->origin = outer;
    Deferred result =
        scaled_form(scope, BK_F32, (Term){standard, number(scope, 0), with_rank(scope, scale, space.rank)});
    result.bias = bias ? bias : result.bias;
    return give_form(task, 0, &result);
}

// Bytes lie within 128 steps of the middle of their range. With small steps, that can stand in for a row's maximum.
static bool softmax(Task *task) {
    static const double LARGEST_STEP = 0.25; // exp(128 steps) and its inverse leave much room in float32
    Scope *scope = task->scope;
    const Term *x = row_input(task);
    if (!x || x->scale->value.real > LARGEST_STEP || task->opset < 13)
        return false;
    const int rank = x->values->rank, axis = has_option(task, "axis") ? axis_option(task, "axis", rank) : rank - 1;
    const double middle = (double)dtype_lowest(x->values->dtype) + 128;
    Tensor *made[2];
    const char *outer = name_work(scope, "softmax");
    formula_outputs(scope, "x, step, shift: e = exp(x * step + shift); e; sum(e)",
                    TENSORS(x->values, x->scale, number(scope, -middle * x->scale->value.real)),
                    OPTIONS(.compute = BK_F32, .axes = AXIS(axis)), made);
    const Deferred result =
        scaled_form(scope, BK_F32, (Term){made[0], number(scope, 0), FORMULA(scope, "total: 1 / total", made[1])});
    scope->origin = outer;
    return give_form(task, 0, &result);
}

// ---- Products ----

// Bounds that the integers cannot pass anyway, such as those of a ReLU after a zero point of 0, do not count.
static bool bounds_are_idle(const Deferred *form) {
    const Term *term = &form->terms[0];
    if (!is_bounded(form))
        return true;
    if (!is_number(term->scale) || !is_number(term->zero) || !(term->scale->value.real > 0))
        return false;
    const double scale = term->scale->value.real, zero = term->zero->value.real;
    return form->low <= ((double)dtype_lowest(term->values->dtype) - zero) * scale &&
           form->high >= ((double)dtype_highest(term->values->dtype) - zero) * scale;
}

// Null unless the input is bytes with `rank` axes or more, whose zero point is a whole number.
static const Term *factor_input(const Task *task, int position, int rank) {
    const Deferred *form = scaled_input(task, position);
    const bool suits = form && dtype_is_float(form->dtype) && dtype_size(form->terms[0].values->dtype) == 1 &&
                       form->terms[0].values->rank >= rank && is_exactly(form->bias, 0) && bounds_are_idle(form);
    return suits ? &form->terms[0] : NULL;
}

static bool varies_only_along(const Term *term, uint32_t axes) {
    const Tensor *parameters[] = {term->scale, term->zero};
    bool only = true;
    for (int i = 0; i < COUNT_OF(parameters); i++)
        only &= count_over(parameters[i]->shape, parameters[i]->rank, ~axes) == 1;
    return only;
}

static bool is_uniform(const Term *term) { return is_single(term->scale) && is_single(term->zero); }

static bool give_product(Task *task, Tensor *sums, Tensor *scale, Tensor *bias) {
    Scope *scope = task->scope;
    scale = with_rank(scope, scale, sums->rank);
    Deferred result = scaled_form(scope, input_slot(task, 0).deferred->dtype, (Term){sums, number(scope, 0), scale});
    result.bias = bias ? bias : result.bias;
    return give_form(task, 0, &result);
}

static bool conv(Task *task) {
    Scope *scope = task->scope;
    const Term *x = factor_input(task, 0, 3), *weight = factor_input(task, 1, 3);
    if (!x || !weight || !is_uniform(x) || !varies_only_along(weight, AXIS(0)) ||
        shape_product(weight->values->shape + 1, weight->values->rank - 1) > DEEPEST_SUM)
        return false;
    Tensor *sums = task_conv_integer(task, TENSORS(x->values, weight->values, x->zero, weight->zero), false);
    Tensor *bias = task_input(task, 2);
    if (scope->error || !require_vector(scope, x->values, bias, "bias", sums->shape[1]))
        return true;
    Tensor *scale = is_single(weight->scale) ? weight->scale : along_axis(scope, weight->scale, 1, sums->rank);
    return give_product(task, sums, times(scope, scale, x->scale), along_axis(scope, bias, 1, sums->rank));
}

static Term transposed(Scope *scope, Term term) {
    Tensor **parts[] = {&term.values, &term.zero, &term.scale};
    for (int i = 0; i < COUNT_OF(parts); i++)
        *parts[i] = is_single(*parts[i]) ? *parts[i] : transpose(scope, *parts[i], 0, 1);
    return term;
}

static bool matmul(Task *task) {
    Scope *scope = task->scope;
    const Term *left = factor_input(task, 0, 2), *right = factor_input(task, 1, 2);
    const bool is_gemm = has_option(task, "alpha");
    if (!left || !right || (is_gemm && (left->values->rank > 2 || right->values->rank > 2)))
        return false;
    const Term a = int_option(task, "transA") ? transposed(scope, *left) : *left;
    const Term b = int_option(task, "transB") ? transposed(scope, *right) : *right;
    if (scope->error || !is_uniform(&a) || !varies_only_along(&b, ~AXIS(b.values->rank - 2)) ||
        a.values->shape[a.values->rank - 1] > DEEPEST_SUM)
        return false;
    Tensor *sums = CALL(task, "matmul_integer", ATTRS(int_attr("exact", false)), a.values, b.values, a.zero, b.zero);
    Tensor *scale =
        times(scope, b.scale, times(scope, a.scale, number(scope, is_gemm ? float_option(task, "alpha") : 1)));
    Tensor *bias = float_option(task, "beta") != 0 ? task_input(task, 2) : NULL;
    const Spec result = spec_of(sums);
    require_broadcasts_to(scope, bias, "C", &result);
    return give_product(task, sums, scale, bias ? times(scope, bias, number(scope, float_option(task, "beta"))) : NULL);
}

static const struct {
    const char *name;
    bool (*run)(Task *task);
} rules[] = {
    {"Conv", conv},
    {"Gemm", matmul},
    {"MatMul", matmul},
    {"Add", add},
    {"Mul", multiply},
    {"LayerNormalization", layer_norm},
    {"Softmax", softmax},
    {"Relu", relu},
    {"Clip", clip},
    {"GlobalAveragePool", average},
    {"GlobalMaxPool", pick_largest},
    {"MaxPool", pick_largest},
    {"Concat", concat},
    {"Pad", pad},
    {"Shape", measure},
    {"Size", measure},
    {"Identity", transpose_scales},
    {"Transpose", transpose_scales},
    {"DepthToSpace", move},
    {"Expand", move},
    {"Flatten", move},
    {"Gather", move},
    {"Reshape", move},
    {"Slice", move},
    {"SpaceToDepth", move},
    {"Split", move},
    {"Squeeze", move},
    {"Tile", move},
    {"Unsqueeze", move},
};

bool run_on_integers(Task *task) {
    bool any = false;
    for (int i = 0; i < task->node->input_count; i++)
        any = any || input_slot(task, i).deferred;
    for (int i = 0; any && i < COUNT_OF(rules); i++)
        if (strcmp(rules[i].name, task->node->kind->name) == 0)
            return rules[i].run(task) || task->scope->error;
    return false;
}
