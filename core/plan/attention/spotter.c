// Which calls are stages of attention, and what is noted of each.
#include "core/ops/common.h"
#include "core/plan/attention/notes.h"

enum { MOST_INPUTS = 3, MOST_FEATURES = 256 }; // fused kernels keep whole rows of features in registers or cache

typedef struct Pending Pending;

// Gives the stage for a call that has succeeded, or null.
typedef Stage *(*Recogniser)(Scope *scope, const Pending *call);

// A call in progress.
struct Pending {
    Spotter *spotter;
    const Op *op;
    Recogniser recognise; // null for a composition
    bool trusts_host;
    Tensor *in[MOST_INPUTS];
    Stage *scores[MOST_INPUTS]; // of those inputs that are scores or probabilities, before the call
    // Known after the call:
    Attrs attrs;
    Tensor *result;
};

// Whether no code outside the library can change the tensor unseen.
static bool is_steady(const Pending *call, const Tensor *x) {
    return call->trusts_host || !x->storage || !storage_is_pinned(x->storage);
}

// A view has the history and the data that `x` has now, whatever happens to its handle.
static void read_input(Scope *scope, const Pending *call, ReadTensor *reading, Tensor *x) {
    reading_take(reading, is_steady(call, x) ? expand(scope, x, x->rank, x->shape) : clone_tensor(scope, x));
}

static Stage *stage_with(Scope *scope, const Pending *call, StageKind kind, Stage *before, Tensor *input,
                         double number) {
    Stage *stage = stage_new(scope, kind, before);
    if (stage && input)
        read_input(scope, call, &stage->inputs[0], input);
    if (stage)
        stage->number = number;
    return stage;
}

static bool is_number(const Pending *call, const Tensor *x, double *value) {
    const Stage *stage = x->storage && !needs_grad(x) ? stage_of_storage(call->spotter, x) : NULL;
    if (stage && stage->kind == STAGE_CONSTANT)
        *value = stage->number;
    else if (x->kind == TENSOR_NUMBER)
        *value = dtype_is_float(x->dtype) ? x->value.real : (double)x->value.integer;
    else
        return false;
    return true;
}

// The stage of an input that is as large as the result. With `raw`, it must not have passed the softmax.
static Stage *scores_at(const Pending *call, int input, bool raw) {
    Stage *stage = call->scores[input];
    const Tensor *x = call->in[input], *y = call->result;
    return stage && has_shape(x, y->rank, y->shape) && !(raw && stage_find(stage, STAGE_SOFTMAX)) ? stage : NULL;
}

static int64_t last_extent(const Tensor *x) { return x->rank ? x->shape[x->rank - 1] : 1; }

// In training the fused op will keep the source, which must then be no tensor that its owner expects to change.
static Stage *copy_of(Scope *scope, const Pending *call, Tensor *source, double factor) {
    const Tensor *copy = call->result;
    const bool fits = source->storage && source->storage != copy->storage && source->rank >= 2 &&
                      source->dtype == copy->dtype && source->device == copy->device &&
                      element_count(source) == element_count(copy) && is_steady(call, source) &&
                      (source->storage->buffer->pending || !scope->context->modes[BK_MODE_GRAD]);
    Stage *stage = fits ? stage_with(scope, call, STAGE_COPY, NULL, NULL, factor) : NULL;
    if (stage)
        reading_take(&stage->inputs[0], detach(scope, source));
    return stage;
}

// ---- The recognisers ----

static Stage *constant(Scope *scope, const Pending *call) {
    double value = 0;
    if (element_count(call->result) != 1 || !is_number(call, call->in[1], &value))
        return NULL;
    Arg stored;
    store_float(&stored, call->result->dtype, 0, value);
    return stage_with(scope, call, STAGE_CONSTANT, NULL, NULL, load_float(&stored, call->result->dtype, 0));
}

static Stage *copy(Scope *scope, const Pending *call) {
    if (call->result->storage == call->in[0]->storage)
        return NULL;
    Stage *before = scores_at(call, 0, false);
    if (before)
        return before->result.device == call->result->device ? stage_new(scope, STAGE_SAME, before) : NULL;
    return copy_of(scope, call, call->in[0], 1);
}

static Stage *product(Scope *scope, const Pending *call) {
    Tensor *query = call->in[0], *keys = call->in[1];
    Stage *stage = MIN(query->rank, keys->rank) >= 2 && last_extent(query) && last_extent(query) <= MOST_FEATURES
                       ? stage_with(scope, call, STAGE_PRODUCT, NULL, query, 0)
                       : NULL;
    if (stage)
        read_input(scope, call, &stage->inputs[1], keys);
    return stage;
}

// A factor that is the same for all keys can go into the query.
static Stage *scaled(Scope *scope, const Pending *call, int input, bool divides) {
    Stage *before = scores_at(call, input, true);
    Tensor *factor = call->in[1 - input];
    double value = 0;
    if (!is_number(call, factor, &value))
        return before && last_extent(factor) == 1
                   ? stage_with(scope, call, divides ? STAGE_DIVIDE : STAGE_SCALE, before, factor, 1)
                   : NULL;
    value = divides ? 1 / value : value;
    if (!isnormal(value))
        return NULL;
    return before ? stage_with(scope, call, STAGE_SCALE, before, NULL, value)
                  : copy_of(scope, call, call->in[input], value);
}

static Stage *multiplication(Scope *scope, const Pending *call) {
    return scaled(scope, call, !call->scores[0] && (call->scores[1] || !call->in[0]->rank), false);
}

static Stage *division(Scope *scope, const Pending *call) {
    return attr_int(call->attrs, "rounding_mode") ? NULL : scaled(scope, call, 0, true);
}

// A bias that is the same for all keys is mostly the scores' own maximum, which needs them all to be stored anyway.
static Stage *biased(Scope *scope, const Pending *call, int input, double factor) {
    Stage *before = scores_at(call, input, true);
    Tensor *bias = call->in[1 - input];
    double value = 0;
    if (before && is_number(call, bias, &value))
        return value == 0 ? stage_new(scope, STAGE_SAME, before) : NULL;
    return before && last_extent(bias) > 1 ? stage_with(scope, call, STAGE_ADD, before, bias, factor) : NULL;
}

static Stage *addition(Scope *scope, const Pending *call) {
    const double alpha = attr_float(call->attrs, "alpha");
    return biased(scope, call, alpha == 1 && !scores_at(call, 0, true), alpha);
}

static Stage *subtraction(Scope *scope, const Pending *call) {
    return biased(scope, call, 0, -attr_float(call->attrs, "alpha"));
}

static Stage *nan_test(Scope *scope, const Pending *call) {
    return stage_find(call->scores[0], STAGE_SOFTMAX) ? stage_new(scope, STAGE_NAN_TEST, call->scores[0]) : NULL;
}

// After the softmax only one fill is known: that of NaN with 0, which PyTorch's exports write for a mask of bools.
static Stage *filled(Scope *scope, const Pending *call, StageKind kind, int input, int mask, int filler) {
    Stage *before = scores_at(call, input, false);
    double value = 0;
    if (!before || !is_number(call, call->in[filler], &value))
        return NULL;
    if (!stage_find(before, STAGE_SOFTMAX))
        return stage_with(scope, call, kind, before, call->in[mask], value);
    const Stage *test = stage_of_storage(call->spotter, call->in[mask]);
    const bool clears = test && test->kind == STAGE_NAN_TEST && test->before == before && kind == STAGE_FILL &&
                        value == 0 && covers_storage(call->in[mask]);
    return clears ? stage_new(scope, STAGE_NO_NAN, before) : NULL;
}

static Stage *masked_fill(Scope *scope, const Pending *call) { return filled(scope, call, STAGE_FILL, 0, 1, 2); }

static Stage *choice(Scope *scope, const Pending *call) {
    return call->scores[1] ? filled(scope, call, STAGE_KEEP, 1, 0, 2) : filled(scope, call, STAGE_FILL, 2, 0, 1);
}

static Stage *softmax(Scope *scope, const Pending *call) {
    Stage *before = scores_at(call, 0, true);
    const int64_t axis = attr_int(call->attrs, "dim");
    return before && (axis == -1 || axis == call->result->rank - 1) ? stage_new(scope, STAGE_SOFTMAX, before) : NULL;
}

static Stage *dropout(Scope *scope, const Pending *call) {
    Stage *before = scores_at(call, 0, false);
    const double p = attr_float(call->attrs, "p");
    if (!before || p == 0 || !attr_int(call->attrs, "training") || !stage_find(before, STAGE_SOFTMAX) ||
        stage_find(before, STAGE_DROPOUT))
        return NULL;
    Stage *stage = stage_with(scope, call, STAGE_DROPOUT, before, NULL, p);
    if (stage)
        stage->key = call->spotter->last_key;
    return stage;
}

typedef struct {
    const char *op;
    Recogniser recognise;
} Row;

// An op without a recogniser is a composition: the ops that it calls are looked at instead.
static const Row rows[] = {
    {"add", addition},    {"baddbmm"},          {"bmm", product},
    {"clone", copy},      {"contiguous", copy}, {"div", division},
    {"dropout", dropout}, {"einsum"},           {"fill", constant},
    {"flatten", copy},    {"isnan", nan_test},  {"masked_fill", masked_fill},
    {"matmul", product},  {"mm", product},      {"mul", multiplication},
    {"reshape", copy},    {"softmax", softmax}, {"sub", subtraction},
    {"to", copy},         {"where", choice},
};

// ---- The observer's calls ----

static int compare_rows(const void *a, const void *b) { return strcmp(((const Row *)a)->op, ((const Row *)b)->op); }

static void destroy_spotter(void *object) {
    Spotter *spotter = object;
    spotter_settle(spotter);
    free(spotter->forks.items);
    free(spotter);
}

void *spotter_before_call(Scope *scope, Spotter **spotter, const Op *op, Tensors inputs, bool trusts_host) {
    static const ObjectKind spotter_kind = {"spotter", destroy_spotter};
    if ((*spotter && (*spotter)->is_fusing) || (scope->inside_op && !(*spotter && (*spotter)->open_compositions)))
        return NULL;
    const Row *row = bsearch(&(Row){op->name}, rows, COUNT_OF(rows), sizeof *rows, compare_rows);
    if (!row)
        return NULL;
    *spotter = *spotter ? *spotter : object_new(&spotter_kind, sizeof **spotter);
    Pending *call = scope_check_memory(scope, *spotter) ? scope_allocate(scope, 1, sizeof *call) : NULL;
    if (!call)
        return NULL;
    *call = (Pending){*spotter, op, row->recognise, trusts_host};
    (*spotter)->open_compositions += !row->recognise;
    for (int i = 0; i < MIN(inputs.count, MOST_INPUTS) && row->recognise; i++) {
        call->in[i] = inputs.items[i];
        Stage *stage = inputs.items[i] ? stage_of_scores(scope, *spotter, inputs.items[i]) : NULL;
        call->scores[i] = stage ? scope_own(scope, retain(stage)) : NULL;
    }
    return call;
}

static bool ends_attention(const Pending *call) {
    return call->recognise == product && stage_find(call->scores[0], STAGE_SOFTMAX) && call->in[1]->rank >= 2 &&
           last_extent(call->in[1]) <= MOST_FEATURES;
}

// An input that the call has overwritten can no longer be read.
static bool reads_result(const Stage *stage, const Tensor *result) {
    for (int i = 0; i < COUNT_OF(stage->inputs); i++)
        if (stage->inputs[i].tensor && stage->inputs[i].tensor->storage == result->storage)
            return true;
    return false;
}

void spotter_after_call(Scope *scope, void *pending, Attrs attrs, Tensor **result, bool in_place) {
    Pending *call = pending;
    Spotter *spotter = call->spotter;
    spotter->open_compositions -= !call->recognise;
    Tensor *y = call->result = call->recognise && !scope->error ? *result : NULL;
    if (!y || !y->storage || !(dtype_is_float(y->dtype) || call->recognise == nan_test) || !element_count(y) ||
        !covers_storage(y))
        return;
    Scope inner;
    scope_nest(&inner, scope);
    inner.inside_op = spotter->is_fusing = true;
    inner.origin = "attention";
    if (!in_place && ends_attention(call)) {
        Tensor *fused = fuse_attention(&inner, spotter, call->scores[0], call->in[1], y);
        *result = inner.error ? y : scope_own(scope, retain(fused));
    } else {
        Attr resolved[MAX_ATTRS];
        call->attrs = attrs_resolve(&inner, call->op->attrs, attrs, resolved);
        Stage *stage = call->recognise(&inner, call);
        if (stage && !inner.error && !reads_result(stage, y))
            note_add(spotter, y, stage);
    }
    spotter->is_fusing = false;
    scope_check(scope, scope_close(&inner));
}

bool spotter_repeats_key(const Spotter *spotter, int64_t *key) {
    if (spotter && spotter->is_fusing)
        *key = spotter->last_key;
    return spotter && spotter->is_fusing;
}

void spotter_note_key(Spotter *spotter, int64_t key) {
    if (spotter)
        spotter->last_key = key;
}

void spotter_settle(Spotter *spotter) {
    if (!spotter)
        return;
    notes_clear(spotter);
    forks_settle(spotter);
}
