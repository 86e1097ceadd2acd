// Turns the stages that led to some probabilities into one call of the op `attention`.
#include "core/ops/common.h"
#include "core/plan/attention/notes.h"

enum { MOST_BATCH_AXES = MAX_RANK - 2, JOB_BATCH_AXES = 3 };

// A bias does what a fill does only if real scores are small beside it, and those of trained models pass 10,000.
// Near these values, scores have no digits after the point in f32, and overflow in f16.
static double hiding_score(DType dtype) { return dtype == BK_F16 ? -6e4 : -1e7; }

// ---- Batch axes ----

// Stages may view the batch in different shapes, as (windows * images, heads) and (images, windows, heads). This one is
// fine enough for each of those to be a merging of its axes.
typedef struct {
    int rank;
    int64_t shape[MAX_RANK];
} Batch;

// Splits an axis so that the axes after it hold `inner` matrices. False if that cannot be done.
static bool split_batch(Batch *batch, int64_t inner) {
    int axis = batch->rank - 1;
    for (; axis >= 0 && inner % batch->shape[axis] == 0; axis--)
        inner /= batch->shape[axis];
    if (inner == 1)
        return true;
    if (axis < 0 || batch->shape[axis] % inner || batch->rank == MOST_BATCH_AXES)
        return false;
    memmove(batch->shape + axis + 1, batch->shape + axis, (size_t)(batch->rank++ - axis) * sizeof(int64_t));
    batch->shape[axis] /= inner;
    batch->shape[axis + 1] = inner;
    return true;
}

static bool split_like(Batch *batch, const Spec *matrices) {
    for (int axis = 1; axis < matrices->rank - 2; axis++)
        if (!split_batch(batch, shape_product(matrices->shape + axis, matrices->rank - 2 - axis)))
            return false;
    return true;
}

// Where `x` merges batch axes that are apart in what it was copied from, splitting them again saves the copy.
static void split_like_source(Batch *batch, const Spotter *spotter, const Tensor *x, const Spec *result) {
    int64_t blocks[MAX_RANK];
    list_source_blocks(spotter, x, blocks);
    for (int axis = 0; axis < x->rank - 2; axis++)
        for (int i = 0; i < MAX_RANK && batch->rank < JOB_BATCH_AXES; i++) {
            const int64_t stride = x->strides[axis];
            const int after = x->rank - 3 - axis;
            if (stride > 0 && blocks[i] > stride && blocks[i] < stride * x->shape[axis] && blocks[i] % stride == 0)
                split_batch(batch, blocks[i] / stride * shape_product(result->shape + result->rank - 2 - after, after));
        }
}

// `x` broadcasts against `result`. Gives it the axes of `batch` instead, with extent 1 where it is broadcast.
static Tensor *in_batch(Scope *scope, Tensor *x, const Spec *result, const Batch *batch) {
    int64_t own[MAX_RANK], shape[MAX_RANK];
    for (int axis = 0; axis < result->rank; axis++)
        own[axis] = axis + x->rank < result->rank ? 1 : x->shape[axis + x->rank - result->rank];
    int axis = result->rank - 2;
    int64_t room = 1; // what is left of that axis
    for (int fine = batch->rank - 1; fine >= 0; room /= batch->shape[fine--]) {
        while (room == 1 && batch->shape[fine] > 1)
            room = result->shape[--axis];
        shape[fine] = own[axis] == 1 ? 1 : batch->shape[fine];
    }
    shape[batch->rank] = own[result->rank - 2];
    shape[batch->rank + 1] = own[result->rank - 1];
    return reshape(scope, x, batch->rank + 2, shape);
}

// ---- Whether the stages can be fused ----

typedef struct {
    const Stage *stages[MOST_STAGES]; // from the product on
    int count;
    Batch batch;
    bool has_finite_fill;
} Chain;

static bool is_fill(const Stage *stage) { return stage->kind == STAGE_FILL || stage->kind == STAGE_KEEP; }

// Whether what the stage at `position` fills in still hides its keys when it reaches the softmax.
static bool hides_keys(const Chain *chain, int position) {
    const double bound = hiding_score(chain->stages[position]->result.dtype);
    double value = chain->stages[position]->number;
    while (++position < chain->count) {
        const Stage *stage = chain->stages[position];
        if (stage->kind == STAGE_SCALE || stage->kind == STAGE_DIVIDE)
            value *= stage->inputs[0].tensor ? NAN : stage->number;
    }
    return value <= bound;
}

static bool read_chain(const Stage *last, const Spec *product, Chain *chain) {
    const int64_t matrices = shape_product(last->result.shape, last->result.rank - 2);
    *chain = (Chain){.count = last->length, .batch = {matrices > 1, {matrices}}};
    bool fits = matrices == shape_product(product->shape, product->rank - 2) && split_like(&chain->batch, product);
    for (const Stage *stage = last; stage && fits; stage = stage->before) {
        chain->stages[stage->length - 1] = stage;
        fits = reading_holds(stage->inputs[0]) && reading_holds(stage->inputs[1]) &&
               (!stage->inputs[0].tensor || split_like(&chain->batch, &stage->result)) &&
               (!is_fill(stage) || hides_keys(chain, stage->length - 1));
        chain->has_finite_fill |= is_fill(stage) && isfinite(stage->number);
    }
    return fits;
}

// ---- The inputs of the fused op ----

// The scores are scale * (query * factor) key' + bias. Tensors that are not needed are null.
typedef struct {
    double scale;
    Tensor *factor, *bias;
    Tensor *filled; // where the scores do not depend on the query
} Terms;

static void add_stage(Scope *scope, Terms *terms, const Stage *stage, Tensor *input) {
    const FormulaOptions *wide = OPTIONS(.compute = dtype_lane(stage->result.dtype));
    Tensor *value = number(scope, stage->number);
    if (stage->kind == STAGE_SCALE || stage->kind == STAGE_DIVIDE) {
        const char *text = stage->kind == STAGE_SCALE ? "x, by: x * by" : "x, by: x / by";
        if (input)
            terms->factor = formula_with(scope, text, TENSORS(or_number(scope, terms->factor, 1), input), wide);
        terms->scale *= stage->number;
        if (terms->bias)
            terms->bias = formula_with(scope, text, TENSORS(terms->bias, input ? input : value), wide);
    } else if (stage->kind == STAGE_ADD) {
        // Always a new tensor: the fused op keeps its bias, while the caller is free to change the one that it added.
        terms->bias = formula_with(scope, "bias, x, alpha: bias + alpha * x",
                                   TENSORS(or_number(scope, terms->bias, 0), input, value),
                                   OPTIONS(.compute = stage->result.dtype));
    } else if (is_fill(stage)) {
        Tensor *mask = stage->kind == STAGE_FILL ? input : FORMULA(scope, "kept: !kept", input);
        terms->filled = terms->filled ? FORMULA(scope, "a, b: a || b", terms->filled, mask) : mask;
        terms->bias = formula_with(scope, "mask, value, bias: mask ? value : bias",
                                   TENSORS(mask, value, or_number(scope, terms->bias, 0)),
                                   OPTIONS(.compute = stage->result.dtype));
    }
}

static Terms collect_terms(Scope *scope, const Chain *chain, Device *device) {
    Terms terms = {1};
    for (int i = 1; i < chain->count; i++) {
        const Stage *stage = chain->stages[i];
        Tensor *input = stage->inputs[0].tensor;
        add_stage(scope, &terms, stage,
                  input ? in_batch(scope, to_device(scope, input, device), &stage->result, &chain->batch) : NULL);
    }
    return terms;
}

// Zeros in place of the tokens whose scores are all filled. `axis` is that of the other tokens in the scores.
static Tensor *without_filled(Scope *scope, Tensor *tokens, Tensor *filled, int axis) {
    if (scope->error)
        return tokens;
    const int last = filled->rank - 1;
    Tensor *all =
        formula_with(scope, "filled: min(filled)", TENSORS(filled), OPTIONS(.compute = BK_F32, .axes = AXIS(axis)));
    return formula_with(scope, "x, all: all ? 0 : x",
                        TENSORS(tokens, axis == last ? all : transpose(scope, all, axis, last)),
                        OPTIONS(.compute = tokens->dtype));
}

// A bias cannot hide all that a fill does: a query whose row is filled with a finite value attends evenly, and a key
// that is padding may hold anything, even NaN. A square mask that all matrices share marks no padding.
static void hide_filled_tokens(Scope *scope, const Chain *chain, Tensor *filled, Tensor **inputs) {
    const int rows = filled->rank - 2;
    if (chain->has_finite_fill)
        inputs[0] = without_filled(scope, inputs[0], filled, rows + 1);
    if (shape_product(filled->shape, rows) > 1 || filled->shape[rows] != filled->shape[rows + 1])
        inputs[1] = without_filled(scope, inputs[1], filled, rows);
}

// A job's scale is part of its plan. Any but the usual ones may change from call to call, and goes into the query.
static bool is_usual_scale(double scale, int64_t features) {
    return scale == 1 || fabs(scale * sqrt((double)features) - 1) < 1e-6;
}

// Replaces the query, key and value by what the fused op is to read, and gives its scale.
static double prepare_inputs(Scope *scope, const Spotter *spotter, const Terms *terms, DType dtype, Tensor **inputs) {
    double factors[2], scale = terms->scale;
    Tensor *unscaled[] = {uncopied(scope, spotter, inputs[0], &factors[0]),
                          uncopied(scope, spotter, inputs[1], &factors[1])};
    const int64_t features = inputs[0]->shape[inputs[0]->rank - 1];
    const bool folds = is_usual_scale(scale * factors[0] * factors[1], features);
    scale *= folds ? factors[0] * factors[1] : 1;
    for (int i = 0; i < 3; i++)
        inputs[i] = folds && i < 2 ? unscaled[i] : uncopied(scope, spotter, inputs[i], NULL);
    convert_together(scope, inputs, 3, dtype);
    const double kept = is_usual_scale(scale, features) ? scale : 1 / sqrt((double)features);
    if (terms->factor || kept != scale)
        inputs[0] = formula_with(scope, "query, factor, rest: query * (factor * rest)",
                                 TENSORS(inputs[0], or_number(scope, terms->factor, 1), number(scope, scale / kept)),
                                 OPTIONS(.compute = dtype));
    return kept;
}

Tensor *fuse_attention(Scope *scope, Spotter *spotter, const Stage *probabilities, Tensor *value, Tensor *product) {
    const Spec result = spec_of(product);
    Chain chain;
    if (!read_chain(probabilities, &result, &chain))
        return product;
    const Stage *first = chain.stages[0], *dropout = stage_find(probabilities, STAGE_DROPOUT);
    Tensor *keys = first->inputs[1].tensor;
    Tensor *inputs[] = {first->inputs[0].tensor, transpose(scope, keys, keys->rank - 2, keys->rank - 1), value, NULL};
    const Spec *results[] = {&first->result, &first->result, &result};
    for (int i = 0; i < COUNT_OF(results); i++)
        split_like_source(&chain.batch, spotter, inputs[i], results[i]);
    for (int i = 0; i < COUNT_OF(results); i++)
        inputs[i] = in_batch(scope, inputs[i], results[i], &chain.batch);

    const DType dtype = first->result.dtype == result.dtype ? result.dtype
                        : first->result.dtype == BK_F64     ? BK_F64
                                                            : dtype_lane(result.dtype);
    const Terms terms = collect_terms(scope, &chain, result.device);
    const double scale = prepare_inputs(scope, spotter, &terms, dtype, inputs);
    if (terms.filled)
        hide_filled_tokens(scope, &chain, terms.filled, inputs);
    if (terms.bias)
        inputs[3] = terms.bias->dtype == dtype ? terms.bias : cast(scope, terms.bias, dtype_lane(dtype));
    spotter->last_key = dropout ? dropout->key : 0;
    Tensor *fused = call_named(scope, "attention", (Tensors){inputs, COUNT_OF(inputs)},
                               ATTRS(float_attr("scale", scale), float_attr("dropout_p", dropout ? dropout->number : 0),
                                     int_attr("strict_rows", !stage_find(probabilities, STAGE_NO_NAN))));
    // As from any product, the caller gets a contiguous tensor that it may change.
    fused = reshape(scope, copy_laid_out(scope, fused, result.dtype, &(Layout){0}), result.rank, result.shape);
    return fork_history(scope, spotter, fused, product, probabilities->first_node, inputs);
}
