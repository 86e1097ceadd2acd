// Groups and their hyperparameters.
#include "core/optim/optimizer.h"

#include "core/autograd/autograd.h"
#include "core/autograd/views.h"
#include "core/layers/layer.h"

void state_release(State *state) {
    release(state->step);
    for (int i = 0; i < MAX_MOMENTS; i++)
        release(state->moments[i]);
}

static void destroy_optimizer(void *object) {
    Optimizer *optimizer = object;
    for (int i = 0; i < optimizer->parameters.count; i++) {
        release(optimizer->parameters.items[i].tensor);
        state_release(&optimizer->parameters.items[i].state);
    }
    for (int i = 0; i < optimizer->groups.count; i++) {
        Group *group = &optimizer->groups.items[i];
        for (int k = 0; k < group->rates.count; k++)
            release(group->rates.items[k]);
        free(group->rates.items);
        text_free(&group->settings.update.statements);
    }
    text_free(&optimizer->defaults.update.statements);
    release(optimizer->version);
    release(optimizer->overflowed);
    release(optimizer->unscaled_in);
    free(optimizer->parameters.items);
    free(optimizer->groups.items);
    free(optimizer);
}

const ObjectKind optimizer_kind = {"optimizer", destroy_optimizer};

// `settings` starts zeroed, and its statements are the caller's to free even after a failure.
static void make_settings(Scope *scope, const Rule *rule, Attrs base, Attrs changes, Settings *settings) {
    Attr *merged = scope_allocate(scope, (size_t)base.count + (size_t)changes.count, sizeof *merged);
    if (!merged)
        return;
    int count = 0;
    for (int i = 0; i < changes.count; i++)
        merged[count++] = changes.items[i];
    for (int i = 0; i < base.count; i++)
        if (!attr_given(changes, base.items[i].name))
            merged[count++] = base.items[i];
    settings->count = attrs_resolve(scope, rule->schema, (Attrs){merged, count}, settings->attrs).count;
    if (!scope->error)
        rule->write(scope, settings_attrs(settings), &settings->update);
    scope_check_memory(scope, !settings->update.statements.failed);
}

Optimizer *optimizer_new(Scope *scope, const char *kind, Attrs defaults) {
    const Rule *rule = rule_find(scope, kind);
    Optimizer *optimizer = rule ? scope_own(scope, object_new(&optimizer_kind, sizeof *optimizer)) : NULL;
    if (optimizer) {
        optimizer->rule = rule;
        optimizer->version = version_new(scope);
        make_settings(scope, rule, rule->defaults, defaults, &optimizer->defaults);
    }
    return optimizer;
}

static int compare_addresses(const void *a, const void *b) {
    const uintptr_t first = *(const uintptr_t *)a, second = *(const uintptr_t *)b;
    return (first > second) - (first < second);
}

static void check_new_parameters(Scope *scope, const Optimizer *optimizer, Tensors parameters) {
    const size_t count = (size_t)optimizer->parameters.count + (size_t)parameters.count;
    uintptr_t *all = scope_allocate(scope, count, sizeof *all);
    if (!all)
        return;
    for (int i = 0; i < parameters.count; i++) {
        const char *producer = tensor_producer(parameters.items[i]);
        if (!REQUIRE(scope, !producer, BK_ERROR_ARGUMENT, "parameter %d is not a leaf: it is the result of %s", i,
                     producer))
            return;
        all[i] = (uintptr_t)parameters.items[i];
    }
    for (int i = 0; i < optimizer->parameters.count; i++)
        all[parameters.count + i] = (uintptr_t)optimizer->parameters.items[i].tensor;
    qsort(all, count, sizeof *all, compare_addresses);
    for (size_t i = 1; i < count; i++)
        if (!REQUIRE(scope, all[i] != all[i - 1], BK_ERROR_ARGUMENT,
                     "a parameter appears more than once among the groups, so it would be updated twice"))
            return;
}

void optimizer_add_group(Scope *scope, Optimizer *optimizer, Tensors parameters, Attrs overrides) {
    if (!capture_permits(scope, "adds a parameter group"))
        return;
    Group group = {0};
    check_new_parameters(scope, optimizer, parameters);
    make_settings(scope, optimizer->rule, settings_attrs(&optimizer->defaults), overrides, &group.settings);
    if (!ARRAY_RESERVE(&optimizer->parameters, optimizer->parameters.count + parameters.count) ||
        !ARRAY_RESERVE(&optimizer->groups, optimizer->groups.count + 1))
        scope_check(scope, out_of_memory());
    if (scope->error) {
        text_free(&group.settings.update.statements);
        return;
    }
    for (int i = 0; i < parameters.count; i++)
        optimizer->parameters.items[optimizer->parameters.count++] =
            (Parameter){retain(parameters.items[i]), optimizer->groups.count};
    version_advance(optimizer->version);
    optimizer->groups.items[optimizer->groups.count++] = group;
}

Optimizer *optimizer_for_layer(Scope *scope, const char *kind, Attrs defaults, const Layer *layer) {
    Optimizer *optimizer = optimizer_new(scope, kind, defaults);
    const Dict *state = scope->error ? NULL : layer_state(scope, layer, BK_PARAMETERS | BK_UNIQUE);
    const int count = state ? state->tensors.count : 0;
    Tensor **parameters = scope_allocate(scope, (size_t)count, sizeof(Tensor *));
    if (!REQUIRE(scope, count, BK_ERROR_ARGUMENT, "the layer has no parameters"))
        return NULL;
    for (int i = 0; i < count; i++)
        parameters[i] = state->tensors.items[i].tensor;
    optimizer_add_group(scope, optimizer, (Tensors){parameters, count}, NO_ATTRS);
    return optimizer;
}

static void read_rates(const Rule *rule, const Settings *settings, double values[MAX_RATES]) {
    for (int i = 0; i < MAX_RATES; i++) {
        const Rate *rate = &rule->rates[i];
        values[i] = rate->name ? attr_number(attr_find(settings_attrs(settings), rate->attr), rate->index) : 0;
    }
}

static Tensor *upload_rates(Scope *scope, const double values[MAX_RATES], Device *device) {
    return tensor_from_host(scope, &(Spec){BK_F64, 1, {MAX_RATES}, device}, values);
}

Tensor *group_rates(Scope *scope, const Rule *rule, Group *group, Device *device) {
    for (int i = 0; i < group->rates.count; i++)
        if (group->rates.items[i]->device == device)
            return group->rates.items[i];
    double values[MAX_RATES];
    read_rates(rule, &group->settings, values);
    Observer *paused = capture_pause(scope);
    Tensor *rates = upload_rates(scope, values, device);
    capture_resume(scope, paused);
    if (!scope->error && scope_check_memory(scope, ARRAY_PUSH(&group->rates, rates)))
        retain(rates);
    return rates;
}

// Swaps the group's settings with `settings`, unless the new rates cannot be written.
static void adopt_settings(Scope *scope, Optimizer *optimizer, Group *group, Settings *settings) {
    const Rule *rule = optimizer->rule;
    double old_rates[MAX_RATES], rates[MAX_RATES];
    read_rates(rule, &group->settings, old_rates);
    read_rates(rule, settings, rates);
    bool changed = false;
    for (int i = 0; i < MAX_RATES; i++)
        changed |= rates[i] != old_rates[i];
    Observer *paused = capture_pause(scope);
    for (int i = 0; changed && i < group->rates.count; i++) {
        Tensor *old = group->rates.items[i], *fresh = upload_rates(scope, rates, old->device);
        if (paused) // steps that are recorded but have not run still need the old rates
            tensor_set_data(scope, old, fresh);
        else
            assign(scope, old, fresh);
    }
    capture_resume(scope, paused);
    if (scope->error)
        return;
    const Settings old = group->settings;
    if (strcmp(text_chars(&old.update.statements), text_chars(&settings->update.statements)) != 0)
        version_advance(optimizer->version);
    group->settings = *settings;
    *settings = old;
}

void optimizer_set(Scope *scope, Optimizer *optimizer, const Attrs *changes) {
    const int count = optimizer->groups.count;
    Settings *settings = scope_allocate(scope, (size_t)count, sizeof *settings);
    if (!capture_permits(scope, "sets a hyperparameter or steps a schedule"))
        return;
    for (int i = 0; i < count; i++)
        if (changes[i].count)
            make_settings(scope, optimizer->rule, settings_attrs(&optimizer->groups.items[i].settings), changes[i],
                          &settings[i]);
    for (int i = 0; i < count; i++) {
        if (changes[i].count && !scope->error)
            adopt_settings(scope, optimizer, &optimizer->groups.items[i], &settings[i]);
        text_free(&settings[i].update.statements);
    }
}

void optimizer_zero_grad(Scope *scope, Optimizer *optimizer) {
    capture_depends_on(scope, optimizer->version);
    for (int i = 0; i < optimizer->parameters.count; i++)
        tensor_set_grad(scope, optimizer->parameters.items[i].tensor, NULL);
}
