// Fourier transforms, and the windows and filters that go with them. ONNX keeps complex numbers as pairs too.
#include "core/onnx/operators/operator.h"
#include "core/ops/fft.h"

// ONNX gives real values a last axis of 1.
static Tensor *transform(Task *task, Tensor *x, const Fourier *fourier) {
    Scope *scope = task->scope;
    const int64_t parts = x->shape[x->rank - 1];
    if (!REQUIRE(scope, dtype_is_float(x->dtype), BK_ERROR_TYPE, "it needs a floating type") ||
        !REQUIRE(scope, parts == 1 || parts == 2, BK_ERROR_SHAPE, "the last axis of %s must have the size 1 or 2",
                 SHAPE_TEXT(x)))
        return failed_tensor();
    Tensor *y = fourier_transform(scope, parts == 1 ? drop_axes(scope, x, AXIS(x->rank - 1)) : x, parts == 2, fourier);
    return cast(scope, fourier->inverse && fourier->one_sided ? unsqueeze(scope, y, y->rank) : y, x->dtype);
}

static void run_dft(Task *task) {
    Tensor *x = task_input(task, 0);
    const int64_t given = task->opset < 20 ? int_option(task, "axis") : int_input(task, 2, -2);
    const int64_t axis = given < 0 ? given + x->rank : given, length = int_input(task, 1, WHOLE_AXIS);
    if (REQUIRE(task->scope, axis >= 0 && axis < x->rank - 1, BK_ERROR_INDEX,
                "axis %" PRId64 " is no signal axis of %s", given, SHAPE_TEXT(x)))
        task->out[0] = transform(task, x,
                                 &(Fourier){int_option(task, "inverse"), int_option(task, "onesided"), .count = 1,
                                            .axes = {(int)axis}, .lengths = {length}});
}

static void run_stft(Task *task) {
    Scope *scope = task->scope;
    Tensor *signal = task_input(task, 0), *window = task_input(task, 2);
    if (!require_rank(task, signal, 2, 3) || (window && !require_rank(task, window, 1, 1)))
        return;
    signal = signal->rank == 2 ? unsqueeze(scope, signal, 2) : signal;
    const int64_t step = int_input(task, 1, 0),
                  length = int_input(task, 3, window ? window->shape[0] : signal->shape[1]);
    if (!REQUIRE(scope, step >= 1 && length >= 1 && length <= signal->shape[1], BK_ERROR_SHAPE,
                 "frames of %" PRId64 " samples, %" PRId64 " apart, do not fit the signal %s", length, step,
                 SHAPE_TEXT(signal)) ||
        !require_vector(scope, signal, window, "the window", length))
        return;
    const int64_t count = (signal->shape[1] - length) / step + 1;
    Tensor *samples = formula_with(scope, "frame, sample, step: frame * step + sample",
                                   TENSORS(positions_along(scope, task->device, 2, 0, count),
                                           positions_along(scope, task->device, 2, 1, length), integer(scope, step)),
                                   OPTIONS(.compute = BK_I64));
    Tensor *frames = CALL(task, "index", NO_ATTRS, signal, NULL, samples);
    if (window)
        frames = CALL(task, "mul", NO_ATTRS, frames, along_axis(scope, window, 2, 4));
    task->out[0] =
        transform(task, frames,
                  &(Fourier){.one_sided = int_option(task, "onesided"), .count = 1, .axes = {2}, .lengths = {length}});
}

static DType output_type(const Task *task) {
    return has_option(task, "output_datatype") ? (DType)int_option(task, "output_datatype") : BK_F32;
}

static void run_window(Task *task) {
    Scope *scope = task->scope;
    const int64_t size = int_input(task, 0, 0);
    const double period = (double)size - (int_option(task, "periodic") ? 0 : 1);
    task->out[0] = formula_with(scope, task->node->kind->text,
                                TENSORS(positions(scope, task->device, 1, &size), number(scope, 2 * M_PI / period)),
                                OPTIONS(.compute = BK_F64, .dtypes = {output_type(task)}));
}

static double to_mel(double hertz) { return 2595 * log10(1 + hertz / 700); }

// Triangles between bins that are evenly spaced in mel, rounded as ONNX's reference does.
static void run_mel_weights(Task *task) {
    Scope *scope = task->scope;
    const int64_t bands = int_input(task, 0, 0), length = int_input(task, 1, 0), rate = int_input(task, 2, 0);
    const double low = float_input_or(task, 3, 0), high = float_input_or(task, 4, 0);
    if (!REQUIRE(scope, bands >= 0 && bands < INT32_MAX && length >= 1 && rate >= 1, BK_ERROR_ARGUMENT,
                 "it cannot have %" PRId64 " bands for %" PRId64 " samples at the rate %" PRId64, bands, length,
                 rate) ||
        !REQUIRE(scope, low >= 0 && low <= high, BK_ERROR_ARGUMENT, "%g to %g is no range of frequencies", low, high))
        return;
    Tensor *edges = formula_with(
        scope, "i, low, step, samples, rate: floor(samples * (700 * (pow(10, (i * step + low) / 2595) - 1)) / rate)",
        TENSORS(positions_along(scope, task->device, 1, 0, bands + 2), number(scope, to_mel(low)),
                number(scope, (to_mel(high) - to_mel(low)) / (double)(bands + 2)), number(scope, (double)length + 1),
                integer(scope, rate)),
        OPTIONS(.compute = BK_F64));
    task->out[0] = formula_with(scope,
                                "bin, left, peak, right: bin == peak ? 1 : bin < left || bin >= right ? 0 : "
                                "bin < peak ? (bin - left) / (peak - left) : (right - bin) / (right - peak)",
                                TENSORS(positions_along(scope, task->device, 2, 0, length / 2 + 1),
                                        slice(scope, edges, 0, 0, bands, 1), slice(scope, edges, 0, 1, bands + 1, 1),
                                        slice(scope, edges, 0, 2, bands + 2, 1)),
                                OPTIONS(.compute = BK_F64, .dtypes = {output_type(task)}));
}

#define WINDOW(name, text)                                                                                             \
    { name, run_window, "size!", "output_datatype:type periodic:flag=1", "i, step: " text }

const Operator signal_operators[] = {
    {"DFT", run_dft, "x, length!?, axis!?", "axis:int=1 inverse:flag onesided:flag"},
    {"STFT", run_stft, "signal, step!, window?, length!?", "onesided:flag=1"},
    WINDOW("BlackmanWindow", "0.42 - 0.5 * cos(i * step) + 0.08 * cos(2 * i * step)"),
    WINDOW("HammingWindow", "(25 - 21 * cos(i * step)) / 46"),
    WINDOW("HannWindow", "0.5 - 0.5 * cos(i * step)"),
    {"MelWeightMatrix", run_mel_weights, "bands!, length!, rate!, low!, high!", "output_datatype:type"},
    {0},
};
