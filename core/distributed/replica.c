#include "core/distributed/replica.h"

#include <math.h>

#include "core/autograd/autograd.h"
#include "core/autograd/views.h"
#include "core/distributed/buckets.h"
#include "core/plan/version.h"

// The parameters hold it and it holds them, until the replica lets go.
typedef struct {
    GradHook hook;
    const Communicator *communicator;
    Buckets gradients, buffers;
    const Channel *host; // for waiting without a context
    bool finds_unused;
    atomic_bool sync;
    Version *version; // of `sync`, and of whether it still averages

    // The backward pass in progress.
    bool *ready; // for each member of `gradients`
    int sent;    // buckets, which go in order so that the ranks' messages match
} Averager;

struct bk_replica {
    Object object;
    Averager *averager; // null in a world without a launcher
};

static void restart(Averager *averager) {
    if (averager->sent) // a pass failed, and its buckets may still be on their way
        release(averager->host->finish(NULL));
    averager->sent = 0;
    if (averager->ready)
        memset(averager->ready, 0, (size_t)averager->gradients.members.count * sizeof *averager->ready);
}

static void destroy_averager(void *object) {
    Averager *averager = object;
    restart(averager);
    buckets_free(&averager->gradients);
    buckets_free(&averager->buffers);
    release(averager->version);
    free(averager->ready);
    free(averager);
}

static const ObjectKind averager_kind = {"gradient averager", destroy_averager};

static void destroy_replica(void *object) {
    Averager *averager = ((Replica *)object)->averager;
    if (averager) {
        const DictTable *parameters = &averager->gradients.source->tensors;
        for (int i = 0; i < parameters->count; i++)
            if (parameters->items[i].tensor->hook == &averager->hook)
                tensor_set_hook(parameters->items[i].tensor, NULL);
        version_advance(averager->version);
    }
    release(averager);
    free(object);
}

const ObjectKind replica_kind = {"replica", destroy_replica};

// Null for a parameter that has none, or has been frozen.
static Tensor **gradients_of(Scope *scope, const Averager *averager, int first, int count) {
    Tensor **grads = scope_allocate(scope, (size_t)count + 1, sizeof(Tensor *));
    for (int i = 0; grads && i < count; i++) {
        Tensor *parameter = averager->gradients.members.items[first + i].tensor;
        grads[i] = needs_grad(parameter) ? tensor_grad(scope, parameter) : NULL;
    }
    return grads;
}

static void send_next(Scope *scope, Averager *averager) {
    const Bucket *bucket = &averager->gradients.buckets.items[averager->sent++];
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    Tensor **grads = gradients_of(scope, averager, bucket->first, bucket->count);
    for (int i = 0; grads && i < bucket->count; i++)
        if (!grads[i])
            assign(scope, averager->gradients.members.items[bucket->first + i].slot, number(scope, 0));
    bucket_fill(scope, &averager->gradients, bucket, grads);
    start_collective(scope, averager->communicator, (Collective){COLLECTIVE_ALL_REDUCE, .combine = COMBINE_MEAN},
                     bucket->flat);
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
}

static bool can_send_next(const Averager *averager) {
    if (averager->sent == averager->gradients.buckets.count)
        return false;
    const Bucket *bucket = &averager->gradients.buckets.items[averager->sent];
    for (int i = bucket->first + bucket->count - 1; i >= bucket->first; i--)
        if (!averager->ready[i] && needs_grad(averager->gradients.members.items[i].tensor))
            return false;
    return true;
}

static void note_gradient(Scope *scope, GradHook *hook, Tensor *leaf) {
    Averager *averager = (Averager *)hook;
    capture_depends_on(scope, averager->version);
    if (!averager->sync || !element_count(leaf))
        return;
    int found = 0;
    while (found < averager->gradients.members.count && averager->gradients.members.items[found].tensor != leaf)
        found++;
    if (!REQUIRE(scope, found < averager->gradients.members.count, BK_ERROR_AUTOGRAD,
                 "a parameter %s was frozen when the model was replicated, so its gradient would not be averaged. "
                 "Replicate the model again",
                 SHAPE_TEXT(leaf)))
        return;
    if (averager->ready[found])
        restart(averager);
    averager->ready[found] = true;
    while (!scope->error && can_send_next(averager))
        send_next(scope, averager);
}

// The first parameter that should have a gradient and has none.
static const Member *find_unused(const Averager *averager, Tensor *const *grads) {
    for (int i = 0; i < averager->gradients.members.count; i++)
        if (!grads[i] && needs_grad(averager->gradients.members.items[i].tensor))
            return &averager->gradients.members.items[i];
    return NULL;
}

// Gives a gradient to each parameter that only other ranks used. One that none used stays without.
static void adopt_others_gradients(Scope *scope, const Averager *averager, Tensor **grads) {
    const int count = averager->gradients.members.count;
    const Member *members = averager->gradients.members.items, *unused = find_unused(averager, grads);
    uint8_t *used = scope_allocate(scope, (size_t)count, sizeof *used);
    if (!REQUIRE(
            scope, !unused || !capture_is_strict(scope->context), BK_ERROR_CAPTURE,
            "\"%s\" got no gradient, and a compiled step cannot ask whether other ranks gave it one. Freeze it, or "
            "run the step eagerly",
            unused->name))
        return;
    for (int i = 0; i < count; i++)
        used[i] = grads[i] != NULL;
    const Spec spec = {BK_U8, 1, {count}, members[0].slot->device};
    Tensor *anywhere = tensor_new(scope, &spec, ROW_MAJOR);
    launch_collective(scope, averager->communicator, (Collective){COLLECTIVE_ALL_REDUCE, .combine = COMBINE_MAX},
                      tensor_from_host(scope, &spec, used), anywhere);
    if (unused)
        tensor_read(scope, anywhere, used);
    for (int i = 0; i < count && !scope->error; i++) {
        if (used[i] && !grads[i] && needs_grad(members[i].tensor)) {
            grads[i] = tensor_new_like(scope, members[i].tensor, members[i].tensor->dtype);
            tensor_set_grad(scope, members[i].tensor, grads[i]);
        }
    }
}

static void copy_from_first_rank(Scope *scope, const Communicator *communicator, const Buckets *buckets) {
    Tensor **values = scope_allocate(scope, (size_t)buckets->members.count + 1, sizeof(Tensor *));
    for (int i = 0; values && i < buckets->members.count; i++)
        values[i] = buckets->members.items[i].tensor;
    for (int i = 0; i < buckets->buckets.count && !scope->error; i++) {
        const Bucket *bucket = &buckets->buckets.items[i];
        bucket_fill(scope, buckets, bucket, values + bucket->first);
        launch_collective(scope, communicator, (Collective){COLLECTIVE_BROADCAST}, bucket->flat, bucket->flat);
        bucket_empty(scope, buckets, bucket, values + bucket->first);
    }
}

static void finish_pass(Scope *scope, GradHook *hook) {
    Averager *averager = (Averager *)hook;
    const Buckets *gradients = &averager->gradients;
    if (!averager->sync || !gradients->members.count)
        return;
    while (!scope->error && averager->sent < gradients->buckets.count)
        send_next(scope, averager);
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    for (int i = 0; i < gradients->buckets.count; i++)
        finish_collectives(scope, averager->communicator, gradients->buckets.items[i].flat);
    Tensor **grads = gradients_of(scope, averager, 0, gradients->members.count);
    if (!scope->error && averager->finds_unused)
        adopt_others_gradients(scope, averager, grads);
    for (int i = 0; i < gradients->buckets.count && !scope->error; i++)
        bucket_empty(scope, gradients, &gradients->buckets.items[i], grads + gradients->buckets.items[i].first);
    // Here and not before each forward, so that one rank can evaluate or save on its own.
    copy_from_first_rank(scope, averager->communicator, &averager->buffers);
    mode_swap(scope, BK_MODE_GRAD, grad_mode);

    const Member *unused = scope->error || averager->finds_unused ? NULL : find_unused(averager, grads);
    if (!scope->error)
        averager->sent = 0;
    restart(averager);
    if (unused)
        refuse(scope, BK_ERROR_AUTOGRAD,
               "\"%s\" got no gradient on rank %d, so the ranks' weights could drift apart. Freeze it, or set "
               "find_unused_parameters",
               unused->name, averager->communicator->member.rank);
}

static void describe_tensors(const Dict *tensors, const char *role, Text *lines) {
    for (int i = 0; i < tensors->tensors.count; i++) {
        const Tensor *tensor = tensors->tensors.items[i].tensor;
        text_add(lines, "%s%s \"%s\" (%s %s on %.*s)\n", needs_grad(tensor) ? "trainable " : "", role,
                 tensors->tensors.items[i].name, dtype_name(tensor->dtype), SHAPE_TEXT(tensor),
                 (int)strcspn(tensor->device->name, ":"), tensor->device->name);
    }
}

static void check_agreement(Scope *scope, const Communicator *communicator, const Dict *parameters, const Dict *buffers,
                            Attrs attrs) {
    Text lines = {0};
    describe_tensors(parameters, "parameter", &lines);
    describe_tensors(buffers, "buffer", &lines);
    for (int i = 0; i < attrs.count; i++) {
        const Attr *attr = &attrs.items[i];
        text_add(&lines, "%s=%.17g\n", attr->name,
                 attr->kind == VALUE_FLOATS ? attr->floats[0] : (double)attr->ints[0]);
    }
    require_same_lines(scope, communicator, &lines);
    text_free(&lines);
}

static void copy_once(Scope *scope, const Communicator *communicator, const Dict *tensors) {
    Scope own;
    scope_open(&own, scope->context);
    Buckets buckets = {0};
    const int64_t grad_mode = mode_swap(scope, BK_MODE_GRAD, 0);
    if (!scope->error) {
        buckets_make(&own, tensors, NULL, INFINITY, &buckets);
        copy_from_first_rank(&own, communicator, &buckets);
    }
    mode_swap(scope, BK_MODE_GRAD, grad_mode);
    buckets_free(&buckets);
    scope_check(scope, scope_close(&own));
}

static Averager *make_averager(Scope *scope, const Communicator *communicator, const Dict *parameters,
                               const Dict *buffers, Attrs attrs) {
    Averager *averager = scope_own(scope, object_new(&averager_kind, sizeof *averager));
    Device *host;
    if (scope->error || !scope_check(scope, device_open("cpu", &host)) ||
        !scope_check(scope, communicator->transport->channel(host, &averager->host)))
        return NULL;
    averager->hook.ready = note_gradient;
    averager->hook.finished = finish_pass;
    averager->communicator = communicator;
    averager->finds_unused = attr_int(attrs, "find_unused_parameters");
    averager->sync = true;
    averager->version = version_new(scope);
    buckets_make(scope, parameters, needs_grad, attr_float(attrs, "bucket_cap_mb") * (1 << 20), &averager->gradients);
    if (attr_int(attrs, "broadcast_buffers"))
        buckets_make(scope, buffers, NULL, INFINITY, &averager->buffers);
    averager->ready = calloc((size_t)parameters->tensors.count + 1, sizeof *averager->ready);
    return scope_check_memory(scope, averager->ready) ? averager : NULL;
}

Replica *replica_new(Scope *scope, const Communicator *communicator, const Dict *parameters, const Dict *buffers,
                     Attrs attrs) {
    Attr resolved[MAX_ATTRS];
    attrs = attrs_resolve(scope,
                          SCHEMA({"bucket_cap_mb", ATTR_FLOAT, ATTR_POSITIVE, 25},
                                 {"broadcast_buffers", ATTR_FLAG, 0, 1}, {"find_unused_parameters", ATTR_FLAG}),
                          attrs, resolved);
    Replica *replica = scope_own(scope, object_new(&replica_kind, sizeof *replica));
    buffers = buffers ? buffers : scope_own(scope, dict_new());
    if (!capture_interrupt(scope, "replicates a model") || !communicator->transport)
        return replica;
    check_agreement(scope, communicator, parameters, buffers, attrs);
    copy_once(scope, communicator, parameters);
    copy_once(scope, communicator, buffers);
    Averager *averager = make_averager(scope, communicator, parameters, buffers, attrs);
    if (!averager)
        return NULL;
    replica->averager = retain(averager);
    for (int i = 0; i < parameters->tensors.count; i++)
        tensor_set_hook(parameters->tensors.items[i].tensor, &averager->hook);
    return replica;
}

void replica_set_sync(Replica *replica, bool sync) {
    if (replica->averager && atomic_exchange(&replica->averager->sync, sync) != sync)
        version_flip(replica->averager->version);
}
