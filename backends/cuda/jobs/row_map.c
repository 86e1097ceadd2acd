// Row maps: how many threads share a row, and how the sums of columns are finished. kernels/row_map.cuh runs the
// result.
#include "backends/cuda/emit/emit.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"
#include "backends/rows.h"

enum {
    LEAST_THREADS = 128,
    LARGEST_TEAM = 256,
    LEAST_RUN_BYTES = 64, // that a team loads side by side
    LONGEST_SUM = 256,    // rows that one accumulator takes, which bounds its rounding error
    LEAST_SUM = 4,        // with fewer rows for each team, handing the sums over costs more than the threads gain
    OTHER_REGISTERS = 40, // of a thread, besides those for its lanes
    MOST_RESIDENT_THREADS = 1024,
};

// As in team.cuh.
typedef struct {
    int width, team, parts, threads;
} Teams;

static Teams choose_teams(const Map *map) {
    int element_bytes = 1;
    for (const Operand *operand = map->operands; operand < map->operands + map_operand_count(map); operand++)
        if (operand->kind == OPERAND_MEMORY && varies_along_row(map, operand) && varies_by_row(map, operand))
            element_bytes = MAX(element_bytes, dtype_size(operand->dtype));
    // Each sum of columns takes a register for every lane.
    Teams teams = {.width = MIN(16 / element_bytes, map_reduces(map) ? 4 : 8), .team = 1};
    while (row_length(map) % teams.width)
        teams.width /= 2;
    const int vectors = (int)row_length(map) / teams.width, most_parts = teams.width < 4 ? 8 : 4;
    while (teams.team < MIN(vectors, LARGEST_TEAM) &&
           (teams.team * most_parts < vectors || teams.team * teams.width * element_bytes < LEAST_RUN_BYTES))
        teams.team *= 2;
    teams.parts = (int)divide_up(vectors, teams.team);
    teams.threads = MAX(teams.team, LEAST_THREADS);
    return teams;
}

// How many blocks of a kernel that sums columns leave each thread the registers that it needs.
static int resident_summing_blocks(const Map *map, const Teams *teams) {
    int lane_bytes = 2 * sizeof(float); // for what is being computed
    for (int i = 0; i < map_operand_count(map); i++) {
        const Operand *operand = &map->operands[i];
        if (operand->reduce)
            lane_bytes += dtype_size(output_lane(map, i));
        else if (i < map->input_count && operand->kind == OPERAND_MEMORY && varies_along_row(map, operand))
            lane_bytes += varies_by_row(map, operand) ? 2 * dtype_size(operand->dtype) // this row and the next
                                                      : dtype_size(dtype_lane(operand->dtype));
    }
    const int registers = OTHER_REGISTERS + teams->parts * teams->width * lane_bytes / (int)sizeof(float);
    return MAX(1, MIN(PROCESSOR_REGISTERS / registers, MOST_RESIDENT_THREADS) / teams->threads);
}

static void write_recipe(const Gpu *gpu, const Job *job, Recipe *recipe) {
    const Map *map = job->maps;
    const Teams teams = choose_teams(map);
    const int resident = map_reduces(map) ? resident_summing_blocks(map, &teams) : 1;
    int64_t blocks = divide_up(row_count(map), teams.threads / teams.team);
    if (map_reduces(map)) {
        const int64_t wave = (int64_t)resident * gpu->processors;
        blocks = MIN(divide_up(blocks, LEAST_SUM), wave * divide_up(blocks, wave * LONGEST_SUM));
    }
    *recipe = (Recipe){.name = "row_map",
                       .template = source_row_map,
                       .arg_count = map_operand_count(map),
                       .grid = {(unsigned)blocks},
                       .threads = (unsigned)teams.threads,
                       .start = job->modes.tune ? START_NOW : START_WITH_NEXT};
    if (map_reduces(map) || teams.team > WARP_THREADS)
        recipe->shared_bytes =
            (unsigned)((map_reduces(map) ? teams.threads * teams.width : WARP_THREADS) * sizeof(double));
    add_size(&recipe->sizes, row_count(map));
    text_add(&recipe->definitions,
             "typedef %s offset;\nenum { LENGTH = %d, TEAM = %d, PARTS = %d, WIDTH = %d, SUMS_COLUMNS = %d, "
             "RESIDENT_BLOCKS = %d };\n%s",
             map_needs_wide_offsets(map) ? "i64" : "i32", (int)row_length(map), teams.team, teams.parts, teams.width,
             map_reduces(map), resident, source_team);
    emit_row_map(&recipe->definitions, job, teams.width, &recipe->sizes);
}

// The row map leaves one row of sums for each of its `blocks` in the workspace, and an ordinary map adds those up.
static bk_error *add_stages(Gpu *gpu, const Job *job, Kernel *rows, int64_t blocks, Kernel *sequence) {
    const Map *map = job->maps;
    const Map total = column_sum_map(map, blocks);
    Route routes[MAP_MAX_OPERANDS], total_routes[MAP_MAX_OPERANDS];
    for (int i = 0, sum = 0; i < map_operand_count(map); i++) {
        routes[i] = (Route){i};
        if (!map->operands[i].reduce)
            continue;
        total_routes[total.input_count + sum] = routes[i];
        total_routes[sum++] = routes[i] =
            sequence_reserve(sequence, (size_t)(blocks * row_length(map) * dtype_size(output_lane(map, i))));
    }
    TRY(sequence_add(sequence, rows, routes, map_operand_count(map)));
    Kernel *kernel;
    TRY(gpu_prepare_maps(gpu, &(Job){.kind = JOB_MAP, .modes = job->modes, .map_count = 1, .maps = &total}, &kernel));
    return sequence_add(sequence, kernel, total_routes, map_operand_count(&total));
}

bk_error *gpu_prepare_row_map(Gpu *gpu, const Job *job, Kernel **kernel) {
    Recipe recipe;
    write_recipe(gpu, job, &recipe);
    if (!map_reduces(job->maps))
        return generated_new(gpu, &recipe, kernel);
    Kernel *rows;
    TRY(generated_new(gpu, &recipe, &rows));
    bk_error *error = sequence_new(false, kernel);
    if (error) {
        release(rows);
        return error;
    }
    return keep_unless(add_stages(gpu, job, rows, recipe.grid[0], *kernel), kernel);
}
