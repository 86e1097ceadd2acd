// Loads any bytes as a model and runs it. That is on "meta", where no size takes long, unless BRIKI_DEVICE is set.
#include <cjson/cJSON.h>
#include <stdlib.h>
#include <string.h>

#include "capi/briki.h"

enum { MOST_PORTS = 16, OPEN_EXTENT = 3, MOST_ELEMENTS = 1 << 16 };

static bk_context *context;
static bk_device *device;

// A model may ask for any amount of memory, and must then get an error.
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
__attribute__((visibility("default"))) const char *__asan_default_options(void) {
    return "allocator_may_return_null=1:max_allocation_size_mb=32";
}

static void must(bk_error *error) {
    if (error)
        abort();
}

static int32_t dtype_named(const char *name) {
    for (int32_t dtype = 1; name && dtype <= bk_dtype_count(); dtype++) {
        const char *known;
        check(bk_dtype_describe(dtype, &known, NULL, NULL, NULL));
        if (strcmp(name, known) == 0)
            return dtype;
    }
    return BK_F32;
}

// Null if it would be large.
static bk_tensor *make_input(const cJSON *port) {
    static const int64_t zeros[MOST_ELEMENTS];
    const cJSON *extent, *extents = cJSON_GetObjectItem(port, "shape");
    int64_t shape[BK_MAX_RANK];
    int32_t rank = 0;
    double room = 1;
    cJSON_ArrayForEach(extent, extents) {
        const double size = cJSON_IsNumber(extent) ? extent->valuedouble : OPEN_EXTENT;
        room *= size ? size : 1;
        if (room > MOST_ELEMENTS)
            return NULL;
        shape[rank++] = (int64_t)size;
    }
    bk_tensor *tensor;
    const int32_t dtype = dtype_named(cJSON_GetStringValue(cJSON_GetObjectItem(port, "dtype")));
    must(bk_tensor_new(context, device, dtype, rank, shape, zeros, &tensor));
    return tensor;
}

static void run(bk_layer *model, int32_t training) {
    int32_t input_count, output_count;
    bk_text *text;
    must(bk_onnx_describe(model, &input_count, &output_count, &text));
    must(bk_layer_set_training(model, training));
    cJSON *ports = cJSON_Parse(bk_text_chars(text));
    if (!ports)
        abort();
    bk_tensor *inputs[MOST_PORTS] = {0}, *outputs[MOST_PORTS] = {0};
    if (input_count <= MOST_PORTS && output_count <= MOST_PORTS) {
        for (int i = 0; i < input_count; i++)
            inputs[i] = make_input(cJSON_GetArrayItem(cJSON_GetObjectItem(ports, "inputs"), i));
        bk_release(bk_layer_forward(context, model, inputs, input_count, outputs, output_count));
    }
    for (int i = 0; i < MOST_PORTS; i++) {
        bk_release(inputs[i]);
        bk_release(outputs[i]);
    }
    cJSON_Delete(ports);
    bk_release(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!context) {
        const char *name = getenv("BRIKI_DEVICE");
        must(bk_context_new(NULL, &context));
        must(bk_device_open(name ? name : "meta", &device));
    }
    bk_layer *model = NULL;
    bk_release(bk_onnx_decode(context, data, (int64_t)size, device, &model));
    if (model)
        run(model, size % 4 == 0);
    bk_release(model);
    return 0;
}
