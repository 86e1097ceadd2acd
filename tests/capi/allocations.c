// Fails each allocation of an action in turn. Each try runs in a child, so that every cache starts cold.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/allocator.h"
#include "tests/support/trainer.h"

// ---- Actions ----

typedef struct {
    Trainer trainer;
    bk_plan *plan;
    bk_tensor *batch[2], *large_batch[2];
    bk_dict *state, *inputs;
    char checkpoint[32], model[32];
} Subject;

// `*result` stands for what the action computed.
typedef bk_error *Action(const Subject *subject, float *result);

static bk_context *context_of(const Subject *subject) { return subject->trainer.client->context; }

static bk_error *sum_up(const Subject *subject, bk_tensor *tensor, float *result) {
    bk_tensor *sum = NULL;
    bk_error *error = bk_call(context_of(subject), "sum", &tensor, 1, NULL, &sum, 1);
    error = error ? error : bk_tensor_read(context_of(subject), sum, result, sizeof *result);
    bk_release(sum);
    return error;
}

// A step that fails must change no weight, so that the next one finds the same loss.
static bk_error *step(const Subject *subject, bk_plan *plan, float *result) {
    bk_tensor *loss = NULL;
    bk_error *error = run_function(take_step, &subject->trainer, plan, subject->batch, &loss);
    last_failure = 0;
    error = error ? error : sum_up(subject, loss, result);
    bk_release(loss);
    return error;
}

static bk_error *eager_step(const Subject *subject, float *loss) { return step(subject, NULL, loss); }
static bk_error *compiled_step(const Subject *subject, float *loss) { return step(subject, subject->plan, loss); }

static bk_error *vouched_step(const Subject *subject, float *loss) {
    Subject vouched = *subject;
    vouched.trainer.planning = VOUCHED;
    return compiled_step(&vouched, loss);
}

// Its images are large enough for Winograd, several threads, and memory straight from the system.
static bk_error *compiled_inference(const Subject *subject, float *result) {
    bk_tensor *logits = NULL;
    must(bk_layer_set_training(subject->trainer.network, 0));
    must(bk_context_set(context_of(subject), BK_MODE_GRAD, 0));
    bk_error *error = run_function(find_logits, &subject->trainer, subject->plan, subject->large_batch, &logits);
    error = error ? error : sum_up(subject, logits, result);
    bk_release(logits);
    return error;
}

static bk_error *compiled_module(const Subject *subject, float *result) {
    bk_tensor *loss = NULL, *weight = NULL, *grad = NULL;
    bk_error *error = bk_dict_get(subject->state, "0.weight", &weight);
    error = error ? error : run_function(find_loss, &subject->trainer, subject->plan, subject->batch, &loss);
    error = error ? error : bk_gradients(context_of(subject), &loss, NULL, 1, &weight, 1, 0, &grad);
    error = error ? error : sum_up(subject, grad, result);
    bk_release(loss);
    bk_release(weight);
    bk_release(grad);
    return error;
}

static bk_error *keep_gradient(void *user, bk_context *context, bk_tensor *grad, bk_tensor **replacement) {
    (void)user, (void)context, (void)grad, (void)replacement;
    return NULL;
}

typedef struct {
    const char *op, *attrs;
    int inputs[2]; // earlier values, of which the weight is 1
} Program[8];

// Spelled out, over two slices.
static const Program attention_calls = {{"flatten", "start_dim=2", {1}}, {"slice", "stop=4", {2}},
                                        {"slice", "start=4", {2}},       {"transpose", "dim0=1 dim1=2", {4}},
                                        {"matmul", NULL, {3, 5}},        {"softmax", NULL, {6}},
                                        {"matmul", NULL, {7, 4}},        {"sum", NULL, {8}}};
static const Program row_calls = {{"flatten", "start_dim=1", {1}},
                                  {"roll", "shifts=3 dims=0", {2}},
                                  {"log_softmax", NULL, {3}},
                                  {"mul", NULL, {4, 2}},
                                  {"roll", "shifts=1 dims=0", {5}},
                                  {"softmax", NULL, {6}},
                                  {"mul", NULL, {7, 2}},
                                  {"sum", NULL, {8}}};

// Differentiates the calls by a weight that has a hook.
static bk_error *differentiate(const Subject *subject, const Program calls, bool is_planned, float *result) {
    enum { CALLS = sizeof(Program) / sizeof *calls };
    bk_context *context = context_of(subject);
    bk_tensor *values[CALLS + 3] = {0}, **loss = &values[CALLS + 1];
    bk_hook *hook = NULL;
    bk_error *error = bk_dict_get(subject->state, "0.weight", &values[1]);
    error = error ? error : bk_tensor_add_hook(context, values[1], keep_gradient, NULL, NULL, &hook);
    error = error ? error : bk_plan_enter(context, subject->plan, NULL, 0);
    const bool has_entered = !error;
    for (int i = 0; i < CALLS && !error; i++) {
        bk_attrs *attrs = NULL;
        bk_tensor *inputs[] = {values[calls[i].inputs[0]], values[calls[i].inputs[1]]};
        error = bk_attrs_new(calls[i].attrs, &attrs);
        error = error ? error : bk_call(context, calls[i].op, inputs, inputs[1] ? 2 : 1, attrs, &values[i + 2], 1);
        bk_release(attrs);
    }
    error = error ? error : bk_gradients(context, loss, NULL, 1, &values[1], 1, 0, loss + 1);
    for (bk_tensor **value = values; value <= loss; value++)
        bk_release(*value);
    if (has_entered && (error || !is_planned))
        bk_release(bk_plan_abort(context));
    else if (has_entered)
        error = bk_plan_leave(context, -1, NULL, 0, NULL);
    error = error ? error : sum_up(subject, loss[1], result);
    if (hook)
        must(bk_hook_remove(hook));
    bk_release(hook);
    bk_release(loss[1]);
    return error;
}

static bk_error *attention(const Subject *subject, float *result) {
    return differentiate(subject, attention_calls, true, result);
}
static bk_error *row_maps(const Subject *subject, float *result) {
    return differentiate(subject, row_calls, true, result);
}

static bk_error *load(const Subject *subject, float *result) {
    bk_dict *loaded = NULL;
    bk_tensor *weight = NULL;
    bk_error *error = bk_dict_load(context_of(subject), subject->trainer.client->device, subject->checkpoint, &loaded);
    error = error ? error : bk_dict_assign(context_of(subject), subject->state, loaded, 1);
    error = error ? error : bk_dict_get(loaded, "0.weight", &weight);
    error = error ? error : sum_up(subject, weight, result);
    bk_release(loaded);
    bk_release(weight);
    return error;
}

// Both forms, since the first is named by path and the second is described.
static bk_error *load_pytorch(const Subject *subject, float *result) {
    static const char path[] = "tests/fixtures/pytorch.pth";
    bk_device *device = subject->trainer.client->device;
    bk_dict *loaded = NULL, *described = NULL;
    bk_tensor *weight = NULL;
    bk_error *error = bk_dict_load(context_of(subject), device, path, &loaded);
    error = error ? error : bk_dict_load_structured(context_of(subject), device, path, &described);
    error = error ? error : bk_dict_get(loaded, "transposed", &weight);
    error = error ? error : sum_up(subject, weight, result);
    bk_release(loaded);
    bk_release(described);
    bk_release(weight);
    return error;
}

// The file of format 1 has every kind of value.
static bk_error *copy_nested(const Subject *subject, float *result) {
    bk_value *loaded = NULL;
    bk_dict *flat = NULL;
    bk_tensor *weight = NULL;
    char path[sizeof subject->checkpoint + sizeof ".nested"];
    snprintf(path, sizeof path, "%s.nested", subject->checkpoint);
    bk_error *error = bk_value_load(context_of(subject), subject->trainer.client->device,
                                    "tests/fixtures/format_1.safetensors", &loaded);
    error = error ? error : bk_value_save(context_of(subject), loaded, path);
    error = error ? error : bk_value_flatten(context_of(subject), loaded, &flat);
    error = error ? error : bk_dict_get(flat, "model.0.weight", &weight);
    error = error ? error : sum_up(subject, weight, result);
    unlink(path);
    bk_release(loaded);
    bk_release(flat);
    bk_release(weight);
    return error;
}

// Whether or not it works, the file must stay whole.
static bk_error *save(const Subject *subject, float *result) {
    bk_error *error = bk_dict_save(context_of(subject), subject->state, subject->checkpoint);
    last_failure = 0;
    must(load(subject, result));
    return error;
}

static bk_error *import_onnx(const Subject *subject, float *result) {
    bk_layer *layer = NULL;
    bk_tensor *logits = NULL;
    bk_error *error = bk_onnx_load(context_of(subject), subject->model, subject->trainer.client->device, &layer);
    error = error ? error : bk_layer_forward(context_of(subject), layer, subject->batch, 1, &logits, 1);
    error = error ? error : sum_up(subject, logits, result);
    bk_release(layer);
    bk_release(logits);
    return error;
}

static bk_error *record(const Subject *subject, bk_recording **recording) {
    bk_dict *outputs = NULL;
    bk_tensor *logits = NULL;
    bk_error *error = bk_recording_begin(context_of(subject), subject->inputs);
    if (error)
        return error;
    error = find_logits(&subject->trainer, subject->batch, &logits);
    error = error ? error : bk_dict_new(&outputs);
    error = error ? error : bk_dict_set(outputs, "logits", logits);
    if (error)
        bk_release(bk_recording_end(context_of(subject), NULL, NULL));
    else
        error = bk_recording_end(context_of(subject), outputs, recording);
    bk_release(outputs);
    bk_release(logits);
    return error;
}

static bk_error *write_onnx(const Subject *subject) {
    bk_recording *recording = NULL;
    must(bk_layer_set_training(subject->trainer.network, 0));
    bk_error *error = record(subject, &recording);
    error = error ? error : bk_onnx_save(context_of(subject), &recording, 1, subject->state, 0, subject->model);
    bk_release(recording);
    return error;
}

static bk_error *export_onnx(const Subject *subject, float *result) {
    bk_error *error = write_onnx(subject);
    last_failure = 0;
    must(import_onnx(subject, result));
    return error;
}

static bk_error *run_on_values(const Subject *subject, bk_layer *layer, bk_tensor **last) {
    bk_value *x = NULL, *inputs = NULL, *outputs = NULL, *parts = NULL, *part = NULL;
    int64_t count = 0;
    bk_error *error = bk_value_from_tensor(subject->batch[0], &x);
    error = error ? error : bk_value_from_parts(BK_VALUE_LIST, &x, 1, &inputs);
    error = error ? error : bk_onnx_run(context_of(subject), layer, inputs, &outputs);
    error = error ? error : bk_value_at(outputs, 0, NULL, &parts);
    error = error ? error : bk_value_describe(parts, NULL, &count);
    error = error ? error : bk_value_at(parts, count - 1, NULL, &part);
    error = error ? error : bk_value_tensor(part, last);
    void *handles[] = {x, inputs, outputs, parts, part};
    for (int i = 0; i < COUNT(handles); i++)
        bk_release(handles[i]);
    return error;
}

static bk_error *run_control_flow(const Subject *subject, float *result) {
    bk_layer *layer = NULL;
    bk_tensor *last = NULL;
    bk_error *error =
        bk_onnx_load(context_of(subject), "tests/fixtures/control_flow.onnx", subject->trainer.client->device, &layer);
    error = error ? error : run_on_values(subject, layer, &last);
    error = error ? error : sum_up(subject, last, result);
    bk_release(layer);
    bk_release(last);
    return error;
}

// An LSTM, which has no `op` here, and then complex arithmetic. Each step takes the result of the one before.
static bk_error *filter_a_sequence(const Subject *subject, float *result) {
    static const struct {
        const char *op, *attrs;
        int inputs;
    } steps[] = {{"ones", "size=1,1,2", 0},
                 {NULL, "input_size=2 hidden_size=2", 1},
                 {"rfftn", "s=7,53", 1},
                 {"mul", "", 2},
                 {"real", "", 1}};
    bk_context *context = context_of(subject);
    bk_tensor *x = NULL;
    bk_error *error = bk_random_set(context, 0, 0);
    for (int i = 0; i < COUNT(steps) && !error; i++) {
        bk_attrs *attrs = NULL;
        bk_layer *layer = NULL;
        bk_tensor *y = NULL;
        error = bk_attrs_new(steps[i].attrs, &attrs);
        if (steps[i].op) {
            error = error ? error : bk_call(context, steps[i].op, (bk_tensor *[]){x, x}, steps[i].inputs, attrs, &y, 1);
        } else {
            error = error ? error : bk_layer_new(context, "lstm", attrs, &layer);
            error = error ? error : bk_layer_forward(context, layer, &x, 1, &y, 1);
        }
        bk_release(layer);
        bk_release(attrs);
        bk_release(x);
        x = y;
    }
    error = error ? error : sum_up(subject, x, result);
    bk_release(x);
    return error;
}

// Warps an image with the gradient, and then selects from that.
static bk_error *warp_and_select(const Subject *subject, float *result) {
    enum { IMAGE = 1, WARPED = 7 };
    static const struct {
        const char *op, *attrs; // no op is the gradient of WARPED by IMAGE
        int inputs[3];          // earlier results, counted from 1
    } calls[] = {{"ones", "size=2,2,2,2"},
                 {"ones", "size=2,2,1,1"},
                 {"zeros", "size=2,5"},
                 {"deform_conv", "", {IMAGE, IMAGE, 2}},
                 {"grid_sample", "", {IMAGE, 4}},
                 {"roi_align", "output_size=1", {5, 3}},
                 {"sum", "", {6}},
                 {NULL, ""},
                 {"unfold", "kernel_size=2", {8}},
                 {"reshape", "shape=4,4", {9}},
                 {"sum", "dim=1", {10}},
                 {"nms", "iou_threshold=0.5", {10, 11, 11}},
                 {"unique", "dim=0", {10}}};
    bk_context *context = context_of(subject);
    bk_tensor *values[COUNT(calls) + 1] = {0};
    bk_error *error = NULL;
    for (int i = 0; i < COUNT(calls) && !error; i++) {
        bk_attrs *attrs = NULL;
        bk_tensor *inputs[3];
        int count = 0;
        for (; count < 3 && calls[i].inputs[count]; count++)
            inputs[count] = values[calls[i].inputs[count]];
        error = bk_attrs_new(calls[i].attrs, &attrs);
        if (!error)
            error = calls[i].op ? bk_call(context, calls[i].op, inputs, count, attrs, &values[i + 1], 1)
                                : bk_gradients(context, &values[WARPED], NULL, 1, &values[IMAGE], 1, 0, &values[i + 1]);
        error = error || i + 1 != IMAGE ? error : bk_tensor_set_requires_grad(values[IMAGE], 1);
        bk_release(attrs);
    }
    error = error ? error : sum_up(subject, values[COUNT(calls)], result);
    for (int i = 0; i < COUNT(values); i++)
        bk_release(values[i]);
    return error;
}

// ---- Failing them ----

// What a child found, in memory that it shares with its parent.
typedef struct {
    bool refused;
    long allocations, blocks; // the latter are left when everything has been released: the caches
    float result;             // of the first call that worked
} Outcome;

// The action fails for want of memory or does without. Then it works twice, and no tensor is left behind.
// A deferred call that fails runs its kernels unplanned, and the cache then keeps those. That is no leak.
static void cache_unplanned_kernels(const Subject *subject) {
    bk_tensor *loss = NULL;
    must(bk_plan_enter(context_of(subject), subject->plan, subject->batch, 2));
    must(take_step(&subject->trainer, subject->batch, &loss));
    must(bk_plan_abort(context_of(subject)));
    bk_release(loss);
}

static bool attempt(Action *action, const Subject *subject, long first, long last, Outcome *outcome) {
    Client *client = subject->trainer.client;
    alarm(120);
    is_caller = true;
    first_failure = first;
    last_failure = last;
    bk_error *error = action(subject, &outcome->result);
    last_failure = 0;
    outcome->allocations = allocations;
    outcome->refused = error;
    if (error && !(fails(error, BK_ERROR_MEMORY, "") && fails(action(subject, &outcome->result), 0, "")))
        return false;
    if (!fails(action(subject, &(float){0}), 0, ""))
        return false;
    if (action == vouched_step || action == compiled_module)
        cache_unplanned_kernels(subject);
    if (action == attention || action == row_maps)
        must(differentiate(subject, action == attention ? attention_calls : row_calls, false, &(float){0}));
    release_kept(client, 0);
    must(bk_device_trim(client->device));
    outcome->blocks = live_blocks;
    if (bytes_in_use(client))
        TAP_NOTE("%ld bytes of tensors leaked", (long)bytes_in_use(client));
    return !bytes_in_use(client);
}

static bool attempt_in_child(Action *action, const Subject *subject, long first, long last, Outcome *outcome) {
    fflush(stdout);
    const pid_t child = fork();
    if (child == 0) {
        const bool passed = attempt(action, subject, first, last, outcome);
        fflush(stdout);
        _exit(!passed);
    }
    int status = 0;
    if (child < 0 || waitpid(child, &status, 0) != child)
        tap_abandon("cannot start a child");
    if (status)
        TAP_NOTE("failing allocation %ld gave the wait status %#x", first, status);
    return !status;
}

static bool is_like(const Outcome *found, const Outcome *clean, long number) {
    const bool agrees = fabsf(found->result - clean->result) <= 1e-4F * (1 + fabsf(clean->result));
    if (!agrees)
        TAP_NOTE("after failing allocation %ld, the result is %g, not %g", number, found->result, clean->result);
    const bool leaks = COUNTS_BLOCKS && found->refused && found->blocks > clean->blocks;
    if (leaks)
        TAP_NOTE("failing allocation %ld leaked %ld blocks", number, found->blocks - clean->blocks);
    return agrees && !leaks;
}

static void sweep(const char *name, Action *action, const Subject *subject, bool lasting, Outcome *outcome) {
    enum { NEVER = 1000000000, MOST_FAULTS = 8 };
    int faults = attempt_in_child(action, subject, NEVER, NEVER, outcome) ? 0 : MOST_FAULTS;
    const Outcome clean = *outcome;
    long refusals = 0;
    for (long number = 1; number <= clean.allocations && faults < MOST_FAULTS; number += lasting ? 3 : 1) {
        faults += !attempt_in_child(action, subject, number, lasting ? NEVER : number, outcome) ||
                  !is_like(outcome, &clean, number);
        refusals += outcome->refused;
    }
    tap_ok(!faults && !clean.refused && refusals > 5, "%s: of %ld allocations, %s, and %ld give an error", name,
           clean.allocations, lasting ? "all fail from every third on" : "each fails alone", refusals);
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        Action *action;
    } actions[] = {{"an eager step", eager_step},
                   {"a compiled step", compiled_step},
                   {"a deferred step", vouched_step},
                   {"compiled inference", compiled_inference},
                   {"a compiled module's backward", compiled_module},
                   {"attention that is found and fused", attention},
                   {"rolls and softmaxes as row maps", row_maps},
                   {"warping and selecting", warp_and_select},
                   {"a save", save},
                   {"a load", load},
                   {"reading a file of PyTorch's", load_pytorch},
                   {"copying a nested value", copy_nested},
                   {"an ONNX export", export_onnx},
                   {"an ONNX import", import_onnx},
                   {"an ONNX model with control flow", run_control_flow},
                   {"filtering a sequence", filter_a_sequence}};
    Client client = client_new();
    if (!strncmp(bk_device_name(client.device), "cuda", 4))
        tap_skip_all("CUDA does not survive fork");
    Subject subject = {trainer_new(&client), plan_new(&client), .checkpoint = "/tmp/briki-test-XXXXXX",
                       .model = "/tmp/briki-test-XXXXXX"};
    make_batch(&client, 6, 6, subject.batch);
    make_batch(&client, 64, 64, subject.large_batch);
    must(bk_layer_state(subject.trainer.network, BK_PARAMETERS | BK_BUFFERS, &subject.state));
    must(bk_dict_new(&subject.inputs));
    must(bk_dict_set(keep(&client, subject.inputs), "images", subject.batch[0]));
    must(bk_dict_set_string(subject.inputs, "images:0", "batch"));
    close(mkstemp(subject.checkpoint));
    close(mkstemp(subject.model));
    must(bk_dict_save(client.context, keep(&client, subject.state), subject.checkpoint));
    must(write_onnx(&subject));
    must(bk_layer_set_training(subject.trainer.network, 1));

    Outcome *outcome = mmap(NULL, sizeof *outcome, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < 2 * COUNT(actions); i++)
        if (count < 2 || strstr(actions[i / 2].name, arguments[1]))
            sweep(actions[i / 2].name, actions[i / 2].action, &subject, i % 2, outcome);
    unlink(subject.checkpoint);
    unlink(subject.model);
    release_kept(&client, 0);
    return tap_done();
}
