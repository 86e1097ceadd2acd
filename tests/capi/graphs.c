// Export from C: symbols, guards, and recordings at several sizes.
#include <unistd.h>

#include "tests/support/client.h"

typedef bk_tensor *(*Function)(Client *client, bk_tensor *x, int64_t length);

static char path[] = "/tmp/briki-graph-XXXXXX";

static bk_tensor *count_to(Client *client, int64_t length) {
    char attrs[64];
    snprintf(attrs, sizeof attrs, "end=%d dtype=f32", (int)length);
    return make(client, "arange", attrs);
}

static bk_tensor *whole(Client *client, int64_t value) {
    bk_tensor *number = NULL;
    must(bk_number_int(value, &number));
    return keep(client, number);
}

static bk_tensor *apply(Client *client, const char *function, bk_tensor *a, bk_tensor *b) {
    bk_tensor *number = NULL;
    must(bk_number_apply(client->context, function, a, b, &number));
    return keep(client, number);
}

static bk_tensor *length_of(Client *client, bk_tensor *x) {
    bk_tensor *number = NULL;
    must(bk_tensor_extent(client->context, x, -1, &number));
    return keep(client, number);
}

static void locate(void *user, char *text, int32_t room) { snprintf(text, (size_t)room, "%s", (const char *)user); }

static bk_recording *record(Client *client, Function function, int64_t length, bool dynamic) {
    bk_dict *inputs = NULL, *outputs = NULL;
    bk_recording *recording = NULL;
    bk_tensor *x = count_to(client, length);
    must(bk_dict_new(&inputs));
    must(bk_dict_new(&outputs));
    must(bk_dict_set(keep(client, inputs), "x", x));
    if (dynamic)
        must(bk_dict_set_string(inputs, "x:0", "n"));
    must(bk_recording_begin(client->context, inputs));
    must(bk_recording_set_locator(client->context, locate, "here.c:7"));
    must(bk_dict_set(keep(client, outputs), "y", function(client, x, length)));
    must(bk_recording_end(client->context, outputs, &recording));
    return keep(client, recording);
}

static bk_error *save_dynamic(Client *client, Function function) {
    return bk_onnx_save(client->context, LIST_OF(bk_recording *, record(client, function, 4, true)), NULL, 0, path);
}

static bk_error *save_several(Client *client, Function function) {
    bk_recording *recordings[] = {record(client, function, 4, false), record(client, function, 8, false),
                                  record(client, function, 2, false)};
    return bk_onnx_save(client->context, recordings, COUNT(recordings), NULL, 0, path);
}

static bk_error *run_file(Client *client, int64_t length, bk_tensor **y) {
    bk_layer *model = NULL;
    must(bk_onnx_load(client->context, path, client->device, &model));
    return bk_layer_forward(client->context, keep(client, model), TENSORS(count_to(client, length)), y, 1);
}

static bool file_gives(Client *client, int64_t length, const float *expected, int32_t count) {
    bk_tensor *y = NULL;
    must(run_file(client, length, &y));
    return holds(client, keep(client, y), expected, count);
}

static bk_tensor *pad_to_fours_and_scale(Client *client, bk_tensor *x, int64_t length) {
    (void)length;
    bk_tensor *n = length_of(client, x), *y = NULL;
    bk_tensor *lacking = apply(client, "remainder", apply(client, "neg", n, NULL), whole(client, 4));
    bk_attrs *attrs = attrs_of(client, NULL);
    must(bk_attrs_set_numbers(client->context, attrs, "pad", TENSORS(whole(client, 0), lacking)));
    must(bk_call(client->context, "pad", &x, 1, attrs, &y, 1));
    return call(client, "mul", NULL, TENSORS(keep(client, y), n));
}

static bk_tensor *negate_if_short(Client *client, bk_tensor *x, int64_t length) {
    (void)length;
    int64_t is_short = 0;
    must(bk_number_read(client->context, apply(client, "lt", length_of(client, x), whole(client, 6)), &is_short, NULL));
    return call(client, is_short ? "neg" : "relu", NULL, &x, 1);
}

static bk_tensor *read_length(Client *client, bk_tensor *x, int64_t length) {
    int32_t is_symbol = 0;
    bk_text *text = NULL;
    must(bk_number_describe(client->context, apply(client, "mul", length_of(client, x), whole(client, 2)), &is_symbol,
                            &text));
    tap_ok(is_symbol && strcmp(bk_text_chars(keep(client, text)), "n * 2") == 0, "a symbol describes itself");
    must(bk_number_read(client->context, length_of(client, x), &length, NULL));
    return call(client, "mul", NULL, TENSORS(x, whole(client, length)));
}

static void check_symbols(Client *client) {
    must(save_dynamic(client, pad_to_fours_and_scale));
    tap_ok(file_gives(client, 5, FLOATS(0, 5, 10, 15, 20, 0, 0, 0)), "the file computes with its input's size");
    tap_ok(holds(client, pad_to_fours_and_scale(client, count_to(client, 3), 3), FLOATS(0, 3, 6, 0)),
           "the same code runs outside a recording");

    bk_tensor *y = NULL;
    must(save_dynamic(client, negate_if_short));
    tap_ok(file_gives(client, 2, FLOATS(0, -1)) && fails(run_file(client, 6, &y), BK_ERROR_INDEX, "n < 6 at here.c:7"),
           "reading a comparison keeps a guard");
    tap_ok(fails(save_dynamic(client, read_length), BK_ERROR_UNSUPPORTED, "n == 4 at here.c:7"),
           "reading a dynamic size is refused");
}

static bk_tensor *sum_pairs(Client *client, bk_tensor *x, int64_t length) {
    char attrs[64];
    snprintf(attrs, sizeof attrs, "shape=%d,2", (int)length / 2);
    bk_tensor *sums = call(client, "sum", "dim=1", TENSORS(call(client, "reshape", attrs, &x, 1)));
    snprintf(attrs, sizeof attrs, "shape=%d,-1", (int)length / 2);
    return call(client, "view", attrs, &sums, 1);
}

static bk_tensor *first_nine(Client *client, bk_tensor *x, int64_t length) {
    char attrs[64];
    snprintf(attrs, sizeof attrs, "stop=%d", length < 9 ? (int)length : 9);
    return call(client, "slice", attrs, &x, 1);
}

static bk_tensor *scale_by_length(Client *client, bk_tensor *x, int64_t length) {
    return call(client, "mul", NULL, TENSORS(x, whole(client, length)));
}

static bk_tensor *branch_on_length(Client *client, bk_tensor *x, int64_t length) {
    return call(client, length < 6 ? "neg" : "relu", NULL, &x, 1);
}

static void check_several_recordings(Client *client) {
    must(save_several(client, sum_pairs));
    tap_ok(file_gives(client, 6, FLOATS(1, 5, 9)), "an axis that differs between recordings is dynamic");
    tap_ok(fails(save_several(client, first_nine), BK_ERROR_UNSUPPORTED, "'stop' of slice differs") &&
               fails(save_several(client, scale_by_length), BK_ERROR_UNSUPPORTED, "bk_tensor_extent") &&
               fails(save_several(client, branch_on_length), BK_ERROR_UNSUPPORTED, "other calls"),
           "nothing is guessed from plain numbers that differ");
}

static void check_bad_arithmetic(Client *client) {
    bk_context *context = client->context;
    bk_tensor *x = count_to(client, 3), *one = whole(client, 1), *result = NULL;
    tap_ok(fails(bk_number_apply(context, "floor_divide", one, whole(client, 0), &result), BK_ERROR_ARGUMENT, "zero") &&
               fails(bk_number_apply(context, "add", one, whole(client, INT64_MAX), &result), BK_ERROR_ARGUMENT,
                     "overflows") &&
               fails(bk_number_apply(context, "add", one, NULL, &result), BK_ERROR_ARGUMENT, "one number") &&
               fails(bk_number_apply(context, "neg", x, NULL, &result), BK_ERROR_ARGUMENT, "plain number") &&
               fails(bk_tensor_extent(context, x, 1, &result), BK_ERROR_INDEX, "axis 1"),
           "bad arithmetic is an error");
}

int main(void) {
    void (*const checks[])(Client *) = {check_symbols, check_several_recordings, check_bad_arithmetic};
    const int file = mkstemp(path);
    if (file < 0)
        tap_abandon("cannot make a temporary file");
    close(file);
    Client client;
    for (int i = 0; i < COUNT(checks); i++) {
        client = client_new();
        checks[i](&client);
        release_kept(&client, 0);
    }
    unlink(path);
    tap_ok(bytes_in_use(&client) == 0, "no memory is left in use");
    return tap_done();
}
