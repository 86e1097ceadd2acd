// Multiplies a panel in blocks of 2 x 2 tiles, so that each tile that is loaded serves two products.
#include "backends/cpu/kernels/narrow/amx.h"

#include "backends/cpu/extensions.h"
#include "backends/cpu/kernels/gemm_prefetch.h"
#include "backends/cpu/kernels/narrow/amx_tiles.h"
#include "backends/cpu/kernels/narrow/dots.h"
#include "backends/cpu/kernels/shuffles.h"

enum { BF16_GROUP = 2, BYTES_GROUP = 4 };

typedef struct {
    const Gemm *gemm;
    AmxPlan plan;
    int64_t element_size;
    Prefetch prefetch;
    vec gathered[2][GATHERED_CHUNKS][LANES];
    vec sums[2 * LANES][GEMM_MAX_VECTORS];
} Call;

// One or two strips, and the chunks that they take at a time.
typedef struct {
    int strips;
    int64_t rows[2]; // where each starts
    int64_t first_chunk, chunks;
} Pass;

static const char *word_of_a(const Call *call, int64_t row, int64_t step) {
    const Gemm *gemm = call->gemm;
    return (const char *)gemm->a + (gemm->a_rows[row] + gemm->a_depth[step]) * call->element_size;
}

static void gather_tile(const Call *call, int64_t row, int64_t step, vec *restrict tile) {
    const AmxPlan plan = call->plan;
    if (plan.access == COPIED) {
        for (int i = 0; i < plan.height; i++)
            tile[i] = vec_load_first((const real *)word_of_a(call, row + i, step), plan.steps);
    } else if (plan.access == TRANSPOSED) {
        vec square[LANES];
        UNROLLED for (int k = 0; k < LANES; k++) {
            square[k] =
                k < plan.steps ? vec_load_first((const real *)word_of_a(call, row, step + k), plan.height) : (vec){0};
        }
        transpose_square(square);
        UNROLLED for (int i = 0; i < LANES; i++) tile[i] = square[i];
    } else {
        for (int i = 0; i < plan.height; i++)
            for (int k = 0; k < plan.steps; k++)
                memcpy((real *)&tile[i] + k, word_of_a(call, row + i, step + k), sizeof(real));
    }
}

static void gather_pass(Call *call, const Pass *pass) {
    for (int strip = 0; strip < pass->strips; strip++)
        for (int64_t chunk = 0; chunk < pass->chunks; chunk++)
            gather_tile(call, pass->rows[strip], (pass->first_chunk + chunk) * call->plan.steps,
                        call->gathered[strip][chunk]);
}

ALWAYS_INLINE const void *tile_of_a(const Call *call, const Pass *pass, int strip, int64_t chunk) {
    if (call->plan.access == IN_PLACE)
        return word_of_a(call, pass->rows[strip], chunk * call->plan.steps);
    return call->gathered[strip][chunk - pass->first_chunk];
}

static int64_t stride_of_a(const Call *call) {
    if (call->plan.access != IN_PLACE)
        return VEC_BYTES;
    return call->plan.height > 1 ? (call->gemm->a_rows[1] - call->gemm->a_rows[0]) * call->element_size : 0;
}

// Tiles 0 and 1 sum the first strip, and 2 and 3 the second. 4 and 5 hold `a`, and 6 and 7 hold `b`.
static TileConfig config_of(AmxPlan plan) {
    TileConfig config = {.palette = 1};
    for (int tile = 0; tile < TILE_COUNT; tile++) {
        config.rows[tile] = (uint8_t)(tile < 6 ? plan.height : plan.steps);
        config.row_bytes[tile] = (uint16_t)((tile == 4 || tile == 5 ? plan.steps : LANES) * sizeof(real));
    }
    return config;
}

// The pass's share of the sums in one or two vectors of columns.
ALWAYS_INLINE void multiply_block(Call *call, const Pass *pass, int64_t vector, bool has_bytes, TwinTiles *twin) {
    const Gemm *gemm = call->gemm;
    const bool is_tall = pass->strips == 2, is_wide = (vector + 1) * LANES < gemm->columns;
    const int64_t a_stride = stride_of_a(call), b_stride = gemm->b_stride * (int64_t)sizeof(real);
    vec *upper = &call->sums[0][vector], *lower = &call->sums[pass->rows[1] - pass->rows[0]][vector];
    if (pass->first_chunk) {
        LOAD_TILE(twin, 0, upper, sizeof *call->sums);
        if (is_wide)
            LOAD_TILE(twin, 1, upper + 1, sizeof *call->sums);
        if (is_tall)
            LOAD_TILE(twin, 2, lower, sizeof *call->sums);
        if (is_tall && is_wide)
            LOAD_TILE(twin, 3, lower + 1, sizeof *call->sums);
    } else {
        ZERO_TILE(twin, 0);
        ZERO_TILE(twin, 1);
        ZERO_TILE(twin, 2);
        ZERO_TILE(twin, 3);
    }
    // Loads and products alternate, as Intel's optimisation manual advises.
    for (int64_t chunk = pass->first_chunk; chunk < pass->first_chunk + pass->chunks; chunk++) {
        const real *b = gemm->b + chunk * call->plan.steps * gemm->b_stride + vector * LANES;
        LOAD_TILE(twin, 6, b, b_stride);
        LOAD_TILE(twin, 4, tile_of_a(call, pass, 0, chunk), a_stride);
        MULTIPLY_TILES(twin, has_bytes, 0, 4, 6);
        if (is_tall) {
            LOAD_TILE(twin, 5, tile_of_a(call, pass, 1, chunk), a_stride);
            MULTIPLY_TILES(twin, has_bytes, 2, 5, 6);
        }
        if (is_wide) {
            LOAD_TILE(twin, 7, b + LANES, b_stride);
            MULTIPLY_TILES(twin, has_bytes, 1, 4, 7);
        }
        if (is_tall && is_wide)
            MULTIPLY_TILES(twin, has_bytes, 3, 5, 7);
        prefetch_burst(&call->prefetch);
    }
    STORE_TILE(twin, 0, upper, sizeof *call->sums);
    if (is_tall)
        STORE_TILE(twin, 2, lower, sizeof *call->sums);
    if (is_wide)
        STORE_TILE(twin, 1, upper + 1, sizeof *call->sums);
    if (is_tall && is_wide)
        STORE_TILE(twin, 3, lower + 1, sizeof *call->sums);
}

// What the tiles leave to the vector microkernel, but for the rows.
static Gemm rest_of(const Gemm *gemm, int64_t steps_done) {
    return (Gemm){.columns = gemm->columns,
                  .depth = gemm->depth - steps_done,
                  .a = gemm->a,
                  .a_depth = gemm->a_depth + steps_done,
                  .b = gemm->b + steps_done * gemm->b_stride,
                  .b_stride = gemm->b_stride,
                  .c = gemm->c,
                  .accumulate = gemm->accumulate,
                  .finish = gemm->finish};
}

ALWAYS_INLINE void multiply_in_tiles(const Gemm *gemm, int group, void (*by_vectors)(const Gemm *), int vector_cost,
                                     TwinTiles *twin) {
    const AmxPlan plan = plan_amx(gemm, group, vector_cost);
    if (!plan.height) {
        by_vectors(gemm);
        return;
    }
    const int64_t height = plan.height, vectors = divide_up(gemm->columns, LANES), chunks = gemm->depth / plan.steps;
    Call call; // too large to clear
    call.gemm = gemm;
    call.plan = plan;
    call.element_size = (int64_t)sizeof(real) / group;
    plan_prefetch(gemm, divide_up(gemm->rows, 2 * height) * divide_up(vectors, 2) * chunks, 0, &call.prefetch);
    Gemm rest = rest_of(gemm, chunks * plan.steps);
    const TileConfig config = config_of(plan);
    configure_tiles(twin, &config);
    for (int64_t row = 0, last_strip = gemm->rows - height; row < gemm->rows; row += 2 * height) {
        Pass pass = {.strips = row < last_strip ? 2 : 1, .rows = {MIN(row, last_strip), MIN(row + height, last_strip)}};
        for (; pass.first_chunk < chunks; pass.first_chunk += pass.chunks) {
            pass.chunks = plan.access == IN_PLACE ? chunks : MIN(GATHERED_CHUNKS, chunks - pass.first_chunk);
            if (plan.access != IN_PLACE)
                gather_pass(&call, &pass);
            for (int64_t vector = 0; vector < vectors; vector += 2)
                multiply_block(&call, &pass, vector, group == BYTES_GROUP, twin);
        }
        rest.rows = MIN(2 * height, gemm->rows - row);
        rest.a_rows = gemm->a_rows + row;
        rest.c_rows = gemm->c_rows + row;
        rest.partial_sums = (const real *)call.sums[row - pass.rows[0]];
        by_vectors(&rest);
    }
    release_tiles(twin);
}

#ifdef __AVX512F__
void amx_bf16_panel(const Gemm *gemm) { multiply_in_tiles(gemm, BF16_GROUP, bf16_panel, INTEL_BF16_COST, NULL); }
void amx_bytes_panel(const Gemm *gemm) { multiply_in_tiles(gemm, BYTES_GROUP, bytes_panel, INTEL_BYTES_COST, NULL); }
#endif

// These end in the real vector microkernels where the processor has them, to test that part too.
static void multiply_in_twins(const Gemm *gemm, int group) {
    void (*by_vectors)(const Gemm *) = group == BYTES_GROUP ? bytes_twin : bf16_twin;
#ifdef __AVX512F__
    if (cpu_extensions() & (group == BYTES_GROUP ? EXTENSION_AVX512_VNNI : EXTENSION_AVX512_BF16))
        by_vectors = group == BYTES_GROUP ? bytes_panel : bf16_panel;
#endif
    TwinTiles twin;
    multiply_in_tiles(gemm, group, by_vectors, PROHIBITIVE_COST, &twin);
}

void amx_bf16_twin(const Gemm *gemm) { multiply_in_twins(gemm, BF16_GROUP); }
void amx_bytes_twin(const Gemm *gemm) { multiply_in_twins(gemm, BYTES_GROUP); }
