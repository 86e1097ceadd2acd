// First values for weights. Each op gives a tensor like its input, so calling it in place fills that.
#include "core/ops/factory.h"

#define NONLINEARITIES                                                                                                 \
    "leaky_relu|relu|tanh|selu|sigmoid|linear|conv1d|conv2d|conv3d|conv_transpose1d|conv_transpose2d|conv_transpose3d"

static double gain_of(const Call *call, double slope) {
    const double gains[] = {sqrt(2 / (1 + slope * slope)), M_SQRT2, 5.0 / 3, 0.75};
    const int64_t choice = attr_int(call->attrs, "nonlinearity");
    return choice < COUNT_OF(gains) ? gains[choice] : 1;
}

static void run_calculate_gain(Scope *scope, Call *call) {
    const Spec spec = factory_spec_shaped(scope, call, BK_F64, 0, NULL);
    call->out[0] = tensor_full(scope, &spec, ROW_MAJOR, gain_of(call, attr_float(call->attrs, "param")));
}

static bool require_weight(Scope *scope, const Tensor *x) {
    return REQUIRE(scope, x->rank >= 2, BK_ERROR_SHAPE, "input %s needs at least two axes: (out, in, taps...).",
                   SHAPE_TEXT(x));
}

// Axis 1 gives the fan in, and axis 0 the fan out.
static double fan(const Tensor *x, int axis) {
    return (double)(x->shape[axis] * shape_product(x->shape + 2, x->rank - 2));
}

// `data` is set for a uniform distribution.
static void draw_with_deviation(Scope *scope, Call *call, double deviation) {
    const Spec spec = spec_of(call->in[0]);
    const double bound = sqrt(3) * deviation;
    call->out[0] =
        call->op->data ? draw_uniform(scope, &spec, -bound, 2 * bound) : draw_normal(scope, &spec, 0, deviation);
}

static void run_kaiming(Scope *scope, Call *call) {
    const Tensor *x = call->in[0];
    if (require_weight(scope, x))
        draw_with_deviation(scope, call,
                            gain_of(call, attr_float(call->attrs, "a")) / sqrt(fan(x, !attr_int(call->attrs, "mode"))));
}

static void run_xavier(Scope *scope, Call *call) {
    const Tensor *x = call->in[0];
    if (require_weight(scope, x))
        draw_with_deviation(scope, call, attr_float(call->attrs, "gain") * sqrt(2 / (fan(x, 0) + fan(x, 1))));
}

// Inverts erf between the bounds: a closed-form guess within 0.2%, and two steps of Halley's method.
static void run_trunc_normal(Scope *scope, Call *call) {
    static const char text[] =
        "u, mean, scale, low, high: y = clip(u, -0.9999999999999999, 0.9999999999999999); "
        "l = log1p(-y * y); h = 4.330746750799873 + l / 2; x0 = sign(y) * sqrt(relu(sqrt(h * h - l / 0.147) - h)); "
        "d0 = (erf(x0) - y) * exp(x0 * x0) * 0.886226925452758; x1 = x0 - d0 / (1 + x0 * d0); "
        "d1 = (erf(x1) - y) * exp(x1 * x1) * 0.886226925452758; x2 = x1 - d1 / (1 + x1 * d1); "
        "clip(mean + scale * x2, low, high)";
    const double mean = attr_float(call->attrs, "mean"), scale = attr_float(call->attrs, "std") * M_SQRT2;
    const double low = attr_float(call->attrs, "a"), high = attr_float(call->attrs, "b");
    if (!REQUIRE(scope, low <= high, BK_ERROR_ARGUMENT, "the lower end %g is above the upper end %g.", low, high))
        return;
    Spec wide = spec_of(call->in[0]);
    wide.dtype = BK_F64;
    const double first = erf((low - mean) / scale), last = erf((high - mean) / scale);
    call->out[0] = formula_with(scope, text,
                                TENSORS(draw_uniform(scope, &wide, first, last - first), number(scope, mean),
                                        number(scope, scale), number(scope, low), number(scope, high)),
                                OPTIONS(.dtypes = {call->in[0]->dtype}));
}

// Gram-Schmidt on one row, twice over to shed rounding errors. The later rows of `basis` are still zero.
static bk_error *add_basis_row(Scope *outer, Tensor *basis, Tensor *noise, int64_t row) {
    enum { ROWS_PER_SHAPE = 64 }; // keeps the kernels few
    Scope scope;
    scope_nest(&scope, outer);
    Tensor *earlier = slice(&scope, basis, 0, 0, round_up(row, ROWS_PER_SHAPE), 1);
    Tensor *v = slice(&scope, noise, 0, row, row + 1, 1);
    for (int pass = 0; pass < 2 && row > 0; pass++) {
        Tensor *overlaps = formula_with(&scope, "q, v: sum(q * v)", TENSORS(earlier, v), OPTIONS(.axes = AXIS(1)));
        Tensor *shadow = formula_with(&scope, "q, a: sum(q * a)", TENSORS(earlier, overlaps), OPTIONS(.axes = AXIS(0)));
        v = FORMULA(&scope, "v, shadow: v - shadow", v, shadow);
    }
    formula_with(&scope, "v, norm: v / norm", TENSORS(v, norm_over(&scope, v, AXIS(1), 2)),
                 OPTIONS(.into = {slice(&scope, basis, 0, row, row + 1, 1)}));
    return scope_close(&scope);
}

static void run_orthogonal(Scope *scope, Call *call) {
    const Tensor *x = call->in[0];
    if (!require_weight(scope, x))
        return;
    const int64_t rows = x->shape[0], columns = shape_product(x->shape + 1, x->rank - 1);
    const Spec wide = {dtype_lane(x->dtype), 2, {MIN(rows, columns), MAX(rows, columns)}, x->device};
    Tensor *noise = draw_normal(scope, &wide, 0, 1), *basis = tensor_full(scope, &wide, ROW_MAJOR, 0);
    for (int64_t row = 0; row < wide.shape[0] && !scope->error; row++)
        scope_check(scope, add_basis_row(scope, basis, noise, row));
    Tensor *matrix = rows > columns ? transpose(scope, basis, 0, 1) : basis;
    Tensor *y = formula_with(scope, "q, gain: q * gain", TENSORS(matrix, float_input(scope, call, "gain")),
                             OPTIONS(.dtypes = {x->dtype}));
    call->out[0] = reshape(scope, y, x->rank, x->shape);
}

static const AttrSchema kaiming_schema[] = {{"a", ATTR_FLOAT},
                                            {"mode", ATTR_CHOICE, .choices = "fan_in|fan_out"},
                                            {"nonlinearity", ATTR_CHOICE, .choices = NONLINEARITIES},
                                            {0}};
static const AttrSchema gain_schema[] = {{"gain", ATTR_FLOAT, .fallback = 1}, {0}};

#define INIT(op, text, schema, function, uniform)                                                                      \
    {                                                                                                                  \
        .name = op, .summary = text, .inputs = "x", .attrs = schema, .types = FLOAT_TYPES, .run = function,            \
        .data = uniform                                                                                                \
    }

static const Op init_ops[] = {
    INIT("kaiming_uniform", "Uniform values with deviation gain / sqrt(fan).", kaiming_schema, run_kaiming, "uniform"),
    INIT("kaiming_normal", "Normal values with deviation gain / sqrt(fan).", kaiming_schema, run_kaiming, NULL),
    INIT("xavier_uniform", "Uniform values with deviation gain / sqrt(mean fan).", gain_schema, run_xavier, "uniform"),
    INIT("xavier_normal", "Normal values with deviation gain / sqrt(mean fan).", gain_schema, run_xavier, NULL),
    INIT("orthogonal", "A random matrix whose rows, or columns if those are fewer, are orthogonal.", gain_schema,
         run_orthogonal, NULL),
    INIT("trunc_normal", "Normal values that lie between a and b.",
         SCHEMA({"mean", ATTR_FLOAT}, {"std", ATTR_FLOAT, ATTR_POSITIVE, 1}, {"a", ATTR_FLOAT, .fallback = -2},
                {"b", ATTR_FLOAT, .fallback = 2}),
         run_trunc_normal, NULL),
    {.name = "calculate_gain",
     .summary = "The gain that suits an activation, as a 0-d f64.",
     .inputs = "",
     .attrs = SCHEMA({"nonlinearity", ATTR_CHOICE, ATTR_REQUIRED, .choices = NONLINEARITIES},
                     {"param", ATTR_FLOAT, .fallback = 0.01}),
     .run = run_calculate_gain},
};
REGISTER_OP_TABLE(init_ops)
