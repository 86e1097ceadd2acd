// Loads any bytes as a checkpoint: the result is a refusal, or tensors that can be read and are there on "meta".
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "capi/briki.h"

static bk_context *context;
static bk_device *device, *meta;
static FILE *file;
static char path[32];

static void check(bk_error *error) {
    if (error) {
        fprintf(stderr, "%s\n", bk_error_message(error));
        abort();
    }
}

static void start(void) {
    check(bk_context_new(NULL, &context));
    check(bk_device_open("reference", &device));
    check(bk_device_open("meta", &meta));
    if (!(file = tmpfile()))
        abort();
    snprintf(path, sizeof path, "/dev/fd/%d", fileno(file));
}

static void read_tensor(const bk_dict *dict, int64_t index) {
    bk_tensor *tensor;
    int32_t dtype, rank, size;
    int64_t shape[BK_MAX_RANK];
    check(bk_dict_at(dict, index, NULL, &tensor));
    check(bk_tensor_describe(tensor, &dtype, &rank, shape, NULL));
    check(bk_dtype_describe(dtype, NULL, NULL, NULL, &size));
    int64_t bytes = size;
    for (int axis = 0; axis < rank; axis++)
        bytes *= shape[axis];
    void *values = malloc((size_t)bytes + 1);
    check(bk_tensor_read(context, tensor, values, bytes));
    free(values);
    bk_release(tensor);
}

static void allow_refusal(bk_error *error) {
    const int32_t code = bk_error_code(error); // an index may name a shard that is missing
    if (code != BK_ERROR_FORMAT && code != BK_ERROR_UNSUPPORTED && code != BK_ERROR_IO)
        check(error);
    bk_release(error);
}

static void load_nested(void) {
    bk_value *value = NULL;
    allow_refusal(bk_value_load(context, device, path, &value));
    bk_release(value);
}

// Null if the file is refused, as it may be.
static bk_dict *load(bk_error *(*loader)(bk_context *, bk_device *, const char *, bk_dict **)) {
    bk_dict *dict = NULL;
    allow_refusal(loader(context, device, path, &dict));
    return dict;
}

// `write_input` is the target's own way from an input to a file.
static inline int fuzz_checkpoint(const uint8_t *data, size_t size, void (*write_input)(const uint8_t *, size_t)) {
    if (!context)
        start();
    rewind(file);
    write_input(data, size);
    if (fflush(file) || ftruncate(fileno(file), ftell(file)))
        abort();
    bk_release(load(bk_dict_load_structured));
    load_nested();
    bk_dict *dict = load(bk_dict_load), *described;
    if (!dict)
        return 0;
    int64_t count, described_count;
    check(bk_dict_load(context, meta, path, &described));
    check(bk_dict_count(dict, &count, NULL));
    check(bk_dict_count(described, &described_count, NULL));
    if (count > described_count) // fewer if values of uint64 do not fit
        abort();
    for (int64_t i = 0; i < count; i++)
        read_tensor(dict, i);
    bk_release(dict);
    bk_release(described);
    return 0;
}
