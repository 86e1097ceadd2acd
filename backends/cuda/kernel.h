// The kinds of kernel in this backend: one launch of a generated function, a sequence of kernels, or a choice between
// kernels by timing. Any other kernel, such as a call to cuDNN, is "opaque".
#pragma once

#include "backends/cuda/compile/disk_cache.h"
#include "backends/cuda/compile/program.h"

// ---- One launch of a generated function ----

// The function's first parameter is an array of words: the launch's Args, then these, then the recipe's sizes.
enum { WORD_WORKSPACE, WORD_COUNTERS, WORD_FAULT, WORD_TABLE, SYSTEM_WORDS };
enum { MAX_WORDS = 2048, MAX_SIZES = 320 };

// Before compute capability 7.0, parameters are limited to 4 KB.
static inline int most_words(const Gpu *gpu) { return gpu->architecture < 70 ? 4096 / 8 : MAX_WORDS; }

typedef struct {
    int64_t values[MAX_SIZES];
    int count;
} Sizes;

// A matrix of halves that Hopper's copy engine fetches in boxes of 64 columns, swizzled for the tensor cores. What lies
// outside it comes as zeros. The function gets its description as a further parameter.
typedef struct {
    int arg;
    int64_t rows, columns, row_stride;
    int box_rows; // 0 if there is no matrix
    // If `height` is not 0, the rows are the pixels of images. A box then holds one tap of successive windows, whose
    // corners lie from `first` to `last` in steps of `stride`, along (height, width).
    int64_t height, width;
    int first[2], last[2], stride[2];
} Boxes;
enum { MAX_BOXES = 2 };

// All that it takes to compile and launch a generated function.
typedef struct {
    const char *name;
    Text definitions;     // go between the prelude and the template
    const char *template; // one of sources.h
    int arg_count;
    int first_arg; // of the job whose offers are being emitted: 0 unless it follows another in a chain
    Sizes sizes;
    unsigned grid[3], threads, shared_bytes; // an extent of 0 is 1
    size_t workspace_bytes;
    int counter_count; // zeros in device memory, which the function leaves zero
    const void *table; // constants, copied to the device
    size_t table_bytes;
    Boxes boxes[MAX_BOXES];
    Start start;
} Recipe;

// Frees the recipe's definitions.
bk_error *generated_new(Gpu *gpu, Recipe *recipe, Kernel **kernel);

bool is_generated(const Kernel *kernel);
int generated_counter_count(const Kernel *kernel);
// With `overlap` the launch may start while the kernels before it finish; it touches no memory until they have.
bk_error *generated_launch(const Kernel *kernel, const Launch *launch, void *counters, bool overlap);
bk_error *generated_patch(const Kernel *kernel, const Launch *launch, void *counters, CUgraphExec graph,
                          CUgraphNode node);

// ---- Kernels made of kernels ----

// Where a stage's Arg comes from: Arg `from` of the sequence, or its workspace, plus `offset` bytes.
typedef struct {
    int from;
    int64_t offset;
} Route;
enum { FROM_WORKSPACE = -1 };

// The stages of a parallel sequence do not depend on each other, and have no workspace.
bk_error *sequence_new(bool parallel, Kernel **sequence);
// Sets workspace aside for a temporary. All are reserved before the first stage is added.
Route sequence_reserve(Kernel *sequence, size_t bytes);
// Takes over `stage`, even on failure.
bk_error *sequence_add(Kernel *sequence, Kernel *stage, const Route *routes, int route_count);

// Passes `error` on. If there is one, the half-built kernel is released.
static inline bk_error *keep_unless(bk_error *error, Kernel **kernel) {
    if (error) {
        release(*kernel);
        *kernel = NULL;
    }
    return error;
}

// What timing a job's candidates needs to know of it.
enum { MAX_JOB_ARGS = JOB_MAX_VIEWS + 3 * MAP_MAX_OPERANDS, MAX_CANDIDATES = 16 };
typedef struct {
    CacheKey key;
    int arg_count;
    size_t bytes[MAX_JOB_ARGS]; // behind each Arg
} Footprint;

Footprint job_footprint(const Gpu *gpu, const Job *job);

// Times the candidates on scratch memory, unless the disk cache knows the answer. 0 if they cannot be timed.
int fastest_kernel(Gpu *gpu, const Footprint *footprint, Kernel *const *candidates, int count);
// Whether the output, which is Arg `output`, is NaN when all inputs are.
bool keeps_nan(Gpu *gpu, const Job *job, const Kernel *kernel, int output);
// Releases the others.
Kernel *keep_fastest(Gpu *gpu, const Job *job, Kernel *const *candidates, int count);

// The fastest of the candidates, found on first use so that they compile along with everything else. Takes them over.
bk_error *choice_new(Gpu *gpu, const Job *job, Kernel *const *candidates, int count, Kernel **choice);

// Visits the generated and opaque kernels that `kernel` comes down to. A leaf that `joins` its predecessor may run
// beside it; any other follows all before it.
typedef bk_error *(*LeafVisitor)(void *user, const Kernel *leaf, const Launch *launch, bool joins);
bk_error *visit_leaves(const Kernel *kernel, const Launch *launch, LeafVisitor visit, void *user);

// What an eager convolution runs until it has proved to recur. Any other kernel is returned as it is.
const Kernel *before_warming(const Kernel *kernel);

// Starts compiling the generated parts of `kernel`. Those of a choice have started already.
void start_compiling(const Kernel *kernel);
// Whether running it would not wait for the compiler.
bool kernel_is_ready(const Kernel *kernel);
bool generated_is_ready(const Kernel *kernel);
void generated_start(const Kernel *kernel);
// Compiles a generated leaf and, unless the GPU is only described, makes it ready to be launched or recorded.
bk_error *generated_ready(const Kernel *kernel);

// ---- Graphs ----

bk_error *gpu_graph_new(Device *device, const GraphStep *steps, int count, Graph **graph);
bk_error *gpu_graph_launch(Graph *graph, const GraphStep *steps, const int *changed, int changed_count);
Gpu *gpu_of_graph(const Graph *graph);
void gpu_graph_free(Graph *graph);
