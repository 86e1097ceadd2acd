// The calls for running under another framework: tapes, stored gradients and its threads.
#include "tests/support/client.h"

enum { COUNT_X = 64 };

static bk_tensor *leaf(Client *client, float value, bool requires_grad) {
    float values[COUNT_X];
    for (int i = 0; i < COUNT_X; i++)
        values[i] = value;
    bk_tensor *tensor = NULL;
    must(bk_tensor_new(client->context, client->device, BK_F32, 1, (int64_t[]){COUNT_X}, values, &tensor));
    must(bk_tensor_set_requires_grad(tensor, requires_grad));
    return keep(client, tensor);
}

static bool equals(Client *client, bk_tensor *a, bk_tensor *b) {
    float first[COUNT_X], second[COUNT_X];
    must(bk_tensor_read(client->context, a, first, sizeof first));
    must(bk_tensor_read(client->context, b, second, sizeof second));
    bool same = true;
    for (int i = 0; i < COUNT_X; i++)
        same &= first[i] == second[i];
    return same;
}

// dropout(x * x) and 3 * y.
static bk_plan *captured_plan(Client *client) {
    bk_plan *plan = NULL;
    must(bk_plan_new(&plan));
    keep(client, plan);
    const int mark = client->kept_count;
    bk_tensor *inputs[] = {leaf(client, 1, true), leaf(client, 1, true)}, *three = NULL;
    must(bk_number_float(3, &three));
    must(bk_plan_enter(client->context, plan, inputs, 2));
    must(bk_plan_vouch(client->context, 0, NULL, 0));
    bk_tensor *square = call(client, "mul", NULL, TENSORS(inputs[0], inputs[0]));
    bk_tensor *results[] = {call(client, "dropout", NULL, TENSORS(square)),
                            call(client, "mul", NULL, TENSORS(inputs[1], keep(client, three)))};
    must(bk_plan_leave(client->context, 0, results, 2, NULL));
    release_kept(client, mark);
    return plan;
}

static bk_tape *replay(Client *client, bk_plan *plan, bk_tensor **inputs) {
    bk_tape *tape = NULL;
    must(bk_plan_replay_taped(client->context, plan, 0, inputs, 2, &tape));
    return keep(client, tape);
}

static void check_gradients(Client *client) {
    bk_plan *plan = captured_plan(client);
    bool agrees = true, skips = true;
    for (int round = 0; round < 6; round++) {
        const int mark = client->kept_count;
        const bool uses_both = round % 2;
        bk_tensor *inputs[] = {leaf(client, 2, true), leaf(client, 5, true)}, *results[2];
        bk_tensor *seeds[] = {leaf(client, 1, false), uses_both ? leaf(client, (float)round, false) : NULL};
        bk_tensor *targets[] = {leaf(client, -1, false), leaf(client, -1, false)};
        bk_tape *tape = replay(client, plan, inputs);
        int32_t reached[] = {-1, -1};
        must(bk_tape_gradients(client->context, tape, seeds, 2, targets, 2, reached));
        must(bk_tape_results(client->context, tape, results, 2));
        keep(client, results[1]);
        // At 2, x * x equals its derivative, so the two agree just where dropout's masks do.
        agrees &= reached[0] == 1 && equals(client, targets[0], keep(client, results[0]));
        skips &= reached[1] == uses_both &&
                 equals(client, targets[1], leaf(client, uses_both ? 3.0F * (float)round : -1, false));
        release_kept(client, mark);
    }
    tap_ok(agrees, "each backward pass has the random numbers of its own forward pass");
    tap_ok(skips, "a target that no gradient reaches is left alone");
}

static void check_refusals(Client *client) {
    bk_plan *plan = captured_plan(client);
    bk_tensor *inputs[] = {leaf(client, 2, true), leaf(client, 5, true)}, *results[2];
    bk_tensor *seeds[] = {leaf(client, 1, false), leaf(client, 1, false)};
    bk_tensor *targets[] = {leaf(client, 0, false), leaf(client, 0, false)};
    int32_t reached[2];
    tap_ok(!replay(client, plan, seeds), "inputs that require no gradient miss");
    bk_tape *tape = replay(client, plan, inputs);
    tap_ok(
        fails(bk_tape_gradients(client->context, tape, seeds, 2, targets, 1, reached), BK_ERROR_ARGUMENT, "targets") &&
            fails(bk_tape_results(client->context, tape, results, 1), BK_ERROR_ARGUMENT, "results"),
        "wrong counts are refused");
    must(bk_tensor_note_write(inputs[1]));
    tap_ok(!keep(client, bk_tape_gradients(client->context, tape, seeds, 2, targets, 2, reached)),
           "an input that no gradient needs may change");
    must(bk_tensor_note_write(inputs[0]));
    tap_ok(
        fails(bk_tape_gradients(client->context, tape, seeds, 2, targets, 2, reached), BK_ERROR_AUTOGRAD, "modified"),
        "one that a gradient needs may not");
}

static void check_stored_gradients(Client *client) {
    bk_tensor *x = leaf(client, 3, true), *square = call(client, "mul", NULL, TENSORS(x, x));
    bk_tensor *cube = call(client, "mul", NULL, TENSORS(square, x)), *seed = leaf(client, 2, false);
    bk_tensor *sources[] = {x, square, leaf(client, 1, true)};
    bk_tensor *targets[] = {leaf(client, -1, false), leaf(client, -1, false), leaf(client, -1, false)};
    int32_t reached[3];
    tap_ok(fails(bk_gradients_into(client->context, &cube, &seed, 1, TENSORS(x, x), 0, targets, reached),
                 BK_ERROR_ARGUMENT, "twice"),
           "a source that is given twice is refused");
    must(bk_gradients_into(client->context, &cube, &seed, 1, sources, 3, 0, targets, reached));
    tap_ok(reached[0] && equals(client, targets[0], leaf(client, 54, false)) && reached[1] &&
               equals(client, targets[1], leaf(client, 6, false)) && !reached[2],
           "gradients are stored for leaves and for results");
}

static int member, regions;

static int thread_number(void) { return member; }

// Its members take turns, the last first.
static void serial_region(void (*work)(void *), void *argument, unsigned threads, unsigned flags) {
    regions += !flags;
    for (member = (int)threads - 1; member >= 0; member--)
        work(argument);
}

static void check_threads(Client *client) {
    if (strcmp(bk_device_name(client->device), "cpu") != 0)
        return;
    must(bk_threads_set(3));
    tap_ok(fails(bk_threads_use_openmp(serial_region, NULL), BK_ERROR_ARGUMENT, "both"), "one function is not enough");
    must(bk_threads_use_openmp(serial_region, thread_number));
    bk_tensor *sum = call(client, "sum", NULL, TENSORS(make(client, "ones", "size=2048,2048")));
    must(bk_threads_use_openmp(NULL, NULL));
    const int seen = regions;
    make(client, "ones", "size=2048,2048");
    tap_ok(holds(client, sum, FLOATS(2048 * 2048)) && seen && regions == seen, "kernels run in the host's regions");
}

int main(void) {
    void (*const checks[])(Client *) = {check_gradients, check_refusals, check_stored_gradients, check_threads};
    return run_checks(checks, COUNT(checks));
}
