// Opens any bytes as a model's file, runs it compiled on small inputs, and quantises it. Unlike the target `onnx`, this
// computes, so it reaches plans and the operators that look at values. A replay must repeat the first run.
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "capi/briki.h"

enum { MOST_PORTS = 8, OPEN_EXTENT = 3, MOST_ELEMENTS = 1 << 12, MOST_FLOPS = 1 << 22, RUNS = 3 };

static bk_context *context;
static bk_device *device, *meta;
static char folder[] = "/tmp/briki-fuzz-XXXXXX", source[64], target[64];

// A model may ask for any amount of memory, and must then get an error. That also bounds its time.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__attribute__((visibility("default"))) const char *__asan_default_options(void) {
    return "allocator_may_return_null=1:max_allocation_size_mb=32";
}

static void must(bk_error *error) {
    if (error) {
        fprintf(stderr, "%s\n", bk_error_message(error));
        abort();
    }
}

static bool works(bk_error *error) {
    bk_release(error);
    return !error;
}

static void clean_up(void) { unlink(source), unlink(target), rmdir(folder); }

static void start(void) {
    if (!mkdtemp(folder) || atexit(clean_up))
        abort();
    snprintf(source, sizeof source, "%s/source.onnx", folder);
    snprintf(target, sizeof target, "%s/target.onnx", folder);
    must(bk_context_new(NULL, &context));
    must(bk_device_open("reference", &device));
    must(bk_device_open("meta", &meta));
}

// Small whole numbers, which serve as indices too. Null if the tensor would be large.
static bk_tensor *make_input(const bk_model *model, int index, bk_device *where) {
    float values[MOST_ELEMENTS];
    int32_t dtype, rank;
    int64_t shape[BK_MAX_RANK];
    double room = 1;
    must(bk_model_input(model, index, NULL, &dtype, &rank, shape, NULL));
    for (int axis = 0; axis < rank; axis++) {
        shape[axis] = shape[axis] < 0 ? OPEN_EXTENT : shape[axis];
        room *= shape[axis] ? (double)shape[axis] : 1;
    }
    if (room > MOST_ELEMENTS)
        return NULL;
    for (int i = 0; i < room; i++)
        values[i] = (float)((i + index + 1) % 3);
    bk_tensor *floats, *input;
    bk_attrs *attrs;
    must(bk_tensor_new(context, where, BK_F32, rank < 0 ? 0 : rank, shape, values, &floats));
    must(bk_attrs_new(NULL, &attrs));
    must(bk_attrs_set_ints(attrs, "dtype", &(int64_t){dtype ? dtype : BK_F32}, 1));
    must(bk_call(context, "to", &floats, 1, attrs, &input, 1));
    bk_release(attrs), bk_release(floats);
    return input;
}

static bool make_inputs(const bk_model *model, bk_device *where, bk_tensor **inputs, int count) {
    bool all = true;
    for (int i = 0; i < count; i++)
        all &= (inputs[i] = make_input(model, i, where)) != NULL;
    return all;
}

static void release_all(bk_tensor **tensors) {
    for (int i = 0; i < MOST_PORTS; i++)
        bk_release(tensors[i]);
}

// By a pass on "meta", as far as that gets.
static bool is_quick(const bk_model *model, int input_count) {
    bk_layer *shapes = NULL;
    bk_tensor *inputs[MOST_PORTS] = {0}, *output = NULL;
    int64_t flops = -1;
    must(bk_context_set(context, BK_MODE_FLOPS, 0));
    if (make_inputs(model, meta, inputs, input_count) && works(bk_onnx_load(context, source, meta, &shapes))) {
        works(bk_layer_forward(context, shapes, inputs, input_count, &output, 1));
        must(bk_context_get(context, BK_MODE_FLOPS, &flops));
    }
    release_all(inputs);
    bk_release(output), bk_release(shapes);
    return flops >= 0 && flops <= MOST_FLOPS;
}

// Zeroed beyond the values, and altogether if there are too many.
static void read_values(bk_tensor *tensor, int64_t values[MOST_ELEMENTS]) {
    int32_t dtype, rank, size;
    int64_t shape[BK_MAX_RANK];
    must(bk_tensor_describe(tensor, &dtype, &rank, shape, NULL));
    must(bk_dtype_describe(dtype, NULL, NULL, NULL, &size));
    double count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= (double)shape[axis];
    memset(values, 0, MOST_ELEMENTS * sizeof *values);
    if (count <= MOST_ELEMENTS)
        must(bk_tensor_read(context, tensor, values, (int64_t)count * size));
}

static void run(bk_model *model, bk_tensor **inputs, int input_count, int output_count, bool quantises) {
    static int64_t first[MOST_ELEMENTS], later[MOST_ELEMENTS];
    bk_tensor *outputs[MOST_PORTS] = {0};
    must(bk_random_set(context, 0, 0));
    if (!works(bk_model_run(context, model, inputs, input_count, outputs, output_count)))
        return;
    for (int turn = 0; turn < RUNS; turn++) {
        bk_tensor *again[MOST_PORTS] = {0};
        must(bk_random_set(context, 0, 0));
        const bool ran = works(bk_model_run(context, model, inputs, input_count, again, output_count));
        for (int i = 0; ran && i < output_count; i++) {
            read_values(outputs[i], first);
            read_values(again[i], later);
            if (memcmp(first, later, sizeof first) != 0)
                abort();
        }
        release_all(again);
    }
    if (quantises && works(bk_onnx_quantize(context, source, inputs, input_count, NULL, 0, NULL, target, NULL))) {
        bk_model *quantised;
        must(bk_model_open(target, "reference", &quantised));
        bk_release(quantised);
    }
    for (int turn = 0; turn < RUNS; turn++) // an output may be an input, which then changes
        works(bk_model_run_into(context, model, inputs, input_count, outputs, output_count));
    release_all(outputs);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!context)
        start();
    FILE *file = fopen(source, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file))
        abort();
    bk_model *model = NULL;
    bk_tensor *inputs[MOST_PORTS] = {0};
    int32_t input_count, output_count;
    if (!works(bk_model_open(source, "reference", &model)))
        return 0;
    must(bk_model_count(model, &input_count, &output_count));
    if (input_count <= MOST_PORTS && output_count <= MOST_PORTS && is_quick(model, input_count) &&
        make_inputs(model, device, inputs, input_count))
        run(model, inputs, input_count, output_count, size % 2);
    release_all(inputs);
    bk_release(model);
    return 0;
}
