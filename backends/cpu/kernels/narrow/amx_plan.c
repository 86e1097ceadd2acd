// Cuts a product into AMX's tiles, and estimates whether that pays.
#include "backends/cpu/kernels/narrow/amx.h"

// In cycles. The first three are Intel's figures for Sapphire Rapids. The others are cautious guesses.
enum {
    CONFIGURING = 204 + 13, // and releasing
    PRODUCT_LATENCY = 52,
    LOAD_LATENCY = 45,
    PLANNING = 200,
    LOADED_ROW = 2, // from the second-level cache. Loads then take twice as long as the products that they feed
    STORED_ROW = 1,
    COPIED_ROW = 3,
    TRANSPOSED_TILE = 6 * LANES,
    PICKED_WORD = 2,
    VECTOR_CALL = 80,
    FINISHED_VECTOR = 2,
    RELOADED_VECTOR = 1,
};

typedef struct {
    int64_t rows, vectors, depth;
    int vector_cost;
} Work;

// At best, which is at two multiply-adds a cycle.
static int64_t vector_cycles(const Work *work, int64_t depth) {
    return work->rows * work->vectors * (FINISHED_VECTOR * INT64_C(2) + depth * work->vector_cost) / 2;
}

static int64_t gathering_cycles(AmxPlan plan) {
    const int cycles[] = {[IN_PLACE] = 0,
                          [COPIED] = COPIED_ROW * plan.height,
                          [TRANSPOSED] = TRANSPOSED_TILE,
                          [PICKED] = PICKED_WORD * plan.height * plan.steps};
    return cycles[plan.access];
}

static int64_t tile_cycles(const Work *work, AmxPlan plan) {
    const int64_t strips = divide_up(work->rows, plan.height), chunks = work->depth / plan.steps;
    const int64_t strip_pairs = divide_up(strips, 2), vector_pairs = divide_up(work->vectors, 2);
    const int64_t blocks = strip_pairs * vector_pairs;
    const int64_t loaded_rows = strips * plan.height * vector_pairs + strip_pairs * plan.steps * work->vectors;
    const int64_t chunk = MAX(blocks * PRODUCT_LATENCY, loaded_rows * LOADED_ROW) + strips * gathering_cycles(plan);
    const int64_t passes = plan.access == IN_PLACE ? 1 : divide_up(chunks, GATHERED_CHUNKS);
    const int64_t pass =
        blocks * (LOAD_LATENCY + PRODUCT_LATENCY) + work->rows * work->vectors * (STORED_ROW + RELOADED_VECTOR);
    const int64_t reading_tables = work->rows + work->depth;
    return CONFIGURING + PLANNING + reading_tables + chunks * chunk + passes * pass + strip_pairs * VECTOR_CALL +
           vector_cycles(work, work->depth % plan.steps);
}

// The last strip may overlap the one before it.
static int any_height(int64_t rows) { return (int)divide_up(rows, divide_up(rows, LANES)); }

// A step that is left over costs about as much as a chunk.
static int any_steps(int64_t depth) {
    int64_t best = MIN(depth, LANES);
    for (int64_t steps = best - 1; steps >= LANES / 2 && depth % best; steps--)
        if (depth / steps + depth % steps < depth / best + depth % best)
            best = steps;
    return (int)best;
}

static int64_t greatest_common_divisor(int64_t a, int64_t b) {
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

// The longest runs of equal length into which the offsets fall, such that each run goes up by `spacing`.
static int64_t run_length(const int64_t *offsets, int64_t count, int64_t spacing) {
    int64_t length = count;
    for (int64_t i = 1, start = 0; i < count && length > 1; i++)
        if (i - start == length || offsets[i] - offsets[i - 1] != spacing) {
            length = greatest_common_divisor(length, i - start);
            start = i;
        }
    return length;
}

// The largest side of a tile that never reaches from one run into the next.
static int side_within(int64_t run) {
    int side = (int)MIN(run, LANES);
    while (run % side)
        side--;
    return side;
}

AmxPlan plan_amx(const Gemm *gemm, int group, int vector_cost) {
    const Work work = {gemm->rows, divide_up(gemm->columns, LANES), gemm->depth, vector_cost};
    int64_t least = vector_cycles(&work, work.depth);
    AmxPlan best = {0};
    if (work.rows <= 0 || !work.depth || least <= CONFIGURING + PLANNING)
        return best;
    const int height = any_height(work.rows), steps = any_steps(work.depth);
    if (tile_cycles(&work, (AmxPlan){height, steps, IN_PLACE}) >= least)
        return best; // without reading the tables
    const int64_t spacing = work.rows > 1 ? gemm->a_rows[1] - gemm->a_rows[0] : 0;
    const int64_t row_run = run_length(gemm->a_rows, work.rows, spacing);
    const int64_t step_run = run_length(gemm->a_depth, work.depth, group);
    const int even_height = row_run == work.rows ? height : side_within(row_run);
    const int dense_steps = step_run == work.depth ? steps : side_within(step_run);
    const AmxPlan plans[] = {{even_height, dense_steps, IN_PLACE},
                             {height, dense_steps, COPIED},
                             {spacing == group ? even_height : 1, steps, TRANSPOSED},
                             {height, steps, PICKED}};
    for (int i = 0; i < COUNT_OF(plans); i++) {
        const int64_t cycles = tile_cycles(&work, plans[i]);
        if (cycles < least) {
            least = cycles;
            best = plans[i];
        }
    }
    return best;
}

static double amx_cycles(int64_t rows, int64_t columns, int64_t depth, int vector_cost, AmxAccess access) {
    const Work work = {rows, divide_up(MIN(columns, gemm_panel_width(columns)), LANES), depth, vector_cost};
    const double by_vectors = gemm_cycles(rows, columns, depth * vector_cost);
    if (rows <= 0 || !depth)
        return by_vectors;
    const int64_t cycles = tile_cycles(&work, (AmxPlan){any_height(rows), any_steps(depth), access});
    const int64_t panels = divide_up(columns, gemm_panel_width(columns));
    return cycles < vector_cycles(&work, depth) ? MIN(by_vectors, (double)(cycles * panels)) : by_vectors;
}

double amx_bf16_cycles(int64_t rows, int64_t columns, int64_t depth) {
    return amx_cycles(rows, columns, depth, INTEL_BF16_COST, TRANSPOSED);
}

double amx_bytes_cycles(int64_t rows, int64_t columns, int64_t depth) {
    return amx_cycles(rows, columns, depth, INTEL_BYTES_COST, COPIED);
}
