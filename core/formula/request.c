// From a formula's text, inputs and options to a request.
#include "core/formula/formula.h"

#include "core/formula/request.h"

bool broadcast_into(Scope *scope, Spec *space, const Tensor *tensor) {
    const int rank = MAX(space->rank, tensor->rank);
    int64_t shape[MAX_RANK] = {0};
    for (int back = 1; back <= rank; back++) {
        const int64_t held = back <= space->rank ? space->shape[space->rank - back] : 1;
        const int64_t given = back <= tensor->rank ? tensor->shape[tensor->rank - back] : 1;
        if (!REQUIRE(scope, held == given || held == 1 || given == 1, BK_ERROR_SHAPE,
                     "the shapes %s and %s do not broadcast: axis %d has sizes %" PRId64 " and %" PRId64,
                     SHAPE_TEXT(space), SHAPE_TEXT(tensor), -back, held, given))
            return false;
        shape[rank - back] = held == 1 ? given : held;
    }
    space->rank = rank;
    memcpy(space->shape, shape, sizeof shape);
    return !scope->error;
}

static Device *find_device(Scope *scope, const Request *request, const Spec *given) {
    Tensor *all[PROGRAM_MAX_INPUTS + PROGRAM_MAX_OUTPUTS];
    int count = 0;
    Device *of_target = NULL;
    for (int i = 0; i < request->program->input_count; i++)
        all[count++] = request->inputs[i];
    for (int i = 0; i < request->program->output_count; i++)
        if ((all[count++] = request->results[i].into))
            of_target = request->results[i].into->device;
    Device *device = common_device(scope, (Tensors){all, count});
    if (of_target && device)
        REQUIRE(scope, of_target == device, BK_ERROR_DEVICE, "a result on %s cannot be stored on %s", device->name,
                of_target->name);
    if (!device && given)
        device = given->device;
    if (!device)
        scope_check(scope, device_open("cpu", &device));
    return device;
}

// Results lie in memory as the first full-sized input that is not row-major does.
static Layout inherited_layout(const Request *request) {
    const int64_t count = shape_product(request->space.shape, request->space.rank);
    Layout layout = {0};
    for (int i = 0; i < request->program->input_count && layout_is_plain(layout); i++)
        if (request->inputs[i] && element_count(request->inputs[i]) == count)
            layout = layout_of(request->inputs[i]);
    return layout;
}

// The request has its program, inputs and targets.
static bool complete(Scope *scope, Request *request, const FormulaOptions *options) {
    const Program *program = request->program;
    const Tensors inputs = {request->inputs, program->input_count};
    Spec *space = &request->space;
    if (options->space)
        *space = *options->space;
    space->device = find_device(scope, request, options->space);
    space->dtype = options->compute ? options->compute : promoted_type(inputs);
    if (!space->dtype || (options->floating && !dtype_is_float(space->dtype)))
        space->dtype = BK_F32;
    for (int i = 0; i < program->input_count; i++)
        if (request->inputs[i])
            broadcast_into(scope, space, request->inputs[i]);
    for (int i = 0; i < program->output_count; i++)
        if (request->results[i].into && !program->reduces[i])
            broadcast_into(scope, space, request->results[i].into);
    if (!check_shape(scope, space->dtype, space->rank, space->shape))
        return false;
    request->axes = options->axes;
    const Layout layout = inherited_layout(request);
    for (int i = 0; i < program->output_count; i++) {
        const DType dtype = i < FORMULA_MAX_OUTPUTS && options->dtypes[i] ? options->dtypes[i] : space->dtype;
        request->results[i] = (Result){true, program->reduces[i], dtype, layout, request->results[i].into};
    }
    return true;
}

bool make_request(Scope *scope, const Program *program, Tensors inputs, const FormulaOptions *options,
                  Request *request) {
    if (!REQUIRE(scope, inputs.count == program->input_count && program->output_count <= FORMULA_MAX_OUTPUTS,
                 BK_ERROR_ARGUMENT, "a formula of %d inputs and %d outputs was given %d inputs", program->input_count,
                 program->output_count, inputs.count))
        return false;
    request->program = program;
    request->space = (Spec){0};
    for (int i = 0; i < inputs.count; i++)
        request->inputs[i] = inputs.items[i];
    for (int i = 0; i < program->output_count; i++)
        request->results[i].into = options->into[i];
    return complete(scope, request, options);
}

// Maps that share one launch.
typedef struct {
    Device *device;
    Map *maps;
    Binding *bindings;
    int count;
} Batch;

static void flush(Scope *scope, Batch *batch) {
    Job job = {.kind = JOB_MAP, .map_count = batch->count, .maps = batch->maps};
    if (batch->count)
        submit(scope, &(Submission){batch->device, batch->bindings, job_arg_count(&job), &job});
    batch->count = 0;
}

void formula_each(Scope *scope, const char *text, int count, Tensor *const *inputs, Tensor *const *into) {
    const Program *program = NULL;
    if (scope->error || !count || !scope_check(scope, program_parse(text, &program)))
        return;
    const size_t operands = (size_t)program->input_count + (size_t)program->output_count;
    Batch batch = {NULL, malloc((size_t)count * sizeof(Map)), malloc((size_t)count * operands * sizeof(Binding))};
    if (!batch.maps || !batch.bindings)
        scope_check(scope, out_of_memory());
    for (ptrdiff_t set = 0; set < count && !scope->error && batch.maps && batch.bindings; set++) {
        FormulaOptions options = {.compute = into[set * program->output_count]->dtype};
        for (int i = 0; i < MIN(program->output_count, FORMULA_MAX_OUTPUTS); i++)
            options.into[i] = into[set * program->output_count + i];
        const Tensors own = {inputs + set * program->input_count, program->input_count};
        Request request;
        MapCall call;
        Tensor *outputs[FORMULA_MAX_OUTPUTS];
        if (!make_request(scope, program, own, &options, &request))
            continue;
        for (int i = 0; i < own.count; i++)
            if (request_must_move(&request, i))
                request.inputs[i] = transfer(scope, own.items[i], request.space.device);
        if (!request_lower(scope, &request, outputs, &call))
            continue;
        map_normalize(&call.map);
        if (batch.count && (batch.device != request.space.device || !maps_are_alike(batch.maps, &call.map)))
            flush(scope, &batch);
        const size_t used = (size_t)map_operand_count(&call.map);
        batch.device = request.space.device;
        memcpy(batch.bindings + (size_t)batch.count * used, call.bindings, used * sizeof(Binding));
        batch.maps[batch.count++] = call.map;
    }
    flush(scope, &batch);
    free(batch.maps);
    free(batch.bindings);
}
