// Maps: how each is spread over threads and blocks. kernels/map.cuh runs the result.
#include <stdlib.h>

#include "backends/cuda/emit/emit.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

enum {
    THREADS = 256,
    MAX_LANES = 8,
    LONGEST_SUM = 256, // positions that one accumulator takes, which bounds its rounding error
    SECTOR_BYTES = 32, // the least that is moved from or to memory
};

// Found by timing.
enum {
    LONG_PROGRAM = 48,           // instructions: a longer map has no registers left to load several positions ahead
    LONG_ROW = 64,               // vectors: a row this long may be looped over, to load what is the same along it once
    BLOCKS_PER_PROCESSOR = 3,    // an elementwise map wants this many before threads take more than one position
    WAVES_BEFORE_TRIPS = 6,      // and this many times as many before they take more than one batch
    MOST_POSITIONS = 4,          // that a thread then takes
    MOST_POSITIONS_HOISTED = 16, // the same if it loads values for its column beforehand
    SHORT_ROW_REDUCTION = 4,     // vectors: one thread reduces up to this many along the last axis
    SHORT_COLUMN_REDUCTION = 16, // or this many down the others
    BATCHES_WORTH_A_SPLIT = 3,   // a thread that has no more than this is faster than merging the totals of two blocks
    MEDIUM_TENSOR_BYTES = 6 << 20, // above this, a reducing block is two sectors wide
    LARGE_TENSOR_BYTES = 32 << 20, // and above this, four
};
#define ODD_WIDTH_EFFICIENCY 0.8 // an odd width splits sectors between blocks
#define LEAST_GAIN 1.05          // for which a narrower block is chosen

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
    int batch;                  // looped positions that a thread loads before it computes any
    int streams, element_bytes; // of the operands that cover the whole map: how many are read, and the widest
} MapLaunch;

static bool is_stream(const Map *map, const Operand *operand) {
    bool covers = operand->kind == OPERAND_MEMORY && !operand->reduce;
    for (int axis = 0; axis < map->rank; axis++)
        covers &= map->shape[axis] == 1 || operand->strides[axis] != 0;
    return covers;
}

static void choose_lanes(MapLaunch *launch, bool is_one_of_several) {
    const Map *map = launch->map;
    launch->element_bytes = 1;
    for (int i = 0; i < map_operand_count(map); i++)
        if (is_stream(map, &map->operands[i])) {
            launch->element_bytes = MAX(launch->element_bytes, dtype_size(map->operands[i].dtype));
            launch->streams += i < map->input_count;
        }
    int lanes = MIN(16 / launch->element_bytes, MAX_LANES);
    while (fold_shared_bytes(map, lanes, THREADS) > MOST_FOLD_BYTES)
        lanes /= 2;
    const int64_t extent = map->shape[map->rank - 1];
    if (!is_one_of_several && shape_product(map->shape, map->rank) <= 4 * THREADS)
        lanes = 1;
    launch->walk.ragged = map->rank == 1 && lanes > 1 && (is_one_of_several || extent % lanes);
    while (!launch->walk.ragged && extent % lanes)
        lanes /= 2;
    launch->walk.lanes = lanes;
    launch->batch = map->length > LONG_PROGRAM || launch->streams > 4 ? 1
                    : launch->streams > 2 && !map_reduces(map)        ? 2
                                                                      : 4;
}

static void assign_axes(MapLaunch *launch, const bool *looped) {
    const Map *map = launch->map;
    Walk *walk = &launch->walk;
    launch->spread.fixed = launch->spread.looped = launch->spread.reduced = 1;
    for (int axis = 0; axis < map->rank; axis++) {
        const int64_t extent = divide_up(map->shape[axis], axis == map->rank - 1 ? walk->lanes : 1);
        if (looped[axis]) {
            walk->looped[walk->looped_count++] = axis;
            launch->spread.looped *= extent;
            launch->spread.reduced *= map->shape[axis];
        } else {
            walk->fixed[walk->fixed_count++] = axis;
            launch->spread.fixed *= extent;
        }
    }
    launch->loop_is_fastest = looped[map->rank - 1];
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
                           (columns % 2 && columns < count ? ODD_WIDTH_EFFICIENCY : 1);
        if (use > LEAST_GAIN * best_use) {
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
static bool follow_transposed(MapLaunch *launch) {
    const Map *map = launch->map;
    Walk *walk = &launch->walk;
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

static void spread_elementwise(MapLaunch *launch, int64_t blocks_wanted) {
    const Map *map = launch->map;
    Spread *spread = &launch->spread;
    int per_row = 0, per_column = 0;
    count_broadcasts(map, &per_row, &per_column);
    const bool along_rows =
        map->rank == 1 || (per_row > per_column && map->shape[map->rank - 1] >= (int64_t)LONG_ROW * launch->walk.lanes);
    bool looped[MAX_RANK] = {0};
    for (int axis = 0; axis < map->rank; axis++)
        looped[axis] = (axis == map->rank - 1) == along_rows;
    assign_axes(launch, looped);

    int64_t columns;
    if (along_rows)
        columns = map->rank == 1 ? 1 : THREADS / MIN(power_of_two_from(spread->looped / launch->batch), THREADS);
    else if (follow_transposed(launch))
        columns = MIN(spread->fixed, MAX(MIN(2 * SECTOR_BYTES / (launch->walk.lanes * launch->element_bytes), 16),
                                         THREADS / spread->looped));
    else
        columns = best_columns(spread->fixed, MAX(16, THREADS / spread->looped), THREADS, THREADS);
    set_block(spread, columns, THREADS / columns);

    // Filling the GPU with blocks comes first. Beyond that, more positions for each thread amortise its set-up.
    const int64_t blocks = spread->groups * divide_up(spread->looped, spread->rows);
    const int64_t batch = MAX(1, MIN(launch->batch, blocks / blocks_wanted));
    const int64_t trips = MAX(1, MIN(per_column ? MOST_POSITIONS_HOISTED / batch : MOST_POSITIONS / batch,
                                     blocks / batch / (WAVES_BEFORE_TRIPS * blocks_wanted)));
    spread->advance = spread->span = spread->rows * batch;
    spread->reach = spread->jump = spread->span * trips;
    spread->splits = divide_up(spread->looped, spread->jump);
}

// ---- With reductions ----

static void shape_reducing_block(MapLaunch *launch) {
    Spread *spread = &launch->spread;
    const int64_t enough_threads = (int64_t)BUSY_THREADS * launch->processors, most = THREADS / launch->walk.lanes;
    const bool is_short = spread->looped <= (launch->loop_is_fastest ? SHORT_ROW_REDUCTION : SHORT_COLUMN_REDUCTION);
    const bool is_wide = !launch->loop_is_fastest && spread->fixed >= enough_threads && spread->looped <= LONGEST_SUM;
    if (launch->walk.fixed_count && (is_short || is_wide)) {
        launch->walk.alone = true;
        set_block(spread, THREADS, 1);
    } else if (launch->loop_is_fastest) {
        const int64_t share = spread->fixed * spread->looped > enough_threads ? 2LL * launch->batch : 1;
        const int64_t rows = launch->walk.fixed_count ? power_of_two_from(spread->looped / share) : THREADS;
        set_block(spread, THREADS / MAX(MIN(rows, THREADS), 4), MAX(MIN(rows, THREADS), 4));
    } else {
        // The last block of a group merges the others' totals. For a small tensor that dominates, so blocks are narrow.
        const int64_t vector_bytes = (int64_t)launch->walk.lanes * launch->element_bytes;
        const int64_t bytes = spread->fixed * spread->looped * vector_bytes;
        int64_t columns = MIN(most, (bytes > LARGE_TENSOR_BYTES    ? 4
                                     : bytes > MEDIUM_TENSOR_BYTES ? 2
                                                                   : 1) *
                                        SECTOR_BYTES / vector_bytes);
        while (columns < most && spread->fixed / columns >= 2LL * launch->processors)
            columns *= 2;
        columns = best_columns(spread->fixed, columns / 2 + 1, MIN(most, columns * 3 / 2), THREADS);
        set_block(spread, columns, THREADS / columns);
    }
}

static void spread_reduction(MapLaunch *launch) {
    const Map *map = launch->map;
    Spread *spread = &launch->spread;
    const Operand *output = &map->operands[map->input_count];
    while (!output->reduce)
        output++;
    bool looped[MAX_RANK] = {0};
    for (int axis = 0; axis < map->rank; axis++)
        looped[axis] = output->strides[axis] == 0;
    if (!looped[0] && launch->walk.ragged) { // nothing is reduced after all
        launch->walk.ragged = false;
        launch->walk.lanes = 1;
    }
    assign_axes(launch, looped);
    shape_reducing_block(launch);

    // Split only so far that all blocks still run at once, or else to keep each sum short.
    const int64_t per_thread = divide_up(spread->looped, spread->rows);
    int64_t splits = MAX(1, MIN(2LL * launch->processors / spread->groups, divide_up(per_thread, launch->batch)));
    splits = per_thread <= (int64_t)BATCHES_WORTH_A_SPLIT * launch->batch
                 ? 1
                 : splits * divide_up(per_thread, splits * LONGEST_SUM);
    spread->splits = launch->walk.alone || spread->groups > COUNTER_COUNT ? 1 : splits;
    spread->jump = spread->span = spread->rows * launch->batch;
    spread->advance = spread->span * spread->splits;
    spread->reach = spread->looped;
}

// ---- Kernels ----

static void write_recipe(const Gpu *gpu, const Job *job, const Map *map, Recipe *recipe) {
    const int map_count = job->map_count;
    MapLaunch launch = {.map = map, .processors = gpu->processors, .walk = {.name = "Body", .sizes = &recipe->sizes}};
    *recipe = (Recipe){.name = map_reduces(map) ? "reduce" : "map",
                       .template = source_map,
                       .arg_count = map_operand_count(map),
                       .threads = THREADS,
                       .start = job->modes.tune ? START_NOW : START_WITH_NEXT};
    for (int i = 0; i < recipe->arg_count; i++)
        launch.walk.args[i] = i;
    choose_lanes(&launch, map_count > 1);
    launch.walk.unordered = fold_may_be_unordered(map, &job->modes);
    if (map_reduces(map))
        spread_reduction(&launch);
    else
        spread_elementwise(&launch, divide_up((int64_t)BLOCKS_PER_PROCESSOR * gpu->processors, map_count));

    const Spread *spread = &launch.spread;
    memcpy(recipe->sizes.values, spread, sizeof *spread);
    recipe->sizes.count = sizeof *spread / sizeof(int64_t);
    recipe->grid[0] = (unsigned)(spread->groups * spread->splits);
    if (map_reduces(map) && !launch.walk.alone) {
        const int lanes = launch.loop_is_fastest ? 1 : launch.walk.lanes;
        recipe->shared_bytes = fold_shared_bytes(map, lanes, THREADS);
        fold_reserve(recipe, map, &launch.walk, spread->groups, spread->splits, spread->columns * lanes);
    }
    text_add(&recipe->definitions, "typedef %s offset;\nenum { BATCH = %d, LOOP_IS_FASTEST = %d, ENTRY_ARGS = %d };\n",
             map_needs_wide_offsets(map) ? "i64" : "i32", launch.batch, launch.loop_is_fastest, recipe->arg_count);
    emit_map(&recipe->definitions, map, &launch.walk);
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
    const int most = (most_words(gpu) - SYSTEM_WORDS) / map_operand_count(job->maps);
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
