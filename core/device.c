#include "core/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/lock.h"
#include "base/platform.h"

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

bk_error *device_open(const char *name, Device **device) {
    if (strcmp(name, "auto") != 0)
        return open_named(name, device);
    const char *chosen = getenv("BRIKI_DEVICE");
    if (chosen && *chosen && strcmp(chosen, "auto") != 0)
        return error_prefix(open_named(chosen, device), "BRIKI_DEVICE=%s", chosen);
    bk_error *no_gpu = open_cuda(0, device);
    if (!no_gpu || no_gpu->code == BK_ERROR_MEMORY) // a full GPU is still a GPU
        return no_gpu;
    release(no_gpu);
    return open_named("cpu", device);
}

// The device, or null if it is missing.
static Device *describe_one(const char *name, Text *json) {
    Device *device = NULL;
    Text description = {0};
    bk_error *error = open_named(name, &device);
    if (error)
        text_add(&description, "%s", error->message);
    else
        device->backend->describe(device, &description);
    text_add(json, "{\"name\": \"%s\", \"available\": %s, \"description\": ", error ? name : device->name,
             error ? "false" : "true");
    text_add_json(json, text_chars(&description));
    text_add(json, "}");
    json->failed |= description.failed;
    text_free(&description);
    release(error);
    return device;
}

void devices_describe(Text *json) {
    text_add(json, "[");
    describe_one("cpu", json);
    text_add(json, ", ");
    const Device *gpu = describe_one("cuda", json);
    for (int index = 1; gpu && index < gpu->backend->device_count(); index++) {
        char name[24];
        snprintf(name, sizeof name, "cuda:%d", index);
        text_add(json, ", ");
        describe_one(name, json);
    }
    text_add(json, ", ");
    describe_one("reference", json);
    text_add(json, "]");
}
