#include "core/optim/scaler.h"

#include "core/autograd/autograd.h"
#include "core/autograd/formulas.h"
#include "core/autograd/views.h"

enum {
    SCALE,
    GROWTH_FACTOR,
    BACKOFF_FACTOR,
    GROWTH_INTERVAL,
    GOOD_ROUNDS, // since the scale last changed
    OVERFLOWED,  // in this round, for any optimizer
    ROUND,       // counts updates, and wraps while f32 still holds it exactly
    VALUE_COUNT
};

static const char *const saved_names[] = {"scale", "growth_factor", "backoff_factor", "growth_interval",
                                          "_growth_tracker"};

struct bk_scaler {
    Object object;
    Tensor *values[VALUE_COUNT]; // 0-d, on the device of the last loss
};

static void destroy_scaler(void *object) {
    Scaler *scaler = object;
    for (int i = 0; i < VALUE_COUNT; i++)
        release(scaler->values[i]);
    free(scaler);
}

const ObjectKind scaler_kind = {"gradient scaler", destroy_scaler};

Scaler *scaler_new(Scope *scope, Attrs attrs) {
    static const AttrSchema schema[] = {{"init_scale", ATTR_FLOAT, ATTR_POSITIVE, 65536},
                                        {"growth_factor", ATTR_FLOAT, ATTR_POSITIVE, 2},
                                        {"backoff_factor", ATTR_FLOAT, ATTR_POSITIVE, 0.5},
                                        {"growth_interval", ATTR_INT, ATTR_POSITIVE, 2000},
                                        {0}};
    static const DType dtypes[VALUE_COUNT] = {BK_F32, BK_F64, BK_F64, BK_I64, BK_I64, BK_F32, BK_F32};
    Attr resolved[MAX_ATTRS];
    attrs = attrs_resolve(scope, schema, attrs, resolved);
    const double values[VALUE_COUNT] = {attr_float(attrs, "init_scale"), attr_float(attrs, "growth_factor"),
                                        attr_float(attrs, "backoff_factor"),
                                        (double)attr_int(attrs, "growth_interval")};
    Device *host;
    if (!REQUIRE(scope, values[GROWTH_FACTOR] > 1 && values[BACKOFF_FACTOR] < 1, BK_ERROR_ARGUMENT,
                 "growth_factor must be more than 1, and backoff_factor less than 1") ||
        !scope_check(scope, device_open("cpu", &host)))
        return NULL;
    Scaler *scaler = scope_own(scope, object_new(&scaler_kind, sizeof *scaler));
    for (int i = 0; scaler && i < VALUE_COUNT; i++)
        keep_scalar(scope, &scaler->values[i], host, dtypes[i], values[i]);
    return scaler;
}

static void move_scaler(Scope *scope, Scaler *scaler, Device *device) {
    for (int i = 0; i < VALUE_COUNT; i++)
        keep_scalar(scope, &scaler->values[i], device, 0, 0);
}

Tensor *scaler_scale(Scope *scope, Scaler *scaler, Tensor *loss) {
    if (loss->device != &meta_device)
        move_scaler(scope, scaler, loss->device);
    return FORMULA(scope, "loss, scale: loss * scale", loss, to_device(scope, scaler->values[SCALE], loss->device));
}

// Gives how many elements of each gradient are not finite.
static Tensor *unscale_gradients(Scope *scope, const Scaler *scaler, Optimizer *optimizer) {
    Tensor *const *values = scaler->values;
    const Spec spec = {BK_F32, 1, {optimizer->parameters.count}, values[SCALE]->device};
    Tensor *counts = tensor_full(scope, &spec, ROW_MAJOR, 0);
    Tensor **grads = scope_allocate(scope, (size_t)optimizer->parameters.count, sizeof(Tensor *));
    for (int i = 0; i < optimizer->parameters.count && !scope->error; i++) {
        grads[i] = tensor_grad(scope, optimizer->parameters.items[i].tensor);
        if (grads[i] && grads[i]->dtype == BK_F16)
            refuse(scope, BK_ERROR_TYPE,
                   "the gradient of parameter %d is f16, in which unscaling would lose it. Keep "
                   "the parameters in f32, and use autocast",
                   i);
        else if (grads[i] && grads[i]->device != spec.device)
            refuse(scope, BK_ERROR_DEVICE,
                   "the gradient of parameter %d is on %s, but the scale is on %s. Scale the "
                   "loss before backward",
                   i, grads[i]->device->name, spec.device->name);
    }
    Tensor *factor = FORMULA(scope, "scale, round, done_in: done_in == round ? 1 : 1 / scale", values[SCALE],
                             values[ROUND], optimizer->unscaled_in);
    for (int i = 0; i < optimizer->parameters.count && !scope->error; i++) {
        if (!grads[i] || !element_count(grads[i]))
            continue;
        const FormulaOptions options = {.axes = (1u << grads[i]->rank) - 1,
                                        .into = {grads[i], tensor_alias(scope, counts, 0, spec.shape, spec.shape, i)}};
        formula_with(scope, "g, factor: g * factor; sum(abs(g) < inf ? 0 : 1)", TENSORS(grads[i], factor), &options);
    }
    return counts;
}

void scaler_unscale(Scope *scope, Scaler *scaler, Optimizer *optimizer) {
    Tensor *const *values = scaler->values;
    keep_scalar(scope, &optimizer->overflowed, values[SCALE]->device, BK_F32, 0);
    keep_scalar(scope, &optimizer->unscaled_in, values[SCALE]->device, BK_F32, -1);
    if (scope->error)
        return;
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    Tensor *counts = unscale_gradients(scope, scaler, optimizer);
    Tensor *total =
        drop_axes(scope, formula_with(scope, "x: sum(x)", TENSORS(counts), &(FormulaOptions){.axes = 1}), 1);
    // What the first look found must last, since clipping may hide it from the second.
    formula_with(scope,
                 "total, own, any, round, done_in: found = total > 0 || (done_in == round && own != 0);"
                 "found ? 1 : 0; found ? 1 : any; round",
                 TENSORS(total, optimizer->overflowed, values[OVERFLOWED], values[ROUND], optimizer->unscaled_in),
                 &(FormulaOptions){.into = {optimizer->overflowed, values[OVERFLOWED], optimizer->unscaled_in}});
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}

void scaler_step(Scope *scope, Scaler *scaler, Optimizer *optimizer) {
    scaler_unscale(scope, scaler, optimizer);
    if (scope->error)
        return;
    optimizer_step(scope, optimizer, optimizer->overflowed);
    assign(scope, optimizer->unscaled_in, number(scope, -1));
}

void scaler_update(Scope *scope, Scaler *scaler) {
    Tensor *const *values = scaler->values;
    const FormulaOptions options = {BK_F64,
                                    .into = {values[SCALE], values[GOOD_ROUNDS], values[OVERFLOWED], values[ROUND]}};
    formula_with(scope,
                 "scale, growth, backoff, interval, good, overflowed, round: due = good + 1 >= interval;"
                 "grown = scale * growth; overflowed != 0 ? scale * backoff : due && grown < 3.4e38 ? grown : scale;"
                 "overflowed != 0 || due ? 0 : good + 1; 0; fmod(round + 1, 16777216)",
                 (Tensors){values, VALUE_COUNT}, &options);
}

void scaler_state(Scope *scope, const Scaler *scaler, Dict *state) {
    for (int i = 0; i < COUNT_OF(saved_names); i++)
        dict_put(scope, state, scaler->values[i], "%s", saved_names[i]);
}
