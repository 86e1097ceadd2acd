// For tests of compiled models: the small network as a model, as a file, and what it should give.
#pragma once

#include <unistd.h>

#include "tests/support/client.h"

enum { CLASSES = 5, MOST_IMAGES = 12 };

static inline bk_model *compiled(Client *client, bk_layer *layer) {
    bk_model *model = NULL;
    must(bk_layer_compile(layer, &model));
    return keep(client, model);
}

static inline bk_tensor *random_images(Client *client, int count, int side) {
    char size[64];
    snprintf(size, sizeof size, "size=%d,3,%d,%d", count, side, side);
    return make(client, "randn", size);
}

static inline int32_t count_of(const bk_tensor *tensor) {
    int32_t rank = 0;
    int64_t shape[BK_MAX_RANK], count = 1;
    must(bk_tensor_describe(tensor, NULL, &rank, shape, NULL));
    for (int axis = 0; axis < rank; axis++)
        count *= shape[axis];
    return (int32_t)count;
}

static inline void read_floats(const Client *client, bk_tensor *tensor, float *values) {
    must(bk_tensor_read(client->context, tensor, values, count_of(tensor) * (int64_t)sizeof(float)));
}

// An eager pass in eval mode. The layer gets its own mode back.
static inline void evaluate(const Client *client, bk_layer *layer, bk_tensor *x, float *scores) {
    bk_tensor *y = NULL;
    int32_t training = 0;
    must(bk_layer_training(layer, &training));
    must(bk_layer_set_training(layer, 0));
    must(bk_layer_forward(client->context, layer, &x, 1, &y, 1));
    must(bk_layer_set_training(layer, training));
    read_floats(client, y, scores);
    bk_release(y);
}

static inline bool are_close(const float *found, const float *expected, int count) {
    for (int i = 0; i < count; i++)
        if (!(fabsf(found[i] - expected[i]) <= 1e-5F * (1 + fabsf(expected[i]))))
            return false;
    return true;
}

// Exports the layer from "images" to "scores", with a dynamic "batch", and opens that file.
static inline bk_model *through_onnx(Client *client, bk_layer *layer, bk_tensor *example) {
    bk_dict *inputs = NULL, *outputs = NULL;
    bk_tensor *y = NULL;
    bk_recording *recording = NULL;
    bk_model *model = NULL;
    char path[] = "/tmp/briki-test-XXXXXX";
    close(mkstemp(path));
    must(bk_dict_new(&inputs));
    must(bk_dict_new(&outputs));
    must(bk_dict_set(keep(client, inputs), "images", example));
    must(bk_dict_set_string(inputs, "images:0", "batch"));
    must(bk_recording_begin(client->context, inputs));
    must(bk_model_run(client->context, compiled(client, layer), &example, 1, &y, 1));
    must(bk_dict_set(keep(client, outputs), "scores", keep(client, y)));
    must(bk_recording_end(client->context, outputs, &recording));
    must(bk_onnx_save(client->context, &recording, 1, NULL, 0, path));
    bk_release(recording);
    must(bk_model_open(path, bk_device_name(client->device), &model));
    unlink(path);
    return keep(client, model);
}
