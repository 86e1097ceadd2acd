// Collectives as ops. Their gradients are those of the sum of all ranks' losses.
#include "core/distributed/communicator.h"
#include "core/ops/common.h"

static const Communicator *world(Scope *scope) { return communicator_open(scope, NO_ATTRS); }

static Tensor *collect(Scope *scope, Collective collective, Tensor *x) {
    const Communicator *communicator = world(scope);
    Spec spec = spec_of(x);
    if (communicator && collective.kind == COLLECTIVE_ALL_GATHER &&
        REQUIRE(scope, x->rank < MAX_RANK, BK_ERROR_SHAPE, "input %s leaves no room for another axis.",
                SHAPE_TEXT(x))) {
        memcpy(spec.shape + 1, x->shape, (size_t)spec.rank++ * sizeof *spec.shape);
        spec.shape[0] = communicator->member.size;
    }
    Tensor *y = tensor_new(scope, &spec, ROW_MAJOR);
    if (!scope->error)
        launch_collective(scope, communicator, collective, x, y);
    return y;
}

static Tensor *reduce_over_ranks(Scope *scope, Tensor *x, Combine combine) {
    return call_named(scope, "all_reduce", TENSORS(x), ATTRS(int_attr("op", combine)));
}

static void run_all_reduce(Scope *scope, Call *call) {
    const Combine combine = (Combine)attr_int(call->attrs, "op");
    const DType dtype = call->in[0]->dtype;
    if (!REQUIRE(scope, combine != COMBINE_MEAN || dtype_is_float(dtype), BK_ERROR_TYPE,
                 "a mean needs a floating type, not %s.", dtype_name(dtype)))
        return;
    const DType sent = dtype_is_integer(dtype) && dtype_size(dtype) == 2 ? BK_I32 : dtype; // see Collective.dtype
    Tensor *x = cast(scope, call->in[0], sent);
    if (x)
        call->out[0] = cast(scope, collect(scope, (Collective){COLLECTIVE_ALL_REDUCE, .combine = combine}, x), dtype);
}

static void grad_all_reduce(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Combine combine = (Combine)attr_int(call->attrs, "op");
    if (REQUIRE(scope, combine == COMBINE_SUM || combine == COMBINE_MEAN, BK_ERROR_AUTOGRAD,
                "only sums and means over the ranks have a gradient."))
        grads[0] = reduce_over_ranks(scope, dy[0], combine);
}

static void run_broadcast(Scope *scope, Call *call) {
    const Communicator *communicator = world(scope);
    const int64_t root = attr_int(call->attrs, "root");
    if (REQUIRE(scope, root < communicator->member.size, BK_ERROR_INDEX,
                "there is no rank %" PRId64 " in a world of %d.", root, communicator->member.size))
        call->out[0] = collect(scope, (Collective){COLLECTIVE_BROADCAST, .root = (int32_t)root}, call->in[0]);
}

static void grad_broadcast(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Communicator *communicator = world(scope);
    if (communicator)
        grads[0] =
            FORMULA(scope, "total, is_root: is_root != 0 ? total : 0", reduce_over_ranks(scope, dy[0], COMBINE_SUM),
                    integer(scope, communicator->member.rank == attr_int(call->attrs, "root")));
}

static void run_all_gather(Scope *scope, Call *call) {
    call->out[0] = collect(scope, (Collective){COLLECTIVE_ALL_GATHER}, call->in[0]);
}

static Tensor *pick(Scope *scope, Tensor *x, int axis, int64_t index) {
    return drop_axes(scope, slice(scope, x, axis, index, index + 1, 1), AXIS(axis));
}

static void grad_all_gather(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    (void)call;
    const Communicator *communicator = world(scope);
    if (communicator)
        grads[0] = pick(scope, reduce_over_ranks(scope, dy[0], COMBINE_SUM), 0, communicator->member.rank);
}

static void run_barrier(Scope *scope, Call *call) {
    Spec spec = {BK_I32, .device = attr_device(call->attrs, "device")};
    if (spec.device || scope_check(scope, device_open("cpu", &spec.device)))
        call->out[0] = collect(scope, (Collective){COLLECTIVE_ALL_REDUCE}, tensor_full(scope, &spec, ROW_MAJOR, 1));
}

enum { X, RUNNING_MEAN, RUNNING_VAR, WEIGHT, BIAS, BATCHES };

// The mean and the variance of each channel over all ranks' batches, and how many values went into them.
static void joint_statistics(Scope *scope, Tensor *x, Tensor *statistics[3]) {
    const uint32_t axes = all_axes(x->rank) & ~AXIS(1);
    const DType lane = dtype_lane(x->dtype);
    Tensor *own[2];
    formula_outputs(scope, "x: mean(x); variance(x)", TENSORS(x), OPTIONS(.dtypes = {lane, lane}, .axes = axes), own);
    Tensor *rows = formula_with(scope, "m, v, n, row: n == 0 ? 0 : row == 0 ? m : row == 1 ? v : n",
                                TENSORS(drop_axes(scope, own[0], axes), drop_axes(scope, own[1], axes),
                                        integer(scope, count_over(x->shape, x->rank, axes)),
                                        positions_along(scope, x->device, 2, 0, 3)),
                                OPTIONS(.compute = lane));
    Tensor *all = call_named(scope, "all_gather", TENSORS(rows), NO_ATTRS);
    Tensor *means = pick(scope, all, 1, 0), *variances = pick(scope, all, 1, 1);
    Tensor *counts = detach(scope, pick(scope, all, 1, 2));
    const FormulaOptions over_ranks = {.axes = AXIS(0)};
    Tensor *total = formula_with(scope, "n: sum(n)", TENSORS(counts), &over_ranks);
    Tensor *shares = FORMULA(scope, "n, total: n / maximum(total, 1)", counts, total);
    Tensor *mean = formula_with(scope, "share, m: sum(share * m)", TENSORS(shares, means), &over_ranks);
    Tensor *variance = formula_with(scope, "share, m, v, centre: sum(share * (v + (m - centre) * (m - centre)))",
                                    TENSORS(shares, means, variances, mean), &over_ranks);
    statistics[0] = drop_axes(scope, mean, AXIS(0));
    statistics[1] = drop_axes(scope, variance, AXIS(0));
    statistics[2] = drop_axes(scope, total, AXIS(0));
}

static void track_statistics(Scope *scope, const Call *call, Tensor *const statistics[3]) {
    Tensor *const *in = call->in;
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    if (in[BATCHES])
        formula_with(scope, "count: count + 1", TENSORS(in[BATCHES]), OPTIONS(.into = {in[BATCHES]}));
    if (in[RUNNING_MEAN]) {
        Tensor *rate = attr_int(call->attrs, "cumulative")
                           ? formula_with(scope, "count: 1 / count", TENSORS(in[BATCHES]), OPTIONS(.compute = BK_F64))
                           : float_input(scope, call, "momentum");
        formula_with(scope,
                     "old_m, old_v, m, v, n, rate: n > 1 ? old_m * (1 - rate) + m * rate : old_m;"
                     "n > 1 ? old_v * (1 - rate) + v * n / (n - 1) * rate : old_v",
                     TENSORS(in[RUNNING_MEAN], in[RUNNING_VAR], statistics[0], statistics[1], statistics[2], rate),
                     OPTIONS(.into = {in[RUNNING_MEAN], in[RUNNING_VAR]}));
    }
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}

// By plain batch norm on "meta", with room for the other ranks' samples.
static bool check_batch_norm(Scope *scope, const Call *call) {
    Tensor *shapes[BATCHES + 1] = {0};
    for (int i = X; i <= BATCHES; i++) {
        if (!call->in[i])
            continue;
        Spec spec = spec_of(call->in[i]);
        spec.device = &meta_device;
        spec.shape[0] += i == X && spec.shape[0] == 1;
        shapes[i] = tensor_new(scope, &spec, ROW_MAJOR);
    }
    call_named(scope, "batch_norm", (Tensors){shapes, COUNT_OF(shapes)}, call->attrs);
    return !scope->error;
}

static void run_sync_batch_norm(Scope *scope, Call *call) {
    const Communicator *communicator = attr_int(call->attrs, "training") ? world(scope) : NULL;
    if (!communicator || communicator->member.size == 1) {
        call->out[0] = call_named(scope, "batch_norm", inputs_of(call), call->attrs);
        return;
    }
    if (!check_batch_norm(scope, call))
        return;
    Tensor *x = call->in[X], *statistics[3];
    joint_statistics(scope, x, statistics);
    Tensor *scale = FORMULA(scope, "v, weight, eps: weight * rsqrt(v + eps)", statistics[1],
                            or_number(scope, call->in[WEIGHT], 1), float_input(scope, call, "eps"));
    call->out[0] =
        formula_with(scope, "x, m, scale, bias: (x - m) * scale + bias",
                     TENSORS(x, along_axis(scope, statistics[0], 1, x->rank), along_axis(scope, scale, 1, x->rank),
                             or_number(scope, along_axis(scope, call->in[BIAS], 1, x->rank), 0)),
                     OPTIONS(.dtypes = {x->dtype}));
    track_statistics(scope, call, statistics);
}

static const Op collective_ops[] = {
    {.name = "all_reduce",
     .summary = "Combines the tensors of all ranks, element by element.",
     .inputs = "x",
     .attrs = SCHEMA({"op", ATTR_CHOICE, .choices = COMBINE_NAMES}),
     .run = run_all_reduce,
     .grad = grad_all_reduce},
    {.name = "broadcast",
     .summary = "Gives every rank the tensor of the rank `root`.",
     .inputs = "x",
     .attrs = SCHEMA({"root", ATTR_INT, ATTR_NOT_NEGATIVE}),
     .run = run_broadcast,
     .grad = grad_broadcast},
    {.name = "all_gather",
     .summary = "Stacks the tensors of all ranks along a new first axis.",
     .inputs = "x",
     .run = run_all_gather,
     .grad = grad_all_gather},
    {.name = "barrier",
     .summary = "Waits until every rank has called it, and gives their number.",
     .inputs = "",
     .attrs = SCHEMA({"device", ATTR_DEVICE}),
     .run = run_barrier},
    {.name = "sync_batch_norm",
     .summary = "Batch norm that trains on the statistics of all ranks' batches together.",
     .inputs = "x, running_mean?, running_var?, weight?, bias?, num_batches_tracked?",
     .attrs = SCHEMA({"training", ATTR_FLAG}, {"momentum", ATTR_FLOAT, .fallback = 0.1},
                     {"eps", ATTR_FLOAT, ATTR_NOT_NEGATIVE, 1e-5}, {"cumulative", ATTR_FLAG}),
     .types = FLOAT_TYPES,
     .run = run_sync_batch_norm},
};
REGISTER_OP_TABLE(collective_ops)
