#include "backends/cuda/emit/offers.h"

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

static void emit_offer(Recipe *recipe, const Job *job, const Map *offer, int first_arg, int view_index, Walk walk) {
    const View *view = &job->views[view_index];
    const int64_t channels = view_channels(job, view), strides[] = {channels, 1};
    const int64_t shape[] = {shape_product(view->shape, view->rank) / channels, channels};
    Map copy = copy_map(2, shape, view->dtype, strides, view->dtype, strides, REDUCE_NONE);
    copy.operands[0].alignment = copy.operands[1].alignment = (uint8_t)view->alignment;
    const Map *map = offer ? offer : &copy;
    for (int i = 0; i < map_operand_count(map); i++)
        walk.args[i] = recipe->first_arg + (offer ? first_arg + i : view_index);
    walk.fixed[walk.fixed_count++] = 1;
    walk.looped[walk.looped_count++] = 0;
    emit_map(&recipe->definitions, map, &walk);
}

void emit_prologue(Recipe *recipe, const Job *job, int input, const char *name, int lanes) {
    emit_offer(recipe, job, job->prologues[input], job_offer_args(job, input), input,
               (Walk){.name = name, .role = ROLE_PROLOGUE, .lanes = lanes});
}

void emit_link(Recipe *recipe, const Job *job, int lanes) {
    emit_offer(recipe, job, job->epilogue, job_offer_args(job, 2), job_input_count(job),
               (Walk){.name = "Link", .role = ROLE_LINK, .lanes = lanes});
    recipe->first_arg += job_arg_count(job);
}

int loaded_streams(const Map *offer) {
    int streams = 0;
    for (int i = 0; offer && i < offer->input_count; i++)
        streams += offer->operands[i].kind == OPERAND_MEMORY && offer->operands[i].strides[0];
    return MAX(streams, 1);
}

bool epilogue_is_usable(const Job *job) {
    const Map *map = job->epilogue;
    bool usable = !map || fold_shared_bytes(map, 8, 256) <= MOST_FOLD_BYTES;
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
