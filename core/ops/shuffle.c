// Shuffles of pixels and channels. Each is one copy between two views, which keeps the input's order in memory.
#include "core/ops/common.h"

static const Op op_pixel_shuffle, op_pixel_unshuffle, op_channel_shuffle;

// Copies between `packed` (..., C * factor^dims, spatial...) and `spread` (..., C, spatial * factor...).
static void copy_blocks(Scope *scope, Tensor *packed, Tensor *spread, int dims, int64_t factor, bool spreading) {
    if (scope->error || element_count(packed) == 0)
        return;
    const int channel = packed->rank - dims - 1, rank = 2 + 2 * dims;
    int64_t packed_shape[MAX_RANK] = {shape_product(spread->shape, channel), spread->shape[channel]};
    int64_t spread_shape[MAX_RANK] = {packed_shape[0], packed_shape[1]}, axes[MAX_RANK] = {0, 1};
    for (int axis = 0; axis < dims; axis++) {
        packed_shape[2 + axis] = spread_shape[3 + 2 * axis] = factor;
        packed_shape[2 + dims + axis] = spread_shape[2 + 2 * axis] = packed->shape[channel + 1 + axis];
        axes[2 + 2 * axis] = 2 + dims + axis;
        axes[3 + 2 * axis] = 2 + axis;
    }
    packed = permute(scope, reshape(scope, packed, rank, packed_shape), axes);
    spread = reshape(scope, spread, rank, spread_shape);
    store_into(scope, spreading ? spread : packed, spreading ? packed : spread);
}

static int64_t factor_of(const Call *call) { return attr_int(call->attrs, call->op->attrs[0].name); }

static void run_pixels(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int64_t factor = factor_of(call), dims = attr_int(call->attrs, "dims");
    const bool spreading = call->op == &op_pixel_shuffle;
    if (!REQUIRE(scope, dims <= 3 && factor < 1 << 20, BK_ERROR_ARGUMENT,
                 "dims must be at most 3, and the factor below 2^20.") ||
        !REQUIRE(scope, x->rank > dims, BK_ERROR_SHAPE, "input %s needs channels and %d spatial axes.", SHAPE_TEXT(x),
                 (int)dims))
        return;
    Spec result = spec_of(x);
    const int channel = x->rank - (int)dims - 1;
    for (int axis = channel + 1; axis < x->rank; axis++) {
        int64_t *shrinks = &result.shape[spreading ? channel : axis],
                *grows = &result.shape[spreading ? axis : channel];
        if (!REQUIRE(scope, *shrinks % factor == 0 && !__builtin_mul_overflow(*grows, factor, grows), BK_ERROR_SHAPE,
                     spreading ? "the channels of input %s are not a multiple of %" PRId64 " to the power %d."
                               : "the spatial axes of input %s are not multiples of %" PRId64 " (dims=%d).",
                     SHAPE_TEXT(x), factor, (int)dims))
            return;
        *shrinks /= factor;
    }
    Tensor *y = tensor_new(scope, &result, channel == 1 ? order_of(x) : ROW_MAJOR);
    copy_blocks(scope, spreading ? x : y, spreading ? y : x, (int)dims, factor, spreading);
    call->out[0] = y;
}

static void grad_pixels(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Op *inverse = call->op == &op_pixel_shuffle ? &op_pixel_unshuffle : &op_pixel_shuffle;
    grads[0] = call_op(
        scope, inverse, TENSORS(dy[0]),
        ATTRS(int_attr(inverse->attrs[0].name, factor_of(call)), int_attr("dims", attr_int(call->attrs, "dims"))));
}

static void run_channel_shuffle(Scope *scope, Call *call) {
    Tensor *x = call->in[0];
    const int64_t groups = factor_of(call);
    if (!REQUIRE(scope, x->rank > 2 && x->shape[1] > 0 && x->shape[1] % groups == 0, BK_ERROR_SHAPE,
                 "input %s must be (N, C, spatial...), with C a multiple of groups=%" PRId64 ".", SHAPE_TEXT(x),
                 groups))
        return;
    const int64_t members = x->shape[1] / groups, pixels = shape_product(x->shape + 2, x->rank - 2);
    call->out[0] = tensor_new_like(scope, x, x->dtype);
    store_into(scope, RESHAPE(scope, call->out[0], x->shape[0], members, groups, pixels),
               transpose(scope, RESHAPE(scope, x, x->shape[0], groups, members, pixels), 1, 2));
}

static void grad_channel_shuffle(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    grads[0] = call_op(scope, &op_channel_shuffle, TENSORS(dy[0]),
                       ATTRS(int_attr("groups", dy[0]->shape[1] / factor_of(call))));
}

#define FACTOR(name)                                                                                                   \
    { name, ATTR_INT, ATTR_REQUIRED | ATTR_POSITIVE }

static const Op op_pixel_shuffle = {.name = "pixel_shuffle",
                                    .summary = "Spreads channels out into blocks of pixels.",
                                    .inputs = "x",
                                    .attrs = SCHEMA(FACTOR("upscale_factor"), {"dims", ATTR_INT, ATTR_POSITIVE, 2}),
                                    .run = run_pixels,
                                    .grad = grad_pixels};
static const Op op_pixel_unshuffle = {.name = "pixel_unshuffle",
                                      .summary = "Packs blocks of pixels into channels.",
                                      .inputs = "x",
                                      .attrs = SCHEMA(FACTOR("downscale_factor"), {"dims", ATTR_INT, ATTR_POSITIVE, 2}),
                                      .run = run_pixels,
                                      .grad = grad_pixels};
static const Op op_channel_shuffle = {.name = "channel_shuffle",
                                      .summary = "Interleaves groups of channels.",
                                      .inputs = "x",
                                      .attrs = SCHEMA(FACTOR("groups")),
                                      .run = run_channel_shuffle,
                                      .grad = grad_channel_shuffle};

REGISTER_OPS(&op_pixel_shuffle, &op_pixel_unshuffle, &op_channel_shuffle)
