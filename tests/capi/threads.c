// Eight threads share one network for inference, and a process forks while they do.
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/trainer.h"

enum { THREADS = 8, ROUNDS = 10, LOGITS = 10, FORKS = 20 };

typedef enum { EAGER, ONE_PLAN, OWN_PLANS, MIXED, ALL_PLANNINGS, WAYS } Way;
static const char *const way_names[] = {"eagerly", "through one plan", "through a plan each", "eagerly and compiled",
                                        "through one plan, strict and deferred"};

typedef struct {
    bk_layer *network;
    bk_plan *plan;
    Planning planning;
    bk_tensor *batch[2];
    float alone[LOGITS];
    bool agreed, learned;
    pthread_t thread;
} Work;

static _Atomic(bk_tensor *) last_output; // so that threads release each other's
static atomic_bool forking;

static bool infers(Client *client, const Work *work) {
    bk_tensor *logits = NULL;
    must(run_function(find_logits, &(Trainer){client, work->network, .planning = work->planning}, work->plan,
                      work->batch, &logits));
    const bool agreed = holds(client, logits, work->alone, LOGITS);
    bk_release(atomic_exchange(&last_output, logits));
    return agreed;
}

// Between its turns with the shared network, each thread trains one of its own.
static void *infer_and_train(void *argument) {
    Work *work = argument;
    Client client = client_new();
    Trainer own = trainer_new(&client);
    own.planning = work->planning;
    bk_plan *step = work->plan ? plan_new(&client) : NULL;
    float losses[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        must(bk_context_set(client.context, BK_MODE_GRAD, round % 4 == 3));
        work->agreed &= infers(&client, work);
        must(bk_context_set(client.context, BK_MODE_GRAD, 1));
        must(train(&own, step, work->batch, &losses[round]));
    }
    work->learned = losses[ROUNDS - 1] < losses[0];
    release_kept(&client, 0);
    return NULL;
}

static void *infer_while_forking(void *argument) {
    Work *work = argument;
    Client client = client_new();
    must(bk_context_set(client.context, BK_MODE_GRAD, 0));
    do
        work->agreed &= infers(&client, work);
    while (forking);
    release_kept(&client, 0);
    return NULL;
}

static bk_layer *seeded_network(Client *client) {
    must(bk_random_set(client->context, 1, 0));
    bk_layer *network = small_network(client);
    must(bk_layer_set_training(network, 0));
    return network;
}

// The answers come from a twin, so that the threads are the first to lay out and pack the shared weights.
static void start(Client *client, Way way, Work *works, int count, void *(*body)(void *)) {
    bk_layer *shared = seeded_network(client), *twin = seeded_network(client);
    bk_plan *plan = way == EAGER ? NULL : plan_new(client);
    for (int i = 0; i < count; i++) {
        works[i] = (Work){shared,
                          way == OWN_PLANS        ? plan_new(client)
                          : way == MIXED && i % 2 ? NULL
                                                  : plan,
                          way == ALL_PLANNINGS ? (Planning)(i % (VOUCHED + 1)) : STRICT, .agreed = true};
        bk_tensor *logits = NULL;
        make_batch(client, 32 + i % 3, 32, works[i].batch);
        must(find_logits(&(Trainer){client, twin}, works[i].batch, &logits));
        must(bk_tensor_read(client->context, keep(client, logits), works[i].alone, sizeof works[i].alone));
    }
    for (int i = 0; i < count; i++)
        if (pthread_create(&works[i].thread, NULL, body, &works[i]))
            tap_abandon("cannot start a thread");
}

static void check_sharing(Way way) {
    Client client = client_new();
    Work works[THREADS];
    start(&client, way, works, THREADS, infer_and_train);
    bool passed = true;
    for (int i = 0; i < THREADS; i++)
        passed &= !pthread_join(works[i].thread, NULL) && works[i].agreed && works[i].learned;
    tap_ok(passed, "threads that share a network %s get what each would alone", way_names[way]);
    release_kept(&client, 0);
}

static bool child_infers(Client *client, const Work *work) {
    fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
        alarm(30);
        _exit(!infers(client, work));
    }
    int status = -1;
    if (child < 0 || waitpid(child, &status, 0) != child || status)
        TAP_NOTE("the child gave the wait status %#x", status);
    return status == 0;
}

static void check_forking(Way way) {
    Client client = client_new();
    Work works[2];
    forking = true;
    start(&client, way, works, COUNT(works), infer_while_forking);
    must(bk_context_set(client.context, BK_MODE_GRAD, 0));
    bool passed = true;
    for (int i = 0; i < FORKS && passed; i++)
        passed = child_infers(&client, &works[i % 2]);
    forking = false;
    for (int i = 0; i < COUNT(works); i++)
        passed &= !pthread_join(works[i].thread, NULL) && works[i].agreed;
    tap_ok(passed, "a child runs a network %s that other threads were running at the fork", way_names[way]);
    release_kept(&client, 0);
}

static const char *why_no_forks(void) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    return "the child could inherit one of the sanitizer's own locks";
#else
    const char *device = getenv("BRIKI_DEVICE");
    return device && !strncmp(device, "cuda", 4) ? "CUDA does not survive fork" : NULL;
#endif
}

int main(void) {
    for (Way way = 0; way < WAYS; way++)
        check_sharing(way);
    for (Way way = 0; way <= ONE_PLAN; way++)
        if (why_no_forks())
            tap_skip("forking", why_no_forks());
        else
            check_forking(way);
    bk_release(atomic_exchange(&last_output, NULL));
    return tap_done();
}
