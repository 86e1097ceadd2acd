#include "core/layers/initial_values.h"

#include <math.h>

#include "core/ops/op.h"

static void fill(Scope *scope, Tensor *tensor, Tensor *value) {
    call_op_in_place(scope, op_find("fill"), TENSORS(tensor, value), NO_ATTRS);
}

// Null if the scope fails.
static Tensor *find_weight(Scope *scope, const Dict *tensors) {
    Tensor *weight = dict_get(tensors, "weight");
    return REQUIRE(scope, weight && weight->rank, BK_ERROR_ARGUMENT, "there is no \"weight\" with one axis or more")
               ? weight
               : NULL;
}

static void fill_uniformly(Scope *scope, int64_t fan_in, const Dict *tensors) {
    const double bound = fan_in ? 1 / sqrt((double)fan_in) : 0;
    for (int i = 0; i < tensors->tensors.count; i++)
        call_op_in_place(scope, op_find("uniform"), TENSORS(tensors->tensors.items[i].tensor),
                         ATTRS(float_attr("a", -bound), float_attr("b", bound)));
}

static void fill_by_fan_in(Scope *scope, Attrs attrs, const Dict *tensors) {
    (void)attrs;
    const Tensor *weight = find_weight(scope, tensors);
    fill_uniformly(scope, weight ? shape_product(weight->shape + 1, weight->rank - 1) : 0, tensors);
}

static void fill_by_hidden_size(Scope *scope, Attrs attrs, const Dict *tensors) {
    fill_uniformly(scope, attr_int(attrs, "hidden_size"), tensors);
}

static void fill_as_identity(Scope *scope, Attrs attrs, const Dict *tensors) {
    (void)attrs;
    for (int i = 0; i < tensors->tensors.count; i++) {
        const DictEntry *entry = &tensors->tensors.items[i];
        const bool scales = strcmp(entry->name, "weight") == 0 || strcmp(entry->name, "running_var") == 0;
        fill(scope, entry->tensor, integer(scope, scales));
    }
}

static void fill_as_slopes(Scope *scope, Attrs attrs, const Dict *tensors) {
    for (int i = 0; i < tensors->tensors.count; i++)
        fill(scope, tensors->tensors.items[i].tensor, number(scope, attr_float(attrs, "init")));
}

static void fill_as_embedding(Scope *scope, Attrs attrs, const Dict *tensors) {
    Tensor *weight = find_weight(scope, tensors);
    if (!weight)
        return;
    const bool pads = attr_given(attrs, "padding_idx");
    const int64_t rows = weight->shape[0], padding = attr_int(attrs, "padding_idx");
    const int64_t row = padding < 0 ? padding + rows : padding;
    REQUIRE(scope, !pads || (row >= 0 && row < rows), BK_ERROR_INDEX,
            "padding_idx=%" PRId64 " is outside the %" PRId64 " rows", padding, rows);
    call_op_in_place(scope, op_find("normal"), TENSORS(weight), NO_ATTRS);
    if (pads && !scope->error)
        fill(scope, slice(scope, weight, 0, row, row + 1, 1), integer(scope, 0));
}

static void fill_as_attention(Scope *scope, Attrs attrs, const Dict *tensors) {
    (void)attrs;
    for (int i = 0; i < tensors->tensors.count; i++) {
        const DictEntry *entry = &tensors->tensors.items[i];
        Tensor *tensor = entry->tensor;
        if (tensor->rank < 2 || !element_count(tensor)) {
            fill(scope, tensor, integer(scope, 0));
        } else if (tensor->rank == 2) {
            const double rows = (double)tensor->shape[0], columns = (double)tensor->shape[1];
            const double bound = sqrt(strcmp(entry->name, "out_proj.weight") ? 6 / (rows + columns) : 1 / columns);
            call_op_in_place(scope, op_find("uniform"), TENSORS(tensor),
                             ATTRS(float_attr("a", -bound), float_attr("b", bound)));
        } else { // an appended key or value
            call_op_in_place(scope, op_find("normal"), TENSORS(tensor),
                             ATTRS(float_attr("std", 1 / sqrt((double)element_count(tensor)))));
        }
    }
}

static const AttrSchema hidden_schema[] = {HIDDEN_SIZE, {0}};
static const AttrSchema slope_schema[] = {PRELU_SLOPE, {0}};
static const AttrSchema embedding_schema[] = {{"padding_idx", ATTR_INT, ATTR_OPTIONAL}, {0}};

const Initializer by_fan_in = {fill_by_fan_in, .is_random = true};
const Initializer by_hidden_size = {fill_by_hidden_size, hidden_schema, .is_random = true};
const Initializer as_identity = {fill_as_identity};
const Initializer as_slopes = {fill_as_slopes, slope_schema};
const Initializer as_embedding = {fill_as_embedding, embedding_schema, .is_random = true};
const Initializer as_attention = {fill_as_attention, .is_random = true};

void initialize(Scope *scope, const Initializer *initializer, Attrs attrs, const Dict *tensors) {
    Attr resolved[MAX_ATTRS];
    attrs = attrs_resolve(scope, initializer->schema, attrs, resolved);
    if (scope->error)
        return;
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    initializer->fill(scope, attrs, tensors);
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}
