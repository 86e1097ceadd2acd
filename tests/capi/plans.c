// The promises of bk_plan_*.
#include "tests/support/trainer.h"

enum { MISS = -1 };

static bk_tensor *vector(Client *client, const float *values, int32_t count) {
    bk_tensor *tensor = NULL;
    must(bk_tensor_new(client->context, client->device, BK_F32, 1, (int64_t[]){count}, values, &tensor));
    return keep(client, tensor);
}

static bool is_capturing(const Client *client) {
    int64_t capturing = -1;
    must(bk_context_get(client->context, BK_MODE_CAPTURING, &capturing));
    return capturing;
}

// Captures x * weight and x + weight, which it gives.
static void capture(Client *client, bk_plan *plan, uint64_t key, int64_t tag, bk_tensor *x, bk_tensor *weight,
                    bk_tensor **outputs) {
    const int mark = client->kept_count;
    bk_tensor *stand_in = NULL;
    must(bk_plan_begin(client->context, plan, key, &x, 1, &stand_in));
    keep(client, stand_in);
    bk_tensor *results[] = {call(client, "mul", NULL, TENSORS(stand_in, weight)),
                            call(client, "add", NULL, TENSORS(stand_in, weight))};
    must(bk_plan_end(client->context, tag, results, 2, outputs));
    release_kept(client, mark);
    keep(client, outputs[0]);
    keep(client, outputs[1]);
}

// `outputs` has room for three.
static int64_t replay(Client *client, bk_plan *plan, uint64_t key, bk_tensor *x, bk_tensor **outputs) {
    int64_t tag = INT64_MIN;
    must(bk_plan_replay(client->context, plan, key, &x, 1, outputs, 3, &tag));
    for (int i = 0; i < 3 && tag != MISS; i++)
        keep(client, outputs[i]);
    return tag;
}

static void check_replays(Client *client) {
    bk_plan *plan = plan_new(client);
    bk_tensor *weight = vector(client, FLOATS(10)), *x = vector(client, FLOATS(1, 2));
    bk_tensor *first[3] = {NULL}, *second[3] = {x, x, x};
    tap_ok(replay(client, plan, 0, x, second) == MISS && second[0] == x, "a new plan misses, and gives nothing");
    capture(client, plan, 0, 7, x, weight, first);
    tap_ok(holds(client, first[0], FLOATS(10, 20)) && holds(client, first[1], FLOATS(11, 12)), "a capture runs");
    tap_ok(replay(client, plan, 0, vector(client, FLOATS(3, 4)), second) == 7 && !second[2] &&
               holds(client, second[0], FLOATS(30, 40)) && holds(client, second[1], FLOATS(13, 14)),
           "a replay gives the tag, the results for its own input, and null beyond them");
    tap_ok(holds(client, first[0], FLOATS(10, 20)), "earlier outputs stay as they were");
    must(bk_call_in_place(client->context, "add", TENSORS(weight, weight), NULL));
    tap_ok(replay(client, plan, 0, x, second) == 7 && holds(client, second[0], FLOATS(20, 40)),
           "a replay sees a changed weight");

    int64_t tag = 99;
    second[0] = NULL;
    tap_ok(fails(bk_plan_replay(client->context, plan, 0, &x, 1, second, 1, &tag), BK_ERROR_ARGUMENT, "2 outputs") &&
               tag == 99 && !second[0],
           "too little room for the outputs is an error");
    bk_text *text = NULL;
    must(bk_plan_explain(client->context, plan, &text));
    tap_ok(strstr(bk_text_chars(keep(client, text)), "(f32 [2]), run 3 times"), "the explanation counts the runs");
}

static void check_guards(Client *client) {
    bk_plan *plan = plan_new(client);
    bk_tensor *weight = vector(client, FLOATS(10)), *x = vector(client, FLOATS(1, 2)), *outputs[3];
    capture(client, plan, 0, 7, x, weight, outputs);
    tap_ok(replay(client, plan, 1, x, outputs) == MISS, "another key misses");
    tap_ok(replay(client, plan, 0, vector(client, FLOATS(1, 2, 3)), outputs) == MISS, "another shape misses");
    tap_ok(replay(client, plan, 0, make(client, "randn", "size=2 dtype=f64"), outputs) == MISS, "another type misses");
    must(bk_context_set(client->context, BK_MODE_GRAD, 0));
    tap_ok(replay(client, plan, 0, x, outputs) == MISS, "another mode misses");
    must(bk_context_set(client->context, BK_MODE_GRAD, 1));

    capture(client, plan, 1, 8, x, weight, outputs);
    tap_ok(replay(client, plan, 0, x, outputs) == 7 && replay(client, plan, 1, x, outputs) == 8, "both keys are kept");
    bk_plans_notify(42);
    tap_ok(replay(client, plan, 0, x, outputs) == MISS, "a token makes plans miss");
    bk_plans_notify(42);
    tap_ok(replay(client, plan, 0, x, outputs) == 7, "the same token again brings them back");
    bk_plans_notify(0);
    bk_plans_notify(0);
    tap_ok(replay(client, plan, 0, x, outputs) == MISS, "the token 0 never does");
}

static void check_broken_captures(Client *client) {
    bk_context *context = client->context;
    bk_plan *plan = plan_new(client);
    bk_tensor *weight = vector(client, FLOATS(10)), *x = vector(client, FLOATS(1)), *stand_in = NULL, *outputs[3];
    float value;
    tap_ok(fails(bk_plan_cancel(context), BK_ERROR_CAPTURE, "not capturing") &&
               fails(bk_plan_end(context, 0, &x, 1, outputs), BK_ERROR_CAPTURE, "not capturing"),
           "only a capture can be ended");

    must(bk_plan_begin(context, plan, 0, &x, 1, &stand_in));
    bk_tensor *made = call(client, "add", NULL, TENSORS(keep(client, stand_in), weight));
    must(bk_call_in_place(context, "add", TENSORS(weight, made), NULL));
    tap_ok(fails(bk_tensor_read(context, made, &value, sizeof value), BK_ERROR_CAPTURE, "") &&
               fails(bk_plan_begin(context, plan, 0, &x, 1, outputs), BK_ERROR_CAPTURE, "") &&
               fails(bk_plan_replay(context, plan, 0, &x, 1, outputs, 3, &(int64_t){0}), BK_ERROR_CAPTURE, "") &&
               is_capturing(client),
           "a capture refuses to read, to begin and to replay");
    must(bk_plan_cancel(context));
    tap_ok(!is_capturing(client) && holds(client, weight, FLOATS(10)) && replay(client, plan, 0, x, outputs) == MISS,
           "nothing of a cancelled capture has run");
    tap_ok(fails(bk_tensor_read(context, made, &value, sizeof value), BK_ERROR_CAPTURE, ""),
           "its tensors have no values");

    must(bk_plan_begin(context, plan, 0, &x, 1, &stand_in));
    keep(client, stand_in);
    tap_ok(fails(bk_plan_end(context, -1, &stand_in, 1, outputs), BK_ERROR_ARGUMENT, "tag") && !is_capturing(client),
           "a capture is over even if its end fails");
    capture(client, plan, 0, 0, x, weight, outputs);
    tap_ok(holds(client, outputs[1], FLOATS(11)), "the next capture works");

    bk_dict *ports = NULL;
    must(bk_dict_new(&ports));
    must(bk_recording_begin(context, keep(client, ports)));
    tap_ok(fails(bk_recording_end(context, ports, NULL), BK_ERROR_ARGUMENT, "recording") && !is_capturing(client),
           "a recording is over even if its end is given a bad argument");
}

static bool is_deferring(const Client *client) {
    int64_t deferring = -1;
    must(bk_context_get(client->context, BK_MODE_DEFERRING, &deferring));
    return deferring;
}

static bool explains(Client *client, bk_plan *plan, const char *words) {
    bk_text *text = NULL;
    must(bk_plan_explain(client->context, plan, &text));
    return strstr(bk_text_chars(keep(client, text)), words);
}

static bk_tensor *times(Client *client, bk_tensor *x, double factor) {
    bk_tensor *number = NULL;
    must(bk_number_float(factor, &number));
    return call(client, "mul", NULL, TENSORS(x, keep(client, number)));
}

static void check_deferred_calls(Client *client) {
    bk_context *context = client->context;
    bk_plan *plan = plan_new(client);
    bk_tensor *x = vector(client, FLOATS(1, 2)), *results[3], *outputs[3];
    const char *obstacle = NULL;
    for (int i = 0; i < COUNT(results); i++) {
        must(bk_plan_enter(context, plan, &x, 1));
        results[i] = times(client, x, i);
        must(bk_plan_leave(context, -1, NULL, 0, &obstacle));
    }
    tap_ok(holds(client, results[1], FLOATS(1, 2)) && holds(client, results[2], FLOATS(2, 4)) &&
               explains(client, plan, "captured 1 times"),
           "deferred calls that differ in a number share a plan, and keep their results");
    tap_ok(obstacle && replay(client, plan, 0, x, outputs) == MISS, "without a promise they are not replayed");

    must(bk_plan_enter(context, plan, &x, 1));
    must(bk_plan_vouch(context, 0, NULL, 0));
    tap_ok(is_deferring(client) && !is_capturing(client) && !bk_plan_obstacle(context) &&
               fails(bk_plan_enter(context, plan, &x, 1), BK_ERROR_CAPTURE, "already") &&
               fails(bk_plan_end(context, 0, &x, 1, outputs), BK_ERROR_CAPTURE, "not capturing"),
           "a deferred call neither nests nor ends as a capture");
    results[0] = times(client, x, 3);
    tap_ok(holds(client, results[0], FLOATS(3, 6)) && strstr(bk_plan_obstacle(context), "reads"), "it can read values");
    results[1] = times(client, results[0], 2);
    must(bk_plan_leave(context, 0, &results[1], 1, &obstacle));
    tap_ok(holds(client, results[1], FLOATS(6, 12)) && strstr(obstacle, "reads") && !is_deferring(client) &&
               replay(client, plan, 0, x, outputs) == MISS,
           "and then goes on, but is not replayed");

    must(bk_plan_enter(context, plan, &x, 1));
    must(bk_call_in_place(context, "add", TENSORS(x, x), NULL));
    must(bk_plan_abort(context));
    tap_ok(!is_deferring(client) && holds(client, x, FLOATS(2, 4)), "an aborted call keeps its effects so far");
}

static void check_promises(Client *client) {
    bk_context *context = client->context;
    bk_plan *plan = plan_new(client);
    bk_tensor *x = vector(client, FLOATS(1, 2)), *watched = vector(client, FLOATS(0)), *outputs[3];
    const char *obstacles[2];
    for (int doubts = 0; doubts < 2; doubts++) {
        must(bk_plan_enter(context, plan, &x, 1));
        must(bk_plan_vouch(context, (uint64_t)doubts, &watched, 1));
        bk_tensor *result = times(client, x, 3);
        if (doubts)
            must(bk_plan_doubt(context));
        must(bk_plan_leave(context, 5, &result, 1, &obstacles[doubts]));
    }
    tap_ok(!obstacles[0] && replay(client, plan, 0, vector(client, FLOATS(2, 3)), outputs) == 5 &&
               holds(client, outputs[0], FLOATS(6, 9)),
           "a call that was vouched for is replayed");
    tap_ok(obstacles[1] && replay(client, plan, 1, x, outputs) == MISS, "unless the promise was withdrawn");
    must(bk_tensor_set_requires_grad(watched, 1));
    tap_ok(replay(client, plan, 0, x, outputs) == MISS, "a change to a watched tensor's flag misses");
    must(bk_tensor_set_requires_grad(watched, 0));
    const bool is_back = replay(client, plan, 0, x, outputs) == 5;
    must(bk_plan_forget(context, plan, 0));
    tap_ok(is_back && replay(client, plan, 0, x, outputs) == MISS, "a forgotten key misses");
}

static void check_independence(Client *client) {
    bk_plan *plan = plan_new(client);
    bk_tensor *batch[2];
    float loss;
    make_batch(client, 8, 8, batch);
    const Trainer own = trainer_new(client), other = trainer_new(client);
    must(train(&own, plan, batch, &loss));
    must(bk_layer_set_training(other.network, 0));
    must(bk_optimizer_set(client->context, other.optimizer, -1, attrs_of(client, "weight_decay=0.1")));
    int64_t tags[2];
    for (int i = 0; i < 2; i++) {
        bk_tensor *output = NULL;
        must(bk_plan_replay(client->context, plan, 0, batch, 2, &output, 1, &tags[i]));
        bk_release(output);
        must(bk_layer_set_training(own.network, 0));
    }
    tap_ok(tags[0] == 0 && tags[1] == MISS, "a plan notices changes to its own layers, and to no others");
}

static void check_planning(Client *client, Planning planning) {
    bk_plan *plan = plan_new(client);
    bk_tensor *batch[2];
    make_batch(client, 8, 8, batch);
    Trainer twins[2];
    for (int i = 0; i < 2; i++) {
        must(bk_random_set(client->context, 1, 0));
        twins[i] = trainer_new(client);
    }
    twins[1].planning = planning;
    bool agrees = true;
    float first = 0, eager = 0, compiled = 0;
    for (int step = 0; step < 6; step++) {
        must(train(&twins[0], NULL, batch, &eager));
        must(train(&twins[1], plan, batch, &compiled));
        first = step ? first : eager;
        agrees &= fabsf(compiled - eager) < 1e-4F * eager;
    }
    tap_ok(agrees && eager < first, "a %s step trains as an eager one does",
           (const char *[]){"captured", "deferred", "replayed deferred"}[planning]);
}

static void check_training(Client *client) {
    for (Planning planning = STRICT; planning <= VOUCHED; planning++)
        check_planning(client, planning);
}

static uint64_t new_key(Client *client, bk_plan *plan) {
    uint64_t key = 0;
    must(bk_plan_new_key(client->context, plan, &key));
    return key;
}

// A call of x * x that upholds a promise under `key`.
static void uphold(Client *client, bk_plan *plan, uint64_t key, bk_tensor *x) {
    must(bk_plan_enter(client->context, plan, &x, 1));
    must(bk_plan_vouch(client->context, key, NULL, 0));
    bk_tensor *y = call(client, "mul", NULL, TENSORS(x, x));
    must(bk_plan_leave(client->context, 0, &y, 1, NULL));
}

static bool replays(Client *client, bk_plan *plan, uint64_t key, bk_tensor *x) {
    bk_tensor *y = NULL;
    int64_t tag = MISS;
    must(bk_plan_replay(client->context, plan, key, &x, 1, &y, 1, &tag));
    bk_release(y);
    return tag != MISS;
}

static void check_keys(Client *client) {
    bk_plan *plan = NULL;
    must(bk_plan_new(&plan));
    keep(client, plan);
    bk_tensor *x = vector(client, FLOATS(1, 2));
    const uint64_t used = new_key(client, plan), unused = new_key(client, plan);
    uphold(client, plan, used, x);
    for (int i = 0; i < 3; i++)
        new_key(client, plan);
    tap_ok(bk_plan_has_key(plan, unused), "four unused keys are kept");
    new_key(client, plan);
    tap_ok(!bk_plan_has_key(plan, unused) && replays(client, plan, used, x), "a fifth drops the oldest unused one");
    for (int i = 0; i < 32; i++)
        uphold(client, plan, new_key(client, plan), x);
    tap_ok(!bk_plan_has_key(plan, used) && !replays(client, plan, used, x), "32 newer keys drop a used one");

    int watches = 0;
    for (int i = 0; i < 1000; i++)
        if (bk_plan_may_watch(plan)) {
            must(bk_plan_count_watch(plan));
            watches++;
        }
    tap_ok(watches > 6 && watches < 30 && !bk_plan_may_watch(plan), "watches that lead nowhere get rare");
    const uint64_t last = new_key(client, plan);
    uphold(client, plan, last, x);
    for (int i = 0; i < 32; i++)
        replays(client, plan, last, x);
    tap_ok(bk_plan_may_watch(plan), "replays earn new watches");
}

int main(void) {
    void (*const checks[])(Client *) = {check_replays,  check_guards,       check_broken_captures, check_deferred_calls,
                                        check_promises, check_independence, check_training,        check_keys};
    return run_checks(checks, COUNT(checks));
}
