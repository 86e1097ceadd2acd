// Discrete Fourier transforms. Backends have only the complex one, over the last axes, and the rest is composed here.
#include "core/ops/fft.h"

#include "core/launch/job_call.h"
#include "core/launch/placement.h"
#include "core/ops/factory.h"
#include "core/tensor/complex.h"

enum { MOST_AXES_AT_ONCE = 3 };

// The input is (batch, lengths..., 2).
static void run_dft(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const Spec spec = spec_of(x);
    call->out[0] = tensor_new(scope, &spec, ROW_MAJOR);
    if (scope->error || !element_count(x))
        return;
    JobCall job = {{JOB_FFT}};
    job_add_row_major(&job, x->dtype, x->rank, x->shape, place_dense(scope, x, ROW_MAJOR));
    if (job.job.views[0].alignment < 2 * dtype_size(x->dtype)) {
        job.job.view_count = 0;
        job_add_row_major(&job, x->dtype, x->rank, x->shape, place_copy(scope, x, (Layout){0}));
    }
    job_add_row_major(&job, x->dtype, x->rank, x->shape, place_for_writing(scope, call->out[0], false));
    job.job.inverse = (int32_t)attr_int(call->attrs, "inverse");
    job_submit(scope, x->device, &job);
}

// The transpose of an unscaled transform is the one in the other direction.
static void grad_dft(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    grads[0] = call_op(scope, call->op, TENSORS(dy[0]), ATTRS(int_attr("inverse", !attr_int(call->attrs, "inverse"))));
}

static const Op op_dft = {.name = "dft",
                          .inputs = "x",
                          .attrs = SCHEMA({"inverse", ATTR_FLAG}),
                          .internal = true,
                          .run = run_dft,
                          .grad = grad_dft};

// Over the axes in the bit mask, which are few enough for one job.
static Tensor *transform_axes(Scope *scope, Tensor *pairs, uint32_t axes, bool inverse) {
    const int rank = pairs->rank, count = __builtin_popcount(axes);
    int64_t order[MAX_RANK], back[MAX_RANK], shape[MOST_AXES_AT_ONCE + 2];
    for (int axis = 0, kept = 0, moved = rank - 1 - count; axis < rank; axis++) {
        back[axis] = axis == rank - 1 ? axis : axes & AXIS(axis) ? moved++ : kept++;
        order[back[axis]] = axis;
    }
    Tensor *lines = permute(scope, pairs, order);
    if (scope->error)
        return lines;
    shape[0] = shape_product(lines->shape, rank - 1 - count);
    memcpy(shape + 1, lines->shape + rank - 1 - count, (size_t)(count + 1) * sizeof *shape);
    Tensor *y =
        call_op(scope, &op_dft, TENSORS(reshape(scope, lines, count + 2, shape)), ATTRS(int_attr("inverse", inverse)));
    return permute(scope, reshape(scope, y, rank, lines->shape), back);
}

static Tensor *transform_pairs(Scope *scope, Tensor *pairs, const Fourier *fourier) {
    uint32_t pending = 0;
    for (int i = fourier->count - 1; i >= 0 && !scope->error; i--) {
        pending |= fourier->lengths[i] > 1 ? AXIS(fourier->axes[i]) : 0;
        if (pending && (i == 0 || __builtin_popcount(pending) == MOST_AXES_AT_ONCE)) {
            pairs = transform_axes(scope, pairs, pending, fourier->inverse);
            pending = 0;
        }
    }
    return pairs;
}

// Cuts each axis to its length, or pads it with zeros.
static Tensor *fit_to_lengths(Scope *scope, Tensor *x, const Fourier *fourier) {
    int64_t none[MAX_RANK] = {0}, missing[MAX_RANK] = {0};
    bool pads = false;
    for (int i = 0; i < fourier->count; i++) {
        const int axis = fourier->axes[i];
        const int64_t length = fourier->lengths[i];
        x = slice(scope, x, axis, 0, fourier->inverse && is_halved(fourier, i) ? length / 2 + 1 : length, 1);
        missing[axis] = length - x->shape[axis];
        pads |= missing[axis] > 0;
    }
    return pads && !scope->error ? pad_axes(scope, x, none, missing, PAD_CONSTANT, 0) : x;
}

// 1 at the frequencies along that axis which are their own negatives, and 0 at the others.
static Tensor *is_own_mirror(Scope *scope, const Tensor *x, const Fourier *fourier, int position) {
    const int axis = fourier->axes[position];
    if (scope->error)
        return failed_tensor();
    Tensor *frequencies = positions_along(scope, x->device, x->rank, axis, x->shape[axis]);
    return formula_with(scope, "k, length: k == 0 || 2 * k == length",
                        TENSORS(frequencies, integer(scope, fourier->lengths[position])),
                        OPTIONS(.compute = BK_I64, .dtypes = {x->dtype}));
}

// Where the spectrum of a real signal is its own conjugate, it is made exactly real. Otherwise the sign of a rounding
// error would choose between the angles pi and -pi.
static Tensor *finish_spectrum_of_reals(Scope *scope, Tensor *pairs, const Fourier *fourier, Tensor *scale) {
    Tensor *vanishes = positions_along(scope, pairs->device, pairs->rank, pairs->rank - 1, 2);
    for (int i = 0; i < fourier->count; i++)
        vanishes = FORMULA(scope, "a, b: a * b", vanishes, is_own_mirror(scope, pairs, fourier, i));
    return FORMULA(scope, "y, scale, vanishes: vanishes ? 0 : y * scale", pairs, scale, vanishes);
}

// Gives the product of the lengths.
static double settle_lengths(Scope *scope, const Tensor *x, Fourier *fourier) {
    double points = 1;
    for (int i = 0; i < fourier->count; i++) {
        const int64_t extent = x->shape[fourier->axes[i]];
        int64_t *length = &fourier->lengths[i];
        if (*length == WHOLE_AXIS)
            *length = fourier->inverse && is_halved(fourier, i) ? 2 * (extent - 1) : extent;
        REQUIRE(scope, *length >= 1 && *length < INT64_C(1) << 48, BK_ERROR_SHAPE,
                "cannot transform %" PRId64 " points along axis %d.", *length, fourier->axes[i]);
        points *= (double)*length;
    }
    return points;
}

Tensor *fourier_transform(Scope *scope, Tensor *x, bool is_paired, const Fourier *given) {
    Fourier fourier = *given;
    Tensor *scale = number(scope, pow(settle_lengths(scope, x, &fourier), scale_exponent(&fourier)));
    const int last = fourier.count - 1;
    if (!REQUIRE(scope, last >= 0 || !fourier.one_sided, BK_ERROR_ARGUMENT, "it needs an axis to transform.") ||
        !REQUIRE(scope, is_paired || x->rank < MAX_RANK, BK_ERROR_SHAPE, "a complex tensor has at most %d axes.",
                 MAX_RANK - 1))
        return failed_tensor();
    x = fit_to_lengths(scope, cast(scope, x, part_type(complex_type(x->dtype))), &fourier);
    if (!is_paired) {
        const Spec spec = spec_of(x);
        x = call_named(scope, "stack", TENSORS(x, broadcast_zeros(scope, &spec)), ATTRS(int_attr("dim", -1)));
    }
    if (fourier.one_sided && fourier.inverse) {
        // The missing frequencies are conjugates, which would add as much again to the real parts.
        x = FORMULA(scope, "x, alone, scale: x * ((2 - alone) * scale)", x, is_own_mirror(scope, x, &fourier, last),
                    scale);
        x = transform_pairs(scope, x, &fourier);
        return clone_tensor(scope, drop_axes(scope, slice(scope, x, x->rank - 1, 0, 1, 1), AXIS(x->rank - 1)));
    }
    Tensor *y = transform_pairs(scope, x, &fourier);
    if (fourier.one_sided)
        y = slice(scope, y, fourier.axes[last], 0, fourier.lengths[last] / 2 + 1, 1);
    if (!is_paired && !scope->error)
        return finish_spectrum_of_reals(scope, y, &fourier, scale);
    return y == x || scale_exponent(&fourier) != 0 ? FORMULA(scope, "y, scale: y * scale", y, scale)
                                                   : contiguous(scope, y);
}

Fourier fourier_of(Scope *scope, const Op *op, Attrs attrs, int rank) {
    const Attr *sizes = attr_find(attrs, "s"), *dims = attr_find(attrs, "dim");
    const bool has_sizes = attr_given(attrs, "s"), has_dims = attr_given(attrs, "dim");
    Fourier fourier = *(const Fourier *)op->data;
    fourier.norm = (FourierNorm)attr_int(attrs, "norm");
    const int count = has_dims ? dims->count : has_sizes ? sizes->count : rank;
    if (!REQUIRE(scope, count <= rank, BK_ERROR_INDEX, "cannot transform %d axes of a tensor that has %d.", count,
                 rank) ||
        !REQUIRE(scope, !has_sizes || sizes->count == count, BK_ERROR_ARGUMENT, "s has %d values, but dim has %d.",
                 sizes->count, count))
        return fourier;
    attr_axes(scope, attrs, "dim", rank);
    for (int i = 0; i < count; i++) {
        fourier.axes[i] = has_dims ? normal_axis(scope, dims->ints[i], rank) : rank - count + i;
        fourier.lengths[i] = has_sizes ? sizes->ints[i] : WHOLE_AXIS;
    }
    fourier.count = count;
    return fourier;
}

static void run_transform(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const Fourier fourier = fourier_of(scope, call->op, call->attrs, shown_rank(x));
    if (REQUIRE(scope, !x->is_complex || fourier.inverse || !fourier.one_sided, BK_ERROR_TYPE,
                "takes a real tensor. Use fftn for a complex one."))
        call->out[0] = mark_complex(scope, fourier_transform(scope, x, x->is_complex, &fourier),
                                    !(fourier.inverse && fourier.one_sided));
}

static void run_shift(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const uint32_t axes = attr_axes(scope, call->attrs, "dim", x->rank);
    Attr shifts = ints_attr("shifts", NULL, 0), dims = ints_attr("dims", NULL, 0);
    for (int axis = 0; axis < x->rank; axis++)
        if (axes & AXIS(axis)) {
            shifts.ints[shifts.count++] = (x->shape[axis] + shift_rounding(call->op)) / 2;
            dims.ints[dims.count++] = axis;
        }
    call->out[0] = axes ? call_named(scope, "roll", TENSORS(x), ATTRS(shifts, dims)) : clone_tensor(scope, x);
}

static void run_frequencies(Scope *scope, Call *call) {
    const bool one_sided = call->op->name[0] == 'r';
    const int64_t length = attr_int(call->attrs, "n"), count = one_sided ? length / 2 + 1 : length;
    const Spec spec = factory_spec_shaped(scope, call, BK_F32, 1, &count);
    if (REQUIRE(scope, dtype_is_float(spec.dtype), BK_ERROR_TYPE, "frequencies cannot be %s.", dtype_name(spec.dtype)))
        call->out[0] = formula_with(
            scope, one_sided ? "k, n, d: k / (n * d)" : "k, n, d: (2 * k < n ? k : k - n) / (n * d)",
            TENSORS(positions(scope, spec.device, 1, &count), integer(scope, length), float_input(scope, call, "d")),
            OPTIONS(.compute = BK_F64, .dtypes = {spec.dtype}));
}

static const AttrSchema transform_schema[] = {{"s", ATTR_INTS, ATTR_OPTIONAL},
                                              {"dim", ATTR_INTS, ATTR_OPTIONAL},
                                              {"norm", ATTR_CHOICE, .choices = "backward|forward|ortho"},
                                              {0}};
static const AttrSchema shift_schema[] = {{"dim", ATTR_INTS, ATTR_OPTIONAL}, {0}};
static const AttrSchema frequency_schema[] = {
    {"n", ATTR_INT, ATTR_REQUIRED | ATTR_NOT_NEGATIVE}, {"d", ATTR_FLOAT, .fallback = 1}, PLACE_ATTRS, {0}};

#define TRANSFORM(op, text, ...)                                                                                       \
    {                                                                                                                  \
        .name = (op), .summary = (text), .inputs = "x", .attrs = transform_schema, .takes_complex = true,              \
        .run = run_transform, .data = &(const Fourier) {                                                               \
            __VA_ARGS__                                                                                                \
        }                                                                                                              \
    }

static const Op fft_ops[] = {
    TRANSFORM("fftn", "The discrete Fourier transform over axes, which are first cut or padded to the sizes s.",
              .inverse = false),
    TRANSFORM("ifftn", "The inverse of fftn.", .inverse = true),
    TRANSFORM("rfftn", "fftn of a real tensor, without the negative frequencies of the last of the axes.",
              .one_sided = true),
    TRANSFORM("irfftn", "The inverse of rfftn, with a real result of the sizes s.", .inverse = true, .one_sided = true),
    {"fftshift", "Rolls axes so that the frequency 0 is in their middle.", "x", .attrs = shift_schema,
     .run = run_shift},
    {"ifftshift", "The inverse of fftshift.", "x", .attrs = shift_schema, .run = run_shift},
    {"fftfreq", "The frequencies of fftn for n samples that are d apart.", "", .attrs = frequency_schema,
     .run = run_frequencies},
    {"rfftfreq", "The frequencies of rfftn for n samples that are d apart.", "", .attrs = frequency_schema,
     .run = run_frequencies},
};
REGISTER_OP_TABLE(fft_ops)
REGISTER_OPS(&op_dft)
