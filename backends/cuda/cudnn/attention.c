// Attention without a bias, a mask or dropout, through cuDNN's fused kernels. On long sequences they beat our own.
#include "backends/cuda/compose/stages.h"
#include "backends/cuda/cudnn/builder.h"

enum { FIRST_SOUND_VERSION = 91600 }; // earlier gradients are wrong unless the keys fill blocks of 128
enum { WIDEST_HEAD = 128, MAX_OPERATIONS = 20 };
// The Args that follow the job's, in the workspace. cuDNN has one statistic for a row, the sum of our two.
enum { LOGSUMEXP = JOB_MAX_VIEWS, ROW_DOTS, DQ_SUMS, ARG_COUNT };
enum { SCALE = FIRST_CONSTANT, ONE };

// A graph as it is written: each function adds an operation, and gives its result.
typedef struct {
    Builder *builder;
    Descriptor operations[MAX_OPERATIONS];
    int count, virtuals;
} Draft;

// As (batch, heads, tokens, features).
static View four_axes(const View *view) {
    const int64_t *shape = view->shape, *strides = view->strides;
    View merged = {view->dtype,
                   view->alignment,
                   4,
                   {shape[0] * shape[1], shape[2], shape[3], shape[4]},
                   {strides[shape[1] > 1], strides[2], strides[3], 1}};
    for (int axis = 2; axis >= 0; axis--) // cuDNN checks even the strides that mean nothing
        if (merged.shape[axis] == 1)
            merged.strides[axis] = merged.shape[axis + 1] * merged.strides[axis + 1];
    return merged;
}

static View transposed(View view) {
    return (View){view.dtype,
                  view.alignment,
                  4,
                  {view.shape[0], view.shape[1], view.shape[3], view.shape[2]},
                  {view.strides[0], view.strides[1], view.strides[3], view.strides[2]}};
}

// Dense f32, with `width` values for each query.
static View per_query(const Job *job, int64_t width) {
    const View q = four_axes(&job->views[ATTENTION_Q]);
    return (View){BK_F32,
                  16,
                  4,
                  {q.shape[0], q.shape[1], q.shape[2], width},
                  {q.shape[1] * q.shape[2] * width, q.shape[2] * width, width, 1}};
}

static bool is_fit_for_cudnn(const Gpu *gpu, const Job *job) {
    bool fits = gpu->architecture >= 80 && nv.cudnnGetVersion() >= FIRST_SOUND_VERSION &&
                dtype_size(job->views[ATTENTION_Q].dtype) == 2 && !job->views[ATTENTION_BIAS].dtype &&
                !job->attention.causal && job->attention.dropout == 0 && job->attention.scale > 0;
    for (int i = 0; i < job->view_count; i++) {
        if (!holds_tokens(i))
            continue;
        const View *view = &job->views[i], merged = four_axes(view);
        fits &= view->shape[0] == 1 || view->shape[1] == 1 || view->strides[0] == view->shape[1] * view->strides[1];
        fits &= view->alignment == 16 && merged.shape[1] == job->views[ATTENTION_Q].shape[2] && merged.shape[2] > 1 &&
                merged.shape[3] <= WIDEST_HEAD && merged.shape[3] % 8 == 0;
        for (int axis = 0; axis < 3; axis++)
            fits &= merged.strides[axis] > 0 && merged.strides[axis] % 8 == 0;
    }
    return fits;
}

// ---- Operations ----

static Descriptor stored(Draft *draft, View view, int arg) { return describe_view(draft->builder, &view, arg); }
static Descriptor passing(Draft *draft, View view) { return stored(draft, view, FIRST_VIRTUAL + draft->virtuals++); }

static Descriptor constant(Draft *draft, int id, double value) {
    draft->builder->bindings.constants[id - FIRST_CONSTANT] = (float)value;
    return stored(draft, (View){BK_F32, 16, 4, {1, 1, 1, 1}, {1, 1, 1, 1}}, id);
}

static Descriptor pointwise(Draft *draft, cudnnPointwiseMode_t mode, Descriptor x, Descriptor b, Descriptor y) {
    draft->operations[draft->count++] = describe_pointwise(draft->builder, mode, x, b, y);
    return y;
}

static Descriptor product(Draft *draft, Descriptor a, Descriptor b, Descriptor c) {
    Builder *builder = draft->builder;
    const Descriptor settings = create(builder, CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    SET(settings, MATMUL_COMP_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    const Descriptor operation = create(builder, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_MATMUL_DESC, finish(builder, settings));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_MATMUL_ADESC, a);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_MATMUL_BDESC, b);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_MATMUL_CDESC, c);
    draft->operations[draft->count++] = finish(builder, operation);
    return c;
}

static Descriptor summed(Draft *draft, Descriptor x, Descriptor y) {
    Builder *builder = draft->builder;
    const Descriptor settings = create(builder, CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    SET(settings, REDUCTION_COMP_TYPE, DATA_TYPE, 1, &(cudnnDataType_t){CUDNN_DATA_FLOAT});
    SET(settings, REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, 1, &(cudnnReduceTensorOp_t){CUDNN_REDUCE_TENSOR_ADD});
    const Descriptor operation = create(builder, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_REDUCTION_DESC, finish(builder, settings));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y);
    draft->operations[draft->count++] = finish(builder, operation);
    return y;
}

static Descriptor reshaped(Draft *draft, Descriptor x, View view) {
    Builder *builder = draft->builder;
    const Descriptor y = passing(draft, view), operation = create(builder, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y);
    draft->operations[draft->count++] = finish(builder, operation);
    return y;
}

// ---- The two directions ----

#define VIEW(number) stored(draft, four_axes(&job->views[number]), number)

static void draft_forward(Draft *draft, const Job *job) {
#if CUDNN_VERSION >= 91301 // the first headers that name this operation
    Builder *builder = draft->builder;
    const Descriptor operation = create(builder, CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR);
    link_to(builder, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, VIEW(ATTENTION_Q));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, VIEW(ATTENTION_K));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, VIEW(ATTENTION_V));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, VIEW(ATTENTION_OUT));
    link_to(builder, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, constant(draft, SCALE, job->attention.scale));
    if (job->view_count > ATTENTION_STATISTICS)
        link_to(builder, operation, CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC,
                stored(draft, per_query(job, 1), LOGSUMEXP));
    draft->operations[draft->count++] = finish(builder, operation);
#else
    (void)draft, (void)job;
#endif
}

// cuDNN has no operation for the gradient. It knows this pattern, and runs it without storing the scores.
static void draft_gradient(Draft *draft, const Job *job) {
    const View k = four_axes(&job->views[ATTENTION_K]), v = four_axes(&job->views[ATTENTION_V]);
    const View rows = per_query(job, 1), scores = per_query(job, k.shape[2]);
    View by_key = transposed(scores);
    by_key.dtype = k.dtype;
    const Descriptor q = VIEW(ATTENTION_Q), dout = VIEW(ATTENTION_DOUT),
                     keys = stored(draft, transposed(k), ATTENTION_K);
    const Descriptor scale = constant(draft, SCALE, job->attention.scale);
#define ON_SCORES(mode, x, b) pointwise(draft, CUDNN_POINTWISE_##mode, x, b, passing(draft, scores))

    Descriptor dots =
        pointwise(draft, CUDNN_POINTWISE_MUL, dout, VIEW(ATTENTION_OUT), passing(draft, per_query(job, v.shape[3])));
    dots = summed(draft, dots, passing(draft, rows));
    dots = pointwise(draft, CUDNN_POINTWISE_MUL, dots, constant(draft, ONE, 1), stored(draft, rows, ROW_DOTS));

    Descriptor p = product(draft, q, keys, passing(draft, scores));
    p = ON_SCORES(MUL, p, scale);
    p = ON_SCORES(SUB, p, stored(draft, rows, LOGSUMEXP));
    p = ON_SCORES(EXP, p, NULL);
    product(draft, reshaped(draft, p, by_key), dout, VIEW(ATTENTION_DV));

    Descriptor ds = product(draft, dout, stored(draft, transposed(v), ATTENTION_V), passing(draft, scores));
    ds = ON_SCORES(SUB, ds, dots);
    ds = ON_SCORES(MUL, ds, p);
    ds = ON_SCORES(MUL, ds, scale);
    product(draft, reshaped(draft, ds, by_key), q, VIEW(ATTENTION_DK));
    const Descriptor sums =
        product(draft, ds, reshaped(draft, keys, k), stored(draft, per_query(job, k.shape[3]), DQ_SUMS));
    pointwise(draft, CUDNN_POINTWISE_IDENTITY, sums, NULL, VIEW(ATTENTION_DQ));
}

static Kernel *find_engine(Gpu *gpu, const Job *job) {
    LOCKED(&gpu->cudnn_lock);
    Builder builder = {.gpu = gpu};
    Draft draft = {&builder};
    (job->kind == JOB_ATTENTION ? draft_forward : draft_gradient)(&draft, job);
    Kernel *engine = NULL;
    find_engines(&builder, describe_graph(&builder, draft.operations, draft.count), CUDNN_HEUR_MODE_A, job, 1, &engine);
    builder_free(&builder);
    return engine;
}

// From our two statistics to cuDNN's one, or back with the second 0.
static bk_error *add_conversion(Gpu *gpu, const Job *job, Kernel *sequence, Route logsumexp) {
    const View *statistics = &job->views[ATTENTION_STATISTICS];
    const Operand one = {.dtype = BK_F32, .alignment = 16, .strides = {1}};
    const Operand of_two = {.dtype = BK_F32, .alignment = sizeof(float), .strides = {2}};
    const Route first = {ATTENTION_STATISTICS}, second = {ATTENTION_STATISTICS, sizeof(float)};
    Map map = {.rank = 1, .shape = {view_elements(statistics) / 2}, .code = {{CODE_LOAD, BK_F32}}};
    if (job->kind == JOB_ATTENTION) {
        map.input_count = 1, map.output_count = map.length = 2;
        map.code[1] = (Instruction){CODE_CONSTANT, BK_F32};
        map.operands[0] = one, map.operands[1] = map.operands[2] = of_two;
        map.operands[2].value = 1;
        return sequence_add_map(gpu, job, sequence, &map, (Route[]){logsumexp, first, second});
    }
    map.input_count = 2, map.output_count = 1, map.length = 3;
    map.code[1] = (Instruction){CODE_LOAD, BK_F32, 1};
    map.code[2] = (Instruction){CODE_ADD, BK_F32, 0, 1};
    map.operands[0] = map.operands[1] = of_two, map.operands[2] = one;
    map.operands[2].value = 2;
    return sequence_add_map(gpu, job, sequence, &map, (Route[]){first, second, logsumexp});
}

// Takes over the engine.
static bk_error *add_stages(Gpu *gpu, const Job *job, Kernel *engine, Kernel *sequence) {
    Route routes[ARG_COUNT] = {0};
    for (int i = 0; i < job->view_count; i++)
        routes[i] = (Route){i};
    const View rows = per_query(job, 1), sums = per_query(job, job->views[ATTENTION_Q].shape[4]);
    routes[LOGSUMEXP] = sequence_reserve(sequence, (size_t)view_bytes(&rows));
    if (job->kind == JOB_ATTENTION_GRAD) {
        routes[ROW_DOTS] = sequence_reserve(sequence, (size_t)view_bytes(&rows));
        routes[DQ_SUMS] = sequence_reserve(sequence, (size_t)view_bytes(&sums));
        TRY(keep_unless(add_conversion(gpu, job, sequence, routes[LOGSUMEXP]), &engine));
    }
    TRY(sequence_add(sequence, engine, routes, ARG_COUNT));
    return job->kind == JOB_ATTENTION ? add_conversion(gpu, job, sequence, routes[LOGSUMEXP]) : NULL;
}

bk_error *gpu_prepare_cudnn_attention(Gpu *gpu, const Job *job, Kernel **kernel) {
    Kernel *engine = is_fit_for_cudnn(gpu, job) ? find_engine(gpu, job) : NULL;
    if (!engine || job->view_count <= ATTENTION_STATISTICS) {
        *kernel = engine;
        return NULL;
    }
    TRY(keep_unless(sequence_new(false, kernel), &engine));
    return keep_unless(add_stages(gpu, job, engine, *kernel), kernel);
}
