// Handles may be released in any order, and however deep their graph is.
#include <pthread.h>

#include "tests/support/trainer.h"

enum { ORDERS = 60, DEPTH = 100000, STACK_BYTES = 1 << 20 };

static void *pick(Client *client, unsigned *seed) {
    void **picked = &client->kept[rand_r(seed) % client->kept_count], *handle = *picked;
    *picked = client->kept[--client->kept_count];
    return handle;
}

// Everything that made a loss may go before its backward, and the context may go in the middle of a capture.
static bool survives_shuffled_releases(const Client *survivor, unsigned seed) {
    Client client = client_new();
    const Trainer trainer = trainer_new(&client);
    bk_tensor *batch[2], *loss = NULL, *stand_ins[2];
    make_batch(&client, 6, 6, batch);
    must(train(&trainer, seed & 1 ? plan_new(&client) : NULL, batch, &(float){0}));
    must(run_function(find_loss, &trainer, seed & 2 ? plan_new(&client) : NULL, batch, &loss));
    bk_loan *loan = NULL;
    must(bk_tensor_borrow(client.context, batch[0], &(void *){NULL}, &loan));
    keep(&client, loan);
    if (seed & 4) {
        bk_tensor *unfinished = NULL;
        must(bk_plan_begin(client.context, plan_new(&client), 0, batch, 2, stand_ins));
        must(take_step(&trainer, stand_ins, &unfinished));
        keep(&client, stand_ins[0]);
        keep(&client, stand_ins[1]);
        keep(&client, unfinished);
    }
    const bool differentiates = !(seed & 4);
    for (int left = rand_r(&seed) % client.kept_count; client.kept_count > left;)
        bk_release(pick(&client, &seed));
    const bool passed = !differentiates || fails(bk_backward(survivor->context, &loss, NULL, 1, 0), 0, "");
    keep(&client, loss);
    while (client.kept_count)
        bk_release(pick(&client, &seed));
    return passed && bytes_in_use(survivor) == 0;
}

typedef struct {
    const char *op;
    bool in_place;
    float slope;
} Chain;

static bk_tensor *make_chain(Client *client, Chain chain, bk_tensor *x) {
    const int32_t inputs = strcmp(chain.op, "flatten") ? 2 : 1;
    bk_tensor *y = NULL;
    must(bk_call(client->context, "mul", TENSORS(x, x), NULL, &y, 1));
    for (int i = 0; i < DEPTH; i++) {
        bk_tensor *operands[] = {y, x};
        if (chain.in_place) {
            must(bk_call_in_place(client->context, chain.op, operands, inputs, NULL));
            continue;
        }
        must(bk_call(client->context, chain.op, operands, inputs, NULL, &y, 1));
        bk_release(operands[0]);
    }
    return y;
}

static void *check_deep_graphs(void *unused) {
    static const Chain chains[] = {{"mul", false, DEPTH + 2}, {"add", true, DEPTH + 2}, {"flatten", false, 2}};
    for (int i = 0; i < COUNT(chains); i++) {
        Client client = client_new();
        bk_tensor *x = NULL, *grad = NULL;
        must(bk_tensor_new(client.context, client.device, BK_F32, 1, (int64_t[]){1}, (float[]){1}, &x));
        must(bk_tensor_set_requires_grad(keep(&client, x), 1));
        bk_tensor *y = keep(&client, make_chain(&client, chains[i], x));
        must(bk_gradients(client.context, &y, NULL, 1, &x, 1, BK_RETAIN_GRAPH, &grad));
        const bool right = holds(&client, keep(&client, grad), &chains[i].slope, 1);
        release_kept(&client, 0);
        tap_ok(right && bytes_in_use(&client) == 0, "%d of %s%s are differentiated and freed on a small stack", DEPTH,
               chains[i].op, chains[i].in_place ? " in place" : "");
    }
    return unused;
}

int main(void) {
    Client survivor = client_new();
    bool passed = true;
    for (unsigned seed = 0; seed < ORDERS && passed; seed++)
        if (!survives_shuffled_releases(&survivor, seed)) {
            TAP_NOTE("order %u leaves %ld bytes in use", seed, (long)bytes_in_use(&survivor));
            passed = false;
        }
    tap_ok(passed, "handles are released in %d orders", ORDERS);
    release_kept(&survivor, 0);

    pthread_attr_t attributes;
    pthread_t thread;
    if (pthread_attr_init(&attributes) || pthread_attr_setstacksize(&attributes, STACK_BYTES) ||
        pthread_create(&thread, &attributes, check_deep_graphs, NULL) || pthread_join(thread, NULL))
        tap_abandon("cannot run a thread");
    return tap_done();
}
