// Row maps. A task takes a block of rows through all stages while it is in the core's cache. An operand whose rows are
// not evenly spaced, such as rolled windows, is copied to or from scratch memory.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/jobs.h"
#include "backends/cpu/map/program.h"
#include "backends/cpu/map/rows/stages.h"
#include "backends/rows.h"

enum {
    BLOCK_ELEMENTS = 24 << 10,
    LEAST_SUMMED_ROWS = 16, // in a block, so that its sums of columns are small beside it
};

typedef struct {
    enum { IN_PLACE, IN_SCRATCH, IN_WORKSPACE } where; // the workspace holds each block's sums of columns
    size_t offset;                                     // in the scratch memory or the workspace
    int64_t block_step;                                // as in a Span
} Place;

typedef struct {
    Kernel *whole, *last; // the last block may be shorter, and otherwise has no kernel of its own
    int operand_count;
    uint8_t places[MAP_MAX_OPERANDS];
} Stage;

typedef struct {
    Kernel base;
    Map map;
    Rotations rotations;
    int threads, stage_count, place_count;
    int64_t block_rows, blocks;
    Place places[MAX_PLACES];
    Stage stages[MAX_STAGES];
    Kernel *total; // of the sums of columns
    size_t total_workspace_at, workers_at, worker_bytes, stage_workspace_at;
} RowKernel;

typedef struct {
    const RowKernel *kernel;
    const Launch *launch;
    Scratch scratch;
} Call;

// How many rows from `row` on are evenly spaced, and the offset of the first.
static int64_t find_run(const RowKernel *kernel, const Operand *operand, int64_t row, int64_t *offset) {
    const Map *map = &kernel->map;
    int64_t count = INT64_MAX, index[MAX_RANK];
    for (int i = 0; operand->rotated && i < kernel->rotations.count; i++) {
        const Rotation turn = kernel->rotations.items[i];
        const int64_t from = row % turn.period,
                      to = from + turn.shift - (from + turn.shift < turn.period ? 0 : turn.period);
        count = MIN(count, turn.period - MAX(from, to));
        row += to - from;
    }
    row_index(map, row, index);
    *offset = 0;
    for (int axis = 0; axis < map->rank - 1; axis++)
        *offset += index[axis] * operand->strides[axis];
    return MIN(count, map->shape[map->rank - 2] - index[map->rank - 2]);
}

// Copies an input's rows to `block`, or an output's from it.
static void move_rows(const RowKernel *kernel, int number, Arg arg, int64_t first, int64_t end, char *block) {
    const Map *map = &kernel->map;
    const Operand *operand = &map->operands[number];
    const int64_t length = varies_along_row(map, operand) ? row_length(map) : 1, size = dtype_size(operand->dtype);
    const int64_t stride = operand->strides[map->rank - 2];
    for (int64_t row = first, offset; row < end;) {
        const int64_t count = MIN(find_run(kernel, operand, row, &offset), end - row);
        const int64_t together = stride == length && operand->kind == OPERAND_MEMORY ? count : 1;
        const size_t bytes = (size_t)(together * length * size);
        for (int64_t i = 0; i < count; i += together, offset += stride, block += bytes) {
            if (operand->kind == OPERAND_INDEX)
                for (int64_t column = 0; column < length; column++)
                    ((uint64_t *)block)[column] =
                        (uint64_t)arg.integer + (uint64_t)(offset + column * operand->strides[map->rank - 1]);
            else if (number < map->input_count)
                memcpy(block, (char *)arg.pointer + offset * size, bytes);
            else
                memcpy((char *)arg.pointer + offset * size, block, bytes);
        }
        row += count;
    }
}

static void run_block(void *context, int64_t block, int worker) {
    const Call *call = context;
    const RowKernel *kernel = call->kernel;
    const Map *map = &kernel->map;
    const Arg *given = call->launch->args;
    char *scratch = scratch_of_worker(call->scratch, worker);
    const int64_t first = block * kernel->block_rows, end = MIN(first + kernel->block_rows, row_count(map));
    Arg places[MAX_PLACES], args[MAP_MAX_OPERANDS];
    for (int i = 0; i < kernel->place_count; i++) {
        const Place *place = &kernel->places[i];
        if (place->where == IN_PLACE)
            places[i].integer = (int64_t)((uint64_t)given[i].integer + (uint64_t)(block * place->block_step));
        else
            places[i].pointer = (place->where == IN_SCRATCH ? scratch : (char *)call->launch->workspace) +
                                place->offset + block * place->block_step;
        if (i < map->input_count && place->where == IN_SCRATCH)
            move_rows(kernel, i, given[i], first, end, places[i].pointer);
    }
    for (const Stage *stage = kernel->stages; stage < kernel->stages + kernel->stage_count; stage++) {
        const Kernel *own = end - first < kernel->block_rows ? stage->last : stage->whole;
        for (int i = 0; i < stage->operand_count; i++)
            args[i] = places[stage->places[i]];
        release(own->run(own, &(Launch){args, scratch + kernel->stage_workspace_at})); // it checks no index
    }
    FOR_OUTPUTS(i, map)
    if (kernel->places[i].where == IN_SCRATCH)
        move_rows(kernel, i, given[i], first, end, places[i].pointer);
}

static bk_error *run(const Kernel *base, const Launch *launch) {
    const RowKernel *kernel = (const RowKernel *)base;
    char *workspace = launch->workspace;
    Call call = {kernel, launch, scratch_borrow(kernel->threads, kernel->worker_bytes, workspace + kernel->workers_at)};
    parallel_for(kernel->threads, kernel->blocks, run_block, &call);
    scratch_return(call.scratch);
    if (!kernel->total)
        return NULL;
    Arg args[MAP_MAX_OPERANDS];
    int count = 0;
    for (int is_output = 0; is_output < 2; is_output++)
        FOR_OUTPUTS(i, &kernel->map)
    if (kernel->map.operands[i].reduce)
        args[count++] = is_output ? launch->args[i] : (Arg){workspace + kernel->places[i].offset};
    return kernel->total->run(kernel->total, &(Launch){args, workspace + kernel->total_workspace_at});
}

static void destroy(void *object) {
    RowKernel *kernel = object;
    for (int i = 0; i < kernel->stage_count; i++) {
        release(kernel->stages[i].whole);
        release(kernel->stages[i].last);
    }
    release(kernel->total);
    free(kernel);
}

// ---- Preparing ----

static void cut_blocks(RowKernel *kernel, int threads) {
    const int64_t rows = row_count(&kernel->map), elements = rows * row_length(&kernel->map);
    kernel->threads = spread_work(threads, elements, BLOCK_ELEMENTS / 4).threads;
    kernel->block_rows = divide_up(rows, round_up(divide_up(elements, BLOCK_ELEMENTS), kernel->threads));
    if (map_reduces(&kernel->map))
        kernel->block_rows = MAX(kernel->block_rows, MIN(rows, LEAST_SUMMED_ROWS));
    kernel->blocks = divide_up(rows, kernel->block_rows);
}

static bool is_evenly_spaced(const Map *map, const Operand *operand) {
    for (int axis = 0; axis < map->rank - 2; axis++)
        if (operand->strides[axis] != operand->strides[axis + 1] * map->shape[axis + 1])
            return false;
    return !operand->rotated;
}

static Place in_scratch(RowKernel *kernel, const Operand *dense) {
    const int64_t bytes = kernel->block_rows * dense->strides[0] * dtype_size(dense->dtype);
    return (Place){IN_SCRATCH, reserve_bytes(&kernel->worker_bytes, (size_t)bytes)};
}

// Gives each operand its place, and makes `block` the map over one block in those places.
static void place_operands(RowKernel *kernel, Map *block) {
    const Map *map = &kernel->map;
    const int64_t length = row_length(map);
    *block = *map;
    block->rank = 2;
    block->shape[0] = kernel->block_rows;
    block->shape[1] = length;
    for (int i = 0; i < map_operand_count(map); i++) {
        const Operand *whole = &map->operands[i];
        const DType dtype = whole->reduce ? output_lane(map, i) : whole->dtype;
        const bool by_row = varies_by_row(map, whole), along = varies_along_row(map, whole);
        Operand *part = &block->operands[i];
        *part = (Operand){
            whole->kind,       dtype,
            dtype_size(dtype), whole->reduce,
            whole->value,      .strides = {by_row ? whole->strides[map->rank - 2] : 0, whole->strides[map->rank - 1]}};
        if (whole->reduce) {
            const int64_t bytes = length * dtype_size(dtype);
            kernel->places[i] = (Place){
                IN_WORKSPACE, reserve_bytes(&kernel->base.workspace_bytes, (size_t)(kernel->blocks * bytes)), bytes};
        } else if (by_row && !is_evenly_spaced(map, whole)) {
            part->kind = OPERAND_MEMORY;
            part->strides[0] = along ? length : 1;
            part->strides[1] = along;
            kernel->places[i] = in_scratch(kernel, part);
        } else {
            kernel->places[i] =
                (Place){IN_PLACE, 0, operand_span(part, part->strides[0] * kernel->block_rows, 0).row_step};
        }
    }
}

static bk_error *prepare_map(const Map *map, int threads, size_t *workspace_bytes, Kernel **kernel) {
    TRY(prepare_maps(&(Job){.kind = JOB_MAP, .modes.threads = threads, .map_count = 1, .maps = map}, kernel));
    *workspace_bytes = MAX(*workspace_bytes, (*kernel)->workspace_bytes);
    return NULL;
}

static bk_error *prepare_stages(RowKernel *kernel, RowStages *stages) {
    const int64_t last_rows = row_count(&kernel->map) % kernel->block_rows;
    size_t stage_bytes = 0, total_bytes = 0;
    Map block;
    place_operands(kernel, &block);
    split_row_map(&block, stages);
    for (kernel->place_count = map_operand_count(&block); kernel->place_count < stages->place_count;
         kernel->place_count++)
        kernel->places[kernel->place_count] = in_scratch(kernel, &stages->places[kernel->place_count]);
    for (RowStage *split = stages->items; split < stages->items + stages->count; split++) {
        Stage *stage = &kernel->stages[kernel->stage_count++];
        stage->operand_count = map_operand_count(&split->map);
        memcpy(stage->places, split->places, sizeof stage->places);
        TRY(prepare_map(&split->map, 1, &stage_bytes, &stage->whole));
        split->map.shape[0] = last_rows;
        if (last_rows)
            TRY(prepare_map(&split->map, 1, &stage_bytes, &stage->last));
    }
    const Map total = column_sum_map(&kernel->map, kernel->blocks);
    if (total.output_count)
        TRY(prepare_map(&total, kernel->threads, &total_bytes, &kernel->total));
    kernel->stage_workspace_at = reserve_bytes(&kernel->worker_bytes, MAX(stage_bytes, 1));
    kernel->total_workspace_at = reserve_bytes(&kernel->base.workspace_bytes, total_bytes);
    kernel->workers_at = reserve_bytes(&kernel->base.workspace_bytes, (size_t)kernel->threads * kernel->worker_bytes);
    snprintf(kernel->base.algorithm, sizeof kernel->base.algorithm, "%d maps on %" PRId64 " rows", kernel->stage_count,
             kernel->block_rows);
    return NULL;
}

bk_error *prepare_row_map(const Job *job, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy};
    RowKernel *made = object_new(&kind, sizeof *made);
    if (!made)
        return out_of_memory();
    made->base.run = run;
    made->map = *job->maps;
    made->rotations = job->rotations;
    cut_blocks(made, job->modes.threads);
    RowStages *stages = malloc(sizeof *stages);
    bk_error *error = stages ? prepare_stages(made, stages) : out_of_memory();
    free(stages);
    return deliver(&made->base, error, kernel);
}
