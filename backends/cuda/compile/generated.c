// Kernels that are one launch of a function compiled here.
#include <stdio.h>
#include <stdlib.h>

#include "backends/cuda/kernel.h"
#include "backends/cuda/sources.h"

typedef struct {
    Kernel kernel;
    Gpu *gpu;
    Program *program;
    CUlaunchConfig shape;
    int arg_count, size_count, counter_count;
    void *table; // on the device
    Boxes boxes[MAX_BOXES];
    Arg sizes[];
} Generated;

static void generated_destroy(void *object) {
    Generated *self = object;
    program_release(self->program);
    scratch_free(self->gpu, self->table);
    free(self);
}

static const ObjectKind generated_kind = {"cuda kernel", generated_destroy};

bool is_generated(const Kernel *kernel) { return object_is(kernel, &generated_kind); }
int generated_counter_count(const Kernel *kernel) { return ((const Generated *)kernel)->counter_count; }

void generated_start(const Kernel *kernel) { program_start(((const Generated *)kernel)->program); }

bool generated_is_ready(const Kernel *kernel) { return program_is_ready(((const Generated *)kernel)->program); }

bk_error *generated_ready(const Kernel *kernel) {
    const Generated *self = (const Generated *)kernel;
    CUfunction function;
    return self->gpu->context ? program_load(self->program, &function) : program_compile(self->program);
}

typedef struct {
    CUtensorMap maps[MAX_BOXES];
    Arg words[MAX_WORDS];
    void *list[1 + MAX_BOXES];
} Parameters;

static bk_error *describe_windows(const Boxes *b, void *memory, CUtensorMap *map) {
    const cuuint64_t width = (cuuint64_t)b->width, height = (cuuint64_t)b->height,
                     pixel = 2 * (cuuint64_t)b->row_stride;
    const cuuint64_t extents[] = {(cuuint64_t)b->columns, width, height, (cuuint64_t)b->rows / width / height};
    const cuuint64_t strides[] = {pixel, pixel * width, pixel * width * height};
    const int lower[] = {b->first[1], b->first[0]};
    const int upper[] = {b->last[1] - (int)(width - 1), b->last[0] - (int)(height - 1)};
    const cuuint32_t steps[] = {1, (cuuint32_t)b->stride[1], (cuuint32_t)b->stride[0], 1};
    return DRIVER(cuTensorMapEncodeIm2col, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, memory, extents, strides, lower,
                  upper, 64, (cuuint32_t)b->box_rows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static bk_error *describe_boxes(const Boxes *boxes, void *memory, CUtensorMap *map) {
    if (boxes->height)
        return describe_windows(boxes, memory, map);
    const cuuint64_t extents[] = {(cuuint64_t)boxes->columns, (cuuint64_t)boxes->rows};
    const cuuint64_t row_bytes = 2 * (cuuint64_t)boxes->row_stride;
    const cuuint32_t box[] = {64, (cuuint32_t)boxes->box_rows}, steps[] = {1, 1};
    return DRIVER(cuTensorMapEncodeTiled, map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, memory, extents, &row_bytes, box,
                  steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static bk_error *fill_parameters(const Generated *self, const Launch *launch, void *counters, Parameters *parameters) {
    Arg *words = parameters->list[0] = parameters->words;
    memcpy(words, launch->args, (size_t)self->arg_count * sizeof *words);
    words += self->arg_count;
    words[WORD_WORKSPACE].pointer = launch->workspace;
    words[WORD_COUNTERS].pointer = counters;
    words[WORD_FAULT].pointer = (void *)self->gpu->fault;
    words[WORD_TABLE].pointer = self->table;
    memcpy(words + SYSTEM_WORDS, self->sizes, (size_t)self->size_count * sizeof *words);
    for (int i = 0; i < MAX_BOXES && self->boxes[i].box_rows; i++) {
        parameters->list[1 + i] = &parameters->maps[i];
        TRY(describe_boxes(&self->boxes[i], launch->args[self->boxes[i].arg].pointer, &parameters->maps[i]));
    }
    return NULL;
}

bk_error *generated_launch(const Kernel *kernel, const Launch *launch, void *counters, bool overlap) {
    const Generated *self = (const Generated *)kernel;
    CUfunction function;
    TRY(program_load(self->program, &function));
    Parameters values;
    TRY(fill_parameters(self, launch, counters, &values));
    CUlaunchAttribute attribute = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                   .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = self->shape;
    config.hStream = launch->stream ? launch->stream : self->gpu->queue;
    config.attrs = &attribute;
    config.numAttrs = overlap && self->gpu->architecture >= 90;
    return DRIVER(cuLaunchKernelEx, &config, function, values.list, NULL);
}

bk_error *generated_patch(const Kernel *kernel, const Launch *launch, void *counters, CUgraphExec graph,
                          CUgraphNode node) {
    const Generated *self = (const Generated *)kernel;
    const CUlaunchConfig *shape = &self->shape;
    Parameters values;
    TRY(fill_parameters(self, launch, counters, &values));
    CUDA_KERNEL_NODE_PARAMS parameters = {.gridDimX = shape->gridDimX,
                                          .gridDimY = shape->gridDimY,
                                          .gridDimZ = shape->gridDimZ,
                                          .blockDimX = shape->blockDimX,
                                          .blockDimY = 1,
                                          .blockDimZ = 1,
                                          .sharedMemBytes = shape->sharedMemBytes,
                                          .kernelParams = values.list};
    TRY(program_load(self->program, &parameters.func));
    return DRIVER(cuGraphExecKernelNodeSetParams, graph, node, &parameters);
}

static bk_error *generated_run(const Kernel *kernel, const Launch *launch) {
    Gpu *gpu = ((const Generated *)kernel)->gpu;
    ON_GPU(gpu);
    return generated_launch(kernel, launch, gpu->counters, true);
}

static bk_error *make_program(Gpu *gpu, const Recipe *recipe, Program **program) {
    Text source = {.failed = recipe->definitions.failed};
    text_add(&source,
             "#define ARCHITECTURE %d\n#define NAME %s\nenum { THREADS = %u, ARG_COUNT = %d, SIZE_COUNT = %d };\n",
             gpu->architecture, recipe->name, recipe->threads, recipe->arg_count, recipe->sizes.count);
    text_add(&source, "%s%s%s%s", source_prelude, source_reduce, text_chars(&recipe->definitions), recipe->template);
    bk_error *error = program_get(gpu, recipe->name, &source, recipe->start, program);
    text_free(&source);
    return error;
}

static bk_error *follow_recipe(Generated *self, Gpu *gpu, const Recipe *recipe) {
    self->gpu = gpu;
    if ((int)recipe->shared_bytes > gpu->shared_bytes)
        return fail(BK_ERROR_UNSUPPORTED, "the kernel %s needs %u bytes of shared memory, but %s has %d", recipe->name,
                    recipe->shared_bytes, gpu->model, gpu->shared_bytes);
    self->kernel.run = generated_run;
    self->kernel.workspace_bytes = recipe->workspace_bytes;
    snprintf(self->kernel.algorithm, sizeof self->kernel.algorithm, "%s", recipe->name);
    self->shape = (CUlaunchConfig){.gridDimX = MAX(recipe->grid[0], 1),
                                   .gridDimY = MAX(recipe->grid[1], 1),
                                   .gridDimZ = MAX(recipe->grid[2], 1),
                                   .blockDimX = recipe->threads,
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = recipe->shared_bytes};
    self->arg_count = recipe->arg_count;
    self->size_count = recipe->sizes.count;
    self->counter_count = recipe->counter_count;
    memcpy(self->sizes, recipe->sizes.values, (size_t)self->size_count * sizeof *self->sizes);
    memcpy(self->boxes, recipe->boxes, sizeof self->boxes);
    TRY(make_program(gpu, recipe, &self->program));
    if (!recipe->table_bytes || !gpu->context)
        return NULL;
    TRY(scratch_allocate(gpu, recipe->table_bytes, &self->table));
    return gpu_upload(&gpu->device, self->table, recipe->table, recipe->table_bytes);
}

bk_error *generated_new(Gpu *gpu, Recipe *recipe, Kernel **kernel) {
    Generated *self = object_new(&generated_kind, sizeof *self + (size_t)recipe->sizes.count * sizeof *self->sizes);
    bk_error *error = self ? follow_recipe(self, gpu, recipe) : out_of_memory();
    text_free(&recipe->definitions);
    if (error)
        release(self);
    else
        *kernel = &self->kernel;
    return error;
}
