// The op record behind a declaration, and its list of functions.
#include "core/autograd/autograd.h"
#include "core/foreign/foreign.h"

// Whether the two agree on the first `count` tensors, wherever both say a type.
static bool types_agree(const DType *a, const DType *b, int count) {
    for (int i = 0; i < count; i++)
        if (a[i] && b[i] && a[i] != b[i])
            return false;
    return true;
}

// On "meta" any backend's will do.
static const Function *find_function(const Foreign *foreign, const Device *device, bool backward, const DType *dtypes) {
    for (const Function *function = foreign->functions; function; function = function->next)
        if (function->backward == backward && types_agree(function->dtypes, dtypes, foreign->tensor_count) &&
            (device == &meta_device || function->on_gpu == device->backend->is_gpu))
            return function;
    return NULL;
}

static void refuse_inputs(Scope *scope, const Foreign *foreign, const Device *device, bool backward,
                          const DType *dtypes) {
    Text text = {0};
    for (int i = 0; i < foreign->input_count; i++)
        text_add(&text, "%s%s %s", i ? ", " : "", dtype_name(dtypes[i]), foreign->tensors[i].name.chars);
    for (const Function *function = foreign->functions; function; function = function->next)
        if (function->backward == backward)
            text_add(&text, "\n  it has, for %s: %s", function->on_gpu ? "cuda" : "cpu", function->prototype);
    refuse(scope, backward ? BK_ERROR_AUTOGRAD : BK_ERROR_UNSUPPORTED, "it has no %s function on %s for %s",
           backward ? "backward" : "forward", device->name, text_chars(&text));
    text_free(&text);
}

// Completes `sizes` from the inputs' specs, and gives the forward function that suits them.
static const Function *resolve_call(Scope *scope, const Call *call, Device *device, Sizes *sizes) {
    const Foreign *foreign = call->op->data;
    infer_sizes(scope, foreign, call->attrs, sizes);
    if (scope->error)
        return NULL;
    DType dtypes[FOREIGN_MAX_TENSORS] = {0};
    for (int i = 0; i < foreign->input_count; i++)
        dtypes[i] = sizes->specs[i].dtype;
    const Function *forward = find_function(foreign, device, false, dtypes);
    if (!forward)
        refuse_inputs(scope, foreign, device, false, dtypes);
    for (int i = 0; forward && i < foreign->tensor_count; i++) {
        sizes->specs[i].dtype = forward->dtypes[i];
        sizes->specs[i].device = device;
    }
    return forward;
}

static void run_foreign(Scope *scope, Call *call) {
    const Foreign *foreign = call->op->data;
    Device *device = common_device(scope, (Tensors){call->in, foreign->input_count});
    device = device ? device : call->in[0]->device;
    Sizes sizes = {0};
    for (int i = 0; i < foreign->input_count; i++)
        sizes.specs[i] = spec_of(call->in[i]);
    const Function *forward = resolve_call(scope, call, device, &sizes);
    if (!forward)
        return;
    Tensor *tensors[FOREIGN_MAX_TENSORS] = {0};
    for (int i = 0; i < foreign->tensor_count; i++) {
        if (i < foreign->input_count)
            tensors[i] = to_device(scope, call->in[i], device);
        else
            tensors[i] = call->out[i - foreign->input_count] = tensor_new(scope, &sizes.specs[i], ROW_MAJOR);
    }
    launch_function(scope, foreign, forward, &sizes, tensors, NULL);

    const Function *backward_function = find_function(foreign, device, true, forward->dtypes);
    for (int i = 0; backward_function && i < foreign->tensor_count; i++)
        if (backward_function->tensors >> i & 1)
            call->saved[i] = tensors[i];
}

static void run_final_gradient(Scope *scope, Call *call) { call->out[0] = clone_tensor(scope, call->in[0]); }

static void refuse_second_derivative(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    (void)call, (void)dy, (void)grads;
    refuse(scope, BK_ERROR_AUTOGRAD, "a foreign kernel's backward function cannot itself be differentiated");
}

// Ties a gradient to what it was made from, so that differentiating it is an error and not a silent zero.
static const Op final_gradient = {.name = "foreign_gradient",
                                  .inputs = "gradient, sources...",
                                  .internal = true,
                                  .run = run_final_gradient,
                                  .grad = refuse_second_derivative};

static const Function *find_backward(Scope *scope, const Call *call, Device *device, const DType *dtypes) {
    const Foreign *foreign = call->op->data;
    const Function *function = find_function(foreign, device, true, dtypes);
    if (!function)
        refuse_inputs(scope, foreign, device, true, dtypes);
    for (int i = 0; function && i < foreign->tensor_count; i++) {
        const char *name = foreign->tensors[i].name.chars;
        if (i < foreign->input_count && call->wants_grad[i] && !(function->gradients >> i & 1))
            refuse(scope, BK_ERROR_AUTOGRAD, "%s needs a gradient, but the backward function has no grad_%s", name,
                   name);
        if (function->tensors >> i & 1 && !call->saved[i])
            refuse(scope, BK_ERROR_AUTOGRAD, "the backward function was added after the forward call");
    }
    return scope->error ? NULL : function;
}

static void grad_foreign(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const Foreign *foreign = call->op->data;
    Sizes sizes = {0};
    memcpy(sizes.specs, call->specs, (size_t)foreign->input_count * sizeof(Spec));
    Device *device = common_device(scope, (Tensors){dy, call->output_count});
    device = device ? device : call->specs[0].device;
    const Function *forward = resolve_call(scope, call, device, &sizes);
    const Function *function = forward ? find_backward(scope, call, device, forward->dtypes) : NULL;
    if (!function)
        return;

    Tensor *gradients[FOREIGN_MAX_TENSORS] = {0}, *sources[1 + 2 * FOREIGN_MAX_TENSORS];
    int source_count = 1;
    for (int i = 0; i < foreign->tensor_count; i++) {
        const int output = i - foreign->input_count;
        Tensor *given = output >= 0 && output < call->output_count ? dy[output] : NULL;
        if (function->gradients >> i & 1)
            gradients[i] = given ? given : tensor_full(scope, &sizes.specs[i], ROW_MAJOR, 0);
        else if (given)
            refuse(scope, BK_ERROR_AUTOGRAD, "%s has a gradient, but the backward function does not take it",
                   foreign->tensors[i].name.chars);
        if (given)
            sources[source_count++] = given;
        if (call->saved[i])
            sources[source_count++] = call->saved[i];
    }
    launch_function(scope, foreign, function, &sizes, call->saved, gradients);

    const bool tracked = tracks_gradients(scope, (Tensors){sources + 1, source_count - 1});
    for (int i = 0; i < foreign->input_count; i++) {
        sources[0] = gradients[i];
        if (call->wants_grad[i])
            grads[i] =
                tracked ? call_op(scope, &final_gradient, (Tensors){sources, source_count}, NO_ATTRS) : sources[0];
    }
}

void foreign_declare(Scope *scope, const char *declaration) {
    Foreign *foreign = calloc(1, sizeof *foreign);
    if (!foreign) {
        scope_check(scope, out_of_memory());
        return;
    }
    foreign->declaration = strdup(declaration);
    if (scope_check_memory(scope, foreign->declaration))
        read_declaration(scope, foreign);
    foreign->op = (Op){.name = foreign->name.chars,
                       .summary = foreign->declaration,
                       .inputs = foreign->inputs.chars,
                       .outputs = foreign->outputs.chars,
                       .attrs = foreign->schema,
                       .autocast = AUTOCAST_F32,
                       .run = run_foreign,
                       .grad = grad_foreign,
                       .data = foreign};
    if (!scope->error && scope_check(scope, op_register(&foreign->op)))
        return;
    text_free(&foreign->inputs);
    text_free(&foreign->outputs);
    free(foreign->declaration);
    free(foreign);
}

static void append_function(Scope *scope, Foreign *foreign, Function *function) {
    const int telling = function->backward ? foreign->tensor_count : foreign->input_count;
    function->next = foreign->functions;
    do {
        for (const Function *other = function->next; other; other = other->next)
            if (other->on_gpu == function->on_gpu && other->backward == function->backward &&
                types_agree(other->dtypes, function->dtypes, telling))
                refuse(scope, BK_ERROR_ARGUMENT, "the op already has a function for these types: %s", other->prototype);
    } while (!scope->error && !atomic_compare_exchange_weak(&foreign->functions, &function->next, function));
}

void foreign_add_kernel(Scope *scope, const char *op, const char *backend, const char *prototype, bk_function address,
                        int flags) {
    const Op *found = op_find(op);
    const bool on_gpu = strcmp(backend, "cuda") == 0;
    if (!REQUIRE(scope, found && found->run == run_foreign, BK_ERROR_ARGUMENT, "no such op has been declared") ||
        !REQUIRE(scope, on_gpu || strcmp(backend, "cpu") == 0, BK_ERROR_ARGUMENT,
                 "the backend is \"%s\", but must be \"cpu\" or \"cuda\"", backend) ||
        !REQUIRE(scope, !(flags & ~BK_RECORDABLE), BK_ERROR_ARGUMENT, "%d holds unknown flags", flags))
        return;
    Function *function = malloc(sizeof *function);
    char *copy = strdup(prototype);
    if (function && copy) {
        *function = (Function){.address = address, .prototype = copy, .on_gpu = on_gpu, .recordable = flags};
        read_prototype(scope, found->data, function);
        append_function(scope, (Foreign *)found->data, function);
    } else {
        scope_check(scope, out_of_memory());
    }
    if (scope->error) {
        free(copy);
        free(function);
    }
}
