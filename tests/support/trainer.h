// A training step through the C API that hands its errors back, eagerly or as a plan.
#pragma once

#include "tests/support/client.h"

// How a plan is used: with bk_plan_begin, with bk_plan_enter, or with that and a promise that allows replays.
typedef enum { STRICT, DEFERRED, VOUCHED } Planning;

typedef struct {
    Client *client;
    bk_layer *network;
    bk_optimizer *optimizer;
    Planning planning;
} Trainer;

static inline Trainer trainer_new(Client *client) {
    Trainer trainer = {client, small_network(client)};
    must(bk_optimizer_from_layer(client->context, "adam", attrs_of(client, "lr=0.01"), trainer.network,
                                 &trainer.optimizer));
    keep(client, trainer.optimizer);
    return trainer;
}

// `*result` is the caller's to release, after an error too.
typedef bk_error *Function(const Trainer *trainer, bk_tensor *const *batch, bk_tensor **result);

// `batch` is the images and their labels.
static inline bk_error *find_logits(const Trainer *trainer, bk_tensor *const *batch, bk_tensor **logits) {
    return bk_layer_forward(trainer->client->context, trainer->network, batch, 1, logits, 1);
}

static inline bk_error *find_loss(const Trainer *trainer, bk_tensor *const *batch, bk_tensor **loss) {
    bk_tensor *logits = NULL;
    bk_error *error = find_logits(trainer, batch, &logits);
    if (!error)
        error = bk_call(trainer->client->context, "cross_entropy", TENSORS(logits, batch[1]), NULL, loss, 1);
    bk_release(logits);
    return error;
}

static inline bk_error *take_step(const Trainer *trainer, bk_tensor *const *batch, bk_tensor **loss) {
    bk_context *context = trainer->client->context;
    bk_error *error = bk_optimizer_zero_grad(context, trainer->optimizer);
    error = error ? error : find_loss(trainer, batch, loss);
    error = error ? error : bk_backward(context, loss, NULL, 1, 0);
    return error ? error : bk_optimizer_step(context, trainer->optimizer);
}

static inline bk_error *run_deferred(Function *function, const Trainer *trainer, bk_plan *plan, bk_tensor *const *batch,
                                     bk_tensor **output) {
    bk_context *context = trainer->client->context;
    bk_error *error = bk_plan_enter(context, plan, batch, 2);
    if (!error && trainer->planning == VOUCHED)
        error = bk_plan_vouch(context, 0, NULL, 0);
    error = error ? error : function(trainer, batch, output);
    if (error)
        bk_release(bk_plan_abort(context));
    return error ? error : bk_plan_leave(context, 0, output, 1, NULL);
}

// Eagerly if `plan` is null.
static inline bk_error *run_function(Function *function, const Trainer *trainer, bk_plan *plan, bk_tensor *const *batch,
                                     bk_tensor **output) {
    if (!plan)
        return function(trainer, batch, output);
    bk_context *context = trainer->client->context;
    bk_tensor *stand_ins[2] = {NULL}, *result = NULL;
    int64_t tag = -1;
    bk_error *error = bk_plan_replay(context, plan, 0, batch, 2, output, 1, &tag);
    if (error || tag >= 0)
        return error;
    if (trainer->planning != STRICT)
        return run_deferred(function, trainer, plan, batch, output);
    error = bk_plan_begin(context, plan, 0, batch, 2, stand_ins);
    if (error)
        return error;
    error = function(trainer, stand_ins, &result);
    if (error)
        bk_release(bk_plan_cancel(context));
    else
        error = bk_plan_end(context, 0, &result, 1, output);
    bk_release(result);
    bk_release(stand_ins[0]);
    bk_release(stand_ins[1]);
    return error;
}

static inline bk_plan *plan_new(Client *client) {
    bk_plan *plan = NULL;
    must(bk_plan_new(&plan));
    return keep(client, plan);
}

static inline bk_error *train(const Trainer *trainer, bk_plan *plan, bk_tensor *const *batch, float *value) {
    bk_tensor *loss = NULL;
    bk_error *error = run_function(take_step, trainer, plan, batch, &loss);
    error = error ? error : bk_tensor_read(trainer->client->context, loss, value, sizeof *value);
    bk_release(loss);
    return error;
}

static inline void make_batch(Client *client, int height, int width, bk_tensor **batch) {
    char size[64];
    snprintf(size, sizeof size, "size=2,3,%d,%d", height, width);
    batch[0] = make(client, "randn", size);
    batch[1] = make(client, "randint", "size=2 low=0 high=5");
}
