// A model is a plan of its layer's forward pass. The caller's outputs are arguments of that pass, which ends by copying
// into them. So the plan can fuse those copies away, and a replay has no results to allocate.
#include "core/layers/model.h"

#include "core/ops/common.h"
#include "core/tensor/complex.h"

// What one run in progress needs of its own. It is kept for the next.
struct Workroom {
    Reserve reserve;
    Context *defaults;
    Workroom *next;
};

typedef enum { INTO_NEW_TENSORS, INTO_TENSORS, INTO_ARRAYS } Delivery;

typedef struct {
    Delivery delivery;
    Tensors inputs, targets;
    int output_count;
    Device *device; // with INTO_ARRAYS: where the inputs must go
} Request;

static void destroy_model(void *object) {
    Model *model = object;
    for (Workroom *room = model->idle, *next; room; room = next) {
        next = room->next;
        reserve_free(&room->reserve);
        release(room->defaults);
        free(room);
    }
    release(model->plan);
    release(model->layer);
    free(model);
}

const ObjectKind model_kind = {"model", destroy_model};

bk_error *model_new(Layer *layer, Model **model) {
    Model *made = object_new(&model_kind, sizeof *made);
    if (!made)
        return out_of_memory();
    made->layer = retain(layer);
    bk_error *error = device_open("cpu", &made->host);
    error = error ? error : plan_new(&made->plan);
    if (error)
        release(made);
    else
        *model = made;
    return error;
}

// ---- The pass itself ----

static void check_target(Scope *scope, const Request *request, int position, const Tensor *target,
                         const Tensor *result) {
    if (!REQUIRE(scope, result, BK_ERROR_ARGUMENT, "the layer gives no output %d", position))
        return;
    REQUIRE(scope,
            target->is_complex == result->is_complex &&
                (target->dtype == result->dtype || (dtype_is_float(target->dtype) && dtype_is_float(result->dtype))),
            BK_ERROR_TYPE, "output %d is %s%s, but the tensor for it is %s%s", position,
            result->is_complex ? "complex " : "", dtype_name(result->dtype), target->is_complex ? "complex " : "",
            dtype_name(target->dtype));
    const int64_t size = dtype_size(target->dtype);
    if (request->delivery == INTO_ARRAYS)
        REQUIRE(scope, element_count(target) == element_count(result), BK_ERROR_SHAPE,
                "the output has shape %s and type %s, which take %" PRId64 " bytes, not %" PRId64, SHAPE_TEXT(result),
                dtype_name(target->dtype), element_count(result) * size, element_count(target) * size);
    else
        REQUIRE(scope, has_shape(target, result->rank, result->shape), BK_ERROR_SHAPE,
                "output %d has shape %s, but the tensor for it has %s", position,
                LIST_TEXT(result->shape, shown_rank(result)), LIST_TEXT(target->shape, shown_rank(target)));
}

// A result may be a view of an input, and the caller may have that input's memory among the outputs too.
static bool lies_under(const Tensor *result, Tensors targets) {
    bool found = false;
    for (int i = 0; i < targets.count && result->storage; i++) {
        Storage *mine = result->storage, *other = targets.items[i]->storage;
        found |= mine == other ||
                 (storage_is_pinned(mine) && storage_is_pinned(other) && buffers_overlap(mine->buffer, other->buffer));
    }
    return found;
}

static void store_results(Scope *scope, const Request *request, Tensor **results) {
    const Tensors targets = request->targets;
    for (int i = 0; i < targets.count; i++) {
        check_target(scope, request, i, targets.items[i], results[i]);
        if (!scope->error && lies_under(results[i], targets))
            results[i] = call_named(scope, "clone", TENSORS(results[i]), NO_ATTRS);
    }
    for (int i = 0; i < targets.count && !scope->error; i++) {
        Tensor *target = request->delivery == INTO_ARRAYS
                             ? view_as_shape(scope, targets.items[i], results[i]->rank, results[i]->shape)
                             : targets.items[i];
        call_op_in_place(scope, op_find("copy"), TENSORS(target, results[i]), NO_ATTRS);
    }
}

// Only new outputs outlive it: a plan has to store whatever is still held.
static void run_pass(Scope *outer, Layer *layer, const Request *request, Tensor **outputs) {
    Scope scope;
    scope_nest(&scope, outer);
    Tensor **results = scope_allocate(&scope, (size_t)request->output_count, sizeof(Tensor *));
    Tensor *moved =
        request->delivery == INTO_ARRAYS ? to_device(&scope, request->inputs.items[0], request->device) : NULL;
    if (results)
        layer_forward(&scope, layer, moved ? TENSORS(moved) : request->inputs, results, request->output_count);
    if (results)
        store_results(&scope, request, results);
    for (int i = 0; i < request->output_count && request->delivery == INTO_NEW_TENSORS && !scope.error; i++)
        if (REQUIRE(&scope, results[i], BK_ERROR_ARGUMENT, "the layer gives no output %d", i))
            outputs[i] = scope_own(outer, retain(results[i]));
    scope_check(outer, scope_close(&scope));
}

// ---- Planning and replaying it ----

static Tensor bare_handle(const Tensor *x) {
    Tensor bare = {{&tensor_kind, IMMORTAL},   x->dtype, x->rank, .offset = x->offset, x->device, x->storage,
                   .is_complex = x->is_complex};
    memcpy(bare.shape, x->shape, sizeof bare.shape);
    memcpy(bare.strides, x->strides, sizeof bare.strides);
    return bare;
}

// The inputs and then the targets, without their histories and identities, on which no replay should depend. The
// handles are not counted, and last only as long as the scope.
static Tensors bare_arguments(Scope *scope, const Request *request) {
    const int input_count = request->inputs.count, count = input_count + request->targets.count;
    Tensor *handles = scope_allocate(scope, (size_t)count, sizeof *handles);
    Tensor **items = scope_allocate(scope, (size_t)count, sizeof(Tensor *));
    for (int i = 0; items && i < count; i++) {
        handles[i] = bare_handle(i < input_count ? request->inputs.items[i] : request->targets.items[i - input_count]);
        items[i] = &handles[i];
    }
    return items ? (Tensors){items, count} : NO_TENSORS;
}

static uint64_t key_of(const Request *request) {
    return (uint64_t)request->delivery << 32 | (uint32_t)request->output_count;
}

static void capture_pass(Scope *outer, Model *model, const Request *request, Tensors arguments, Tensor **outputs) {
    Scope scope; // which leaves the reserve to replays
    scope_nest(&scope, outer);
    Tensor **counted = scope_allocate(&scope, (size_t)arguments.count, sizeof(Tensor *)); // a result may hold on to one
    for (int i = 0; counted && i < arguments.count; i++)
        counted[i] = mark_complex(&scope, detach(&scope, arguments.items[i]), arguments.items[i]->is_complex);
    if (counted && !scope.error) {
        Request own = *request;
        own.inputs.items = counted;
        own.targets.items = counted + own.inputs.count;
        plan_enter(&scope, model->plan, (Tensors){counted, arguments.count});
        const bool is_deferred = scope.context->observer; // sizes that are too rare to plan for run eagerly
        if (is_deferred)
            plan_vouch(&scope, key_of(request), NO_TENSORS);
        run_pass(&scope, model->layer, &own, outputs);
        if (is_deferred && scope.error)
            plan_cancel(scope.context);
        else if (is_deferred)
            plan_leave(&scope, 0, (Tensors){outputs, request->output_count - request->targets.count});
    }
    for (int i = 0; i < request->output_count - request->targets.count && !scope.error; i++)
        scope_own(outer, retain(outputs[i]));
    scope_check(outer, scope_close(&scope));
}

static void serve(Scope *scope, Model *model, const Request *request, Tensor **outputs) {
    if (scope->context->observer) { // the pass is part of the caller's own plan or recording
        if (REQUIRE(scope, request->delivery != INTO_ARRAYS, BK_ERROR_CAPTURE,
                    "arrays cannot be used inside a plan or a recording. Use bk_model_run"))
            run_pass(scope, model->layer, request, outputs);
        return;
    }
    const Tensors arguments = bare_arguments(scope, request);
    const int made = request->output_count - request->targets.count;
    if (!scope->error && plan_replay(scope, model->plan, key_of(request), arguments, outputs, made) < 0 &&
        !scope->error)
        capture_pass(scope, model, request, arguments, outputs);
}

// ---- One run ----

static void lock(Model *model) {
    if (!spin_lock(&model->lock)) // at a fork, another thread was changing the list
        model->idle = NULL;
}

static bk_error *take_workroom(Model *model, Workroom **room) {
    lock(model);
    *room = model->idle;
    model->idle = *room ? (*room)->next : NULL;
    spin_unlock(&model->lock);
    if (*room)
        return NULL;
    *room = calloc(1, sizeof **room);
    bk_error *error = *room ? context_new(NULL, &(*room)->defaults) : out_of_memory();
    if (error) {
        free(*room);
        *room = NULL;
    }
    return error;
}

static void give_back(Model *model, Workroom *room) {
    lock(model);
    room->next = model->idle;
    model->idle = room;
    spin_unlock(&model->lock);
}

static bk_error *run_request(Context *context, Model *model, const Request *request, Tensor **outputs) {
    Workroom *room;
    bk_error *error = take_workroom(model, &room);
    if (!room)
        return error;
    Scope scope;
    scope_open_on(&scope, context ? context : room->defaults, &room->reserve);
    const int64_t grad = mode_swap(&scope, BK_MODE_GRAD, 0);
    const bool evaluated = scope.context->evaluates;
    scope.context->evaluates = true;
    const int count = request->output_count - request->targets.count;
    Tensor **made = scope_allocate(&scope, (size_t)count, sizeof(Tensor *));
    if (made)
        serve(&scope, model, request, made);
    for (int i = 0; made && outputs && i < count && !scope.error; i++)
        outputs[i] = retain(made[i]);
    scope.context->evaluates = evaluated;
    mode_swap(&scope, BK_MODE_GRAD, grad);
    error = scope_close(&scope);
    give_back(model, room);
    return error;
}

bk_error *model_run(Context *context, Model *model, Tensors inputs, Tensor **outputs, int output_count) {
    return run_request(context, model, &(Request){INTO_NEW_TENSORS, inputs, NO_TENSORS, output_count}, outputs);
}

bk_error *model_run_into(Context *context, Model *model, Tensors inputs, Tensors outputs) {
    return run_request(context, model, &(Request){INTO_TENSORS, inputs, outputs, outputs.count}, NULL);
}

// What tensor_wrap would allocate. Nothing outlives a run that could hold these, so they are not counted.
typedef struct {
    Buffer buffer;
    Storage storage;
    Tensor tensor;
} Wrapper;

static Tensor *wrap(const HostArray *array, Device *host, Wrapper *wrapper) {
    const Spec *spec = &array->spec;
    const int64_t count = shape_product(spec->shape, spec->rank);
    *wrapper = (Wrapper){
        {.object.references = IMMORTAL,
         .device = host,
         .data = count ? array->data : NULL,
         .bytes = (size_t)(count * dtype_size(spec->dtype)),
         .foreign = true},
        {.object.references = IMMORTAL, .buffer = &wrapper->buffer, .count = count, .foreign = true},
        {{&tensor_kind, IMMORTAL}, spec->dtype, spec->rank, .device = host, .storage = &wrapper->storage},
    };
    memcpy(wrapper->tensor.shape, spec->shape, sizeof spec->shape);
    row_major_strides(spec->rank, spec->shape, wrapper->tensor.strides);
    return &wrapper->tensor;
}

bk_error *model_run_on_arrays(Context *context, Model *model, Device *device, const HostArray *input,
                              const HostArray *output) {
    Wrapper from, to;
    const Request request = {INTO_ARRAYS, TENSORS(wrap(input, model->host, &from)),
                             TENSORS(wrap(output, model->host, &to)), 1, device};
    bk_error *error = run_request(context, model, &request, NULL);
    storage_deinit(&from.storage);
    storage_deinit(&to.storage);
    return error;
}
