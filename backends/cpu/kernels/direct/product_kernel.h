// What product_build.c makes, and product.c runs.
#pragma once

#include "backends/cpu/kernels/direct/product.h"

#define run_product VARIANT(run_product)

enum { MAX_DEPTH = 512 }; // of one call of the microkernel, so that its weights and the next ones share the cache

typedef struct {
    Kernel kernel;
    ProductPlan plan;
    void (*microkernel)(const Gemm *gemm);
    Panel *panels;
    int64_t target_size;   // of an element
    int64_t target_stride; // in memory: more than the problem's, if the epilogue spreads the rows
    bool finishes_in_registers;
    Fusion *prologue, *epilogue;
    size_t prologue_at, epilogue_at, packed_at, workers_at; // in the workspace
    // Each worker's box, a piece of a panel, a block's sums, and its scaled rows.
    size_t worker_bytes, late_panel_at, sums_at, scaled_at;
} Product;

bk_error *run_product(const Kernel *kernel, const Launch *launch);
