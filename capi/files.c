// Checkpoints.
#include "capi/check.h"
#include "core/io/load.h"
#include "core/io/safetensors.h"

bk_error *bk_dict_save(bk_context *context, const bk_dict *dict, const char *path) {
    EXPECT(context, context_kind);
    EXPECT(dict, dict_kind);
    EXPECT_POINTER(path);
    Scope scope;
    scope_open(&scope, context);
    safetensors_save(&scope, dict, path);
    return scope_close(&scope);
}

static bk_error *load(bk_context *context, const char *path, const LoadOptions *options, bk_dict **dict) {
    Scope scope;
    scope_open(&scope, context);
    Dict *loaded = checkpoint_load(&scope, path, options);
    if (loaded)
        *dict = retain(loaded);
    return scope_close(&scope);
}

bk_error *bk_dict_load(bk_context *context, bk_device *device, const char *path, bk_dict **dict) {
    EXPECT(context, context_kind);
    EXPECT(device, device_kind);
    EXPECT_POINTER(path);
    EXPECT_POINTER(dict);
    return load(context, path, &(LoadOptions){device}, dict);
}

bk_error *bk_dict_load_structured(bk_context *context, bk_device *device, const char *path, bk_dict **dict) {
    EXPECT(context, context_kind);
    EXPECT(device, device_kind);
    EXPECT_POINTER(path);
    EXPECT_POINTER(dict);
    return load(context, path, &(LoadOptions){device, .structured = true, .keeps_opaque = true}, dict);
}
