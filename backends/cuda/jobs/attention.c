// Attention and its gradient, by kernels that never store the scores. See kernels/attention_parts.cuh.
#include "backends/cuda/compose/stages.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"
#include "backends/cuda/sources.h"

typedef enum { FORWARD, QUERY_GRAD, KEY_GRAD } Pass;

enum { LEADING_AXES = 3, TOKENS = 3, FEATURES = 4 };  // of a view
enum { NOTES = ATTENTION_DBIAS + 1, NOTE_LANES = 4 }; // the Arg that passes between the gradient's kernels
enum { GROUP = 16 };                                  // tokens of one warp, and features of one product
enum { WIDEST_CHUNK_BYTES = 512 }; // of the sums that a token has in one block: wider results take several blocks
enum { STAGES = 2, BASE_REGISTERS = 48, MOST_RESIDENT = 8 };

#define WORTH_CUDNN 5e8 // FLOPs

typedef struct {
    Pass pass;
    int64_t own_count, other_count, extents[LEADING_AXES], sharing;
    int warps, block, chunks, key_chunk, value_chunk, shared_bytes, resident;
    bool staged, tensor_cores, single, keeps_bias, wants_dbias;
    unsigned repeated; // a set of leading axes
    int64_t own_blocks, places, repeats, parts;
} Tiling;

static int lane_bytes(const Job *job) { return dtype_size(dtype_lane(job->views[ATTENTION_Q].dtype)); }

// The longest vectors in which all tokens can be moved.
static int common_lanes(const Job *job) {
    const int size = dtype_size(job->views[ATTENTION_Q].dtype);
    int64_t bits = 16 / size;
    for (int i = 0; i < job->view_count; i++) {
        const View *view = &job->views[i];
        for (int axis = 0; holds_tokens(i) && axis < FEATURES; axis++)
            bits |= view->shape[FEATURES] | view->alignment / size | (view->shape[axis] > 1 ? view->strides[axis] : 0);
    }
    return (int)(bits & -bits);
}

static int shared_bytes(const Job *job, const Tiling *t, int own_stages) {
    const int row_bytes = t->chunks * MAX(t->key_chunk, t->value_chunk) * dtype_size(job->views[0].dtype) + 16;
    const int rows = 2 * STAGES * t->block + own_stages * (t->pass == FORWARD ? 1 : 2) * GROUP * t->warps;
    return (t->pass == KEY_GRAD ? STAGES * t->block * NOTE_LANES * lane_bytes(job) : 0) +
           (t->staged ? rows * row_bytes : 0);
}

// Which leading axes a block walks along, and among how many blocks that walk is shared.
static void share_items(const Gpu *gpu, const Job *job, Tiling *t) {
    const View *bias = &job->views[ATTENTION_BIAS];
    t->keeps_bias = bias->dtype && t->single && (t->pass != KEY_GRAD || t->sharing == 1);
    t->own_blocks = divide_up(t->own_count, (int64_t)GROUP * t->warps);
    t->repeated = 0;
    t->places = t->repeats = 1;
    for (int axis = 0; axis < LEADING_AXES; axis++) {
        const bool repeats =
            t->wants_dbias ? job->views[ATTENTION_DBIAS].shape[axis] == 1 : !t->keeps_bias || !bias->strides[axis];
        t->keeps_bias &= !repeats || t->extents[axis] == 1 || !bias->strides[axis];
        t->repeated |= (unsigned)repeats << axis;
        *(repeats ? &t->repeats : &t->places) *= t->extents[axis];
    }
    const int scores = t->block / 2 * ((t->pass == FORWARD ? 1 : 2) + t->keeps_bias + (t->single && t->wants_dbias));
    const int sums = ((t->pass != FORWARD) * t->key_chunk + (t->pass != QUERY_GRAD) * t->value_chunk) / 2;
    const int registers = (scores + sums) * lane_bytes(job) / 4 + BASE_REGISTERS;
    const bool loops = t->single || t->wants_dbias; // elsewhere one item is work enough for a block
    t->shared_bytes = shared_bytes(job, t, 1 + loops);
    t->resident =
        MAX(1, MIN(resident_blocks(gpu, t->shared_bytes, WARP_THREADS * t->warps * registers), MOST_RESIDENT));
    const int64_t room = (int64_t)t->resident * gpu->processors, each = t->places * t->own_blocks * t->chunks;
    // With few blocks in all, the last wave would leave much of the GPU idle.
    int64_t best = 0;
    t->parts = t->repeats;
    for (int64_t parts = 1; loops && parts <= MIN(t->repeats, divide_up(4 * room, each)); parts++) {
        const int64_t time = divide_up(parts * each, room) * (divide_up(t->repeats, parts) + 1);
        if (!best || time < best)
            best = time, t->parts = parts;
    }
}

static Tiling find_tiling(const Gpu *gpu, const Job *job, Pass pass) {
    const View *q = &job->views[ATTENTION_Q], *k = &job->views[ATTENTION_K], *v = &job->views[ATTENTION_V];
    const View *own = pass == KEY_GRAD ? k : q, *other = pass == KEY_GRAD ? q : k;
    Tiling t = {pass,
                own->shape[TOKENS],
                other->shape[TOKENS],
                {own->shape[0], own->shape[1], own->shape[2]},
                q->shape[2] / k->shape[2]};
    t.wants_dbias = pass == QUERY_GRAD && job->view_count > ATTENTION_DBIAS;
    t.chunks = (int)divide_up(MAX(q->shape[FEATURES], v->shape[FEATURES]) * lane_bytes(job), WIDEST_CHUNK_BYTES);
    t.key_chunk = (int)round_up(divide_up(q->shape[FEATURES], t.chunks), GROUP);
    t.value_chunk = (int)round_up(divide_up(v->shape[FEATURES], t.chunks), GROUP);
    const bool is_quick = has_tensor_cores(gpu, q->dtype) && dtype_size(q->dtype) == 2;
    const int64_t groups = divide_up(t.own_count, GROUP);
    int block = is_quick && (pass == FORWARD || t.key_chunk + t.value_chunk <= 64) ? 64 : 32;
    int warps = is_quick && pass == FORWARD ? 8 : 4;
    // Smaller tiles until they fit in shared memory. Heads that are too wide for any are read where they lie.
    for (t.staged = true;;) {
        t.block = (int)MIN(block, round_up(t.other_count, GROUP));
        t.warps = (int)divide_up(groups, divide_up(groups, t.staged ? warps : 4));
        t.single = t.other_count <= t.block;
        t.tensor_cores = has_tensor_cores(gpu, q->dtype) && t.staged;
        share_items(gpu, job, &t);
        if (t.shared_bytes <= gpu->shared_bytes)
            return t;
        if (block > GROUP)
            block /= 2;
        else if (warps > 1)
            warps /= 2;
        else
            t.staged = false;
    }
}

static void add_problem(Sizes *sizes, const Job *job, const Tiling *t) {
    const int64_t counts[] = {t->extents[0],
                              t->extents[1],
                              t->extents[2],
                              job->views[ATTENTION_Q].shape[TOKENS],
                              job->views[ATTENTION_K].shape[TOKENS],
                              t->sharing,
                              t->own_blocks,
                              t->places,
                              t->repeats,
                              t->parts,
                              (Arg){.real = job->attention.scale}.integer,
                              (Arg){.real = job->attention.dropout}.integer};
    for (int i = 0; i < COUNT_OF(counts); i++)
        add_size(sizes, counts[i]);
    for (int i = 0; i < ATTENTION_DBIAS; i++)
        for (int axis = 0; axis <= FEATURES; axis++)
            add_size(sizes, i < job->view_count && job->views[i].shape[axis] > 1 ? job->views[i].strides[axis] : 0);
}

static bk_error *new_pass(Gpu *gpu, const Job *job, const Tiling *t, Kernel **kernel) {
    const View *bias = &job->views[ATTENTION_BIAS];
    const Attention *settings = &job->attention;
    const int64_t blocks = t->own_blocks * t->places * t->parts;
    if (MAX(MAX(blocks, t->repeats), MAX(t->own_count, t->other_count)) > INT32_MAX / 2 || t->chunks > UINT16_MAX)
        return fail(BK_ERROR_UNSUPPORTED, "attention of the queries %s is too large for one launch. Split the batch",
                    SHAPE_TEXT(&job->views[ATTENTION_Q]));
    static const char *const names[] = {"attention", "attention_query_grad", "attention_key_grad"};
    Recipe recipe = job_recipe(job, names[t->pass], t->pass == FORWARD ? source_attention : source_attention_grad,
                               WARP_THREADS * (unsigned)t->warps);
    Text *text = &recipe.definitions;
    unsigned varying = 0;
    for (int axis = 0; axis < LEADING_AXES; axis++)
        varying |= (unsigned)(t->extents[axis] > 1) << axis;
    text_add(text, "typedef %s Bias;\n#define OWNS_KEYS %d\n", bias->dtype ? cuda_type(bias->dtype) : "T",
             t->pass == KEY_GRAD);
    text_add(text, "enum { FEATURES = %" PRId64 ", VALUE_FEATURES = %" PRId64 ", LANES = %d, GROUPED = %d };\n",
             job->views[ATTENTION_Q].shape[FEATURES], job->views[ATTENTION_V].shape[FEATURES], common_lanes(job),
             t->sharing > 1);
    text_add(text,
             "enum { CHUNKS = %d, KEY_CHUNK = %d, VALUE_CHUNK = %d, BLOCK = %d, LAST_GROUPS = %d, SINGLE = %d };\n",
             t->chunks, t->key_chunk, t->value_chunk, t->block, (int)((t->other_count - 1) % t->block / GROUP + 1),
             t->single);
    text_add(text,
             "enum { STAGED = %d, STAGES = %d, OWN_TILES = %d, RESIDENT = %d, TENSOR_CORES = %d, IN_PARTS = %d };\n",
             t->staged, STAGES, t->pass == FORWARD ? 1 : 2, t->resident, t->tensor_cores, is_full_f32(job));
    text_add(text, "enum { VARYING = %u, REPEATED = %u, LOOPS = %d, KEEPS_STATISTICS = %d };\n", varying, t->repeated,
             t->parts<t->repeats, job->view_count> ATTENTION_STATISTICS);
    text_add(text, "enum { HAS_BIAS = %d, BIAS_IS_DENSE = %d, KEEPS_BIAS = %d, WANTS_DBIAS = %d };\n", bias->dtype != 0,
             bias->strides[FEATURES] == 1, t->keeps_bias, t->wants_dbias);
    // Blocks that a causal mask hides are skipped, unless their gradient of the bias has to be written.
    text_add(text, "enum { CAUSAL = %d, SKIPS = %d, DROPS = %d, STRICT_ROWS = %d };\n%s%s", settings->causal,
             settings->causal && !t->wants_dbias, settings->dropout > 0, settings->strict_rows, source_tensor_core,
             source_attention_parts);
    add_problem(&recipe.sizes, job, t);
    recipe.arg_count = t->pass == FORWARD ? job->view_count : NOTES + 1;
    recipe.grid[0] = (unsigned)blocks;
    recipe.grid[1] = (unsigned)t->chunks;
    recipe.shared_bytes = (unsigned)t->shared_bytes;
    return generated_new(gpu, &recipe, kernel);
}

static bk_error *add_pass(Gpu *gpu, const Job *job, const Tiling *t, Kernel *sequence, const Route *routes) {
    Kernel *kernel = NULL;
    TRY(new_pass(gpu, job, t, &kernel));
    return sequence_add(sequence, kernel, routes, NOTES + 1);
}

static bk_error *add_gradient(Gpu *gpu, const Job *job, Kernel *sequence) {
    const Tiling queries = find_tiling(gpu, job, QUERY_GRAD), keys = find_tiling(gpu, job, KEY_GRAD);
    const View *dbias = &job->views[ATTENTION_DBIAS];
    const bool sums_parts = queries.wants_dbias && queries.parts > 1;
    Route routes[NOTES + 1] = {0};
    for (int i = 0; i < job->view_count; i++)
        routes[i] = (Route){i};
    routes[NOTES] =
        sequence_reserve(sequence, (size_t)(view_bytes(&job->views[ATTENTION_STATISTICS]) / 2 * NOTE_LANES));
    if (sums_parts)
        routes[ATTENTION_DBIAS] = sequence_reserve(sequence, (size_t)(queries.parts * view_bytes(dbias)));
    TRY(add_pass(gpu, job, &queries, sequence, routes));
    TRY(add_pass(gpu, job, &keys, sequence, routes));
    if (!sums_parts)
        return NULL;
    const int64_t count = view_elements(dbias);
    Map sum = copy_map(2, (int64_t[]){queries.parts, count}, dbias->dtype, (int64_t[]){count, 1}, dbias->dtype,
                       (int64_t[]){0, 1}, REDUCE_SUM);
    sum.operands[1].alignment = (uint8_t)dbias->alignment;
    return sequence_add_map(gpu, job, sequence, &sum, (Route[]){routes[ATTENTION_DBIAS], {ATTENTION_DBIAS}});
}

static bk_error *prepare_own(Gpu *gpu, const Job *job, Kernel **kernel) {
    if (job->kind == JOB_ATTENTION_GRAD) {
        TRY(sequence_new(false, kernel));
        return keep_unless(add_gradient(gpu, job, *kernel), kernel);
    }
    const Tiling tiling = find_tiling(gpu, job, FORWARD);
    return new_pass(gpu, job, &tiling, kernel);
}

bk_error *gpu_prepare_attention(Gpu *gpu, const Job *job, Kernel **kernel) {
    Kernel *candidates[2] = {0};
    TRY(prepare_own(gpu, job, &candidates[0]));
    // cuDNN compiles a kernel for each shape, which pays only for a large job that runs often.
    if (job->modes.tune && !job->modes.deterministic && job_flops(job) >= WORTH_CUDNN)
        TRY(keep_unless(gpu_prepare_cudnn_attention(gpu, job, &candidates[1]), &candidates[0]));
    return choice_new(gpu, job, candidates, candidates[1] ? 2 : 1, kernel);
}
