// The three sampling jobs as internal ops. Each is a derivative of one sum, that of dy * scale * x(point) over all
// points, so their gradients are each other, with the interpolant differentiated more often.
#include "core/ops/sample.h"

#include "core/launch/job_call.h"

enum { X, POINTS, SCALES, DY }; // the data gradient has dy in place of x

static const Op op_sample, op_data_grad, op_point_grad;

static Sampling sampling_of(const Call *call) {
    Sampling sampling = {(int32_t)attr_int(call->attrs, "filter"), (int32_t)attr_int(call->attrs, "padding"),
                         (int32_t)attr_int(call->attrs, "units"), (int32_t)attr_int(call->attrs, "samples")};
    for (int i = 0; i < MAX_SPATIAL; i++)
        sampling.orders[i] = (int32_t)attr_find(call->attrs, "orders")->ints[i];
    return sampling;
}

static Tensor *call_sampling(Scope *scope, const Op *op, Tensors inputs, const Spec *x, Sampling sampling,
                             Tensor **second_output) {
    int64_t orders[MAX_SPATIAL];
    for (int i = 0; i < MAX_SPATIAL; i++)
        orders[i] = sampling.orders[i];
    Tensor *outputs[2] = {NULL, NULL};
    call_op_outputs(scope, op, inputs,
                    ATTRS(int_attr("filter", sampling.filter), int_attr("padding", sampling.padding),
                          int_attr("units", sampling.units), int_attr("samples", sampling.samples),
                          ints_attr("orders", orders, MAX_SPATIAL), ints_attr("shape", x->shape, x->rank)),
                    outputs, second_output ? 2 : 1);
    if (second_output)
        *second_output = outputs[1];
    return outputs[0];
}

static Spec image_spec(const Call *call, const Tensor *first_input) {
    const Attr *shape = attr_find(call->attrs, "shape");
    Spec spec = {first_input->dtype, shape->count, .device = first_input->device};
    memcpy(spec.shape, shape->ints, (size_t)spec.rank * sizeof(int64_t));
    return spec;
}

// ---- The jobs ----

static void add_dense(Scope *scope, JobCall *job, Tensor *tensor, bool is_output) {
    if (!tensor)
        job_add_tensor(job, NULL, (Placement){0});
    else
        job_add_row_major(job, tensor->dtype, tensor->rank, tensor->shape,
                          is_output ? place_for_writing(scope, tensor, false) : place_dense(scope, tensor, ROW_MAJOR));
}

// y or dy, whose channels-last memory the job sees as (N, P, G, K, C).
static void add_values(JobCall *job, const Tensor *values, const Tensor *points, Placement place) {
    const int64_t *shape = points->shape, channels = values->shape[1] / (shape[2] * shape[3]);
    job_add_row_major(job, values->dtype, 5, (int64_t[]){shape[0], shape[1], shape[2], shape[3], channels}, place);
}

static JobCall begin_job(Scope *scope, const Call *call, JobKind kind) {
    JobCall job = {{kind}};
    job.job.sampling = sampling_of(call);
    const Placement first = place_dense(scope, call->in[X], CHANNELS_LAST);
    if (kind == JOB_SAMPLE_DATA_GRAD)
        add_values(&job, call->in[X], call->in[POINTS], first);
    else
        job_add_channels_last(&job, call->in[X], first);
    add_dense(scope, &job, call->in[POINTS], false);
    add_dense(scope, &job, call->in[SCALES], false);
    return job;
}

static bool has_work(const Call *call) { return element_count(call->in[X]) && element_count(call->in[POINTS]); }

// Only the gradient of the first input does without that input.
static void save_inputs(Call *call) {
    for (int i = 0; i < call->input_count; i++)
        if (i != X || call->op == &op_point_grad || call->wants_grad[POINTS] || call->wants_grad[SCALES])
            call->saved[i] = call->in[i];
}

static void run_sample(Scope *scope, Call *call) {
    Tensor *x = call->in[X], *points = call->in[POINTS];
    const Spec spec = {x->dtype, 3, {points->shape[0], x->shape[1] * points->shape[3], points->shape[1]}, x->device};
    Tensor *y = call->out[0] = tensor_new(scope, &spec, CHANNELS_LAST);
    save_inputs(call);
    if (scope->error || !element_count(y))
        return;
    JobCall job = begin_job(scope, call, JOB_SAMPLE);
    add_values(&job, y, points, place_for_writing(scope, y, false));
    job_submit(scope, x->device, &job);
}

static void run_data_grad(Scope *scope, Call *call) {
    Spec spec = image_spec(call, call->in[X]);
    spec.dtype = dtype_lane(spec.dtype);
    Tensor *dx = has_work(call) ? tensor_new(scope, &spec, CHANNELS_LAST) : tensor_full(scope, &spec, ROW_MAJOR, 0);
    save_inputs(call);
    if (!scope->error && has_work(call)) {
        JobCall job = begin_job(scope, call, JOB_SAMPLE_DATA_GRAD);
        job_add_channels_last(&job, dx, place_for_writing(scope, dx, false));
        job_submit(scope, dx->device, &job);
    }
    call->out[0] = cast(scope, dx, call->in[X]->dtype);
}

static void run_point_grad(Scope *scope, Call *call) {
    Spec spec = spec_of(call->in[POINTS]);
    for (int i = 0; i < call->output_count; i++, spec.rank--)
        call->out[i] = has_work(call) ? tensor_new(scope, &spec, ROW_MAJOR) : tensor_full(scope, &spec, ROW_MAJOR, 0);
    save_inputs(call);
    if (scope->error || !has_work(call))
        return;
    JobCall job = begin_job(scope, call, JOB_SAMPLE_POINT_GRAD);
    add_values(&job, call->in[DY], call->in[POINTS], place_dense(scope, call->in[DY], CHANNELS_LAST));
    for (int i = 0; i < call->output_count; i++)
        add_dense(scope, &job, call->out[i], true);
    job_submit(scope, spec.device, &job);
}

// ---- Their gradients ----

Tensor *sample(Scope *scope, SampleInputs inputs, Sampling sampling) {
    const Spec x = spec_of(inputs.x);
    const int64_t pixels = shape_product(x.shape + 2, x.rank - 2);
    REQUIRE(scope, pixels > 0 && pixels <= INT32_MAX, BK_ERROR_SHAPE,
            "the images of input %s must have at least one pixel, and under 2^31.", SHAPE_TEXT(&x));
    return call_sampling(scope, &op_sample, TENSORS(inputs.x, inputs.points, inputs.scales), &x, sampling, NULL);
}

void sample_gradients(Scope *scope, SampleInputs inputs, const Spec *x, Sampling sampling, Tensor *dy,
                      const bool wants[3], Tensor *grads[3]) {
    if (wants[X])
        grads[X] = call_sampling(scope, &op_data_grad, TENSORS(dy, inputs.points, inputs.scales), x, sampling, NULL);
    if (wants[POINTS] || wants[SCALES])
        grads[POINTS] = call_sampling(scope, &op_point_grad, TENSORS(inputs.x, inputs.points, inputs.scales, dy), x,
                                      sampling, wants[SCALES] ? &grads[SCALES] : NULL);
}

static void grad_sample(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    sample_gradients(scope, (SampleInputs){call->saved[X], call->saved[POINTS], call->saved[SCALES]}, &call->specs[X],
                     sampling_of(call), dy[0], call->wants_grad, grads);
}

static void grad_data_grad(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    const SampleInputs inputs = {dy[0], call->saved[POINTS], call->saved[SCALES]};
    const Spec x = spec_of(dy[0]);
    if (call->wants_grad[X])
        grads[X] = sample(scope, inputs, sampling_of(call));
    sample_gradients(scope, inputs, &x, sampling_of(call), call->saved[X],
                     (bool[]){false, call->wants_grad[POINTS], call->wants_grad[SCALES]}, grads);
}

static Tensor *added(Scope *scope, Tensor *sum, Tensor *term) {
    return sum && term ? FORMULA(scope, "a, b: a + b", sum, term) : sum ? sum : term;
}

// A sum of terms, each the first sum with other scales: one for each coordinate, and one for the gradient of the
// scales.
static void grad_point_grad(Scope *scope, const Call *call, Tensor *const *dy, Tensor **grads) {
    Tensor *const *saved = call->saved;
    const int axes = call->specs[X].rank - 2;
    for (int term = 0; term <= axes; term++) {
        const bool is_coordinate = term < axes;
        if (!dy[!is_coordinate])
            continue;
        Sampling sampling = sampling_of(call);
        Tensor *factor = dy[1];
        if (is_coordinate) {
            sampling.orders[term]++;
            factor = drop_axes(scope, slice(scope, dy[0], 4, term, term + 1, 1), AXIS(4));
        }
        const bool is_scaled = is_coordinate && saved[SCALES];
        const SampleInputs inputs = {saved[X], saved[POINTS],
                                     is_scaled ? FORMULA(scope, "a, b: a * b", factor, saved[SCALES]) : factor};
        const bool wants[] = {call->wants_grad[X], call->wants_grad[POINTS], is_scaled && call->wants_grad[SCALES]};
        Tensor *parts[DY + 1] = {NULL};
        sample_gradients(scope, inputs, &call->specs[X], sampling, saved[DY], wants, parts);
        if (wants[SCALES])
            parts[SCALES] = FORMULA(scope, "a, b: a * b", factor, parts[SCALES]);
        if (call->wants_grad[DY])
            parts[DY] = sample(scope, inputs, sampling);
        for (int i = 0; i <= DY; i++)
            grads[i] = added(scope, grads[i], parts[i]);
    }
}

static const AttrSchema schema[] = {{"filter", ATTR_INT},
                                    {"padding", ATTR_INT},
                                    {"units", ATTR_INT},
                                    {"samples", ATTR_INT},
                                    {"orders", ATTR_INTS},
                                    {"shape", ATTR_INTS},
                                    {0}};

static const Op op_sample = {.name = "sample",
                             .inputs = "x, points, scales?",
                             .attrs = schema,
                             .internal = true,
                             .run = run_sample,
                             .grad = grad_sample};
static const Op op_data_grad = {.name = "sample_data_grad",
                                .inputs = "dy, points, scales?",
                                .attrs = schema,
                                .internal = true,
                                .run = run_data_grad,
                                .grad = grad_data_grad};
static const Op op_point_grad = {.name = "sample_point_grad",
                                 .inputs = "x, points, scales?, dy",
                                 .outputs = "dpoints, dscales?",
                                 .attrs = schema,
                                 .internal = true,
                                 .run = run_point_grad,
                                 .grad = grad_point_grad};
