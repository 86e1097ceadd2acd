#include "backends/cuda/offers.h"

#include "backends/cuda/jobs.h"

Recipe job_recipe(const Job *job, const char *name, const char *template, unsigned threads) {
    Recipe recipe = {.name = name,
                     .template = template,
                     .threads = threads,
                     .arg_count = job_arg_count(job),
                     .start = job->modes.tune ? START_NOW : START_WITH_NEXT};
    bool wide = false;
    for (int i = 0; i < job->view_count; i++) {
        const View *view = &job->views[i];
        const Map whole = copy_map(view->rank, view->shape, view->dtype, view->strides, view->dtype, view->strides, 0);
        wide |= map_needs_wide_offsets(&whole);
    }
    const Map *offers[] = {job->prologues[0], job->prologues[1], job->epilogue};
    for (int i = 0; i < COUNT_OF(offers); i++)
        wide |= offers[i] && map_needs_wide_offsets(offers[i]);
    text_add(&recipe.definitions, "typedef %s offset;\ntypedef %s T;\n", wide ? "i64" : "i32",
             cuda_type(job->views[0].dtype));
    return recipe;
}

int channel_lanes(int64_t channels, DType dtype) {
    int lanes = MIN(16 / dtype_size(dtype), 8);
    while (channels % lanes)
        lanes /= 2;
    return lanes;
}

int job_lanes(const Job *job) {
    int lanes = channel_lanes(job->views[0].shape[1], job->views[0].dtype);
    for (int i = 0; i < job->view_count; i++)
        while (lanes > 1 && MIN(lanes * dtype_size(job->views[i].dtype), 16) > job->views[i].alignment)
            lanes /= 2;
    return lanes;
}

Map copy_map(int rank, const int64_t *shape, DType from, const int64_t *from_strides, DType to,
             const int64_t *to_strides, Reduce reduce) {
    Map map = {.rank = rank, .input_count = 1, .output_count = 1, .length = 1};
    map.code[0] = (Instruction){.code = CODE_LOAD, .lane = (uint8_t)dtype_lane(from)};
    map.operands[0] = (Operand){.dtype = (uint8_t)from, .alignment = 16};
    map.operands[1] = (Operand){.dtype = (uint8_t)to, .alignment = 16, .reduce = (uint8_t)reduce};
    for (int axis = 0; axis < rank; axis++) {
        map.shape[axis] = shape[axis];
        map.operands[0].strides[axis] = from_strides[axis];
        map.operands[1].strides[axis] = to_strides[axis];
    }
    return map;
}

static void emit_offer(Recipe *recipe, const Job *job, const Map *offer, int first_arg, int view_index, Walk walk) {
    const View *view = &job->views[view_index];
    const int64_t channels = view_channels(job, view), strides[] = {channels, 1};
    const int64_t shape[] = {shape_product(view->shape, view->rank) / channels, channels};
    Map copy = copy_map(2, shape, view->dtype, strides, view->dtype, strides, REDUCE_NONE);
    copy.operands[0].alignment = copy.operands[1].alignment = (uint8_t)view->alignment;
    const Map *map = offer ? offer : &copy;
    for (int i = 0; i < map_operand_count(map); i++)
        walk.args[i] = offer ? first_arg + i : view_index;
    walk.fixed[walk.fixed_count++] = 1;
    walk.looped[walk.looped_count++] = 0;
    emit_map(&recipe->definitions, map, &walk);
}

void emit_prologue(Recipe *recipe, const Job *job, int input, const char *name, int lanes) {
    emit_offer(recipe, job, job->prologues[input], job_offer_args(job, input), input,
               (Walk){.name = name, .role = ROLE_PROLOGUE, .lanes = lanes});
}

int loaded_streams(const Map *offer) {
    int streams = 0;
    for (int i = 0; offer && i < offer->input_count; i++)
        streams += offer->operands[i].kind == OPERAND_MEMORY && offer->operands[i].strides[0];
    return MAX(streams, 1);
}

bool epilogue_is_usable(const Job *job) {
    const Map *map = job->epilogue;
    bool usable = !map || fold_shared_bytes(map, 8, 256) <= 32 << 10;
    for (int i = 0; i < map_operand_count(map); i++)
        usable &= !map->operands[i].reduce || map->shape[1] == 1 || map->operands[i].strides[1] != 0;
    return usable;
}

void emit_epilogue(Recipe *recipe, const Job *job, int lanes, int64_t columns, int64_t groups, int64_t splits) {
    Walk walk = {.name = "Epilogue", .role = ROLE_EPILOGUE, .lanes = lanes};
    if (job->epilogue && map_reduces(job->epilogue)) {
        recipe->shared_bytes = MAX(recipe->shared_bytes, fold_shared_bytes(job->epilogue, lanes, recipe->threads));
        walk.unordered = fold_may_be_unordered(job->epilogue, &job->modes);
        fold_reserve(recipe, job->epilogue, &walk, groups, splits, columns * lanes);
    }
    emit_offer(recipe, job, job->epilogue, job_offer_args(job, 2), job_input_count(job), walk);
}

void emit_axes(Text *text, const char *name, const int64_t *values, int count) {
    text_add(text, "constexpr INLINE offset %s(int axis) { return ", name);
    for (int axis = 0; axis < count; axis++)
        text_add(text, "axis == %d ? %" PRId64 " : ", axis, values[axis]);
    text_add(text, "1; }\n");
}

void emit_window(Text *text, const Window *window, const View *wide, const View *narrow) {
    const int spatial = wide->rank - 2;
    text_add(text, "enum { SPATIAL = %d, TAPS = %" PRId64 " };\n", spatial, shape_product(window->size, spatial));
    emit_axes(text, "wide_extent", wide->shape + 2, spatial);
    emit_axes(text, "narrow_extent", narrow->shape + 2, spatial);
    emit_axes(text, "size", window->size, spatial);
    emit_axes(text, "stride", window->stride, spatial);
    emit_axes(text, "dilation", window->dilation, spatial);
    emit_axes(text, "padding", window->pad_before, spatial);
}

bk_error *sequence_add_map(Gpu *gpu, const Job *job, Kernel *sequence, const Map *map, const Route *routes) {
    Kernel *kernel;
    TRY(gpu_prepare_maps(gpu, &(Job){.modes = job->modes, .map_count = 1, .maps = map}, &kernel));
    return sequence_add(sequence, kernel, routes, map_operand_count(map));
}

bk_error *sequence_add_copy(Gpu *gpu, const Job *job, Kernel *sequence, const int64_t *shape, const View *from,
                            const View *to, bool channels_last, const Route *routes) {
    Map map = copy_map(0, shape, from->dtype, from->strides, to->dtype, to->strides, REDUCE_NONE);
    for (int i = 0; i < from->rank; i++) {
        const int axis = !channels_last || i == 0 ? i : i == from->rank - 1 ? 1 : i + 1;
        if (shape[axis] == 1 && (map.rank || i < from->rank - 1))
            continue;
        map.operands[0].strides[map.rank] = from->strides[axis];
        map.operands[1].strides[map.rank] = to->strides[axis];
        map.shape[map.rank++] = shape[axis];
    }
    for (int i = 0; i < 2; i++) {
        const int64_t bits = (i ? to : from)->alignment | routes[i].offset;
        map.operands[i].alignment = (uint8_t)(bits & -bits);
    }
    return sequence_add_map(gpu, job, sequence, &map, routes);
}

// Maps come with their axes merged, which an offer's are not.
static void merge_axes(Map *map) {
    bool dense = true;
    for (int i = 0; i < map_operand_count(map); i++)
        dense &= map->operands[i].strides[0] == map->operands[i].strides[1] * map->shape[1];
    if (!dense && map->shape[1] > 1)
        return;
    for (int i = 0; i < map_operand_count(map) && map->shape[1] > 1; i++)
        map->operands[i].strides[0] = map->operands[i].strides[1];
    map->shape[0] *= map->shape[1];
    map->rank = 1;
}

static bk_error *add_epilogue_stages(Gpu *gpu, const Job *job, Kernel *bare, Kernel *sequence) {
    Route routes[MAP_MAX_OPERANDS] = {{0}, {1}, {2}};
    TRY(sequence_add(sequence, bare, routes, job->view_count));
    Map map = *job->epilogue;
    for (int i = 0; i < map_operand_count(&map); i++)
        routes[i] = (Route){job_offer_args(job, 2) + i};
    const int stored = map.input_count;
    const Instruction *value = &map.code[map.operands[stored].value];
    if (value->code == CODE_LOAD && value->a == 0 && map.output_count > 1) { // it is in place already
        const int last = stored + --map.output_count;
        map.operands[stored] = map.operands[last];
        routes[stored] = routes[last];
    }
    merge_axes(&map);
    return sequence_add_map(gpu, job, sequence, &map, routes);
}

bk_error *append_epilogue(Gpu *gpu, const Job *job, Kernel *bare, Kernel **kernel) {
    if (!job->epilogue) {
        *kernel = bare;
        return NULL;
    }
    TRY(keep_unless(sequence_new(false, kernel), &bare));
    return keep_unless(add_epilogue_stages(gpu, job, bare, *kernel), kernel);
}

bk_error *append_sum(Gpu *gpu, const Job *job, Kernel *partial, int64_t parts, const Map *sum, Kernel **kernel) {
    const View *output = job_output(job);
    const int64_t count = shape_product(output->shape, output->rank);
    const DType lane = dtype_lane(output->dtype);
    Map map = sum ? *sum
                  : copy_map(2, (int64_t[]){parts, count}, lane, (int64_t[]){count, 1}, output->dtype,
                             (int64_t[]){0, 1}, REDUCE_SUM);
    TRY(keep_unless(sequence_new(false, kernel), &partial));
    Route routes[MAX_JOB_ARGS];
    for (int i = 0; i < job_arg_count(job); i++)
        routes[i] = (Route){i};
    routes[2] = sequence_reserve(*kernel, (size_t)(parts * count * dtype_size(lane)));
    TRY(keep_unless(sequence_add(*kernel, partial, routes, job_arg_count(job)), kernel));
    return keep_unless(sequence_add_map(gpu, job, *kernel, &map, (Route[]){routes[2], {2}}), kernel);
}
