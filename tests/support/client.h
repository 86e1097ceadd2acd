// For C tests that use briki.h alone. What these functions return is released by release_kept.
#pragma once

#include <math.h>
#include <string.h>

#include "capi/briki.h"
#include "tests/support/tap.h"

#define COUNT(array) ((int32_t)(sizeof(array) / sizeof((array)[0])))
#define LIST_OF(type, ...) (type[]){__VA_ARGS__}, COUNT(((type[]){__VA_ARGS__}))
#define TENSORS(...) LIST_OF(bk_tensor *, __VA_ARGS__)
#define FLOATS(...) LIST_OF(float, __VA_ARGS__)

// One for each thread.
typedef struct {
    bk_context *context;
    bk_device *device;
    void *kept[256];
    int kept_count;
} Client;

static inline void must(bk_error *error) {
    if (error)
        tap_abandon(bk_error_message(error));
}

static inline void *keep(Client *client, void *handle) {
    if (client->kept_count == COUNT(client->kept))
        tap_abandon("the test keeps too many handles");
    return client->kept[client->kept_count++] = handle;
}

// Releases all but the first `count`, oldest first: no order is needed.
static inline void release_kept(Client *client, int count) {
    for (int i = count; i < client->kept_count; i++)
        bk_release(client->kept[i]);
    client->kept_count = count;
}

static inline Client client_new(void) {
    const char *name = getenv("BRIKI_DEVICE");
    Client client = {0};
    must(bk_context_new(NULL, &client.context));
    must(bk_device_open(name && *name ? name : "cpu", &client.device));
    keep(&client, client.context);
    return client;
}

static inline bk_attrs *attrs_of(Client *client, const char *text) {
    bk_attrs *attrs = NULL;
    must(bk_attrs_new(text, &attrs));
    return keep(client, attrs);
}

static inline bk_tensor *call(Client *client, const char *op, const char *attrs, bk_tensor *const *inputs,
                              int32_t count) {
    bk_tensor *output = NULL;
    must(bk_call(client->context, op, inputs, count, attrs_of(client, attrs), &output, 1));
    return keep(client, output);
}

// `op` is such as "randn", and `attrs` such as "size=2,3".
static inline bk_tensor *make(Client *client, const char *op, const char *attrs) {
    char text[200];
    snprintf(text, sizeof text, "%s device=%s", attrs, bk_device_name(client->device));
    return call(client, op, text, NULL, 0);
}

// Conv, batch norm, ReLU, pooling and dense layers, from images of 3 channels to 5 classes.
static inline bk_layer *small_network(Client *client) {
    static const char *const rows[][2] = {
        {"conv", "in_channels=3 out_channels=8 kernel_size=3,3 padding=1"},
        {"batch_norm", "num_features=8"},
        {"relu", NULL},
        {"max_pool", "kernel_size=2"},
        {"conv", "in_channels=8 out_channels=8 kernel_size=3,3 padding=1"},
        {"adaptive_avg_pool", "output_size=1"},
        {"flatten", "start_dim=1"},
        {"linear", "in_features=8 out_features=5"},
    };
    bk_layer *network = NULL, *layer = NULL;
    must(bk_layer_new(client->context, "sequential", NULL, &network));
    for (int i = 0; i < COUNT(rows); i++) {
        must(bk_layer_new(client->context, rows[i][0], attrs_of(client, rows[i][1]), &layer));
        must(bk_layer_add(network, NULL, keep(client, layer)));
    }
    must(bk_layer_to(client->context, network, client->device, 0));
    return keep(client, network);
}

static inline int64_t bytes_in_use(const Client *client) {
    int64_t bytes = 0;
    must(bk_device_memory(client->device, &bytes, NULL, NULL));
    return bytes;
}

// A test's `main`: runs each check with a client of its own, and then looks for leaks. Gives the exit status.
static inline int run_checks(void (*const *checks)(Client *), int count) {
    Client client = {0};
    for (int i = 0; i < count; i++) {
        client = client_new();
        checks[i](&client);
        release_kept(&client, 0);
    }
    tap_ok(bytes_in_use(&client) == 0, "no memory is left in use");
    return tap_done();
}

// Whether an f32 tensor of at most 64 elements holds these values.
static inline bool holds(const Client *client, bk_tensor *tensor, const float *expected, int32_t count) {
    float values[64];
    must(bk_tensor_read(client->context, tensor, values, count * (int64_t)sizeof(float)));
    for (int i = 0; i < count; i++)
        if (!(fabsf(values[i] - expected[i]) <= 1e-5F * (1 + fabsf(expected[i])))) {
            TAP_NOTE("element %d is %g, expected %g", i, values[i], expected[i]);
            return false;
        }
    return true;
}

// Whether the call failed with this code and a message that holds `words`. Releases the error.
static inline bool fails(bk_error *error, int32_t code, const char *words) {
    const bool as_expected = bk_error_code(error) == code && strstr(bk_error_message(error), words);
    if (!as_expected)
        TAP_NOTE("got code %d: \"%s\"", bk_error_code(error), bk_error_message(error));
    bk_release(error);
    return as_expected;
}
