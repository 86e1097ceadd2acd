// A call on complex tensors becomes calls of ops on their parts. That happens before the dispatcher traces or tracks
// anything, so gradients, plans and ONNX export need to know nothing of it. An op without a rule is refused.
#include "core/ops/complex/lower.h"

#include "core/ops/common.h"

// The complex type that the attribute dtype asks for, or 0.
static DType complex_type_asked(Attrs attrs) {
    const Attr *attr = attr_find(attrs, "dtype");
    for (DType dtype = BK_C64; dtype <= BK_C128 && attr->kind != VALUE_ABSENT; dtype++)
        if (attr->kind == VALUE_STRING ? strcmp(attr->string, complex_name(dtype)) == 0
                                       : attr->kind == VALUE_INTS && attr->count == 1 && attr->ints[0] == dtype)
            return dtype;
    return 0;
}

bool is_complex_call(const Scope *scope, const Op *op, Tensors inputs, Attrs attrs) {
    if (scope->inside_op || op->takes_complex)
        return false;
    for (int i = 0; i < inputs.count; i++)
        if (inputs.items[i] && inputs.items[i]->is_complex)
            return true;
    return attrs.count && complex_type_asked(attrs);
}

Parts parts_of(Scope *scope, Tensor *x) {
    if (!x->is_complex)
        return (Parts){x};
    if (!x->storage)
        return (Parts){number(scope, x->value.real), number(scope, x->imaginary)};
    Tensor *parts[2];
    call_op_outputs(scope, op_find("unbind"), TENSORS(REAL_CALL(scope, "view_as_real", x)), ATTRS(int_attr("dim", -1)),
                    parts, 2);
    return (Parts){parts[0], parts[1]};
}

Parts both_parts_of(Scope *scope, Tensor *x) {
    if (x->is_complex)
        return parts_of(scope, x);
    return (Parts){x, x->device ? REAL_CALL(scope, "zeros_like", x) : integer(scope, 0)};
}

Tensor *from_parts(Scope *scope, Parts parts) { return REAL_CALL(scope, "complex", parts.real, parts.imag); }

// A copy of `attrs`, in which `attr` takes the place of its namesake.
static Attrs replacing(Scope *scope, Attrs attrs, Attr attr) {
    Attr *items = scope_allocate(scope, (size_t)attrs.count, sizeof *items);
    for (int i = 0; items && i < attrs.count; i++)
        items[i] = strcmp(attrs.items[i].name, attr.name) == 0 ? attr : attrs.items[i];
    return (Attrs){items, items ? attrs.count : 0};
}

static bool keeps_imaginary_part(const Lowering *self) {
    return REQUIRE(self->scope, !self->asks_for_real, BK_ERROR_TYPE,
                   "%s: a real type would lose the imaginary part. Use real or abs", self->op->name);
}

// For an op that moves elements, or is linear with real factors. The rule's text names an attribute that is a real
// value.
static Tensor *lower_each_part(const Lowering *self) {
    Scope *scope = self->scope;
    const int count = self->inputs.count, wanted = MAX(self->output_count, 1);
    Tensor **real_in = (Tensor **)scope_allocate(scope, 2 * ((size_t)count + (size_t)wanted), sizeof(Tensor *));
    if (!real_in || !keeps_imaginary_part(self))
        return NULL;
    Tensor **imag_in = real_in + count, **real_out = imag_in + count, **imag_out = real_out + wanted;
    for (int i = 0; i < count; i++) {
        Tensor *x = self->inputs.items[i];
        const bool is_index = !x || self->rule->indices & INPUT(MIN(i, 31));
        REQUIRE(scope, !(x && is_index && x->is_complex), BK_ERROR_TYPE, "%s: an index or a mask cannot be complex",
                self->op->name);
        const Parts parts = is_index ? (Parts){x, x} : both_parts_of(scope, x);
        real_in[i] = parts.real;
        imag_in[i] = parts.imag;
    }
    const Attrs imag_attrs =
        self->rule->text ? replacing(scope, self->attrs, float_attr(self->rule->text, 0)) : self->attrs;
    call_op_outputs(scope, self->op, (Tensors){real_in, count}, self->attrs, real_out, wanted);
    call_op_outputs(scope, self->op, (Tensors){imag_in, count}, imag_attrs, imag_out, wanted);
    for (int i = 0; i < self->output_count && !scope->error; i++) {
        const bool is_view = real_out[i]->storage == imag_out[i]->storage;
        self->outputs[i] = REAL_CALL(scope, is_view ? "complex_view" : "complex", real_out[i], imag_out[i]);
    }
    return self->output_count ? self->outputs[0] : NULL;
}

// The same for an op whose result has the type of its first input.
static Tensor *lower_write(const Lowering *self) {
    const Tensor *target = self->inputs.count ? self->inputs.items[0] : NULL;
    return REQUIRE(self->scope, target && target->is_complex, BK_ERROR_TYPE,
                   "%s: a real tensor cannot hold complex values. Use real or abs", self->op->name)
               ? lower_each_part(self)
               : NULL;
}

// For an op that knows no axes and treats all elements alike.
static Tensor *lower_pairs(const Lowering *self) {
    Scope *scope = self->scope;
    Tensor *z = self->inputs.items[0];
    if (!z->is_complex || !z->storage)
        return lower_each_part(self);
    if (!keeps_imaginary_part(self))
        return NULL;
    Tensor *pairs = REAL_CALL(scope, "view_as_real", z),
           *result = call_op(scope, self->op, TENSORS(pairs), self->attrs);
    return result == pairs ? z : REAL_CALL(scope, "view_as_complex", result);
}

// For slice and select. As a view of the pairs, a cut has a cheaper gradient, and export can follow a write through it.
static Tensor *lower_cut(const Lowering *self) {
    Scope *scope = self->scope;
    Tensor *z = self->inputs.items[0];
    const int64_t dim = attr_int(self->attrs, "dim"), index = attr_int(self->attrs, "index");
    const int64_t axis = dim < 0 ? dim + shown_rank(z) : dim;
    if (axis < 0 || axis >= shown_rank(z) || index < -z->shape[axis] || index >= z->shape[axis])
        return lower_each_part(self); // whose errors give the shape without the pairs
    const Attrs attrs = replacing(scope, self->attrs, int_attr("dim", axis));
    return REAL_CALL(scope, "view_as_complex",
                     call_op(scope, self->op, TENSORS(REAL_CALL(scope, "view_as_real", z)), attrs));
}

// For an op that makes a tensor. The rule's text is "random", or else the imaginary parts are 0.
static Tensor *lower_factory(const Lowering *self) {
    Scope *scope = self->scope;
    Tensor *like = self->inputs.count ? parts_of(scope, self->inputs.items[0]).real : NULL;
    const Tensors inputs = {&like, self->inputs.count};
    Tensor *real = call_op(scope, self->op, inputs, self->attrs);
    if (self->asks_for_real)
        return real;
    return from_parts(scope, self->rule->text ? (Parts){real, call_op(scope, self->op, inputs, self->attrs)}
                                              : both_parts_of(scope, real));
}

// The variance of the whole number is 1.
static Tensor *lower_normal(const Lowering *self) {
    Tensor *z = lower_factory(self);
    return self->asks_for_real ? z : REAL_CALL(self->scope, "mul", z, number(self->scope, M_SQRT1_2));
}

#define FROM_INPUT(number) (~0U << (number))

static const ComplexRule structure_rules[] = {
    {"view reshape expand permute transpose squeeze unsqueeze flatten unflatten narrow split chunk unbind "
     "flip roll "
     "repeat tile repeat_interleave tril triu fftshift ifftshift sum mean cumsum",
     lower_each_part, 1},
    {"slice select", lower_cut, 1},
    {"add sub", lower_each_part, 2},
    {"cat stack", lower_each_part},
    {"pad", lower_each_part, 1, .text = "value"},
    {"where", lower_each_part, 3, INPUT(0)},
    {"index gather index_select", lower_each_part, .indices = FROM_INPUT(1)},
    {"copy fill", lower_write, 2},
    {"masked_fill scatter scatter_add index_add index_copy", lower_write, 3, INPUT(1)},
    {"index_put", lower_write, .indices = FROM_INPUT(2)},
    {"to clone contiguous detach neg", lower_pairs, 1},
    {"empty zeros ones full eye", lower_factory},
    {"empty_like zeros_like ones_like full_like", lower_factory, 1},
    {"rand", lower_factory, .text = "random"},
    {"rand_like", lower_factory, 1, .text = "random"},
    {"randn", lower_normal, .text = "random"},
    {"randn_like", lower_normal, 1, .text = "random"},
    {0},
};

static const ComplexRule *find_rule(const char *name) {
    const size_t length = strlen(name);
    for (int table = 0; table < 2; table++)
        for (const ComplexRule *rule = table ? arithmetic_rules : structure_rules; rule->ops; rule++)
            for (const char *at = rule->ops; (at = strstr(at, name)); at++)
                if ((at == rule->ops || at[-1] == ' ') && (!at[length] || at[length] == ' '))
                    return rule;
    return NULL;
}

static bool has_all_inputs(const ComplexRule *rule, const Op *op, Tensors inputs) {
    bool complete = rule->input_count ? inputs.count == rule->input_count : !inputs.count == !*op->inputs;
    for (int i = 0; i < inputs.count; i++)
        complete &= inputs.items[i] || (!rule->input_count && rule->indices & INPUT(MIN(i, 31)));
    return complete;
}

void lower_complex_call(Scope *scope, const Op *op, Tensors inputs, Attrs attrs, Tensor **outputs, int output_count) {
    const ComplexRule *rule = find_rule(op->name);
    const DType asked = complex_type_asked(attrs);
    Scope inner;
    scope_nest(&inner, scope);
    if (!scope->error &&
        REQUIRE(&inner, rule, BK_ERROR_TYPE,
                "%s: complex tensors are not supported. Use abs, real, imag or view_as_real", op->name) &&
        REQUIRE(&inner, has_all_inputs(rule, op, inputs), BK_ERROR_ARGUMENT, "%s: it takes the inputs (%s)", op->name,
                op->inputs) &&
        REQUIRE(&inner, output_count <= 1 || op->outputs, BK_ERROR_ARGUMENT, "%s: it has one output, not %d", op->name,
                output_count)) {
        Attr resolved[MAX_ATTRS];
        const bool asks_for_real = !asked && attr_given(attrs, "dtype");
        attrs = attrs_resolve(&inner, op->attrs,
                              asked ? replacing(&inner, attrs, int_attr("dtype", part_type(asked))) : attrs, resolved);
        inner.error = error_prefix(inner.error, "%s", op->name);
        // Autocast leaves complex arithmetic alone.
        const int64_t on_cpu = mode_swap(scope, BK_MODE_AUTOCAST_CPU, 0),
                      on_gpu = mode_swap(scope, BK_MODE_AUTOCAST_CUDA, 0);
        Tensor *first =
            inner.error
                ? NULL
                : rule->lower(&(Lowering){&inner, op, rule, inputs, attrs, asks_for_real, outputs, output_count});
        mode_swap(scope, BK_MODE_AUTOCAST_CPU, on_cpu);
        mode_swap(scope, BK_MODE_AUTOCAST_CUDA, on_gpu);
        for (int i = 0; i < output_count && !inner.error; i++)
            outputs[i] = scope_own(scope, retain(i ? outputs[i] : first));
    }
    scope_check(scope, scope_close(&inner));
    for (int i = 0; i < output_count && scope->error; i++)
        outputs[i] = failed_tensor();
}

void lower_complex_call_in_place(Scope *scope, const Op *op, Tensors inputs, Attrs attrs) {
    Tensor *target = inputs.count ? inputs.items[0] : NULL, *result = NULL;
    Tensor **operands = (Tensor **)scope_allocate(scope, (size_t)inputs.count, sizeof(Tensor *));
    if (!operands || !REQUIRE(scope, target && target->is_complex && target->storage, BK_ERROR_TYPE,
                              "%s: a complex result can be stored in place only in a complex tensor", op->name))
        return;
    // A gradient may need the values that are about to be overwritten.
    for (int i = 0; i < inputs.count; i++) {
        Tensor *x = inputs.items[i];
        const bool is_overwritten = x && x->storage == target->storage && tracks_gradients(scope, inputs);
        operands[i] = is_overwritten ? REAL_CALL(scope, "clone", x) : x;
    }
    lower_complex_call(scope, op, (Tensors){operands, inputs.count}, attrs, &result, 1);
    if (REQUIRE(scope, result->is_complex, BK_ERROR_TYPE, "%s: its real result cannot be stored in place", op->name) &&
        REQUIRE(scope, has_shape(result, target->rank, target->shape), BK_ERROR_SHAPE,
                "%s: a result of shape %s cannot be stored in the shape %s", op->name,
                LIST_TEXT(result->shape, shown_rank(result)), LIST_TEXT(target->shape, shown_rank(target)))) {
        Tensor *pairs = REAL_CALL(scope, "view_as_real", target);
        call_op_in_place(scope, op_find("copy"), TENSORS(pairs, REAL_CALL(scope, "view_as_real", result)), NO_ATTRS);
    }
}
