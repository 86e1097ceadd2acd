// Loads any bytes as a model and runs it. That is on "meta", where no size takes long, unless BRIKI_DEVICE is set.
#include <cjson/cJSON.h>
#include <stdbool.h>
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
        must(bk_dtype_describe(dtype, &known, NULL, NULL, NULL));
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

// A sequence holds the tensor twice. Null if the tensor would be large.
static bk_value *make_value(const cJSON *port, bool leaves_out) {
    bk_value *value = NULL, *element = NULL;
    if (leaves_out && cJSON_HasObjectItem(port, "optional")) {
        must(bk_value_from_int(BK_VALUE_NONE, 0, &value));
        return value;
    }
    bk_tensor *tensor = make_input(port);
    if (tensor)
        must(bk_value_from_tensor(tensor, &element));
    bk_release(tensor);
    if (!element || !cJSON_HasObjectItem(port, "sequence"))
        return element;
    must(bk_value_from_parts(BK_VALUE_LIST, (bk_value *[]){element, element}, 2, &value));
    bk_release(element);
    return value;
}

static void run(bk_layer *model, size_t choice) {
    int32_t input_count;
    bk_text *text;
    must(bk_onnx_describe(model, &input_count, NULL, &text));
    must(bk_layer_set_training(model, choice % 4 == 0));
    cJSON *ports = cJSON_Parse(bk_text_chars(text));
    if (!ports)
        abort();
    bk_value *inputs[MOST_PORTS] = {0}, *all = NULL, *outputs = NULL;
    if (input_count <= MOST_PORTS) {
        for (int i = 0; i < input_count; i++)
            inputs[i] = make_value(cJSON_GetArrayItem(cJSON_GetObjectItem(ports, "inputs"), i), choice % 3 == 0);
        bk_release(bk_value_from_parts(BK_VALUE_TUPLE, inputs, input_count, &all));
        bk_release(bk_onnx_run(context, model, all, &outputs));
    }
    for (int i = 0; i < MOST_PORTS; i++)
        bk_release(inputs[i]);
    bk_release(all);
    bk_release(outputs);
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
        run(model, size);
    bk_release(model);
    return 0;
}
