// Packs the weights of a product into panels.
#include "backends/cpu/kernels/direct/product.h"

static void pack_for_dots(const Problem *problem, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                          const real *weights, real *to) {
    const int64_t units = divide_up(problem->source_channels, LANES), stride = problem->weight_strides.source_channel;
    for (int64_t k = begin; k < end; k++) {
        const int64_t channel = k % units * LANES, tap = phase->taps[k / units];
        const int count = (int)MIN(LANES, problem->source_channels - channel);
        for (int64_t j = 0; j < panel->columns; j++, to += LANES) {
            const real *from = weights + weight_offset(problem, panel->group, tap, channel, panel->column + j);
            vec_store(to, stride == 1 ? vec_load_first(from, count) : (vec){0});
            for (int lane = 0; stride != 1 && lane < count; lane++)
                to[lane] = from[lane * stride];
        }
    }
}

static void pack_bundle(const Problem *problem, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                        const real *weights, real *to) {
    for (int64_t k = begin; k < end; k++)
        for (int swap = 0; swap < problem->bundled; swap++)
            for (int lane = 0; lane < LANES; lane++)
                *to++ = weights[bundled_weight_offset(problem, panel->group, phase->taps[k], lane, swap)];
}

static void pack_rows(const Problem *problem, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                      const real *weights, real *to) {
    const int64_t channels = problem->source_channels;
    for (int64_t k = begin; k < end;) {
        const int64_t limit = phase->tap_count == problem->taps ? end : MIN(end, round_up(k + 1, channels));
        const WeightRun run = weight_run(problem, channels, k, limit);
        const int64_t offset = weight_offset(problem, panel->group, phase->taps[run.tap], run.channel, panel->column);
        gemm_pack_panel(to + (k - begin) * panel->row, weights + offset, run.length, panel->columns,
                        problem->weight_strides.source_channel, problem->weight_strides.target_channel);
        k += run.length;
    }
}

void pack_weights(const ProductPlan *plan, const Panel *panel, const Phase *phase, int64_t begin, int64_t end,
                  const real *weights, real *to) {
    const Problem *problem = &plan->gather.problem;
    (problem->bundled    ? pack_bundle
     : is_lanewise(plan) ? pack_for_dots
                         : pack_rows)(problem, panel, phase, begin, end, weights, to);
}

typedef struct {
    const ProductPlan *plan;
    const real *weights;
    real *packed;
    int64_t pieces; // of each panel
} Packer;

enum { PIECE_DEPTH = 256, SERIAL_VECTORS = 2048 };

static void pack_piece(void *context, int64_t index, int worker) {
    (void)worker;
    const Packer *packer = context;
    const Gather *gather = &packer->plan->gather;
    const Panel panel = panel_at(packer->plan, index / packer->pieces);
    const int64_t first = index % packer->pieces * PIECE_DEPTH;
    for (const Phase *phase = gather->phases; phase < gather->phases + gather->phase_count; phase++) {
        const int64_t begin = MAX(0, first - phase->depth_before);
        const int64_t end = MIN(phase->depth, first + PIECE_DEPTH - phase->depth_before);
        if (begin < end)
            pack_weights(packer->plan, &panel, phase, begin, end, packer->weights,
                         packer->packed + panel.offset + (phase->depth_before + begin) * panel.row);
    }
}

void pack_all_weights(const ProductPlan *plan, const real *weights, real *packed) {
    Packer packer = {plan, weights, packed, divide_up(packed_depth(plan), PIECE_DEPTH)};
    const int threads = packed_count(plan) / LANES > SERIAL_VECTORS ? plan->threads : 1;
    parallel_for(threads, plan->gather.problem.groups * plan->group_panels * packer.pieces, pack_piece, &packer);
}
