// Threads that run a model, and so drop its weights' originals, while others read them.
#include <pthread.h>

#include "tests/support/weights.h"

enum { ROUNDS = 12, STEPS = 6 };
typedef enum { ONE_IMAGE, TWO_IMAGES, EAGER, READER, BORROWER, ROLES } Role;

typedef struct {
    Network *network;
    bk_tensor *x;
    const float *expected;
    Role role;
    bool right;
} Worker;

// The first weight is 1 x 1, and so has only one order.
static bool lends_its_weight(const Client *client, const Network *network) {
    bk_loan *loan = NULL;
    void *data = NULL;
    must(bk_tensor_borrow(client->context, network->weights[0], &data, &loan));
    const bool same = memcmp(data, (const void *)network->bits, sizeof(float) * WIDTH * WIDTH) == 0;
    bk_release(loan);
    return same;
}

static bool take_turn(const Client *client, const Worker *worker) {
    if (worker->role == READER)
        return has_its_weights(client, worker->network);
    if (worker->role == BORROWER)
        return lends_its_weight(client, worker->network);
    float scores[MOST_BATCH * WIDTH];
    must(find_scores(client, worker->network, worker->role != EAGER, worker->x, scores));
    return are_close(scores, worker->expected, count_of(worker->x) / FEATURES * WIDTH);
}

static void *work(void *argument) {
    Worker *worker = argument;
    Client client = client_new();
    for (int step = 0; step < STEPS; step++)
        worker->right &= take_turn(&client, worker);
    release_kept(&client, 0);
    return NULL;
}

static bool run_together(Worker *workers, int count) {
    pthread_t threads[ROLES];
    bool right = true;
    for (int i = 0; i < count; i++)
        if (pthread_create(&threads[i], NULL, work, &workers[i]))
            tap_abandon("cannot start a thread");
    for (int i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
        right &= workers[i].right;
    }
    return right;
}

static void check_sharing(Client *client) {
    static Network network;
    float expected[MOST_BATCH * WIDTH], scores[WIDTH];
    bk_tensor *one = make_features(client, 1), *two = make_features(client, 2);
    const int kept = client->kept_count;
    make_network(client, &network);
    must(find_scores(client, &network, false, two, expected));
    bool right = true, same = true;
    for (int round = 0; round < ROUNDS; round++) {
        release_kept(client, kept);
        make_network(client, &network);
        if (round % 2) // so that the threads start without the originals
            must(find_scores(client, &network, true, one, scores));
        Worker workers[ROLES];
        for (Role role = 0; role < ROLES; role++)
            workers[role] = (Worker){&network, role == TWO_IMAGES ? two : one, expected, role, true};
        right &= run_together(workers, ROLES);
        same &= has_its_weights(client, &network);
    }
    tap_ok(right, "threads run a model at two sizes and eagerly, while others read and borrow its weights");
    tap_ok(same, "and the weights keep their bits");
}

int main(void) {
    static void (*const checks[])(Client *) = {check_sharing};
    if (strcmp(getenv("BRIKI_DEVICE") ? getenv("BRIKI_DEVICE") : "cpu", "cpu") != 0)
        tap_skip_all("only the CPU packs weights");
    return run_checks(checks, COUNT(checks));
}
