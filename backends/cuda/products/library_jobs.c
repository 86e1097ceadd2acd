// Fitting a job to cuDNN or cuBLASLt: finding the epilogues that they have, and copying what they cannot read.
#include "backends/cuda/compose/stages.h"
#include "backends/cuda/emit/offers.h"
#include "backends/cuda/jobs.h"

View as_channels_last(View view) {
    int64_t stride = view.shape[1];
    view.strides[1] = 1;
    for (int axis = view.rank - 1; axis >= 0; axis -= axis == 2 ? 2 : 1) {
        view.strides[axis] = stride;
        stride *= view.shape[axis];
    }
    return view;
}

static int64_t covered_extent(const Job *job, int axis) {
    const Window *window = &job->window;
    return (conv_views(job).y->shape[axis + 2] - 1) * window->stride[axis] +
           (window->size[axis] - 1) * window->dilation[axis] + 1;
}

int64_t padding_after(const Job *job, int axis) {
    const int64_t before = job->window.pad_before[axis];
    const int64_t least = covered_extent(job, axis) - before - conv_views(job).x->shape[axis + 2];
    const int64_t most = least + job->window.stride[axis] - 1;
    return MAX(least, MIN(before, most));
}

// ---- Fusions ----

static int without_casts(const Map *map, int value) {
    while (map->code[value].code == CODE_CAST && map->code[value].b == map->operands[0].dtype)
        value = map->code[value].a;
    return value;
}

// Sorts the terms of a sum into the product, the bias and the residual. False if there is any other.
static bool match_terms(const Map *map, int value, int first_arg, LibraryEpilogue *fusion, int *products) {
    const Instruction *term = &map->code[without_casts(map, value)];
    if (term->code == CODE_ADD)
        return match_terms(map, term->a, first_arg, fusion, products) &&
               match_terms(map, term->b, first_arg, fusion, products);
    if (term->code != CODE_LOAD || term->lane != BK_F32)
        return false;
    if (term->a == 0)
        return ++*products == 1;
    const Operand *operand = &map->operands[term->a];
    if (operand->kind != OPERAND_MEMORY || operand->alignment < 16 || operand->strides[1] != 1 ||
        dtype_lane(operand->dtype) != BK_F32)
        return false;
    if (operand->strides[0] == 0 && !fusion->bias) {
        fusion->bias = first_arg + term->a;
        fusion->bias_dtype = operand->dtype;
        return true;
    }
    const bool is_residual =
        !fusion->residual && operand->strides[0] == map->shape[1] && operand->dtype == map->operands[0].dtype;
    fusion->residual = first_arg + term->a;
    return is_residual;
}

static bool match_fusion(const Job *job, LibraryEpilogue *fusion) {
    const Map *map = job->epilogue;
    if (!map || map->output_count != 1 || (job->kind != JOB_CONV && job->kind != JOB_MATMUL))
        return false;
    int value = without_casts(map, map->operands[map->input_count].value), products = 0;
    *fusion = (LibraryEpilogue){.relu = map->code[value].code == CODE_RELU};
    if (fusion->relu)
        value = map->code[value].a;
    return match_terms(map, value, job_offer_args(job, 2), fusion, &products) && products == 1 && fusion->bias;
}

bool library_knows_epilogue(const Job *job) {
    LibraryEpilogue fusion;
    return !job->epilogue || match_fusion(job, &fusion);
}

// ---- Copies ----

static Job without_offers(const Job *job) {
    Job bare;
    memcpy(&bare, job, sizeof bare);
    bare.prologues[0] = bare.prologues[1] = bare.epilogue = NULL;
    return bare;
}

static bk_error *add_zeros(Gpu *gpu, const Job *job, Kernel *sequence, const View *view, Route route) {
    const Map map = {
        .rank = 1,
        .output_count = 1,
        .length = 1,
        .shape = {shape_product(view->shape, view->rank)},
        .operands = {{.dtype = (uint8_t)view->dtype, .alignment = (uint8_t)view->alignment, .strides = {1}}},
        .code = {{.code = CODE_CONSTANT, .lane = BK_F32}}};
    return sequence_add_map(gpu, job, sequence, &map, &route);
}

// Runs the convolution on a channels-last copy of x, which with `pad` also has its padding written out.
static bk_error *add_copied_convolution(Gpu *gpu, const Job *job, bool pad, Kernel *sequence) {
    const ConvViews views = conv_views(job);
    Job inner = without_offers(job);
    View *copy = &inner.views[views.x_arg];
    int64_t overlap[MAX_RANK];
    memcpy(overlap, views.x->shape, sizeof overlap);
    for (int axis = 0; pad && axis < copy->rank - 2; axis++) {
        copy->shape[axis + 2] = covered_extent(job, axis);
        inner.window.pad_before[axis] = 0;
    }
    *copy = as_channels_last(*copy);
    copy->alignment = 16;
    const Route whole = sequence_reserve(sequence, (size_t)view_bytes(copy));
    Route original = {views.x_arg}, part = whole, routes[] = {{0}, {1}, {2}};
    bool overlaps = true;
    for (int axis = 2; pad && axis < copy->rank; axis++) {
        const int64_t before = job->window.pad_before[axis - 2];
        overlap[axis] = MIN(views.x->shape[axis] + before, copy->shape[axis]) - MAX(before, 0);
        overlaps &= overlap[axis] > 0;
        part.offset += MAX(before, 0) * copy->strides[axis] * dtype_size(copy->dtype);
        original.offset += MAX(-before, 0) * views.x->strides[axis] * dtype_size(copy->dtype);
    }
    routes[views.x_arg] = whole;

    const bool is_input = job->kind != JOB_CONV_DATA_GRAD;
    if (pad)
        TRY(add_zeros(gpu, job, sequence, is_input ? copy : views.x, is_input ? whole : (Route){views.x_arg}));
    if (is_input && overlaps)
        TRY(sequence_add_copy(gpu, job, sequence, overlap, views.x, copy, true, (Route[]){original, part}));
    Kernel *kernel;
    TRY(gpu_prepare_cudnn(gpu, &inner, NULL, &kernel));
    TRY(sequence_add(sequence, kernel, routes, 3));
    if (!is_input && overlaps)
        TRY(sequence_add_copy(gpu, job, sequence, overlap, copy, views.x, true, (Route[]){part, original}));
    return NULL;
}

static bk_error *copied_convolution(Gpu *gpu, const Job *job, bool pad, Kernel **kernel) {
    TRY(sequence_new(false, kernel));
    return keep_unless(add_copied_convolution(gpu, job, pad, *kernel), kernel);
}

static bk_error *add_copied_product(Gpu *gpu, const Job *job, Kernel *sequence) {
    Job inner = without_offers(job);
    Route routes[] = {{0}, {1}, {2}};
    for (int i = 0; i < 2; i++) {
        View *view = &inner.views[i];
        if (cublas_can_read(view))
            continue;
        *view = (View){view->dtype,
                       16,
                       3,
                       {view->shape[0], view->shape[1], view->shape[2]},
                       {view->shape[1] * view->shape[2], view->shape[2], 1}};
        routes[i] = sequence_reserve(sequence, (size_t)view_bytes(view));
    }
    for (int i = 0; i < 2; i++)
        if (routes[i].from == FROM_WORKSPACE)
            TRY(sequence_add_copy(gpu, job, sequence, job->views[i].shape, &job->views[i], &inner.views[i], false,
                                  (Route[]){{i}, routes[i]}));
    Kernel *kernel;
    TRY(gpu_prepare_cublas(gpu, &inner, NULL, &kernel));
    return sequence_add(sequence, kernel, routes, 3);
}

// Whether the library can take the job's memory as it is. Some of cuDNN's engines accept uneven padding and then give
// wrong sums, so that is always written out.
static bool is_direct(const Job *job, bool *pads) {
    if (job->kind == JOB_MATMUL)
        return cublas_can_read(&job->views[0]) && cublas_can_read(&job->views[1]);
    for (int axis = 0; axis < job->views[0].rank - 2; axis++)
        *pads |= job->window.pad_before[axis] < 0 || padding_after(job, axis) != job->window.pad_before[axis];
    return !*pads && is_channels_last(conv_views(job).x);
}

static bk_error *prepare_bare(Gpu *gpu, const Job *job, Kernel **kernel) {
    const Job bare = without_offers(job);
    bool pads = false;
    const bool direct = is_direct(job, &pads);
    if (job->kind == JOB_MATMUL && direct)
        return gpu_prepare_cublas(gpu, &bare, NULL, kernel);
    if (job->kind == JOB_MATMUL) {
        TRY(sequence_new(false, kernel));
        return keep_unless(add_copied_product(gpu, job, *kernel), kernel);
    }
    bk_error *error = direct ? gpu_prepare_cudnn(gpu, &bare, NULL, kernel) : copied_convolution(gpu, job, pads, kernel);
    if (!error || error->code == BK_ERROR_MEMORY || pads)
        return error;
    release(error); // some paddings have no engine
    return copied_convolution(gpu, job, true, kernel);
}

// ---- What the libraries lack, or get wrong ----

// From pytorch/pytorch 163539, 166480 and 167024: in these versions, a narrow 3-D convolution can be silently wrong.
static bool has_faulty_volumes(const Job *job) {
    const size_t version = nv.cudnnGetVersion();
    if (job->kind == JOB_MATMUL || job->views[0].rank != 5)
        return false;
    return dtype_size(job->views[0].dtype) == 2 ? version >= 90800 && version < 91500
                                                : job->modes.tf32 && version >= 91002 && version < 91600;
}

static bool lacks_type(const Gpu *gpu, DType dtype) {
    return (dtype == BK_BF16 && gpu->architecture < 80) || (dtype == BK_F16 && gpu->architecture < 70);
}

// Runs the job on f32 copies of its views.
static bk_error *add_widened(Gpu *gpu, const Job *job, Kernel *sequence) {
    const bool is_convolution = job->kind != JOB_MATMUL;
    Job inner = without_offers(job);
    inner.modes.tf32 = false;
    Route routes[3];
    View copies[3];
    for (int i = 0; i < 3; i++) {
        const View *view = &job->views[i];
        const int64_t *shape = view->shape, batch = i < 2 && !view->strides[0] ? 1 : shape[0];
        copies[i] =
            is_convolution
                ? as_channels_last(*view)
                : (View){0, 0, 3, {batch, shape[1], shape[2]}, {batch > 1 ? shape[1] * shape[2] : 0, shape[2], 1}};
        copies[i].dtype = BK_F32;
        copies[i].alignment = 16;
        routes[i] = sequence_reserve(sequence, (size_t)view_bytes(&copies[i]));
        inner.views[i] = copies[i];
        inner.views[i].shape[0] = shape[0];
    }
    for (int i = 0; i < 2; i++)
        TRY(sequence_add_copy(gpu, job, sequence, copies[i].shape, &job->views[i], &copies[i], is_convolution,
                              (Route[]){{i}, routes[i]}));
    Kernel *kernel = NULL;
    TRY(prepare_bare(gpu, &inner, &kernel));
    TRY(sequence_add(sequence, kernel, routes, 3));
    return sequence_add_copy(gpu, job, sequence, copies[2].shape, &copies[2], &job->views[2], is_convolution,
                             (Route[]){routes[2], {2}});
}

static bk_error *prepare_in_f32(Gpu *gpu, const Job *job, Kernel **kernel) {
    if (job->views[0].dtype == BK_F32) {
        Job exact = without_offers(job);
        exact.modes.tf32 = false;
        return prepare_bare(gpu, &exact, kernel);
    }
    TRY(sequence_new(false, kernel));
    return keep_unless(add_widened(gpu, job, *kernel), kernel);
}

bk_error *gpu_prepare_library(Gpu *gpu, const Job *job, Kernel **kernel) {
    LibraryEpilogue fusion;
    bool pads = false;
    const bool needs_f32 = lacks_type(gpu, job->views[0].dtype) || has_faulty_volumes(job);
    if (!needs_f32 && is_direct(job, &pads) && match_fusion(job, &fusion))
        TRY((job->kind == JOB_MATMUL ? gpu_prepare_cublas : gpu_prepare_cudnn)(gpu, job, &fusion, kernel));
    if (*kernel)
        return NULL;
    Kernel *bare = NULL;
    TRY((needs_f32 ? prepare_in_f32 : prepare_bare)(gpu, job, &bare));
    return append_epilogue(gpu, job, bare, kernel);
}
