// Constant tensors and ranges. They are f32 and on the CPU unless asked otherwise.
#include "core/ops/factory.h"

Spec factory_spec_shaped(Scope *scope, const Call *call, DType fallback, int rank, const int64_t *shape) {
    Spec spec = {.dtype = dtype_or(call, fallback), .device = attr_device(call->attrs, "device")};
    if (!spec.device && call->input_count)
        spec.device = call->in[0]->device;
    if (!spec.device)
        scope_check(scope, device_open("cpu", &spec.device));
    if (check_shape(scope, spec.dtype, rank, shape))
        for (spec.rank = 0; spec.rank < rank; spec.rank++)
            spec.shape[spec.rank] = shape[spec.rank];
    return spec;
}

Spec factory_spec(Scope *scope, const Call *call, DType fallback) {
    if (call->input_count)
        return factory_spec_shaped(scope, call, call->in[0]->dtype, call->in[0]->rank, call->in[0]->shape);
    const Attr *size = attr_find(call->attrs, "size");
    return factory_spec_shaped(scope, call, fallback, attr_given(call->attrs, "size") ? size->count : 0, size->ints);
}

// `data` holds the value, unless an attribute does.
static void run_full(Scope *scope, Call *call) {
    const Spec spec = factory_spec(scope, call, BK_F32);
    const double value = call->op->data ? *(const double *)call->op->data : attr_float(call->attrs, "fill_value");
    call->out[0] = tensor_full(scope, &spec, call->input_count ? order_of(call->in[0]) : ROW_MAJOR, value);
}

static void run_arange(Scope *scope, Call *call) {
    const double start = attr_float(call->attrs, "start"), end = attr_float(call->attrs, "end");
    const double step = attr_float(call->attrs, "step"), count = ceil((end - start) / step);
    if (!REQUIRE(scope, isfinite(count) && (end - start) / step >= 0, BK_ERROR_ARGUMENT,
                 "cannot go from %g to %g in steps of %g.", start, end, step))
        return;
    const bool whole = start == trunc(start) && step == trunc(step);
    const Spec spec = factory_spec_shaped(scope, call, whole && end == trunc(end) ? BK_I64 : BK_F32, 1,
                                          &(int64_t){float_to_int(count)});
    call->out[0] = formula_with(
        scope, "i, start, step: start + i * step",
        TENSORS(positions(scope, spec.device, 1, spec.shape), narrowest_number(scope, start),
                narrowest_number(scope, step)),
        OPTIONS(.compute = whole && !dtype_is_float(spec.dtype) ? BK_I64 : BK_F64, .dtypes = {spec.dtype}));
}

// Each half counts from its own end, so that both ends are exact.
static void run_linspace(Scope *scope, Call *call) {
    const int64_t steps = attr_int(call->attrs, "steps");
    const Spec spec = factory_spec_shaped(scope, call, BK_F32, 1, &steps);
    call->out[0] = formula_with(scope,
                                "i, start, end, last: step = (end - start) / last; "
                                "2 * i < last ? start + i * step : end - (last - i) * step",
                                TENSORS(positions(scope, spec.device, 1, spec.shape), float_input(scope, call, "start"),
                                        float_input(scope, call, "end"), integer(scope, MAX(steps - 1, 1))),
                                OPTIONS(.compute = BK_F64, .dtypes = {spec.dtype}));
}

static void run_eye(Scope *scope, Call *call) {
    const int64_t shape[] = {attr_int(call->attrs, "n"),
                             attr_int(call->attrs, attr_given(call->attrs, "m") ? "m" : "n")};
    const Spec spec = factory_spec_shaped(scope, call, BK_F32, 2, shape);
    call->out[0] = formula_with(scope, "row, column: row == column",
                                TENSORS(positions_along(scope, spec.device, 2, 0, shape[0]),
                                        positions_along(scope, spec.device, 2, 1, shape[1])),
                                OPTIONS(.dtypes = {spec.dtype}));
}

static const double zero = 0, one = 1;

static const Op factory_ops[] = {
    FACTORIES("empty", "A tensor whose values are not to be relied on", run_full, &zero, PLACE_ATTRS),
    FACTORIES("zeros", "Zeros", run_full, &zero, PLACE_ATTRS),
    FACTORIES("ones", "Ones", run_full, &one, PLACE_ATTRS),
    FACTORIES("full", "One value", run_full, NULL, {"fill_value", ATTR_FLOAT, ATTR_REQUIRED}, PLACE_ATTRS),
    {.name = "arange",
     .summary = "From start in steps, up to but without end. It is i64 if all three are whole.",
     .inputs = "",
     .attrs = SCHEMA({"start", ATTR_FLOAT}, {"end", ATTR_FLOAT, ATTR_REQUIRED}, {"step", ATTR_FLOAT, .fallback = 1},
                     PLACE_ATTRS),
     .run = run_arange},
    {.name = "linspace",
     .summary = "Evenly spaced values, with both ends.",
     .inputs = "",
     .attrs = SCHEMA({"start", ATTR_FLOAT, ATTR_REQUIRED}, {"end", ATTR_FLOAT, ATTR_REQUIRED},
                     {"steps", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, PLACE_ATTRS),
     .run = run_linspace},
    {.name = "eye",
     .summary = "A matrix with ones on its diagonal.",
     .inputs = "",
     .attrs = SCHEMA({"n", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE},
                     {"m", ATTR_INT, ATTR_OPTIONAL | ATTR_NOT_NEGATIVE}, PLACE_ATTRS),
     .run = run_eye},
};
REGISTER_OP_TABLE(factory_ops)
