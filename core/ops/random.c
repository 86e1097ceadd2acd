// Random tensors and dropout. An element's value depends on the key and its row-major position alone, so it is the
// same on every backend, and dropout's gradient finds its mask again without storing it.
#include "core/ops/factory.h"
#include "core/ops/window.h"

// The text's inputs are the key, the position, and then `a` and `b`.
static Tensor *draw(Scope *scope, const char *text, const Spec *spec, DType compute, Tensor *a, Tensor *b) {
    return formula_with(scope, text,
                        TENSORS(random_key(scope), positions(scope, spec->device, spec->rank, spec->shape), a, b),
                        OPTIONS(.compute = compute, .dtypes = {spec->dtype}));
}

static bool require_floating(Scope *scope, const Spec *spec) {
    return REQUIRE(scope, dtype_is_float(spec->dtype), BK_ERROR_TYPE, "draws floating types, not %s.",
                   dtype_name(spec->dtype));
}

Tensor *draw_uniform(Scope *scope, const Spec *spec, double shift, double scale) {
    // Rounding to a half type would reach 1, so the draw is first cut to the bits that the type has.
#define CUT_TO(levels) "key, i, shift, scale: shift + scale * floor(uniform(key, i) * " levels ") / " levels
    const char *text = spec->dtype == BK_BF16  ? CUT_TO("256")
                       : spec->dtype == BK_F16 ? CUT_TO("2048")
                                               : "key, i, shift, scale: shift + scale * uniform(key, i)";
    require_floating(scope, spec);
    return draw(scope, text, spec, spec->dtype, number(scope, shift), number(scope, scale));
}

// Box and Muller's method, over half a turn: there a short series gives the sine to f32's precision, at vector speed.
Tensor *draw_normal(Scope *scope, const Spec *spec, double shift, double scale) {
#define POLAR                                                                                                          \
    "key, i, shift, scale: t = 3.141592653589793 * (uniform(key, 2 * i + 1) - 0.5); s = t * t; "                       \
    "shift + scale * sqrt(-2 * log(1 - uniform(key, 2 * i))) * "
    const char *text = spec->dtype == BK_F64 ? POLAR "sin(t)"
                                             : POLAR "t * (1 + s * (-0.16666666667 + s * (8.3333333e-3 + s * "
                                                     "(-1.9841270e-4 + s * (2.7557319e-6 - s * 2.5052e-8)))))";
    require_floating(scope, spec);
    return draw(scope, text, spec, spec->dtype, number(scope, shift), number(scope, scale));
}

static void run_rand(Scope *scope, Call *call) {
    const Spec spec = factory_spec(scope, call, BK_F32);
    call->out[0] = draw_uniform(scope, &spec, 0, 1);
}

static void run_randn(Scope *scope, Call *call) {
    const Spec spec = factory_spec(scope, call, BK_F32);
    call->out[0] = draw_normal(scope, &spec, 0, 1);
}

static void run_randint(Scope *scope, Call *call) {
    const Spec spec = factory_spec(scope, call, BK_I64);
    const int64_t low = attr_int(call->attrs, "low"), high = attr_int(call->attrs, "high");
    if (REQUIRE(scope, low < high, BK_ERROR_ARGUMENT, "low %" PRId64 " must be below high %" PRId64 ".", low, high))
        call->out[0] = draw(scope, "key, i, low, span: low + f64(floor(uniform(key, i) * span))", &spec, BK_I64,
                            integer(scope, low), number(scope, (double)((uint64_t)high - (uint64_t)low)));
}

static void run_randperm(Scope *scope, Call *call) {
    const int64_t count = attr_int(call->attrs, "n");
    const Spec spec = factory_spec_shaped(scope, call, BK_I64, 1, &count);
    // Whole numbers fill a radix sort's buckets evenly.
    Tensor *keys = draw(scope, "key, i, span, none: uniform(key, i) * span", &(Spec){BK_I64, 1, {count}, spec.device},
                        BK_F64, number(scope, 0x1p53), NULL);
    call->out[0] = cast(scope, call_named(scope, "argsort", TENSORS(keys), NO_ATTRS), spec.dtype);
}

static void run_uniform(Scope *scope, Call *call) {
    const Spec spec = spec_of(call->in[0]);
    const double a = attr_float(call->attrs, "a"), b = attr_float(call->attrs, "b");
    if (REQUIRE(scope, a <= b, BK_ERROR_ARGUMENT, "the lower end %g is above the upper end %g.", a, b))
        call->out[0] = draw_uniform(scope, &spec, a, b - a);
}

static void run_normal(Scope *scope, Call *call) {
    const Spec spec = spec_of(call->in[0]);
    call->out[0] = draw_normal(scope, &spec, attr_float(call->attrs, "mean"), attr_float(call->attrs, "std"));
}

static bool require_probability(Scope *scope, double p) {
    return REQUIRE(scope, p >= 0 && p <= 1, BK_ERROR_ARGUMENT, "p is %g, but must be between 0 and 1.", p);
}

static void run_bernoulli(Scope *scope, Call *call) {
    const Spec spec = spec_of(call->in[0]);
    Tensor *p = attr_given(call->attrs, "p") ? float_input(scope, call, "p") : detach(scope, call->in[0]);
    if (attr_given(call->attrs, "p") ? require_probability(scope, attr_float(call->attrs, "p"))
                                     : require_values(scope, p, FAULT_IF("!(x >= 0 && x <= 1)"),
                                                      "the input must hold probabilities, between 0 and 1."))
        call->out[0] = draw(scope, "key, i, p, unused: uniform(key, i) < p", &spec,
                            spec.dtype == BK_F64 ? BK_F64 : BK_F32, p, NULL);
}

Tensor *drop_with_key(Scope *scope, Tensor *x, Tensor *key, double p, int mask_rank) {
    int64_t shape[MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        shape[axis] = axis < mask_rank ? x->shape[axis] : 1;
    return formula_with(scope, "x, key, i, p, scale: x * (f32(uniform(key, i) < p) ? 0 : scale)",
                        TENSORS(x, key, positions(scope, x->device, x->rank, shape), number(scope, p),
                                number(scope, p < 1 ? 1 / (1 - p) : 0)),
                        OPTIONS(.compute = x->dtype));
}

static Tensor *drop(Scope *scope, const Call *call, int mask_rank) {
    const double p = attr_float(call->attrs, "p");
    if (!require_probability(scope, p) || p == 0 || !attr_int(call->attrs, "training"))
        return call->in[0];
    return drop_with_key(scope, call->in[0], random_key(scope), p, mask_rank);
}

static void run_dropout(Scope *scope, Call *call) { call->out[0] = drop(scope, call, MAX_RANK); }

static void run_channel_dropout(Scope *scope, Call *call) {
    const Tensor *x = call->in[0];
    const bool unbatched = attr_given(call->attrs, "dims") && attr_int(call->attrs, "dims") == x->rank - 1;
    if (REQUIRE(scope, x->rank >= 2, BK_ERROR_SHAPE, "input %s must be (N, C, ...).", SHAPE_TEXT(x)))
        call->out[0] = drop(scope, call, unbatched ? 1 : 2);
}

#define DROPOUT_ATTRS                                                                                                  \
    {"p", ATTR_FLOAT, .fallback = 0.5}, { "training", ATTR_FLAG, .fallback = 1 }

static const Op random_ops[] = {
    FACTORIES("rand", "Uniform values in [0, 1)", run_rand, NULL, PLACE_ATTRS),
    FACTORIES("randn", "Standard normal values", run_randn, NULL, PLACE_ATTRS),
    FACTORIES("randint", "Integers in [low, high)", run_randint, NULL, {"low", ATTR_INT},
              {"high", ATTR_INT, ATTR_REQUIRED}, PLACE_ATTRS),
    {.name = "randperm",
     .summary = "0 to n - 1 in a random order.",
     .inputs = "",
     .attrs = SCHEMA({"n", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, PLACE_ATTRS),
     .run = run_randperm},
    {.name = "uniform",
     .summary = "Uniform values between a and b, shaped like x.",
     .inputs = "x",
     .attrs = SCHEMA({"a", ATTR_FLOAT}, {"b", ATTR_FLOAT, .fallback = 1}),
     .types = FLOAT_TYPES,
     .run = run_uniform},
    {.name = "normal",
     .summary = "Normal values, shaped like x.",
     .inputs = "x",
     .attrs = SCHEMA({"mean", ATTR_FLOAT}, {"std", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 1}),
     .types = FLOAT_TYPES,
     .run = run_normal},
    {.name = "bernoulli",
     .summary = "1 with probability p, or without p with the probabilities in x, and else 0.",
     .inputs = "x",
     .attrs = SCHEMA({"p", ATTR_FLOAT, ATTR_OPTIONAL}),
     .run = run_bernoulli},
    {.name = "dropout",
     .summary = "In training, zeros each element with probability p and scales up the rest.",
     .inputs = "x",
     .attrs = SCHEMA(DROPOUT_ATTRS),
     .types = FLOAT_TYPES,
     .run = run_dropout},
    {.name = "channel_dropout",
     .summary = "Dropout of whole channels.",
     .inputs = "x",
     .attrs = SCHEMA(DROPOUT_ATTRS, DIMS_ATTR),
     .types = FLOAT_TYPES,
     .run = run_channel_dropout},
};
REGISTER_OP_TABLE(random_ops)
