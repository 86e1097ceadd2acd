#include "core/launch/jobs.h"

#include "core/launch/elementwise.h"
#include "core/launch/job_call.h"

static Spec shaped_like(const Tensor *tensor, const int64_t *shape) {
    Spec spec = spec_of(tensor);
    memcpy(spec.shape, shape, (size_t)spec.rank * sizeof *shape);
    return spec;
}

static void set_window(Job *job, const Window *window, int spatial) {
    for (int axis = 0; axis < spatial; axis++) {
        job->window.size[axis] = window->size[axis];
        job->window.stride[axis] = window->stride[axis];
        job->window.dilation[axis] = window->dilation[axis];
        job->window.pad_before[axis] = window->pad_before[axis];
    }
    job->window.groups = MAX(window->groups, 1);
}

static void add_bias(Scope *scope, Tensor *y, int channel_axis, Tensor *bias) {
    int64_t shape[MAX_RANK] = {bias->shape[0], 1, 1, 1, 1, 1, 1, 1}, strides[MAX_RANK] = {bias->strides[0]};
    Tensor *column = tensor_alias(scope, bias, y->rank - channel_axis, shape, strides, bias->offset);
    launch_add(scope, y, column);
}

// Offers the bias as an epilogue, and adds it afterwards if the backend declines.
static void submit_with_bias(Scope *scope, JobCall *call, Tensor *y, int channel_axis, Tensor *bias) {
    if (bias && !scope->error) {
        const int64_t channels = y->shape[channel_axis];
        const uint8_t lane = (uint8_t)dtype_lane(y->dtype);
        MapCall offer = {.map = {.rank = 2,
                                 .input_count = 2,
                                 .output_count = 1,
                                 .length = 3,
                                 .shape = {element_count(y) / channels, channels},
                                 .code = {{CODE_LOAD, lane, 0}, {CODE_LOAD, lane, 1}, {CODE_ADD, lane, 0, 1}}}};
        const Placement result = {call->bindings[job_input_count(&call->job)].buffer, 0, {channels, 1}};
        const Placement row = place_dense(scope, bias, ROW_MAJOR);
        map_call_bind(&offer, 0, y->dtype, &result);
        map_call_bind(&offer, 1, bias->dtype, &(Placement){row.buffer, row.offset, {0, 1}});
        map_call_bind(&offer, 2, y->dtype, &result);
        offer.map.operands[2].value = 2;
        memcpy(call->bindings + call->job.view_count, offer.bindings, 3 * sizeof(Binding));
        call->job.epilogue = &offer.map;
        const bool taken = job_submit(scope, y->device, call);
        call->job.epilogue = NULL;
        if (taken)
            return;
    }
    job_submit(scope, y->device, call);
    if (bias)
        add_bias(scope, y, channel_axis, bias);
}

// A sum over nothing is zero.
static Tensor *empty_product(Scope *scope, const Spec *spec, int channel_axis, Tensor *bias) {
    Tensor *y = tensor_full(scope, spec, ROW_MAJOR, 0);
    if (bias && !scope->error)
        add_bias(scope, y, channel_axis, bias);
    return y;
}

static DType product_type(const Tensor *a) { return dtype_is_float(a->dtype) ? a->dtype : BK_I32; }

static Tensor *convolve(Scope *scope, JobKind kind, Tensor *a, int zero_point, Tensor *b, Tensor *bias,
                        const Window *window, const int64_t *result_shape) {
    if (scope->error)
        return failed_tensor();
    Spec spec = shaped_like(a, result_shape);
    spec.dtype = product_type(a);
    if (!check_shape(scope, spec.dtype, spec.rank, spec.shape) || !element_count(a) || !element_count(b) ||
        !shape_product(spec.shape, spec.rank))
        return empty_product(scope, &spec, 1, bias);
    JobCall call = {{kind, .zero_point = zero_point}};
    const JobRecord *record = job_record(&call.job);
    const bool reads_weights = record->conv.w < record->inputs;
    if (reads_weights)
        prefer_channels_last(scope, b);
    for (int i = 0; i < 2; i++) {
        Tensor *input = i ? b : a;
        if (i == record->conv.x && input->shape[1] <= FEW_CHANNELS)
            job_add_tensor(&call, input, place_for_reading(scope, input));
        else
            job_add_channels_last(&call, input, place_dense(scope, input, CHANNELS_LAST));
    }
    Tensor *y = tensor_new(scope, &spec, CHANNELS_LAST);
    job_add_channels_last(&call, y, place_for_writing(scope, y, false));
    set_window(&call.job, window, spec.rank - 2);
    for (int axis = 2; axis < spec.rank; axis++)
        call.job.window.size[axis - 2] = (reads_weights ? b : y)->shape[axis];
    job_set_weights(scope, &call, b);
    submit_with_bias(scope, &call, y, 1, bias);
    return scope->error ? failed_tensor() : y;
}

Tensor *launch_conv(Scope *scope, JobKind kind, Tensor *a, Tensor *b, Tensor *bias, const Window *window,
                    const int64_t *result_shape) {
    return convolve(scope, kind, a, 0, b, bias, window, result_shape);
}

Tensor *launch_integer_conv(Scope *scope, Tensor *x, int zero_point, Tensor *weight, const Window *window,
                            const int64_t *result_shape) {
    return convolve(scope, JOB_CONV, x, zero_point, weight, NULL, window, result_shape);
}

// Row-major or column-major, with any distance between rows or columns that keeps them apart.
static void add_matrix(Scope *scope, JobCall *call, Tensor *matrix) {
    Placement place = place_for_reading(scope, matrix);
    int64_t *strides = place.strides;
    const int64_t rows = matrix->shape[1], columns = matrix->shape[2];
    if ((columns == 1 || strides[2] == 1) && (rows == 1 || strides[1] >= columns)) {
        strides[1] = rows == 1 ? columns : strides[1];
        strides[2] = 1;
    } else if ((rows == 1 || strides[1] == 1) && strides[2] >= rows) {
        strides[1] = 1;
    } else {
        strides[0] = -1;
    }
    if (strides[0] < 0) {
        place = place_copy(scope, matrix, (Layout){0});
        row_major_strides(3, matrix->shape, strides);
    }
    strides[0] = matrix->shape[0] == 1 ? 0 : strides[0];
    job_add_tensor(call, matrix, place);
}

static Tensor *multiply(Scope *scope, Tensor *a, int zero_point, Tensor *b, Tensor *bias) {
    if (scope->error)
        return failed_tensor();
    const Spec spec = {product_type(a), 3, {a->shape[0], a->shape[1], b->shape[2]}, a->device};
    if (!element_count(a) || !element_count(b))
        return empty_product(scope, &spec, 2, bias);
    JobCall call = {{JOB_MATMUL, .zero_point = zero_point}};
    add_matrix(scope, &call, a);
    add_matrix(scope, &call, b);
    Tensor *y = tensor_new(scope, &spec, ROW_MAJOR);
    job_add_tensor(&call, y, place_for_writing(scope, y, false));
    job_set_weights(scope, &call, b);
    submit_with_bias(scope, &call, y, 2, bias);
    return scope->error ? failed_tensor() : y;
}

Tensor *launch_matmul(Scope *scope, Tensor *a, Tensor *b, Tensor *bias) { return multiply(scope, a, 0, b, bias); }

Tensor *launch_integer_matmul(Scope *scope, Tensor *a, int zero_point, Tensor *b) {
    return multiply(scope, a, zero_point, b, NULL);
}

Tensor *launch_max_pool(Scope *scope, Tensor *x, const Window *window, const int64_t *result_shape, Tensor **taps) {
    Spec spec = scope->error ? spec_of(x) : shaped_like(x, result_shape);
    Tensor *y = tensor_new(scope, &spec, CHANNELS_LAST);
    spec.dtype = !scope->error && shape_product(window->size, x->rank - 2) <= 256 ? BK_U8 : BK_I32;
    if (taps)
        *taps = tensor_new(scope, &spec, CHANNELS_LAST);
    if (scope->error || !element_count(y))
        return y;
    JobCall call = {{JOB_MAX_POOL}};
    job_add_channels_last(&call, x, place_dense(scope, x, CHANNELS_LAST));
    job_add_channels_last(&call, y, place_for_writing(scope, y, false));
    if (taps)
        job_add_channels_last(&call, *taps, place_for_writing(scope, *taps, false));
    set_window(&call.job, window, x->rank - 2);
    job_submit(scope, x->device, &call);
    return y;
}

Tensor *launch_max_pool_grad(Scope *scope, Tensor *dy, Tensor *taps, const Window *window, const int64_t *x_shape) {
    if (scope->error)
        return failed_tensor();
    const Spec spec = shaped_like(dy, x_shape);
    if (!element_count(dy))
        return tensor_full(scope, &spec, ROW_MAJOR, 0);
    Tensor *dx = tensor_new(scope, &spec, CHANNELS_LAST);
    JobCall call = {{JOB_MAX_POOL_GRAD}};
    job_add_channels_last(&call, dy, place_dense(scope, dy, CHANNELS_LAST));
    job_add_channels_last(&call, taps, place_dense(scope, taps, CHANNELS_LAST));
    job_add_channels_last(&call, dx, place_for_writing(scope, dx, false));
    set_window(&call.job, window, dy->rank - 2);
    job_submit(scope, dy->device, &call);
    return dx;
}

Tensor *launch_resample(Scope *scope, Tensor *x, int axis, int64_t length, const Resample *resample) {
    if (scope->error)
        return failed_tensor();
    Spec spec = spec_of(x);
    spec.shape[axis] = length;
    if (!element_count(x) || !length)
        return tensor_full(scope, &spec, ROW_MAJOR, 0);
    const Order order = axis >= 2 ? order_of(x) : ROW_MAJOR;
    Tensor *y = tensor_new(scope, &spec, order);
    const int64_t inner = shape_product(x->shape + axis + 1, x->rank - axis - 1) * (order ? x->shape[1] : 1);
    const int64_t outer = element_count(x) / inner / x->shape[axis];
    JobCall call = {{JOB_RESAMPLE}};
    job_add_row_major(&call, x->dtype, 3, (int64_t[]){outer, x->shape[axis], inner}, place_dense(scope, x, order));
    job_add_row_major(&call, x->dtype, 3, (int64_t[]){outer, length, inner}, place_for_writing(scope, y, false));
    call.job.resample = *resample;
    job_submit(scope, x->device, &call);
    return y;
}

Tensor *launch_gather(Scope *scope, Tensor *x, int axis, Tensor *index) {
    Spec spec = spec_of(index);
    spec.dtype = x->dtype;
    Tensor *y = tensor_new(scope, &spec, order_of(x));
    if (scope->error || !element_count(y))
        return y;
    JobCall call = {{JOB_GATHER}};
    job_add_tensor(&call, x, place_for_reading(scope, x));
    job_add_tensor(&call, index, place_for_reading(scope, index));
    job_add_tensor(&call, y, place_for_writing(scope, y, false));
    call.job.axis = axis;
    job_submit(scope, x->device, &call);
    return y;
}

void launch_scatter(Scope *scope, Tensor *y, int axis, Tensor *index, Tensor *source, ScatterMode mode) {
    if (scope->error || !element_count(source))
        return;
    JobCall call = {{JOB_SCATTER}};
    for (int i = 0; i < 2; i++) {
        Tensor *input = i ? index : source;
        job_add_tensor(&call, input,
                       input->storage == y->storage ? place_copy(scope, input, (Layout){0})
                                                    : place_for_reading(scope, input));
    }
    job_add_tensor(&call, y, place_for_writing(scope, y, false));
    call.job.axis = axis;
    call.job.accumulate = mode;
    job_submit(scope, y->device, &call);
}

void launch_top_k(Scope *scope, Tensor *x, int64_t k, bool largest, Tensor *results[2]) {
    Spec spec = spec_of(x);
    const int64_t length = x->rank ? x->shape[x->rank - 1] : 1;
    if (x->rank)
        spec.shape[x->rank - 1] = k;
    results[0] = tensor_new(scope, &spec, ROW_MAJOR);
    spec.dtype = BK_I64;
    results[1] = tensor_new(scope, &spec, ROW_MAJOR);
    if (scope->error || !element_count(results[0]))
        return;
    JobCall call = {{JOB_TOP_K}};
    const int64_t rows = element_count(x) / length;
    job_add_row_major(&call, x->dtype, 2, (int64_t[]){rows, length}, place_dense(scope, x, ROW_MAJOR));
    for (int i = 0; i < 2; i++)
        job_add_row_major(&call, results[i]->dtype, 2, (int64_t[]){rows, k},
                          place_for_writing(scope, results[i], false));
    call.job.largest = largest;
    job_submit(scope, x->device, &call);
}

void launch_external(Scope *scope, Kernel *kernel, size_t bytes, bool recordable, Tensors reads, Tensors writes) {
    const int count = reads.count + writes.count;
    Binding *bindings = scope_allocate(scope, (size_t)count, sizeof *bindings);
    Device *device = common_device(scope, writes.count ? writes : reads);
    if (!REQUIRE(scope, device, BK_ERROR_ARGUMENT, "a kernel needs at least one tensor"))
        return;
    for (int i = 0; i < count && !scope->error; i++) {
        Tensor *tensor = i < reads.count ? reads.items[i] : writes.items[i - reads.count];
        if (!tensor)
            continue;
        const Placement place =
            i < reads.count ? place_dense(scope, tensor, ROW_MAJOR) : place_row_major_for_writing(scope, tensor);
        bindings[i] = binding_of(&place, tensor->dtype);
    }
    submit(scope, &(Submission){device, bindings, count, .external = kernel, bytes, .read_count = reads.count,
                                .recordable = recordable});
}
