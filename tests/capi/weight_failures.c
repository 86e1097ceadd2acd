// A weight that is held only in its packed form must survive the failure of any allocation.
#include "tests/support/allocator.h"
#include "tests/support/weights.h"

typedef struct {
    Client *client;
    Network network;
    bk_tensor *inputs[MOST_BATCH];
    float scores[MOST_BATCH * WIDTH], expected[MOST_BATCH * WIDTH];
} Subject;

typedef bk_error *Action(Subject *subject);

static bk_error *run(Subject *subject, bool compiles, int batch) {
    return find_scores(subject->client, &subject->network, compiles, subject->inputs[batch - 1], subject->scores);
}

static bk_error *run_compiled(Subject *subject) { return run(subject, true, 1); }
static bk_error *run_eagerly(Subject *subject) { return run(subject, false, 1); }
static bk_error *run_another_size(Subject *subject) { return run(subject, true, 2); }

static bk_error *read_all(Subject *subject) {
    static float values[WEIGHT_COUNT];
    return read_weights(subject->client, &subject->network, values);
}

static bk_error *borrow(Subject *subject) {
    bk_loan *loan = NULL;
    void *data = NULL;
    bk_error *error = bk_tensor_borrow(subject->client->context, subject->network.weights[1], &data, &loan);
    bk_release(loan);
    return error;
}

// Every f32 is an f64, so this loses nothing, however far it gets.
static bk_error *convert(Subject *subject) {
    bk_error *error = bk_layer_to(subject->client->context, subject->network.layer, NULL, BK_F64);
    last_failure = 0;
    must(bk_layer_to(subject->client->context, subject->network.layer, NULL, BK_F32));
    return error;
}

static bk_error *differentiate(Subject *subject) {
    bk_context *context = subject->client->context;
    bk_tensor *y = NULL, *grad = NULL;
    must(bk_context_set(context, BK_MODE_GRAD, 1));
    bk_error *error = bk_layer_forward(context, subject->network.layer, subject->inputs, 1, &y, 1);
    error = error ? error : bk_gradients(context, &y, &y, 1, subject->network.weights, 1, 0, &grad);
    bk_release(y);
    bk_release(grad);
    return error;
}

// Reading a weight brings back its original, which shows in the memory in use.
static bool is_whole(Subject *subject, int *rounds_held_once) {
    const int64_t before = bytes_in_use(subject->client);
    const bool same = has_its_weights(subject->client, &subject->network);
    *rounds_held_once += bytes_in_use(subject->client) > before;
    must(run_compiled(subject));
    return same && are_close(subject->scores, subject->expected, WIDTH);
}

static void sweep(Subject *subject, const char *name, Action *action, bool starts_packed, bool lasting) {
    enum { NEVER = 1000000000 };
    Client *client = subject->client;
    const int kept = client->kept_count;
    int refusals = 0, faults = 0, rounds_held_once = 0;
    for (long number = 1, made = 1; number <= made + 1; number += lasting ? 3 : 1) {
        make_network(client, &subject->network);
        if (starts_packed)
            must(run_compiled(subject));
        must(bk_device_trim(client->device)); // or the allocator would serve tensors from its cache
        allocations = 0;
        first_failure = number;
        last_failure = lasting ? NEVER : number;
        bk_error *error = action(subject);
        last_failure = 0;
        made = allocations;
        refusals += error != NULL;
        made += error ? 3 : 0; // it stopped early, so there are more to fail
        if ((error && !fails(error, BK_ERROR_MEMORY, "")) || !is_whole(subject, &rounds_held_once)) {
            TAP_NOTE("failing allocation %ld did harm", number);
            faults++;
        }
        release_kept(client, kept);
    }
    tap_ok(!faults && refusals && rounds_held_once, "%s: allocations fail %s, with %d errors", name,
           lasting ? "from one on" : "alone", refusals);
}

static void check_actions(Client *client) {
    static const struct {
        const char *name;
        Action *action;
        bool starts_packed;
    } actions[] = {{"the first compiled run", run_compiled}, {"the first eager run", run_eagerly},
                   {"another size", run_another_size, true}, {"reading the weights", read_all, true},
                   {"borrowing one", borrow, true},          {"converting them", convert, true},
                   {"a gradient", differentiate, true}};
    static Subject subject;
    subject = (Subject){client, .inputs = {make_features(client, 1), make_features(client, 2)}};
    make_network(client, &subject.network);
    must(find_scores(client, &subject.network, false, subject.inputs[0], subject.expected));
    is_caller = true;
    for (int i = 0; i < 2 * COUNT(actions); i++)
        sweep(&subject, actions[i / 2].name, actions[i / 2].action, actions[i / 2].starts_packed, i % 2);
}

int main(void) {
    static void (*const checks[])(Client *) = {check_actions};
    if (strcmp(getenv("BRIKI_DEVICE") ? getenv("BRIKI_DEVICE") : "cpu", "cpu") != 0)
        tap_skip_all("only the CPU packs weights");
    must(bk_threads_set(1)); // which is quicker for so little work
    return run_checks(checks, COUNT(checks));
}
