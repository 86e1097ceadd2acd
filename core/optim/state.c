// An optimizer's state as a dictionary, and back.
#include "core/autograd/views.h"
#include "core/optim/optimizer.h"

// How many parameters the group has, and where they start.
static int group_span(const Optimizer *optimizer, int group, int *first) {
    int count = 0;
    *first = 0;
    for (int i = 0; i < optimizer->parameters.count; i++) {
        *first += optimizer->parameters.items[i].group < group;
        count += optimizer->parameters.items[i].group == group;
    }
    return count;
}

static void save_group(Scope *scope, const Optimizer *optimizer, int group, Device *host, Dict *state) {
    const Settings *settings = &optimizer->groups.items[group].settings;
    for (int i = 0; i < settings->count; i++) {
        const Attr *attr = &settings->attrs[i];
        const bool flag = attr->kind == VALUE_INTS, truth = flag && attr->ints[0];
        const Spec spec = {flag ? BK_BOOL : BK_F64, attr->count > 1, {attr->count}, host};
        dict_put(scope, state, tensor_from_host(scope, &spec, flag ? (const void *)&truth : attr->floats),
                 "param_groups.%d.%s", group, attr->name);
    }
    int first;
    const int count = group_span(optimizer, group, &first);
    int64_t *members = scope_allocate(scope, (size_t)count, sizeof *members);
    for (int i = 0; members && i < count; i++)
        members[i] = first + i;
    dict_put(scope, state, tensor_from_host(scope, &(Spec){BK_I64, 1, {count}, host}, members),
             "param_groups.%d.params", group);
}

void optimizer_state(Scope *scope, const Optimizer *optimizer, Dict *state) {
    const Rule *rule = optimizer->rule;
    if (!capture_is_strict(scope->context))
        capture_permits(scope, "reads an optimizer's state");
    for (int i = 0; i < optimizer->parameters.count; i++) {
        const State *own = &optimizer->parameters.items[i].state;
        if (own->step && rule->saves_step)
            dict_put(scope, state, own->step, "state.%d.step", i);
        for (int k = 0; k < MAX_MOMENTS; k++)
            if (own->moments[k])
                dict_put(scope, state, own->moments[k], "state.%d.%s", i, rule->moments[k]);
    }
    Device *host;
    if (!scope_check(scope, device_open("cpu", &host)))
        return;
    Observer *paused = capture_pause(scope);
    for (int group = 0; group < optimizer->groups.count; group++)
        save_group(scope, optimizer, group, host, state);
    capture_resume(scope, paused);
}

// The position and the name in "<section>.<position>.<name>". Null if the key is of another section.
static const char *split_key(Scope *scope, const char *key, const char *section, int limit, const char *things,
                             int *position) {
    const size_t length = strlen(section);
    if (strncmp(key, section, length) != 0 || key[length] != '.')
        return NULL;
    char *end;
    const long value = strtol(key + length + 1, &end, 10);
    if (!REQUIRE(scope, end > key + length + 1 && *end == '.' && value >= 0 && value < limit, BK_ERROR_ARGUMENT,
                 "the state has \"%s\", but the optimizer has %d %s", key, limit, things))
        return NULL;
    *position = (int)value;
    return end + 1;
}

static void load_tensor(Scope *scope, const Rule *rule, const Tensor *parameter, const DictEntry *entry,
                        const char *name, State *state) {
    Tensor *value = entry->tensor, **slot = NULL, *copy;
    if (strcmp(name, "step") == 0) {
        slot = &state->step;
        if (!REQUIRE(scope, element_count(value) == 1, BK_ERROR_SHAPE, "\"%s\" has shape %s, but must be one number",
                     entry->name, SHAPE_TEXT(value)))
            return;
        copy = tensor_new(scope, &(Spec){BK_F32, .device = parameter->device}, ROW_MAJOR);
        assign(scope, copy, reshape(scope, detach(scope, value), 0, value->shape));
    } else {
        for (int i = 0; i < MAX_MOMENTS; i++)
            if (rule->moments[i] && strcmp(name, rule->moments[i]) == 0)
                slot = &state->moments[i];
        if (!REQUIRE(scope, slot, BK_ERROR_ARGUMENT, "\"%s\" is not part of its state", entry->name) ||
            !REQUIRE(scope, has_shape(value, parameter->rank, parameter->shape), BK_ERROR_SHAPE,
                     "\"%s\" has shape %s, but its parameter has %s", entry->name, SHAPE_TEXT(value),
                     SHAPE_TEXT(parameter)))
            return;
        copy = copy_like(scope, parameter, value);
    }
    if (!scope->error) {
        release(*slot);
        *slot = retain(copy);
    }
}

// What PyTorch and the Python package also keep in a group, but which changes no step.
static bool is_hint(const char *name) {
    static const char *const hints[] = {"capturable", "differentiable", "foreach", "fused", "initial_lr"};
    for (int i = 0; i < COUNT_OF(hints); i++)
        if (strcmp(name, hints[i]) == 0)
            return true;
    return false;
}

static void load_setting(Scope *scope, const Optimizer *optimizer, int group, const DictEntry *entry, const char *name,
                         Attr *attrs, Attrs *changes) {
    const int64_t count = element_count(entry->tensor);
    if (strcmp(name, "params") == 0) {
        int first;
        const int own = group_span(optimizer, group, &first);
        if (count != own)
            refuse(scope, BK_ERROR_ARGUMENT, "group %d has %d parameters, but %" PRId64 " in the state", group, own,
                   count);
        return;
    }
    if (is_hint(name))
        return;
    const AttrSchema *row = optimizer->rule->schema;
    while (row->name && strcmp(row->name, name) != 0)
        row++;
    if (!REQUIRE(scope, row->name && changes->count < MAX_ATTRS, BK_ERROR_ARGUMENT,
                 "\"%s\" is not one of its hyperparameters", entry->name) ||
        !REQUIRE(scope, count >= 1 && count <= (row->type == ATTR_FLOATS ? ATTR_MAX_VALUES : 1), BK_ERROR_SHAPE,
                 "\"%s\" cannot have shape %s", entry->name, SHAPE_TEXT(entry->tensor)))
        return;
    double values[ATTR_MAX_VALUES] = {0};
    tensor_read(scope, cast(scope, entry->tensor, BK_F64), values);
    attrs[changes->count++] =
        row->type == ATTR_FLAG ? int_attr(row->name, values[0] != 0) : floats_attr(row->name, values, (int)count);
    changes->items = attrs;
}

static void check_completeness(Scope *scope, const Optimizer *optimizer, const State *states, const Attrs *changes) {
    for (int i = 0; i < optimizer->groups.count; i++)
        if (!changes[i].count)
            refuse(scope, BK_ERROR_ARGUMENT, "the optimizer has %d groups, but the state lacks group %d",
                   optimizer->groups.count, i);
    for (int i = 0; i < optimizer->parameters.count; i++)
        for (int k = 0; k < optimizer->rule->required_moments; k++)
            if (!states[i].step != !states[i].moments[k])
                refuse(scope, BK_ERROR_ARGUMENT, "the state lacks \"state.%d.%s\"", i,
                       states[i].step ? optimizer->rule->moments[k] : "step");
}

void optimizer_load_state(Scope *scope, Optimizer *optimizer, const Dict *state) {
    const int count = optimizer->parameters.count, groups = optimizer->groups.count;
    State *states = scope_allocate(scope, (size_t)count, sizeof *states);
    Attrs *changes = scope_allocate(scope, (size_t)groups, sizeof *changes);
    Attr(*attrs)[MAX_ATTRS] = scope_allocate(scope, (size_t)groups, sizeof *attrs);
    if (!capture_interrupt(scope, "loads an optimizer's state"))
        return;
    for (int i = 0; i < state->tensors.count && !scope->error; i++) {
        const DictEntry *entry = &state->tensors.items[i];
        const char *name;
        int at;
        if ((name = split_key(scope, entry->name, "state", count, "parameters", &at)))
            load_tensor(scope, optimizer->rule, optimizer->parameters.items[at].tensor, entry, name, &states[at]);
        else if ((name = split_key(scope, entry->name, "param_groups", groups, "groups", &at)))
            load_setting(scope, optimizer, at, entry, name, attrs[at], &changes[at]);
        else
            refuse(scope, BK_ERROR_ARGUMENT, "\"%s\" is not part of its state", entry->name);
    }
    check_completeness(scope, optimizer, states, changes);
    optimizer_set(scope, optimizer, changes);
    for (int i = 0; i < count; i++) {
        State *own = &optimizer->parameters.items[i].state;
        state_release(scope->error ? &states[i] : own);
        if (!scope->error)
            *own = states[i];
    }
    if (!scope->error)
        version_advance(optimizer->version);
}
