// A trial's buffers and their first values.
#include <math.h>

#include "tests/backend/harness/buffers.h"

void *poisoned(size_t bytes) {
    void *memory = malloc(MAX(bytes, 1));
    if (!memory)
        tap_abandon("out of memory");
    return memset(memory, POISON, bytes);
}

static double tolerance_of(DType dtype) {
    static const double tolerances[DTYPE_LIMIT] = {
        [BK_F32] = 1e-5, [BK_F64] = 1e-13, [BK_BF16] = 0x1p-7, [BK_F16] = 0x1p-10};
    return tolerances[dtype];
}

static void fill(Buffer *buffer, double low, double high) {
    for (int64_t i = buffer->first; i < buffer->first + buffer->count; i++)
        if (dtype_is_float(buffer->dtype))
            store_float(buffer->values, buffer->dtype, i, random_real(low, high));
        else
            store_int(buffer->values, buffer->dtype, i, random_int((int64_t)low, (int64_t)high));
}

void trial_fill(Trial *trial, int arg, double low, double high) { fill(&trial->buffers[arg], low, high); }

static void make_buffer(Buffer *buffer, const View *view, bool is_output) {
    *buffer = (Buffer){.dtype = view->dtype,
                       .count = 1,
                       .same_as = -1,
                       .alignment = MAX(view->alignment, dtype_size(view->dtype)),
                       .is_output = is_output,
                       .tolerance = tolerance_of(view->dtype)};
    for (int axis = 0; axis < view->rank; axis++) {
        const int64_t reach = (view->shape[axis] - 1) * view->strides[axis];
        buffer->first += MIN(reach, 0);
        buffer->count += llabs(reach);
    }
    buffer->values = buffer_origin(buffer, poisoned(buffer_bytes(buffer)));
    buffer->result = buffer_origin(buffer, poisoned(buffer_bytes(buffer)));
    buffer->floor = buffer->count < 16 ? 0.25 : 0; // too few to tell a typical size, and they may all cancel
    if (is_output)
        return;
    if (dtype_is_float(view->dtype))
        fill(buffer, -1, 1);
    else
        fill(buffer, dtype_kind(view->dtype) == BK_KIND_SIGNED ? -9 : 0, view->dtype == BK_BOOL ? 1 : 9);
}

static Arg some_number(DType dtype) {
    return dtype == BK_F64 ? (Arg){.real = random_real(0.25, 1)} : (Arg){.integer = 3};
}

static void make_operand(Trial *trial, int arg, const Map *map, int number) {
    const Operand *operand = &map->operands[number];
    if (operand->kind != OPERAND_MEMORY) {
        trial->args[arg] = some_number(operand->dtype);
        return;
    }
    View view = {.dtype = operand->dtype, .alignment = operand->alignment, .rank = map->rank};
    memcpy(view.shape, map->shape, sizeof view.shape);
    memcpy(view.strides, operand->strides, sizeof view.strides);
    Buffer *buffer = &trial->buffers[arg];
    make_buffer(buffer, &view, number >= map->input_count);
    if (buffer->is_output && dtype_is_float(buffer->dtype))
        buffer->tolerance = fmax(buffer->tolerance, tolerance_of(map->code[operand->value].lane));
    if (buffer->is_output && operand->reduce == REDUCE_SUM) // the size of a sum of terms with random signs
        buffer->floor = 0.25 * sqrt((double)shape_product(map->shape, map->rank) / (double)buffer->count);
}

static void make_operands(Trial *trial, int first, const Map *map, int except_output) {
    for (int i = 0; i < map_operand_count(map); i++)
        if (i != map->input_count + except_output || except_output < 0)
            make_operand(trial, first + i, map, i);
}

static void make_offers(Trial *trial) {
    const Job *job = &trial->job;
    for (int i = 0; i < 2; i++)
        make_operands(trial, job_offer_args(job, i), job->prologues[i], 0);
    if (!job->epilogue)
        return;
    const int first = job_offer_args(job, 2);
    Map stored = *job->epilogue; // whose input 0 shares the view's memory, whatever the bare result's type
    stored.operands[0].dtype = (uint8_t)job->views[job_input_count(job)].dtype;
    make_operands(trial, first, &stored, -1);
    trial->buffers[first].same_as = trial->buffers[first + job->epilogue->input_count].same_as = job_input_count(job);
}

// Takes the taps from pooling random values.
static void fill_taps(Trial *trial) {
    Job pool = job_new(JOB_MAX_POOL);
    pool.window = trial->job.window;
    pool.view_count = 3;
    for (int i = 0; i < 3; i++)
        pool.views[i] = trial->job.views[(i + 2) % 3];
    Buffer x = trial->buffers[2];
    x.values = x.result;
    fill(&x, -1, 1);
    void *y = poisoned((size_t)(trial->buffers[1].count * dtype_size(x.dtype)));
    run_reference(&pool, (Arg[]){{x.values}, {y}, {trial->buffers[1].values}});
    free(y);
}

static void make_views(Trial *trial) {
    const Job *job = &trial->job;
    for (int i = 0; i < job->view_count; i++)
        if (job_takes_number(job, i))
            trial->args[i] = some_number(job->views[i].dtype);
        else if (job->views[i].dtype && (i >= 2 || !job->prologues[i]))
            make_buffer(&trial->buffers[i], &job->views[i], i >= job_input_count(job));
    make_offers(trial);
    if (job->kind == JOB_MAX_POOL_GRAD)
        fill_taps(trial);
    if (job->kind == JOB_ATTENTION_GRAD)
        fill_attention_results(trial);
    if (job->kind == JOB_GATHER || job->kind == JOB_SCATTER)
        trial_fill(trial, 1, 0, (double)job->views[job->kind == JOB_GATHER ? 0 : 2].shape[job->axis] - 1);
    if (job->kind == JOB_SUPPRESS)
        fill_boxes(trial);
    if (job->kind == JOB_SCATTER)
        trial_fill(trial, 2, 0, 1);
    double coarsest = fmax(tolerance_of(job->views[0].dtype), job->modes.tf32 ? 4e-3 : 0);
    // Narrow products in a chain round their factors as well as the result: the scores' gradient or the probabilities,
    // and in TF32 the inputs.
    if ((job->kind == JOB_ATTENTION || job->kind == JOB_ATTENTION_GRAD) && coarsest > tolerance_of(BK_F32))
        coarsest *= 3;
    for (int i = 0; i < trial->arg_count; i++)
        if (dtype_is_float(trial->buffers[i].dtype))
            trial->buffers[i].tolerance = fmax(trial->buffers[i].tolerance, coarsest);
}

Trial *trial_new(const Job *job) {
    const int count = job_arg_count(job);
    Trial *trial = poisoned(sizeof *trial);
    *trial = (Trial){.job = *job,
                     .arg_count = count,
                     .args = calloc((size_t)count, sizeof(Arg)),
                     .buffers = calloc((size_t)count, sizeof(Buffer))};
    if (!trial->args || !trial->buffers)
        tap_abandon("out of memory");
    if (!job->map_count)
        make_views(trial);
    for (int i = 0; i < job->map_count; i++)
        make_operands(trial, i * map_operand_count(job->maps), &job->maps[i], -1);
    must(test_device()->backend->prepare(test_device(), job, &trial->kernel));
    return trial;
}

void trial_free(Trial *trial) {
    for (const Buffer *buffer = trial->buffers; buffer < trial->buffers + trial->arg_count; buffer++)
        if (buffer->dtype) {
            free(buffer_start(buffer, buffer->values));
            free(buffer_start(buffer, buffer->result));
        }
    release(trial->kernel);
    free(trial->buffers);
    free(trial->args);
    free(trial);
}
