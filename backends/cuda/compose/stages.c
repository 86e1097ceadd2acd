#include "backends/cuda/compose/stages.h"

#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"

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

// The map kernel expects dense axes to be merged, but an epilogue always has two.
static void merge_axes(Map *map) {
    if (map->shape[1] > 1 && !axes_merge(map, 0, 1))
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
