// Looking through the copies that a model makes of its query, key and value, since the fused op takes any strides.
#include <math.h>

#include "core/plan/attention/notes.h"
#include "core/tensor/layout.h"

// Axes of a source that lie evenly in memory, and so count as one.
typedef struct {
    int64_t inner, extent; // `inner` is its stride in the copy
    int64_t stride;        // and this, in the source
} Run;

static int list_runs(const Tensor *source, Run runs[MAX_RANK]) {
    int count = 0;
    int64_t inner = 1;
    for (int axis = source->rank - 1; axis >= 0; inner *= source->shape[axis--]) {
        if (count && source->strides[axis] == runs[count - 1].stride * runs[count - 1].extent)
            runs[count - 1].extent *= source->shape[axis];
        else if (source->shape[axis] > 1)
            runs[count++] = (Run){inner, source->shape[axis], source->strides[axis]};
    }
    return count;
}

// Where the elements of `view`, which shows a row-major copy of `source`, lie in the source. False if no strides say.
static bool find_in_source(const Tensor *view, const Tensor *source, int64_t *strides, int64_t *offset) {
    Run runs[MAX_RANK];
    const int count = list_runs(source, runs);
    int64_t last[MAX_RANK]; // the highest position in each run
    *offset = source->offset;
    for (int i = 0; i < count; i++) {
        last[i] = view->offset / runs[i].inner % runs[i].extent;
        *offset += last[i] * runs[i].stride;
    }
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t stride = view->shape[axis] > 1 ? view->strides[axis] : 0;
        int i = count - 1;
        while (i > 0 && runs[i].inner > stride)
            i--;
        if (i < 0 || stride < 0 || stride % runs[i].inner)
            return false;
        strides[axis] = stride / runs[i].inner * runs[i].stride;
        last[i] += stride / runs[i].inner * (view->shape[axis] - 1);
        if (last[i] >= runs[i].extent)
            return false;
    }
    return true;
}

static void unscaled_rule(Scope *scope, const Backward *step) {
    const double factor = *(const double *)step->payload;
    step->grads[0] =
        factor == 1 ? step->dy[0] : FORMULA(scope, "dy, s: dy * s", step->dy[0], number(scope, 1 / factor));
}

// Gives `data`, which holds the values of `x` divided by `factor`, a history that leads to `x`.
static Tensor *standing_for(Scope *scope, Tensor *data, Tensor *x, double factor) {
    Node *node = data != x && tracks_gradients(scope, TENSORS(x))
                     ? node_new(scope, "attention", unscaled_rule, TENSORS(x), 1, 0, sizeof factor)
                     : NULL;
    if (node) {
        *(double *)node->payload = factor;
        node_attach(node, &data);
    }
    return data;
}

Tensor *uncopied(Scope *scope, const Spotter *spotter, Tensor *x, double *factor) {
    Tensor *data = x;
    double total = 1;
    for (const Stage *copy; !scope->error && (copy = stage_of_storage(spotter, data));) {
        const Tensor *source = copy->inputs[0].tensor;
        int64_t strides[MAX_RANK], offset;
        if (copy->kind != STAGE_COPY || (!factor && copy->number != 1) || !reading_holds(copy->inputs[0]) ||
            copy->grad_mode != (bool)scope->context->modes[BK_MODE_GRAD] ||
            !find_in_source(data, source, strides, &offset) ||
            (data->strides[data->rank - 1] == 1 && strides[data->rank - 1] != 1))
            break;
        data = tensor_alias(scope, source, data->rank, data->shape, strides, offset);
        total *= copy->number;
    }
    if (factor)
        *factor = total;
    return standing_for(scope, data, x, total);
}

// A projection's whole result is converted in its epilogue, which three conversions of its parts could not be.
void convert_together(Scope *scope, Tensor **parts, int count, DType dtype) {
    Storage *storage = parts[0]->storage;
    bool share = parts[0]->dtype != dtype && !scope->error && layout_is_plain(layout_of(parts[0]));
    int64_t elements = 0;
    for (int i = 0; i < count; i++) {
        share &= parts[i]->storage == storage;
        elements += element_count(parts[i]);
    }
    Tensor *whole = share && elements >= storage->count
                        ? cast(scope, tensor_alias(scope, parts[0], 1, &storage->count, &(int64_t){1}, 0), dtype)
                        : NULL;
    for (int i = 0; i < count; i++) {
        Tensor *x = parts[i];
        parts[i] = whole
                       ? standing_for(scope, tensor_alias(scope, whole, x->rank, x->shape, x->strides, x->offset), x, 1)
                       : cast(scope, x, dtype);
    }
}

void list_source_blocks(const Spotter *spotter, const Tensor *x, int64_t blocks[MAX_RANK]) {
    const Stage *copy = stage_of_storage(spotter, x);
    Run runs[MAX_RANK];
    const int count = copy && copy->kind == STAGE_COPY ? list_runs(copy->inputs[0].tensor, runs) : 0;
    for (int i = 0; i < MAX_RANK; i++)
        blocks[i] = i < count ? runs[i].inner : 0;
}
