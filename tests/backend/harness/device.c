#include <dlfcn.h>
#include <limits.h>

#include "base/platform.h"
#include "tests/backend/harness/harness.h"

void must(bk_error *error) {
    if (error)
        tap_abandon(error->message);
}

static const Backend *open_cuda_plugin(void) {
    char folder[PATH_MAX], path[PATH_MAX + 64];
    if (!library_folder(folder, sizeof folder))
        tap_abandon("cannot tell which folder this program is in");
    snprintf(path, sizeof path, "%s/../../lib/libbriki_cuda.so", folder);
    void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const Backend *backend = plugin ? dlsym(plugin, BACKEND_PLUGIN_SYMBOL) : NULL;
    if (!backend)
        tap_abandon(dlerror());
    return backend;
}

static const char *device_name(void) {
    const char *name = getenv("BRIKI_DEVICE");
    return name && *name && strcmp(name, "auto") != 0 ? name : "cpu";
}

static bool is_named(const char *backend) { return strncmp(device_name(), backend, strlen(backend)) == 0; }

Device *test_device(void) {
    static Device *device;
    if (device)
        return device;
    const Backend *backend = is_named("cpu")         ? &cpu_backend
                             : is_named("reference") ? &reference_backend
                             : is_named("cuda")      ? open_cuda_plugin()
                                                     : NULL;
    if (!backend)
        tap_abandon("BRIKI_DEVICE must be cpu, reference, cuda or cuda:N");
    const char *colon = strchr(device_name(), ':');
    must(backend->open(colon ? (int)strtol(colon + 1, NULL, 10) : 0, &device));
    return device;
}

void require_backend(const char *name) {
    char reason[80];
    snprintf(reason, sizeof reason, "runs with BRIKI_DEVICE=%s", name);
    if (!is_named(name))
        tap_skip_all(reason);
}
