#include "backends/cpu/offers.h"

enum { MOST_ADDED = 3 };

DType picked_type(const Job *job) {
    const DType dtype = job->views[0].dtype;
    bool picks = job->kind == JOB_MAX_POOL || job->kind == JOB_MAX_POOL_GRAD;
    for (int i = 0; job->kind == JOB_MAX_POOL_GRAD && i < job->views[0].rank - 2; i++)
        picks &= (job->window.size[i] - 1) * job->window.dilation[i] < job->window.stride[i];
    return picks && dtype_is_float(dtype) ? dtype : 0;
}

bool offers_have_room(const Job *job) {
    for (int offer = 0; offer <= EPILOGUE; offer++)
        if (offer_of(job, offer) && offer_of(job, offer)->length + MOST_ADDED > MAP_MAX_CODE)
            return false;
    return true;
}

static uint16_t append(Map *map, Instruction instruction) {
    map->code[map->length] = instruction;
    return (uint16_t)map->length++;
}

static Map plain_copy(const Job *job, const View *view, DType lane) {
    const int64_t channels = view->shape[job_record(job)->channel_axis];
    const int64_t shape[] = {view_elements(view) / channels, channels}, strides[] = {channels, 1};
    Map map = copy_map(2, shape, view->dtype, strides, view->dtype, strides, REDUCE_NONE);
    map.code[0].lane = (uint8_t)lane;
    return map;
}

static void adapt_prologue(const Job *job, Map *map, bool is_offered, DType tile_type) {
    Operand *output = &map->operands[map->input_count];
    if (output->dtype == tile_type)
        return;
    const uint8_t lane = (uint8_t)tile_type;
    if (is_offered)
        output->value = append(map, (Instruction){CODE_CAST, lane, (uint16_t)output->value, output->dtype});
    if (job->zero_point) {
        const uint16_t zero = append(map, (Instruction){CODE_CONSTANT, lane, .constant = job->zero_point});
        output->value = append(map, (Instruction){CODE_SUB, lane, (uint16_t)output->value, zero});
    }
    output->dtype = (uint8_t)tile_type;
}

// Whether anything could tell that the value was rounded, but the error of a later sum or product. A store of the
// same type rounds it anyway.
static bool shows_rounding(const Map *map, int value, DType dtype) {
    FOR_OUTPUTS(i, map) {
        if (map->operands[i].value == value && (map->operands[i].dtype != dtype || map->operands[i].reduce))
            return true;
    }
    int readers = 0;
    FOR_OUTPUTS(i, map) readers += map->operands[i].value == value;
    for (const Instruction *reader = map->code + value + 1; reader < map->code + map->length; reader++) {
        const int arguments[] = {reader->a, reader->b, reader->c};
        for (int number = 0; number < code_arity(reader->code); number++) {
            const bool is_harmless = reader->code == CODE_ADD || reader->code == CODE_MUL || reader->code == CODE_RELU;
            if (arguments[number] == value && (!is_harmless || ++readers > 1))
                return true;
        }
    }
    return false;
}

// Puts a cast to `dtype` after instruction `position`, for all its readers.
static void round_value(Map *map, int position, DType dtype) {
    for (int i = map->length++; i > position + 1; i--) {
        Instruction *moved = &map->code[i];
        *moved = map->code[i - 1];
        uint16_t *arguments[] = {&moved->a, &moved->b, &moved->c};
        for (int number = 0; number < code_arity(moved->code); number++)
            *arguments[number] += *arguments[number] >= position;
    }
    FOR_OUTPUTS(i, map) map->operands[i].value += map->operands[i].value >= position;
    map->code[position + 1] = (Instruction){CODE_CAST, map->code[position].lane, (uint16_t)position, (uint16_t)dtype};
}

static void adapt_epilogue(const Job *job, Map *map, DType tile_type) {
    const DType bare = map->operands[0].dtype;
    map->operands[0].dtype = (uint8_t)tile_type;
    if (bare == tile_type || !dtype_is_float(bare) ||
        picked_type(job) == bare) // a chain may pass a pool values that are not rounded yet
        return;
    for (int i = 0, added = 0; i < map->length && added < MOST_ADDED; i++)
        if (map->code[i].code == CODE_LOAD && map->code[i].a == 0 && shows_rounding(map, i, bare)) {
            round_value(map, i, bare);
            added++;
        }
}

Map offer_for_tiles(const Job *job, int offer, DType tile_type) {
    const Map *offered = offer_of(job, offer);
    Map map = offered ? *offered : plain_copy(job, view_of_offer(job, offer), dtype_lane(tile_type));
    if (offer == EPILOGUE)
        adapt_epilogue(job, &map, tile_type);
    else
        adapt_prologue(job, &map, offered, tile_type);
    return map;
}
