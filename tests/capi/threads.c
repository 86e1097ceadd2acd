// Eight threads share one network for inference, while each also trains one of its own.
#include <pthread.h>

#include "tests/support/trainer.h"

enum { THREADS = 8, ROUNDS = 10, LOGITS = 10 };

typedef struct {
    bk_layer *shared;
    bk_tensor *batch[2], *last_output;
    float alone[LOGITS];
    bool agreed, learned;
} Work;

static bk_tensor *infer(const Client *client, const Work *work) {
    bk_tensor *logits = NULL;
    must(bk_layer_forward(client->context, work->shared, work->batch, 1, &logits, 1));
    return logits;
}

static void *run(void *argument) {
    Work *work = argument;
    Client client = client_new();
    const Trainer own = trainer_new(&client);
    float losses[ROUNDS];
    work->agreed = true;
    for (int round = 0; round < ROUNDS; round++) {
        bk_release(work->last_output);
        work->last_output = infer(&client, work);
        work->agreed &= holds(&client, work->last_output, work->alone, LOGITS);
        must(train(&own, NULL, work->batch, &losses[round]));
    }
    work->learned = losses[ROUNDS - 1] < losses[0];
    release_kept(&client, 0);
    return NULL;
}

int main(void) {
    Client client = client_new();
    bk_layer *shared = small_network(&client);
    must(bk_layer_set_training(shared, 0));
    Work works[THREADS] = {0};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        works[i].shared = shared;
        make_batch(&client, 16 + i % 3, 16, works[i].batch);
        must(bk_tensor_read(client.context, keep(&client, infer(&client, &works[i])), works[i].alone, LOGITS * 4));
    }
    for (int i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, run, &works[i]))
            tap_abandon("cannot start a thread");
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        bk_release(works[i].last_output);
        tap_ok(works[i].agreed && works[i].learned, "thread %d gets what it would get alone", i);
    }
    release_kept(&client, 0);
    return tap_done();
}
