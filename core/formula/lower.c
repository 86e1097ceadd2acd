// From a request to a typed map over memory.
#include <math.h>

#include "core/formula/request.h"
#include "core/launch/elementwise.h"

typedef struct {
    Scope *scope;
    const Request *request;
    Map *map;
    int8_t emitted[3][PROGRAM_MAX_TERMS]; // by lane: a term's instruction plus one
    int8_t operands[PROGRAM_MAX_INPUTS];  // an input's operand plus one
    Tensor *tensors[PROGRAM_MAX_INPUTS];  // by operand
} Lowering;

static bool has_integer_form(int code) {
#define ROW(CODE, name, arity, floating, integer, gradients) [CODE_##CODE] = #integer,
    static const char *const forms[CODE_COUNT] = {[CODE_UNIFORM] = "NO_INT", INSTRUCTIONS(ROW)};
#undef ROW
    return !forms[code] || *forms[code] != 'N';
}

static int operand_for(Lowering *lowering, int input) {
    Tensor *tensor = lowering->request->inputs[input];
    if (!REQUIRE(lowering->scope, tensor, BK_ERROR_ARGUMENT, "input %d of a formula is missing", input))
        return -1;
    if (!lowering->operands[input]) {
        lowering->tensors[lowering->map->input_count] = tensor;
        lowering->operands[input] = (int8_t)++lowering->map->input_count;
    }
    return lowering->operands[input] - 1;
}

static int emit(Lowering *lowering, int position, DType lane);

static int emit_afresh(Lowering *lowering, const Term *term, DType lane) {
    Map *map = lowering->map;
    const int code = term->code;
    if (code == CODE_LOAD)
        return map_emit(map, code, lane, operand_for(lowering, term->args[0]), 0, 0, 0);
    if (code == CODE_DETACH)
        return emit(lowering, term->args[0], lane);
    const bool integers = code == CODE_CHECK || code == CODE_BIT_AND || code == CODE_BIT_OR || code == CODE_BIT_XOR;
    const DType own = code == CODE_CAST ? term->args[1] : integers ? BK_I64 : lane;
    if (!REQUIRE(lowering->scope, own != BK_I64 || has_integer_form(code), BK_ERROR_TYPE,
                 "%s needs a floating type, not %s", code_name(code), dtype_name(lowering->request->space.dtype)))
        return -1;
    int args[3] = {0};
    for (int arg = 0; arg < code_arity(code); arg++)
        args[arg] = emit(lowering, term->args[arg], code == CODE_UNIFORM ? BK_I64 : own);
    const int value = code == CODE_CAST ? args[0] : map_emit(map, code, own, args[0], args[1], args[2], term->constant);
    return own == lane ? value : map_emit(map, CODE_CAST, lane, value, lane, 0, 0);
}

// Types flow down from the outputs: a term is computed in the lane that its user asks for.
static int emit(Lowering *lowering, int position, DType lane) {
    int8_t *emitted = &lowering->emitted[lane == BK_F32 ? 0 : lane == BK_F64 ? 1 : 2][position];
    if (!*emitted)
        *emitted = (int8_t)(emit_afresh(lowering, &lowering->request->program->terms.items[position], lane) + 1);
    return *emitted - 1;
}

// Whether storing into `target` could change an element of `input` that is yet to be read.
static bool clashes(const Spec *space, Tensor *input, Tensor *target) {
    if (input->storage != target->storage) // two wraps may share memory in any way
        return input->storage && storage_is_pinned(input->storage) && storage_is_pinned(target->storage);
    Placement own[2] = {{.offset = input->offset}, {.offset = target->offset}};
    memcpy(own[0].strides, input->strides, sizeof own[0].strides);
    memcpy(own[1].strides, target->strides, sizeof own[1].strides);
    const Placement read = broadcast_placement(space->rank, input, own[0]);
    const Placement written = broadcast_placement(space->rank, target, own[1]);
    if (read.offset == written.offset && !memcmp(read.strides, written.strides, sizeof read.strides))
        return element_count(target) != shape_product(space->shape, space->rank);
    int64_t low[2], high[2];
    stride_reach(space->rank, space->shape, read.strides, &low[0], &high[0]);
    stride_reach(space->rank, space->shape, written.strides, &low[1], &high[1]);
    return read.offset + low[0] <= written.offset + high[1] && written.offset + low[1] <= read.offset + high[0];
}

static void bind_input(Scope *scope, const Request *request, Tensor *tensor, MapCall *call, int position) {
    bool copies = false;
    for (int i = 0; i < request->program->output_count && tensor->storage; i++)
        copies |= request->results[i].into && clashes(&request->space, tensor, request->results[i].into);
    map_call_read(scope, call, position, copies ? launch_copy(scope, tensor, layout_of(tensor)) : tensor);
}

int64_t request_reduced_count(const Request *request) {
    int64_t count = 1;
    for (int axis = 0; axis < request->space.rank; axis++)
        count *= request->axes >> axis & 1 ? request->space.shape[axis] : 1;
    return count;
}

static Tensor *make_output(Scope *scope, const Request *request, const Result *result) {
    Spec spec = request->space;
    spec.dtype = result->dtype;
    for (int axis = 0; axis < spec.rank && result->reduce; axis++)
        spec.shape[axis] = request->axes >> axis & 1 ? 1 : spec.shape[axis];
    Tensor *into = result->into;
    if (!into)
        return tensor_new_laid_out(scope, &spec, result->reduce ? (Layout){0} : result->layout);
    const int lacking = spec.rank - into->rank;
    const bool fits =
        lacking >= 0 && shape_product(spec.shape, lacking) == 1 && has_shape(into, into->rank, spec.shape + lacking);
    if (REQUIRE(scope, fits && into->storage, BK_ERROR_SHAPE, "a result of shape %s cannot be stored in the shape %s",
                SHAPE_TEXT(&spec), SHAPE_TEXT(into)))
        check_no_overlap(scope, into);
    return into;
}

static void reduce_nothing(Scope *scope, const Request *request, Reduce reduce, Tensor *output) {
    if (element_count(output) &&
        REQUIRE(scope, reduce != REDUCE_MAX && reduce != REDUCE_MIN, BK_ERROR_SHAPE,
                "the shape %s is empty along an axis whose extreme is asked for", SHAPE_TEXT(&request->space)))
        launch_fill(scope, output, reduce == REDUCE_SUM ? 0 : NAN);
}

bool request_lower(Scope *scope, const Request *request, Tensor **outputs, MapCall *call) {
    const Program *program = request->program;
    const DType lane = dtype_lane(request->space.dtype);
    const bool empty = shape_product(request->space.shape, request->space.rank) == 0;
    const bool single = request_reduced_count(request) == 1;
    Map *map = memset(&call->map, 0, sizeof call->map);
    Lowering lowering = {scope, request, map};
    int values[PROGRAM_MAX_OUTPUTS], results[PROGRAM_MAX_OUTPUTS];
    bool fits = true;
    for (int i = 0; i < program->output_count; i++) {
        const Result *result = &request->results[i];
        if (!result->wanted)
            continue;
        outputs[i] = make_output(scope, request, result);
        int value = emit(&lowering, program->outputs[i], lane);
        if (single && result->reduce == REDUCE_VARIANCE)
            value = map_emit(map, CODE_SUB, lane, value, value, 0, 0);
        if (empty && result->reduce)
            reduce_nothing(scope, request, result->reduce, outputs[i]);
        fits &= value >= 0;
        values[map->output_count] = value;
        results[map->output_count++] = i;
    }
    if (!REQUIRE(scope, fits && map_operand_count(map) <= MAP_MAX_OPERANDS, BK_ERROR_UNSUPPORTED,
                 "a formula is too large for one kernel") ||
        empty)
        return false;

    map->rank = request->space.rank;
    memcpy(map->shape, request->space.shape, sizeof map->shape);
    for (int i = 0; i < map->input_count; i++)
        bind_input(scope, request, lowering.tensors[i], call, i);
    for (int i = 0; i < map->output_count && !scope->error; i++) {
        map_call_write(scope, call, map->input_count + i, outputs[results[i]], values[i]);
        map->operands[map->input_count + i].reduce =
            single ? REDUCE_NONE : (uint8_t)request->results[results[i]].reduce;
    }
    return !scope->error;
}
