#include "core/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/lock.h"
#include "base/platform.h"

enum { MOST_GPUS = 64 };

const ObjectKind device_kind = {"device", NULL};

static const Backend meta_backend = {.version = BK_VERSION, .name = "meta"};
Device meta_device = {{&device_kind, IMMORTAL}, &meta_backend, "meta"};

static bk_error *open_on(const Backend *backend, int index, Device **device) {
    static SpinLock adopting; // a child of fork may find it held
    Device *opened;
    TRY(backend->open(index, &opened));
    spin_lock(&adopting);
    if (opened->object.kind != &device_kind) {
        opened->object.references = IMMORTAL;
        opened->object.kind = &device_kind;
    }
    spin_unlock(&adopting);
    *device = opened;
    return NULL;
}

static bk_error *load_cuda(const Backend **backend) {
    static const Backend *_Atomic loaded;
    if (!loaded) {
        void *address;
        bk_error *error = plugin_open("cuda", BACKEND_PLUGIN_SYMBOL, &address);
        if (error)
            return error_prefix(error, "build Briki where the CUDA toolkit's headers are installed, or use its wheel");
        const Backend *found = address;
        if (strcmp(found->version, BK_VERSION) != 0)
            return fail(BK_ERROR_DEVICE,
                        "the cuda plug-in is version %s but libbriki is " BK_VERSION ". Install the two together",
                        found->version);
        loaded = found;
    }
    *backend = loaded;
    return NULL;
}

static bk_error *open_cuda(int index, Device **device) {
    const Backend *backend = NULL;
    TRY(load_cuda(&backend));
    return open_on(backend, index, device);
}

// -1 unless the name is "cuda" or "cuda:N".
static int cuda_index(const char *name) {
    if (strcmp(name, "cuda") == 0)
        return 0;
    if (strncmp(name, "cuda:", 5) != 0)
        return -1;
    const size_t digits = strspn(name + 5, "0123456789");
    return digits >= 1 && digits <= 4 && !name[5 + digits] ? (int)strtol(name + 5, NULL, 10) : -1;
}

static bk_error *open_named(const char *name, Device **device) {
    if (strcmp(name, "cpu") == 0)
        return open_on(&cpu_backend, 0, device);
    if (strcmp(name, "reference") == 0)
        return open_on(&reference_backend, 0, device);
    if (cuda_index(name) >= 0)
        return open_cuda(cuda_index(name), device);
    if (strcmp(name, "meta") != 0)
        return fail(BK_ERROR_ARGUMENT, "there is no device '%s'. Use cpu, cuda, cuda:N, reference, meta or auto", name);
    *device = &meta_device;
    return NULL;
}

// `turn` counts round the GPUs that can be used. The error is the first GPU's reason if there is none.
static bk_error *pick_gpu(int turn, int *index) {
    const Backend *backend = NULL;
    TRY(load_cuda(&backend));
    int usable[MOST_GPUS], found = 0;
    bk_error *reason = NULL;
    for (int i = 0; i < MIN(MAX(backend->device_count(), 1), MOST_GPUS) && found <= turn; i++) {
        Text description = {0};
        bool is_open;
        bk_error *error = backend->probe(i, &description, &is_open);
        text_free(&description);
        if (!error)
            usable[found++] = i;
        else if (!reason)
            reason = error;
        else
            release(error);
    }
    if (!found)
        return reason;
    release(reason);
    *index = usable[turn % found];
    return NULL;
}

// With a negative `turn`, "cuda" is "cuda:0".
static bk_error *open_chosen(const char *name, int turn, Device **device) {
    if (turn < 0 || strcmp(name, "cuda") != 0)
        return open_named(name, device);
    int index = 0;
    TRY(pick_gpu(turn, &index));
    return open_cuda(index, device);
}

bk_error *device_open_in_turn(const char *name, int turn, Device **device) {
    if (strcmp(name, "auto") != 0)
        return open_chosen(name, turn, device);
    const char *chosen = getenv("BRIKI_DEVICE");
    if (chosen && *chosen && strcmp(chosen, "auto") != 0)
        return error_prefix(open_chosen(chosen, turn, device), "BRIKI_DEVICE=%s", chosen);
    int index = 0;
    bk_error *no_gpu = pick_gpu(MAX(turn, 0), &index);
    if (!no_gpu) // a GPU that is busy or full is an error, and no reason to take the CPU
        return open_cuda(index, device);
    if (no_gpu->code != BK_ERROR_DEVICE)
        return no_gpu;
    release(no_gpu);
    return open_named("cpu", device);
}

bk_error *device_open(const char *name, Device **device) { return device_open_in_turn(name, -1, device); }

// Takes over the error, which stands for the description of a missing device.
static void add_entry(Text *json, const char *name, bk_error *error, Text *description, bool is_open) {
    text_add(json, "{\"name\": \"%s\", \"available\": %s, \"open\": %s, \"description\": ", name,
             error ? "false" : "true", is_open ? "true" : "false");
    text_add_json(json, error ? error->message : text_chars(description));
    text_add(json, "}");
    json->failed |= description->failed;
    text_free(description);
    release(error);
}

static void describe_host(const char *name, Text *json) {
    Device *device = NULL;
    Text description = {0};
    bk_error *error = open_named(name, &device);
    if (!error)
        device->backend->describe(device, &description);
    add_entry(json, name, error, &description, !error);
}

static void describe_gpus(Text *json) {
    const Backend *backend = NULL;
    bk_error *missing = load_cuda(&backend);
    const int count = missing ? 0 : backend->device_count();
    for (int index = 0; index < MAX(count, 1); index++) {
        char name[24];
        Text description = {0};
        bool is_open = false;
        bk_error *error = missing ? missing : backend->probe(index, &description, &is_open);
        snprintf(name, sizeof name, error && count <= 1 ? "cuda" : "cuda:%d", index);
        add_entry(json, name, error, &description, is_open);
        text_add(json, ", ");
    }
}

void devices_describe(Text *json) {
    text_add(json, "[");
    describe_host("cpu", json);
    text_add(json, ", ");
    describe_gpus(json);
    describe_host("reference", json);
    text_add(json, "]");
}
