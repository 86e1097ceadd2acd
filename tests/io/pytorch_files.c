// A file of PyTorch's through briki.h. tests/fixtures/make_pytorch_file.py wrote it, and shows what it holds.
#include <unistd.h>

#include "tests/support/client.h"

#define FIXTURE "tests/fixtures/pytorch.pth"

static bk_tensor *tensor_at(Client *client, const bk_dict *dict, const char *name) {
    bk_tensor *tensor = NULL;
    must(bk_dict_get(dict, name, &tensor));
    if (!tensor)
        tap_abandon(name);
    return keep(client, tensor);
}

static bool has_string(const bk_dict *dict, const char *name, const char *expected) {
    const char *value = NULL;
    must(bk_dict_get_string(dict, name, &value));
    return value && strcmp(value, expected) == 0;
}

static bk_dict *load(Client *client, bk_device *device, const char *path) {
    bk_dict *dict = NULL;
    must(bk_dict_load(client->context, device, path, &dict));
    return keep(client, dict);
}

static void check_values(Client *client, const bk_dict *dict) {
    TAP_CHECK(holds(client, tensor_at(client, dict, "transposed"), FLOATS(1, 4, 2, 5, 3, 6)));
    TAP_CHECK(holds(client, tensor_at(client, dict, "log.losses"), FLOATS(0.5F, 0.25F)));
    int8_t codes[2];
    must(bk_tensor_read(client->context, tensor_at(client, dict, "codes"), codes, sizeof codes));
    TAP_CHECK(codes[0] == -128 && codes[1] == 127);
    TAP_CHECK(has_string(dict, "epoch", "7") && has_string(dict, "options.lr", "0.1"));
    TAP_CHECK(has_string(dict, "names.1", "été") && has_string(dict, "log", "__main__.Log"));
    TAP_CHECK(has_string(dict, "phase", "{\"dtype\": \"complex64\", \"shape\": [2]}"));
}

static void check_module(Client *client, const bk_dict *dict) {
    bk_layer *layer = NULL;
    bk_dict *weights = NULL, *state = NULL;
    must(bk_layer_new(client->context, "linear", attrs_of(client, "in_features=3 out_features=2"), &layer));
    must(bk_layer_to(client->context, keep(client, layer), client->device, 0));
    must(bk_layer_state(layer, BK_PARAMETERS | BK_BUFFERS, &state));
    must(bk_dict_select(dict, "model.0.", &weights));
    must(bk_dict_assign(client->context, keep(client, state), keep(client, weights), 1));
    TAP_CHECK(holds(client, tensor_at(client, state, "weight"), FLOATS(1, 2, 3, 4, 5, 6)));
}

int main(void) {
    Client client = client_new();
    const bk_dict *dict = load(&client, client.device, FIXTURE);
    check_values(&client, dict);
    check_module(&client, dict);

    char copy[] = "/tmp/briki-test-XXXXXX";
    close(mkstemp(copy));
    must(bk_dict_save(client.context, dict, copy));
    check_values(&client, load(&client, client.device, copy));
    unlink(copy);

    bk_device *meta = NULL;
    int32_t dtype, rank;
    int64_t shape[BK_MAX_RANK];
    must(bk_device_open("meta", &meta));
    must(bk_tensor_describe(tensor_at(&client, load(&client, meta, FIXTURE), "model.0.weight"), &dtype, &rank, shape,
                            NULL));
    TAP_CHECK(dtype == BK_F16 && rank == 2 && shape[0] == 2 && shape[1] == 3);
    release_kept(&client, 0);
    return tap_done();
}
