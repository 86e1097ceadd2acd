// For tests of weights that are held once: a network that is nearly all weights, and a record of their bits.
#pragma once

#include "tests/support/models.h"

enum { WIDTH = 64, SIDE = 8, FEATURES = WIDTH * SIDE * SIDE, MOST_BATCH = 2, WEIGHT_TENSORS = 3 };
enum { WEIGHT_COUNT = WIDTH * WIDTH * (1 + 9) + FEATURES * WIDTH, WEIGHT_BYTES = WEIGHT_COUNT * sizeof(float) };

typedef struct {
    bk_layer *layer;
    bk_model *model;
    bk_dict *state;
    bk_tensor *weights[WEIGHT_TENSORS];
    float bits[WEIGHT_COUNT];
} Network;

static inline bk_error *read_weights(const Client *client, const Network *network, float *values) {
    bk_error *error = NULL;
    for (int i = 0; i < WEIGHT_TENSORS && !error; values += count_of(network->weights[i++]))
        error = bk_tensor_read(client->context, network->weights[i], values,
                               count_of(network->weights[i]) * (int64_t)sizeof *values);
    return error;
}

// It is the same at every call, and has not run yet. It maps WIDTH channels of SIDE x SIDE pixels to WIDTH scores.
static inline void make_network(Client *client, Network *network) {
    static const char *const rows[][2] = {
        {"conv", "in_channels=64 out_channels=64 kernel_size=1,1 bias=0"},
        {"conv", "in_channels=64 out_channels=64 kernel_size=3,3 padding=1 bias=0"},
        {"flatten", "start_dim=1"},
        {"linear", "in_features=4096 out_features=64 bias=0"},
    };
    bk_layer *layer = NULL;
    must(bk_random_set(client->context, 1, 0));
    must(bk_layer_new(client->context, "sequential", NULL, &network->layer));
    for (int i = 0; i < COUNT(rows); i++) {
        must(bk_layer_new(client->context, rows[i][0], attrs_of(client, rows[i][1]), &layer));
        must(bk_layer_add(network->layer, NULL, keep(client, layer)));
    }
    network->model = compiled(client, keep(client, network->layer));
    must(bk_layer_state(network->layer, BK_PARAMETERS, &network->state));
    keep(client, network->state);
    for (int i = 0; i < WEIGHT_TENSORS; i++) {
        must(bk_dict_at(network->state, i, NULL, &network->weights[i]));
        keep(client, network->weights[i]);
    }
    must(read_weights(client, network, network->bits));
}

static inline bool has_its_weights(const Client *client, const Network *network) {
    void *values = malloc(WEIGHT_BYTES);
    if (!values)
        tap_abandon("out of memory");
    must(read_weights(client, network, values));
    const bool same = memcmp(values, (const void *)network->bits, WEIGHT_BYTES) == 0;
    free(values);
    return same;
}

static inline bk_tensor *make_features(Client *client, int batch) {
    static float values[MOST_BATCH * FEATURES];
    bk_tensor *x = NULL;
    for (int i = 0; i < COUNT(values); i++)
        values[i] = (float)(i * 37 % 101) / 50 - 1;
    must(bk_tensor_new(client->context, client->device, BK_F32, 4, (int64_t[]){batch, WIDTH, SIDE, SIDE}, values, &x));
    return keep(client, x);
}

// Through the model, or else eagerly.
static inline bk_error *find_scores(const Client *client, const Network *network, bool compiles, bk_tensor *x,
                                    float *scores) {
    bk_tensor *y = NULL;
    must(bk_context_set(client->context, BK_MODE_GRAD, 0));
    bk_error *error = compiles ? bk_model_run(client->context, network->model, &x, 1, &y, 1)
                               : bk_layer_forward(client->context, network->layer, &x, 1, &y, 1);
    error = error ? error : bk_tensor_read(client->context, y, scores, count_of(y) * (int64_t)sizeof *scores);
    bk_release(y);
    return error;
}
