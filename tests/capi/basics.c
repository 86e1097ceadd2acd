// Tensors, ops and gradients through the C API.
#include "tests/support/client.h"

#define SHAPE(...) COUNT(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})

static Client client;

static bk_tensor *tensor_of(int32_t rank, const int64_t *shape, const float *values) {
    bk_tensor *tensor = NULL;
    must(bk_tensor_new(client.context, client.device, BK_F32, rank, shape, values, &tensor));
    return keep(&client, tensor);
}

static bk_tensor *grad_of(bk_tensor *tensor) {
    bk_tensor *grad = NULL;
    must(bk_tensor_grad(client.context, tensor, &grad));
    return keep(&client, grad);
}

static void count_call(void *calls) { ++*(int *)calls; }

static void test_library(void) {
    TAP_CHECK(!strcmp(bk_version(), BK_VERSION) && bk_abi_version() == BK_ABI_VERSION);
    TAP_CHECK(fails(bk_error_new(BK_ERROR_IO, "100%s mine"), BK_ERROR_IO, "100%s mine"));
    bk_text *text = NULL;
    must(bk_devices_describe(&text));
    TAP_CHECK(strstr(bk_text_chars(keep(&client, text)), "\"reference\""));
    must(bk_ops_describe(&text));
    TAP_CHECK(strstr(bk_text_chars(keep(&client, text)), "\"conv\""));
    bk_device *device = NULL;
    TAP_CHECK(fails(bk_device_open("abacus", &device), BK_ERROR_ARGUMENT, "abacus") && !device);
    TAP_CHECK(fails(bk_threads_set(-1), BK_ERROR_ARGUMENT, "-1") && bk_threads_get() > 0);
    TAP_CHECK(fails(bk_context_set(client.context, 99, 1), BK_ERROR_ARGUMENT, "99"));
}

static void test_tensors(void) {
    bk_tensor *x = tensor_of(SHAPE(2, 3), (float[]){1, 2, 3, 4, 5, 6}), *none = NULL;
    int32_t dtype = 0, rank = 0;
    int64_t shape[BK_MAX_RANK], strides[BK_MAX_RANK];
    must(bk_tensor_describe(x, &dtype, &rank, shape, strides));
    TAP_CHECK(dtype == BK_F32 && rank == 2 && shape[0] == 2 && shape[1] == 3 && strides[0] == 3 && strides[1] == 1);
    TAP_CHECK(holds(&client, x, FLOATS(1, 2, 3, 4, 5, 6)));

    float few[2] = {7, 7};
    bk_context *context = client.context;
    TAP_CHECK(fails(bk_tensor_read(context, x, few, sizeof few), BK_ERROR_ARGUMENT, "24") && few[0] == 7);
    TAP_CHECK(fails(bk_tensor_new(context, client.device, 99, SHAPE(2), few, &none), BK_ERROR_TYPE, "99"));
    TAP_CHECK(fails(bk_tensor_new(context, client.device, BK_F32, SHAPE(-2), few, &none), BK_ERROR_SHAPE, "-2"));
    TAP_CHECK(fails(bk_tensor_new(context, client.device, BK_F32, 9, shape, few, &none), BK_ERROR_SHAPE, "9"));
    TAP_CHECK(
        fails(bk_tensor_new(context, client.device, BK_F32, SHAPE(INT64_MAX, 4), few, &none), BK_ERROR_SHAPE, ""));
    TAP_CHECK(fails(bk_tensor_new(context, client.device, BK_F32, SHAPE(2), NULL, &none), BK_ERROR_ARGUMENT, "data"));
    TAP_CHECK(!none);
}

static void test_the_callers_memory(void) {
    float values[] = {1, 2, 3};
    int calls = 0;
    bk_device *cpu = NULL;
    bk_tensor *reversed = NULL;
    must(bk_device_open("cpu", &cpu));
    bk_release(bk_tensor_wrap(cpu, 99, SHAPE(3), NULL, values, count_call, &calls, &reversed));
    must(bk_tensor_wrap(cpu, BK_F32, SHAPE(3), (int64_t[]){-1}, values + 2, count_call, &calls, &reversed));
    TAP_CHECK(holds(&client, reversed, FLOATS(3, 2, 1)));
    must(bk_call_in_place(client.context, "mul", TENSORS(reversed, reversed), NULL));
    TAP_CHECK(values[0] == 1 && values[2] == 9);

    void *address = NULL;
    bk_loan *loan = NULL;
    must(bk_tensor_borrow(client.context, reversed, &address, &loan));
    bk_release(reversed);
    TAP_CHECK(address == values + 2 && calls == 0);
    bk_release(loan);
    TAP_CHECK(calls == 1);
}

static bk_error *try_call(const char *op, const char *attrs, bk_tensor *const *inputs, int32_t count) {
    bk_tensor *output = NULL;
    bk_error *error = bk_call(client.context, op, inputs, count, attrs_of(&client, attrs), &output, 1);
    if (error && output)
        tap_abandon("a failed call wrote its output");
    bk_release(output);
    return error;
}

static void test_reading_a_transposed_view_anywhere(void) {
    enum { SIDE = 300, AREA = SIDE * SIDE };
    static float values[AREA], wanted[AREA], room[AREA + 1];
    for (int i = 0; i < AREA; i++)
        wanted[i % SIDE * SIDE + i / SIDE] = values[i] = (float)i;
    bk_device *cpu = NULL;
    bk_tensor *turned = NULL;
    must(bk_device_open("cpu", &cpu));
    must(bk_tensor_wrap(cpu, BK_F32, SHAPE(SIDE, SIDE), (int64_t[]){1, SIDE}, values, NULL, NULL, &turned));
    void *places[] = {room, (char *)room + 1, values}; // aligned, unaligned, and the tensor's own memory
    for (int i = 0; i < COUNT(places); i++) {
        must(bk_tensor_read(client.context, turned, places[i], sizeof wanted));
        TAP_CHECK(memcmp(places[i], (const void *)wanted, sizeof wanted) == 0);
    }
    bk_release(turned);
}

static void test_ops(void) {
    bk_tensor *x = tensor_of(SHAPE(1, 1, 4), (float[]){1, 2, 3, 4}), *w = tensor_of(SHAPE(1, 1, 2), (float[]){1, 10});
    bk_tensor *half = NULL;
    must(bk_number_float(0.5, &half));
    TAP_CHECK(holds(&client, call(&client, "sub", NULL, TENSORS(keep(&client, half), w)), FLOATS(-0.5F, -9.5F)));
    TAP_CHECK(holds(&client, call(&client, "conv", "stride=2", TENSORS(x, w, NULL)), FLOATS(21, 43)));
    TAP_CHECK(holds(&client, call(&client, "conv", "padding=1,0", TENSORS(x, w)), FLOATS(10, 21, 32, 43)));

    bk_tensor *cube = make(&client, "ones", "size=1,2,3,3,3,3"), *filter = make(&client, "ones", "size=1,2,3,3,3,2");
    if (strncmp(bk_device_name(client.device), "cuda", 4) != 0) // cuDNN stops at three spatial axes
        TAP_CHECK(holds(&client, call(&client, "conv", NULL, TENSORS(cube, filter)), FLOATS(108, 108)));

    TAP_CHECK(fails(try_call("convolve", NULL, TENSORS(x)), BK_ERROR_ARGUMENT, "convolve"));
    TAP_CHECK(fails(try_call("conv", "strides=2", TENSORS(x, w)), BK_ERROR_ARGUMENT, "strides"));
    TAP_CHECK(fails(try_call("conv", "stride=wide", TENSORS(x, w)), BK_ERROR_ARGUMENT, "stride"));
    TAP_CHECK(fails(try_call("conv", NULL, TENSORS(x)), BK_ERROR_ARGUMENT, "weight"));
    TAP_CHECK(fails(try_call("conv", NULL, TENSORS(x, half)), BK_ERROR_ARGUMENT, "weight"));
    TAP_CHECK(fails(try_call("relu", NULL, TENSORS(x, x)), BK_ERROR_ARGUMENT, "relu"));
    TAP_CHECK(fails(try_call("conv", NULL, TENSORS(w, x)), BK_ERROR_SHAPE, "conv"));
    TAP_CHECK(fails(try_call("sum", "dim=3", TENSORS(x)), BK_ERROR_INDEX, "3"));
    bk_attrs *attrs = NULL;
    TAP_CHECK(fails(bk_attrs_new("stride", &attrs), BK_ERROR_ARGUMENT, "stride") && !attrs);
}

static void test_write_count(void) {
    bk_tensor *x = tensor_of(SHAPE(2), (float[]){1, 2}), *view = call(&client, "view", "shape=2,1", TENSORS(x));
    int64_t before = -1, after = -1;
    must(bk_tensor_write_count(x, &before));
    call(&client, "neg", NULL, TENSORS(x));
    must(bk_tensor_write_count(x, &after));
    TAP_CHECK(after == before);
    must(bk_call_in_place(client.context, "neg", TENSORS(view), NULL));
    must(bk_tensor_write_count(x, &after));
    TAP_CHECK(after > before && fails(bk_tensor_write_count(x, NULL), BK_ERROR_ARGUMENT, "count"));
}

static void test_shape_inference(void) {
    bk_tensor *x = call(&client, "empty", "size=4096,3,4096,4096 device=meta", NULL, 0);
    bk_tensor *w = call(&client, "empty", "size=64,3,7,7 device=meta", NULL, 0);
    int64_t shape[BK_MAX_RANK];
    must(bk_tensor_describe(call(&client, "conv", "stride=2 padding=3", TENSORS(x, w)), NULL, NULL, shape, NULL));
    TAP_CHECK(shape[0] == 4096 && shape[1] == 64 && shape[2] == 2048 && shape[3] == 2048);
}

static void test_gradients(void) {
    bk_tensor *x = tensor_of(0, NULL, (float[]){3}), *slope = NULL;
    must(bk_tensor_set_requires_grad(x, 1));
    bk_tensor *cube = call(&client, "mul", NULL, TENSORS(x, call(&client, "mul", NULL, TENSORS(x, x))));
    must(bk_gradients(client.context, &cube, NULL, 1, &x, 1, BK_CREATE_GRAPH | BK_RETAIN_GRAPH, &slope));
    TAP_CHECK(holds(&client, keep(&client, slope), FLOATS(27)) && !grad_of(x));
    must(bk_backward(client.context, &slope, NULL, 1, 0));
    TAP_CHECK(holds(&client, grad_of(x), FLOATS(18)));
    must(bk_tensor_set_grad(client.context, x, NULL));
    TAP_CHECK(!grad_of(x));

    must(bk_context_set(client.context, BK_MODE_GRAD, 0));
    bk_tensor *unnoted = call(&client, "exp", NULL, TENSORS(x));
    must(bk_context_set(client.context, BK_MODE_GRAD, 1));
    TAP_CHECK(fails(bk_backward(client.context, &unnoted, NULL, 1, 0), BK_ERROR_AUTOGRAD, ""));
}

static bk_error *times_saved(void *user, bk_context *context, bk_tensor *const *saved, bk_tensor *const *output_grads,
                             bk_tensor **input_grads) {
    (void)user;
    return bk_call(context, "mul", TENSORS(saved[0], output_grads[0]), NULL, input_grads, 1);
}

static void test_a_custom_gradient(void) {
    const int mark = client.kept_count;
    int calls = 0;
    bk_tensor *x = tensor_of(0, NULL, (float[]){3}), *seven = tensor_of(0, NULL, (float[]){7}), *y = NULL;
    must(bk_tensor_set_requires_grad(x, 1));
    must(bk_custom_gradient(client.context, &x, 1, &seven, 1, &seven, 1, times_saved, count_call, &calls, &y));
    keep(&client, y);
    must(bk_backward(client.context, &y, &seven, 1, 0));
    TAP_CHECK(holds(&client, grad_of(x), FLOATS(49)));
    release_kept(&client, mark);
    TAP_CHECK(calls == 1);
}

static void test_random_numbers(void) {
    float expected[8];
    must(bk_random_set(client.context, 42, 0));
    must(bk_tensor_read(client.context, call(&client, "randn", "size=8 device=reference", NULL, 0), expected, 32));
    must(bk_random_set(client.context, 42, 0));
    TAP_CHECK(holds(&client, make(&client, "randn", "size=8"), expected, 8) && expected[0] != expected[1]);
}

static void test_element_types(void) {
    const char *name = NULL, *full_name = NULL;
    int32_t kind = 0, size = 0, promoted = 0;
    must(bk_dtype_describe(BK_U16, &name, &full_name, &kind, &size));
    TAP_CHECK(!strcmp(name, "u16") && !strcmp(full_name, "uint16") && kind == BK_KIND_UNSIGNED && size == 2);
    must(bk_dtype_promote(BK_I8, BK_U8, &promoted));
    TAP_CHECK(promoted == BK_I16);
    must(bk_dtype_promote(BK_BF16, BK_F16, &promoted));
    TAP_CHECK(promoted == BK_F32);
    TAP_CHECK(
        fails(bk_dtype_describe(bk_dtype_count() + 1, NULL, NULL, NULL, NULL), BK_ERROR_ARGUMENT, "no element type"));
}

int main(void) {
    client = client_new();
    const int64_t before = bytes_in_use(&client);
    test_library();
    test_element_types();
    test_tensors();
    test_the_callers_memory();
    test_reading_a_transposed_view_anywhere();
    test_ops();
    test_write_count();
    test_shape_inference();
    test_gradients();
    test_a_custom_gradient();
    test_random_numbers();
    release_kept(&client, 0);
    TAP_CHECK(bytes_in_use(&client) == before);
    return tap_done();
}
