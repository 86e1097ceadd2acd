// Maps: how each is spread over threads and blocks. kernels/map.cuh runs the result.
#include <stdlib.h>

#include "backends/cuda/emit/emit.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum {
    THREADS = 256,
    MAX_LANES = 8,
    LONGEST_SUM = 256, // positions that one accumulator takes, which bounds its rounding error
    SECTOR_BYTES = 32,
};

// A block is `columns` fixed by `rows` looped positions. Block `split` of a group starts at looped position
// split * jump, takes `span` at a time, moves on by `advance`, and stops after `reach`. In the order of map.cuh.
typedef struct {
    int64_t fixed, looped, columns, rows, groups, splits, span, jump, advance, reach, reduced;
} Spread;

typedef struct {
    const Map *map;
    int processors;
    Walk walk;
    Spread spread;
    bool loop_is_fastest;
    int batch, streams, element_bytes; // of the operands that cover the whole map: how many are read, and the widest
} Layout;

static bool is_stream(const Map *map, const Operand *operand) {
    bool covers = operand->kind == OPERAND_MEMORY && !operand->reduce;
    for (int axis = 0; axis < map->rank; axis++)
        covers &= map->shape[axis] == 1 || operand->strides[axis] != 0;
    return covers;
}

static void choose_lanes(Layout *layout, bool is_one_of_several) {
    const Map *map = layout->map;
    layout->element_bytes = 1;
    for (int i = 0; i < map_operand_count(map); i++)
        if (is_stream(map, &map->operands[i])) {
            layout->element_bytes = MAX(layout->element_bytes, dtype_size(map->operands[i].dtype));
            layout->streams += i < map->input_count;
        }
    int lanes = MIN(16 / layout->element_bytes, MAX_LANES);
    while (fold_shared_bytes(map, lanes, THREADS) > 32 << 10)
        lanes /= 2;
    const int64_t extent = map->shape[map->rank - 1];
    if (!is_one_of_several && shape_product(map->shape, map->rank) <= 4 * THREADS)
        lanes = 1;
    layout->walk.ragged = map->rank == 1 && lanes > 1 && (is_one_of_several || extent % lanes);
    while (!layout->walk.ragged && extent % lanes)
        lanes /= 2;
    layout->walk.lanes = lanes;
    layout->batch = map->length > 48 || layout->streams > 4 ? 1 : layout->streams > 2 && !map_reduces(map) ? 2 : 4;
}

static void assign_axes(Layout *layout, const bool *looped) {
    const Map *map = layout->map;
    Walk *walk = &layout->walk;
    layout->spread.fixed = layout->spread.looped = layout->spread.reduced = 1;
    for (int axis = 0; axis < map->rank; axis++) {
        const int64_t extent = divide_up(map->shape[axis], axis == map->rank - 1 ? walk->lanes : 1);
        if (looped[axis]) {
            walk->looped[walk->looped_count++] = axis;
            layout->spread.looped *= extent;
            layout->spread.reduced *= map->shape[axis];
        } else {
            walk->fixed[walk->fixed_count++] = axis;
            layout->spread.fixed *= extent;
        }
    }
    layout->loop_is_fastest = looped[map->rank - 1];
}

static int64_t power_of_two_from(int64_t value) {
    int64_t power = 1;
    while (power < value)
        power *= 2;
    return power;
}

int64_t best_columns(int64_t count, int64_t fewest, int64_t most, int threads) {
    int64_t best = MIN(count, most);
    double best_use = 0;
    for (int64_t columns = best; columns >= fewest; columns--) {
        const double use = (double)count / (double)round_up(count, columns) * (double)(threads - threads % columns) *
                           (columns % 2 && columns < count ? 0.8 : 1); // an odd width splits sectors between blocks
        if (use > 1.05 * best_use) {
            best = columns;
            best_use = use;
        }
    }
    return best;
}

static void set_block(Spread *spread, int64_t columns, int64_t rows) {
    spread->columns = columns;
    spread->rows = rows;
    spread->groups = divide_up(spread->fixed, columns);
}

// ---- Without reductions ----

// Where an operand's memory runs along another axis than the last, the loop follows it. True if it runs far enough
// that a block should be a tile, whose sides each cover whole sectors.
static bool follow_transposed(Layout *layout) {
    const Map *map = layout->map;
    Walk *walk = &layout->walk;
    for (const Operand *operand = map->operands; operand < map->operands + map_operand_count(map); operand++) {
        const int64_t *strides = operand->strides, across = llabs(strides[map->rank - 1]);
        if (!is_stream(map, operand) || across <= 1)
            continue;
        for (int i = 1; i < walk->looped_count; i++)
            for (int j = i; j > 0 && llabs(strides[walk->looped[j - 1]]) < llabs(strides[walk->looped[j]]); j--) {
                const int axis = walk->looped[j];
                walk->looped[j] = walk->looped[j - 1];
                walk->looped[j - 1] = axis;
            }
        return across * dtype_size(operand->dtype) >= SECTOR_BYTES &&
               llabs(strides[walk->looped[walk->looped_count - 1]]) < across;
    }
    return false;
}

// Counts the inputs that are the same all along the last axis, and those that change along it alone.
static void count_broadcasts(const Map *map, int *per_row, int *per_column) {
    for (int i = 0; i < map->input_count; i++) {
        bool by_row = false;
        for (int axis = 0; axis < map->rank - 1; axis++)
            by_row |= map->operands[i].strides[axis] != 0;
        const bool by_column = map->operands[i].strides[map->rank - 1] != 0;
        *per_row += by_row && !by_column;
        *per_column += by_column && !by_row && map->rank > 1;
    }
}

static void spread_elementwise(Layout *layout, int64_t blocks_wanted) {
    const Map *map = layout->map;
    Spread *spread = &layout->spread;
    int per_row = 0, per_column = 0;
    count_broadcasts(map, &per_row, &per_column);
    const bool along_rows =
        map->rank == 1 || (per_row > per_column && map->shape[map->rank - 1] >= 64LL * layout->walk.lanes);
    bool looped[MAX_RANK] = {0};
    for (int axis = 0; axis < map->rank; axis++)
        looped[axis] = (axis == map->rank - 1) == along_rows;
    assign_axes(layout, looped);

    int64_t columns;
    if (along_rows)
        columns = map->rank == 1 ? 1 : THREADS / MIN(power_of_two_from(spread->looped / layout->batch), THREADS);
    else if (follow_transposed(layout))
        columns = MIN(spread->fixed, MAX(MIN(2 * SECTOR_BYTES / (layout->walk.lanes * layout->element_bytes), 16),
                                         THREADS / spread->looped));
    else
        columns = best_columns(spread->fixed, MAX(16, THREADS / spread->looped), THREADS, THREADS);
    set_block(spread, columns, THREADS / columns);

    // A thread takes more positions only once there are blocks enough, and several batches to spread its set-up.
    const int64_t blocks = spread->groups * divide_up(spread->looped, spread->rows);
    const int64_t batch = MAX(1, MIN(layout->batch, blocks / blocks_wanted));
    const int64_t trips = MAX(1, MIN(per_column ? 16 / batch : 4 / batch, blocks / batch / (6 * blocks_wanted)));
    spread->advance = spread->span = spread->rows * batch;
    spread->reach = spread->jump = spread->span * trips;
    spread->splits = divide_up(spread->looped, spread->jump);
}

// ---- With reductions ----

static void shape_reducing_block(Layout *layout) {
    Spread *spread = &layout->spread;
    const int64_t enough_threads = 512LL * layout->processors, most = THREADS / layout->walk.lanes;
    const bool is_short = spread->looped <= (layout->loop_is_fastest ? 4 : 16);
    const bool is_wide = !layout->loop_is_fastest && spread->fixed >= enough_threads && spread->looped <= LONGEST_SUM;
    if (layout->walk.fixed_count && (is_short || is_wide)) {
        layout->walk.alone = true;
        set_block(spread, THREADS, 1);
    } else if (layout->loop_is_fastest) {
        const int64_t share = spread->fixed * spread->looped > enough_threads ? 2LL * layout->batch : 1;
        const int64_t rows = layout->walk.fixed_count ? power_of_two_from(spread->looped / share) : THREADS;
        set_block(spread, THREADS / MAX(MIN(rows, THREADS), 4), MAX(MIN(rows, THREADS), 4));
    } else {
        // Narrow blocks leave the last of a group less to merge, which is most of the time for a small tensor.
        const int64_t vector_bytes = (int64_t)layout->walk.lanes * layout->element_bytes;
        const int64_t bytes = spread->fixed * spread->looped * vector_bytes;
        int64_t columns = MIN(most, (bytes > 32 << 20 ? 4 : bytes > 6 << 20 ? 2 : 1) * SECTOR_BYTES / vector_bytes);
        while (columns < most && spread->fixed / columns >= 2LL * layout->processors)
            columns *= 2;
        columns = best_columns(spread->fixed, columns / 2 + 1, MIN(most, columns * 3 / 2), THREADS);
        set_block(spread, columns, THREADS / columns);
    }
}

static void spread_reduction(Layout *layout) {
    const Map *map = layout->map;
    Spread *spread = &layout->spread;
    const Operand *output = &map->operands[map->input_count];
    while (!output->reduce)
        output++;
    bool looped[MAX_RANK] = {0};
    for (int axis = 0; axis < map->rank; axis++)
        looped[axis] = output->strides[axis] == 0;
    if (!looped[0] && layout->walk.ragged) { // nothing is reduced after all
        layout->walk.ragged = false;
        layout->walk.lanes = 1;
    }
    assign_axes(layout, looped);
    shape_reducing_block(layout);

    // All blocks run at once. Handing totals over costs more than a few batches do.
    const int64_t per_thread = divide_up(spread->looped, spread->rows);
    int64_t splits = MAX(1, MIN(2LL * layout->processors / spread->groups, divide_up(per_thread, layout->batch)));
    splits = per_thread <= 3LL * layout->batch ? 1 : splits * divide_up(per_thread, splits * LONGEST_SUM);
    spread->splits = layout->walk.alone || spread->groups > COUNTER_COUNT ? 1 : splits;
    spread->jump = spread->span = spread->rows * layout->batch;
    spread->advance = spread->span * spread->splits;
    spread->reach = spread->looped;
}

// ---- Kernels ----

static void write_recipe(const Gpu *gpu, const Job *job, const Map *map, Recipe *recipe) {
    const int map_count = job->map_count;
    Layout layout = {.map = map, .processors = gpu->processors, .walk = {.name = "Body", .sizes = &recipe->sizes}};
    *recipe = (Recipe){.name = map_reduces(map) ? "reduce" : "map",
                       .template = source_map,
                       .arg_count = map_operand_count(map),
                       .threads = THREADS,
                       .start = job->modes.tune ? START_NOW : START_WITH_NEXT};
    for (int i = 0; i < recipe->arg_count; i++)
        layout.walk.args[i] = i;
    choose_lanes(&layout, map_count > 1);
    layout.walk.unordered = fold_may_be_unordered(map, &job->modes);
    if (map_reduces(map))
        spread_reduction(&layout);
    else
        spread_elementwise(&layout, divide_up(3LL * gpu->processors, map_count));

    const Spread *spread = &layout.spread;
    memcpy(recipe->sizes.values, spread, sizeof *spread);
    recipe->sizes.count = sizeof *spread / sizeof(int64_t);
    recipe->grid[0] = (unsigned)(spread->groups * spread->splits);
    if (map_reduces(map) && !layout.walk.alone) {
        const int lanes = layout.loop_is_fastest ? 1 : layout.walk.lanes;
        recipe->shared_bytes = fold_shared_bytes(map, lanes, THREADS);
        fold_reserve(recipe, map, &layout.walk, spread->groups, spread->splits, spread->columns * lanes);
    }
    text_add(&recipe->definitions, "typedef %s offset;\nenum { BATCH = %d, LOOP_IS_FASTEST = %d, ENTRY_ARGS = %d };\n",
             map_needs_wide_offsets(map) ? "i64" : "i32", layout.batch, layout.loop_is_fastest, recipe->arg_count);
    emit_map(&recipe->definitions, map, &layout.walk);
}

// One launch for the maps `members`, whose recipes have equal sources. Its table gives each block its map and its
// number within that map, and then holds the sizes of every map.
static bk_error *add_shared_launch(Gpu *gpu, Recipe *recipes, const int *members, int count, Kernel *sequence) {
    Recipe *shared = &recipes[members[0]];
    const int entry_args = shared->arg_count, entry_sizes = shared->sizes.count;
    size_t blocks = 0;
    for (int i = 0; i < count; i++)
        blocks += recipes[members[i]].grid[0];
    const size_t words = blocks + (size_t)count * (size_t)entry_sizes;
    int64_t *table = malloc(words * sizeof *table), *place = table;
    Route *routes = malloc((size_t)count * (size_t)entry_args * sizeof *routes);
    bk_error *error = table && routes ? NULL : out_of_memory();
    for (int i = 0; i < count && table && routes; i++) {
        for (int64_t block = 0; block < recipes[members[i]].grid[0]; block++)
            *place++ = block << 32 | i;
        memcpy(table + blocks + (size_t)i * (size_t)entry_sizes, recipes[members[i]].sizes.values,
               (size_t)entry_sizes * sizeof *table);
        for (int a = 0; a < entry_args; a++)
            routes[i * entry_args + a] = (Route){members[i] * entry_args + a};
    }
    if (count > 1) {
        text_add(&shared->definitions, "#define ENTRY_SIZES %d\n", entry_sizes);
        shared->name = "maps";
        shared->arg_count *= count;
        shared->sizes.count = 0;
        shared->grid[0] = (unsigned)blocks;
        shared->table = table;
        shared->table_bytes = words * sizeof *table;
    }
    Kernel *kernel;
    if (!error && !(error = generated_new(gpu, shared, &kernel)))
        error = sequence_add(sequence, kernel, routes, count * entry_args);
    free(table);
    free(routes);
    return error;
}

static bk_error *group_maps(Gpu *gpu, const Job *job, Recipe *recipes, int *members, Kernel *sequence) {
    const int count = job->map_count;
    for (int i = 0; i < count; i++) {
        write_recipe(gpu, job, &job->maps[i], &recipes[i]);
        if (recipes[i].definitions.failed)
            return out_of_memory();
    }
    const int most = (MAX_WORDS - SYSTEM_WORDS) / map_operand_count(job->maps);
    for (int first = 0; first < count; first++) {
        const Text *source = &recipes[first].definitions;
        int found = 0;
        for (int i = first; source->chars && i < count && found < most; i++)
            if (strcmp(source->chars, text_chars(&recipes[i].definitions)) == 0)
                members[found++] = i;
        if (found)
            TRY(add_shared_launch(gpu, recipes, members, found, sequence));
        for (int i = 0; i < found; i++)
            text_free(&recipes[members[i]].definitions);
    }
    return NULL;
}

bk_error *gpu_prepare_maps(Gpu *gpu, const Job *job, Kernel **kernel) {
    const int count = job->map_count;
    if (count == 1) {
        Recipe recipe;
        write_recipe(gpu, job, job->maps, &recipe);
        return generated_new(gpu, &recipe, kernel);
    }
    Recipe *recipes = calloc((size_t)count, sizeof *recipes);
    int *members = calloc((size_t)count, sizeof *members);
    Kernel *sequence = NULL;
    bk_error *error = recipes && members ? sequence_new(true, &sequence) : out_of_memory();
    if (!error)
        error = group_maps(gpu, job, recipes, members, sequence);
    for (int i = 0; recipes && i < count; i++)
        text_free(&recipes[i].definitions);
    free(recipes);
    free(members);
    *kernel = sequence;
    return keep_unless(error, kernel);
}
