// Makes the kernel for a product's plan: its offers, its tables, and the layout of its memory.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cpu/kernels/direct/product_kernel.h"
#include "base/hash.h"

static bk_error *pack_product(const Kernel *kernel, const void *weights, void *packed) {
    pack_all_weights(&((const Product *)kernel)->plan, weights, packed);
    return NULL;
}

static void unpack_product(const Kernel *kernel, const void *packed, void *weights) {
    unpack_all_weights(&((const Product *)kernel)->plan, packed, weights);
}

// Covers all that decides the packed form of one view.
static uint64_t packing_identity(const ProductPlan *plan) {
    const Gather *gather = &plan->gather;
    const Problem *problem = &gather->problem;
    const int64_t facts[] = {LANES,
                             plan->width,
                             gather->options.lanes,
                             problem->groups,
                             problem->transposed,
                             gather->options.clipped,
                             gather->options.zero_point,
                             microkernel_of(plan)->group,
                             plan->paired};
    uint64_t hash = hash_bytes(facts, sizeof facts, hash_bytes("panels", 6, 0));
    for (const Phase *phase = gather->phases; phase < gather->phases + gather->phase_count; phase++)
        hash = hash_bytes(phase->taps, (size_t)phase->tap_count * sizeof *phase->taps, hash);
    return hash;
}

// From a block's first target row to its last.
static int64_t spanned_rows(const Gather *gather) {
    int64_t rows = 1;
    for (int i = 0; i < gather->problem.rank; i++) {
        const GatherAxis *own = &gather->axes[i];
        rows += (MIN(own->block * own->period, gather->problem.axes[i].target) - 1) * own->target_rows;
    }
    return rows;
}

static void lay_out(Product *product) {
    const ProductPlan *plan = &product->plan;
    const int64_t factors = plan->paired ? factor_count(balanced_weights(plan, NULL)) : correction_count(plan);
    const size_t packed_bytes = (size_t)(packed_count(plan) + factors) * sizeof(real);
    const int64_t scaled_count =
        plan->paired ? paired_tiles(plan->gather.block_rows) * scaled_tile_count(packed_depth(plan)) : 0;
    const int64_t late_count = MIN(MAX_DEPTH, packed_depth(plan)) * packed_row(plan, plan->width);
    reserve_bytes(&product->worker_bytes, (size_t)plan->gather.box_count * sizeof(real));
    product->late_panel_at = reserve_bytes(
        &product->worker_bytes, plan->packing == PACK_LATE || plan->paired ? (size_t)late_count * sizeof(real) : 0);
    product->scaled_at = reserve_bytes(&product->worker_bytes, (size_t)scaled_count * sizeof(real));
    product->sums_at =
        reserve_bytes(&product->worker_bytes, (size_t)(spanned_rows(&plan->gather) * plan->sums_pitch) * sizeof(real));
    size_t *total = &product->kernel.workspace_bytes;
    product->prologue_at = reserve_bytes(total, fusion_workspace_bytes(product->prologue));
    product->epilogue_at = reserve_bytes(total, fusion_workspace_bytes(product->epilogue));
    product->packed_at = reserve_bytes(total, plan->packing == PACK_FIRST ? packed_bytes : 0);
    product->workers_at = reserve_bytes(total, MAX(1, (size_t)plan->threads * product->worker_bytes));
    if (plan->packing == PACK_ONCE) {
        product->kernel.pack = pack_product;
        product->kernel.unpack = packs_every_weight(plan) && !widens_weights(plan) ? unpack_product : NULL;
        product->kernel.packed_suffices = true;
        product->kernel.packed_bytes = packed_bytes;
        product->kernel.packing = packing_identity(plan);
    }
}

static void destroy_product(void *object) {
    Product *product = object;
    gather_free(&product->plan.gather);
    free(product->panels);
    fusion_free(product->prologue);
    fusion_free(product->epilogue);
    free(product);
}

static bk_error *build_product(const Job *job, Product *product) {
    static const struct {
        const char *name;
        void (*microkernel)(const Gemm *gemm);
    } forms[] = {{"direct", gemm_panel}, {"dots", dots_panel}, {"bundles", bundle_panel}};
    static const char *const packings[] = {"packed", "packed first", "packed late"};
    ProductPlan *plan = &product->plan;
    const Microkernel *microkernel = microkernel_of(plan);
    TRY(fusion_new_typed(job, 0, 1, microkernel->stored, false, &product->prologue));
    TRY(fusion_new_typed(job, EPILOGUE, plan->runs * (plan->gather.problem.stacked_groups ? plan->spans : 1),
                         microkernel->sums, is_narrow(microkernel), &product->epilogue));
    product->target_size = dtype_size(job->views[2].dtype);
    product->target_stride = MAX(spread_stride(job), plan->gather.problem.target_stride);
    product->finishes_in_registers = fusion_is_simple(product->epilogue) && !is_lanewise(&plan->gather.options) &&
                                     (microkernel->sums == BK_I32 || !fusion_scales(product->epilogue));
    if (plan->sums_pitch && product->finishes_in_registers)
        plan->sums_pitch = GEMM_MAX_WIDTH;
    TRY(gather_build(&plan->gather, plan->sums_pitch ? plan->sums_pitch : plan->gather.problem.target_stride));
    const int64_t panels = plan->gather.problem.groups * plan->group_panels;
    product->panels = malloc((size_t)panels * sizeof(Panel));
    if (!product->panels)
        return out_of_memory();
    for (int64_t index = 0; index < panels; index++)
        product->panels[index] = panel_at(plan, index);
    lay_out(product);
    product->kernel.run = run_product;
    const int form = plan->gather.problem.bundled ? 2 : is_lanewise(&plan->gather.options);
    product->microkernel = form ? forms[form].microkernel : microkernel->run;
    const char *name = plan->paired ? "paired" : plan->gather.options.clipped ? "clipped" : forms[form].name;
    (void)snprintf(product->kernel.algorithm, sizeof product->kernel.algorithm, "%s%s%s %dx%d, %dx%d tasks, %s",
                   is_narrow(microkernel) ? microkernel->name : "", is_narrow(microkernel) ? " " : "", name,
                   (int)plan->gather.block_rows, (int)plan->width, (int)plan->runs, (int)plan->spans,
                   packings[plan->packing]);
    return NULL;
}

bk_error *product_new(const Job *job, const ProductPlan *plan, Kernel **kernel) {
    static const ObjectKind kind = {"kernel", destroy_product};
    Product *product = object_new(&kind, sizeof *product);
    if (!product)
        return out_of_memory();
    product->plan = *plan;
    return deliver(&product->kernel, build_product(job, product), kernel);
}
