#include "core/onnx/quantizer/runs.h"

#include "core/onnx/quantized/deferred.h"

typedef struct {
    Watcher watcher;
    Draft *draft;
    Quantizer *quantizer;
    const OnnxModel *model;
    int batch;       // counted from 1
    int *last_batch; // in which each value was seen
} Study;

// The draft's number for a value of the loaded model. ABSENT for one of a subgraph.
static int draft_number(const Study *study, int number) {
    const OnnxValue *value = number == ABSENT ? NULL : &study->model->values.items[number];
    return value && !value->depth ? find_number(study->draft->numbers, value->name) : ABSENT;
}

static Tensors batch_at(const Layer *layer, Tensors samples, int first) {
    return (Tensors){samples.items + first, ((const OnnxModel *)layer->data)->inputs.count};
}

static void study_batches(Study *study, Layer *layer, Tensors samples) {
    Scope *outer = study->draft->scope;
    study->model = layer->data;
    for (int first = 0; first < samples.count && !outer->error; first += study->model->inputs.count) {
        Scope scope;
        scope_nest(&scope, outer);
        study->batch++;
        watch_model(&scope, layer, batch_at(layer, samples, first), &study->watcher);
        scope_check(outer, error_prefix(scope_close(&scope), "batch %d", study->batch - 1));
    }
}

static void survey_node(Watcher *watcher, const Task *task) {
    const Study *study = (Study *)watcher;
    for (int i = 0; i < task->node->input_count; i++) {
        const int number = draft_number(study, task->node->inputs[i]);
        if (number == ABSENT)
            continue;
        DraftValue *value = &study->draft->values[number];
        const Slot slot = input_slot(task, i);
        value->is_float32 = slot.tensor && slot_dtype(slot) == BK_F32;
        if (value->constant && !value->tensor &&
            is_listed("BatchNormalization Conv Gemm MatMul", task->node->kind->name))
            value->tensor = scope_own(study->draft->scope, retain(task_input(task, i)));
    }
}

void survey_values(Draft *draft, Layer *layer, Tensors samples) {
    if (!draft->scope->error)
        study_batches(&(Study){{survey_node}, draft}, layer, batch_at(layer, samples, 0));
}

static void calibrate_node(Watcher *watcher, const Task *task) {
    Study *study = (Study *)watcher;
    for (int i = 0; i < task->node->input_count; i++) {
        const int number = draft_number(study, task->node->inputs[i]);
        Histogram *histogram = number == ABSENT ? NULL : study->quantizer->points[number].histogram;
        if (!histogram || study->last_batch[number] == study->batch)
            continue;
        study->last_batch[number] = study->batch;
        histogram_add(task->scope, histogram, input_slot(task, i).tensor);
        REQUIRE(task->scope, !histogram->has_nan, BK_ERROR_ARGUMENT, "its input \"%s\" holds NaN",
                study->draft->values[number].name);
    }
}

void calibrate_points(Quantizer *quantizer, Layer *layer, Tensors samples) {
    Draft *draft = &quantizer->draft;
    Point *points = quantizer->points;
    Study study = {{calibrate_node},
                   draft,
                   quantizer,
                   .last_batch = scope_allocate(draft->scope, (size_t)draft->value_count, sizeof(int))};
    for (int i = 0; i < draft->value_count && !draft->scope->error; i++)
        points[i].histogram = points[i].quantized ? scope_allocate(draft->scope, 1, sizeof(Histogram)) : NULL;
    study_batches(&study, layer, samples);
    for (int i = 0; i < draft->value_count && !draft->scope->error; i++)
        if (points[i].histogram)
            points[i].grid = choose_grid(points[i].histogram);
}

// Equal infinities, such as those of a mask, are no error.
static void add_squares(Scope *scope, Tensor *got, Tensor *exact, double *noise, double *signal) {
    Tensor *sums[2];
    formula_outputs(scope,
                    "got, exact: error = got == exact ? 0 : got - exact; sum(error * error); sum(abs(exact) < inf ? "
                    "exact * exact : 0)",
                    TENSORS(got, exact), OPTIONS(.compute = BK_F64, .axes = all_axes(exact->rank)), sums);
    double *totals[] = {noise, signal};
    for (int i = 0; i < COUNT_OF(totals); i++) {
        double sum = 0;
        tensor_read(scope, sums[i], &sum);
        *totals[i] += sum;
    }
}

static Slot dequantized(Scope *scope, Tensor *values, double zero, Tensor *scale) {
    const Deferred form = scaled_form(scope, BK_F32, (Term){values, number(scope, zero), scale});
    return deferred_slot(keep_deferred(scope, &form));
}

// Runs a product again, on integers.
static void measure_node(Watcher *watcher, const Task *task) {
    const Study *study = (Study *)watcher;
    const Quantizer *quantizer = study->quantizer;
    Scope *scope = task->scope;
    const int output = task->node->output_count ? draft_number(study, task->node->outputs[0]) : ABSENT;
    const int position = output == ABSENT ? ABSENT : study->draft->values[output].producer;
    if (position == ABSENT || quantizer->product_of[position] == ABSENT)
        return;
    Product *product = &quantizer->products[quantizer->product_of[position]];
    const Grid grid = grid_of(quantizer, draft_number(study, task->node->inputs[0]));
    Tensor *bytes = quantize_slot(scope, (Slot){task_input(task, 0)}, BK_U8, grid.scale, grid.zero);
    Slot inputs[] = {dequantized(scope, bytes, grid.zero, number(scope, grid.scale)),
                     dequantized(scope, product->integers, 0, product->scales), input_slot(task, 2)};
    const Slot result = run_as(task, task->node->kind->name, inputs, task->node->input_count);
    add_squares(scope, slot_values(scope, result), task->out[0], &product->noise, &product->signal);
}

void measure_products(Quantizer *quantizer, Layer *layer, Tensors samples) {
    study_batches(&(Study){{measure_node}, &quantizer->draft, quantizer}, layer, samples);
}

void measure_outputs(Scope *outer, Layer *original, Layer *quantized, Tensors samples, double *errors) {
    const OnnxModel *model = original->data;
    const int count = model->outputs.count;
    Tensor **exact = (Tensor **)scope_allocate(outer, (size_t)count, sizeof(Tensor *));
    Tensor **got = (Tensor **)scope_allocate(outer, (size_t)count, sizeof(Tensor *));
    double *signals = scope_allocate(outer, (size_t)count, sizeof *signals);
    for (int first = 0; first < samples.count && !outer->error; first += model->inputs.count) {
        Scope scope;
        scope_nest(&scope, outer);
        run_model(&scope, original, batch_at(original, samples, first), exact, count);
        run_model(&scope, quantized, batch_at(original, samples, first), got, count);
        for (int i = 0; i < count && !scope.error; i++)
            if (has_shape(got[i], exact[i]->rank, exact[i]->shape))
                add_squares(&scope, got[i], exact[i], &errors[i], &signals[i]);
            else // its size depends on values
                errors[i] = NAN;
        scope_check(outer, scope_close(&scope));
    }
    for (int i = 0; i < count && !outer->error; i++)
        errors[i] = relative_error(errors[i], signals[i]);
}
