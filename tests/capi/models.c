// Layers compiled for inference, against eager passes.
#include "tests/support/models.h"
#include "tests/support/allocator.h"
#include "tests/support/trainer.h"

static bool on_gpu(const Client *client) { return !strncmp(bk_device_name(client->device), "cuda", 4); }

// Both ways to run, twice each: the second time is a replay.
static bool agrees(Client *client, bk_model *model, bk_layer *layer, bk_tensor *x) {
    const int kept = client->kept_count;
    float expected[MOST_IMAGES * CLASSES];
    bool right = true;
    evaluate(client, layer, x, expected);
    for (int turn = 0; turn < 2; turn++) {
        bk_tensor *y = NULL;
        must(bk_model_run(client->context, model, &x, 1, &y, 1));
        right &= holds(client, keep(client, y), expected, count_of(y));
        bk_tensor *target = call(client, "neg", NULL, &y, 1);
        must(bk_model_run_into(NULL, model, &x, 1, &target, 1));
        right &= holds(client, target, expected, count_of(y));
    }
    release_kept(client, kept);
    return right;
}

static bk_tensor *tensor_named(Client *client, bk_layer *layer, const char *name) {
    bk_dict *state = NULL;
    bk_tensor *tensor = NULL;
    must(bk_layer_state(layer, BK_PARAMETERS | BK_BUFFERS, &state));
    must(bk_dict_get(keep(client, state), name, &tensor));
    return keep(client, tensor);
}

static bk_layer *add_layer(Client *client, bk_layer *container, const char *kind, const char *attrs) {
    bk_layer *layer = NULL;
    must(bk_layer_new(client->context, kind, attrs_of(client, attrs), &layer));
    must(bk_layer_to(client->context, keep(client, layer), client->device, 0));
    if (container)
        must(bk_layer_add(container, NULL, layer));
    return layer;
}

static void check_modes(Client *client) {
    bk_layer *network = small_network(client);
    add_layer(client, network, "dropout", "p=0.5");
    bk_model *model = compiled(client, network);
    bk_tensor *x = random_images(client, 2, 8), *y = NULL;
    tap_ok(agrees(client, model, network, x), "a layer in training mode is evaluated");
    tap_ok(holds(client, tensor_named(client, network, "1.running_mean"), FLOATS(0, 0, 0, 0, 0, 0, 0, 0)),
           "and its statistics stay as they are");
    int32_t training = 0, requires_grad = 1;
    int64_t grad_mode = 0;
    must(bk_tensor_set_requires_grad(x, 1));
    must(bk_model_run(client->context, model, &x, 1, &y, 1));
    must(bk_tensor_history(keep(client, y), &requires_grad, NULL));
    must(bk_layer_training(network, &training));
    must(bk_context_get(client->context, BK_MODE_GRAD, &grad_mode));
    tap_ok(!requires_grad && training && grad_mode, "outputs have no history, and no mode has changed");
    must(bk_layer_set_training(network, 0));
    tap_ok(agrees(client, model, network, x), "a switch to eval mode changes nothing");
}

static void check_changes(Client *client) {
    const Trainer trainer = trainer_new(client);
    bk_layer *network = trainer.network;
    bk_model *model = compiled(client, network);
    bk_tensor *batch[2];
    make_batch(client, 8, 8, batch);
    float before[2 * CLASSES], after[2 * CLASSES], loss;
    evaluate(client, network, batch[0], before);
    bool right = true;
    for (int step = 0; step < 7; step++) { // enough for the plan to stop keeping folded weights
        right &= agrees(client, model, network, batch[0]);
        must(train(&trainer, NULL, batch, &loss));
    }
    evaluate(client, network, batch[0], after);
    tap_ok(right && !are_close(before, after, COUNT(before)), "it follows training, step by step");

    must(bk_tensor_set_data(client->context, tensor_named(client, network, "4.weight"),
                            make(client, "randn", "size=8,8,3,3")));
    tap_ok(agrees(client, model, network, batch[0]), "a weight that has been given other memory");
    bk_layer *last = add_layer(client, network, "linear", "in_features=5 out_features=5");
    tap_ok(agrees(client, model, network, batch[0]), "a new child");
    must(bk_layer_set_tensor(last, "weight", make(client, "randn", "size=5,5")));
    tap_ok(agrees(client, model, network, batch[0]), "a tensor that has been replaced");
    if (on_gpu(client))
        return;
    float *weights = NULL;
    bk_loan *loan = NULL;
    must(bk_tensor_borrow(client->context, tensor_named(client, network, "0.weight"), (void **)&weights, &loan));
    right = agrees(client, model, network, batch[0]);
    weights[1] += 3;
    right &= agrees(client, model, network, batch[0]);
    weights[2] -= 3;
    bk_release(loan);
    tap_ok(right && agrees(client, model, network, batch[0]), "and writes through a borrowed address");
}

static void check_sizes(Client *client) {
    bk_layer *network = small_network(client);
    bk_model *model = compiled(client, network);
    bool right = true;
    for (int i = 0, kept = client->kept_count; i < 60; i++, release_kept(client, kept)) // more than a plan keeps
        right &= agrees(client, model, network, random_images(client, 1 + i % MOST_IMAGES, 4 + i % 5));
    tap_ok(right, "sixty sizes");
    tap_ok(agrees(client, model, network, random_images(client, 0, 4)), "and an empty batch");
}

static bk_tensor *wrapped(Client *client, float *values, int32_t rank, const int64_t *shape, const int64_t *strides) {
    bk_tensor *tensor = NULL;
    must(bk_tensor_wrap(client->device, BK_F32, rank, shape, strides, values, NULL, NULL, &tensor));
    return keep(client, tensor);
}

static void check_own_memory(Client *client) {
    if (on_gpu(client))
        return;
    enum { SIDE = 6, VALUES = 3 * SIDE * SIDE };
    bk_layer *network = small_network(client);
    bk_model *model = compiled(client, network);
    float pixels[VALUES + 4], scores[2 * CLASSES + 4], expected[CLASSES];
    bool right = true;
    for (int i = 0, kept = client->kept_count; i < 16; i++, release_kept(client, kept)) {
        const int64_t shift = i % 4, step = 1 + i / 8, interleaved[] = {VALUES, 1, 3 * (int64_t)SIDE, 3};
        read_floats(client, random_images(client, 1, SIDE), pixels + shift);
        bk_tensor *x = wrapped(client, pixels + shift, 4, (int64_t[]){1, 3, SIDE, SIDE}, i < 8 ? NULL : interleaved);
        bk_tensor *y = wrapped(client, scores + shift, 2, (int64_t[]){1, CLASSES}, (int64_t[]){0, step});
        for (int k = 0; k < COUNT(scores); k++)
            scores[k] = 77;
        must(bk_model_run_into(client->context, model, &x, 1, &y, 1));
        evaluate(client, network, x, expected);
        for (int k = 0; k < COUNT(scores); k++) {
            const bool is_used = k >= shift && (k - shift) % step == 0 && (k - shift) / step < CLASSES;
            right &= is_used ? are_close(&scores[k], &expected[(k - shift) / step], 1) : scores[k] == 77;
        }
    }
    tap_ok(right, "the caller's memory may have any alignment and strides, and nothing beside it is written");

    model = compiled(client, add_layer(client, NULL, "transpose", "dim0=0 dim1=1"));
    right = true;
    for (int i = 0; i < 6; i++) {
        float square[] = {1, 2, 3, 4}, apart[4], *to = i % 2 ? square : apart;
        bk_tensor *x = wrapped(client, square, 2, (int64_t[]){2, 2}, NULL);
        bk_tensor *y = i == 3 ? x : wrapped(client, to, 2, (int64_t[]){2, 2}, NULL);
        must(bk_model_run_into(client->context, model, &x, 1, &y, 1));
        right &= are_close(to, FLOATS(1, 3, 2, 4));
    }
    tap_ok(right, "an output may lie over an input");
}

static void count_call(void *calls) { ++*(int *)calls; }

static void check_lifetimes(Client *client) {
    if (on_gpu(client))
        return;
    bk_model *model = compiled(client, add_layer(client, NULL, "relu", NULL));
    float values[] = {-1, 2};
    int destroyed = 0;
    for (int i = 0; i < 3; i++) {
        bk_tensor *x = NULL, *y = NULL;
        must(bk_tensor_wrap(client->device, BK_F32, 1, (int64_t[]){2}, NULL, values, count_call, &destroyed, &x));
        bk_retain(x);
        must(bk_model_run(client->context, model, &x, 1, &y, 1));
        keep(client, y);
        bk_release(x);
        bk_release(x);
    }
    tap_ok(destroyed == 3, "a model keeps no hold on its inputs");
}

static void check_refusals(Client *client) {
    bk_layer *network = small_network(client);
    bk_model *model = compiled(client, network);
    bk_tensor *x = random_images(client, 2, 8), *grey = make(client, "randn", "size=2,1,8,8"), *y = NULL;
    bk_tensor *wide = make(client, "zeros", "size=4,2,5"), *integers = make(client, "zeros", "size=2,5 dtype=i64");
    TAP_CHECK(fails(bk_model_run(NULL, model, &grey, 1, &y, 1), BK_ERROR_SHAPE, "[2, 1, 8, 8]") && !y);
    TAP_CHECK(fails(bk_model_run_into(NULL, model, &x, 1, &wide, 1), BK_ERROR_SHAPE, "has shape [2, 5]"));
    TAP_CHECK(fails(bk_model_run_into(client->context, model, &x, 1, &integers, 1), BK_ERROR_TYPE, "i64"));
    TAP_CHECK(fails(bk_model_run(NULL, model, &x, 1, &y, 0), BK_ERROR_ARGUMENT, "output_count"));
    TAP_CHECK(fails(bk_model_count(model, NULL, NULL), BK_ERROR_UNSUPPORTED, "ONNX"));
    TAP_CHECK(fails(bk_model_open("missing.onnx", "cpu", &model), BK_ERROR_IO, "missing.onnx"));
    tap_ok(agrees(client, model, network, x), "the model and the context work after errors");

    float expected[2 * CLASSES];
    bk_tensor *doubles = make(client, "zeros", "size=2,5 dtype=f64");
    evaluate(client, network, x, expected);
    must(bk_model_run_into(client->context, model, &x, 1, &doubles, 1));
    tap_ok(holds(client, call(client, "to", "dtype=f32", &doubles, 1), expected, COUNT(expected)),
           "an output may have another floating type");
}

static void check_file(Client *client) {
    enum { SIDE = 8, IMAGE = 3 * SIDE * SIDE };
    bk_layer *network = small_network(client);
    bk_model *model = through_onnx(client, network, random_images(client, 2, SIDE));
    const char *name = NULL, *axes[BK_MAX_RANK];
    int32_t inputs = 0, outputs = 0, dtype = 0, rank = 0;
    int64_t shape[BK_MAX_RANK];
    must(bk_model_count(model, &inputs, &outputs));
    must(bk_model_input(model, 0, &name, &dtype, &rank, shape, axes));
    TAP_CHECK(inputs == 1 && outputs == 1 && !strcmp(name, "images") && dtype == BK_F32 && rank == 4);
    TAP_CHECK(!memcmp(shape, (int64_t[]){-1, 3, SIDE, SIDE}, 4 * sizeof *shape) && !strcmp(axes[0], "batch") &&
              !axes[1]);
    must(bk_model_output(model, 0, &name, NULL, &rank, shape, NULL));
    TAP_CHECK(!strcmp(name, "scores") && rank == 2 && shape[0] == -1 && shape[1] == CLASSES);
    TAP_CHECK(fails(bk_model_output(model, 1, NULL, NULL, NULL, NULL, NULL), BK_ERROR_INDEX, "has 1"));

    float pixels[3 * IMAGE], scores[3 * CLASSES], expected[3 * CLASSES];
    bool right = true;
    for (int i = 0; i < 9; i++) {
        const int64_t images = 1 + i % 3, bytes = images * (int64_t)sizeof(float);
        bk_tensor *x = random_images(client, (int)images, SIDE);
        read_floats(client, x, pixels);
        evaluate(client, network, x, expected);
        must(bk_model_predict(i % 2 ? client->context : NULL, model, pixels, bytes * IMAGE, scores, bytes * CLASSES));
        right &= are_close(scores, expected, (int)images * CLASSES);
    }
    tap_ok(right, "arrays of one to three images");
    TAP_CHECK(fails(bk_model_predict(NULL, model, pixels, 40, scores, 20), BK_ERROR_SHAPE, "[-1, 3, 8, 8]"));
    TAP_CHECK(fails(bk_model_predict(NULL, model, pixels, sizeof pixels, scores, 20), BK_ERROR_SHAPE, "60 bytes"));
    TAP_CHECK(fails(bk_model_predict(NULL, model, (char *)pixels + 1, 768, scores, 20), BK_ERROR_ARGUMENT, "aligned"));
    bk_text *text = NULL;
    must(bk_model_explain(model, &text));
    TAP_CHECK(strstr(bk_text_chars(keep(client, text)), "captured 3 times"));
}

static void check_steady_runs(Client *client) {
    if (strcmp(bk_device_name(client->device), "cpu") != 0)
        return;
    enum { SIDE = 64, WARM_UP = 4 }; // large enough for Winograd and for several threads
    static float pixels[2][3 * SIDE * SIDE], scores[2][CLASSES];
    bk_layer *network = small_network(client);
    bk_model *model = compiled(client, network), *file = through_onnx(client, network, random_images(client, 2, SIDE));
    bk_tensor *x[2], *y[2], *made = NULL;
    for (int i = 0; i < 2; i++) {
        x[i] = wrapped(client, pixels[i], 4, (int64_t[]){1, 3, SIDE, SIDE}, NULL);
        y[i] = wrapped(client, scores[i], 2, (int64_t[]){1, CLASSES}, NULL);
    }
    long before = 0;
    for (int i = 0; i < WARM_UP + 20; i++) {
        before = i == WARM_UP ? all_allocations : before;
        must(bk_model_run_into(client->context, model, &x[i % 2], 1, &y[i % 2], 1));
        must(bk_model_predict(NULL, file, pixels[i % 2], sizeof *pixels, scores[i % 2], sizeof *scores));
    }
    const long steady = all_allocations - before;
    tap_ok(steady == 0, "steady runs allocate nothing (%ld)", steady);
    must(bk_model_run(client->context, model, x, 1, &made, 1));
    tap_ok(keep(client, made) && all_allocations > before + steady, "whereas new outputs are counted");
}

int main(void) {
    static void (*const checks[])(Client *) = {check_modes,     check_changes,  check_sizes, check_own_memory,
                                               check_lifetimes, check_refusals, check_file,  check_steady_runs};
    return run_checks(checks, COUNT(checks));
}
