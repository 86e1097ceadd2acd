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

static void check_training(Client *client) {
    bk_plan *plan = plan_new(client);
    bk_tensor *batch[2];
    make_batch(client, 8, 8, batch);
    Trainer twins[2];
    for (int i = 0; i < 2; i++) {
        must(bk_random_set(client->context, 1, 0));
        twins[i] = trainer_new(client);
    }
    bool agrees = true;
    float first = 0, eager = 0, compiled = 0;
    for (int step = 0; step < 6; step++) {
        must(train(&twins[0], NULL, batch, &eager));
        must(train(&twins[1], plan, batch, &compiled));
        first = step ? first : eager;
        agrees &= fabsf(compiled - eager) < 1e-4F * eager;
    }
    tap_ok(agrees && eager < first, "a captured step trains as an eager one does");
}

int main(void) {
    void (*const checks[])(Client *) = {check_replays, check_guards, check_broken_captures, check_training};
    Client client;
    for (int i = 0; i < COUNT(checks); i++) {
        client = client_new();
        checks[i](&client);
        release_kept(&client, 0);
    }
    tap_ok(bytes_in_use(&client) == 0, "no memory is left in use");
    return tap_done();
}
