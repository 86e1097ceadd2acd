// Folding an epilogue's scales and shifts for each channel, such as a batch norm in inference, into invariant weights.
#include "core/plan/passes/passes.h"

// The instructions that take the raw result, one after the other, through invariant scales and shifts for each channel.
typedef struct {
    int links[MAP_MAX_CODE], count; // the first is the load
    bool scales;
} Affine;

// The one instruction that uses the value at `position`, or -1.
static int sole_user(const Map *map, int position) {
    int user = -1, count = 0;
    for (int i = position + 1; i < map->length; i++) {
        const int args[] = {map->code[i].a, map->code[i].b, map->code[i].c};
        for (int arg = 0; arg < code_arity(map->code[i].code); arg++)
            if (args[arg] == position) {
                user = i;
                count++;
            }
    }
    for (int i = map->input_count; i < map_operand_count(map); i++)
        count += 2 * (map->operands[i].value == position);
    return count == 1 ? user : -1;
}

static Affine find_affine(const Ir *ir, const BoundMap *epilogue) {
    const Map *map = &epilogue->map;
    Affine affine = {0};
    bool fixed[MAP_MAX_CODE] = {0}; // invariant, and the same in every row
    for (int i = 0; i < map->length; i++) {
        const Instruction *instruction = &map->code[i];
        const int args[] = {instruction->a, instruction->b, instruction->c};
        fixed[i] = instruction->code != CODE_LOAD ||
                   (is_invariant(ir, &epilogue->uses[args[0]]) && !map->operands[args[0]].strides[0]);
        for (int arg = 0; arg < code_arity(instruction->code); arg++)
            fixed[i] &= fixed[args[arg]];
        if (instruction->code == CODE_LOAD && args[0] == 0)
            affine.links[affine.count++] = i;
    }
    if (affine.count != 1)
        return (Affine){0};
    for (int last = affine.links[0], next; (next = sole_user(map, last)) >= 0; last = next) {
        const Instruction *link = &map->code[next];
        const bool commutes = link->code == CODE_ADD || link->code == CODE_MUL;
        const bool ordered = link->code == CODE_SUB || link->code == CODE_DIV;
        if (!(link->a == last ? (commutes || ordered) && fixed[link->b] : commutes && fixed[link->a]))
            break;
        affine.scales |= link->code == CODE_MUL || link->code == CODE_DIV;
        affine.links[affine.count++] = next;
    }
    return affine;
}

// Adds a hoisted step that stores the last link's value, laid out as `output`, in a new value.
static Use derive(Ir *ir, int position, BoundMap *bound, const Affine *affine, Operand output) {
    Map *map = &bound->map;
    Device *device = ir->steps.items[position].device;
    const size_t bytes = (size_t)(map->shape[0] * map->shape[1] * dtype_size(output.dtype));
    // A scale that is not finite shows in the bias. Only f16 has so little range that finite ones overflow the weights.
    const bool checked = map->shape[0] == 1 ? output.dtype != BK_BF16 : output.dtype == BK_F16;
    const Value derived = {ROLE_DERIVED, device, bytes, true, .must_be_finite = checked, .finite_as = output.dtype};
    const Use use = {ir_add_value(ir, derived)};
    output.value = affine->links[affine->count - 1];
    output.alignment = 16;
    map->output_count = 1;
    map->operands[map->input_count] = output;
    bound->uses[map->input_count] = use;
    prune_outputs(bound, ALL_OUTPUTS);
    const int added = ir_add_step(ir, (Step){.hoisted = true});
    if (added >= 0) {
        step_set_map(ir, added, position, bound);
        ir->steps.items[added].hoisted = true;
    }
    return use;
}

// The weights as a (rows, output channels) matrix. False unless they lie densely.
static bool describe_weights(const Step *step, Operand *weights, int64_t *rows) {
    const JobRecord *record = job_record(&step->job);
    const View *view = &step->job.views[job_weights(&step->job)];
    const int64_t channels = step->epilogue->map.shape[1];
    int64_t span = 1;
    for (int axis = 0; axis < view->rank; axis++) {
        if (view->shape[axis] > 1 && view->strides[axis] < 1)
            return false;
        span += (view->shape[axis] - 1) * view->strides[axis];
    }
    *rows = view_elements(view) / channels;
    const int64_t channel_stride = view->strides[record->weight_channel_axis];
    *weights = (Operand){OPERAND_MEMORY, (uint8_t)view->dtype, (uint8_t)view->alignment,
                         .strides = {channel_stride == *rows ? 1 : channels, channel_stride}};
    return span == view_elements(view) && (channel_stride == 1 || channel_stride == *rows);
}

// For an affine f, f(x w) = x (scale w) + f(0). So the weights pass through the scales alone, and the bias is f(0).
static void fold(Ir *ir, int position) {
    const BoundMap whole = *ir->steps.items[position].epilogue;
    const Affine affine = find_affine(ir, &whole);
    Operand weights;
    int64_t rows;
    if (!affine.scales || !describe_weights(&ir->steps.items[position], &weights, &rows) ||
        map_operand_count(&whole.map) == MAP_MAX_OPERANDS)
        return;
    const int input = job_weights(&ir->steps.items[position].job);
    const int load = affine.links[0], end = affine.links[affine.count - 1];
    const uint8_t lane = whole.map.code[load].lane;

    BoundMap bound = whole;
    bound.map.shape[0] = rows;
    bound.map.operands[0] = weights;
    bound.uses[0] = ir->steps.items[position].uses[input];
    for (int i = 1; i < affine.count; i++) {
        Instruction *link = &bound.map.code[affine.links[i]];
        if (link->code == CODE_ADD || link->code == CODE_SUB)
            *link = (Instruction){CODE_CAST, lane, (uint16_t)affine.links[i - 1], lane};
    }
    const Use scaled = derive(ir, position, &bound, &affine, weights);

    bound = whole;
    bound.map.shape[0] = 1;
    bound.uses[0].value = NO_VALUE;
    bound.map.code[load] = (Instruction){CODE_CONSTANT, lane};
    const Operand row = {OPERAND_MEMORY, lane, 16, .strides = {0, 1}};
    const Use bias = derive(ir, position, &bound, &affine, row);
    if (ir->error)
        return;

    // The bias is loaded at the end of the code, which pruning puts in order again.
    Step *step = &ir->steps.items[position];
    BoundMap *epilogue = step->epilogue;
    Map *map = &epilogue->map;
    step_unlink(ir, position);
    const int operand = map->input_count++;
    memmove(map->operands + operand + 1, map->operands + operand, (size_t)map->output_count * sizeof(Operand));
    memmove(epilogue->uses + operand + 1, epilogue->uses + operand, (size_t)map->output_count * sizeof(Use));
    map->operands[operand] = row;
    epilogue->uses[operand] = bias;
    map->code[map->length] = (Instruction){CODE_LOAD, lane, (uint16_t)operand};
    map->code[end] = (Instruction){CODE_ADD, lane, (uint16_t)load, (uint16_t)map->length++};
    prune_outputs(epilogue, ALL_OUTPUTS);
    step->uses[input] = scaled;
    step->job.views[input].alignment = 16;
    step_link(ir, position);
}

void fold_scales_into_weights(Ir *ir) {
    for (int position = 0, count = ir->steps.count; position < count && !ir->error && !ir->avoids_folding; position++) {
        const Step *step = &ir->steps.items[position];
        if (step->epilogue && step->job.constant_weights && job_record(&step->job)->linear_channels &&
            dtype_is_float(step->job.views[job_weights(&step->job)].dtype) && step->epilogue->map.length < MAP_MAX_CODE)
            fold(ir, position);
    }
}
