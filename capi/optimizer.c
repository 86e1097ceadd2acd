#include "capi/check.h"
#include "core/layers/layer.h"
#include "core/optim/scaler.h"

static bk_error *close_as(Scope *scope, const char *name) { return error_prefix(scope_close(scope), "%s", name); }

static bk_error *check_group(const Optimizer *optimizer, int32_t group) {
    if (group >= 0 && group < optimizer->groups.count)
        return NULL;
    return fail(BK_ERROR_INDEX, "%s: there is no group %d among its %d", optimizer->rule->name, group,
                optimizer->groups.count);
}

bk_error *bk_optimizer_new(const char *kind, const bk_attrs *defaults, bk_optimizer **optimizer) {
    EXPECT_POINTER(kind);
    EXPECT_OR_NULL(defaults, attrs_kind);
    EXPECT_POINTER(optimizer);
    Scope scope;
    scope_open(&scope, NULL);
    Optimizer *made = optimizer_new(&scope, kind, attrs_of(defaults));
    if (!scope.error)
        *optimizer = retain(made);
    return close_as(&scope, kind);
}

bk_error *bk_optimizer_from_layer(bk_context *context, const char *kind, const bk_attrs *defaults,
                                  const bk_layer *layer, bk_optimizer **optimizer) {
    EXPECT(context, context_kind);
    EXPECT_POINTER(kind);
    EXPECT_OR_NULL(defaults, attrs_kind);
    EXPECT(layer, layer_kind);
    EXPECT_POINTER(optimizer);
    Scope scope;
    scope_open(&scope, context);
    Optimizer *made = optimizer_for_layer(&scope, kind, attrs_of(defaults), layer);
    if (!scope.error)
        *optimizer = retain(made);
    return close_as(&scope, kind);
}

bk_error *bk_optimizer_add_group(bk_context *context, bk_optimizer *optimizer, bk_tensor *const *parameters,
                                 int32_t count, const bk_attrs *overrides) {
    EXPECT(context, context_kind);
    EXPECT(optimizer, optimizer_kind);
    EXPECT_TENSORS(parameters, count);
    EXPECT_OR_NULL(overrides, attrs_kind);
    Scope scope;
    scope_open(&scope, context);
    optimizer_add_group(&scope, optimizer, (Tensors){parameters, count}, attrs_of(overrides));
    return close_as(&scope, optimizer->rule->name);
}

bk_error *bk_optimizer_set(bk_context *context, bk_optimizer *optimizer, int32_t group, const bk_attrs *changes) {
    EXPECT(context, context_kind);
    EXPECT(optimizer, optimizer_kind);
    EXPECT(changes, attrs_kind);
    if (group != -1)
        TRY(check_group(optimizer, group));
    Scope scope;
    scope_open(&scope, context);
    Attrs *each = scope_allocate(&scope, (size_t)optimizer->groups.count, sizeof *each);
    for (int i = 0; each && i < optimizer->groups.count; i++)
        each[i] = group == -1 || group == i ? attrs_of(changes) : NO_ATTRS;
    optimizer_set(&scope, optimizer, each);
    return close_as(&scope, optimizer->rule->name);
}

bk_error *bk_optimizer_get(const bk_optimizer *optimizer, int32_t group, const char *name, int32_t index,
                           double *value) {
    EXPECT(optimizer, optimizer_kind);
    EXPECT_POINTER(name);
    EXPECT_POINTER(value);
    TRY(check_group(optimizer, group));
    const Attr *attr = attr_find(settings_attrs(&optimizer->groups.items[group].settings), name);
    if (attr->kind == VALUE_ABSENT)
        return fail(BK_ERROR_ARGUMENT, "%s: it has no hyperparameter \"%s\"", optimizer->rule->name, name);
    if (index < 0 || index >= attr->count)
        return fail(BK_ERROR_INDEX, "%s: %s has %d values, so none at index %d", optimizer->rule->name, name,
                    attr->count, index);
    *value = attr_number(attr, index);
    return NULL;
}

bk_error *bk_optimizer_zero_grad(bk_context *context, bk_optimizer *optimizer) {
    EXPECT(context, context_kind);
    EXPECT(optimizer, optimizer_kind);
    Scope scope;
    scope_open(&scope, context);
    optimizer_zero_grad(&scope, optimizer);
    return close_as(&scope, optimizer->rule->name);
}

bk_error *bk_optimizer_step(bk_context *context, bk_optimizer *optimizer) {
    EXPECT(context, context_kind);
    EXPECT(optimizer, optimizer_kind);
    Scope scope;
    scope_open(&scope, context);
    optimizer_step(&scope, optimizer, NULL);
    return close_as(&scope, optimizer->rule->name);
}

bk_error *bk_optimizer_state(bk_context *context, const bk_optimizer *optimizer, bk_dict **state) {
    EXPECT(context, context_kind);
    EXPECT(optimizer, optimizer_kind);
    EXPECT_POINTER(state);
    Scope scope;
    scope_open(&scope, context);
    Dict *made = scope_own(&scope, dict_new());
    optimizer_state(&scope, optimizer, made);
    if (!scope.error)
        *state = retain(made);
    return close_as(&scope, optimizer->rule->name);
}

bk_error *bk_optimizer_load_state(bk_context *context, bk_optimizer *optimizer, const bk_dict *state) {
    EXPECT(context, context_kind);
    EXPECT(optimizer, optimizer_kind);
    EXPECT(state, dict_kind);
    Scope scope;
    scope_open(&scope, context);
    optimizer_load_state(&scope, optimizer, state);
    return close_as(&scope, optimizer->rule->name);
}

bk_error *bk_schedule_rate(const char *kind, const bk_attrs *attrs, int64_t epoch, double initial, double current,
                           double *rate) {
    EXPECT_POINTER(kind);
    EXPECT_OR_NULL(attrs, attrs_kind);
    EXPECT_POINTER(rate);
    Scope scope;
    scope_open(&scope, NULL);
    const double value = schedule_rate(&scope, kind, attrs_of(attrs), epoch, initial, current);
    if (!scope.error)
        *rate = value;
    return error_prefix(scope_close(&scope), "schedule \"%s\"", kind);
}

bk_error *bk_scaler_new(bk_context *context, const bk_attrs *attrs, bk_scaler **scaler) {
    EXPECT(context, context_kind);
    EXPECT_OR_NULL(attrs, attrs_kind);
    EXPECT_POINTER(scaler);
    Scope scope;
    scope_open(&scope, context);
    Scaler *made = scaler_new(&scope, attrs_of(attrs));
    if (!scope.error)
        *scaler = retain(made);
    return close_as(&scope, scaler_kind.name);
}

bk_error *bk_scaler_scale(bk_context *context, bk_scaler *scaler, bk_tensor *loss, bk_tensor **scaled) {
    EXPECT(context, context_kind);
    EXPECT(scaler, scaler_kind);
    EXPECT_TENSOR(loss);
    EXPECT_REAL(&loss, 1);
    EXPECT_POINTER(scaled);
    Scope scope;
    scope_open(&scope, context);
    Tensor *result = scaler_scale(&scope, scaler, loss);
    return hand_over(&scope, &result, 1, scaled);
}

bk_error *bk_scaler_unscale(bk_context *context, bk_scaler *scaler, bk_optimizer *optimizer) {
    EXPECT(context, context_kind);
    EXPECT(scaler, scaler_kind);
    EXPECT(optimizer, optimizer_kind);
    Scope scope;
    scope_open(&scope, context);
    scaler_unscale(&scope, scaler, optimizer);
    return close_as(&scope, scaler_kind.name);
}

bk_error *bk_scaler_step(bk_context *context, bk_scaler *scaler, bk_optimizer *optimizer) {
    EXPECT(context, context_kind);
    EXPECT(scaler, scaler_kind);
    EXPECT(optimizer, optimizer_kind);
    Scope scope;
    scope_open(&scope, context);
    scaler_step(&scope, scaler, optimizer);
    return close_as(&scope, scaler_kind.name);
}

bk_error *bk_scaler_update(bk_context *context, bk_scaler *scaler) {
    EXPECT(context, context_kind);
    EXPECT(scaler, scaler_kind);
    Scope scope;
    scope_open(&scope, context);
    scaler_update(&scope, scaler);
    return close_as(&scope, scaler_kind.name);
}

bk_error *bk_scaler_state(const bk_scaler *scaler, bk_dict **state) {
    EXPECT(scaler, scaler_kind);
    EXPECT_POINTER(state);
    Scope scope;
    scope_open(&scope, NULL);
    Dict *made = scope_own(&scope, dict_new());
    scaler_state(&scope, scaler, made);
    if (!scope.error)
        *state = retain(made);
    return scope_close(&scope);
}
