// Einsum: the operands are contracted two at a time, each pair by views and one matrix product.
#include "core/ops/einsum.h"

#include "core/ops/common.h"

typedef uint64_t Labels; // a set
#define LABEL(label) ((Labels)1 << (label))

// A tensor with the label of each axis.
typedef struct {
    Tensor *tensor;
    Subscripts axes;
} Term;

typedef struct {
    Scope *scope;
    int64_t sizes[LABEL_COUNT];
    Term terms[MAX_OPERANDS_OF_EINSUM];
    int count;
    Subscripts output;
} Contraction;

static Labels labels_of(const Subscripts *axes) {
    Labels labels = 0;
    for (int axis = 0; axis < axes->count; axis++)
        labels |= LABEL(axes->labels[axis]);
    return labels;
}

static int axis_with(const Subscripts *axes, int label) {
    int axis = 0;
    while (axes->labels[axis] != label)
        axis++;
    return axis;
}

// Appends those of `from` that are among `labels`, in their order.
static void append(Subscripts *to, const Subscripts *from, Labels labels) {
    for (int axis = 0; axis < from->count; axis++)
        if (labels & LABEL(from->labels[axis]))
            to->labels[to->count++] = from->labels[axis];
}

// The term's `labels`: first those that `wish` has, in its order.
static Subscripts ordered(const Term *term, Labels labels, const Subscripts *wish) {
    Subscripts axes = {0};
    append(&axes, wish, labels & labels_of(&term->axes));
    append(&axes, &term->axes, labels & ~labels_of(wish));
    return axes;
}

static double volume(const Contraction *self, Labels labels) {
    double elements = 1;
    for (; labels; labels &= labels - 1)
        elements *= (double)self->sizes[__builtin_ctzll(labels)];
    return elements;
}

static Tensor *arranged(Scope *scope, const Term *term, const Subscripts *order) {
    int64_t axes[MAX_RANK] = {0};
    for (int axis = 0; axis < order->count; axis++)
        axes[axis] = axis_with(&term->axes, order->labels[axis]);
    return permute(scope, term->tensor, axes);
}

// Keeps one axis for each label. Two of them as one axis have their diagonal at every (extent + 1)th place.
static void take_diagonals(Scope *scope, Term *term) {
    for (int axis = term->axes.count - 1; axis > 0 && !scope->error; axis--) {
        const int first = axis_with(&term->axes, term->axes.labels[axis]);
        Spec merged = spec_of(term->tensor);
        const int64_t extent = merged.shape[axis];
        if (first == axis ||
            !REQUIRE(scope, merged.shape[first] == extent, BK_ERROR_SHAPE,
                     "axes %d and %d of %s have one letter, but not one size.", first, axis, SHAPE_TEXT(&merged)))
            continue;
        merged.shape[first] *= extent;
        term->axes.count = --merged.rank;
        for (int later = axis; later < merged.rank; later++) {
            merged.shape[later] = merged.shape[later + 1];
            term->axes.labels[later] = term->axes.labels[later + 1];
        }
        Tensor *flat = reshape(scope, move_axis(scope, term->tensor, axis, first + 1), merged.rank, merged.shape);
        term->tensor = slice(scope, flat, first, 0, INT64_MAX, extent + 1);
    }
}

static void find_sizes(Contraction *self) {
    for (int label = 0; label < LABEL_COUNT; label++)
        self->sizes[label] = 1;
    for (int i = 0; i < self->count; i++)
        for (int axis = 0; axis < self->terms[i].axes.count; axis++) {
            const Tensor *x = self->terms[i].tensor;
            int64_t *size = &self->sizes[self->terms[i].axes.labels[axis]];
            if (x->shape[axis] != 1 &&
                REQUIRE(self->scope, *size == 1 || *size == x->shape[axis], BK_ERROR_SHAPE,
                        "axis %d of operand %d, of shape %s, does not broadcast with the size %" PRId64
                        " that its subscript has before.",
                        axis, i, SHAPE_TEXT(x), *size))
                *size = x->shape[axis];
        }
}

// Those of the output, and of all terms but two.
static Labels labels_beyond(const Contraction *self, int first, int second) {
    Labels labels = labels_of(&self->output);
    for (int i = 0; i < self->count; i++)
        labels |= i == first || i == second ? 0 : labels_of(&self->terms[i].axes);
    return labels;
}

// Sums over the axes of other labels than `kept`.
static void keep_only(Scope *scope, Term *term, Labels kept) {
    Subscripts left = {0};
    uint32_t gone = 0;
    for (int axis = 0; axis < term->axes.count; axis++)
        gone |= kept & LABEL(term->axes.labels[axis]) ? 0 : AXIS(axis);
    if (!gone || scope->error)
        return;
    Tensor *x = term->tensor;
    append(&left, &term->axes, kept);
    *term =
        (Term){drop_axes(scope, count_over(x->shape, x->rank, gone) == 1 ? x : sum_over(scope, x, gone), gone), left};
}

static void drop_broadcast_axes(Contraction *self, Term *term) {
    Labels whole = 0;
    for (int axis = 0; axis < term->axes.count; axis++)
        if (term->tensor->shape[axis] == self->sizes[term->axes.labels[axis]])
            whole |= LABEL(term->axes.labels[axis]);
    keep_only(self->scope, term, whole);
}

// A view with the axes of `order`, which has all of the term's labels. The others get the extent 1.
static Tensor *spread_out(const Contraction *self, const Term *term, const Subscripts *order) {
    const Labels own = labels_of(&term->axes);
    Subscripts present = {0};
    int64_t shape[MAX_RANK];
    append(&present, order, own);
    for (int axis = 0; axis < order->count; axis++)
        shape[axis] = own & LABEL(order->labels[axis]) ? self->sizes[order->labels[axis]] : 1;
    return reshape(self->scope, arranged(self->scope, term, &present), order->count, shape);
}

// This and the product are calls of ops, among which a plan can find attention.
static Tensor *as_matrices(const Contraction *self, const Term *term, const Subscripts groups[3]) {
    Subscripts order = {0};
    int64_t shape[3] = {1, 1, 1};
    for (int group = 0; group < 3; group++) {
        append(&order, &groups[group], ~(Labels)0);
        for (int axis = 0; axis < groups[group].count; axis++)
            shape[group] *= self->sizes[groups[group].labels[axis]];
    }
    return call_named(self->scope, "reshape", TENSORS(arranged(self->scope, term, &order)),
                      ATTRS(ints_attr("shape", shape, 3)));
}

// The result's axes follow the order of `wish` as far as a product allows, so it is contiguous where PyTorch's is.
static Term contract(const Contraction *self, const Term *a, const Term *b, Labels kept, const Subscripts *wish) {
    Scope *scope = self->scope;
    const Labels left = labels_of(&a->axes), right = labels_of(&b->axes), shared = left & right;
    Term result = {failed_tensor()};
    if (!REQUIRE(scope, __builtin_popcountll((left | right) & kept) <= MAX_RANK, BK_ERROR_UNSUPPORTED,
                 "a partial result would have more than %d axes.", MAX_RANK))
        return result;
    if (!(shared & ~kept)) {
        append(&result.axes, wish, left | right);
        append(&result.axes, &a->axes, ~labels_of(&result.axes));
        append(&result.axes, &b->axes, ~labels_of(&result.axes));
        Tensor *first = spread_out(self, a, &result.axes);
        result.tensor = FORMULA(scope, "a, b: a * b", first, spread_out(self, b, &result.axes));
        return result;
    }
    const Term *larger = element_count(a->tensor) >= element_count(b->tensor) ? a : b; // the one not to copy
    const Subscripts batch = ordered(larger, shared & kept, wish), depth = ordered(larger, shared & ~kept, wish);
    if (wish->count && left & ~shared & LABEL(wish->labels[wish->count - 1])) {
        const Term *first = a;
        a = b;
        b = first;
    }
    const Subscripts rows = ordered(a, ~shared, wish), columns = ordered(b, ~shared, wish);
    Tensor *factor = as_matrices(self, a, (Subscripts[]){batch, rows, depth});
    Tensor *product = call_named(
        scope, "bmm", TENSORS(factor, as_matrices(self, b, (Subscripts[]){batch, depth, columns})), NO_ATTRS);
    result.axes = batch;
    append(&result.axes, &rows, kept);
    append(&result.axes, &columns, kept);
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < result.axes.count; axis++)
        shape[axis] = self->sizes[result.axes.labels[axis]];
    result.tensor = reshape(scope, product, result.axes.count, shape);
    return result;
}

// Greedily: the pair whose result is smallest compared with the two of them. Outer products come last.
static void choose_pair(const Contraction *self, int *first, int *second) {
    double least = INFINITY;
    bool best_shares = false;
    *first = 0;
    *second = 1;
    for (int i = 0; i < self->count; i++)
        for (int j = i + 1; j < self->count; j++) {
            const Labels a = labels_of(&self->terms[i].axes), b = labels_of(&self->terms[j].axes);
            const double growth = volume(self, (a | b) & labels_beyond(self, i, j)) - volume(self, a) - volume(self, b);
            const bool shares = a & b;
            if (shares > best_shares || (shares == best_shares && growth < least)) {
                least = growth;
                best_shares = shares;
                *first = i;
                *second = j;
            }
        }
}

// Whether an operand has an axis that is summed by itself, rather than in a product with another.
static bool has_plain_sum(const Equation *equation, int count) {
    Labels seen = 0, shared = labels_of(&equation->output);
    for (int i = 0; i < count; i++) {
        shared |= seen & labels_of(&equation->inputs[i]);
        seen |= labels_of(&equation->inputs[i]);
    }
    return seen & ~shared;
}

Tensor *einsum(Scope *scope, const char *text, Tensors operands) {
    Equation equation;
    int ranks[MAX_OPERANDS_OF_EINSUM] = {0};
    for (int i = 0; i < MIN(operands.count, MAX_OPERANDS_OF_EINSUM); i++)
        ranks[i] = operands.items[i]->rank;
    DType dtype = promoted_type(operands);
    if (!equation_parse(scope, text, ranks, operands.count, &equation) ||
        !REQUIRE(scope, dtype != BK_BOOL, BK_ERROR_TYPE, "cannot sum bools. Convert them first."))
        return failed_tensor();
    if (!dtype_is_float(dtype) && has_plain_sum(&equation, operands.count))
        dtype = BK_I64; // as in sum
    Contraction self = {scope, .count = operands.count, .output = equation.output};
    for (int i = 0; i < self.count; i++)
        self.terms[i] = (Term){cast(scope, operands.items[i], dtype), equation.inputs[i]};
    find_sizes(&self);
    for (int i = 0; i < self.count; i++) {
        take_diagonals(scope, &self.terms[i]);
        drop_broadcast_axes(&self, &self.terms[i]);
    }
    for (int i = 0; i < self.count; i++)
        keep_only(scope, &self.terms[i], labels_beyond(&self, i, i));
    while (self.count > 1 && !scope->error) {
        int i, j;
        choose_pair(&self, &i, &j);
        self.terms[i] = contract(&self, &self.terms[i], &self.terms[j], labels_beyond(&self, i, j), &self.output);
        self.terms[j] = self.terms[--self.count];
    }
    return scope->error ? failed_tensor() : arranged(scope, &self.terms[0], &self.output);
}

static void run_einsum(Scope *scope, Call *call) {
    call->out[0] = einsum(scope, attr_find(call->attrs, "equation")->string, inputs_of(call));
}

static const Op op_einsum = {.name = "einsum",
                             .summary = "Sums of products in Einstein's notation, such as ij,jk->ik.",
                             .inputs = "operands...",
                             .attrs = SCHEMA({"equation", ATTR_TEXT, ATTR_REQUIRED}),
                             .autocast = AUTOCAST_LOWER,
                             .run = run_einsum};

REGISTER_OPS(&op_einsum)
